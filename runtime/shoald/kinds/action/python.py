"""`python`: call a function, plain or async, with the task or its decision."""

import inspect
import json
import os
from collections.abc import Callable
from contextvars import copy_context
from functools import cache
from pathlib import Path
from threading import get_ident
from typing import TYPE_CHECKING, Any, Literal

from shoal.board import to_json
from shoald.fields import check_call
from shoald.kinds.action._base import Action, ActionInput, Invocation
from shoald.needs import Needs
from shoald.process.user_code import resolve

if TYPE_CHECKING:
    import asyncio

_BOOKKEEPING = {"id", "task", "time", "system", "score", "reason", "topic", "action", "trace"}
_function = cache(resolve)


class PythonAction(Action, frozen=True, kw_only=True, tag="python"):
    """Calls a function with the task, or with its decision.

    The function may be async, and what it returns is the task's result. It may raise
    `shoal.Retry(after=seconds)` or `shoal.Permanent`, like any task handler. A task that is
    delivered twice calls it twice, with the same `task.id`.

    Each of the executor's processes keeps its modules and its event loop from call to call. So to
    set up a client or a model once, make it in a function that has `@functools.cache`.
    """

    call: str
    """A `"module:function"`, sought first beside the config."""
    argument: Literal["task", "decision"] = "task"
    """Whether it is handed the `Task`, or the decision's record."""

    def check(self) -> None:
        check_call("call", self.call)

    def needs(self, directory: Path) -> Needs:
        return Needs(calls=[self.call], sees_processes=True)

    def describe(self, given: ActionInput) -> str:
        is_decision = "trace" in given.record and given.record.get("task") == given.task.id
        shown = {k: v for k, v in given.record.items() if not (is_decision and k in _BOOKKEEPING)}
        return f"call {self.call} with {json.dumps(to_json(shown), ensure_ascii=False)}"

    def perform(self, run: Invocation) -> object:
        return self.call_with(_function(self.call, run.context.directory), run)

    def call_with(self, function: Callable[..., Any], run: Invocation) -> object:
        result = function(run.task if self.argument == "task" else run.record)
        if inspect.iscoroutine(result):
            result = _runner(os.getpid(), get_ident()).run(result, context=copy_context())
        if self.result and result is not None:
            run.output = result if isinstance(result, str) else json.dumps(to_json(result))
        return result


@cache
def _runner(pid: int, thread: int) -> "asyncio.Runner":
    """One event loop for all of a thread's calls, so that they can share a client."""
    import asyncio

    return asyncio.Runner()
