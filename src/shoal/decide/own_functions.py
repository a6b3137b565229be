"""A user's own rule functions: further rows of the table, for one pipeline alone.

An expression may call those that are `available` while it is parsed, and it keeps them afterwards.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from shoal.decide._operators import known
from shoal.decide.functions import FUNCTIONS, Arg, Function
from shoal.decide.policy import Signature
from shoal.decide.scope import UNKNOWN
from shoal.time_limit import call_blocking

_rows: ContextVar[Mapping[str, Function]] = ContextVar("rows", default=MappingProxyType({}))


def is_built_in(name: str) -> bool:
    return name in FUNCTIONS or name == "key"


def rows() -> Mapping[str, Function]:
    return _rows.get()


@contextmanager
def available(
    signatures: Mapping[str, Signature], find: Callable[[str], Callable[..., Any]]
) -> Iterator[None]:
    """`find` is given a signature's `call` only when it is first run: parsing needs no code."""
    token = _rows.set({name: _row(each, find) for name, each in signatures.items()})
    try:
        yield
    finally:
        _rows.reset(token)


def _row(signature: Signature, find: Callable[[str], Callable[..., Any]]) -> Function:
    function: Callable[..., Any] | None = None

    def code(*values: Any) -> Any:
        nonlocal function
        if function is None:
            function = find(signature.call)
        try:
            result = call_blocking(function, *values)
        except SystemExit as error:  # which would end every rule
            raise RuntimeError(f"{signature.call} called sys.exit({error.code!r})") from None
        return UNKNOWN if result is None else known(result)

    return Function(
        signature.example,
        (Arg.VALUE,) * signature.required,
        code,
        is_condition=signature.is_condition,
        optional=signature.optional,
    )
