"""The keys in which the rules keep whatever must outlive their process."""

from collections.abc import Iterable
from functools import lru_cache
from hashlib import blake2b
from typing import Any

import msgspec

from shoal.board import MAX_KEY_BYTES, Board
from shoal.decide import saved_state
from shoal.errors import ShoalError
from shoald.process.steady_clock import MACHINE_TIME, SteadyClock, TimeSource

DECISIONS = "shoal.decisions"  # one record a write
HEARTBEAT = "shoal.heartbeat"
AGENT = "shoal.mcp."  # + action: each write is a run that an agent asks for
AGENT_RULE = "mcp/"  # + action: the rule that decides on those

OWN = "shoal.decide."
FORMAT = OWN + "format"
POLICY = OWN + "policy"  # what the running rules are, for `shoal why`
INBOX = OWN + "inbox"  # feedback, mutes, acknowledgements, approvals, and failures for good
STEADY_CLOCK = OWN + "clock"  # the state of the clock that the rules measure by
READ = OWN + "read"  # the latest commit in which the rules have seen a key end
RESTORED = OWN + "restored"  # {key: [version, when it was really written]}, after a reboot
CURSOR = OWN + "cursor."  # + key: the last version of it that the rules have finished with
STATE = OWN + "state."  # + kind.digest: [name, value], one entry of the engine's state
OUTBOX = OWN + "outbox."  # + number: a decision that is not yet both published and submitted
QUESTION = OWN + "question."  # + id
TAKEN = OWN + "taken."  # + id: the call was begun
ANSWER = OWN + "answer."  # + id

PUBLISHED = OWN + "published"  # the number of the last outbox entry that is in DECISIONS

# Counts of commits. All that was decided while QUEUED read n is on disk once ON_DISK >= n.
QUEUED = OWN + "queued"
ON_DISK = OWN + "relayed"

HISTORY = 4096


def _digest(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=12).hexdigest()


@lru_cache(maxsize=4096)
def cursor_key(key: str) -> str:
    name = CURSOR + key
    return name if len(name.encode()) <= MAX_KEY_BYTES else CURSOR + _digest(key)


@lru_cache(maxsize=4096)
def state_key(name: str) -> str:
    """The key shows the first word of the entry's name, by which `read_state` finds one kind."""
    return f"{STATE}{name.split(maxsplit=1)[0].lstrip('~')}.{_digest(name)}"


class PendingWrites:
    """The writes that have been made so far to some keys that the rules follow."""

    def __init__(self, board: Board, keys: Iterable[str]) -> None:
        self._board = board
        self._versions = {key: board.version(key) for key in keys}
        self._queued: int | None = None  # the rules' count of commits, once they have read those

    def are_settled(self) -> bool:
        """Whether the rules have read them, and what they decided is on disk."""
        board = self._board
        if not any(self._versions.values()):
            return True
        if self._queued is None:
            if any(board.get(cursor_key(key), 0) < at for key, at in self._versions.items()):
                return False
            self._queued = board.get(QUEUED, 0)
        return bool(board.get(ON_DISK, 0) >= self._queued)


def has_state(board: Board) -> bool:
    """Whether rules have run on this board. Refuses what a later release wrote."""
    if (found := board.get(FORMAT, 0)) > saved_state.FORMAT:
        raise ShoalError(
            f'the rules\' state on "{board.name}" has format {found}, of a newer Shoal'
        )
    return bool(found)


def steady_clock(
    board: Board, saved: dict[str, Any], source: TimeSource = MACHINE_TIME
) -> SteadyClock:
    """The clock of the engine that has that state."""
    skew = saved_state.skew_at_start(saved, source.time())
    clock = SteadyClock(source, board.get(STEADY_CLOCK), skew)
    clock.resume(saved_state.latest_time(saved))
    return clock


def read_state(board: Board, kind: str = "*") -> dict[str, Any]:
    return dict(filter(None, map(board.get, board.keys(f"{STATE}{kind}.*"))))


def rule_names(board: Board) -> set[str]:
    """Of the rules that run, or last ran, on the board."""
    policy = board.get(POLICY)
    return {rule["name"] for rule in msgspec.json.decode(policy[0])["rules"]} if policy else set()


def request_id(record: dict[str, Any]) -> str:
    """For a decision on a write of {"id": ..., "message": ...} to one of Shoal's keys, that id."""
    return str(record["inputs"].get(record["trace"]["key"], {}).get("id"))
