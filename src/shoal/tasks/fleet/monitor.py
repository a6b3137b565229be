"""Watching a whole bus, as the executor and the hive's queen do."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from shoal.tasks import _recovery
from shoal.tasks._journal import Journal
from shoal.tasks._journal import check_journal as check_journal
from shoal.tasks.keys import slug
from shoal.tasks.record import TaskRecord
from shoal.tasks.worker_info import WorkerInfo, unpack_profiles

if TYPE_CHECKING:
    from shoal.tasks.bus import TaskBus


class BusMonitor:
    """Call `review` and then `alerts`, about once a second.

    The rest is for an executor, which acts for workers that are busy, dead or not yet started.
    """

    def __init__(self, bus: "TaskBus") -> None:
        self._bus = bus
        self.keys = bus._keys
        self.registry = bus._registry
        self.transitions = bus._transitions
        latest = bus.board.read(self.keys.alerts)
        self._alerts_seen = latest.version if latest else 0

    def review(self) -> None:
        self._bus._stuck.review()

    def alerts(self) -> list[tuple[str, str]]:
        """The topics and messages of alerts raised since the last call, by any process."""
        entries = self._bus.board.history(self.keys.alerts, after=self._alerts_seen)
        if entries:
            self._alerts_seen = entries[-1].version
        return [(entry.value[0], entry.value[1]) for entry in entries]

    def unfinished(self) -> list[TaskRecord]:
        with self._bus._claimer.lock:
            self._bus._claimer.view.sync()
            return list(self._bus._claimer.view.records.values())

    def remember(self, key: str) -> None:
        """Have a key's present value outlive a reboot, if there is a journal."""
        self._bus._store.remember(key)

    def check_journal(self, path: Path) -> None:
        """Raise DamagedFile if it is not sound."""
        with closing(Journal(path, self._bus.name)) as journal, journal.locked():
            check_journal(path)

    def replace_journal(self, path: Path) -> Path:
        return _recovery.replace_journal(self._bus._store, path)

    def publish_standby(self, info: WorkerInfo) -> None:
        """Show a worker that is not running, but would be started, so its tasks are not stuck."""
        profiles = self._bus.board.get(self.keys.profile_ + slug(info.name), {})
        info.profiles = unpack_profiles(profiles)
        info.kinds = self.registry.rules().renamed(info.kinds)
        self.registry.publish(info)

    def has_work_for(self, info: WorkerInfo) -> bool:
        claimer = self._bus._claimer
        with claimer.lock:
            now = claimer.view.sync()
            return bool(self._bus._scheduler.pick(info, info.kinds, len(claimer.view.ready), now))
