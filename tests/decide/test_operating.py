"""What an operator counts on: shares, heartbeats, reloads in an incident, mutes and mornings."""

import pytest
from click.testing import CliRunner

from shoal import ShoalError
from shoal.decide.explain import explain
from shoald.cli.why import ack, mute, why
from shoald.config import ConfigError
from shoald.process.capture_keys import failing_key
from tests.decide.driver import DAY, HOUR, MINUTE, Driver, config_of, rule
from tests.decide.live import messages, running

SHARE = 'count_over(log["bad"] == 1, "2m") / count_over(log, "2m")'
ESCALATES = 'escalate = { after = "15m", action = "other" }\n'


def test_a_share_of_an_empty_window_is_quietly_unknown_and_escalates_as_it_fired():
    text = rule(f"{SHARE} > 0.5", message=f"{{{SHARE}:.0%}}", resolved="note") + ESCALATES
    run = Driver(text).set(0, log={"bad": 1}).until(HOUR)
    assert (run.messages, run.errors) == (["100%", "Still firing: 100%"], [])


def test_an_escalation_does_not_quote_values_that_would_not_have_fired():
    run = Driver(rule("x > 5", clear="x < 0", message="{x}") + ESCALATES).set(0, x=9).set(1, x=0)
    assert run.until(HOUR).messages == ["9", "Still firing: 9"]


def test_a_reminder_repeats_what_was_said_rather_than_say_unknown():
    run = Driver(rule("x", message='{avg_over(y, "1m")}', repeat="5m")).set(0, x=1, y=4)
    assert run.until(5 * MINUTE).set(590, y=2).until(600).messages == ["4.0", "4.0", "2.0"]


@pytest.mark.parametrize("field", ["when", "clear", "message", "topic", "value", "urgency", "by"])
def test_an_error_names_the_field_that_failed(field):
    fields = {"when": "x"} | {field: "{x / 0}" if field in ("message", "topic") else "x / 0"}
    run = Driver(rule(**fields)).set(0, x=1).set(1, x=1)
    assert run.errors[0] == ("r", f"`{field}` fails: division by zero")


@pytest.mark.parametrize(
    ("when", "advice"),
    [
        (f"{SHARE} > 0 and {SHARE} > 5%", r"> 5%' is not .* at its end.*write 0.05"),
        ("x > 5% and y", r"at 'and y'.*write 0.05"),
        ("avg_over(x, 5m) > 1", 'in quotes, as in "5m"'),
    ],
)
def test_a_syntax_error_says_where_and_what_to_write(when, advice):
    with pytest.raises(ConfigError, match=advice):
        config_of(rule(when))


@pytest.mark.parametrize("action", ["note", ["note", "other"]])
@pytest.mark.parametrize(
    ("old", "new", "times"),
    [
        (None, "100s", [0, 100, 200]),
        ("1h", "100s", [0, 100, 200]),
        ("100s", "200s", [0, 200]),
        ("100s", None, [0]),
        (None, "30s", [0, 50, *range(80, 251, 30)]),
    ],
)
def test_a_reload_of_repeat_reaches_a_rule_that_is_firing(action, old, new, times):
    before, after = (rule("x", action=action, **{"repeat": r} if r else {}) for r in (old, new))
    run = Driver(before).set(0, x=1).until(50)
    run.restart(after)
    assert sorted(set(run.until(250).acts)) == times


def test_a_key_that_never_came_keeps_its_age_through_reboots():
    run = Driver(rule('age(export) > "26h"')).until(20 * HOUR)
    run.reboot(after=HOUR)
    run.reboot(after=HOUR)
    assert run.until(2 * DAY).acts == [pytest.approx(26 * HOUR, abs=0.01)]


def test_a_key_that_came_is_not_thought_old_after_a_reboot():
    run = Driver(rule('age(sensor) > "1m"')).set(1, sensor=1)
    run.reboot(after=HOUR)
    assert run.until(HOUR + 30).acts == []


