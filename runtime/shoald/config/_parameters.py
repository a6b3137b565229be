"""That whatever runs an action can give it the event and the arguments that it takes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from shoal.decide.compiled import event_keys
from shoal.decide.rule import Rule, doubt, fallback, fast_score
from shoald.fields import ConfigError

if TYPE_CHECKING:
    from shoald.config import Config
    from shoald.kinds import Action


def check(config: Config) -> None:
    for index, rule in enumerate(config.rule):
        for field, why in (*_argument_errors(rule, config), *_event_errors(rule, config)):
            raise ConfigError(f"rule[{index}].{field}", why)
    followers = [("governor.digest.action", d.action, False) for d in [config.governor.digest] if d]
    for name, action in config.action.items():
        via = action.approve.via if action.approve else None
        for field, other, has_event in (
            ("exhausted", action.exhausted, True),
            ("on_failure", action.on_failure, action.event_name is not None),
            ("approve.via", via, False),
        ):
            followers += [(f"action.{name}.{field}", other, has_event)] if other else []
    for place, name, has_event in followers:
        action = config.action[name]
        if lacking := _required(action) + ([] if has_event else _required_event(action)):
            raise ConfigError(place, f"{name} needs {lacking[0]}, which nothing gives it here")


def _required(action: Action) -> list[str]:
    required = (action.schema or {}).get("required", ())
    return [name for name in required if name != action.event_name]


def _required_event(action: Action) -> list[str]:
    return [name for name in (action.schema or {}).get("required", ()) if name == action.event_name]


def _argument_errors(rule: Rule, config: Config) -> Iterator[tuple[str, str]]:
    """Only the model's answer has arguments, so nothing else may run what needs one."""
    unasked = {
        "resolved": rule.resolved_names,
        "evidence": rule.evidence,
        "escalate.action": (rule.escalate.action,) if rule.escalate else (),
        "action": rule.action_names if len(rule.action_names) > 1 else (),
    }
    for field, names in unasked.items():
        for name in names:
            if lacking := _required(config.action[name]):
                yield field, f"{name} needs {lacking[0]}, which nothing gives it here"
    value, urgency = (1.0 if isinstance(v, str) else v for v in (rule.value, rule.urgency))
    score = fast_score(value, urgency, disturbs=False, is_quiet=False)
    for name in rule.actions or rule.action_names:
        action = config.action[name]
        taken = (action.schema or {}).get("properties", {}).keys() - {action.event_name}
        if rule.learn and taken:
            yield "learn", f"{name} takes {min(taken)}, and a past case cannot give that"
    if lacking := _required(config.action[name := rule.action_names[0]]):
        needs = f"{name} needs {lacking[0]}, which only the model can give"
        if not doubt(rule, score, 0):
            yield "action", f"{needs}: give the rule an `ask`, or {lacking[0]} a default"
        elif fallback(rule, score) == "act":
            remedy = f'move {name} to `actions`, or set fallback = "silence"'
            yield "action", f"{needs}, but `action` also runs while the model is down: {remedy}"


def _event_errors(rule: Rule, config: Config) -> Iterator[tuple[str, str]]:
    names = [*rule.runs, *filter(None, (config.action[each].exhausted for each in rule.runs))]
    actions = {name: config.action[name] for name in names}
    for name, action in actions.items() if rule.group else ():
        if name not in rule.evidence and (action.schema or action.limit_by):
            yield "group", f"makes one notice of many instances, but {name} is for one event"
    parameters = {name: each.event_name for name, each in actions.items() if each.event_name}
    if not parameters or rule.triggers:
        return
    if len(found := event_keys(rule, set(parameters.values()))) != 1:
        name, parameter = next(iter(parameters.items()))
        doubtful = f"which may be {' or '.join(sorted(found))}" if found else "and there is none"
        remedy = "give the parameter the name of a key in `when`, or name that key in `trigger`"
        yield "action", f"{name} takes the rule's event as {parameter}, {doubtful}: {remedy}"
