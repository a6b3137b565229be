"""All that the simulation knows of the daemon's source.

Each process is the real `run(context, settings)` on the real board. Only the supervisor, the fork
of a handler's process and the network are stood in for.
"""

import signal
import socket
import urllib.request
from contextlib import nullcontext
from functools import lru_cache
from importlib import import_module

import paho.mqtt.client

from shoal import Blackboard, BoardFull, ShoalError, TaskBus, cgroup, time_limit
from shoal.tasks import _group_commit
from shoal.tasks.task import UnknownTask
from shoald import executor, rule_client
from shoald.backtest.replay import Backtest, InputStep
from shoald.config import parse
from shoald.executor import _pool
from shoald.executor._failures import FailureReporter
from shoald.kinds.capture import _rotations
from shoald.kinds.capture._inotify import Inotify
from shoald.pipeline import Pipeline
from shoald.pipeline.processes import RULES
from shoald.process import keys, linux, rule_keys
from shoald.process.context import Context
from shoald.process.liveness import LivenessPage
from shoald.supervisor import instance_lock
from tests.simulation.machine import EPOCH, Process

ALERT, PUBLISHED, COMMITTED = keys.ALERT, rule_keys.DECISIONS, rule_keys.OUTBOX
NAMES = {
    RULES: "rules",
    "executor": "executor",
    "capture.log": "tail",
    "capture.m": "mqtt",
    "persist": "persist",
}
LEAD_SECONDS = _group_commit.LEAD_SECONDS + _group_commit.LOOK_AGAIN_SECONDS
BOARD_BYTES = 4 << 20
_PAGE = LivenessPage()  # one for all, since no supervisor reads it


def preload():
    """Import what each process would, once for all batches."""
    for module in "shoald.capture", "shoald.decision.fast", "shoald.supervisor.persist", "numpy":
        import_module(module)


def board_file(folder):
    return Blackboard.path(folder.name)


@lru_cache(maxsize=64)
def compiled(text, folder):
    return Pipeline.compile(parse(text, folder))


def processes(pipeline):
    """By the simulation's names. A reload restarts those that no longer compare equal."""
    return {short: pipeline.processes[n] for n, short in NAMES.items() if n in pipeline.processes}


def prepare(board, pipeline):
    """What the supervisor does before it starts a process."""
    pipeline.config.state_dir.mkdir(exist_ok=True)
    instance_lock._prepare(board, pipeline.config, scratch=False)


def damage(pipeline, name):
    """Overwrite that database, if there is one."""
    files = list(pipeline.config.state_dir.glob(f"{name}*"))
    for file in files:
        file.write_bytes(b"garbage " * 1024)
    return bool(files)


def launch(machine, board, pipeline, name):
    spec, process = processes(pipeline)[name], Process(name, is_punctual=name == "rules")

    def run():
        context = Context(spec.name, pipeline.config, board, page=_PAGE)
        process.signals[signal.SIGTERM] = context.stop
        import_module(spec.module).run(context, spec.settings)

    machine.spawn(process, run, is_main=True)
    return process


def terminate(machine, process):
    if handler := process.signals.get(signal.SIGTERM):
        machine.spawn(process, handler)
    else:
        machine.kill(process)


def committed_records(board, changes):
    """The decisions among the changes of one commit, in their order."""
    entry = f"{COMMITTED}{board.get(rule_keys.PUBLISHED)}"
    has_entry = entry in board or any(c.key == entry for c in changes)
    if not has_entry and (published := [c.value for c in changes if c.key == PUBLISHED]):
        return published  # in the commit itself
    entries = [c for c in changes if c.kind == "set" and c.key.startswith(COMMITTED)]
    return [c.value[0] for c in sorted(entries, key=lambda c: int(c.key.removeprefix(COMMITTED)))]


def take_room(board, key, size):
    """A large value is left unwritten, so that the kernel need not find pages for it."""
    if size < 1 << 16:
        Blackboard.set(board, key, bytes(size))
    else:
        with board.loan(key, size, "uint8"):
            pass


def acknowledge(board, rule):
    """As `shoal ack` does, under the name that a backtest gives. False if the board is full."""
    try:
        rule_client.acknowledge(board, rule, "the test")
    except ShoalError as error:  # there may be nothing to acknowledge
        return not isinstance(error, BoardFull)
    return True


def task_states(board, pipeline, ids, after_reboot):
    """The state of each of those tasks that the bus has."""
    journal = pipeline.config.state_dir / "journal.db" if after_reboot else None
    bus, states = TaskBus(board, journal=journal), {}
    for id in ids:
        try:
            states[id] = bus.status(id).state
        except UnknownTask:
            continue
    return states


def backtest(pipeline, steps, end):
    """(time, record) for each decision. `steps` are the trace's inputs."""
    inputs = (InputStep(EPOCH + s.at, s.values, s.ended, s.acknowledged) for s in steps)
    records = Backtest(pipeline).run(inputs, EPOCH, EPOCH + end)
    return [(record["trace"]["decided"] - EPOCH, record) for record in records]


