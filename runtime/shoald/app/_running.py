"""`app.running()`: the daemon as a child of the program that uses it."""

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from shoal.errors import ShoalError

_MAIN = """
from shoald.cli import main
from shoald.process.linux import die_with_parent
die_with_parent()
main()
"""
_POLL_SECONDS = 0.05


class RunningDaemon:
    """Entering waits until it is ready, and leaving until its running tasks have finished."""

    def __init__(self, file: Path) -> None:
        self._argv = [sys.executable, "-P", "-c", _MAIN, "run", os.fspath(file)]

    def __enter__(self) -> None:
        self._start()
        try:
            self._wait_until_ready()
        except BaseException:
            self._stop()
            raise

    def __exit__(self, failure: object, *_: object) -> None:
        if (status := self._stop()) and not failure:
            raise ShoalError(f"the daemon ended with status {status}: its log says why")

    async def __aenter__(self) -> None:
        self._start()  # on this thread, since the kernel ends the child when its thread ends
        try:
            await asyncio.to_thread(self._wait_until_ready)
        except BaseException:
            await asyncio.to_thread(self._stop)
            raise

    async def __aexit__(self, failure: object, *_: object) -> None:
        await asyncio.to_thread(self.__exit__, failure)

    def _start(self) -> None:
        """It reports here as it would to systemd."""
        self._reports = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._reports.bind("")
        self._reports.settimeout(_POLL_SECONDS)
        address = "@" + self._reports.getsockname()[1:].decode()
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("WATCHDOG_")}
        self._process = subprocess.Popen(self._argv, env=inherited | {"NOTIFY_SOCKET": address})

    def _wait_until_ready(self) -> None:
        with self._reports:
            while (status := self._process.poll()) is None:
                with suppress(TimeoutError):
                    if b"READY=1" in self._reports.recv(4096).splitlines():
                        return
        raise ShoalError(f"the daemon ended with status {status} as it started: its log says why")

    def _stop(self) -> int:
        self._process.terminate()
        return self._process.wait()
