"""Fields that are valid, and will not do what they seem to."""

import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase

from msgspec.structs import asdict

from shoal.decide.expression import Expression
from shoal.decide.rule import Rule
from shoal.decide.scope import IT, IT_KEY
from shoal.decide.template import Template
from shoald.config import Config
from shoald.fields import nearest
from shoald.kinds.action.set import SetAction
from shoald.pipeline._silent_rules import GLOB, Captures, unwritten
from shoald.pipeline.settings import Delivery

# What an action's template finds in the decision record, and so does not look for on the board.
RECORD_FIELDS = frozenset(
    "id time rule outcome system score reason message inputs topic action task key wording held "  # noqa: SIM905
    "exhausted attached trace".split()
)
_FIELD = re.compile(rf"\{{({'|'.join(sorted({*RECORD_FIELDS, IT, IT_KEY}))})\}}")


def idle_fields(
    config: Config, deliveries: Mapping[str, Delivery], captures: Captures
) -> Iterator[str]:
    for rule in config.rule:
        for why in _of_rule(rule, config, deliveries, captures):
            yield f"rule {rule.name}: {why}"
    for name, delivery in deliveries.items():
        yield from (f"action.{name}: {why}" for why in _of_action(delivery, config, captures))
        if (other := delivery.action.on_failure) and _reads_it(deliveries[other]):
            yield f"action.{name}: {other} reads `it`, which it does not have as an `on_failure`"


def _of_rule(
    rule: Rule, config: Config, deliveries: Mapping[str, Delivery], captures: Captures
) -> Iterator[str]:
    if config.llm is None and not rule.urgent:
        if rule.actions:
            yield "there is no [llm] to choose among `actions`, so only `action` ever runs"
        if rule.context:
            yield "there is no [llm] to read `context`"
        if rule.evidence:
            yield "there is no [llm] to read `evidence`, so those actions do not run"
        if rule.learn:
            yield "there is no [llm], so it learns from people's feedback alone"
    for name in rule.evidence if config.llm else ():
        if config.action[name].approve:
            yield f"the model goes without {name} unless it is approved within llm.timeout"
    for field, keys in ("context", rule.context), ("attach", rule.attach):
        for key in keys:
            if GLOB.search(key):
                yield f'`{field}` takes keys and not patterns, so "{key}" finds nothing: list them'
            else:
                yield from (f"{field}: {why}" for why in unwritten(key, captures))
    for field, text in ("message", rule.message), ("resolved_message", rule.resolved_message):
        for key in sorted(Template(text).keys if text else ()):
            yield from (f"{field}: {why}" for why in unwritten(key, captures))
    for name in rule.runs:
        if not (rule.for_each or rule.by) and _reads_it(deliveries[name]):
            yield f"the action {name} reads `it`, which needs a `for_each` or a `by`"


def _of_action(delivery: Delivery, config: Config, captures: Captures) -> Iterator[str]:
    parameters = (delivery.action.schema or {}).get("properties", {})
    for key in sorted(_keys(delivery) - RECORD_FIELDS - parameters.keys()):
        if hint := nearest(key, parameters):
            yield f"it has no parameter {key}, so that is read as a key{hint}"
        elif (field := _field_like(key)) and not _is_known(key, config):
            yield f'a decision has no field {key}, so it is read as a key; did you mean "{field}"?'
        yield from unwritten(key, captures)
    filled = {re.split(r"[.\[]", place)[0] for place in delivery.action.templates()}
    filled.add("parameters")  # whose descriptions are the user's prose
    for field, value in asdict(delivery.action).items():
        if field not in filled and (found := _FIELD.search(str(value))):
            yield f"`{field}` is no template, so {found[0]} stays as it is"


def _field_like(key: str) -> str | None:
    if "." in key or key in (IT, IT_KEY):
        return None
    return next(iter(get_close_matches(key.lower(), RECORD_FIELDS, n=1, cutoff=0.75)), None)


def _is_known(key: str, config: Config) -> bool:
    """Whether the config names the key elsewhere than in an action's template."""
    patterns = {*config.capture, *config.board.persist}
    for action in config.action.values():
        patterns.add(action.key if isinstance(action, SetAction) else action.result or "")
    for rule in config.rule:
        patterns.update(rule.triggers, rule.context, rule.attach, [rule.for_each or ""])
        patterns.update(*(Expression(e).keys for e in (rule.when, rule.clear, rule.by) if e))
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def _keys(delivery: Delivery) -> set[str]:
    return {key for template in delivery.templates.values() for key in template.keys}


def _reads_it(delivery: Delivery) -> bool:
    return bool(_keys(delivery) & {IT, IT_KEY})
