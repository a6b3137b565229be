"""The process that keeps each `[worker.NAME]` running on the hive's bus too.

It is apart from the local executor so that no local task ever waits for the network.
"""

import os
import time
from contextlib import suppress

from msgspec.structs import replace

from shoal.errors import ShoalError
from shoal.hive.directory import OFFLINE_AFTER_BEATS
from shoal.hive.layout import STATUS, worker_prefix
from shoal.hive.preference import TrailLayer
from shoal.tasks import TaskBus
from shoal.tasks.dispatch import Dispatch, Fifo
from shoal.tasks.fleet.dispatcher import DispatchedBusMonitor
from shoald.config.executor import WorkerConfig
from shoald.config.hive import HiveConfig
from shoald.executor import serve
from shoald.executor._bus_provider import BusProvider
from shoald.hive_client import open_hive
from shoald.pipeline.settings import ExecutorSettings
from shoald.process.context import Context

RETRY_SECONDS = 0.2


def run(context: Context, settings: ExecutorSettings) -> None:
    hive = settings.hive
    assert hive is not None
    context.ready()  # A hive that cannot be reached is no reason to hold up the daemon.
    provider = HiveBusProvider(context, settings, hive)
    while not provider.connect():
        context.beat()
        if context.stopping.wait(RETRY_SECONDS):
            return
    specs = {
        name: replace(spec, beat=hive.beat, lease=max(spec.lease, OFFLINE_AFTER_BEATS * hive.beat))
        for name, spec in settings.workers.items()
    }
    serve(context, provider, specs, {})


class HiveBusProvider(BusProvider):
    def __init__(self, context: Context, settings: ExecutorSettings, hive: HiveConfig) -> None:
        super().__init__(context, settings)
        self.prefix = worker_prefix(hive.node)
        self._hive = hive
        self._buses: dict[int, TaskBus] = {}  # by pid

    def connect(self) -> bool:
        """Only once the node is a member: the hive process reports whatever is in the way."""
        if self.context.board.get(STATUS, {}).get("connected"):
            with suppress(ShoalError, OSError):
                self._buses[os.getpid()] = TaskBus(open_hive(self._hive), name=self._hive.domain)
        return os.getpid() in self._buses

    def bus(self) -> TaskBus:
        while os.getpid() not in self._buses and not self.connect():
            time.sleep(RETRY_SECONDS)
        return self._buses[os.getpid()]

    def monitor(self) -> DispatchedBusMonitor:
        return DispatchedBusMonitor(self.bus())

    def dispatch(self, bus: TaskBus, spec: WorkerConfig) -> Dispatch:
        """A swarm sees only its own machine, so on the hive's bus "swarm" is "fifo"."""
        scored = (spec.dispatch or self.settings.executor.dispatch) == "scored"
        return TrailLayer(self._scored() if scored else Fifo(), self.context.board, self._hive.beat)
