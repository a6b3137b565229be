"""The tables that the supervisor itself reads: [board] and [process.NAME]."""

import grp
import re
from collections.abc import Iterator
from datetime import tzinfo
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import field

from shoal.board.segment import Request
from shoal.errors import ShoalError
from shoal.units import Duration, Size
from shoald.fields import Argv, ConfigError, ConfigTable, Period, check_call, check_key
from shoald.needs import Needs, Part

if TYPE_CHECKING:
    from shoald.config import Config

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")


class BoardConfig(ConfigTable, frozen=True, kw_only=True):
    """How the board is made, and which of its keys outlive a reboot.

    The board outlives the daemon, until a reboot. A restart applies `mode`, `group` and
    `preallocate` to it, where they are set. To raise `size` or `max_keys`, stop its users and
    remove it with `shoal rm --whole-board --board NAME`.
    """

    size: Size | None = None
    """The most that it may hold; memory is taken only as it is used. Default: 1 GiB."""
    max_keys: int | None = None
    """The most keys at once. Default: 65,536, or one for each 2 KiB of `size` if that is fewer."""
    mode: int | None = None
    """Who may open it: `0o660` adds its group. Default: `0o600` for a new board."""
    group: str | None = None
    """The group that it belongs to. Default: the daemon's."""
    preallocate: bool = False
    """Take all of `size` at the start.

    Then a full tmpfs cannot refuse a write later.
    """
    timeout: Period = 10.0
    """How long a write or a lock waits for another process."""
    persist: tuple[str, ...] = ()
    """Patterns of the keys that outlive a reboot, such as `["counter.*", "mode"]`.

    They are saved to `persist.snapshot` in the state directory, about a second after a change and
    when the daemon stops. The times of their writes go to `persist.times`, so that `age` in a rule
    goes on counting. They are restored when the daemon first meets a board, except for any that a
    program has already written there. A damaged file stops the start and is left as it is.

    Versions start again after a reboot, so a label that must last belongs in the value.
    """

    @property
    def mode_for_new(self) -> int:
        return 0o600 if self.mode is None else self.mode


class Alive(ConfigTable, frozen=True, kw_only=True):
    """How a program shows that it is not hung."""

    key: str
    """The key that it must write."""
    within: Period
    """It is restarted if it leaves the key unwritten this long."""
    grace: Duration = 0.0
    """The time from its start in which it is not judged."""


class ProcessConfig(Part, frozen=True, kw_only=True):
    """A program or a function of your own, supervised like Shoal's.

    The program starts in the config's directory, with `SHOAL_BOARD` and `SHOAL_STATE_DIR` set, so
    it attaches with `Blackboard(os.environ["SHOAL_BOARD"])`. If Shoal's virtual environment is not
    on `PATH`, it is put first, so that `python` can import `shoal`.

    Each line that it prints becomes a log line. It should run until SIGTERM: any exit, even with
    status 0, leads to a restart. It is ready once it has lasted half a second or, with `alive`, at
    its first write.
    """

    argv: Argv | None = None
    """The program and its arguments, which run without a shell."""
    call: str | None = None
    """A `"module:function"` to run instead, plain or async, with no arguments."""
    env: dict[str, str] = field(default_factory=dict)
    """Variables to add to the daemon's environment."""
    alive: Alive | None = None
    """How it shows that it is not hung. Default: never judged hung."""

    def needs(self, directory: Path) -> Needs:
        if self.argv is None:
            return Needs(calls=[str(self.call)], sees_processes=True)
        return Needs.to_run(self.argv, self.env.get("PATH"))

    def warnings(self, directory: Path, zone: tzinfo) -> Iterator[str]:
        for script in (self.argv or ())[1:2]:
            if script.endswith((".py", ".sh")) and not (directory / script).exists():
                yield f"{script} does not exist"


def check(config: "Config") -> None:
    _check_name("name", config.name)
    _check_board(config.board)
    for name, process in config.process.items():
        place = f"process.{name}"
        _check_name(place, name)
        _check_program(place, process)
        for variable, value in process.env.items():
            if not variable or "=" in variable or "\0" in variable + value:
                raise ConfigError(f"{place}.env", f"{variable!r} cannot be set to that")
        if process.alive:
            check_key(f"{place}.alive.key", process.alive.key)


def _check_program(place: str, process: ProcessConfig) -> None:
    if process.call is not None:
        check_call(f"{place}.call", process.call)
        if process.argv is not None:
            raise ConfigError(f"{place}.call", "cannot be given with `argv`")
    elif process.argv is None:
        raise ConfigError(f"{place}.argv", "is required, unless there is a `call`")
    elif not process.argv[0]:
        raise ConfigError(f"{place}.argv", "must begin with the program to run")
    elif any("\0" in argument for argument in process.argv):
        raise ConfigError(f"{place}.argv", "an argument cannot hold a NUL character")


def _check_board(board: BoardConfig) -> None:
    mode = board.mode_for_new
    try:
        Request(board.size, board.max_keys, mode, board.group, board.preallocate)
    except ShoalError as error:
        raise ConfigError("board", str(error)) from None
    if mode | 0o177 != 0o777:  # such as 660, which is not 0o660
        raise ConfigError("board.mode", "write 0o600 (this user), 0o660 (its group) or 0o666 (all)")
    if board.group is not None:
        if not mode & 0o060:
            raise ConfigError("board.group", "does nothing without mode = 0o660")
        try:
            grp.getgrnam(board.group)
        except (KeyError, ValueError):
            raise ConfigError("board.group", f'no group is called "{board.group}"') from None
    for index, pattern in enumerate(board.persist):
        check_key(f"board.persist[{index}]", pattern)


def _check_name(place: str, name: str) -> None:
    if not _NAME.fullmatch(name):
        raise ConfigError(place, f"{name!r} is not a name: use up to 64 letters, digits, _, - or .")
