"""`journal`: systemd's journal, read through journalctl.

The position is journald's cursor or, until there is an entry, a time as journalctl spells it.
"""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import tzinfo
from fnmatch import fnmatchcase
from glob import escape, glob, has_magic
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args

import psutil
from msgspec import Meta
from msgspec.structs import replace

from shoal.errors import ShoalError
from shoal.tables import without_colours
from shoald.kinds.capture._base import Capture, CapturedKeys, Sample, Start
from shoald.kinds.capture._bookmark import Bookmark
from shoald.kinds.capture._feed import UNWRITABLE, Feed
from shoald.kinds.capture._lines import NOTHING, LineCapture, LineParser, decode_json, read_log
from shoald.kinds.capture._program import Program
from shoald.needs import Needs
from shoald.process.logs import is_log_line

log = logging.getLogger(__name__)

Priority = Literal["emerg", "alert", "crit", "err", "warning", "notice", "info", "debug"]

# With the event's own unit, these are what `journalctl --unit` looks at.
_OTHER_UNIT_FIELDS = "_SYSTEMD_UNIT", "_SYSTEMD_SLICE", "COREDUMP_UNIT", "OBJECT_SYSTEMD_UNIT"
_FIELDS = ",".join(["MESSAGE,PRIORITY,UNIT,SYSLOG_IDENTIFIER,_COMM,_PID", *_OTHER_UNIT_FIELDS])
_CGROUP = Path("/proc/self/cgroup")
_SKIPPED_SECONDS = 60.0  # how often the position moves past entries that are not wanted
_BEGINNING = ""
_DEFAULT_PRIORITY = 6
_EVENT_FIELDS = "unit", "identifier", "priority", "pid", "time", "message"


class JournalCapture(Capture, frozen=True, kw_only=True, tag="journal"):
    """Entries of systemd's journal.

    The capture runs `journalctl --merge`, which also shows any container and remote journals on
    this machine. The daemon's user must be in the group `systemd-journal`; if no journal can be
    read, the log says so.

    The capture skips the log of any Shoal daemon, which includes what its actions print. If the
    daemon is a system service, it skips all else that the service logs too.
    """

    units: tuple[str, ...] = ()
    """Names or patterns of the units to read. Default: all.

    A pattern also takes a unit that first logs later.
    """
    priority: Priority | Annotated[int, Meta(ge=0, le=7)] = "debug"
    """Take the entries of this priority and worse."""
    start: Start = "end"
    """Where to begin, at the first start only."""
    directory: Path | None = None
    """A folder of journal files to read. Default: the machine's journal."""
    only: str | None = None
    """A regular expression; entries whose messages lack it are skipped.

    With no `pattern`, its own named groups are added to the entry.
    """
    pattern: str | None = None
    """A regular expression for the message, whose named groups are added to the entry."""

    key_meanings: ClassVar = {
        "NAME": "Each entry, as `{message, unit, identifier, priority, pid, time}`."
    }

    @property
    def runs_patterns(self) -> bool:
        return True

    @property
    def messages(self) -> LineCapture:
        """An entry's message is read as a line is."""
        return LineCapture(only=self.only, pattern=self.pattern)

    def check(self) -> None:
        self.messages.check()

    def keys(self, name: str) -> CapturedKeys:
        fields = (*_EVENT_FIELDS, *groups) if (groups := self.messages.groups) else ()
        return CapturedKeys((name,), only=(name,), are_events=True, fields=fields)

    def needs(self, directory: Path) -> Needs:
        visible = [self.directory] if self.directory else []
        return Needs(programs=["journalctl"], visible=visible, groups=["systemd-journal"])

    def run(self, feed: Feed) -> None:
        if not can_read_journal(self.directory):
            log.warning("no journal can be read yet: is this user in the group systemd-journal?")
        with Bookmark(feed, f"journal {self.directory}") as bookmark:
            cursor = bookmark.resume()
            if cursor is None:
                cursor = _last_cursor(feed, self) if self.start == "end" else _BEGINNING
                bookmark.move(cursor)
            with closing(Program(feed, _follow(self, cursor))) as program:
                feed.context.ready()
                # journalctl knows best what a plain name means, such as "/home" for home.mount.
                units = self.units if any(map(has_magic, self.units)) else ()
                wanted = _EntryFilter(
                    replace(self, units=units), _own_unit(), feed.zone, feed.refused
                )
                _publish(feed, bookmark, wanted, program.lines(), cursor)
        raise ShoalError(f"journalctl ended with status {program.status}")

    def replay(
        self, name: str, path: Path, zone: tzinfo, on_bad: Callable[[str], None]
    ) -> Iterator[Sample]:
        wanted = _EntryFilter(self, None, zone, lambda what, why: on_bad(f"{path}: {what}: {why}"))
        for line, _, entry in read_log(path, LineCapture(format="json"), zone, on_bad):
            try:
                event = _event_of(entry)
            except (ValueError, LookupError, TypeError, AttributeError):
                on_bad(f"{path}:{line}: this is not a line of `journalctl --output=json`")
            else:
                if chosen := wanted.choose(entry, event):
                    yield Sample(event["time"], {name: chosen})


