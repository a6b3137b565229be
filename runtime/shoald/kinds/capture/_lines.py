"""From bytes to records, and from a record to a value, for `tail`, `command` and backtests."""

import json
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from datetime import tzinfo
from functools import lru_cache, partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

from shoal.errors import ShoalError
from shoal.tables import CellReader, TimeReader
from shoald.fields import ConfigError
from shoald.kinds.capture._base import Capture, Sample, check_encoding, check_time_format
from shoald.kinds.capture._decoding import (
    BLOCK_BYTES,
    EncodingMisfit,
    LineSplitter,
    decode_line,
    decode_lines,
    exact_codec,
    newline_of,
)
from shoald.kinds.capture._joining import (
    CONTAINER_FORMATS,
    ContainerLine,
    LineJoiner,
    PlacedRecord,
    Record,
    search,
)
from shoald.kinds.capture._unpacking import PACKED_SUFFIXES, Unpacker

NOTHING = object()  # the value of a line that `only` skips, or of a blank one that is not text
QUIET_SECONDS = 5.0  # after this long, a line without a newline is taken as finished
MULTILINE_SECONDS = 1.0  # and after this long, an event that more lines could join

_TIME_FIELDS = ("time", "timestamp", "@timestamp", "ts")
_LOGFMT_PAIR = re.compile(r'([^\s="]+)(?:(=)(?:"((?:[^"\\]|\\.)*+)"|(\S*)))?', re.DOTALL)
_MAX_CELL_READERS = 1024
_TEXT = "text"  # in place of a unit
_NAMING_FIELD = re.compile(r"(?i)(.*[_.])?(user|username|login|account|host|hostname|name|id)")
_PLAIN_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")


