"""`shoal approve` and `shoal deny`."""

import time
from typing import TYPE_CHECKING, Any

import click

from shoal.units import format_duration
from shoald.cli._options import (
    board_option,
    json_option,
    login_name,
    open_board,
    print_json,
    printable,
)
from shoald.process import keys

if TYPE_CHECKING:
    from shoal.board import Board

_by_option = click.option(
    "--by", "who", metavar="NAME", default=login_name, help="Who answers. Default: your login name."
)


@click.command()
@click.argument("id", required=False)
@_by_option
@board_option
@json_option
def approve(id: str | None, who: str, board_name: str | None, as_json: bool) -> None:
    """Let a run that waits for approval go ahead. Alone, list those that wait.

    The start of an ID will do.
    """
    from shoald import approval_client

    board = open_board(board_name)
    if id is not None:
        return _confirm(board, approval_client.approve(board, id, who), as_json)
    requests = approval_client.waiting(board)
    for request in requests:
        print_json(request) if as_json else _print_request(request)
    if not (requests or as_json):
        click.echo("Nothing waits for approval.")


@click.command()
@click.argument("id")
@_by_option
@board_option
@json_option
def deny(id: str, who: str, board_name: str | None, as_json: bool) -> None:
    """End a run that waits for approval. The start of an ID will do."""
    from shoald import approval_client

    board = open_board(board_name)
    _confirm(board, approval_client.deny(board, id, who), as_json)


def _print_request(request: dict[str, Any]) -> None:
    from shoald.process.action_keys import under_name

    left = format_duration(max(0, round(request["expires"] - time.time())))
    lines = [
        f"{request['id']}  {request['action']}, which lapses in {left}",
        f"  would    {request['would']}",
        f"  for      {under_name(request['rule'], request['message'])}",
    ]
    if request["notice"] not in (None, "sent"):
        lines.append(f"  notice   {request['notice']}")
    click.echo("\n".join(map(printable, lines)))


def _confirm(board: "Board", request: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return print_json(request)
    will = "will not" if request["state"] == "denied" else "will"
    if will == "will" and keys.DAEMON not in board:
        will = "will, once the daemon runs again,"
    answer = f"{request['action']} ({request['id']}) is {request['state']} by {request['by']}"
    click.echo(printable(f"{answer}: it {will} {request['would']}"))
