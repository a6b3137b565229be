"""`App`, and its decorators."""

import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar, cast, overload

from shoal.board import Blackboard
from shoal.decide import own_functions
from shoal.decide.policy import Signature
from shoal.errors import ShoalError
from shoal.tasks import TaskBus, TaskFuture
from shoal.tasks.decorators import BatchDecorator, Key, TaskDecorator
from shoal.tasks.function import FunctionOptions, TaskFunction
from shoald import config
from shoald.app._document import (
    DocumentWriter,
    calling_file,
    calling_line,
    check_arguments,
    is_being_imported,
    is_generator,
    mistake,
    name_of,
)
from shoald.app._simulation import Model, Simulation
from shoald.config.app_source import AppSource, RunCalled
from shoald.config.declaration import Declaration, Declarer
from shoald.pipeline import Pipeline
from shoald.process.terminal import printable

if TYPE_CHECKING:
    from shoal.board import Board
    from shoald.app._running import RunningDaemon

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
R = TypeVar("R")

_TASK_OPTIONS = {"batch", "wait", "return_exceptions", *FunctionOptions.__annotations__}
_ANY_NUMBER = 1000  # of arguments, for *args
_DIFFERS = (
    "differs when the daemon imports the file: declare nothing under "
    '`if __name__ == "__main__"`, or from what changes between runs, such as sys.argv'
)