def test_a_failed_commands_output_may_fire_an_alarm_but_clears_none():
    text = '[capture.x]\nkind = "command"\nargv = ["find"]\nevery = "1m"\n'
    run = Driver(text + rule('x != ""', resolved="note") + rule('"a" not in x', "lacks"))
    run.set(0, {"x": "a", "x.error": ""}).set(60, {"x": "", "x.error": "no such directory"})
    run.restart()
    run.set(120, {"x": "", "x.error": ""})
    assert run.story == [(0, "act"), (60, "act"), (120, "resolved")]


@pytest.mark.parametrize("more", [{}, {"topic": "web"}, {"topic": "web", "group": "1s"}])
@pytest.mark.parametrize(("muted", "held"), [("*:img", {"a", "b"}), ("a:img", {"a"})])
def test_a_value_is_muted_in_one_rule_or_all_whatever_their_topics(more, muted, held):
    rules = (rule("host", name, "page", by="host", urgent=True, **more) for name in "ab")
    run = Driver("".join(rules)).mute(HOUR, muted).set(1, host="img").set(5, host="api").until(9)
    assert {(r["rule"], r["key"]) for r in run.records("held")} == {(n, "img") for n in held}
    assert len(run.acts) == 4 - len(held)


def morning(**fields):
    text = '[governor]\ndigest = { at = "07:00", action = "page" }\n'
    text += rule("cert", "cert", "page", message="{cert}", resolved="page", **fields)
    text += rule("spool", "spool", "page") + rule("app", "app", "page", on="each")
    return Driver(text + rule("down", "down", "page", urgent=True))


def test_a_digest_at_the_end_of_quiet_hours_is_the_mornings_one_message():
    run = morning().set(13 * HOUR, cert="soon", spool=1, app=1).set(14 * HOUR, down=1)
    page, digest = run.until(DAY).messages
    assert page == "down"
    assert digest.splitlines()[1:] == [
        "Tue 01:00 app",
        "Tue 01:00 cert: soon (still firing)",
        "Tue 01:00 spool (still firing)",
    ]
    assert run.set(DAY, cert="").messages[2:] == ["Resolved: "]


def test_reminders_count_from_the_digest():
    assert morning(repeat="3h").set(13 * HOUR, cert="soon").until(23 * HOUR).acts == [
        19 * HOUR,
        22 * HOUR,
    ]


def test_what_the_digest_would_cut_or_cannot_send_goes_out_by_itself():
    assert morning().set(13 * HOUR, cert="a" * 200).until(DAY).messages == ["a" * 200]
    run = morning().mute(DAY, "digest").set(13 * HOUR, cert="soon")
    assert run.until(20 * HOUR).messages == ["soon"]


def test_mute_ack_and_why_take_the_same_names(board, tmp_path):
    def shoal(command, *words):
        try:
            words = *words, "--board", board.name
            return CliRunner().invoke(command, words, catch_exceptions=False).output
        except ShoalError as error:
            return str(error)

    fields = {"by": 'log["host"]', "urgent": True}
    text = rule('count_over(log["bad"] == 1, "1h") > 0', "errors", "page", **fields)
    text += rule('log["bad"]', "slow", "page", **fields) + rule("x", "plain")
    with running(board, tmp_path, text):
        board.set("shoal.daemon", {})  # so that each command waits for the rules
        board.set("log", {"host": "img.example", "bad": 0})
        board.set("log", {"host": "api.example", "bad": 1})
        messages(board, 2)
        for command in mute, ack, why:
            assert 'write "errors:img.example", or "*:img.example"' in shoal(command, "img.example")
            assert 'did you mean "errors:img.example"?' in shoal(command, "erors:img.example")
        assert "api.example" not in shoal(mute, "new.example")
        assert 'not seen "img.exmple" lately, only "img.example"' in shoal(
            mute, "errors:img.exmple"
        )
        assert "plain has no `by`" in shoal(mute, "plain:img.example")
        assert shoal(mute, "*:img.example") == '"*:img.example" is muted for 1d\n'
        for topic in "errors:img.example", "img.example":
            assert shoal(mute, topic, "--off").startswith(
                f'"{topic}" has no mute of its own to lift; still muted: "*:img.example"'
            )
        said = shoal(why, "errors", "img.example")
        assert '"*:img.example" is muted' in said and "api.example" not in said
        assert "errors for gone is not firing: nothing is under way" in shoal(why, "errors:gone")
        assert shoal(why, "*:api.example").count("for api.example is firing") == 2
        assert shoal(ack, "*:api.example").count("is acknowledged") == 2
        assert shoal(mute, "*:img.example", "--off").startswith('"*:img.example" is unmuted')
        board.set(failing_key("log"), {"message": "no line fits", "time": 0.0})
        assert "the capture log is failing: no line fits" in shoal(why, "errors")
        assert "failing" not in shoal(why, "plain")


