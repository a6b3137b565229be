"""The board on a Redis or Valkey server. `RedisBoard` says how it differs.

Each operation is one call of a server-side function, which checks everything before it writes,
since Redis does not roll back. All of a board's keys share one Cluster slot, and store.lua
describes them. Each release loads its functions under its own name, so two can share a server.
"""

from typing import TYPE_CHECKING

from shoal.extras import needs_extra

if TYPE_CHECKING:
    from shoal.board.redis._board import RedisBoard, examine
    from shoal.board.redis._mail import RequestReader as RequestReader

__all__ = ["RedisBoard", "examine"]


def __getattr__(name: str) -> object:
    """redis-py is loaded on first use, so that `url` can be imported without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_extra("redis"):
        from shoal.board.redis import _board
    return getattr(_board, name)
