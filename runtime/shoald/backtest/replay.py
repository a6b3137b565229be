"""The engine on a virtual clock. No action runs, but the keys that one would write are written."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime, time, tzinfo
from itertools import chain, count
from math import inf, nextafter
from typing import Any, NamedTuple

from shoal import time_limit
from shoal.decide.engine import Engine
from shoal.decide.llm_queue import Evidence, LlmCall
from shoal.decide.notice import Decision
from shoal.decide.prompt import Answer, with_evidence
from shoal.tasks import Permanent
from shoald.config.rules import Llm
from shoald.kinds.action import KeyWrite
from shoald.pipeline import Pipeline
from shoald.process import action_keys, approval_keys

_FORGET_EVERY = 1024
_NOT_RUN = {"not_run": "this is a replay of past data"}
DELETED = object()  # as the value of an action's write
MAX_CHAIN = 1000  # times that one rule's actions may write at one instant, with no new input


class InputStep(NamedTuple):
    """What is written at one instant, as one transaction."""

    time: float
    values: dict[str, Any]
    deleted: tuple[str, ...] = ()
    ack: str | None = None  # RULE or RULE:KEY, which is acknowledged after the writes
    ttl: float | None = None  # of the values


def plain_day(zone: tzinfo, clock: str = "12:00") -> float:
    """A time on a fixed Monday, for inputs that have no date of their own."""
    return datetime.combine(date(2001, 1, 1), time.fromisoformat(clock), zone).timestamp()


def _event_of(decision: Decision) -> dict[str, Any]:
    return {"event": decision.extra["event"]} if "event" in decision.extra else {}


class Backtest:
    """`run` yields the decisions, and the attributes count what else happened.

    It is made of `start`, `apply` and `run_until`, which a simulation calls for itself.
    """

    def __init__(
        self, pipeline: Pipeline, calls_model: bool = False, on_call: Callable[[int], object] = int
    ) -> None:
        self._rules, self._on_call, self._hide = pipeline.rules, on_call, pipeline.config.hide
        self._llm = pipeline.config.llm if calls_model else None
        self._name = pipeline.config.name
        self._app = pipeline.config.app
        # It may really run the action, and then returns what that wrote, or raises Permanent.
        self.on_action: Callable[[str, dict[str, Any]], list[KeyWrite]] = lambda name, payload: []
        self.model: Callable[[LlmCall], Answer | str] | None = None  # stands in for the server
        self.waiting: dict[str, Decision] | None = None  # for approval, by id, if it is given one
        self.on_error: Callable[[str, str], None] = lambda rule, why: None
        self.values: dict[str, Any] | None = None  # if it is given one, each key's value is kept
        self.failing: set[str] = set()  # actions whose every run fails for good
        self.recorded: set[str] = set()  # keys that the input has, so that actions leave them be
        self.left_out: set[str] = set()  # those of them that an action would have written
        self._directory = pipeline.config.directory
        self.failed_calls = 0
        self.writes = 0
        self.calls = 0  # of the model: those made, or those that would have been
        self.written: set[str] = set()  # the keys, up to the first 10,000
        self.errors = Counter[str]()
        self.first_errors: dict[str, str] = {}
        self.alerts: list[str] = []
        self._versions = count(1)
        self._expiry: dict[str, float] = {}  # of the keys that were written with a ttl
        self._expiries: list[tuple[float, str]] = []  # a heap, with outdated items too
        self._chain = Counter[object]()  # writes by rule and by instance, at `_chain_time`
        self._chain_time = -inf
        self._looping: set[str] = set()  # rules whose writes are left out from now on

    def run(
        self, steps: Iterable[InputStep], start: float | None = None, end: float | None = None
    ) -> Iterator[dict[str, Any]]:
        """The decisions, from `start` (the first step) to `end` (the last). Steps come in order."""
        with time_limit.enforced():
            yield from self._run(iter(steps), start, end)

    def _run(
        self, remaining: Iterator[InputStep], start: float | None, end: float | None
    ) -> Iterator[dict[str, Any]]:
        first = next(remaining, None)
        if start is None and first is None:
            return
        self.start(first.time if start is None and first else start or 0.0)
        for step in chain([first] if first else [], remaining):
            yield from self.apply(step)
        yield from self.run_until(self._engine.clock.now if end is None else end)
        if end is None:  # the input has only run out, so what has fired is still told of
            self._engine.notifier.groups.close_all()
            yield from self._carry_out(self._engine)

    @property
    def now(self) -> float:
        return self._engine.clock.now

    def start(self, now: float) -> None:
        rules = self._rules
        with self._app.rule_functions():
            self._engine = Engine(rules.policy, rules.zone, now, None, "backtest", self._on_error)
        self._steps = count()
        self._engine.start()

    def apply(self, step: InputStep) -> Iterator[dict[str, Any]]:
        """The decisions up to the step's time, and those that it leads to at once."""
        engine, versions, (at, values, deleted, ack, ttl) = self._engine, self._versions, step
        if at > engine.clock.now:
            yield from self._pass_time(engine, at)
        writes = [(key, value, next(versions), at, "set", 0) for key, value in values.items()]
        engine.apply(writes + [(key, None, next(versions), at, "delete", 0) for key in deleted])
        if ack:
            self._acknowledge(engine, ack, at)
        self.writes += len(values)
        self._chain_time = -inf
        if ttl or self._expiry or self.values is not None:
            for key, value in values.items():
                self._note_write(key, value, ttl)
            for key in deleted:
                self._note_removal(key)
        if len(self.written) < 10_000:
            self.written.update(values)
        if engine.notifier.log.decisions:
            yield from self._carry_out(engine)
        if not next(self._steps) % _FORGET_EVERY:
            engine.saved.discard_changes()

    @property
    def next_timer(self) -> float:
        return min(self._engine.clock.due, self._expiries[0][0] if self._expiries else inf)

    def run_until(self, end: float) -> Iterator[dict[str, Any]]:
        return self._pass_time(self._engine, nextafter(end, inf))

    def _note_write(self, key: str, value: object, ttl: float | None) -> None:
        self._expiry.pop(key, None)
        if ttl:
            self._expiry[key] = self._engine.clock.now + ttl
            heapq.heappush(self._expiries, (self._expiry[key], key))
        if self.values is not None:
            self.values[key] = value

    def _note_removal(self, key: str) -> None:
        self._expiry.pop(key, None)
        if self.values is not None:
            self.values.pop(key, None)

    def _acknowledge(self, engine: Engine, subject: str, at: float) -> None:
        rule, _, key = subject.partition(":")
        engine.advance(max(at, engine.clock.now))
        if not engine.acknowledge(rule, key or None, "the test"):
            self._on_error(rule, f'ack = "{subject}" found nothing to acknowledge')

    def _pass_time(self, engine: Engine, until: float) -> Iterator[dict[str, Any]]:
        """Run the timers before `until`. The model answers at the instant that it is asked."""
        while True:
            while calls := engine.llm_queue.calls():
                id, call = next(iter(calls.items()))
                self.calls += 1
                if self.model:
                    engine.llm_queue.answer(id, self.model(call))
                elif self._llm:
                    engine.llm_queue.answer(id, self._ask(self._llm, call))
                else:
                    engine.llm_queue.skip(id, "no --llm")
            while engine.llm_queue.alerts:
                self.alerts.append(engine.llm_queue.alerts.pop(0))
            if engine.notifier.log.decisions:
                yield from self._carry_out(engine)
                continue  # what the actions wrote may have led to a question
            expires = self._expiries[0][0] if self._expiries else inf
            if min(engine.clock.due, expires) >= until:
                return
            if expires > engine.clock.due:
                engine.advance(engine.clock.due)
            elif self._expiry.get(key := heapq.heappop(self._expiries)[1]) == expires:
                self._note_removal(key)
                engine.apply([(key, None, next(self._versions), expires, "expire", 0)])

    def _carry_out(self, engine: Engine) -> Iterator[dict[str, Any]]:
        """Yield the decisions. Each action succeeds at once, and its writes may lead to more."""
        while decisions := engine.take_decisions():
            if self._chain_time != engine.clock.now:
                self._chain_time = engine.clock.now
                self._chain.clear()
            writers = set()
            for decision in decisions:
                would_wait = self._note_approval(decision)
                yield decision.record
                if decision.action and not would_wait and self._write(engine, decision):
                    writers.add(decision.record["rule"])
            for rule in writers:
                self._count_link(rule, rule)

    def _note_approval(self, decision: Decision) -> bool:
        """Whether its action would wait for a person. It runs only if `settle` says so."""
        delivery = self._rules.deliveries.get(decision.action or "")
        approve = delivery.action.approve if delivery else None
        if delivery and approve and not delivery.needs_approval(decision.record | decision.extra):
            return False
        if approve:
            expires = self._engine.clock.now + approve.within
            decision.record["approval"] = {
                "state": "waiting",
                "via": approve.via,
                "expires": expires,
            }
            if self.waiting is not None:
                self.waiting[decision.record["id"]] = decision
                self._send_request(decision, approve.within)
            self._engine.note_approval(decision.record, "waiting")
        return bool(approve)

    def _send_request(self, decision: Decision, within: float) -> None:
        """Hand it to the rule that runs `approve.via`, as the executor would."""
        assert decision.action
        record, name = decision.record, decision.action
        try:
            would = self._hide(self._rules.deliveries[name].describe(record | decision.extra))
        except Permanent as error:
            return self._on_error(record["rule"], f"{name} would fail: {error}")
        cause = f"For {action_keys.under_name(record['rule'], record['message'])}"
        notice = approval_keys.notice(record["id"], name, self._name, within, would, cause)
        key = approval_keys.ASK + name
        self._engine.apply([(key, notice, next(self._versions), self.now, "set", 0)])

    def settle(self, decision: Decision, state: str, now: float) -> Iterator[dict[str, Any]]:
        """End a wait for approval as the executor would: "approved", "denied" or "lapsed"."""
        assert decision.action and self.waiting is not None
        engine, record, name = self._engine, decision.record, decision.action
        del self.waiting[record["id"]]
        record["approval"]["state"] = state
        engine.advance(now)
        if state == "approved":
            engine.note_approval(record, state)
            self._write(engine, decision)
        else:
            engine.failed(record | {"ending": state}, name)
            occasion = action_keys.occasion(name, record["rule"], record["message"])
            what = "was denied" if state == "denied" else "was not approved in time"
            message = f"{name} {what}{occasion}"
            ending = {"id": record["id"], "message": message} | _event_of(decision)
            key = approval_keys.ENDED + name
            engine.apply([(key, ending, next(self._versions), engine.clock.now, "set", 0)])
        yield from self._carry_out(engine)

    def _write(self, engine: Engine, decision: Decision) -> bool:
        assert decision.action
        record, now = decision.record, engine.clock.now
        if record["rule"] in self._looping:
            return False
        try:
            writes = self._rules.deliveries[decision.action].writes(record | decision.extra, now)
        except (Permanent, ArithmeticError, TypeError, ValueError) as error:
            self._on_error(record["rule"], f"{decision.action} would fail: {error}")
            return False
        try:
            if decision.action in self.failing:
                raise Permanent("the test made it fail")
            if real := self.on_action(decision.action, record | decision.extra):
                writes = list({write.key: write for write in (*writes, *real)}.values())
        except Permanent as error:
            writes = self._fail(engine, decision.action, decision, str(error))
        if self.recorded:
            self.left_out |= self.recorded.intersection(write.key for write in writes)
            writes = [write for write in writes if write.key not in self.recorded]
        changes = []
        for key, value, ttl in writes:
            if value is DELETED:
                self._note_removal(key)
                changes.append((key, None, next(self._versions), now, "delete", 0))
                continue
            self._note_write(key, value, ttl)
            changes.append((key, value, next(self._versions), now, "set", 0))
            if len(self.written) < 10_000:
                self.written.add(key)
        if writes:
            self._count_link(record["rule"], (record["rule"], record["key"]))
            engine.apply(changes)
        return bool(writes)

    def _fail(self, engine: Engine, name: str, decision: Decision, error: str) -> list[KeyWrite]:
        """Tell the rules of a failure as the executor would. Returns what it would write."""
        action, record = self._rules.deliveries[name].action, decision.record
        has_run = action.needs(self._directory).sees_processes and not action.disturbs
        engine.failed(record | {"has_run": has_run, "ending": "failed"}, name)
        key = action_keys.FAILING + name
        occasion = action_keys.occasion(name, record["rule"], record["message"])
        message = f"{name} failed: {error}{occasion}"
        last = {"failing": False, "message": message}  # false first, so `on_failure` fires anew
        engine.apply([(key, last, next(self._versions), engine.clock.now, "set", 0)])
        return [
            *action.result_writes(error, None),
            KeyWrite(key, last | {"failing": True} | _event_of(decision)),
        ]

    def _count_link(self, rule: str, writer: object) -> None:
        self._chain[writer] += 1
        if self._chain[writer] >= MAX_CHAIN and rule not in self._looping:
            self._looping.add(rule)
            why = f"its action wrote {MAX_CHAIN:,} times at one instant, so it feeds itself"
            self._on_error(rule, f"{why}; its later writes are left out")

    def _ask(self, llm: Llm, call: LlmCall) -> Answer | str:
        from shoald.llm import ask_verdict  # aiohttp is slow to import

        self._on_call(self.calls)
        text = call.text
        if call.evidence:
            absent = dict.fromkeys(Evidence(*call.evidence).actions, _NOT_RUN)
            text = with_evidence(text, absent, llm.max_prompt)
        _, result = ask_verdict(llm, text, call.actions, call.parameters)
        self.failed_calls += isinstance(result, str)
        return self._hide(result) if isinstance(result, str) else result

    def _on_error(self, rule: str, why: str) -> None:
        self.on_error(rule, why)
        self.errors[rule] += 1
        self.first_errors.setdefault(rule, why)
