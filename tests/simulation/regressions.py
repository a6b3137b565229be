"""Shrunk histories that once failed, each named for what now holds."""

from dataclasses import replace

from tests.simulation.histories import TTL, History, Rule, Setup

_EACH = {"on": "each", "action": "hook"}
_ALARM = {"action": "hook", "resolved": "hook"}
_SUM = Rule("r", ("a", "b"), _EACH | {"when": "a + b > 8", "message": "{a} {b}"})
_HIGH = Rule("r", ("a",), _EACH | {"when": "a > 5", "message": "{a}"})
_ANY_HIGH = Rule("r", ("t.*",), _EACH | {"for_each": "t.*", "when": "it > 5", "message": "{it}"})
_ERRORS = Rule("r", ("log",), _EACH | {"when": '"ERROR" in log', "message": "{log}"})
_ABSENT = Rule("r", ("a",), _ALARM | {"when": "not exists(a)"})
_OLD = Rule("r", ("p",), _ALARM | {"when": "age(p) > 2"})
_BURST = Rule("r", ("c",), _ALARM | {"when": 'count_over(c, "5s") > 1'})
_HOT = Rule("r", ("m.x",), _ALARM | {"when": "m.x > 5", "message": "{m.x}"})
_SILENT = Rule("r", ("m.x",), _ALARM | {"when": "not exists(m.x)"})
_PATIENT = Rule("r", ("a",), {"when": "a > 5", "action": "patient", "resolved": "patient"})
_LIMITED_ANY = _ANY_HIGH.fields | {"on": "change", "action": "limited"}
_LINE, _COPY, _RENAME = ("line", "ERROR 1"), ("rotate", "copy"), ("rotate", "rename")


def _history(rule, *steps, **setup):
    return History(Setup((rule,), **setup), steps)


