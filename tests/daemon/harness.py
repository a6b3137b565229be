"""Running the real `shoal` command, and a real daemon, from a test."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

from shoal import Blackboard, BoardNotFound
from shoald.process import keys
from tests.daemon import fork_server
from tests.support import eventually

SHOAL = [sys.executable, "-m", "shoald"]


def environment(extra=None):
    inherited = {k: v for k, v in os.environ.items() if k not in ("SHOAL_BOARD", "NOTIFY_SOCKET")}
    return inherited | (extra or {})


def shoal(*args, env=None, **options):
    """Run one command to its end."""
    args, env = list(map(str, args)), environment(env)
    options.setdefault("timeout", 100)
    if fork_server.can_fork(env) and options.keys() <= {"timeout", "cwd"}:
        return fork_server.run(args, env, **options)
    return subprocess.run([*SHOAL, *args], env=env, capture_output=True, text=True, **options)


class Daemon:
    """`shoal run` on a config in `directory`, which gets its `name` and `state_dir` here."""

    def __init__(self, directory, name, config, *, args=(), env=None, command=SHOAL):
        self.directory = directory
        self.name = name
        self.config_path = directory / "shoal.toml"
        self.state_dir = directory / "state"
        self.process = None
        self._log_path = directory / "daemon.log"
        self._command = [*command, "run", str(self.config_path), *args]
        self._env = env
        self._healthy = True
        self._board = None
        self.configure(config)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise
        return self

    def __exit__(self, failure, *_):
        try:
            if failure is None:
                self.stop()
        finally:
            if self.process:
                self.process.kill()
                self.process.wait()
            if self._board is not None:
                self._board.close()
            if failure:
                print(self.log_text()[-20_000:])

    @property
    def board(self):
        if self._board is None:
            self._board = Blackboard(self.name, create=False)
        return self._board

    def configure(self, config):
        self.config_path.write_text(f'name = "{self.name}"\nstate_dir = "state"\n{config}\n')

    def unhealthy(self):
        """Do not wait for every child to be running: one is meant to fail."""
        self._healthy = False
        return self

    def start(self):
        if self._board is not None and self._board.removed:
            self._board.close()
            self._board = None
        command, env = list(map(str, self._command)), environment(self._env)
        with open(self._log_path, "ab") as log, open(os.devnull) as null:
            if command[: len(SHOAL)] == SHOAL and fork_server.can_fork(env):
                streams = [null.fileno(), 1, log.fileno()]
                self.process = fork_server.Fork(command[len(SHOAL) :], env, streams)
            else:
                self.process = subprocess.Popen(command, env=env, stdin=null, stderr=log)
        eventually(self._is_ready, timeout=60)
        if self._healthy:
            eventually(lambda: all(p["phase"] == "running" for p in self.processes().values()))

    def _is_ready(self):
        assert self.process.poll() is None, f"the daemon exited:\n{self.log_text()}"
        with suppress(BoardNotFound):
            record = self.board.get(keys.DAEMON, {})
            return record.get("pid") == self.process.pid and record["state"] == "running"

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(60)

    def reload(self, config=None):
        """Rewrite the config, send SIGHUP, and return the daemon's answer."""
        if config is not None:
            self.configure(config)
        before = self.board.version(keys.RELOADED)
        self.process.send_signal(signal.SIGHUP)
        return self.board.wait(keys.RELOADED, after=before, timeout=60).value

    def processes(self):
        records = self.board.get_many(self.board.keys(f"{keys.PROCESS}*"))
        return {key.removeprefix(keys.PROCESS): record for key, record in records.items()}

    def pid(self, name, *, other_than=None):
        """The pid of a child, once it is running."""

        def running():
            record = self.board.get(keys.PROCESS + name, {})
            return (
                record.get("phase") == "running" and record["pid"] != other_than and record["pid"]
            )

        return eventually(running)

    def kill(self, name):
        """SIGKILL a child, and wait until it is back."""
        pid = self.pid(name)
        os.kill(pid, signal.SIGKILL)
        return self.pid(name, other_than=pid)

    def log_text(self):
        return self._log_path.read_text() if self._log_path.exists() else ""

    def logs(self):
        return [json.loads(line) for line in self.log_text().split("\n")[:-1]]

    def wait_for_log(self, text):
        return eventually(lambda: next((r for r in self.logs() if text in r["message"]), None))


class AppDaemon(Daemon):
    """`python garden.py`, on a file that names its own app and calls `app.run()`."""

    def __init__(self, directory, name, source, **options):
        super().__init__(directory, name, source, **options)
        self._command = [sys.executable, str(self.config_path)]

    def configure(self, source):
        self.config_path = self.directory / "garden.py"
        self.config_path.write_text(source)
