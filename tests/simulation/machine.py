"""Virtual time, and processes that can be paused or killed between any two of their writes.

A thread is a greenlet, which runs until it waits. `install` makes the standard library's waits
switch to the scheduler, and `clock.c` makes every clock, also the board's, show the virtual time.
"""

import _thread
import ctypes
import fcntl
import os
import random
import select
import signal
import sqlite3
import threading
import time
from math import inf
from pathlib import Path

from greenlet import getcurrent, greenlet

SECOND = 10**9
EPOCH = 1_799_999_994  # the wall clock at the start of a history: 07:59:54 UTC
_UPTIME_NS = 20 * SECOND  # the monotonic clock after a boot
_OVERSLEEP_NS = 1000
_NO_DESCRIPTOR = -1  # of inotify, and of the broker's socket


class Killed(BaseException):
    """Unwinds a thread of a dead process. Each write or wait on the way raises it again."""


class Process:
    def __init__(self, name, is_punctual=False, parent=None):
        self.name, self.parent = name, parent
        # The clock stops for a punctual process's timeouts. The others wake at its next stop.
        self.is_punctual = is_punctual
        self.is_dead = False
        self.error = None  # that ended it
        self.signals = {}
        self.has_input = False  # which ends its next `poll`
        self.trap = None  # [points to go, what then happens]
        self.on_death = []


class Thread(greenlet):
    __slots__ = ("deadline", "is_paused", "is_ready", "process")


def _never():
    return False


class Machine:
    def __init__(self):
        shim = ctypes.CDLL(None)
        self._wall = ctypes.c_int64.in_dll(shim, "virtual_wall_ns")
        self._monotonic = ctypes.c_int64.in_dll(shim, "virtual_monotonic_ns")
        self._scheduler = getcurrent()
        self.random = random.Random()
        self.threads = []
        self.process = None  # that is running
        self.databases = None  # those that this history has opened, if they are kept in memory
        self.ns = 0  # the true time since the history began

    @property
    def now(self):
        return self.ns / SECOND

    def reset(self, has_real_databases):
        self.databases = None if has_real_databases else set()
        self.random.seed(0)
        self.ns, self._wall.value = 0, EPOCH * SECOND
        self.boot()

    def boot(self):
        self._monotonic.value = _UPTIME_NS

    def tick(self, ns):
        self.ns += ns
        self._wall.value += ns
        self._monotonic.value += ns

    def step_wall_clock(self, seconds):
        self._wall.value += seconds * SECOND

    def next_deadline(self):
        waiting = (t for t in self.threads if t.process.is_punctual and not t.is_paused)
        return min((thread.deadline for thread in waiting), default=inf)

    def spawn(self, process, body, is_main=False):
        def run():
            try:
                if not process.is_dead:
                    body()
            except Killed:
                pass
            except Exception as error:
                if not process.is_dead:
                    process.error = error
                    self.kill(process)
            finally:
                self.threads.remove(thread)
                if is_main:
                    self.kill(process)

        thread = Thread(run, self._scheduler)
        thread.process, thread.is_ready, thread.deadline = process, _never, 0
        thread.is_paused = False
        self.threads.append(thread)
        return thread

    def run(self):
        """Run the threads in turn until all of them wait."""
        has_run = True
        while has_run:
            has_run = False
            for thread in self.threads.copy():
                if not thread.is_paused and (thread.deadline <= self.ns or thread.is_ready()):
                    has_run, self.process = True, thread.process
                    thread.switch()
                    self.process = None

    def wait(self, is_ready=_never, timeout=None):
        """Let the other threads run. Returns whether `is_ready` came true."""
        thread = getcurrent()
        if not thread.process.is_dead:
            thread.is_ready, thread.deadline = is_ready, inf
            if timeout is not None and timeout < inf:
                thread.deadline = self.ns + (timeout > 0 and int(timeout * SECOND) + _OVERSLEEP_NS)
            self._scheduler.switch()
        if thread.process.is_dead:
            raise Killed
        return is_ready()

    def point(self):
        """Here the running process may be killed or paused."""
        if (process := self.process) is None:
            return
        if trap := process.trap:
            trap[0] -= 1
            if trap[0] <= 0:
                process.trap = None
                trap[1](process)
                self.wait(timeout=0)
        if process.is_dead:
            raise Killed

    def kill(self, process):
        if process.is_dead:
            return
        process.is_dead = True
        for thread in self.threads:
            if thread.process is process:
                thread.deadline, thread.is_paused = 0, False
            elif thread.process.parent is process:
                self.kill(thread.process)
        for callback in process.on_death:
            callback()

    def pause(self, process):
        for thread in self.threads:
            thread.is_paused |= thread.process is process

    def pause_thread(self, _process):
        getcurrent().is_paused = True

    def resume(self):
        for thread in self.threads:
            thread.is_paused, thread.process.trap = False, None

    def wake(self, process):
        """End its waits early."""
        for thread in self.threads:
            if thread.process is process:
                thread.deadline = 0


