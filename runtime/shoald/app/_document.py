"""Writing Python's values into an app's document, with the line that each came from."""

import inspect
import numbers
import os
import re
from collections.abc import Callable, Iterator, Mapping, Set
from datetime import date, time, timedelta
from enum import Enum
from pathlib import Path
from types import FrameType
from typing import Any

from shoald.config import MAX_DEPTH
from shoald.config.declaration import Declaration
from shoald.fields import ConfigError
from shoald.process import signature

_CALLERS = "capture", "worker", "process"  # tables in which a function is one to call
# In the other tables, these are the fields in which a function may stand, for an action's name.
_NAMES_AN_ACTION = re.compile(
    r"\.(actions?|resolved|exhausted|on_failure|via|evidence|fail|fallback)(\[\d+\])?$"
)


def _user_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__package__") != __package__:
            yield frame


def calling_file() -> Path | None:
    """None at a prompt, or in a notebook."""
    file = next(_user_frames()).f_globals.get("__file__")
    return Path(os.path.abspath(file)) if file and os.path.basename(file) != "<stdin>" else None


def is_being_imported() -> bool:
    """Whether the caller is the top level of a module, and not of a script."""
    frame = next(_user_frames())
    return frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__"


def calling_line() -> str:
    frame = next(_user_frames())
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def mistake(place: str, why: str) -> ConfigError:
    return ConfigError(f"{calling_line()}: {place}".removesuffix(": "), why)


def name_of(function: Callable[..., Any]) -> str:
    inner = getattr(function, "func", function)  # of a `partial`
    return str(getattr(inner, "__name__", type(inner).__name__)).strip("<>")


