"""From parsed TOML to tables: variables, units and paths, and errors that name their place."""

import math
import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from shoald.config._variables import Variables
from shoald.fields import ConfigError, nearest, not_among

T = TypeVar("T", bound=msgspec.Struct)

MAX_DEPTH = 32
_VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_][A-Za-z0-9_]*)\}")
_SEQUENCES = (inspect.ListType, inspect.VarTupleType, inspect.SetType, inspect.FrozenSetType)
_SCALARS = {inspect.IntType: int, inspect.FloatType: float, inspect.BoolType: bool}
_TOML_WORDS = {"object": "table", "str": "string", "int": "integer", "float": "number"}


class Converter:
    """Converts one file, and remembers in `variables` what it took from the environment."""

    def __init__(self, directory: Path, config_path: Path | None = None) -> None:
        self.directory = directory
        self._source = Variables(config_path)
        self._document: dict[str, Any] = {}
        self.variables: dict[str, str] = {}

    def convert(self, document: dict[str, Any], root: type[T]) -> T:
        self._document = document
        table: T = self._value(document, inspect.type_info(root), "", 0)
        return table

    def _value(self, value: Any, expected: inspect.Type, place: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ConfigError(place, f"is nested more than {MAX_DEPTH} deep")
        options = _options(expected)
        if isinstance(value, dict):
            if tables := [o for o in options if isinstance(o, inspect.StructType)]:
                table = next(each for each in tables if each.tag in (None, value.get("kind")))
                return self._table(value, table, place, depth)
            item = next((o.value_type for o in options if isinstance(o, inspect.DictType)), None)
            return {
                key: self._item(each, item, _join(place, key), depth) for key, each in value.items()
            }
        if isinstance(value, list):
            item = next((o.item_type for o in options if isinstance(o, _SEQUENCES)), None)
            return [self._item(each, item, f"{place}[{i}]", depth) for i, each in enumerate(value)]
        try:
            return self._scalar(value, expected)
        except ValueError as error:
            raise ConfigError(place, str(error)) from None

    def _item(self, value: Any, expected: inspect.Type | None, place: str, depth: int) -> Any:
        options = _options(expected) if expected else []
        only_tables = options and all(isinstance(o, inspect.StructType) for o in options)
        if only_tables and not isinstance(value, dict):
            raise ConfigError(place, "expected a table; is its header missing, or its name?")
        return self._value(value, expected or inspect.AnyType(), place, depth + 1)

    def _table(
        self, written: dict[str, Any], table: inspect.StructType, place: str, depth: int
    ) -> Any:
        fields = {field.encode_name: field for field in table.fields}
        values = {}
        for name, value in written.items():
            if name == table.tag_field:
                values[name] = value
            elif name in fields:
                values[name] = self._value(value, fields[name].type, _join(place, name), depth + 1)
            else:
                hint = nearest(name, fields) or f"; the fields are {', '.join(fields)}"
                raise ConfigError(_join(place, name), f"unknown field{hint}")
        for name, field in fields.items():
            if field.required and name not in values:
                raise ConfigError(_join(place, name), "is required")
        try:
            return msgspec.convert(values, table.cls)
        except msgspec.ValidationError as error:
            why, _, inner = str(error).partition(" - at `$")
            raise ConfigError((place + inner.rstrip("`")).lstrip("."), _in_toml(why)) from None

    def _scalar(self, value: Any, expected: inspect.Type) -> Any:
        options = _options(expected)
        written = value
        if isinstance(value, str):
            value = _VARIABLE.sub(self._expand, value)
            if any(isinstance(o, inspect.StrType | inspect.AnyType) for o in options):
                return value
        if parse := _extra(expected, "parse"):
            return parse(value)
        for option in options:
            if isinstance(option, inspect.FloatType) and isinstance(value, float):
                if math.isnan(value):
                    raise ValueError("expected a number, got nan")
            elif not isinstance(value, str):
                continue
            elif isinstance(option, inspect.CustomType) and option.cls is Path:
                return self._path(value)
            elif isinstance(option, inspect.LiteralType) and value not in option.values:
                why = not_among(value, [str(each) for each in option.values])
                raise ValueError(f"{why}: {hint}" if (hint := _extra(expected, "hint")) else why)
            elif type(option) in _SCALARS and value != written:
                return msgspec.convert(value, _SCALARS[type(option)], strict=False)
        return value

    def _path(self, text: str) -> Path:
        if not text or "\0" in text:
            raise ValueError(f"{text!r} is not a path")
        try:
            return self.directory / Path(text).expanduser()
        except RuntimeError:
            raise ValueError(f"the home directory in {text!r} is not known") from None

    def _expand(self, match: re.Match[str]) -> str:
        escaped, name = match.groups()
        if escaped:
            return match[0][1:]
        if (value := self._source.get(name)) is None:
            used = [n for escaped, n in _VARIABLE.findall(repr(self._document)) if not escaped]
            missing = [n for n in dict.fromkeys([name, *used]) if self._source.get(n) is None]
            raise ValueError(self._source.about_missing(missing[:20]))
        self.variables[name] = value
        return value


def _options(expected: inspect.Type) -> list[inspect.Type]:
    if isinstance(expected, inspect.Metadata):
        return _options(expected.type)
    if isinstance(expected, inspect.UnionType):
        return [option for each in expected.types for option in _options(each)]
    return [] if isinstance(expected, inspect.NoneType) else [expected]


def _extra(expected: inspect.Type, name: str) -> Any:
    if isinstance(expected, inspect.Metadata):
        return (expected.extra or {}).get(name) or _extra(expected.type, name)
    if isinstance(expected, inspect.UnionType):
        return next(filter(None, (_extra(each, name) for each in expected.types)), None)
    return None


def _join(place: str, name: str) -> str:
    return f"{place}.{name}" if place else name


def _in_toml(why: str) -> str:
    """msgspec's complaint, in TOML's names for the types."""
    if not why.startswith("Expected `"):
        return why
    if why == "Expected `array`, got `object`":
        return "expected an array; a table that may repeat takes [[double brackets]]"
    why = why.replace(" | null", "").replace(" | ", "` or `").replace("`Path`", "`path`")
    return "e" + re.sub(r"`(\w+)`", lambda word: _TOML_WORDS.get(word[1], word[1]), why)[1:]
