"""Making a rule's notice: its score, and its text and inputs within the room that one may take."""

from typing import Any

from shoal.decide._clock import Clock
from shoal.decide._key_cache import CachedKey, KeyCache
from shoal.decide._learning import Learning
from shoal.decide._parts import action_of
from shoal.decide.governor import RecipientLimits
from shoal.decide.instance import Firing, RuleInstance
from shoal.decide.notice import Notice, compose, shorten, shown
from shoal.decide.policy import Policy
from shoal.decide.rule import fast_score
from shoal.decide.scope import TIME_OF_DAY, UNKNOWN

_NOTICES_IN_ROOM = 32


class Composer:
    def __init__(
        self,
        policy: Policy,
        clock: Clock,
        cache: KeyCache,
        governor: RecipientLimits,
        learning: Learning,
    ) -> None:
        self._policy, self._clock, self._cache = policy, clock, cache
        self._governor, self._learning = governor, learning
        self.notice_bytes = cache.saved.room // _NOTICES_IN_ROOM

    def score(self, instance: RuleInstance, part: str | None = None) -> float:
        if instance.compiled.score is not None:
            return instance.compiled.score
        disturbs = self._policy.actions[action_of(instance.compiled, part)].disturbs
        return fast_score(
            instance.fraction(instance.value, 1.0),
            instance.fraction(instance.urgency, 0.0),
            disturbs=disturbs,
            is_quiet=disturbs and self._governor.is_quiet(),
        )

    def compose(
        self,
        instance: RuleInstance,
        cause: CachedKey | None,
        part: str | None = None,
        is_resolved: bool = False,
    ) -> Notice:
        notice = compose(instance, cause, self.score(instance, part), is_resolved)
        notice.part = part
        is_own_wording = is_resolved and instance.resolved_message
        if instance.firing and not (instance.is_each or is_own_wording):
            self._fill_in(notice, instance, instance.firing.part(part))
        if instance.rule.learn:
            self._learning.describe(notice, instance, cause)
        if shorten(notice, self.notice_bytes):
            why = "a value is too large for the board, so its notice is cut"
            instance.report(OverflowError(why))
        return notice

    def _fill_in(self, notice: Notice, instance: RuleInstance, part: Firing | None) -> None:
        """A later notice of a firing repeats what was said, rather than say "unknown"."""
        earlier, template = part and (part.message or part.sent), instance.compiled.message
        if earlier and template and not template.is_known(instance):
            notice.message = earlier

    def compose_later(self, instance: RuleInstance, name: str | None, part: Firing) -> Notice:
        """A waiting notice, with fresh values unless those no longer show what it fired for."""
        notice = self.compose(instance, None, name)
        if part.message and (instance.carried or not instance.test(instance.when)):
            notice.message, notice.topic = part.message, part.topic
        return notice

    def inputs_for(self, action: str) -> dict[str, Any]:
        """What the action's templates read, for a notice that no one instance makes."""
        settings, by_key = self._policy.actions[action], self._cache.by_key
        keys = [*settings.reads, *self._policy.actions[settings.exhausted or action].reads]
        values = {key: by_key[key].value for key in keys if key in by_key}
        if TIME_OF_DAY in keys:
            values[TIME_OF_DAY] = self._clock.time_of_day()
        return {key: shown(value) for key, value in values.items() if value is not UNKNOWN}
