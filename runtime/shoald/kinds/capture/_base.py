"""What every kind of capture has and does. A kind gives its name as `tag`, and overrides `run`."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from msgspec import Meta

from shoal.tables import NUMBER_FORMATS
from shoald.fields import ConfigError
from shoald.kinds.capture._feed import Feed
from shoald.needs import Part

History = Annotated[int, Meta(ge=1, le=65_536)]
Start = Literal["beginning", "end"]

KEY_PART = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,39}")


@dataclass(frozen=True)
class CapturedKeys:
    """The keys that a capture writes, and what the rules should know of them.

    The keys that match `patterns` get the capture's `history`. Set `are_events` if each write is
    news, like a log's line, and clear `can_wait` if the source cannot be paused for slow rules.
    """

    patterns: tuple[str, ...]  # globs
    are_events: bool = False
    may_be_restored: bool = False  # some writes repeat an old state, as a retained message does
    can_wait: bool = True
    status: str | None = None  # the key of each run's exit status
    error: str | None = None  # the key that says why the latest value of NAME is no reading
    # These let `shoal check` warn of a rule that can never match:
    only: tuple[str, ...] = ()  # globs; if there are any, no other key under its name is written
    fields: tuple[str, ...] = ()  # if there are any, each value is a table of just these
    topics: tuple[str, ...] = ()  # MQTT filters; if there are any, each key is one of their topics
    leaves: tuple[str, ...] = ()  # keys whose values may have fields, with no key under them


class Sample(NamedTuple):
    """What a capture would have written at one instant. `time` is None if the line has none."""

    time: float | None
    values: dict[str, Any]


class Capture(Part, frozen=True, kw_only=True, tag_field="kind"):
    """A source, which writes the key `NAME` or keys under it. Every kind takes this field.

    Rules see each event once, across a restart or a kill of either side. `tail`, `journal` and
    `table` commit their position in the same transaction as the event. After a reboot, some events
    may repeat: the position goes to `state_dir/capture/NAME.json` about every 2 s, once the rules
    have passed it and their tasks are journalled. To read a source afresh, give the capture another
    name.

    A capture waits only for keys that a rule reads. Events that the rules missed are counted in
    `shoal_drops_total`. A bad line, row or message is counted in `shoal_capture_errors_total`,
    logged with its place, and skipped. Past 100 a minute they are only counted. A source that
    cannot be read at all ends the process with one line in the log, and it is restarted with
    backoff.

    A capture of lines is failing once 100 in a row are bad, or 5 in a row over a minute or more. So
    is a `command` or `http` capture after three polls in a row, or a minute's worth, whose output
    cannot be read, and one that has not reached its broker or camera for 15 s. That raises an
    alert, and shows in `shoal status`, `doctor` and `why`. The daemon is `degraded` until an input
    is good again, or the connection is back. Lines that `only` skips are not bad.
    """

    history: History = 4096
    """How many writes of each key the board keeps, for rules that are behind.

    While values are large, or a capture has thousands of keys, the history is cut: to 16 MiB, or to
    an eighth of the room that others leave on the board and in `/dev/shm`, if that is less. If the
    board fills all the same, the capture gives up its history and raises an alert. Lines and
    journal entries then wait for room, a webhook's sender is told to try again, and other events
    are counted as drops.
    """

    # What each key that it writes holds, for the reference.
    key_meanings: ClassVar[dict[str, str]] = {}

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def runs_patterns(self) -> bool:
        """Whether it may run a user's regular expressions, which need a time limit."""
        return False

    def keys(self, name: str) -> CapturedKeys:
        """Override this if it writes other keys than `name`, or if its writes are events."""
        return CapturedKeys((name,))

    def run(self, feed: Feed) -> None:
        """Write events until there are no more, in a process of the capture's own.

        If it raises, it is restarted with backoff.
        """
        raise NotImplementedError

    def replay(
        self, name: str, path: Path, zone: tzinfo, on_bad: Callable[[str], None]
    ) -> Iterator[Sample] | None:
        """A backtest's input file as this capture reads it, or None to use the usual readers.

        It is given the FILE of `NAME=FILE`, and yields a `Sample(time, {key: value})` for each
        event.
        """
        return None


def check_time_format(form: str | None) -> None:
    if form is None or form in NUMBER_FORMATS:
        return
    if "%" not in form:
        names = ", ".join(NUMBER_FORMATS)
        why = f'write a format such as "%d/%m/%Y %H:%M", or one of {names}'
        raise ConfigError("time_format", why)
    try:
        datetime.strptime("", form)
    except (ValueError, re.error) as error:
        # strptime raises one class for a bad format and for a sound one that does not match "".
        if not str(error).startswith("time data"):
            raise ConfigError("time_format", f"not a strptime format: {error}") from None


def check_encoding(encoding: str) -> None:
    try:
        b"\n".decode(encoding, "replace")
    except (LookupError, ValueError):
        raise ConfigError("encoding", f'no text encoding is called "{encoding}"') from None
