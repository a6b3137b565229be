"""An app whose actions take an event and arguments, in a real daemon, from each way in."""

import asyncio
import json

import pytest
from mcp import Client

from shoal import Blackboard, TaskBus, TaskFailed
from shoald import approval_client, config, rule_client
from shoald.mcp_server import build_server
from shoald.process import action_keys, approval_keys, keys
from tests.daemon.harness import AppDaemon, shoal
from tests.decide.model import FakeModel, completion
from tests.support import eventually

SOURCE = """\
from __future__ import annotations
from pydantic import BaseModel
from shoal import Permanent
from shoald import App

app = App("NAME", state_dir="state", llm={"url": "URL", "model": "m"}, executor={"workers": 1})
app.configure(mcp={"actions": ["refund"]})

class Ticket(BaseModel):
    id: str
    customer: str

@app.action
def escalate(ticket: Ticket, decision):
    app.board.set(f"escalated.{ticket.id}", decision["message"])

@app.action(
    result="refunded",
    limit="1/1d",
    limit_by='ticket["customer"]',
    approve={"via": "page", "when": "amount > 50"},
    on_failure=escalate,
)
async def refund(ticket: Ticket, amount: float):
    if ticket.customer == "closed":
        raise Permanent("the account is closed")
    app.board.set(f"paid.{ticket.id}", amount)
    return {"id": ticket.id, "amount": amount}

@app.action(approve={"via": "page", "within": "200ms"}, on_failure=escalate)
def close_account(ticket: Ticket):
    app.board.set("closed", ticket.id)

def past(ticket: Ticket):
    return f"{ticket.customer} is a regular"

@app.action
def receipt(decision):
    app.board.set("attached", type(decision["attached"]["ticket"]).__name__)

@app.capture
def ticket():
    yield Ticket(id="first", customer="ann")

app.action("page", kind="log")
app.rule("triage", trigger="ticket", ask="What now?", evidence=[past],
         actions=[refund, escalate], action=escalate)
app.rule("paid", trigger="refunded.output", when='refunded.ok and refunded.output["amount"] == 7',
         action=receipt, attach=["ticket"])
app.run()
"""
ANSWER = dict.fromkeys(("urgency", "relevance", "interruption_cost", "score"), 10)
ANSWER |= {"reason": "so", "wording": "", "action": "refund", "arguments": {"amount": 7}}


@pytest.fixture(scope="module")
def model():
    with FakeModel(body=completion(json.dumps(ANSWER))) as model:
        yield model


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, model):
    directory = tmp_path_factory.mktemp("agent")
    name = f"test-agent-{abs(hash(directory)):x}"
    source = SOURCE.replace("NAME", name).replace("URL", model.url)
    with AppDaemon(directory, name, source).unhealthy() as daemon:
        eventually(lambda: daemon.board.get("paid.first") and daemon.board.get("attached"))
        yield daemon
    Blackboard.remove(name)


@pytest.fixture(scope="module")
def agent(daemon):
    loaded = config.load(daemon.config_path)

    async def call(tool, **arguments):
        async with Client(build_server(loaded)) as client:
            if tool is None:
                return {each.name: each.description for each in (await client.list_tools()).tools}
            result = await client.call_tool(tool, arguments)
            return result.content[0].text if result.is_error else json.loads(result.content[0].text)

    return lambda tool, **arguments: asyncio.run(call(tool, **arguments))


def order(id, customer, amount):
    return {"ticket": {"id": id, "customer": customer}, "amount": amount}


def test_the_models_arguments_reach_the_function_and_why_finds_them(daemon, model):
    assert (daemon.board.get("paid.first"), daemon.board.get("attached")) == (7.0, "Ticket")
    request = model.requests[0][2]
    assert "ann is a regular" in request["messages"][1]["content"]
    assert "arguments" in request["response_format"]["json_schema"]["schema"]["required"]
    found = json.loads(shoal("why", "ann", "--json", "--board", daemon.name).stdout)
    (id,) = (each["id"] for each in found if each["outcome"] == "act" and each["rule"] == "triage")
    assert "argument amount = 7" in shoal("why", id, "--board", daemon.name).stdout


def test_an_event_that_a_limit_holds_raises_an_alert(daemon):
    daemon.board.set("ticket", {"id": "second", "customer": "ann"})
    daemon.wait_for_log("refund has reached its limit of 1/1d for ann")
    assert eventually(lambda: daemon.board.get(keys.ALERT, {}).get("topic") == "limit.refund")


def test_an_agent_is_told_the_schema_and_what_it_gets_wrong(daemon, agent):
    assert '"amount": {"type": "number"}' in agent(None)["run_action"]
    before = len(rule_client.recent_decisions(daemon.board))
    for given, why in [
        ({"message": "pay", "amount": 5}, "not amount"),
        ({"arguments": order("a", "bob", 5) | {"rush": True}}, "rush is unknown"),
        ({"arguments": {"ticket": {"id": "a"}, "amount": 5}}, "ticket.customer is missing"),
        ({"message": "pay"}, "ticket is missing"),
    ]:
        assert why in agent("run_action", action="refund", **given)
    assert len(rule_client.recent_decisions(daemon.board)) == before


def test_an_agents_run_is_limited_by_customer_and_a_denial_goes_to_on_failure(daemon, agent):
    def run(*given):
        return agent("run_action", action="refund", arguments=order(*given))

    big = run("big", "bob", 900)
    assert (big["outcome"], big["arguments"]) == ("waiting", {"amount": 900})
    assert [run("a", "ann", 5)["outcome"], run("c", "cy", 5)["outcome"]] == ["held", "act"]
    eventually(lambda: daemon.board.get("paid.c") == 5)
    (request,) = approval_client.waiting(daemon.board)
    assert '(amount=900, ticket={"id": "big"' in request["would"]
    approval_client.deny(daemon.board, big["id"], "ada")
    assert "denied by ada" in eventually(lambda: daemon.board.get("escalated.big"))
    assert "paid.big" not in daemon.board and not action_keys.failing_actions(daemon.board)
    assert [
        each["id"] for each in agent("decisions", rule="mcp/refund", text="bob")["decisions"]
    ] == [big["id"]]


def test_a_lapse_goes_to_on_failure_with_its_event(daemon):
    TaskBus(daemon.board).submit("close_account", {"ticket": {"id": "late", "customer": "lou"}})
    assert "not approved within 200ms" in eventually(lambda: daemon.board.get("escalated.late"))
    eventually(lambda: not approval_keys.read(daemon.board))
    assert "closed" not in daemon.board


def test_submit_checks_the_arguments_and_a_failure_hands_on_its_event(daemon):
    def submit(payload):
        return shoal("submit", "refund", json.dumps(payload), "--wait", "--board", daemon.name)

    assert 'amount is "5", which is not' in submit(order("d", "dee", "5")).stderr
    assert json.loads(submit(order("d", "dee", 5)).stdout) == {"id": "d", "amount": 5.0}
    bus = TaskBus(daemon.board)
    with pytest.raises(TaskFailed, match="rush is unknown"):
        bus.result(bus.submit("refund", order("e", "eve", 5) | {"rush": True}), 20)
    bus.submit("refund", order("f", "closed", 5))
    assert "account is closed" in eventually(lambda: daemon.board.get("escalated.f"))
