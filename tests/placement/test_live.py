import json
import os
import signal
import threading
import time

import pytest

from shoal import TaskBus, Worker
from shoal.placement import live_policy
from shoal.placement._patches import SwarmMap, place
from shoal.placement._roles import Roles
from shoal.placement.live import key
from shoal.placement.steering import Steering
from shoal.swarm import Foraging, Swarm
from shoal.tasks.record import TaskRecord
from shoal.tasks.worker_info import WorkerInfo
from shoald.config.executor import ExecutorConfig, WorkerConfig
from shoald.executor._bus_provider import BusProvider
from shoald.pipeline.settings import ExecutorSettings
from tests.daemon.harness import Daemon, shoal
from tests.support import eventually

POOL = '[worker.pool]\nconcurrency = 3\nhandlers = { name = "builtins:repr" }\n'


def finish(bus, count, **options):
    for id in bus.submit_many([{"kind": "name", "durable": False, **options}] * count):
        bus.result(id, timeout=30)


def test_a_task_goes_to_the_worker_whose_agent_is_at_its_patch_and_the_agent_is_credited(board):
    bus, steering = TaskBus(board), Steering(board)
    x, y = place(("name", 0))
    workers = [
        Worker(bus, {"name": repr}, id=id, concurrency=1, dispatch=live_policy(bus, "swarm"))
        for id in "ab"
    ]
    threads = [threading.Thread(target=worker.run) for worker in workers]
    for thread in threads:
        thread.start()
    try:
        eventually(lambda: steering.slots() == 2)
        # From the far side of so large a world, a task takes minutes to come into sight.
        spots = [[(x + 0.5) % 1 * 5000, y * 5000], [x * 5000, y * 5000]]
        swarm = Swarm.from_arrays(spots, [[0, 0]] * 2, world=5000.0, radius=5.0)
        foraging = Foraging(swarm)
        steering.steer(swarm, foraging, time.monotonic())
        finish(bus, 10)
        assert {task.worker for task in bus.tasks()} == {"b"}
        eventually(lambda: len(board.history(key(bus, "earned"))) == 10)
        bus.submit("other")
        assert steering.steer(swarm, foraging, time.monotonic()) == 1
        assert foraging.completed.tolist() == [0, 10]
    finally:
        for worker, thread in zip(workers, threads, strict=True):
            worker.stop()
            thread.join()


def test_real_workers_teach_the_swarm_what_a_switch_costs_and_are_told(board):
    bus, steering, swarm = TaskBus(board), Steering(board), Swarm(2)
    foraging, loaded, finishing = Foraging(swarm), [None], threading.Event()

    def infer(task):
        if loaded[0] != task.payload:
            time.sleep(0.05)  # the cost of loading it
        loaded[0] = task.payload

    def published():
        steering.steer(swarm, foraging, time.monotonic())
        return Roles.unpack(board.get(key(bus, "chart"))["roles"])

    policy = live_policy(bus, "swarm")
    workers = [
        Worker(bus, {"name": infer}, concurrency=1, dispatch=policy),
        Worker(bus, {"long": lambda _: finishing.wait(30)}, concurrency=1),
    ]
    threads = [threading.Thread(target=worker.run) for worker in workers]
    for thread in threads:
        thread.start()
    try:
        bus.submit("long", affinity="busy")
        for model in "aabb" * 5:
            finish(bus, 1, affinity=model, payload=model)
        eventually(lambda: len(board.history(key(bus, "earned"))) == 20)
        eventually(lambda: published().by_affinity.keys() == {"b", "busy"})
        roles = published()
        assert 0.02 < roles.switch < 0.5
        finish(bus, 1, affinity="c", payload="c")
        assert policy.roles == roles
    finally:
        finishing.set()
        for worker, thread in zip(workers, threads, strict=True):
            worker.stop()
            thread.join()


def test_a_chart_and_rewards_of_format_1_are_read(board):
    bus, steering, swarm = TaskBus(board), Steering(board), Swarm(1)
    policy = live_policy(bus, "swarm")
    board.set(key(bus, "chart"), vars(SwarmMap(radius=0.25)) | {"format": 1})
    board.set(key(bus, "earned"), ["w", 0, 1.0])
    policy.choose([], 0.0)
    assert (policy.swarm_map.radius, policy.roles) == (0.25, Roles())
    assert steering.steer(swarm, Foraging(swarm), 0.0) == 0


def test_the_daemon_places_by_swarm_and_goes_on_without_the_swarm_process(tmp_path, board_name):
    with Daemon(tmp_path, board_name, '[executor]\ndispatch = "swarm"\n' + POOL) as daemon:
        board, bus = daemon.board, TaskBus(daemon.board)

        def places():
            agents = board.get(key(bus, "chart"), {}).get("agents", {})
            return [spot for slots in agents.values() for spot in slots]

        eventually(lambda: len(places()) == 3)
        finish(bus, 20)
        eventually(lambda: board.get("shoal.swarm.metrics", {}).get("completions"))

        # With the supervisor paused, the swarm process stays dead.
        pid = daemon.pid("swarm")
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            os.kill(pid, signal.SIGKILL)
            eventually(lambda: "shoal.swarm.metrics" not in board)
            last = places()
            finish(bus, 20)
            finish(bus, 5, affinity="model")
            assert places() == last
        finally:
            daemon.process.send_signal(signal.SIGCONT)
        eventually(lambda: len(places()) == 3 and places() != last)


@pytest.mark.parametrize("shadow", [None, "fifo"])
def test_the_daemons_scored_waits_as_long_as_it_is_told(board, shadow):
    executor = ExecutorConfig(dispatch="scored", shadow=shadow, affinity_wait=3.0)
    provider = BusProvider(None, ExecutorSettings(executor, {}))
    policy = provider.dispatch(TaskBus(board), WorkerConfig(handlers={"k": "builtins:id"}))
    policy.add(TaskRecord("t", "k", affinity="a"))
    cold = [WorkerInfo("w", ["k"], affinity="b")]
    assert (bool(policy.choose(cold, 2.9)), bool(policy.choose(cold, 3.0))) == (False, True)


def test_a_shadow_in_the_daemon_accounts_for_every_task(tmp_path, board_name):
    pool = (
        '[worker.pool]\nconcurrency = 1\nhandlers = { poor = "builtins:id", rich = "builtins:id" }'
    )
    with Daemon(tmp_path, board_name, '[executor]\nshadow = "swarm"\n' + pool) as daemon:
        bus = TaskBus(daemon.board)
        # The swarm prefers reward, where fifo keeps to the order of arrival.
        ids = bus.submit_many([{"kind": "poor"}] * 6 + [{"kind": "rich", "reward": 5}] * 6)
        eventually(
            lambda: sum(daemon.board.get(key(bus, "shadow"), {}).get("verdicts", {}).values()) == 12
        )
        report = json.loads(shoal("shadow", "--board", board_name, "--json").stdout)
        assert (report["live"], report["shadow"]) == ("fifo", "swarm")
        assert sorted(ids, key=lambda id: bus.status(id).started) == ids
    assert (report["verdicts"]["other task"], report["verdicts"]["same"]) == (6, 6)
    assert [(d["task"], d["shadow_task"]) for d in report["differences"]] == [
        (id, ids[6]) for id in ids[:6]
    ]
