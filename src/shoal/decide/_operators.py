"""Python's operators in three-valued logic, as closures over their operands."""

import ast
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from shoal.board import fields_of
from shoal.decide._calendar import power
from shoal.decide.scope import UNKNOWN, Thunk

Binary = Callable[[Any, Any], Any]


def _of_numbers(function: Binary, symbol: str) -> Binary:
    """On text and lists, `*` and `%` would let a value take memory, or act as a format."""

    def apply(left: Any, right: Any) -> Any:
        if isinstance(left, _SEQUENCES) or isinstance(right, _SEQUENCES):
            raise TypeError(f"{symbol} takes numbers")
        return function(left, right)

    return apply


def dividing(function: Binary, by_window: bool) -> Binary:
    """A share of nothing is unknown: 0 / 0, or anything over a window that has emptied."""

    def apply(left: Any, right: Any) -> Any:
        try:
            return function(left, right)
        except ZeroDivisionError:
            if by_window or left == 0:
                return UNKNOWN
            raise

    return apply


_SEQUENCES = (str, bytes, list, tuple)

ARITHMETIC: dict[type[ast.AST], Binary] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: _of_numbers(operator.mul, "*"),
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: _of_numbers(operator.mod, "%"),
    ast.Pow: power,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
}
COMPARISONS: dict[type[ast.AST], Binary] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, container: item in container,
    ast.NotIn: lambda item, container: item not in container,
}
UNARY: dict[type[ast.AST], Callable[[Any], Any]] = {
    ast.Not: operator.not_,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def unary(function: Callable[[Any], Any], operand: Thunk) -> Thunk:
    return lambda: UNKNOWN if (value := operand()) is UNKNOWN else function(value)


def binary(function: Binary, left: Thunk, right: Thunk) -> Thunk:
    def apply() -> Any:
        first, second = left(), right()
        return UNKNOWN if first is UNKNOWN or second is UNKNOWN else function(first, second)

    return apply


def call(function: Callable[..., Any], operands: Sequence[Thunk], takes_unknown: bool) -> Thunk:
    """Unknown if any operand is, unless it `takes_unknown`. The short cases are there for speed."""
    match operands:
        case []:
            return function
        case [operand] if takes_unknown:
            return lambda: function(operand())
        case _ if takes_unknown:
            return lambda: function(*[operand() for operand in operands])
        case [operand]:
            return unary(function, operand)
        case [left, right]:
            return binary(function, left, right)
    return unary(lambda values: function(*values), lambda: known_list(o() for o in operands))


def junction(deciding: bool, operands: Sequence[Thunk]) -> Thunk:
    """`or` if `deciding` is true, else `and`: one such operand settles it, even after unknowns."""

    def apply() -> Any:
        is_unknown, value = False, None
        for operand in operands:
            if (value := operand()) is UNKNOWN:
                is_unknown = True
            elif bool(value) is deciding:
                return value
        return UNKNOWN if is_unknown else value

    return apply


def quantifier(deciding: bool, items: Iterable[Any]) -> Any:
    """`any` if `deciding` is true, else `all`."""
    result = not deciding
    for item in items:
        if item is UNKNOWN:
            result = UNKNOWN
        elif bool(item) is deciding:
            return deciding
    return result


def choice(test: Thunk, then: Thunk, otherwise: Thunk) -> Thunk:
    return lambda: UNKNOWN if (truth := test()) is UNKNOWN else then() if truth else otherwise()


def known_list(items: Iterable[Any]) -> Any:
    listed = list(items)
    return UNKNOWN if any(item is UNKNOWN for item in listed) else listed


def item_of(container: Any, index: Any) -> Any:
    """A field that one event lacks is as unknown as an absent key."""
    try:
        return UNKNOWN if container is None else known(container[index])
    except LookupError:
        return UNKNOWN
    except TypeError:
        if (fields := fields_of(container)) is None:  # A process that has its class gets an object.
            raise
        return item_of(fields, index)


def known(value: Any) -> Any:
    """NaN is how a sensor says that it has no reading."""
    return UNKNOWN if isinstance(value, float) and value != value else value
