"""The record of each decision, whatever its outcome."""

from typing import Any

from shoal.decide._clock import Clock
from shoal.decide._parts import firing_of
from shoal.decide.compiled import CompiledRule
from shoal.decide.instance import ESCALATION, Verdict
from shoal.decide.notice import Decision, Notice, decision_id
from shoal.decide.policy import Outcome, Policy
from shoal.decide.topic_history import TopicHistory


class DecisionLog:
    """`decisions` grows until the engine's driver takes them."""

    def __init__(
        self,
        policy: Policy,
        compiled: dict[str, CompiledRule],
        clock: Clock,
        topics: TopicHistory,
        epoch: str,
        serial: int,
    ) -> None:
        self._policy, self._compiled, self._clock = policy, compiled, clock
        self._topics, self._epoch = topics, epoch
        self._on = {rule.name: rule.on for rule in policy.rules}
        self.serial = serial  # decisions so far
        self.decisions: list[Decision] = []

    def next_id(self, notice: Notice) -> str:
        """That of the next decision, if it is about this notice."""
        return decision_id(self._epoch, notice, self._on.get(notice.rule, ""), self.serial + 1)

    def record(
        self, notice: Notice, outcome: Outcome, verdict: Verdict, reason: str | None = None
    ) -> dict[str, Any]:
        now, skew = self._clock.now, self._clock.skew
        written = None if notice.written is None else notice.written + skew
        trace = {"key": notice.cause, "written": written, "decided": now + skew}
        if outcome == "act" and notice.rule in self._policy.failure_rules:
            reason = notice.message
        record: dict[str, Any] = {
            "id": self.next_id(notice),
            "time": self._clock.timestamp(now),
            "rule": notice.rule,
            "outcome": outcome,
            "system": verdict.system,
            "score": verdict.score,
            "reason": reason or verdict.reason,
            "message": notice.message,
            "inputs": notice.inputs,
            "topic": notice.topic,
            "key": notice.key,
            "action": verdict.action,
            "task": None,
            "trace": trace,
        }
        if verdict.asked is not None and verdict.answered is not None:
            trace["asked"], trace["answered"] = verdict.asked + skew, verdict.answered + skew
        if arguments := verdict.arguments or notice.arguments:
            record["arguments"] = arguments
        if verdict.wording:
            record["wording"] = verdict.wording
        if verdict.evidence:
            record["evidence"] = verdict.evidence
        if notice.features and outcome not in ("resolved", "acknowledged"):
            record["case"] = {"shape": notice.features[0], "numbers": notice.features[2]}
        if verdict.cases:
            record["cases"] = verdict.cases
        if (
            outcome != "held"
            and outcome != "acknowledged"
            and (
                (verdict.was_unsure and self._policy.fusion)
                or self._policy.actions[verdict.action].disturbs
            )
        ):
            self._topics.note(record)
        if notice.part == ESCALATION:
            record["escalation"] = True
        if notice.group is not None:
            record["group"] = notice.group
        if firing := firing_of(notice, self._compiled):
            firing.last = f"{outcome} ({record['id']}): {record['reason']}"
        self.serial += 1
        self.decisions.append(Decision(record))
        return record
