import random
from datetime import UTC, datetime
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.decide.driver import DAY, HOUR, LLM, MINUTE, NOON, Driver, answer, rule

EVENTS = rule("x", action="page", on="each", topic="{x}", message="{x}")
STATE = rule("x", action="page", resolved="page", message="trouble")


def test_the_next_notice_says_how_many_were_held():
    run = Driver(EVENTS).set(0, x="a").set(60, x="b").set(70, x="c").set(20 * MINUTE, x="d")
    assert [outcome for _, outcome in run.story] == ["act", "held", "held", "act"]
    assert run.messages == ["a", "d (2 more were held)"]
    assert run.records()[1]["until"] == "2030-01-07T12:20:00+00:00"


def test_an_action_that_disturbs_nobody_passes_and_scores_higher():
    run = Driver(rule("x", on="each") + rule("x", "p", "page", on="each")).set(0, x=1).set(1, x=1)
    assert [(r["outcome"], r["score"]) for r in run.records()] == [
        ("act", 1),
        ("act", 0.98),
        ("act", 1),
        ("held", 0.98),
    ]


def test_recipients_have_their_own_allowances():
    other = '[action.wake]\nkind = "log"\ndisturbs = true\nrecipient = "night shift"\n'
    assert Driver(EVENTS + rule("x", "w", "wake") + other).set(0, x="a").acts == [0, 0]


def test_a_held_notice_goes_out_when_quiet_hours_end_if_still_firing():
    run = Driver(STATE).set(12 * HOUR, x=1).set(13 * HOUR, x=2).until(DAY)
    assert run.story == [(12 * HOUR, "held"), (19 * HOUR, "act")]
    assert run.records()[0]["score"] == 0.94


def test_quiet_hours_follow_the_zone_through_a_change_of_the_clocks():
    start = datetime(2030, 3, 30, 23, tzinfo=UTC).timestamp()
    run = Driver(STATE, start, "Europe/Berlin").set(0, x=1).until(DAY)
    assert run.records("act")[0]["time"] == "2030-03-31T07:00:00+02:00"


def test_a_mode_holds_until_it_changes():
    run = Driver(STATE).set(0, {"user.mode": "Meeting"}).set(1, x=1)
    assert run.set(500, {"user.mode": "free"}).until(501).story == [(1, "held"), (500, "act")]


def test_resolved_is_sent_through_a_mute_only_if_the_firing_was():
    run = Driver(STATE).set(0, x=1).mute(DAY).set(10, x=0).set(20, x=1).set(30, x=0)
    assert run.story == [(0, "act"), (10, "resolved"), (20, "held")]
    assert run.mute(0).set(HOUR, x=1).messages[-1] == "trouble (1 more was held)"


def test_an_event_that_was_filtered_out_used_no_allowance():
    text = rule("x", action="page", on="each", value="x", cooldown="1h")
    assert Driver(text).set(0, x=0.2).set(5, x=1).story == [(0, "silence"), (5, "act")]


def test_urgent_rules_pass_all_but_their_own_limit_and_a_mute():
    run = Driver(rule("x", action="page", on="each", urgent=True, value=0), NOON + 12 * HOUR)
    run.set(0, {"user.mode": "sleep"}).set(0, x=1).feedback("dislike")
    for at in range(1, 40):
        run.set(at, x=1)
    assert run.acts == list(range(30))
    assert run.until(2 * HOUR).mute(60, "r").set(2 * HOUR, x=1).story[-1][1] == "held"


@pytest.mark.parametrize(("kind", "gap"), [("like", 20), ("dismiss", 30), ("dislike", 40)])
def test_annoyance_widens_the_gap(kind, gap):
    run = Driver(STATE + rule("y", "next", "page")).set(0, x=1).set(1, y=1).feedback(kind)
    assert run.until(HOUR).acts == [0, gap * MINUTE]


def test_a_dislike_holds_its_topic_for_a_week_and_outlives_a_reboot():
    run = Driver(EVENTS).set(0, x="a").feedback("dislike")
    run.reboot()
    run.set(6 * DAY, x="a").set(6 * DAY + 1, x="b").set(7 * DAY, x="a")
    assert run.acts == [0, 6 * DAY + 1, 7 * DAY]


