"""A notice's last stage: the governor and its action's `limit` hold it, or it is sent."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import TYPE_CHECKING, Any, NamedTuple

from shoal.decide._action_limits import ActionLimits
from shoal.decide._clock import Clock
from shoal.decide._decision_log import DecisionLog
from shoal.decide._key_cache import KeyCache
from shoal.decide.governor import (
    NoticeHold,
    NoticeKind,
    RecipientLimits,
    Unsent,
    held_suffix,
    own_unsent,
)
from shoal.decide.instance import ESCALATION, Verdict, Wait
from shoal.decide.notice import RESOLVED, Notice
from shoal.decide.policy import DIGEST, Policy
from shoal.decide.topic_history import TopicHistory

if TYPE_CHECKING:
    from shoal.decide._digest import DailyDigest


class Held(NamedTuple):
    by: Wait
    until: float  # when to try again
    exhausted: str | None  # the action that has just run in its place


class Ended(NamedTuple):
    """What a digest needs to know of a lost notice whose firing is over."""

    key: str | None  # of its instance
    time: float | None  # None if the notice is the all-clear, and so says that itself


class Limiter:
    """It knows notices and not firings: whoever it holds up has to try again."""

    def __init__(
        self,
        policy: Policy,
        clock: Clock,
        cache: KeyCache,
        log: DecisionLog,
        topics: TopicHistory,
        on_error: Callable[[str, str], None],
    ) -> None:
        self._policy, self._clock, self._log, self._topics = policy, clock, log, topics
        self._on_error = on_error
        self._urgent = {rule.name for rule in policy.rules if rule.urgent}
        self.governor = RecipientLimits(policy.governor, clock, cache.saved, cache)
        self.limits = ActionLimits(policy.actions, clock, cache.saved)
        self.digest: DailyDigest | None = None  # which is told of what is lost

    def find_holds(
        self,
        action: str,
        notice: Notice,
        topic: str | None = None,
        arguments: dict[str, Any] | None = None,
    ) -> tuple[NoticeHold | None, NoticeHold | None]:
        """What would hold the action now: the governor, and its own limit."""
        rule, topic = notice.rule, topic or notice.topic
        settings, by_governor = self._policy.actions[action], None
        if settings.disturbs:
            kind = self._kind_of(rule, notice.part)
            by_governor = self.governor.find_hold(settings, rule, topic, kind, notice.key)
        if not settings.limit:
            return by_governor, None
        account = self.limits.account_of(action, notice, arguments)
        return by_governor, self.limits.find_hold(action, account)

    def check_limits(
        self, notice: Notice, verdict: Verdict, is_new: bool, since: float | None = None
    ) -> Held | None:
        """What holds the notice, if anything. A new hold is recorded.

        `since` is when its latest firing began, of which an earlier `exhausted` cannot have told.
        """
        by_governor, by_limit = self.find_holds(verdict.action, notice, None, verdict.arguments)
        if not (hold := by_governor or by_limit):
            return None
        return self._record_hold(notice, verdict, hold, is_new, hold is by_limit, since)

    def lose(
        self,
        rule: str,
        topic: str,
        message: str | None,
        action: str,
        held_by: Wait,
        count: int = 1,
        since: float | None = None,
        ended: Ended | None = None,
    ) -> None:
        """A notice held `since` then will never go out. It has no `message` if someone was told."""
        actions, digest = self._policy.actions, self._policy.governor.digest
        recipient = actions[action].recipient
        if held_by == "governor" and not (digest and actions[digest.action].recipient == recipient):
            self.governor.lost(recipient, {rule: count})  # for their next notice to mention
        if self.digest and message is not None:
            time = since or self._clock.now
            self.digest.add(rule, topic, message, action, count, time, ended)

    def deliver(self, notice: Notice, verdict: Verdict) -> dict[str, Any]:
        """Record the notice and run its action, whatever the limits say."""
        record = self._log.record(notice, "act", verdict)
        if unsent := self._send(verdict.action, record, notice, verdict.annoyance):
            if own := own_unsent(unsent, notice.rule):
                record["held"] = own
            record["message"] += held_suffix(unsent, notice.rule)
        return record

    def send_resolved(self, notice: Notice, verdict: Verdict) -> None:
        if hold := self.find_holds(verdict.action, notice)[1]:
            self._record_hold(notice, verdict, hold, is_new=True, is_limit=True)
            self._lose_all_clear(notice, verdict.action, "limit")
        else:
            self._send(verdict.action, self._log.record(notice, "resolved", verdict), notice)

    def keep_for_morning(self, notice: Notice, verdict: Verdict) -> bool:
        """Leave an all-clear to the digest, if that comes as these quiet hours end."""
        action = verdict.action
        is_kept = (
            action == self._policy.governor.morning_action
            and self._policy.actions[action].disturbs
            and notice.rule not in self._urgent
            and self.governor.is_quiet()
            and not (self.digest and self.digest.will_be_held)
        )
        if is_kept:
            self._log.record(notice, "held", verdict, "quiet hours: it will be in the digest")
            self._lose_all_clear(notice, action, "governor")
        return is_kept

    def give_back(self, id: str, action: str) -> None:
        """The decision's notice never arrived, so it no longer counts."""
        self.governor.give_back(id)
        self.limits.give_back(action, id)

    def _lose_all_clear(self, notice: Notice, action: str, held_by: Wait) -> None:
        topic = f"{RESOLVED}{notice.rule}:{notice.key}"  # a line apart from any firing's
        ended = Ended(notice.key, None)
        self.lose(notice.rule, topic, notice.message, action, held_by, ended=ended)

    def _kind_of(self, rule: str, part: str | None) -> NoticeKind:
        if rule in self._urgent:
            return "urgent"
        if part == ESCALATION:
            return "escalation"
        return "digest" if self.digest and rule == DIGEST else "ordinary"

    def _send(
        self, action: str, record: dict[str, Any], notice: Notice, annoyance: float = 0.0
    ) -> Unsent | None:
        """Make the last decision run `action`. Returns the held notices that it is to mention."""
        settings, decision = self._policy.actions[action], self._log.decisions[-1]
        record["task"], decision.action = record["id"], action
        if notice.attached:
            decision.extra["attached"] = notice.attached
        if "evidence" in record:  # it was for the model, and an action may post it anywhere
            decision.extra["evidence"] = None
        if notice.event and settings.event:
            decision.extra["event"] = notice.event[0]
        arguments = record.get("arguments")
        if arguments and action != record["action"]:  # they were for the action that is held
            decision.extra["arguments"] = arguments = {}
        if settings.limit:
            self.limits.sent(
                action, self.limits.account_of(action, notice, arguments), record["id"]
            )
            if self.limits.lacks_values(action):
                why = f"no run of {action} has had a value of {settings.limit_by}, its `limit_by`"
                self._on_error(notice.rule, f"{why}, so they all share one allowance")
        if not settings.disturbs or record["outcome"] == "resolved":
            return None
        self._topics.sent(record)
        kind = self._kind_of(notice.rule, notice.part)
        unsent = self.governor.sent(settings, record["id"], notice.topic, kind, annoyance)
        return None if kind == "digest" else unsent  # which lists them itself

    def _record_hold(
        self,
        notice: Notice,
        verdict: Verdict,
        hold: NoticeHold,
        is_new: bool,
        is_limit: bool,
        since: float | None = None,
    ) -> Held:
        """Record the hold once, and run `exhausted` if it is due."""
        action, until = verdict.action, hold.until
        account = self.limits.account_of(action, notice, verdict.arguments)
        exhausted = self._policy.actions[action].exhausted if is_limit else None
        # One that takes the event is owed every event that would otherwise be lost.
        is_owed = exhausted and self._policy.actions[exhausted].event and is_new
        if exhausted and not is_owed and self.limits.has_run_exhausted(action, account, since):
            exhausted = None
        if exhausted and any(holds := self.find_holds(exhausted, notice)):
            exhausted, until = None, min(until, max(each.until for each in holds if each))
        if exhausted or is_new:
            why = f"{hold.reason} ({verdict.reason})" if verdict.system == "slow" else hold.reason
            record = self._log.record(notice, "held", verdict, why)
            if hold.until < inf:
                record["until"] = self._clock.local(hold.until).isoformat(timespec="seconds")
        if exhausted:
            record["exhausted"] = exhausted
            self.limits.ran_exhausted(action, account)
            more = held_suffix(self._send(exhausted, record, notice) or {}, notice.rule)
            self._log.decisions[-1].extra["message"] = f"{hold.reason}: {notice.message}{more}"
        return Held("limit" if is_limit else "governor", until, exhausted)
