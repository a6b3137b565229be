"""Actions whose signatures ask for an event and arguments, on a virtual clock."""

import asyncio
import json
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from functools import partial
from typing import Annotated, Literal

import msgspec
import pydantic
import pytest

from shoal import Permanent, ShoalError
from shoal.decide import prompt
from shoal.decide.arguments import check_arguments
from shoal.tasks import Task
from shoald import App, ConfigError
from shoald.backtest.check_report import review
from shoald.config._digests import Digests
from shoald.config.app_source import AppSource
from shoald.kinds.action import ActionInput
from shoald.llm import without_bounds
from shoald.pipeline import Pipeline
from shoald.process.signature import fields_for


@dataclass
class Ticket:
    id: str
    customer: str
    text: str = "hello"


class Address(pydantic.BaseModel):
    title: str
    floor: int = pydantic.Field(ge=0)


def refund(ticket: Ticket, amount: Annotated[float, msgspec.Meta(gt=0)], note: str = "none"):
    """Pay the customer back.

    This is not for the model.
    """
    return {"id": ticket.id, "amount": amount, "note": note}


def escalate(ticket: Ticket):
    return ticket.id


def inbox(**of_refund):
    app = App("inbox", llm={"url": "http://127.0.0.1:1/v1", "model": "none"})
    app.action(result="escalated")(escalate)
    app.action("page", kind="log")
    app.action(result="refunded", **of_refund)(refund)
    choices = {"actions": [refund, escalate], "action": escalate}
    app.rule("triage", trigger="ticket", by='ticket["customer"]', ask="What now?", **choices)
    return app


def refunding(amount):
    return lambda question: {"action": "refund", "arguments": {"amount": amount}}


def story(sim):
    return [(each["outcome"], each["action"]) for each in sim.decisions]


@pytest.mark.parametrize("written", [Ticket("t1", "ann"), {"id": "t1", "customer": "ann"}])
@pytest.mark.parametrize(
    "fields",
    [
        {"trigger": ["ticket", "other"]},
        {"on": "each", "when": 'ticket["id"] != blocked'},
        {"when": 'ticket["id"] != blocked', "for_": "1s"},
        {"for_each": "tick*", "when": 'it["id"] != ""'},
        {"by": 'ticket["customer"]', "when": 'count_over(ticket, "1h") > 0'},
    ],
)
def test_an_action_gets_the_event_as_its_own_class(fields, written):
    app, got = App("inbox"), []

    def note(ticket: Ticket, decision, task: Task, *, untouched=got):
        untouched.append((ticket, decision["rule"], task.kind))

    app.rule("r", action=note, **fields)
    with app.simulate(actions=True) as sim:
        sim.set("blocked", "t0")
        sim.set("ticket", written)
        sim.advance("2s")
    assert got == [(Ticket("t1", "ann"), "r", "note")]


def test_an_event_of_another_type_never_reaches_the_function():
    app = App("inbox")
    app.rule("r", trigger="ticket", action=escalate)
    with app.simulate(actions=True) as sim, pytest.raises(Permanent, match="lacks 'customer'"):
        sim.set("ticket", {"id": "t1"})


def test_the_model_fills_the_arguments_and_a_rule_reads_the_result():
    app, asked = inbox(), []
    app.rule("big", trigger="refunded.output", when='refunded.output["amount"] > 5', action="page")

    def model(question):
        asked.append(question)
        return {"action": "refund", "arguments": {"amount": 7}, "score": 10}

    with app.simulate(actions=True, model=model) as sim:
        sim.set("ticket", Ticket("t1", "ann"))
        assert sim.get("refunded.output") == {"id": "t1", "amount": 7.0, "note": "none"}
    assert story(sim) == [("act", "refund"), ("act", "page")]
    assert sim.decisions[0]["arguments"] == {"amount": 7}
    assert asked[0]["purposes"] == {"refund": "Pay the customer back."}
    assert list(asked[0]["parameters"]["refund"]) == ["amount", "note"]
    assert asked[0]["observed"]["values"]["ticket"]["id"] == "t1"


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ({}, "amount is missing"),
        ({"amount": "7"}, "not of the type number"),
        ({"amount": True}, "not of the type number"),
        ({"amount": -1}, "must be over 0"),
        ({"amount": 1, "ticket": {"id": "t9", "customer": "eve"}}, "ticket is unknown"),
        ({"amount": 1, "note": "x" * 20_000}, "over 16,000 characters"),
    ],
)
def test_wrong_arguments_from_the_model_lead_to_the_fallback(arguments, why):
    with inbox().simulate(model=lambda _: {"action": "refund", "arguments": arguments}) as sim:
        sim.set("ticket", Ticket("t1", "ann"))
    assert story(sim) == [("act", "escalate")] and why in sim.decisions[0]["reason"]


