import math
import random
from datetime import datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.decide import _function_state, engine
from shoal.decide._heartbeat import draw_wait
from shoal.decide.explain import explain
from shoal.decide.policy import Heartbeat
from tests.decide.driver import DAY, HOUR, Driver, rule


def test_a_change_rule_fires_once_and_again_only_after_clearing():
    run = Driver(rule("x > 90", clear="x < 85", resolved="other", message="at {x}"))
    for at, x in enumerate([80, 91, 95, 88, 92, 84, 91]):
        run.set(at, x=x)
    assert run.story == [(1, "act"), (5, "resolved"), (6, "act")]
    assert run.messages == ["at 91", "Resolved: at 84", "at 91"]
    assert [decision.action for decision in run.decisions] == ["note", "other", "note"]


def test_a_record_has_what_the_rule_read():
    run = Driver(rule('avg_over(x, "1m") > y', message="{z}")).set(1, x=4, y=1, z=np.zeros(100))
    (record,) = run.records()
    assert record["time"] == "2030-01-07T12:00:01+00:00"
    assert (record["system"], record["score"], record["task"]) == ("fast", 1, record["id"])
    summary = {"dtype": "float64", "shape": [100]}
    assert record["inputs"] == {"x": 4, "avg_over(x, '1m')": 4, "y": 1, "z": summary}


@pytest.mark.parametrize("zone", ["UTC", "America/St_Johns"])
def test_a_records_time_is_iso_8601_and_its_id_its_own(zone):
    run = Driver(rule("x", on="each") + rule("x", "other", on="each"), zone=zone)
    times = [0, 0.000_05, 0.5, 0.999_999_8, 1.25, 180 * DAY]
    for at in times:
        run.set(at, x=1)
    expected = [datetime.fromtimestamp(run.start + at, ZoneInfo(zone)).isoformat() for at in times]
    assert [record["time"] for record in run.records()[::2]] == expected
    assert len({record["id"] for record in run.records()}) == 2 * len(times)


def test_for_fires_by_a_timer_and_starts_again_after_a_dip():
    run = Driver(rule("x > 90", for_="2m")).set(0, x=95).set(100, x=50).set(110, x=95).until(900)
    assert run.acts == [230]


def test_n_of_m_counts_writes():
    run = Driver(rule("x > 0", for_="3 of 5"))
    for at, x in enumerate([1, 0, 0, 1, 0, 1, 1, 0, 1, 1, 1]):
        run.set(at, x=x).restart()
    assert run.acts == [6, 10]


def test_each_fires_for_every_matching_write_but_not_for_a_restored_state():
    run = Driver(rule('"FATAL" in log', on="each")).set(0, log="FATAL old", kind="restore")
    run.set(1, log="FATAL a").set(1, log="FATAL a").set(2, log="fine").restart()
    run.set(3, log="FATAL b").restart()
    assert run.until(9).messages == ["r: FATAL a", "r: FATAL a", "r: FATAL b"]


def test_a_logs_line_is_one_cause_whatever_changes_beside_it():
    tail = '[capture.log]\nkind = "tail"\npath = "log"\n'
    run = Driver(rule('"FATAL" in log and cpu > 50', on="each") + tail)
    assert run.set(0, cpu=60).set(1, log="FATAL").set(2, cpu=70).set(3, cpu=80).acts == [1]


def test_a_rule_never_sees_half_a_transaction():
    run = Driver(rule("a + b != 10") + rule("a + b == 10", "sound", on="each"))
    run.set(0, a=5, b=5).set(1, a=4, b=6)
    assert [record["rule"] for record in run.records()] == ["sound", "sound"]


def test_one_cause_fires_once_even_while_clear_holds_too():
    run = Driver(rule("x > 90", clear="ack")).set(0, x=95, ack=False).set(1, ack=True)
    assert run.set(2, x=96).set(3, x=97).set(4, x=0).set(5, x=95).acts == [0, 5]


@pytest.mark.parametrize("text", [None, rule("x > 90", for_="30s", message="edited")])
def test_a_restart_or_reload_20s_into_for_30s_gives_one_firing(text):
    run = Driver(rule("x > 90", for_="30s")).set(0, x=95).until(20)
    run.restart(text)
    run.until(40).restart(text)
    assert run.until(100).acts == [30]


def test_a_changed_condition_starts_its_wait_again():
    run = Driver(rule("x > 90", for_="30s")).set(0, x=95).until(20)
    run.restart(rule("x > 80", for_="30s"))
    assert run.until(100).acts == [50]


