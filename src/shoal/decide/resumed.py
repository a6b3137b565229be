"""While the daemon is stopped its captures write nothing, which says nothing of their sources."""

from math import inf
from typing import NamedTuple

from shoal.decide.instance import RuleInstance

CATCH_UP_SECONDS = 5.0


class CapturesResumed(NamedTuple):
    time: float  # at which the daemon started
    names: frozenset[str]

    def doubts_until(self, instance: RuleInstance) -> float:
        """For a firing that time alone began before the start, as by the `age` of a captured key.

        If the capture's first writes clear it, nobody need hear of it.
        """
        firing = instance.firing
        if not firing or firing.since >= self.time or instance.is_each:
            return -inf
        read = *instance.compiled.when.keys, *instance.compiled.routed, instance.key or ""
        is_captured = any(key.partition(".")[0] in self.names for key in read)
        is_told = firing.last or firing.waiting or firing.parts
        return self.time + CATCH_UP_SECONDS if is_captured and not is_told else -inf
