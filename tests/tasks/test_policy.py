import sys
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.tasks._transitions import backoff
from shoal.tasks.dispatch import Fifo
from shoal.tasks.fleet import _rates
from shoal.tasks.fleet._asks import policy_name
from shoal.tasks.fleet._benching import RefusalHistory
from shoal.tasks.fleet._canary import Arm, Canary
from shoal.tasks.fleet._eligibility import FleetRules
from shoal.tasks.fleet.quota import Quota, learned, used
from shoal.tasks.fleet.scoring import Scored, score
from shoal.tasks.fleet.stats import AttemptTotals, KindStats, breaker
from shoal.tasks.fleet.trials import TrialRun, judge
from shoal.tasks.queue import ReadyQueue, rank
from shoal.tasks.record import TaskRecord
from shoal.tasks.worker_info import Profile, WorkerInfo

DAY = 86_400


def holding(policy, *records):
    for record in records:
        policy.add(record)
    return policy


def chosen(policy, workers, now=0.0):
    worker, record = policy.choose(workers, now)
    return worker.id, record.id


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 150), st.integers(0, 3)), max_size=300))
def test_a_queue_agrees_with_a_sorted_list(steps):
    queue, model = ReadyQueue(), {}
    for serial, (adding, name, priority) in enumerate(steps):
        if old := model.pop(name, None):
            queue.remove(old)
        if adding:
            model[name] = TaskRecord(str(name), "k", priority, core=name % 2 == 0, serial=serial)
            queue.add(model[name])
        assert len(queue) == len(model)
        best = min(model.values(), key=lambda record: (rank(record), record.serial), default=None)
        assert next(iter(queue.heads()), None) is best


def test_a_ticket_is_packed_in_the_order_of_its_fields():
    assert TaskRecord(*range(37)).pack() == list(range(37))
    assert TaskRecord(*range(31)).name == ""  # the first of those that are not stored


def test_a_queue_lets_go_of_tickets_removed_from_below_its_head():
    queue = holding(ReadyQueue(), TaskRecord("head", "k", priority=9))
    payload = bytes(10)
    for n in range(1000):
        queue.add(record := TaskRecord(str(n), "k", payload=payload))
        queue.remove(record)
    assert sys.getrefcount(payload) < 100


@pytest.mark.parametrize("policy", [Fifo, Scored])
def test_priority_goes_first_until_waiting_outweighs_it(policy):
    worker, old = WorkerInfo("w", ["a", "b"]), TaskRecord("old", "a", ready_at=0)
    assert (
        chosen(holding(policy(), old, TaskRecord("new", "b", 2, ready_at=100)), [worker])[1]
        == "new"
    )
    assert (
        chosen(holding(policy(), old, TaskRecord("new", "b", 2, ready_at=130)), [worker])[1]
        == "old"
    )


@pytest.mark.parametrize("policy", [Fifo, Scored])
def test_a_task_that_a_worker_cannot_take_does_not_block_those_behind_it(policy):
    unfit = [
        TaskRecord("gpu", "k", 9, needs={"gpu": 1}),
        TaskRecord("refused", "k", 9, refused={"w": 5.0}),
        TaskRecord("trial", "k", 9, only="other"),
        TaskRecord("foreign", "j", 9),
    ]
    assert holding(policy(), *unfit).choose([WorkerInfo("w/0", ["k"])], 0) is None
    assert (
        chosen(holding(policy(), *unfit, TaskRecord("t", "k")), [WorkerInfo("w/0", ["k"])])[1]
        == "t"
    )


def test_fifo_gives_the_task_to_the_worker_that_was_free_first():
    workers = [WorkerInfo("unable", ["j"]), WorkerInfo("first", ["k"]), WorkerInfo("second", ["k"])]
    assert chosen(holding(Fifo(), TaskRecord("t", "k")), workers) == ("first", "t")


def test_the_score_has_its_four_terms():
    worker = WorkerInfo(
        "w", ["k"], 4, resources={"cpu": 8}, running=1, profiles={"k": Profile(9, 0.5)}
    )
    record = TaskRecord("t", "k", needs={"cpu": 2})
    expected = 0.4 * 0.9 + 0.3 * 0.5 + 0.2 * 0.75 + 0.1 * 0.25
    assert score(worker, record, 0.9, 0.0) == pytest.approx(expected)