class LineCapture(Capture, frozen=True, kw_only=True):
    """How a line becomes a value, in a `tail` or `command` capture and in a backtest.

    A line ends at LF or CRLF, and colour codes are no part of it. One that does not fit its
    `pattern` or `format`, or is over 1 MiB, is a bad line. So is one on which a regular expression
    takes over 250 ms, which also raises an alert.

    The group `time` becomes Unix seconds. If it cannot be read, that is reported, and the line is
    kept with `None` for its time. A group that took no part is `None` too. Other groups, and
    unquoted logfmt values, are read like a table's cells (see `shoal help table`): `503`, `1e+06`
    and `12ms` are numbers, and `007` is not. One with no reading, such as `nan` or `unavailable`,
    is left out, so a rule finds it unknown.

    A name is no reading: the user `nan` or the host `7s` stays text. So in a field called `user`,
    `username`, `login`, `account`, `host`, `hostname`, `name` or `id`, or `X_user`, `X_id` and so
    on, only a plain number is converted. `unit` can keep any field as text.
    """

    format: Literal["text", "json", "logfmt", "docker", "cri"] = "text"
    """Whether a line is text, JSON, `key=value` pairs or a container's log.

    `"docker"` and `"cri"` give `{message, stream, time}`, with split lines joined. There,
    `multiline`, `only` and `pattern` apply to the message. If a container's two streams interleave
    inside a split line, a restart at that moment may repeat the lines in between.
    """
    pattern: str | None = None
    """A regular expression to search for, whose named groups make a dict."""
    only: str | None = None
    """A regular expression; events without it are skipped, and are not bad.

    With no `pattern`, its own named groups make a dict.
    """
    multiline: str | None = None
    """A regular expression for the first line of each event.

    The lines after it join it, until the next first line, a second of quiet, or 1 MiB.
    """
    unit: dict[str, str] = {}  # noqa: RUF012 (msgspec copies it)
    """The unit in which to give a group or a logfmt key, as in `{ took = "ms" }`. Default: the
    first seen.

    Set it if a group mixes units, since otherwise a restart may choose another. With `"text"`, the
    group is kept as it was written.
    """
    time_format: str | None = None
    """How to read the group `time`. Default: any usual spelling.

    In a backtest it also reads a JSON or logfmt line's `time`, `timestamp`, `@timestamp` or `ts`.
    `shoal help table.time_format` has the spellings.
    """
    encoding: str = "utf-8"
    """Any of Python's encodings, such as `"cp1252"` or `"utf-16"`.

    Bytes that do not fit it become U+FFFD, and the first is reported.
    """

    @property
    def runs_patterns(self) -> bool:
        return True

    @property
    def field_pattern(self) -> str | None:
        """What picks out a line's fields: `pattern`, or else an `only` that has named groups."""
        if self.pattern is not None or self.format in ("json", "logfmt"):
            return self.pattern
        return self.only if re.compile(self.only or "").groupindex else None

    @property
    def groups(self) -> tuple[str, ...]:
        """The fields of each value, if they are known: a container's, and the pattern's groups."""
        own = ("stream", "time", "message") if self.format in CONTAINER_FORMATS else ()
        return tuple(dict.fromkeys([*own, *re.compile(self.field_pattern or "").groupindex]))

    def check(self) -> None:
        has_own_fields = self.format in ("json", "logfmt")
        if self.pattern is not None and has_own_fields:
            raise ConfigError("pattern", f'cannot be used with format = "{self.format}"')
        for field in "pattern", "only", "multiline":
            try:
                re.compile(getattr(self, field) or "")
            except (re.error, OverflowError, RecursionError) as error:
                raise ConfigError(field, f"not a regular expression: {error}") from None
        groups = re.compile(self.field_pattern or "").groupindex
        if self.pattern is not None and not groups:
            raise ConfigError("pattern", "has no named group, such as (?P<level>[A-Z]+)")
        if self.time_format is not None and not has_own_fields and "time" not in groups:
            raise ConfigError("time_format", "needs a pattern with a group (?P<time>...)")
        for name, unit in self.unit.items():
            if name not in groups and self.format != "logfmt":
                raise ConfigError(f"unit.{name}", "is not a group of the pattern, or a logfmt key")
            try:
                CellReader(None if unit == _TEXT else unit)
            except ValueError as error:
                raise ConfigError(f"unit.{name}", str(error)) from None
        check_time_format(self.time_format)
        check_encoding(self.encoding)

    def replay(
        self, name: str, path: Path, zone: tzinfo, on_bad: Callable[[str], None]
    ) -> Iterator[Sample]:
        lines = read_log(path, self, zone, on_bad)
        return (Sample(line.time, {name: line.value}) for line in lines)

    def records_of(self, text: str) -> Iterable[Record]:
        reader = LineReader(self)
        placed = chain(reader.read(text.encode(self.encoding, "replace")), reader.finish())
        return (record for _, record in placed)

    def values_of(self, text: str, zone: tzinfo, now: float) -> list[Any]:
        """What it would write for a test's text. Raises ValueError for a bad line."""
        is_plain = self.format == "text" and not (self.pattern or self.only)
        if is_plain or (self.format == "json" and not text.lstrip().startswith(("{", "["))):
            return [text]

        def refuse(why: str) -> None:
            raise ValueError(why)

        values = map(LineParser(self, zone, refuse, now).parse, self.records_of(text))
        return [value for value in values if value is not NOTHING]


