"""Which bus an executor's workers serve."""

from shoal.tasks import TaskBus
from shoal.tasks.dispatch import Dispatch
from shoal.tasks.fleet.monitor import BusMonitor
from shoal.tasks.fleet.scoring import Scored
from shoald.config.executor import WorkerConfig
from shoald.pipeline.settings import ExecutorSettings
from shoald.process.context import Context


class BusProvider:
    """This machine's bus. A subclass may stand for another."""

    prefix = ""  # of its workers' ids

    def __init__(self, context: Context, settings: ExecutorSettings) -> None:
        self.context = context
        self.settings = settings

    def bus(self) -> TaskBus:
        """A new handle: the executor takes one, and so does each of its processes."""
        return TaskBus(self.context.board)

    def monitor(self) -> BusMonitor:
        return BusMonitor(self.bus())

    def dispatch(self, bus: TaskBus, spec: WorkerConfig) -> str | Dispatch:
        executor = self.settings.executor
        dispatch = spec.dispatch or executor.dispatch
        if dispatch != "swarm" and executor.shadow is None:
            return self._scored() if dispatch == "scored" else dispatch
        from shoal.placement.live import live_policy

        return live_policy(bus, dispatch, executor.shadow, scored=self._scored)

    def _scored(self) -> Scored:
        executor = self.settings.executor
        return Scored(wait=executor.affinity_wait, reach=executor.affinity_reach)