def install():
    """Make this interpreter a virtual machine, for good."""
    machine = Machine()
    _install_threads(machine)
    _install_calls(machine)
    _install_databases(machine)
    return machine


def _install_threads(machine):
    class Lock:
        _is_held = False

        def acquire(self, blocking=True, timeout=-1):
            if self._is_held and not (
                blocking and machine.wait(self._is_free, None if timeout < 0 else timeout)
            ):
                return False
            self._is_held = True
            return True

        def release(self, *_):
            self._is_held = False

        def locked(self):
            return self._is_held

        def _is_free(self):
            return not self._is_held

        __enter__, __exit__ = acquire, release

    def start(thread):
        thread.greenlet = machine.spawn(machine.process, thread.run)

    def join(thread, timeout=None):
        machine.wait(lambda: thread.greenlet.dead, timeout)

    threading.Lock = threading._allocate_lock = Lock  # Condition and Event are made of these
    threading.Thread.start, threading.Thread.join = start, join
    threading.Thread.is_alive = lambda thread: not thread.greenlet.dead
    _thread.start_new_thread = lambda body, _: machine.spawn(machine.process, body)


def _install_calls(machine):
    real_poll, real_flock = select.poll, fcntl.flock

    class Poll:
        def __init__(self):
            self._poll = real_poll()
            self.register = self._poll.register

        def poll(self, milliseconds):
            process = machine.process
            machine.wait(lambda: process.has_input or self._poll.poll(0), milliseconds / 1000)
            has_input, process.has_input = process.has_input, False
            return self._poll.poll(0) + [(_NO_DESCRIPTOR, select.POLLIN)] * has_input

    def flock(fd, operation):
        def is_taken():
            try:
                return real_flock(fd, operation | fcntl.LOCK_NB) is None
            except BlockingIOError:
                return False

        machine.point()
        while not is_taken():
            machine.wait(is_taken)

    def after_a_point(call):
        return lambda *arguments: machine.point() or call(*arguments)

    select.poll, fcntl.flock = Poll, flock
    os.pread, os.fsync = after_a_point(os.pread), after_a_point(os.fsync)
    os.urandom = machine.random.randbytes
    time.sleep = lambda seconds: machine.wait(timeout=seconds)
    signal.pause = machine.wait
    signal.signal = lambda number, handler: machine.process.signals.update({number: handler})


def _install_databases(machine):
    """Opening SQLite's files is a quarter of a history's cost, and matters only to a reboot."""
    real_connect, in_memory = sqlite3.connect, {}

    class Shared(sqlite3.Connection):
        def close(self):
            pass

        def empty(self):
            """Its tables stay, and so do its compiled statements."""
            self.rollback()
            tables = self.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            with self:
                for (table,) in tables.fetchall():
                    self.execute(f"DELETE FROM {table}")

    def connect(uri, /, **options):
        if machine.databases is None:
            return real_connect(uri, **options)
        if (path := uri.removeprefix("file://").partition("?")[0]) not in machine.databases:
            Path(path).touch()
            machine.databases.add(path)
            if path not in in_memory:
                in_memory[path] = real_connect(":memory:", factory=Shared)
            in_memory[path].empty()
        return in_memory[path]

    sqlite3.connect = connect
