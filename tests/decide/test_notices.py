"""Lists of actions, groups, escalation and the digest."""

import random
import re
from contextlib import closing
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner

from shoal.decide.explain import explain
from shoald import rule_client
from shoald.backtest.check_report import review
from shoald.cli.why import ack, feedback, mute, why
from shoald.decision._rule_loop import RuleLoop
from shoald.fields import ConfigError
from shoald.pipeline import Pipeline
from tests.decide.driver import DAY, HOUR, LLM, MINUTE, NOON, Driver, answer, config_of, rule
from tests.decide.live import process_of, records, running, tasks
from tests.support import eventually

BOTH = ["note", "page"]
NIGHT = 12 * HOUR  # from noon; quiet hours end at 19 * HOUR
BOSS = '[action.boss]\nkind = "log"\ndisturbs = true\n'
ESCALATE = 'escalate = { after = "15m", action = "boss" }\n'
DIGEST = '[governor]\ndigest = { at = "08:00", action = "page" }\n'
EVENTS = rule("e", "door", "page", on="each", message="{e}")


def batteries(action="page", **fields):
    message = "{it_key} at {it}"
    return rule("it < 15", "low", action, for_each="b.*", group="1m", message=message, **fields)


def escalating(action="page", **fields):
    return rule("x > 0", action=action, message="x is {x}", **fields) + ESCALATE + BOSS


def story(run):
    return [(run.time_of(r), r["outcome"], r["action"]) for r in run.records()]


def acknowledge(run, at, name="r", key=None):
    count = run.until(at).engine.acknowledge(name, key, "ana")
    run.commit()
    return count


def reasons(run, name="r"):
    return explain(run.engine, next(iter(run.engine.rules[name].instances.values())))["why"]


def test_a_held_page_does_not_hold_the_note_or_its_reminders():
    run = Driver(rule("x", action=BOTH, repeat="5h")).set(NIGHT, x=1)
    assert "page: quiet hours: 7h to go" in reasons(run)
    assert story(run.until(20 * HOUR)) == [
        (NIGHT, "act", "note"),
        (NIGHT, "held", "page"),
        (17 * HOUR, "act", "note"),
        (19 * HOUR, "act", "page"),
    ]
    assert [record["score"] for record in run.records()[:2]] == [1, 0.94]


def test_each_action_of_an_event_has_its_own_id_and_a_record_of_the_usual_shape():
    both = Driver(rule("x", action=BOTH, on="each")).set(0, x=1).records()
    (alone,) = Driver(rule("x", on="each")).set(0, x=1).records()
    assert len({record["task"] for record in both}) == 2
    assert list(both[0]) == list(both[1]) == list(alone)


def test_nobody_is_paged_of_the_end_of_what_they_were_not_paged_of():
    for resolved in BOTH, ["note", "boss"]:
        run = Driver(rule("x", action=BOTH, resolved=resolved) + BOSS)
        assert story(run.set(NIGHT, x=1).set(NIGHT + 1, x=0))[2:] == [
            (NIGHT + 1, "resolved", "note")
        ]
        run.set(DAY, x=1).set(DAY + 1, x=0)
        assert [record["action"] for record in run.records("resolved")[1:]] == resolved


def test_a_list_asks_the_model_once_and_is_not_silenced_by_its_own_cooldown():
    run = Driver(rule("x", action=BOTH, on="each", ask="Now?", cooldown="1h") + LLM).set(0, x=1)
    run.restart()
    assert len(run.calls) == 1
    run.reply(1, answer(99, "note and page"))
    assert [(r["outcome"], r["system"]) for r in run.records()] == [("act", "slow")] * 2


def test_dismissed_pages_do_not_silence_the_note():
    run = Driver(rule("x", action=BOTH, on="each", fallback="silence"))
    run.set(0, x=1).feedback("dismiss").set(HOUR, x=1).feedback("dismiss").set(2 * HOUR, x=1)
    assert story(run)[-2:] == [(2 * HOUR, "act", "note"), (2 * HOUR, "silence", "page")]


def test_one_action_fails_by_itself():
    run = Driver(rule("x", action=BOTH)).set(0, x=1)
    run.engine.failed(run.records()[1], "page")
    assert [line.split(" (")[0] for line in reasons(run)[1:]] == [
        "note: last decision: act",
        "page: last decision: failed",
    ]


