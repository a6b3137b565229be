"""What is kept of the reason that an attempt failed."""

from traceback import format_exception
from typing import NamedTuple

from shoal.tasks.task import Permanent

LONGEST_REASON = 2000
LONGEST_TRACEBACK = 8000
SHORT = 200


class DeclaredPermanent(Permanent):
    """Stands for an exception of a class that a function has named in `permanent`."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(describe(error))
        self.error = error


class Failure(NamedTuple):
    reason: str
    exception: str | None = None  # the name of its type, with the module unless it is built in
    traceback: str | None = None
    permanent: bool = False  # the task itself is at fault, so running it afresh would not help

    @staticmethod
    def of(error: object) -> "Failure":
        if isinstance(error, Failure):
            return error
        if isinstance(error, DeclaredPermanent):
            return Failure.of(error.error)
        if not isinstance(error, BaseException):
            return Failure(str(error))
        kind = type(error)
        name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
        return Failure(_message(error) or name, name, "".join(format_exception(error)))

    def storable(self) -> "Failure":
        """Within the limits, and valid UTF-8. A long traceback loses its middle."""
        reason, exception, traceback, permanent = self
        if traceback and len(traceback) > LONGEST_TRACEBACK:
            half = LONGEST_TRACEBACK // 2
            traceback = f"{traceback[:half]}\n...\n{traceback[-half:]}"
        return Failure(
            _utf8(reason[:LONGEST_REASON]),
            exception and _utf8(exception[:SHORT]),
            traceback and _utf8(traceback),
            permanent,
        )

    def shortened(self) -> "Failure":
        """For a board that has room for no more."""
        return Failure(self.reason[:SHORT], self.exception, None, self.permanent)


def describe(error: BaseException) -> str:
    if isinstance(error, Permanent) and _message(error):
        return _message(error)
    return f"{type(error).__name__}: {_message(error)}".removesuffix(": ")


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:  # a handler's faulty exception must not take its worker down
        return ""


def _utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
