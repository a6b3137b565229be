"""What the names in an expression stand for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MethodType
from typing import Any, Final

from shoal.errors import ShoalError

Thunk = Callable[[], Any]

IT: Final = "it"
IT_KEY: Final = "it_key"
NO_VALUE = "(none)"  # `it_key` for writes with no value of `by`, which have nothing in common
TIME_OF_DAY: Final = "time_of_day"
IDLE_MINUTES: Final = "idle_minutes"
INTERACTION: Final = "user.interaction"


class ExpressionError(ShoalError, ValueError):
    """An expression or a template cannot be used as it is written."""


class _Unknown:
    """The third truth value, and the value of an absent key."""

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "unknown"


UNKNOWN: Final[Any] = _Unknown()


@dataclass(frozen=True, slots=True)
class StatefulCall:
    """A call of a function that has a state, such as `avg_over(cpu, "5m")`."""

    state: type[Any]  # a `FunctionState`
    text: str = ""  # of the argument that it follows
    keys: frozenset[str] = frozenset()  # what that argument reads
    bind: Callable[["Scope"], Thunk] = lambda _: lambda: UNKNOWN  # compiles that argument
    is_condition: bool = False  # that argument is true or false, and not a quantity
    span: float = 1  # seconds; it is part of the saved state's name, even with no window

    @property
    def identity(self) -> tuple[str, str, float]:
        """Equal for the calls that share a state."""
        return self.state.saved_as(self), self.text, self.span


class Scope:
    """Names as the entries of a mapping. A rule instance is a scope that also keeps states."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self._values = values

    def read(self, name: str) -> Thunk:
        return lambda: self._values.get(name, UNKNOWN)

    def is_lost(self, name: str) -> bool:
        """Whether it is not even known if the key exists."""
        return False

    def state_of(self, call: StatefulCall) -> object | None:
        """With None, the call's value is unknown."""
        return None

    def bind_state(self, call: StatefulCall, code: Callable[..., Any]) -> Callable[..., Any]:
        """`code`, which is a method of the call's state, tied to that state."""
        state = self.state_of(call)
        return MethodType(code, state) if state else lambda *_: UNKNOWN
