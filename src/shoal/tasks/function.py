"""Ordinary functions as tasks: what `@bus.task` makes.

A call's payload is a dict of its arguments by name, so the command line, HTTP and rules can submit
it too. The payload of a batched function's task is one item of its list.
"""

import inspect
import time
from collections.abc import (
    Awaitable,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import contextmanager
from functools import cached_property, partial, update_wrapper
from itertools import islice
from types import CoroutineType
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    ParamSpec,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    cast,
    get_args,
    get_origin,
)

from shoal.tasks import _identity
from shoal.tasks._annotations import annotations_of, converter, without_futures
from shoal.tasks._calls import tracking_children
from shoal.tasks._failure import DeclaredPermanent
from shoal.tasks._future import TaskFuture
from shoal.tasks._future_list import TaskFutures
from shoal.tasks._gather import keeping_failures
from shoal.tasks._submission import MOST_AT_ONCE
from shoal.tasks._validation import duration, number
from shoal.tasks.options import new_record
from shoal.tasks.record import TaskRecord
from shoal.tasks.task import InvalidTask, Permanent, Retry, Task

if TYPE_CHECKING:
    from shoal.tasks.bus import TaskBus

LARGEST_BATCH = 10_000
EARLIEST_DEADLINE = 365 * 86_400  # A smaller number was meant as a duration.

P = ParamSpec("P")
R = TypeVar("R")
Item = TypeVar("Item")
Returned = TypeVar("Returned")  # by a direct call, where R is the result of a task
Refused = Mapping[str, Exception]  # the outcomes of tasks that are not to be run, by id
# Between two calls of a batch, it is handed the outcomes so far, and says which are unwanted.
Settle = Callable[[Mapping[int, Any]], Collection[int]]


class TaskOptions(TypedDict, total=False):
    """The options of `TaskBus.submit`, and `max_tasks`. See `TaskBus.task`."""

    id: str | None
    priority: float
    reward: float
    after: Iterable[str | TaskFuture[Any]]
    attempts: int
    delay: float | str | None
    timeout: float | str | None
    deadline: float | str | None
    needs: Mapping[str, float] | None
    affinity: str | None
    group: str | None
    core: bool
    durable: bool
    inputs: Mapping[str, Any] | None
    max_tasks: int | None


class FunctionOptions(TaskOptions, total=False):
    """The keywords that every form of `@bus.task` takes."""

    kind: str | None
    permanent: type[Exception] | tuple[type[Exception], ...]


