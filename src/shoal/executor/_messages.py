"""Pickles, as they cross the board. A large buffer is copied once, to a key of its own."""

import copyreg
import io
import pickle
from collections import deque
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from itertools import count
from multiprocessing.reduction import ForkingPickler
from typing import Any

from shoal.board.unnamed import UnnamedBoard, copy_on_write

INLINE_BYTES = 3072  # of a pickle that needs no key of its own
APART_BYTES = 64 << 10  # of a buffer that is worth one
MOST_APART = 256  # buffers in one message; further ones go in its pickle
PART_BYTES = 1 << 30  # since a board's value has a limit

# What multiprocessing adds to pickle, for pipes and sockets. Its own Pickler is slow to make.
_PROCESS_REDUCERS = ForkingPickler._extra_reducers  # type: ignore[attr-defined]

# A small pickle; or its size, and the keys of the pickle's parts followed by each buffer's.
Message = bytes | tuple[int, list[list[str]]]


class Dumper:
    """Makes the messages of one process, whose keys start with part.OWNER. One thread at a time."""

    def __init__(self, board: UnnamedBoard, owner: str) -> None:
        self._board = board
        self._keys = map(f"part.{owner}.{{}}".format, count())
        self._idle: list[_Pickler] = []  # they are slow to make, and pickling may call `submit`

    def dump(self, value: object) -> Message:
        pickler = self._idle.pop() if self._idle else _Pickler()
        pickler.dispatch_table = copyreg.dispatch_table | _PROCESS_REDUCERS
        pickler.dump(value)
        file = pickler.file
        if pickler.buffers or file.tell() > INLINE_BYTES:
            return self._store([file.getbuffer(), *pickler.buffers])
        message = file.getvalue()
        file.truncate(file.seek(0))
        pickler.clear_memo()
        self._idle.append(pickler)
        return message

    def _store(self, buffers: list[memoryview]) -> Message:
        import numpy

        parts: list[list[str]] = []
        message = sum(map(len, buffers)), parts
        try:
            for buffer in buffers:
                parts.append([])
                for start in range(0, len(buffer), PART_BYTES):
                    parts[-1].append(key := next(self._keys))
                    part = numpy.frombuffer(buffer[start : start + PART_BYTES], "uint8")
                    self._board.set(key, part)
        except BaseException:
            discard(self._board, message)
            raise
        return message


class _Pickler(pickle.Pickler):
    def __init__(self) -> None:
        self.file = io.BytesIO()
        self.buffers: list[memoryview] = []
        super().__init__(self.file, 5, buffer_callback=partial(_stays_in_pickle, self.buffers))


def _stays_in_pickle(buffers: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    if (raw := buffer.raw()).nbytes < APART_BYTES or len(buffers) == MOST_APART:
        return True
    buffers.append(raw)
    return False


def load(
    board: UnnamedBoard, message: Message, share: bool = True, spares: deque[Any] | None = None
) -> Any:
    """Its arrays are writable, as unpickled ones are. With `share` they are mapped, not copied."""
    if isinstance(message, bytes):
        return pickle.loads(message)
    import numpy

    pickled, *buffers = ([board[key] for key in keys] for keys in message[1])
    return pickle.loads(
        pickled[0] if len(pickled) == 1 else b"".join(pickled),
        buffers=[
            copy_on_write(parts[0], spares)
            if share and len(parts) == 1
            else numpy.concatenate(parts)
            for parts in buffers
        ],
    )


def cannot_load(what: str, error: BaseException) -> BrokenProcessPool:
    """ProcessPoolExecutor raises this class, so the error is not taken for the function's own."""
    return BrokenProcessPool(
        f"{what} cannot be unpickled ({type(error).__name__}: {error}); the executor goes on with "
        "other calls"
    )


def discard(board: UnnamedBoard, message: Message) -> None:
    if not isinstance(message, bytes):
        for keys in message[1]:
            for key in keys:
                board.delete(key)


def size_of(message: Message) -> int:
    """Of its parts."""
    return 0 if isinstance(message, bytes) else message[0]