@pytest.mark.parametrize(
    ("when", "said"),
    [
        ('app["severity"] == "error"', 'app has no field "severity"; it has level, user'),
        ('count_over(app["levl"] == 1, "1m") > 0', 'did you mean "level"?'),
        ('key("app")["user"]["name"]', 'has no field "name"; it has id'),
    ],
)
def test_why_names_a_field_that_is_missing(when, said):
    run = Driver(rule(when)).set(0, app={"level": "error", "user": {"id": 1}})
    why = explain(run.engine, next(run.engine.instances()))["why"]
    assert [said in line for line in why if "no field" in line] == [True]


@pytest.mark.parametrize("split", [{}, {"for_each": "x*"}, {"by": 'x["host"]'}, {"group": "1s"}])
def test_the_all_clear_may_have_its_own_words(split):
    split = {"for_each": "x*", **split} if "group" in split else split
    wording = {"message": "down", "resolved_message": 'back at {x["load"]}, {spare}'}
    run = Driver(rule('x["load"] > 5', resolved="note", **wording, **split)).set(0, spare="ok")
    run.set(1, x={"host": "a", "load": 9}).set(10, x={"host": "a", "load": 2}).until(20)
    assert [record["message"] for record in run.records()] == ["down", "back at 2, ok"]


def test_a_group_lists_each_all_clear_in_its_own_words():
    fields = {"for_each": "b.*", "group": "5s", "resolved_message": "{it_key} is charged"}
    run = Driver(rule("it < 15", resolved="note", **fields)).set(0, {"b.x": 1, "b.y": 1})
    run.set(1, {"b.x": 99}).set(6, {"b.y": 99}).until(20)
    assert run.records()[-1]["message"] == "Resolved: r (2)\nb.x is charged\nb.y is charged"


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"resolved_message": "back"}, "does nothing without `resolved`"),
        ({"resolved_message": " ", "resolved": "note"}, "is empty"),
        ({"resolved_message": "{it}", "resolved": "note"}, "need a `for_each`"),
    ],
)
def test_an_all_clear_that_cannot_work_is_refused(fields, why):
    with pytest.raises(ConfigError, match=f"resolved_message.*{why}"):
        config_of(rule("x", **fields))


DESK = """
[action.desk]
kind = "log"
disturbs = true
[governor]
quiet_hours = "19:00-07:30"
digest = { at = "07:30", action = "desk" }
"""
MORNING = 19.5 * HOUR


@pytest.mark.parametrize(
    ("at", "urgent", "heard"),
    [("07:30", False, MORNING), ("07:30", True, 9 * HOUR), ("12:00", False, 9 * HOUR)],
)
def test_an_all_clear_at_night_waits_only_for_a_morning_digest(at, urgent, heard):
    text = rule("x", "site", "desk", resolved="desk", urgent=urgent)
    run = Driver(text + DESK.replace('at = "07:30"', f'at = "{at}"'))
    run.set(0, x=True).set(9 * HOUR, x=False).restart()
    sent = [each for each in run.until(2 * DAY).records() if each["task"]]
    assert [run.time_of(each) for each in sent] == [0, heard]
    assert sent[1]["message"].endswith("Resolved: site")