@pytest.mark.parametrize(("before", "after"), [("page", BOTH), (BOTH, "page")])
def test_a_reload_that_changes_the_list_repeats_nothing_and_keeps_a_held_page(before, after):
    for fired, paged in (0, 0), (NIGHT, 19 * HOUR):
        run = Driver(rule("x", action=before, resolved="page")).set(fired, x=1)
        run.restart(rule("x", action=after, resolved="page"))
        run.set(DAY, x=0)
        pages = [each[:2] for each in story(run) if each[2] == "page" and each[1] != "held"]
        assert pages == [(paged, "act"), (DAY, "resolved")]


def test_instances_fire_remind_and_resolve_in_one_notice_each():
    run = Driver(batteries(resolved="page", repeat="1h")).set(0, {"b.a": 9}).set(30, {"b.b": 5})
    assert "a group of firing notices goes to page in 30s" in reasons(run, "low")
    run.set(40, {"b.a": 8}).set(4000, {"b.a": 99}).set(4010, {"b.b": 98}).until(DAY)
    assert run.story == [(60, "act"), (3660, "act"), (4060, "resolved")]
    assert run.messages[0] == run.messages[1] == "low (2)\nb.a at 8\nb.b at 5"
    assert run.messages[2] == "Resolved: low (2)\nb.a at 99\nb.b at 98"
    assert run.records()[0]["group"] == ["b.a", "b.b"]


@pytest.mark.parametrize("on", ["change", "each"])
def test_a_large_group_is_bounded_and_counts_all(on):
    run = Driver(rule("e", by="e", group="1m", on=on, message="{it} " + "x" * 500))
    for number in range(3000):
        run.set(0, e=f"host-{number}")
    (record,) = run.until(60).records()
    lines = record["message"].split("\n")
    named, _, more = lines[-1].removeprefix("and ").partition(" and ")
    assert lines[0] == "r (3,000)" and len(record["message"]) < 4500
    assert 20 + len(named.split(", ")) + int(more.split()[0].replace(",", "")) == 3000


def test_a_member_that_clears_early_is_still_named_and_then_resolved():
    run = Driver(batteries(resolved="page")).set(0, {"b.a": 9}).set(5, {"b.a": 50}).until(HOUR)
    assert run.messages == ["b.a at 9 (cleared since)", "Resolved: b.a at 50"]


def test_a_new_firing_is_never_followed_by_the_end_of_the_last():
    run = Driver(batteries("note", resolved="note")).set(0, {"b.a": 9}).set(100, {"b.b": 9})
    run.set(150, {"b.a": 50}).set(155, {"b.a": 8}).until(HOUR)
    assert run.messages[1:] == ["Resolved: b.a at 50", "low (2)\nb.a at 8\nb.b at 9"]


def test_a_held_group_is_recorded_once_and_goes_out_with_those_that_still_fire():
    run = Driver(batteries()).set(NIGHT, {"b.a": 1, "b.b": 2, "b.c": 3}).until(NIGHT + 100)
    run.restart()
    run.set(NIGHT + 200, {"b.c": 50}).until(DAY)
    assert run.story == [(NIGHT + 60, "held"), (19 * HOUR, "act")]
    assert run.messages == ["low (2)\nb.a at 1\nb.b at 2 (1 more was held)"]


def test_a_muted_instance_stays_out_of_its_group():
    run = Driver(batteries()).set(0, {"b.a": 1, "b.b": 2}).mute(HOUR, "low:b.a").until(DAY)
    assert (run.acts, run.messages) == ([60, HOUR], ["b.b at 2", "b.a at 1"])


def test_an_open_group_outlives_a_reboot_that_took_its_keys():
    run = Driver(batteries()).set(0, {"b.a": 1, "b.b": 2}).until(10)
    run.reboot(after=HOUR)
    assert run.until(DAY).messages == ["low (2)\nb.a at 1\nb.b at 2"]


def test_an_escalation_passes_the_gap_once_even_if_the_key_has_gone():
    run = Driver(escalating()).set(0, x=1)
    assert "escalation: boss runs in 15m, unless somebody runs `shoal ack`" in reasons(run)
    run.expire(10, "x").until(DAY)
    assert story(run) == [(0, "act", "page"), (900, "act", "boss")]
    assert run.messages[1] == "Not acknowledged: x is 1"


