"""An overview in words and tables, for `shoal status` and `shoal top`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from shoal.units import format_duration, format_size

ALERT_SECONDS = 3600.0

State = Mapping[str, Any]


class TextTable(NamedTuple):
    headers: list[str]
    rows: list[list[object]]


def duration(seconds: float | None) -> str:
    return "" if seconds is None else format_duration(max(0.0, seconds))


def age(now: float, then: float) -> str:
    return f"{max(0, now - then):.0f}s" if now - then < 59 else format_duration(now - then)


def summary(state: State) -> Iterator[str]:
    daemon, board = state["daemon"], state["board"]
    if daemon:
        dry = ", dry run" if daemon["dry_run"] else ""
        up = age(state["time"], daemon["started"])
        yield f"{state['name']}: {state['health']}, up {up}, pid {daemon['pid']}{dry}"
    else:
        yield f"{state['name']}: no daemon is running"
    used, size = format_size(board["used"]), format_size(board["size"])
    yield f"board      {used} of {size}, {board['keys']:,} of {board['max_keys']:,} keys"
    if state["workers"] or state["queue"] or state["success_rate"] is not None:
        parts = [f"{count:,} {name}" for name, count in state["tasks"].items()]
        if state["success_rate"] is not None:
            parts.append(f"{state['success_rate']:.1%} of attempts succeeded")
        yield f"tasks      {', '.join(parts)}"
    if restarts := _worker_restarts(state):
        yield f"restarts   {restarts}"
    if any(each["name"] == "llm_breaker_open" and each["value"] for each in state["gauges"]):
        yield "llm        it keeps failing, so rules use their fallbacks"
    if state["swarm"]:
        yield from _swarm(state["swarm"])
    if hive := state["hive"]:
        live = sum(node["state"] != "offline" for node in hive["nodes"])
        seen = f"{live} of {len(hive['nodes'])} nodes up"
        news = seen if hive["connected"] else f"cut off: {hive['error']}"
        yield f"hive       {hive['name']}, as {hive['node']}: {news}"
    if state["url"]:
        yield f"dashboard  {state['url']}"


def _worker_restarts(state: State) -> str:
    counts = Counter[str]()
    for series in state["counters"]:
        table, _, name = series["labels"].get("process", "").partition(".")
        if series["name"] == "restarts" and table == "worker":
            counts[name] += round(series["value"])
    return ", ".join(f"{count:,} of worker {name}" for name, count in counts.items() if count)


def _swarm(swarm: State) -> Iterator[str]:
    yield (
        f"swarm      {swarm['agents']:,} agents, frame {swarm['frame']:,}, {swarm['fps']:.0f} a "
        f"second, {duration(swarm['frame_seconds'])} a step ({swarm['kernel']})"
    )
    names = ("top_speed", "mean_neighbours", "balance", "entropy")
    known = (f"{n.replace('_', ' ')} {swarm[n]:.2f}" for n in names if swarm[n] is not None)
    yield f"           {', '.join(known)}"
    for found in swarm["diagnoses"]:
        yield f"           {found['name']}: {found['evidence']}; {found['remedy']}"


def tables(state: State) -> list[TextTable]:
    failures = failing_captures, failed_actions
    makers = processes, *failures, firing, workers, nodes, alerts, counters, latencies
    return [make(state) for make in makers]


def processes(state: State) -> TextTable:
    rows = [
        [
            child["name"],
            child["phase"],
            child["pid"],
            age(state["time"], child["since"]),
            child["restarts"],
            child["memory"] and format_size(child["memory"]),
            child["error"],
        ]
        for child in state["processes"]
    ]
    return TextTable(["PROCESS", "STATE", "PID", "FOR", "RESTARTS", "MEMORY", "LAST ERROR"], rows)


def failing_captures(state: State) -> TextTable:
    rows = [
        [last["capture"], age(state["time"], last["time"]), last["message"]]
        for last in state["failing_captures"]
    ]
    return TextTable(["FAILING CAPTURE", "FOR", "MESSAGE"], rows)


def failed_actions(state: State) -> TextTable:
    rows = [
        [last["action"], age(state["time"], last["time"]), last["task"], last["message"]]
        for last in state["failed_actions"]
    ]
    return TextTable(["FAILING ACTION", "AGE", "TASK", "MESSAGE"], rows)


def firing(state: State) -> TextTable:
    rows = [[r["rule"], age(state["time"], r["since"]), r["key"]] for r in state["firing"]]
    return TextTable(["FIRING", "FOR", "KEY"], rows)


def workers(state: State) -> TextTable:
    rows = [
        [
            w["id"],
            w["state"],
            w["pid"] or None,
            f"{w['running']}/{w['concurrency']}",
            " ".join(w["kinds"]),
        ]
        for w in state["workers"]
    ]
    return TextTable(["WORKER", "STATE", "PID", "BUSY", "KINDS"], rows)


def nodes(state: State) -> TextTable:
    hive = state["hive"]
    rows = [
        [
            node["id"],
            node["state"] if hive["connected"] else "unknown",
            f"{node['running']}/{node['slots']}",
            node["domain"] if node["queen"] else None,
            node["why"] or " ".join(node["kinds"]),
        ]
        for node in (hive["nodes"] if hive else ())
    ]
    return TextTable(["NODE", "STATE", "BUSY", "QUEEN OF", "KINDS, OR TROUBLE"], rows)


def _title(series: State) -> str:
    return " ".join([series["name"], *(f"{k}={v}" for k, v in series["labels"].items())])


def counters(state: State) -> TextTable:
    rows: list[list[object]] = [
        [_title(series), f"{series['value']:,.12g}"]
        for series in (*state["counters"], *state["gauges"])
    ]
    return TextTable(["COUNTER", "VALUE"], rows)


def latencies(state: State) -> TextTable:
    rows: list[list[object]] = [
        [_title(row), f"{row['count']:,}", *(duration(row[p]) for p in ("p50", "p99", "p999"))]
        for row in state["latencies"]
    ]
    return TextTable(["LATENCY", "COUNT", "P50", "P99", "P99.9"], rows)


def alerts(state: State) -> TextTable:
    """The last hour's, newest first, and only the latest on each topic."""
    latest = {alert["topic"]: alert for alert in state["alerts"]}
    rows = [
        [alert["process"], age(state["time"], alert["time"]), alert["message"]]
        for alert in sorted(latest.values(), key=lambda alert: -alert["time"])
        if state["time"] - alert["time"] < ALERT_SECONDS
    ]
    return TextTable(["ALERT FROM", "AGE", "MESSAGE"], rows)
