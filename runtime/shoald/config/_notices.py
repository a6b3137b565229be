"""Checks of what shapes a rule's notices: lists of actions, `group`, `escalate` and the digest."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from shoal.decide.policy import DIGEST
from shoal.decide.rule import Rule
from shoal.decide.scope import IT, IT_KEY
from shoald.fields import ConfigError, nearest

if TYPE_CHECKING:
    from shoald.config import Config
    from shoald.config.rules import Test

MAX_ACTIONS = 16
_OF_ONE_INSTANCE = {IT, IT_KEY, "key"}


def errors(rule: Rule, config: Config) -> Iterator[tuple[str, str]]:
    """The rule's actions must be known to exist."""
    for field, names in ("action", rule.action_names), ("resolved", rule.resolved_names):
        if getattr(rule, field) == ():
            yield field, "is an empty list"
        if len(names) > MAX_ACTIONS:
            yield field, f"may list {MAX_ACTIONS} actions at most"
        for name in names:
            if names.count(name) > 1:
                yield field, f'lists "{name}" twice'
    if len(rule.action_names) > 1 and rule.actions:
        yield "actions", "has the model choose one action, so `action` cannot be a list"
    has_limit = any(config.action[name].limit for name in rule.action_names)
    if rule.escalate and not (rule.escalate.after or has_limit):
        yield "escalate.after", "is required, unless the rule's action has a `limit`"
    if not rule.group:
        return
    if not (rule.for_each or rule.by):
        yield "group", "gathers the instances of a `for_each` or a `by`, and this rule has neither"
    if rule.attach:
        yield "attach", "does nothing with `group`, whose notice is of many instances"
    for name in rule.runs:
        if name not in rule.evidence and (read := _instance_names(config, name)):
            yield "group", f"makes one notice of many instances, so {name} cannot read {{{read}}}"


def _instance_names(config: Config, action: str) -> str | None:
    """A name in the action's templates that only a notice of one instance has."""
    templates = config.action[action].compile_templates().values()
    return min({key for each in templates for key in each.keys} & _OF_ONE_INSTANCE, default=None)


def check_digest(config: Config) -> None:
    if not (digest := config.governor.digest):
        return
    place, action = "governor.digest", digest.action
    if action not in config.action:
        why = f"there is no [action.{action}]{nearest(action, config.action)}"
        raise ConfigError(f"{place}.action", why)
    if read := _instance_names(config, action):
        raise ConfigError(f"{place}.action", f"{action} reads {{{read}}}, which a digest lacks")
    if any(rule.name == DIGEST for rule in config.rule):
        raise ConfigError(place, f'its notices go by the name "{DIGEST}", so rename that rule')
    used = {name for rule in config.rule for name in rule.runs}
    used |= {each.on_failure for each in config.action.values() if each.on_failure}
    if not any(config.action[name].disturbs or config.action[name].limit for name in used):
        why = "does nothing: no rule has an action with `disturbs` or a `limit`, so none is held"
        raise ConfigError(place, why)


def check_test(place: str, test: Test, config: Config) -> None:
    rules = {rule.name: rule for rule in config.rule}
    for index, expected in enumerate(test.expect):
        if (action := expected.action) is not None and action not in config.action:
            why = f"there is no [action.{action}]{nearest(action, config.action)}"
            raise ConfigError(f"{place}.expect[{index}].action", why)
    for index, step in enumerate(test.inputs):
        if step.ack is not None and (name := step.ack.partition(":")[0]) not in rules:
            why = f'there is no rule "{name}"{nearest(name, rules)}'
            raise ConfigError(f"{place}.inputs[{index}].ack", why)
