import asyncio
import math
import os
import signal
import sys
import threading
import time
from collections import Counter

import pytest

from shoal import Permanent, Retry, TaskBus, TaskFailed, Worker
from shoal.tasks.fleet.trials import recent_payloads, trial
from tests.support import eventually
from tests.tasks.test_bus import alerts, claim


def plain(function):
    return function


def coroutine(function):
    async def handler(task):
        return function(task)

    return handler


either = pytest.mark.parametrize("style", [plain, coroutine])


def results(bus, ids):
    return [bus.result(task_id, timeout=20) for task_id in ids]


def card(bus, worker):
    return next(card for card in bus.workers() if card["id"] == worker.id)


@either
def test_a_worker_runs_its_handlers(bus, working, style):
    working({"double": style(lambda task: task.payload * 2), "echo": lambda task: task.payload})
    assert results(bus, bus.submit_many([("double", 2), ("echo", "x")])) == [4, "x"]


@either
@pytest.mark.parametrize(
    ("handler", "attempt", "why"),
    [
        (lambda task: 1 / 0, 3, "ZeroDivisionError: division by zero"),
        (lambda task: sys.exit(4), 3, "SystemExit: 4"),
        (lambda task: object(), 1, "its result cannot be stored"),
    ],
)
def test_a_failing_handler_ends_its_task(bus, working, no_backoff, style, handler, attempt, why):
    working({"k": style(handler)})
    task_id = bus.submit("k")
    with pytest.raises(TaskFailed, match=why):
        bus.result(task_id, timeout=20)
    assert bus.status(task_id).attempt == attempt


@either
def test_retry_uses_no_attempt_and_permanent_uses_them_all(bus, working, style):
    seen = []

    def handler(task):
        seen.append(task.attempt)
        raise Retry(after=0.01) if len(seen) < 5 else Permanent("hopeless")

    working({"k": style(handler)})
    with pytest.raises(TaskFailed, match="failed: hopeless"):
        bus.result(bus.submit("k"), timeout=20)
    assert seen == [1] * 5


def test_a_task_five_times_as_long_as_its_lease_runs_once(bus, working):
    for style in plain, coroutine:  # which blocks its event loop
        working({style.__name__: style(lambda task: time.sleep(3) or task.attempt)}, lease=0.6)
    assert results(bus, bus.submit_many([("plain", None), ("coroutine", None)])) == [1, 1]


def test_a_worker_paused_past_its_lease_has_its_result_refused(bus, forked):
    def handler(task):
        if task.payload:
            signal.raise_signal(signal.SIGSTOP)  # at this thread, which kill() may let run on
        return "stale"

    task_id = bus.submit("k", "pause")
    worker = forked(
        lambda: Worker(TaskBus(bus.board), {"k": handler}, concurrency=1, lease=1).run()
    )
    os.waitpid(worker.pid, os.WUNTRACED)
    lease = claim(bus)
    os.kill(worker.pid, signal.SIGCONT)
    assert results(bus, [bus.submit("k")]) == ["stale"]  # so it has tried to report the first
    lease.complete("fresh")
    assert bus.result(task_id) == "fresh"


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"lease": 30, "renew": 11}, "every 10 s or sooner"),
        ({"concurrency": 0}, "concurrency"),
        ({"weight": 0}, "weight"),
        ({"dispatch": "best"}, "dispatch"),
        ({"quota": {"disk": 1}}, "quota"),
        ({"quota": "learn"}, "learned"),
        ({"resources": {"gpu": -1}}, "resources"),
    ],
)
def test_a_bad_field_is_refused(bus, fields, why):
    with pytest.raises(ValueError, match=why):
        Worker(bus, {"k": print}, **fields)


def test_concurrency_caps_running_tasks_and_the_card_shows_progress(bus, working):
    go = threading.Event()

    def handler(task):
        task.progress = 0.5
        go.wait(20)

    worker = working({"k": handler}, concurrency=3, beat=0.5)
    ids = bus.submit_many([("k", n) for n in range(5)])
    eventually(lambda: card(bus, worker)["progress"] == dict.fromkeys(ids[:3], 0.5))
    assert card(bus, worker)["load"] == 1
    assert bus.counts() == {"k": {"running": 3, "ready": 2}}
    worker.stop()
    go.set()
    eventually(lambda: bus.workers() == [])
    assert Counter(status.state for status in bus.tasks()) == {"done": 3, "ready": 2}


def test_an_async_worker_fills_300_slots(bus, working):
    everyone = asyncio.Barrier(300)

    async def meet(task):
        return await everyone.wait()

    working({"k": meet}, concurrency=300)
    assert sorted(results(bus, bus.submit_many([("k", None)] * 300))) == list(range(300))


