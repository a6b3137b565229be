"""The `shoal` command as a fork of a process that has already imported it.

Imports are most of what a command costs. The fork is a real process, with the caller's streams,
directory and environment, which runs the real `main` and ends as any Python program does.
With SHOAL_TEST_FRESH=1, each command gets a fresh interpreter instead. So it does outside pytest,
where trials and benchmarks measure memory and start-up.
"""

import atexit
import gc
import io
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

from shoald import cli
from shoald.process.linux import open_pidfd

# Nothing here may start a thread, as numpy does: a supervisor must have none.
PRELOADED = [
    "shoald.config",
    "shoald.decision.fast",
    "shoald.decision.slow",
    "shoald.executor",
    "shoald.history.recorder",
    "shoald.kinds.capture",
    "shoald.observer._api",
    "shoald.observer._server",
    "shoald.observer.process",
    "shoald.supervisor.loop",
]
READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "TZ", "SSL_")


def _read_at_start(env):
    return {name: value for name, value in env.items() if name.startswith(READ_AT_START)}


_STARTING_ENV = dict(os.environ)


def can_fork(env):
    """Whether a fork would behave as a fresh interpreter does in this environment."""
    is_wanted = "PYTEST_VERSION" in env and not env.get("SHOAL_TEST_FRESH")
    return is_wanted and _read_at_start(env) == _read_at_start(_STARTING_ENV)


class Fork:
    """As much of `subprocess.Popen` as tests need. `streams` are three descriptors."""

    def __init__(self, arguments, env, streams, cwd=None):
        self.args = arguments
        self.returncode = None
        self._reports, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        env = {name: os.fspath(value) for name, value in env.items()}
        request = json.dumps([arguments, env, os.path.abspath(cwd or ".")]).encode()
        with theirs:
            socket.send_fds(_server(), [request], [*streams, theirs.fileno()])
        self.pid = int(self._reports.recv(32))

    def wait(self, timeout=None):
        if self.returncode is None:
            if not _readable([self._reports], timeout):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._reports:
                self.returncode = int(self._reports.recv(32))
                self._reports.send(b"!")
                self._reports.recv(1)  # until it has been reaped
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def run(arguments, env, timeout, cwd=None):
    """As `subprocess.run` with `capture_output` and `text`."""
    deadline = time.monotonic() + timeout
    (output, output_end), (errors, errors_end) = os.pipe(), os.pipe()
    process = Fork(arguments, env, [0, output_end, errors_end], cwd)
    os.close(output_end)
    os.close(errors_end)
    received, unfinished = {output: bytearray(), errors: bytearray()}, {output, errors}
    try:
        while unfinished:
            if not (ready := _readable(unfinished, deadline - time.monotonic())):
                raise subprocess.TimeoutExpired(arguments, timeout)
            for pipe in ready:
                received[pipe] += (data := os.read(pipe, 65536))
                if not data:
                    unfinished.remove(pipe)
        process.wait(deadline - time.monotonic())
    finally:
        process.kill()
        process.wait()
        os.close(output)
        os.close(errors)
    texts = [io.TextIOWrapper(io.BytesIO(data)).read() for data in received.values()]
    return subprocess.CompletedProcess(arguments, process.returncode, *texts)


def _readable(files, timeout):
    poll = select.poll()
    for file in files:
        poll.register(file, select.POLLIN)
    return [fd for fd, _ in poll.poll(None if timeout is None else max(timeout, 0) * 1000)]


@cache
def _server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", __file__]
        server = subprocess.Popen(command, stdin=theirs, stdout=theirs, env=_STARTING_ENV)
    atexit.register(server.wait)
    atexit.register(ours.shutdown, socket.SHUT_RDWR)
    return ours


def _serve():
    """Return only in a fork, with its request and descriptors."""
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            request, descriptors, *_ = socket.recv_fds(requests, 1 << 18, 4)
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            if not request:
                os._exit(0)
            if not os.fork():
                return json.loads(request), descriptors
            for descriptor in descriptors:
                os.close(descriptor)


def _report_on(pid, reports):
    """Be its parent. As with Popen, its pid stays taken until the caller has heard of its end."""
    with suppress(ConnectionError):
        reports.send(b"%d" % pid)
        if reports.fileno() in _readable([reports, open_pidfd(pid)], None):
            os.kill(pid, signal.SIGKILL)  # the caller has gone
        end = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        reports.send(b"%d" % (end.si_status if end.si_code == os.CLD_EXITED else -end.si_status))
        reports.recv(1)
    os.waitpid(pid, 0)
    os._exit(0)


def _main():
    gc.disable()
    commands = [f"shoald.cli.{module}" for section in cli.COMMANDS.values() for module in section]
    for module in commands + PRELOADED:
        import_module(module)
    assert len(os.listdir("/proc/self/task")) == 1
    gc.freeze()
    gc.enable()

    (arguments, env, directory), (*streams, reports) = _serve()
    pid = os.fork()
    for number, descriptor in enumerate(streams):
        if not pid:
            os.dup2(descriptor, number)
        os.close(descriptor)
    if pid:
        _report_on(pid, socket.socket(fileno=reports))
    os.close(reports)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(env)
    sys.path.insert(0, directory)
    sys.argv = [str(Path(cli.__file__).parents[1] / "__main__.py"), *arguments]
    cli.main()


if __name__ == "__main__":
    _main()
