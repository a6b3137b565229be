"""Decisions' attachments, kept in STATE_DIR/attachments for a bounded time and size."""

import os
import time
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any

from shoal.board import decode, encode, to_json
from shoal.board.spare import SPARE_
from shoal.errors import BoardClosed, ShoalError
from shoal.storage import atomic_write
from shoald.history.board_logs import without_secrets
from shoald.observer._key_listing import is_image
from shoald.process.attachments import SLOTS
from shoald.process.context import Context

LONGEST_SECONDS = 7 * 86400.0
MOST_BYTES = 64 << 20
MOST_FILES = 2000
LONGEST_SIDE = 1280
REST_SECONDS = 0.25  # after each, so that a flood wears out neither a core nor the disk
EXPIRE_SECONDS = 60.0
_SIGNATURES = {b"\xff\xd8\xff": "image/jpeg", b"\x89PNG": "image/png"}

Shown = dict[str, Any]  # `key`, and a `value` or else an `image` with its `type`


def shown(context: Context, attached: dict[str, Any]) -> list[Shown]:
    return [{"key": key, **_shown(context, value)} for key, value in attached.items()]


def _shown(context: Context, value: Any) -> Shown:
    if is_image(value):
        from shoald.observer import _images

        value = _images.png(value, LONGEST_SIDE, level=1)
    for signature, type in _SIGNATURES.items():
        if isinstance(value, bytes) and value.startswith(signature):
            return {"image": value, "type": type}
    return {"value": without_secrets(context, to_json(value))}


def read(state_dir: Path, decision: str) -> list[Shown]:
    with suppress(OSError, ValueError, ShoalError):
        return list(decode(_path(state_dir, decision).read_bytes()))
    return []


def _path(state_dir: Path, decision: str) -> Path:
    return state_dir / "attachments" / blake2b(ascii(decision).encode(), digest_size=12).hexdigest()


def keep(context: Context, retention: float) -> None:
    """Move what the executors hand over to disk, until the process stops."""
    board, folder = context.board, context.state_dir / "attachments"
    watch = board.watch(*SLOTS, latest=True)
    context.on_stop(watch.close)
    with suppress(BoardClosed):
        while not context.stopping.is_set():
            for slot in SLOTS:
                _move(context, slot)
            with suppress(OSError):
                _expire(folder, time.time() - min(retention, LONGEST_SECONDS))
            watch.batch(min(EXPIRE_SECONDS, retention))


def _move(context: Context, slot: str) -> None:
    if (found := context.board.get(slot)) is None:
        return
    path = _path(context.state_dir, found[0])
    try:
        if not path.exists():  # as it does for a second attempt
            path.parent.mkdir(0o700, exist_ok=True)
            with atomic_write(path) as file:
                file.write(encode(shown(context, dict(found[1]))))
    except (OSError, ShoalError, TypeError, ValueError):
        context.metrics.count("drops", where="attachments")
    del found
    with suppress(TimeoutError):
        context.board.delete(SPARE_ + slot)
        context.board.delete(slot)
    context.stopping.wait(REST_SECONDS)


def _expire(folder: Path, before: float) -> None:
    with os.scandir(folder) as entries:
        files = [(each.stat().st_mtime, each.stat().st_size, each.name) for each in entries]
    total = 0
    for index, (written, size, name) in enumerate(sorted(files, reverse=True)):
        total += size
        if written < before or total > MOST_BYTES or index >= MOST_FILES:
            (folder / name).unlink()
