"""Durations and sizes, as people write and read them."""

import math
import re
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

HOUR = 3600.0
DAY = 24 * HOUR

_SECONDS = {
    "us": 1e-6,
    "µs": 1e-6,
    "ms": 1e-3,
    "s": 1.0,
    "sec": 1.0,
    "m": 60.0,
    "min": 60.0,
    "h": HOUR,
    "d": DAY,
    "w": 7 * DAY,
}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("", 1024))
}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_TERM = re.compile(rf"({_NUMBER})\s*([a-zµ]+)\s*")
_SIZE = re.compile(rf"({_NUMBER})\s*([a-z]*)")
_LONGEST_TEXT = 64
_LONGEST_SECONDS = 100 * 365 * DAY  # well inside what a timeout in nanoseconds can hold


def parse_duration(value: str | float) -> float:
    """Seconds, from a number of them or from text such as "1.5s", "250ms" or "1h30m"."""
    seconds = _seconds_in(value.strip()) if isinstance(value, str) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds >= 0:
        raise ValueError(
            f'{value!r} is not a duration: write seconds, or text like "250ms", "1.5s" or "1h30m"'
        )
    if seconds > _LONGEST_SECONDS:
        raise ValueError(f"{value!r} is too long a duration: the most is 100 years")
    return float(seconds)


def _seconds_in(text: str) -> float:
    if not 0 < len(text) <= _LONGEST_TEXT:
        return math.nan
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if _TERM.sub("", text):
        return math.nan
    return sum(float(count) * _SECONDS.get(unit, math.nan) for count, unit in _TERM.findall(text))


def parse_rate(text: str) -> tuple[int, float]:
    """A count and the seconds that it is for, from text such as "10/1s", "3/h" or "5/.5s"."""
    count, _, window = (part.strip() for part in text.partition("/"))
    with suppress(ValueError):
        seconds = parse_duration(f"1{window}" if window[:1].isalpha() else window)
        if 0 < int(count) < 1e9 * seconds:
            return int(count), seconds
    raise ValueError(f'"{text}" is not a rate: write one like "10/1s" or "3/h"')


def parse_size(value: str | float) -> int:
    """Bytes, from a number of them or from text: "64MiB" and "64M" are binary, "64MB" decimal."""
    size = value
    if isinstance(value, str) and len(value) <= _LONGEST_TEXT:
        match = _SIZE.fullmatch(value.strip().lower())
        size = float(match[1]) * _BYTES.get(match[2], math.nan) if match else math.nan
    if isinstance(size, bool) or not isinstance(size, int | float) or not 0 <= size < 2**63:
        raise ValueError(f'{value!r} is not a size: write bytes, or text like "512KiB" or "1.5GB"')
    return round(size)


def format_duration(seconds: float) -> str:
    """Three digits of a short time, or the two largest units of a long one: "1.5s", "2h5m"."""
    if abs(seconds) < 59.95:
        unit = next((u for u in ("s", "ms") if abs(seconds) >= 0.9995 * _SECONDS[u]), "µs")
        return f"{seconds / _SECONDS[unit]:.3g}{unit}" if seconds else "0s"
    whole = round(abs(seconds))
    large, small = next(p for p in (("d", "h"), ("h", "m"), ("m", "s")) if whole >= _SECONDS[p[0]])
    count, rest = divmod(whole, int(_SECONDS[large]))
    rest //= int(_SECONDS[small])
    return f"{'-' if seconds < 0 else ''}{count}{large}" + (f"{rest}{small}" if rest else "")


def format_size(size: float) -> str:
    """A number of bytes in binary units: "512 B", "5.9 MiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1023.95:
            return f"{round(size, 1):g} {unit}"
        size /= 1024
    return f"{round(size, 1):g} TiB"


if TYPE_CHECKING:
    Duration = float
    Size = int
else:

    def __getattr__(name):
        """The types of config fields, made on first use: the board parses without msgspec."""
        kinds = {"Duration": (float, parse_duration, "seconds"), "Size": (int, parse_size, "bytes")}
        if name not in kinds:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from msgspec import Meta

        # The config loader calls `parse` on what was written, before it checks the type.
        number, parse, unit = kinds[name]
        meta = Meta(extra={"parse": parse}, extra_json_schema={"x-unit": unit})
        return globals().setdefault(name, Annotated[number, meta])