@pytest.mark.parametrize("gap", [lambda run: run.expire(5, "x"), lambda r: r.set(5, x=math.nan)])
def test_a_quiet_source_neither_resolves_nor_fires_again(gap):
    run = Driver(rule("x > 90", resolved="note", repeat="1h")).set(0, x=95)
    assert gap(run).set(600, x=96).story == [(0, "act")]


def test_a_firing_outlives_a_reboot():
    run = Driver(rule("x > 90", resolved="note")).set(0, x=95)
    run.reboot(after=60)
    assert run.set(70, x=96).set(80, x=1).story == [(0, "act"), (80, "resolved")]


def test_repeat_reminds_and_does_not_make_up_for_downtime():
    run = Driver(rule("x", repeat="10m")).set(0, x=1).until(1300)
    assert run.acts == [0, 600, 1200]
    run.restart(after=DAY)
    assert len(run.until(run.now + 1).acts) == 4


def test_cooldown_drops_events_and_delays_a_change():
    events = Driver(rule("x", on="each", cooldown="10s"))
    for at in range(25):
        events.set(at, x=1)
    assert events.acts == [0, 10, 20]
    state = Driver(rule("x", cooldown="10s")).set(0, x=1).set(1, x=0).set(2, x=1)
    assert state.until(60).acts == [0, 10]


def test_age_fires_on_time_and_runs_from_start_up_or_the_last_write():
    run = Driver(rule("age(x) >= 60", resolved="note")).until(30)
    run.restart()
    run.set(100, x=1).expire(110, "x").restart()
    assert run.until(500).story == [(60, "act"), (100, "resolved"), (160, "act")]


@pytest.mark.parametrize(
    ("when", "at"),
    [
        ("age(x) > 60", 60.001),
        ("age(x) / 60 >= 2", 120),
        ("idle_minutes >= 90", 5400),
        ('time_of_day == "evening"', 6 * HOUR),
        ('count_over(x, "5m") == 0', 300),
    ],
)
def test_time_alone_can_fire_a_rule(when, at):
    assert Driver(rule(when)).set(0, x=1).until(8 * HOUR).acts == [at]


def test_a_write_at_the_windows_far_edge_leaves_no_gap():
    run = Driver(rule('count_over(x, "5m") != 1'))
    for step in range(5):
        run.set(300 * step, x=1)
    assert run.story == []


def test_each_key_has_its_own_state_and_its_end_clears_it():
    text = rule("it > 0", for_each="track.*", resolved="note", message="{it_key}", attach=["it"])
    run = Driver(text)
    for at in range(0, HOUR, 60):
        run.set(at, {"track.1": 5}).restart()
    run.set(HOUR, {"track.2": 1}).expire(HOUR + 1, "track.1").expire(HOUR + 2, "track.2")
    assert run.messages == ["track.1", "track.2", "Resolved: track.1", "Resolved: track.2"]
    assert [record["topic"] for record in run.records("act")] == ["r:track.1", "r:track.2"]
    assert run.decisions[0].extra == {"attached": {"track.1": 5}}
    assert set(run.stored) == {engine.CLOCK, engine.WALL}
    assert set(run.engine.cache.by_key) == run.engine.keys


def test_a_key_that_ended_during_a_restart_clears_but_a_reboot_ends_none():
    run = Driver(rule("it", for_each="d.*", resolved="note")).set(0, {"d.a": 1, "d.b": 1, "d.c": 1})
    del run.board["d.a"]
    run.restart()
    run.until(1).reboot()
    run.set(30, {"d.b": 1}).until(HOUR).restart()
    run.set(DAY, {"d.c": 0})
    assert [(run.time_of(r), r["key"]) for r in run.records("resolved")] == [
        (0, "d.a"),
        (DAY, "d.c"),
    ]
    assert len(run.acts) == 3


def test_for_each_follows_a_thousand_keys_and_reports_the_rest():
    run = Driver(rule("it", for_each="k.*")).set(0, {f"k.{n}": 1 for n in range(1001)})
    assert len(run.acts) == 1000
    assert run.errors == [("r", "follows 1,000 keys, and has no room for k.1000")]
    assert len(run.expire(1, "k.0").set(2, {"k.1000": 1}).acts) == 1001


UNLESS = rule("b", "B", unless=["A"]) + rule("a", "A")


def test_unless_holds_a_rule_back_until_the_other_clears():
    run = Driver(UNLESS).set(10, b=1, a=1).set(20, b=2).set(30, a=0).until(31)
    assert [(r["rule"], r["outcome"]) for r in run.records()] == [
        ("A", "act"),
        ("B", "held"),
        ("B", "act"),
    ]


