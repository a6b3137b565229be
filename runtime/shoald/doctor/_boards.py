"""Checks of one board, and of the daemon on it."""

import os
import shlex
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import psutil

from shoal.board import Blackboard, Board
from shoal.decide.expression import Expression
from shoal.errors import ShoalError
from shoal.units import format_size
from shoald import rule_client
from shoald.doctor._finding import Finding
from shoald.doctor._machine import shared_memory
from shoald.process import action_keys, capture_keys, keys, rule_keys
from shoald.supervisor.instance_lock import user_name

NEARLY_FULL = 0.9
MUCH_PINNED = 0.25


def check_board(name: str) -> Iterator[Finding]:
    path = Blackboard.path(name)
    file = os.stat(path)
    owner, mode = user_name(file.st_uid), stat.S_IMODE(file.st_mode)
    detail = f'the board "{name}" belongs to {owner}, with mode {mode:04o}'
    if not os.access(path, os.R_OK | os.W_OK):
        remedy = f"run as {owner}, or share the board: [board] group = ..., mode = 0o660"
        yield Finding("problem", "permissions", f"{detail}, and this user cannot open it", remedy)
        return
    if mode & stat.S_IWOTH:
        remedy = f"chmod o-rw {path}, and share it through a group instead"
        yield Finding("warning", "permissions", f"{detail}: anyone can submit tasks to it", remedy)
    else:
        yield Finding("ok", "permissions", detail)
    try:
        with Blackboard(name, create=False, timeout=1.0) as board:
            stats = board.stats(keys=False)
            yield from _check_space(stats)
            yield from _check_pins(stats)
            paused = list(_check_paused(stats))
            yield from paused or [Finding("ok", "locks", "no paused process holds a lock")]
            yield from _check_daemon(board)
            yield from _check_captures(board)
            yield from _check_actions(board)
            yield from _check_dotted_fields(board)
            if not paused:  # the check would wait for their locks
                yield from _check_structure(board)
    except TimeoutError as error:
        yield Finding("problem", "locks", str(error), "resume that process (kill -CONT), or end it")
    except ShoalError as error:
        remedy = f"use the Shoal that made it, or remove {path}"
        yield Finding("problem", "board", str(error), remedy)


def _check_space(stats: dict[str, Any]) -> Iterator[Finding]:
    memory = stats["memory"]
    used, size, count, most = memory["used"], memory["size"], stats["key_count"], stats["max_keys"]
    reachable = min(size, memory["reserved"] + shutil.disk_usage(shared_memory()).free)
    detail = f"{format_size(used)} of {format_size(size)} and {count} of {most} keys are in use"
    enlarge = "delete what is not needed, or stop its users, remove the board and raise [board]"
    if used > NEARLY_FULL * size:
        yield Finding("problem", "space", detail, f"{enlarge} size")
    elif count > NEARLY_FULL * most:
        yield Finding("problem", "space", detail, f"{enlarge} max_keys")
    elif used > NEARLY_FULL * reachable:
        detail += f", but the tmpfs lets it grow only to {format_size(reachable)}"
        yield Finding("problem", "space", detail, f"make room in {shared_memory()}, or enlarge it")
    else:
        yield Finding("ok", "space", detail)


def _check_pins(stats: dict[str, Any]) -> Iterator[Finding]:
    memory = stats["memory"]
    detail = f"views hold {format_size(memory['pinned'])}"
    if memory["pinned"] <= MUCH_PINNED * memory["size"]:
        yield Finding("ok", "pinned", detail)
        return
    holder = max(stats["participants"], key=lambda participant: participant["pinned"])
    yield Finding(
        "warning",
        "pinned",
        f"{detail}, {format_size(holder['pinned'])} of it in {_describe_pid(holder['pid'])}",
        "have it drop the arrays that it got from the board, or keep a .copy() of them",
    )


def _check_paused(stats: dict[str, Any]) -> Iterator[Finding]:
    for participant in stats["participants"]:
        pid = participant["pid"]
        held = [f'"{lock["key"]}"' for lock in participant["locks"] if lock["mode"] != "waiting"]
        if held and _is_paused(pid):
            yield Finding(
                "problem",
                "locks",
                f"{_describe_pid(pid)} is paused, and holds {', '.join(held[:10])}",
                f"resume it (kill -CONT {pid}, or continue in its debugger), or end it",
            )


def _check_daemon(board: Board) -> Iterator[Finding]:
    daemon = board.get(keys.DAEMON)
    if daemon is None:
        if config := board.get(keys.PATHS, {}).get("config"):
            yield Finding("warning", "daemon", "it is not running", f"shoal run {config}")
        return
    if _is_paused(daemon["pid"]):
        yield Finding("problem", "daemon", "it is paused", f"kill -CONT {daemon['pid']}")
        return
    processes = board.get_many(board.keys(f"{keys.PROCESS}*"))
    failing = {
        key.removeprefix(keys.PROCESS): record["error"]
        for key, record in processes.items()
        if record["error"] and record["phase"] not in ("running", "stopping")
    }
    for name, error in failing.items():
        remedy = "mend the cause, which the daemon's log shows; it is retried by itself"
        yield Finding("problem", "daemon", f"{name} {error}", remedy)
    if not failing:
        yield Finding("ok", "daemon", f"pid {daemon['pid']}: {daemon['status']}")


def _check_captures(board: Board) -> Iterator[Finding]:
    for name, last in capture_keys.failing_captures(board).items():
        detail, remedy = f"{name}: {last['message']}", f"mend its source, or [capture.{name}]"
        if "is_awaited" not in last:
            remedy += "; in a log, `only` skips lines of no interest"
        yield Finding(
            "warning" if last.get("is_awaited") else "problem", "captures", detail, remedy
        )


def _check_actions(board: Board) -> Iterator[Finding]:
    for last in action_keys.failing_actions(board).values():
        remedy = f"mend the cause, and run it again: shoal tasks retry {shlex.quote(last['task'])}"
        if last["retrying"]:
            remedy = "mend the cause; it is retried by itself"
        yield Finding("problem", "actions", last["message"], remedy)


def _check_dotted_fields(board: Board) -> Iterator[Finding]:
    """A rule reads `a.b`, and there is no such key, but `a` holds a table with the field `b`."""
    if rule_keys.POLICY not in board:
        return
    policy = rule_client.running_policy(board)
    with rule_client.own_functions_of(board, policy):
        read = [(rule, Expression(rule.condition).keys) for rule in policy.rules]
    for rule, names in read:
        for key in sorted(names):
            whole, _, field = key.rpartition(".")
            table = board.get(whole) if whole and key not in board else None
            if isinstance(table, dict) and field in table:
                detail = f"{rule.name} reads the key {key}, but {field} is a field of {whole}"
                yield Finding("warning", "rules", detail, f'write {whole}["{field}"]')


def _check_structure(board: Board) -> Iterator[Finding]:
    if faults := board.check():
        detail = f"{len(faults)} found, the first being: {faults[0]}"
        remedy = "stop its users, run shoal snapshot, remove the board, and run shoal restore"
        yield Finding("problem", "structure", detail, remedy)
    else:
        yield Finding("ok", "structure", "no faults or leaks")


def _is_paused(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def _describe_pid(pid: int) -> str:
    with suppress(psutil.Error):
        return f"pid {pid} ({psutil.Process(pid).name()})"
    return f"pid {pid}"
