"""Checks of what the rules decided: against the backtest, and then against their promises."""

from collections import Counter, defaultdict
from datetime import datetime
from itertools import pairwise, zip_longest
from math import inf

from tests.simulation.histories import (
    ACTIONS,
    DIGEST_AT,
    GAP_SECONDS,
    GROUP_SECONDS,
    LIMIT,
    LIMIT_SECONDS,
    PERSISTENT,
    SCHEDULE_SECONDS,
)
from tests.simulation.oracle.evidence import PROMPT, UNDELIVERED, Fault, show
from tests.simulation.world import GRACE

_LAG = 2.0  # within which a late notice counts as of its cause
_NOTES_SAVED = 3.1  # every 2 s, by a capture that oversleeps


def faults(evidence, allowed):
    for rule in evidence.setup.rules:
        yield from _compare(evidence, rule, allowed.get(rule.name, (inf,))[0])
        if rule["schedule"]:
            yield from _check_runs(evidence, rule)
        elif rule.name in allowed and rule.is_each:
            yield from _check_events(evidence, rule)
        elif rule.name in allowed:
            yield from _check_alarm(evidence, rule, allowed[rule.name][0])
    yield from _check_digest(evidence, allowed)
    yield from _check_limits(evidence)
    yield from _check_records(evidence)


def _compare(evidence, rule, allowed_from):
    until = min(allowed_from, evidence.trace.end) - PROMPT
    expected, actual = _by_key(evidence.expected[rule.name]), _by_key(evidence.actual[rule.name])
    for key in sorted({*expected, *actual}):
        for wanted, got in zip_longest(expected[key], actual[key]):
            if (not wanted or wanted[0] >= until) and (not got or got[0] >= until):
                break
            if not wanted or not got or _gist(wanted[1]) != _gist(got[1]):
                kind = "is missing" if not got else "differs" if wanted else "was invented"
            elif got[0] < wanted[0] - PROMPT:
                kind = "came early"
            elif got[0] > evidence.outage_at(wanted[0])[1] + PROMPT:
                kind = "came late"
            else:
                continue
            yield Fault(f"a notice {kind}", f"{rule.name}: {show(got)}, for {show(wanted)}")
            return


def _check_events(evidence, rule):
    """An `each` rule invents no event, repeats none, and loses no line of a log."""
    if len(rule.reads) > 1 or rule["group"]:
        return
    for action in rule.actions:
        records = [r for _, r in evidence.actual[rule.name] if r["action"] == action]
        yield from _check_events_to(evidence, rule, action, records)


def _check_events_to(evidence, rule, action, records):
    true = Counter(record["message"] for _, record in evidence.true_notices(rule))
    told = Counter(map(_said, records))
    if rule.has_window:  # after a write that was missed, any may be a rise
        true = Counter(str(each.values.get(key)) for each, key in evidence.changes(rule, 0, inf))
    if extra := told - true:
        yield Fault("an event was invented or repeated", f"{rule.name}: {[*extra]}")
    if rule.reads == ("log",) and not (rule["cooldown"] or rule["unless"] or rule.is_limited):
        is_durable = ACTIONS[action].get("durable", True)
        kept = {
            _said(record)
            for record in records
            if not is_durable
            or record["id"] in evidence.trace.tasks
            or evidence.is_forgotten(record)
        }
        if lost := true.keys() - kept:
            yield Fault("a line's notice was lost", f"{rule.name}: {sorted(lost)}")


def _check_runs(evidence, rule):
    """A schedule runs no more than once for each of its times, wherever the clock is set."""
    runs = Counter(
        (datetime.fromisoformat(record["time"]).timestamp() + GRACE) // SCHEDULE_SECONDS
        for at, record in evidence.actual[rule.name]
        if record["action"] == rule.actions[0]
        and not any(each.calm <= at <= each.off for each in evidence.trace.reboots)
    )
    if max(runs.values(), default=0) > 1 and not evidence.damaged:
        yield Fault("a scheduled run was repeated", rule.name)


def _check_alarm(evidence, rule, since):
    """No all-clear is given while the condition holds, and none is left out."""
    trace, truth = evidence.trace, _by_key(evidence.true_notices(rule))
    for at, record in evidence.actual[rule.name]:
        for key in record.get("group") or [record["key"] or ""]:
            start = evidence.outage_at(at)[0] - PROMPT
            for _ in range(2 * bool(rule["group"])):  # it may wait in its alarm's group too
                start = evidence.outage_at(start - GROUP_SECONDS)[0] - PROMPT
            if record["outcome"] != "resolved" or at < since:
                continue
            # A window that has lost samples is judged by the later ones.
            if rule.has_window and any(
                e.origin != "reboot" for e, _ in evidence.changes(rule, since, at)
            ):
                continue
            if evidence.changes(rule, since, at, _forgotten_replays(evidence)):
                continue
            if _holds(truth[key], start, at + PROMPT):
                yield Fault("a false all-clear", f"{rule.name}: {show((at, record))}")
    if rule.has_window or rule.has_instances or rule["clear"]:
        return
    sent = [(at, r) for at, r in evidence.actual[rule.name] if r["task"]]
    if sent and evidence.is_unsaved(*sent[-1]):
        return
    if not _is_known_at_end(evidence, rule) or any(at > trace.end - 6 for at, _ in truth[""]):
        return
    is_true = _holds(truth[""], trace.end, trace.end)
    is_told = bool(sent) and sent[-1][1]["outcome"] == "act"
    may_wait = rule["unless"] or rule.is_limited or " of " in (rule["for"] or "")
    if is_told and not is_true and _is_owed_all_clear(rule, sent):
        yield Fault("an alarm was never resolved", rule.name)
    elif is_true and not (is_told or may_wait):
        yield Fault("silence, though the condition holds", rule.name)


