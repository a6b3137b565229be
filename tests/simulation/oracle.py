"""Judges a trace: the notices are those of a backtest, and some promises hold whatever happens.

A rule is compared notice by notice until one of the manual's differences applies to it. Each
allowance below names its entry in docs/guarantees.md, "Where the daemon differs from a backtest".
"""

from collections import Counter, defaultdict
from datetime import datetime
from fnmatch import fnmatchcase
from itertools import pairwise, zip_longest
from math import inf
from typing import NamedTuple

from tests.simulation import daemon
from tests.simulation.histories import (
    ACTIONS,
    GAP_SECONDS,
    GROUP_SECONDS,
    LIMIT,
    LIMIT_SECONDS,
    PERSISTENT,
    SCHEDULE_SECONDS,
)
from tests.simulation.world import GRACE

PROMPT = 0.15  # seconds within which rules that are running give a notice
_UNDELIVERED = "failed", "cancelled"
_LIMITED = {"limited", "page"}
_LAG = 2.0  # within which a late notice counts as of its cause
_START_UP = 5.0
_KEYS_RETURN = 30.0  # for which an escalation waits after a reboot
_NOTES_SAVED = 3.1  # every 2 s, by a capture that oversleeps
_BEAT = 1.02  # within which the rules notice a step of the clock


class Fault(NamedTuple):
    kind: str
    detail: str


