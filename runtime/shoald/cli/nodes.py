"""`shoal nodes`."""

import time
from typing import Any

import click

from shoal.errors import ShoalError
from shoal.units import format_duration, format_size
from shoald.cli._options import (
    board_option,
    json_option,
    open_board,
    print_json,
    print_table,
    printable,
)

_COLUMNS = "NODE", "STATE", "DOMAIN", "BEAT", "CPU", "MEMORY", "GPU", "NETWORK", "RUNNING", "SEES"


@click.command()
@click.option(
    "--forget",
    "retired",
    metavar="NODE",
    help="Remove a node that is gone, and the keys it shared.",
)
@board_option
@json_option
def nodes(retired: str | None, board_name: str | None, as_json: bool) -> None:
    """List the hive's nodes and what they can do, as this node last saw them.

    A node is online if it has a free slot or no workers, and busy if not. It is degraded when a
    worker has failed or it has missed three beats, and offline when it has missed six or was
    stopped. An offline node is listed for a day. Reports may be a beat old, and --json adds each
    node's capacity, its workers and the nodes that it sees.

    The exit status is 1 while this node is cut off.
    """
    from shoal.hive.directory import forget
    from shoald.hive_client import hive_of, open_hive, status_of

    board = open_board(board_name)
    if retired is not None:
        shared = forget(open_hive(hive_of(board)), retired)
        return click.echo(f"forgot {printable(retired)} and {shared} shared keys", err=True)
    if (status := status_of(board)) is None:
        raise ShoalError(f'no daemon with a [hive] table is running on the board "{board.name}"')
    since = time.time() - (status["time"] or 0.0)
    if as_json:
        print_json(status["nodes"])
    elif status["nodes"]:
        print_table((*_COLUMNS, "KINDS"), [_row(node, since) for node in status["nodes"]])
    if not status["connected"]:
        when = f", last seen {format_duration(since)} ago" if status["time"] else ""
        why = status["error"] or "it is still joining"
        click.echo(f"shoal: this node is not in the hive{when}: {printable(why)}", err=True)
        raise click.exceptions.Exit(1)


def _row(node: dict[str, Any], since: float) -> tuple[object, ...]:
    capacity = node["capacity"]
    return (
        node["id"],
        f"{node['state']} ({node['why']})" if node["why"] else node["state"],
        f"{node['domain']} (queen)" if node["queen"] else node["domain"],
        f"{format_duration(round(node['age'] + since, 1))} ago",
        f"{capacity['cpu']:g}",
        format_size(capacity["memory"]),
        f"{capacity['gpu']:g}",
        f"{capacity['network'] / 1e9:g} Gb/s" if capacity["network"] else "?",
        f"{node['running']}/{node['slots']}",
        len(node["sees"]),
        ", ".join(node["kinds"]),
    )
