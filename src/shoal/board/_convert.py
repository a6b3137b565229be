"""Checks a decoded value against an annotation, and builds the classes that it names."""

import sys
import types
import typing
from collections import OrderedDict, abc
from contextlib import suppress
from enum import Enum
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from shoal.board import _classes, _tensors
from shoal.board._classes import ENUM, Form, PydanticForm, Record, StandIn, form_of
from shoal.board._values import LIBRARY, Opaque, library_name, revive_custom, type_name

Bindings = dict[Any, Any]  # What each type variable stands for.

_COLLECTIONS = (list, tuple, set, frozenset)
# What JSON, and so the command line, can only give as text.
_PARSED = {"uuid.UUID", "decimal.Decimal", "pathlib.Path", "pathlib.PosixPath"}
_ISO_8601 = {"datetime.datetime", "datetime.date", "datetime.time"}


def convert(value: Any, annotation: Any, where: str = "the value") -> Any:
    """The value as the annotation describes it, or a TypeError that begins with `where`.

    This is what `type=` does on a read.

    - A class is known by its module and name, so `camera.Frame` never comes back as `lidar.Frame`.
      Two scripts cannot import each other, so one's class is taken for the other's if it has the
      same name and fields.
    - An instance is restored as it was written, with attributes that are no fields. A dataclass's
      `__init__` and `__post_init__` and a model's validators do not run again. A Struct's
      `__post_init__` and a model's `model_post_init` do.
    - A plain dict, such as one from `shoal set`, goes through the constructor and its checks.
    - Fields that the class has gained get their defaults, and those that are gone are left out.
    - `dict` gives the fields of any class. An annotation that is imported only for type checkers is
      not checked.

    A process that lacks a class or library reads a stand-in, which is written back as the original:
    a dict for a class, its value for an Enum's member, a numpy array for a tensor (an `Opaque` if
    numpy lacks the dtype), and a dict of columns for a table. To change that, make a plain dict.
    """
    return _convert(value, annotation, where, {})


def _convert(value: Any, annotation: Any, where: str, bound: Bindings) -> Any:
    if annotation is Any or annotation is object:
        return value
    if isinstance(annotation, TypeVar):
        meant, outer = bound.get(annotation, (annotation.__bound__ or Any, {}))
        return _convert(value, meant, where, outer)
    origin, args = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Union or origin is types.UnionType:
        return _one_of(value, annotation, where, bound)
    if origin is Literal:
        if any(value == option and isinstance(value, type(option)) for option in args):
            return value
        raise _mismatch(value, annotation, where)
    if origin is Annotated:
        return _constrained(_convert(value, args[0], where, bound), annotation, where)
    if origin in (typing.Final, typing.Required, typing.NotRequired):
        return _convert(value, args[0] if args else Any, where, bound)
    if origin is None:
        return _as_class(value, types.NoneType, (), where, bound)
    if isinstance(origin, type):
        return _as_class(value, origin, args, where, bound)
    if isinstance(origin, typing.NewType):
        return _convert(value, origin.__supertype__, where, bound)
    if hasattr(origin, "__value__"):  # An alias made by a `type` statement.
        return _convert(value, origin.__value__, where, _bind(origin.__type_params__, args, bound))
    if isinstance(origin, typing.ForwardRef):
        return value
    raise TypeError(f"{where} cannot be read as {annotation!r}, which is not a type")


def _bind(variables: Any, args: tuple[Any, ...], bound: Bindings) -> Bindings:
    return {variable: (arg, bound) for variable, arg in zip(variables, args, strict=False)}


def _as_class(value: Any, cls: Any, args: tuple[Any, ...], where: str, bound: Bindings) -> Any:
    if issubclass(cls, Enum):
        return _member(value, cls, where)
    if form := form_of(cls):
        return _record(value, form, args, where, bound)
    if typing.is_typeddict(cls):
        return _typed_dict(value, cls, where, bound)
    if cls in (dict, OrderedDict, abc.Mapping, abc.MutableMapping):
        return _mapping(value, cls, args, where, bound)
    if type(value) in _COLLECTIONS and (cls in _COLLECTIONS or cls.__module__ == abc.__name__):
        return _collection(value, cls, args, where, bound)
    name = library_name(cls)
    if isinstance(value, StandIn | Opaque) and name != "numpy.ndarray":
        form_now = (value.name, value.data) if isinstance(value, Opaque) else value.wire_form
        if form_now and form_now[0] == LIBRARY + name:  # Decoded before its library was imported.
            value = revive_custom(*form_now, opaque=False)
    if name in ("numpy.ndarray", "torch.Tensor"):
        return _array(value, cls, args, where)
    if isinstance(value, cls) and not (cls is int and isinstance(value, bool)):
        return value
    with suppress(ValueError, ArithmeticError):
        if cls is float and type(value) is int:
            return float(value)
        if name == "decimal.Decimal" and type(value) in (int, float):
            return cls(repr(value))  # the digits that JSON had, and not the float's binary ones
        if type(value) is str and name in _PARSED | _ISO_8601:
            return cls(value) if name in _PARSED else cls.fromisoformat(value)
        if name.startswith("numpy.") and type(value) in (bool, int, float):
            with suppress(TypeError):  # An abstract one, such as numpy.floating.
                if type((scalar := cls(value)).item()) is type(value):
                    return scalar
    raise _mismatch(value, cls, where)