def test_the_model_sees_the_earlier_events_of_that_customer_alone():
    asked = []
    with inbox().simulate(model=lambda q: asked.append(q) or {"action": "escalate"}) as sim:
        for number, customer in enumerate(["ann", "bob", "ann"]):
            sim.set("ticket", Ticket(f"t{number}", customer))
            sim.advance("1h")
    seen = asked[-1]["observed"]
    assert [value["id"] for _, value in seen["recent_values"]["ticket"]] == ["t2", "t0"]
    assert [each["action"] for each in seen["earlier_decisions"]] == ["escalate"]
    assert "recent_values" not in asked[1]["observed"]


def test_each_customer_has_a_limit_and_each_held_event_goes_to_exhausted():
    app = inbox(limit="1/1d", limit_by='ticket["customer"]', exhausted=escalate)
    with app.simulate(actions=True, model=refunding(5)) as sim:
        for number, customer in enumerate(["ann", "bob", "ann", "ann"]):
            sim.set("ticket", Ticket(f"t{number}", customer))
        assert sim.get("escalated.output") == "t3"
        sim.advance("1d")
        sim.set("ticket", Ticket("t4", "ann"))
    assert [(each["outcome"], each.get("exhausted")) for each in sim.decisions] == [
        *[("act", None)] * 2,
        *[("held", "escalate")] * 2,
        ("act", None),
    ]
    assert sim.decisions[2]["reason"] == (
        "refund has reached its limit of 1/1d for ann (the model chose refund: the test says so)"
    )


@pytest.mark.parametrize(
    ("when", "amount", "waits"),
    [
        ("amount > 50", 50, False),
        ("amount > 50", 51, True),
        ('ticket["customer"] == "ann" and note == "none"', 1, True),
        ('ticket["customer"] == "bob"', 1, False),
        ("absent > 50", 1, True),
        ("note > 50", 1, True),
    ],
)
def test_approval_is_skipped_only_if_its_condition_is_false(when, amount, waits):
    app = inbox(approve={"via": "page", "when": when})
    with app.simulate(actions=True, model=refunding(amount)) as sim:
        sim.set("ticket", Ticket("t1", "ann"))
        assert ("approval" in sim.decisions[0], sim.get("refunded.ok", False)) == (waits, not waits)


class Speed(Enum):
    AIR = "air"
    SEA = "sea"


def send(ticket: Ticket, speed: Speed = Speed.AIR, stops: tuple[str, ...] = ("oslo",)):
    pass


@pytest.mark.parametrize(
    ("when", "waits"),
    [('speed == "air"', True), ('speed == "sea"', False), ('stops == ["oslo"]', True)],
)
def test_the_condition_of_an_approval_sees_the_defaults_that_the_function_gets(when, waits):
    app = App("inbox")
    app.action("page", kind="log")
    app.action(approve={"via": "page", "when": when})(send)
    app.rule("r", trigger="ticket", action=send)
    with app.simulate(actions=True) as sim:
        sim.set("ticket", Ticket("t1", "ann"))
    assert ("approval" in sim.decisions[0]) == waits


def test_a_long_argument_hides_no_other_from_whoever_approves():
    delivery = Pipeline.compile(inbox()._config()).rules.deliveries["refund"]
    task = Task("t", "refund", {"note": "x" * 5000, "amount": 900, "ticket": {"id": "t1"}})
    would = delivery.action.describe(ActionInput(task, delivery.templates))
    assert 'amount=900, ticket={"id": "t1"}' in would[:200]


@pytest.mark.parametrize(("last", "calls"), [("t2", 2), ("t3", 3)])
def test_a_held_answer_is_never_applied_to_another_event(last, calls):
    app, asked = App("inbox", llm={"url": "http://127.0.0.1:1/v1", "model": "none"}), []
    app.action(result="refunded", limit="1/1h")(refund)
    choices = {"actions": [refund, escalate], "action": escalate}
    app.rule("r", when='ticket["text"] == "broken"', ask="What now?", **choices)

    def model(question):
        asked.append(question["observed"]["values"]["ticket"]["id"])
        return {"action": "refund", "arguments": {"amount": int(asked[-1][1:])}}

    with app.simulate(actions=True, model=model) as sim:
        for id, text in ("t1", "broken"), ("t1", "fine"), ("t2", "broken"), (last, "broken"):
            sim.set("ticket", Ticket(id, "ann", text))
            sim.advance("1m")
        sim.advance("1h")
        assert sim.get("refunded.output") == {"id": last, "amount": int(last[1:]), "note": "none"}
    assert len(asked) == calls


