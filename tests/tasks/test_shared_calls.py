"""Calls that share a task, bounds on a kind, and the children of a fan-out."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from shoal import (
    BusFull,
    DeadlinePassed,
    InvalidTask,
    Permanent,
    Retry,
    TaskBus,
    TaskFailed,
    current_task,
)
from tests.support import eventually


@pytest.fixture
def board(open_either):
    return open_either()


def function_of(bus, **options):
    return bus.task(kind="echo", **options)(lambda value: value)


@pytest.fixture
def fronts(bus):
    """One function, as two processes have it."""
    return function_of(bus, id="a"), function_of(TaskBus(bus.board), id="a")


def answer(bus, result="done"):
    lease = bus.claim("w", ["echo"], timeout=20)
    lease.complete(result)
    return lease.task


@pytest.mark.parametrize("value", [1, bytes(5000)], ids=["small", "large"])
def test_a_task_is_cancelled_when_its_last_caller_leaves_and_can_run_afresh(bus, fronts, value):
    first, second = (front.submit(value) for front in fronts)
    assert first.cancel() and bus.status("a").state == "ready" and not second.done()
    assert second.cancel() and bus.status("a").state == "cancelled"
    assert bus.submit("echo", id="a") == "a" and bus.status("a").state == "cancelled"
    again = fronts[0].submit(value * 2)
    assert answer(bus).payload == {"value": value * 2} and again.result(20) == "done"
    assert fronts[1].submit(value).result(20) == "done" and not again.cancel()
    assert bus.board.keys(bus._keys.awaited_ + "*") == []


def test_a_hang_up_ends_only_its_own_wait(bus, fronts):
    async def hang_up(future):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(future, 0.01)

    async def main():
        shared = fronts[0].submit(1)
        patient = asyncio.ensure_future(shared)
        await asyncio.gather(hang_up(shared), hang_up(fronts[1].submit(1)))
        answer(bus)
        assert await patient == "done"
        await hang_up(bus.future(job := bus.submit("job")))
        await hang_up(alone := function_of(bus).submit(1))
        assert (bus.status(job).state, alone.status().state) == ("ready", "cancelled")

    asyncio.run(main())


def test_a_cancel_from_elsewhere_is_an_ordinary_failure(bus):
    async def main(cancel):
        future = function_of(bus).submit(1)
        asyncio.get_running_loop().call_soon(cancel, future)
        with pytest.raises(TaskFailed, match="cancelled"):
            await future

    asyncio.run(main(lambda future: bus.cancel(future.id)))
    asyncio.run(main(lambda future: future.cancel()))


@pytest.mark.parametrize("order", [1, -1], ids=["hasty first", "patient first"])
def test_each_caller_of_a_shared_task_has_its_own_deadline(bus, fronts, order):
    calls = fronts[0].options(deadline="0.1s"), fronts[1].options(deadline=time.time() + 60)
    hasty, patient = [call.submit(1) for call in calls[::order]][::order]
    assert isinstance(hasty.exception(20), DeadlinePassed)
    answer(bus)
    assert patient.result(20) == "done"


def test_a_failure_is_remembered_but_a_passed_deadline_is_not(bus, fronts):
    assert isinstance(fronts[0].options(deadline="0s").submit(1).exception(20), DeadlinePassed)
    fronts[1].submit(1)
    bus.claim("w", ["echo"], timeout=20).fail("bad", permanent=True)
    assert fronts[0].submit(1).exception(20).reason == "bad"
    with pytest.raises(InvalidTask, match='write "5s"'):
        fronts[0].options(deadline=5)


class BadImage(Permanent):
    pass


@pytest.mark.parametrize(
    ("outcome", "sticks"), [(MemoryError(), False), (object(), False), (BadImage(), True)]
)
def test_only_a_permanent_failure_is_served_again(bus, working, outcome, sticks):
    outcomes = [outcome, 1]

    @bus.task(id="a", attempts=1)
    def embed(image: bytes):
        if isinstance(result := outcomes.pop(0), Exception):
            raise result
        return result

    working([embed])
    assert embed.submit(b"").exception(20).permanent == sticks
    assert bool(embed.submit(b"").exception(20)) == sticks == bool(outcomes)
    assert embed.options(id="b").submit("text").exception(20).permanent


def test_a_shared_task_has_its_callers_highest_priority(bus, fronts):
    bus.submit("echo", priority=5)
    for priority in 0, 10, 1:
        fronts[0].options(priority=priority).submit(1)
    assert answer(bus).id == "a"


def test_a_bound_counts_one_kind_exactly_and_spares_a_call_that_adds_nothing(bus):
    def offer(n):
        try:
            return fronts[n % 4].options(id=str(n)).submit(n)
        except BusFull:
            return None

    fronts = [function_of(TaskBus(bus.board), max_tasks=5) for _ in range(4)]
    bus.submit_many([("job", n) for n in range(10)])
    with ThreadPoolExecutor(4) as threads:
        accepted = [future for future in threads.map(offer, range(20)) if future]
    assert len(accepted) == 5 and offer(int(accepted[0].id)) and not offer(20)
    assert fronts[0].options(max_tasks=6).submit("paid").cancel() and not offer(20)
    assert accepted[1].cancel() and offer(20)


@pytest.mark.usefixtures("no_backoff")
def test_a_retried_fan_out_repeats_no_child_and_is_not_refused_halfway(bus, working):
    bus, ran = TaskBus(bus.board, max_tasks=3), []

    @bus.task
    def child(n: int) -> int:
        ran.append(n)
        return n

    @bus.task
    def parent(numbers: list[int]):
        if current_task().attempt == 1:
            for n in numbers[:0:-1]:
                child.submit(n)
            raise OSError("halfway")
        return [child.submit(n) for n in numbers]

    working([parent, child], concurrency=1)
    numbers = [1, 2, 2, 3, 4, 5]
    for run in 1, 2:
        assert parent.options(id="job").submit(numbers).result(20) == numbers
        assert sorted(ran) == sorted(numbers * run) and bus.forget("job")


@pytest.mark.parametrize("is_async", [False, True])
def test_a_function_that_polls_through_children_gets_a_fresh_answer(bus, working, is_async):
    readings = iter(range(100))
    read = bus.task(kind="read")(lambda: next(readings))
    judge = bus.task(kind="judge")(lambda: max(current_task().inputs.values()) >= 2)

    def poll():
        if not judge.options(after=[read.submit()]).submit().result(20):
            raise Retry(0)

    async def poll_async():
        if not await judge.options(after=[read.submit()]).submit():
            raise Retry(0)

    parent = bus.task(poll_async if is_async else poll)
    working([parent, read, judge], concurrency=2)
    parent.submit().result(20)
    assert next(readings) == 3


def test_a_retry_keeps_the_children_whose_results_were_not_asked_for(bus, working):
    ran = []
    child = bus.task(kind="child")(lambda n: ran.append(n) or n)

    @bus.task
    def one_at_a_time():
        futures = []
        for n in range(3):
            futures.append(child.submit(n))
            if not futures[-1].done():
                raise Retry(0.01)
        return [future.result() for future in futures]

    working([one_at_a_time, child], concurrency=1)
    assert one_at_a_time.submit().result(20) == ran == [0, 1, 2]


@pytest.mark.usefixtures("no_backoff")
def test_the_futures_of_a_failed_attempt_keep_no_child_from_being_cancelled(bus, working):
    @bus.task
    def parent():
        child = function_of(bus).submit(1)
        if current_task().attempt == 1:
            raise OSError("halfway")
        return child

    working([parent])
    job = parent.submit()
    child = job.children(20)
    assert job.cancel() and child.exception(5).state == "cancelled"


def test_a_shared_id_whose_result_was_dropped_runs_afresh(bus, fronts):
    bus.submit("echo", id="a")
    answer(bus, bytes(5000))
    assert bus._store.evictor.evict_some()
    again = fronts[0].submit(1)
    assert not again.done() and answer(bus) and again.result(20) == "done"


def test_a_call_that_shares_the_task_that_reached_the_bound_is_not_refused(bus, monkeypatch):
    def lock_after_another_call(key):
        bus.submit("echo", id="a")
        return write_lock(key)

    write_lock = bus.board.write_lock
    monkeypatch.setattr(bus.board, "write_lock", lock_after_another_call)
    future = function_of(bus, id="a", max_tasks=1).submit(1)
    assert answer(bus) and future.result(20) == "done"


def test_a_failed_fan_out_names_the_child_and_cancels_what_nobody_wants(bus, working):
    echo = function_of(bus)

    @bus.task
    def folder():
        shared = echo.options(id="shared").submit(0)
        return {name: echo.submit(name) for name in ("good", "bad", "late")} | {"shared": shared}

    working([folder])
    job = folder.submit()
    children = TaskBus(bus.board).future(job.id).children(20)
    wanted = echo.options(id="shared").submit(0)
    leases = {
        each.task.payload["value"]: each for each in iter(lambda: bus.claim("w", ["echo"]), None)
    }
    leases["good"].complete(1)
    assert next(as_completed(children.values(), 20)) is children["good"]
    leases["bad"].fail(Permanent("not an image"), permanent=True)
    reason = job.exception(20).reason
    assert reason == f"its child['bad'] (echo, task {children['bad'].id}) failed: not an image"
    assert job.exception(20).message == "not an image"
    assert children["late"].exception(20).state == "cancelled" and wanted.running()
    assert job.children(0)["good"].result(20) == 1

    assert bus.retry(job.id)
    leases[0].complete(0)
    assert {answer(bus, 2).payload["value"] for _ in range(2)} == {"bad", "late"}
    assert bus.result(job.id, timeout=20) == {"good": 1, "bad": 2, "late": 2, "shared": 0}


def test_the_children_of_a_parent_that_was_cancelled_as_it_ran_are_cancelled(bus, working):
    children = []

    @bus.task
    def parent():
        bus.cancel(current_task().id)
        children.append(function_of(bus).submit(1))
        return children

    working([parent])
    with pytest.raises(TaskFailed):
        parent.submit().children(20)
    assert eventually(lambda: children)[0].exception(20).state == "cancelled"


def test_a_function_that_is_called_in_place_can_set_its_progress(bus):
    @bus.task
    def halfway() -> str:
        current_task().progress = 0.5
        return current_task().id

    assert halfway() == ""
