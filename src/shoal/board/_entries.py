"""What a read and a watch return."""

from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, Self

from shoal.board._core import NumberedTuple, use_tuple_types
from shoal.board._values import V


class _Committed(NumberedTuple):
    """`commit` is no item of the tuple, so it takes no part in unpacking or comparing.

    It is equal for the writes of one commit, and higher for each later commit in the board's
    epoch. It is 0 where it is not known.
    """

    __slots__ = ()

    def with_commit(self, commit: int) -> Self:
        """Set `commit`, and return this same object."""
        self.commit = commit
        return self

    if not TYPE_CHECKING:

        def _replace(self, **fields):
            return super()._replace(**fields).with_commit(self.commit)

        def __reduce__(self):
            return type(self), tuple(self), self.commit

        __setstate__ = with_commit


class _EntryFields(NamedTuple, Generic[V]):
    key: str
    value: V
    version: int
    time: float


class Entry(_Committed, _EntryFields[V]):
    """One version of a key. Sort by its `commit` to merge the histories of several keys."""

    __slots__ = ()


class _ChangeFields(NamedTuple):
    key: str
    value: Any
    version: int
    time: float
    kind: Literal["set", "delete", "expire"]
    missed: int


class Change(_Committed, _ChangeFields):
    """`missed` counts the key's writes that the watcher skipped just before this one."""

    __slots__ = ()


use_tuple_types(Entry, Change)