class DocumentWriter:
    """Whatever it is given goes to the checks that a TOML file gets."""

    def __init__(self, declaration: Declaration, module: str) -> None:
        self._declared = declaration
        self._module = module
        self._actions: dict[str, Callable[..., Any]] = {}

    def merge(self, fields: Mapping[str, Any]) -> None:
        """Tables are merged, a top-level list is extended, and other values are replaced."""
        document = self._declared.document
        for name, value in self._fields(fields, "").items():
            if isinstance(value, list) and isinstance(document.setdefault(name, []), list):
                for item in value:
                    self._declared.origins[f"{name}[{len(document[name])}]"] = calling_line()
                    document[name].append(item)
            else:
                self._merge(document, name, value, name)

    def _merge(self, table: dict[str, Any], name: str, value: Any, place: str) -> None:
        if isinstance(value, dict) and isinstance(table.get(name), dict):
            for inner, each in value.items():
                self._merge(table[name], inner, each, f"{place}.{inner}")
        else:
            table[name] = value
            self._declared.origins[place] = calling_line()

    def has(self, table: str, name: str) -> bool:
        parts = self._declared.document.get(table)
        return isinstance(parts, dict) and name in parts

    def add(self, table: str, name: str, fields: Mapping[str, Any]) -> str:
        """Write `[table.name]`."""
        place = f"{table}.{name}"
        if self.has(table, name):
            first = self._declared.locate(ConfigError(place, "")).place.removesuffix(f": {place}")
            raise mistake(place, f"is already declared, in {first}")
        self.merge({table: {name: self._fields(fields, place)}})
        return name

    def append(self, table: str, fields: Mapping[str, Any]) -> None:
        """Write one more `[[table]]`."""
        place = f"{table}[{len(self._declared.document.get(table, ()))}]"
        self.merge({table: [self._fields(fields, place)]})

    def add_capture(
        self, name: str, function: Callable[..., Any], fields: Mapping[str, Any]
    ) -> None:
        """A further function for the same key joins the first."""
        place, own = f"capture.{name}", {**fields, "kind": "python", "call": function}
        old = self._declared.document["capture"][name] if self.has("capture", name) else None
        if not isinstance(old, dict) or old.get("kind") != "python" or "call" not in old:
            self.add("capture", name, own)
            return
        new = self._fields(own, place)
        calls = old["call"] if isinstance(old["call"], list) else [old["call"]]
        if new["call"] in calls:
            raise mistake(place, "is already declared with this function")
        for field in sorted(new.keys() & old.keys() - {"call"}):
            if new[field] != old[field]:
                why = f"is already {old[field]!r}, and the functions of one capture share it"
                raise mistake(f"{place}.{field}", why)
        self.merge({"capture": {name: new | {"call": [*calls, new["call"]]}}})

    def add_action(self, name: str, function: Callable[..., Any], fields: Mapping[str, Any]) -> str:
        if is_generator(function):
            raise mistake(f"action.{name}", "is a generator, so calling it would do nothing")
        own: dict[str, Any] = {"kind": "python", "call": function}
        if fields.get("argument") == "task":
            check_arguments(f"action.{name}", function, 1, "one argument, the task")
        else:
            try:
                own |= {"argument": "decision", **signature.fields_for(function)}
            except TypeError as error:
                raise mistake(f"action.{name}", f"{name_of(function)} {error}") from None
        self.add("action", name, {**fields, **own})
        self._actions[name] = function
        return name

    def call_of(self, function: Callable[..., Any]) -> str:
        """The "module:function" that stands for it, even if it is a closure or a lambda."""
        code = self._declared.code
        call = first = f"{_identifier(self._module)}:{_identifier(name_of(function))}"
        while code.setdefault(call, function) != function:
            call = f"{first}_{len(code)}" if call == first else f"{call}_"
        tops = (frame for frame in _user_frames() if frame.f_code.co_name == "<module>")
        lines = self._declared.lines.setdefault(call, set())
        lines.update((frame.f_code.co_filename, frame.f_lineno) for frame in tops)
        return call

    def _action_of(self, function: Callable[..., Any], place: str) -> str:
        names = [name for name, each in self._actions.items() if each == function]
        if len(names) > 1:
            raise mistake(place, f"that function is the actions {', '.join(names)}: name one")
        if not names and name_of(function) == "lambda":
            raise mistake(place, 'a lambda needs a name: use app.action("name")(lambda ...)')
        return names[0] if names else self.add_action(name_of(function), function, {})

    def _fields(self, fields: Mapping[str, Any], place: str) -> dict[str, Any]:
        """Keyword arguments: `for_` is `for`, and None is as if it were left out."""
        given = {k.removesuffix("_"): value for k, value in fields.items() if value is not None}
        return dict(self._plain(given, place, 0))

    def _plain(self, value: Any, place: str, depth: int) -> Any:
        """In built-in types alone, so that reading it imports none of the user's modules."""
        if depth > MAX_DEPTH:
            raise mistake(place, f"is nested more than {MAX_DEPTH} deep")
        if value is None or type(value) in (str, bool) or _is_plain_time(value):
            return value
        match value:
            case Enum():
                return self._plain(value.value, place, depth)
            case str() | os.PathLike():
                return str(os.fspath(value))
            case numbers.Integral():
                return int(value)
            case numbers.Real():
                return float(value)
            case timedelta():
                return value.total_seconds()
            case Mapping() if all(type(key) is str for key in value):
                inside = f"{place}." if place else ""
                return {k: self._plain(v, inside + k, depth + 1) for k, v in value.items()}
            case Mapping():
                raise mistake(place, "the keys of a table are strings")
            case list() | tuple() | Set():
                items = sorted(value, key=str) if isinstance(value, Set) else value
                return [self._plain(v, f"{place}[{i}]", depth + 1) for i, v in enumerate(items)]
            case _ if callable(value):
                if place.partition(".")[0] in _CALLERS or place.endswith(".call"):
                    return self.call_of(value)
                if _NAMES_AN_ACTION.search(place):
                    return self._action_of(value, place)
                why = 'mark it with @app.function, and call it in the text, as in "is_big(order)"'
                raise mistake(place, f"takes no function: {why}")
        raise mistake(place, f"a config cannot hold a value of type {type(value).__name__}")


def is_generator(function: Callable[..., Any]) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def check_arguments(place: str, function: Callable[..., Any], count: int, words: str) -> None:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        raise mistake(place, f"{name_of(function)} must take {words}") from None
    except ValueError:  # written in C, with no signature to check
        pass


def _is_plain_time(value: object) -> bool:
    return isinstance(value, date | time) and type(value).__module__ == "datetime"


def _identifier(name: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", name)
