"""What the board hands out, and how the rarer types travel as MessagePack extensions.

Every type without an extension of its own is a CUSTOM one, so that a release which does not know
it reads an Opaque, and can write that back. Its name says what it is:

    record camera:Frame       the fields, by name
    enum camera:Mode          the member's name and value
    library uuid.UUID         what that type's codec gives
    serialized camera:Frame   what a registered serializer gives
    any other                 the same, under a name that its user chose, or release 0.1.0 did
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum, IntEnum
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from shoal.board import _classes
from shoal.board._classes import ENUM, RECORD, Record, StandIn
from shoal.board._standard import CODECS, in_zone, zone_name

MAX_KEY_BYTES = 120
T = TypeVar("T")
if TYPE_CHECKING:
    import typing_extensions

    V = typing_extensions.TypeVar("V", default=Any)  # A value's type, where a read gives `type=`.
else:
    V = TypeVar("V")


@dataclass(frozen=True)
class Opaque:
    """A value whose serializer this process lacks. It can be written back as it is."""

    name: str
    data: Any
    module: str | None = field(default=None, compare=False, repr=False)  # That of its class.


class Extension(IntEnum):
    """Each holds a MessagePack array. These numbers are part of every stored format."""

    TUPLE = 1  # The items.
    # [dtype, shape, true for Fortran order]; then a count of padding, the padding, the elements.
    # A loan may have bytes in place of false, as more padding.
    ARRAY = 2
    INTEGER = 3  # [big-endian two's complement], beyond 64 bits.
    DATETIME = 4  # [ISO 8601, fold, IANA zone or nil]
    CUSTOM = 5  # [name, what its encoder returned]


LIBRARY, SERIALIZED = "library ", "serialized "

_BUILT_IN = (type(None), bool, int, float, str, bytes, list, tuple, dict, datetime)
# Types that only their user imports, and the module beside this one that handles each.
_THIRD_PARTY = {
    "torch.Tensor": "_tensors",
    "torch.Parameter": "_tensors",
    "pyarrow.Table": "_arrow",
    "pyarrow.RecordBatch": "_arrow",
    "pandas.DataFrame": "_pandas",
    "pandas.Series": "_pandas",
}
_encoders: dict[type, tuple[str, Callable[[Any], Any]]] = {}
_decoders: dict[str, Callable[[Any], Any]] = {}


def register_serializer(
    cls: type[T], encode: Callable[[T], Any], decode: Callable[[Any], T], name: str | None = None
) -> None:
    """Let the board hold instances of `cls`. `encode` returns any value that the board holds.

    It overrides the board's own handling of the class. A process without it reads an `Opaque`.
    The default `name` includes the module, so give one if that differs between programs.

    A process of release 0.1.0 reads each newer type as an `Opaque`, and knows classes by their bare
    names: while it shares the board, give that as `name`. A value stored under a bare name that two
    registered classes share reads as an `Opaque`.
    """
    if _is_built_in(cls):
        raise ValueError(f"the board holds {cls.__name__} already")
    name = name or SERIALIZED + _classes.name_of(cls)
    for other, (taken, _) in _encoders.items():
        if taken == name and _decoders[name] != decode and not _are_related(cls, other):
            owner = _classes.dotted(_classes.name_of(other))
            raise ValueError(f"the name {name!r} is that of {owner}: give this class another")
    _encoders[cls] = name, encode
    _decoders[name] = decode
    _classes.forget_lookups()


def _are_related(one: type, other: type) -> bool:
    is_redefined = _classes.name_of(one) == _classes.name_of(other)
    return is_redefined or issubclass(one, other) or issubclass(other, one)


def _is_built_in(cls: type) -> bool:
    return cls in _BUILT_IN or (cls.__module__, cls.__name__) == ("numpy", "ndarray")


def library_name(cls: type) -> str:
    """Its package and name, since libraries move their classes between private modules."""
    return f"{cls.__module__.partition('.')[0]}.{cls.__qualname__}"


@cache
def _handler(name: str) -> Any:
    return import_module(f"shoal.board.{_THIRD_PARTY[name]}")


def _from_numpy(value: object) -> object:
    """Python's equal of a numpy scalar, if it has one; otherwise the value itself."""
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(value, numpy.generic):
        return value
    item = value.item()
    return item if value.dtype.kind in "biufSU" or type(item) is datetime else value


def custom_form(value: Any) -> tuple[str, Any] | None:
    """The name and data of a value that travels as a CUSTOM extension."""
    cls = type(value)
    if cls is Opaque:
        name = f"{SERIALIZED}{value.module}:{value.name}" if value.module else value.name
        return name, value.data
    if cls in _encoders:
        name, encode = _encoders[cls]
        return name, encode(value)
    if isinstance(value, StandIn) and value.wire_form:
        return value.wire_form
    if (name := library_name(cls)) in CODECS:
        return LIBRARY + name, CODECS[name].reduce(value)
    if name in _THIRD_PARTY:
        return LIBRARY + name, _handler(name).reduce(value)
    return _classes.reduce_instance(value)


