"""The routes about rules and their decisions."""

import time
from contextlib import suppress
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from shoal.decide.policy import Outcome
from shoal.errors import ShoalError
from shoal.tasks import TaskBus
from shoal.tasks.task import UnknownTask
from shoald import approval_client, history, rule_client
from shoald.history import Record, board_logs
from shoald.history.board_logs import redacted, without_secrets
from shoald.observer import _attachments
from shoald.observer._main_thread import MainThread
from shoald.observer._routes import Fields, Limit, NotFound, Offset, Reply, Route, Text
from shoald.observer._rule_inputs import MOST_SERIES, RuleInputs, keys_read
from shoald.process.context import Context
from shoald.queries import decisions, rules

LaterOutcome = Literal["failed", "superseded", "waiting", "denied", "lapsed", "cancelled"]

CHART_SECONDS = 3600.0
MOST_MARKS = 200


class DecisionsQuery(Fields):
    rule: str | None = None
    outcome: Outcome | LaterOutcome | None = None
    text: Text | None = None
    before: float | None = None
    after: float | None = None
    offset: Offset = 0
    limit: Limit = 100


class Feedback(Fields):
    kind: Literal["like", "dismiss", "dislike"]


class RuleQuery(Fields):
    limit: Limit = 20


class Mute(Fields):
    seconds: Annotated[float, Meta(ge=0, le=1e10)]
    topic: Text | None = None


class Acknowledgement(Fields):
    by: str
    key: str | None = None


class SignedAnswer(Fields):
    by: str


