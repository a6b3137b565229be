"""The verdict on an unsure notice: from what its rule has learned, the model, or the fallback."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from shoal.decide._clock import Clock
from shoal.decide._learner import Recall
from shoal.decide._parts import firing_of, instance_of
from shoal.decide.compiled import CompiledRule
from shoal.decide.instance import RuleInstance, Verdict
from shoal.decide.llm_queue import LlmQueue, LlmResult, build_call, form_of
from shoal.decide.notice import Notice, event_digest
from shoal.decide.policy import Fusion, Outcome, Policy
from shoal.decide.prompt import Answer, excerpt
from shoal.decide.rule import doubt, fallback
from shoal.decide.saved_state import SavedState
from shoal.decide.scope import NO_VALUE

if TYPE_CHECKING:
    from shoal.decide._notifier import Notifier

DEFER_SECONDS = 120.0
MAX_DEFERRALS = 3


class Judge:
    """A notice goes from `ask` back to the notifier, at once or when the answer comes."""

    def __init__(
        self,
        notifier: Notifier,
        policy: Policy,
        compiled: dict[str, CompiledRule],
        clock: Clock,
        saved: SavedState,
    ) -> None:
        self._notifier, self._policy = notifier, policy
        self._compiled, self._clock = compiled, clock
        self._log, self._topics, self._learning = notifier.log, notifier.topics, notifier.learning
        self.llm_queue = LlmQueue(
            policy.fusion, clock, saved, self._is_wanted, self._on_llm_result, self._on_answer
        )

    def doubt(self, compiled: CompiledRule, part: str | None, score: float) -> str | None:
        """Why the notice goes to the model. A dismissed page casts no doubt on a note beside it."""
        is_spared = part and compiled.disturbs and not self._policy.actions[part].disturbs
        dismissals = (
            0 if is_spared else self._topics.dismissals(compiled.rule.name, self._clock.now)
        )
        return doubt(compiled.rule, score, dismissals)

    def ask(self, notice: Notice, instance: RuleInstance) -> None:
        rule = instance.rule
        if rule.learn and (recall := self._learning.answer(notice, self.llm_queue.can_spare())):
            return self._on_result(notice, recall, None)
        earlier = [] if notice.key == NO_VALUE else self._topics.about(notice.topic)
        call = partial(build_call, notice, instance, earlier, self._clock, self._policy)
        self.llm_queue.ask(notice, form_of(notice, instance), call)

    def _is_wanted(self, notice: Notice) -> bool:
        if notice.firing_since is None:
            compiled = self._compiled.get(notice.rule)
            return compiled is not None and notice.part in (None, *compiled.rule.action_names)
        return (
            firing := firing_of(notice, self._compiled)
        ) is not None and firing.waiting == "model"

    def _on_answer(self, notice: Notice, answer: Answer) -> None:
        """The notice is the one that the model was shown, and its decision comes next."""
        self._learning.learn(self._log.next_id(notice), notice, answer)

    def _on_llm_result(self, notice: Notice, result: LlmResult) -> None:
        self._on_result(notice, *result)

    def _weigh(
        self, notice: Notice, answer: Answer, verdict: Verdict, fusion: Fusion, can_defer: bool
    ) -> Outcome:
        """Fill in the verdict from the model's answer."""
        compiled = self._compiled[notice.rule]
        verdict.system, verdict.action = "slow", notice.part or answer.action
        verdict.score = fusion.fuse(notice.score, answer.score / 100)
        verdict.arguments, verdict.event = answer.arguments, event_digest(notice)
        verdict.wording, verdict.annoyance = answer.wording, answer.interruption_cost / 100
        verdict.evidence = answer.evidence
        if compiled.only_chooses:
            verdict.reason = f"the model chose {answer.action}: {answer.reason}"
            return "act"
        verdict.reason = (
            f"the model gave {answer.score}, with urgency {answer.urgency} and relevance "
            f"{answer.relevance}: {answer.reason}"
        )
        outcome = fusion.outcome(notice.score, answer.score)
        if outcome == "act" or (outcome == "defer" and can_defer):
            return outcome
        if len(compiled.rule.actions) > 1:
            why = f"it chose {answer.action}, which needs {fusion.needed(notice.score)} to run"
            verdict.reason += f" ({why})"
            if outcome == "defer":  # it leaned towards acting, and will not be asked again
                dropped = f"{notice.rule}: nothing was done about {excerpt(notice.message)!r}"
                self.llm_queue.alerts.append(f"{dropped}: the model gave {answer.score}, and {why}")
        return "silence"

    def _on_result(
        self,
        notice: Notice,
        result: Answer | Recall | str,
        asked: float | None,
        shown: Notice | None = None,
    ) -> None:
        compiled, instance = self._compiled[notice.rule], instance_of(notice, self._compiled)
        if compiled.parts and not notice.part:  # a reload has made `action` a list meanwhile
            for name in compiled.parts:
                self._on_result(replace(notice, part=name), result, asked, shown)
            return
        rule, firing = compiled.rule, firing_of(notice, self._compiled)
        fusion, now = self._policy.fusion, self._clock.now
        is_stale = rule.on == "heartbeat" and asked is not None
        if is_stale and firing and instance and instance.has_cleared(instance.test(instance.when)):
            # A heartbeat rule has not been evaluated since it asked. Its timer will now clear it.
            return self._notifier.wait(instance, firing, "deferral", now)
        verdict = Verdict(notice.part or compiled.action, notice.score, "", was_unsure=True)
        outcome: Outcome
        if asked is not None:
            verdict.asked, verdict.answered = asked, now
        if not isinstance(result, Recall) and (recall := self._learning.recall(notice)):
            # What was learned outranks a fallback, and a person outranks the model.
            result = recall if isinstance(result, str) or recall.is_from_person else result
        if isinstance(result, Recall):
            is_chosen = compiled.only_chooses and not result.is_from_person
            outcome = "act" if is_chosen else result.outcome
            self._learning.judge(notice, result, verdict)
        elif isinstance(result, Answer) and fusion and result.action in rule.choices:
            can_defer = bool(firing and firing.deferrals < MAX_DEFERRALS)
            outcome = self._weigh(notice, result, verdict, fusion, can_defer)
            if shown:
                verdict.reason += f" (a shared call: it saw only {excerpt(shown.message)!r})"
        else:
            outcome = fallback(rule, notice.score)
            why = result if isinstance(result, str) else "the rule changed while the model thought"
            verdict.reason = f"fallback: {why}"
        unsure = self.doubt(compiled, notice.part, notice.score)
        if unsure and rule.ask is None:
            verdict.reason += f" ({unsure})"
        is_cooling = instance and instance.is_each and now < instance.cooldown_end
        if outcome == "act" and is_cooling and not self._notifier.has_begun_cooldown(notice):
            outcome, verdict.reason = "silence", "another notice began the cooldown meanwhile"
        if outcome == "act":
            if not self._notifier.inhibit(notice, instance, is_late=True):
                self._notifier.act(notice, instance, verdict)
            return
        self._log.record(notice, outcome, verdict)
        if firing and instance and outcome == "defer":
            firing.deferrals += 1
            self._notifier.wait(instance, firing, "deferral", self._clock.present + DEFER_SECONDS)
        elif firing and instance:
            self._notifier.await_reminder(instance, firing)
