"""The reference, read from the code: each table and kind of the config, and each rule function.

`shoal help` prints a topic in full, and `__main__.py` writes their summaries into the manual.
The guides are topics that belong to no field, and only `shoal help` shows them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

from msgspec import Struct, inspect

from shoal.decide.functions import FUNCTIONS
from shoald.config import ConfigFile
from shoald.config.swarm import SwarmConfig, library_defaults
from shoald.kinds import ACTIONS, CAPTURES, Registry
from shoald.kinds.broker import Broker
from shoald.kinds.capture import LineCapture
from shoald.reference._fields import FieldDoc, fields_of, split, table_in

__all__ = [
    "REGISTRIES",
    "FieldDoc",
    "Topic",
    "functions",
    "guides",
    "kind",
    "shared_fields",
    "tables",
]

REGISTRIES: dict[str, Registry[Any]] = {"capture": CAPTURES, "action": ACTIONS}
TOP = "config"
# Each guide is the docstring of the module or class that does what it describes.
_GUIDES = {
    "expressions": "shoal.decide.expression",
    "templates": "shoal.decide.template",
    "decision": "shoal.decide.notice:Decision",
    "restarts": "shoal.decide.saved_state",
    "supervision": "shoald.supervisor",
    "daemon": "shoald.process.keys",
}


@dataclass(frozen=True)
class Topic:
    name: str  # as `shoal help` takes it
    title: str
    summary: str
    fine_print: str
    fields: Sequence[FieldDoc] = ()
    keys: Mapping[str, str] = field(default_factory=dict)


def tables() -> Iterator[Topic]:
    """The top of the file, and then each table. One with kinds has only their common fields."""
    root = inspect.type_info(ConfigFile)
    assert isinstance(root, inspect.StructType)
    inner = {each.name: cls for each in root.fields if (cls := table_in(each.type))}
    plain = [each for each in fields_of(ConfigFile) if each.name.partition(".")[0] not in inner]
    yield Topic(TOP, "The top level", *split(ConfigFile.__doc__), plain)
    for each in root.fields:
        if cls := inner.get(each.name):
            fields = fields_of(cls, library_defaults() if cls is SwarmConfig else None)
            yield Topic(each.name, _header(each), *split(cls.__doc__), fields)


def _header(table: inspect.Field) -> str:
    if isinstance(table.type, inspect.DictType):
        return f"`[{table.name}.{'KIND' if table.name == 'canary' else 'NAME'}]`"
    is_repeated = isinstance(table.type, inspect.CollectionType)
    return f"`[[{table.name}]]`" if is_repeated else f"`[{table.name}]`"


def kind(table: str, name: str) -> Topic:
    """A kind of capture or action, Shoal's or another package's, with every field that it takes."""
    cls = REGISTRIES[table].load(name)
    fields, keys = fields_of(cls), getattr(cls, "key_meanings", {})
    return Topic(f"{table}.{name}", f"`{name}` {table}", *split(cls.__doc__), fields, keys)


def shared_fields() -> Iterator[Topic]:
    """The fields that some kinds have in common."""
    groups: list[tuple[str, type, type[Struct]]] = [
        ("lines", LineCapture, LineCapture),
        ("broker", Broker, CAPTURES.load("mqtt")),
    ]
    for name, owner, user in groups:
        fields = [each for each in fields_of(user) if each.owner is owner]
        yield Topic(name, name.capitalize(), *split(owner.__doc__), fields)


def functions() -> Iterator[Topic]:
    for name, function in FUNCTIONS.items():
        yield Topic(name, f"`{function.example}`", *split(function.doc))


def guides() -> Iterator[Topic]:
    for name, source in _GUIDES.items():
        yield Topic(name, name.capitalize(), *split(resolve_name(source).__doc__))