def test_an_acknowledgement_stops_one_firing_and_outlives_a_reboot():
    run = Driver(escalating(repeat="10m", urgent=True))
    assert acknowledge(run, 0) == 0
    assert (acknowledge(run.set(0, x=1), 700), acknowledge(run, 701)) == (1, 0)
    run.reboot(after=60)
    run.set(800, x=2).set(2 * HOUR, x=0).set(3 * HOUR, x=1).until(3 * HOUR + 900)
    assert run.acts == [0, 600, 3 * HOUR, 3 * HOUR + 600, 3 * HOUR + 900]
    assert run.records("acknowledged")[0]["acknowledged_by"] == "ana"


def test_the_wait_begins_when_a_person_is_told():
    run = Driver(escalating(BOTH)).set(NIGHT, x=1).until(DAY)
    assert run.acts == [NIGHT, 19 * HOUR, 19 * HOUR + 900]


def test_a_mute_postpones_an_escalation_and_a_reboot_does_not_lose_it():
    run = Driver(escalating()).set(0, x=1).mute(HOUR).until(1000)
    run.reboot(after=100)
    assert story(run.until(DAY))[1:] == [(900, "held", "boss"), (HOUR, "act", "boss")]
    assert run.messages[1] == "Not acknowledged: x is 1"


def test_what_is_found_well_after_a_reboot_does_not_escalate():
    run = Driver(escalating()).set(0, x=1)
    run.reboot(after=HOUR)
    assert run.set(HOUR + 5, x=0).until(DAY).acts == [0]


def restarts(more="", **fields):
    """Down at 0 and 10 minutes, which uses up the restarts, and for a third time at 20."""
    text = f'[action.fix]\nkind = "log"\nlimit = "2/1h"\n{more}{BOSS}'
    run = Driver(text + rule("x", action="fix", resolved="boss", urgent=True, **fields) + ESCALATE)
    for minute, is_down in (0, True), (3, False), (10, True), (13, False), (20, True):
        run.set(minute * MINUTE, x=is_down)
    return run


def boss_heard(run):
    return [
        (run.time_of(d.record), d.record["outcome"]) for d in run.decisions if d.action == "boss"
    ]


@pytest.mark.parametrize(("fields", "wait"), [({}, 0), ({"group": "1m", "for_each": "x*"}, MINUTE)])
def test_a_restart_that_its_limit_holds_still_escalates(fields, wait):
    run = restarts(**fields).set(50 * MINUTE, x=False).until(HOUR)
    assert boss_heard(run) == [(35 * MINUTE + wait, "act"), (50 * MINUTE + wait, "resolved")]


def test_whoever_heard_that_a_limit_was_reached_hears_the_all_clear_and_no_digest_repeats_it():
    run = restarts(f'exhausted = "boss"\n{DIGEST}')
    run.restart()
    run.set(25 * MINUTE, x=False).until(DAY)
    assert boss_heard(run) == [(20 * MINUTE, "held"), (25 * MINUTE, "resolved")]
    assert "digest" not in [record["rule"] for record in run.records()]


@pytest.mark.parametrize(("instead", "heard"), [("boss", ["held", "resolved"]), ("note", [])])
def test_a_page_that_its_limit_held_is_in_the_digest_unless_a_person_was_told(instead, heard):
    sms = f'[action.sms]\nkind = "log"\ndisturbs = true\nlimit = "1/1h"\nexhausted = "{instead}"\n'
    run = Driver(sms + BOSS + DIGEST + rule("x", action="sms", resolved="boss", urgent=True))
    for minute, is_down in (0, True), (3, False), (20, True), (25, False):
        run.set(minute * MINUTE, x=is_down)
    assert [outcome for at, outcome in boss_heard(run) if at > 3 * MINUTE] == heard
    assert ("digest" in [record["rule"] for record in run.until(DAY).records()]) == (not heard)


def test_the_digest_leaves_out_a_restart_that_escalated_and_dates_a_page_by_its_firing():
    run = restarts(DIGEST + rule("y", "late", "page")).set(50 * MINUTE, x=False)
    run.set(NIGHT, y=True).set(NIGHT + HOUR, y=False).until(DAY)
    assert re.fullmatch(r"1 notice was held\n\w+ 00:00 late \(over at 01:00\)", run.messages[-1])


