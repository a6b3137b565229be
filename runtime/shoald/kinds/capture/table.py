"""`table`: the rows of a file, replayed. Each cell is written to NAME.column."""

import logging
import math
import time
import zlib
from collections.abc import Callable, Iterator
from datetime import tzinfo
from functools import cache
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from shoal.tables import Row, Table
from shoald.fields import ConfigError
from shoald.kinds.capture._backpressure import Pacer
from shoald.kinds.capture._base import (
    Capture,
    CapturedKeys,
    History,
    Sample,
    check_encoding,
    check_time_format,
)
from shoald.kinds.capture._bookmark import Bookmark
from shoald.kinds.capture._feed import MAX_CAPTURED_KEY_BYTES, Feed
from shoald.needs import Needs

log = logging.getLogger(__name__)

_HEAD_BYTES = 1 << 16


class TableCapture(Capture, frozen=True, kw_only=True, tag="table"):
    """The rows of a CSV, TSV or JSON Lines file, replayed.

    Each row is one transaction. The file is replayed once, oldest row first. A later start resumes
    after the last row written, unless the first 64 KiB of the file have changed.

    `shoal backtest` and `shoal simulate` use this reader too. It works these out by itself:

    - JSON Lines, or cells separated by commas, semicolons, tabs or bars, or lined up as `sar` and
      `vmstat -t` print them; any line ending; a byte-order mark; colour codes.
    - The header, among titles, export notes and empty rows. Names keep their case. A later header
      starts a section with columns of its own, if it names the time, shares a name with the header
      before it, or fits the next row when that header does not.
    - The time column, by its name or its content, or a date column with a time-of-day column.
    - The order. One quick pass shows whether the times ascend. If they do not, the rows are sorted,
      through a file in `TMPDIR` once there are more than about 500,000 cells.
    - Decimal commas, thousands separators, exponents, `(3.5)` for -3.5, and `true` and `false` in
      any case.
    - Common units: `21.5 °C`, `85%`, `12 ms` and `1.2 GiB` are 21.5, 85, 12 and 1.2. A column that
      mixes prefixes is read in the smallest unit of its first 200 rows, and a note says so:
      `900 ms` and `1.2 s` are 900 and 1200. `°F` among `°C` is a bad cell. `shoal simulate` takes
      no units.
    - Names: `5xx`, `1.2.3` and `1e5432` stay text. So does `007`, among words or in a column whose
      name ends in a word such as `id`, `code` or `version`. JSON values keep their types, so
      `"12.5"` is text.
    - Blank cells: empty, `-`, `NA`, `n/a` and `null`. They write nothing, so the value before them
      holds.
    - No reading: `NaN` and `unavailable`, and among numbers `unknown`, `undefined`, `none` and
      `inf`. They write NaN, which rules see as unknown.

    What has two readings is settled by the rest of the file. If nothing there settles it, reading
    stops with a message that names the line and the field to set.

    A row with no readable time, such as a row of units or totals, is a bad row. A word in a column
    of numbers is reported and is no reading, and the rest of its row is kept. A line may have
    1,048,575 characters, and a file 1,000 different headers and 100,000 series.

    These exports have a row for each sensor, and need no `key_column`:

    - Home Assistant's history gives each `entity_id`, such as `sensor.freezer`, beside the columns.
    - InfluxDB's annotated CSV gives `MEASUREMENT.FIELD.TAG...`, beside the columns.
    - `sar` and `sadf -d` give keys such as `eth0.rxkB/s` and `0.%user` for several devices. The
      total of the CPUs is `%user`.
    - Prometheus's JSON, of up to 128 MiB, gives the metric's name and then the values of the labels
      that differ, in the order of their names, as in `up.web1`. With neither, the key is `value`.
    """

    history: History = 1024
    path: Path
    """The file to replay."""
    speed: Annotated[float, Meta(gt=0)] | Literal["max"] = 1.0
    """How many times faster than its own pace it is replayed."""
    time_column: str | None = None
    """The column of times. Default: worked out."""
    time_format: str | None = None
    """How to read the times. Default: worked out.

    ISO 8601, `2024/3/14`, `14.03.2024`, `3/14/24 4:10 PM`, `14 Mar 2024`, the dates of HTTP, syslog
    and access logs, and Unix times in seconds down to nanoseconds need no format. `01/02/2024` may
    need one, and so may `45352.41`, which is either seconds or a spreadsheet's days. Give a
    `strptime` format, or `"seconds"`, `"milliseconds"`, `"microseconds"`, `"nanoseconds"` or
    `"spreadsheet"`.

    A time that states its zone is in that zone: `Z`, `+0100`, `GMT+2`, `CET` or `Europe/Berlin`,
    also as Go, Java, `date` and mail write them. So is a column headed `Time (UTC)`. An
    abbreviation with several meanings, such as `CST` or `IST`, must be one that the config's
    `timezone` uses, or it is refused. Any other time is in that `timezone`.

    A time with no year or date is placed nearest to the time before it. The first is placed shortly
    before the file was last changed, or on the date in `sar`'s title (month first, if in doubt).
    One in the hour that summer time repeats follows the same sensor's rows before it, whether they
    run forward or backward.
    """
    decimal: Literal[".", ","] | None = None
    """The decimal mark. Default: worked out.

    It settles `1,234`, and `1.234` between semicolons.
    """
    encoding: str = "utf-8"
    """The file's encoding, such as `"cp1252"` or `"utf-16"`."""
    key_column: str | None = None
    """The column that names each row's sensor.

    Several columns, as in `"host,item"`, are joined with dots. Without `value_column`, each other
    cell goes to `NAME.SENSOR.COLUMN`.
    """
    value_column: str | None = None
    """The column that holds that sensor's value."""

    key_meanings: ClassVar = {
        "NAME.COLUMN": "Each cell of that column.",
        "NAME.SENSOR": "With `value_column`, each reading of that sensor.",
    }

    def open(self, zone: tzinfo, on_bad: Callable[[str], None], path: Path | None = None) -> Table:
        """The table at `path`, by default this capture's own, read with this capture's options."""
        return Table(
            path or self.path,
            zone=zone,
            time_column=self.time_column,
            time_format=self.time_format,
            key_column=self.key_column,
            value_column=self.value_column,
            decimal=self.decimal,
            encoding=self.encoding,
            on_bad=on_bad,
            on_note=log.warning,
        )

    def check(self) -> None:
        check_time_format(self.time_format)
        check_encoding(self.encoding)
        if self.value_column and not self.key_column:
            raise ConfigError("value_column", "needs a key_column, whose cells name the values")

    def keys(self, name: str) -> CapturedKeys:
        return CapturedKeys((f"{name}.*",))

    def needs(self, directory: Path) -> Needs:
        return Needs(reads=[self.path])

    def warnings(self, directory: Path, zone: tzinfo) -> list[str]:
        reports: list[str] = []
        list(islice(self.open(zone, reports.append), 100))
        return reports[:3]

    def run(self, feed: Feed) -> None:
        with Bookmark(feed, f"table {self.path}") as bookmark:
            with feed.long_steps():  # the order of the rows takes a pass over the whole file
                _play(feed, self, bookmark)
            log.info("%s has been replayed to its end", self.path)
            feed.idle()

    def replay(
        self, name: str, path: Path, zone: tzinfo, on_bad: Callable[[str], None]
    ) -> Iterator[Sample]:
        for row in self.open(zone, on_bad, path).in_order():
            yield Sample(row.time, {f"{name}.{column}": v for column, v in row.values.items()})


