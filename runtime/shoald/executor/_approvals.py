"""Seeing each request for approval through: sending it, waking its task, or ending that.

Every step follows from the board as it is, and is committed with the mark that it was taken, so
the executor may be killed between any two.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

from shoal.board import Transaction
from shoal.tasks import TaskBus
from shoal.tasks.fleet.monitor import BusMonitor
from shoal.tasks.record import TaskRecord
from shoal.tasks.task import UnknownTask
from shoal.throttle import LogThrottle
from shoal.units import format_duration
from shoald.executor._failures import event_for_on_failure, make_room_for_event
from shoald.executor._gate import MAX_WAITING, settings_digest, waits_at_gate
from shoald.pipeline.settings import Delivery
from shoald.process import action_keys, approval_keys, rule_keys
from shoald.process.approval_keys import ApprovalRequest
from shoald.process.context import Context
from shoald.process.history_room import log_length

_LOOK_EVERY_SECONDS = 0.1
_ALERT_EVERY_SECONDS = 600.0
_SENT = "sent"
_CANCELLED = "no longer waits for approval, since its task or its `approve` is gone"

log = logging.getLogger(__name__)


class ApprovalMonitor:
    def __init__(
        self, context: Context, deliveries: Mapping[str, Delivery], after_alerts: Collection[str]
    ) -> None:
        self._context, self._board, self._after_alerts = context, context.board, after_alerts
        self._bus, self._deliveries = TaskBus(context.board), deliveries
        self._monitor = BusMonitor(self._bus)
        self._settings = {
            name: settings_digest(each) for name, each in deliveries.items() if each.action.approve
        }
        self._throttle = LogThrottle(_ALERT_EVERY_SECONDS)
        self._is_started = False
        self._look_at = 0.0
        self._synced = self._decisions_read = 0  # versions of their keys
        self._notices: dict[str, dict[str, Any]] = {}  # the rules' decisions, by request
        self._policy_version, self._rule_names = 0, set[str]()
        self._endings: dict[str, rule_keys.PendingWrites] = {}  # to ENDED keys, by task

    def poll(self) -> None:
        if not (self._settings or approval_keys.REQUESTS in self._board):
            return
        if (now := time.monotonic()) < self._look_at:
            return
        self._look_at = now + _LOOK_EVERY_SECONDS
        if not self._is_started:
            self._start()
        requests = approval_keys.read(self._board)  # first, so that each one's task is seen
        tasks = {task.id: task for task in self._monitor.unfinished()}
        self._sync()
        self._read_notices(requests)
        for request in requests.values():
            self._advance(request, tasks.get(request.task))
        unasked = [task for task in tasks.values() if task.id not in requests]
        self._wake_queued(requests, [task for task in unasked if task.kind in self._settings])
        for task in unasked:  # one that waited for its turn to ask must not run unasked
            if task.kind not in self._settings and waits_at_gate(task):
                self._cancel(task.id, _CANCELLED)
        self._sync()

    def _start(self) -> None:
        board = self._board
        board.declare(approval_keys.LOG, history=log_length(board, rule_keys.HISTORY, 512))
        board.declare(approval_keys.ASK + "*", history=2 * MAX_WAITING)
        board.declare(approval_keys.ENDED + "*", history=2 * MAX_WAITING)
        for request in approval_keys.read(board).values():  # a reboot has emptied the log
            board.set(approval_keys.LOG, [request.task, request.approval()])
        self._is_started = True

    def _sync(self) -> None:
        if (version := self._board.version(approval_keys.REQUESTS)) != self._synced:
            approval_keys.sync(self._board)
            self._synced = version

    def _advance(self, request: ApprovalRequest, task: TaskRecord | None) -> None:
        if request.ended_on == self._board.epoch:
            return self._remove_once_decided(request)
        if request.state in ("denied", "lapsed", "cancelled"):
            return self._close(request)
        is_gone = task is None or request.action not in self._settings
        if request.state == "waiting" and (is_gone or time.time() >= request.expires):
            state = "cancelled" if is_gone else "lapsed"
            if self._update(request, state=state, answered=time.time()):
                self._close(request)
            return
        if request.logged != request.state:
            if not self._update(request, self._log_state, logged=request.state):
                return
            what = f"was approved by {request.by}" if request.by else "waits for approval"
            self._say(logging.INFO, request, what)
        if task is None:
            self._board.transact(partial(_remove, request))
            return
        is_outdated = self._settings.get(request.action, request.settings) != request.settings
        if waits_at_gate(task):
            if request.state == "approved" or is_outdated:
                self._monitor.transitions.amend(task.id, ready=True)
            elif not task.durable:
                self._monitor.transitions.amend(task.id, ready=False)
        if request.state == "waiting" and not (is_outdated or request.notice):
            self._send(request)

    def _update(
        self,
        request: ApprovalRequest,
        also: Callable[[ApprovalRequest, Transaction], object] | None = None,
        **changes: object,
    ) -> bool:
        """Change the request, unless somebody else has since it was read."""

        def update(tx: Transaction) -> bool:
            requests = approval_keys.read(tx)
            if (stored := requests.get(request.task)) != request or stored is None:
                return False
            if also:
                also(stored, tx)
            for name, value in changes.items():
                setattr(stored, name, value)
            approval_keys.write(tx, requests)
            return True

        if is_updated := self._board.transact(update):
            for name, value in changes.items():
                setattr(request, name, value)
        return is_updated

    def _log_state(self, request: ApprovalRequest, tx: Transaction) -> None:
        tx.set(approval_keys.LOG, [request.task, request.approval()])
        has_record = request.decision and not request.task.startswith(action_keys.EVIDENCE)
        if request.logged is None and not has_record:
            tx.set(rule_keys.DECISIONS, _record_of_submission(request))
        if request.decision and request.state in ("waiting", "approved"):
            tx.set(rule_keys.INBOX, ["approval", request.decision, request.state])

    def _close(self, request: ApprovalRequest) -> None:
        """End a run that was not approved. That is no failure of its action."""
        within = format_duration(round(request.expires - request.asked, 3))
        why = {
            "denied": f"was denied by {request.by}",
            "lapsed": f"was not approved within {within}",
            "cancelled": _CANCELLED,
        }[request.state]
        name, ending = request.action, dict[str, Any]()
        # A request that was cancelled because its task ended leaves that be: it may be a retry.
        if request.state != "cancelled" or name not in self._settings:
            self._cancel(request.task, why)
        if self._runs_on_failure(request):
            if name + approval_keys.UNAPPROVED not in self._running_rules():
                return  # as just after a reboot: the request is closed once that rule can hear
            ending = {"id": request.id, "message": _about(request, f"{why}, and did not run")}
            ending |= event_for_on_failure(self._bus, self._deliveries, name, request.task)
            if not make_room_for_event(self._board, approval_keys.ENDED + name, ending):
                return

        def tell(request: ApprovalRequest, tx: Transaction) -> None:
            self._log_state(request, tx)
            if ending:
                tx.set(approval_keys.ENDED + name, ending)
            if request.decision:  # which gives back what it used of the limits
                facts = request.decision | {"ending": request.state}
                tx.set(rule_keys.INBOX, ["failed", facts, request.action])

        if not self._update(request, tell, ended_on=self._board.epoch):
            return
        if request.state == "lapsed":
            self._alert(request, f"{why}, and did not run")
        else:
            self._say(logging.WARNING, request, why)
        self._remove_once_decided(request)

    def _cancel(self, task_id: str, why: str) -> None:
        self._context.beat()
        with suppress(UnknownTask):
            self._monitor.transitions.cancel(task_id, reason=f"it {why}")

    def _runs_on_failure(self, request: ApprovalRequest) -> bool:
        if request.state == "cancelled" or request.action not in self._settings:
            return False
        return bool(self._deliveries[request.action].action.on_failure)

    def _remove_once_decided(self, request: ApprovalRequest) -> None:
        """Keep an ended request until the task of its `on_failure` is on disk.

        If the power fails before that, the request is still there, and is closed again.
        """
        if self._runs_on_failure(request):
            if request.task not in self._endings:
                key = approval_keys.ENDED + request.action
                self._endings[request.task] = rule_keys.PendingWrites(self._board, [key])
            if not self._endings[request.task].are_settled():
                return
        self._board.transact(partial(_remove, request))
        self._endings.pop(request.task, None)

    def _send(self, request: ApprovalRequest) -> None:
        """Hand the request to its rule, once on each board, and note what came of that."""
        if request.sent_on != (epoch := self._board.epoch):
            if request.action + approval_keys.RULE in self._running_rules():
                self._update(request, self._write_notice, sent_on=epoch)
        elif (decision := self._notices.get(request.id)) is None:
            return
        elif decision["outcome"] != "act":
            if self._update(request, notice=f"{decision['outcome']}: {decision['reason']}"):
                how = approval_keys.how_to_answer(request.id, self._board.name)
                why = f"nobody was asked ({decision['reason']}): {how}"
                self._alert(request, f"waits for approval, but {why}")
        else:
            with suppress(UnknownTask):  # until it is on the bus, a reboot could lose it
                self._bus.payload(decision["id"])
                self._update(request, notice=_SENT)

    def _running_rules(self) -> set[str]:
        """A write from before a rule first ran would not set it off."""
        if (version := self._board.version(rule_keys.POLICY)) != self._policy_version:
            self._rule_names, self._policy_version = rule_keys.rule_names(self._board), version
        return self._rule_names

    def _write_notice(self, request: ApprovalRequest, tx: Transaction) -> None:
        left, cause = request.expires - time.time(), f"Submitted with: {request.message}"
        if request.decision is not None:
            cause = f"For {action_keys.under_name(request.rule, request.message)}"
        notice = approval_keys.notice(
            request.id, request.action, self._board.name, left, request.would, cause
        )
        tx.set(approval_keys.ASK + request.action, notice)

    def _read_notices(self, requests: Mapping[str, ApprovalRequest]) -> None:
        unsent = {each.id: each for each in requests.values() if not each.notice and each.sent_on}
        self._notices = {id: found for id, found in self._notices.items() if id in unsent}
        if not unsent:
            self._decisions_read = self._board.version(rule_keys.DECISIONS)
            return
        for entry in self._board.history(rule_keys.DECISIONS, after=self._decisions_read):
            if entry.value["rule"].endswith(approval_keys.RULE):
                self._notices[rule_keys.request_id(entry.value)] = entry.value
            self._decisions_read = entry.version

    def _wake_queued(self, requests: Mapping[str, ApprovalRequest], runs: list[TaskRecord]) -> None:
        """Let the runs that have no request make one, the oldest first, as far as there is room."""
        taken = Counter(request.action for request in requests.values())
        for task in sorted(runs, key=lambda task: task.serial):
            if not waits_at_gate(task):
                taken[task.kind] += task.state == "running"
            elif taken[task.kind] < MAX_WAITING:
                taken[task.kind] += 1
                self._monitor.transitions.amend(task.id, ready=True)
            elif not task.durable and time.monotonic() < self._look_at:  # the rest, next time
                self._monitor.transitions.amend(task.id, ready=False)
            elif self._throttle.allows(time.monotonic(), task.kind):
                why = f"{MAX_WAITING} runs of {task.kind} wait for approval, and more wait to ask"
                self._context.alert(f"approval.{task.kind}", why)

    def _say(self, level: int, request: ApprovalRequest, what: str) -> None:
        log.log(level, "%s", _about(request, what), extra={"task_id": request.task})

    def _alert(self, request: ApprovalRequest, what: str) -> None:
        if request.rule in self._after_alerts:  # the alert would lead to the next request
            self._say(logging.WARNING, request, what)
        else:
            self._context.alert(f"approval.{request.action}", _about(request, what))


def _about(request: ApprovalRequest, what: str) -> str:
    occasion = action_keys.occasion(request.action, request.rule, request.message)
    return f"{request.action} ({request.id}) {what}{occasion}"


def _remove(request: ApprovalRequest, tx: Transaction) -> None:
    requests = approval_keys.read(tx)
    if requests.pop(request.task, None) == request:
        approval_keys.write(tx, requests)


def _record_of_submission(request: ApprovalRequest) -> dict[str, Any]:
    """A task that is no decision gets a record too, so that the history says who approved it."""
    return {
        "id": request.task,
        "time": datetime.fromtimestamp(request.asked, UTC).astimezone().isoformat(),
        "rule": request.rule,
        "outcome": "act",
        "system": "fast",
        "score": 1.0,
        "reason": "it is evidence" if request.decision else f"it was submitted, to {request.would}",
        "message": request.message,
        "inputs": {},
        "topic": request.action,
        "key": None,
        "action": request.action,
        "task": request.task,
        "trace": {"key": None, "written": None, "decided": request.asked, "pid": 0},
    }