class _EntryFilter:
    """Chooses the entries of `units`, `priority` and `only` that are not Shoal's own.

    journalctl would expand a glob only once, to the units that have logged so far.
    """

    def __init__(
        self,
        spec: JournalCapture,
        own_unit: str | None,
        zone: tzinfo,
        on_bad: Callable[[str, Exception], None],
    ) -> None:
        self._on_bad = on_bad
        self._parser = LineParser(
            spec.messages, zone, lambda why: on_bad("an entry", ValueError(why))
        )
        self._units = [*spec.units, *(f"{unit}.service" for unit in spec.units)]
        named = get_args(Priority)
        self._priority = (
            named.index(spec.priority) if spec.priority in named else int(spec.priority)
        )
        self._own_unit = own_unit

    def choose(self, entry: dict[str, Any], event: dict[str, Any]) -> dict[str, Any] | None:
        """The event with the groups that its message has, or None if it is not wanted."""
        if not self._admits(entry, event):
            return None
        try:
            found = self._parser.parse(event["message"])
        except ValueError as error:
            self._on_bad(f"an entry of {event['unit'] or event['identifier']}", error)
            return None
        return None if found is NOTHING else event | found if isinstance(found, dict) else event

    def _admits(self, entry: dict[str, Any], event: dict[str, Any]) -> bool:
        if event["priority"] > self._priority or self._is_own(entry, event["message"]):
            return False
        units = [event["unit"], *(_text(entry.get(field)) for field in _OTHER_UNIT_FIELDS)]
        return not self._units or any(
            unit and fnmatchcase(unit, wanted) for unit in units for wanted in self._units
        )

    def _is_own(self, entry: dict[str, Any], message: str) -> bool:
        """Whether this daemon's unit wrote it, or it is a line of any Shoal's log.

        That covers what actions print, which goes into the log, and two daemons that would echo
        each other.
        """
        if self._own_unit and entry.get("_SYSTEMD_UNIT") == self._own_unit:
            return True
        return is_log_line(message)


def _own_unit() -> str | None:
    """The service of which this daemon is the main process, if there is one."""
    try:
        unit = _CGROUP.read_text().rstrip().rpartition("/")[2]
        main = psutil.Process(int(os.environ["SYSTEMD_EXEC_PID"]))
        # Any other ancestor, such as sshd or cron, has a unit that is not ours alone.
        is_ours = main in psutil.Process().parents()[:2]  # the keeper and the supervisor
    except (OSError, KeyError, ValueError, psutil.Error):
        return None
    return unit if is_ours and unit.endswith(".service") else None


