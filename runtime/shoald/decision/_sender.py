"""The half of delivery that waits for the disk, so that the rule loop never does.

`_outbox` describes the protocol, of which this is step 3.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

from shoal.board import Board
from shoal.decide.notice import Decision, size_of
from shoal.decide.saved_state import persistent
from shoal.errors import BoardFull, ShoalError
from shoal.storage import DamagedFile, StorageError
from shoal.tasks import TaskBus
from shoal.tasks.keys import slug
from shoald.decision._backlog import BusShares, Lane, TaskFields, WaitingTasks
from shoald.decision._budget import Budget
from shoald.decision._state_file import RuleStateFile
from shoald.pipeline.settings import RuleSettings
from shoald.process import action_keys, rule_keys
from shoald.process.context import Context

MAX_BACKLOG = 4096
ATTACHMENT_PATIENCE_SECONDS = 2.0  # after which a notice that finds no room goes without
NO_ATTACHMENTS = "The board has no room: notices go without their attachments"
_URGENT_PRIORITY = 60.0  # as if it had waited an hour
_TASKS_A_SYNC = 512
_DISK_ERRORS = (OSError, ShoalError)


def open_bus(board: Board, journal: Path | None = None) -> TaskBus:
    """The actions' shares bound the rules' tasks, so that other programs' tasks cannot."""
    return TaskBus(board, journal=journal, max_tasks=2**31, disposable=True)