def test_an_escalation_that_the_digest_shows_is_not_sent_again():
    text = rule("x", "site", resolved="desk") + 'escalate = { after = "12m", action = "desk" }\n'
    run = Driver(text + DESK).set(17 * HOUR, x=True).set(22 * HOUR, x=False).until(2 * DAY)
    sent = [each for each in run.records() if each["task"] and each["action"] == "desk"]
    assert [(run.time_of(each), each["message"].split("\n")[-1]) for each in sent] == [
        (MORNING, "Tue 05:00 site (still firing)"),
        (22 * HOUR, "Resolved: site"),
    ]


def test_a_trigger_fires_for_an_event_that_has_no_value_of_by():
    run = Driver(rule("true", trigger="m", by='m["flat"]', message='{m["id"]}'))
    for at, flat in enumerate([{"flat": "1A"}, {"flat": ""}, {"flat": None}, {}]):
        run.set(at, m={"id": at} | flat).restart()
    run.expire(5, "m")
    found = [(each["message"], each["key"]) for each in run.records()]
    assert found == [("0", "1A"), ("1", "(none)"), ("2", "(none)"), ("3", "(none)")]


def test_a_window_counts_no_event_that_has_no_value_of_by():
    run = Driver(rule('count_over(m, "1m") > 0', trigger="m", by='m["ip"]'))
    assert [each["key"] for each in run.set(0, m={"ip": "a"}).set(1, m={}).records()] == ["a"]


@pytest.mark.parametrize("event", [{}, {"text": None}, {"text": 7}, {"text": "a lamp"}])
@pytest.mark.parametrize("cause", [{"trigger": "m"}, {"on": "each"}])
def test_unless_takes_every_event_that_the_other_rule_does_not(event, cause):
    text = rule('matches(m["text"], "gun")', "urgent", **cause)
    run = Driver(text + rule("true", "rest", trigger="m", unless=["urgent"]))
    run.set(10, m={"text": "a gun"}).set(11, m=event)
    assert [each["rule"] for each in run.records("act")] == ["urgent", "rest"]


def test_a_value_that_was_never_written_can_be_missed_by_a_rule_of_its_own():
    text = rule('count_over(log["host"] == "db1", "5m") == 0', for_="5m")
    assert Driver(text).until(HOUR).acts == [5 * MINUTE]


def test_the_digest_says_when_a_trouble_was_over():
    run = Driver(rule("x", "mains", "desk") + DESK).set(8 * HOUR, x=True).set(9 * HOUR, x=False)
    assert run.until(DAY).messages[-1].endswith("Mon 20:00 mains (over at 21:00)")


@pytest.mark.parametrize("action", ["fix", ["note", "fix"]])
def test_an_escalation_with_no_after_comes_at_the_limit(action):
    text = '[action.fix]\nkind = "log"\nlimit = "3/1h"\n'
    text += rule("x", action=action, repeat="5m", resolved="page", urgent=True)
    run = Driver(text + 'escalate = { action = "page" }\n').set(0, x=True).set(MINUTE, x=False)
    run.set(10 * MINUTE, x=True).until(12 * MINUTE).restart()
    run.set(3 * HOUR, x=False)
    pages = [each for each in run.records() if each["action"] == "page"]
    assert [(run.time_of(each), each["message"]) for each in pages] == [
        (20 * MINUTE, "fix has reached its limit: r"),
        (3 * HOUR, "Resolved: r"),
    ]
    with pytest.raises(ConfigError, match="after: is required"):
        config_of(rule("x") + 'escalate = { action = "page" }\n')