class BoundFunction:
    """A function, its kind, and the bus and options with which it is submitted."""

    def __init__(
        self,
        bus: "TaskBus",
        function: Callable[..., Any],
        options: FunctionOptions,
        return_exceptions: bool,
    ) -> None:
        update_wrapper(self, function, updated=())  # type: ignore[arg-type]
        options = options.copy()
        kind = options.pop("kind", None)
        self._permanent = _exception_classes(options.pop("permanent", ()))
        self.bus = bus
        self.function = function
        self.kind: str = function.__name__ if kind is None else kind
        self.is_async = inspect.iscoroutinefunction(function)
        self._return_exceptions = return_exceptions
        self._signature = inspect.signature(function)
        self._options = self._checked(options)

    def __reduce__(self) -> str:
        """By name, as a function is."""
        return self.function.__qualname__

    def __repr__(self) -> str:
        return f"<task function {self.kind}{self._signature}>"

    def options(self, **options: Unpack[TaskOptions]) -> Self:
        """The same function, whose `submit` has these options too."""
        changed = object.__new__(type(self))
        vars(changed).update(vars(self))
        changed._options = self._options | self._checked(options)
        return changed

    def _checked(self, options: TaskOptions) -> dict[str, Any]:
        checked: dict[str, Any] = dict(options)
        if after := options.get("after"):
            each = [after] if isinstance(after, str | TaskFuture) else after
            checked["after"] = [one.id if isinstance(one, TaskFuture) else one for one in each]
        for unknown in checked.keys() - TaskOptions.__annotations__.keys():
            raise TypeError(f"a task has no option {unknown!r}")
        if checked.get("max_tasks") is not None:
            checked["max_tasks"] = int(number("max_tasks", checked["max_tasks"], 1))
        new_record(1.0, self.kind, **_as_of_now(checked))
        if isinstance(at := checked.get("deadline"), int | float) and at < EARLIEST_DEADLINE:
            raise InvalidTask(
                f'deadline={at:g} is a time in 1970: write "{at:g}s" to count from now'
            )
        return checked

    @cached_property
    def _annotations(self) -> dict[str, Any]:
        """Read on first use, when the classes that they name have been defined."""
        return annotations_of(self.function)

    def _submit(self, payload: Any, convert: Callable[[Any], Any]) -> TaskFuture[Any]:
        record = self._record(payload, _as_of_now(self._options))
        return self.bus._calls.submit(record, self._options.get("max_tasks"), convert)

    def _submit_all(
        self, payloads: Iterable[Any], convert: Callable[[Any], Any]
    ) -> TaskFutures[Any]:
        if self._options.get("id") is not None:
            raise InvalidTask("map makes a task for each item, so it cannot give them one id")
        payloads = list(islice(payloads, MOST_AT_ONCE + 1))
        if len(payloads) > MOST_AT_ONCE:
            raise ValueError(f"map takes {MOST_AT_ONCE:,} items at most: split them")
        keywords, max_tasks = _as_of_now(self._options), self._options.get("max_tasks")
        records = [self._record(payload, keywords) for payload in payloads]
        return TaskFutures(self.bus._calls.submit_all(records, max_tasks, convert))

    def _record(self, payload: Any, keywords: dict[str, Any]) -> TaskRecord:
        record = new_record(self.bus.keep, self.kind, payload, **keywords)
        record.disposable = self.bus.disposable
        return record

    def _as_declared(self, outcome: Any) -> Any:
        """A `Permanent` in place of an exception that `permanent` names."""
        if isinstance(outcome, self._permanent) and not isinstance(outcome, Permanent | Retry):
            return DeclaredPermanent(outcome)
        return outcome


class TaskFunction(BoundFunction, Generic[P, R, Returned]):
    """Calling it runs the function here. `submit` has a worker run it."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Returned:
        return cast(Returned, self.function(*args, **kwargs))

    def submit(self, *args: P.args, **kwargs: P.kwargs) -> TaskFuture[R]:
        return self._submit(self._payload(args, kwargs), self._convert_result)

    def map(self, items: Iterable[Any], /, *others: Iterable[Any], **kwargs: Any) -> TaskFutures[R]:
        """Submit a call for each item, up to 10,000. Either all are accepted, or none.

        Further iterables, which must be as long, give further arguments. Every call gets `kwargs`.
        """
        payloads = (self._payload(args, kwargs) for args in zip(items, *others, strict=True))
        return self._submit_all(payloads, self._convert_result)

    def _payload(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return dict(self._signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise TypeError(f"{self.kind}{self._signature}: {error}") from None

    def _handle(self, task: Task) -> Any:
        """Call the function with a task's arguments. An async one returns its coroutine."""
        given = {} if task.payload is None else task.payload
        if not isinstance(given, dict):
            raise Permanent(f"the payload of {self.kind} must be a dict of its arguments by name")
        parameters = self._signature.parameters
        for unknown in given.keys() - parameters.keys():
            raise Permanent(f"{self.kind}{self._signature} has no argument {unknown!r}")
        call = self._signature.bind_partial()
        for name in parameters:
            if name in given:
                call.arguments[name] = _argument(given[name], self._converters[name])
        call.apply_defaults()
        for missing in (name for name in parameters if name not in call.arguments):
            raise Permanent(f"{self.kind}{self._signature} lacks its argument {missing!r}")
        run = partial(self._run, *call.args, **call.kwargs)
        if self.is_async:
            return self._await(task, run)
        with self._declaring_failures(), tracking_children(task):
            result = run()
        return self._await_returned(result) if type(result) is CoroutineType else result

    async def _await(self, task: Task, run: Callable[[], Awaitable[Any]]) -> Any:
        with self._declaring_failures(), tracking_children(task):
            return await run()

    async def _await_returned(self, coroutine: Awaitable[Any]) -> Any:
        """A plain function returns one if it is a decorator's wrapper of an async function."""
        with self._declaring_failures():
            return await coroutine

    @contextmanager
    def _declaring_failures(self) -> Iterator[None]:
        try:
            yield
        except self._permanent as error:
            raise self._as_declared(error)  # noqa: B904

    @cached_property
    def _run(self) -> Callable[..., Any]:
        if not self._return_exceptions:
            return self.function
        return lambda *args, **kwargs: keeping_failures(self.function(*args, **kwargs))

    @cached_property
    def _converters(self) -> dict[str, Callable[[Any], Any]]:
        converters = {}
        for name, parameter in self._signature.parameters.items():
            annotation: Any = self._annotations.get(name, Any)
            if parameter.kind is parameter.VAR_POSITIONAL:
                annotation = tuple[annotation, ...]
            elif parameter.kind is parameter.VAR_KEYWORD:
                annotation = dict[str, annotation]
            converters[name] = converter(annotation, f"argument {name!r}")
        return converters

    @cached_property
    def _convert_result(self) -> Callable[[Any], Any]:
        returned = self._annotations.get("return", Any)
        return converter(without_futures(returned, self._return_exceptions), "the result")