class SimulatedBoard(Blackboard):
    """The real board. A process may be stopped before and after each write, and waits virtually."""

    def __init__(self, name, machine, on_write):
        super().__init__(name, size=BOARD_BYTES, max_keys=1024, timeout=0)
        self._machine, self._on_write = machine, on_write

    def _write(self, call, *arguments):
        self._machine.point()
        result = call(self, *arguments)
        self._on_write()
        self._machine.point()
        return result

    def _end_with_process(self, key):
        """All the processes are one to the board, so it cannot do this itself."""
        if entry := self.read(key):
            self._machine.process.on_death.append(
                lambda: self.version(key) == entry.version and Blackboard.delete(self, key)
            )

    def set(self, key, value, ttl=None, ephemeral=False):
        return self._write(SimulatedBoard._set, Blackboard.set, key, (value, ttl), ephemeral)

    def set_if_version(self, key, value, version, ttl=None, ephemeral=False):
        call, arguments = Blackboard.set_if_version, (value, version, ttl)
        return self._write(SimulatedBoard._set, call, key, arguments, ephemeral)

    def _set(self, call, key, arguments, ephemeral):
        if (version := call(self, key, *arguments)) and ephemeral:
            self._end_with_process(key)
        return version

    def delete(self, key):
        return self._write(Blackboard.delete, key)

    def transaction(self):
        return _Transaction(self, Blackboard.transaction(self))

    def transact(self, function):
        """No other thread runs between its reads and its commit, so it never conflicts."""
        return self._write(SimulatedBoard._transact, function)

    def _transact(self, function):
        with Blackboard.transaction(self) as tx:
            noting = _NotingEphemerals(tx)
            result = function(noting)
        for key in noting.keys:
            self._end_with_process(key)
        return result

    def wait(self, key, after=0, timeout=None, spin=0.0):
        if self.version(key) <= after:
            self._machine.wait(lambda: self.version(key) > after, timeout)
        return Blackboard.wait(self, key, after, 0)

    def _follow(self, patterns, told, *options):
        return _Follower(self._machine, super()._follow(patterns, told, *options), told)


class _Transaction:
    def __init__(self, board, tx):
        self._board, self._tx = board, tx

    def __enter__(self):
        self._board._machine.point()
        self._noting = _NotingEphemerals(self._tx.__enter__())
        return self._noting

    def __exit__(self, kind, error, trace):
        self._tx.__exit__(kind, error, trace)
        if kind is None:
            for key in self._noting.keys:
                self._board._end_with_process(key)
            self._board._on_write()
            self._board._machine.point()


class _NotingEphemerals:
    def __init__(self, tx):
        self._tx, self.keys = tx, []

    def __getattr__(self, name):
        return getattr(self._tx, name)

    def __contains__(self, key):
        return key in self._tx

    def set(self, key, value, ttl=None, ephemeral=False, keep_ttl=False):
        self._tx.set(key, value, ttl, keep_ttl=keep_ttl)
        self.keys += [key] * ephemeral


class _Follower:
    def __init__(self, machine, follower, told):
        self._machine, self._follower, self._told = machine, follower, told
        self.poll, self._is_closed = follower.poll, False

    def __getattr__(self, name):
        return getattr(self._follower, name)

    def _has_news(self):
        return self._is_closed or self.poll(1) or self._told

    def sleep(self, timeout):
        self._machine.wait(self._has_news, timeout)

    def close(self):
        self._is_closed = True
        self._follower.close()


def install(machine, outside):
    """`outside()` is the present history's broker and receiver."""

    class HandlerProcess:
        def __init__(self, worker_id, body):
            self.worker_id, self.slots, self.pid = worker_id, 0, 0
            self._process = Process("worker", parent=machine.process)
            machine.spawn(self._process, lambda: body(self._started), is_main=True)
            outside().on_fork(self._process)

        def _started(self, slots):
            self.slots = slots

        @property
        def ended(self):
            return self._process.is_dead

        def terminate(self):
            if handler := self._process.signals.get(signal.SIGTERM):
                machine.spawn(self._process, handler)
            else:
                self.kill()

        def kill(self):
            machine.kill(self._process)
            return -signal.SIGKILL

    def sleep(pools, stop):
        children = [child for pool in pools for child in pool.processes.values()]
        context = pools[0]._context
        machine.wait(
            lambda: any(c.ended for c in children) or (stop and context.stopping.is_set()),
            min(pool.poll_interval for pool in pools),
        )

    def superseded(reporter, task_id, action):
        outside().trace.superseded.add(task_id)  # a full board may keep no sign of it
        report_superseded(reporter, task_id, action)

    def no_network(*_):
        raise AssertionError("the simulation has no network")

    time_limit.enforced = nullcontext  # it goes by real CPU time
    # The real machine's settings are no part of a history, and reading them would be a fifth.
    cgroup.usable_cpus, cgroup.usable_memory = lambda: 2, lambda: 1 << 30
    _rotations._olddirs = lambda _: ()
    _pool.HandlerProcess, executor._sleep = HandlerProcess, sleep
    report_superseded, FailureReporter.superseded = FailureReporter.superseded, superseded
    executor.reap_orphans = linux.adopt_orphans = lambda *_: None
    Inotify.take = lambda _: {-1}  # the number of each watch, since there is no instance
    paho.mqtt.client.Client = lambda *_, **__: outside().broker.client()
    urllib.request.build_opener = lambda *_: outside().receiver
    socket.getaddrinfo = socket.socket.connect = no_network
