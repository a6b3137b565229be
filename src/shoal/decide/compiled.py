"""Rules, parsed once and linked to those that depend on them."""

from __future__ import annotations

import ast
from fnmatch import fnmatchcase
from graphlib import TopologicalSorter
from typing import TYPE_CHECKING
from zlib import crc32

from shoal.decide.expression import Expression
from shoal.decide.policy import Policy
from shoal.decide.rule import Rule, doubt, fast_score
from shoal.decide.scope import IT, IT_KEY, TIME_OF_DAY
from shoal.decide.template import Template

if TYPE_CHECKING:
    from shoal.decide.instance import RuleInstance


class CompiledRule:
    """What all the instances of a rule share."""

    def __init__(self, rule: Rule, policy: Policy) -> None:
        self.rule = rule
        self.rank = 0  # a rule comes after those that it depends on
        self.when = Expression(rule.condition)
        self.by = None if rule.by is None else Expression(rule.by)
        self._split_by = ast.dump(self.by.tree) if self.by else rule.for_each
        self.clear = None if rule.clear is None else Expression(rule.clear)
        self.value, self.urgency = (
            Expression(text) if isinstance(text, str) else text
            for text in (rule.value, rule.urgency)
        )
        self.message, self.resolved_message, self.topic = templates = [
            None if text is None else Template(text)
            for text in (rule.message, rule.resolved_message, rule.topic)
        ]
        self.for_seconds, self.of_writes = rule.for_seconds, rule.of_writes
        self.fingerprint = crc32(repr((rule.when, rule.of_writes, rule.on)).encode())
        self.may_ask = policy.fusion is not None and not rule.urgent
        self.action = rule.action_names[0]
        self.parts = rule.action_names if len(rule.action_names) > 1 else ()  # see `Firing`
        self.disturbs = any(policy.actions[name].disturbs for name in rule.action_names)
        self.limited = " or ".join(name for name in rule.action_names if policy.actions[name].limit)
        self.score = None  # if nothing can change it
        if not (isinstance(rule.value, str) or isinstance(rule.urgency, str) or self.disturbs):
            self.score = fast_score(rule.value, rule.urgency, disturbs=False, is_quiet=False)
        self.is_sure = self.score is not None and not doubt(rule, self.score, 0)  # until dismissed
        actions = [policy.actions[name] for name in rule.runs]
        actions += [policy.actions[action.exhausted] for action in actions if action.exhausted]
        self.action_keys = sorted({key for action in actions for key in action.reads})
        # A log's line is one cause, however often the other keys in `when` change beside it.
        events = self.when.keys & policy.events | ({IT} if rule.for_each else set())
        self.causes = events or self.when.keys
        # The keys whose writes each go to one instance, by the value of `by`.
        self.routed = (self.by.keys & policy.events or self.by.keys) if self.by else frozenset()
        if rule.triggers or rule.schedule:
            self.causes = frozenset(rule.triggers)
        elif self.by:
            self.causes = self.routed
        # Shoal's own rules pass on requests, whose values may hold an "event" and "arguments".
        self.is_own = "/" in rule.name
        names = {action.event for action in actions if action.event}
        self.event_keys = event_keys(rule, names)
        # Whether the model's answer is a choice alone, and whether it is about one event alone.
        offered = [policy.actions[name] for name in rule.actions or rule.action_names]
        is_typed = any(action.parameters is not None for action in offered)
        self.only_chooses = is_typed and len(rule.actions) > 1
        self.is_particular = is_typed or len(rule.actions) > 1 or bool(self.event_keys)
        self.instances: dict[str | None, RuleInstance] = {}
        self.firing: set[str | None] = set()  # the keys of the instances that are firing
        self.inhibited_by: list[CompiledRule] = []
        self.inhibits: list[CompiledRule] = []
        self.others: dict[str, CompiledRule] = {}  # those that it names in `firing`
        self.tested_by: list[CompiledRule] = []  # those that name it so in `when` or `clear`
        self.is_observed = False  # some rule needs to know whether it is firing
        written = (self.when, self.clear, self.value, self.urgency, *templates)
        parts = [part for part in written if isinstance(part, Expression | Template)]
        self.sampled = {key for part in parts for key in part.sampled} | self.routed
        keys = {key for part in parts for key in part.keys}
        self.reads_calendar = any(part.reads_calendar for part in parts)
        self.rules_read = {name for part in parts for name in part.rules}
        self.rules_tested = self.when.rules.union(self.clear.rules if self.clear else ())
        self.read_directly = {key for part in parts for key in part.direct}
        self.read_directly.update(rule.attach, rule.context, self.action_keys, self.event_keys)
        tested = self.when.keys.union(self.clear.keys if self.clear else ())
        self.error_keys = sorted(
            policy.error_keys[key] for key in tested & policy.error_keys.keys()
        )
        keys.update(self.error_keys, rule.triggers, self.by.keys if self.by else ())
        keys.update(rule.attach, self.action_keys, rule.context if self.may_ask else ())
        self.keys = keys - {IT, IT_KEY, TIME_OF_DAY}  # what it reads, besides `for_each`

    def is_caused_by(self, key: str) -> bool:
        pattern = self.rule.for_each
        return key in self.causes or bool(pattern and fnmatchcase(key, pattern))

    def is_paired_with(self, other: CompiledRule) -> bool:
        """Rules over the same keys, or the same values, see each other instance by instance."""
        return self._split_by is not None and self._split_by == other._split_by


def event_keys(rule: Rule, parameters: set[str]) -> frozenset[str]:
    """The keys that may hold the event, for actions that take it under those names."""
    if not parameters:
        return frozenset()
    if rule.triggers or rule.for_each:
        return frozenset(rule.triggers or {IT})
    read = Expression(rule.by or rule.condition).keys - {IT_KEY, TIME_OF_DAY}
    return read & parameters or read


def compile_rules(policy: Policy) -> dict[str, CompiledRule]:
    """In the file's order, except that each comes after those that it depends on."""
    by_name = {rule.name: CompiledRule(rule, policy) for rule in policy.rules}
    needs = {name: {*each.rule.unless, *each.rules_tested} for name, each in by_name.items()}
    depths: dict[str, int] = {}
    for name in TopologicalSorter(needs).static_order():
        depths[name] = max((depths[other] + 1 for other in needs[name]), default=0)
    ranked = {name: by_name[name] for name in sorted(by_name, key=depths.__getitem__)}
    for rank, rule in enumerate(ranked.values()):
        rule.rank = rank
        for name in rule.rule.unless:
            rule.inhibited_by.append(ranked[name])
            ranked[name].inhibits.append(rule)
            ranked[name].is_observed = True
        for name in rule.rules_read:
            rule.others[name] = ranked[name]
            ranked[name].is_observed = True
        for name in rule.rules_tested:
            ranked[name].tested_by.append(rule)
    return ranked
