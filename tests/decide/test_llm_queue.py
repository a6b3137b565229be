"""The model's part, with the calls answered by the test."""

import json

import pytest

from shoal.decide import llm_queue, prompt
from tests.decide.driver import DAY, HOUR, LLM, Driver, answer, rule

ASKING = rule("x", ask="Is it bad?") + LLM
EVENTS = rule("x", on="each", ask="Is it bad?", message="{x}") + LLM


@pytest.mark.parametrize(
    ("fields", "is_asked"),
    [
        ({}, False),
        ({"value": 0.7}, True),
        ({"value": 0.7, "urgency": 0.1}, False),
        ({"confidence": 0.69}, True),
        ({"confidence": 0.7}, False),
        ({"ask": "Is it?"}, True),
        ({"ask": "Is it?", "value": 0, "urgent": True}, False),
    ],
)
def test_only_unsure_rules_ask(fields, is_asked):
    run = Driver(rule("x", **fields) + LLM).set(0, x=1)
    assert (len(run.calls), len(run.acts)) == (is_asked, not is_asked)


@pytest.mark.parametrize(
    ("score", "outcome"), [(79, "act"), (78, "defer"), (58, "defer"), (57, "silence")]
)
def test_scores_are_fused(score, outcome):
    (record,) = Driver(ASKING).set(0, x=1).reply(2, answer(score)).records()
    assert (record["outcome"], record["system"]) == (outcome, "slow")
    assert record["score"] == pytest.approx(0.3 + 0.007 * score)


def test_a_rule_is_deferred_three_times_at_most_and_an_each_rule_never():
    run = Driver(ASKING).set(0, x=1)
    for at in (0, 120, 240, 360):
        run.reply(at, answer(70)).restart()
    assert run.until(HOUR).story == [(0, "defer"), (120, "defer"), (240, "defer"), (360, "silence")]
    assert Driver(EVENTS).set(0, x=1).reply(1, answer(70)).story == [(1, "silence")]


def test_a_deferred_rule_that_clears_is_not_asked_about_again():
    run = Driver(ASKING).set(0, x=1).reply(1, answer(70)).set(60, x=0).until(130)
    assert (run.story, run.calls) == ([(1, "defer")], {})


def test_an_answer_about_a_cleared_rule_is_dropped():
    assert Driver(ASKING).set(0, x=1).set(1, x=0).reply(2, answer(100)).story == []


def test_an_answer_is_dropped_if_a_heartbeat_rule_would_clear_at_its_next_look():
    run = Driver(rule("x", on="heartbeat", ask="?") + LLM).set(0, x=1)
    run.until(run.engine.heartbeat.next - run.start + 0.5)
    assert run.set(run.now, x=0).reply(run.now + 1, answer(100)).story == []
    assert not next(run.engine.instances()).firing


def test_the_model_chooses_among_the_rules_actions_and_words_only_an_unworded_notice():
    text = rule("x", on="each", ask="?", actions=["note", "page"]) + LLM
    run = Driver(text).set(0, x=1).reply(0, answer(100, "page")).set(1, x=1).reply(1, answer(100))
    assert [decision.action for decision in run.decisions] == ["page", "note"]
    assert run.messages == ["Have a look", "r"]


def test_questions_of_one_shape_share_a_call_through_a_reboot():
    run = Driver(EVENTS).set(0, x="disk 1 failed").set(1, x="disk 2 failed").set(2, x="fan stopped")
    run.reboot()
    assert len(run.calls) == 2
    assert run.reply(3, answer(100)).messages == ["disk 1 failed", "disk 2 failed"]


def test_attachments_are_of_the_instant_that_the_rule_fired():
    run = Driver(rule("x", ask="?", attach=["frame"]) + LLM).set(0, x=1, frame=b"then")
    run.set(1, frame=b"now").restart()
    assert run.reply(2, answer(100)).decisions[0].extra == {"attached": {"frame": b"then"}}


