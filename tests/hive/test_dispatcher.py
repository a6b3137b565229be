"""On Redis a task wakes one worker, and is not stranded if that one fails it."""

import asyncio
import os
import signal
import threading
import time
from contextlib import ExitStack

import pytest

from shoal import TaskBus, TaskFailed, Worker
from shoal.tasks.dispatch import Fifo
from shoal.tasks.fleet import _asks
from shoal.tasks.fleet._asks import Ask, Offer
from shoal.tasks.fleet._matcher import Matcher
from shoal.tasks.fleet.dispatcher import DispatchedBusMonitor, Dispatcher
from shoal.tasks.worker_info import WorkerInfo
from tests.hive.servers import Redis, open_board
from tests.support import eventually

PATIENCE = 20


@pytest.fixture
def bus(hive):
    return TaskBus(hive)


def start_worker(stack, url, name, id, handlers=None, **options):
    bus = TaskBus(stack.enter_context(open_board(url, name)))
    worker = Worker(bus, handlers or {"job": lambda _: id}, id=id, **{"beat": 2.5} | options)
    (thread := threading.Thread(target=worker.run)).start()
    stack.callback(thread.join)
    stack.callback(worker.stop)
    eventually(lambda: id in [card.id for card in bus.cards()])
    return worker


@pytest.fixture
def start(server, hive):
    with ExitStack() as stack:
        yield lambda *args, **options: start_worker(stack, server.url, hive.name, *args, **options)


def run(bus, kind="job", **options):
    return bus.result(bus.submit(kind, **options), PATIENCE)


def test_a_task_takes_no_more_calls_with_many_workers_than_with_two():
    def calls_a_task(workers):
        with Redis() as server, open_board(server.url) as board, ExitStack() as stack:
            for number in range(workers):
                start_worker(stack, server.url, board.name, f"w{number}", concurrency=1, beat=30)
            bus = TaskBus(board)
            run(bus)
            server.client.config_resetstat()
            assert len({run(bus) for _ in range(48)}) >= workers // 2
            return server.client.info("commandstats")["cmdstat_fcall"]["calls"] / 48

    assert calls_a_task(16) <= 1.5 * calls_a_task(2)


def ask(id, number=1, wanted=1, **fields):
    return Ask(number, wanted, "fifo", WorkerInfo(id, ["job"], beat_every=1, **fields).pack(), [])


def offered(matcher, *asks):
    return {box: [t[0] for t in Offer(*o).tasks] for box, o in matcher.offers(list(asks), True)}


@pytest.mark.parametrize("first", ["is silent", "asks again", "withdraws"])
def test_an_offer_that_is_not_claimed_goes_to_another(bus, first):
    matcher = Matcher(bus, None)
    bus.submit("job", id="t")
    assert offered(matcher, ask("a"), ask("b")) == {"a": ["t"]}
    if first == "is silent":
        assert eventually(lambda: offered(matcher, ask("b"))) == {"b": ["t"]}
    else:
        assert offered(matcher, ask("a", 2, int(first == "asks again"))) == {"b": ["t"]}


def test_an_ask_that_crossed_with_its_offer_gets_no_second(bus, monkeypatch):
    monkeypatch.setattr(_asks, "SHORTEST_BEAT_SECONDS", 30.0)  # so that no offer runs out
    matcher = Matcher(bus, None)
    bus.submit_many([{"kind": "job", "id": id} for id in "tu"])
    assert offered(matcher, ask("a")) == {"a": ["t"]}
    assert offered(matcher, ask("a"), ask("b")) == {"b": ["u"]}


def test_a_backlog_is_shared_out_in_order(bus):
    matcher = Matcher(bus, None)
    bus.submit_many([{"kind": "job", "id": id, "priority": int(id == "w")} for id in "tuvw"])
    assert offered(matcher, ask("a", wanted=9), ask("b", wanted=9)) == {"a": [*"wt"], "b": [*"uv"]}


