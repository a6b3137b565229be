"""The `[[rule]]`, `[llm]`, `[governor]`, `[heartbeat]` and `[[test]]` tables."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime, tzinfo
from graphlib import CycleError, TopologicalSorter
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta, field

from shoal.decide.expression import Expression, check_key
from shoal.decide.policy import DIGEST, Fusion, Outcome
from shoal.decide.rule import MAX_OF_WRITES, Rule
from shoal.decide.schedule import check_schedule
from shoal.decide.scope import IT, IT_KEY, TIME_OF_DAY, ExpressionError
from shoal.decide.template import Template
from shoal.units import Duration
from shoald.config import _notices
from shoald.fields import ConfigError, ConfigTable, is_web_url, nearest
from shoald.process.action_keys import ON_FAILURE

if TYPE_CHECKING:
    from shoald.config import Config

MAX_RULES = 10_000
MAX_EVIDENCE = 8
_TEMPLATES = "message", "resolved_message", "topic"
_NO_IT = "`it` and `it_key` need a `for_each` or a `by`"
_TEMPLATE_FIELD = re.compile(r"\{[A-Za-z_][^{}=]*\}")  # a series' labels, as in {a="b"}, are none
_NAME = re.compile(r"\w[\w .-]{0,79}")


class Llm(Fusion, frozen=True, kw_only=True):
    """An OpenAI-compatible server, which judges what the rules are unsure of."""

    url: str
    """The server's address, such as `"http://127.0.0.1:8080/v1"`.

    Calls and `shoal doctor` use `HTTPS_PROXY`, `HTTP_PROXY` or `ALL_PROXY`, in either case, if it
    names an HTTP proxy. A SOCKS proxy is an error. Loopback goes direct, and so does whatever
    `NO_PROXY` lists: names with their subdomains, addresses, networks such as `10.0.0.0/8`, or `*`.
    For a service, put the variables in the unit's `EnvironmentFile`.

    A query stays after the path. If it has `api-version`, as Azure's does, the key is also sent in
    the header `api-key`. Anthropic's compatibility layer ignores `response_format`, so there only
    the prompt asks for the form. An error that comes with status 200, as OpenRouter's may, is
    reported as an error.
    """
    model: str
    """The model, as the server names it."""
    api_key_env: str | None = None
    """The name of the variable that holds the key."""
    extra: dict[str, Any] = field(default_factory=dict)
    """Fields to merge into each request.

    Setting `response_format`, `model` or `max_tokens` to `false` removes that field instead. If a
    server refuses any schema, set `response_format = { type = "json_object" }`, or to `false`.

    Shoal sends no limit of tokens. To cap a reply, add `max_completion_tokens` for OpenAI, whose
    reasoning models refuse `max_tokens`, and `max_tokens` for Ollama, which ignores the other.
    """
    schema_bounds: bool = False
    """Send the schema's bounds, which help a small local model and which Azure refuses.

    Otherwise they are sent only as descriptions. Shoal enforces them either way: a number out of
    range is an invalid reply, and a sentence is cut at 200 characters.
    """


class Input(ConfigTable, frozen=True, kw_only=True):
    """Writes, some time into a test."""

    at: Duration
    """The time from the start."""
    set: dict[str, Any] = field(default_factory=dict)
    """Keys to write, and their values.

    Text for a `tail` or `command` capture is read as that would read it, by its `pattern`, `only`
    and `format`. A line that does not fit fails the test.

    Put a dotted key in quotes, as in `{ "host.cpu.percent" = 95 }`.
    """
    repeat: Annotated[int, Meta(ge=1, le=100_000)] = 1
    """How many times it happens."""
    every: Annotated[Duration, Meta(le=31 * 86400)] = 1.0
    """The time between those."""
    delete: tuple[str, ...] = ()
    """Keys to delete."""
    ack: str | None = None
    """A firing to acknowledge, as `"RULE"` or `"RULE:KEY"`.

    The test fails if that is not firing.
    """


class Expectation(ConfigTable, frozen=True, kw_only=True):
    """Decisions that there must be."""

    rule: str
    """The rule that makes them."""
    outcome: Outcome | None = None
    """Their outcome. Default: any."""
    action: str | None = None
    """Their action. Default: any.

    The action of an `exhausted` is found too, with the outcome `act`.
    """
    message: str | None = None
    """Text that their message holds. Default: any."""
    count: Annotated[int, Meta(ge=0)] | None = None
    """Exactly how many there are. Default: at least one."""


class Test(ConfigTable, frozen=True, kw_only=True):
    """Writes on a virtual clock, and the decisions that they must lead to. `shoal check`
    runs them.

    A test has no model, so a rule that would ask uses its `fallback`. No action runs, but the keys
    that one would write are written, as `shoal backtest --help` describes.
    """

    name: str | None = None
    """Its name in the report. Default: its number."""
    start: str = "12:00"
    """A time of day, or a date and a time such as `"2026-03-02 08:00"`.

    With no date, it is on a Monday.
    """
    inputs: tuple[Input, ...] = ()
    """The writes."""
    fail: tuple[str, ...] = ()
    """Actions whose every run fails.

    They fail for good, which lets you test `result` and the rule `NAME/on_failure`.
    """
    until: Annotated[Duration, Meta(le=31 * 86400)] | None = None
    """When it ends. Default: at the last input."""
    expect: Annotated[tuple[Expectation, ...], Meta(min_length=1)]
    """The decisions that there must be."""

    def start_time(self, zone: tzinfo) -> float:
        """With no date it is on a fixed Monday. Raises ValueError."""
        has_date = re.match(r"\d{4}-", self.start)
        if not (has_date or re.match(r"\d\d:", self.start)):
            raise ValueError(self.start)
        start = datetime.fromisoformat(self.start if has_date else f"2001-01-01 {self.start}")
        if not 1971 <= start.year <= 2200:
            raise ValueError(self.start)
        return start.replace(tzinfo=start.tzinfo or zone).timestamp()


def sources(rule: Rule) -> Iterator[tuple[str, Callable[[str], Expression | Template], str]]:
    """Each field of the rule that reads keys: its name, its parser and its text."""
    for name in ("when", "by", "clear", "value", "urgency", *_TEMPLATES):
        if isinstance(text := getattr(rule, name), str):
            yield name, Template if name in _TEMPLATES else Expression, text


def check(config: Config) -> None:
    if len(config.rule) > MAX_RULES:
        raise ConfigError("rule", f"there may be {MAX_RULES:,} rules at most")
    names: set[str] = set()
    for index, rule in enumerate(config.rule):
        if not _NAME.fullmatch(rule.name):
            why = 'a name is up to 80 letters, digits, spaces, "_", "." and "-"'
            raise ConfigError(f"rule[{index}].name", why)
        if rule.name in names:
            raise ConfigError(f"rule[{index}].name", f'another rule is called "{rule.name}"')
        names.add(rule.name)
    for index, rule in enumerate(config.rule):
        mistakes = (
            _syntax_errors(rule),
            _occasion_errors(rule),
            _useless_fields(rule),
            _unknown_names(rule, config, names),
            _evidence_errors(rule, config),
            _notices.errors(rule, config),
        )
        for name, why in chain(*mistakes):
            raise ConfigError(f"rule[{index}].{name}", why)
    _check_circles(config.rule)
    _notices.check_digest(config)
    if config.llm:
        _check_llm(config.llm)
    names |= {name + ON_FAILURE for name, action in config.action.items() if action.on_failure}
    for index, test in enumerate(config.test):
        _check_test(f"test[{index}]", test, names | {DIGEST} if config.governor.digest else names)
        _notices.check_test(f"test[{index}]", test, config)
        if unknown := [name for name in test.fail if name not in config.action]:
            why = f'there is no action "{unknown[0]}"{nearest(unknown[0], config.action)}'
            raise ConfigError(f"test[{index}].fail", why)


def _check_circles(rules: Sequence[Rule]) -> None:
    needs = {rule.name: dict.fromkeys(rule.unless, "unless") for rule in rules}
    for rule in rules:
        for name, other in _rules_read(rule):
            if name in ("when", "clear"):
                needs[rule.name].setdefault(other, name)
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        circle = error.args[1][::-1]
        place = f"rule[{list(needs).index(circle[0])}].{needs[circle[0]][circle[1]]}"
        raise ConfigError(place, f"leads in a circle: {' -> '.join(circle)}") from None


def _rules_read(rule: Rule) -> Iterator[tuple[str, str]]:
    """Each rule that is named in a call of `firing`, after the field that has the call."""
    for name, parse, text in sources(rule):
        if "firing" in text:
            yield from ((name, other) for other in sorted(parse(text).rules))


def _occasion_errors(rule: Rule) -> Iterator[tuple[str, str]]:
    """Of the fields that say when a rule is looked at, and for what."""
    if rule.when is None and not (rule.schedule or rule.triggers):
        yield "when", "is required, unless there is a `schedule` or a `trigger`"
    if rule.on == "heartbeat" and (rule.schedule or rule.triggers):
        yield "on", "a rule with a `schedule` or a `trigger` fires for those, and not at heartbeats"
    if rule.schedule is not None:
        try:
            check_schedule(rule.schedule)
        except ValueError as error:
            yield "schedule", str(error)
    elif rule.catch_up is not None:
        yield "catch_up", "does nothing without a `schedule`"
    for key in rule.triggers:
        if re.search(r"[*?\[]", key) or key in (IT_KEY, TIME_OF_DAY):
            yield "trigger", f'takes keys, and "{key}" is none; for a pattern, use `for_each`'
    if rule.by is not None:
        by = Expression(rule.by)
        if rule.for_each:
            yield "by", "a rule has either `by` or `for_each`"
        if by.stateful or not by.keys or by.keys & {IT, IT_KEY, TIME_OF_DAY}:
            yield "by", 'must be computed from the value of a key alone, as log["ip"] is'


def _syntax_errors(rule: Rule) -> Iterator[tuple[str, str]]:
    has_it = rule.for_each is not None or rule.by is not None
    has_cause = has_it or rule.schedule or rule.triggers
    for name, parse, text in sources(rule):
        try:
            keys = parse(text).keys
        except ExpressionError as error:
            yield name, str(error)
            continue
        if not has_it and keys & {IT, IT_KEY}:
            yield name, _NO_IT
        if name == "when" and rule.on == "each" and not (keys or has_cause):
            yield name, 'reads no key, so an `on = "each"` rule has no write to fire for'
    for name in ("for_each", "trigger", "context", "attach"):
        value = getattr(rule, name)
        for key in (value,) if isinstance(value, str) else value or ():
            try:
                check_key(key)
            except ExpressionError as error:
                yield name, str(error)
            if _TEMPLATE_FIELD.search(key):
                remedy = "to look a value up for each event, name a function in `evidence`"
                why = f'takes keys and not templates, so "{key}" would stay as it is'
                yield name, f"{why}: {remedy}" if name == "context" else why
            if key in (IT, IT_KEY) and not has_it:
                yield name, _NO_IT
    try:
        rule.for_seconds  # noqa: B018
    except ValueError:
        yield "for", f'"{rule.for_}" is neither a duration, such as "2m", nor like "3 of 5"'
    if rule.of_writes and not 0 < rule.of_writes[0] <= rule.of_writes[1] <= MAX_OF_WRITES:
        yield "for", f'"N of M" needs 1 <= N <= M <= {MAX_OF_WRITES}'


def _useless_fields(rule: Rule) -> Iterator[tuple[str, str]]:
    """Fields that could have no effect."""
    each = "a `schedule`" if rule.schedule else "a `trigger`" if rule.triggers else '`on = "each"`'
    for name in ("clear", "repeat", "resolved", "escalate"):
        if rule.on == "each" and getattr(rule, name):
            yield name, f"does nothing with {each}, which fires for each event and never clears"
    if rule.resolved_message is not None and not rule.resolved:
        yield "resolved_message", "does nothing without `resolved`, which names who is told"
    for name in "ask", "resolved_message":
        if (text := getattr(rule, name)) is not None and not text.strip():
            yield name, "is empty"


def _unknown_names(rule: Rule, config: Config, rules: set[str]) -> Iterator[tuple[str, str]]:
    named = {
        "action": rule.action_names,
        "resolved": rule.resolved_names,
        "actions": rule.actions,
        "evidence": rule.evidence,
        "escalate.action": (rule.escalate.action,) if rule.escalate else (),
    }
    for name, actions in named.items():
        for action in actions:
            if action not in config.action:
                yield name, f"there is no [action.{action}]{nearest(action, config.action)}"
    for name, other in (*(("unless", other) for other in rule.unless), *_rules_read(rule)):
        if other not in rules:
            yield name, f'there is no rule "{other}"{nearest(other, rules)}'


def _evidence_errors(rule: Rule, config: Config) -> Iterator[tuple[str, str]]:
    """Evidence is gathered before anything is decided, so it passes no limit and no governor."""
    if len(rule.evidence) > MAX_EVIDENCE:
        yield "evidence", f"may name {MAX_EVIDENCE} actions at most"
    for name in rule.evidence:
        action = config.action[name]
        if rule.evidence.count(name) > 1:
            yield "evidence", f'names "{name}" twice'
        for guard in "disturbs", "limit":
            if getattr(action, guard):
                why = "evidence runs before anything is decided, so it should only look"
                yield "evidence", f"[action.{name}] is guarded by `{guard}`, but {why}"


def _check_llm(llm: Llm) -> None:
    if not is_web_url(llm.url):
        raise ConfigError("llm.url", 'is not a URL such as "http://127.0.0.1:8080/v1"')
    if llm.api_key_env is not None and not re.fullmatch(r"[A-Za-z_]\w*", llm.api_key_env):
        raise ConfigError("llm.api_key_env", "is the name of a variable, and not the key itself")
    for name in llm.extra.keys() & {"messages", "stream"}:
        raise ConfigError(f"llm.extra.{name}", "cannot be changed")


def _check_test(place: str, test: Test, rules: set[str]) -> None:
    try:
        test.start_time(UTC)
    except ValueError:
        why = 'is a time such as "08:00", or a date and a time such as "2026-03-02 08:00"'
        raise ConfigError(f"{place}.start", why) from None
    for index, expected in enumerate(test.expect):
        if expected.rule not in rules:
            why = f'there is no rule "{expected.rule}"{nearest(expected.rule, rules)}'
            raise ConfigError(f"{place}.expect[{index}].rule", why)
    for index, step in enumerate(test.inputs):
        if test.until is not None and step.at > test.until:
            raise ConfigError(f"{place}.inputs[{index}].at", "is after `until`")
        if test.until is not None and step.at + (step.repeat - 1) * step.every > test.until:
            raise ConfigError(f"{place}.inputs[{index}].repeat", "goes on after `until`")
