import math
from pathlib import Path

import pytest

from shoal import ShoalError
from shoal.placement import _simulated_swarm
from shoal.placement._simulated_swarm import SimulatedSwarm
from shoal.placement._simulator import baselines, simulate, simulate_plan
from shoal.placement._workload import SimulatedTask, SimulatedWorkers, poisson_tasks
from shoal.placement.experiment import Experiment
from shoal.placement.settings import DISPATCHES, Settings
from shoal.plans import Plan, Step, load
from shoal.swarm import Swarm
from shoal.tasks.dispatch import Fifo
from tests.support import missing

WORKFLOWS = Path(__file__).parents[3] / "shared/data/workflows"


def drawn(dispatch, **given):
    settings = Settings(**{"workers": 60, "tasks": 1500} | given)
    return simulate(poisson_tasks(settings), dispatch, settings)


def test_fifo_agrees_with_queueing_theory():
    servers, load, duration = 4, 0.6, 2.0
    offered = servers * load
    queued = offered**servers / math.factorial(servers) / (1 - load)
    erlang_c = queued / (queued + sum(offered**k / math.factorial(k) for k in range(servers)))
    expected = duration + erlang_c * duration / (servers - offered)
    outcome = drawn("fifo", workers=servers, load=load, tasks=30_000)
    assert outcome.mean_latency == pytest.approx(expected, rel=0.04)


@pytest.mark.parametrize("dispatch", DISPATCHES)
def test_one_worker_by_hand(dispatch):
    jobs = [
        SimulatedTask(0, "k", 4, affinity="a"),
        SimulatedTask(1, "k", 4, affinity="a"),
        SimulatedTask(20, "k", 1, affinity="b"),
    ]
    outcome = simulate(jobs, dispatch, Settings(workers=1, switch=2, within=8))
    assert outcome.mean_latency == pytest.approx((6 + 9 + 3) / 3)
    assert (outcome.complete, outcome.switched, outcome.makespan) == (2 / 3, 2 / 3, 23)


@pytest.mark.parametrize("dispatch", DISPATCHES)
def test_a_stage_arrives_when_the_one_before_it_ends(dispatch):
    job = SimulatedTask(1, "first", 4, then=SimulatedTask(0, "second", 2))
    outcome = simulate([job], dispatch, Settings(workers=2))
    assert (outcome.ran, outcome.mean_latency, outcome.makespan) == (2, 3, 7)


def test_it_is_the_workers_own_policy_that_runs(monkeypatch):
    choose = Fifo.choose
    monkeypatch.setattr(
        Fifo,
        "choose",
        lambda self, free, now: choose(self, [c for c in free if c.id == "00000"], now),
    )
    assert simulate([SimulatedTask(0, "k", 1)] * 4, "fifo", Settings(workers=4)).makespan == 4


@pytest.mark.parametrize("dispatch", DISPATCHES)
def test_every_task_ends_once_though_workers_die(dispatch):
    settings, ends = Settings(workers=20, tasks=400, deaths=0.5), []
    outcome = simulate(poisson_tasks(settings), dispatch, settings, lambda: ends.append(1))
    assert len(ends) == 400
    assert outcome.mean_latency > drawn(dispatch, workers=20, tasks=400).mean_latency


def test_a_seed_repeats_a_swarm_and_swimming_changes_it():
    first = drawn("swarm", tasks=400)
    assert first == drawn("swarm", tasks=400)
    assert first != drawn("swarm", tasks=400, seed=1)
    assert first != drawn("swarm", tasks=400, still=True)


def test_a_small_fleet_with_many_roles_answers_sooner_than_under_scored():
    given = {"workers": 8, "affinities": 20, "switch": 2.0}
    assert drawn("swarm", **given).mean_latency < 0.85 * drawn("scored", **given).mean_latency


def test_affinities_that_cost_nothing_to_switch_delay_the_swarm_little():
    given = {"workers": 8, "affinities": 20}
    assert drawn("swarm", **given).mean_latency < 1.02 * drawn("fifo", **given).mean_latency


def test_scored_works_off_a_backlog_and_gains_by_waiting_in_a_larger_fleet():
    few, many = {"workers": 8, "affinities": 20, "switch": 2.0}, {"affinities": 5, "switch": 2.0}
    short = drawn("scored", **few, affinity_reach=5)
    assert drawn("scored", **few).mean_latency < short.mean_latency / 2
    assert drawn("scored", **many, affinity_wait=0.5).switched < drawn("scored", **many).switched


def test_the_swarm_keeps_up_even_when_switching_swamps_fifo():
    assert drawn("swarm").complete > 0.968
    costly = {"affinities": 3, "kinds": 3, "switch": 2.0}
    assert drawn("swarm", **costly).complete > 0.968
    assert drawn("fifo", **costly).complete < 0.9