@pytest.mark.parametrize("again", [Driver.restart, Driver.reboot])
@pytest.mark.parametrize("fired_before", [True, False])
def test_unless_holds_when_the_held_rules_key_comes_first_after_a_restart(again, fired_before):
    run = Driver(UNLESS).set(10, {"a": 1} if fired_before else {}).until(20)
    again(run)
    run.set(21, b=1).set(22, a=1).until(100)
    assert [record["rule"] for record in run.records("act")] == ["A"]


def test_unless_pairs_rules_over_the_same_keys():
    text = rule("it > 80", "warn", for_each="d.*", unless=["full"])
    run = Driver(text + rule("it > 95", "full", for_each="d.*")).set(10, {"d.a": 99, "d.b": 85})
    assert run.messages == ["full:d.a", "warn:d.b"]


def test_an_error_is_reported_and_stops_no_other_rule():
    run = Driver(rule("x > 1", "bad") + rule('max_over(x, "1m")', "worse") + rule("x", "good"))
    assert run.set(0, x="text").messages == ["good"]
    assert {name for name, _ in run.errors} == {"bad", "worse"}


@pytest.mark.parametrize(
    ("text", "y"),
    [
        (rule('x or novel(y["a"])'), 5),
        (rule('x or anomaly(y["a"]) > 0.5'), 5),
        (rule("x", message="{y}"), 10**5000),
    ],
    ids=["novel", "anomaly", "message"],
)
def test_a_term_that_fails_outside_when_does_not_lose_the_notice(text, y):
    run = Driver(text).set(0, y=y, x=1)
    assert (run.acts, {name for name, _ in run.errors}) == ([0], {"r"})


def test_novel_is_true_once_for_a_shape_and_outlives_a_reboot():
    run = Driver(rule('"ERR" in x and novel(x)', on="each", message="{x} {novel(x)}"))
    run.set(0, x="ERR disk sda1 at 0x3f").set(1, x="ERR disk sdb2  at 17").reboot()
    run.set(2, x="ERR disk sdc3 at 9").set(3, x="ERR fan 3 stopped")
    assert run.messages == ["ERR disk sda1 at 0x3f True", "ERR fan 3 stopped True"]


def test_anomaly_learns_the_same_through_restarts():
    noise = random.Random(1)
    series = [50 + noise.gauss(0, 1) + 40 * (step == 700) for step in range(710)]
    runs = [Driver(rule("anomaly(x) > 0.5")) for _ in range(2)]
    for step, x in enumerate(series):
        runs[0].set(step * 300, x=x)
        runs[1].set(step * 300, x=x)
        if step % 170 == 0:
            runs[1].restart()
    assert 700 * 300 in runs[0].acts
    assert runs[0].records() == runs[1].records()


ORACLES = {
    "avg_over": np.mean,
    "min_over": min,
    "max_over": max,
    "sum_over": sum,
    "count_over": len,
    "changes": lambda xs: sum(a != b for a, b in pairwise(xs)),
    "zscore": lambda xs: (xs[-1] - np.mean(xs)) / np.std(xs) if len(set(xs)) > 1 else 0,
}


def test_window_functions_agree_with_numpy_through_restarts():
    calls = [f"{name}(x, '2m')" for name in (*ORACLES, "rate")]
    calls += ["quantile_over(x, '2m', 0.9)", "count_over(x > 0, '2m')"]
    run = Driver(rule("exists(x)", on="each", message="".join(f"{{{c}}}" for c in calls)))
    chance, written = random.Random(2), []
    for step in range(900):
        now = run.now + (150 if step == 800 else chance.choice([0, 0.25, 0.5]))
        written.append((now, chance.choice([0, 1, chance.uniform(-9, 9)])))
        inputs = run.set(now, x=written[-1][1]).records()[-1]["inputs"]
        if step % 100 == 0:
            run.restart()
        if step % 7 and step != 800:
            continue
        times, xs = zip(*(pair for pair in written if pair[0] > now - 120), strict=True)
        rate = (xs[-1] - xs[0]) / (times[-1] - times[0]) if times[-1] > times[0] else None
        expected = [oracle(xs) for oracle in ORACLES.values()]
        expected += [rate, np.quantile(xs, 0.9), sum(x > 0 for x in xs)]
        assert [inputs.get(call) for call in calls] == pytest.approx(expected)


def test_a_spike_leaves_no_error_in_a_sum_when_it_has_passed():
    run = Driver(rule('avg_over(x, "10s") == 0.1')).set(0, x=1e300)
    assert run.set(5, x=0.1).set(6, x=0.1).set(7, x=0.1).until(12).acts == [10]


