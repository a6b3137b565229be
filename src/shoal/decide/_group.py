"""`group`: one notice for the instances of a rule that fire, or resolve, at about the same time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import islice
from math import inf
from typing import TYPE_CHECKING, Literal, NamedTuple

from msgspec import Struct, convert, to_builtins

from shoal.decide._clock import Clock, Timer
from shoal.decide._limiter import Ended
from shoal.decide._parts import resolving_actions
from shoal.decide.compiled import CompiledRule
from shoal.decide.instance import ESCALATION, Firing, RuleInstance, Verdict
from shoal.decide.notice import RESOLVED, Notice, abridged, escalated, shorten, standalone
from shoal.decide.policy import Policy
from shoal.decide.rule import Rule
from shoal.decide.saved_state import SavedState, entry_name

if TYPE_CHECKING:
    from shoal.decide._notifier import Notifier

MAX_LINES = 20  # of instances whose message is shown; later ones are only named
MAX_KEYS = 200  # in a record's `group`; later ones are only counted
LINE_CHARACTERS = 150
_NAMES_CHARACTERS = 1000

GroupKind = Literal["firing", "escalation", "resolved"]


def list_names(names: Sequence[str], total: int) -> str:
    """As many of the names as fit on a long line, and a count of the rest of `total`."""
    size = 0
    fitting = [name for name in names if (size := size + len(name) + 2) <= _NAMES_CHARACTERS]
    rest = total - len(fitting)
    return ", ".join(fitting) + (f"{' and ' * bool(fitting)}{rest:,} more" if rest else "")


class _GroupLine(Struct, array_like=True):
    topic: str
    message: str
    count: int = 1
    ending: str = ""  # of a firing that is over: the message with the values that cleared it


class _Group(Struct, array_like=True):
    """A firing is a member by waiting for "group". Members that have no firing are in `lines`."""

    rule: str
    kind: GroupKind
    verdict: Verdict  # of the first member
    topic: str
    due: float
    is_new: bool = False  # it has a member whose hold, if it is held, is not yet recorded
    lines: dict[str, _GroupLine] = {}  # by key: events, and firings that are over
    overflow: int = 0  # those past MAX_KEYS

    @property
    def name(self) -> str:
        return _name(self.rule, self.kind, self.verdict.action)


class _Member(NamedTuple):
    instance: RuleInstance
    part: Firing
    notice: Notice


def _name(rule: str, kind: GroupKind, action: str) -> str:
    return f"{kind} {action} {rule}"


def _kind_of(part: str | None) -> GroupKind:
    return "escalation" if part == ESCALATION else "firing"


class NoticeGroups:
    """A rule has at most one open group for each action and kind.

    The limits judge a group when it closes. If they hold it, its members wait as any held notice
    does. They are then all tried again at one instant, and so form a group that closes at once.
    """

    def __init__(
        self,
        notifier: Notifier,
        policy: Policy,
        compiled: dict[str, CompiledRule],
        clock: Clock,
        saved: SavedState,
    ) -> None:
        self._notifier, self._actions, self._compiled = notifier, policy.actions, compiled
        self._clock, self._saved = clock, saved
        self._open: dict[str, _Group] = {}
        for name, group in convert(saved.load_group("group"), dict[str, _Group]).items():
            if group.rule in compiled and group.verdict.action in policy.actions:
                self._start(group)
            else:
                saved.delete(entry_name("group", name))

    def has(self, rule: Rule, name: str | None, part: Firing) -> bool:
        """Whether the group for which that part of a firing waits is open."""
        action = part.verdict.action if part.verdict else ""
        return _name(rule.name, _kind_of(name), action) in self._open

    def closing_times(self, rule: str) -> list[tuple[GroupKind, str, float]]:
        """The kind, the action and the closing time of each of the rule's open groups."""
        return [(g.kind, g.verdict.action, g.due) for g in self._open.values() if g.rule == rule]

    def join(
        self, notice: Notice, instance: RuleInstance | None, part: Firing | None, verdict: Verdict
    ) -> None:
        if self._is_held_alone(notice, instance, part, verdict):
            return
        if instance and part and part.waiting in ("governor", "limit"):
            topic = self.topic(notice.rule, notice.topic)
            by_governor, by_limit = self._notifier.limiter.find_holds(verdict.action, notice, topic)
            hold = by_governor if part.waiting == "governor" else by_limit
            may_run_exhausted = part.waiting == "limit" and self._actions[verdict.action].exhausted
            if hold and not may_run_exhausted:
                return self._notifier.wait(instance, part, part.waiting, hold.until)
        was_held = part is not None and part.waiting in ("governor", "limit", "group")
        # Reminders, escalations and held notices have waited already, and are due together.
        is_late = was_held or notice.part == ESCALATION or bool(part and part.sent is not None)
        rule = self._compiled[notice.rule].rule
        group = self._group(rule, _kind_of(notice.part), verdict, notice.topic, is_late)
        group.is_new |= not was_held
        if part and instance:
            part.verdict, part.message, part.topic = verdict, notice.message[:1000], notice.topic
            self._notifier.wait(instance, part, "group", None)
            return
        self._add(group, notice.key or "", notice.topic, notice.message)
        if instance and rule.cooldown:
            self._notifier.begin_cooldown(instance, notice)

    def cleared(self, instance: RuleInstance, part: Firing) -> None:
        """A member has stopped firing. Without `group` it would have been told of, so it stays."""
        assert part.verdict
        group = self._open.get(_name(instance.rule.name, "firing", part.verdict.action))
        if group and part.sent is None:
            self._add(group, key := instance.key or "", part.topic, part.message)
            if instance.rule.resolved and (line := group.lines.get(key)) and line.message:
                ending = self._notifier.composer.compose(instance, None, is_resolved=True)
                line.ending = ending.message[:1000]

    def resolved(self, rule: Rule, action: str, key: str, topic: str, message: str) -> None:
        group = self._group(
            rule, "resolved", Verdict(action, 1.0, "the rule cleared"), topic, False
        )
        self._add(group, key, topic, message)

    def close_all(self) -> None:
        """For the end of a backtest: each group closes at its time, and no other timer runs."""
        while self._open:
            group = min(self._open.values(), key=lambda each: (each.due, each.name))
            self._clock.now = max(self._clock.now, group.due)
            self._close(group)

    def _is_held_alone(
        self, notice: Notice, instance: RuleInstance | None, part: Firing | None, verdict: Verdict
    ) -> bool:
        """A mute or a dislike of one instance's topic keeps it out of the group."""
        notifier, is_urgent = self._notifier, self._compiled[notice.rule].rule.urgent
        has_own_topic = notice.topic != self.topic(notice.rule, notice.topic)
        is_held = has_own_topic and notifier.governor.holds_topic(notice.topic, is_urgent)
        return (
            self._actions[verdict.action].disturbs
            and (is_held or notifier.governor.mutes_instance(notice.rule, notice.key))
            and notifier.hold(notice, instance, part, verdict)
        )

    def topic(self, rule: str, of_member: str) -> str:
        """A group's topic is its rule's, unless that differs from instance to instance."""
        template = self._compiled[rule].topic
        return of_member if template and not template.keys else rule

    def _group(
        self, rule: Rule, kind: GroupKind, verdict: Verdict, topic: str, is_late: bool
    ) -> _Group:
        """The open group, or a new one. The caller may change it until the next commit."""
        if not (group := self._open.get(_name(rule.name, kind, verdict.action))):
            due = self._clock.now + (0.0 if is_late else rule.group or 0.0)
            self._start(
                group := _Group(rule.name, kind, verdict, self.topic(rule.name, topic), due)
            )
        self._save(group)
        return group

    def _start(self, group: _Group) -> None:
        self._open[group.name] = group
        self._clock.set(Timer((inf, f"group {group.name}"), partial(self._close, group)), group.due)

    def _save(self, group: _Group) -> None:
        self._saved.put(entry_name("group", group.name), partial(to_builtins, group))

    def _add(self, group: _Group, key: str, topic: str, message: str) -> None:
        if line := group.lines.get(key):
            line.count += 1
        elif len(group.lines) < MAX_KEYS:
            is_shown = len(group.lines) < MAX_LINES
            text = abridged(message, LINE_CHARACTERS if group.lines else 1000)
            group.lines[key] = _GroupLine(topic, text) if is_shown else _GroupLine("", "")
        else:
            group.overflow += 1
        self._save(group)

    def _close(self, group: _Group) -> None:
        if self._open.get(group.name) is not group:
            return
        del self._open[group.name]
        self._saved.delete(entry_name("group", group.name))
        members = [] if group.kind == "resolved" else self._members(group)
        for member in members:
            group.lines.pop(member.instance.key or "", None)  # it has fired again
        if not (members or group.lines or group.overflow):
            return
        notice, limiter = self._compose(group, members), self._notifier.limiter
        since = max((member.part.since for member in members), default=None)
        if group.kind == "resolved":
            limiter.send_resolved(notice, group.verdict)
        elif held := limiter.check_limits(notice, group.verdict, group.is_new, since):
            for instance, part, _ in members:
                self._notifier.mark_held(instance, part, held, group.verdict.action)
            lose, action = partial(limiter.lose, group.rule), group.verdict.action
            is_each = self._compiled[group.rule].rule.on == "each"
            for key, line in group.lines.items():
                lose(
                    line.topic or f"{group.rule}:{key}",
                    line.message or key,
                    action,
                    held.by,
                    line.count,
                    ended=None if is_each else Ended(key, self._clock.now),
                )
            if group.overflow:
                lose(group.topic, f"more of {group.rule}", action, held.by, group.overflow)
        else:
            self._deliver(group, members, notice)

    def _members(self, group: _Group) -> list[_Member]:
        """The firings that wait for the group, less those that something holds by now."""
        compiled, notifier, members = self._compiled[group.rule], self._notifier, []
        for key in sorted(compiled.firing, key=str):
            instance = compiled.instances[key]
            for name, part in instance.firing.named_parts() if instance.firing else ():
                verdict = part.verdict if part.waiting == "group" else None
                if verdict and _name(group.rule, _kind_of(name), verdict.action) == group.name:
                    notice = notifier.composer.compose_later(instance, name, part)
                    if not (
                        notifier.inhibit(notice, instance)
                        or self._is_held_alone(notice, instance, part, verdict)
                    ):
                        members.append(_Member(instance, part, notice))
        return members

    def _compose(self, group: _Group, members: list[_Member]) -> Notice:
        compiled = self._compiled[group.rule]
        rule = compiled.rule
        texts = {each.instance.key or "": each.notice.message for each in members}
        for key, line in group.lines.items():
            texts[key] = line.message or key
            if rule.on != "each" and group.kind == "firing":
                texts[key] += " (cleared since)"
            elif line.count > 1 and group.kind == "firing":
                texts[key] += f" ({line.count:,} times)"
        keys, total = list(texts), len(texts) + group.overflow
        if total == 1 and keys:
            message = texts[keys[0]]
        else:
            lines = [f"{rule.name} ({total:,})"]
            for key, text in islice(texts.items(), MAX_LINES):
                text = abridged(" ".join(text.split()), LINE_CHARACTERS)
                lines.append(text if key in text else f"{key}: {text}")
            if total > (shown := len(lines) - 1):
                lines.append(f"and {list_names(keys[shown:], total - shown)}")
            message = "\n".join(lines)
        inputs = self._notifier.composer.inputs_for(group.verdict.action)
        notice = standalone(rule.name, group.topic, message, inputs)
        notice.score, notice.group = group.verdict.score, keys[:MAX_KEYS]
        if total == 1 and keys:
            notice.key, notice.inputs = keys[0], members[0].notice.inputs if members else inputs
        if group.kind == "escalation":
            notice.part, notice.message = ESCALATION, escalated(compiled, message)
        elif group.kind == "resolved" and not (rule.resolved_message and total == 1):
            notice.message = RESOLVED + message
        shorten(notice, self._notifier.composer.notice_bytes)
        return notice

    def _deliver(self, group: _Group, members: list[_Member], notice: Notice) -> None:
        notifier, rule, action = (
            self._notifier,
            self._compiled[group.rule].rule,
            group.verdict.action,
        )
        keys = {*group.lines, *(each.instance.key for each in members)}
        for other in [
            g for g in self._open.values() if g.rule == rule.name and g.kind == "resolved"
        ]:
            if other.overflow or not keys.isdisjoint(other.lines):
                self._close(other)  # or the end of the last firing would seem to be this one's
        record = notifier.limiter.deliver(notice, group.verdict)
        for instance, part, own in members:
            part.last = f"act ({record['id']}): {record['reason']}"
            if rule.cooldown and group.kind == "firing":
                notifier.begin_cooldown(instance, own)
            notifier.mark_sent(instance, part, own, action)
        for name in resolving_actions(rule, {action}, self._actions):
            for key, line in group.lines.items():
                self.resolved(rule, name, key, line.topic, line.ending)