@pytest.mark.parametrize("action", ["page", BOTH])
def test_a_notice_that_waits_at_the_start_is_sent_though_its_key_expires(action):
    run = Driver(
        rule("down", "outage") + rule("x > 5", action=action, unless=["outage"], message="{x}")
    )
    run.set(1, x=9).expire(2, "x").until(MINUTE)
    assert (set(run.acts), set(run.messages)) == ({5}, {"9"})


def test_a_group_escalates_those_that_nobody_acknowledged():
    run = Driver(batteries() + ESCALATE + BOSS).set(0, {"b.a": 1, "b.b": 2, "b.c": 3})
    acknowledge(run, 100, "low", "b.b")
    assert run.until(DAY).acts == [60, 960]
    assert run.messages[1] == "Not acknowledged: low (2)\nb.a at 1\nb.c at 3"


def test_a_reload_may_add_change_or_remove_an_escalation():
    plain, longer = rule("x > 0", action="page"), escalating().replace("15m", "1h")
    for before, after, acts in (
        (plain, escalating(), [0, 1000]),
        (escalating(), longer, [0, HOUR]),
        (escalating(), plain, [0]),
    ):
        run = Driver(before).set(0, x=1)
        run.restart(after, after=100)
        assert run.until(DAY).acts == acts


def test_a_notice_tells_its_own_rules_held_notices_from_others():
    run = Driver(EVENTS + rule("x", action="page", on="each", message="m"))
    run.set(0, e="a").set(1, e="b").set(2, e="c").set(HOUR, x=1).set(HOUR + 1, x=1)
    run.set(HOUR + 2, e="d").set(2 * HOUR, x=1)
    assert run.messages[1:] == [
        "m (also held: 2 of door)",
        "m (1 more was held; also held: 1 of door)",
    ]


def digests(run):
    return [record for record in run.records("act") if record["rule"] == "digest"]


def test_the_digest_tells_once_of_what_was_lost_or_is_still_held_and_not_of_what_was_sent():
    text = EVENTS + rule("x", "sent", "page") + rule("y", "muted", "page") + DIGEST
    run = Driver(text).mute(2 * DAY, "muted").set(NIGHT, e="a", x=1, y=1).set(13 * HOUR, e="b")
    (digest,) = digests(run.set(DAY + HOUR, y=0).until(4 * DAY))
    assert digest["time"] == "2030-01-08T08:00:00+00:00"
    assert digest["message"] == (
        "3 notices were held\nTue 00:00 muted (still firing)\n"
        "Tue 01:00 door: b (2 times since 00:00)"
    )


def test_a_flood_is_counted_and_hides_no_other_rule():
    run = Driver(rule("f", "flood", "page", on="each", topic="{f}") + EVENTS + DIGEST)
    for number in range(1, 500):
        run.set(NIGHT, f=number)
    lines = digests(run.set(NIGHT + 1, e="opened").until(DAY))[0]["message"].split("\n")
    assert (lines[0], lines[-1], len(lines)) == ("500 notices were held", "and 480 of flood", 22)
    assert "Tue 00:00 door: opened" in lines


@pytest.mark.parametrize("day", [(2030, 3, 29), (2030, 10, 25)])
def test_there_is_one_digest_a_day_when_the_clocks_change(day):
    start = datetime(*day, 12, tzinfo=UTC).timestamp()
    run = Driver(EVENTS + DIGEST.replace("08:00", "02:30"), start, "Europe/Berlin")
    run.mute(9 * DAY, "door")
    for at in range(0, 3 * DAY, 20 * MINUTE):
        run.set(at, e="a")
    days = [record["time"][:10] for record in digests(run)]
    assert len(days) == len(set(days)) == 3


def test_a_digest_that_is_missed_muted_or_fails_loses_nothing():
    run = Driver(EVENTS + DIGEST).set(NIGHT, e="a").mute(6 * DAY)
    run.reboot(after=5 * DAY)
    (late,) = digests(run.until(7 * DAY))
    assert run.time_of(late) == NIGHT + 6 * DAY
    for _ in range(2):
        run.engine.failed(late, "page")
    assert [each["message"] for each in digests(run.until(10 * DAY))] == [late["message"]] * 2


