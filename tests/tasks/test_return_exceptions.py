"""A fan-out that keeps its good results when some children fail."""

import pytest

from shoal import Blackboard, DeadlinePassed, Permanent, TaskBus, TaskFailed, TaskFuture
from shoal.board import to_json
from shoal.tasks._gather import keeping_failures


@pytest.mark.parametrize("style", ["plain", "async", "batch"])
def test_a_failed_child_leaves_its_failure_and_its_siblings_run(bus, working, style):
    @bus.task
    def size(name: str) -> int:
        if name == "bad":
            raise Permanent("not an image")
        return len(name)

    def plain(names: list[str]) -> list[TaskFuture[int]]:
        return [*map(size.submit, names), size.options(deadline="0s").submit("late")]

    async def coroutine(names: list[str]) -> list[TaskFuture[int]]:
        return plain(names)

    def batch(jobs: list[list[str]]) -> list[list[TaskFuture[int]]]:
        return [plain(names) for names in jobs]

    function = {"plain": plain, "async": coroutine, "batch": batch}[style]
    folder = bus.task(return_exceptions=True, batch=2 if style == "batch" else None)(function)
    working([folder, size], concurrency=1)
    bad, *good, late = folder.submit(["bad", "a", "bb"]).result(20)
    assert good == [1, 2] and type(bad) is TaskFailed and type(late) is DeadlinePassed
    assert "not an image" in bus.status(bad.task_id).traceback
    shown = to_json(bad)
    assert (shown["type"], shown["data"]["reason"]) == ("shoal.TaskFailed", "not an image")


def fan_out(bus):
    """A parent that waits for "b", and whose child "a" has failed."""
    bus.submit("parent", id="parent")
    children = [bus.future(bus.submit(name, id=name)) for name in "ab"]
    bus.claim("w", ["parent"]).complete(keeping_failures(children))
    bus.claim("w", ["a"]).fail("bad", permanent=True)
    assert bus.status("parent").state == "waiting"


def test_the_wait_outlives_a_reboot(board, tmp_path):
    fan_out(TaskBus(board, journal=tmp_path / "journal.db"))
    Blackboard.remove(board.name)
    with Blackboard(board.name) as rebooted:
        bus = TaskBus(rebooted, journal=tmp_path / "journal.db")
        bus.claim("w", ["b"]).complete(7)
        failure, result = bus.result("parent", timeout=20)
        assert (failure.task_id, failure.reason, result) == ("a", "bad", 7)


def test_a_child_that_runs_afresh_is_waited_for_again(bus):
    fan_out(bus)
    assert bus.retry("a")
    bus.claim("w", ["b"]).complete(2)
    assert bus.status("parent").state == "waiting"
    bus.claim("w", ["a"]).complete(1)
    assert bus.result("parent", timeout=5) == [1, 2]


def test_children_that_ended_and_were_forgotten_keep_their_places(bus):
    failed, cancelled = (bus.future(bus.submit(name)) for name in "ab")
    bus.claim("w", ["a"]).fail("bad", permanent=True)
    assert failed.exception(20) and cancelled.cancel()
    assert bus.forget(failed.id) and bus.forget(cancelled.id)
    parent = bus.submit("parent")
    bus.claim("w", ["parent"]).complete(keeping_failures([failed, cancelled]))
    assert [each.state for each in bus.result(parent, timeout=20)] == ["failed", "cancelled"]
