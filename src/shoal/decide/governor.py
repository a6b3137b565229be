"""The governor's limits on what is sent to people.

`find_hold` only looks. An allowance is used up by `sent` alone, and `give_back` undoes that.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import inf
from typing import Literal, NamedTuple

from msgspec import Struct, convert, field, to_builtins

from shoal.decide._clock import Clock
from shoal.decide._key_cache import KeyCache
from shoal.decide.policy import ActionPolicy, Governor
from shoal.decide.saved_state import SavedState, entry_name
from shoal.units import DAY, HOUR, format_duration

MODE = "user.mode"
EVERYTHING = ""  # the topic of a mute that has none
EVERY_RULE = "*"  # in place of RULE in a mute of RULE:KEY
_UNRATIONED = ""  # in place of the topic whose allowance a notice used
ANNOYANCE = {"like": 0.0, "dismiss": 0.5, "dislike": 1.0}

# Only an ordinary notice is held by the ordinary allowances and the gap, or uses them. The others
# share `urgent_per_hour`. An escalation still heeds quiet hours, modes and dislikes. So does the
# digest, but for quiet hours, since its time was chosen. A mute holds them all. An action that is
# not `rationed` has no part in any allowance.
NoticeKind = Literal["ordinary", "escalation", "digest", "urgent"]
Unsent = dict[str, int]  # how many notices were held and lost, by rule; "" if that is not known


class NoticeHold(NamedTuple):
    """Why a limit holds a notice back, and until when."""

    until: float
    reason: str


class _Recipient(Struct, array_like=True):
    sent: list[tuple[float, str]] = field(default_factory=list)  # with topics; the last day's
    urgent: list[float] = field(default_factory=list)  # the last hour's
    last_id: str = ""
    annoyance: float = 0.0
    # For `give_back`, by id: when it was sent, its topic (None if urgent), the counts of held
    # notices that it was to mention, and the annoyance of the notice before.
    recent: dict[str, tuple[float, str | None, Unsent | int, float]] = field(default_factory=dict)


def _by_rule(unsent: Unsent | int) -> Unsent:
    """Format 1 had one count for all rules."""
    return unsent if isinstance(unsent, dict) else {"": unsent} if unsent else {}


def _instance_names(rule: str, key: str | None) -> tuple[str, ...]:
    """By which one instance is muted, whatever its topic."""
    return (f"{rule}:{key}", f"{EVERY_RULE}:{key}") if key else ()


class RecipientLimits:
    """The governor: how much each recipient has been disturbed, and whether one more may go out."""

    def __init__(
        self, settings: Governor, clock: Clock, saved: SavedState, cache: KeyCache
    ) -> None:
        self._settings, self._clock, self._saved = settings, clock, saved
        self._quiet = settings.quiet_minutes()
        self.mode = cache.use(MODE)
        self._recipients = convert(saved.load_group("recipient"), dict[str, _Recipient])
        self._unsent = {name: _by_rule(n) for name, n in saved.load_group("unsent").items()}
        self._mutes: dict[str, float] = self._saved.load("mutes") or {}
        self._dislikes: dict[str, float] = self._saved.load("dislikes") or {}

    def is_quiet(self) -> bool:
        begin, end = self._quiet
        local = self._clock.local(self._clock.present)
        return (local.hour * 60 + local.minute - begin) % 1440 < (end - begin) % 1440

    def find_hold(
        self, action: ActionPolicy, rule: str, topic: str, kind: NoticeKind, key: str | None
    ) -> NoticeHold | None:
        """The limit that would hold such a notice longest, if any would."""
        now = self._clock.present
        holds = [
            NoticeHold(self._mutes[name], f'"{name}" is muted' if name else "everything is muted")
            for name in (EVERYTHING, rule, topic, *_instance_names(rule, key))
            if name in self._mutes
        ]
        if kind != "urgent":
            holds += self._preference_holds(topic, heeds_quiet_hours=kind != "digest")
        if action.rationed and (record := self._recipients.get(action.recipient)):
            holds += self._allowance_holds(record, topic, kind)
        longest = max(holds, default=None)
        return longest if longest and longest.until > now else None

    def is_unwanted(self, rule: str, topic: str, key: str | None) -> bool:
        """Whether a person has muted or disliked such a notice in particular."""
        is_muted = self.holds_topic(rule, is_urgent=True) or self.mutes_instance(rule, key)
        return is_muted or self.holds_topic(topic, is_urgent=False)

    def mutes_instance(self, rule: str, key: str | None) -> bool:
        now = self._clock.present
        return any(self._mutes.get(name, now) > now for name in _instance_names(rule, key))

    def holds_topic(self, topic: str, is_urgent: bool) -> bool:
        """Whether this very topic is muted or disliked."""
        return self.unwanted_until(topic, is_urgent) > self._clock.present

    def unwanted_until(self, topic: str, is_urgent: bool = False) -> float:
        disliked_until = -inf if is_urgent else self._dislikes.get(topic, -inf)
        return max(self._mutes.get(topic, -inf), disliked_until)

    def _allowance_holds(
        self, record: _Recipient, topic: str, kind: NoticeKind
    ) -> Iterator[NoticeHold]:
        settings = self._settings
        if kind != "ordinary":
            if len(record.urgent) >= (most := settings.urgent_per_hour):
                yield NoticeHold(record.urgent[-most] + HOUR, f"{most} urgent notices an hour")
            return
        times = [time for time, _ in record.sent]
        on_topic = [time for time, about in record.sent if about == topic]
        for sent, most, span, name in (
            (times, settings.per_hour, HOUR, "an hour"),
            (times, settings.per_day, DAY, "a day"),
            (on_topic, settings.per_topic, DAY, "a day on one topic"),
        ):
            if len(sent) >= most:
                yield NoticeHold(sent[-most] + span, f"the limit of {most} {name} is reached")
        if times:
            gap = settings.gap * (1 + record.annoyance)
            yield NoticeHold(
                times[-1] + gap, f"the last notice was under {format_duration(gap)} ago"
            )

    def _preference_holds(self, topic: str, heeds_quiet_hours: bool) -> Iterator[NoticeHold]:
        settings = self._settings
        if heeds_quiet_hours and self.is_quiet():
            yield NoticeHold(self._clock.next_at(self._quiet[1]), "quiet hours")
        mode = self.mode.value
        if isinstance(mode, str) and mode.casefold() in map(str.casefold, settings.silent_modes):
            yield NoticeHold(inf, f"the mode is {mode}")
        if topic in self._dislikes:
            yield NoticeHold(self._dislikes[topic], f'"{topic}" was disliked')

    def sent(
        self, action: ActionPolicy, id: str, topic: str, kind: NoticeKind, annoyance: float
    ) -> Unsent:
        """Count a notice, and return how many were held and lost since the last."""
        now, is_urgent, recipient = self._clock.present, kind != "ordinary", action.recipient
        unsent = self._unsent.pop(recipient, {})
        if not (action.rationed or unsent):
            return unsent
        record = self._recipients.setdefault(recipient, _Recipient())
        span = {True: HOUR, False: DAY}
        record.recent = {k: r for k, r in record.recent.items() if r[0] + span[r[1] is None] > now}
        used = (None if is_urgent else topic) if action.rationed else _UNRATIONED
        record.recent[id] = now, used, unsent, record.annoyance
        if used is None:
            record.urgent = [*(time for time in record.urgent if time + HOUR > now), now]
        elif action.rationed:
            record.sent = [*(sent for sent in record.sent if sent[0] + DAY > now), (now, topic)]
            record.last_id, record.annoyance = id, annoyance
        self._save(recipient)
        if unsent:
            self._saved.delete(entry_name("unsent", recipient))
        return unsent

    def give_back(self, id: str) -> None:
        """The notice never arrived, so it disturbed nobody."""
        for name, record in self._recipients.items():
            if id not in record.recent:
                continue
            time, topic, unsent, annoyance = record.recent.pop(id)
            with suppress(ValueError):  # it has slid out already
                record.urgent.remove(time) if topic is None else record.sent.remove((time, topic))
            if record.last_id == id:
                record.last_id, record.annoyance = "", annoyance
            if unsent:
                self.lost(name, _by_rule(unsent))
            self._save(name)

    def lost(self, recipient: str, counts: Mapping[str, int]) -> None:
        """Count held notices that will never go out, by rule."""
        self._unsent[recipient] = unsent = dict(
            Counter(self._unsent.get(recipient)) + Counter(counts)
        )
        self._saved.put(entry_name("unsent", recipient), lambda: unsent)

    def feedback(self, id: str, topic: str, kind: str) -> None:
        now = self._clock.present
        for name, record in self._recipients.items():
            if record.last_id == id:
                record.annoyance = ANNOYANCE[kind]
                self._save(name)
        self._dislikes = {name: end for name, end in self._dislikes.items() if end > now}
        if kind == "dislike":
            self._dislikes[topic] = now + self._settings.dislike
        elif kind == "like":
            self._dislikes.pop(topic, None)
        self._saved.put("dislikes", self._dislikes.copy)

    def mute(self, topic: str, seconds: float) -> None:
        """Zero seconds lifts the topic's mute, or with `EVERYTHING`, every mute."""
        now = self._clock.present
        mutes = {**self._mutes, topic: now + seconds} if seconds or topic else {}
        self._mutes = {name: end for name, end in mutes.items() if end > now}
        self._saved.put("mutes", self._mutes.copy)

    def _save(self, name: str) -> None:
        self._saved.put(entry_name("recipient", name), lambda: to_builtins(self._recipients[name]))


def own_unsent(unsent: Unsent, rule: str) -> int:
    return unsent.get(rule, 0) + unsent.get("", 0)


def held_suffix(unsent: Unsent, rule: str) -> str:
    """What a notice of the rule says of those that were held and lost before it."""
    own = own_unsent(unsent, rule)
    others = [(name, n) for name, n in Counter(unsent).most_common() if name not in (rule, "")]
    named = [f"{count} of {name}" for name, count in others[:3]]
    if rest := sum(count for _, count in others[3:]):
        named.append(f"{rest} of other rules")
    said = [f"{own} more {'was' if own == 1 else 'were'} held"] if own else []
    said += [f"also held: {', '.join(named)}"] if named else []
    return f" ({'; '.join(said)})" if said else ""
