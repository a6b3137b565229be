"""What `shoal check` says of the rules: each one's route, and how the config's own tests end."""

import os
import time
from collections.abc import Iterator
from datetime import datetime
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from shoal.decide.expression import Expression
from shoal.decide.policy import Fusion
from shoal.decide.rule import Rule, doubt, fallback, fast_score
from shoal.decide.schedule import next_run
from shoal.decide.scope import Scope
from shoal.units import format_duration
from shoald.backtest import _config_tests, _pitfalls
from shoald.config import Config
from shoald.pipeline import Pipeline

_HARDLY = 95  # models seldom give more


class Review(NamedTuple):
    lines: list[str]
    failed: bool


def review(pipeline: Pipeline) -> Review:
    config = pipeline.config
    lines: list[str] = []
    for rule in config.rule:
        lines += _describe(rule, config)
        lines += [f"  warning: {why}" for why in pipeline.silent_rules[rule.name]]
        pitfalls = _pitfalls.of_rule(rule, config, pipeline.rules.policy.events)
        lines += [f"  warning: {why}" for why in pitfalls]
    for rule in pipeline.rules.policy.rules[len(config.rule) :]:  # those that Shoal adds
        lines += _describe(replace(rule, trigger=()), config)
    lines += _approvals(config)
    if digest := config.governor.digest:
        lines.append(f"digest -> {digest.action}: daily at {digest.at}, if anything was held")
    lines += [f"warning: {why}" for why in (*pipeline.idle_fields, *_pitfalls.of_governor(config))]
    if config.llm and (name := config.llm.api_key_env) and not os.environ.get(name):
        lines.append(f"warning: {name}, of llm.api_key_env, is not set here")
    failed, read = False, _config_tests.keys_read(pipeline) if config.test else set()
    for number, test in enumerate(config.test, start=1):
        failures = list(_config_tests.failures(test, pipeline))
        lines.append(f"test {test.name or number}: {'FAILED' if failures else 'passed'}")
        lines += [f"  {failure}" for failure in failures]
        lines += [f"  warning: {why}" for why in _config_tests.unread_keys(test, pipeline, read)]
        failed |= bool(failures)
    return Review(lines, failed)


def _approvals(config: Config) -> Iterator[str]:
    for name, action in config.action.items():
        if approve := action.approve:
            which = f"a run for which {approve.when}" if approve.when else "each run"
            yield (
                f"action {name}: {which} waits up to {format_duration(approve.within)} for "
                f"approval by `shoal approve`, and {approve.via} asks for it, even in quiet hours"
            )


def _describe(rule: Rule, config: Config) -> Iterator[str]:
    for action in rule.action_names:
        yield from _route(rule, action, config)
    yield from (f"  {line}" for line in chain(_occasions(rule, config), _follow_ups(rule, config)))


def _route(rule: Rule, action: str, config: Config) -> Iterator[str]:
    disturbs, choices = config.action[action].disturbs, rule.actions or (action,)
    low, high = (
        fast_score(
            bound if isinstance(rule.value, str) else rule.value,
            bound if isinstance(rule.urgency, str) else rule.urgency,
            disturbs=disturbs,
            is_quiet=False,
        )
        for bound in (0.0, 1.0)
    )
    score = f"score {high:.2f}" if low == high else f"score {low:.2f} to {high:.2f}"
    unsure = doubt(rule, high, 0)
    if rule.urgent:
        route = "acts at once, being urgent"
    elif unsure:
        route = f"{unsure}, so it {_slow_route(rule, high, config)}"
    elif doubt(rule, low, 0):
        route = f"acts at once above 0.70; else it {_slow_route(rule, 0.7, config)}"
    else:
        route = "acts at once"
    yield f"rule {rule.name} -> {', '.join(choices)}: {score}; {route}"
    if config.llm and doubt(rule, low, 0):
        if len(rule.actions) > 1 and not _only_chooses(rule, config):
            yield "  with a lower score, the action that the model chose does not run"
        lines = _with_model(rule, action, high if unsure else 0.7, config.llm)
        yield from (f"  {line}" for line in lines)
    if disturbs and not (rule.urgent or unsure):
        count = next(n for n in range(1, 9) if doubt(rule, high, n))
        dismissals = f"{count} dismissal{'s' * (count > 1)}"
        yield f"  after {dismissals}, it {_slow_route(rule, high, config)}"
    if limits := list(_limits(rule, choices, config)):
        yield f"  can be held by: {'; '.join(limits)}"
    yield from (f"  warning: {warning}" for warning in _warnings(rule, config, high))


def _occasions(rule: Rule, config: Config) -> Iterator[str]:
    if rule.schedule:
        first = next_run(rule.schedule, time.time(), config.zone)
        runs = first, next_run(rule.schedule, first, config.zone)
        shown = (f"{datetime.fromtimestamp(run, config.zone):%a %F %T %Z}" for run in runs)
        late = f"made up within {format_duration(rule.catch_up_seconds)}"
        late = late if rule.catch_up_seconds else "not made up"
        yield f"runs next at {', then '.join(shown)}; a missed run is {late}"
    if rule.triggers:
        yield f"fires for writes of {', '.join(rule.triggers)}; other keys only guard it"
    if rule.by:
        yield f"has an instance for each value of {rule.by}"
    when = Expression(rule.condition)
    if when.reads_calendar:
        how = "is woken by" if rule.on == "change" else "is guarded by"
        yield f"{how} the clock, in {config.timezone or 'the local zone'}"
    if when.rules:
        yield f"depends on whether these are firing: {', '.join(sorted(when.rules))}"


