"""A trace beside its backtest, and the questions that several checks ask of them."""

from collections import defaultdict
from fnmatch import fnmatchcase
from typing import NamedTuple

from tests.simulation import daemon

PROMPT = 0.15  # seconds within which rules that are running give a notice
UNDELIVERED = "failed", "cancelled"


class Fault(NamedTuple):
    kind: str
    detail: str


class Evidence:
    def __init__(self, setup, folder, trace):
        self.setup, self._folder, self.trace = setup, folder, trace
        self.inputs, self.stale = _without_stale_replays(trace)
        self.expected = self._backtest(setup.text)
        self.actual = _by_rule(trace.notices)
        self._truth = None
        self.damaged = trace.times("damage", "decide.db")

    def _backtest(self, text):
        pipeline = daemon.compiled(text, self._folder)
        decisions = daemon.backtest(pipeline, self.inputs, self.trace.end)
        # A retained message is a state, and no event ("Retained messages").
        states = {str(i.values.get("m.x")) for i in self.inputs if i.origin == "retained"}
        events = {rule.name for rule in self.setup.rules if rule["on"] == "each"}
        return _by_rule(
            (at, record)
            for at, record in decisions
            if not (record["rule"] in events and record["message"] in states)
        )

    def true_notices(self, rule):
        """Those of its bare condition, with no `for`, limit or inhibitor."""
        self._truth = self._truth or self._backtest(self.setup.bare_text)
        return [each for each in self._truth[rule.name] if each[1]["outcome"] != "acknowledged"]

    def changes(self, rule, start, end, inputs=None):
        """(input, key) for each change in that time of a key that the rule reads."""
        return [
            (each, key)
            for each in (self.inputs if inputs is None else inputs)
            if start <= each.at <= end
            for key in (*each.values, *each.ended)
            if any(fnmatchcase(key, pattern) for pattern in rule.reads)
        ]

    def outage_at(self, moment):
        found = [(a, b) for a, b in self.trace.outages if a - PROMPT <= moment <= b + PROMPT]
        return (found[0][0], found[-1][1]) if found else (moment, moment)

    def is_unsaved(self, at, record):
        """Whether a reboot came before the decision could be on disk ("Reboots")."""
        is_cut_off = any(self._saved_until(each) <= at <= each.off for each in self.trace.reboots)
        return is_cut_off and record["id"] not in self.trace.tasks

    def _saved_until(self, reboot):
        """The sender pauses for a moment after a full board, or a kill while it led a sync."""
        causes = self.trace.times("kill", "rules") + self.trace.times("room")
        recent = [at for at in causes if reboot.off - daemon.LEAD_SECONDS <= at <= reboot.off]
        return min([reboot.calm, *(self.outage_at(at)[0] for at in recent)])

    def is_forgotten(self, record):
        """Whether its task was seen to end, and was then dropped for room ("A full board")."""
        trace, id = self.trace, record["id"]
        if id in trace.tasks or not trace.times("fill"):
            return False
        has_failed = any(alert.get("task") == id for alert in trace.alerts)
        return has_failed or id in trace.superseded or any(post.id == id for post in trace.posts)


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


def show(notice):
    if notice is None:
        return "nothing"
    at, record = notice
    return f"{record['outcome']} {record['message']!r} at {at:.3f}"
