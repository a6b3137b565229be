"""Telling everyone, once, of each action that has failed for good.

Whichever process ends a task as failed writes to the bus's log of failures in the same
transaction. The executor follows that log. One transaction holds all that it says of a failure
and its place in the log, so a kill neither loses nor repeats a report. After a reboot, or if the
log has overflowed, it goes through the bus's failed tasks instead, from the last one reported.
"""

import logging
import time
from collections import deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from shoal.board import Board, Transaction, encode
from shoal.tasks import TaskBus
from shoal.tasks.fleet.monitor import BusMonitor
from shoal.tasks.keys import slug
from shoal.tasks.record import Attempt
from shoal.tasks.task import UnknownTask
from shoald.pipeline.settings import Delivery
from shoald.process import action_keys, keys, rule_keys
from shoald.process.context import ALERT_BYTES, Context, shortened_alert
from shoald.process.history_room import log_length

CURSOR = "shoal.failures.cursor"  # [epoch, version of the bus's log, time of the last failure]
_HISTORY = 256
_AT_ONCE = 128  # so that leases are still renewed in a flood of failures
_SCAN_EVERY_SECONDS = 5.0
_WRITES_A_FAILURE = 3  # to FAILING: one clears the last, one tells of it, and a success clears it
QUOTED_CHARACTERS = 300
FOR_THE_RULES = "id", "time", "rule", "topic", "key", "outcome", "action"

log = logging.getLogger(__name__)


class _Failure(NamedTuple):
    time: float
    task: str
    action: str
    error: str
    version: int | None  # in the bus's log, or None if a scan found it


