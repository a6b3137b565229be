"""The errors that every part of Shoal shares. Each message names the cause and the remedy."""


class ShoalError(Exception):
    """The base of every error that Shoal raises on purpose."""


class Conflict(ShoalError):
    """Something that a transaction read has changed."""


class BoardFull(ShoalError):
    """There is no room for the write, and nothing was changed."""


class BusFull(BoardFull):
    """The bus, or a function's kind, has `max_tasks` unfinished tasks. The board may have room."""


class BoardClosed(ShoalError):
    """The handle was used after `close`."""


class BoardNotFound(ShoalError):
    """No board has that name."""


class StreamEnded(ShoalError):
    """The stream takes, or has, no more items: it was ended or removed."""


class ContractError(ShoalError):
    """The write breaks what `declare` said of the key."""


class Deadlock(ShoalError, RuntimeError):
    """The thread asked for a lock that its own lock keeps from it."""


class Refused(ShoalError, ValueError):
    """A file, a segment or a setting cannot be used as it is."""
