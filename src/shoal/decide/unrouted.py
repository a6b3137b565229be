"""Telling a mistake in `by` from a log in which only some lines have the field."""

import ast
from collections.abc import Callable
from difflib import get_close_matches

from shoal.board import to_json
from shoal.decide.compiled import CompiledRule
from shoal.decide.saved_state import VOLATILE, SavedState

UNROUTED = "unrouted"  # the kind of entry that holds a rule's warning
_MANY_WRITES = 100
_FEW_WRITES = 5
_LONG_SECONDS = 60.0
_FIELDS = 20  # that are compared and listed


def unrouted_entry(rule: str) -> str:
    return f"{VOLATILE}{UNROUTED} {rule}"


class UnroutedWrites:
    """The writes of a rule's key, for as long as none has ever had a value of `by`.

    `shoal why` tells of them from the first. They are reported once in each process: when they
    are many or go on, or at once if a write has a field that is spelled almost like the one wanted.
    """

    def __init__(
        self,
        compiled: CompiledRule,
        saved: SavedState,
        on_error: Callable[[str, str], None],
        are_taken: bool,
    ) -> None:
        assert compiled.by
        self._rule, self._saved, self._on_error = compiled.rule, saved, on_error
        self._are_taken = are_taken  # by one instance
        self._entry, self._routed_entry = (
            unrouted_entry(self._rule.name),
            f"routed {self._rule.name}",
        )
        self._wanted = [
            node.slice.value
            for node in ast.walk(compiled.by.tree)
            if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant)
            if isinstance(node.slice.value, str)
        ]
        self.is_over = saved.load(self._routed_entry) == self._rule.by
        self._count, self._since, self._is_reported = 0, 0.0, False
        if (kept := saved.load(self._entry)) and kept[0] == self._rule.by:
            _, self._count, self._since, _ = kept
        elif kept:
            saved.delete(self._entry)

    def end(self) -> None:
        """A write has had a value, so `by` is sound."""
        self.is_over = True
        self._saved.put(self._routed_entry, lambda: self._rule.by)
        if self._count:
            self._saved.delete(self._entry)

    def add(self, value: object, now: float) -> None:
        self._count, self._since = self._count + 1, self._since if self._count else now
        self._saved.put(
            self._entry, lambda: [self._rule.by, self._count, self._since, self._warning(value)]
        )
        if self._is_reported:
            return
        enough = _FEW_WRITES if now - self._since >= _LONG_SECONDS else _MANY_WRITES
        if self._count >= enough or self._meant(_fields_of(value)):
            self._is_reported = True
            self._on_error(self._rule.name, self._warning(value))

    def _meant(self, fields: list[str]) -> str | None:
        lacking = (name for name in self._wanted if name not in fields)
        near = (each for name in lacking for each in get_close_matches(name, fields, cutoff=0.8))
        return next(near, None)

    def _warning(self, value: object) -> str:
        fate = "lumped together" if self._are_taken else "passed over"
        why = f"no write has had a value of {self._rule.by}, so the rule has {fate} all"
        why += f" of them, {self._count:,} so far"
        if meant := self._meant(fields := _fields_of(value)):
            return f'{why}; did you mean "{meant}"?'
        return why + f"; the latest has the fields {', '.join(fields)}" * bool(fields)


def _fields_of(value: object) -> list[str]:
    table = value if isinstance(value, dict | str) else to_json(value, 1)
    return [str(name)[:60] for name in list(table)[:_FIELDS]] if isinstance(table, dict) else []