class FailureReporter:
    def __init__(
        self,
        context: Context,
        deliveries: Mapping[str, Delivery],
        after_alerts: Collection[str] = (),
    ) -> None:
        self._after_alerts = after_alerts
        self._context, self._board, self._deliveries = context, context.board, deliveries
        self._bus = TaskBus(context.board)
        self._monitor = BusMonitor(self._bus)
        self._log = self._monitor.keys.failures
        self._pending = deque[_Failure]()
        self._read_up_to: int | None = None  # the cursor, once all that is pending is reported
        self._scanned: set[tuple[float, str]] = set()
        self._scan_at = 0.0
        self._remembered: dict[str, int] = {}  # the version of each key that the journal has
        self._shown_failed: dict[str, None] = {}  # the decisions that a retry may yet mend
        self._attempts_read = 0
        self._is_started = False

    def poll(self) -> None:
        """If the board or the disk is full this raises, and the next call goes on from there."""
        if not self._is_started:
            self._start()
        if self._read_up_to is None:
            self._read()
        for _ in range(min(_AT_ONCE, len(self._pending))):
            if not self._report(self._pending[0]):
                break
            self._pending.popleft()
        if not self._pending and self._read_up_to is not None:
            self._board.set(CURSOR, [self._board.epoch, self._read_up_to, self._cursor()[1]])
            self._read_up_to = None
        self._find_mended()
        self._remember()

    def add(self, task_id: str, action: str, error: str) -> None:
        """Report a task that the bus does not count as failed."""
        self._pending.append(_Failure(time.time(), task_id, action, error, None))

    def superseded(self, task_id: str, action: str) -> None:
        """Show that a task was cancelled in favour of a newer one. That is no failure."""
        log.warning("%s: %s", action, action_keys.SUPERSEDED, extra={"task_id": task_id})
        if decision := self.decision_of(task_id):
            self._board.transact(partial(self._show, decision, action, action_keys.SUPERSEDED))

    def _start(self) -> None:
        board = self._board
        history = log_length(board, _HISTORY, ALERT_BYTES)
        board.declare(self._log, history=history)
        board.set_if_version(self._log, None, 0)  # so that no task's ending needs room for it
        board.declare(action_keys.FAILING + "*", history=history)
        board.declare(action_keys.FAILED, history=log_length(board, rule_keys.HISTORY, 512))
        shown = action_keys.failed_decisions(board)
        self._shown_failed = {id: None for id, error in shown.items() if error}
        options = {name: each.action.task_options for name, each in self._deliveries.items()}
        schemas = {name: each.action.schema for name, each in self._deliveries.items()}
        board.set(action_keys.PARAMETERS, {name: each for name, each in schemas.items() if each})
        board.set(action_keys.OPTIONS, options)
        self._is_started = True

    def _cursor(self) -> tuple[int | None, float]:
        epoch, version, last = self._board.get(CURSOR, [None, None, 0.0])
        return version if epoch == self._board.epoch else None, last

    def _read(self) -> None:
        cursor, last = self._cursor()
        entries = self._board.history(self._log, after=cursor or 0)
        if cursor is None or (entries and entries[0].version > cursor + 1):
            if time.monotonic() < self._scan_at:
                return
            self._scan_at = time.monotonic() + _SCAN_EVERY_SECONDS
            failed = sorted(
                _Failure(task.ended or 0.0, task.id, task.kind, task.error or "", None)
                for task in self._bus.tasks("failed")
            )
            self._shown_failed |= {each.task: None for each in failed if each.time <= last}
            found = [each for each in failed if each.time > last]
            self._scanned = {failure[:2] for failure in found}
        elif entries:
            attempts = ((Attempt._make(each.value), each.version) for each in entries if each.value)
            found = [
                _Failure(each.finished, each.id, each.kind, each.error or "", version)
                for each, version in attempts
                if (each.finished, each.id) not in self._scanned
            ]
        else:
            return
        self._pending += [failure for failure in found if failure.action in self._deliveries]
        self._read_up_to = entries[-1].version if entries else 0

    def _report(self, failure: _Failure) -> bool:
        """False if it must wait for the rules to read the action's earlier failures."""
        event = event_for_on_failure(self._bus, self._deliveries, failure.action, failure.task)
        if not make_room_for_event(self._board, action_keys.FAILING + failure.action, event):
            return False
        hide, decision = self._context.hide, self.decision_of(failure.task)
        failure = failure._replace(error=hide(failure.error.removeprefix("ShoalError: ")))
        message = f"{failure.action} failed: {failure.error}"
        if decision:
            quoted = hide(decision["message"])[:QUOTED_CHARACTERS]
            message += action_keys.occasion(failure.action, decision["rule"], quoted)
        self._write_result(failure)
        if self._deliveries[failure.action].action.on_failure:  # so that its rule fires anew
            action_keys.clear_failing(self._board, failure.action)
        if self._board.transact(partial(self._publish, failure, decision, message, event)):
            self._context.metrics.count("alerts")
        log.error("%s", message, extra={"task_id": failure.task})
        return True

    def decision_of(self, task_id: str) -> dict[str, Any] | None:
        """None for a task that was submitted by hand, or is forgotten."""
        with suppress(UnknownTask):
            if is_decision(record := self._bus.payload(task_id), task_id):
                return dict(record)
        return None

    def _write_result(self, failure: _Failure) -> None:
        board, action = self._board, self._deliveries[failure.action].action
        if action.result is None:
            return
        output = board.get(action_keys.OUTPUT + slug(failure.task), failure.error)

        def write(tx: Transaction) -> None:
            if not failure.time < tx.get(f"{action.result}.last_success", 0.0) <= time.time():
                for key, value, _ in action.result_writes(output, None):
                    tx.set(key, value)

        with suppress(TypeError, ValueError):  # another program has put those keys to other use
            board.transact(write)

    def _publish(
        self,
        failure: _Failure,
        decision: dict[str, Any] | None,
        message: str,
        event: dict[str, Any],
        tx: Transaction,
    ) -> bool:
        """Returns whether it raised an alert."""
        name, (version, _) = failure.action, self._cursor()
        tx.set(CURSOR, [self._board.epoch, failure.version or version, failure.time])
        facts = {"task": failure.task, "message": shortened_alert(message), "time": time.time()}
        tx.set(action_keys.FAILING + name, {"failing": True, **facts, **event})
        alert = {"topic": f"action.{name}", "process": self._context.name, **facts}
        if decision:
            self._show(decision, name, failure.error[:QUOTED_CHARACTERS], tx)
            if decision["rule"] in self._after_alerts or _may_follow_from_an_alert(decision):
                # Each alert of this kind lists the rules whose failures have led to it. None is
                # listed twice, so a chain of alerts and failures always ends.
                chain = tx.get(keys.ALERT, {}).get("after", [])
                if decision["rule"] in chain:
                    return False
                alert["after"] = [*chain, decision["rule"]]
        tx.set(keys.ALERT, alert)
        return True

    def _show(self, decision: dict[str, Any], name: str, error: str, tx: Transaction) -> None:
        """Have the decision shown with that error, and tell the rules."""
        action, facts = self._deliveries[name].action, {f: decision.get(f) for f in FOR_THE_RULES}
        is_program = action.needs(self._context.directory).sees_processes
        facts["has_run"] = is_program and not action.disturbs
        facts["ending"] = "superseded" if error == action_keys.SUPERSEDED else "failed"
        tx.set(action_keys.FAILED, [decision["task"], error])
        tx.set(rule_keys.INBOX, ["failed", facts, name])
        self._shown_failed[decision["task"]] = None
        if len(self._shown_failed) > rule_keys.HISTORY:
            del self._shown_failed[next(iter(self._shown_failed))]

    def _find_mended(self) -> None:
        """A decision whose task was retried by hand, and is done, no longer shows as failed."""
        if not self._shown_failed:
            return
        for entry in self._board.history(self._monitor.keys.attempts, after=self._attempts_read):
            attempt = Attempt._make(entry.value) if entry.value else None
            if attempt and attempt.state == "done" and attempt.id in self._shown_failed:
                self._board.transact(partial(self._show_mended, attempt))
                del self._shown_failed[attempt.id]
            self._attempts_read = entry.version

    def _show_mended(self, attempt: Attempt, tx: Transaction) -> None:
        tx.set(action_keys.FAILED, [attempt.id, None])
        # A task that is done may have lost its payload, but the rules' own record has the same.
        for entry in self._board.history(rule_keys.DECISIONS):
            if entry.value["task"] == attempt.id:
                facts = {f: entry.value.get(f) for f in FOR_THE_RULES}
                facts |= {"has_run": True, "ending": "done"}
                tx.set(rule_keys.INBOX, ["failed", facts, attempt.kind])

    def _remember(self) -> None:
        names = [CURSOR, *(action_keys.FAILING + name for name in self._deliveries)]
        for key, entry in self._board.read_many(names).items():
            if self._remembered.get(key) != entry.version:
                self._monitor.remember(key)
                self._remembered[key] = entry.version


