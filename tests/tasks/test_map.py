"""`map`, and exceptions that a function declares `permanent`."""

import asyncio
import concurrent.futures as futures
import itertools
import threading
from dataclasses import dataclass

import pytest

from shoal import BusFull, Retry, TaskFailed, TaskFutures, current_task
from shoal.tasks.task import InvalidTask


@dataclass
class Size:
    width: int


@pytest.fixture
def board(open_either):
    return open_either()


def states(bus, calls):
    return [bus.status(each.id).state for each in calls]


def awaited(calls):
    async def main():
        return await calls

    return asyncio.run(main())


WAYS = pytest.mark.parametrize("results", [lambda calls: calls.result(20), awaited])


@WAYS
def test_results_come_in_order_and_with_their_types(bus, working, results):
    @bus.task
    def scale(width: int, by: int, plus: int = 0) -> Size:
        return Size(width * by + plus)

    @bus.task(batch=4)
    def widths(sizes: list[Size]) -> list[int]:
        return [size.width for size in sizes]

    working([scale, widths], concurrency=3)
    assert results(scale.map(range(9), [2] * 9, plus=1)) == [Size(2 * n + 1) for n in range(9)]
    assert results(widths.map(map(Size, range(9)))) == list(range(9))
    assert results(widths.map([])) == []
    assert {each.result() for each in futures.as_completed(widths.map([Size(7)]), 20)} == {7}


def test_all_are_accepted_or_none(bus):
    @bus.task(max_tasks=5)
    def echo(value):
        return value

    first = echo.map(range(3))
    with pytest.raises(BusFull, match=r"3 unfinished tasks.*so 3 more do not fit"):
        echo.map(range(3))
    with pytest.raises(TypeError):
        echo.map([1, object()])
    with pytest.raises(ValueError, match="shorter"):
        echo.map([1], [])
    with pytest.raises(ValueError, match="10,000 items at most"):
        echo.map(itertools.count())
    with pytest.raises(InvalidTask, match="one id"):
        echo.options(id="same").map([1, 2])
    assert {task.id for task in bus.tasks()} == {each.id for each in first}
    assert not bus.board.keys(bus._keys.awaited_ + "*")[3:]
    assert len(echo.map(range(2))) == 2


@WAYS
def test_a_failure_is_raised_at_once_and_cancels_the_rest(bus, working, results):
    release = threading.Event()

    @bus.task(attempts=1)
    def invert(number):
        return 1 / number if not number else release.wait(20)

    working([invert], concurrency=2)
    calls = invert.map([1, 0, 2, 3])
    try:
        with pytest.raises(TaskFailed, match="ZeroDivisionError"):
            results(calls)
        assert states(bus, calls) == ["cancelled", "failed", "cancelled", "cancelled"]
        with pytest.raises(TaskFailed, match="ZeroDivisionError"):
            results(calls)
    finally:
        release.set()


def test_a_timeout_leaves_them_and_a_cancelled_coroutine_does_not(bus):
    calls = bus.task(kind="nobody")(lambda value: value).map([1, 2])
    with pytest.raises(TimeoutError, match=r"2 \(of 2\)"):
        calls.result(0.01)
    assert states(bus, calls) == ["ready", "ready"]
    with pytest.raises(TimeoutError):
        awaited(asyncio.wait_for(calls, 0.01))
    assert states(bus, calls) == ["cancelled", "cancelled"]


def test_a_task_may_return_it_and_its_children_run_once(bus, working, no_backoff):
    runs = []

    @bus.task
    def size(width: int) -> Size:
        runs.append(width)
        return Size(width)

    @bus.task
    def sizes(widths: list[int]) -> dict[str, TaskFutures[Size]]:
        calls = {"some": size.map(widths), "none": size.map([])}
        if current_task().attempt == 1:
            raise OSError
        return calls

    @bus.task
    def no_sizes():
        return size.map([])

    working([size, sizes, no_sizes])
    assert sizes.submit([1, 2, 1]).result(20) == {"some": [Size(1), Size(2), Size(1)], "none": []}
    assert sorted(runs) == [1, 1, 2]
    assert no_sizes.submit().result(20) == []


def test_a_task_too_submits_all_or_none(bus, working, no_backoff):
    runs = []

    @bus.task(max_tasks=3)
    def child(number):
        runs.append(number)

    @bus.task(attempts=2)
    def parent(count):
        calls = child.map(range(count))
        if current_task().attempt == 1:
            raise OSError  # and its second attempt needs no room for the same children
        return calls

    working([parent, child])
    assert "4 more do not fit" in parent.submit(4).exception(20).reason
    assert runs == [] and [task.kind for task in bus.tasks()] == ["parent"]
    assert parent.submit(3).result(20) == [None] * 3


def test_a_cancelled_one_ends_the_wait_for_all(bus):
    calls = bus.task(kind="nobody")(lambda value: value).map([1, 2])
    calls[1].cancel()
    with pytest.raises(futures.CancelledError):
        calls.result(20)
    assert states(bus, calls) == ["cancelled", "cancelled"]


def test_the_search_for_bad_items_passes_over_those_that_are_cancelled(bus, working):
    sizes = []

    @bus.task(batch=33, permanent=ValueError)
    def check(items: list[int]) -> list[int]:
        sizes.append(len(items))
        if len(items) == 1:
            bad.cancel()
        if any(items):
            raise ValueError
        return items

    bad, good = check.map([1] * 32), check.submit(0)
    working([check])
    assert good.result(20) == 0
    assert sizes == [33, 16, 8, 4, 2, 1, 1]


def plain(text):
    return int(text)


async def coroutine(text):
    return int(text)


def wrapper(text):
    return coroutine(text)


def raising(texts):
    return [int(text) for text in texts]


def returning(texts):
    return [int(text) if text.isdigit() else ValueError(f"invalid {text}") for text in texts]


@pytest.mark.parametrize(
    ("function", "batch"),
    [(plain, None), (coroutine, None), (wrapper, None), (raising, 4), (returning, 4)],
)
def test_a_declared_exception_is_permanent_and_keeps_its_name(bus, working, function, batch):
    parse = bus.task(function, batch=batch, permanent=(KeyError, ValueError), attempts=5)
    good, bad = parse.map(["1", "x"])
    working([parse])
    failure = bad.exception(20)
    assert (failure.permanent, failure.exception) == (True, "ValueError")
    assert failure.reason.startswith("ValueError: invalid")
    assert "DeclaredPermanent" not in failure.traceback
    assert (good.result(20), bus.status(bad.id).attempt) == (1, 1)


def test_other_exceptions_and_retry_are_tried_again(bus, working, no_backoff):
    errors = [OSError(), Retry(0)]

    @bus.task(permanent=ValueError)
    def flaky():
        raise errors.pop(0)

    @bus.task(permanent=Exception)
    def polling():
        if errors:
            raise errors.pop(0)

    working([flaky, polling])
    assert flaky.options(attempts=1).submit().exception(20).permanent is False
    assert polling.submit().result(20) is None
    with pytest.raises(TypeError, match="classes of exceptions"):
        bus.task(permanent=True)(plain)
