"""/metrics: the readings and the overview, in Prometheus's text format."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, get_args

from prometheus_client import Metric, generate_latest

from shoal.decide.policy import Outcome
from shoald.process.telemetry import EDGES, Latency, Readings, Series

CONTENT_TYPE = "text/plain; version=0.0.4"

# Of each decade's ten buckets, those that end at 1, 2.5 and 5, from 10 µs to 1,000 s.
_EXPOSED = [index for index in range(10, 91) if index % 10 in (0, 4, 7)]

HELP = {
    "alerts_total": "Alerts raised for the operator.",
    "board_keys": "Keys on the board.",
    "board_max_keys": "Keys that the board has room for.",
    "board_memory_bytes": "The board's ceiling (size) and its reserved, used and pinned memory.",
    "capture_errors_total": "Times that a capture could not read or parse its source.",
    "decision_seconds": "Time from the triggering write to the decision.",
    "decisions_total": "Decisions, by outcome and by the system that made them.",
    "drops_total": "Events, questions or records lost to a full buffer or a dead receiver.",
    "events_total": "Events that a capture wrote to the board.",
    "healthy": "1 if the daemon runs, with no process down and no action failing.",
    "history_errors_total": "Failed writes to a history.",
    "hive_connected": "1 while this node reaches its hive's server.",
    "hive_elections_total": "Elections that this node won.",
    "hive_keys_total": "Writes copied to the hive (shared) and from it (followed).",
    "hive_node_running": "Tasks that each node is running.",
    "hive_node_slots": "Tasks that each node can run at once.",
    "hive_node_up": "1 unless the node is offline.",
    "hive_nodes": "Nodes of the hive, by state.",
    "hive_queen": "1 for the node that is queen of each domain.",
    "llm_breaker_open": "1 while repeated failures keep the LLM from being called.",
    "llm_calls_total": "Calls to the LLM, by result.",
    "llm_response_seconds": "Time that the LLM took to answer.",
    "process_cpu_seconds_total": "CPU time of each supervised process since it last started.",
    "process_resident_bytes": "Resident memory of each supervised process, shared pages included.",
    "process_up": "1 if the supervised process is running.",
    "queue_length": "Unfinished tasks, by state.",
    "queue_kind_length": "Unfinished tasks, by kind and state.",
    "reloads_total": "Reloads of the config, by result.",
    "restarts_total": "Restarts of a supervised process, by cause.",
    "rule_errors_total": "Errors in evaluating a rule.",
    "rules_firing": "Rules that are firing now.",
    "samples_dropped_total": "Measurements dropped because a process had too many series.",
    "spans_total": "Spans that the trace collector accepted.",
    "swarm_agents": "Agents in the swarm.",
    "swarm_balance": "Coefficient of variation of tasks per agent.",
    "swarm_entropy": "Normalised entropy of the assignment of tasks to agents.",
    "swarm_frame_seconds": "Time that one step of the swarm took.",
    "swarm_mean_neighbours": "Mean number of neighbours that an agent sees.",
    "task_attempts_total": (
        "Ended attempts at tasks, by kind and outcome: done, failed, timeout, lapsed (its worker "
        "died), cancelled, postponed, refused, or dropped (it was waiting when its deadline passed "
        "or a dependency or child failed)."
    ),
    "task_refusal_ratio": "Share of attempts that workers refused, since the board was made.",
    "task_response_seconds": "Time from a task's submission to its result or final failure.",
    "task_run_seconds": "Time that an attempt ran.",
    "task_success_ratio": "Share of attempts that succeeded, since the board was made.",
    "task_wait_seconds": "Time from a task's submission to the start of its first attempt.",
    "workers": "Workers, by state.",
    "workers_online": "Workers that are beating and may take tasks.",
}

LLM_RESULTS = ("ok", "error", "timeout", "invalid", "refused", "filtered")
NODE_STATES = ("online", "busy", "degraded", "offline")

Labels = Mapping[str, str]


class _Families:
    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}

    def collect(self) -> Iterator[Metric]:
        return (self._families[name] for name in sorted(self._families))

    def counter(self, name: str, labels: Labels, total: float | None) -> None:
        if total is not None:
            self._add(name, "counter", "_total", labels, total)

    def gauge(self, name: str, labels: Labels, level: float | None) -> None:
        if level is not None:
            self._add(name, "gauge", "", labels, level)

    def histogram(self, name: str, labels: Labels, latency: Latency) -> None:
        name += "_seconds"
        below = list(accumulate(latency.buckets.get(i, 0) for i in range(len(EDGES) + 1)))
        for edge, count in [*((repr(EDGES[i]), below[i]) for i in _EXPOSED), ("+Inf", below[-1])]:
            self._add(name, "histogram", "_bucket", {**labels, "le": edge}, count)
        self._add(name, "histogram", "_count", labels, below[-1])
        self._add(name, "histogram", "_sum", labels, latency.seconds)

    def _add(self, name: str, kind: str, suffix: str, labels: Labels, value: float) -> None:
        if name not in self._families:
            title = name + "_total" * (kind == "counter")
            meaning = HELP.get(title, f"{name.replace('_', ' ').capitalize()}.")
            self._families[name] = Metric(f"shoal_{name}", meaning, kind)
        self._families[name].add_sample(f"shoal_{name}{suffix}", dict(labels), value)


def exposition(readings: Readings, overview: Mapping[str, Any]) -> bytes:
    families = _Families()
    counters = dict.fromkeys(_expected(overview), 0.0) | readings.counters
    for (name, labels), total in sorted(counters.items()):
        families.counter(name, dict(labels), total)
    for (name, labels), level in sorted(readings.gauges.items()):
        families.gauge(name, dict(labels), level)
    for name, labels in sorted(readings.latencies):
        families.histogram(name, dict(labels), readings.latencies[name, labels])
    _add_overview(families, overview)
    if overview["hive"]:
        _add_hive(families, overview["hive"])
    return generate_latest(families)


def _expected(overview: Mapping[str, Any]) -> Iterator[Series]:
    """Counters that are shown from zero. One that appears at 1 has no `increase` to alert on."""
    yield from (("alerts", ()), ("history_errors", ()), ("reloads", (("result", "refused"),)))
    yield from (("drops", (("where", where),)) for where in ("history", "rules"))
    yield from (("rule_errors", (("rule", rule),)) for rule in overview["rules"])
    for name in (process["name"] for process in overview["processes"]):
        yield from (("restarts", (("cause", c), ("process", name))) for c in ("exit", "hang"))
        if name.startswith("capture."):
            capture = name.removeprefix("capture.")
            yield from ((n, (("capture", capture),)) for n in ("events", "capture_errors"))
            yield "drops", (("where", capture),)
        elif name in ("decision.fast", "decision.slow"):
            system = "system", name.removeprefix("decision.")
            yield from (("decisions", (("outcome", o), system)) for o in get_args(Outcome))
        if name == "decision.slow":
            yield from (("llm_calls", (("result", result),)) for result in LLM_RESULTS)


def _add_overview(families: _Families, overview: Mapping[str, Any]) -> None:
    gauge, board = families.gauge, overview["board"]
    gauge("healthy", {}, overview["health"] == "healthy")
    for process in overview["processes"]:
        labels = {"process": process["name"]}
        gauge("process_up", labels, process["phase"] == "running")
        gauge("process_resident_bytes", labels, process["memory"])
        families.counter("process_cpu_seconds", labels, process["cpu_seconds"])
    gauge("board_keys", {}, board["keys"])
    gauge("board_max_keys", {}, board["max_keys"])
    for part in ("size", "reserved", "used", "pinned"):
        gauge("board_memory_bytes", {"part": part}, board[part])
    for state, count in overview["tasks"].items():
        gauge("queue_length", {"state": state}, count)
    for kind, states in overview["queue"].items():
        for state, count in states.items():
            gauge("queue_kind_length", {"kind": kind, "state": state}, count)
    states = [worker["state"] for worker in overview["workers"]]
    gauge("workers_online", {}, states.count("online"))
    for state in sorted(set(states)):
        gauge("workers", {"state": state}, states.count(state))
    gauge("task_success_ratio", {}, overview["success_rate"])
    gauge("task_refusal_ratio", {}, overview["refusal_rate"])
    gauge("rules_firing", {}, len(overview["firing"]))
    for name in ("balance", "entropy", "mean_neighbours"):
        gauge(f"swarm_{name}", {}, (overview["swarm"] or {}).get(name))


def _add_hive(families: _Families, hive: Mapping[str, Any]) -> None:
    """A node that is cut off says nothing of the others: what it last saw may be stale."""
    gauge = families.gauge
    gauge("hive_connected", {}, hive["connected"])
    if not hive["connected"]:
        return
    for state in NODE_STATES:
        gauge("hive_nodes", {"state": state}, sum(n["state"] == state for n in hive["nodes"]))
    for node in hive["nodes"]:
        labels = {"node": node["id"]}
        gauge("hive_node_up", labels, node["state"] != "offline")
        gauge("hive_node_slots", labels, node["slots"])
        gauge("hive_node_running", labels, node["running"])
        if node["queen"]:
            gauge("hive_queen", {"domain": node["domain"], **labels}, 1)
