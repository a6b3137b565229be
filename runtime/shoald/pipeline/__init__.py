"""A config, compiled once into everything that follows from it.

The supervisor, the processes and the tools all read this one view, so that they cannot disagree.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from shoal.decide.arguments import without
from shoal.decide.expression import Expression
from shoal.decide.policy import ActionPolicy, Fusion, Policy
from shoal.decide.rule import Rule
from shoal.decide.template import Template
from shoald.config import Config
from shoald.config.rules import sources
from shoald.kinds import Action, CapturedKeys
from shoald.needs import Needs, Part
from shoald.pipeline._idle_fields import RECORD_FIELDS, idle_fields
from shoald.pipeline._silent_rules import why_silent
from shoald.pipeline.processes import ProcessSpec, processes_of
from shoald.pipeline.settings import CaptureSettings, Delivery, FollowedKeys, RuleSettings
from shoald.process import action_keys, approval_keys, rule_keys


@dataclass(frozen=True)
class Pipeline:
    config: Config
    captures: Mapping[str, CaptureSettings]
    rules: RuleSettings
    followed: FollowedKeys
    processes: Mapping[str, ProcessSpec]
    silent_rules: Mapping[str, list[str]]  # for each rule, the reasons why it may never match
    idle_fields: list[str]  # warnings of fields that will not do what they seem to

    @classmethod
    def compile(cls, config: Config) -> Self:
        with config.app.rule_functions():
            return cls._compile(config)

    @classmethod
    def _compile(cls, config: Config) -> Self:
        followed = _followed(config)
        written = {name: capture.keys(name) for name, capture in config.capture.items()}
        statuses = {keys.status for keys in written.values() if keys.status}
        tested = {
            key
            for rule in config.rule
            if any(status in rule.condition for status in statuses)
            for key in Expression(rule.condition).keys
        }
        captures = {
            name: CaptureSettings(
                name,
                config.capture[name],
                config.zone,
                keys,
                _awaited(name, keys, followed),
                keys.status in tested,
            )
            for name, keys in written.items()
        }
        rules = _rule_settings(config, written)
        processes = processes_of(config, captures, rules)
        silent = {
            rule.name: list(
                why_silent(rule, written, {config.action[a].event_name for a in rule.runs})
            )
            for rule in config.rule
        }
        idle = list(idle_fields(config, rules.deliveries, written))
        return cls(config, captures, rules, followed, processes, silent, idle)

    @property
    def parts(self) -> dict[str, Part]:
        """The tables that may need something of the machine, by their place in the config."""
        config = self.config
        parts = {
            f"{table}.{name}": part
            for table in ("capture", "action", "worker", "process")
            for name, part in getattr(config, table).items()
        }
        return (
            parts | {"observer": config.observer} | ({"hive": config.hive} if config.hive else {})
        )

    @property
    def needs(self) -> dict[str, Needs]:
        return {place: part.needs(self.config.directory) for place, part in self.parts.items()}


def _followed(config: Config) -> FollowedKeys:
    read = (parse(text).keys for rule in config.rule for _, parse, text in sources(rule))
    patterns = frozenset(rule.for_each for rule in config.rule if rule.for_each)
    return FollowedKeys(
        frozenset().union(*read, *(rule.triggers for rule in config.rule)), patterns
    )


def _awaited(name: str, written: CapturedKeys, followed: FollowedKeys) -> FollowedKeys:
    """The part of `followed` that concerns one capture, so that other rules do not restart it."""

    def may_match(pattern: str) -> bool:
        fixed = re.split(r"[*?\[]", pattern)[0]
        return fixed.startswith(f"{name}.") or f"{name}.".startswith(fixed)

    if not written.can_wait:
        return FollowedKeys()
    keys = frozenset(key for key in followed.keys if key.partition(".")[0] == name)
    return FollowedKeys(keys, frozenset(filter(may_match, followed.patterns)))


def _rule_settings(config: Config, written: Mapping[str, CapturedKeys]) -> RuleSettings:
    deliveries = {
        name: Delivery(
            name,
            action,
            {text: Template(text, config.zone) for text in action.all_templates().values()},
            _code_of(action, config),
        )
        for name, action in config.action.items()
    }
    llm, failure_rules = config.llm, list(_failure_rules(config))
    policy = Policy(
        rules=(*config.rule, *failure_rules, *_request_rules(config)),
        failure_rules=frozenset(rule.name for rule in failure_rules),
        actions={name: _action_policy(delivery) for name, delivery in deliveries.items()},
        governor=config.governor,
        heartbeat=config.heartbeat,
        fusion=llm and Fusion(**{name: getattr(llm, name) for name in Fusion.__struct_fields__}),
        events=frozenset(name for name, keys in written.items() if keys.are_events),
        error_keys={name: keys.error for name, keys in written.items() if keys.error},
        seed=config.name,
        functions=config.app.functions,
    )
    restored = tuple(f"{name}." for name, keys in written.items() if keys.may_be_restored)
    return RuleSettings(
        policy, deliveries, config.zone, config.zone_name, frozenset(written), restored
    )


def _failure_rules(config: Config) -> Iterator[Rule]:
    """Each `on_failure` is a rule on the action's last failure, urgent if what it backs up is."""
    urgent = set()
    for rule in config.rule:
        for name in rule.runs if rule.urgent else ():
            while name:
                urgent.add(name)
                name = config.action[name].on_failure or ""
    for name, action in config.action.items():
        if action.on_failure:
            last = f'key("{action_keys.FAILING}{name}")'
            yield Rule(
                name=name + action_keys.ON_FAILURE,
                when=f'{last}["failing"]',
                action=action.on_failure,
                message=f'{{{last}["message"]}}',
                urgent=name in urgent,
                fallback=None if name in urgent else "act",
            )
        if action.on_failure and action.approve:
            key = approval_keys.ENDED + name
            rule_name = name + approval_keys.UNAPPROVED
            yield _event_rule(rule_name, key, action.on_failure, name in urgent)


