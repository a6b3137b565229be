"""The board in shared memory."""

import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from shoal.board import segment
from shoal.board._base import Board
from shoal.board._contracts import Contract, with_contract
from shoal.board._core import Follower, Handle, adopt_methods, residents
from shoal.board._durations import Seconds, seconds_in
from shoal.board._entries import Change
from shoal.board._watch import Source
from shoal.errors import Refused

if TYPE_CHECKING:
    from shoal.board._waker import KeyVersion, Waker


@adopt_methods
class Blackboard(Handle, Board):
    """Attaches to the board of that name, or creates it. No server takes part.

    These shape a new board. Asking one that exists for more room than it has is an error.

        size         a ceiling, tables included, of 1 GiB by default; memory is taken as needed
        max_keys     65,536, or size / 2048 if that is less; each key takes 512 bytes
        mode, group  who may open it; to share it between users, mode=0o660 and group="shoal"
        preallocate  reserve all of `size` now, so that a full tmpfs cannot refuse a write later

    With `create=False`, a missing board raises BoardNotFound. `timeout` bounds how long this
    handle's writes and locks wait for another process. Readers and writers that wait for a lock
    take turns, so neither kind starves. A handle is a context manager, and an empty board is true.
    """

    def __init__(
        self,
        name: str,
        *,
        size: int | str | None = None,
        max_keys: int | None = None,
        create: bool = True,
        mode: int = 0o600,
        group: str | int | None = None,
        preallocate: bool = False,
        timeout: Seconds | None = 10.0,
    ) -> None:
        size, timeout = segment.bytes_in(size), seconds_in(timeout)
        request = segment.Request(size, max_keys, mode, group, preallocate)
        attachment, self.created = segment.attach(name, request, create)
        Handle.__init__(self, attachment, timeout)
        Board.__init__(self)
        self.name = name
        self.epoch = f"{attachment.epoch:016x}"
        self._timeout = timeout
        self._waker: Waker | None = None

    @staticmethod
    def from_config(config: Mapping[str, Any]) -> Board:
        """Open the board that a mapping describes: its `backend`, and that one's arguments."""
        arguments = dict(config)
        backend = arguments.pop("backend", "shared_memory")
        if backend not in ("shared_memory", "redis"):
            raise Refused(f'there is no backend {backend!r}: use "shared_memory" or "redis"')
        try:
            if backend == "redis":
                from shoal.board.redis import RedisBoard

                return RedisBoard(**arguments)
            return Blackboard(**arguments)
        except TypeError as error:
            raise Refused(f"the {backend} backend: {str(error).split('() ')[-1]}") from None

    remove = staticmethod(segment.remove)
    names = staticmethod(segment.names)
    path = staticmethod(segment.path_of)

    @property
    def removed(self) -> bool:
        """Whether the board has been unlinked, so that no new process can find it."""
        return segment.is_removed(self._attachment)

    def close(self) -> None:
        super().close()
        self._detach()
        segment.leave_removed_boards()

    def __reduce__(self) -> tuple[Callable[[str], "Blackboard"], tuple[str]]:
        return partial(Blackboard, create=False, timeout=self._timeout), (self.name,)

    def __repr__(self) -> str:
        return f"Blackboard({self.name!r})"

    def _contracts(self) -> list[Contract]:
        return [Contract(*fields) for fields in self._attachment.read_contracts()[0]]

    def _declare(self, contract: Contract, exclusive: bool) -> None:
        attachment = self._attachment
        me = attachment.identity()
        if exclusive:
            contract = contract._replace(owner=me)
            residents.add(attachment)
        while True:
            stored, version = attachment.read_contracts()
            old = [Contract(*fields) for fields in stored]
            new = with_contract(old, contract, me, attachment.pid_if_alive)
            if new == old or self._write_contracts([list(fields) for fields in new], version):
                return

    def _follow(
        self,
        patterns: Sequence[str],
        changes: deque[Change],
        current: bool,
        latest: bool,
        after: dict[str, int],
    ) -> Source:
        return Follower(self, patterns, changes, current, latest, after)

    async def _await_write(self, key: str, version: int, timeout: float) -> None:
        from shoal.board._waker import KeyVersion

        await self._asleep(KeyVersion(key, version), timeout)

    async def _asleep(self, awaited: "Follower | KeyVersion", timeout: float) -> None:
        from shoal.board._waker import Waker  # asyncio is slow to import.

        if self._waker is None or self._waker.pid != os.getpid():
            self._waker = Waker(self)
        await self._waker.sleep(awaited, timeout)