class RuleRoutes:
    def __init__(self, context: Context, bus: TaskBus, main: MainThread) -> None:
        self._context, self._bus, self._main = context, bus, main
        self._board, self._state_dir = context.board, context.state_dir
        self._inputs = RuleInputs(context.board)
        self.sample = self._inputs.sample

    def routes(self) -> list[Route]:
        image = "/api/decisions/{id:[^/]+}/attachments/{number:[0-9]+}"
        return [
            Route("GET", "/api/decisions", self.decisions, DecisionsQuery, is_slow=True),
            Route("GET", "/api/decisions/{id:[^/]+}/effects", self.effects),
            Route("GET", image, self.attachment, content_type="image/*"),
            Route("GET", "/api/decisions/{id:.+}", self.decision),
            Route("POST", "/api/decisions/{id:.+}/feedback", self.feedback, Feedback),
            Route("GET", "/api/rules", self.rules),
            Route("GET", "/api/rules/{name:.+}", self.rule, RuleQuery, is_slow=True),
            Route("POST", "/api/rules/{name:.+}/ack", self.acknowledge, Acknowledgement),
            Route("POST", "/api/mutes", self.mute, Mute),
            Route("GET", "/api/approvals", self.approvals),
            Route("POST", "/api/approvals/{id:[^/]+}/approve", self.approve, SignedAnswer),
            Route("POST", "/api/approvals/{id:[^/]+}/deny", self.deny, SignedAnswer),
        ]

    def decisions(self, query: DecisionsQuery) -> object:
        """`decisions`, newest first. `text` is looked for in either case. Times are Unix times."""
        found = decisions.search(self._board, self._state_dir, **msgspec.structs.asdict(query))
        return {"decisions": [redacted(self._context, record) for record in found]}

    def decision(self, id: str) -> Record:
        """A decision's record."""
        recent = board_logs.recent_decisions(self._board, decisions.RECENT)
        found = next((record for record in reversed(recent) if record["id"] == id), None)
        stored = None
        with suppress(ShoalError):  # the recorder has raised an alert
            stored = history.find_decision(self._state_dir, id)
        if not (found or stored):
            found = {each["id"]: each for each in board_logs.recent_decisions(self._board)}.get(id)
        if not (record := found or stored):
            raise NotFound(f'there is no decision "{id}"')
        if stored and "feedback" in stored:
            record["feedback"] = stored["feedback"]
        return redacted(self._context, decisions.up_to_date(self._board, [record])[0])

    def effects(self, id: str) -> object:
        """A decision's `delivery`, its `attachments`, and what each kind of `feedback` would do."""
        record, feedback = self.decision(id), {}
        with suppress(ShoalError):
            feedback = rules.feedback_effects(rule_client.running_policy(self._board), record)
        attachments = [
            {name: value for name, value in each.items() if name != "image"}
            for each in self._attached(id)
        ]
        return {
            "delivery": self._delivery(record),
            "attachments": attachments,
            "feedback": feedback,
        }

    def attachment(self, id: str, number: str) -> Reply:
        """One of a decision's attachments that is an image. They are numbered from 0."""
        for each in self._attached(id)[int(number) :][:1]:
            if "image" in each:
                return Reply(each["image"], each["type"])
        raise NotFound("there is no such image, or it is no longer kept")

    def feedback(self, id: str, given: Feedback) -> object:
        """Give feedback on a decision, and get its `effect` in words."""
        self.decision(id)  # an unknown one is a 404
        record = rule_client.feedback(self._board, id, given.kind)
        effects = rules.feedback_effects(rule_client.running_policy(self._board), record)
        return {"id": id, "kind": given.kind} | self._effect(effects[given.kind])

    def rules(self) -> object:
        """The `rules`, the firing first, each with its state."""
        return {"rules": without_secrets(self._context, rules.summaries(self._board))}

    def rule(self, name: str, query: RuleQuery) -> object:
        """A rule, what `shoal why` says of its `instances`, the last hour's `series` of what it
        reads, `marks` for its decisions in that time, and what a `mute` would do."""
        board = self._board
        summary = next((row for row in rules.summaries(board) if row["rule"] == name), None)
        if summary is None:
            raise NotFound(f'there is no rule "{name}"')
        policy = rule_client.running_policy(board)
        rule = next(each for each in policy.rules if each.name == name)
        found = self._main.call(lambda: rule_client.explain_rule(board, name, query.limit + 1))
        keys = [each["key"] for each in found[:MOST_SERIES]] if rule.for_each else []
        keys += keys_read(board, policy, [rule])
        since = time.time() - CHART_SECONDS
        past = decisions.search(board, self._state_dir, rule=name, after=since, limit=MOST_MARKS)
        fired = [(history.decision_time(each), each["inputs"]) for each in past]
        answer = summary | {
            "instances": found[: query.limit],
            "has_more": len(found) > query.limit,
            "marks": [{f: each[f] for f in ("id", "time", "outcome", "key")} for each in past],
            "mute": {
                "holds": rules.can_be_held(policy, [rule]),
                "goes_on": rules.what_goes_on(policy, [rule]).removeprefix("; "),
            },
        }
        series = self._inputs.series(rule, keys, fired)
        return without_secrets(self._context, answer) | {"series": series}

    def acknowledge(self, name: str, given: Acknowledgement) -> object:
        """Acknowledge a firing rule, or one `key` of it, and get the `effect` in words."""
        effect = rules.acknowledge(self._board, name, given.by, given.key)
        return {"effect": self._context.hide(effect)}

    def mute(self, given: Mute) -> object:
        """Mute a topic, a rule or everything, and get the `effect` in words. 0 seconds lifts it."""
        board, topic, seconds = self._board, given.topic, given.seconds
        warning = topic and seconds and rules.check_topic(board, topic)
        effect = rules.mute_effect(board, topic, seconds)
        rule_client.mute(board, topic, seconds)
        answer: Record = self._effect(effect)
        return answer | {"warnings": [warning]} if warning else answer

    def approvals(self) -> object:
        """The `approvals` that wait for an answer, oldest first."""
        return {"approvals": without_secrets(self._context, approval_client.waiting(self._board))}

    def approve(self, id: str, given: SignedAnswer) -> object:
        """Let a run go ahead."""
        request = approval_client.approve(self._board, id, given.by)
        return {"id": request["id"], "effect": f"{request['action']} is approved, and will run"}

    def deny(self, id: str, given: SignedAnswer) -> object:
        """End a run that waits for approval."""
        request = approval_client.deny(self._board, id, given.by)
        return {"id": request["id"], "effect": f"{request['action']} is denied, and will not run"}

    def _effect(self, words: str) -> Record:
        return {"effect": self._context.hide(rules.confirmed(self._board, words))}

    def _attached(self, id: str) -> list[_attachments.Shown]:
        """Until its action has run, a decision's attachments are only in its task."""
        if kept := _attachments.read(self._state_dir, id):
            return kept
        with suppress(UnknownTask):
            if isinstance(payload := self._bus.payload(id), dict):
                return _attachments.shown(self._context, dict(payload.get("attached", {})))
        return []

    def _delivery(self, record: Record) -> Record | None:
        """Its `state` is None if neither the bus nor the history knows the task."""
        if not (task := record.get("task")):
            return None
        last: Record = {}
        try:
            status = self._bus.status(task)
            last = status.as_dict() | {"finished": status.ended}
        except UnknownTask:
            with suppress(ShoalError):
                last = next(iter(history.find_attempts(self._state_dir, task, 1)), {})
        facts = {name: last.get(name) for name in ("state", "attempt", "error", "finished")}
        return redacted(self._context, facts) | {"dry_run": self._context.dry_run}
