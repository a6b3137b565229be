"""How an async worker tells the bus of its handlers' endings."""

import asyncio
import logging
import threading

import pytest

from shoal import Permanent, TaskBus, Worker
from shoal.tasks import worker as worker_module
from shoal.tasks._lease import Lease
from tests.support import eventually
from tests.tasks.test_worker import results


@pytest.fixture
def bus(board, tmp_path):
    return TaskBus(board, journal=tmp_path / "journal.db")


async def echo(task):
    return task.payload


def test_durable_tasks_that_end_together_take_one_thread(bus, working):
    everyone = asyncio.Barrier(100)

    async def meet(task):
        return await everyone.wait()

    worker = working({"k": meet}, concurrency=100)
    assert sorted(results(bus, bus.submit_many([("k", None)] * 100))) == list(range(100))
    assert sum(each.name.startswith(worker.id) for each in threading.enumerate()) == 1


@pytest.mark.parametrize("durable", [True, False])
def test_a_report_that_fails_delays_no_other(bus, working, monkeypatch, durable):
    complete, failed = Lease.complete, threading.Event()

    def fail_for_one(lease, result=None):
        if lease.task.payload == "unlucky":
            failed.set()
            raise OSError("the disk is in trouble")
        complete(lease, result)

    monkeypatch.setattr(Lease, "complete", fail_for_one)
    monkeypatch.setattr(worker_module, "RETRY_SECONDS", 600)
    working({"k": echo})
    bus.submit("k", "unlucky", durable=durable)
    assert failed.wait(20)
    assert results(bus, [bus.submit("k", "next", durable=durable)]) == ["next"]


@pytest.mark.parametrize("durable", [True, False])
def test_a_report_that_fails_once_is_made_again(bus, working, monkeypatch, durable):
    complete, faults = Lease.complete, [OSError("the disk is in trouble")]

    def fail_once(lease, result=None):
        if faults:
            raise faults.pop()
        complete(lease, result)

    monkeypatch.setattr(Lease, "complete", fail_once)
    worker = working({"k": echo})
    task_id = bus.submit("k", "kept", durable=durable, attempts=1)
    assert results(bus, [task_id]) == ["kept"]
    eventually(lambda: not worker._running)
    assert worker._info.running == 0


def test_a_failure_that_is_slow_to_log_delays_no_result(bus, working, monkeypatch):
    logging_it, go = threading.Event(), threading.Event()

    async def fail(task):
        raise Permanent("no")

    def stall(*_, **__):
        logging_it.set()
        go.wait(60)

    monkeypatch.setattr(logging.getLogger("shoal.tasks"), "warning", stall)
    working({"k": echo, "bad": fail})
    bus.submit("bad")
    assert logging_it.wait(20)
    assert results(bus, [bus.submit("k", "next")]) == ["next"]
    go.set()


def test_a_result_that_awaits_the_journal_is_as_it_was_returned(bus):
    """And its handler counts as returned, or an executor would kill it as hung."""
    returned, go, reused = set(), asyncio.Event(), {}

    class Watched(Worker):
        def _handler_returned(self, running):
            returned.add(running.record.id)

    async def wait(task):
        await go.wait()
        reused["n"] = task.payload
        return reused

    async def main():
        worker = Watched(bus, {"k": wait}, concurrency=3)
        serving = asyncio.create_task(worker.serve())
        await asyncio.to_thread(eventually, lambda: len(worker._running) == 3)
        with bus._store.journal():
            go.set()
            await asyncio.to_thread(eventually, lambda: returned == set(ids))
        worker.stop()
        await serving

    ids = bus.submit_many([("k", n) for n in range(3)])
    asyncio.run(main())
    assert results(bus, ids) == [{"n": n} for n in range(3)]


def test_a_result_with_futures_in_it_is_as_it_was_returned(bus):
    returned, go, reused = [], asyncio.Event(), {}
    child = bus.future(bus.submit("child", "done"))

    async def wait(task):
        await go.wait()
        reused.update(n=task.payload, child=child)
        returned.append(task.id)
        return reused

    async def main():
        worker = Worker(bus, {"k": wait, "child": echo}, concurrency=4)
        serving = asyncio.create_task(worker.serve())
        await child
        await asyncio.to_thread(eventually, lambda: len(worker._running) == 3)
        with bus._store.journal():
            go.set()
            await asyncio.to_thread(eventually, lambda: len(returned) == 3)
        found = await asyncio.to_thread(results, bus, ids)
        worker.stop()
        await serving
        return found

    ids = bus.submit_many([("k", n) for n in range(3)])
    assert asyncio.run(main()) == [{"n": n, "child": "done"} for n in range(3)]