@pytest.mark.parametrize("split", [{}, {"by": 'log["host"]'}, {"action": ["note", "other"]}])
@pytest.mark.parametrize(
    ("captures", "comes_back", "heard"),
    [({"log"}, True, set()), ({"log"}, False, {105}), (set(), True, {20})],
)
def test_a_source_is_not_silent_because_the_daemon_was_stopped(split, captures, comes_back, heard):
    run = Driver(rule("age(log) >= 10", **split)).set(10, log={"host": "a"})
    run.restart(after=90, captures=captures)
    if comes_back:
        run.set(101, log={"host": "a"})
    assert set(run.until(110).acts) == heard


def test_the_digest_has_each_all_clear_of_a_group_and_says_what_is_firing_again():
    fields = {"for_each": "h.*", "group": "1m", "resolved": "desk"}
    run = Driver(rule("it", "s", "desk", **fields) + DESK).set(0, {"h.a": True, "h.b": True})
    run.set(9 * HOUR, {"h.a": False}).set(10 * HOUR, {"h.b": False}).restart()
    run.set(11 * HOUR, {"h.b": True}).until(DAY)
    (digest,) = (each for each in run.records() if each["rule"] == "digest")
    assert digest["message"].split("\n")[1:] == [
        "Mon 21:00 Resolved: s:h.a",
        "Mon 22:00 Resolved: s:h.b (firing again)",
        "Mon 23:00 s:h.b (still firing)",
    ]


@pytest.mark.parametrize(("muted_for", "heard"), [(3 * DAY, 9 * HOUR), (10 * HOUR, MORNING)])
def test_an_all_clear_does_not_wait_for_a_digest_that_will_be_muted(muted_for, heard):
    run = Driver(rule("x", "site", "desk", resolved="desk") + DESK).mute(muted_for, "digest")
    run.set(0, x=True).set(9 * HOUR, x=False).until(2 * DAY)
    assert [run.time_of(each) for each in run.records() if each["task"]] == [0, heard]


def test_an_all_clear_that_a_limit_holds_is_not_counted_as_an_alarm():
    text = rule("x", "site", "desk", resolved="desk")
    text += DESK.replace("[governor]", 'limit = "1/2h"\n[governor]')
    run = Driver(text).set(0, x=True).set(600, x=False)
    run.restart(text.replace("digest =", "# digest ="))
    assert run.errors[0][1].endswith(": 1 of site (resolved)")


def test_an_all_clear_that_finds_no_line_in_the_digest_is_not_counted_as_an_alarm():
    text = "".join(rule(f"k{n}", f"r{n}", "desk", on="each") for n in range(20))
    run = Driver(text + rule("x", "site", "desk", resolved="desk") + DESK).set(0, x=True)
    run.set(9 * HOUR, {f"k{n}": 1 for n in range(20)}).set(10 * HOUR, x=False)
    assert run.until(DAY).messages[-1].endswith("\nand 1 of site (resolved)")


def test_removing_the_digest_says_once_what_it_was_still_to_tell():
    text = rule("x", "site", "desk", resolved="desk") + DESK
    run = Driver(text).set(0, x=True).set(9 * HOUR, x=False)
    run.restart(text.replace("digest =", "# digest ="))
    run.until(DAY).restart()
    why = "it was removed before it had told of these held notices: 1 of site (resolved)"
    assert run.errors == [("digest", why)]


def test_a_reload_that_takes_after_away_escalates_nothing_before_the_limit():
    text = '[action.fix]\nkind = "log"\nlimit = "3/1h"\n' + rule("x", action="fix")
    run = Driver(text + 'escalate = { after = "1h", action = "page" }\n').set(0, x=True).until(60)
    run.restart(text + 'escalate = { action = "page" }\n')
    assert [each["action"] for each in run.until(2 * HOUR).records()] == ["fix"]


def test_a_write_at_the_very_time_of_the_digest_makes_no_second_message():
    run = Driver(rule("x > 3", "r", "desk") + DESK).set(16 * HOUR, x=5).set(17 * HOUR, x=0)
    run.set(18 * HOUR, x=5).set(MORNING, x=5).until(DAY)
    assert run.messages == ["2 notices were held\nTue 06:00 r (2 times since 04:00, still firing)"]
