"""Conditions in Python's syntax, checked node by node and compiled to closures, with no `eval`.

An expression may have comparisons, arithmetic, `and`, `or`, `not`, `in`, `x if c else y`, lists,
slices, and comprehensions with one `for`. There are no methods. It may be 10,000 characters long,
and nested 60 deep.

A dotted name is a key, and `key("disk-1.free")` reaches any other key. A function's name is special
only before `(`, so a key may be called `hour` or `now`. `idle_minutes` is the time since the last
write of `user.interaction`, or since start-up. `time_of_day` is "morning" from 6:00, "afternoon"
from 12:00, "evening" from 18:00 and "night" from 22:00.

Windows. A window may look at any expression over keys. It includes the newest write, leaves out its
far edge as Prometheus has since version 3, and weighs each write alike. It keeps 1,000,000 writes;
past that the oldest go, which is reported.

Unknown values. A value holds until it is replaced or expires, whereas in Prometheus it is stale
after five minutes. An absent key, a missing field, NaN, an empty window, a division by an empty
window and 0 / 0 are unknown. So is whatever is computed from them, except that `false and unknown`
is false, and `true or unknown` is true.

The clock. `now`, `hour`, `weekday` and `during` go by the time of the write in hand, in the
config's zone. A rule that reads the clock is woken just when its answer can change, so `now() -
job.started > "2h"` is evaluated once, after two hours. Only a power of `now()`, its product with
itself or a division by it is evaluated each second. Hours that came and went while the rules were
stopped fire nothing afterwards.

Errors. An error makes its rule unknown, and stops no other. It is counted, logged and written to
`shoal.alert`, at most once a minute for each rule. It is also an error for a condition or a
template's field to take 250 ms on one event, as a regular expression that backtracks can. That
event is then skipped, and each further overrun within a minute halves the time allowed, down to 20
ms. Time for which the process is paused, or has no core, does not count.
"""

import ast
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from functools import partial
from itertools import pairwise
from typing import Any, NoReturn, cast

from shoal.board import MAX_KEY_BYTES
from shoal.decide import _operators, own_functions
from shoal.decide._calendar import Calendar, Moving, WeeklyHours
from shoal.decide.functions import FUNCTIONS, Arg, Function
from shoal.decide.scope import (
    IDLE_MINUTES,
    INTERACTION,
    IT,
    IT_KEY,
    TIME_OF_DAY,
    UNKNOWN,
    ExpressionError,
    Scope,
    StatefulCall,
    Thunk,
)
from shoal.tables import CellReader
from shoal.units import parse_duration

__all__ = ["Expression", "ExpressionError", "check_key", "has_window"]

MAX_LENGTH = 10_000
MAX_DEPTH = 60

_IDLE_SECONDS = cast(ast.Call, ast.parse(f"age({INTERACTION})", mode="eval").body)
_TOML_TRUTH = {"true": True, "false": False}
_SINGLETONS = ("None", "True", "False", *_TOML_TRUTH)


class Expression:
    """Parsed and checked once; `bind` ties it to the keys and the state of one rule instance."""

    def __init__(self, text: str) -> None:
        self.tree = _parse(text)
        self._own = own_functions.rows()
        probe = _Compiler(Scope({}), self._own)
        probe.compile(self.tree)
        self.keys = frozenset(probe.keys)
        self.sampled = frozenset(probe.sampled)  # the keys of which every write matters
        self.direct = frozenset(probe.direct)  # those whose value is read, not only followed
        self.rules = frozenset(probe.rules)  # named in `firing`
        self.reads_calendar = probe.reads_calendar or TIME_OF_DAY in self.keys
        self.stateful = probe.stateful
        self.looks_back = probe.looks_back  # it has a state other than the clock

    def bind(self, scope: Scope, inputs: dict[str, Thunk] | None = None) -> Thunk:
        """The compiled form. `inputs` is given what it reads, by name, to explain a result."""
        compiler = _Compiler(scope, self._own)
        thunk = compiler.compile(self.tree)
        if inputs is not None:
            inputs.update(compiler.inputs)
        return thunk


