"""What a Python action's signature asks for, and the call that gives it that."""

import inspect
import sys
import typing
from collections import abc
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, get_args, get_origin

import msgspec

from shoal.board import convert
from shoal.decide.arguments import DECIMAL_TEXT, Schema
from shoal.tasks import Permanent, Task

Role = Literal["task", "decision", "event", "argument"]

_MAX_DEPTH = 16  # of a schema, which a type that holds itself would pass
_BY_NAME = inspect.Parameter.KEYWORD_ONLY


class ActionParameter(NamedTuple):
    name: str
    role: Role
    hint: Any
    default: Any
    is_positional: bool


# By identity, since a function may have no hash. Each is kept, so that its id is not used again.
_parameters: dict[tuple[int, Role], tuple[object, list[ActionParameter]]] = {}


def _parameters_of(function: Callable[..., Any], untyped: Role) -> list[ActionParameter]:
    """Those that Shoal fills in. Raises TypeError for one that it would have to, and cannot."""
    try:
        declared = list(inspect.signature(function).parameters.values())
    except ValueError:  # written in C
        return [ActionParameter("decision", "decision", Any, inspect.Parameter.empty, True)]
    bound = function.keywords if isinstance(function, partial) else {}
    found = []
    for index, each in enumerate(declared):
        is_first = index == 0 and each.kind not in (_BY_NAME, each.VAR_KEYWORD)
        is_many = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        if each.name in bound or (is_many and not is_first):
            continue
        hint = Any if is_many or each.name == "decision" else _hint(function, each)
        role: Role
        if hint is Task:
            role = "task"
        elif each.name == "decision":
            role = "decision"
        elif is_first:
            role = untyped if _is_untyped(hint) else "event"
        elif each.annotation is not each.empty and _schema(hint) is not None:
            role = "argument"
        elif each.default is not each.empty:
            continue
        else:
            raise TypeError(f"needs a default for {each.name}, or a type that JSON can hold")
        is_positional = is_first or each.kind is each.POSITIONAL_ONLY
        found.append(ActionParameter(each.name, role, hint, each.default, is_positional))
    return found


def fields_for(function: Callable[..., Any]) -> dict[str, Any]:
    """The `event` and `parameters` of its action, as far as it has them."""
    if not (parameters := _parameters_of(function, "decision")):
        raise TypeError("must take one argument, the decision, or an event of a declared type")
    if not (given := [each for each in parameters if each.role in ("event", "argument")]):
        return {}
    schema: Schema = {"type": "object", "properties": {}, "required": []}
    for each in given:
        schema["properties"][each.name] = own = _schema(each.hint) or {}
        default = each.default.value if isinstance(each.default, Enum) else each.default
        if default is inspect.Parameter.empty:
            schema["required"].append(each.name)
        elif default is None or type(default) in (str, int, float, bool):
            own["default"] = default
    if summary := (inspect.getdoc(_inner(function)) or "").partition("\n\n")[0]:
        schema["description"] = " ".join(summary.split())
    event = next((each.name for each in given if each.role == "event"), None)
    return {"event": event, "parameters": schema}


def call(
    function: Callable[..., Any],
    untyped: Role,
    task: Task,
    record: dict[str, Any],
    values: Mapping[str, Any],
) -> object:
    """Raises Permanent, without calling it, if a value is not of its parameter's type.

    `untyped` is what a first parameter is handed if it has no type, and is not among `values`.
    """
    if (known := _parameters.get((id(function), untyped))) is None:
        known = _parameters[id(function), untyped] = function, _parameters_of(function, untyped)
    positional, named = [], {}
    for each in known[1]:
        if each.name in values:
            value = _converted(values[each.name], each)
        elif each.role in ("task", "decision"):
            value = task if each.role == "task" else record
        elif (value := each.default) is inspect.Parameter.empty:
            raise Permanent(f"{task.kind} was given no {each.name}")
        if each.is_positional:
            positional.append(value)
        else:
            named[each.name] = value
    return function(*positional, **named)


def _converted(value: Any, parameter: ActionParameter) -> Any:
    try:
        if parameter.role == "argument" and (adapter := _adapter(parameter.hint)):
            return adapter.validate_python(value)
        return convert(value, parameter.hint, parameter.name)
    except TypeError as error:
        raise Permanent(str(error)) from None
    except ValueError as error:
        raise Permanent(f"{parameter.name} is not valid: {error}") from None


def _inner(function: Callable[..., Any]) -> Any:
    inner = inspect.unwrap(getattr(function, "func", function))
    return inner if inspect.isroutine(inner) else type(inner).__call__


def _hint(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    if parameter.annotation is parameter.empty:
        return Any
    holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    scope = getattr(_inner(function), "__globals__", {})
    try:
        return typing.get_type_hints(holder, scope, include_extras=True)["hint"]
    except (NameError, AttributeError) as error:
        why = f"needs the type of {parameter.name} to be defined or imported above it"
        raise TypeError(f"{why}: {error}") from None


def _is_untyped(hint: Any) -> bool:
    return hint in (Any, object) or (get_origin(hint) or hint) in (dict, abc.Mapping)


def _adapter(hint: Any) -> Any:
    """Only pydantic can read its own models and constraints."""

    def is_pydantic(part: Any) -> bool:
        classes = (part if isinstance(part, type) else type(part)).__mro__
        packages = {each.__module__.partition(".")[0] for each in classes}
        is_own = not packages.isdisjoint(("pydantic", "annotated_types"))
        return is_own or any(map(is_pydantic, get_args(part)))

    pydantic = sys.modules.get("pydantic")
    return pydantic.TypeAdapter(hint) if pydantic and is_pydantic(hint) else None


def _schema(hint: Any) -> Schema | None:
    """None for a type that JSON cannot hold."""
    try:
        whole = (
            _pydantic_schema(adapter) if (adapter := _adapter(hint)) else msgspec.json.schema(hint)
        )
        found: Schema = _inlined(whole, whole.pop("$defs", {}), _MAX_DEPTH)
    except (TypeError, NameError, RuntimeError):
        return None
    return found


def _pydantic_schema(adapter: Any) -> Schema:
    """Its own schema of a Decimal cannot be told from that of `float | str`."""
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        def decimal_schema(self, schema: Any) -> Schema:
            options = super().decimal_schema(schema).get("anyOf", [{"type": "number"}])
            return {"anyOf": [options[0], dict(DECIMAL_TEXT)]}

    return dict(adapter.json_schema(schema_generator=Generator))


def _inlined(schema: Any, definitions: Schema, depth: int) -> Any:
    """With no references, which not every model server follows, and no titles."""
    if isinstance(schema, list):
        return [_inlined(each, definitions, depth) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if not depth:
        raise TypeError("the type is nested too deeply")
    found = definitions.get(schema.get("$ref", "").rpartition("/")[2], {}) | schema
    found = {k: v for k, v in found.items() if k not in ("$ref", "title", "discriminator")}
    if found.get("format") == "decimal":
        rest = {k: v for k, v in found.items() if k not in ("type", "format")}
        return rest | {"anyOf": [{"type": "number"}, DECIMAL_TEXT]}
    inner = partial(_inlined, definitions=definitions, depth=depth - 1)
    for name in found.keys() & {"items", "prefixItems", "anyOf", "oneOf", "additionalProperties"}:
        found[name] = inner(found[name])
    if "properties" in found:
        found["properties"] = {name: inner(each) for name, each in found["properties"].items()}
    return found
