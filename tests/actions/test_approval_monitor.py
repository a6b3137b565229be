"""The gate, the executor's monitors and the rules around `approve`, each driven by hand."""

import time
from contextlib import closing
from dataclasses import replace

import pytest

from shoal import Blackboard, TaskBus
from shoal.tasks import Retry, Task
from shoald import approval_client, config, rule_client
from shoald.decision._rule_loop import RuleLoop
from shoald.executor import _approvals
from shoald.executor._failures import FailureReporter
from shoald.executor._gate import MAX_WAITING, perform_if_approved
from shoald.executor._journal import JournalMonitor
from shoald.pipeline import Pipeline
from shoald.process import action_keys, approval_keys
from shoald.process.context import Context

CONFIG = """
name = "a"
state_dir = "."
[action.page]
kind = "log"
[action.refund]
kind = "python"
call = "shop:refund"
event = "ticket"
parameters = { properties = { ticket = {}, amount = { type = "number" } } }
approve = { via = "page", when = "amount > 50" }
on_failure = "escalate"
[action.escalate]
kind = "python"
call = "shop:escalate"
event = "ticket"
parameters = { properties = { ticket = {} } }
"""


class Machine:
    def __init__(self, board, directory):
        parsed = config.parse(CONFIG, directory)
        self.board, self.context = board, Context("executor", parsed, board)
        settings = Pipeline.compile(parsed).rules
        self.refund = settings.deliveries["refund"]
        JournalMonitor(self.context, {}).poll()
        self.bus = TaskBus(board)
        self.approvals = _approvals.ApprovalMonitor(self.context, settings.deliveries, ())
        self.failures = FailureReporter(self.context, settings.deliveries)
        self.rules = RuleLoop(self.context, settings)
        self.decide()
        self.poll()

    def close(self):
        self.rules.close()

    def poll(self):
        self.approvals.poll()
        self.failures.poll()

    def decide(self):
        for _ in range(3):
            self.rules.step()
        self.rules.sender.step(time.monotonic())

    def claim(self, ticket, amount):
        self.bus.submit("refund", {"ticket": ticket, "amount": amount}, durable=True)
        return self.bus.claim("w", ["refund"])

    def ask(self, ticket):
        lease = self.claim(ticket, 900)
        with pytest.raises(Retry) as postponed:
            perform_if_approved(self.context, self.refund, lease.task)
        lease.postpone(postponed.value.after)
        return lease.task.id

    def escalated(self):
        """The events of the runs of `on_failure` since the last call."""
        events = []
        while lease := self.bus.claim("w", ["escalate"], timeout=0.0):
            events.append(lease.task.payload["event"])
            lease.complete(None)
        return events


@pytest.fixture
def board(board_name):
    with Blackboard(board_name, size=32 << 20) as board:
        yield board


@pytest.fixture
def machine(board, tmp_path, monkeypatch):
    monkeypatch.setattr(_approvals, "_LOOK_EVERY_SECONDS", 0.0)
    with closing(Machine(board, tmp_path)) as machine:
        yield machine


@pytest.mark.parametrize("pause", [30, 3600, 86400])
def test_a_run_that_needs_no_approval_keeps_its_own_pause(machine, pause):
    lease = machine.claim("t1", 5)
    lease.postpone(pause)
    machine.poll()
    assert machine.bus.status(lease.task.id).state == "waiting"


@pytest.mark.parametrize("is_decided", [False, True])
def test_a_power_cut_after_a_denial_loses_no_on_failure(machine, board_name, tmp_path, is_decided):
    approval_client.deny(machine.board, machine.ask("t1"), "ada")
    machine.poll()
    if is_decided:  # but not yet on disk
        machine.rules.step()
    machine.poll()
    Blackboard.remove(board_name)
    with Blackboard(board_name) as board, closing(Machine(board, tmp_path)) as rebooted:
        for _ in range(2):
            rebooted.decide()
            rebooted.poll()
        assert rebooted.escalated() == ["t1"] and not approval_keys.read(board)


def test_a_denial_is_told_once_however_often_the_executor_restarts(machine, board):
    approval_client.deny(board, machine.ask("t1"), "ada")
    for _ in range(2):
        _approvals.ApprovalMonitor(machine.context, machine.approvals._deliveries, ()).poll()
    machine.decide()
    machine.poll()
    assert machine.escalated() == ["t1"] and not approval_keys.read(board)


def test_a_run_that_waits_for_its_turn_to_ask_is_cancelled_once_approve_is_gone(machine, board):
    *asking, queued = (machine.ask(f"t{number}") for number in range(MAX_WAITING + 1))
    for id in asking:
        approval_client.deny(board, id, "ada")
    machine.poll()
    _approvals.ApprovalMonitor(machine.context, {}, ()).poll()
    assert machine.bus.status(queued).state == "cancelled" and not approval_keys.read(board)


@pytest.mark.parametrize("is_denied", [False, True])
def test_large_events_for_on_failure_neither_pile_up_nor_get_lost(machine, board, is_denied):
    tickets = [f"{number:02}" * 60_000 for number in range(24)]
    for ticket in tickets:
        if is_denied:
            approval_client.deny(board, machine.ask(ticket), "ada")
        else:
            machine.claim(ticket, 5).fail("no route", permanent=True)
    escalated = []
    for _ in tickets:
        machine.poll()
        machine.decide()
        escalated += machine.escalated()
    assert sorted(escalated) == tickets
    kept = board.history((approval_keys.ENDED if is_denied else action_keys.FAILING) + "refund")
    assert len(kept) * len(tickets[0]) < board.stats(keys=False)["memory"]["size"] // 16


def test_a_decision_is_found_by_the_id_of_a_request_that_replaced_its_first(machine):
    task = machine.ask("t1")
    machine.poll()
    edited = replace(machine.refund, code=("edited",))
    with pytest.raises(Retry):
        perform_if_approved(
            machine.context, edited, Task(task, "refund", machine.bus.payload(task))
        )
    (request,) = approval_client.waiting(machine.board)
    assert request["id"] != task
    for id in request["id"], request["id"][:8]:
        assert rule_client.find_decision(machine.board, id)["id"] == task