@pytest.mark.parametrize("ending", ["approved", "denied", "lapsed"])
def test_a_test_can_answer_a_request_or_let_it_lapse(ending):
    approve = {"via": "page", "within": "10m"}
    app = inbox(approve=approve, on_failure=escalate, limit="1/1d")
    with app.simulate(actions=True, model=refunding(900)) as sim:
        sim.set("ticket", Ticket("t1", "ann"))
        id = sim.decisions[0]["id"]
        sim.advance("9m")
        if ending != "lapsed":
            (sim.approve if ending == "approved" else sim.deny)(id)
        sim.advance("2m")
        assert sim.decisions[0]["approval"]["state"] == ending
        assert (sim.get("refunded.ok"), sim.get("escalated.output")) == (
            (True, None) if ending == "approved" else (None, "t1")
        )
        with pytest.raises(ShoalError, match="waits"):
            sim.approve(id)
        sim.set("ticket", Ticket("t2", "ann"))
        last = [each for each in sim.decisions if each["rule"] == "triage"][-1]
        assert last["outcome"] == ("held" if ending == "approved" else "act")


def untyped(ticket: Ticket, amount):
    pass


@pytest.mark.parametrize(
    ("declare", "why"),
    [
        (lambda a: a.action(untyped), "needs a default for amount"),
        (lambda a: a.rule("r", trigger="t", action=refund), "give the rule an `ask`"),
        (lambda a: a.rule("r", trigger="t", ask="?", action=refund), "while the model is down"),
        (lambda a: a.rule("r", when="t", action="page", resolved=refund), "nothing gives it"),
        (lambda a: a.rule("r", when="a and b", action=escalate), "may be a or b"),
        (lambda a: a.rule("r", schedule="0 0 * * *", action=escalate), "there is none"),
        (lambda a: a.rule("r", when="it", for_each="*", group="1m", action=escalate), "one event"),
        (lambda a: a.action("x", kind="log", on_failure=escalate), "escalate needs ticket"),
        (lambda a: a.action("x", kind="log", limit_by="t"), "needs a `limit`"),
        (lambda a: a.action("x", limit="1/h", limit_by="ticket.id")(escalate), 'write ticket."id'),
        (lambda a: a.rule("r", when="t", action="page", fallback=escalate), "in `action`"),
        (
            lambda a: a.rule("r", when="t", by="t", action="page", context=["past.{it}"]),
            "not templates.*`evidence`",
        ),
        (
            lambda a: a.rule(
                "r", trigger="t", ask="?", action="page", actions=[refund], learn=True
            ),
            "a past case cannot",
        ),
    ],
)
def test_what_could_not_be_given_is_refused_beforehand(declare, why):
    app = inbox()
    with pytest.raises(ConfigError, match=why):
        declare(app)
        app.check()


def test_check_says_that_the_choice_runs_and_warns_of_a_misspelt_parameter():
    app = inbox(approve={"via": "page", "when": "amout > 5"})
    app.rule("sure", trigger="ticket", action="page", actions=["page", escalate])
    said = "\n".join(review(Pipeline.compile(app._config())).lines)
    assert "runs whichever action the model chooses" in said
    assert "no parameter amout" in said and "it is sure, so `actions` is unused" in said


def ship(*, to: Address, by: Literal["air", "sea"], boxes: list[int], tag: str | None = None):
    pass


def test_a_schema_is_whole_in_itself_and_goes_to_a_server_in_strict_form():
    fields = fields_for(partial(ship, tag="x"))
    assert fields["event"] is None and list(fields["parameters"]["properties"]) == [
        "to",
        "by",
        "boxes",
    ]
    schema = fields_for(ship)["parameters"]
    good = {"to": {"title": "home", "floor": 1}, "by": "air", "boxes": [1], "tag": None}
    check_arguments("ship", schema, good)
    for bad in {"to": {"title": "x", "floor": -1}}, {"by": "rail"}, {"boxes": [1.5]}, {"tag": 1}:
        with pytest.raises(ValueError, match=next(iter(bad))):
            check_arguments("ship", schema, good | bad)
    sent = without_bounds(prompt.schema(["ship", "note"], {"ship": schema}))
    own, empty = sent["properties"]["arguments"]["anyOf"]
    assert own["required"] == list(good) and empty["properties"] == {}
    assert own["properties"]["to"]["additionalProperties"] is False
    assert not any(f'"{word}"' in json.dumps(sent) for word in ("$ref", "minimum", "default"))


