"""The engine's copy of the keys that rules read."""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import TYPE_CHECKING, Any

from shoal.board import to_json
from shoal.decide.prompt import cut
from shoal.decide.saved_state import VOLATILE, SavedState, entry_name
from shoal.decide.scope import INTERACTION, UNKNOWN

if TYPE_CHECKING:
    from shoal.decide.instance import RuleInstance

Recent = deque[tuple[float, object]]  # values, after their times

RECENT_VALUES = 11  # the present one, and ten before it
_WRITTEN = VOLATILE + "written"
_AWAITED = "awaited"
_LOST = VOLATILE + "lost"
_SCALARS = (str, int, float, type(None))


class CachedKey:
    """The latest value of one key, and the rule instances that depend on it."""

    __slots__ = (
        *("exists", "is_aged", "key", "readers", "recent", "samplers", "time", "users", "value"),
        *("version", "needs_hook", "keeps_deep_values"),
    )

    def __init__(self, key: str, time: float) -> None:
        self.key = key
        self.value: Any = UNKNOWN
        self.exists = False
        self.time = time  # of the last write, or of start-up
        self.version = 0
        self.users = 0
        self.readers: list[RuleInstance] = []  # that are evaluated when it changes
        self.samplers: list[RuleInstance] = []  # that have a window or a detector on it
        self.recent: Recent | None = None  # for the model
        self.keeps_deep_values = False  # there too, although each then has to be copied
        self.is_aged = False
        self.needs_hook = False  # the engine must call `_on_hooked_write` when it changes


class KeyCache:
    """A key is cached from its first `use` to its last `release`."""

    def __init__(self, saved: SavedState, started: float) -> None:
        self.saved, self._started = saved, started
        self.by_key: dict[str, CachedKey] = {}
        self._written = saved.load_group(_WRITTEN)
        # Since when each aged key has had no value. It outlives a reboot, or one would hide that.
        self._awaited: dict[str, float] = saved.load_group(_AWAITED)
        # Keys that firings depend on, with no write since the reboot. True until a value is seen.
        self._lost: dict[str, bool] = saved.load_group(_LOST)

    def use(self, key: str) -> CachedKey:
        if (cached := self.by_key.get(key)) is None:
            time = self._written.get(key, self._awaited.get(key, self._started))
            cached = self.by_key[key] = CachedKey(key, time)
            cached.needs_hook = key in self._lost
        cached.users += 1
        return cached

    def release(self, cached: CachedKey) -> None:
        cached.users -= 1
        if not cached.users:
            del self.by_key[cached.key]
            self.note_return(cached, is_written=True)
            if cached.is_aged:
                self.saved.delete(entry_name(_WRITTEN, cached.key))
                self._stop_awaiting(cached.key)

    def load(self, cached: CachedKey, value: object, version: int, time: float) -> None:
        """Take a value from before the start. A saved time is surer than the board's stamp."""
        cached.value, cached.exists, cached.version = value, True, version
        cached.time = self._written.get(cached.key, time)
        self.note_write(cached)

    def lose(self, cached: CachedKey) -> None:
        """Note that a reboot has taken the key away."""
        self._lost[cached.key] = self.by_key[cached.key].needs_hook = True
        self.saved.put(entry_name(_LOST, cached.key), lambda: True)

    def note_return(self, cached: CachedKey, is_written: bool) -> None:
        """The key has been seen again: written, or else only restored or deleted."""
        if cached.key not in self._lost:
            return
        if is_written:
            del self._lost[cached.key]
            self.saved.delete(entry_name(_LOST, cached.key))
        else:
            self._lost[cached.key] = False
            self.saved.put(entry_name(_LOST, cached.key), lambda: False)

    def is_lost(self, key: str) -> bool:
        return self._lost.get(key, False)

    def is_unwritten(self, cached: CachedKey) -> bool:
        """Whether a reboot took the key away, and it has at most been restored since."""
        return cached.key in self._lost

    def keep_age(self, cached: CachedKey) -> None:
        """Have the time of the key's last write outlive the key, and a restart."""
        cached.is_aged = cached.needs_hook = True
        self.saved.put(entry_name(_WRITTEN, cached.key), lambda: cached.time)

    def keep_recent(self, cached: CachedKey, is_deep: bool) -> None:
        cached.keeps_deep_values |= is_deep
        if cached.recent is None:
            cached.recent, cached.needs_hook = deque(maxlen=RECENT_VALUES), True

    def note_write(self, cached: CachedKey) -> None:
        if cached.is_aged:
            self.keep_age(cached)
            self._stop_awaiting(cached.key)
        if cached.recent is not None:
            # Anything deeper may hold an array, which would pin the board's memory.
            parts = cached.value.values() if isinstance(cached.value, dict) else (cached.value,)
            if all(isinstance(part, _SCALARS) for part in parts):
                cached.recent.append((cached.time, cached.value))
            elif cached.keeps_deep_values:
                cached.recent.append((cached.time, cut(to_json(cached.value), 1000, 32)))

    def settle_ages(self) -> None:
        """Once the values are loaded: drop the ages that no rule reads, and await absent keys."""
        aged = {key: cached for key, cached in self.by_key.items() if cached.is_aged}
        for key in self._written.keys() - aged.keys():
            self.saved.delete(entry_name(_WRITTEN, key))
        self._written = {}
        for key in self._awaited.keys() - aged.keys():
            self._stop_awaiting(key)
        for key, cached in aged.items():
            if not (cached.exists or key in self._awaited or key == INTERACTION):
                self._awaited[key] = cached.time
                self.saved.put(entry_name(_AWAITED, key), partial(float, cached.time))

    def _stop_awaiting(self, key: str) -> None:
        if self._awaited.pop(key, None) is not None:
            self.saved.delete(entry_name(_AWAITED, key))
