import asyncio
import concurrent.futures as futures
import os
import signal
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from shoal import (
    Blackboard,
    Permanent,
    TaskBus,
    TaskFailed,
    TaskFuture,
    UnknownTask,
    Worker,
    current_task,
    register_serializer,
)
from shoal.board import encode
from tests.daemon.harness import Daemon
from tests.support import eventually

pytestmark = pytest.mark.usefixtures("either_path")


@dataclass
class Size:
    width: int
    height: int


class TestOnBothBackends:
    @pytest.fixture
    def board(self, open_either):
        return open_either()

    def test_arguments_and_results_have_their_declared_types(self, bus, working):
        @bus.task(attempts=1)
        def resize(path: Path, /, size: Size, *more: float, scale: int = 2, **rest: Size) -> Size:
            assert isinstance(path, Path) and all(type(each) is float for each in more)
            return Size(size.width * scale + sum(s.width for s in rest.values()), len(more))

        working([resize])
        assert resize(Path("a"), Size(1, 1)) == resize.submit(Path("a"), Size(1, 1)).result(20)
        assert resize.submit(Path("a"), Size(1, 1), 5, 6, x=Size(9, 9)).result(20) == Size(11, 2)
        as_json = {"path": "a", "size": {"width": 3, "height": 0}}
        assert bus.future(bus.submit("resize", as_json)).exception(20) is None

    def test_parents_that_return_futures_hold_no_slot(self, bus, working):
        @bus.task
        def total(parts: list[int]) -> int:
            return sum(parts)

        @bus.task
        def tree(depth: int):
            if not depth:
                return total.submit([1, 2])
            return {"depth": depth, "below": (tree.submit(depth - 1), [tree.submit(0)])}

        working([tree, total], concurrency=1)
        one = {"depth": 1, "below": (3, [3])}
        parents = tree.submit(2), tree.submit(1)
        assert [each.result(20) for each in parents] == [{"depth": 2, "below": (one, [3])}, one]
        assert parents[0].status().attempt == 1

    def test_futures_work_with_wait_as_completed_and_asyncio(self, bus, working):
        @bus.task
        async def double(n: int) -> int:
            return 2 * n

        async def main():
            return await double.submit(1), await asyncio.gather(*map(double.submit, (2, 3)))

        cancelled = double.submit(0)
        assert cancelled.cancel() and cancelled.status().state == "cancelled"
        assert futures.wait([cancelled], 0).done == {cancelled}
        working([double])
        done = futures.as_completed([double.submit(n) for n in range(20)], 20)
        assert sorted(each.result() for each in done) == list(range(0, 40, 2))
        assert asyncio.run(main()) == (2, [4, 6])

    @pytest.mark.parametrize("style", ["plain", "async"])
    def test_a_batch_is_a_list_in_and_out_and_a_bad_item_fails_alone(self, bus, working, style):
        sizes = []

        def invert(numbers: list[float]) -> list[float]:
            sizes.append(len(numbers))
            return [1 / n for n in numbers]

        async def invert_async(numbers: list[float]) -> list[float]:
            return invert(numbers)

        function = bus.task(batch=4, attempts=1)(invert if style == "plain" else invert_async)
        calls = [function.submit(n) for n in (1, 2, 4, 8, 1, 0, "text")]
        worker = working([function], concurrency=1)
        assert [each.result(20) for each in calls[:5]] == [1, 0.5, 0.25, 0.125, 1]
        assert calls[5].exception(20).exception == "ZeroDivisionError"
        assert "argument 'numbers'" in calls[6].exception(20).reason
        assert sizes == [4, 2, 1, 1]
        eventually(lambda: worker._info.running == 0 and not worker._running)


