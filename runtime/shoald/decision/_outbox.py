"""How a decision becomes exactly one task and one published record, whoever dies when.

The outbox is a set of keys on the board, one for each decision that is not yet delivered. It is
the only queue between the rules and the bus.

1. Commit   One transaction writes the cursors, the engine's state and an entry for each decision.
            After a death before it, the same writes are read again.
2. Publish  The record goes to `shoal.decisions`, in a transaction that also advances PUBLISHED.
3. Submit   The task is submitted under the decision's id, so a second submit does nothing. Then
            the entry is deleted. After a death, `recover` repeats steps 2 and 3 for what is left.

A direct action (one that is not durable, limited or disturbing) is submitted by the rule loop. When
a commit has one decision, and its action is direct or it has none, the three steps are one
transaction and it needs no entry. If that finds no room, the steps are taken one by one.

Other actions go to the `OutboxSender`, on a thread of its own. It first syncs any change in the
engine's persistent state to decide.db, so no action runs before the allowance that it used is on
disk. That write also holds a copy of the tasks, which is dropped once they are in the journal:
otherwise a reboot between the two could keep a cooldown and lose the notice that began it. With
no such change, a task goes straight from the outbox to the bus and its journal. Last, it sets
ON_DISK, which lets a capture save its position.

The task of an action that is behind goes by the sender too, and waits in the `_backlog`.
"""

import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from shoal.board import Encoded, Transaction, encode
from shoal.decide.notice import Decision, abridged, size_of
from shoal.errors import BoardFull
from shoal.tasks.atomic import submit_with
from shoal.throttle import LogThrottle
from shoald.decision._sender import OutboxSender, open_bus
from shoald.pipeline.settings import RuleSettings
from shoald.process import approval_keys, rule_keys
from shoald.process.context import Context

log = logging.getLogger(__name__)

PUBLISHED_BYTES = 4096  # about the most that a record takes in the history of decisions
_PUBLISHED_CHARACTERS = 1000
_ALERT_EVERY_SECONDS = 600.0
_INPUT_LIMITS = (1000, 64, 4), (200, 16, 2), (40, 8, 2)  # characters, items and depth


def _shortened(record: dict[str, Any]) -> dict[str, Any]:
    """The board keeps thousands of records, so it gets short ones."""
    if size_of(record) <= _PUBLISHED_CHARACTERS:
        return record
    shown = record | {"message": abridged(record["message"], _PUBLISHED_CHARACTERS)}
    for limits in _INPUT_LIMITS:
        shown["inputs"] = abridged(record["inputs"], *limits)
        if "arguments" in record:
            shown["arguments"] = abridged(record["arguments"], *limits)
        if size_of(shown) <= PUBLISHED_BYTES:
            break
    return shown


def _write(writes: Mapping[str, Any], tx: Transaction) -> None:
    for key, value in writes.items():
        tx.delete(key) if value is None else tx.set(key, value)


