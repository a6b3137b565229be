"""The one seam between the plain queue and the policies of `fleet`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from shoal.board import Transaction
from shoal.tasks.dispatch import Dispatch
from shoal.tasks.record import TaskRecord
from shoal.tasks.worker_info import WorkerInfo

if TYPE_CHECKING:
    from shoal.tasks._lease import Lease


class Deferred(Exception):
    """Raised by `reserve`: the task stays ready, and `pick` will pass over it for now."""


class Scheduler(Protocol):
    """Decides which ready task a worker gets. Every call is made under the claimer's lock.

    The view calls `reset`, `changed` and `route`, and keeps `dispatch` told of the ready tasks.
    A claim calls `pick`, `reserve` and `started`, or `retry_in` if it got nothing.
    """

    dispatch: Dispatch
    # From this time on no rule bears on a claim, so `route`, `pick` and `reserve` may be skipped
    # for a worker that is within its quota. Infinite while there is a rule.
    unrestricted_from: float
    counts_running: bool  # If not, `started` may then be skipped too.

    def reset(self) -> Sequence[str]:
        """The view is being read afresh. Returns the patterns of other keys for it to follow."""

    def changed(self, key: str, value: Any) -> bool:
        """One of those keys has changed. True if every task must be routed again."""

    def route(self, record: TaskRecord) -> None:
        """A task that is not running has entered the view. This may alter the view's copy."""

    def pick(
        self, worker: WorkerInfo, kinds: Sequence[str], ready: int, now: float
    ) -> TaskRecord | None:
        """The next of the `ready` tasks for a worker that asks for `kinds`."""

    def reserve(self, tx: Transaction, record: TaskRecord, now: float) -> None:
        """Take part in the claim's transaction. It may raise Deferred."""

    def started(self, worker: WorkerInfo, lease: "Lease") -> None:
        """The claim has succeeded."""

    def retry_in(self, ready: int, now: float) -> float:
        """The seconds after which `pick` may answer differently, though nothing was written."""