class LineReader:
    """Makes the blocks of one text into records.

    Positions are line numbers or, if `offset` is given, bytes from there. `head` is how the text
    begins, and `before` what comes just before `offset`. Use up each result before the next call.
    """

    def __init__(
        self, spec: LineCapture, offset: int | None = None, head: bytes = b"", before: bytes = b""
    ) -> None:
        self._encoding = spec.encoding
        self._counts_bytes = offset is not None
        self._read_to = self._end = offset or 0
        self._start(head if offset else b"")
        self._is_inside_line = bool(before) and not before.endswith(self._splitter.newline)
        joins = spec.multiline is not None or spec.format in CONTAINER_FORMATS
        self._joiner = LineJoiner(spec.format, spec.multiline, self._end) if joins else None

    def _start(self, head: bytes) -> None:
        self._head = head
        self._codec = exact_codec(self._encoding, head)
        self._splitter = LineSplitter(newline_of(self._codec))

    @property
    def settled(self) -> int:
        """The position before which nothing is held back."""
        return self._joiner.settled if self._joiner and self._joiner.is_holding else self._end

    @property
    def patience(self) -> float | None:
        """After how long a quiet to call `finish`, or None if nothing is held back."""
        if self._splitter.pending or (self._joiner and self._joiner.is_inside_line):
            return QUIET_SECONDS
        return MULTILINE_SECONDS if self._joiner and self._joiner.is_holding else None

    def read(self, block: bytes) -> Iterable[PlacedRecord]:
        if not self._head:
            self._start(block[:4])
        splitter, start = self._splitter, self._read_to
        self._read_to += len(block)
        if not (lines := splitter.split(block)):
            return ()
        if self._counts_bytes:
            width = len(splitter.newline)
            lengths = [len(line) + width for line in lines[1:]]
            ends = list(accumulate(lengths, initial=start + splitter.first_end))
        else:
            ends = list(range(self._end + 1, self._end + 1 + len(lines)))
        records = self._decode(lines, ends)
        if self._is_inside_line and records[0][1] == "":
            del records[0]  # the newline of a line that was given before it came
        self._is_inside_line = False
        return self._joiner.join(records) if self._joiner else records

    def finish(self) -> Iterator[PlacedRecord]:
        """What was held back in the hope of more."""
        records = []
        if lines := self._splitter.finish():
            end = self._read_to - self._splitter.odd_bytes if self._counts_bytes else self._end + 1
            is_whole_text = self._end == 0
            records, self._is_inside_line = self._decode(lines, [end]), True
            if is_whole_text and "\r" in str(records[-1][1]):
                why = "it has carriage returns but no newline, so all of it is read as one line"
                records.insert(0, (end, ValueError(why)))
        yield from self._joiner.join(records) if self._joiner else records
        yield from self._joiner.finish() if self._joiner else ()

    def _decode(self, lines: list[bytes], ends: list[int]) -> list[PlacedRecord]:
        self._end = ends[-1]
        if (texts := decode_lines(lines, self._codec)) is not None:
            return list(zip(ends, texts, strict=True))
        placed = zip(ends, lines, strict=True)
        return [(end, record) for end, line in placed for record in decode_line(line, self._codec)]