class Oracle:
    def __init__(self, setup, folder, trace):
        self._setup, self._folder, self._trace = setup, folder, trace
        self._inputs, self._stale = _without_stale_replays(trace)
        self._expected = self._backtest(setup.text)
        self._actual = _by_rule(trace.notices)
        self._truth = None
        self._damaged = trace.times("damage", "decide.db")
        self.allowed = self._allowances()  # by rule: from when it may differ, and by which entry

    def faults(self):
        for name, error in self._trace.crashes:
            yield Fault(f"a process crashed: {type(error).__name__}", f"{name}: {error}")
        if self._damaged and not any("decide.db" in a["message"] for a in self._trace.alerts):
            yield Fault("a damaged file raised no alert", "decide.db")
        yield from self._check_log()
        yield from self._check_mqtt()
        for rule in self._setup.rules:
            yield from self._compare(rule)
            if rule["schedule"]:
                yield from self._check_runs(rule)
            elif rule.name in self.allowed:
                yield from self._check_events(rule) if rule.is_each else self._check_alarm(rule)
        yield from self._check_limits()
        yield from self._check_records()
        yield from self._check_tasks()
        yield from self._check_order()

    def _backtest(self, text):
        pipeline = daemon.compiled(text, self._folder)
        decisions = daemon.backtest(pipeline, self._inputs, self._trace.end)
        # A retained message is a state, and no event ("Retained messages").
        states = {str(i.values.get("m.x")) for i in self._inputs if i.origin == "retained"}
        events = {rule.name for rule in self._setup.rules if rule["on"] == "each"}
        return _by_rule(
            (at, record)
            for at, record in decisions
            if not (record["rule"] in events and record["message"] in states)
        )

    def _true_notices(self, rule):
        """Those of its bare condition, with no `for`, limit or inhibitor."""
        self._truth = self._truth or self._backtest(self._setup.bare_text)
        return [each for each in self._truth[rule.name] if each[1]["outcome"] != "acknowledged"]

    def _changes(self, rule, start, end, inputs=None):
        """(input, key) for each change in that time of a key that the rule reads."""
        return [
            (each, key)
            for each in (self._inputs if inputs is None else inputs)
            if start <= each.at <= end
            for key in (*each.values, *each.ended)
            if any(fnmatchcase(key, pattern) for pattern in rule.reads)
        ]

    def _outage_at(self, moment):
        found = [(a, b) for a, b in self._trace.outages if a - PROMPT <= moment <= b + PROMPT]
        return (found[0][0], found[-1][1]) if found else (moment, moment)

    # Where a rule may differ

    def _allowances(self):
        rules = self._setup.rules
        allowed = {r.name: first for r in rules if (first := min(self._reasons(r), default=None))}
        for _ in rules:  # a rule that differs takes along those that it can hold back
            for rule in rules:
                for other in rules:
                    is_shared = rule.is_limited and {*other.actions} & {*rule.actions} & _LIMITED
                    if other.name in allowed and (
                        is_shared or other.name in (rule["unless"] or ())
                    ):
                        allowed[rule.name] = min(
                            allowed.get(rule.name, (inf,)), allowed[other.name]
                        )
        return allowed

    def _reasons(self, rule):
        """(from when, entry) for each difference that applies to the rule."""
        trace = self._trace
        for start, end in trace.outages:
            for entry in self._differences_in_outage(rule, start, end):
                yield start, entry
        for reboot in trace.reboots:
            if self._may_differ_after(rule, reboot):
                yield self._outage_at(reboot.off)[0], "Reboots"
        for at in trace.times("step_clock") if rule["schedule"] else ():
            yield self._outage_at(at)[0], "Schedules"
        for start in trace.starts[1:] if rule["unless"] else ():
            if self._is_due(rule, stopped := self._outage_at(start)[0], start + _START_UP):
                yield stopped, "Start-up"
        if rule.is_each and (rule.is_paced or any(other["unless"] for other in self._setup.rules)):
            for each, _ in self._changes(rule, 0, inf):
                if each.origin == "retained":
                    yield each.at, "Retained messages"
        for at, record in self._actual[rule.name] if rule.is_limited else ():
            if trace.tasks.get(record["id"]) in _UNDELIVERED or self._is_forgotten(record):
                yield at, "Failed actions"

    def _is_due(self, rule, start, end):
        return any(start - GRACE <= at <= end for at, _ in self._expected[rule.name])

    def _is_acknowledged(self, rule, start, end):
        return any(
            each.acknowledged == rule.name and start <= each.at <= end for each in self._inputs
        )

    def _differences_in_outage(self, rule, start, end):
        if rule.is_paced and end - start > GRACE and self._is_due(rule, start, end):
            yield "Lateness"
        if rule["schedule"] and (start - GRACE) // SCHEDULE_SECONDS < end // SCHEDULE_SECONDS:
            yield "Schedules"
        if self._is_acknowledged(rule, start, end) and (
            self._changes(rule, start, end) or self._is_due(rule, start, end)
        ):
            yield "Acknowledgements"
        is_stepped = any(start - _BEAT <= at <= end for at in self._trace.times("step_clock"))
        for each, key in self._changes(rule, start, end):
            if each.origin == "reboot":
                continue
            if key in each.ended:
                yield "Ended keys"
            elif key in self._setup.without_history or (
                key == "m.x" and self._outran_history(start, end)
            ):
                yield "Unread values"
            elif is_stepped and (rule.is_paced or rule.looks_back):
                yield "Clock steps"

    def _outran_history(self, start, end):
        """Whether MQTT wrote more than a history held, which a full board had shortened."""
        lengths = [length for at, length in self._trace.histories if start <= at <= end]
        is_filled = any(at <= end for at in self._trace.times("fill"))
        return is_filled and len(lengths) > min(lengths, default=0)

    def _may_differ_after(self, rule, reboot):
        calm, off, on, rolled_back, is_restored = reboot
        if PERSISTENT in rule.reads and "age(" in rule["when"] and is_restored:
            forgets = bool(self._trace.times("step_clock"))
        else:
            forgets = rule.looks_back or rule.has_instances
        unread = self._changes(rule, calm, off) + self._changes(rule, on, on + GRACE)
        return (
            forgets
            or on in self._damaged
            or (rolled_back and PERSISTENT in rule.reads)
            or (rule.is_paced and self._trace.times("step_clock"))
            or any(each.origin != "reboot" for each, _ in unread)
            or (calm < off and self._is_due(rule, calm, off))
            or self._changes(rule, on, inf, self._stale)
            or any(
                calm - GRACE <= at <= on + _KEYS_RETURN and "escalation" in record
                for at, record in self._expected[rule.name]
            )
        )

    def _is_unsaved(self, at, record):
        """Whether a reboot came before the decision could be on disk ("Reboots")."""
        is_cut_off = any(each.calm <= at <= each.off for each in self._trace.reboots)
        return is_cut_off and record["id"] not in self._trace.tasks

    def _is_forgotten(self, record):
        """Whether its task ran, and was then dropped to make room ("A full board")."""
        trace, id = self._trace, record["id"]
        return (
            id not in trace.tasks and trace.times("fill") and any(p.id == id for p in trace.posts)
        )

    # The notices

    def _compare(self, rule):
        until = min(self.allowed.get(rule.name, (inf,))[0], self._trace.end) - PROMPT
        expected, actual = _by_key(self._expected[rule.name]), _by_key(self._actual[rule.name])
        for key in sorted({*expected, *actual}):
            for wanted, got in zip_longest(expected[key], actual[key]):
                if (not wanted or wanted[0] >= until) and (not got or got[0] >= until):
                    break
                if not wanted or not got or _gist(wanted[1]) != _gist(got[1]):
                    kind = "is missing" if not got else "differs" if wanted else "was invented"
                elif got[0] < wanted[0] - PROMPT:
                    kind = "came early"
                elif got[0] > self._outage_at(wanted[0])[1] + PROMPT:
                    kind = "came late"
                else:
                    continue
                yield Fault(f"a notice {kind}", f"{rule.name}: {_show(got)}, for {_show(wanted)}")
                return

    def _check_events(self, rule):
        """An `each` rule invents no event, repeats none, and loses no line of a log."""
        if len(rule.reads) > 1 or rule["group"]:
            return
        for action in rule.actions:
            records = [r for _, r in self._actual[rule.name] if r["action"] == action]
            yield from self._check_events_to(rule, action, records)

    def _check_events_to(self, rule, action, records):
        true = Counter(record["message"] for _, record in self._true_notices(rule))
        told = Counter(map(_said, records))
        if rule.has_window:  # after a write that was missed, any may be a rise
            true = Counter(str(each.values.get(key)) for each, key in self._changes(rule, 0, inf))
        if extra := told - true:
            yield Fault("an event was invented or repeated", f"{rule.name}: {[*extra]}")
        if rule.reads == ("log",) and not (rule["cooldown"] or rule["unless"] or rule.is_limited):
            is_durable = ACTIONS[action].get("durable", True)
            kept = {
                _said(record)
                for record in records
                if not is_durable or record["id"] in self._trace.tasks or self._is_forgotten(record)
            }
            if lost := true.keys() - kept:
                yield Fault("a line's notice was lost", f"{rule.name}: {sorted(lost)}")

    def _check_runs(self, rule):
        """A schedule runs no more than once for each of its times, wherever the clock is set."""
        runs = Counter(
            (datetime.fromisoformat(record["time"]).timestamp() + GRACE) // SCHEDULE_SECONDS
            for at, record in self._actual[rule.name]
            if record["action"] == rule.actions[0]
            and not any(each.calm <= at <= each.off for each in self._trace.reboots)
        )
        if max(runs.values(), default=0) > 1 and not self._damaged:
            yield Fault("a scheduled run was repeated", rule.name)

    def _check_alarm(self, rule):
        """No all-clear is given while the condition holds, and none is left out."""
        trace, truth = self._trace, _by_key(self._true_notices(rule))
        since = self.allowed[rule.name][0]
        for at, record in self._actual[rule.name]:
            for key in record.get("group") or [record["key"] or ""]:
                start = self._outage_at(at)[0] - PROMPT
                for _ in range(2 * bool(rule["group"])):  # it may wait in its alarm's group too
                    start = self._outage_at(start - GROUP_SECONDS)[0] - PROMPT
                if record["outcome"] != "resolved" or at < since:
                    continue
                # A window that has lost samples is judged by the later ones.
                if rule.has_window and any(
                    e.origin != "reboot" for e, _ in self._changes(rule, since, at)
                ):
                    continue
                if self._changes(rule, since, at, self._forgotten_replays()):
                    continue
                if _holds(truth[key], start, at + PROMPT):
                    yield Fault("a false all-clear", f"{rule.name}: {_show((at, record))}")
        if rule.has_window or rule.has_instances or rule["clear"]:
            return
        sent = [(at, r) for at, r in self._actual[rule.name] if r["task"]]
        if sent and self._is_unsaved(*sent[-1]):
            return
        if not self._is_known_at_end(rule) or any(at > trace.end - 6 for at, _ in truth[""]):
            return
        is_true = _holds(truth[""], trace.end, trace.end)
        is_told = bool(sent) and sent[-1][1]["outcome"] == "act"
        may_wait = rule["unless"] or rule.is_limited or " of " in (rule["for"] or "")
        if is_told and not is_true and _is_owed_all_clear(rule, sent):
            yield Fault("an alarm was never resolved", rule.name)
        elif is_true and not (is_told or may_wait):
            yield Fault("silence, though the condition holds", rule.name)

    def _forgotten_replays(self):
        """Those that pass for news, since their capture had not yet saved its notes ("Reboots")."""
        trace = self._trace
        written = [each.at for each in trace.inputs if "m.x" in each.values]
        stops = [at for fault in ("kill", "stop", "pause") for at in trace.times(fault, "mqtt")]
        for reboot in trace.reboots:
            last = max((at for at in written if at <= reboot.off), default=-inf)
            ran_until = min([reboot.off, *(at for at in stops if at >= last)])
            if ran_until < last + _NOTES_SAVED:
                return [each for each in self._stale if each.at >= reboot.on]
        return []

    def _is_known_at_end(self, rule):
        if self._damaged:  # the rules no longer know what they have told
            return False
        if PERSISTENT in rule.reads and any(each.rolled_back for each in self._trace.reboots):
            return False
        if self._changes(rule, 0, inf, self._stale):
            return False
        present = {key: key in each.values for each, key in self._changes(rule, 0, inf)}
        return "(" in rule["when"] or all(present.get(key) for key in rule.reads)

    def _check_limits(self):
        """Whatever else differs, no limit is passed."""
        trace = self._trace
        if self._damaged or (trace.reboots and trace.times("step_clock")):
            return  # "Reboots": only the wall clock tells how long the machine was off
        sent = [
            (at, record)
            for at, record in trace.notices
            if record["outcome"] == "act"
            and trace.tasks.get(record["id"]) not in (None, *_UNDELIVERED)
        ]
        urgent = {rule.name for rule in self._setup.rules if rule["urgent"]}
        limited = [at for at, r in sent if r["action"] == "limited"]
        pages = [at for at, r in sent if r["action"] == "page" and r["rule"] not in urgent]
        for times, count, span in (limited, LIMIT, LIMIT_SECONDS), (pages, 1, GAP_SECONDS):
            for first, last in zip(times, times[count:], strict=False):
                if last - self._decided_from(first) < span - _LAG - PROMPT:
                    yield Fault("a limit was passed", f"at {first:.3f} and {last:.3f}")

    def _decided_from(self, at):
        """A commit that was refused or paused holds notices that were decided earlier."""
        return self._outage_at(at)[0]

    def _check_records(self):
        trace = self._trace
        ids = Counter(record["id"] for _, record in trace.notices)
        published = Counter(trace.published)
        for id, count in (ids | published).items():
            if count > 1:
                yield Fault("an id was used or published twice", id)
        for at, record in trace.notices:
            is_cut_off = any(each.calm <= at <= each.off for each in trace.reboots)
            if not (published[record["id"]] or is_cut_off or trace.times("fill")):
                yield Fault("a decision was not published", _show((at, record)))
        for rule in self._setup.rules:
            if rule["message"] and len(rule.reads) == 1:
                for notices in _by_key(self._actual[rule.name]).values():
                    for (_, before), (at, record) in pairwise(notices):
                        if record["outcome"] == "resolved" and _repeats_value(before, record):
                            yield Fault("an all-clear shows the old value", _show((at, record)))

    # Delivery

    def _check_tasks(self):
        trace, posts = self._trace, defaultdict(list)
        for post in trace.posts:
            posts[post.id].append(post)
        cuts = [each.off for each in trace.reboots] + trace.times("fill")
        for fault in "kill", "stop", "pause":
            cuts += trace.times(fault, "executor", "worker")
        for notice in trace.notices:
            at, record = notice
            if not record["task"]:
                continue
            state, options = trace.tasks.get(record["id"]), ACTIONS[record["action"]]
            if self._is_forgotten(record):
                continue
            if state is None:
                # "Reboots": what was not yet on disk is gone, and so is a task that is not durable.
                is_volatile = not options.get("durable", True) and any(
                    r.off >= at for r in trace.reboots
                )
                if not (is_volatile or self._is_unsaved(at, record)):
                    yield Fault("a task was lost", _show(notice))
            elif self._setup.has_executor:
                yield from self._check_delivery(notice, state, posts[record["id"]], cuts)

    def _queues(self):
        """Lists of the decisions whose tasks run one at a time."""
        queues = defaultdict(list)
        states = {rule.name for rule in self._setup.rules if not rule.is_each}
        for _, record in self._trace.notices:
            if record["task"] and record["rule"] in states:
                key = None if "group" in record else record["key"]
                queues[record["rule"], key, record["action"]].append(record)
        return queues.values()

    def _turn_of(self, at, record):
        """When it was decided, or when the last of those before it in its queue was tried."""
        queue = next((each for each in self._queues() if record in each), [record])
        earlier = {each["id"] for each in queue[: queue.index(record)]}
        return max([self._outage_at(at)[1], *(p.at for p in self._trace.posts if p.id in earlier)])

    def _check_order(self):
        """One instance's notices to one action arrive in order. Only a newer alarm cancels one."""
        trace = self._trace
        for records in self._queues():
            places = {record["id"]: place for place, record in enumerate(records)}
            arrived = [places[p.id] for p in trace.posts if p.is_accepted and p.id in places]
            if arrived != sorted(arrived):
                yield Fault("notices arrived out of order", f"{records[0]['rule']}: {arrived}")
            for place, record in enumerate(records):
                is_last = all(later["outcome"] == "resolved" for later in records[place + 1 :])
                if is_last and trace.tasks.get(record["id"]) == "cancelled":
                    yield Fault("a notice was cancelled with no newer alarm", record["rule"])

    def _check_delivery(self, notice, state, posts, cuts):
        trace, (at, record) = self._trace, notice
        accepted, attempts = (
            sum(p.is_accepted for p in posts),
            ACTIONS[record["action"]].get("attempts"),
        )
        if state not in ("done", *_UNDELIVERED) and at < trace.end - 5:
            yield Fault("a task never ended", f"{state}: {_show(notice)}")
        elif state == "done" and not accepted:
            yield Fault("a task is done, and was not delivered", _show(notice))
        elif accepted > 1 and not cuts:  # "Repeats"
            yield Fault("a notice was delivered twice", _show(notice))
        elif attempts and len(posts) > attempts and not trace.reboots:
            yield Fault("an action was tried too often", _show(notice))
        elif state == "failed" and not attempts:
            yield Fault("an action was given up within the hour", _show(notice))
        elif state == "failed" and not trace.times("fill"):  # "A full board"
            said = (alert["topic"] + alert["message"] for alert in trace.alerts)
            if not any(record["action"] in text for text in said):
                yield Fault("an action failed for good with no alert", _show(notice))
        is_own_trouble = trace.times("hung", record["action"])
        if posts and not (cuts or is_own_trouble) and posts[0].at > self._turn_of(*notice) + 3:
            yield Fault("an action waited for another", f"{_show(notice)} until {posts[0].at:.3f}")

    # The captures

    def _check_log(self):
        trace = self._trace
        read = [(each.at, each.values["log"]) for each in trace.inputs if "log" in each.values]
        boots = [each.on for each in trace.reboots]
        # "Repeats": a line may come again after a reboot, and not otherwise.
        counts = Counter((sum(on <= at for on in boots), line) for at, line in read)
        if twice := [line for (_, line), count in counts.items() if count > 1]:
            yield Fault("a line was read twice", str(twice))
        lines = list(dict.fromkeys(line for _, line in read))
        if strange := [line for line in lines if line not in trace.lines]:
            yield Fault("a line was invented", str(strange))
        elif lost := [line for line in trace.lines if line not in lines]:
            yield Fault("a line was lost", str(lost))
        elif lines != trace.lines:
            is_numbered = self._setup.log_naming.startswith("app.log.")
            if not (is_numbered and trace.times("step_clock")):  # "Clock steps"
                yield Fault("lines came out of order", str(lines))

    def _check_mqtt(self):
        for at, value, payload in self._trace.mishandled:
            kind = "a message was lost" if payload else "an empty retained message left its key"
            yield Fault(kind, f"at {at:.3f}, m.x is {value!r} after {payload!r}")
        boots = [each.on for each in self._trace.reboots]
        for each in self._stale:
            boot = max((on for on in boots if on <= each.at), default=0.0)
            if any(boot <= i.at < each.at and "m.x" in i.values for i in self._trace.inputs):
                yield Fault(
                    "an old retained value was written again", f"at {each.at:.3f}: {each.values}"
                )