def check_key(key: str) -> str:
    if not 0 < len(key.encode(errors="replace")) <= MAX_KEY_BYTES or "\0" in key:
        raise ExpressionError(f"{key[:40]!r} is not a key: a key is 1 to {MAX_KEY_BYTES} bytes")
    return key


def has_window(node: ast.AST) -> bool:
    called = (ast.unparse(each.func) for each in ast.walk(node) if isinstance(each, ast.Call))
    return any(name in FUNCTIONS and Arg.WINDOW in FUNCTIONS[name].args for name in called)


def _parse(text: str) -> ast.expr:
    if len(text) > MAX_LENGTH:
        raise ExpressionError(f"an expression has at most {MAX_LENGTH:,} characters")
    if not text.strip():
        raise ExpressionError("the expression is empty")
    try:
        with warnings.catch_warnings(action="ignore"):  # of "\d" in a regular expression
            tree = ast.parse(f"(\n{text}\n)", mode="eval").body
    except (RecursionError, MemoryError):
        raise ExpressionError(f"an expression nests at most {MAX_DEPTH} deep") from None
    except (SyntaxError, ValueError) as error:
        raise ExpressionError(_about_syntax(text, error)) from None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise ExpressionError(f"an expression nests at most {MAX_DEPTH} deep")
    return tree


def _about_syntax(text: str, error: SyntaxError | ValueError) -> str:
    why, shown, lines = str(error), text.strip()[:80], text.split("\n")
    if isinstance(error, SyntaxError):
        why, number = error.msg, (error.lineno or 0) - 2  # a bracket's line comes first
        line = lines[number] if 0 <= number < len(lines) else lines[-1]
        at = (error.offset or 1) - 1 if 0 <= number < len(lines) else len(line)
        why += f", at {line[at : at + 12]!r}" if line[at:].strip() else ", at its end"
        shown = "…" * (at > 50) + line[max(0, at - 50) : at + 30] + "…" * (len(line) > at + 30)
    hint = """the syntax is Python's, and key("odd name") reaches a key that is not a dotted name"""
    if percent := re.search(r"(\d{1,9}(?:\.\d{1,9})?) ?%\s*(?:$|[)\]]|and\b|or\b)", text):
        share = float(percent[1]) / 100
        hint = f"for {percent[1]}% write {share:g} of a share, or {percent[1]} of a percentage"
    elif span := re.search(r"""(?<![\w."'])\d+(?:ms|[smhd])\b(?!["'])""", text):
        hint = f'a duration is in quotes, as in "{span[0]}"'
    return f"{shown.strip()!r} is not an expression ({why}); {hint}"


def _refuse(node: ast.AST, why: str) -> NoReturn:
    raise ExpressionError(f"{ast.unparse(node)[:80]}: {why}")


def _refuse_call(node: ast.Call) -> NoReturn:
    # `key(...)` spells a name and is no function, but people will look for it among them.
    rows = {**FUNCTIONS, **own_functions.rows()}
    examples = {"key": 'key("odd name")'} | {name: row.example for name, row in rows.items()}
    if (name := ast.unparse(node.func)) in examples:
        _refuse(node, f"write it like {examples[name]}")
    near = get_close_matches(name[:100], examples, n=1)
    hint = f"did you mean {near[0]}?" if near else f"there are {', '.join(sorted(examples))}"
    _refuse(node, f"there is no such function; {hint}")


def _constant(value: object) -> Thunk:
    return lambda: value


def _is_condition(node: ast.expr, own: Mapping[str, Function]) -> bool:
    match node:
        case ast.Compare() | ast.BoolOp() | ast.UnaryOp(op=ast.Not()):
            return True
        case ast.Call(func=ast.Name(id=name)):
            row = FUNCTIONS.get(name) or own.get(name)
            return row is not None and row.is_condition
    return False


def _gives_seconds(node: ast.expr) -> bool:
    match node:
        case ast.BinOp(op=ast.Add() | ast.Sub()):
            return _gives_seconds(node.left) or _gives_seconds(node.right)
        case ast.Call(func=ast.Name(id=name)):
            return name in FUNCTIONS and FUNCTIONS[name].gives_seconds
    return False


