"""Text with `{expression}` and `{expression:format}` fields. A field's value is never expanded.

A format is Python's, as in `{cpu:.1f}`, and `{{` is a brace. An unknown value reads "unknown".
Whatever fills a field is never evaluated or formatted again.

The codes of `strftime` show a Unix or ISO 8601 time in the config's zone, as in `{now():%Y-%m-%d}`
and `{backup.last_success:%a %H:%M}`.

A template may be 10,000 characters long. `shoal help action` says what an action's templates can
read.
"""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from typing import Any

from shoal.board import to_json
from shoal.decide._calendar import Calendar, Moving
from shoal.decide.expression import MAX_LENGTH, Expression
from shoal.decide.scope import UNKNOWN, ExpressionError, Scope, StatefulCall, Thunk
from shoal.time_limit import time_limited

_PLAIN = re.compile(r"(?:[^{}]|\{\{|\}\})*")
_TOKEN = re.compile(r"""'(?:\\.|[^\\'])*'|"(?:\\.|[^\\"])*"|.""", re.DOTALL)
# Python's format specification, with a width and a precision of three digits at most.
_FORMAT = re.compile(r"(?:.?[<>=^])?[-+ ]?z?#?0?\d{0,3}[,_]?(?:\.\d{1,3})?[bdeEfFgGnosxX%]?")
_TIME_FORMAT = re.compile(r"[^%{]*(?:%-?[aAbBdDeFgGhHIjklmMpRsSTuUVwWyYzZ][^%{]*)+")


class _RecordScope(Scope):
    """A decision's fields. Its clock shows the decision's time, so every attempt fills alike."""

    def __init__(self, values: Mapping[str, object], zone: tzinfo) -> None:
        super().__init__(values)
        self._zone = zone

    def state_of(self, call: StatefulCall) -> Calendar | None:
        if call.state is not Calendar:
            return None
        moment = time.time()
        with suppress(ValueError):  # a task that was submitted by hand may have no time
            moment = datetime.fromisoformat(str(self._values.get("time"))).timestamp()
        return Calendar.stopped_at(moment, self._zone)


class Template:
    def __init__(self, text: str, zone: tzinfo = UTC) -> None:
        """`zone` is for `render` and `value`. A scope that it is bound to has its own."""
        if len(text) > MAX_LENGTH:
            raise ExpressionError(f"a template has at most {MAX_LENGTH:,} characters")
        self._parts, self._zone = list(_split(text)), zone
        fields = [part[0] for part in self._parts if not isinstance(part, str)]
        self.keys = frozenset(key for field in fields for key in field.keys)
        self.sampled = frozenset(key for field in fields for key in field.sampled)
        self.direct = frozenset(key for field in fields for key in field.direct)
        self.rules = frozenset(rule for field in fields for rule in field.rules)
        self.reads_calendar = any(field.reads_calendar for field in fields)
        self.stateful = any(field.looks_back for field in fields)

    def bind(
        self,
        scope: Scope,
        inputs: dict[str, Thunk] | None = None,
        on_error: Callable[[Exception], None] = lambda _: None,
        escape: Callable[[str], str] | None = None,
    ) -> Callable[[], str]:
        """The compiled form. A field that fails is reported and shown plainly: the rest matters."""
        parts = [
            part if isinstance(part, str) else _bind_field(*part, scope, inputs)
            for part in self._parts
        ]

        @time_limited
        def fill(field: Thunk, spec: str) -> str:
            value = UNKNOWN
            try:
                value = field()
                return "unknown" if value is UNKNOWN else format(value, spec)
            except Exception as error:
                on_error(error)
                return str(to_json(value))

        if escape:
            return lambda: "".join([p if isinstance(p, str) else escape(fill(*p)) for p in parts])
        return lambda: "".join([part if isinstance(part, str) else fill(*part) for part in parts])

    @time_limited
    def is_known(self, scope: Scope) -> bool:
        """Whether every field has a value."""
        try:
            fields = (part[0] for part in self._parts if not isinstance(part, str))
            return all(field.bind(scope)() is not UNKNOWN for field in fields)
        except Exception:  # filling it reports that
            return False

    def render(
        self, values: Mapping[str, object], escape: Callable[[str], str] | None = None
    ) -> str:
        return self.bind(_RecordScope(values, self._zone), escape=escape)()

    def value(self, values: Mapping[str, object]) -> Any:
        """What one bare `{expression}` gives, or None if that is unknown; else the text."""
        match self._parts:
            case [(Expression() as field, "")]:
                value = field.bind(_RecordScope(values, self._zone))()
                return (
                    None if value is UNKNOWN else float(value) if type(value) is Moving else value
                )
        return self.render(values)


def _bind_field(
    field: Expression, spec: str, scope: Scope, inputs: dict[str, Thunk] | None
) -> tuple[Thunk, str]:
    """What gives its value, and the format of Python's that is then applied."""
    value = field.bind(scope, inputs)
    if _FORMAT.fullmatch(spec):
        return value, spec
    as_time = scope.bind_state(StatefulCall(Calendar), Calendar.format)
    return lambda: UNKNOWN if (moment := value()) is UNKNOWN else as_time(moment, spec), ""


def _split(text: str) -> Iterator[str | tuple[Expression, str]]:
    at = 0
    while at < len(text):
        plain = _PLAIN.match(text, at)
        assert plain  # it matches the empty string
        if plain[0]:
            yield plain[0].replace("{{", "{").replace("}}", "}")
        if (at := plain.end()) == len(text):
            return
        if text[at] == "}":
            raise ExpressionError('a "}" closes nothing; for a brace itself write "}}"')
        end = _end_of_expression(text, at + 1)
        close = text.find("}", end)
        if close < 0:
            raise ExpressionError('a "{" is never closed; for a brace itself write "{{"')
        spec = text[end + 1 : close]
        if not (_FORMAT.fullmatch(spec) or _TIME_FORMAT.fullmatch(spec)):
            raise ExpressionError(
                f'{spec[:40]!r} is not a format, such as ".1f" or "%Y-%m-%d"; for a brace itself '
                'write "{{"'
            )
        yield Expression(text[at + 1 : end]), spec
        at = close + 1


def _end_of_expression(text: str, start: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(text, start):
        if depth == 0 and token[0] in (":", "}"):
            return token.start()
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
    return len(text)