def reduce_value(value: Any) -> tuple[Extension | None, Any]:
    """An extension and its items, or None and a value to write in its place."""
    if type(value) is int:
        return Extension.INTEGER, [value.to_bytes(value.bit_length() // 8 + 1, signed=True)]
    if type(value) is datetime:
        return Extension.DATETIME, [value.isoformat(), value.fold, zone_name(value)]
    if form := custom_form(value):
        return Extension.CUSTOM, form
    if isinstance(value, StandIn):
        return None, sys.modules["numpy"].asarray(value)
    if type(plain := _from_numpy(value)) is not type(value):
        return None, plain
    raise TypeError(
        f"the board cannot hold a {type(value).__qualname__}: convert it, "
        "or give its class to shoal.register_serializer"
    )


def revive_value(code: int, items: list[Any], opaque: bool) -> object:
    match code, items:
        case Extension.CUSTOM, [str(name), data]:
            return revive_custom(name, data, opaque)
        case Extension.INTEGER, [bytes(digits)]:
            return int.from_bytes(digits, signed=True)
        case Extension.DATETIME, [str(text), 0 | 1 as fold, zone]:
            return in_zone(datetime.fromisoformat(text).replace(fold=fold), zone)
    raise ValueError(f"extension {code} is unknown or malformed")


def revive_custom(name: str, data: Any, opaque: bool) -> object:
    """With `opaque`, as in a process that has no serializer, class or library of its own."""
    if not opaque and (decode := _decoders.get(name)):
        return decode(data)
    if name.startswith(RECORD) and type(data) is dict:
        return _classes.revive_record(name.removeprefix(RECORD), data, not opaque)
    if name.startswith(ENUM) and type(data) is dict and data.keys() == {"name", "value"}:
        cls = None if opaque else _classes.find(name.removeprefix(ENUM))
        value: object = _classes.member_of(cls, data) if cls and issubclass(cls, Enum) else None
        value = _classes.enum_stand_in(name, data) if value is None else value
    elif name.startswith(LIBRARY):
        value = _revive_library(name, data, opaque)
    else:
        return _revive_serialized(name, data, opaque)
    return Opaque(name, data) if value is None else value


def _revive_library(wire_name: str, data: Any, opaque: bool) -> object:
    name = wire_name.removeprefix(LIBRARY)
    try:
        if (codec := CODECS.get(name)) and type(data) is codec.data_type:
            return codec.revive(data)
        if name not in _THIRD_PARTY:
            return None
        if not opaque and sys.modules.get(name.partition(".")[0]):
            return _handler(name).revive(name, data)
        return _handler(name).stand_in(wire_name, data)
    except MemoryError:
        raise
    except Exception as error:  # Each library has errors of its own.
        raise ValueError(f"the value is a malformed {name}: {error!r}") from error


def _revive_serialized(name: str, data: Any, opaque: bool) -> object:
    """Decode it if just one registered class can be meant. Release 0.1.0 wrote no module."""
    full = name.removeprefix(SERIALIZED)
    module, _, qualname = full.partition(":")
    is_qualified = bool(full != name and module and qualname)
    candidates = [
        decode
        for registered, decode in (() if opaque else _decoders.items())
        if (own := registered.removeprefix(SERIALIZED)) != registered
        and (
            _classes.is_same_class(own, full) or _classes.are_script_twins(own, full)
            if is_qualified
            else own.partition(":")[2] == name
        )
    ]
    if is_qualified and not opaque and not candidates and qualname in _decoders:
        candidates = [_decoders[qualname]]  # Registered under the name that was once the default.
    if len(candidates) == 1:
        return candidates[0](data)
    return Opaque(qualname, data, module) if is_qualified else Opaque(name, data)


def plain_dataclass(cls: type | None) -> tuple[str, tuple[str, ...]] | None:
    """The wire name and fields of a class that the compiled codec may handle by itself."""
    form = None if cls is None or cls is Opaque or cls in _encoders else _classes.form_of(cls)
    if isinstance(form, _classes.DataclassForm) and not form.optional:
        return RECORD + _classes.remember(form.cls), form.names
    return None


def _contract_name(wire_name: str) -> str:
    kind, _, name = wire_name.partition(" ")
    if f"{kind} " in (RECORD, ENUM):
        return _classes.dotted(name)
    if f"{kind} " == SERIALIZED:  # Without its module, as in the contracts that are stored.
        return name.partition(":")[2]
    return wire_name.removeprefix(LIBRARY)


def class_name(cls: Any) -> str:
    """The name by which contracts know a type in every process."""
    if cls in _encoders:
        return _contract_name(_encoders[cls][0])
    if isinstance(cls, type):
        name = library_name(cls).replace("pathlib.Path", "pathlib.PosixPath")
        if _is_built_in(cls):
            return cls.__name__
        if name in CODECS or name in _THIRD_PARTY:
            return name
        if _classes.form_of(cls) or issubclass(cls, Enum):
            return _classes.dotted(_classes.name_of(cls))
    raise TypeError(f"{cls!r} is not a type that the board holds")


def type_name(value: object) -> str:
    if type(value) is Opaque:
        return _contract_name(value.name)
    if isinstance(value, StandIn):
        if value.wire_form:
            return _contract_name(value.wire_form[0])
        return _classes.dotted(value.name) if isinstance(value, Record) else "ndarray"
    return class_name(type(value if type(value) in _encoders else _from_numpy(value)))