def _event_rule(name: str, key: str, action: str, is_urgent: bool) -> Rule:
    """It fires for each write of {"id": ..., "message": ...} to one of Shoal's keys."""
    return Rule(
        name=name,
        when=f'key("{key}")["id"] != ""',
        trigger=key,
        action=action,
        message=f'{{key("{key}")["message"]}}',
        urgent=is_urgent,
        fallback=None if is_urgent else "act",
    )


def _request_rules(config: Config) -> Iterator[Rule]:
    """A request for approval, and an agent's request for a run, is an event on a key of its own.

    One for approval is urgent, since it would lapse long before quiet hours end.
    """
    for name, action in config.action.items():
        if action.approve:
            yield _event_rule(
                name + approval_keys.RULE, approval_keys.ASK + name, action.approve.via, True
            )
    for name in dict.fromkeys(config.mcp.actions):
        yield _event_rule(rule_keys.AGENT_RULE + name, rule_keys.AGENT + name, name, False)


def _code_of(action: Action, config: Config) -> tuple[str, ...]:
    calls = action.needs(config.directory).calls if action.approve else ()
    return tuple(config.app.approval_digests.get(call, "") for call in calls)


def _action_policy(delivery: Delivery) -> ActionPolicy:
    action, schema = delivery.action, delivery.action.schema
    read = {key for template in delivery.templates.values() for key in template.keys}
    return ActionPolicy(
        disturbs=action.disturbs,
        recipient=action.recipient,
        rationed=action.rationed,
        limit=action.allowance,
        limit_by=action.limit_by,
        exhausted=action.exhausted,
        reads=tuple(sorted(read - RECORD_FIELDS - set(schema["properties"] if schema else ()))),
        event=action.event_name,
        parameters=schema and without(schema, action.event_name),
    )
