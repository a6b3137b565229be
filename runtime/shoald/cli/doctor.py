"""`shoal doctor`."""

import sys
from contextlib import redirect_stdout
from itertools import groupby
from pathlib import Path

import click

from shoald.cli._options import json_option, print_json, printable

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


@click.command()
@click.argument("config_path", metavar="[CONFIG]", required=False, type=click.Path(path_type=Path))
@click.option(
    "--board",
    "board_name",
    metavar="NAME",
    envvar="SHOAL_BOARD",
    help="The board. Default: CONFIG's, or SHOAL_BOARD, or every one.",
)
@json_option
def doctor(config_path: Path | None, board_name: str | None, as_json: bool) -> None:
    """Look for common troubles, and say how to mend each.

    It examines this machine, the board, and CONFIG or the config that last ran on the board.
    Run it as the daemon's user. The exit status is 1 if it finds a problem.

    Of the machine, it checks for Linux 5.3 or later, for room in /dev/shm, whether logind's
    RemoveIPC will delete the board at logout, and for boards that were unlinked while in use.

    Of a board, it checks the permissions, the space and keys that are left, and the structure. It
    looks for memory that views have pinned, paused processes that hold locks, the daemon's failing
    processes, captures and actions, and a rule that reads a table's field as a key.

    Of a config, it checks that its files can be read and written, its programs run and its
    functions load. It checks the room on the disk, the token's mode, and the journal, decide.db and
    the history for damage. It checks that the LLM server answers, takes the key and lists the
    model, and it checks the hive and its server.
    """
    from shoald.config import load
    from shoald.doctor import examine

    config = load(config_path) if config_path else None
    with redirect_stdout(sys.stderr):  # the config's modules are imported, and may print
        findings = list(examine(config, config.name if config else board_name))
    if as_json:
        print_json([{"subject": subject, **finding._asdict()} for subject, finding in findings])
    else:
        for subject, group in groupby(findings, key=lambda pair: pair[0]):
            click.secho(printable(subject), bold=True)
            for _, (level, check, detail, remedy) in group:
                mark = click.style(f"{level:8}", fg=_COLOURS[level])
                click.echo(f"  {mark} {check:12} {printable(detail)}")
                if remedy:
                    click.echo(f"  {'':8} {'remedy:':12} {printable(remedy)}")
    sys.exit(any(finding.level == "problem" for _, finding in findings))