@pytest.mark.parametrize("how", ["cancel", "timeout"])
def test_a_revoked_lease_cancels_the_coroutine(bus, working, how):
    began, cancelled = threading.Event(), threading.Event()

    async def hang(task):
        try:
            began.set()
            await asyncio.sleep(task.payload)
        except asyncio.CancelledError:
            cancelled.set()
            raise

    working({"k": hang}, concurrency=1)
    task_id = bus.submit("k", 100, attempts=1, timeout=0.2 if how == "timeout" else None)
    assert began.wait(20)
    if how == "cancel":
        bus.cancel(task_id)
    assert cancelled.wait(20)
    assert results(bus, [bus.submit("k", 0)]) == [None]


def test_cancelling_serve_hands_its_tasks_back(bus):
    async def main():
        began = asyncio.Event()

        async def hang(task):
            began.set()
            await asyncio.sleep(100)

        serving = asyncio.create_task(Worker(bus, {"k": hang}).serve())
        await began.wait()
        serving.cancel()
        await asyncio.wait([serving])

    task_id = bus.submit("k", attempts=1)
    asyncio.run(main())
    assert (bus.status(task_id).state, bus.status(task_id).attempt) == ("ready", 0)


def test_ctrl_c_lets_running_tasks_finish(bus, forked):
    def interrupted():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        handler = lambda task: os.kill(os.getpid(), signal.SIGINT) or time.sleep(0.2) or "done"  # noqa: E731
        with pytest.raises(KeyboardInterrupt):
            Worker(TaskBus(bus.board), {"k": handler}).run()

    task_id = bus.submit("k")
    worker = forked(interrupted)
    worker.join(20)
    assert (worker.exitcode, bus.result(task_id, timeout=0)) == (0, "done")


def test_a_silent_worker_is_suspect_and_then_removed(bus, forked):
    worker = forked(lambda: Worker(TaskBus(bus.board), {"k": print}, beat=0.3).run())
    eventually(bus.workers)
    os.kill(worker.pid, signal.SIGSTOP)
    eventually(lambda: [card["state"] for card in bus.workers()] == ["suspect"])
    eventually(lambda: bus.workers() == [])


def test_needs_find_the_worker_that_has_them(bus, working):
    working({"k": lambda task: "small"})
    task_id = bus.submit("k", needs={"gpu": 1})
    assert results(bus, [bus.submit("k", needs={"cpu": 1})]) == ["small"]
    working({"k": lambda task: "large"}, resources={"gpu": 2})
    assert results(bus, [task_id]) == ["large"]


def test_refusals_pass_tasks_on_and_cut_the_weight(bus, working):
    picky = working({"k": print}, accepts=lambda task: False, weight=2, beat=0.5)
    ids = bus.submit_many([{"kind": "k", "attempts": 1}] * 3)
    eventually(lambda: card(bus, picky)["weight"] == 1.6)
    eventually(lambda: "refused it" in "".join(alerts(bus)))
    working({"k": lambda task: task.attempt})
    assert results(bus, ids) == [1, 1, 1]


@pytest.fixture
def patient(monkeypatch):
    """On a loaded machine a winner may be slow to wake, and would lose its task."""
    monkeypatch.setattr("shoal.tasks.fleet.scoring.Scored.patience", 5.0)


def in_turn(bus, **options):
    result = bus.result(bus.submit("k", **options), timeout=20)
    eventually(lambda: not any(card["running"] for card in bus.workers()))
    return result


def test_scored_workers_share_by_weight_and_keep_an_affinity(bus, working, patient):
    for name, weight in ("light", 1), ("heavy", 3):
        working({"k": lambda task, name=name: name}, dispatch="scored", weight=weight)
    assert 5 <= Counter(in_turn(bus) for _ in range(40))["light"] <= 15
    assert len({in_turn(bus, affinity="x") for _ in range(10)}) == 1


def test_a_paused_winner_does_not_hold_up_a_scored_task(bus, working, forked):
    fields = {"dispatch": "scored", "weight": 100, "id": "a"}
    paused = forked(lambda: Worker(TaskBus(bus.board), {"k": print}, **fields).run())
    eventually(bus.workers)
    os.kill(paused.pid, signal.SIGSTOP)
    working({"k": lambda task: "awake"}, dispatch="scored", id="b")
    assert [bus.result(bus.submit("k"), timeout=10) for _ in range(3)] == ["awake"] * 3