@pytest.mark.parametrize(("field", "reports"), [("custmer", 1), ("customer", 0)])
def test_a_limit_by_that_never_has_a_value_is_reported(field, reports):
    with inbox(limit="1/1d", limit_by=f'ticket["{field}"]').simulate(model=refunding(5)) as sim:
        sim.set("ticket", Ticket("t1", "ann"))
    assert ["share one allowance" in each for each in sim.errors] == [True] * reports


def test_two_sources_may_feed_one_capture_unless_their_fields_differ():
    app = inbox()
    app.capture("ticket", unique="id")(lambda: (yield 1))
    app.capture("ticket", every="1s")(lambda: 2)
    capture = app._config().capture["ticket"]
    assert (len(capture.calls), capture.unique, capture.every) == (2, "id", 1)
    with pytest.raises(ConfigError, match="unique: is already 'id'"):
        app.capture("ticket", unique="text")(lambda: (yield 3))


@pytest.mark.parametrize(("when", "warnings"), [('ticket["id"] != ""', 1), ("not paused", 0)])
def test_check_warns_of_a_parameter_that_is_taken_for_the_trigger(when, warnings):
    app = App("inbox")
    app.rule("r", trigger=["files", "socket"], when=when, action=escalate)
    assert len(Pipeline.compile(app._config()).silent_rules["r"]) == warnings


@pytest.mark.parametrize(
    "hint", [Decimal, Decimal | None, Annotated[Decimal, pydantic.Field(gt=0)]]
)
@pytest.mark.parametrize("amount", ["5.10", 5, 5.1, "50.01", 900])
def test_a_decimal_compares_as_a_number_however_it_is_given(hint, amount):
    app, paid = App("inbox", llm={"url": "http://127.0.0.1:1/v1", "model": "none"}), []

    @app.action(approve={"via": app.action("page", kind="log"), "when": "amount > 50"})
    def refund(ticket: Ticket, amount: hint):
        paid.append(amount)

    app.rule("r", trigger="ticket", ask="?", actions=[refund, escalate], action=escalate)
    with app.simulate(actions=True, model=refunding(amount)) as sim:
        sim.set("ticket", Ticket("t1", "ann"))
        if float(amount) > 50:
            assert not paid
            sim.approve(sim.decisions[0]["id"])
    assert paid == [Decimal(str(amount))]


def test_an_async_test_runs_an_async_action_that_asks_for_approval():
    asked = []

    async def ask_boss(decision):
        await asyncio.sleep(0)
        asked.append(decision["message"])

    async def test():
        with inbox(approve={"via": ask_boss}).simulate(actions=True, model=refunding(9)) as sim:
            sim.set("ticket", Ticket("t1", "ann"))
        return sim.decisions[0]["id"]

    id = asyncio.run(test())
    (message,) = asked
    assert f"shoal approve {id}" in message and "amount=9" in message


def test_the_model_is_not_told_that_an_unapproved_refund_was_paid():
    asked, app = [], inbox(approve={"via": "page", "within": "10m"})
    with app.simulate(model=lambda q: asked.append(q) or refunding(9)(q)) as sim:
        for end in sim.approve, sim.deny, lambda _: sim.advance("1h"), str, str:
            sim.set("ticket", Ticket("t1", "ann"))
            end([each["id"] for each in sim.decisions if each["rule"] == "triage"][-1])
    assert [each["outcome"] for each in asked[-1]["observed"]["earlier_decisions"]] == [
        "not done yet: it waits for approval",
        "not done: nobody approved it in time",
        "not done: a person denied it",
        "act",
    ]


@pytest.mark.parametrize(
    ("added", "asks_again"),
    [
        ("class Receipt(BaseModel): total: int", False),
        ("class Ticket(BaseModel): total: int", True),
        ("class Card(Gateway): pass", True),
    ],
)
def test_an_approval_outlasts_a_new_class_that_its_action_cannot_use(tmp_path, added, asks_again):
    def digests(more):
        (path := tmp_path / "shop.py").write_text(f"def refund(t: Ticket): return total\n{more}")
        found = Digests(AppSource.copy(path), ["app"])
        return found.of([1]), found.of([1], all_classes=False)

    old, new = digests(""), digests(added)
    assert (old[0] != new[0], old[1] != new[1]) == (True, asks_again)


@pytest.mark.parametrize("form", ["date", "date-time", "time", "uuid"])
def test_text_that_is_no_date_or_uuid_is_an_invalid_argument(form):
    good = {
        "date": "2027-01-02",
        "date-time": "2027-01-02T10:00Z",
        "time": "10:00",
        "uuid": "0" * 32,
    }
    schema = {"properties": {"day": {"type": "string", "format": form}}}
    check_arguments("book", schema, {"day": good[form]})
    with pytest.raises(ValueError, match=f"which is no {form}"):
        check_arguments("book", schema, {"day": "2027-13-45"})
