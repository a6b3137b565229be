"""`app.simulate()`: a backtest that is driven a step at a time."""

import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, chdir
from datetime import datetime, timedelta
from functools import partial
from itertools import chain
from typing import Any, Self

from shoal import time_limit
from shoal.board import decode, encode, to_json
from shoal.decide import prompt
from shoal.decide.expression import check_key
from shoal.decide.llm_queue import Evidence, LlmCall
from shoal.decide.notice import Decision
from shoal.errors import ShoalError
from shoal.tasks import Permanent, Task
from shoal.units import parse_duration
from shoald.app._scratch import OnBoard, ScratchBoard
from shoald.backtest.replay import DELETED, Backtest, InputStep, plain_day
from shoald.fields import nearest
from shoald.kinds import Invocation
from shoald.kinds.action import KeyWrite
from shoald.kinds.action.python import PythonAction
from shoald.kinds.capture.python import PythonCapture
from shoald.pipeline import Pipeline
from shoald.process.context import Context

log = logging.getLogger(__name__)

Span = float | str | timedelta
Model = Callable[[dict[str, Any]], Mapping[str, Any] | None]

_USUAL_ANSWER = {"reason": "the test says so", "wording": "", "score": 100, "interruption_cost": 0}
_USUAL_ANSWER |= {"urgency": 50, "relevance": 50}