@pytest.mark.parametrize("affinities", [0, 6])
def test_the_short_cut_leaves_out_no_worker_that_would_take_a_task(monkeypatch, affinities):
    interested, left_out = SimulatedSwarm.interested, []

    def checked(self, idle, new):
        found = interested(self, idle, new)
        rest = [self._workers[worker] for worker in idle.keys() - set(found)]
        left_out.append(len(rest))
        assert not self.dispatch.choose(rest, self._now, may=lambda _, task: new in (None, task))
        return found

    monkeypatch.setattr(SimulatedSwarm, "interested", checked)
    drawn("swarm", tasks=400, affinities=affinities, switch=2.0)
    assert sum(left_out) > 1000


def test_the_looks_that_are_skipped_would_have_found_nothing(monkeypatch):
    given = {"workers": 8, "tasks": 400, "affinities": 6, "switch": 2.0, "load": 0.4}
    next_look, skipped = SimulatedSwarm.next_look, []

    def checked(self, idle):
        seconds, pace = next_look(self, idle), self.dispatch.patience
        if seconds > 1.5 * pace:
            skipped.append(seconds)
            free = [self._workers[worker] for worker in idle]
            assert not self.dispatch.choose(free, self._now + seconds - 1.001 * pace)
        return seconds

    monkeypatch.setattr(SimulatedSwarm, "next_look", checked)
    drawn("swarm", **given)
    assert len(skipped) > 50


def test_a_year_of_quiet_is_not_swum_through():
    outcome = simulate(
        [SimulatedTask(0, "k", 1), SimulatedTask(3e7, "k", 3e7)], "swarm", Settings(workers=3)
    )
    assert outcome.makespan == pytest.approx(6e7)


@pytest.mark.parametrize("gap", [30, 3000])
def test_motion_costs_by_the_tasks_and_not_by_the_calendar(monkeypatch, gap):
    frames = []
    monkeypatch.setattr(_simulated_swarm, "_ROUNDS_AT_START", 10)
    monkeypatch.setattr(Swarm, "step", lambda _, count: frames.append(count))
    tasks = [SimulatedTask(gap * number, "k", 20) for number in range(100)]
    assert simulate(tasks, "swarm", Settings(workers=8)).ran == 100
    assert 15 <= len(frames) <= 20


def test_unequal_drifting_workers_have_the_same_capacity():
    fleet = SimulatedWorkers(Settings(workers=50, spread=0.5, drift=0.5), horizon=1)
    speeds = [[fleet.speed(worker, now) for now in range(60)] for worker in range(50)]
    assert sum(map(sum, speeds)) / 3000 == pytest.approx(1)
    assert max(speeds[0]) / min(speeds[0]) == pytest.approx(3, rel=0.01)


def test_heft_fills_a_gap_and_the_runner_matches_it():
    def step(seconds, *after):
        return Step(kind="k", seconds=seconds, after=after)

    # "filler" is booked last, and only the gap before "right" keeps the schedule to 9 s.
    plan = Plan(
        {"top": step(4), "left": step(5, "top"), "right": step(5, "top"), "filler": step(3)}
    )
    assert baselines(plan, 2) == {"heft": 9, "lower_bound": 9}
    assert baselines(plan, 1) == {"heft": 17, "lower_bound": 17}
    assert simulate_plan(plan, "fifo", Settings(workers=2)).makespan == 9


@pytest.mark.parametrize("workers", [4, 16])
def test_real_workflows_end_within_two_percent_of_heft(workers):
    for path in sorted(WORKFLOWS.glob("*.json")) or missing(f"workflows in {WORKFLOWS}"):
        plan = load(path)
        judged = baselines(plan, workers)
        for dispatch in ("fifo", "scored"):
            makespan = simulate_plan(plan, dispatch, Settings(workers=workers)).makespan
            assert judged["lower_bound"] - 1e-6 <= makespan <= 1.02 * judged["heft"], path.name


@pytest.mark.parametrize(
    "bad", [{"radius": -1}, {"load": math.nan}, {"workers": 10**9}, {"switch": math.inf}]
)
def test_a_bad_setting_is_refused_by_name(bad):
    with pytest.raises(ShoalError, match=f"{next(iter(bad))} must be from"):
        Settings(**bad)


def test_a_trace_gets_the_workers_that_its_load_needs():
    trace = Experiment("t", [SimulatedTask(second, "k", 5.0) for second in range(101)])
    assert trace.settings({}).workers == 8
    with pytest.raises(ShoalError, match="tasks shapes drawn arrivals"):
        trace.settings({"tasks": 5})
