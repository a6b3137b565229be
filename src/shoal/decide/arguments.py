"""An action's arguments, checked against its JSON schema by a process that lacks its code.

This knows the keywords that type annotations lead to. The action's own process checks each value
again, against the annotation itself.
"""

import json
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime, time
from typing import Any
from uuid import UUID

Schema = dict[str, Any]

MAX_CHARACTERS = 16_000  # of one run's arguments as JSON, if a model or an agent gives them
# A Decimal is this or a number: its text is exact, and most models give a number all the same.
DECIMAL_TEXT = {"type": "string", "pattern": r"^-?[0-9]+(\.[0-9]+)?$"}
_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
_FORMATS: dict[str | None, Callable[[str], object]] = {
    "date": date.fromisoformat,
    "date-time": datetime.fromisoformat,
    "time": time.fromisoformat,
    "uuid": UUID,
}
BOUNDS = {  # by keyword: the type that it bounds, its test, and its words
    "minimum": ("number", operator.ge, "at least {}"),
    "maximum": ("number", operator.le, "at most {}"),
    "exclusiveMinimum": ("number", operator.gt, "over {}"),
    "exclusiveMaximum": ("number", operator.lt, "under {}"),
    "minLength": ("string", operator.ge, "at least {} characters long"),
    "maxLength": ("string", operator.le, "at most {} characters long"),
    "minItems": ("array", operator.ge, "at least {} items long"),
    "maxItems": ("array", operator.le, "at most {} items long"),
}


def check_arguments(action: str, schema: Schema | None, values: Any) -> None:
    """Raises ValueError for the first that is unknown, missing or wrong. `values` is JSON data."""
    closed = {"type": "object", **(schema or {}), "additionalProperties": False}
    for mistake in _mistakes(closed, values, ""):
        raise ValueError(f"{action} cannot take these arguments: {mistake}")


def check_size(values: Any) -> None:
    if len(json.dumps(values, ensure_ascii=False)) > MAX_CHARACTERS:
        raise ValueError(f"the arguments are over {MAX_CHARACTERS:,} characters")


def without(schema: Schema, name: str | None) -> Schema:
    """An object's schema, less one property."""
    return schema | {
        "properties": {k: v for k, v in schema.get("properties", {}).items() if k != name},
        "required": [each for each in schema.get("required", ()) if each != name],
    }


def with_numbers(schema: Mapping[str, Any], value: Any) -> Any:
    """JSON data in which each decimal that came as text is a number, so that it can be compared."""
    options = schema.get("anyOf") or schema.get("oneOf") or ()
    if isinstance(value, str) and DECIMAL_TEXT in options:
        with suppress(ValueError):
            return number if math.isfinite(number := float(value)) else value
    for option in options:
        value = with_numbers(option, value)
    if isinstance(value, list) and isinstance(items := schema.get("items"), dict):
        return [with_numbers(items, item) for item in value]
    if isinstance(value, dict) and (fields := schema.get("properties")):
        return {name: with_numbers(fields.get(name, {}), item) for name, item in value.items()}
    return value


def _is(value: Any, kind: str) -> bool:
    return type(value) in _TYPES.get(kind, ()) and (
        type(value) is not float or math.isfinite(value)
    )


def _mistakes(schema: Mapping[str, Any], value: Any, where: str) -> Iterator[str]:
    said = f"{where or 'what was given'} is {json.dumps(value, ensure_ascii=False):.60}"
    if options := schema.get("anyOf") or schema.get("oneOf"):
        found = [next(_mistakes(option, value, where), None) for option in options]
        if found[0] and all(found):
            yield found[0]
    kinds = [kind] if isinstance(kind := schema.get("type", []), str) else kind
    if kinds and not any(_is(value, kind) for kind in kinds):
        yield f"{said}, which is not of the type {' or '.join(kinds)}"
    if value not in (
        allowed := [schema["const"]] if "const" in schema else schema.get("enum", [value])
    ):
        yield f"{said}, which is not one of {json.dumps(allowed, ensure_ascii=False):.200}"
    for keyword, (kind, holds, words) in BOUNDS.items():
        if keyword in schema and _is(value, kind):
            measure = value if kind == "number" else len(value)
            if not holds(measure, schema[keyword]):
                yield f"{said}, and must be {words.format(schema[keyword])}"
    if isinstance(value, str) and not _matches(schema.get("pattern", ""), value):
        yield f"{said}, which does not match {schema['pattern']}"
    if isinstance(value, str) and not _has_format(schema.get("format"), value):
        yield f"{said}, which is no {schema['format']}"
    if isinstance(value, list):
        first = schema.get("prefixItems", ())
        for index, item in enumerate(value):
            inner = first[index] if index < len(first) else schema.get("items") or {}
            yield from _mistakes(inner, item, f"{where}[{index}]")
    if isinstance(value, dict):
        yield from _field_mistakes(schema, value, f"{where}." if where else "")


def _has_format(name: str | None, text: str) -> bool:
    try:
        _FORMATS.get(name, str)(text)
    except ValueError:
        return False
    return True


def _matches(pattern: str, text: str) -> bool:
    try:
        return bool(re.search(pattern, text))
    except re.error:  # it is of another dialect, so the annotation's own check must do
        return True


def _field_mistakes(schema: Mapping[str, Any], value: Schema, prefix: str) -> Iterator[str]:
    fields, others = schema.get("properties", {}), schema.get("additionalProperties", True)
    for name, item in value.items():
        if name not in fields and others is False:
            known = f"the names are {', '.join(fields)}" if fields else "there are none to give"
            yield f"{prefix}{name:.60} is unknown; {known}"
        inner = fields.get(name, others if isinstance(others, dict) else {})
        yield from _mistakes(inner, item, prefix + name)
    for name in schema.get("required", ()):
        if name not in value:
            yield f"{prefix}{name} is missing"