def _forgotten_replays(evidence):
    """Those that pass for news, since their capture had not yet saved its notes ("Reboots")."""
    trace = evidence.trace
    written = [each.at for each in trace.inputs if "m.x" in each.values]
    stops = [at for fault in ("kill", "stop", "pause") for at in trace.times(fault, "mqtt")]
    for reboot in trace.reboots:
        last = max((at for at in written if at <= reboot.off), default=-inf)
        ran_until = min([reboot.off, *(at for at in stops if at >= last)])
        if ran_until < last + _NOTES_SAVED:
            return [each for each in evidence.stale if each.at >= reboot.on]
    return []


def _is_known_at_end(evidence, rule):
    if evidence.damaged:  # the rules no longer know what they have told
        return False
    if PERSISTENT in rule.reads and any(each.rolled_back for each in evidence.trace.reboots):
        return False
    if evidence.changes(rule, 0, inf, evidence.stale):
        return False
    present = {key: key in each.values for each, key in evidence.changes(rule, 0, inf)}
    return "(" in rule["when"] or all(present.get(key) for key in rule.reads)


def _check_digest(evidence, allowed):
    """It comes once. It is the backtest's, unless a rule may differ before it."""
    trace, actual = evidence.trace, evidence.actual["digest"]
    saved = [record for at, record in actual if not evidence.is_unsaved(at, record)]
    if len(saved) > 1 and not evidence.damaged:
        yield Fault("a digest was repeated", show(actual[-1]))
    start, end = evidence.outage_at(DIGEST_AT)
    differences = [allowed[r.name][0] for r in evidence.setup.rules if r.name in allowed]
    differences += trace.times("step_clock") + evidence.damaged
    if start < end or min(differences, default=inf) < DIGEST_AT + PROMPT:
        return
    is_reworded = any(at < DIGEST_AT + PROMPT for at in trace.starts[1:])  # "Start-up"
    lines = 1 if is_reworded else None  # the first has the count
    for wanted, got in zip_longest(evidence.expected["digest"][:1], actual[:1]):
        said = [each and each[1]["message"].splitlines()[:lines] for each in (wanted, got)]
        if said[0] != said[1]:
            yield Fault("a digest differs", f"{show(got)}, for {show(wanted)}")


def _check_limits(evidence):
    """Whatever else differs, no limit is passed."""
    trace = evidence.trace
    if evidence.damaged or (trace.reboots and trace.times("step_clock")):
        return  # "Reboots": only the wall clock tells how long the machine was off
    sent = [
        (at, record)
        for at, record in trace.notices
        if record["outcome"] == "act" and trace.tasks.get(record["id"]) not in (None, *UNDELIVERED)
    ]
    urgent = {rule.name for rule in evidence.setup.rules if rule["urgent"]}
    limited = [at for at, r in sent if r["action"] == "limited"]
    pages = [at for at, r in sent if r["action"] == "page" and r["rule"] not in urgent]
    for times, count, span in (limited, LIMIT, LIMIT_SECONDS), (pages, 1, GAP_SECONDS):
        for first, last in zip(times, times[count:], strict=False):
            if last - _decided_from(evidence, first) < span - _LAG - PROMPT:
                yield Fault("a limit was passed", f"at {first:.3f} and {last:.3f}")


def _decided_from(evidence, at):
    """A commit that was refused or paused holds notices that were decided earlier."""
    return evidence.outage_at(at)[0]


def _check_records(evidence):
    trace = evidence.trace
    ids = Counter(record["id"] for _, record in trace.notices)
    published = Counter(trace.published)
    for id, count in (ids | published).items():
        if count > 1:
            yield Fault("an id was used or published twice", id)
    for at, record in trace.notices:
        is_cut_off = any(each.calm <= at <= each.off for each in trace.reboots)
        if not (published[record["id"]] or is_cut_off or trace.times("fill")):
            yield Fault("a decision was not published", show((at, record)))
    for rule in evidence.setup.rules:
        if rule["message"] and len(rule.reads) == 1:
            for notices in _by_key(evidence.actual[rule.name]).values():
                for (_, before), (at, record) in pairwise(notices):
                    if record["outcome"] == "resolved" and _repeats_value(before, record):
                        yield Fault("an all-clear shows the old value", show((at, record)))


def _by_key(notices):
    found = defaultdict(list)
    for at, record in notices:
        found[record["key"] or ""].append((at, record))
    return found


def _holds(truth, start, end):
    """Whether a bare rule was firing for all of that time."""
    before = [record["outcome"] for at, record in truth if at <= start]
    return before[-1:] == ["act"] and not any(start < at <= end for at, _ in truth)


def _is_owed_all_clear(rule, sent):
    """An action that only escalations use hears of the end only if it heard of the firing."""
    action = rule["resolved"]
    if action in rule.actions or action != (rule["escalate"] or {}).get("action"):
        return True
    return [record["outcome"] for _, record in sent if record["action"] == action][-1:] == ["act"]


def _said(record):
    """The message, less its count of the notices that were held."""
    return record["message"].partition(" (")[0]


def _gist(record):
    return record["outcome"], record["action"], _said(record)


def _repeats_value(firing, resolved):
    return resolved["message"] == f"Resolved: {_said(firing)}"
