"""What the rules remember across a restart: named entries, which the engine's driver stores.

The rules' place in each key, their state and their decisions are committed in one transaction on
the board. So a reload or a kill loses nothing, nothing fires twice for one cause, and writes during
a stop are caught up with. State belongs to a rule's name. Editing `when` starts its `for` again,
but a firing goes on until the new rule clears it.

A reboot empties the board, and leaves what is in `state_dir/decide.db`:

- Firings, cooldowns, schedules, `novel`, the governor's counts, feedback and the LLM's budget are
  kept.
- `anomaly` and `expected` are kept, but may have forgotten their last 200 values.
- `age` is kept for a key in `[board] persist`, and for one that has had no value since the rules
  started. For any other key it starts again.
- Windows, `prev` and progress towards `for` start again.

The rule loop never waits for the disk. Another thread saves the state, and only then submits the
tasks that used an allowance. A damaged `decide.db` is renamed to `decide.db.damaged`, with an
alert. The rules then save their state anew if the board still has it, and otherwise start afresh.

A firing from before a reboot clears only on what has become known again:

- If it would clear because `exists(key)` is false, or the key of its `for_each` is absent, it waits
  for that key to come back.
- If it would clear by a low `age(key)`, or by `novel` or `anomaly`, it waits for a new write. A
  restored or retained value is not one.
- If it would clear by a window, it waits until the window's length has passed since the reboot.
- If a persistent key came back with an older value than the rule fired on, it waits for a new
  write.

If the key never comes back, the rule stays firing. After ten minutes it no longer holds back the
rules that name it in `unless`. To end the firing, write the key and delete it.

`for`, `age`, windows, `repeat`, `cooldown`, limits, mutes and the governor's counts measure elapsed
time. That includes time spent suspended, and holds even if the wall clock is set while the rules
are stopped. The times in decisions, schedules, the clock's functions, `time_of_day` and quiet hours
follow the wall clock.

Only the wall clock can say how long a reboot took. If it comes up behind the time at which the
rules last saved, no time has passed. If it comes up ahead, that counts as time passed, but a
correction after the rules have started does not.
"""

import sys
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from math import inf
from typing import Any
from zlib import crc32

from shoal.board import decode, encode

FORMAT = 2
VOLATILE = "~"  # begins the name of an entry that is not kept over a reboot
CLOCK = VOLATILE + "clock"  # the time, and the count of decisions
WALL = "wall"  # the time, the skew, the count of reboots, and the time of the latest

_CHUNK = 2 * 240  # doubles: under the 4 KiB that the board rewrites in place
_CHUNK_BYTES = 2 * 4096  # it keeps two copies
_PAGES = " /pages"  # ends the name of a group of pages; no rule's name has a "/" there
_PAGE_BYTES = 3900


class SavedState:
    """Each part of the engine loads its entries once, as it is built, and puts what it changes.

    The driver takes the changes at each commit. Entries that no part loaded belong to rules that
    have been removed. Names and values are stored as they are, so a change to one changes `FORMAT`.
    """

    def __init__(self, entries: Mapping[str, Any], room: int = sys.maxsize) -> None:
        self.room = room  # bytes: half for series, and half for notices that wait for the model
        self.spare_chunks = room // 2 // _CHUNK_BYTES  # for series, besides the first of each
        self._unloaded: dict[str, dict[str, Any]] = {}
        for name, value in entries.items():
            group, _, member = name.partition("\n")
            self._unloaded.setdefault(group, {})[member] = value
        self.changed: dict[str, Callable[[], object] | None] = {}
        self.packed = PackedState(self)

    @property
    def has_changes(self) -> bool:
        return bool(self.changed or self.packed.changed)

    def discard_changes(self) -> None:
        """For a driver that stores nothing."""
        self.changed.clear()
        self.packed.changed.clear()

    def load(self, name: str) -> Any:
        return self.load_group(name).get("")

    def load_group(self, group: str) -> dict[str, Any]:
        """The entries that are named `entry_name(group, member)`, by member."""
        return self._unloaded.pop(group, {})

    def delete_unloaded(self) -> None:
        if self.packed is not self:
            self.packed.delete_unloaded()
        for group, members in self._unloaded.items():
            for member in members:
                self.changed.setdefault(entry_name(group, member), None)
        self._unloaded = {}

    def put(self, name: str, value: Callable[[], object]) -> None:
        """`value` is called only at the commit, so many changes to one entry cost one encoding."""
        self.changed[name] = value

    def delete(self, name: str) -> None:
        self.changed[name] = None

    def take(self) -> dict[str, object]:
        """The entries that changed since the last call, with None for those that are gone."""
        if self.packed.changed:
            self.packed.write_pages()
        if not self.changed:
            return {}
        changed, self.changed = self.changed, {}
        return {name: value and value() for name, value in changed.items()}


