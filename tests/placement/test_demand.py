import random

import pytest

from shoal.placement import _demand
from shoal.placement._demand import Demand
from shoal.placement._roles import Roles
from shoal.placement._swarm_dispatch import Run
from shoal.tasks.worker_info import WorkerInfo

PAIR = [WorkerInfo(name, ["k"], 1) for name in "vw"]


def taught(runs):
    """Each run is (affinity, seconds, cold), and one ends every second."""
    demand = Demand()
    demand.roles(PAIR, {})
    for now, run in enumerate(runs):
        demand.note(Run("w", 0, 1.0, *run), now)
    return demand


@pytest.mark.parametrize("switch", [0.0, 2.0])
def test_the_cost_of_a_switch_is_told_apart_from_a_rare_roles_slow_tasks(switch):
    draw, runs = random.Random(1), []
    for _ in range(1500):
        for affinity, seconds, cold_share in ("common", 1, 0.1), ("rare", 9, 0.9):
            cold = draw.random() < cold_share
            runs.append((affinity, seconds * draw.uniform(0.8, 1.2) + switch * cold, cold))
    roles = taught(runs).roles(PAIR, {})
    assert roles.switch == pytest.approx(switch, abs=0.15)
    assert roles.by_affinity["rare"].seconds == pytest.approx(9, rel=0.1)


def test_a_role_that_is_asked_for_more_has_more_need_of_its_slot_even_after_a_quiet_night():
    demand = taught([("hot", 1 + 2 * (n % 2), bool(n % 2)) for n in range(40)])
    demand.note(Run("v", 0, 1.0, "rare", 3.0, True), 40_000)
    roles = demand.roles(PAIR, {})
    assert roles.need("hot") > 2 * roles.need("rare") > roles.need("unheard of") == 0


def test_a_slot_counts_for_the_task_that_it_runs_or_else_for_its_last():
    demand, worker = Demand(), WorkerInfo("w", ["k"], 3)
    for slot, affinity in enumerate("aab"):
        demand.note(Run("w", slot, 1.0, affinity, 1.0), 0)

    def sizes(*running):
        roles = demand.roles([worker], {"w": running})
        assert Roles.unpack(roles.pack()) == roles
        return {affinity: role.slots for affinity, role in roles.by_affinity.items()}

    assert sizes() == sizes("b") == {"a": 2, "b": 1}
    assert sizes("c", "c", "a") == {"a": 1, "c": 2}


def test_tasks_that_take_no_time_and_endless_affinities_do_no_harm(monkeypatch):
    monkeypatch.setattr(_demand, "MOST_ROLES", 10)
    demand = taught([(str(n), 0.0, True) for n in range(100)])
    assert demand.roles(PAIR, {"v": ["0"]}).switch == 0
    assert len(demand._roles) == 10