@pytest.mark.parametrize("dispatch", ["fifo", "scored"])
def test_a_task_goes_to_a_worker_that_can_and_will_take_it(bus, start, dispatch):
    start("other", {"paint": print}, dispatch=dispatch)
    start("small", dispatch=dispatch)
    start("choosy", resources={"gpu": 1}, accepts=lambda _: False, dispatch=dispatch)
    task = bus.submit("job", needs={"gpu": 1})
    eventually(lambda: bus.status(task).state == "stuck")
    start("large", resources={"gpu": 1}, dispatch=dispatch)
    assert bus.result(task, PATIENCE) == "large"


def test_delays_dependencies_deadlines_aliases_and_rates_hold(bus, start):
    start("w", {"job": lambda _: time.time()})
    first = bus.submit("job", delay=0.2)
    assert run(bus, after=[first]) >= bus.result(first) >= bus.status(first).submitted + 0.2
    with pytest.raises(TaskFailed, match="deadline"):
        run(bus, "unserved", deadline=time.time() + 0.05)
    bus.configure(aliases={"job": "new"}, rates={"new": 50})
    tasks = bus.submit_many([("new", n) for n in range(11)])
    times = [bus.result(task, PATIENCE) for task in tasks]
    assert max(times) - min(times) >= 0.15
    bus.configure(aliases={})
    assert run(bus)
    eventually(lambda: sum(each.done for each in bus._stats.by_kind().values()) == 14)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_tasks_go_on_without_the_process_that_dispatched_them(bus, start, fate):
    if (pid := os.fork()) == 0:
        try:
            Worker(TaskBus(bus.board), {"job": lambda _: "first"}, beat=2.5).run()
        finally:
            os._exit(0)
    try:
        assert run(bus) == "first"
        start("second")
        os.kill(pid, fate)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        assert run(bus) == "second"
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def test_a_dispatcher_that_stops_hands_over(bus, start):
    first = start("first", beat=30)
    assert run(bus) == "first"
    start("second", beat=30)
    first.stop()
    eventually(lambda: len(bus.cards()) == 1)
    assert bus.result(bus.submit("job"), 8) == "second"  # sooner than the lease would lapse


def test_tasks_wake_workers_again_after_the_server_is_emptied():
    with Redis() as server, open_board(server.url) as board, ExitStack() as stack:
        start_worker(stack, server.url, board.name, "w")
        bus = TaskBus(board)
        run(bus)
        server.client.flushall()
        assert run(bus) == "w"
        eventually(lambda: (board.contract(bus._keys.bell) or {}).get("history"))


def test_only_a_preferred_dispatcher_displaces_another(bus):
    stands = [Dispatcher(bus, 30, preferred=p).stand() for p in (False, False, True, True, False)]
    assert stands == [True, False, True, False, False]


def test_a_standby_learns_of_work_from_the_dispatcher(bus, start):
    start("w")
    run(bus)
    monitor, standby = DispatchedBusMonitor(TaskBus(bus.board)), WorkerInfo("s", ["paint"])
    assert not monitor.has_work_for(standby)
    bus.submit("paint")
    eventually(lambda: monitor.has_work_for(standby))
    assert not monitor._bus._claimer.view.records


def test_a_policy_of_ones_own_still_sees_every_task(bus, start):
    class Urgent(Fifo):
        def add(self, record):
            if record.priority:
                super().add(record)

    start("w", dispatch=Urgent())
    plain = bus.submit("job")
    assert run(bus, priority=1) == "w" and bus.status(plain).state == "ready"


def test_async_slots_fill_and_a_cancelled_serve_ends(bus):
    async def main():
        everyone = asyncio.Barrier(4)

        async def job(_):
            await everyone.wait()

        serving = asyncio.create_task(Worker(bus, {"job": job}, concurrency=4).serve())
        for task in bus.submit_many([("job", n) for n in range(4)]):
            await bus.aio.result(task, PATIENCE)
        serving.cancel()
        await asyncio.wait([serving])

    asyncio.run(main())
    assert bus.cards() == [] and bus._keys.dispatcher not in bus.board