@pytest.mark.parametrize(
    "flaw",
    [
        {"running": 1},
        {"profiles": {"k": Profile(9, success=0.5)}},
        {"profiles": {"k": Profile(9, quality=0.5)}},
        {"profiles": {"k": Profile(20, seconds=9.0)}},
        {"resources": {"cpu": 64}},
    ],
)
def test_scored_prefers_the_worker_without_the_flaw(flaw):
    sound = {"resources": {"cpu": 2}, "profiles": {"k": Profile(20, seconds=1.0)}}
    workers = [WorkerInfo("a", ["k"], **sound | flaw), WorkerInfo("b", ["k"], **sound)]
    assert chosen(holding(Scored(), TaskRecord("t", "k", needs={"cpu": 2})), workers)[0] == "b"


def test_near_ties_go_round_by_weight():
    workers = [WorkerInfo("a", ["k"], weight=1), WorkerInfo("b", ["k"], weight=3)]
    policy, taken = Scored(), Counter()
    for n in range(400):
        policy.add(TaskRecord(str(n), "k"))
        worker, record = policy.choose(workers, 0)
        policy.remove(record)
        worker.begin(record, workers)
        worker.end(record, 1.0, True)
        taken[worker.id] += 1
    assert taken["a"] == pytest.approx(100, abs=2)


def test_a_newcomer_joins_the_round_without_a_burst():
    new, old = WorkerInfo("new", ["k"]), WorkerInfo("old", ["k"], turn=1000)
    new.begin(TaskRecord("t", "k"), [old])
    assert new.turn == old.turn


def test_affinity_comes_first_but_starves_nothing():
    workers = [WorkerInfo("idle", ["k"]), WorkerInfo("warm", ["k"], running=1, affinity="x")]
    head = TaskRecord("head", "k")
    near, far = (TaskRecord("x", "k", affinity="x", ready_at=at) for at in (59, 61))
    assert chosen(holding(Scored(), head, near), workers) == ("warm", "x")
    assert chosen(holding(Scored(), head, far), workers) == ("idle", "head")


def test_affinity_does_not_reach_past_a_higher_priority():
    urgent, own = TaskRecord("urgent", "k", 0.5), TaskRecord("own", "k", affinity="x")
    worker = WorkerInfo("w", ["k"], affinity="x")
    assert chosen(holding(Scored(reach=600), urgent, own), [worker])[1] == "urgent"


def test_scored_can_keep_a_task_a_while_for_a_warm_worker():
    def taken(now, last, **fields):
        policy = holding(Scored(wait=1), TaskRecord("t", "k", affinity="x", **fields))
        return bool(policy.choose([WorkerInfo("w", ["k"], affinity=last)], now))

    assert not taken(0.9, "y")
    assert taken(1, "y") and taken(0, "x") and taken(0, None)
    assert taken(0, "y", deadline=5.0) and taken(-60, "y")
    with pytest.raises(ValueError, match="wait must be"):
        Scored(wait=float("nan"))


def test_scored_with_settings_of_its_own_is_not_left_to_a_dispatcher():
    assert (policy_name(Scored()), policy_name(Scored(wait=1))) == ("scored", None)


def test_scored_does_not_starve_a_kind_that_always_fails():
    worker = WorkerInfo("w", ["bad", "good"], profiles={"bad": Profile(99, success=0.0)})
    policy = holding(Scored(), TaskRecord("bad", "bad"), TaskRecord("good", "good", ready_at=60))
    assert chosen(policy, [worker], 60)[1] == "bad"


def test_three_refusals_in_a_row_cut_the_weight_and_five_bench():
    history = [RefusalHistory()]
    for _ in range(5):
        history.append(history[-1].refused())
    assert [standing.share for standing in history] == [1, 1, 1, 0.8, 0.8, 0.8]
    assert [standing.benched for standing in history] == [False] * 5 + [True]
    assert not history[4].worked().refused().benched
    assert history[5].worked().benched
    assert history[5].admitted(7.0) == RefusalHistory(total=5, admitted_at=7.0)


def test_backoff_doubles_up_to_a_minute():
    pauses = [backoff("t", attempt) for attempt in (1, 2, 3, 10**9)]
    assert 0.375 <= pauses[0] <= 0.5
    assert pauses[:3] == pytest.approx([pauses[0], 2 * pauses[0], 4 * pauses[0]])
    assert 45 <= pauses[3] <= 60


def test_a_rate_holds_despite_late_wake_ups_and_saves_up_no_burst():
    booked, now = 0.0, 1000.0
    for _ in range(100):
        now = max(now, _rates.opens_at(booked, 10, now)) + 0.002
        booked = _rates.book(booked, 10, now)
    assert now - 1000 == pytest.approx(9.9, abs=0.02)


def test_a_rate_survives_the_clock_going_back():
    assert _rates.opens_at(booked=5000.0, per_second=1, now=1400.0) == 1400.0


def paced(pace, seconds, times):
    for _ in range(times):
        pace = pace.plus(AttemptTotals(1, seconds=seconds, response=seconds))
    return pace


