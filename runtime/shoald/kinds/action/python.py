"""`python`: call a function, plain or async, with the task or its decision."""

import inspect
import json
import os
from collections.abc import Callable, Coroutine
from contextvars import copy_context
from functools import cache
from pathlib import Path
from threading import get_ident
from typing import TYPE_CHECKING, Any, Literal

from shoal.board import decode, encode, to_json
from shoal.decide.arguments import Schema
from shoal.errors import ShoalError
from shoal.tasks import Permanent
from shoald.fields import ConfigError, check_call
from shoald.kinds.action._base import Action, ActionInput, Invocation
from shoald.needs import Needs
from shoald.process import action_keys, signature
from shoald.process.user_code import resolve

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Executor

_BOOKKEEPING = {"id", "task", "time", "system", "score", "reason", "topic", "action", "trace"}
_functions: dict[str, Callable[..., Any]] = {}


class PythonAction(Action, frozen=True, kw_only=True, tag="python"):
    """Calls a function with the task, its decision, or its event and arguments.

    The function may be async, and what it returns is the task's result. It may raise
    `shoal.Retry(after=seconds)` or `shoal.Permanent`, like any task handler. A task that is
    delivered twice calls it twice, with the same `task.id`.

    In an app, the signature says what it takes. A first parameter with no type, or with `dict`, is
    handed the decision. With any other type it is handed the rule's event, as that type. The event
    is the value of the rule's `trigger`, or of the key that `for_each`, `by` or `when` reads; if
    there are several, the parameter must have the name of one. It may take a 128th of the board.
    A parameter named `decision` is always the decision, and one of the type `Task` is the task.

    Every other parameter with a type is an argument, which the model gives. So is a first one that
    is keyword-only. An agent or `shoal submit` gives both the event and the arguments, by name.
    The constraints of `msgspec.Meta` and `pydantic.Field` apply. A value that is unknown, missing
    or wrong is refused, and the function is not called. The first paragraph of its docstring tells
    a model or an agent what it is for.

    Each of the executor's processes keeps its modules and its event loop from call to call. So to
    set up a client or a model once, make it in a function that has `@functools.cache`.
    """

    call: str
    """A `"module:function"`, sought first beside the config."""
    argument: Literal["task", "decision"] = "task"
    """Whether a first parameter with no type is handed the `Task`, or the decision's record."""
    parameters: dict[str, Any] | None = None
    """The JSON schema of the values that it takes by name. An app takes this from the signature."""
    event: str | None = None
    """Which of `parameters` is the rule's event. An app takes this from the signature."""

    @property
    def schema(self) -> Schema | None:
        return self.parameters

    @property
    def event_name(self) -> str | None:
        return self.event

    def check(self) -> None:
        check_call("call", self.call)
        fields = (self.parameters or {"properties": {}}).get("properties")
        if not isinstance(fields, dict) or not all(isinstance(f, dict) for f in fields.values()):
            example = '{ properties = { amount = { type = "number" } }, required = ["amount"] }'
            raise ConfigError("parameters", f"is the schema of an object, such as {example}")
        if self.event is not None and self.event not in fields:
            raise ConfigError("event", f'`parameters` has no property "{self.event}"')

    def needs(self, directory: Path) -> Needs:
        return Needs(calls=[self.call], sees_processes=True)

    def values(self, given: ActionInput) -> dict[str, Any]:
        payload, name = given.task.payload, given.task.kind
        if self.parameters is None:
            return {}
        if given.is_decision:
            event = {self.event: payload["event"]} if self.event and "event" in payload else {}
            payload = payload.get("arguments", {}) | event
        try:
            return action_keys.checked_arguments(name, self.parameters, self.event, payload)
        except ShoalError as error:
            raise Permanent(str(error)) from None

    def describe(self, given: ActionInput) -> str:
        if self.parameters is not None:
            values = self.values(given).items()
            listed = (f"{k}={json.dumps(to_json(v), ensure_ascii=False)}" for k, v in values)
            # The end of a long description is cut, so the longest values come last.
            return f"call {self.call}({', '.join(sorted(listed, key=len))})"
        hidden = _BOOKKEEPING if given.is_decision else ()
        shown = {name: value for name, value in given.record.items() if name not in hidden}
        return f"call {self.call} with {json.dumps(to_json(shown), ensure_ascii=False)}"

    def perform(self, run: Invocation) -> object:
        if (function := _functions.get(self.call)) is None:
            function = _functions[self.call] = resolve(self.call, run.context.directory)
            if isinstance(payload := run.task.payload, dict) and "attached" in payload:
                # They were decoded before the function's module had defined their classes.
                payload["attached"] = run.record["attached"] = decode(encode(payload["attached"]))
        return self.call_with(function, run)

    def call_with(self, function: Callable[..., Any], run: Invocation) -> object:
        if self.argument == "task" and self.parameters is None:
            result = function(run.task)
        else:
            result = signature.call(function, self.argument, run.task, run.record, self.values(run))
        if inspect.iscoroutine(result):
            result = _finish(result)
        if self.result:
            run.output = result
        return result


def _finish(coroutine: Coroutine[Any, Any, object]) -> object:
    """A simulation may be driven from a coroutine, whose thread cannot run a second loop."""
    import asyncio

    context = copy_context()

    def run() -> object:
        return _runner(os.getpid(), get_ident()).run(coroutine, context=context)

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _spare_thread(os.getpid()).submit(run).result()
    return run()


@cache
def _spare_thread(pid: int) -> "Executor":
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(1)


@cache
def _runner(pid: int, thread: int) -> "asyncio.Runner":
    """One event loop for all of a thread's calls, so that they can share a client."""
    import asyncio

    return asyncio.Runner()