@pytest.mark.parametrize("style", ["plain", "async"])
def test_good_items_do_not_wait_while_a_bad_one_is_sought(bus, working, style):
    calls, may_go_on = [], threading.Event()

    def check(numbers: list[int]) -> list[int]:
        calls.append(numbers)
        if numbers[0] == 4:
            may_go_on.wait(20)
        if 7 in numbers:
            raise Permanent("bad")
        return numbers

    async def check_async(numbers: list[int]) -> list[int]:
        return await asyncio.to_thread(check, numbers)

    function = bus.task(batch=8)(check if style == "plain" else check_async)
    found = [
        function.options(timeout=1 if n == 5 else None, attempts=1).submit(n) for n in range(8)
    ]
    worker = working([function], concurrency=1)
    assert [each.result(20) for each in found[:4]] == [0, 1, 2, 3]
    assert found[5].exception(20)  # its time is up, so it is not tried again
    may_go_on.set()
    assert (found[4].result(20), found[6].result(20), found[7].exception(20).reason) == (
        4,
        6,
        "bad",
    )
    assert calls[1:] == [[0, 1, 2, 3], [4, 5, 6, 7], [4], [6, 7], [6], [7]]
    eventually(lambda: worker._info.running == 0 and not worker._running)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_that_a_batch_forks_answers_none_of_its_tasks(bus, working):
    @bus.task(batch=4)
    def pids(items: list[int]) -> list[int]:
        if len(items) == 4:
            if (child := os.fork()) == 0:
                raise SystemError("as a failed exec would")
            os.waitpid(child, 0)
        return [os.getpid()] * len(items)

    found = [pids.submit(n) for n in range(4)]
    working([pids], concurrency=1)
    assert {each.result(20) for each in found} == {os.getpid()}


def test_a_call_that_is_cancelled_as_it_runs_is_no_warning(bus, working, caplog):
    may_end = threading.Event()
    function = bus.task(kind="slow")(lambda: may_end.wait(20))
    worker, call = working([function]), function.submit()
    eventually(call.running)
    assert bus.cancel(call.id)
    may_end.set()
    eventually(lambda: not worker._running)
    assert caplog.messages == []


def test_a_batch_waits_for_its_items_with_idle_slots_beside_it(bus, working):
    @bus.task(batch=3, wait="5s")
    def count(items: list[int]) -> list[int]:
        return [len(items)] * len(items)

    working([count], concurrency=3)
    first = count.submit(1)
    eventually(first.running)
    assert [each.result(4) for each in (first, count.submit(2), count.submit(3))] == [3, 3, 3]


def test_a_batch_of_the_wrong_length_fails(bus, working):
    lose = bus.task(batch=2, kind="lose")(lambda items: items[1:])
    working([lose])
    assert "returned 0 results for a list of 1" in lose.submit(1).exception(20).reason


@pytest.mark.parametrize(
    ("payload", "why"),
    [
        ({}, "lacks its argument 'n'"),
        ({"m": 1}, "no argument 'm'"),
        ({"n": "1"}, "'n'"),
        (1, "dict"),
    ],
)
def test_bad_arguments_fail_at_once_by_name(bus, working, payload, why):
    @bus.task
    def square(n: int, unknowable: "Missing" = None):  # noqa: F821
        return n * n

    with pytest.raises(TypeError, match="square"):
        square.submit(m=1)
    working([square])
    future = bus.future(bus.submit("square", payload))
    assert why in future.exception(20).reason and future.status().attempt == 1


def test_bad_options_are_refused_where_they_are_written(bus):
    for options in {"attempts": 0}, {"atempts": 1}, {"wait": 1}, {"batch": 0}:
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            bus.task(**options)(lambda items: items)
    with pytest.raises(TypeError, match="decorate it"):
        Worker(bus, [print])


def test_a_future_shows_progress_and_cancels_a_running_task(bus, working):
    @bus.task
    async def slow():
        current_task().progress = 0.25
        await asyncio.sleep(60)

    working([slow], beat=0.05)
    future = slow.submit()
    eventually(lambda: future.progress == 0.25)
    assert future.running() and future.cancel()
    with pytest.raises(futures.CancelledError):
        future.result()


def test_a_parent_ends_as_its_children_do(bus, working):
    @bus.task(attempts=1)
    def child(n: int) -> float:
        return 1 / n

    @bus.task
    def parent(n: int, delay: float) -> list[TaskFuture[float]]:
        return [child.options(delay=delay).submit(n)]

    working([parent, child])
    assert parent.submit(2, 0).result(20) == [0.5]
    failed = parent.submit(0, 0)
    assert failed.exception(20).exception == "ZeroDivisionError"
    assert bus.retry(failed.id)
    with pytest.raises(TaskFailed):
        bus.result(failed.id, timeout=20)
    waiting = parent.submit(1, 3600)
    (late,) = eventually(lambda: waiting.status().after)
    assert waiting.cancel() and bus.status(late).state == "cancelled"