class OutboxSender:
    """The rule loop calls `add` after a commit. Another thread, or a test, calls `step`.

    It reads each decision from the outbox, and keeps only an index of the entries. An entry takes
    room on the board until its task has room of its own. So the outbox is limited to a small share
    of the board, and a batch that does not fit is halved. Urgent tasks go first. A task whose
    action is behind leaves the outbox all the same, for the `_backlog`.
    """

    def __init__(
        self, context: Context, settings: RuleSettings, state: Mapping[str, Any], budget: Budget
    ) -> None:
        """`state` is all of the engine's persistent state."""
        self._context, self._board = context, context.board
        self._options = {name: each.task_options for name, each in settings.deliveries.items()}
        self._urgent_rules = {rule.name for rule in settings.policy.rules if rule.urgent}
        self._ordered_rules = {rule.name for rule in settings.policy.rules if rule.on != "each"}
        actions = settings.policy.actions
        self._limited = {name for name, each in actions.items() if each.limit or each.disturbs}
        self._max_bytes = budget.outbox
        self.shares = BusShares(self._board, budget, self._options)
        self.shares.count(-inf)

        self.changed = threading.Condition()  # guards the next five
        self._queued: dict[str, tuple[Lane, int]] = {}  # with the bytes of each, by outbox key
        self._queued_bytes = 0
        self._queued_in = Counter[tuple[str, bool]]()  # by lane
        self._new_state = dict(state)
        self._commit: int = self._board.get(rule_keys.QUEUED, 0)

        self._synced_commit = -1
        self._file = RuleStateFile(context)
        self._unsaved: dict[str, Any] = {}
        self._is_first_write = True  # which replaces all that the file has
        self._bus: TaskBus | None = None
        self._batch = _TASKS_A_SYNC
        self._blocked_since = inf
        self._alerted: set[str] = set()
        self._waiting = WaitingTasks(context)
        try:
            self._waiting.load()
        except _DISK_ERRORS as error:
            self._alert("backlog", f"Actions that wait on disk cannot run: {error}")

        # After a reboot these have no outbox entry, so they are queued under keys that none has.
        self._owed: dict[str, TaskFields] = {}
        with suppress(*_DISK_ERRORS):  # the first write will report it
            self._owed = {f"{rule_keys.OUTBOX}owed.{t['id']}": t for t in self._file.owed()}
        self._file_has_tasks = bool(self._owed)
        self.add(self._commit, {}, self._owed)

    def task_of(self, decision: Decision) -> TaskFields:
        record, action, extra = decision.record, decision.action, decision.extra
        assert action
        task = {
            **(self._options.get(action) or {"kind": action}),  # a reload may have removed it
            "id": record["id"],
            "payload": record | extra if extra else record,
            "priority": _URGENT_PRIORITY if record["rule"] in self._urgent_rules else 0,
        }
        if record["rule"] in self._ordered_rules:  # so that no all-clear follows a newer alarm
            key = None if "group" in record else record["key"]  # a rule's groups share instances
            task["group"] = slug(f"{action}:{record['rule']}:{key or ''}")
        return task

    def add(self, commit: int, state: Mapping[str, Any], tasks: Mapping[str, TaskFields]) -> None:
        """Queue what a commit changed of the persistent state, and its tasks by outbox key."""
        queued = {key: (Lane.of(task), size_of(task["payload"])) for key, task in tasks.items()}
        with self.changed:
            self._queued |= queued
            for lane, size in queued.values():
                self._queued_in[lane] += 1
                self._queued_bytes += size
            self._new_state.update(state)
            self._commit = commit
            self.changed.notify_all()

    def has_room(self, more_bytes: int = 0) -> bool:
        return len(self._queued) < MAX_BACKLOG and self._queued_bytes + more_bytes < self._max_bytes

    def admits(self, task: TaskFields) -> bool:
        """Whether the rule loop may submit the task itself, and then tell `shares` of it."""
        lane = task["kind"], task["priority"] > 0
        would_overtake = self._queued_in.get(lane) or lane in self._waiting.lanes
        return not would_overtake and self.shares.has_room(*lane)

    def has_news(self) -> bool:
        return bool(self._queued or self._new_state) or self._commit > self._synced_commit

    def has_work(self) -> bool:
        """Tasks that wait on disk are work too, though nothing says when the bus has room."""
        return self.has_news() or bool(self._waiting.lanes)

    def step(self, now: float) -> bool:
        """Save and submit all that is queued. False if the board had no room: try again soon.

        `now` is a monotonic time.
        """
        with self.changed:
            self._unsaved |= self._new_state
            self._new_state = {}
            commit, queued = self._commit, list(self._queued)
        tasks = dict(zip(queued, self._read(queued), strict=True))
        if self._unsaved or (self._is_first_write and self._file.path.exists()):
            self._save([task for task in tasks.values() if task.get("durable", True)])
        try:
            self._submit_new(tasks, now)
            if self._file_has_tasks:
                self._save([])
            if commit != self._synced_commit:
                self._board.set(rule_keys.ON_DISK, commit)
                self._synced_commit = commit
            if self._waiting.lanes and now >= self.shares.next_count:
                self._submit_waiting(now)
        except (BoardFull, TimeoutError) as error:
            self._alert("room", f"Actions are waiting: {error}")
            return False
        self._alerted -= {"room", "attached"}
        return True

    def _submit_new(self, tasks: dict[str, TaskFields], now: float) -> None:
        """Submit those whose lane has room, the urgent first, and move the rest to disk."""
        admitted: dict[str, TaskFields] = {}
        refused: dict[Lane, dict[str, TaskFields]] = {}
        is_counted = False
        for key in sorted(tasks, key=lambda key: not self._queued[key][0].is_urgent):
            lane, size = self._queued[key]
            is_open = lane not in refused and lane not in self._waiting.lanes
            if is_open and not is_counted and not self.shares.has_room(*lane):
                self._submit_all(admitted, now, self._unqueue)
                self.shares.count(now)
                admitted, is_counted = {}, True
            if is_open and self.shares.has_room(*lane):
                self.shares.add(lane.action, size)
                admitted[key] = tasks[key]
            else:
                refused.setdefault(lane, {})[key] = tasks[key]
        self._submit_all(admitted, now, self._unqueue)
        for lane, waiting in refused.items():
            self._put_on_disk(lane, list(waiting.values()))
            self._unqueue(list(waiting))

    def _put_on_disk(self, lane: Lane, tasks: list[TaskFields]) -> None:
        behind = f"The action {lane.action} has fallen behind"
        try:
            dropped, why = self._waiting.add(lane, tasks), "its backlog is full"
        except DamagedFile:  # it has been set aside, so these go in a new one
            return self._put_on_disk(lane, tasks)
        except _DISK_ERRORS as error:
            dropped, why = tasks, str(error)
        if len(dropped) < len(tasks):
            self._alert(f"behind.{lane.action}", f"{behind}: its new tasks wait on disk")
        if dropped:
            self._context.metrics.count("drops", len(dropped), where="actions")
            self._alert(f"dropped.{lane.action}", f"{behind}, and new tasks are dropped: {why}")
        with suppress(BoardFull):
            for task in dropped:
                self._board.set(action_keys.FAILED, [task["id"], f"it was dropped: {why}"])
                if lane.action in self._limited:
                    facts = {name: task["payload"][name] for name in ("id", "rule", "key")}
                    self._board.set(rule_keys.INBOX, ["failed", facts, lane.action])

    def _submit_waiting(self, now: float) -> None:
        self.shares.count(now)
        for lane in sorted(self._waiting.lanes, key=lambda lane: not lane.is_urgent):
            if not self.shares.has_room(*lane):
                continue
            try:
                tasks = self._waiting.oldest(lane, self.shares)
                self._submit_all(tasks, now, partial(self._waiting.remove, lane))
            except StorageError as error:
                return self._alert("backlog", f"Actions that wait on disk cannot run: {error}")
            if lane not in self._waiting.lanes:
                self._alerted -= {f"behind.{lane.action}", f"dropped.{lane.action}", "backlog"}

    def _unqueue(self, keys: list[str]) -> None:
        with self._board.transaction() as tx:
            for key in keys:
                tx.delete(key)
        with self.changed:
            for key in keys:
                lane, size = self._queued.pop(key)
                self._queued_in[lane] -= 1
                self._queued_bytes -= size
                self._owed.pop(key, None)
            self.changed.notify_all()

    def _read(self, keys: Iterable[str]) -> list[TaskFields]:
        return [self._owed.get(key) or self.task_of(Decision(*self._board[key])) for key in keys]

    def _save(self, owed: list[TaskFields]) -> None:
        try:
            self._file.write(self._unsaved, self._is_first_write, owed)
        except DamagedFile:
            self._unsaved = persistent(rule_keys.read_state(self._board)) | self._unsaved
            self._is_first_write = True
            self._save(owed)
        except _DISK_ERRORS as error:
            self._alert("memory", f"The limits may not outlive a reboot: {error}")
        else:
            self._unsaved, self._is_first_write, self._file_has_tasks = {}, False, bool(owed)
            self._alerted.discard("memory")

    def _submit_all(
        self, tasks: dict[str, TaskFields], now: float, on_submitted: Callable[[list[str]], None]
    ) -> None:
        keys = list(tasks)
        while batch := keys[: self._batch]:
            try:
                self._submit([tasks[key] for key in batch])
            except BoardFull:
                self._batch = max(1, len(batch) // 2)
                if len(batch) > 1:
                    continue
                self._blocked_since = min(self._blocked_since, now)
                task = tasks[batch[0]]
                is_overdue = now >= self._blocked_since + ATTACHMENT_PATIENCE_SECONDS
                if not (is_overdue and "attached" in task["payload"]):
                    raise
                self._alert("attached", NO_ATTACHMENTS)
                del task["payload"]["attached"]
                self._submit([task])
            on_submitted(batch)
            del keys[: len(batch)]
            self._batch, self._blocked_since = min(2 * self._batch, _TASKS_A_SYNC), inf

    def _submit(self, tasks: list[TaskFields]) -> None:
        try:
            self._bus = self._bus or open_bus(self._board, self._context.state_dir / "journal.db")
            self._bus.submit_many(tasks)
        except (BoardFull, TimeoutError):
            raise
        except _DISK_ERRORS as error:
            # A full disk is just when the page about the full disk must go out.
            self._alert("journal", f"Actions run, but would not outlive a reboot: {error}")
            open_bus(self._board).submit_many(task | {"durable": False} for task in tasks)
        else:
            self._alerted.discard("journal")

    def _alert(self, kind: str, message: str) -> None:
        """Once, until that kind of trouble has passed."""
        if kind not in self._alerted:
            self._alerted.add(kind)
            self._context.alert(f"relay.{kind}", message)