def _play(feed: Feed, spec: TableCapture, bookmark: Bookmark) -> None:
    """The position is the line up to which all is written, and a checksum of how the file began.

    Rows that are out of order are played as a sorted batch. Meanwhile the position also has the
    batch's last line and how many of its rows are written, so lines added later disturb nothing.
    """
    reported = math.inf  # bad rows up to this line have been reported already

    def on_bad(report: str) -> None:
        if table.bad_line > reported:
            feed.bad(report)
        feed.tick()

    table = spec.open(feed.zone, on_bad)
    done, length, checksum, *batch = bookmark.resume() or (0, 0, 0)
    with spec.path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if zlib.crc32(head[:length]) != checksum:
        log.info("%s has changed: replaying it from the start", spec.path)
        done, batch = 0, []
    elif done or batch:
        log.info("resuming %s", spec.path)
    identity = [len(head), zlib.crc32(head)]
    feed.context.ready()
    bookmark.event_keys.update(f"{feed.name}.{key}" for key in table.outline.keys)

    def remaining(done: int) -> Iterator[tuple[Row, list[int]]]:
        nonlocal reported
        if batch:
            yield from _sorted_batch(table, identity, done, *batch)
            done = batch[0]
        reported = done
        if table.outline.is_ascending:
            yield from ((row, [row.line, *identity]) for row in table.in_order(done))
        else:
            yield from _sorted_batch(table, identity, done, table.outline.last_line, 0)

    origin: tuple[float, float] | None = None
    pacer_of = cache(feed.pacer)
    for row, position in remaining(done):
        feed.tick()
        if spec.speed != "max":
            origin = origin or (time.monotonic(), row.time)
            feed.sleep_until(origin[0] + (row.time - origin[1]) / spec.speed)
        _publish(feed, spec, bookmark, pacer_of, row, position)


def _sorted_batch(
    table: Table, identity: list[int], done: int, last_line: int, written: int
) -> Iterator[tuple[Row, list[int]]]:
    rows = chain(islice(table.in_order(done, last_line), written, None), [None])
    for count, (row, following) in enumerate(pairwise(rows), written + 1):
        if row is not None:
            yield row, [done, *identity, last_line, count] if following else [last_line, *identity]


def _publish(
    feed: Feed,
    spec: TableCapture,
    bookmark: Bookmark,
    pacer_of: Callable[[str], Pacer],
    row: Row,
    position: list[int],
) -> None:
    values = {}
    for column, value in row.values.items():
        key = f"{feed.name}.{column}"
        if len(key.encode(errors="replace")) > MAX_CAPTURED_KEY_BYTES:
            feed.bad(
                f"{spec.path}:{row.line}: the key {key!r} is over {MAX_CAPTURED_KEY_BYTES} bytes"
            )
        else:
            pacer_of(key).make_room()
            values[key] = value
    try:
        with feed.board.transaction() as tx:
            for key, value in values.items():
                tx.set(key, value)
            tx.set(bookmark.key, bookmark.record(position))
    except (ValueError, TypeError) as error:  # JSON can hold what the board cannot
        feed.bad(f"{spec.path}:{row.line}: {error}")
    else:
        bookmark.event_keys.update(values)
        feed.wrote()
