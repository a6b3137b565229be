"""Board values as JSON, for people and pages to look at. It does not convert back."""

import math
from datetime import date, time, timedelta
from enum import Enum
from typing import Any

from shoal.board._classes import StandIn
from shoal.board._values import LIBRARY, Opaque, custom_form, revive_custom

ELEMENTS_SHOWN = 64
BYTES_SHOWN = 64
_LONGEST_INTEGER_BITS = 4096


def to_json(value: Any, depth: float = math.inf) -> Any:
    """Large arrays and bytes are summarised, and floats that JSON lacks become strings.

    Lists and dicts that lie within `depth` others become "…".
    """
    if (kind := type(value)) is str or kind is bool or value is None:
        return value
    if kind is int and value.bit_length() <= _LONGEST_INTEGER_BITS:
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, dict):
        return {_name(k): to_json(item, depth - 1) for k, item in value.items()} if depth else "…"
    if kind is list or (isinstance(value, list | tuple) and not hasattr(value, "_field_defaults")):
        return [to_json(item, depth - 1) for item in value] if depth else "…"
    return _rarer(value)


def _rarer(value: Any) -> Any:
    match value:
        case bytes() | bytearray():
            return {"bytes": len(value), "hex": value[:BYTES_SHOWN].hex()}
        case Enum():
            return to_json(value.value)
        case str():
            return str(value)
        case int() if value.bit_length() > _LONGEST_INTEGER_BITS:
            return f"<integer of {value.bit_length()} bits>"
        case int():
            return int(value) if isinstance(value, StandIn) else value
        case date() | time():
            return value.isoformat()
        case timedelta():
            return value.total_seconds()
        case Opaque(name, data):
            return {"type": name.removeprefix(LIBRARY), "data": to_json(data)}
    if hasattr(value, "__array_interface__") and hasattr(value, "tolist"):
        return _array(value)
    try:
        form = custom_form(value)
    except TypeError:
        form = None
    if form is None:  # An element of an array, such as a complex number.
        return str(value)
    plain = revive_custom(*form, opaque=True)
    return to_json(form[1] if type(plain) is type(value) else plain)


def _name(key: object) -> str:
    return key if isinstance(key, str) else str(to_json(key))


def _array(array: Any) -> Any:
    if array.ndim == 0:
        return to_json(item) if type(item := array.item()) is not type(array[()]) else str(item)
    summary = {"dtype": str(array.dtype), "shape": list(array.shape)}
    return (
        summary | {"data": to_json(array.tolist())} if 0 < array.size <= ELEMENTS_SHOWN else summary
    )