def test_a_trial_finds_the_odd_worker_and_dispatch_avoids_it(bus, working, patient):
    for name, factor in ("a", 2), ("b", 2), ("odd", 3):
        handlers = {"k": lambda task, factor=factor: task.payload * factor}
        working(handlers, id=name, dispatch="scored", beat=0.5)
    results(bus, bus.submit_many([("k", 1), ("k", 2)]))
    profiles = trial(bus, "k", recent_payloads(bus, "k", 5))
    assert {name: p.quality for name, p in profiles.items()} == {"a": 1, "b": 1, "odd": 0.5}
    assert all(p.runs == 2 and p.seconds > 0 and p.cost > 0 for p in profiles.values())
    eventually(lambda: bus.workers()[2]["profiles"]["k"]["quality"] == 0.5)
    assert {in_turn(bus, payload=1) for _ in range(9)} == {2}


def test_a_sound_canary_gets_its_share(bus, working):
    bus.configure(canaries={"k": {"version": "2", "share": 0.2, "min_tasks": 10}})
    for version in "12":
        working({"k": lambda task, version=version: version}, version=version)
    versions = results(bus, bus.submit_many({"kind": "k", "id": str(n)} for n in range(300)))
    assert 40 <= versions.count("2") <= 80
    eventually(lambda: bus.canaries()["k"]["canary"]["runs"] == versions.count("2"))
    assert not bus.canaries()["k"]["rolled_back"]


def test_a_failing_canary_is_rolled_back_and_loses_no_task(bus, working, no_backoff):
    canaries = {"k": {"version": "2", "share": 0.5, "min_tasks": 10}}
    bus.configure(canaries=canaries)
    working({"k": lambda task: "stable"})
    working({"k": lambda task: 1 / 0}, version="2", concurrency=1)
    ids = bus.submit_many({"kind": "k", "id": str(n), "attempts": 2} for n in range(100))
    assert set(results(bus, ids)) == {"stable"}
    bus.configure(canaries=canaries)  # as a restarted daemon does
    assert bus.canaries()["k"]["rolled_back"]
    assert bus.canaries()["k"]["canary"]["errors"] == 10
    eventually(lambda: sum("rolled back" in alert for alert in alerts(bus)) == 1)


def test_past_its_quota_a_worker_takes_only_core_tasks(bus, working):
    worker = working({"k": lambda task: "ran"}, quota={"memory": 1000})
    assert card(bus, worker)["state"] == "over quota"
    ordinary = bus.submit("k")
    assert results(bus, [bus.submit("k", core=True)]) == ["ran"]
    assert bus.status(ordinary).attempt == 0


def test_cpu_time_counts_against_the_name_across_restarts(bus, working):
    def burn(task):
        until = time.thread_time() + 0.1
        while time.thread_time() < until:
            pass

    first = working({"k": burn}, id="w/0", quota={"cpu": 0.05}, beat=0.5)
    bus.submit("k", core=True)
    eventually(lambda: card(bus, first)["state"] == "over quota")
    assert card(bus, working({"k": burn}, id="w/1", quota={"cpu": 0.05}))["state"] == "over quota"


def test_an_on_demand_worker_returns_when_idle(bus):
    task_id = bus.submit("k")
    Worker(bus, {"k": lambda task: "ran"}, on_demand=True, idle=0.5).run()
    assert bus.result(task_id, timeout=0) == "ran"


def test_a_hurried_worker_leaves_tasks_to_a_rival_but_never_for_lower_ones(bus):
    def after_losing_a_race():
        view.sync()
        view.good_until = math.inf
        claim(rival)
        taken = bus._claimer.take(bus._callers.info("w", ["k"]), ["k"], 30.0, hurried=True)
        view.good_until = 0.0
        return taken.task.payload

    rival, view = TaskBus(bus.board), bus._claimer.view
    bus.submit_many(("k", number) for number in range(200))
    assert 16 < after_losing_a_race() <= 65
    eventually(lambda: view.sync() and len(view.ready) == 198)
    assert claim(bus).task.payload == 1
    bus.submit_many({"kind": "k", "payload": -number, "priority": 1} for number in range(1, 4))
    assert after_losing_a_race() == -2


def test_a_hurried_worker_does_not_take_a_task_whose_deadline_has_just_passed(bus):
    late = bus.submit("k", deadline=(deadline := time.time() + 0.2))
    bus.submit("k", "in time")
    bus._claimer.view.sync()
    bus._claimer.view.good_until = math.inf
    eventually(lambda: time.time() > deadline)
    taken = bus._claimer.take(bus._callers.info("w", ["k"]), ["k"], 30.0, hurried=True)
    assert (taken.task.payload, bus.status(late).state) == ("in time", "failed")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("status", [0, 3])
def test_a_forked_childs_exit_is_its_own(board, status):
    def fork(task):
        if (pid := os.fork()) == 0:
            sys.exit(status)
        worker.stop()
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    bus = TaskBus(board)
    task_id, worker = bus.submit("fork", attempts=1), Worker(bus, {"fork": fork}, concurrency=1)
    worker.run()
    assert bus.result(task_id, timeout=0) == status
