"""A model behind impatient callers: what a cancel, a crash or a slow start costs the others."""

import asyncio
import runpy
import shutil
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import numpy as np
import pytest

from shoal import Blackboard, TaskBus, TaskFailed, Worker
from tests.daemon.harness import SHOAL, Daemon
from tests.support import eventually

EXAMPLE = Path(__file__).parents[2] / "examples/modelserver"
MODULE = """
import os, signal, shoal
board = shoal.Blackboard(os.environ["SHOAL_BOARD"])
bus, loaded = shoal.TaskBus(board), []

def load():
    loaded.append(os.getpid())

@bus.task(batch=4)
def infer(items: list[str]) -> list[int]:
    board.set("began." + items[0], items)
    if "crash" in items:
        os.kill(os.getpid(), signal.SIGKILL)
    if items[0].startswith("slow"):
        board.wait("go." + items[0])
    return loaded * len(items)

@shoal.TaskBus(board, name="bulk").task
def astray(): ...
"""
CONFIG = """
[board]
size = "32MiB"

[worker.model]
concurrency = 1
lease = "2s"
initializer = "model:load"
handlers = { infer = "model:infer" }

[worker.astray]
handlers = { astray = "model:astray" }
"""


class TestUnderTheDaemon:
    @pytest.fixture(scope="class")
    @classmethod
    def daemon(cls, tmp_path_factory):
        name, directory = f"test-{uuid.uuid4().hex[:12]}", tmp_path_factory.mktemp("serving")
        (directory / "model.py").write_text(MODULE)
        try:
            with Blackboard(name, size="64MiB"), Daemon(directory, name, CONFIG) as daemon:
                yield daemon
        finally:
            Blackboard.remove(name)

    @pytest.fixture
    def bus(self, daemon):
        return TaskBus(daemon.board)

    def run(self, bus, item):
        return bus.result(bus.submit("infer", item), timeout=20)

    def test_a_function_of_another_bus_and_a_board_of_another_size_are_reported(self, daemon):
        daemon.wait_for_log('"model:astray" submits to the bus "bulk"')
        daemon.wait_for_log("already exists with 64 MiB")

    def test_a_cancel_or_a_deadline_costs_no_process(self, bus):
        pid = self.run(bus, "quick")
        assert pid == next(w["pid"] for w in bus.workers() if w["name"] == "model")
        task_id = bus.submit("infer", "slow1")
        bus.board.wait("began.slow1", timeout=20)
        bus.cancel(task_id)
        with pytest.raises(TimeoutError):  # long enough for the executor to have seen it
            bus.result(after := bus.submit("infer", "quick"), timeout=0.9)
        bus.board.set("go.slow1", True)
        assert bus.result(after, timeout=20) == pid

    def test_a_batch_is_killed_only_once_none_of_it_is_wanted(self, bus):
        first, last = bus.submit_many(
            [{"kind": "infer", "payload": "slow2", "timeout": 0.3, "attempts": 1}, ("infer", "b")]
        )
        assert bus.board.wait("began.slow2", timeout=20).value == ["slow2", "b"]
        with pytest.raises(TaskFailed, match="timed out"):
            bus.result(first, timeout=20)
        with pytest.raises(TimeoutError):
            bus.result(last, timeout=0.7)
        assert (status := bus.status(last)).attempt == 1 and status.state == "running"
        bus.cancel(last)
        assert self.run(bus, "quick") != status.pid

    def test_an_item_that_kills_its_process_fails_no_other(self, bus):
        items = "a", "b", "crash", "c"
        ids = bus.submit_many({"kind": "infer", "payload": i, "attempts": 2} for i in items)
        eventually(lambda: all(bus.status(each).ended for each in ids))
        assert [bus.status(each).state for each in ids] == ["done", "done", "failed", "done"]


def test_check_imports_the_handlers_and_leaves_no_board(tmp_path, board_name):
    (tmp_path / "model.py").write_text(MODULE)
    (tmp_path / "shoal.toml").write_text(f'name = "{board_name}"\n{CONFIG}')
    done = subprocess.run(
        [*SHOAL, "check", tmp_path / "shoal.toml"], capture_output=True, text=True
    )
    (warning,) = (line for line in done.stdout.splitlines() if "warning" in line)
    assert 'worker.astray: "model:astray" submits to the bus "bulk"' in warning
    assert board_name not in Blackboard.names()


def test_a_worker_refuses_a_function_of_another_bus(bus):
    with pytest.raises(ValueError, match='the bus "bulk"'):
        Worker(bus, [TaskBus(bus.board, name="bulk").task(kind="k")(lambda: None)])


@pytest.mark.parametrize("handler", [lambda task: None, asyncio.sleep])
def test_a_worker_shows_itself_only_after_its_initializer(bus, working, handler):
    seen = []

    async def load():
        seen.append(bus.workers())

    working({"k": handler}, initializer=load)
    assert seen == [[]]


