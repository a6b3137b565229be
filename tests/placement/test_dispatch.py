import subprocess
import sys

import pytest

from shoal.placement._patches import SwarmMap, place
from shoal.placement._roles import LONGEST_HOLD, Role, Roles
from shoal.placement._shadow import Shadowed
from shoal.placement._swarm_dispatch import Run, SwarmDispatch
from shoal.tasks.dispatch import Fifo
from shoal.tasks.fleet.scoring import Scored
from shoal.tasks.record import TaskRecord
from shoal.tasks.worker_info import WorkerInfo


def swarm(*records, report=lambda _: None, roles=None, **distances):
    """Each worker's agents stand at those distances from the one patch of kind "k"."""
    x, y = place(("k", 0))
    agents = {name: [((x + d) % 1, y) for d in each] for name, each in distances.items()}
    dispatch = SwarmDispatch(report)
    dispatch.roles = roles or Roles()
    dispatch.set_map(SwarmMap(agents, radius=0.05))
    for record in records:
        dispatch.add(record)
    return dispatch


def card(name="w", kinds=("k",), concurrency=1, **fields):
    return WorkerInfo(name, kinds, concurrency, **fields)


def test_sight_is_the_radius_times_one_plus_four_for_each_second_waited():
    dispatch = swarm(TaskRecord("t", "k"), near=[0.04], far=[0.25], around=[0.96])
    assert dispatch.choose([card("far"), card("near")], 0.0)[0].id == "near"
    assert dispatch.choose([card("around")], 0.0)
    assert dispatch.choose([card("far")], 0.99) is None
    assert dispatch.choose([card("far")], 1.01)


def roles(**by_affinity):
    """Each is (slots, need), and a task and a switch both take 2 s."""
    return Roles(2.0, 2.0, {a: Role(slots, 2.0, 0.0, n) for a, (slots, n) in by_affinity.items()})


def tasks(affinity, count, **fields):
    return [TaskRecord(f"{affinity}{i}", "k", affinity=affinity, **fields) for i in range(count)]


def test_a_task_is_held_for_its_role_until_it_has_waited_or_a_queue_forms():
    sizes, outsider = roles(a=(10, 0.0)), card(affinity="b")
    assert swarm(*tasks("a", 1), roles=sizes).choose([card(affinity="a")], 0.0)
    assert swarm(*tasks("a", 1), roles=sizes).choose([outsider], 0.1) is None
    assert swarm(*tasks("a", 1), roles=sizes).choose([outsider], 2.0)
    assert swarm(*tasks("a", 5), roles=sizes).choose([outsider], 0.1)


def test_the_slot_that_its_role_needs_least_switches_first():
    dispatch = swarm(*tasks("new", 1), roles=roles(hot=(1, 0.9), stale=(1, 0.0)))
    free = [card("hot", affinity="hot"), card("stale", affinity="stale")]
    assert dispatch.choose(free, 0.05)[0].id == "stale"


def test_no_hold_outlasts_its_limit_a_deadline_or_a_clock_set_back():
    sizes, needed = roles(a=(50, 0.0), b=(1, 1.0)), [card(affinity="b")]
    assert swarm(*tasks("a", 1), roles=sizes).choose(needed, 2 * LONGEST_HOLD - 0.01) is None
    assert swarm(*tasks("a", 1), roles=sizes).choose(needed, 2 * LONGEST_HOLD)
    assert swarm(*tasks("a", 1, deadline=9.0), roles=sizes).choose(needed, 0.0)
    assert swarm(*tasks("a", 1, ready_at=3600), roles=sizes).choose(needed, 0.0)


def test_an_urgent_task_is_not_held_while_a_lesser_one_takes_the_slot():
    waiting = *tasks("a", 1, priority=1), *tasks("b", 1)
    dispatch = swarm(*waiting, roles=roles(a=(50, 0.0), b=(1, 1.0)))
    assert dispatch.choose([card(affinity="b")], 0.0)[1].affinity == "a"


@pytest.mark.parametrize(("behind", "chosen"), [(59, "own"), (61, "other")])
def test_a_slot_drains_its_role_but_starves_no_other(behind, chosen):
    dispatch = swarm(*tasks("other", 9), *tasks("own", 1, ready_at=behind), roles=roles())
    assert dispatch.choose([card(affinity="own")], 70.0)[1].affinity == chosen


def test_a_slot_joins_the_role_with_most_work_for_each_member():
    sizes = roles(crowded=(6, 0.0), short=(1, 0.0))
    dispatch = swarm(*tasks("crowded", 6), *tasks("short", 2), roles=sizes)
    assert dispatch.choose([card()], 10.0)[1].affinity == "short"


def test_among_very_many_roles_few_are_weighed_but_the_urgent_and_the_warm_are_found():
    dispatch = swarm(*(task for n in range(1000) for task in tasks(f"user{n}:", 1)))
    assert len(list(dispatch.heads())) < 200
    assert dispatch.choose([card(affinity="user900:")], 0.0)[1].affinity == "user900:"
    dispatch.add(*tasks("urgent", 1, priority=1))
    assert dispatch.choose([card()], 0.0)[1].affinity == "urgent"


def test_an_affinity_is_found_behind_the_head_of_the_queue():
    dispatch = swarm(
        TaskRecord("other", "k"), TaskRecord("own", "k", affinity="a", ready_at=1), w=[0.0]
    )
    assert dispatch.choose([card(affinity="a")], 2.0)[1].id == "own"