def _follow_ups(rule: Rule, config: Config) -> Iterator[str]:
    for name in rule.action_names:
        action = config.action[name]
        if action.exhausted:
            often = "once" if rule.on == "each" else "once for each new firing"
            yield f"when {name} would pass its limit, {action.exhausted} runs instead, {often}"
        is_passing = action.kind == "webhook" and not (action.disturbs or rule.urgent)
        if is_passing and config.governor.quiet_hours and "quiet_hours" in config.governor_fields:
            yield f"{name} runs in quiet hours too, since it has no `disturbs = true`"
    if rule.group:
        what = "fire, or resolve," if rule.resolved else "fire"
        wait = format_duration(rule.group)
        yield f"waits {wait}, and sends one notice for all the instances that {what} in that time"
    if escalate := rule.escalate:
        after, action = escalate.after, config.action[escalate.action]
        when = (
            f"{format_duration(after)} after its first notice" if after else "at its action's limit"
        )
        yield f"escalates to {escalate.action} {when}, unless acknowledged"
        holds = [f"the limit of {escalate.action}, {action.limit}"] if action.limit else []
        if action.disturbs:
            governor = config.governor
            holds += ["a mute"]
            holds += [f"{governor.urgent_per_hour} urgent notices an hour"] * action.rationed
            if not rule.urgent:
                holds += [f"quiet hours {governor.quiet_hours}"] * bool(governor.quiet_hours)
                holds += ["a mode"] * bool(governor.silent_modes) + ["a dislike"]
        if holds := holds + [f"rule {name}" for name in rule.unless]:
            yield f"its escalation can be held by: {'; '.join(holds)}"


def _only_chooses(rule: Rule, config: Config) -> bool:
    return len(rule.actions) > 1 and any(config.action[name].schema for name in rule.actions)


def _slow_route(rule: Rule, score: float, config: Config) -> str:
    fusion = config.llm
    otherwise = "acts" if fallback(rule, score) == "act" else "stays silent"
    if fusion is None:
        return f"{otherwise} by its fallback, as there is no [llm]"
    if _only_chooses(rule, config):
        return f"runs whichever action the model chooses, and {otherwise} without an answer"
    return f"needs {fusion.needed(score)} of 100 from the model, and {otherwise} without an answer"


def _with_model(rule: Rule, action: str, score: float, fusion: Fusion) -> Iterator[str]:
    if rule.evidence:
        within = format_duration(fusion.timeout)
        yield f"before it asks, it runs {', '.join(rule.evidence)}, for {within} at most"
    if rule.learn:
        yield "it learns from the model's answers and from feedback, and asks what is left"
    down = "while the model is down, slow or over its budget"
    down += ", and past cases do not settle it" * rule.learn
    if fallback(rule, score) == "act":
        yield f'{down}, it will act and run {action} unjudged; fallback = "silence" prevents that'
    else:
        yield f'{down}, it stays silent; fallback = "act" would run {action} instead'


def _limits(rule: Rule, choices: tuple[str, ...], config: Config) -> Iterator[str]:
    governor = config.governor
    guarded = [config.action[name] for name in choices if config.action[name].disturbs]
    if any(action.rationed for action in guarded):
        if rule.urgent:
            yield f"{governor.urgent_per_hour} urgent notices an hour"
        else:
            yield f"{governor.per_hour} an hour and {governor.per_day} a day"
            yield f"{governor.per_topic} a day on a topic"
            yield from [f"a gap of {format_duration(governor.gap)}"] * bool(governor.gap)
    if guarded:
        if not rule.urgent:
            yield from [f"quiet hours {governor.quiet_hours}"] * bool(governor.quiet_hours)
            yield from [f"modes {', '.join(governor.silent_modes)}"] * bool(governor.silent_modes)
            yield "a dislike"
        yield "a mute"
    for name in choices:
        if limit := config.action[name].limit:
            by = config.action[name].limit_by
            yield f"the limit of {name}, {limit}" + (f" for each {by}" if by else "")
    if rule.cooldown:
        yield f"a cooldown of {format_duration(rule.cooldown)}"
    yield from (f"rule {name}" for name in rule.unless)


def _warnings(rule: Rule, config: Config, score: float) -> Iterator[str]:
    if doubt(rule, score, 0):
        if config.llm is None and fallback(rule, score) == "silence":
            yield 'it can never act: add an [llm], raise its value, or set fallback = "act"'
        elif (
            config.llm
            and not _only_chooses(rule, config)
            and (needed := config.llm.needed(score)) >= _HARDLY
        ):
            how = "never" if needed > 100 else "hardly"
            yield f"it can {how} act on the model's answer: raise its value, or lower llm.act"
    if rule.urgent and (rule.ask or rule.actions or rule.context or rule.fallback):
        yield "an urgent rule skips the model, so ask, actions, context and fallback are unused"
    is_fixed = not (isinstance(rule.value, str) or isinstance(rule.urgency, str))
    if rule.urgent or (is_fixed and not doubt(rule, score, 0)):
        until = "" if rule.urgent else " until its notices are dismissed: add `ask`"
        for name in ("evidence", "learn") if rule.urgent else ("actions", "evidence", "learn"):
            if getattr(rule, name):
                yield f"it is sure, so `{name}` is unused{until}"
    elif rule.learn and rule.evidence:
        yield "learning does not see the evidence: a case like a past one is answered without it"
    when = Expression(rule.condition)
    if not (when.keys or when.stateful) and _is_never_true(when):
        yield "it can never act: `when` reads no key, and is not true"


def _is_never_true(constant: Expression) -> bool:
    try:
        return not constant.bind(Scope({}))()
    except Exception:  # it may call an app's own function
        return True
