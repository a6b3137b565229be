"""When a slot should give up its role for another. A slot's role is its last task's affinity.

A switch costs the task that it is made for, and costs again when the old role wants its slot back.
So a task is held for the slots that are already in its role, unless its queue would take them long,
and the slots that their own roles need least are the first to go.

A role's backlog is the seconds that its slots would take over its waiting tasks. The constants were
tuned on other seeds than those that bench/placement_shifting.py reports.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

SHORTEST_HOLD_SECONDS = 0.005  # for an idle slot of the role to claim the task first

# These are in switches, so that they fit tasks of milliseconds and of minutes alike.
LONGEST_HOLD = 2.2
_BACKLOG_TO_JOIN = 0.25  # that draws a slot which nothing else needs
_BACKLOG_PER_NEED = 8.0
_HOLD_PER_NEED = 0.06  # of several slots that would go, it lets the least needed go first
_LOOK_AHEAD = 1.5

_BACKLOG_PER_SECOND_WAITED = 0.2
_LARGE_ROLE_SLOTS = 33  # it draws a slot at half the backlog, which delays more tasks there
# A role with no slots counts as having this much of one.
_EMPTY_FOR_BACKLOG = 0.1
_EMPTY_FOR_SHARE = 0.3


class Role(NamedTuple):
    slots: int  # busy or idle
    seconds: float  # that a task takes on a warm slot
    rate: float  # tasks a second
    need: float  # the chance that all its idle slots are soon wanted


@dataclass(frozen=True)
class Roles:
    """What the swarm last told the workers of the roles that have slots."""

    switch: float | None = None  # the seconds that one costs. With None, no task is held.
    seconds: float = 0.0  # that a task of any other role is expected to take
    by_affinity: Mapping[str, Role] = field(default_factory=dict)

    def pack(self) -> list[Any]:
        rows = [[affinity, *role] for affinity, role in self.by_affinity.items()]
        return [self.switch, self.seconds, rows]

    @classmethod
    def unpack(cls, packed: list[Any]) -> Self:
        switch, seconds, rows = packed
        return cls(switch, seconds, {affinity: Role(*role) for affinity, *role in rows})

    def need(self, affinity: str | None) -> float:
        role = None if affinity is None else self.by_affinity.get(affinity)
        return role.need if role else 0.0

    def hold(self, affinity: str, waiting: int, need: float) -> float:
        """How long the first of `waiting` tasks is kept from an outside slot of that `need`."""
        if (switch := self.switch) is None:
            return 0.0
        role = self.by_affinity.get(affinity)
        slots, seconds = (role.slots, role.seconds) if role else (0, self.seconds)
        backlog = waiting * seconds / (slots + _EMPTY_FOR_BACKLOG)
        enough = switch * (_BACKLOG_TO_JOIN + _BACKLOG_PER_NEED * need)
        lacking = enough / (1 + slots / _LARGE_ROLE_SLOTS) - backlog
        hold = max(lacking / _BACKLOG_PER_SECOND_WAITED, switch * _HOLD_PER_NEED * need)
        return max(min(hold, switch * LONGEST_HOLD), SHORTEST_HOLD_SECONDS)

    def share(self, affinity: str, waiting: int) -> float:
        """The role's tasks, waiting and soon to come, for each slot. One task alone gives 1."""
        role = self.by_affinity.get(affinity)
        if role is None:
            return waiting
        coming = role.rate * (self.switch or 0.0) * _LOOK_AHEAD
        return (waiting + coming) / (1 + role.slots / _EMPTY_FOR_SHARE)