def test_a_program_gives_feedback_on_the_latest_notice_through_a_key():
    run = Driver(EVENTS).set(0, {"user.feedback": "dislike"}).set(1, x="a").set(2, x="b")
    run.reboot()
    run.set(3, {"user.feedback": "dislike"}).set(HOUR, x="a").set(HOUR + 1, x="b")
    assert run.acts == [1, HOUR + 1]
    assert run.records()[2]["reason"] == '"a" was disliked'
    assert run.set(DAY, {"user.feedback": ["no"]}).errors[0][0] == "user.feedback"


def test_dismissals_in_a_row_send_a_rule_to_the_slow_system_for_a_day():
    run = Driver(rule("x", on="each", fallback="silence"))
    run.set(0, x=1).feedback("dismiss").feedback("dismiss").set(1, x=1).feedback("dismiss")
    run.set(2, x=1).set(DAY + 1, x=1).feedback("dismiss").set(DAY + 2, x=1).feedback("like")
    run.set(DAY + 3, x=1).feedback("dismiss").set(DAY + 4, x=1)
    assert [outcome for _, outcome in run.story] == ["act", "act", "silence"] + ["act"] * 4


LIMITED = '[action.restart]\nkind = "log"\nlimit = "2/1h"\nexhausted = "other"\n'


def test_an_actions_limit_spans_rules_and_reboots_and_exhausted_runs_once():
    run = Driver(rule("x", "a", "restart", on="each") + rule("y", "b", "restart") + LIMITED)
    run.set(0, x=1).set(10, x=1).reboot()
    run.set(20, x=1).set(30, x=1).set(40, y=1).until(2 * HOUR)
    assert [(run.time_of(d.record), d.record["outcome"], d.action) for d in run.decisions] == [
        (0, "act", "restart"),
        (10, "act", "restart"),
        (20, "held", "other"),
        (30, "held", None),
        (40, "held", "other"),
        (HOUR, "act", "restart"),
    ]
    assert run.decisions[2].extra["message"] == "restart has reached its limit of 2/1h: a"
    run.set(DAY, x=1).set(DAY, x=1).set(DAY, x=1)
    assert run.decisions[-1].action == "other"


@pytest.mark.parametrize("again", [1200, HOUR + 60], ids=["with no room", "with some room"])
@pytest.mark.parametrize(
    ("fields", "more"), [({}, ""), ({}, 'limit_by = "rule"'), ({"by": "x > -1", "group": "1s"}, "")]
)
def test_each_outage_that_the_limit_holds_runs_exhausted_once(again, fields, more):
    run = Driver(rule("x", "down", "restart", repeat="5m", **fields) + LIMITED + more)
    run.set(0, x=1).set(900, x=0).set(again, x=1).until(again + 1800)
    told = [run.time_of(d.record) for d in run.decisions if d.action == "other"]
    assert [at >= again for at in told] == [False, True]


CROWD = (
    EVENTS
    + rule("y", "state", "page", repeat="15m", resolved="page", topic="a")
    + rule("u", "alarm", "page", on="each", urgent=True)
    + rule("q", "asks", "page", ask="?", topic="{q}", repeat="1h")
    + LLM
    + rule("z", "fix", "restart", on="each")
    + LIMITED.replace("other", "page")
    + "[governor]\nurgent_per_hour = 4\nper_day = 6\n"
)


