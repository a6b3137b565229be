"""What becomes of a firing: `unless`, then the rule's or the model's verdict, then the limits."""

from collections.abc import Callable, Collection
from math import inf
from typing import Any

from msgspec.structs import replace

from shoal.decide._clock import Clock
from shoal.decide._composer import Composer
from shoal.decide._decision_log import DecisionLog
from shoal.decide._digest import DailyDigest, take_untold
from shoal.decide._escalation import Escalations
from shoal.decide._group import NoticeGroups
from shoal.decide._judge import Judge
from shoal.decide._key_cache import CachedKey, KeyCache
from shoal.decide._learning import Learning
from shoal.decide._limiter import Ended, Held, Limiter
from shoal.decide._parts import (
    action_of,
    firing_of,
    fit_parts,
    resolving_actions,
    told_actions,
)
from shoal.decide.compiled import CompiledRule
from shoal.decide.instance import ESCALATION, Firing, RuleInstance, Verdict, Wait
from shoal.decide.notice import RESOLVED, Notice, event_digest
from shoal.decide.policy import DIGEST, Policy
from shoal.decide.rule import Rule
from shoal.decide.saved_state import SavedState
from shoal.decide.topic_history import TopicHistory

_START_UP_SECONDS = 5.0
_ENDINGS = {
    "failed": "failed ({}): {} failed for good",
    "superseded": "superseded ({}): a newer notice to {} took its place",
    "denied": "denied ({}): a person refused to let {} run",
    "lapsed": "lapsed ({}): nobody approved {} in time",
    "cancelled": "cancelled ({}): {} was called off while it waited for approval",
    "done": "act ({}): {} succeeded when it was retried",
}


def _sure_reason(rule: Rule) -> str:
    return "the rule is urgent" if rule.urgent else "the rule is sure"


