"""From when each rule may differ from its backtest.

Each allowance names its entry in docs/guarantees.md, "Where the daemon differs from a backtest".
"""

from datetime import datetime
from math import inf

from tests.simulation.histories import GROUP_SECONDS, PERSISTENT, SCHEDULE_SECONDS
from tests.simulation.machine import EPOCH
from tests.simulation.oracle.evidence import UNDELIVERED
from tests.simulation.world import GRACE

_LIMITED = {"limited", "page"}
_START_UP = 5.0
_KEYS_RETURN = 30.0  # for which an escalation waits after a reboot
_BEAT = 1.02  # within which the rules notice a step of the clock


def allowances(evidence):
    """By rule: (from when, entry)."""
    rules = evidence.setup.rules
    allowed = {r.name: first for r in rules if (first := min(_reasons(evidence, r), default=None))}
    for _ in rules:  # a rule that differs takes along those that it can hold back
        for rule in rules:
            for other in rules:
                is_shared = rule.is_limited and {*other.actions} & {*rule.actions} & _LIMITED
                if other.name in allowed and (is_shared or other.name in (rule["unless"] or ())):
                    allowed[rule.name] = min(allowed.get(rule.name, (inf,)), allowed[other.name])
    return allowed


def _reasons(evidence, rule):
    """(from when, entry) for each difference that applies to the rule."""
    trace = evidence.trace
    for start, end in trace.outages:
        for entry in _differences_in_outage(evidence, rule, start, end):
            yield start, entry
    for reboot in trace.reboots:
        if _may_differ_after(evidence, rule, reboot):
            yield evidence.outage_at(reboot.off)[0], "Reboots"
    for at in trace.times("step_clock") if rule["schedule"] else ():
        yield evidence.outage_at(at)[0], "Schedules"
    for start in trace.starts[1:] if rule["unless"] else ():
        end = start + _START_UP + GROUP_SECONDS * bool(rule["group"])
        if _is_due(evidence, rule, stopped := evidence.outage_at(start)[0], end):
            yield stopped, "Start-up"
    if rule.is_each and (rule.is_paced or any(other["unless"] for other in evidence.setup.rules)):
        for each, _ in evidence.changes(rule, 0, inf):
            if each.origin == "retained":
                yield each.at, "Retained messages"
    for at, record in evidence.actual[rule.name] if rule.is_limited else ():
        if trace.tasks.get(record["id"]) in UNDELIVERED or evidence.is_forgotten(record):
            yield at, "Failed actions"


def _is_due(evidence, rule, start, end):
    return any(start - GRACE <= at <= end for at, _ in evidence.expected[rule.name])


def _hold_lifts(evidence, rule, start, end):
    """Whether a notice was held until some time in the outage. Records give whole seconds."""
    ends = (record.get("until") for at, record in evidence.expected[rule.name] if at <= start)
    times = (datetime.fromisoformat(until).timestamp() - EPOCH for until in ends if until)
    return any(start - 1 <= at <= end for at in times)


def _is_acknowledged(evidence, rule, start, end):
    return any(
        each.acknowledged == rule.name and start <= each.at <= end for each in evidence.inputs
    )


def _differences_in_outage(evidence, rule, start, end):
    # However short the outage, what counts from its end may change places with another timer.
    gathered = end + GROUP_SECONDS * bool(rule["group"])
    if rule.is_paced and end > start and _is_due(evidence, rule, start, gathered):
        yield "Lateness"
    if rule.is_limited and end - start > GRACE and _hold_lifts(evidence, rule, start, end):
        yield "Lateness"
    if rule["schedule"] and (start - GRACE) // SCHEDULE_SECONDS < end // SCHEDULE_SECONDS:
        yield "Schedules"
    if _is_acknowledged(evidence, rule, start, end) and (
        evidence.changes(rule, start, end) or _is_due(evidence, rule, start, end)
    ):
        yield "Acknowledgements"
    is_stepped = any(start - _BEAT <= at <= end for at in evidence.trace.times("step_clock"))
    for each, key in evidence.changes(rule, start, end):
        if each.origin == "reboot":
            continue
        if key in each.ended:
            yield "Ended keys"
        elif key in evidence.setup.without_history or (
            key == "m.x" and _outran_history(evidence, start, end)
        ):
            yield "Unread values"
        elif is_stepped and (rule.is_paced or rule.looks_back or rule["group"]):
            yield "Clock steps"


def _outran_history(evidence, start, end):
    """Whether MQTT wrote more than a history held, which a full board had shortened."""
    lengths = [length for at, length in evidence.trace.histories if start <= at <= end]
    is_filled = any(at <= end for at in evidence.trace.times("fill"))
    return is_filled and len(lengths) > min(lengths, default=0)


def _may_differ_after(evidence, rule, reboot):
    calm, off, on, rolled_back, is_restored = reboot
    if PERSISTENT in rule.reads and "age(" in rule["when"] and is_restored:
        forgets = bool(evidence.trace.times("step_clock"))
    else:
        forgets = rule.looks_back or rule.has_instances
    unread = evidence.changes(rule, calm, off) + evidence.changes(rule, on, on + GRACE)
    return (
        forgets
        or on in evidence.damaged
        or (rolled_back and PERSISTENT in rule.reads)
        or (rule.is_paced and evidence.trace.times("step_clock"))
        or any(each.origin != "reboot" for each, _ in unread)
        or (calm < off and _is_due(evidence, rule, calm, off))
        or any(
            calm < at <= off and evidence.is_unsaved(at, r) for at, r in evidence.actual[rule.name]
        )
        or evidence.changes(rule, on, inf, evidence.stale)
        or any(
            calm - GRACE <= at <= on + _KEYS_RETURN and "escalation" in record
            for at, record in evidence.expected[rule.name]
        )
    )
