"""`shoal run` and `shoal reload`."""

import sys
import time
from functools import partial
from pathlib import Path

import click

from shoal.errors import ShoalError
from shoald.cli._options import DURATION, board_option, config_argument, open_board, printable
from shoald.process import keys


@click.command()
@config_argument
@click.option("--for", "duration", type=DURATION, help="Stop this long after becoming ready.")
@click.option(
    "--dry-run", is_flag=True, help="Decide, but only log the actions, and keep no state."
)
def run(config_path: Path, duration: float | None, dry_run: bool) -> None:
    """Run the daemon that CONFIG describes.

    SIGTERM or Ctrl-C stops it once running tasks have finished, and SIGHUP reloads CONFIG.

    `shoal help supervision` says more, and describes the log.

    A dry run runs the captures, the rules, the LLM, your programs and your workers, and joins no
    hive. It uses a scratch state directory and a scratch board, and removes both. If the config's
    board exists, the scratch board is NAME-dry-run, and the real board's keys are copied to it as
    they change. A dry run is refused while that board's daemon runs, since the two would share
    cameras, ports and programs.
    """
    from shoald.config import load
    from shoald.process.linux import check_kernel
    from shoald.process.logs import Log
    from shoald.supervisor.instance_lock import RunMode
    from shoald.supervisor.loop import supervise

    check_kernel()
    mode = RunMode.DRY_RUN if dry_run else RunMode.SERVICE
    supervise(partial(load, config_path), Log(sys.stderr.fileno()), mode, duration)


@click.command()
@click.argument("config_path", metavar="[CONFIG]", required=False, type=click.Path(path_type=Path))
@board_option
@click.option("--timeout", type=DURATION, default="5m", show_default=True, help="How long to wait.")
def reload(config_path: Path | None, board_name: str | None, timeout: float) -> None:
    """Have the daemon read its config again, and wait for the result.

    CONFIG, like --board, says which daemon.

    The exit status is 2 if the file was refused, and 1 if it was taken but a process is failing.

    Only the processes whose settings changed are restarted. A file that changes `name`, `state_dir`
    or a field of `[board]` other than `persist` is refused, since those take a restart. An edit to
    a Python module that a TOML config names is not noticed: kill the process that runs it, or
    restart the daemon.
    """
    deadline = time.monotonic() + timeout
    board_name = _name_in(config_path) if config_path else board_name
    with open_board(board_name) as board, board.watch(keys.RELOADED) as answers:
        absent = ShoalError(f'no daemon is running on the board "{board.name}"')
        if keys.DAEMON not in board:
            raise absent
        own = board[keys.PATHS]["config"]
        if config_path and not (own and Path(own).resolve() == config_path.resolve()):
            raise ShoalError(f'"{board.name}" runs {own}, and can reload no other file')
        request = board.set(keys.RELOAD, True)
        while (answer := board.get(keys.RELOADED, {})).get("request", 0) < request:
            if keys.DAEMON not in board:
                raise absent
            if time.monotonic() > deadline:
                raise ShoalError("the reload has not finished yet: see `shoal status`")
            answers.batch(0.25)
    if answer["error"]:
        raise ShoalError(f"reload refused, and nothing changed: {answer['error']}")
    click.echo(printable(f"Reloaded: {answer['changes']}. {answer['status']}."))
    sys.exit(1 if answer["failing"] else 0)


def _name_in(path: Path) -> str:
    """If it can, without checking the file, which is for the daemon and its environment."""
    from shoald.config import load, read_document

    name = None if path.suffix == ".py" else read_document(path).get("name")
    return name if isinstance(name, str) and "${" not in name else load(path).name