def test_a_task_cannot_be_its_own_result_or_wait_on_another_bus(bus, working):
    other = TaskBus(bus.board, name="other")
    working({"own": lambda t: bus.future(t.id), "far": lambda t: other.future(other.submit("k"))})
    for kind, why in ("own", "a cycle"), ("far", "another bus"):
        with pytest.raises(TaskFailed, match=why):
            bus.result(bus.submit(kind), timeout=20)


@pytest.mark.parametrize("durable", [True, False])
def test_a_waiting_parent_outlives_its_worker_and_a_reboot(bus, forked, tmp_path, durable):
    def defer_and_die():
        lease = bus.claim("w", ["parent"])
        lease.complete([bus.future(bus.submit("child", durable=durable))])
        os.kill(os.getpid(), signal.SIGKILL)

    TaskBus(bus.board, journal=tmp_path / "journal.db")
    parent = bus.submit("parent", attempts=1)
    forked(defer_and_die).join()
    assert bus.status(parent).state == "waiting"
    Blackboard.remove(bus.board.name)
    with Blackboard(bus.board.name) as rebooted:
        again = TaskBus(rebooted, journal=tmp_path / "journal.db")
        again.claim("w", ["child" if durable else "parent"]).complete(7 if durable else [7])
        assert again.result(parent, timeout=20) == [7]


def test_a_future_never_waits_for_a_task_that_has_gone(bus):
    with pytest.raises(UnknownTask):
        bus.future("nope")
    future = bus.future(bus.submit("k"))
    bus.board.delete(bus._keys.open_ + future.id)
    assert isinstance(future.exception(20), UnknownTask)
    assert bus.board.keys(bus._keys.awaited_ + "*") == []


def test_functions_are_handlers_of_a_configs_worker(board_name, tmp_path):
    (tmp_path / "jobs.py").write_text("""
import os, shoal
bus = shoal.TaskBus(shoal.Blackboard(os.environ["SHOAL_BOARD"]))

@bus.task(batch=3, wait=5)
def size(items: list[int]) -> list[int]:
    return [len(items)] * len(items)

@bus.task
def fan(n: int):
    return [size.submit(i) for i in range(n)]
""")
    config = '[worker.jobs]\nconcurrency = 1\nhandlers = { fan = "jobs:fan", size = "jobs:size" }'
    with Daemon(tmp_path, board_name, config), Blackboard(board_name) as board:
        bus = TaskBus(board)
        assert bus.result(bus.submit("fan", {"n": 6}), timeout=20) == [3] * 6


def test_a_subscriber_that_submits_does_not_wait_for_each_task(bus):
    @bus.task
    def look(n: int) -> None: ...

    token = bus.board.subscribe("seen", look.submit)
    for n in 1, 2:
        bus.board.set("seen", n)
        eventually(lambda n=n: len(bus.tasks()) == n)
    bus.board.unsubscribe(token)


@dataclass
class Doubled:
    n: int

    def __post_init__(self):
        self.n *= 2


def test_a_parent_has_its_childs_result_exactly_as_the_child_gave_it(bus):
    class Handle: ...

    def refuse(data):
        raise RuntimeError("not in this process")

    register_serializer(Handle, lambda _: 7, refuse)
    for result in [Doubled(1), np.arange(3), {Path("a")}], Handle():
        parent, child = bus.submit("parent"), bus.future(bus.submit("child"))
        bus.claim("w", ["parent"]).complete(child)
        bus.claim("w", ["child"]).complete(result)
        eventually(lambda parent=parent: bus.status(parent).state == "done")
        assert bus._store.results.find(parent).result == encode(result)


def test_a_future_of_a_vanished_task_outlasts_an_error_of_the_board(bus, monkeypatch):
    faults = [ConnectionError("away")]

    def stop_awaiting(task_id, awaiters):
        if faults:
            raise faults.pop()

    monkeypatch.setattr("shoal.tasks._future.RETRY_SECONDS", 0)
    monkeypatch.setattr(bus._store.results, "stop_awaiting", stop_awaiting)
    future = bus.future(bus.submit("k"))
    bus.board.delete(bus._keys.open_ + future.id)
    assert isinstance(future.exception(10), UnknownTask) and not faults