def test_the_queue_is_bounded():
    run = Driver(EVENTS)
    for length in range(llm_queue.MAX_QUESTIONS + 1):
        run.set(0, x="a" * (length + 1))
    assert len(run.calls) == llm_queue.MAX_CALLS_AT_ONCE
    assert [record["reason"] for record in run.records()] == [
        "fallback: too many questions are waiting"
    ]


@pytest.mark.parametrize(
    ("fields", "outcome"),
    [
        ({}, "act"),
        ({"value": 0.7}, "silence"),
        ({"value": 0.1, "fallback": "act"}, "act"),
        ({"fallback": "silence"}, "silence"),
    ],
)
def test_the_fallback_applies_with_no_model_a_failure_or_no_reply(fields, outcome):
    text = rule("x", ask="?", **fields)
    for run, reason in (
        (Driver(text).set(0, x=1), "there is no [llm]"),
        (Driver(text + LLM).set(0, x=1).reply(1, "it said 500"), "it said 500"),
        (Driver(text + LLM).set(0, x=1).until(HOUR), "no answer came within 1m5s"),
    ):
        (record,) = run.records()
        assert (record["outcome"], record["reason"]) == (outcome, f"fallback: {reason}")


def test_failures_open_the_breaker_with_one_alert_and_an_answer_closes_it():
    run = Driver(EVENTS).until(DAY)
    assert not run.calls
    for at in range(3):
        run.set(DAY + at, x=1).reply(DAY + at, "401")
    assert "breaker is open, because 401" in run.set(DAY + 30, x=1).records()[-1]["reason"]
    run.set(DAY + 70, x=1).set(DAY + 70, x="other")
    assert len(run.calls) == 1
    run.reply(DAY + 70, "401").set(DAY + 150, x=1)
    assert (len(run.engine.llm_queue.alerts), run.calls) == (1, {})
    run.set(DAY + 200, x=1).reply(DAY + 200, answer(0))
    assert not run.engine.llm_queue.is_breaker_open


def test_the_budget_outlives_a_reboot_and_returns_after_a_day():
    run = Driver(EVENTS + "max_calls_per_day = 2\n")
    run.set(0, x=1).reply(0, answer(0)).set(1, x=1).reply(1, answer(0)).reboot()
    assert "budget of 2 calls a day is spent" in run.set(2, x=1).records()[-1]["reason"]
    assert not run.calls
    assert run.set(DAY, x=1).calls


def test_the_model_is_told_the_values_their_history_the_context_and_the_feedback():
    run = Driver(rule("x > 5", ask="Is it bad?", context=["job"], message="at {x}") + LLM)
    run.set(0, job="backup", x=9).reply(0, answer(100)).feedback("dismiss")
    (call,) = run.set(30, x=1).set(60, x=7).calls.values()
    brief = json.loads(call.text)
    assert (brief["question"], brief["condition"]) == ("Is it bad?", "x > 5")
    seen = brief["observed"]
    assert (seen["values"], seen["context"]) == ({"x": 7}, {"job": "backup"})
    assert seen["recent_values"] == {"x": [["0s ago", 7], ["30s ago", 1], ["1m ago", 9]]}
    assert [(e["message"], e["feedback"]) for e in seen["earlier_decisions"]] == [
        ("at 9", "dismiss")
    ]


def test_a_huge_value_is_cut_to_fit_the_prompt():
    (call,) = Driver(EVENTS).set(0, x=["word " * 2000] * 200).calls.values()
    assert len(call.text) <= prompt.MAX_PROMPT


GOOD = {"reason": "a\x1b[2J\nb", "wording": "w", "action": "note"} | dict.fromkeys(
    ("urgency", "relevance", "interruption_cost", "score"), 50
)