class Notifier:
    """Turns each notice into a decision, which goes in the `log`.

    A notice passes three stages: it is inhibited if a rule in `unless` is firing; it goes to the
    `judge` if its rule is unsure; and the `limiter` holds it if the governor or a limit says so.
    A `Firing` records the stage at which its notice waits, and when `notify` is to be called for
    it again. The event of an `each` rule has no firing, so one that is stopped is not sent later.

    Each action of a list passes the stages by itself, as a part of the firing. `NoticeGroups`
    gathers notices before the last stage. It, `Escalations` and `DailyDigest` have timers of their
    own, and send through the public methods and parts here.
    """

    def __init__(
        self,
        policy: Policy,
        compiled: dict[str, CompiledRule],
        clock: Clock,
        saved: SavedState,
        cache: KeyCache,
        epoch: str,
        serial: int,
        on_error: Callable[[str, str], None],
    ) -> None:
        self._policy, self._compiled, self._clock = policy, compiled, clock
        self._limited = {name for name, a in policy.actions.items() if a.disturbs or a.limit}
        self._grouped = {rule.name for rule in policy.rules if rule.group}
        # The rules that no stage can stop, unless they are dismissed, and their one verdict.
        self._unstoppable = {
            name: Verdict(each.action, each.score, _sure_reason(each.rule))
            for name, each in compiled.items()
            if each.is_sure and each.score is not None and each.action not in self._limited
            if not (each.parts or each.rule.unless or each.rule.group or each.rule.cooldown)
        }
        self._cooled_by: tuple[object, ...] = ()  # the event that last began a cooldown
        self.started = -inf
        self.topics = TopicHistory(saved)
        self.log = DecisionLog(policy, compiled, clock, self.topics, epoch, serial)
        self.limiter = Limiter(policy, clock, cache, self.log, self.topics, on_error)
        self.governor = self.limiter.governor
        self.learning = Learning(policy, clock, saved)
        self.composer = Composer(policy, clock, cache, self.governor, self.learning)
        self.judge = Judge(self, policy, compiled, clock, saved)
        self.groups = NoticeGroups(self, policy, compiled, clock, saved)
        self.escalations = Escalations(self, policy, clock)
        self.digest = None
        if digest := policy.governor.digest:
            self.digest = self.limiter.digest = DailyDigest(self, digest, compiled, clock, saved)
            exhausted = policy.actions[digest.action].exhausted or digest.action
            for key in {*policy.actions[digest.action].reads, *policy.actions[exhausted].reads}:
                cache.use(key)
        elif untold := take_untold(saved):
            on_error(DIGEST, f"it was removed before it had told of these held notices: {untold}")

    def notify(
        self, instance: RuleInstance, cause: CachedKey | None, part: str | None = None
    ) -> None:
        rule, firing = instance.rule, None if instance.is_each else instance.firing
        if (sure := self._unstoppable.get(rule.name)) and rule.name not in self.topics.dismissed:
            self.limiter.deliver(notice := self.composer.compose(instance, cause), sure)
            return self.mark_sent(instance, firing, notice, sure.action) if firing else None
        compiled = instance.compiled
        if compiled.parts and not part:
            return self._notify_parts(instance, cause)
        if part and firing:
            firing = firing.part(part)
        known_at = self._inhibitors_known_at(instance) if rule.unless else -inf
        notice, action = self.composer.compose(instance, cause, part), part or compiled.action
        if firing and known_at > self._clock.now:
            firing.message = firing.message or notice.message[:1000]
            return self.wait(instance, firing, firing.waiting, known_at)
        verdict = firing.verdict if firing else None
        if verdict and verdict.action not in (action, *rule.actions):
            verdict = None
        is_about_another = verdict and verdict.event and verdict.event != event_digest(notice)
        if is_about_another and not self.is_held(notice, verdict):
            verdict = None  # the event changed while the model's answer was held: ask again
        # A notice that a limit still holds stays so, however often it is tried again.
        if rule.unless and not self.is_held(notice, verdict) and self.inhibit(notice, instance):
            return
        if verdict:
            self.act(notice, instance, verdict)
        elif (not compiled.is_sure or rule.name in self.topics.dismissed) and self.judge.doubt(
            compiled, part, notice.score
        ):
            if firing:
                self.wait(instance, firing, "model", None)
            notice.began_cooldown = self.has_begun_cooldown(notice)
            self.judge.ask(notice, instance)
        else:
            self.act(notice, instance, Verdict(action, notice.score, _sure_reason(rule)))

    def _notify_parts(self, instance: RuleInstance, cause: CachedKey | None) -> None:
        compiled, now = instance.compiled, self._clock.now
        due, self._cooled_by = list(compiled.parts), ()
        if firing := None if instance.is_each else instance.firing:
            parts = firing.parts = firing.parts or {name: Firing(firing.since, now) for name in due}
            due = [name for name in due if (at := parts[name].due) is not None and at <= now]
        elif compiled.rule.cooldown:  # the sure ones first, so that the others know who began it
            doubt, score = self.judge.doubt, self.composer.score
            due.sort(key=lambda name: bool(doubt(compiled, name, score(instance, name))))
        for name in due:
            self.notify(instance, cause, name)

    def is_held(self, notice: Notice, verdict: Verdict | None) -> bool:
        if verdict is None:
            return False
        topic = notice.topic
        if notice.rule in self._grouped:
            topic = self.groups.topic(notice.rule, topic)
        return any(self.limiter.find_holds(verdict.action, notice, topic, verdict.arguments))

    def _event_of(self, notice: Notice) -> tuple[object, ...]:
        return notice.rule, notice.key, notice.cause, notice.version, self._clock.now

    def has_begun_cooldown(self, notice: Notice) -> bool:
        return notice.began_cooldown or bool(
            notice.part and self._cooled_by == self._event_of(notice)
        )

    def begin_cooldown(self, instance: RuleInstance, notice: Notice) -> None:
        instance.last_sent, self._cooled_by = self._clock.present, self._event_of(notice)
        instance.save_firing()

    def _inhibitors_known_at(self, instance: RuleInstance) -> float:
        """After a start, keys arrive in any order: wait briefly for those that inhibitors read."""
        if self._clock.now >= self.started + _START_UP_SECONDS:
            return -inf
        is_unread = any(
            not cached.version
            for other in instance.compiled.inhibited_by
            for inhibitor in other.instances.values()
            for cached in inhibitor.watched
        )
        return self.started + _START_UP_SECONDS * is_unread

    def inhibitor(self, rule: str, key: str | None, past_write: str | None = None) -> str | None:
        """The rule in `unless` that is firing. Rules over the same keys are matched key by key.

        `past_write` is the key of an event that has waited. An `each` rule of that key let it pass,
        and fires now only for a later event.
        """
        compiled = self._compiled[rule]
        for other in compiled.inhibited_by:
            if past_write and other.rule.on == "each" and other.is_caused_by(past_write):
                continue
            is_paired = other.is_paired_with(compiled)
            for firing_key in other.firing & {key} if is_paired else other.firing:
                carried = other.instances[firing_key].carried
                if carried is None or carried.may_inhibit:
                    return other.rule.name
        return None

    def inhibit(self, notice: Notice, instance: RuleInstance | None, is_late: bool = False) -> bool:
        """Stop the notice if a rule in `unless` is firing. Returns whether it was stopped."""
        past_write = notice.cause if is_late and notice.firing_since is None else None
        if (inhibitor := self.inhibitor(notice.rule, notice.key, past_write)) is None:
            return False
        firing = firing_of(notice, self._compiled)
        if not firing or firing.waiting != "rule":
            action = action_of(self._compiled[notice.rule], notice.part)
            self.log.record(notice, "held", Verdict(action, notice.score, f"{inhibitor} is firing"))
        if firing and instance:
            self.wait(instance, firing, "rule", None)
        return True

    def act(self, notice: Notice, instance: RuleInstance | None, verdict: Verdict) -> None:
        firing = firing_of(notice, self._compiled)
        if notice.rule in self._grouped:
            return self.groups.join(notice, instance, firing, verdict)
        if verdict.action in self._limited and self.hold(notice, instance, firing, verdict):
            return
        if verdict.wording and self._compiled[notice.rule].message is None:
            is_read = self._policy.actions[verdict.action].disturbs
            notice.message = verdict.wording if is_read else notice.message
        self.limiter.deliver(notice, verdict)
        if instance and instance.rule.cooldown and notice.part != ESCALATION:
            self.begin_cooldown(instance, notice)
        if firing and instance:
            self.mark_sent(instance, firing, notice, verdict.action)

    def mark_sent(
        self, instance: RuleInstance, firing: Firing, notice: Notice, action: str
    ) -> None:
        firing.sent, firing.topic = notice.message[:1000], notice.topic
        self.await_reminder(instance, firing)
        if instance.rule.escalate:
            self.escalations.begin(instance, firing, action)

    def mark_held(self, instance: RuleInstance, firing: Firing, held: Held, action: str) -> None:
        if held.exhausted and self._policy.actions[held.exhausted].disturbs:
            firing.exhausted, firing.is_hold_told = held.exhausted, True  # a person has been told
        elif held.exhausted in instance.rule.resolved_names:
            firing.exhausted = held.exhausted
        self.wait(instance, firing, held.by, held.until)
        # A remedy that may not run again leaves the trouble as it is, with nobody told.
        escalate = instance.rule.escalate
        if escalate and not (escalate.after and self._policy.actions[action].disturbs):
            self.escalations.begin(instance, firing, action)

    def hold(
        self, notice: Notice, instance: RuleInstance | None, firing: Firing | None, verdict: Verdict
    ) -> bool:
        """Stop the notice if a limit says so. Returns whether it was stopped."""
        is_new = not firing or firing.waiting not in ("governor", "limit")
        if firing and instance and not is_new and self.digest and self.digest.is_falling_due:
            self.wait(instance, firing, firing.waiting, self._clock.now)  # it may stand for this
            return True
        if not (held := self.limiter.check_limits(notice, verdict, is_new, notice.firing_since)):
            return False
        if firing and instance:
            firing.verdict = verdict
            if is_new or not firing.message:
                firing.message, firing.topic = notice.message[:1000], notice.topic
            self.mark_held(instance, firing, held, verdict.action)
        else:
            self.limiter.lose(notice.rule, notice.topic, notice.message, verdict.action, held.by)
        return True

    def resolve(self, instance: RuleInstance, firing: Firing, cause: CachedKey | None) -> None:
        """The firing is over. Whoever was told of it is told so, whatever the allowances say."""
        rule, actions = instance.rule, self._policy.actions
        self._give_up_waiting(instance, firing)
        if not rule.resolved or not (told := told_actions(instance.compiled, firing)):
            return
        notice = self.composer.compose(instance, cause, is_resolved=True)
        parts = (part for _, part in firing.named_parts())
        notice.topic = next(p.topic for p in parts if p.sent is not None or p.exhausted)
        reason = "its key ended" if instance.it and not instance.it.exists else "the rule cleared"
        prefix = "" if rule.resolved_message else RESOLVED
        alone = replace(notice, message=prefix + notice.message)
        for action in resolving_actions(rule, told, actions):
            verdict = Verdict(action, notice.score, reason)
            if self.limiter.keep_for_morning(alone, verdict):
                continue
            if rule.group:  # which says "Resolved" once for all
                self.groups.resolved(rule, action, notice.key or "", notice.topic, notice.message)
            else:
                self.limiter.send_resolved(alone, verdict)

    def _give_up_waiting(self, instance: RuleInstance, firing: Firing) -> None:
        """Of a firing that is over, a notice that is held is lost, and one in a group stays."""
        rule, actions = instance.rule.name, self._policy.actions
        has_escalated = firing.escalation and firing.escalation.sent is not None
        for name, part in firing.named_parts() if firing.waiting else ():
            if name == ESCALATION or not (part.verdict and part.verdict.action in actions):
                continue
            if part.waiting in ("governor", "limit"):
                action, ended = part.verdict.action, Ended(instance.key, self._clock.now)
                is_told = part.is_hold_told or (has_escalated and not actions[action].disturbs)
                message = None if is_told else part.message or rule
                since = part.since if part.sent is None else None  # a reminder's is not kept
                self.limiter.lose(rule, part.topic, message, action, part.waiting, 1, since, ended)
            elif part.waiting == "group":
                self.groups.cleared(instance, part)

    def failed(self, record: dict[str, Any], action: str) -> None:
        """The decision's task did not succeed, or did so only when retried by hand.

        `ending` says which, if it is not "failed". A task that `has_run` has had its effects, and
        so keeps counting. To be told again changes nothing.
        """
        id, compiled = record["id"], self._compiled.get(record["rule"])
        ending = record.get("ending", "failed")
        if not record.get("has_run"):
            self.limiter.give_back(id, action)
        if self.digest and ending != "done":
            self.digest.failed(id)
        if not compiled:
            return
        keys = compiled.firing if compiled.rule.group else compiled.firing & {record.get("key")}
        for instance in map(compiled.instances.__getitem__, keys):
            for _, part in instance.firing.named_parts() if instance.firing else ():
                if f"({id})" in part.last:
                    part.last = _ENDINGS[ending].format(id, action)
                    instance.save_firing()

    def adopt(self, instance: RuleInstance, firing: Firing) -> None:
        """Take up a restored firing. Its rule, and whatever held it, may have been changed."""
        if fit_parts(instance.compiled, firing, self._clock.now):
            instance.save_firing()
        self.escalations.adopt(instance, firing)
        for name, part in firing.named_parts():
            is_stray = part.waiting == "group" and not self.groups.has(instance.rule, name, part)
            if is_stray or part.waiting in ("governor", "limit", "rule"):
                part.due = self._clock.now
            elif part.last and not part.waiting and name != ESCALATION:
                part.due = self._reminder_time(instance, part)
        firing.sum_up()
        self.escalations.set_timer(instance)

    def retry(self, instance: RuleInstance, waits: Collection[str]) -> None:
        """Notify again for what waits for any of `waits`."""
        for _, part in instance.firing.named_parts() if instance.firing else ():
            if part.waiting in waits:
                self.wait(instance, part, part.waiting, self._clock.now)

    def wait(
        self, instance: RuleInstance, firing: Firing, waiting: Wait | None, due: float | None
    ) -> None:
        firing.waiting, firing.due = waiting, None if due == inf else due
        instance.save_firing()
        if (whole := instance.firing) and whole is not firing:
            if firing is whole.escalation:
                return self.escalations.set_timer(instance)
            whole.sum_up()
            firing = whole
        if firing.due is not None:
            self._clock.set(instance.timer, firing.due)

    def await_reminder(self, instance: RuleInstance, firing: Firing) -> None:
        firing.verdict, firing.deferrals, firing.message, firing.is_hold_told = None, 0, "", False
        firing.settled = self._clock.present
        self.wait(instance, firing, None, self._reminder_time(instance, firing))

    def _reminder_time(self, instance: RuleInstance, part: Firing) -> float | None:
        whole, repeat = instance.firing, instance.rule.repeat
        if not (repeat and whole) or whole.acknowledged or part is whole.escalation:
            return None
        if part.settled is None:  # format 1 did not keep it
            return part.since + repeat if part.due is None else part.due
        return max(part.settled + repeat, instance.cooldown_end)
