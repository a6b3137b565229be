"""Putting a watch's changes in the order of their commits, with no commit in part.

A watch keeps only each key's changes in order. One that has fallen behind goes through its keys one
by one, and a commit that lands during a look may be seen in part, or after a later one. But a look
does find all that was committed before it began. So once a second look has shown no more of a
commit, that commit is whole, and all that came before it is in hand.
"""

from collections.abc import Iterator
from itertools import pairwise
from operator import attrgetter

from shoal.board import Change

_TRANSACTION = attrgetter("commit", "time")  # equal for the changes of one


def in_order(changes: list[Change]) -> list[Change]:
    """By commit number. If one lacks that, as the first release's writes do, they go by time.

    Either way, each key's changes keep their order.
    """
    if all(change.commit > 0 for change in changes):
        return sorted(changes, key=attrgetter("commit"))
    latest: dict[str, tuple[float, int]] = {}

    def place(change: Change) -> tuple[float, int]:
        own = change.time, change.commit
        latest[change.key] = max(own, latest.get(change.key, own))
        return latest[change.key]

    return sorted(changes, key=place)


def settled(changes: list[Change], newest: int) -> tuple[list[Change], list[Change]]:
    """Those that can be applied, and those that must wait for another look, each in order.

    The last `newest` of `changes` are what the latest look found.
    """
    in_doubt = set(map(_TRANSACTION, changes[len(changes) - newest :]))
    commits = [change.commit for change in changes if change.commit]
    # The end of a key whose room has been reused has no commit, and comes where its last write was.
    is_early = any(not one.commit and one.time > other.time for one, other in pairwise(changes))
    if is_early or commits != sorted(commits):
        changes = in_order(changes)
    if not newest:
        return changes, []
    end = next(index for index, each in enumerate(changes) if _TRANSACTION(each) in in_doubt)
    return changes[:end], changes[end:]


def slices(changes: list[Change], size: int) -> Iterator[list[Change]]:
    """A slice runs past `size` rather than split a transaction."""
    end = 0
    while (start := end) < len(changes):
        end += size
        while end < len(changes) and _TRANSACTION(changes[end]) == _TRANSACTION(changes[end - 1]):
            end += 1
        yield changes[start:end]
