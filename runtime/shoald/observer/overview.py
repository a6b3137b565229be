"""The state of a daemon, read from its board: what `status`, `top` and the listener show."""

import socket
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import psutil

from shoal.board import Blackboard, Board, to_json
from shoal.tasks import TaskBus
from shoal.tasks.keys import Keys
from shoald.hive_client import is_mended, status_of
from shoald.process import action_keys, keys
from shoald.process.capture_keys import failing_captures
from shoald.process.telemetry import Latency, Readings, Series
from shoald.queries.rules import holds
from shoald.rule_client import rule_states

URL = keys.URL
ALERTS_SHOWN = 20
UNFINISHED = ("running", "ready", "waiting", "stuck")
FAILURES = ("failed", "lapsed", "timeout")


def processes(board: Board) -> dict[str, dict[str, Any]]:
    """What the supervisor says of each child."""
    records = board.get_many(board.keys(keys.PROCESS + "*"))
    return {key.removeprefix(keys.PROCESS): records[key] for key in sorted(records)}


def failing(children: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """The children that have failed and are not yet back at work."""
    return [
        name
        for name, child in children.items()
        if child["error"] and child["phase"] not in ("running", "stopping")
    ]


def health(board: Board, children: Mapping[str, Mapping[str, Any]]) -> str:
    """One word: healthy, degraded, starting, stopping or stopped."""
    daemon = board.get(keys.DAEMON)
    if daemon is None:
        return "stopped"
    if daemon["state"] != "running":
        return str(daemon["state"])
    is_unlinked = isinstance(board, Blackboard) and board.removed
    is_ailing = failing(children) or action_keys.failing_actions(board) or is_unlinked
    is_blind = any(not each.get("is_awaited") for each in failing_captures(board).values())
    return "degraded" if is_ailing or is_blind else "healthy"


def unfinished(queue: Mapping[str, Mapping[str, int]]) -> dict[str, int]:
    """The number of tasks in each state, over all kinds."""
    totals = Counter(dict.fromkeys(UNFINISHED, 0))
    for states in queue.values():
        totals.update(states)
    return dict(totals)


def existing_bus(board: Board) -> TaskBus | None:
    """The default bus, if it has been used: looking must not make one."""
    return TaskBus(board) if Keys("tasks").head in board else None


def overview(board: Board, bus: TaskBus | None, readings: Readings | None = None) -> dict[str, Any]:
    """Everything at once, as JSON-able data. `shoal status --help` describes the fields."""
    readings = readings or Readings.of(board)
    children = processes(board)
    stats = board.stats(keys=False)
    queue = bus.counts() if bus else {}
    rules = rule_states(board)
    done, refused = (readings.total("task_attempts", outcome=o) for o in ("done", "refused"))
    failed = sum(readings.total("task_attempts", outcome=outcome) for outcome in FAILURES)
    hive = status_of(board)
    alerts = board.history(keys.ALERT, after=max(0, board.version(keys.ALERT) - ALERTS_SHOWN))
    return {
        "name": board.name,
        "host": socket.gethostname(),
        "time": time.time(),
        "health": health(board, children),
        "daemon": board.get(keys.DAEMON),
        "url": board.get(URL),
        "failing": failing(children),
        "failed_actions": [
            {"action": name} | {f: last[f] for f in ("task", "time", "message", "retrying")}
            for name, last in action_keys.failing_actions(board).items()
        ],
        "failing_captures": [
            {"capture": name, **last} for name, last in failing_captures(board).items()
        ],
        "processes": [
            {"name": n, **child, **_usage(child["pid"])} for n, child in children.items()
        ],
        "board": {
            "epoch": board.epoch,
            "keys": stats["key_count"],
            "max_keys": stats["max_keys"],
            **stats["memory"],
        },
        "counters": _rows({series: {"value": n} for series, n in readings.counters.items()}),
        "gauges": _rows({series: {"value": n} for series, n in readings.gauges.items()}),
        "latencies": _rows({s: _summary(latency) for s, latency in readings.latencies.items()}),
        "tasks": unfinished(queue),
        "queue": queue,
        "success_rate": done / (done + failed) if done + failed else None,
        "refusal_rate": refused / (done + failed + refused) if done + failed + refused else None,
        "workers": to_json(bus.workers()) if bus else [],
        "rules": sorted({rule["rule"] for rule in rules}),
        "firing": [rule for rule in rules if rule["state"] == "firing"],
        "holds": holds(board),
        "hive": to_json(hive),
        "swarm": to_json(board.get(keys.SWARM_METRICS)),
        "alerts": [each.value for each in alerts if not is_mended(each.value["topic"], hive)],
    }


def _rows(table: Mapping[Series, Mapping[str, object]]) -> list[dict[str, object]]:
    return [
        {"name": name, "labels": dict(labels), **table[name, labels]}
        for name, labels in sorted(table)
    ]


def _summary(latency: Latency) -> dict[str, object]:
    shares = {"p50": 0.5, "p99": 0.99, "p999": 0.999}
    quantiles = {name: latency.quantile(share) for name, share in shares.items()}
    return {"count": latency.count, "seconds": latency.seconds, **quantiles}


def _usage(pid: int | None) -> dict[str, float | None]:
    """A child's own CPU time and resident memory, where this user may see them."""
    if pid:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            times = process.cpu_times()
            return {"cpu_seconds": times.user + times.system, "memory": process.memory_info().rss}
    return {"cpu_seconds": None, "memory": None}