REGRESSIONS = {
    "writes with equal times are separate events": _history(
        _SUM, ("set", "b", 4.0), ("burst", [("a", 7.0), ("b", 9.0)])
    ),
    "an expired value is not replayed": _history(
        _ABSENT, ("set", "a", 1.0, TTL), ("wait", 4), ("reload",)
    ),
    "a deleted value is not replayed": _history(
        _HIGH, ("set", "a", 9.0), ("delete", "a"), ("reload",)
    ),
    "a skipped value does not make another key's write seem later": History(
        Setup((_OLD, Rule("s", ("n",), _ALARM | {"when": "n > 5"}))),
        (
            ("pause", "rules", 0),
            ("set", "n", 9.0),
            ("set", "p", 1.0),
            ("wait", 1),
            ("set", "n", 1.0),
        ),
    ),
    "a member that clears before its group closes is resolved with its new value": _history(
        Rule("r", ("t.*",), _ANY_HIGH.fields | _ALARM | {"on": "change", "group": "2s"}),
        *(("set", "t.1", 9.0), ("set", "t.1", 4.0)),
    ),
    "a backtest acknowledges at the time that is given": _history(
        _ABSENT, ("wait", 2), ("ack", "r")
    ),
    "a step forward over a scheduled run makes it once": _history(
        Rule("r", ("a",), {"when": "a > 5", "schedule": "*/3 * * * * *", "action": "hook"}),
        *(("set", "a", 7.0), ("wait", 2), ("step_clock", 3)),
    ),
    "each value of `by` is seen, though the rules were behind": _history(
        Rule("r", ("c",), _ALARM | {"when": "c > 5", "by": "c > 8"}),
        *(("stop", "rules"), ("set", "c", 7.0), ("set", "c", 9.0)),
    ),
    "a reboot keeps an age": _history(_OLD, ("set", "p", 1.0), ("wait", 4), ("reboot", 1)),
    "a reboot does not empty a firing window": _history(
        _BURST, ("set", "c", 1.0), ("set", "c", 2.0), ("wait", 1), ("reboot", 1)
    ),
    "a new key's write outlives two steps of the clock": _history(
        _ANY_HIGH,
        ("step_clock", -3600),
        ("kill", "rules", 0),
        ("set", "t.1", 7.0),
        ("step_clock", -3),
    ),
    "a retry does not wait out a step of the clock": _history(
        _HIGH,
        ("set_receiver", "hook", "down"),
        ("set", "a", 7.0),
        ("step_clock", -3600),
        has_executor=True,
    ),
    "a step of the clock does not use up the attempts": _history(
        replace(_HIGH, fields=_HIGH.fields | {"action": "patient"}),
        *(("set_receiver", "patient", "down"), ("stop", "executor"), ("set", "a", 7.0)),
        *(("step_clock", -3600), ("recover",), ("wait", 2)),
        has_executor=True,
    ),
    "a line outlives a copy while its capture is down": _history(
        _ERRORS, ("stop", "tail"), _LINE, _COPY
    ),
    "a line outlives a copy and a reboot": _history(
        _ERRORS, ("pause", "rules", 0), _LINE, _COPY, ("reboot", 1)
    ),
    "a line outlives a copy and then a rename": _history(
        _ERRORS, ("pause", "tail", 0), _LINE, _COPY, _RENAME
    ),
    "a line outlives a copy, another line and a rename": _history(
        _ERRORS, ("pause", "tail", 0), _LINE, _COPY, ("line", "ERROR 2"), _RENAME
    ),
    "a copy that seems older than its empty log is read": _history(
        _ERRORS,
        _LINE,
        _COPY,
        ("wait", 1),
        ("stop", "tail"),
        ("step_clock", -3600),
        ("line", "ERROR 2"),
        _COPY,
    ),
    "a capture that gives up its history overwrites no unread line": _history(
        _ERRORS, ("fill",), _LINE, ("line", "ERROR 2"), ("kill", "rules", 0)
    ),
    "a line waits for a board that is too full to shorten a history": _history(
        _ERRORS, ("fill",), _LINE, ("wait", 2)
    ),
    "a line outlives a copy, when its empty log is then compressed": _history(
        _ERRORS, ("pause", "tail", 0), _LINE, _COPY, _RENAME, _COPY, ("compress",)
    ),
    "a retained value that found no room does not replace a newer one": _history(
        _HOT,
        ("fill",),
        ("publish", 1.001, True),
        ("recover",),
        ("publish", 9.002, False),
        ("disconnect", True),
    ),
    "a full board leaves the rules only the latest message": _history(
        _HOT,
        *(("disconnect", False), ("publish", 9.001, True), ("fill",), ("wait", 1)),
        *(("publish", 1.004, True), ("publish", 9.005, False)),
        has_mqtt_5=False,
    ),
    "a reboot revives no expired retained value": _history(
        _SILENT, ("publish", 1.001, True), ("wait", 4), ("reboot", 7), mqtt_ttl=TTL
    ),
    "a step of the clock repeats no line": _history(
        _ERRORS,
        *(_LINE, _RENAME, _COPY, _RENAME, ("step_clock", -3)),
        *(("line", "ERROR 2"), _COPY, _RENAME, _RENAME),
    ),
    "two rotations keep their order when the clock steps back between them": _history(
        _ERRORS, _RENAME, _LINE, ("step_clock", -3600), _COPY, has_inotify=False
    ),
    "a step back hides no line when the empty log has been compressed": _history(
        _ERRORS, _RENAME, _LINE, ("step_clock", -3600), _COPY, ("compress",), has_inotify=False
    ),
    "a step back between two renames hides no line, though the clock catches up": _history(
        _ERRORS, ("stop", "tail"), _RENAME, ("step_clock", -3), _LINE, _RENAME, ("wait", 4)
    ),
    "rotations that count up hide no line when two have the same time": _history(
        _ERRORS, _COPY, ("pause", "tail", 0), _RENAME, _LINE, _COPY, log_naming="app.log.{day}"
    ),
    "rotations that count up keep their order when two have the same time": _history(
        _ERRORS,
        *(("stop", "tail"), _LINE, _COPY, _RENAME, ("line", "ERROR 2"), _RENAME),
        log_naming="app.log.{day}",
    ),
    "a step back hides no line of a log with more rotations than are remembered": _history(
        _ERRORS,
        *(_LINE, *[_RENAME] * 17, ("stop", "tail"), ("step_clock", -3600)),
        *(("line", "ERROR 2"), _COPY),
    ),
    "a line outlives a copy and a rename in the middle of a step": _history(
        _ERRORS, ("pause", "tail", 13), _RENAME, _LINE, _COPY, _RENAME, log_naming="app.log.{day}"
    ),
    "a step of the clock that is undone unseen lifts no limit": _history(
        replace(_ERRORS, fields=_ERRORS.fields | {"action": "limited"}),
        *(("pause", "rules", 0), _LINE, ("line", "ERROR 2")),
        *(("step_clock", 3600), ("line", "ERROR 3"), ("step_clock", -3600)),
    ),
    "notices keep their order through a step back and a reboot": _history(
        _PATIENT,
        *(("stop", "executor"), ("set", "a", 7.0), ("step_clock", -3600), ("set", "a", 1.0)),
        *(("wait", 1), ("reboot", 1)),
        has_executor=True,
    ),
    "an alarm waits for a stalled one, and then supersedes it": _history(
        replace(_PATIENT, fields=_PATIENT.fields | {"resolved": "hook"}),
        ("set_receiver", "patient", "down"),
        *(("set", "a", 7.0), ("set", "a", 1.0), ("set", "a", 9.0), ("wait", 4)),
        has_executor=True,
    ),
    "a task that was done may be forgotten after a step forward and a reboot": _history(
        _ABSENT, ("step_clock", 3600), ("reboot", 1), has_executor=True
    ),
    "a task that was superseded may be forgotten on a full board": _history(
        Rule("r", ("a",), {"when": "a > 5", "action": "direct", "resolved": "direct"}),
        *(("set_receiver", "direct", "down"), ("set", "a", 9.0), ("set", "a", 4.0), ("fill",)),
        *(("stop", "rules"), ("wait", 2), ("set", "a", 7.0), ("wait", 2), ("recover",)),
        *(("wait", 1), ("fill",)),
        has_executor=True,
    ),
    "a group may close early if the clock steps while the rules are down": _history(
        Rule("r", ("t.*",), _ANY_HIGH.fields | {"group": "2s"}),
        *(("kill", "rules", 1), ("wait", 2), ("step_clock", 3), ("set", "t.1", 7.0)),
        ("step_clock", 3),
    ),
    "a reload does not put a held member in the next group": History(
        Setup(
            (
                Rule("r", ("t.*",), _LIMITED_ANY | {"for": "3s", "group": "2s"}),
                Rule("s", ("t.*",), _LIMITED_ANY | {"for": "2s"}),
            ),
            has_edits=True,
        ),
        (("set", "t.1", 9.0), ("wait", 2), ("set", "t.2", 8.0), ("wait", 3), ("reload",)),
    ),
    "steps back during an attempt and after it do not delay the next": _history(
        _HIGH,
        *(("set_receiver", "hook", "hung"), ("set", "a", 9.0), ("step_clock", -3)),
        *(("set_receiver", "hook", "up"), ("step_clock", -3600)),
        has_executor=True,
    ),
    "of two rotations with one time, the compressed one is the older": _history(
        _ERRORS,
        *(_LINE, _COPY, ("wait", 2), _RENAME, ("compress",)),
        log_naming="app.log.{day}",
        has_inotify=False,
    ),
    "a key that ended on a full board does not make another's write seem later": History(
        Setup((_BURST, Rule("s", ("n",), _ALARM | {"when": "age(n) > 2"}))),
        (
            *(("set", "c", 7.0), ("set", "n", 7.0), ("fill",), ("set", "c", 1.0)),
            *(("set", "n", 4.0), ("set", "c", 7.0), ("wait", 4), ("delete", "n"), ("fill",)),
            ("set", "c", 4.0),
        ),
    ),
    "a step forward during an attempt and back after it does not delay the next": _history(
        _HIGH,
        *(("set_receiver", "hook", "hung"), ("set", "a", 9.0), ("step_clock", 3600)),
        *(("set_receiver", "hook", "up"), ("step_clock", -3600)),
        has_executor=True,
    ),
    "a step back does not turn round more rotations than are remembered": _history(
        _ERRORS,
        *(_LINE, *[_RENAME, ("wait", 0)] * 18, ("line", "ERROR 2"), ("wait", 4), _COPY),
        *(("step_clock", -3), ("line", "ERROR 3")),
        log_naming="app.log.{day}",
    ),
    "an attempt that times out after a step back is tried again": _history(
        replace(_HIGH, fields=_HIGH.fields | {"action": "patient"}),
        *(("set_receiver", "patient", "down"), ("set", "a", 9.0)),
        *(("set_receiver", "patient", "hung"), ("wait", 7), ("step_clock", -3600), ("wait", 3)),
        has_executor=True,
    ),
    "a line at the very edge of a window may count or not": History(
        Setup(
            (
                replace(_ERRORS, name="r0", fields=_ERRORS.fields | {"by": "len(log) % 2"}),
                Rule("r1", ("log",), _ALARM | {"when": 'count_over("ERROR" in log, "2s") > 1'}),
            ),
            has_inotify=False,
        ),
        (
            _LINE,
            ("wait", 1),
            ("line", "ERROR 2"),
            ("wait", 2),
            *[("line", f"ERROR {n}") for n in "56"],
        ),
    ),
    "a retained value does not replace a newer one": _history(
        _HOT, ("publish", 1.001, True), ("publish", 9.002, False), ("disconnect", False)
    ),
    "a retained value does not outlive its ttl": _history(
        _SILENT, ("publish", 1.001, True), ("wait", 4), ("disconnect", False), mqtt_ttl=TTL
    ),
}
