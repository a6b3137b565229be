"""On Redis, one process follows a bus's tasks for all its workers, and wakes one for each task.

If every worker kept a view, each would read every task's changes and race for it. Instead an idle
worker posts an Ask and blocks on a list of its own, to which the dispatcher pushes an Offer.

Safety:    an offer is only a hint. The worker claims with the usual transaction, so a second
           dispatcher, or a stale one, costs a lost race and nothing else.
Progress:  an offer that is not claimed goes to another worker: at once if this one asks again or
           withdraws, and otherwise after `Timing.offer`. A worker that stops asking is forgotten.
Election:  the dispatcher holds a key with a short TTL. A worker whose ask goes unanswered takes
           the key if it is free, and dispatches on a thread. It first has every worker ask again.
           Up to half a second of counts may die with it.
Order:     in a backlog a worker is offered a task for each free slot, or up to 64 if its tasks are
           quick, so the order among workers is only approximate.
"""

import secrets
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

from shoal.board import Transaction
from shoal.errors import BoardClosed
from shoal.tasks.fleet._asks import Ask, Timing
from shoal.tasks.fleet._eligibility import FleetRules
from shoal.tasks.fleet._matcher import Matcher, Wrap
from shoal.tasks.fleet.monitor import BusMonitor
from shoal.tasks.record import TaskRecord
from shoal.tasks.store import RETRY_SECONDS, TRANSIENT_ERRORS, TransientErrorLog
from shoal.tasks.worker_info import WorkerInfo

if TYPE_CHECKING:
    from shoal.board.redis import RedisBoard, RequestReader
    from shoal.tasks.bus import TaskBus

RENEWALS_A_LEASE = 3


class Dispatcher:
    """A `preferred` one displaces any other. `wrap` is applied to each built-in policy."""

    def __init__(
        self, bus: "TaskBus", beat: float, *, preferred: bool = False, wrap: Wrap | None = None
    ) -> None:
        self._bus = bus
        self._board = cast("RedisBoard", bus.board)
        self._key = bus._keys.dispatcher
        self._mail = self._board.mail(bus.name)
        self._beat = beat
        self._lease = Timing.of(beat).lease
        self._preferred = preferred
        self._wrap = wrap
        self._token = secrets.token_hex(8)
        self._errors = TransientErrorLog()

    def stand(self) -> bool:
        """Take the lease, if it is free. Whoever gets it calls `serve`."""
        held = self._board.read(self._key)
        if held and held.value[0] != self._token and (held.value[1] or not self._preferred):
            return False
        value: list[Any] = [self._token, self._preferred, []]
        version = held.version if held else 0
        return bool(self._board.set_if_version(self._key, value, version, ttl=self._lease))

    def serve(self, stopping: threading.Event) -> None:
        """Dispatch until `stopping` is set and `wake` called, or the lease is lost."""
        try:
            self._dispatch(stopping)
        except BoardClosed:
            pass
        except TRANSIENT_ERRORS as error:
            self._errors.cannot("dispatch tasks", error)

    def run(self, stopping: threading.Event) -> None:
        """Stand and serve, again and again."""
        while not stopping.is_set():
            with suppress(*TRANSIENT_ERRORS):
                if self.stand():
                    self.serve(stopping)
            stopping.wait(RETRY_SECONDS)

    def wake(self) -> None:
        self._mail.post(None)

    def _dispatch(self, stopping: threading.Event) -> None:
        bus, requests = self._bus, self._listen()
        matcher, attempts = Matcher(bus, self._wrap), []
        renew_at = review_at = 0.0
        try:
            self._wake_workers()
            while not stopping.is_set():
                now = time.monotonic()
                posted, rang = requests.read(
                    min(renew_at, matcher.look_at) - now, matcher.due_at - now
                )
                asks = [Ask(*request) for request in posted if request]
                attempts += [attempt for ask in asks for attempt in ask.attempts]
                self._mail.send(matcher.offers(asks, rang))
                if (now := time.monotonic()) >= renew_at:
                    if (holder := self._renew(matcher.waiting())) not in (self._token, None):
                        return
                    renew_at = now + self._lease / RENEWALS_A_LEASE
                    requests.discard_read()  # first, so that a successor counts none again
                    bus._stats.merge(attempts)
                    attempts = []
                    if holder is None:  # The server may have been emptied, of contracts too.
                        requests = self._listen()
                if now >= review_at:
                    review_at = now + self._beat
                    matcher.stuck.review()
            requests.discard_read()
            bus._stats.merge(attempts)
            self._board.transact(self._resign)
            self._wake_workers()
        finally:
            matcher.close()

    def _listen(self) -> "RequestReader":
        """For workers' asks, and for the bell, which rings when a task may have become ready."""
        bell = self._bus._keys.bell
        self._board.declare(bell, history=2)  # which makes it a stream that can be waited on
        return self._mail.reader(bell, self._board.version(bell))

    def _wake_workers(self) -> None:
        start = self._bus._keys.worker_
        self._mail.send((key.removeprefix(start), None) for key in self._board.keys(start + "*"))

    def _renew(self, waiting: list[list[Any]]) -> str | None:
        """Keep the lease, or take it if it is free. Returns the token of whoever had it."""

        def renew(tx: Transaction) -> str | None:
            holder: str | None = tx.get(self._key, [None])[0]
            if holder in (self._token, None):
                tx.set(self._key, [self._token, self._preferred, waiting], self._lease)
            return holder

        return self._board.transact(renew)

    def _resign(self, tx: Transaction) -> None:
        if tx.get(self._key, [None])[0] == self._token:
            tx.delete(self._key)


class DispatchedBusMonitor(BusMonitor):
    """For an executor of a bus that has a dispatcher, and so needs no view of its own."""

    def review(self) -> None:
        """The dispatcher looks for stuck tasks."""

    def has_work_for(self, info: WorkerInfo) -> bool:
        """The dispatcher's key shows a sample of each sort of task that has found no worker."""
        keys = self.keys
        found = self._bus.board.get_many([keys.dispatcher, keys.rules])
        if keys.dispatcher not in found:
            return super().has_work_for(info)
        rules = FleetRules.unpack(found.get(keys.rules))
        info.kinds = rules.renamed(info.kinds)
        rules.forgive_if_admitted(info)
        records = [TaskRecord(*values) for values in found[keys.dispatcher][2]]
        for record in records:
            rules.route(record)
        return any(rules.allow(info, record, [info], time.time()) for record in records)