def _mismatch(value: Any, wanted: Any, where: str) -> TypeError:
    try:
        found = "None" if value is None else type_name(value)
    except TypeError:
        found = type(value).__qualname__
    if type(value) in (bool, float, str) or (type(value) is int and value.bit_length() < 128):
        found += f" {value!r:.40}"
    if isinstance(wanted, type):
        wanted = _classes.dotted(_classes.name_of(wanted)).removeprefix("builtins.")
    return TypeError(f"{where} is {found}, not {wanted}")


def _one_of(value: Any, union: Any, where: str, bound: Bindings) -> Any:
    """An option of the value's own class goes first, so that an int stays one in `float | int`."""
    own: Any = type(value)
    errors = []
    for option in sorted(get_args(union), key=lambda each: (get_origin(each) or each) is not own):
        try:
            return _convert(value, option, where, bound)
        except TypeError as error:
            if option is not types.NoneType:
                errors.append(error)
    raise errors[0] if len(errors) == 1 else _mismatch(value, union, where)


def _constrained(value: Any, annotation: Any, where: str) -> Any:
    """Apply the constraints of a msgspec.Meta."""
    if (msgspec := sys.modules.get("msgspec")) and type(value) in (int, float, str, bytes, list):
        for meta in annotation.__metadata__:
            if isinstance(meta, msgspec.Meta):
                try:
                    msgspec.convert(value, Annotated[type(value), meta])
                except msgspec.ValidationError as error:
                    raise TypeError(f"{where} is not valid: {error}") from None
    return value


def _array(value: Any, cls: type, args: tuple[Any, ...], where: str) -> Any:
    import numpy

    if cls is not numpy.ndarray:
        if isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
            return _tensors.tensor_over(numpy.asarray(value))
    elif library_name(type(value)) == "torch.Tensor":
        value = value.detach().numpy()
    elif isinstance(value, numpy.ndarray):
        value = numpy.asarray(value)
    if not isinstance(value, cls):
        raise _mismatch(value, cls, where)
    dtype = getattr(value, "dtype", None)
    for scalar in get_args(args[1]) if len(args) == 2 else ():
        if scalar is not Any and isinstance(scalar, type) and not numpy.issubdtype(dtype, scalar):
            raise TypeError(f"{where} is an array of {dtype}, not of {scalar.__name__}")
    return value


def _collection(value: Any, cls: type, args: tuple[Any, ...], where: str, bound: Bindings) -> Any:
    if not isinstance(value, cls) and not (cls in _COLLECTIONS and type(value) in (list, tuple)):
        raise _mismatch(value, cls, where)
    kind = cls if cls in _COLLECTIONS else type(value)
    if not args:
        return kind(value)
    if cls is not tuple or args[-1] is ...:
        if args[0] in (bool, int, float, str) and {*map(type, value)} <= {args[0]}:
            return kind(value)
        args = args[:1] * len(value)
    elif len(args) != len(value):
        raise TypeError(f"{where} has {len(value)} items, not {len(args)}")
    pairs = enumerate(zip(value, args, strict=True))
    return kind([_convert(item, arg, f"{where}[{i}]", bound) for i, (item, arg) in pairs])


def _mapping(value: Any, cls: type, args: tuple[Any, ...], where: str, bound: Bindings) -> Any:
    fields = value if isinstance(value, dict) else _classes.fields_of(value)
    if fields is None:
        raise _mismatch(value, cls, where)
    keys, items = args or (Any, Any)
    converted = {
        _convert(key, keys, f"a key of {where}", bound): _convert(
            item, items, f"{where}[{key!r}]", bound
        )
        for key, item in fields.items()
    }
    return OrderedDict(converted) if OrderedDict in (cls, type(value)) else converted


def _typed_dict(value: Any, cls: Any, where: str, bound: Bindings) -> Any:
    fields, hints = _mapping(value, dict, (), where, bound), annotations_of(cls)
    if missing := sorted(cls.__required_keys__ - fields.keys()):
        raise TypeError(f"{where} lacks {missing[0]!r}, which {cls.__qualname__} needs")
    return {
        key: _convert(item, hints.get(key, Any), f"{where}[{key!r}]", bound)
        for key, item in fields.items()
    }


def _is_meant(name: str, cls: type) -> bool:
    own = _classes.remember(cls)
    return _classes.is_same_class(name, own) or _classes.are_script_twins(name, own)


