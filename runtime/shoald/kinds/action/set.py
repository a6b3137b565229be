"""`set`: write a key of the board."""

from typing import Any

from shoal.tasks import Permanent
from shoald.fields import ConfigError, Period
from shoald.kinds.action._base import Action, ActionInput, Invocation, KeyWrite


class SetAction(Action, frozen=True, kw_only=True, tag="set"):
    """Writes a key of the board."""

    key: str
    """A template that begins with fixed text, other than `shoal.`."""
    value: Any = "{message}"
    """The value, which is a template if it is a string.

    One that is a lone `{expression}` keeps its type.
    """
    ttl: Period | None = None
    """The key expires after this long. Default: never."""

    def check(self) -> None:
        if self.key.startswith(("{", "shoal.")) or not self.key:
            why = 'must begin with fixed text, as in "alarm.{it_key}", and not with "shoal."'
            raise ConfigError("key", why)

    def templates(self) -> dict[str, str]:
        return {"key": self.key} | ({"value": self.value} if isinstance(self.value, str) else {})

    def writes(self, given: ActionInput, now: float) -> list[KeyWrite]:
        return [self._write(given), *super().writes(given, now)]

    def describe(self, given: ActionInput) -> str:
        key, value, _ = self._write(given)
        return f"set {key} to {value!r}"

    def perform(self, run: Invocation) -> dict[str, object]:
        key, value, ttl = self._write(run)
        try:
            return {"key": key, "version": run.context.board.set(key, value, ttl=ttl)}
        except (ValueError, TypeError) as error:
            raise Permanent(str(error)) from None

    def _write(self, given: ActionInput) -> KeyWrite:
        key = given.fill(self.key)
        if key.startswith("shoal."):
            raise Permanent(f"the key would be {key!r}, but shoal.* is Shoal's own")
        value = given.fill(self.value, typed=True) if isinstance(self.value, str) else self.value
        return KeyWrite(key, value, self.ttl)