def test_a_retried_item_runs_apart_from_new_ones_and_keeps_its_place(bus, working):
    batches = []

    @bus.task(batch=4)
    def note(items: list[str]) -> list[str]:
        batches.append(items)
        return items

    retried = note.submit("retried")
    bus.claim("dead", ["note"], lease=0.01)
    eventually(lambda: retried.status().state == "ready")
    others = [note.options(priority=1).submit("urgent"), note.submit("a"), note.submit("b")]
    working([note], concurrency=1)
    assert others[-1].result(20) == "b"
    assert batches == [["urgent"], ["retried"], ["a", "b"]]


@pytest.mark.parametrize(
    ("attempts", "deaths", "sizes"), [(3, 1, [3]), (2, 1, [1] * 3), (9, 2, [1] * 3)]
)
def test_a_dead_workers_batch_runs_whole_once_more_unless_that_is_its_last_chance(
    bus, working, no_backoff, attempts, deaths, sizes
):
    batches = []

    @bus.task(batch=4, attempts=attempts)
    def note(items: list[int]) -> list[int]:
        batches.append(len(items))
        return items

    calls = note.map(range(3))
    for _ in range(deaths):
        leases = [bus.claim("dead", ["note"], timeout=20) for _ in calls]
        for lease in leases:
            lease.fail("its worker died")
    eventually(lambda: all(each.status().state == "ready" for each in calls))
    working([note], concurrency=1)
    assert (calls.result(20), batches) == ([0, 1, 2], sizes)


def test_a_worker_that_stalls_past_a_tasks_timeout_does_not_start_it(bus, working):
    started = []

    def stall(task):
        return eventually(lambda: bus.status(task.id).state == "failed" or bus.claim("w", "none"))

    worker = working({"k": started.append}, accepts=stall)
    late = bus.future(bus.submit("k", timeout=0.05, attempts=1))
    assert late.exception(20)
    eventually(lambda: not worker._running)
    assert started == []


def test_a_batch_does_not_wait_out_the_time_of_a_task_in_it(bus, working):
    @bus.task(batch=4, wait="8s", timeout=1, attempts=1)
    def double(items):
        return [2 * item for item in items]

    working([double])
    assert double.submit(4).result(20) == 8


def test_a_task_that_is_cancelled_while_its_batch_fills_is_left_out(bus, working):
    batches = []

    @bus.task(batch=2, wait="8s")
    def note(items):
        batches.append(items)
        return items

    working([note])
    unwanted = note.submit(1)
    eventually(lambda: bus.status(unwanted.id).state == "running")
    bus.cancel(unwanted.id)
    assert (note.submit(2).result(20), batches) == (2, [[2]])


def test_an_async_batch_is_cancelled_with_its_last_task(bus, working):
    stopped = threading.Event()

    @bus.task(batch=2)
    async def hang(items: list[int]) -> list[int]:
        try:
            return await asyncio.sleep(60)
        finally:
            stopped.set()

    first, last = hang.submit(1), hang.submit(2)
    working([hang])
    eventually(last.running)
    assert first.cancel() and not stopped.wait(0.4)
    assert last.cancel() and stopped.wait(20)


def test_the_examples_handlers_run_with_no_board(monkeypatch, board_name):
    monkeypatch.setenv("SHOAL_BOARD", board_name)
    service = runpy.run_path(str(EXAMPLE / "service.py"))
    service["app"].board = {"weights": {"label": "ones", "matrix": np.ones((256, 2))}}
    assert service["embed"](["ab"]) == [service["Embedding"]("ones", [2, 2])]
    assert board_name not in Blackboard.names()


def test_the_example_labels_its_answers_and_follows_new_weights(tmp_path, board_name):
    def run_client():
        client = [sys.executable, shutil.copy(EXAMPLE / "client.py", tmp_path)]
        return subprocess.check_output(client, text=True, timeout=60).splitlines()

    service = (EXAMPLE / "service.py").read_text()
    named = service.replace('"modelserver"', f'"{board_name}", state_dir="state"')
    (tmp_path / "service.py").write_text(named)
    with (
        runpy.run_path(str(tmp_path / "service.py"))["app"].running(),
        Blackboard(board_name) as board,
    ):
        lines, label = run_client(), board["weights"]["label"]
        board["weights"] = {"label": "ones", "matrix": np.ones((256, 1))}
        assert run_client()[0] == "200 Embedding(weights='ones', vector=[3.0])"
    assert [line.split()[0] for line in lines[:4]] == ["200", "200", "422", "200"]
    assert lines[0] == lines[1] != lines[3] and label in lines[0]
    assert lines[5] == "b.txt failed: the text is empty" and label in lines[4] and label in lines[6]
