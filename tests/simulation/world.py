"""Plays a history, and records what happened. All times are true seconds since it began."""

import heapq
import json
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from shoal import Blackboard, BoardFull
from tests.simulation import daemon, histories
from tests.simulation.machine import SECOND
from tests.simulation.outside import Broker, Log, Receiver

GRACE = 0.011  # seconds for which the rules let a timer wait
_WRITE_NS = 10_000  # between two inputs, unless they are a burst
_SETTLE_SECONDS = 7  # longer than any window, `for`, cooldown or limit
_MOST_RETRY_SECONDS = 150
_ENDINGS = {"done", "failed", "cancelled"}
_FILLER_BYTES = 1 << 19, 1 << 16, 1 << 13, 1 << 10, 100


class Input(NamedTuple):
    """One commit to keys that rules may read, the end of one, or an acknowledgement."""

    at: float
    values: dict
    ended: tuple = ()
    origin: str = "write"  # or "retained", for a broker's replay; or "reboot"
    acknowledged: str | None = None  # a rule


class Notice(NamedTuple):
    at: float  # when it was committed
    record: dict


class Reboot(NamedTuple):
    calm: float  # when the rules were last up to date
    off: float
    on: float
    rolled_back: bool  # the persistent key came back with an earlier value
    is_restored: bool  # it came back at all


@dataclass
class Trace:
    inputs: list = field(default_factory=list)
    notices: list = field(default_factory=list)
    published: list = field(default_factory=list)  # ids
    alerts: list = field(default_factory=list)
    outages: list = field(default_factory=list)  # (from, to): the rules were stopped or blocked
    starts: list = field(default_factory=list)  # of the rules
    reboots: list = field(default_factory=list)
    disturbed: dict = field(default_factory=dict)  # by (fault, process): the times
    crashes: list = field(default_factory=list)  # (process, error)
    mishandled: list = field(default_factory=list)  # (time, key's value, payload) of MQTT messages
    histories: list = field(default_factory=list)  # (time, length) at each write of m.x
    lines: list = field(default_factory=list)
    lines_before_rotation: int | None = None
    posts: list = field(default_factory=list)
    tasks: dict = field(default_factory=dict)  # their states at the end, by id
    superseded: set = field(default_factory=set)  # ids
    end: float = 0.0

    def times(self, fault, *processes):
        return [at for name in processes or [None] for at in self.disturbed.get((fault, name), ())]