def test_reward_decides_among_equals_but_priority_and_long_waits_come_first():
    def first(now, *rivals):
        rich = TaskRecord("rich", "k", reward=5, affinity="a", ready_at=now)
        return swarm(rich, *rivals, w=[0.0]).choose([card(kinds="kj")], now + 10)[1].id

    assert first(0, TaskRecord("poor", "j")) == "rich"
    assert first(0, TaskRecord("urgent", "j", priority=1)) == "urgent"
    assert first(61, TaskRecord("old", "j")) == "old"


def test_a_cold_worker_switches_to_where_most_reward_waits():
    crowd = [TaskRecord(str(i), "j", affinity="busy") for i in range(3)]
    lone = TaskRecord("lone", "k", reward=2, affinity="quiet")
    for waiting, chosen in [(crowd, "busy"), (crowd[:1], "quiet")]:
        dispatch = swarm(lone, *waiting, w=[0.0])
        assert dispatch.choose([card(kinds="kj")], 10.0)[1].affinity == chosen


def test_a_worker_takes_nothing_that_it_may_not():
    dispatch = swarm(TaskRecord("gpu", "k", needs={"gpu": 1}), TaskRecord("plain", "k"), w=[0.0])
    assert dispatch.choose([card()], 1.0)[1].id == "plain"
    assert dispatch.choose([card()], 1.0, may=lambda *_: False) is None


def test_only_idle_slots_see_and_the_one_that_worked_is_credited():
    credits = []
    first, second = TaskRecord("1", "k", reward=3), TaskRecord("2", "k")
    dispatch = swarm(first, second, report=credits.append, w=[0.4, 0.0])
    worker = card(concurrency=2)
    dispatch.choose([worker], 0.0)  # a race that is lost leaves the slot idle
    assert dispatch.choose([worker], 0.0) == (worker, first)
    dispatch.remove(first)
    worker.begin(first)
    assert dispatch.choose([worker], 0.0) is None
    worker.end(first, 1.0, True)
    dispatch.finished(worker, first, 1.0, True, 1.0)
    assert credits == [Run("w", 1, 3, None, 1.0, cold=False)]


def test_each_slot_is_warm_for_its_own_last_affinity():
    credits = []
    dispatch = swarm(report=lambda run: credits.append((run.slot, run.cold)))
    worker = card(concurrency=2)

    def work_on(*affinities):
        records = [TaskRecord(affinity, "k", affinity=affinity) for affinity in affinities]
        for record in records:
            dispatch.add(record)
            assert dispatch.choose([worker], 0.0) == (worker, record)
            dispatch.remove(record)
            worker.begin(record)
        for record in records:
            worker.end(record, 1.0, True)
            dispatch.finished(worker, record, 1.0, True, 1.0)

    work_on("a", "b")
    work_on("b", "a")
    assert credits == [(0, True), (1, True), (1, False), (0, False)]


@pytest.mark.parametrize(("ageing", "first"), [(0.08, "old"), (0.0, "rich")])
def test_a_waiting_reward_grows_as_the_chart_says(ageing, first):
    dispatch = swarm(TaskRecord("old", "k"), TaskRecord("rich", "j", reward=1.05, ready_at=50))
    dispatch.set_map(SwarmMap(ageing=ageing))
    assert dispatch.choose([card(kinds="kj")], 50.0)[1].id == first


def test_nothing_starves_without_a_chart_off_the_chart_or_when_the_clock_goes_back():
    uncharted = SwarmDispatch(lambda *_: None)
    uncharted.add(TaskRecord("t", "k"))
    assert uncharted.choose([card()], 0.0)
    assert swarm(TaskRecord("t", "k")).choose([card("newcomer")], 4.0)
    assert swarm(TaskRecord("t", "k", ready_at=3600), w=[0.4]).choose([card()], 0.0)


def test_waiting_tasks_follow_a_redrawn_map():
    records = [TaskRecord(str(i), "k") for i in range(100)]
    dispatch = swarm(*records)
    dispatch.set_map(SwarmMap(patches_per_kind=4))
    assert len(list(dispatch.heads())) == 4
    for record in records:
        dispatch.remove(record)
    assert list(dispatch.heads()) == []


def shadowed(live, shadow, records, times=(0.0,), worker=None, peers=()):
    reports, worker = [], worker or card()
    both = Shadowed(live, shadow, lambda: peers, reports.append)
    for record in records:
        both.add(record)
    for now in times:
        pair = both.choose([worker], now)
    both.remove(pair[1])
    worker.begin(pair[1])
    both.finished(worker, pair[1], 1.0, True, now + 1)
    (report,) = reports
    return report.verdict, report.task, report.shadow_task, report.shadow_worker


def test_a_shadow_is_never_obeyed_and_each_way_of_differing_is_named():
    a, b = TaskRecord("a", "k"), TaskRecord("b", "k", affinity="x")
    assert shadowed(Fifo(), swarm(w=[0.0]), [a]) == ("same", "a", "a", "w")
    assert shadowed(Fifo(), swarm(w=[0.4]), [a]) == ("later", "a", None, None)
    assert shadowed(swarm(w=[0.4]), Fifo(), [a], times=(0.0, 5.0)) == ("sooner", "a", "a", "w")
    apart = swarm(w=[0.4], p=[0.0])
    assert shadowed(Fifo(), apart, [a], peers=[card("p")]) == ("other worker", "a", "a", "p")
    warm = card(affinity="x")
    assert shadowed(Fifo(), Scored(), [a, b], worker=warm) == ("other task", "a", "b", "w")
    peers = [card("p", affinity="x")]
    assert shadowed(Fifo(), Scored(), [b], peers=peers) == ("other worker", "b", "b", "p")


def test_a_worker_loads_no_numpy_for_swarm_dispatch():
    code = "import sys, shoal.placement.live; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