def _without_stale_replays(trace):
    """A broker's replay is a write only if it is newer than all that the capture has written."""
    kept, stale, newest = [], [], None
    cuts = trace.times("kill", "mqtt") + trace.times("fill")
    restarts = trace.times("kill", "mqtt") + trace.times("stop", "mqtt")
    written = set()
    for each in trace.inputs:
        value = each.values.get("m.x")
        if not isinstance(value, float):
            kept.append(each)
            continue
        is_news = not newest or value % 1 > newest.values["m.x"] % 1
        if each.origin == "retained" and not is_news:
            # "Repeats": the handling of that same replay was cut short.
            is_again = newest[1:] == each[1:] and any(at <= each.at for at in cuts)
            # "A full board": it was dropped, and its capture has restarted since.
            is_forgotten = value not in written and trace.times("fill") and restarts
            if not (is_again or is_forgotten):
                stale.append(each)
                continue
        kept.append(each)
        written.add(value)
        newest = each if is_news else newest
    return kept, stale


def _by_rule(notices):
    found = defaultdict(list)
    for at, record in notices:
        found[record["rule"]].append((at, record))
    return found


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


def _show(notice):
    if notice is None:
        return "nothing"
    at, record = notice
    return f"{record['outcome']} {record['message']!r} at {at:.3f}"
