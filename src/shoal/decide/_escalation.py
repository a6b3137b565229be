"""`escalate`, and the acknowledgement that stops it. Both belong to one firing, and end with it."""

from __future__ import annotations

from functools import partial
from math import inf
from typing import TYPE_CHECKING

from shoal.decide._clock import Clock, Timer
from shoal.decide._group import MAX_KEYS, list_names
from shoal.decide._parts import action_of
from shoal.decide.compiled import CompiledRule
from shoal.decide.instance import ESCALATION, Firing, RuleInstance, Verdict
from shoal.decide.notice import escalated, standalone
from shoal.decide.policy import Policy
from shoal.units import format_duration

if TYPE_CHECKING:
    from shoal.decide._notifier import Notifier

_KEYS_SECONDS = 30.0  # after a reboot, for keys to come back and show that the firing is over


class Escalations:
    """An escalation has its own timer, since it is due even if `when` has become unknown."""

    def __init__(self, notifier: Notifier, policy: Policy, clock: Clock) -> None:
        self._notifier, self._actions, self._clock = notifier, policy.actions, clock

    def begin(self, instance: RuleInstance, sent: Firing, action: str) -> None:
        """The wait begins with the first notice that a person could answer, or else with any.

        With no `after` there is no wait, and it is the action's `limit` that sets it off.
        """
        firing, settings, now = instance.firing, instance.rule.escalate, self._clock.present
        if not (firing and settings) or firing.escalation or firing.acknowledged:
            return
        awaits_page = instance.compiled.disturbs and firing.parts
        is_answerable = self._actions[action].disturbs or not awaits_page
        if is_answerable if settings.after else sent.waiting == "limit":
            firing.escalation = Firing(
                now, None, topic=sent.topic, message=sent.sent or sent.message
            )
            self._notifier.wait(instance, firing.escalation, None, now + (settings.after or 0.0))

    def adopt(self, instance: RuleInstance, firing: Firing) -> None:
        """A reload may have added, changed or removed `escalate`."""
        settings, part = instance.rule.escalate, firing.escalation
        if part and part.verdict and settings and part.verdict.action != settings.action:
            part.verdict = None  # it is judged afresh
        is_limited = any(each.waiting == "limit" for _, each in firing.named_parts())
        is_early = part and part.sent is None and not (part.waiting or is_limited)
        if part and (not settings or (is_early and not settings.after)):
            firing.escalation = None
            instance.save_firing()
        elif part and settings and part.due is not None and not part.waiting:
            part.due = part.since + (settings.after or 0.0)
        elif settings:
            for name, each in firing.named_parts():
                if each.sent is not None or not settings.after:
                    self.begin(instance, each, action_of(instance.compiled, name))

    def set_timer(self, instance: RuleInstance) -> None:
        part = instance.firing and instance.firing.escalation
        if part and part.due is not None:
            order = inf, f"escalation {instance.rule.name} {instance.key}"
            timer = Timer(order, partial(self._on_timer, instance, part))
            self._clock.set(timer, max(part.due, self._clock.booted + _KEYS_SECONDS))

    def _on_timer(self, instance: RuleInstance, part: Firing) -> None:
        notifier, settings = self._notifier, instance.rule.escalate
        if not (settings and instance.firing and instance.firing.escalation is part):
            return
        if part.due is None or part.due > self._clock.now:  # it has another timer by now
            return
        notice = notifier.composer.compose_later(instance, ESCALATION, part)
        if not notifier.is_held(notice, part.verdict) and notifier.inhibit(notice, instance):
            return
        message, reason = part.message, "its action has reached its limit"
        if settings.after:
            reason = f"nobody acknowledged it within {format_duration(settings.after)}"
        if not instance.rule.group:  # a group says it once for all
            notice.message = escalated(instance.compiled, notice.message)
        notifier.act(notice, instance, Verdict(settings.action, notice.score, reason))
        if part.waiting:
            part.message = message

    def acknowledge(
        self, compiled: CompiledRule, key: str | None, who: str, fired_by: float
    ) -> int:
        """One record tells of all the firings that this acknowledges. Returns their number."""
        rule, keys = compiled.rule, []
        for each in sorted(compiled.firing if key is None else compiled.firing & {key}, key=str):
            instance = compiled.instances[each]
            firing = None if instance.is_each else instance.firing
            if firing and not firing.acknowledged and firing.since <= fired_by:
                self._stop(instance, firing, who)
                keys.append(each)
        if keys:
            named = [each for each in keys if each]
            message = f"{who} acknowledged {rule.name}"
            message += f" for {list_names(named, len(named))}" if named else ""
            notice = standalone(rule.name, rule.name, message, {})
            notice.key = keys[0] if len(keys) == 1 else None
            notice.group = named[:MAX_KEYS] if len(keys) > 1 else None
            verdict = Verdict(compiled.action, notice.score, f"acknowledged by {who}")
            self._notifier.log.record(notice, "acknowledged", verdict)["acknowledged_by"] = who
        return len(keys)

    def _stop(self, instance: RuleInstance, firing: Firing, who: str) -> None:
        """A first notice that still waits is no reminder, and so goes on waiting."""
        firing.acknowledged = who, self._clock.now
        for name, part in firing.named_parts():
            is_resting = part.last and not part.waiting
            if name == ESCALATION or part.sent is not None or is_resting:
                part.verdict = None
                self._notifier.wait(instance, part, None, None)
        instance.save_firing()
