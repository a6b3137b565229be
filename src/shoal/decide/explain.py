"""Why a rule is, or is not, firing now."""

import ast
from difflib import get_close_matches
from itertools import islice
from math import inf
from typing import Any

from msgspec.structs import replace

from shoal.decide._parts import action_of
from shoal.decide.engine import Engine
from shoal.decide.governor import NoticeHold
from shoal.decide.instance import CLEARED, ESCALATION, Firing, RuleInstance
from shoal.decide.notice import abridged, compose, standalone
from shoal.decide.policy import DIGEST
from shoal.decide.scope import IT, UNKNOWN
from shoal.time_limit import time_limited
from shoal.units import format_duration

_WAITS = {
    "model": "it waits for the model's answer",
    "deferral": "the model was unsure, and it will be asked again",
    "limit": "its notice is held until the action's limit lifts",
    "governor": "its notice is held until the governor's limit lifts",
    "rule": "its notice is held until the rule in `unless` clears",
    "group": "its notice waits for others to join its group",
}


@time_limited
def explain(engine: Engine, instance: RuleInstance) -> dict[str, Any]:
    """Evaluates the rule, so give it an engine of its own, whose state is thrown away."""
    firing = None if instance.is_each else instance.firing
    try:
        value = instance.when()
        truth, error = None if value is UNKNOWN else bool(value), None
    except Exception as failure:
        truth, error = None, f"`when` fails: {failure}"
    notice = compose(instance, None, engine.notifier.composer.score(instance))
    if firing:
        state, why = "firing", _firing(engine, instance, firing, notice.topic)
    else:
        is_pending = truth and instance.has_progress
        state = "pending" if is_pending else "unknown" if truth is None else "quiet"
        why = [error or _not_firing(engine, instance, truth)]
    why += _doubts(instance)
    why += _occasions(engine, instance)
    if not firing:
        if asked := engine.llm_queue.waiting(instance.rule.name):
            why.append(f"firings that wait for the model's answer: {asked}")
        why += _outlook(engine, instance, notice.topic)
    why += _groups(engine, instance)
    return {
        "rule": instance.rule.name,
        "key": instance.key,
        "state": state,
        "when": instance.rule.condition,
        "why": why,
        "inputs": abridged(notice.inputs, 1000),
    }


def _doubts(instance: RuleInstance) -> list[str]:
    """What it read that is not what it seems."""
    found = [
        f"{key} has no value, so its age is the time that the rules have waited for one"
        for key, cached in sorted(instance.cached_keys.items())
        if cached.is_aged and not cached.exists
    ]
    found += _missing_fields(instance)
    if error := instance.failed_reading():
        found.append(f"the latest run failed, so nothing clears until one works: {error}")
    return found


def _missing_fields(instance: RuleInstance) -> list[str]:
    """The fields that `when` and `clear` read, and that the latest value of their key lacks."""
    found, compiled = [], instance.compiled
    trees = [each.tree for each in (compiled.when, compiled.clear) if each]
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.Subscript(whole, ast.Constant(str(field))):
                if isinstance(table := _value_of(whole, instance), dict) and field not in table:
                    names = [str(name)[:100] for name in islice(table, 1000)]
                    hint = f"it has {', '.join(names[:12]) or 'none'}" + ", …" * (len(names) > 12)
                    if near := get_close_matches(field, names, n=1):
                        hint = f'did you mean "{near[0]}"?'
                    found.append(f'the latest {ast.unparse(whole)} has no field "{field}"; {hint}')
    return list(dict.fromkeys(found))


def _value_of(node: ast.expr, instance: RuleInstance) -> Any:
    """Of a key, or of a field within one. Anything else gives None."""
    match node:
        case ast.Subscript(whole, ast.Constant(str(field))):
            table = _value_of(whole, instance)
            return table.get(field) if isinstance(table, dict) else None
        case ast.Call(ast.Name("key"), [ast.Constant(str(key))]):
            cached = instance.cached_keys.get(key)
        case ast.Name(name) if name == IT:
            cached = instance.it
        case _:
            cached = instance.cached_keys.get(ast.unparse(node))
    return cached.value if cached else None


