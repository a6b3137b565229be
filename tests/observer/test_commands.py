import fcntl
import json
import os
import pty
import select
import struct
import subprocess
import termios
import time

import pytest
from rich.console import Console

from shoald.bench.pipeline import capture_to_action, paced
from shoald.observer.overview import overview
from shoald.observer.status_text import summary
from shoald.observer.top import Screen
from shoald.process import keys
from shoald.process.telemetry import Readings
from tests.daemon.harness import SHOAL, Daemon, shoal
from tests.observer.rig import decide, pose_as_hive, pose_as_supervisor, work
from tests.support import eventually

ESCAPES = "\x1b]0;title\x07[bold]x[/nothing]"


def test_status_shows_children_counters_latencies_and_the_swarm(tmp_path, board_name):
    config = """
        rule = [{ name = "hot", when = "temp > 90", action = "note" }]
        action.note = { kind = "log" }
        swarm = { agents = 50 }
    """
    with Daemon(tmp_path, board_name, config) as daemon:
        daemon.board.set("temp", 95)
        for counter in ("task_attempts", "decisions"):
            eventually(lambda name=counter: Readings.of(daemon.board).total(name))
        daemon.kill("observer")
        eventually(lambda: Readings.of(daemon.board).total("restarts"))
        eventually(lambda: "shoal.swarm.metrics" in daemon.board)
        state = json.loads(shoal("status", "--board", board_name, "--json").stdout)
        lines = [
            line.split() for line in shoal("status", "--board", board_name).stdout.splitlines()
        ]
    assert (state["health"], state["success_rate"], state["swarm"]["agents"]) == ("healthy", 1, 50)
    assert {p["name"]: p["restarts"] for p in state["processes"]} == {
        "decision.fast": 0,
        "executor": 0,
        "observer": 1,
        "swarm": 0,
    }
    assert [rule["rule"] for rule in state["firing"]] == ["hot"]
    assert ["task_attempts", "kind=note", "outcome=done", "1"] in lines
    starts = [line[:3] for line in lines]
    assert ["decision", "system=fast", "1"] in starts
    assert ["swarm", "50", "agents,"] in starts


def test_status_of_a_board_without_a_daemon(board):
    board.set(keys.ALERT, {"topic": "t", "process": "p", "time": time.time(), "message": ESCAPES})
    pose_as_hive(board)
    before = board.keys()
    result = shoal("status", "--board", board.name)
    assert board.keys() == before
    assert "plant, as edge1: 1 of 2 nodes up" in result.stdout
    assert "edge2 offline 1/4 9 beats missed" in " ".join(result.stdout.split())
    assert result.stdout.startswith(f"{board.name}: no daemon is running\n")
    assert r"\x1b]0;title\x07[bold]" in result.stdout


def test_status_tells_of_restarted_workers_and_a_failing_model(board):
    state = overview(board, None)
    assert len(list(summary(state))) == 2
    restarts = [("worker.model", "exit", 2), ("worker.model", "hang", 1), ("observer", "exit", 5)]
    state["counters"] = [
        {"name": "restarts", "labels": {"process": process, "cause": cause}, "value": count}
        for process, cause, count in restarts
    ]
    state["gauges"] = [{"name": "llm_breaker_open", "labels": {}, "value": 1}]
    assert list(summary(state))[2:] == [
        "restarts   3 of worker model",
        "llm        it keeps failing, so rules use their fallbacks",
    ]


def test_top_runs_on_a_terminal_shows_escapes_as_text_and_leaves_on_q(board):
    pose_as_supervisor(board)
    board.set("line", ESCAPES)
    decide(board, "d1", message=ESCAPES)
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 30, 120, 0, 0))
    settings = termios.tcgetattr(theirs)
    command = [*SHOAL, "top", "--board", board.name, "--every", "0.1s"]
    seen = bytearray()

    def read():
        while select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 1 << 16))
        return seen

    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120", "LINES": "30"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, env=environment) as top:
        try:
            eventually(lambda: read().count(rb"\x1b]0;title\x07[bold]x[/nothing]") >= 2)
            board.set("line", "changed")
            eventually(lambda: b"changed" in read())
            os.write(ours, b"q")
            eventually(lambda: read() and top.poll() is not None)
        finally:
            top.kill()
    assert top.returncode == 0
    assert b"\x1b]0;" not in seen
    assert termios.tcgetattr(theirs) == settings
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize(("width", "height"), [(80, 24), (40, 10), (200, 60)])
def test_top_fits_the_terminal_and_puts_busy_keys_first(board, width, height):
    work(board)
    for index in range(100):
        board.set(f"key.{index}", "x" * 300)
        decide(board, f"d{index}")
    screen = Screen(board)
    screen.draw(width, height)
    board.set("key.77", 1)
    console = Console(width=width, height=height)
    with console.capture() as capture:
        console.print(screen.draw(width, height))
    lines = capture.get().splitlines()
    assert height - 3 <= len(lines) <= height
    assert next(line for line in lines if line.startswith("key.")).startswith("key.77")


def test_top_in_a_pipe_points_to_status(board):
    result = shoal("top", "--board", board.name)
    assert (result.returncode, "shoal status --json" in result.stderr) == (2, True)


def test_a_stall_counts_against_the_events_that_it_held_up():
    delays = []
    for index, start in paced(20, 1000):
        delays.append(time.monotonic() - start)
        if index == 0:
            time.sleep(0.1)
    assert min(delays[1:]) >= 0.08


def test_the_benchmark_times_every_event_through_a_daemon():
    latencies = capture_to_action(events=50, rate=2000, payload=2000)
    assert len(latencies) == 50
    assert min(latencies) > 0