class World:
    """Its public methods are the steps of a history. It also stands for the supervisor."""

    def __init__(self, machine, folder, setup):
        self._machine, self._folder, self._setup = machine, folder, setup
        self._texts = [setup.text, setup.edited_text]
        self._load()
        self.trace = Trace()
        self.broker, self.receiver = (
            Broker(setup.has_mqtt_5, self._on_acknowledged),
            Receiver(machine),
        )
        self._log = None
        self._processes, self._workers = {}, []
        self._down = set()  # until `recover`
        self._restart_at = {}
        self._expiries = []
        self._fillers = 0
        self._outlived = {}  # finished tasks' states, where a reboot may find their `keep` over
        self._calm, self._is_out = 0.0, False
        self._stopping = {}  # by name: the latest process that was told to stop
        self._board = self._watch = None

    def play(self, steps):
        self._machine.reset(has_real_databases=any(step[0] == "reboot" for step in steps))
        try:
            if "log" in self._setup.reads:
                (self._folder / "logs").mkdir()
                self._log = Log(self._folder / "logs/app.log", self._setup.log_naming)
                self.trace.lines = self._log.lines
            self._boot()
            self._run()
            self.trace.outages.clear()
            self.wait(0)
            for name, *arguments in steps:
                getattr(self, name)(*arguments)
                self._run()
            self._finish()
        finally:
            self._power_off()
            for name in os.listdir(self._folder):
                shutil.rmtree(self._folder / name)
        return self.trace

    # Inputs

    def set(self, key, value, ttl=None):
        with suppress(BoardFull):
            self._board.set(key, value, ttl)

    def commit(self, values):
        with suppress(BoardFull), self._board.transaction() as tx:
            for key, value in values.items():
                tx.set(key, value)

    def burst(self, writes):
        """Separate writes, so close together that their times are equal as floats."""
        for key, value in writes:
            with suppress(BoardFull):
                Blackboard.set(self._board, key, value)
            self._observe(tick=1)
        self._machine.tick(_WRITE_NS)

    def delete(self, key):
        self._board.delete(key)

    def ack(self, rule):
        if daemon.acknowledge(self._board, rule):
            self.trace.inputs.append(Input(self._machine.now, {}, acknowledged=rule))
            self._machine.tick(_WRITE_NS)

    def line(self, text):
        self._touch_log(Log.append, text)

    def rotate(self, how):
        if self.trace.lines_before_rotation is None:
            self.trace.lines_before_rotation = len(self.trace.lines)
        self._touch_log(Log.rotate, how)

    def compress(self):
        self._touch_log(Log.compress)

    def publish(self, value, retain):
        self.broker.publish("x", value, retain)
        self._give_input("mqtt")

    def wait(self, seconds):
        machine = self._machine
        end = machine.ns + round((seconds + histories.ODD_SECONDS) * SECOND)
        while machine.ns < end:
            stop = min(end, machine.next_deadline(), *self._expiries[:1])
            machine.tick(max(0, stop - machine.ns))
            while self._expiries and self._expiries[0] <= machine.ns:
                heapq.heappop(self._expiries)
                self._observe()
            self._run()

    # Faults

    def stop(self, name):
        self._note("stop", name)
        self._down.add(name)
        if self._is_alive(name):
            self._terminate(name)

    def kill(self, name, points):
        """At once, or after it has passed so many points: before and after each write."""

        def kill(process):
            self._note("kill", name)
            self._down.add(name)
            self._machine.kill(process)

        self._set_trap(name, points, kill)

    def pause(self, name, points):
        """Of the rules, only the thread that reaches that point is paused."""

        def pause(process):
            self._note("pause", name)
            is_one = name == "rules" and points
            (self._machine.pause_thread if is_one else self._machine.pause)(process)

        self._set_trap(name, points, pause)

    def fill(self):
        self._note("fill")
        for size in _FILLER_BYTES:
            with suppress(BoardFull):
                while True:
                    daemon.take_room(self._board, f"filler.{self._fillers}", size)
                    self._fillers += 1

    def recover(self):
        """End each stop, pause and lack of room."""
        for number in range(self._fillers):
            Blackboard.delete(self._board, f"filler.{number}")
        if self._fillers:
            self._note("room")
            self._machine.wake(self._processes.get("rules"))
        self._machine.resume()
        self._fillers = 0
        self._down.clear()
        self._restart_at.clear()

    def reload(self):
        before = daemon.processes(self._pipeline)
        self._texts.reverse()
        self._load()
        for name, spec in daemon.processes(self._pipeline).items():
            if spec != before[name] and self._is_alive(name):
                self._note("stop", name)
                self._terminate(name)

    def reboot(self, seconds, damaged=None):
        """`damaged` names a file of the state directory that is garbage afterwards."""
        machine, board = self._machine, self._board
        had = {key: board.get(key) for glob in histories.INPUTS for key in board.keys(glob)}
        off = machine.now
        if self.trace.times("step_clock") and self._setup.has_executor:  # "Reboots"
            ids = [notice.record["id"] for notice in self.trace.notices]
            states = daemon.task_states(board, self._pipeline, ids, after_reboot=False)
            self._outlived |= {id: state for id, state in states.items() if state in _ENDINGS}
        self._power_off()
        machine.tick(round((seconds + histories.ODD_SECONDS / 7) * SECOND))
        machine.boot()
        if damaged and daemon.damage(self._pipeline, damaged):
            self._note("damage", damaged)
        self._boot()
        if ended := tuple(key for key in had if key not in self._board):
            self.trace.inputs.append(Input(off, {}, ended, "reboot"))
        kept = self._board.get(histories.PERSISTENT)
        rolled_back = kept != had.get(histories.PERSISTENT)
        self.trace.reboots.append(Reboot(self._calm, off, machine.now, rolled_back, bool(kept)))

    def step_clock(self, seconds):
        self._note("step_clock")
        self._machine.step_wall_clock(seconds)

    def disconnect(self, forgets):
        self.broker.disconnect(forgets)
        self._give_input("mqtt")

    def set_receiver(self, action, state):
        self._note(state, action)
        self.receiver.states[action] = state

    # The rest is not for histories

    def on_fork(self, process):
        self._workers.append(process)

    def _note(self, fault, process=None):
        self.trace.disturbed.setdefault((fault, process), []).append(self._machine.now)

    def _is_alive(self, name):
        return name in self._processes and not self._processes[name].is_dead

    def _set_trap(self, name, points, spring):
        chosen = self._workers if name == "worker" else [self._processes.get(name)]
        for process in chosen:
            if process and not process.is_dead and points:
                process.trap = [points, spring]
            elif process and not process.is_dead:
                spring(process)

    def _touch_log(self, change, *arguments):
        if self._log:
            self._machine.tick(_WRITE_NS)
            change(self._log, *arguments)
            if self._setup.has_inotify:
                self._give_input("tail")

    def _give_input(self, name):
        if name in self._processes:
            self._processes[name].has_input = True

    def _boot(self):
        self._board = daemon.SimulatedBoard(self._folder.name, self._machine, lambda: None)
        for pattern in histories.DECLARED:
            if pattern in self._setup.reads:
                self._board.declare(pattern, history=256)
        daemon.prepare(self._board, self._pipeline)
        own = daemon.ALERT, daemon.PUBLISHED, daemon.COMMITTED + "*"
        self._watch = self._board.watch(*self._setup.reads, *own)
        self._board._on_write = self._observe
        self._expect_expiry()

    def _power_off(self):
        for thread in self._machine.threads.copy():
            self._machine.kill(thread.process)
        self._machine.run()
        self._processes, self._workers, self._fillers, self._is_out = {}, [], 0, True
        self._down.clear()
        self._restart_at.clear()
        if self._board:
            self._board.close()
            Blackboard.remove(self._folder.name)
            self._board = None

    def _run(self):
        """Run every process until it waits, and start those that are missing."""
        machine = self._machine
        machine.run()
        for name in self._names:
            if not self._is_alive(name):
                self._restart(name)
        is_paused = any(t.is_paused for t in machine.threads if t.process.name == "rules")
        is_stopped = not self._is_alive("rules") or self._processes["rules"] is self._stopping.get(
            "rules"
        )
        if is_paused or self._fillers or is_stopped:
            self._is_out = True
            return
        if self._is_out:
            outages, start = self.trace.outages, self._calm
            if outages and start < outages[-1][1] + GRACE:  # too soon for a timer to have run
                start = outages.pop()[0]
            outages.append((start, machine.now))
        self._calm, self._is_out = machine.now, False

    def _terminate(self, name):
        self._stopping[name] = self._processes[name]
        daemon.terminate(self._machine, self._processes[name])

    def _load(self):
        self._pipeline = daemon.compiled(self._texts[0], self._folder)
        names = daemon.processes(self._pipeline)
        self._names = [name for name in names if name != "executor" or self._setup.has_executor]

    def _restart(self, name):
        now, dead = self._machine.now, self._processes.pop(name, None)
        self._is_out |= name == "rules"
        if dead and dead.error:
            self._note("kill", name)
            self._restart_at[name] = now + 1
            if not isinstance(dead.error, BoardFull):
                self.trace.crashes.append((name, dead.error))
        if name not in self._down and now >= self._restart_at.get(name, 0):
            self._processes[name] = daemon.launch(self._machine, self._board, self._pipeline, name)
            self.trace.starts += [now] * (name == "rules")
            self._machine.run()

    def _expect_expiry(self):
        heapq.heappush(self._expiries, self._machine.ns + round(histories.TTL * SECOND) + 1)

    def _observe(self, tick=_WRITE_NS):
        """Called after each write, so it misses none and sees each commit by itself."""
        if not (changes := self._watch.batch(0)):
            return
        machine, trace, values, ended = self._machine, self.trace, {}, []
        records = daemon.committed_records(self._board, changes)
        trace.notices += [Notice(machine.now, record) for record in records]
        for change in changes:
            if not change.key.startswith("shoal."):
                if change.kind == "set":
                    values[change.key] = change.value
                else:
                    ended.append(change.key)
            elif change.key == daemon.ALERT:
                trace.alerts.append(change.value)
            elif change.key == daemon.PUBLISHED:
                trace.published.append(change.value["id"])
        if values or ended:
            message = machine.process and machine.process.name == "mqtt" and self.broker.in_hand
            origin = "retained" if message and message.is_replay else "write"
            trace.inputs.append(Input(machine.now, values, tuple(ended), origin))
            if values:
                self._expect_expiry()
            if "m.x" in values:
                trace.histories.append((machine.now, self._board.contract("m.x")["history"]))
            machine.tick(tick)
            if machine.process:
                machine.wait(timeout=0)  # rules that are running keep up

    def _on_acknowledged(self, message):
        wanted = json.loads(message.payload) if message.payload else None
        written = (each.values.get("m.x") for each in reversed(self.trace.inputs))
        is_handled = wanted in written if message.payload else "m.x" not in self._board
        # "A full board": a capture that was paused may have dropped it before there was room.
        was_full = self._fillers or (self.trace.times("room") and self.trace.times("pause", "mqtt"))
        if not (is_handled or message.is_replay or was_full):
            self.trace.mishandled.append((self._machine.now, self._board.get("m.x"), wanted))

    def _task_states(self):
        trace = self.trace
        ids = [notice.record["id"] for notice in trace.notices if notice.record["task"]]
        if not ids:
            return {}
        return daemon.task_states(self._board, self._pipeline, ids, bool(trace.reboots))

    def _finish(self):
        """Mend everything, and give the daemon time to catch up."""
        trace = self.trace
        self.recover()
        self.receiver.states.clear()
        self._run()
        self.wait(_SETTLE_SECONDS)
        for _ in range(_MOST_RETRY_SECONDS // 5 * self._setup.has_executor):
            if set(self._task_states().values()) <= _ENDINGS:
                break
            self.wait(5)
        trace.tasks = self._outlived | self._task_states()
        trace.posts, trace.end = self.receiver.posts, self._machine.now
        for process in self._workers:
            if process.error and not isinstance(process.error, BoardFull):
                trace.crashes.append((process.name, process.error))