def _publish(
    feed: Feed, bookmark: Bookmark, wanted: _EntryFilter, lines: Iterator[bytes], cursor: str
) -> None:
    pacer, move_due = feed.pacer(feed.name), 0.0
    for line in lines:
        try:
            entry = decode_json(line.decode())
        except ValueError as error:
            feed.bad(f"the journal entry after {cursor}: over 1 MiB, or {error}")
            continue
        if entry["__CURSOR"] == cursor:
            continue
        cursor = entry["__CURSOR"]
        if event := wanted.choose(entry, _event_of(entry)):
            pacer.make_room()
            try:
                feed.insist(pacer, {feed.name: event, bookmark.key: bookmark.record(cursor)})
            except UNWRITABLE as error:
                feed.refused(f"the journal entry {cursor}", error)
            else:
                feed.wrote()
                pacer.weigh(len(line))
        elif time.monotonic() >= move_due:
            feed.insist(pacer, bookmark.entries(cursor))
            move_due = time.monotonic() + _SKIPPED_SECONDS


def can_read_journal(directory: Path | None = None) -> bool:
    """With JSON output, journalctl gives no warning that it lacks permission to read."""
    if directory is None:
        files = glob("/var/log/journal/*/system.journal")
        files += glob("/run/log/journal/*/system.journal")
    else:
        files = glob(f"{escape(str(directory))}/**/*.journal", recursive=True)
    return any(os.access(file, os.R_OK) for file in files)


def _journalctl(spec: JournalCapture) -> list[str]:
    # Without --merge, --follow shows only this boot, even from a cursor in the one before.
    argv = ["journalctl", "--merge", "--output=json", "--all", f"--output-fields={_FIELDS}"]
    return argv if spec.directory is None else [*argv, f"--directory={spec.directory}"]


def _last_cursor(feed: Feed, spec: JournalCapture) -> str:
    with closing(Program(feed, [*_journalctl(spec), "--lines=1"])) as program:
        lines = list(program.lines())
    if program.status != 0:
        raise ShoalError(f"journalctl ended with status {program.status}")
    if not lines:  # start from now, or years of old entries may be read once they are readable
        return f"@{time.time():.6f}"
    return str(decode_json(lines[-1].decode())["__CURSOR"])


def _follow(spec: JournalCapture, cursor: str) -> list[str]:
    argv = [*_journalctl(spec), "--follow", "--no-tail"]
    if not any(map(has_magic, spec.units)):
        argv += [f"--unit={unit}" for unit in spec.units]
    if spec.priority not in ("debug", 7):  # the option would hide entries that have no priority
        argv.append(f"--priority={spec.priority}")
    if cursor.startswith("@"):
        return [*argv, f"--since={cursor}"]
    # Not --after-cursor: it skips the first entry found, even if the filters hid the cursor's own.
    return argv if cursor == _BEGINNING else [*argv, f"--cursor={cursor}"]


def _text(field: Any) -> str:
    """journalctl writes an unprintable field as a list of bytes, and a repeated one as a list."""
    if not isinstance(field, list):
        return str(field or "")
    if all(isinstance(item, int) for item in field):
        return bytes(field).decode(errors="replace")
    return _text(field[-1])


def _event_of(entry: dict[str, Any]) -> dict[str, Any]:
    """What is written for one line of `journalctl --output=json`."""
    priority, pid = _text(entry.get("PRIORITY")), _text(entry.get("_PID"))
    return {
        "message": without_colours(_text(entry.get("MESSAGE"))),
        # systemd itself logs from init.scope, and names the unit that it speaks of.
        "unit": _text((pid == "1" and entry.get("UNIT")) or entry.get("_SYSTEMD_UNIT")),
        "identifier": _text(entry.get("SYSLOG_IDENTIFIER") or entry.get("_COMM")),
        "priority": int(priority) if priority in tuple("01234567") else _DEFAULT_PRIORITY,
        "pid": int(pid) if pid.isdecimal() else None,
        "time": int(entry["__REALTIME_TIMESTAMP"]) / 1e6,
    }
