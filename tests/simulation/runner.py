"""Plays histories, and shrinks those that fail.

A batch is played in a child, so that nothing leaks from one to the next, and a crash ends no run.
"""

import faulthandler
import gc
import logging
import os
import pickle
import resource
import shutil
import signal
import tempfile
import traceback
from collections import Counter
from contextlib import closing
from pathlib import Path

from tests.simulation import caches, daemon, histories, machine
from tests.simulation.oracle import Oracle, either_way
from tests.simulation.world import World

_BATCH = 5000
_HUNG_SECONDS = 20  # of CPU, for one history


class Simulation:
    """There can be one in a process, which is of no other use afterwards."""

    def __init__(self, folder):
        self._folder, self._world = folder, None
        self._machine = machine.install()
        daemon.install(self._machine, lambda: self._world)
        caches.install()
        gc.disable()

    def judge(self, history):
        """The first fault of each kind, and counts of how much was checked."""
        signal.setitimer(signal.ITIMER_PROF, _HUNG_SECONDS)
        self._world = None
        gc.collect(0)  # all that the last history made, and nothing older
        self._world = World(self._machine, self._folder, history.setup)
        trace = self._world.play(history.steps)
        for reading in either_way(trace):
            oracle = Oracle(history.setup, self._folder, reading)
            if not (faults := list(oracle.faults())):
                break
        counts = Counter(f"rules compared up to: {entry}" for _, entry in oracle.allowed.values())
        counts["rules compared to the end"] = len(history.setup.rules) - len(oracle.allowed)
        counts["notices"], counts["posts"] = len(trace.notices), len(trace.posts)
        counts["digests"] = sum(record["rule"] == "digest" for _, record in trace.notices)
        return dict(reversed(faults)), counts

    def shrink(self, history, kind):
        for simpler in histories.simpler(history):
            if kind in self.judge(simpler)[0]:
                return self.shrink(simpler, kind)
        return history

    def explain(self, history, kind):
        history = self.shrink(history, kind)
        lines = [*str(history).splitlines(), f"=> {self.judge(history)[0][kind]}"]
        return "".join(f"\n    {line}" for line in lines)


class Run:
    """Prints each seed that fails. The first `explained` of each kind of fault are shrunk."""

    def __init__(self, history_of, explained):
        self._history_of, self._explained = history_of, explained
        self._kinds, self._counts = Counter(), Counter()
        self._done = self._failed = 0

    def play(self, seeds):
        """Returns whether all were played, and passed."""
        logging.disable()
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        daemon.preload()
        gc.freeze()
        try:
            while batch := seeds[self._done : self._done + _BATCH]:
                with closing(self._play_in_child(batch)) as results:
                    for seed, (faults, counts) in zip(batch, results, strict=False):
                        self._report(seed, faults, counts)
                if self._done < len(seeds):
                    self._print_progress(seeds[self._done :])
        except KeyboardInterrupt:
            pass
        self._print_progress(left := seeds[self._done :])
        for name, count in sorted(self._counts.items()) + self._kinds.most_common():
            print(f"{count:9} {name}")
        return not (self._failed or left)

    def _report(self, seed, faults, counts):
        for kind, explanation in faults.items():
            print(f"seed {seed}: {kind}{explanation}", flush=True)
        self._kinds.update(faults.keys())
        self._counts += counts
        self._done, self._failed = self._done + 1, self._failed + bool(faults)

    def _print_progress(self, left):
        cost = 1000 * sum(os.times()[2:4]) / max(1, self._done)
        progress = f"{self._done} histories, {self._failed} failed, {cost:.1f} ms of CPU each"
        rest = f"; to go on: --from {left[0]} --histories {len(left)}" if left else ""
        print(progress + rest, flush=True)

    def _play_in_child(self, seeds):
        """(faults, counts) for each seed, up to one that ends the child."""
        folder = Path(tempfile.mkdtemp(prefix="simulation-", dir="/dev/shm"))
        reader, writer = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                self._play(folder, seeds, os.fdopen(writer, "wb", 0))
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)
        os.close(writer)
        played = 0
        try:
            with os.fdopen(reader, "rb") as pipe:
                while pipe.peek(1):
                    yield pickle.load(pipe)
                    played += 1
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            shutil.rmtree(folder)
            daemon.board_file(folder).unlink(missing_ok=True)
        if played < len(seeds):
            yield {"the simulation hung or crashed": ""}, Counter()

    def _play(self, folder, seeds, pipe):
        faulthandler.register(signal.SIGPROF, chain=True)  # shows where it hung, and ends the child
        simulation = Simulation(folder)
        for history in map(self._history_of, seeds):
            kinds, counts = simulation.judge(history)
            faults = {
                kind: simulation.explain(history, kind)
                if self._kinds[kind] < self._explained
                else ""
                for kind in kinds
            }
            self._kinds.update(faults.keys())
            pipe.write(pickle.dumps((faults, counts)))
