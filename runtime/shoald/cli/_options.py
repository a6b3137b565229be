"""The options and the output that commands share."""

import getpass
import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from shoal.errors import BoardNotFound, ShoalError
from shoal.units import parse_duration, parse_size
from shoald.process import keys
from shoald.process.terminal import printable as printable

if TYPE_CHECKING:
    from shoal.board import Board
    from shoald.config import Config


def parameter_type(name: str, parse: Callable[[Any], object]) -> Any:
    """For an option's `type`. Given `parse` itself, older clicks hide why it refused a value."""

    def convert(value: Any) -> object:
        try:
            return parse(value)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    kind = click.types.convert_type(convert)
    kind.name = name
    return kind


DURATION = parameter_type("duration", parse_duration)
SIZE = parameter_type("size", parse_size)

board_option = click.option(
    "--board",
    "board_name",
    metavar="NAME",
    envvar="SHOAL_BOARD",
    help="The board. Default: SHOAL_BOARD, or the only one there is.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
config_argument = click.argument("config_path", metavar="CONFIG", type=click.Path(path_type=Path))


def load_to_evaluate(path: Path) -> "Config":
    """A config whose own functions the rest of this command can parse and call."""
    from shoald.config import load

    config = load(path)
    config.app.install()
    with redirect_stdout(sys.stderr):  # its file may print
        config.app.load_rule_functions()
    click.get_current_context().with_resource(config.app.rule_functions())
    return config


def open_board(name: str | None, *, create: bool = False) -> "Board":
    """The board that `--board` names, or the only one on this machine."""
    from shoal.board import Blackboard

    if name is None:
        names = sorted(Blackboard.names())
        if not names:
            raise BoardNotFound("there is no board: start `shoal run`, or name one with --board")
        if len(names) > 1:
            listed = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
            raise ShoalError(f"there are {len(names)} boards ({listed}): pick one with --board")
        name = names[0]
    return Blackboard(name, create=create)


def state_dir(board: "Board") -> Path:
    """The state directory of the daemon that runs, or last ran, on `board`."""
    paths = board.get(keys.PATHS)
    if paths is None:
        raise ShoalError(f'no daemon has run on the board "{board.name}": start `shoal run`')
    return Path(paths["state_dir"])


def login_name() -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return os.environ.get("SUDO_USER") or getpass.getuser()
    return f"uid {os.getuid()}"


def print_json(data: object) -> None:
    """One line of JSON. It is all ASCII, so no value can drive the terminal."""
    click.echo(json.dumps(data, default=str))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns under `headers`, with None left blank."""
    lines = [list(headers)]
    lines += [["" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    widths[-1] = 0
    text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    click.echo("\n".join([click.style(text[0], bold=True), *text[1:]]))