class App(Declarer):
    """A daemon's config, in Python. Every keyword is a field of docs/configuration.md.

    A dict is a table, `for_` stands for `for`, and a keyword that is None is left out. A Path, a
    timedelta and an Enum may stand for a path, a duration and a value. Relative paths begin at the
    directory of the file that makes the app. Wherever a field names an action, a function may stand
    for it, and becomes an action if it is not yet one.

    A decorator names its part after the function, unless you give a name first, as in
    `@app.capture("soil", every="1s")`. All but `task` return the function unchanged. Closures and
    bound methods will do. A call that adds a part without a function returns the part's name.

    For `shoal run` and the other commands, the file must leave one App in a global, or call one of
    several `app`. The supervisor never imports the file. A short-lived process imports it, within
    60 s, and reports what it declares. Then each process that needs one of its functions imports it
    again, in the file's directory.

    Those processes run a copy of the file, of the modules beside it that it imports, and of a TOML
    file that it loads. The copy is taken at the start or the last reload, so a restart never reads
    a half-edited file. What `shoal reload` restarts depends on what you edited:

    - For a field, it restarts what the same edit to a TOML file would.
    - For a function, or a function or constant that it names, it restarts the process that runs it.
      All actions and tasks count as one process.
    - For any other top-level statement, or a module beside the file, it restarts every process that
      runs one of your functions.
    - For a comment or the layout, it restarts nothing.

    An edit to an installed package, to a data file, or to a function that only a "module:function"
    string names needs a restart of the daemon.
    """

    def __init__(self, name: str, **fields: Any) -> None:
        self._file = file = calling_file()
        self._declaration = Declaration(file.parent if file else Path.cwd())
        self._declaration.origins[""] = calling_line()
        self._writer = DocumentWriter(self._declaration, file.stem if file else "app")
        self.configure(name=name, **fields)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The app that a TOML file describes, to add to. Its paths are taken from that file's."""
        app = cls("")
        declared = app._declaration
        file = Path(os.path.abspath(declared.directory / path))
        declared.document = config.read_document(file)
        declared.directory, declared.origins = file.parent, {"": os.fspath(path)}
        return app

    @property
    def name(self) -> str:
        return str(self._declaration.document.get("name"))

    def __repr__(self) -> str:
        return f"<App {self.name}>"

    def configure(self, **fields: Any) -> None:
        """Set top-level fields. A table is merged into one that exists, and a list is added to."""
        self._writer.merge(fields)

    def rule(self, name: str, **fields: Any) -> str:
        """Add a `[[rule]]`, and return its name. A function may stand for an action's name."""
        self._writer.append("rule", {"name": name, **fields})
        return name

    @overload
    def capture(self, function: F, /) -> F: ...
    @overload
    def capture(self, name: str, /, *, kind: str, **fields: Any) -> str: ...
    @overload
    def capture(
        self, name: str | None = None, /, *, kind: None = None, **fields: Any
    ) -> Callable[[F], F]: ...
    def capture(self, subject: Any = None, /, **fields: Any) -> Any:
        """Write what a generator yields, or what a function returns in each period `every`.

        The key is the function's name, or the one given. With `kind`, add a capture of that kind.

        The keywords are the fields that `shoal help capture.python` lists, such as `unique`.

        Several functions may be given one key. They share its fields, so give each field once.
        """

        def add(name: str, function: Callable[..., Any]) -> None:
            place = f"capture.{name}"
            check_arguments(place, function, 0, "no argument")
            is_polled = fields.get("every") is not None
            if is_polled and is_generator(function):
                raise mistake(f"{place}.every", "is for a function: a generator sets its own pace")
            if not is_polled and not is_generator(inspect.unwrap(function)):
                raise mistake(place, 'needs every=, such as "1s", or else a generator')
            self._writer.add_capture(name, function, fields)

        return self._part("capture", "kind", subject, fields, add)

    @overload
    def action(self, function: F, /) -> F: ...
    @overload
    def action(self, name: str, /, *, kind: str, **fields: Any) -> str: ...
    @overload
    def action(
        self, name: str | None = None, /, *, kind: None = None, **fields: Any
    ) -> Callable[[F], F]: ...
    def action(self, subject: Any = None, /, **fields: Any) -> Any:
        """Make a function an action. With `kind`, add an action of that kind.

        The function is handed the decision, or else the event and the arguments whose types its
        signature declares: see `shoal help action.python`.

        A run may be delivered twice, with the same `decision["id"]`.
        """

        def add(name: str, function: Callable[..., Any]) -> None:
            self._writer.add_action(name, function, fields)

        return self._part("action", "kind", subject, fields, add)

    @overload
    def process(self, function: F, /) -> F: ...
    @overload
    def process(self, name: str, /, *, argv: Iterable[Any], **fields: Any) -> str: ...
    @overload
    def process(
        self, name: str | None = None, /, *, argv: None = None, **fields: Any
    ) -> Callable[[F], F]: ...
    def process(self, subject: Any = None, /, **fields: Any) -> Any:
        """Keep a function running in a process of its own. With `argv`, supervise that program.

        The keywords are `env` and `alive`. The function is stopped by a SystemExit, so its
        `finally` blocks run.
        """

        def add(name: str, function: Callable[..., Any]) -> None:
            check_arguments(f"process.{name}", function, 0, "no argument: it can use app.board")
            if is_generator(function):
                raise mistake(f"process.{name}", "is a generator, which @app.capture is for")
            self._writer.add("process", name, {**fields, "call": function})

        return self._part("process", "argv", subject, fields, add)

    @overload
    def function(self, function: F, /) -> F: ...
    @overload
    def function(self, name: str | None = None, /) -> Callable[[F], F]: ...
    def function(self, subject: Any = None, /) -> Any:
        """Let this app's expressions call it, with positional arguments.

        If an argument is unknown, it is not called, and the result is unknown. So is a result of
        None or NaN. One that is annotated `-> bool` is a condition, for `count_over`. It cannot
        have the name of a built-in function.

        It may be called several times for one write, and all rules wait for it. So it should depend
        on its arguments alone, leave them unchanged, and never block. An exception is the rule's
        error, and so is taking 250 ms, whether it computes or waits. Compiled code that ignores
        signals is reported only when it returns.

        `shoal why` imports the file to explain a rule that calls it, but only if the file belongs
        to you or to root.
        """

        def add(name: str, function: Callable[..., Any]) -> None:
            place = f"function {name}"
            if own_functions.is_built_in(name):
                raise mistake(place, "a built-in function has that name")
            if name in self._declaration.functions:
                raise mistake(place, "is already declared")
            if not name.isidentifier() or name == "lambda":
                raise mistake(place, 'a rule could not call that: use app.function("a_name")')
            call = self._writer.call_of(function)
            self._declaration.functions[name] = _signature(place, name, function, call)

        return self._decorator("app.function(...) is a decorator, with no function", subject, add)

    @overload
    def task(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> TaskFunction[P, R, Coroutine[Any, Any, R]]: ...
    @overload
    def task(
        self, function: Callable[P, TaskFuture[R]], /
    ) -> TaskFunction[P, R, TaskFuture[R]]: ...
    @overload
    def task(
        self, function: Callable[P, list[TaskFuture[R]]], /
    ) -> TaskFunction[P, list[R], list[TaskFuture[R]]]: ...
    @overload
    def task(
        self, function: Callable[P, dict[Key, TaskFuture[R]]], /
    ) -> TaskFunction[P, dict[Key, R], dict[Key, TaskFuture[R]]]: ...
    @overload
    def task(self, function: Callable[P, R], /) -> TaskFunction[P, R, R]: ...
    @overload
    def task(self, /, *, batch: int, **fields: Any) -> BatchDecorator: ...
    @overload
    def task(self, /, *, batch: None = None, **fields: Any) -> TaskDecorator: ...
    def task(self, function: Any = None, /, *, worker: str | None = None, **fields: Any) -> Any:
        """As `@bus.task`, with a supervised worker. Tasks that name one `worker` share it.

        A keyword that `@bus.task` does not take is a field of that `[worker.NAME]`.

        The task is named by `kind`, and can still be called directly. A rule's actions have
        processes of their own, so a slow task delays none of them.
        """
        options = {name: fields.pop(name) for name in _TASK_OPTIONS & fields.keys()}

        def add(_: str, function: Callable[..., Any]) -> Any:
            try:
                task = TaskBus.task(cast(TaskBus, _LateBus(self)), **options)(function)
            except (ShoalError, TypeError, ValueError) as error:
                raise mistake(f"task {name_of(function)}", str(error)) from None
            table = {**fields, "handlers": {task.kind: task}}
            if worker and self._writer.has("worker", worker):
                if task.kind in self._declaration.document["worker"][worker].get("handlers", ()):
                    raise mistake(f"worker.{worker}.handlers.{task.kind}", "is already declared")
                self.configure(worker={worker: {k: v for k, v in table.items() if v is not None}})
            else:
                self._writer.add("worker", worker or task.kind, table)
            return task

        if isinstance(function, str):
            raise mistake("", f'name a task with kind="{function}"')
        return self._decorator("app.task(...) is a decorator, with no function", function, add)

    def _part(
        self,
        table: str,
        key: str,
        subject: Any,
        fields: dict[str, Any],
        add: Callable[[str, Callable[..., Any]], None],
    ) -> Any:
        """With the field `key`, a table as TOML has it. Without, a function's."""
        if fields.get(key) is None:
            return self._decorator(f"app.{table}(...) needs {key}=, or a function", subject, add)
        if not isinstance(subject, str):
            raise mistake("", f'with {key}=, give a name and no function: app.{table}("name", ...)')
        return self._writer.add(table, subject, fields)

    def _decorator(
        self, if_unused: str, subject: Any, add: Callable[[str, Callable[..., Any]], Any]
    ) -> Any:
        """`subject` is the function itself, a name for it, or None."""
        token = object()
        self._declaration.unfinished[token] = mistake("", if_unused)

        def decorate(function: Any) -> Any:
            self._declaration.unfinished.pop(token, None)
            if not callable(function):
                raise mistake("", f"expected a function, got {type(function).__name__}")
            made = add(subject if isinstance(subject, str) else name_of(function), function)
            return function if made is None else made

        return decorate if subject is None or isinstance(subject, str) else decorate(subject)

    @cached_property
    def board(self) -> "Board":
        """The running daemon's board: the one that SHOAL_BOARD names, or else the app's own."""
        return Blackboard(os.environ.get("SHOAL_BOARD") or self._config().name, create=False)

    @cached_property
    def bus(self) -> TaskBus:
        """The running daemon's task bus."""
        return TaskBus(self.board)

    def check(self) -> None:
        """Raise a ConfigError for the first mistake, as `shoal check` would name it.

        The message names the line that made the mistake. `simulate` and `run` check too.
        """
        self._config()

    def simulate(
        self,
        start: datetime | str | None = None,
        *,
        actions: bool | Iterable[str | Callable[..., Any]] = False,
        model: Model | None = None,
    ) -> Simulation:
        """The rules on a virtual clock, from `start`. Only the `actions` given really run.

        `start` is a datetime or ISO text, in the app's zone unless it has its own. By default it is
        noon on Monday 1 January 2001.

        `actions=True` runs all actions. Each runs once, in this process and in the directory of the
        app's file. One that raises has failed for good, so its `on_failure` follows, and then the
        exception reaches the caller. Of any other action, only the keys of a `set` or a `result`
        are written. A decision that waits for approval leads to one for `approve.via`, and lapses
        unless the simulation approves or denies it. An async action has an event loop of its own,
        even in an async test.

        For an action, and throughout a `with` block, `app.board` holds the simulation's keys. The
        rules see what is written there when you next use the simulation, as if it were written just
        then: up to 1,023 writes of a key, or 63 under a `for_each`. They see only the last of a key
        that has held over 4 KiB, or is deleted among them. An action's writes are one transaction.
        Inside the block, threads run the app's tasks in real time.

        `model` stands in for the LLM. It is handed each question as a dict, and returns the fields
        of its answer that matter, such as {"action": "refund", "arguments": {"amount": 5}}, or None
        to be down. The score is 100 unless it gives another. With no `model`, a rule that would ask
        uses its fallback.
        """
        return Simulation(Pipeline.compile(self._config()), start, actions, self._on_board, model)

    @contextmanager
    def _on_board(self, board: "Board") -> Iterator[None]:
        cached, names = vars(self), ("board", "bus")
        real = {name: cached.pop(name) for name in names if name in cached}
        self.board = board
        try:
            yield
        finally:
            for name in names:
                cached.pop(name, None)
            cached.update(real)

    def run(self, *, duration: float | str | None = None, dry_run: bool = False) -> None:
        """Become `shoal run` on the file that calls this, unless that is being imported.

        The process is replaced, since a supervisor must hold no thread or module of the user's.

        Like `running`, it refuses an app that differs when the file is imported, such as one with a
        rule under `if __name__ == "__main__"`.
        """
        if AppSource.installed:
            raise RunCalled
        if is_being_imported():
            return
        if _has_other_work():
            why = "app.run() replaces the process: in a thread or a coroutine, use app.running()"
            raise mistake("", why)
        try:
            file = self._runnable(calling_file())
        except ShoalError as error:
            print(f"shoal: {printable(str(error))}", file=sys.stderr)
            sys.exit(2)
        options = ["--dry-run"] * dry_run + [f"--for={duration}"] * (duration is not None)
        sys.stdout.flush()
        sys.stderr.flush()
        os.execl(sys.executable, sys.executable, "-P", "-m", "shoald", "run", file, *options)

    def running(self) -> "RunningDaemon":
        """Run the daemon beside this program, for the length of a `with` or `async with` block.

        It is `shoal run` on the file that made the app, so that file must do this under
        `if __name__ == "__main__"`, or leave it to another. It dies if this program does.
        """
        from shoald.app._running import RunningDaemon

        if AppSource.installed:
            raise RunCalled
        return RunningDaemon(self._runnable(self._file))

    def _runnable(self, file: Path | None) -> Path:
        """The daemon imports the file, and would silently lack what only a script declares."""
        self.check()
        if file is None:
            raise mistake("", "an app that runs must be in a file, which each process can import")
        imported = config.load(file).app
        ours, theirs = (
            {**each.document, "function": list(each.functions)}
            for each in (self._declaration, imported)
        )
        for name in ours | theirs:
            if repr(ours.get(name)) != repr(theirs.get(name)):
                raise mistake(name, _DIFFERS)
        return file

    def _config(self) -> config.Config:
        for error in self._declaration.unfinished.values():
            raise error
        return config.of_app(self._declaration)


class _LateBus:
    """Stands for `app.bus`, which exists only once the daemon runs."""

    def __init__(self, app: App) -> None:
        self._app = app

    def __getattr__(self, name: str) -> Any:
        return getattr(self._app.bus, name)


def _has_other_work() -> bool:
    """Whether the caller is a coroutine, or a thread beside the main one."""
    frames = traceback.walk_stack(None)
    in_coroutine = any(frame.f_code.co_flags & inspect.CO_COROUTINE for frame, _ in frames)
    return in_coroutine or threading.current_thread() is not threading.main_thread()


def _signature(place: str, name: str, function: Callable[..., Any], call: str) -> Signature:
    if is_generator(function) or inspect.iscoroutinefunction(function):
        raise mistake(place, "must be a plain function: rules cannot wait, though a capture can")
    try:
        found = inspect.signature(function)
    except ValueError:  # written in C
        return Signature(f"{name}(x)", call, 0, _ANY_NUMBER)
    required, optional, shown = 0, 0, []
    for each in found.parameters.values():
        is_required = each.default is each.empty
        if each.kind is each.VAR_POSITIONAL:
            optional = _ANY_NUMBER
            shown.append("...")
        elif each.kind is each.KEYWORD_ONLY and is_required:
            raise mistake(place, f"a rule passes no keywords, so {each.name} needs a default")
        elif each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            required, optional = required + is_required, optional + (not is_required)
            shown.append(each.name)
    is_condition = found.return_annotation in (bool, "bool")
    return Signature(f"{name}({', '.join(shown)})", call, required, optional, is_condition)