class Outbox:
    """The rule loop's side: `recover` once; then `commit` and `release` in turn."""

    def __init__(self, context: Context, settings: RuleSettings, sender: OutboxSender) -> None:
        self._context, self._board = context, context.board
        self._bus, self._sender = open_bus(self._board), sender
        self._queued: int = self._board.get(rule_keys.QUEUED, 0)
        self._number: int = self._board.get(rule_keys.PUBLISHED, 0)  # of the latest entry
        rules = settings.policy.rules
        self._attach = {rule.name: set(rule.attach) for rule in rules if rule.attach}
        self._direct = {name for name, each in settings.deliveries.items() if each.is_direct}
        self._gated = {name for name, each in settings.deliveries.items() if each.action.approve}
        # The rules whose event is lost, with nobody told, if a limit holds it. An agent is told of
        # a hold, and a request for approval has an alert of its own.
        self._event_rules = {
            rule.name
            for rule in rules
            if rule.on == "each" and not rule.name.startswith(rule_keys.AGENT_RULE)
            if not rule.name.endswith(approval_keys.RULE)
        }
        self._throttle = LogThrottle(_ALERT_EVERY_SECONDS)
        self._is_delivered = False  # the last commit has left nothing to publish or submit
        self._is_queued = False  # it has left something for the sender

    def recover(self) -> None:
        left = self._board.get_many(self._board.keys(rule_keys.OUTBOX + "*"))
        entries = sorted((int(key.removeprefix(rule_keys.OUTBOX)), left[key]) for key in left)
        published, tasks = self._number, {}
        for number, entry in entries:
            self._number, decision = max(self._number, number), Decision(*entry)
            if decision.action:
                tasks[rule_keys.OUTBOX + str(number)] = self._sender.task_of(decision)
            if number > published:
                self._publish(number, decision.record, is_done=not decision.action)
        self._sender.add(self._queued, {}, tasks)

    def commit(
        self, writes: dict[str, Any], for_disk: dict[str, Any], decisions: list[Decision]
    ) -> None:
        """Make the writes, where None deletes. If this raises, nothing has changed.

        `for_disk` is the persistent state among them, by its name in the engine.
        """
        self._is_queued = bool(for_disk)
        for decision in decisions:
            if self._context.dry_run:
                decision.record["task"] = None
            elif decision.action and decision.action not in self._direct:
                self._is_queued = True
        if self._is_queued:
            writes = writes | {rule_keys.QUEUED: self._queued + 1}
        self._is_delivered = len(decisions) == 1 and self._deliver(decisions[0], writes)
        if not self._is_delivered:
            entries = {
                rule_keys.OUTBOX + str(number): [d.record, d.record["task"] and d.action, d.extra]
                for number, d in enumerate(decisions, self._number + 1)
            }
            self._board.transact(partial(_write, writes | entries))
        self._queued += self._is_queued

    def release(self, decisions: list[Decision], for_disk: dict[str, Any]) -> None:
        """Publish what was just committed, and submit or queue its tasks."""
        tasks, direct = {}, self._direct
        for decision in decisions:
            self._number += 1
            if not self._is_delivered:
                is_done = decision.record["task"] is None or (
                    decision.action in direct and self._submit(decision)
                )
                if not is_done:
                    if decision.action in direct:  # its later tasks must not overtake this one
                        direct = direct - {decision.action}
                    tasks[rule_keys.OUTBOX + str(self._number)] = self._sender.task_of(decision)
                self._publish(self._number, decision.record, is_done)
            self._report(decision)
        if tasks or self._is_queued:
            self._sender.add(self._queued, for_disk, tasks)

    def _submit(self, decision: Decision) -> bool:
        if not self._sender.admits(task := self._sender.task_of(decision)):
            return False
        try:
            self._bus.submit(**task)
        except (BoardFull, TimeoutError):
            return False  # the sender will wait for room
        self._sender.shares.add(task["kind"], size_of(task["payload"]))
        return True

    def _deliver(self, decision: Decision, writes: dict[str, Any]) -> bool:
        """Commit, publish and submit in one transaction. False if nothing was written."""
        record, task = decision.record, None
        if record["task"] is not None:
            task = self._sender.task_of(decision)
            if not (decision.action in self._direct and self._sender.admits(task)):
                return False
        encoded = Encoded(encode(record))  # once, for both the task and the published record
        size = len(encoded)
        shown = encoded if size <= _PUBLISHED_CHARACTERS else _shortened(record)
        if task and decision.extra:
            size = size_of(task["payload"])
        elif task:
            task["payload"] = encoded
        published = {rule_keys.DECISIONS: shown, rule_keys.PUBLISHED: self._number + 1}
        write = partial(_write, writes | published)
        try:
            submit_with(self._bus, task, write) if task else self._board.transact(write)
        except (BoardFull, TimeoutError):
            return False
        if task:
            self._sender.shares.add(task["kind"], size)
        return True

    def _publish(self, number: int, record: dict[str, Any], is_done: bool) -> None:
        try:
            self._mark_published(number, _shortened(record), is_done)
        except BoardFull:  # Drop the record: only submitting its task can free the room.
            self._context.metrics.count("drops", where="decisions")
            with suppress(BoardFull):
                self._mark_published(number, None, is_done)

    def _mark_published(self, number: int, shown: dict[str, Any] | None, is_done: bool) -> None:
        with self._board.transaction() as tx:
            if shown:
                tx.set(rule_keys.DECISIONS, shown)
            tx.set(rule_keys.PUBLISHED, number)
            if is_done:
                tx.delete(rule_keys.OUTBOX + str(number))

    def _report(self, decision: Decision) -> None:
        record, metrics = decision.record, self._context.metrics
        metrics.count("decisions", outcome=record["outcome"], system=record["system"])
        if (trace := record["trace"])["written"] is not None:
            system = "slow" if "asked" in trace else "fast"
            metrics.observe(
                "decision", max(0.0, trace["decided"] - trace["written"]), system=system
            )
        if record["outcome"] == "act" and (wanted := self._attach.get(record["rule"])):
            for key in wanted - decision.extra.get("attached", {}).keys():
                log.warning('%s: "%s" has no value to attach', record["rule"], key)
        elif record["outcome"] == "held" and not decision.action:
            self._report_loss(record)
        if self._context.dry_run:
            what = f"would run {decision.action}" if decision.action else record["outcome"]
            if decision.action in self._gated:
                what = f"would wait for approval to run {decision.action}"
            log.info("%s: %s: %s (%s)", record["rule"], what, record["message"], record["reason"])

    def _report_loss(self, record: dict[str, Any]) -> None:
        """Alert on an event that its action's `limit` has held, since it is never tried again."""
        rule, action, reason = record["rule"], record["action"], record["reason"]
        is_lost = rule in self._event_rules and reason.startswith(f"{action} has ")
        if is_lost and self._throttle.allows(time.monotonic(), rule):
            what = f"{reason}, so it will not run for {rule}: {abridged(record['message'], 200)}"
            self._context.alert(f"limit.{action}", f"{what} (`shoal why {rule}` lists any others)")