def _member(value: Any, cls: type[Enum], where: str) -> Enum:
    if isinstance(value, cls):
        return value
    form = (value.name, value.data) if type(value) is Opaque else getattr(value, "wire_form", None)
    if isinstance(value, Enum):
        form = ENUM + _classes.name_of(type(value)), {"name": value.name, "value": value.value}
    if form is None:
        with suppress(ValueError):
            return cls(value)
    elif form[0].startswith(ENUM) and _is_meant(form[0].removeprefix(ENUM), cls):
        if (member := _classes.member_of(cls, form[1])) is not None:
            return member
        raise TypeError(f"{where} is {form[1]['name']}, which {cls.__qualname__} lacks")
    raise _mismatch(value, cls, where)


def _record(value: Any, form: Form, args: tuple[Any, ...], where: str, bound: Bindings) -> Any:
    cls = form.cls
    bound = _bind(getattr(cls, "__parameters__", ()), args, bound)
    if type(value) in (list, tuple) and issubclass(cls, tuple) and len(value) <= len(form.names):
        value = dict(zip(form.names, value, strict=False))
    if type(value) is dict:
        return _from_dict(value, form, where, bound)
    if own := form_of(type(value)):  # type: ignore[arg-type]
        if isinstance(value, cls):  # Perhaps of a subclass, which it stays.
            fields = own.fields(value)
            checked = _checked(fields, own, where, bound)
            if all(checked[name] is item for name, item in fields.items()):
                return value
            return own.restore(checked, own.state(value))
        state = {_classes.STATE: own.state(value)}
        value = Record(_classes.name_of(type(value)), own.fields(value) | state)
    if not isinstance(value, Record) or not _is_meant(value.name, cls):
        raise _mismatch(value, cls, where)
    is_twin = not _classes.is_same_class(value.name, _classes.name_of(cls))
    if is_twin and not form.fits(value):
        raise _mismatch(value, cls, where)
    known = {name: item for name, item in value.items() if form.is_open or name in form.names}
    fields = _completed(_checked(known, form, where, bound), form, where)
    return _built(lambda: form.restore(fields, value.state), cls, where)


def _from_dict(value: dict[Any, Any], form: Form, where: str, bound: Bindings) -> Any:
    if not isinstance(form, PydanticForm):  # A model checks a dict by itself.
        if unknown := [name for name in value if name not in form.names]:
            raise TypeError(f"{where} has {unknown[0]!r}, which {form.cls.__qualname__} lacks")
        value = _completed(_checked(value, form, where, bound), form, where)
    return _built(lambda: form.construct(value), form.cls, where)


def _built(build: abc.Callable[[], Any], cls: type, where: str) -> Any:
    try:
        return build()
    except (TypeError, ValueError) as error:
        raise TypeError(f"{where} is not a valid {cls.__qualname__}: {error}") from error


def _checked(fields: dict[str, Any], form: Form, where: str, bound: Bindings) -> dict[str, Any]:
    hints = annotations_of(form.cls)
    for base in getattr(form.cls, "__orig_bases__", ()):  # As in `class Counts(Box[int])`.
        variables = getattr(get_origin(base), "__parameters__", ())
        bound = _bind(variables, get_args(base), bound) | bound
    return {
        name: item
        if item is None and name in form.defaults and form.defaults[name]() is None
        else _convert(item, hints.get(name, Any), f"{where}.{name}", bound)
        for name, item in fields.items()
    }


def _completed(fields: dict[str, Any], form: Form, where: str) -> dict[str, Any]:
    for name in form.names:
        if name not in fields and name in form.defaults:
            fields[name] = form.defaults[name]()
        elif name not in fields and name not in form.optional | getattr(form, "defaulted", set()):
            raise TypeError(f"{where} lacks {name!r}, which {form.cls.__qualname__} needs")
    return fields


@cache
def annotations_of(cls: Any) -> dict[str, Any]:
    """One that names what the module has not imported at run time is Any."""
    if isinstance(form_of(cls), PydanticForm):
        return {name: field.annotation for name, field in cls.model_fields.items()}
    hints: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        scope = getattr(sys.modules.get(base.__module__), "__dict__", {})
        local = {variable.__name__: variable for variable in getattr(base, "__parameters__", ())}
        local |= {name: item for name, item in vars(base).items() if isinstance(item, type)}
        for name, hint in getattr(base, "__annotations__", {}).items():
            holder = types.SimpleNamespace(__annotations__={name: hint})
            try:
                hints |= typing.get_type_hints(holder, scope, local | {base.__name__: base}, True)
            except (NameError, AttributeError, TypeError):
                hints[name] = Any
    return hints


def exact_types(cls: type, names: tuple[str, ...]) -> tuple[Any, ...]:
    """For each field, types whose instances need no more checking. `object` stands for all."""

    def of(hint: Any) -> tuple[Any, ...]:
        if get_origin(hint) in (Union, types.UnionType):
            return tuple(kind for option in get_args(hint) for kind in of(option))
        if hint is Any:
            return (object,)
        return (hint,) if isinstance(hint, type) and not form_of(hint) else ()

    return tuple(of(annotations_of(cls).get(name, Any)) for name in names)
