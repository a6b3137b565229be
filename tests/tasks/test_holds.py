"""Each future holds its task's result for itself, until it has read it or its process dies."""

import multiprocessing
import os
import signal
import threading
import time

import pytest

from shoal import BoardClosed, TaskBus, TaskFuture
from tests.support import eventually

pytestmark = pytest.mark.usefixtures("either_path")


@pytest.fixture
def board(open_either, request):
    """Redis learns of a death only as the process's lease runs out."""
    is_redis = request.node.callspec.params["open_either"] == "redis"
    return open_either(**{"lease": 1.5} if is_redis and "dies" in request.node.name else {})


@pytest.fixture
def paused_holder(bus, forked):
    """Starts a process that has a future of a task, and stops it. Resumed, it tells the result."""

    def start(task_id):
        ours, theirs = multiprocessing.Pipe()

        def hold():
            future = TaskBus(bus.board).future(task_id)
            theirs.send("holding")
            theirs.send(future.exception(20) or future.result())

        child = forked(hold)
        assert ours.poll(20) and ours.recv() == "holding"
        os.kill(child.pid, signal.SIGSTOP)
        os.waitpid(child.pid, os.WUNTRACED)
        return child, ours

    return start


def is_held(bus, task_id):
    """Whether `forget`, which deletes whatever nothing holds, has to leave the task."""
    bus.forget(task_id)
    return bus._keys.done(task_id) in bus.board


@pytest.mark.parametrize("result", [7, bytes(5000)], ids=["small", "large"])
def test_a_future_that_has_its_result_leaves_it_for_another(bus, paused_holder, result):
    task_id = bus.submit("k")
    child, pipe = paused_holder(task_id)
    future = bus.future(task_id)
    bus.claim("w", ["k"]).complete(result)
    assert future.result(20) == result and is_held(bus, task_id)
    os.kill(child.pid, signal.SIGCONT)
    assert pipe.poll(20) and pipe.recv() == result
    assert not is_held(bus, task_id)


def test_a_holder_that_dies_ends_its_own_hold_and_no_other(bus, paused_holder):
    task_id = bus.submit("k")
    (first, _), (second, _) = paused_holder(task_id), paused_holder(task_id)
    second.kill()
    second.join()
    bus.claim("w", ["k"]).complete(7)
    assert is_held(bus, task_id)
    first.kill()
    first.join()
    eventually(lambda: not is_held(bus, task_id))
    assert bus.board.keys(bus._keys.awaited_ + "*") == []


def test_a_future_that_fails_to_submit_leaves_the_holds_of_others(bus, paused_holder):
    @bus.task
    def echo(value): ...

    paused_holder(bus.submit("k", id="t"))
    with pytest.raises(TypeError):
        echo.options(id="t").submit(object())
    bus.claim("w", ["k"]).complete(7)
    assert is_held(bus, "t")


def test_a_future_ends_if_its_board_is_closed_as_it_is_submitted(bus):
    def close():
        bus.board.close()
        eventually(lambda: bus._futures._awaiter is None)

    future = bus._futures.follow(TaskFuture(bus, "t"), close)
    assert isinstance(future.exception(0), BoardClosed)


def test_a_child_that_is_forked_during_a_review_of_futures_can_use_the_bus(bus, forked):
    def slow_sync():
        if not reviewing.is_set():
            reviewing.set()
            time.sleep(0.1)
        return sync()

    reviewing, sync = threading.Event(), bus._claimer.view.sync
    bus._claimer.view.sync = slow_sync
    future = bus.future(bus.submit("k"))
    assert reviewing.wait(20)
    forked(lambda: bus.claim("w", ["k"]).complete(7))
    assert future.result(5) == 7


def test_a_handle_whose_futures_have_ended_leaves_no_key(bus, monkeypatch):
    monkeypatch.setattr("shoal.tasks._future.IDLE_SECONDS", 0)
    task_id = bus.submit("k")
    both = bus.future(task_id), bus.future(task_id)
    bus.claim("w", ["k"]).complete(7)
    assert [future.result(20) for future in both] == [7, 7]
    eventually(lambda: not bus.board.keys("shoal.tasks.tasks.await*"))
