"""A result that is made of other tasks' results, as when a handler returns futures.

It is stored as a tree whose nodes are ["task", id], ["value", value], ["list", nodes],
["tuple", nodes] and ["dict", keys, nodes].
"""

from collections.abc import Callable, Iterable, Iterator
from types import CoroutineType
from typing import Any, TypeVar

T = TypeVar("T")
Tree = list[Any]


class ResultOfTask:
    """What stands for a task's result until there is one: a future."""

    id: str

    def _location(self) -> tuple[str, str]:
        """The epoch of its board, and the name of its bus."""
        raise NotImplementedError

    def _hand_over(self) -> None:
        """A handler has returned it, so its task is wanted only if the handler's task waits."""
        raise NotImplementedError

    def result(self, timeout: float | None = None) -> Any:
        raise NotImplementedError


class ListOfResults(list[T]):
    """A list of futures with methods of its own. It stands for a plain list of their results."""


class KeepingFailures:
    """What a function with `return_exceptions` returned, if it has futures in it."""

    def __init__(self, value: Any) -> None:
        self.value = value


def keeping_failures(value: Any) -> Any:
    """Mark what a function returned, or what its coroutine is going to return."""

    async def when_awaited() -> Any:
        return keeping_failures(await value)

    if type(value) is CoroutineType:
        return when_awaited()
    return KeepingFailures(value) if any(futures_in(value)) else value


def futures_in(value: Any) -> Iterator[ResultOfTask]:
    if isinstance(value, ResultOfTask):
        yield value
    for member in _members(value):
        yield from futures_in(member)


def is_gathered(value: Any) -> bool:
    """Whether it has a future in it, or a list of futures that may be empty."""
    return isinstance(value, ResultOfTask | ListOfResults) or any(map(is_gathered, _members(value)))


def _members(value: Any) -> Iterable[Any]:
    if type(value) is KeepingFailures:
        return (value.value,)
    if type(value) in (list, tuple) or isinstance(value, ListOfResults):
        return list(value)
    return value.values() if type(value) is dict else ()


def tree_of(value: Any, leaf: Callable[[ResultOfTask], Tree]) -> Tree:
    if isinstance(value, ResultOfTask):
        return leaf(value)
    if not is_gathered(value):
        return ["value", value]
    if type(value) is dict:
        return ["dict", list(value), [tree_of(member, leaf) for member in value.values()]]
    shape = "tuple" if type(value) is tuple else "list"
    return [shape, [tree_of(member, leaf) for member in value]]


def places(tree: Tree, path: str = "") -> Iterator[tuple[str, str]]:
    """The id of each task in the tree, and its place, such as "['pages'][3]"."""
    if tree[0] == "task":
        yield tree[1], path
    elif tree[0] != "value":
        keys = tree[1] if tree[0] == "dict" else range(len(tree[-1]))
        for key, node in zip(keys, tree[-1], strict=True):
            yield from places(node, f"{path}[{key!r}]")


def assemble(tree: Tree, result_of: Callable[[str], Any]) -> Any:
    if tree[0] == "task":
        return result_of(tree[1])
    if tree[0] == "value":
        return tree[1]
    members = [assemble(node, result_of) for node in tree[-1]]
    if tree[0] == "dict":
        return dict(zip(tree[1], members, strict=True))
    return tuple(members) if tree[0] == "tuple" else members