def _occasions(engine: Engine, instance: RuleInstance) -> list[str]:
    """When the rule will next be looked at, other than for a write of a key in `when`."""
    rule, clock, found = instance.rule, engine.clock, []
    if schedule := engine.schedules.get(rule.name):
        due = schedule.next - clock.skew
        wait = format_duration(max(0.0, due - clock.now))
        found.append(f"its next run is at {clock.local(due):%a %F %T}, in {wait}")
    if rule.triggers:
        found.append(f"it fires for writes of {', '.join(rule.triggers)}")
    if instance.compiled.when.reads_calendar and rule.on == "change":
        clock.wake = inf
        instance.test(instance.when)
        if clock.wake < inf:
            found.append(f"with no write, it looks again at {clock.local(clock.wake):%a %F %T}")
    return found


def _firing(engine: Engine, instance: RuleInstance, firing: Firing, topic: str) -> list[str]:
    now, rule = engine.clock.now, instance.rule
    ends = f"`{rule.clear}`" if rule.clear else "`when` is false"
    why = [f"it fired {format_duration(now - firing.since)} ago, and stays so until {ends}"]
    if carried := instance.carried:
        if instance.it and not instance.it.exists:
            why.append("its key has not come back since the reboot")
        elif not instance.has_cleared(instance.test(instance.when)) and carried.is_in_doubt:
            why.append("it would clear, but only for what the reboot took: a key, age or window")
    if firing.acknowledged:
        who, at = firing.acknowledged
        why.append(f"{who} acknowledged it {format_duration(now - at)} ago")
    elif rule.escalate and not firing.escalation:
        when = "at its action's limit"
        if rule.escalate.after:
            when = f"{format_duration(rule.escalate.after)} after somebody is told"
        why.append(f"it will escalate to {rule.escalate.action} {when}")
    for name, part in firing.named_parts():
        title = "escalation: " if name == ESCALATION else f"{name}: " if name else ""
        why += [title + line for line in _progress(engine, instance, name, part, topic)]
    return why


def _progress(
    engine: Engine, instance: RuleInstance, name: str | None, part: Firing, topic: str
) -> list[str]:
    """How far one notice of a firing has come."""
    now, action = engine.clock.now, action_of(instance.compiled, name)
    why = [f"last decision: {part.last}"] if part.last else []
    soon = "" if part.due is None else f"in {format_duration(max(0.0, part.due - now))}"
    if part.waiting in ("limit", "governor", "rule"):  # a restored engine retries at once
        why.append(_WAITS[part.waiting])
    elif part.waiting:
        why.append(", ".join(filter(None, (_WAITS[part.waiting], soon))))
    elif soon and name == ESCALATION:
        why.append(f"{action} runs {soon}, unless somebody runs `shoal ack`")
    elif soon:
        why.append(f"it will remind {soon}")
    if part.waiting in ("limit", "governor"):
        why += [
            hold.reason
            + ("" if hold.until == inf else f": {format_duration(hold.until - now)} to go")
            for hold in _holds(engine, instance, name, topic)
        ]
    return why


def _holds(
    engine: Engine, instance: RuleInstance, part: str | None, topic: str
) -> list[NoticeHold]:
    notifier, rule = engine.notifier, instance.rule
    if rule.group and not notifier.governor.holds_topic(topic, rule.urgent):
        topic = notifier.groups.topic(rule.name, topic)
    notice = replace(compose(instance, None, 1.0), part=part)
    holds = notifier.limiter.find_holds(action_of(instance.compiled, part), notice, topic)
    return [hold for hold in holds if hold]


def _groups(engine: Engine, instance: RuleInstance) -> list[str]:
    now = engine.clock.now
    return [
        f"a group of {kind} notices goes to {action} in {format_duration(max(0.0, due - now))}"
        for kind, action, due in engine.notifier.groups.closing_times(instance.rule.name)
    ]