def _compared(node: ast.expr, other: ast.expr) -> ast.expr:
    """One side of a comparison. Beside a number of seconds, text is a duration."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and _gives_seconds(other):
        return ast.Constant(_duration(node))
    if isinstance(other, ast.Call) and ast.unparse(other) in ("hour()", "weekday()"):
        items = getattr(node, "elts", [node])
        if any(isinstance(each, ast.Constant) and isinstance(each.value, str) for each in items):
            _refuse(other, 'is a number, from 0; for names or times write during("sat,sun")')
    return node


def _shown(thunk: Thunk) -> Thunk:
    return lambda: float(value) if type(value := thunk()) is Moving else value


def _duration(node: ast.expr) -> float:
    if not isinstance(node, ast.Constant) or not isinstance(node.value, str | int | float):
        _refuse(node, 'write a duration here, such as "5m"')
    try:
        return parse_duration(node.value)
    except ValueError as error:
        raise ExpressionError(str(error)) from None


class _Compiler:
    def __init__(self, scope: Scope, own: Mapping[str, Function]) -> None:
        self._scope = scope
        self._own = own
        self._variables: dict[str, list[Any]] = {}  # of the enclosing generators, each in a box
        self._lost = 0  # reads so far of keys whose absence says nothing
        self.keys: set[str] = set()
        self.sampled: set[str] = set()
        self.direct: set[str] = set()
        self.rules: set[str] = set()
        self.inputs: dict[str, Thunk] = {}
        self.stateful = self.reads_calendar = self.looks_back = False

    def compile(self, node: ast.expr) -> Thunk:
        match node:
            case ast.Constant(value=None | int() | float() | str() | bytes()):
                return _constant(node.value)
            case ast.Name() | ast.Attribute():
                return self._name(node)
            case ast.Call(func=ast.Name(id="key"), args=[_], keywords=[]):
                return self._read(self._key(node))
            case ast.Call(func=ast.Name(id=name), keywords=[]):
                return self._call(node, name)
            case ast.Call(func=ast.Attribute()):
                _refuse(node, 'there are no methods; for text use `in` or matches(text, "regex")')
            case ast.Compare():
                pairs = zip(node.ops, pairwise([node.left, *node.comparators]), strict=True)
                links = [self._comparison(op, *pair) for op, pair in pairs]
                return links[0] if len(links) == 1 else _operators.junction(False, links)
            case ast.BoolOp():
                operands = [self.compile(value) for value in node.values]
                return _operators.junction(isinstance(node.op, ast.Or), operands)
            case ast.BinOp() if function := _operators.ARITHMETIC.get(type(node.op)):
                if isinstance(node.op, ast.Div | ast.FloorDiv | ast.Mod):
                    function = _operators.dividing(function, has_window(node.right))
                return _operators.binary(
                    function, self.compile(node.left), self.compile(node.right)
                )
            case ast.UnaryOp() if type(node.op) in _operators.UNARY:
                return _operators.unary(_operators.UNARY[type(node.op)], self.compile(node.operand))
            case ast.IfExp():
                return _operators.choice(*map(self.compile, (node.test, node.body, node.orelse)))
            case ast.Subscript():
                value, index = self.compile(node.value), self._index(node.slice)
                return _operators.binary(_operators.item_of, value, index)
            case ast.List() | ast.Tuple() | ast.Set() | ast.ListComp() | ast.GeneratorExp():
                items = _operators.unary(_operators.known_list, self._items(node))
                return _operators.unary(tuple, items) if isinstance(node, ast.Tuple) else items
        _refuse(node, "a rule cannot use this")

    def _index(self, node: ast.expr) -> Thunk:
        if not isinstance(node, ast.Slice):
            return self.compile(node)
        bounds = [part or ast.Constant(None) for part in (node.lower, node.upper, node.step)]
        return _operators.unary(lambda parts: slice(*parts), self.compile(ast.List(bounds)))

    def _items(self, node: ast.expr) -> Thunk:
        """Like `compile`, but what it gives may be an iterator, and may hold unknowns."""
        if isinstance(node, ast.List | ast.Tuple | ast.Set):
            elements = [self.compile(element) for element in node.elts]
            return lambda: [element() for element in elements]
        if not isinstance(node, ast.ListComp | ast.GeneratorExp):
            return self.compile(node)
        loop = node.generators[0]
        if len(node.generators) > 1 or loop.is_async or not isinstance(loop.target, ast.Name):
            _refuse(node, "a loop has one `for` and one variable")
        source, outer, box = self.compile(loop.iter), self._variables, [UNKNOWN]
        self._variables = outer | {loop.target.id: box}
        tests, element = [self.compile(test) for test in loop.ifs], self.compile(node.elt)
        self._variables = outer

        def iterate(items: Any) -> Iterator[Any]:
            for box[0] in items:
                if all(test() for test in tests):
                    yield element()

        return _operators.unary(iterate, source)

    def _name(self, node: ast.expr) -> Thunk:
        if isinstance(node, ast.Name):
            if box := self._variables.get(node.id):
                return lambda: box[0]
            if node.id in _TOML_TRUTH:
                return _constant(_TOML_TRUTH[node.id])
            if growing := self._growing(node):
                return partial(growing, None)
        return self._read(self._key(node))

    def _read(self, key: str) -> Thunk:
        self.keys.add(key)
        self.direct.add(key)
        self._lost += self._scope.is_lost(key)
        self.inputs[key] = self._scope.read(key)
        return self.inputs[key]

    def _key(self, node: ast.expr) -> str:
        match node:
            case ast.Name(id=name) if name not in self._variables:
                return check_key(name)
            case ast.Attribute(value=ast.Name(id=name)) if name == IT or name in self._variables:
                _refuse(node, f'to reach inside a value, write {name}["{node.attr}"]')
            case ast.Attribute(value=ast.Name() | ast.Attribute()):
                return check_key(f"{self._key(node.value)}.{node.attr}")
            case ast.Attribute():
                _refuse(node, f'to reach inside a value, write ["{node.attr}"]')
            case ast.Call(func=ast.Name(id="key"), args=[ast.Constant(value=str(name))]):
                return check_key(name)
        _refuse(node, 'write a key here: a dotted name, or key("odd name")')

    def _growing(self, node: ast.expr) -> Callable[[Any], Any] | None:
        """If the node grows with time alone: its value, as a function of what it is compared with.

        Knowing that limit, it can wake the rule just when the comparison changes.
        """
        match node:
            case ast.Name(id=name) if name == IDLE_MINUTES and name not in self._variables:
                call, unit = _IDLE_SECONDS, 60
            case ast.Call(func=ast.Name(id=name), keywords=[]) if (
                name in FUNCTIONS and FUNCTIONS[name].grows_with_time
            ):
                call, unit = node, 1
            case _:
                return None
        code, _ = self._bind(call, FUNCTIONS[ast.unparse(call.func)])

        def value(limit: Any) -> Any:
            seconds = code(limit * unit if isinstance(limit, int | float) else None)
            return seconds if seconds is UNKNOWN else seconds / unit

        self.inputs[ast.unparse(node)] = partial(value, math.inf)
        return value

    def _comparison(self, op: ast.cmpop, left: ast.expr, right: ast.expr) -> Thunk:
        compare = _operators.COMPARISONS[type(op)]
        if isinstance(op, ast.Is | ast.IsNot) and ast.unparse(right) not in _SINGLETONS:
            _refuse(right, "`is` takes None, True or False; compare other values with ==")
        left, right = _compared(left, right), _compared(right, left)
        if early := self._growing(left):
            return _operators.unary(lambda limit: compare(early(limit), limit), self._limit(right))
        if late := self._growing(right):
            return _operators.unary(lambda limit: compare(limit, late(limit)), self._limit(left))
        first, second = self.compile(left), self.compile(right)
        # The two commonest rules, `cpu > 90` and `"FATAL" in line`, save a call each.
        if isinstance(right, ast.Constant):
            fixed = right.value
            return lambda: UNKNOWN if (value := first()) is UNKNOWN else compare(value, fixed)
        if isinstance(left, ast.Constant) and isinstance(op, ast.In):
            part = left.value
            return lambda: UNKNOWN if (value := second()) is UNKNOWN else part in value
        return _operators.binary(compare, first, second)

    def _limit(self, node: ast.expr) -> Thunk:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            _refuse(node, "compare idle_minutes with a number")
        return self.compile(node)

    def _call(self, node: ast.Call, name: str) -> Thunk:
        if (function := FUNCTIONS.get(name) or self._own.get(name)) is None:
            _refuse_call(node)
        if growing := self._growing(node):
            return partial(growing, None)
        lost = self._lost
        code, operands = self._bind(node, function)
        thunk = _operators.call(code, operands, function.takes_unknown and self._lost == lost)
        if function.state or (name in self._own and not self._variables):
            self.inputs[ast.unparse(node)] = _shown(thunk)
        if function.shown_with:
            self.compile(ast.Call(ast.Name(function.shown_with), node.args, []))
        return thunk

    def _bind(self, node: ast.Call, function: Function) -> tuple[Callable[..., Any], list[Thunk]]:
        """Check the arguments. Returns the function's code, tied to its state, and operands."""
        args, kinds = node.args, function.args
        if kinds[len(args) :] == (Arg.UNIT,):
            kinds = kinds[:-1]
        if function.args == (Arg.VALUES,) and len(args) > 1:
            args = [ast.List(args)]
        kinds += (Arg.VALUE,) * min(function.optional, len(args) - len(kinds))
        if len(args) != len(kinds):
            _refuse_call(node)
        operands: list[Thunk] = []
        followed: dict[str, Any] = {}  # the fields of its StatefulCall
        for kind, arg in zip(kinds, args, strict=True):
            match kind, arg:
                case Arg.VALUE | Arg.VALUES, _:
                    operands.append(self.compile(arg))
                case Arg.ITEMS, _:
                    operands.append(self._items(arg))
                case Arg.FRACTION, ast.Constant(value=int(share) | float(share)) if 0 <= share <= 1:
                    operands.append(_constant(share))
                case Arg.REGEX, ast.Constant(value=str(pattern)):
                    operands.append(_constant(_regex(pattern)))
                case Arg.HOURS, ast.Constant(value=str(hours)):
                    operands.append(_constant(WeeklyHours(hours)))
                case Arg.UNIT, ast.Constant(value=str(unit)):
                    operands.append(_constant(_unit(unit)))
                case Arg.RULE, ast.Constant(value=str(rule)):
                    self.rules.add(rule)
                    operands.append(_constant(rule))
                case Arg.KEY, _:
                    if (key := self._key(arg)) in (IT_KEY, TIME_OF_DAY, IDLE_MINUTES):
                        _refuse(node, "only a key has an age")
                    followed.update(text=key, keys=frozenset([key]))
                case Arg.SERIES, _:
                    followed.update(self._series(node, arg))
                case Arg.WINDOW, _ if span := _duration(arg):
                    followed.update(span=span)
                case _:
                    _refuse_call(node)
        if function.state is None:
            return function.code, operands
        call = StatefulCall(function.state, **followed)
        self.keys |= call.keys
        self.stateful = True
        self.reads_calendar |= function.state is Calendar
        self.looks_back |= function.state is not Calendar
        return self._scope.bind_state(call, function.code), operands

    def _series(self, node: ast.Call, arg: ast.expr) -> dict[str, Any]:
        own = self._own
        probe = _Compiler(Scope({}), own)
        probe.compile(arg)
        if probe.keys & self._variables.keys():
            _refuse(node, "it follows the writes of a key, not a loop's variable")
        if not probe.keys - {IT_KEY, TIME_OF_DAY}:
            _refuse_call(node)
        self.sampled |= probe.keys
        self.rules |= probe.rules
        self.inputs.update({key: self._scope.read(key) for key in sorted(probe.keys)})
        return {
            "text": ast.unparse(arg),
            "keys": frozenset(probe.keys),
            "bind": lambda scope: _Compiler(scope, own).compile(arg),
            "is_condition": _is_condition(arg, own),
        }


def _unit(name: str) -> str:
    try:
        CellReader(name)
    except ValueError as error:
        raise ExpressionError(str(error)) from None
    return name


def _regex(pattern: str) -> re.Pattern[str]:
    if "\b" in pattern:
        raise ExpressionError('"\\b" is a backspace; for the edge of a word write r"\\b"')
    try:
        return re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ExpressionError(f"{pattern[:80]!r} is not a regular expression: {error}") from None
