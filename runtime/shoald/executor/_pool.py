"""The processes of one worker: starting and restarting them, and killing those that overrun."""

import logging
import os
import time
from functools import partial

from shoal.tasks import worker_options
from shoal.tasks.fleet.monitor import BusMonitor
from shoal.tasks.worker_info import WorkerInfo
from shoald.config.executor import MAX_PROCESSES, WorkerConfig
from shoald.executor import _runner
from shoald.executor._bus_provider import BusProvider
from shoald.executor._handler_process import HandlerProcess
from shoald.executor._lease_monitor import WorkerMonitor
from shoald.process import restart
from shoald.process.linux import describe_exit

STARTING_TICK_SECONDS, BUSY_TICK_SECONDS, IDLE_TICK_SECONDS = 0.02, 0.1, 0.7

log = logging.getLogger(__name__)


class Pool:
    """Call `poll` every `poll_interval`, and when a process dies. To stop: `drain`, and `reap_all`.

    One process starts first, and the number of slots that it takes shows how many more are needed.
    A process that dies at work is replaced at once, and one that cannot start after a backoff.
    """

    def __init__(
        self, provider: BusProvider, bus_monitor: BusMonitor, name: str, spec: WorkerConfig
    ) -> None:
        self._provider = provider
        self._context = provider.context
        self._bus_monitor = bus_monitor
        self._name = name
        self._spec = spec
        self.processes: dict[int, HandlerProcess] = {}
        self._monitors: dict[int, WorkerMonitor] = {}
        self._starting: set[int] = set()
        self._slots_each: int | None = None
        self._failures = 0  # to start, in a row
        self._start_at = 0.0
        self._draining = False
        self._standby = WorkerInfo(
            provider.prefix + name,
            list(spec.handlers),
            spec.concurrency,
            spec.version,
            worker_options.resources(spec.resources.given),
            spec.weight,
            pid=os.getpid(),
            beat_every=spec.beat,
            standby=True,
        )

    @property
    def settled(self) -> bool:
        """Whether it is at work, or has failed to start, or need not start yet."""
        started = len(self.processes) >= self._size and not self._starting
        return started or self._failures > 0 or self._spec.on_demand

    @property
    def poll_interval(self) -> float:
        """How long it may go without a `poll`."""
        if self._starting:
            return STARTING_TICK_SECONDS if not self._failures else BUSY_TICK_SECONDS
        if self._draining or any(monitor.busy for monitor in self._monitors.values()):
            return BUSY_TICK_SECONDS
        waiting = self._spec.on_demand or len(self.processes) < self._size
        return min(self._spec.lease / 6, IDLE_TICK_SECONDS / (2 if waiting else 1))

    @property
    def _size(self) -> int:
        if self._slots_each is None:
            return 1
        return min(self._spec.concurrency // self._slots_each, MAX_PROCESSES)

    def poll(self) -> None:
        for number, process in list(self.processes.items()):
            if number in self._starting and process.slots:
                self._starting.remove(number)
                self._slots_each, self._failures = process.slots, 0
                self._withdraw_standby()
            if process.ended:
                self._reap(number)
            elif handler := self._monitors[number].poll():
                extra = {"task_id": handler.task_id, "agent_id": process.worker_id}
                log.warning("%s %s: killing its handler", handler.kind, handler.reason, extra=extra)
                self._reap(number, "was killed along with a task that would not stop")
            elif process.slots and self._monitors[number].is_hung(self._spec.beat):
                log.warning("it shows no life: killing it", extra={"agent_id": process.worker_id})
                self._context.metrics.count(
                    "restarts", process=f"worker.{self._name}", cause="hang"
                )
                self._reap(number, "hung")
        if not self._draining:
            self._start_missing()

    def drain(self) -> None:
        self._draining = True
        for process in self.processes.values():
            process.terminate()

    def reap_all(self) -> None:
        for number in list(self.processes):
            self._reap(number, "was stopped with the daemon")
        self._withdraw_standby()

    def _start_missing(self) -> None:
        missing = [number for number in range(self._size) if number not in self.processes]
        if not missing or time.monotonic() < self._start_at:
            return
        if self._spec.on_demand:
            if not self.processes and time.time() - self._standby.beat >= self._spec.beat:
                self._bus_monitor.publish_standby(self._standby)
            if self._starting or not self._bus_monitor.has_work_for(self._standby):
                return
            del missing[1:]
        for number in missing:
            self._start(number, self._spec)

    def _withdraw_standby(self) -> None:
        self._bus_monitor.registry.withdraw(self._standby.id)
        self._standby.beat = 0.0

    def _start(self, number: int, spec: WorkerConfig, only_urgent: bool = False) -> None:
        worker_id = f"{self._standby.id}/{number}"
        slots, slot_board = self._slots_each or spec.concurrency, self._context.board
        renew = worker_options.renewal_period(spec.lease, spec.renew)
        self._monitors[number] = WorkerMonitor(
            self._bus_monitor, slot_board, worker_id, slots, spec.lease, renew
        )
        body = partial(_runner.work, self._provider, self._name, number, spec, only_urgent)
        self.processes[number] = HandlerProcess(worker_id, body)
        self._starting.add(number)

    def _reap(self, number: int, cause: str | None = None) -> None:
        process, monitor = self.processes.pop(number), self._monitors.pop(number)
        code = process.kill()
        self._starting.discard(number)
        if not process.slots and not self._draining:
            self._start_at = time.monotonic() + restart.backoff(self._failures)
            self._failures += 1
            if self._failures == 1:
                message = f"worker {self._name} cannot start, and will be tried again: see the log"
                self._context.alert(f"worker:{self._name}", message)
        elif code and not cause and not self._draining:
            log.warning(
                "its process %s", describe_exit(code), extra={"agent_id": process.worker_id}
            )
            self._context.metrics.count("restarts", process=f"worker.{self._name}", cause="exit")
        monitor.reap(cause or describe_exit(code))