def test_a_window_is_bounded_and_says_so(monkeypatch):
    monkeypatch.setattr(_function_state, "MAX_SAMPLES", 3)
    run = Driver(rule('sum_over(x, "1h") == 9'))
    for x in (1, 2, 3, 4):
        run.set(x, x=x)
    assert run.acts == [4]
    assert run.errors == [("r", "a window holds only its newest 3 writes")]


def test_a_removed_rule_leaves_nothing_behind():
    run = Driver(rule('avg_over(x, "1h") > 0 and novel(x) and age(x) < 9')).set(0, x=1)
    run.restart(rule("y", "new"))
    assert set(run.stored) == {engine.CLOCK, engine.WALL}


def test_heartbeat_rules_look_only_at_heartbeats_which_follow_the_user():
    run = Driver(rule("x", on="heartbeat", repeat="1s")).set(0, x=1).until(4 * HOUR)
    waits = np.diff([0, *run.acts])
    assert waits.min() >= 29.99 and waits.max() <= 600.01 and len(set(waits)) > 20
    run.decisions.clear()
    run.set(4 * HOUR, {"user.active": True}).until(4 * HOUR + 1800)
    assert run.acts == [4 * HOUR + 600 * n for n in (1, 2, 3)]
    assert run.engine.heartbeat_state() == "active"
    run.decisions.clear()
    run.set(5 * HOUR, {"user.active": False, "user.mode": "sleep"}).until(9 * HOUR)
    assert np.diff([act for act in run.acts if act > 5 * HOUR]).min() >= 299.99


@pytest.mark.parametrize(
    ("idle", "interactions", "mode", "mean"),
    [(0, 0, None, 180), (1800, 0, None, 180 / 1.3), (0, 99, None, 360), (0, 0, "meeting", 540)],
)
def test_the_heartbeats_rate(idle, interactions, mode, mean):
    wait = draw_wait(Heartbeat(), 1 - 1 / math.e, idle=idle, interactions=interactions, mode=mode)
    assert wait == pytest.approx(mean)


@pytest.mark.parametrize(
    ("text", "x", "said"),
    [
        (rule("x > y"), 1, "no value for y"),
        (rule("x > 5"), 1, "`when` is false"),
        (rule("x > 5"), "text", "`when` fails"),
        (rule("x", for_="2m"), 1, "true for 30s, and must be for 2m"),
        (rule("x", for_="2 of 3"), 1, "1 of the last 3"),
        (rule("x", on="each", cooldown="1m"), 1, "cooldown has 30s left"),
        (rule("x", clear="x < 0"), 1, "fired 30s ago, and stays so until `x < 0`"),
        (rule("x", action="page", on="each"), 1, "would be held: the last notice"),
        (rule("x", value=0.5), 1, "fallback: there is no [llm]"),
    ],
)
def test_a_rule_can_say_why(text, x, said):
    run = Driver(text).set(0, x=x).until(30)
    assert said in " ".join(explain(run.engine, next(run.engine.instances()))["why"])


EVERYTHING = (
    rule("a > 1", "A", "page", for_="10s", clear="a < 1", resolved="note", repeat="90s")
    + rule('avg_over(b, "30s") > 1', "B", "page", unless=["A"], cooldown="20s", resolved="note")
    + rule("it > 0 and age(it) < 15", "C", for_each="k.*", for_="2 of 3", resolved="page")
    + rule("b > 0", "D", "rare", on="each", for_="5s")
    + rule("a > 0", "E", on="heartbeat", repeat="1m")
    + '[governor]\ngap = "30s"\nper_topic = 9\nper_hour = 9\n'
    + '[action.rare]\nkind = "log"\nlimit = "2/1m"\nexhausted = "page"\n'
)


@settings(max_examples=25)
@given(st.integers(0, 2**32))
def test_restarts_change_no_decision(seed):
    chance, steady, restarted = random.Random(seed), Driver(EVERYTHING), Driver(EVERYTHING)
    now = 0
    for _ in range(60):
        now += chance.choice([0.5, 3, 10, 40])
        key, value = chance.choice(["a", "b", "k.1", "k.2"]), chance.choice([0, 1, 2, 3, None])
        for run in (steady, restarted):
            run.expire(now, key) if value is None else run.set(now, {key: value})
            run.until(now)
        if now > 5 and chance.random() < 0.2:
            restarted.restart()
            restarted.engine.notifier.started = -math.inf  # no pause for `unless` to settle
    assert restarted.until(now + 200).records() == steady.until(now + 200).records()
