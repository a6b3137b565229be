"""`shoal status` and `shoal top`."""

import sys

import click

from shoal.errors import ShoalError
from shoald.cli._options import (
    DURATION,
    board_option,
    json_option,
    open_board,
    print_json,
    print_table,
    printable,
)


@click.command()
@board_option
@json_option
def status(board_name: str | None, as_json: bool) -> None:
    """Show a daemon's processes, workers, nodes, counters, latencies and swarm.

    An attempt at a task counts against the success rate if it `failed`, met its `timeout` or its
    deadline, or `lapsed` because its worker died. A `dropped` task ended while it was waiting.

    The exit status is 0 whatever the daemon's health: a probe should read the field `health` of
    --json, or /healthz. The other fields of --json are:

    \b
    name, host, time, url     the board, the machine, the Unix time, the listener
    failing                   the processes that are down
    failing_captures          those that are cut off, or can read nothing
    failed_actions            each with its last task, and whether it is retrying
    daemon, processes         the supervisor's records, with CPU time and memory
    board                     its memory in bytes, and its number of keys
    counters, gauges          each series, with its name and labels
    latencies                 count, p50, p99 and p999, in seconds, to within 28%
    tasks, queue, workers     unfinished tasks by state and by kind; each worker
    success_rate              the share of attempts since the board was made
    refusal_rate              likewise
    rules, firing, alerts     all rules, those that fire, and the last 20 alerts
    holds                     each mute and dislike that is in force
    swarm, hive               their reports, or null
    """
    from shoald.observer import status_text
    from shoald.observer.overview import existing_bus, overview

    with open_board(board_name) as board:
        state = overview(board, existing_bus(board))
    if as_json:
        print_json(state)
        return
    for line in status_text.summary(state):
        click.echo(printable(line))
    for headers, rows in status_text.tables(state):
        if rows:
            click.echo()
            print_table(headers, rows)


@click.command()
@board_option
@click.option("--every", type=DURATION, default="1s", show_default=True, help="Time between looks.")
def top(board_name: str | None, every: float) -> None:
    """Watch a daemon live: rates, processes, workers, decisions and busy keys. Press q to leave."""
    from shoald.observer.top import watch

    if not 0.1 <= every <= 3600:
        raise ShoalError("--every must be from 0.1s to 1h")
    with open_board(board_name) as board:
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            raise ShoalError("top needs a terminal: in a script, use `shoal status --json`")
        watch(board, every)
