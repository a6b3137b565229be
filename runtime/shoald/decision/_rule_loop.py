"""The rule loop: it feeds the board's changes to the engine, and commits what comes out."""

import logging
import os
import sys
from collections import deque
from collections.abc import Iterable
from enum import Enum, auto
from glob import escape
from math import inf
from operator import itemgetter
from typing import Any

import msgspec

from shoal.board import Change, Watch
from shoal.decide.engine import Engine, Write
from shoal.decide.notice import Decision, size_of
from shoal.decide.prompt import Answer
from shoal.decide.resumed import CapturesResumed
from shoal.decide.saved_state import CLOCK, FORMAT, VOLATILE, persistent
from shoal.errors import BoardFull
from shoal.throttle import LogThrottle
from shoald.decision._auto_history import KeyHistory
from shoald.decision._budget import Budget
from shoald.decision._commit_order import in_order, settled, slices
from shoald.decision._outbox import PUBLISHED_BYTES, Outbox
from shoald.decision._sender import ATTACHMENT_PATIENCE_SECONDS, NO_ATTACHMENTS, OutboxSender
from shoald.decision._starting_point import StartingPoint
from shoald.decision._state_file import RuleStateFile
from shoald.pipeline.settings import RuleSettings
from shoald.process import keys, rule_keys
from shoald.process.context import Context
from shoald.process.restored_writes import is_restored
from shoald.process.steady_clock import MACHINE_TIME, TimeSource

log = logging.getLogger(__name__)

_BATCH = 1024  # changes in one commit
_SLICE = 32  # changes between two checks of how large the commit has grown
_REPORT_SECONDS = 60.0
_TIMER_GRACE_SECONDS = 0.01  # for a write that was stamped before a timer, and published after
_LAG_SECONDS = 2.0  # a loop that is later than this is in a backlog
_KEY, _TIME, _MISSED = itemgetter(0), itemgetter(3), itemgetter(5)  # of a Change
_RESTORE: Any = "restore"  # a kind of change that only the engine knows


class LoopStatus(Enum):
    UP_TO_DATE = auto()  # all that could be read is committed
    BEHIND = auto()  # step again at once
    OUTBOX_FULL = auto()  # step again once the sender has room
    BOARD_FULL = auto()  # the commit failed, and the next step tries it again