@pytest.mark.parametrize("seed", range(4))
def test_restarts_change_no_decision(seed):
    text = batteries(BOTH, resolved=BOTH, repeat="2h") + ESCALATE
    text += rule("e", "ev", BOTH, by="e", on="each", group="5m", cooldown="1m")
    text += escalating(BOTH, repeat="1h", resolved="boss", unless=["low"]) + DIGEST
    rng, steady, restarted, at = random.Random(seed), Driver(text), Driver(text), 100
    for _ in range(100):
        at += rng.choice([1, 7, 45, 400, 5000])
        key, value = rng.choice(["b.a", "b.b", "x", "e", "ack"]), rng.choice([0, 1, 20, 30])
        for run in steady, restarted:
            if key == "ack":
                acknowledge(run, at, "low" if value else "r")
            else:
                run.set(at, {key: value}).until(at)
        restarted.restart()
        restarted.engine.notifier.started = NOON  # no pause for `unless` to settle
    said = [
        [(r["time"], r["outcome"], r["action"], r["message"]) for r in run.until(at).records()]
        for run in (steady, restarted)
    ]
    assert said[0] == said[1] and len(said[0]) > 30


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (rule("x", action=[]), "empty list"),
        (rule("x", action=["note", "note"]), "twice"),
        (rule("x", action=["note", "pgae"]), "no .action.pgae"),
        (rule("x", action=BOTH, actions=BOTH), "cannot be a list"),
        (rule("x", group="1m"), "has neither"),
        (batteries(attach=["x"]), "does nothing with `group`"),
        (batteries("ban") + '[action.ban]\nkind = "set"\nkey = "k"\nvalue = "{it}"\n', "{it}"),
        (escalating(on="each"), "never clears"),
        (rule("x") + ESCALATE, "no .action.boss"),
        (rule("x") + DIGEST, "none is held"),
        (EVENTS + DIGEST.replace("08:00", "8am"), "time of day"),
        (rule("x", "digest", "page") + DIGEST, "rename"),
    ],
)
def test_what_could_have_no_effect_is_refused(text, complaint):
    with pytest.raises(ConfigError, match=complaint):
        config_of(text)


def test_a_test_can_acknowledge_and_expect_groups_and_the_digest():
    text = escalating() + batteries("note") + EVENTS + DIGEST
    text += """
    [[test]]
    inputs = [{ at = 0, set = { x = 1, e = "a" } }, { at = "5m", ack = "r" }]
    until = "1d"
    expect = [{ rule = "r", action = "boss", count = 0 }, { rule = "digest", count = 1 }]
    [[test]]
    inputs = [{ at = 0, set = { "b.a" = 1, "b.b" = 1 } }]
    expect = [{ rule = "low", message = "low (2)", count = 1 }]
    [[test]]
    inputs = [{ at = 0, ack = "r" }]
    expect = [{ rule = "r", count = 0 }]
    """
    lines = review(Pipeline.compile(config_of(text))).lines
    assert "  escalates to boss 15m after its first notice, unless acknowledged" in lines
    assert lines[-4:] == [
        "test 1: passed",
        "test 2: passed",
        "test 3: FAILED",
        '  r: ack = "r" found nothing to acknowledge (at 0s)',
    ]


def test_an_acknowledgement_that_comes_late_leaves_a_later_firing_alone(board, tmp_path):
    board.declare("x", history=8)
    with closing(RuleLoop(*process_of(board, tmp_path, rule("x", action=BOTH)))) as loop:
        board.set("x", 1)
        loop.step()
        board.set("x", 0)
        board.set("x", 1)
        assert rule_client.acknowledge(board, "r", "ana") == [None]
        loop.step()
        loop.sender.step(0.0)
    assert [record["outcome"] for record in records(board)] == ["act", "act", "act", "held"]
    assert len(tasks(board)) == 3


def test_the_commands_say_what_will_really_happen(board, tmp_path):
    def say(command, *args):
        result = CliRunner().invoke(command, [*args, "--board", board.name])
        return str(result.exception) if result.exit_code else result.output

    board.set("shoal.daemon", {})
    with running(board, tmp_path, escalating(BOTH, urgent=True) + rule("y", "plain")):
        assert say(ack, "r") == "there is nothing to acknowledge: r is not firing"
        board.set("x", 1)
        page = eventually(lambda: records(board)[1:])[0]
        assert "by ana: this firing will not escalate" in say(ack, "r", "--by", "ana")
        assert "already acknowledged, by ana" in say(ack, "r")
        assert "ana acknowledged it" in say(why, "r")
        assert "r is urgent" in say(feedback, page["id"], "dislike")
        assert "holds nothing; note will still run" in say(mute, "plain")
        assert "is muted for 1d; note will still run" in say(mute, "r")
