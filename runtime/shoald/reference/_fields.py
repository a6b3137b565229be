"""A table's fields in words: their types and defaults from msgspec, their meaning from the source.

A field is described by the docstring under it. The first paragraph is its row in the reference, and
may end in "Default: WORDS." if the declared default says too little, as None does. Any further
paragraphs are fine print, which only `shoal help` shows.
"""

import ast
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from inspect import cleandoc, get_annotations, getsource
from itertools import pairwise
from typing import Any

from msgspec import NODEFAULT, Struct, inspect

from shoal.units import format_duration, format_size, parse_duration, parse_size

_UNITS = {parse_duration: "duration", parse_size: "size"}
_WORDS = {
    inspect.StrType: "string",
    inspect.IntType: "integer",
    inspect.FloatType: "number",
    inspect.BoolType: "boolean",
    inspect.StructType: "table",
}


@dataclass(frozen=True)
class FieldDoc:
    name: str  # dotted, if it is in an inner table
    type: str
    default: str
    meaning: str
    fine_print: str
    owner: object  # the class that first declared it, or declared the table that it is in


def split(doc: str | None) -> tuple[str, str]:
    """A docstring's first paragraph as one line, and the rest."""
    first, _, rest = cleandoc(doc or "").partition("\n\n")
    return " ".join(first.split()), rest


def fields_of(table: type[Struct], implied: dict[str, Any] | None = None) -> list[FieldDoc]:
    """Its own fields, and then those that it inherits. `implied` has what None means for some."""
    return sorted(_fields(table, implied or {}), key=lambda each: table.__mro__.index(each.owner))


def _fields(table: type[Struct], implied: dict[str, Any]) -> Iterator[FieldDoc]:
    """Each field, followed by those of a table in it."""
    info = inspect.type_info(table)
    assert isinstance(info, inspect.StructType)
    for field in info.fields:
        declaring = [cls for cls in table.__mro__ if field.name in get_annotations(cls)]
        docs = (_attribute_docs(cls).get(field.name) for cls in declaring)
        summary, fine_print = split(next(filter(None, docs), ""))
        meaning, _, words = summary.partition(" Default: ")
        default = words.removesuffix(".") or _default(field, implied.get(field.name))
        name, owner = field.encode_name, declaring[-1]
        yield FieldDoc(name, _type_name(field.type), default, meaning, fine_print, owner)
        inner = table_in(field.type)
        for each in fields_of(inner) if inner and inner is not table else ():
            yield replace(each, name=f"{name}.{each.name}", owner=owner)


def table_in(kind: inspect.Type) -> type[Struct] | None:
    """The table that a value of this type is, or holds."""
    match kind:
        case inspect.StructType(cls=cls):
            return cls
        case inspect.UnionType(types=types):
            return next(filter(None, map(table_in, types)), None)
        case inspect.Metadata(type=inner) | inspect.DictType(value_type=inner):
            return table_in(inner)
        case inspect.CollectionType(item_type=inner):
            return table_in(inner)
    return None


@cache
def _attribute_docs(cls: type) -> dict[str, str]:
    """Python drops these docstrings as it compiles, so a class with no source has none."""
    try:
        source = getsource(cls)
    except (OSError, TypeError):
        return {}
    tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    body = next((node.body for node in ast.walk(tree) if isinstance(node, ast.ClassDef)), [])
    docs = {}
    for pair in pairwise(body):
        match pair:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(doc))):
                docs[name] = doc
    return docs


def _options(kind: inspect.Type) -> list[inspect.Type]:
    kinds = kind.types if isinstance(kind, inspect.UnionType) else [kind]
    return [each for each in kinds if not isinstance(each, inspect.NoneType)]


def _unit(kind: inspect.Type) -> str | None:
    extra = kind.extra if isinstance(kind, inspect.Metadata) else None
    return _UNITS.get(extra["parse"]) if extra and "parse" in extra else None


def _type_name(kind: inspect.Type, plural: str = "") -> str:
    match kind:
        case inspect.UnionType():
            return " or ".join(_type_name(each, plural) for each in _options(kind))
        case inspect.Metadata(type=inner):
            unit = _unit(kind)
            return unit + plural + _bounds(inner, unit) if unit else _type_name(inner, plural)
        case inspect.LiteralType(values=values):
            return ", ".join(f"`{_toml(value)}`" for value in values)
        case inspect.CollectionType(item_type=item):
            return f"list of {_type_name(item, 's')}{_bounds(kind)}"
        case inspect.DictType(value_type=item):
            is_any = isinstance(item, inspect.AnyType)
            return ("table" if is_any else f"table of {_type_name(item, 's')}") + _bounds(kind)
        case inspect.CustomType(cls=cls):
            return cls.__name__.lower() + plural
    word = _WORDS.get(type(kind)) or type(kind).__name__.removesuffix("Type").lower()
    return word + plural + _bounds(kind)


def _bounds(kind: inspect.Type, unit: str | None = None) -> str:
    """Such as " (1–64)" or " (>0)". Those of a string or a list are of its length."""

    def shown(*names: str) -> str:
        value = next((v for name in names if (v := getattr(kind, name, None)) is not None), None)
        if value is None:
            return ""
        if unit and value:
            return _amount(value, unit)
        return f"{value:,.10g}".replace("e+", "e")

    least, most = shown("ge", "min_length"), shown("le", "max_length")
    if least == "1" and not most and hasattr(kind, "min_length"):
        return " (nonempty)"
    signs = {">": shown("gt"), "≥": least, "<": shown("lt"), "≤": most}
    limits = ", ".join(sign + value for sign, value in signs.items() if value)
    limits = f"{least}–{most}" if least and most else limits
    if limits and hasattr(kind, "min_length"):
        limits += " characters" if isinstance(kind, inspect.StrType) else " items"
    return f" ({limits})" if limits else ""


def _default(field: inspect.Field, implied: object) -> str:
    if field.required:
        return "required"
    value = field.default if field.default_factory is NODEFAULT else field.default_factory()
    if (value := implied if value is None else value) is None:
        return "none"
    unit = next(filter(None, map(_unit, _options(field.type))), None)
    return f"`{_toml(_amount(value, unit) if unit and isinstance(value, int | float) else value)}`"


def _amount(value: float, unit: str) -> str:
    return format_duration(value) if unit == "duration" else format_size(value).replace(" ", "")


def _toml(value: object) -> str:
    if isinstance(value, dict):
        pairs = ", ".join(f"{key} = {_toml(item)}" for key, item in value.items())
        return f"{{ {pairs} }}" if pairs else "{}"
    text = json.dumps(value, default=str, ensure_ascii=False)
    return re.sub(r"\.0$", "", text)
