"""Turning the decoded arguments and results of a function into the types that it declares."""

import inspect
from collections.abc import Callable
from concurrent.futures import Future
from functools import reduce
from operator import or_
from types import GenericAlias, SimpleNamespace, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from shoal.board import convert
from shoal.tasks._gather import ListOfResults
from shoal.tasks.task import TaskFailed


def annotations_of(function: Callable[..., Any]) -> dict[str, Any]:
    """Those that can be evaluated. One that names what only a type checker imports is left out."""
    function, found = inspect.unwrap(function), dict[str, Any]()
    for name, annotation in getattr(function, "__annotations__", {}).items():
        one = SimpleNamespace(__annotations__={name: annotation})
        try:
            found |= get_type_hints(one, getattr(function, "__globals__", {}))
        except NameError:
            continue
    return found


def converter(annotation: Any, where: str) -> Callable[[Any], Any]:
    """It raises a TypeError that begins with `where`."""
    return lambda value: convert(value, annotation, where)


def without_futures(annotation: Any, may_fail: bool) -> Any:
    """A task's type of result, from its handler's: list[int] for list[Future[int]]."""
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if isinstance(origin, type) and issubclass(origin, Future):
        result = without_futures(arguments[0], may_fail) if arguments else Any
        return Union[result, TaskFailed] if may_fail and result is not Any else result  # noqa: UP007
    if isinstance(origin, type) and issubclass(origin, ListOfResults):
        member = without_futures(GenericAlias(Future, arguments), may_fail)
        return GenericAlias(list, member)
    if arguments and origin in (list, tuple, dict):
        return origin[tuple(without_futures(each, may_fail) for each in arguments)]
    if origin in (Union, UnionType):
        members = [without_futures(member, may_fail) for member in arguments]
        return Any if Any in members else reduce(or_, members)
    return annotation