def decode_json(text: str) -> Any:
    """msgspec is faster, but it refuses the NaN that Python programs write in logs."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not JSON: {getattr(error, 'msg', error)}") from None


@lru_cache(_MAX_CELL_READERS)
def _is_naming(field: str) -> bool:
    return bool(_NAMING_FIELD.fullmatch(field))


class LineParser:
    """Makes a record into what its capture writes: text, a JSON value, or a table of fields.

    `on_flaw` is told what is wrong with a line that is kept all the same.
    """

    def __init__(
        self,
        spec: LineCapture,
        zone: tzinfo,
        on_flaw: Callable[[str], None],
        now: float | None = None,
    ) -> None:
        self._format = spec.format
        self._units = spec.unit
        self._on_flaw = on_flaw
        self._only = None if spec.only is None else re.compile(spec.only, re.MULTILINE)
        pattern = spec.field_pattern
        self._pattern = None if pattern is None else re.compile(pattern, re.MULTILINE)
        self._is_plain = spec.format == "text" and not (self._only or self._pattern)
        self._clock = TimeReader(zone, spec.time_format, now=now)
        self._container_clock = TimeReader(zone)
        self._cells: dict[str, CellReader] = {}
        self._has_told_misfit = False

    def parse(self, record: Record) -> Any:
        """The record's value, or NOTHING. Raises a ValueError that says what is wrong with it."""
        if isinstance(record, str):
            return record if self._is_plain else self._value_of(record)
        if isinstance(record, ContainerLine):
            if (value := self._value_of(record.message)) is NOTHING:
                return NOTHING
            own = record._asdict() | {"time": self._time(self._container_clock, record.time)}
            return own | value if self._pattern else own
        if isinstance(record, EncodingMisfit):
            if self._has_told_misfit:
                return NOTHING
            self._has_told_misfit = True
        raise record

    def time_of(self, value: object) -> float | None:
        """When the line says that it was written, if it does. Raises ValueError like `parse`."""
        if isinstance(value, dict):
            if self._format not in ("json", "logfmt"):
                return value.get("time")
            for name in _TIME_FIELDS:
                if value.get(name) is not None:
                    return self._clock.read(value[name])
        return self._clock.opening(value) if isinstance(value, str) else None

    def _value_of(self, text: str) -> Any:
        if self._only and not search(self._only, text):
            return NOTHING
        if self._pattern is None and self._format not in ("json", "logfmt"):
            return text
        if not text.strip():
            return NOTHING
        if self._pattern is None:
            return decode_json(text) if self._format == "json" else self._logfmt(text)
        if (match := search(self._pattern, text)) is None:
            raise ValueError(f"the pattern does not match {text[:80]!r}")
        groups = match.groupdict()
        if "time" not in groups:
            return self._read_cells(groups)
        return {"time": self._time(self._clock, groups.pop("time")), **self._read_cells(groups)}

    def _time(self, clock: TimeReader, text: str | None) -> float | None:
        try:
            return None if text is None else clock.read(text)
        except ValueError as error:
            self._on_flaw(f"{error}, so the line is kept without one")
            return None

    def _logfmt(self, text: str) -> dict[str, Any]:
        pairs = list(_LOGFMT_PAIR.finditer(text))
        if not any(pair[2] for pair in pairs):
            raise ValueError(f"not logfmt: there is no key=value in {text[:80]!r}")
        fields: dict[str, Any] = {}
        for name, equals, quoted, bare in (pair.groups() for pair in pairs):
            if not equals:
                fields.setdefault(name, True)
            elif quoted is not None:
                fields[name] = quoted
                with suppress(ValueError):
                    fields[name] = json.loads(f'"{quoted}"', strict=False)
            else:
                fields |= self._read_cells({name: bare})
        return fields

    def _read_cells(self, parts: Mapping[str, str | None]) -> dict[str, Any]:
        """A cell with no reading is left out, so that a rule finds it unknown."""
        fields: dict[str, Any] = {}
        for name, part in parts.items():
            try:
                if part is None or self._is_text(name, part):
                    fields[name] = part
                elif (value := (self._cells.get(name) or self._cell(name)).read(part)) is not None:
                    fields[name] = value
            except ValueError as error:
                self._on_flaw(f"{name}: {error}, so it stays text")
                fields[name] = part
        return fields

    def _is_text(self, name: str, part: str) -> bool:
        if unit := self._units.get(name):
            return unit == _TEXT
        return _is_naming(name) and not _PLAIN_NUMBER.fullmatch(part)

    def _cell(self, name: str) -> CellReader:
        def on_mixed(why: str) -> None:
            self._on_flaw(f'{name}: {why}; choose for good with unit = {{ {name} = "..." }}')

        unit = self._units.get(name)
        reader = CellReader(unit, on_mixed=None if unit else on_mixed)
        if len(self._cells) < _MAX_CELL_READERS:
            self._cells[name] = reader
        return reader


class LogLine(NamedTuple):
    line: int
    time: float | None
    value: Any


def _blocks_of(path: Path) -> Generator[bytes, None, None]:
    with path.open("rb") as file:
        if path.suffix not in PACKED_SUFFIXES:
            yield from iter(partial(file.read, BLOCK_BYTES), b"")
            return
        with closing(Unpacker(file.fileno(), path.suffix, lambda: None)) as unpacker:
            offset = 0
            while block := unpacker.read_at(offset, BLOCK_BYTES):
                offset += len(block)
                yield block
        if unpacker.damage:
            raise ShoalError(f"cannot unpack {path}: {unpacker.damage}")


def read_log(
    path: Path, spec: LineCapture | None, zone: tzinfo, on_bad: Callable[[str], None]
) -> Iterator[LogLine]:
    """A finished log, as the capture `spec` would write it. Bad lines go to `on_bad`."""
    spec, number = spec or LineCapture(), 0

    def report(why: object) -> None:
        on_bad(f"{path}:{number}: {why}")

    try:
        parser = LineParser(spec, zone, report, now=path.stat().st_mtime)
        reader = LineReader(spec)
        with closing(_blocks_of(path)) as blocks:
            for number, record in chain(
                chain.from_iterable(map(reader.read, blocks)), reader.finish()
            ):
                value, time = NOTHING, None
                try:
                    value = parser.parse(record)
                    time = parser.time_of(value)
                except ValueError as error:  # a live capture keeps a line with a bad time
                    report(error)
                if value is not NOTHING:
                    yield LogLine(number, time, value)
    except OSError as error:
        raise ShoalError(f"cannot read {path}: {error.strerror}") from None