def explain_digest(engine: Engine) -> dict[str, Any]:
    """When the next digest is due, what would hold it, and what it would say now."""
    digest, settings, clock = engine.notifier.digest, engine.policy.governor.digest, engine.clock
    assert digest and settings
    holds = engine.notifier.limiter.find_holds(settings.action, standalone(DIGEST, DIGEST, "", {}))
    due = clock.now if digest.is_due else digest.schedule.next - clock.skew
    return {
        "action": settings.action,
        "due": clock.local(due).isoformat(timespec="seconds"),
        "held_by": [hold.reason for hold in holds if hold],
        "message": digest.preview(),
    }


def _not_firing(engine: Engine, instance: RuleInstance, truth: bool | None) -> str:
    now, compiled = engine.clock.now, instance.compiled
    if truth is None:
        absent = sorted(cached.key for cached in instance.read_by_when if not cached.exists)
        cause = (
            f"no value for {', '.join(absent)}"
            if absent
            else "a field or an earlier value is missing, or a window is too empty"
        )
        return f"`when` is unknown: {cause}"
    if not truth:
        return "`when` is false"
    if now < instance.cooldown_end:
        left = format_duration(instance.cooldown_end - now)
        return f"`when` is true, but the cooldown has {left} left"
    if instance.state is CLEARED:
        return "`when` is true, but so is `clear`, which ended its last firing"
    needed, last = compiled.of_writes or (0, 0)
    if (count := instance.recent_results.bit_count()) < needed:
        return f"`when` was true for {count} of the last {last} writes, and {needed} are needed"
    if instance.true_since is not None and now < instance.true_since + compiled.for_seconds:
        so_far = format_duration(now - instance.true_since)
        needed_time = format_duration(compiled.for_seconds)
        return f"`when` has been true for {so_far}, and must be for {needed_time}"
    if instance.rule.schedule:
        return "it waits for its schedule"
    if instance.is_each:
        return "`when` is true of the latest write; the rule fires only as writes arrive"
    if instance.rule.on == "heartbeat" and engine.heartbeat:
        wait = format_duration(max(0.0, engine.heartbeat.next - now))
        return f"`when` is true, and the rule looks at the next heartbeat, in {wait}"
    return "`when` is true, and the rules have not seen that yet"


def _learned_route(engine: Engine, instance: RuleInstance, part: str | None, route: str) -> str:
    """What the rule's past cases would make of it. `route` is where it goes without them."""
    if not instance.rule.learn:
        return route
    cause = max(instance.causes, key=lambda cached: cached.time, default=None)
    notice = engine.notifier.composer.compose(instance, cause, part)
    learning = engine.notifier.learning
    if recall := learning.recall(notice):
        what = "act" if recall.outcome == "act" else "stay silent"
        return f"{what}, as it has {recall.reason} ({recall.cases[0].message})"
    if not notice.features:
        return f"{route}; its values are too large to be learned"
    return f"{route}; its past cases ({learning.count(notice.rule):,}) do not settle this one"


def _outlook(engine: Engine, instance: RuleInstance, topic: str) -> list[str]:
    notifier, compiled, found = engine.notifier, instance.compiled, []
    if inhibitor := notifier.inhibitor(instance.rule.name, instance.key):
        found.append(f"it would be held: {inhibitor} is firing")
    for part in compiled.parts or (None,):
        obstacles = []
        if unsure := notifier.judge.doubt(compiled, part, notifier.composer.score(instance, part)):
            blocked = engine.llm_queue.why_unavailable()
            route = f"use its fallback: {blocked}" if blocked else f"go to the model: {unsure}"
            obstacles.append(_learned_route(engine, instance, part, route))
        obstacles += [f"be held: {hold.reason}" for hold in _holds(engine, instance, part, topic)]
        found += [f"{part or 'it'} would {what}" for what in obstacles]
    return [f"if it fired now, {what}" for what in found]