def most_within(times, span):
    return max((sum(start <= t < start + span for t in times) for start in times), default=0)


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.sampled_from([0, 5, 20]))
def test_no_events_restarts_or_feedback_break_a_limit(seed, gap):
    chance, run = random.Random(seed), Driver(CROWD + f'gap = "{gap}m"\n')
    sent, mutes, dislikes, annoyance, mode = [], {}, {}, {}, None

    def check_new_notices():
        for record in [decision.record for decision in run.decisions if decision.action == "page"]:
            if record["outcome"] == "resolved":
                continue
            now, topic = max(run.time_of(record), booted), record["topic"]
            assert all(mutes.get(name, 0) <= now for name in ("", topic))
            if record["rule"] != "alarm":
                assert 7 <= (12 + now / HOUR) % 24 < 23
                assert mode != "meeting"
                assert dislikes.get(topic, 0) <= now
                for then, earlier in [pair for pair in sent if pair[1]["rule"] != "alarm"][-1:]:
                    assert now - then >= gap * MINUTE * (1 + annoyance.get(id(earlier), 0))
            sent.append((now, record))
        run.decisions.clear()

    booted = 0
    for _ in range(200):
        run.until(run.now + chance.choice([0, 1, 20, 200, 600, 1200, 5000]))
        check_new_notices()
        match chance.choice("xxxxxxyyuuuzzqqqmfrRM"):
            case "m":
                mode = chance.choice(["meeting", "free", "free"])
                run.set(run.now, {"user.mode": mode})
            case "f" if sent:
                _, record = sent[-1]
                kind = chance.choice(["like", "dismiss", "dismiss", "dislike"])
                annoyance[id(record)] = {"like": 0, "dismiss": 0.5, "dislike": 1}[kind]
                if kind != "dismiss":
                    dislikes[record["topic"]] = (run.now + 7 * DAY) * (kind == "dislike")
                run.feedback(kind, record)
            case "M":
                topic = chance.choice(["", "a", "alarm"])
                mutes[topic] = run.now + 900
                run.mute(900, topic)
            case "r":
                run.restart(after=chance.choice([0, HOUR]))
                booted = run.now
            case "R":
                run.reboot(after=60)
                mode, booted = None, run.now
            case key:
                run.set(run.now, {key: chance.choice(["", "a", "b", "c", "d", "e"])})
        if run.until(run.now).calls and chance.random() < 0.7:
            run.reply(run.now, chance.choice([answer(100, "page", 60), answer(70, "page"), "500"]))
        check_new_notices()
    ordinary = [(time, record["topic"]) for time, record in sent if record["rule"] != "alarm"]
    times = [time for time, _ in ordinary]
    assert len(times) >= 3
    assert all(a <= b for a, b in pairwise(times))
    assert most_within(times, HOUR) <= 3
    assert most_within(times, DAY) <= 6
    assert all(
        most_within([t for t, on in ordinary if on == topic], DAY) <= 2 for _, topic in ordinary
    )
    assert most_within([time for time, record in sent if record["rule"] == "alarm"], HOUR) <= 4


def test_each_value_of_limit_by_has_its_own_limit_through_a_reboot():
    text = rule("true", trigger="x", action="pay", message="{x['who']}")
    text += '[action.pay]\nkind = "log"\nlimit = "1/1h"\n'
    text += """limit_by = 'x["who"]'\nexhausted = "note"\n"""
    run = Driver(text).set(0, x={"who": "ann"}).set(1, x={"who": "bob"}).set(2, x={})
    run.reboot()
    for at, who in enumerate([{"who": "ann"}, {"who": "ann"}, {"who": "bob"}, {"other": 1}], 10):
        run.set(at, x=who)
    assert [each.get("exhausted") for each in run.records("held")] == ["note", None, "note", "note"]
    run.engine.failed(run.records()[1], "pay")
    assert run.set(20, x={"who": "bob"}).set(2 * HOUR, x={"who": "eve"}).acts[3:] == [20, 2 * HOUR]
    assert b"ann" not in b"".join(v for name, v in run.stored.items() if "accounts" in name)


OFFICE = '[action.office]\nkind = "log"\ndisturbs = true\nrationed = false\n'


@pytest.mark.parametrize("urgent", [False, True])
def test_an_action_that_is_not_rationed_sends_all_and_uses_no_allowance(urgent):
    run = Driver(rule("y", "all", "office", on="each", urgent=urgent) + EVENTS + OFFICE)
    for second in range(50):
        run.set(second, y=1)
    run.set(50, x="a").set(51, y=1).set(52, x="b").restart()
    assert [outcome for _, outcome in run.story] == ["act"] * 52 + ["held"]
    assert run.set(53, y=1).messages[-1] == "all (also held: 1 of r)"
    assert run.set(50 + 20 * MINUTE, x="c").messages[-1] == "c"


def test_quiet_hours_and_mutes_hold_an_action_that_is_not_rationed():
    run = Driver(rule("y", action="office", on="each") + OFFICE).mute(HOUR)
    run.set(1, y=1).set(2 * HOUR, y=1).set(12 * HOUR, y=1)
    assert [outcome for _, outcome in run.story] == ["held", "act", "held"]
