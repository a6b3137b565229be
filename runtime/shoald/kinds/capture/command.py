"""`command`: a program's output, once a period or as a stream."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import ClassVar, NamedTuple

from shoal.errors import ShoalError
from shoald.fields import Argv, ConfigError, Period
from shoald.kinds.capture._base import CapturedKeys
from shoald.kinds.capture._decoding import MAX_LINE_BYTES, decode_line, exact_codec, newline_of
from shoald.kinds.capture._feed import UNWRITABLE, Feed, SlowPattern
from shoald.kinds.capture._joining import CONTAINER_FORMATS, PlacedRecord, Record
from shoald.kinds.capture._lines import (
    MULTILINE_SECONDS,
    NOTHING,
    LineCapture,
    LineParser,
    LineReader,
)
from shoald.kinds.capture._program import Program
from shoald.needs import Needs
from shoald.process.linux import describe_exit

_DEFAULT_TIMEOUT_SECONDS = 60.0
_CANNOT_RUN = 127  # as a shell reports it


class CommandCapture(LineCapture, frozen=True, kw_only=True, tag="command"):
    """A program's output, once in each period or as a stream.

    With `every`, runs never overlap. One that passes its `timeout` is killed with its children, and
    has the status -9 and no output.

    A run has failed if it times out, if its output does not fit `pattern` or `format`, or if it
    prints nothing and either is killed or both complains on stderr and exits with other than 0. So
    the status 1 of a `grep` that finds nothing is a reading. While the latest run has failed, no
    rule that reads `NAME` clears. After three such runs in a row, or a minute's worth, the capture
    is failing, unless a rule reads `NAME.exit` and that is not 0.

    Without `every`, the program waits while the rules are behind. When it ends, `NAME.exit` is
    written and it is started again, with backoff. Many programs need a flag to flush each line into
    a pipe.

    There is no shell. The program starts in the config's directory, and its stderr goes to the
    daemon's log. One that cannot be started has the status 127.
    """

    argv: Argv
    """The program and its arguments."""
    every: Period | None = None
    """Run it this often, and take each run's whole output as one value. Default: each line is an
    event.
    """
    timeout: Period | None = None
    """With `every`, how long one run may take. Default: a minute."""

    key_meanings: ClassVar = {
        "NAME": "Each line, or each run's output.",
        "NAME.exit": "The exit status.",
        "NAME.error": 'With `every`, why the run failed, or `""`.',
    }

    def check(self) -> None:
        super().check()
        if self.timeout and self.every is None:
            raise ConfigError("timeout", "needs `every`: a stream runs without end")
        if self.every and (self.multiline is not None or self.format in CONTAINER_FORMATS):
            raise ConfigError("every", "makes the whole output one value, so no lines are joined")

    def keys(self, name: str) -> CapturedKeys:
        status, error = f"{name}.exit", f"{name}.error"
        if self.every is None:
            return CapturedKeys((name, status), fields=self.groups)
        return CapturedKeys(
            (name, status, error), fields=self.groups, can_wait=False, status=status, error=error
        )

    def records_of(self, text: str) -> Iterable[Record]:
        return [text.removesuffix("\n")] if self.every else super().records_of(text)

    def needs(self, directory: Path) -> Needs:
        return Needs.to_run(self.argv)

    def run(self, feed: Feed) -> None:
        if self.every is None:
            return _stream(feed, self)
        place = f"the output of {self.argv[0]}"
        parser = LineParser(self, feed.zone, lambda why: feed.bad(f"{place}: {why}"))
        due, pacer = time.monotonic(), feed.pacer(feed.name)
        while True:
            run = _run_once(feed, self, parser, place)
            values: dict[str, object] = {
                f"{feed.name}.exit": run.status,
                f"{feed.name}.error": run.error,
            }
            if run.value is not NOTHING:
                values[feed.name] = run.value
            is_reading = not run.error or (run.status != 0 and feed.is_status_read)
            if feed.offer(place, values, is_reading):
                pacer.weigh(run.size)
            else:
                pacer.give_back()
            if not is_reading:
                feed.failures.add_run(run.error, self.every)
            due = feed.next_period(due, self.every)


def _start(feed: Feed, spec: CommandCapture) -> Program:
    try:
        program = Program(feed, spec.argv, keeps_complaint=spec.every is not None)
    except ShoalError:
        feed.board.set(f"{feed.name}.exit", _CANNOT_RUN)
        raise
    feed.context.ready()
    return program


class _Run(NamedTuple):
    status: int
    value: object  # its whole output, or NOTHING
    size: int
    error: str  # why it failed, or ""


def _run_once(feed: Feed, spec: CommandCapture, parser: LineParser, place: str) -> _Run:
    timeout = spec.timeout or _DEFAULT_TIMEOUT_SECONDS
    output, value, error = b"", NOTHING, ""
    with closing(_start(feed, spec)) as program:
        try:
            for block in program.blocks(time.monotonic() + timeout):
                if len(output) <= MAX_LINE_BYTES + len(b"\r\n"):
                    output += block
        except TimeoutError:
            feed.bad(error := f"{spec.argv[0]} was killed after its timeout of {timeout:g} s")
    codec = exact_codec(spec.encoding, output[:4])
    for record in () if error else decode_line(output.removesuffix(newline_of(codec)), codec):
        try:
            text = record.replace("\r\n", "\n") if isinstance(record, str) else record
            value, error = parser.parse(text), ""
        except ValueError as misfit:
            feed.bad(error := f"{place}: {misfit}")
            if isinstance(misfit, SlowPattern):
                feed.alert(error, lasting="slow")
    if program.status and not output.strip() and not error:
        complaint = program.complaint()
        if complaint or program.status < 0:
            error = f"{spec.argv[0]} {describe_exit(program.status)}: {complaint or 'no output'}"
    return _Run(program.status, value, len(output), feed.context.hide(error))


def _stream(feed: Feed, spec: CommandCapture) -> None:
    """Each line is an event. While the rules are behind, the pipe fills and the program waits."""
    pacer, number = feed.pacer(feed.name), 0
    parser = LineParser(
        spec, feed.zone, lambda why: feed.bad(f"{spec.argv[0]}, line {number}: {why}")
    )
    with closing(_start(feed, spec)) as program:
        for number, record in _records(program, LineReader(spec)):
            try:
                if (value := parser.parse(record)) is not NOTHING:
                    pacer.make_room()
                    feed.insist(pacer, {feed.name: value})
                    feed.wrote()
                    pacer.weigh(len(str(record)))
            except UNWRITABLE as error:
                feed.refused(f"{spec.argv[0]}, line {number}", error)
    feed.board.set(f"{feed.name}.exit", program.status)
    raise ShoalError(f"{spec.argv[0]} ended with status {program.status}")


def _records(program: Program, reader: LineReader) -> Iterator[PlacedRecord]:
    """A line of a pipe waits for its newline, since a program's buffer may end anywhere."""
    last_output = time.monotonic()
    for block in program.blocks():
        if block:
            yield from reader.read(block)
            last_output = time.monotonic()
        elif reader.patience == MULTILINE_SECONDS <= time.monotonic() - last_output:
            yield from reader.finish()
    yield from reader.finish()
