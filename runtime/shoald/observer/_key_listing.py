"""The board's keys as a page lists them: a preview of each, a trend of numbers, and the images.

A listing reads only the keys on its page, and decodes a large value only when its size changes.
An array is a view, which costs nothing to read, so it is looked at again after each write.
"""

import fnmatch
import json
import math
import re
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

from shoal.board import Board, Entry, to_json
from shoal.units import format_size
from shoald.queries.cache import CachedScan

OWN = "shoal."
PREVIEW_CHARACTERS = 120
LARGE_BYTES = 16 << 10
SMALLEST_IMAGE = 16  # pixels a side; a smaller array of bytes is more likely a table
TRENDS_KEPT = 500
TREND_SAMPLES = 150


class CachedPreview(NamedTuple):
    """The preview of a large value."""

    size: int
    version: int | None  # of an array; any other preview lasts while the size is the same
    preview: str
    is_image: bool


def is_array(value: Any) -> bool:
    """Of one dimension or more. A table or a user's object may have a `shape` too."""
    return hasattr(value, "__array_interface__") and getattr(value, "ndim", 0) > 0


def is_image(value: Any) -> bool:
    return (
        is_array(value)
        and value.ndim >= 2
        and value.shape[2:] in ((), (1,), (3,), (4,))
        and min(value.shape[:2]) >= SMALLEST_IMAGE
        and value.dtype == "uint8"
    )


def preview(value: Any) -> str:
    if is_array(value):
        return f"{value.dtype} array {value.shape}"
    if isinstance(value, Real) and hasattr(value, "dtype"):
        return str(value)  # a float32 has fewer digits than the float that it would become
    value = to_json(value) if hasattr(value, "dtype") else value
    if type(value) in (int, float) and 1e5 <= abs(value) < 1e21:
        return f"{value:,}"
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    if isinstance(value, list | tuple):
        value = value[:PREVIEW_CHARACTERS]
    text = value if isinstance(value, str) else json.dumps(to_json(value), ensure_ascii=False)
    return text if len(text) <= PREVIEW_CHARACTERS else text[:PREVIEW_CHARACTERS] + "…"


def plottable(value: Any) -> float | None:
    """The value as a finite float, or None for a gap in the trend."""
    with suppress(OverflowError):
        if isinstance(value, Real) and math.isfinite(value):
            return float(value)
    return None


def _matching(names: list[str], search: str) -> list[str]:
    """Those that have the text, or that it matches as a glob, in either case."""
    text = search.casefold()
    if set(text) & set("*?["):
        fits = re.compile(fnmatch.translate(text)).match
        return [name for name in names if fits(folded := name.casefold()) or text in folded]
    return [name for name in names if text in name.casefold()]


class KeyListing:
    """A key has a trend from when a page first lists it; each `sample` then adds a point."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._lock = threading.Lock()
        self._names = CachedScan(self._sorted_names)
        self._images = CachedScan(lambda: list(self._find_images()), share=0.005)
        self._last_search: tuple[list[str], str, list[str]] = [], "", []
        self._previews: dict[str, CachedPreview] = {}
        self._trends: dict[str, deque[float | None]] = {}  # least recently listed first

    def page(
        self, pattern: str, search: str | None, own: bool, offset: int, limit: int
    ) -> dict[str, Any]:
        """Some of the keys that match, in order. Shoal's are left out unless asked for."""
        own = own or pattern.startswith(OWN) or (search or "").casefold().startswith(OWN)
        names = self._names()[own] if pattern == "*" else self._sorted_names(pattern)[own]
        if search:
            last = self._last_search
            if last[0] is not names or last[1] != search:
                self._last_search = last = names, search, _matching(names, search)
            names = last[2]
        facts = self._board.stats(keys=names[offset : offset + limit])["keys"]
        with self._lock:
            rows = [self._row(key, facts[key]) for key in sorted(facts)]
        return {"total": len(names), "keys": [row for row in rows if row]}

    def images(self, limit: int) -> tuple[list[dict[str, Any]], int]:
        """The first of the keys that hold images, and how many there are."""
        keys = self._images()
        shown = [
            {**_stamp(entry), "width": entry.value.shape[1], "height": entry.value.shape[0]}
            for entry in [self._board.read(key) for key in keys[:limit]]
            if entry and is_image(entry.value)
        ]
        return shown, len(shown) + len(keys[limit:])

    def sample(self) -> None:
        """Add a point to each trend. A key that no longer holds a number loses its trend."""
        with self._lock:
            self._previews = {key: old for key, old in self._previews.items() if key in self._board}
            for key, trend in list(self._trends.items()):
                value = self._board.get(key)
                if value is None or isinstance(value, Real):
                    trend.append(plottable(value))
                else:
                    del self._trends[key]

    def _sorted_names(self, pattern: str = "*") -> tuple[list[str], list[str]]:
        """Without Shoal's own, and with them."""
        names = sorted(self._board.keys(pattern))
        return [key for key in names if not key.startswith(OWN)], names

    def _find_images(self) -> Iterator[str]:
        for key, facts in sorted(self._board.stats(keys=self._names()[0])["keys"].items()):
            if facts["size"] >= SMALLEST_IMAGE**2:
                with self._lock:
                    found = self._cached_preview(key, facts)
                if found.is_image:
                    yield key

    def _cached_preview(self, key: str, facts: dict[str, Any]) -> CachedPreview:
        size, version, old = facts["size"], facts["version"], self._previews.get(key)
        if old and old.size == size and old.version in (None, version):
            return old
        if is_array(value := self._board.get(key)):
            new = CachedPreview(size, version, preview(value), is_image(value))
        else:
            new = CachedPreview(size, None, f"{type(value).__name__}, {format_size(size)}", False)
        self._previews[key] = new
        return new

    def _row(self, key: str, facts: dict[str, Any]) -> dict[str, Any] | None:
        if facts["size"] > LARGE_BYTES:
            stamp = {"key": key, "version": facts["version"], "time": facts["time"]}
            text = self._cached_preview(key, facts).preview
            return {**stamp, "preview": text, "trend": []}
        entry = self._board.read(key)
        if entry is None:
            return None
        return {**_stamp(entry), "preview": preview(entry.value), "trend": self._trend(entry)}

    def _trend(self, entry: Entry) -> list[float | None]:
        """The key's trend, begun if need be. Past TRENDS_KEPT, the least recently listed goes."""
        if not isinstance(entry.value, Real):
            return []
        trend = self._trends.pop(entry.key, None)
        if trend is None:
            past = self._board.history(entry.key, after=max(0, entry.version - TREND_SAMPLES))
            trend = deque((plottable(old.value) for old in past), maxlen=TREND_SAMPLES)
        self._trends[entry.key] = trend
        if len(self._trends) > TRENDS_KEPT:
            del self._trends[next(iter(self._trends))]
        return list(trend)


def _stamp(entry: Entry) -> dict[str, Any]:
    return {"key": entry.key, "version": entry.version, "time": entry.time}
