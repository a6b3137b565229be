"""`shoal ls`, `get`, `set`, `rm` and `watch`."""

import json
import sys
import time
from datetime import datetime
from itertools import islice
from typing import Any

import click

from shoal.board import MAX_KEY_BYTES, Blackboard, Transaction, to_json
from shoal.errors import ShoalError
from shoal.units import format_duration, format_size
from shoald.cli._options import (
    DURATION,
    board_option,
    json_option,
    open_board,
    parameter_type,
    print_json,
    print_table,
    printable,
)

PREVIEW_BYTES = 4096
PREVIEW_WIDTH = 60


def _checked(limit: int) -> Any:
    def check(text: str) -> str:
        if len(text.encode()) > limit:
            raise ValueError(f"it is longer than {limit} bytes")
        return text

    return parameter_type("text", check)


KEY, PATTERN = _checked(MAX_KEY_BYTES), _checked(1024)


def _shown(value: object) -> str:
    return printable(json.dumps(to_json(value), ensure_ascii=False))


def _record(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"value": to_json(fields["value"])}


@click.command()
@click.argument("pattern", type=PATTERN, default="*")
@click.option("--all", "-a", "own", is_flag=True, help="List Shoal's own keys on a terminal too.")
@board_option
@json_option
def ls(pattern: str, own: bool, board_name: str | None, as_json: bool) -> None:
    """List the keys that match PATTERN, a glob.

    On a terminal, those under shoal. are left out unless PATTERN begins with "shoal".
    """
    with open_board(board_name) as board:
        names = every = board.keys(pattern)
        if sys.stdout.isatty() and not (own or as_json or pattern.startswith("shoal")):
            names = [key for key in every if not key.startswith("shoal.")]
        listed = board.stats(keys=names)["keys"]
        if as_json:
            print_json([{"key": key} | figures for key, figures in listed.items()])
            return
        now = time.time()

        def row(key: str, figures: dict[str, Any]) -> list[object]:
            value = _shown(board.get(key)) if figures["size"] <= PREVIEW_BYTES else "…"
            return [
                key,
                figures["version"],
                format_duration(max(0.0, now - figures["time"])),
                figures["ttl"] and format_duration(figures["ttl"]),
                format_size(figures["size"]),
                value if len(value) <= PREVIEW_WIDTH else value[: PREVIEW_WIDTH - 1] + "…",
            ]

        headers = ["KEY", "VERSION", "AGE", "TTL", "SIZE", "VALUE"]
        print_table(headers, [row(*item) for item in listed.items()])
        if hidden := len(every) - len(names):
            click.echo(f"and {hidden:,} of Shoal's own: --all lists them", err=True)


@click.command()
@click.argument("key", type=KEY)
@click.option("--history", is_flag=True, help="Print each value that history holds, oldest first.")
@board_option
@json_option
def get(key: str, history: bool, board_name: str | None, as_json: bool) -> None:
    """Print a key's value as JSON; with --json, also its version and time."""
    with open_board(board_name) as board:
        entries = board.history(key) if history else list(board.read_many([key]).values())
        if not entries:
            raise ShoalError(f'the board "{board.name}" has no key "{key}"')
        for entry in entries:
            if as_json:
                print_json(_record(entry._asdict()))
            else:
                click.echo(_shown(entry.value))


def _parse_value(text: str) -> object:
    if meant := {"True": "true", "False": "false", "None": "null"}.get(text):
        raise ShoalError(f"write {meant}, as JSON does, or add --text for the word {text}")
    try:
        return json.loads(text)
    except RecursionError:
        raise ShoalError("the value is nested too deep") from None
    except ValueError as error:
        if text.lstrip().startswith(("{", "[", '"')):
            raise ShoalError(
                f"the value is not JSON: {error}. Add --text to store it as text"
            ) from None
        return text


@click.command("set", context_settings={"ignore_unknown_options": True})
@click.argument("key", type=KEY)
@click.argument("value")
@click.option("--text", is_flag=True, help="Store VALUE as text, even if it reads as JSON.")
@click.option("--ttl", type=DURATION, help="Let the key expire after this long.")
@click.option(
    "--if-version",
    type=click.IntRange(0, 2**63 - 1),
    metavar="N",
    help="Write only if the key has this version; 0 for only if it is absent.",
)
@board_option
def set_command(
    key: str,
    value: str,
    text: bool,
    ttl: float | None,
    if_version: int | None,
    board_name: str | None,
) -> None:
    """Write a key, and print its new version.

    VALUE is JSON or plain text; - reads it from standard input. A board that --board names is
    created if there is none.
    """
    with open_board(board_name, create=True) as board:
        try:
            value = sys.stdin.read().removesuffix("\n") if value == "-" else value
            parsed = value if text else _parse_value(value)
            if if_version is None:
                version = board.set(key, parsed, ttl=ttl)
            else:
                version = board.set_if_version(key, parsed, if_version, ttl=ttl)
        except (TypeError, ValueError) as error:
            raise ShoalError(str(error)) from None
        if not version:
            raise ShoalError(f'"{key}" has version {board.version(key)}, not {if_version}')
        click.echo(version)


@click.command()
@click.argument("keys", type=KEY, nargs=-1)
@click.option("--whole-board", is_flag=True, help="Remove the board that --board names.")
@board_option
def rm(keys: tuple[str, ...], whole_board: bool, board_name: str | None) -> None:
    """Delete keys: all of them or, if one is absent, none."""
    if bool(keys) == whole_board or (whole_board and board_name is None):
        raise click.UsageError("give keys, or else --whole-board and --board NAME")
    if whole_board and board_name is not None:
        Blackboard.remove(board_name)
        return

    def delete(tx: Transaction) -> None:
        if absent := [key for key in keys if key not in tx]:
            raise ShoalError(f'there is no key "{absent[0]}", so nothing was deleted')
        for key in keys:
            tx.delete(key)

    with open_board(board_name) as board:
        board.transact(delete)


@click.command()
@click.argument("patterns", type=PATTERN, nargs=-1)
@click.option("--current", is_flag=True, help="Begin with the present values.")
@click.option("--throttle", type=DURATION, help="Show each key at most once in this time.")
@click.option("--count", type=click.IntRange(0, sys.maxsize), metavar="N", help="Stop after N.")
@board_option
@json_option
def watch(
    patterns: tuple[str, ...],
    current: bool,
    throttle: float | None,
    count: int | None,
    board_name: str | None,
    as_json: bool,
) -> None:
    """Print each change to the keys that match PATTERNS."""
    with open_board(board_name) as board:
        for change in islice(board.watch(*patterns, current=current, throttle=throttle), count):
            if as_json:
                print_json(_record(change._asdict()))
                continue
            clock = datetime.fromtimestamp(change.time).time().isoformat("milliseconds")
            what = _shown(change.value) if change.kind == "set" else f"({change.kind}d)"
            missed = f"  ({change.missed} missed)" if change.missed else ""
            click.echo(f"{clock}  {printable(change.key)}  {what}{missed}")
