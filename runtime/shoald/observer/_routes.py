"""What a route is made of. Its `answer` is a plain blocking function: _server.py gives it a thread.

The docstring of an `answer` is its description in the OpenAPI document.
"""

from collections.abc import Callable
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

from shoal.errors import ShoalError

Limit = Annotated[int, Meta(ge=1, le=1000)]
Natural = Annotated[int, Meta(ge=0, lt=1 << 62)]
Offset = Annotated[int, Meta(ge=0, le=100_000)]
Seconds = Annotated[float, Meta(gt=0)]
Text = Annotated[str, Meta(min_length=1, max_length=200)]


class NotFound(ShoalError):
    pass


class Forbidden(ShoalError):
    pass


class Reply(NamedTuple):
    """An answer that is not simply JSON with status 200."""

    body: bytes
    content_type: str
    status: int = 200
    warnings: tuple[str, ...] = ()


class Fields(msgspec.Struct, forbid_unknown_fields=True):
    """What a request gives: the query of a GET, or the JSON body of a write."""


class Route(NamedTuple):
    """`answer` is called with each part of the path in braces, then with `fields` if it has any.

    Give each part a pattern: aiohttp's default refuses braces, which a user's id may have.
    """

    method: str
    path: str
    answer: Callable[..., object]
    fields: type[Fields] | None = None
    is_slow: bool = False  # it searches, or asks a hive, and so must not delay other reads
    content_type: str = "application/json"