class BatchFunction(BoundFunction, Generic[Item, R, Returned]):
    """A function from a list to a list as long. `submit` takes one item, and gives its result."""

    def __init__(
        self,
        bus: "TaskBus",
        function: Callable[..., Any],
        options: FunctionOptions,
        return_exceptions: bool,
        batch: int,
        wait: float | str,
    ) -> None:
        super().__init__(bus, function, options, return_exceptions)
        if type(batch) is not int or not 1 <= batch <= LARGEST_BATCH:
            raise InvalidTask(f"batch must be from 1 to {LARGEST_BATCH:,}, not {batch!r}")
        try:
            self._list_name = next(iter(self._signature.bind([]).arguments))
        except TypeError:
            raise TypeError(f"with batch=, {self.kind} must take one argument: a list") from None
        self.batch = batch
        self.wait = duration("wait", wait, number)

    def __call__(self, items: list[Item]) -> Returned:
        return cast(Returned, self.function(items))

    def submit(self, item: Item) -> TaskFuture[R]:
        return self._submit(item, self._convert_result)

    def map(self, items: Iterable[Item], /) -> TaskFutures[R]:
        """Submit each item, up to 10,000. Either all are accepted, or none."""
        return self._submit_all(items, self._convert_result)

    def _handle(self, tasks: Sequence[Task], refused: Refused, settle: Settle) -> list[Any]:
        """Each task's result, or its exception."""
        calls = _BatchCalls(self, tasks, refused)
        while items := calls.next_items():
            try:
                results = self.function(items)
            except Exception as error:
                calls.raised(error)
            else:
                calls.returned(results)
            if calls.are_left:
                calls.skip(settle(calls.outcomes))
        return calls.in_order()

    async def _handle_async(
        self, tasks: Sequence[Task], refused: Refused, settle: Settle
    ) -> list[Any]:
        import asyncio

        calls = _BatchCalls(self, tasks, refused)
        while items := calls.next_items():
            try:
                results = await self.function(items)
            except Exception as error:
                calls.raised(error)
            else:
                calls.returned(results)
            if calls.are_left:
                calls.skip(await asyncio.to_thread(settle, calls.outcomes))
        return calls.in_order()

    def _one_each(self, results: Any, count: int) -> list[Any]:
        if isinstance(results, Iterable) and not isinstance(results, str | bytes | Mapping):
            results = list(results)
            if len(results) == count:
                return list(map(keeping_failures, results) if self._return_exceptions else results)
            returned = f"{len(results)} results"
        else:
            returned = f"a {type(results).__name__}"
        return [Permanent(f"{self.kind} returned {returned} for a list of {count}")] * count

    @cached_property
    def _convert_item(self) -> Callable[[Any], Any]:
        annotation = _member(self._annotations.get(self._list_name))
        return converter(annotation, f"an item of argument {self._list_name!r}")

    @cached_property
    def _convert_result(self) -> Callable[[Any], Any]:
        returned = _member(self._annotations.get("return"))
        return converter(without_futures(returned, self._return_exceptions), "the result")


