"""`shoal record` and `shoal replay`."""

import math
import signal
import sys
import threading
import time
from pathlib import Path

import click

from shoald.cli._options import DURATION, board_option, open_board, parameter_type
from shoald.cli.keys import PATTERN

OWN_KEYS = "shoal."


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("patterns", type=PATTERN, nargs=-1)
@click.option("--for", "duration", type=DURATION, help="Stop after this long. Default: at Ctrl-C.")
@board_option
def record(
    file: Path, patterns: tuple[str, ...], duration: float | None, board_name: str | None
) -> None:
    """Record the board's changes to FILE, a new MCAP file.

    It begins with the present values. Shoal's own keys are left out unless a pattern starts with
    "shoal.". A key that is written in bursts needs history, or the recording may miss writes.
    """
    from shoald.recording import writing

    stopped = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopped.set())
    wants_own = any(pattern.startswith(OWN_KEYS) for pattern in patterns)
    deadline = time.monotonic() + (math.inf if duration is None else duration)
    recorded = missed = 0
    with open_board(board_name) as board, writing(file) as write:
        changes = board.watch(*patterns, current=True)
        click.echo(f"Recording {board.name} to {file}", err=True)
        last = False
        while not last:
            last = stopped.is_set() or time.monotonic() >= deadline
            for change in changes.batch(0 if last else 0.1, limit=65_536 if last else 1024):
                if wants_own or not change.key.startswith(OWN_KEYS):
                    write(change)
                    recorded, missed = recorded + 1, missed + change.missed
    hint = f"; missed: {missed} (declare history on keys that change this fast)" if missed else ""
    click.echo(f"Changes recorded: {recorded}{hint}")


def _speed(text: str) -> float:
    speed = math.inf if text == "max" else float(text.removesuffix("x"))
    if not speed >= 1e-6:
        raise ValueError('give a positive number, or "max"')
    return speed


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--speed",
    type=parameter_type("speed", _speed),
    default="1",
    metavar="N|max",
    help="Times the original. Default: 1.",
)
@board_option
def replay(file: Path, speed: float, board_name: str | None) -> None:
    """Write a recording's changes to the board, at their own pace."""
    from shoald import recording

    total = sum(1 for _ in recording.read(file))  # A bad file is refused before the first write.
    progress = click.progressbar(length=total, file=sys.stderr, hidden=not sys.stderr.isatty())
    with open_board(board_name, create=True) as board, progress:
        for written in recording.replay(board, recording.read(file), speed):
            progress.update(written)
    click.echo(f"Changes replayed: {total}")
