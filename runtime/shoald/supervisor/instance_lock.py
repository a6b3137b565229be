"""Being the only daemon on a board and a state directory: claiming, opening and releasing both."""

import fcntl
import logging
import os
import pwd
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

import msgspec

from shoal.board import Blackboard
from shoal.errors import BoardNotFound, ShoalError
from shoald.config import Config
from shoald.config.supervisor import BoardConfig
from shoald.process import keys
from shoald.process.context import ALERT_BYTES
from shoald.process.history_room import log_length
from shoald.supervisor import persist

log = logging.getLogger(__name__)

FORMAT = 1  # of the supervisor's keys
LOCK_TIMEOUT = 3.0  # for the keepers of a daemon that was just killed
_STARTING = {"state": "starting", "status": "starting"}


class RunMode(Enum):
    """A dry run and the demo use a scratch board and state directory, removed afterwards."""

    SERVICE = auto()
    DRY_RUN = auto()
    DEMO = auto()


@dataclass(frozen=True)
class Workspace:
    """The board and the state directory that this daemon has claimed."""

    board: Blackboard
    state_dir: Path
    dry_run: bool
    mirrors: bool  # a dry run that follows the keys of the config's real board

    def apply_to(self, config: Config) -> Config:
        """`config` as the children get it."""
        hive = None if self.dry_run else config.hive  # it would share keys, and take real tasks
        return msgspec.structs.replace(config, state_dir=self.state_dir, hive=hive)


@contextmanager
def claim_workspace(config: Config, mode: RunMode) -> Iterator[Workspace]:
    """Refuse to be a second daemon; otherwise open everything, and yield it.

    A dry run never writes to a real board, or the next real run would skip what it handled.
    """
    scratch, dry_run = mode is not RunMode.SERVICE, mode is RunMode.DRY_RUN
    name, state_dir = config.name, config.state_dir
    if dry_run and _real_board_exists(name):
        name = f"{name}-dry-run"
    if _real_board_exists(name) and scratch:
        raise ShoalError(f'a board is already called "{name}": choose another name')
    with ExitStack() as stack:
        if scratch:
            state_dir = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shoal-")))
        stack.enter_context(_locked(state_dir))
        keywords = msgspec.structs.asdict(config.board)
        keywords["mode"] = config.board.mode_for_new
        del keywords["persist"]
        board = stack.enter_context(Blackboard(name, **keywords))
        _refuse_foreign(name)  # again: someone may have made it since the first look
        claim = {"pid": os.getpid(), "started": time.time(), "dry_run": dry_run}
        if not board.set_if_version(keys.DAEMON, claim | _STARTING, 0, ephemeral=True):
            raise _second_daemon(board)
        if scratch:
            stack.callback(_remove, name)
        workspace = Workspace(board, state_dir, dry_run, mirrors=name != config.name)
        _prepare(board, workspace.apply_to(config), scratch)
        yield workspace


def spare_name(wanted: str) -> str:
    """`wanted`, or a name like it, that a scratch board can take."""
    with suppress(ShoalError):
        if not _real_board_exists(wanted):
            return wanted
    return f"{wanted}-{os.getpid()}"


def _real_board_exists(name: str) -> bool:
    """Raises if a daemon is using the board. Removes a scratch board that a killed one left."""
    try:
        _refuse_foreign(name)
        with Blackboard(name, create=False) as board:
            if keys.DAEMON in board:
                raise _second_daemon(board)
            paths = board.get(keys.PATHS, {})
    except (FileNotFoundError, BoardNotFound):
        return False
    if paths.get("format", FORMAT) > FORMAT:
        raise ShoalError(f'a newer Shoal has run on the board "{name}": use that version')
    if paths.get("scratch"):
        _remove(name)
    return not paths.get("scratch")


def _remove(name: str) -> None:
    with suppress(BoardNotFound):
        Blackboard.remove(name)


def _refuse_foreign(name: str) -> None:
    owner = os.stat(Blackboard.path(name)).st_uid
    if owner != os.geteuid():
        raise ShoalError(
            f'the board "{name}" belongs to {user_name(owner)}: '
            f"run as that user, choose another name, or remove {Blackboard.path(name)}"
        )


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"


def _second_daemon(board: Blackboard) -> ShoalError:
    pid = board.get(keys.DAEMON, {}).get("pid")
    return ShoalError(f'a daemon named "{board.name}" is already running, as pid {pid}')


@contextmanager
def _locked(state_dir: Path) -> Iterator[None]:
    """Keepers inherit the lock, so it is free only when a killed daemon's children are dead."""
    try:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = open(state_dir / "lock", "ab")  # noqa: SIM115
    except OSError as error:
        why = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise ShoalError(f"cannot use {state_dir} as the state directory: {why}") from None
    with lock:
        deadline = time.monotonic() + LOCK_TIMEOUT
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise ShoalError(f"another daemon is using the state directory {state_dir}")
            time.sleep(0.02)
        yield


def _apply_settings(path: Path, wanted: BoardConfig) -> None:
    """Apply [board] to an existing board, since `Blackboard` does so only for a new one."""
    try:
        if wanted.group is not None:
            shutil.chown(path, group=wanted.group)
        if wanted.mode is not None:
            path.chmod(wanted.mode)
        if wanted.preallocate:
            with open(path, "r+b") as file:
                os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    except OSError as error:
        raise ShoalError(f"cannot apply [board] to {path}: {error.strerror}") from None


def _warn_if_larger(board: Blackboard, wanted: BoardConfig) -> None:
    """A smaller one has been refused already. A size is rounded up as the board is made."""
    size, max_keys = Blackboard.path(board.name).stat().st_size, board.stats(keys=False)["max_keys"]
    is_larger = wanted.size is not None and size >= wanted.size + (1 << 20)
    if is_larger or wanted.max_keys not in (None, max_keys):
        log.warning(
            "the board already exists with %s MiB and %s keys, which is more than [board] says. "
            "To change that, stop its users and run: shoal rm --whole-board --board %s",
            f"{size >> 20:,}",
            f"{max_keys:,}",
            board.name,
        )


def _prepare(board: Blackboard, config: Config, scratch: bool) -> None:
    if not board.created:
        _apply_settings(Blackboard.path(board.name), config.board)
    board.declare(keys.ALERT, history=log_length(board, 256, ALERT_BYTES))
    # A program may have made the board before the daemon came, so `created` does not tell.
    restored = 0 if keys.PATHS in board else persist.restore(config, board)
    path = str(config.path) if config.path else None
    paths = {"format": FORMAT, "config": path, "state_dir": str(config.state_dir)}
    board.set(keys.PATHS, paths | {"scratch": scratch})
    how = "created a new board" if board.created else "resumed the board"
    log.info('%s "%s"; state is in %s', how, board.name, config.state_dir)
    if not board.created:
        _warn_if_larger(board, config.board)
    if restored:
        log.info("restored %d persistent %s", restored, "key" if restored == 1 else "keys")
