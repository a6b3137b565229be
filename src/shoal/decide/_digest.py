"""`[governor] digest`: once a day, one notice of all that the limits have kept from people."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import inf
from typing import TYPE_CHECKING

from msgspec import Struct, convert, to_builtins

from shoal.decide._clock import Clock, Timer
from shoal.decide._group import LINE_CHARACTERS, MAX_LINES, list_names
from shoal.decide._limiter import Ended
from shoal.decide.compiled import CompiledRule
from shoal.decide.instance import Firing, RuleInstance, Verdict
from shoal.decide.notice import RESOLVED, abridged, shorten, standalone
from shoal.decide.policy import DIGEST, Digest
from shoal.decide.rule import Rule
from shoal.decide.saved_state import SavedState
from shoal.decide.schedule import ScheduleTimer
from shoal.units import DAY

if TYPE_CHECKING:
    from shoal.decide._notifier import Notifier

_MAX_TOPICS = 2 * MAX_LINES


class _Topic(Struct, array_like=True):
    rule: str
    time: float  # of the latest
    message: str
    counts: dict[str, int] = {}  # by action, since one event may be held for several
    is_still_held: bool = False
    ended: Ended | None = None  # of the latest
    first: float = inf  # the time of the earliest, if there are several

    @property
    def heading(self) -> str:
        """What it is counted under. An all-clear must not be taken for one more alarm."""
        is_all_clear = self.ended and self.ended.time is None
        return f"{self.rule} (resolved)" if is_all_clear else self.rule


class _Tally(Struct, array_like=True):
    topics: dict[str, _Topic] = {}
    others: dict[str, dict[str, int]] = {}  # the counts of topics that found no room, by heading

    def add(self, topic: str, new: _Topic) -> None:
        if old := self.topics.get(topic):
            old.first = min(old.first, old.time, new.first, new.time)
            if new.time >= old.time:
                old.time, old.message, old.is_still_held = new.time, new.message, new.is_still_held
                old.ended = new.ended
            _add_counts(old.counts, new.counts)
        elif self._has_room(new.rule):
            self.topics[topic] = new
        else:
            _add_counts(self.others.setdefault(new.heading, {}), new.counts)

    def _has_room(self, rule: str) -> bool:
        """Half of the room is kept for the first topics of rules."""
        if len(self.topics) < MAX_LINES:
            return True
        return len(self.topics) < _MAX_TOPICS and all(t.rule != rule for t in self.topics.values())

    def merge(self, other: _Tally) -> None:
        for topic, each in other.topics.items():
            self.add(topic, each)
        for heading, counts in other.others.items():
            _add_counts(self.others.setdefault(heading, {}), counts)

    def summary(self, topics: Iterable[_Topic]) -> str:
        """How many there are under each heading: of those topics, and of the others."""
        totals = {heading: max(counts.values()) for heading, counts in self.others.items()}
        for each in topics:
            _add_counts(totals, {each.heading: max(each.counts.values())})
        named = [f"{count:,} of {heading}" for heading, count in totals.items()]
        return list_names(named, len(named))

    @property
    def total(self) -> int:
        counts = [*(each.counts for each in self.topics.values()), *self.others.values()]
        return sum(max(each.values()) for each in counts)


def _add_counts(counts: dict[str, int], more: dict[str, int]) -> None:
    for action, count in more.items():
        counts[action] = counts.get(action, 0) + count


def take_untold(saved: SavedState) -> str:
    """What a digest that has been removed was still to tell of, or "". It is then forgotten."""
    if not (state := saved.load("digest lost")):
        return ""
    saved.delete("digest lost")
    lost = convert(state, _Tally)
    return lost.summary(lost.topics.values())


class DailyDigest:
    """It tells of the notices that were held and lost, and once of each that is still held.

    A held notice for the digest's own action needs no other, if the digest shows all of it. One
    that was held and then sent is left out. A digest that is late, held or has failed loses
    nothing: what it was to say is in the next one that goes out.
    """

    def __init__(
        self,
        notifier: Notifier,
        settings: Digest,
        compiled: dict[str, CompiledRule],
        clock: Clock,
        saved: SavedState,
    ) -> None:
        self._notifier, self._action, self._compiled = notifier, settings.action, compiled
        self._clock, self._saved = clock, saved
        self._lost = convert(saved.load("digest lost") or [], _Tally)
        state = saved.load("digest") or [False, False, "", []]
        self.is_due, self._is_held, self._last_id, self._last = convert(
            state, tuple[bool, bool, str, _Tally]
        )
        # It falls due first of all, to keep back what it can stand for. It is sent last of all, so
        # that the rest of what quiet hours release at the same instant is not called held.
        self._timer = Timer((inf, "~digest"), self._send)
        hour, minute = divmod(settings.minute_of_day, 60)
        daily = Rule(name="/digest", action="", schedule=f"{minute} {hour} * * *", catch_up=3 * DAY)
        self.schedule = ScheduleTimer(
            daily, -1, clock, saved, self._fall_due, lambda: False, lambda *_: None
        )
        self.retry()

    def add(
        self,
        rule: str,
        topic: str,
        message: str,
        action: str,
        count: int,
        time: float,
        ended: Ended | None,
    ) -> None:
        text = abridged(message, LINE_CHARACTERS)
        self._lost.add(topic or rule, _Topic(rule, time, text, {action: count}, False, ended))
        self._save_lost()

    @property
    def is_falling_due(self) -> bool:
        """Its time has come, but a write at this very instant has got ahead of its timer."""
        return self.schedule.due <= self._clock.now

    @property
    def will_be_held(self) -> bool:
        """Whether it is muted or disliked until after it next falls due."""
        return self._notifier.governor.unwanted_until(DIGEST) > self.schedule.due

    def retry(self) -> None:
        if self.is_due:
            self._clock.set(self._timer, self._clock.present)

    def failed(self, id: str) -> None:
        if id == self._last_id:
            self._last.merge(self._lost)
            self._lost, self._last, self._last_id = self._last, _Tally(), ""
            self._save_lost()
            self._save()

    def preview(self) -> str | None:
        """What it would say now."""
        return self._text(self._tally())

    def _fall_due(self) -> None:
        self.is_due = True
        self._save()
        for instance, part in self._replaceable():
            self._notifier.wait(instance, part, "governor", None)
        self.retry()

    def _replaceable(self) -> list[tuple[RuleInstance, Firing]]:
        """The firings' notices that only the hour or an allowance keeps from its action."""
        notifier, found = self._notifier, []
        for instance, part, action in self._still_held():
            rule, key = instance.rule, instance.key
            is_plain = len(part.message) <= LINE_CHARACTERS and not (rule.attach or rule.urgent)
            if (
                action == self._action
                and part.waiting == "governor"
                and is_plain
                and not notifier.inhibitor(rule.name, key)
                and not notifier.governor.is_unwanted(rule.name, part.topic, key)
            ):
                found.append((instance, part))
        return found

    def _send(self) -> None:
        replaceable = self._replaceable()
        self._try_to_send(replaceable)
        for instance, part in replaceable:
            if part.waiting and part.due is None:
                self._notifier.wait(instance, part, "governor", self._clock.now)

    def _replace(self, instance: RuleInstance, part: Firing) -> None:
        notice = standalone(instance.rule.name, part.topic, part.message, {})
        part.last = f"act ({self._last_id}): it was in the digest"
        is_escalation = instance.firing and part is instance.firing.escalation
        if instance.rule.cooldown and not is_escalation:
            self._notifier.begin_cooldown(instance, notice)
        self._notifier.mark_sent(instance, part, notice, self._action)

    def _try_to_send(self, replaceable: list[tuple[RuleInstance, Firing]]) -> None:
        notifier, tally = self._notifier, self._tally()
        if message := self._text(tally):
            notice = standalone(DIGEST, DIGEST, message, notifier.composer.inputs_for(self._action))
            shorten(notice, notifier.composer.notice_bytes)
            verdict = Verdict(self._action, notice.score, "the daily digest")
            if held := notifier.limiter.check_limits(notice, verdict, is_new=not self._is_held):
                self._is_held = True
                self._save()
                return self._clock.set(self._timer, held.until)
            self._last_id = notifier.limiter.deliver(notice, verdict)["id"]
            self._last, self._lost = tally, _Tally()
            for instance, part in replaceable:
                if " ".join(part.message.split()) in notice.message:
                    self._replace(instance, part)
            for instance, part, _ in self._still_held():
                part.is_hold_told = True
                instance.save_firing()
            self._save_lost()
        self.is_due = self._is_held = False
        self._save()

    def _still_held(self) -> Iterator[tuple[RuleInstance, Firing, str]]:
        for rule in self._compiled.values():
            for key in sorted(rule.firing, key=str):
                instance = rule.instances[key]
                for _, part in instance.firing.named_parts() if instance.firing else ():
                    is_held = part.waiting in ("governor", "limit")
                    if is_held and part.verdict and not part.is_hold_told:
                        yield instance, part, part.verdict.action

    def _tally(self) -> _Tally:
        tally = convert(to_builtins(self._lost), _Tally)
        for instance, part, action in self._still_held():
            rule, text = instance.rule.name, abridged(part.message, LINE_CHARACTERS)
            tally.add(part.topic or rule, _Topic(rule, part.since, text, {action: 1}, True))
        return tally

    def _text(self, tally: _Tally) -> str | None:
        if not (total := tally.total):
            return None
        lines = [f"{total:,} {'notice was' if total == 1 else 'notices were'} held"]
        # Each rule's first topic comes before any rule's second, so that a flood hides no rule.
        turns: dict[str, int] = {}
        ranked = []
        for each in tally.topics.values():
            turns[each.rule] = turns.get(each.rule, 0) + 1
            ranked.append((turns[each.rule], each))
        topics = [each for _, each in sorted(ranked, key=lambda pair: pair[0])]
        lines += map(self._line, sorted(topics[:MAX_LINES], key=lambda each: each.time))
        if rest := tally.summary(topics[MAX_LINES:]):
            lines.append(f"and {rest}")
        return "\n".join(lines)

    def _line(self, topic: _Topic) -> str:
        text, count = " ".join(topic.message.split()), max(topic.counts.values())
        if not ("/" in topic.rule or text.startswith((topic.rule, RESOLVED + topic.rule))):
            text = f"{topic.rule}: {text}"  # Shoal's own rules have a slash, and say what they mean
        since = f" since {self._clock.local(topic.first):%R}" if topic.first < topic.time else ""
        notes = [f"{count:,} times{since}"] * (count > 1) + ["still firing"] * topic.is_still_held
        if (ended := topic.ended) and ended.time is not None:
            notes.append(f"over at {self._clock.local(ended.time):%R}")
        if ended and (rule := self._compiled.get(topic.rule)) and ended.key in rule.firing:
            notes.append("firing again")
        line = f"{self._clock.local(topic.time):%a %R} {text}"
        return f"{line} ({', '.join(notes)})" if notes else line

    def _save_lost(self) -> None:
        self._saved.put("digest lost", lambda: to_builtins(self._lost))

    def _save(self) -> None:
        self._saved.put(
            "digest", lambda: to_builtins([self.is_due, self._is_held, self._last_id, self._last])
        )
