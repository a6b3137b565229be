"""A child program whose output is being captured."""

import math
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from threading import Thread

from shoal.decide.prompt import both_ends
from shoal.errors import ShoalError
from shoald.kinds.capture._decoding import BLOCK_BYTES, LineSplitter
from shoald.kinds.capture._feed import BEAT_SECONDS, Feed

_KEPT_BYTES = 4096
_SHOWN_CHARACTERS = 200


class Program:
    """Runs `argv` without a shell. What it writes to stderr goes to the daemon's log."""

    def __init__(self, feed: Feed, argv: Sequence[str], keeps_complaint: bool = False) -> None:
        self._feed = feed
        self._stderr = b""  # its end
        self._output, sink = os.pipe()
        try:
            self._process = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=subprocess.PIPE if keeps_complaint else None,
                cwd=feed.context.directory,
                process_group=0,
            )
        except OSError as error:
            os.close(self._output)
            raise ShoalError(f"cannot run {argv[0]}: {error.strerror}") from None
        finally:
            os.close(sink)
        self._copier = Thread(target=self._copy_stderr, daemon=True)
        if keeps_complaint:
            self._copier.start()

    def _copy_stderr(self) -> None:
        assert self._process.stderr
        with self._process.stderr as pipe:
            while block := os.read(pipe.fileno(), BLOCK_BYTES):
                self._stderr = (self._stderr + block)[-_KEPT_BYTES:]
                with suppress(OSError):
                    while block:
                        block = block[os.write(2, block) :]

    def complaint(self) -> str:
        """Its stderr, on one short line. It needs `keeps_complaint`, and `close` first."""
        self._copier.join(BEAT_SECONDS)
        return both_ends(" ".join(self._stderr.decode(errors="replace").split()), _SHOWN_CHARACTERS)

    def blocks(self, deadline: float = math.inf) -> Iterator[bytes]:
        """Its output until it exits, with an empty block after each quiet moment.

        Raises TimeoutError at `deadline`, on the monotonic clock.
        """
        while True:
            self._check(deadline)
            has_exited = self._process.poll() is not None
            patience = 0.0 if has_exited else deadline - time.monotonic()
            if self._feed.wait_readable(self._output, patience):
                if not (block := os.read(self._output, BLOCK_BYTES)):
                    break
                yield block
            elif has_exited:
                return  # a process that it started still holds the pipe open
            else:
                yield b""
        while self._process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(BEAT_SECONDS)
                return
            self._check(deadline)

    def lines(self) -> Iterator[bytes]:
        splitter = LineSplitter()
        for block in self.blocks():
            yield from splitter.split(block)
        yield from splitter.finish()

    @property
    def status(self) -> int:
        """The exit status, or minus the signal that ended it. Known once its output has ended."""
        return self._process.wait()

    def close(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        os.close(self._output)
        self._process.wait()

    def _check(self, deadline: float) -> None:
        self._feed.tick()
        if time.monotonic() >= deadline:
            raise TimeoutError