class Simulation:
    """The daemon's rules, limits and governor on a virtual clock, with no process.

    `errors` holds what has gone wrong in a rule.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        start: datetime | str | None,
        actions: bool | Iterable[str | Callable[..., Any]],
        on_board: OnBoard,
        model: Model | None = None,
    ) -> None:
        self._on_board, self._stack = on_board, ExitStack()
        self._scratch: ScratchBoard | None = None  # inside a `with` block
        self._seen_ids = set[tuple[str, str]]()  # of the captures with `unique`
        self._decisions: list[dict[str, Any]] = []
        self._raised: list[Exception] = []  # by actions, and not yet passed on
        self.errors: list[str] = []
        self._pipeline, self._config = pipeline, pipeline.config
        self._real = self._names(actions)
        self._has_approvals = any(action.approve for action in self._config.action.values())
        self._now = plain_day(self._config.zone) if start is None else self._timestamp(start)
        self._backtest = Backtest(pipeline)
        self._backtest.values = self._values = dict[str, Any]()
        self._backtest.waiting = self._waiting = dict[str, Decision]()
        if model and not self._config.llm:
            raise ShoalError("the app has no `llm`, so its rules would ask no model")
        self._backtest.model = partial(self._ask, model) if model else None
        self._backtest.on_action = self._perform
        self._backtest.on_error = self._note_error
        with time_limit.enforced():
            self._backtest.start(self._now)
        self.advance(0)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            scratch = stack.enter_context(ScratchBoard.open(self._pipeline, self._on_board))
            scratch.update(self._values)
            for name in self._config.worker:
                scratch.start_worker(name)
            self._scratch, self._stack = scratch, stack.pop_all()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._stack:
            try:
                if failure is None:
                    self._catch_up()
            finally:
                self._scratch = None

    @property
    def decisions(self) -> list[dict[str, Any]]:
        """The record of each decision so far."""
        self._catch_up()
        return self._decisions

    @property
    def now(self) -> datetime:
        """In the app's time zone."""
        return datetime.fromtimestamp(self._now, self._config.zone)

    def get(self, key: str, default: Any = None) -> Any:
        """The value that the test, an action or a task last gave the key."""
        self._catch_up()
        return decode(encode(self._values[key])) if key in self._values else default

    def set(self, key: str, value: Any, *, ttl: Span | None = None) -> None:
        """Write a key, which expires after `ttl` if there is one.

        If it is the key of a capture with `unique`, a repeat is left out.
        """
        self.set_many({key: value}, ttl=ttl)

    def set_many(self, values: Mapping[str, Any], *, ttl: Span | None = None) -> None:
        """Write several keys in one transaction."""
        # The rules get a copy, as they would from a board, and of nothing that it would refuse.
        new = {key: value for key, value in values.items() if not self._is_repeat(key, value)}
        copies = {check_key(key): decode(encode(value)) for key, value in new.items()}
        step = InputStep(self._now, copies, ttl=None if ttl is None else _seconds(ttl))
        self._catch_up()
        self._collect(self._backtest.apply(step))
        self.advance(0)

    def delete(self, key: str) -> None:
        self._catch_up()
        if key in self._values:
            self._collect(self._backtest.apply(InputStep(self._now, {}, (key,))))
        self.advance(0)

    def ack(self, rule: str) -> None:
        """Acknowledge a firing, as `shoal ack RULE` or `shoal ack RULE:KEY` would."""
        self._catch_up()
        self._collect(self._backtest.apply(InputStep(self._now, {}, ack=rule)))
        self.advance(0)

    def advance(self, by: Span) -> None:
        """Let that much time pass. What is due at its very end happens too."""
        end = self._now + _seconds(by)
        self._catch_up()
        self._run_until(end)

    def _catch_up(self) -> None:
        """Hand the rules what the test or a task has written to `app.board`."""
        commits = self._scratch.changes() if self._scratch else []
        for writes in commits:
            values = {key: value for key, value, _ in writes if value is not DELETED}
            deleted = tuple(key for key, value, _ in writes if value is DELETED)
            ttl = max((write.ttl or math.inf) for write in writes)
            step = InputStep(self._now, values, deleted, ttl=None if ttl == math.inf else ttl)
            self._collect(self._backtest.apply(step))
        if commits:
            self._run_until(self._now)

    def _run_until(self, end: float) -> None:
        self._collect(self._backtest.run_until(self._now))
        while True:  # in steps, since a request for approval may lapse, and any step may make one
            due = min(self._backtest.next_timer, *map(_expiry, self._waiting.values()), end)
            self._now = max(self._now, due) if self._has_approvals else end
            self._collect(self._backtest.run_until(self._now))
            for decision in [each for each in self._waiting.values() if _expiry(each) <= self._now]:
                self._collect(self._backtest.settle(decision, "lapsed", self._now))
                self._collect(self._backtest.run_until(self._now))
            if self._now >= end:
                break
        if self._scratch:
            self._scratch.update(self._values)
        if self._raised:
            first, self._raised = self._raised[0], []
            raise first

    def approve(self, id: str) -> None:
        """Let the decision with that id go ahead, as `shoal approve ID` would."""
        self._answer(id, "approved")

    def deny(self, id: str) -> None:
        """End its wait for approval, as `shoal deny ID` would."""
        self._answer(id, "denied")

    def _is_repeat(self, key: str, value: object) -> bool:
        capture = self._config.capture.get(key)
        if not isinstance(capture, PythonCapture) or (id := capture.id_of(value)) is None:
            return False
        is_seen = (key, id) in self._seen_ids
        self._seen_ids.add((key, id))
        return is_seen

    def _answer(self, id: str, state: str) -> None:
        self._catch_up()
        if id not in self._waiting:
            raise ShoalError(f"no decision with the id {id!r} waits for approval")
        self._collect(self._backtest.settle(self._waiting[id], state, self._now))
        self.advance(0)

    def _ask(self, model: Model, call: LlmCall) -> prompt.Answer | str:
        """The answer is checked as a server's would be."""
        text, found = call.text, dict[str, Any]()
        if call.evidence and self._config.llm:
            names, record = Evidence(*call.evidence)
            found = {name: {"not_run": "this is a simulation"} for name in names}
            for name in self._real.intersection(names):
                payload = record | {"id": "evidence", "task": "evidence", "action": name}
                try:
                    found[name] = to_json(self._attempt(name, payload)[0])
                except Permanent as error:
                    found[name] = {"failed": str(error)}
            text = prompt.with_evidence(text, found, self._config.llm.max_prompt)
        if (given := model(json.loads(text))) is None:
            return "the test's model gave no answer"
        reply = json.dumps(to_json({**_USUAL_ANSWER, "action": call.actions[0], **given}))
        try:
            return prompt.citing(prompt.parse_answer(reply, call.actions, call.parameters), found)
        except ValueError as error:
            return str(error)

    def _collect(self, records: Iterator[dict[str, Any]]) -> None:
        with time_limit.enforced():
            for record in records:  # one by one, so that a `model` that raises loses none
                self._decisions.append(record)

    def _note_error(self, rule: str, why: str) -> None:
        self.errors.append(f"{rule}: {why}")
        log.warning("rule %s: %s", rule, why)

    def _perform(self, name: str, payload: dict[str, Any]) -> list[KeyWrite]:
        return self._attempt(name, payload)[1] if name in self._real else []

    def _attempt(self, name: str, payload: dict[str, Any]) -> tuple[object, list[KeyWrite]]:
        """An exception is kept for the caller, and is a `Permanent` failure to the rules."""
        try:
            return self._run(name, payload)
        except Exception as error:
            self._raised.append(error)
            kind = "" if isinstance(error, Permanent) else f"{type(error).__name__}: "
            raise Permanent(f"{kind}{error}") from error

    def _run(self, name: str, payload: dict[str, Any]) -> tuple[object, list[KeyWrite]]:
        """Run the action on a scratch board. Returns its result, and what it wrote."""
        delivery, config = self._pipeline.rules.deliveries[name], self._config
        task = Task(payload["id"], name, decode(encode(payload)))
        with ExitStack() as stack:
            scratch = self._scratch or stack.enter_context(
                ScratchBoard.open(self._pipeline, self._on_board)
            )
            scratch.update(self._values)
            run = Invocation(Context("simulation", config, scratch.board), task, delivery.templates)
            with chdir(config.directory):
                if isinstance(action := delivery.action, PythonAction):
                    result = action.call_with(config.app.find(action.call), run)
                else:
                    result = action.perform(run)
            return result, [
                *chain.from_iterable(scratch.changes()),
                *action.result_writes(run.output, self._backtest.now),
            ]

    def _names(self, actions: bool | Iterable[str | Callable[..., Any]]) -> frozenset[str]:
        declared, code = self._config.action, self._config.app.code
        if isinstance(actions, bool):
            return frozenset(declared if actions else ())
        functions = {name: code.get(getattr(each, "call", "")) for name, each in declared.items()}
        names = []
        for wanted in [actions] if isinstance(actions, str) else actions:
            found = [name for name in declared if wanted in (name, functions[name])]
            if not found:
                shown = str(getattr(wanted, "__name__", wanted))
                raise ShoalError(f'there is no action "{shown}"{nearest(shown, declared)}')
            names += found
        return frozenset(names)

    def _timestamp(self, start: datetime | str) -> float:
        moment = datetime.fromisoformat(start) if isinstance(start, str) else start
        return moment.replace(tzinfo=moment.tzinfo or self._config.zone).timestamp()


def _expiry(decision: Decision) -> float:
    return float(decision.record["approval"]["expires"])


def _seconds(span: Span) -> float:
    seconds = span.total_seconds() if isinstance(span, timedelta) else parse_duration(span)
    if not 0 <= seconds < math.inf:
        raise ValueError(f"{span!r} is not a length of time")
    return seconds