class RuleLoop:
    """Built at the cursors that the last loop committed, and then driven by `step`.

    It starts no thread and, with no timeout, never waits. Its `sender` has to be stepped too.
    Dropping it between any two steps is like a kill: the next loop loses and repeats nothing.
    """

    def __init__(
        self, context: Context, settings: RuleSettings, clock: TimeSource = MACHINE_TIME
    ) -> None:
        self._context, self._board, self._clock = context, context.board, clock
        self._captures, self._restored_prefixes = settings.captures, settings.restored
        self._throttle, self._pid = LogThrottle(_REPORT_SECONDS), os.getpid()

        # What has been read, but not yet fed to the engine.
        self._slices = deque[list[Change]]()
        self._unsettled: list[Change] = []  # they wait for another look at the board
        self._ended_in: int = self._board.get(rule_keys.READ, 0)
        self._read_up_to = -inf  # every write from before this time has been read

        # What the next commit holds. None deletes.
        self._writes: dict[str, Any] = {}
        self._for_disk: dict[str, Any] = {}  # the persistent state among those
        self._decisions: list[Decision] = []
        self._blocked_since = inf

        if rule_keys.has_state(self._board):
            saved = rule_keys.read_state(self._board)
        else:
            saved = RuleStateFile(context).read()
            self._writes = {rule_keys.state_key(name): [name, v] for name, v in saved.items()}
        policy, epoch = settings.policy, self._board.epoch
        stopped_at: float | None = saved[CLOCK][0] if CLOCK in saved else None
        budget = Budget.of(self._board)
        self._steady = steady = rule_keys.steady_clock(self._board, saved, clock)
        self._engine = Engine(
            policy,
            settings.zone,
            steady.now(),
            saved,
            epoch,
            self._on_error,
            steady.skew,
            budget.state,
        )
        if daemon := self._board.get(keys.DAEMON):
            self._engine.resumed = CapturesResumed(steady.of(daemon["started"]), settings.captures)
        self._writes[rule_keys.STEADY_CLOCK] = steady.state
        self._writes[rule_keys.FORMAT] = FORMAT
        self._writes[rule_keys.POLICY] = [msgspec.json.encode(policy), settings.timezone]
        self.sender = OutboxSender(context, settings, persistent(saved), budget)
        self._outbox = Outbox(context, settings, self.sender)
        self._key_history = KeyHistory(self._board, self._engine, settings.captures, budget.history)
        self._plain_keys = {k for k in self._engine.keys if not k.startswith(settings.restored)}
        self._has_patterns = any(rule.for_each for rule in policy.rules)
        self._slice = 1 if any(rule.attach for rule in policy.rules) else _SLICE
        questions = self._board.keys(rule_keys.QUESTION + "*")
        self._asked = {int(key.removeprefix(rule_keys.QUESTION)) for key in questions}
        self._shown_heartbeat: tuple[int, str, float] | None = None
        self._outbox.recover()
        kept = min(rule_keys.HISTORY, max(1, budget.decisions // PUBLISHED_BYTES))
        self._board.declare(rule_keys.DECISIONS, history=kept)
        self._board.declare(rule_keys.INBOX, history=rule_keys.HISTORY)
        self._board.declare(rule_keys.HEARTBEAT, history=16)
        if not self._engine.heartbeat:
            self._writes[rule_keys.HEARTBEAT] = None
        self._watch = self._resume(stopped_at)

    @property
    def next_timer(self) -> float:
        """With no write, a step has nothing to do until the wall clock shows this."""
        return self._engine.clock.due + self._steady.skew + _TIMER_GRACE_SECONDS

    def step(self, timeout: float = 0.0) -> LoopStatus:
        """Read, feed and commit one batch, waiting up to `timeout` for a write or a timer."""
        if self._blocked_since < inf and not self.commit():
            return LoopStatus.BOARD_FULL
        if not self.sender.has_room():
            return LoopStatus.OUTBOX_FULL if self.commit() else LoopStatus.BOARD_FULL
        if not self._slices:
            self._read(timeout)
        written = self._feed()
        if not self._slices:
            self._engine.advance(self._read_up_to)
        is_committed = self.commit()
        self._key_history.check(written, self._clock.monotonic())
        if not is_committed:
            return LoopStatus.BOARD_FULL
        return LoopStatus.BEHIND if self._slices else LoopStatus.UP_TO_DATE

    def close(self) -> None:
        """Any thread may call this. A step that reads from then on raises BoardClosed."""
        self._watch.close()

    def _read(self, timeout: float) -> None:
        """Queue the changes that there are, in the order of their commits."""
        clock, steady = self._engine.clock, self._steady
        now = steady.now() - _TIMER_GRACE_SECONDS
        if steady.skew != clock.skew:
            self._on_clock_step()
        if self._unsettled or now + timeout > clock.due:
            timeout = 0.0 if self._unsettled else max(0.0, clock.due - now)
        batch = self._watch.batch(timeout, sys.maxsize)
        newest = self._watch.batch(0.0, sys.maxsize) if batch else []
        batch += newest
        present = steady.now()
        if (floor := present - _LAG_SECONDS) > clock.real_time_floor:
            clock.real_time_floor = floor
        # A stamp lies in the future if the clock stepped forward and back again, unseen.
        if not steady.is_wall_time or (batch and max(map(_TIME, batch)) > present):
            if steady.skew != clock.skew:
                self._on_clock_step()
            batch = self._in_steady_time(batch)
        if newest or self._unsettled or len(batch) > 1:
            changes, self._unsettled = settled(self._unsettled + batch, len(newest))
            self._slices += slices(changes, self._slice)
        elif batch:
            self._slices.append(batch)
        self._read_up_to = now

    def _in_steady_time(self, changes: list[Change]) -> list[Change]:
        return [change._replace(time=self._steady.of(change.time)) for change in changes]

    def _on_clock_step(self) -> None:
        log.warning("The clock has stepped by %+.1f s", self._steady.skew - self._engine.clock.skew)
        self._engine.set_skew(self._steady.skew)
        self._writes[rule_keys.STEADY_CLOCK] = self._steady.state

    def _resume(self, stopped_at: float | None) -> Watch:
        """Open the watch at the cursors, start the engine there, and queue the backlog."""
        board, engine = self._board, self._engine
        patterns = [*map(escape, engine.keys), rule_keys.INBOX, rule_keys.ANSWER + "*"]
        globs = {rule.for_each for rule in engine.policy.rules if rule.for_each}
        followed = {key for glob in globs for key in board.keys(glob) if self._is_followed(key)}
        followed |= engine.keys | {i.it.key for i in engine.instances() if i.it} | {rule_keys.INBOX}
        start = StartingPoint(board, self._steady, self._captures, stopped_at, followed)
        watch = board.watch(*patterns, *globs, current=True, after=start.cursors)
        backlog = watch.batch(0, sys.maxsize)
        self._steady.now()
        backlog = in_order(self._in_steady_time(start.unread(backlog)))
        self._writes |= start.writes
        behind = {change.key for change in backlog} & start.overwritten
        later = {c.key: c for c in reversed(backlog) if c.key in behind and c.kind == "set"}
        engine.start([*start.values, *later.values()], behind, start.restored)
        engine.recall(start.past_writes)
        self._unsettled = backlog
        return watch

    def _is_followed(self, key: str) -> bool:
        return not key.startswith(rule_keys.OWN) and self._engine.follows(key)

    def _feed(self) -> Iterable[str]:
        """Apply as many slices as one commit should hold. Returns the rules' keys among them."""
        if len(self._slices) == 1:
            return self._apply(self._slices.popleft())
        written, count, size = set[str](), 0, 0
        while self._slices and count < _BATCH and self.sender.has_room(size):
            changes, before = self._slices.popleft(), len(self._decisions)
            written.update(self._apply(changes))
            self._take_decisions()
            count += len(changes)
            size += sum(size_of(d.record) + size_of(d.extra) for d in self._decisions[before:])
        return written

    def _apply(self, changes: list[Change]) -> Iterable[str]:
        engine = self._engine
        if self._plain_keys.issuperset(map(_KEY, changes)):
            engine.apply(changes)
        else:
            changes = self._apply_mixed(changes)
        for change in filter(_MISSED, changes):
            self._on_missed(change.key, change.missed)
        latest = {change.key: change for change in changes}
        for key, change in latest.items():
            if change.kind == "set":
                self._writes[rule_keys.cursor_key(key)] = change.version
            else:
                self._writes[rule_keys.cursor_key(key)] = None
                self._writes[rule_keys.READ] = self._ended_in = max(self._ended_in, change.commit)
        return latest

    def _apply_mixed(self, changes: list[Change]) -> list[Change]:
        """Apply writes, answers and feedback in their order. Returns the writes."""
        followed: list[Change] = []
        writes: list[Write] = []
        for change in changes:
            key, _, version, _, kind, _ = change
            if key in self._engine.keys or (self._has_patterns and self._is_followed(key)):
                followed.append(change)
                may_restore = kind == "set" and key.startswith(self._restored_prefixes)
                is_state = may_restore and is_restored(self._board, key, version)
                writes.append(change._replace(kind=_RESTORE) if is_state else change)
            elif kind == "set" and (key == rule_keys.INBOX or key.startswith(rule_keys.ANSWER)):
                self._engine.apply(writes)
                writes = []
                self._handle_command(change)
        self._engine.apply(writes)
        return followed

    def _handle_command(self, change: Change) -> None:
        engine = self._engine
        engine.advance(change.time)
        if change.key == rule_keys.INBOX:
            self._writes[rule_keys.cursor_key(rule_keys.INBOX)] = change.version
        match change.key, change.value:
            case rule_keys.INBOX, ["feedback", dict(record), str(kind)]:
                engine.feedback(record, kind)
            case rule_keys.INBOX, ["mute", str(topic), float(seconds)]:
                # It runs from when it was asked for, even if the rules were stopped then.
                if (left := change.time + seconds - engine.clock.present) > 0 or not seconds:
                    engine.mute(topic, max(0.0, left))
            case rule_keys.INBOX, ["failed", dict(record), str(action)]:
                engine.failed(record, action)
            case rule_keys.INBOX, ["approval", dict(record), str(state)]:
                engine.note_approval(record, state)
            case rule_keys.INBOX, ["ack", str(rule), str() | None as key, str(who), float(by)]:
                engine.acknowledge(rule, key, who, by)
            case rule_keys.INBOX, other:
                log.warning("%s holds no known command: %.100r", rule_keys.INBOX, other)
            case key, answer:
                id = int(key.removeprefix(rule_keys.ANSWER))
                engine.llm_queue.answer(id, msgspec.convert(answer, Answer | str))

    def _take_decisions(self) -> None:
        for decision in self._engine.take_decisions():
            trace = decision.record["trace"]
            trace["decided"], trace["pid"] = self._clock.time(), self._pid
            self._decisions.append(decision)

    def commit(self, even_if_idle: bool = False) -> bool:
        """False if the board refused it. Nothing is lost then, and the next call tries again."""
        engine, writes, for_disk = self._engine, self._writes, self._for_disk
        self._take_decisions()
        decisions, has_changes = self._decisions, engine.saved.has_changes
        if not (writes or has_changes or decisions or even_if_idle):
            return True
        if has_changes or self._asked:
            self._write_questions()
        for name, value in engine.take_state().items():
            writes[rule_keys.state_key(name)] = None if value is None else [name, value]
            if name[0] != VOLATILE:
                for_disk[name] = value
        try:
            self._outbox.commit(writes, for_disk, decisions)
        except (BoardFull, TimeoutError) as error:
            self._on_blocked(error)
            return False
        self._writes, self._for_disk, self._decisions, self._blocked_since = {}, {}, [], inf
        self._outbox.release(decisions, for_disk)
        if engine.heartbeat:
            self._publish_heartbeat(engine.heartbeat.next + engine.clock.skew)
        return True

    def _on_blocked(self, error: Exception) -> None:
        now = self._clock.monotonic()
        if self._blocked_since == inf:
            self._blocked_since = now
            self._context.alert("rules.commit", f"The rules are waiting: {error}")
        is_overdue = now >= self._blocked_since + ATTACHMENT_PATIENCE_SECONDS
        if is_overdue and [each for each in self._decisions if each.extra.pop("attached", None)]:
            self._context.alert("rules.attached", NO_ATTACHMENTS)

    def _write_questions(self) -> None:
        """Have the commit put new calls on the board for the slow process, and remove old ones."""
        llm_queue, metrics = self._engine.llm_queue, self._context.metrics
        if not (self._engine.policy.fusion or self._asked):
            return
        calls = llm_queue.calls()
        for id in self._asked - calls.keys():
            for prefix in rule_keys.QUESTION, rule_keys.TAKEN, rule_keys.ANSWER:
                self._writes[f"{prefix}{id}"] = None
        for id in calls.keys() - self._asked:
            self._writes[f"{rule_keys.QUESTION}{id}"] = list(calls[id])
        self._asked = set(calls)
        while llm_queue.alerts:
            self._context.alert("llm", llm_queue.alerts.pop(0))
        if llm_queue.refused:
            metrics.count("drops", llm_queue.refused, where="llm_queue")
            llm_queue.refused = 0
        metrics.gauge("llm_breaker_open", llm_queue.is_breaker_open)

    def _publish_heartbeat(self, due: float) -> None:
        beats, state = self._engine.beats, self._engine.heartbeat_state()
        if self._shown_heartbeat != (beats, state, due):
            has_beaten = beats > (self._shown_heartbeat[0] if self._shown_heartbeat else 0)
            for shown in ["checking"] * has_beaten + [state]:
                self._board.set(rule_keys.HEARTBEAT, {"state": shown, "next": due})
            self._shown_heartbeat = beats, state, due

    def _on_error(self, rule: str, why: str) -> None:
        self._context.metrics.count("rule_errors", rule=rule)
        if self._throttle.allows(self._clock.monotonic(), f"rule {rule}"):
            self._context.alert(f"rule.{rule}", f"{rule}: {why}")

    def _on_missed(self, key: str, missed: int) -> None:
        """A rule that looks only at the latest value loses nothing by skipping earlier ones."""
        cached = self._engine.cache.by_key.get(key)
        if cached and (cached.samplers or any(reader.is_each for reader in cached.readers)):
            self._context.metrics.count("drops", missed, where="rules")
            if self._throttle.allows(self._clock.monotonic(), "missed"):
                log.warning("The rules missed %d writes of %s: give it more history", missed, key)