def test_slow_is_half_again_the_usual_time():
    assert not KindStats().is_slow(1e6)
    assert not paced(KindStats(), 2.0, 10).is_slow(2.9)
    assert paced(KindStats(), 2.0, 10).is_slow(3.1)


def test_the_breaker_opens_at_three_times_the_norm_and_watches_for_30_seconds():
    calm = paced(KindStats(), 1.0, 100)
    assert breaker(0.0, paced(calm, 2.9, 50), 100.0) == 0.0
    strained = paced(calm, 6.0, 200)
    assert breaker(0.0, strained, 100.0) == 130.0
    assert breaker(130.0, paced(strained, 1.0, 30), 110.0) == 130.0


def test_a_canary_draws_its_share_and_no_retry():
    canary, records = Canary("2"), [TaskRecord(f"job-{n}", "k") for n in range(5000)]
    drawn = [record for record in records if canary.draws(record)]
    assert len(drawn) == pytest.approx(500, abs=60)
    assert not canary._replace(rolled_back=True).draws(drawn[0])
    drawn[0].attempt = 1
    assert not canary.draws(drawn[0])


def test_a_canary_fails_only_with_enough_tasks_and_enough_more_errors():
    canary, stable = Canary("2"), Arm(1000, 20)
    assert not canary.fails(Arm(99, 99), stable)
    assert not canary.fails(Arm(100, 7), stable)
    assert canary.fails(Arm(100, 8), stable)


def test_stable_workers_take_the_share_of_a_canary_that_is_absent_or_silent():
    rules, record = FleetRules(canaries={"k": Canary("2", share=1)}), TaskRecord("t", "k")
    stable, canary = WorkerInfo("s", ["k"]), WorkerInfo("c", ["k"], version="2", beat=100)
    rules.route(record)
    assert rules.allow(canary, record, [stable, canary], 101)
    assert not rules.allow(stable, record, [stable, canary], 101)
    assert rules.allow(stable, record, [stable, canary], 116)
    assert rules.allow(stable, record, [stable], 101)


def test_a_quota_lasts_the_day():
    usage = used(used({}, 50, 10, DAY), 20, 5, DAY + 9)
    assert Quota(cpu=60).exceeded(usage, DAY + 10)
    assert Quota(memory=9).exceeded(usage, DAY + 10)
    assert not Quota(cpu=80, memory=11).exceeded(usage, DAY + 10)
    assert not Quota(cpu=60).exceeded(usage, 2 * DAY)


def test_a_learned_quota_is_the_weeks_95th_percentile_and_a_fifth():
    assert learned([100.0] * 6) is None
    assert learned([10, 20, 30, 40, 50, 60, 70]) == pytest.approx(67 * 1.2)
    usage = used({}, 9999, 0, 0)  # too long ago to count
    for day in range(1, 8):
        usage = used(usage, 100, 0, day * DAY)
    assert not Quota("learned").exceeded(used(usage, 119, 0, 8 * DAY), 8 * DAY)
    assert Quota("learned").exceeded(used(usage, 121, 0, 8 * DAY), 8 * DAY)


def test_a_trial_judges_quality_by_agreement():
    right, wrong, failed = TrialRun(1, 0.5, b"r"), TrialRun(3, 0.1, b"w"), TrialRun(0, 0, None)
    profiles = judge({"a": [right, right], "b": [right, failed], "c": [wrong, right]})
    assert profiles["a"] == Profile(2, 1.0, 1.0, 0.5, 1.0)
    assert profiles["b"] == Profile(2, 0.5, 1.0, 0.5, 1.0)
    assert profiles["c"] == Profile(2, 1.0, 2.0, 0.3, 0.75)


@pytest.mark.parametrize(
    ("worker", "why"),
    [
        (WorkerInfo("w", ["other"]), "no worker offers k"),
        (WorkerInfo("w", ["k"]), "lacks what it needs"),
        (WorkerInfo("w", ["k"], resources={"gpu": 1}, over_quota=True), "is over its quota"),
        (WorkerInfo("bad", ["k"], resources={"gpu": 1}), "is benched"),
    ],
)
def test_a_task_is_stuck_after_30_seconds_with_its_reason(worker, why):
    rules, record = FleetRules(refusals={"bad": RefusalHistory(benched=True)}), TaskRecord("t", "k")
    record.needs = {"gpu": 1}
    assert rules.why_stuck(record, [], [worker], 29) is None
    assert why in rules.why_stuck(record, [], [worker], 30)
    assert (
        rules.why_stuck(record, [], [worker, WorkerInfo("ok", ["k"], resources={"gpu": 1})], 30)
        is None
    )
