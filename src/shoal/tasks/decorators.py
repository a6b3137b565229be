"""The types of what `@bus.task(...)` returns, for type checkers alone."""

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, Protocol, TypeVar, overload

from shoal.tasks._future import TaskFuture
from shoal.tasks.function import BatchFunction, Item, P, R, TaskFunction
from shoal.tasks.task import TaskFailed

Key = TypeVar("Key")


class TaskDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]]
    ) -> TaskFunction[P, R, Coroutine[Any, Any, R]]: ...
    @overload
    def __call__(
        self, function: Callable[P, TaskFuture[R]]
    ) -> TaskFunction[P, R, TaskFuture[R]]: ...
    @overload
    def __call__(
        self, function: Callable[P, list[TaskFuture[R]]]
    ) -> TaskFunction[P, list[R], list[TaskFuture[R]]]: ...
    @overload
    def __call__(
        self, function: Callable[P, dict[Key, TaskFuture[R]]]
    ) -> TaskFunction[P, dict[Key, R], dict[Key, TaskFuture[R]]]: ...
    @overload
    def __call__(self, function: Callable[P, R]) -> TaskFunction[P, R, R]: ...


class ReturnExceptionsDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, list[TaskFuture[R]]]
    ) -> TaskFunction[P, list[R | TaskFailed], list[TaskFuture[R]]]: ...
    @overload
    def __call__(
        self, function: Callable[P, dict[Key, TaskFuture[R]]]
    ) -> TaskFunction[P, dict[Key, R | TaskFailed], dict[Key, TaskFuture[R]]]: ...
    @overload
    def __call__(self, function: Callable[P, R]) -> TaskFunction[P, Any, R]: ...


class BatchDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[[list[Item]], Coroutine[Any, Any, list[R]]]
    ) -> BatchFunction[Item, R, Coroutine[Any, Any, list[R]]]: ...
    @overload
    def __call__(
        self, function: Callable[[list[Item]], Awaitable[Sequence[R]]]
    ) -> BatchFunction[Item, R, Awaitable[Sequence[R]]]: ...
    @overload
    def __call__(
        self, function: Callable[[list[Item]], list[R]]
    ) -> BatchFunction[Item, R, list[R]]: ...
    @overload
    def __call__(
        self, function: Callable[[list[Item]], Sequence[R]]
    ) -> BatchFunction[Item, R, Sequence[R]]: ...