def event_for_on_failure(
    bus: TaskBus, deliveries: Mapping[str, Delivery], name: str, task_id: str
) -> dict[str, Any]:
    """{"event": ...} if the task had one, and its action's `on_failure` takes it. Else nothing."""
    action = deliveries[name].action
    if action.on_failure and action.event_name and deliveries[action.on_failure].action.event_name:
        with suppress(UnknownTask):
            payload = bus.payload(task_id)
            field = "event" if is_decision(payload, task_id) else action.event_name
            if isinstance(payload, dict) and field in payload:
                return {"event": payload[field]}
    return {}


def make_room_for_event(board: Board, key: str, event: Mapping[str, Any]) -> bool:
    """Shorten the key's history, if events of this size would take too much of the board.

    False while the history has no room beside the writes that the rules have yet to read.
    """
    if not event:
        return True
    declared = (board.contract(key) or {}).get("history") or _HISTORY
    history = log_length(board, declared, len(encode(event)) + ALERT_BYTES)
    unread = board.version(key) - board.get(rule_keys.cursor_key(key), 0)
    if unread + _WRITES_A_FAILURE > history:
        return False
    if history < declared:
        board.declare(key, history=history)
    return True


def is_decision(payload: object, task_id: str) -> bool:
    match payload:
        case {"task": task, "rule": str(), "message": str(), "trace": {}, "inputs": {}}:
            return bool(task == task_id)
    return False


def _may_follow_from_an_alert(decision: dict[str, Any]) -> bool:
    return (
        decision["rule"].endswith(action_keys.ON_FAILURE)
        or keys.ALERT in (decision["trace"].get("key"), decision.get("key"))
        or any(keys.ALERT in str(term) for term in decision["inputs"])
    )