class _BatchCalls:
    """The calls of a function that one batch takes. Tasks are known by their place in the batch.

    A call that raises is made again in halves, so that a bad item fails only itself.
    """

    def __init__(
        self, function: BatchFunction[Any, Any, Any], tasks: Sequence[Task], refused: Refused
    ) -> None:
        self._function, self._pid = function, _identity.pid
        self.outcomes: dict[int, Any] = {}
        self._items: dict[int, Any] = {}
        for place, task in enumerate(tasks):
            if task.id in refused:
                self.outcomes[place] = refused[task.id]
                continue
            try:
                self._items[place] = _argument(task.payload, function._convert_item)
            except Permanent as error:
                self.outcomes[place] = error
        self._left = [list(self._items)] if self._items else []  # the last is called next
        self._error: Exception | None = None

    @property
    def are_left(self) -> bool:
        return bool(self._left)

    def next_items(self) -> list[Any]:
        return [self._items[place] for place in self._left[-1]] if self._left else []

    def returned(self, results: Any) -> None:
        if _identity.pid != self._pid:  # a child that the function forked must call it no more
            raise SystemExit
        places = self._left.pop()
        outcomes = map(self._function._as_declared, self._function._one_each(results, len(places)))
        self.outcomes |= zip(places, outcomes, strict=True)

    def raised(self, error: Exception) -> None:
        if _identity.pid != self._pid:
            raise error
        places, self._error = self._left.pop(), error
        if (half := len(places) // 2) and not isinstance(error, Retry):
            self._left += places[half:], places[:half]
        else:
            self.outcomes |= dict.fromkeys(places, self._function._as_declared(error))

    def skip(self, unwanted: Collection[int]) -> None:
        """Call the function no more for those, which end with the error that held them up."""
        self.outcomes = dict.fromkeys(unwanted, self._error) | self.outcomes
        left = ([place for place in places if place not in unwanted] for places in self._left)
        self._left = [places for places in left if places]

    def in_order(self) -> list[Any]:
        return [outcome for _, outcome in sorted(self.outcomes.items())]


def _as_of_now(options: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `new_record`, for a call that is submitted now."""
    keywords = {name: value for name, value in options.items() if name != "max_tasks"}
    if isinstance(deadline := keywords.get("deadline"), str):
        keywords["deadline"] = time.time() + duration("deadline", deadline, number)
    return keywords


def _exception_classes(given: object) -> tuple[type[Exception], ...]:
    classes = tuple(given) if isinstance(given, tuple | list | set) else (given,)
    for each in classes:
        if not (isinstance(each, type) and issubclass(each, Exception)):
            raise TypeError(f"permanent= takes classes of exceptions, not {each!r:.80}")
    return classes


def _member(annotation: Any) -> Any:
    """T, of list[T]."""
    is_list = get_origin(annotation) in (list, Sequence, Iterable) and get_args(annotation)
    return get_args(annotation)[0] if is_list else Any


def _argument(value: Any, convert: Callable[[Any], Any]) -> Any:
    try:
        return convert(value)
    except (TypeError, ValueError) as error:
        raise Permanent(str(error)) from error


def wrong_bus(function: BoundFunction, board: str, bus: str) -> str | None:
    """Why a worker of that bus would never get the function's tasks, if that is so."""
    from shoal.tasks.bus import TaskBus

    own = function.bus  # An app's function finds its bus only once the daemon runs.
    if not isinstance(own, TaskBus) or (own.board.name, own.name) == (board, bus):
        return None
    return (
        f'submits to the bus "{own.name}" on board "{own.board.name}", but its worker takes '
        f'tasks from "{bus}" on "{board}": decorate it with that bus'
    )