@pytest.mark.parametrize(
    "reply",
    [
        json.dumps(GOOD)[:-9],
        "[" * 100_000,
        "Sure! " + json.dumps(GOOD),
        json.dumps({"score": 90}),
        *(json.dumps(GOOD | {"score": score}) for score in (101, -1, 0.9, "90", True, None)),
        json.dumps(GOOD | {"action": "reboot"}),
    ],
    ids=range(11),
)
def test_an_invalid_reply_is_refused(reply):
    with pytest.raises(ValueError, match="the model"):
        prompt.parse_answer(reply, ["note"])


def test_a_valid_reply_gives_plain_text_and_nothing_more():
    parsed = prompt.parse_answer(json.dumps(GOOD | {"argv": ["rm"]}), ["note"])
    assert parsed == prompt.Answer("a [2J b", 50, 50, 50, 50, "w", "note")
    assert set(prompt.schema(["note"])["required"]) == set(GOOD)
    assert all(f'"{name}"' in prompt.INSTRUCTIONS for name in GOOD)


CHOOSING = rule("x", on="each", ask="?", message="{x}", actions=["note", "other"]) + LLM


def test_a_decision_says_if_the_model_saw_another_event():
    run = Driver(EVENTS).set(0, x="disk 1 failed").set(1, x="disk 2 failed").reply(2, answer(100))
    first, second = (record["reason"] for record in run.records())
    assert "shared" not in first and "shared call: it saw only 'disk 1 failed'" in second


def test_a_choice_of_action_is_shared_only_by_the_very_same_event():
    run = Driver(CHOOSING)
    for amount in *range(100), 0:
        run.set(0, x=f"I want {amount} back")
    run.reboot()
    run.reply(1, answer(100, "other"))
    assert run.messages == ["I want 0 back"] * 2
    assert run.engine.llm_queue.waiting("r") == 99


@pytest.mark.parametrize(("score", "alerts"), [(75, 1), (10, 0)])
def test_a_chosen_action_that_scores_too_low_is_not_dropped_silently(score, alerts):
    run = Driver(CHOOSING).set(0, x="I will sue you")
    assert json.loads(next(iter(run.calls.values())).text)["least_score"] == 79
    (record,) = run.reply(1, answer(score, "other")).records("silence")
    assert "it chose other, which needs 79 to run" in record["reason"]
    assert len(run.engine.llm_queue.alerts) == alerts


def test_the_model_sees_a_trigger_that_the_condition_does_not_read_and_its_nested_past():
    run = Driver(rule("true", trigger="x", ask="?") + LLM)
    run.set(0, x={"tags": [1]}).reply(0, answer(0)).set(1, x={"tags": [2]})
    seen = json.loads(next(iter(run.calls.values())).text)["observed"]
    assert seen["values"] == {"x": {"tags": [2]}}
    assert [value for _, value in seen["recent_values"]["x"]] == [{"tags": [2]}, {"tags": [1]}]


def test_a_call_that_was_under_way_when_the_breaker_opened_is_no_trial():
    run = Driver(EVENTS)
    for value in "abcd":
        run.set(0, x=value)
    for _ in range(4):
        run.reply(1, "500")
    assert not run.set(59, x="e").calls
    assert run.set(62, x="f").calls


@pytest.mark.parametrize(("key", "outcome"), [("x", "act"), ("outage", "held")])
def test_unless_does_not_hold_an_event_for_a_later_one_that_came_while_it_waited(key, outcome):
    text = rule(f'{key} == "smoke"', "urgent", trigger=key, urgent=True)
    run = Driver(text + rule("true", trigger="x", unless=["urgent"], ask="Is it bad?") + LLM)
    run.set(10, x="towels").set(11, {key: "smoke"}).reply(12, answer(100))
    assert [r["outcome"] for r in run.records() if r["message"] == "r: towels"] == [outcome]


def test_the_model_sees_an_event_with_no_value_of_by_alone():
    run = Driver(rule("true", trigger="m", by='m["plate"]', ask="Is it bad?") + LLM)
    run.set(0, m={"text": "first"}).reply(1, answer(100)).set(2, m={"text": "second"})
    (call,) = run.calls.values()
    assert "second" in call.text and "first" not in call.text