class _Page:
    __slots__ = ("entries", "group", "name", "size")

    def __init__(self, group: str, number: int) -> None:
        self.group, self.name = group, entry_name(group, number)
        self.entries: dict[str, bytes] = {}
        self.size = 0

    @property
    def chunks(self) -> int:
        return -(-self.size // _PAGE_BYTES)


class PackedState(SavedState):
    """Entries that are too many to have a key each, stored in pages that are entries of `outer`.

    A page has a fixed size, so a change costs the same however many entries there are. One that
    outgrows its page moves to another. A page holds entries whose names have the same first word,
    and its own name begins with that word, so that it outlives a reboot if they do.
    """

    def __init__(self, outer: SavedState) -> None:
        self._outer, self.packed, self.room = outer, self, outer.room
        self._reserve = outer.spare_chunks // 4  # for the windows of other rules
        self._page_of: dict[str, _Page] = {}
        self._with_room: dict[str, dict[_Page, None]] = {}  # by group; the last is being filled
        self._next_number = 0
        self._unloaded, self.changed = {}, {}
        for group in [name for name in outer._unloaded if name.endswith(_PAGES)]:
            for number, entries in outer.load_group(group).items():
                self._load_page(_Page(group, int(number)), entries)
                self._next_number = max(self._next_number, int(number) + 1)
        self.spare_chunks = outer.spare_chunks - self._reserve

    def _load_page(self, page: _Page, entries: dict[str, bytes]) -> None:
        for name, data in entries.items():
            group, _, member = name.partition("\n")
            self._unloaded.setdefault(group, {})[member] = decode(data)
            self._add(page, name, data)
        if page.size < _PAGE_BYTES // 2:
            self._with_room.setdefault(page.group, {})[page] = None

    def write_pages(self) -> None:
        changed, self.changed = self.changed, {}
        touched: set[_Page] = set()
        for name, get in changed.items():
            if page := self._page_of.pop(name, None):
                self._resize(page, -_size(name, page.entries.pop(name)))
                touched.add(page)
                if page.size < _PAGE_BYTES // 2:
                    self._with_room.setdefault(page.group, {})[page] = None
            if (value := get and get()) is not None:
                data = encode(value)
                if not page or (page.size and page.size + _size(name, data) > _PAGE_BYTES):
                    page = self._page_for(name, _size(name, data))
                self._add(page, name, data)
                touched.add(page)
        for page in touched:
            self._outer.changed[page.name] = page.entries.copy if page.entries else None
        self.spare_chunks = self._outer.spare_chunks - self._reserve

    def _page_for(self, name: str, size: int) -> _Page:
        group = name.partition(" ")[0] + _PAGES
        pages = self._with_room.setdefault(group, {})
        while pages:
            page, _ = pages.popitem()
            if not page.size or page.size + size <= _PAGE_BYTES:
                break
        else:
            page, self._next_number = _Page(group, self._next_number), self._next_number + 1
        pages[page] = None
        return page

    def _add(self, page: _Page, name: str, data: bytes) -> None:
        page.entries[name], self._page_of[name] = data, page
        self._resize(page, _size(name, data))

    def _resize(self, page: _Page, more: int) -> None:
        before = page.chunks
        page.size += more
        self._outer.spare_chunks -= page.chunks - before


def _size(name: str, data: bytes) -> int:
    return len(name) + len(data) + 5


def entry_name(group: str, member: object) -> str:
    """The group's name must have no newline."""
    return group if member == "" else f"{group}\n{member}"


def persistent(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Those that must outlive a reboot."""
    return {name: value for name, value in entries.items() if name[0] != VOLATILE}


def without_quiet_values(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Without the windows of rules that have `by`, which take seconds to load if they are many."""
    return {
        name: value
        for name, value in entries.items()
        if not (name[0] == VOLATILE and name.partition("\n")[0].endswith(_PAGES))
    }


def latest_time(entries: Mapping[str, Any]) -> float:
    """The last that is known of the engine that saved them."""
    return max((entries[name][0] for name in (CLOCK, WALL) if name in entries), default=-inf)


def skew_at_start(entries: Mapping[str, Any], wall: float) -> float:
    """After a reboot only the wall clock can tell the time. If it is behind, none has passed."""
    skew: float = entries[WALL][1] if WALL in entries else 0.0
    return min(skew, wall - latest_time(entries))


class Series:
    """A queue of pairs of floats, stored in chunks, so that a change costs the same at any length.

    A restored series begins at its oldest chunk's start: the owner drops those pairs again.
    """

    def __init__(self, saved: SavedState, name: str) -> None:
        self._saved, self._name = saved, name
        chunks = {int(number): data for number, data in saved.load_group(name).items()}
        self._first = min(chunks, default=0)
        self._chunks: deque[array[float]] = deque(array("d", chunks[n]) for n in sorted(chunks))
        self._head = 0
        saved.spare_chunks -= max(0, len(chunks) - 1)
        self.room = sys.maxsize  # the length past which its owner should drop pairs
        self._last_name = entry_name(name, max(chunks, default=0))
        self.length = sum(map(len, self._chunks)) // 2

    def __iter__(self) -> Iterator[tuple[float, float]]:
        for index, chunk in enumerate(self._chunks):
            start = 0 if index else self._head
            yield from zip(chunk[start::2], chunk[start + 1 :: 2], strict=True)

    def __getitem__(self, index: int) -> tuple[float, float]:
        number, at = divmod(self._head + 2 * index, _CHUNK)
        chunk = self._chunks[number]
        return chunk[at], chunk[at + 1]

    def oldest(self) -> tuple[float, float]:
        chunk = self._chunks[0]
        return chunk[self._head], chunk[self._head + 1]

    def newest(self) -> tuple[float, float]:
        chunk = self._chunks[-1]
        return chunk[-2], chunk[-1]

    def append(self, time: float, value: float) -> None:
        if not self._chunks or len(self._chunks[-1]) == _CHUNK:
            self._last_name = entry_name(self._name, self._first + len(self._chunks))
            self._saved.spare_chunks -= bool(self._chunks)
            is_short = self._chunks and self._saved.spare_chunks < 0
            self.room = max(self.length, _CHUNK // 2) if is_short else sys.maxsize
            self._chunks.append(array("d"))
        chunk = self._chunks[-1]
        chunk.append(time)
        chunk.append(value)
        self.length += 1
        self._saved.put(self._last_name, chunk.tobytes)

    def pop(self) -> float:
        """Drop the oldest pair, and return its value."""
        chunk = self._chunks[0]
        value = chunk[self._head + 1]
        self._head += 2
        self.length -= 1
        if self._head == len(chunk):
            self._drop_chunk()
        return value

    def remove(self, value: float) -> None:
        """Drop the pairs with that value. This rewrites the whole series."""
        kept = [pair for pair in self if pair[1] != value]
        if len(kept) < self.length:
            self.clear()
            for pair in kept:
                self.append(*pair)

    def clear(self) -> None:
        while self._chunks:
            self._drop_chunk()
        self.length = 0

    def _drop_chunk(self) -> None:
        self._chunks.popleft()
        self._saved.spare_chunks += bool(self._chunks)
        self._saved.delete(entry_name(self._name, self._first))
        self._first += 1
        self._head = 0


class Allowance:
    """At most `count` uses in any `span` seconds."""

    def __init__(self, saved: SavedState, name: str, count: int, span: float) -> None:
        self._uses = Series(saved, name)
        self.count, self.span = count, span

    def free_at(self, now: float) -> float:
        """`now`, if a use is allowed; else when one will be."""
        uses = self._uses
        while uses.length and (uses.length > self.count or uses.oldest()[0] + self.span <= now):
            uses.pop()
        if uses.length < self.count:
            return now
        return (uses.oldest()[0] if uses.length else now) + self.span

    @property
    def used(self) -> int:
        """Within the span, as of the last call of `free_at`."""
        return self._uses.length

    def use(self, now: float, id: str = "") -> None:
        self._uses.append(now, crc32(id.encode()))

    def give_back(self, id: str) -> None:
        self._uses.remove(crc32(id.encode()))
