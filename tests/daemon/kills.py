"""The kill trial: SIGKILL random processes of a busy daemon, then account for every event.

    python -m tests.daemon.kills --kills 1000 --seed 1

The suite runs a short one. Each kill follows as soon as the last victim is back at work. One time
in ten, three children are killed at once, and one of them again while it starts.
"""

import argparse
import json
import random
import re
import statistics
import tempfile
import threading
import time
import uuid
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from shoal import Blackboard, TaskBus, TaskFailed
from tests.daemon.harness import Daemon
from tests.support import eventually

CONFIG = """
[capture.host]
kind = "host"
every = "1s"

[capture.applog]
kind = "tail"
path = "app.log"
start = "beginning"

[capture.level]
kind = "tail"
path = "level.log"
start = "beginning"
format = "json"

[[rule]]
name = "fatal"
on = "each"
when = '"FATAL" in applog'
action = "note"
message = "{applog}"

[[rule]]
name = "high"
when = 'level["value"] > 90'
action = "note"
message = 'surge {level["surge"]}'

[action.note]
kind = "append"
path = "alerts.jsonl"

[worker.doubler]
handlers = { double = "doubler:double" }

[process.idler]
argv = ["sleep", "3600"]
"""
HANDLER = """
import time
def double(task):
    time.sleep(0.01)
    return 2 * task.payload
"""
BEAT = 0.02  # each writes five log lines and a level, and submits a task


@dataclass
class Tally:
    causes: int = 0
    tasks: int = 0
    lost: list[str] = field(default_factory=list)
    fired_twice: list[str] = field(default_factory=list)
    appended_again: list[str] = field(default_factory=list)  # by a task that was run again
    tasks_lost: list[str] = field(default_factory=list)
    recoveries: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    @property
    def faults(self):
        return self.lost + self.fired_twice + self.appended_again + self.tasks_lost


class Stream(threading.Thread):
    """Steady input, with a note of what must come of it."""

    def __init__(self, directory, bus):
        super().__init__(daemon=True)
        self.directory, self.bus = directory, bus
        self.stopping = threading.Event()
        self.messages, self.tasks = [], {}

    def run(self):
        with (
            open(self.directory / "app.log", "a", buffering=1) as log,
            open(self.directory / "level.log", "a", buffering=1) as levels,
        ):
            while not self.stopping.wait(BEAT):
                beat = len(self.tasks)
                self.messages.append(f"FATAL {beat}")
                log.write(f"INFO {beat}\n" * 4 + f"FATAL {beat}\n")
                surge, moment = divmod(beat, 10)  # high for 7 beats of 10: one cause
                levels.write(json.dumps({"surge": surge, "value": 95 * (moment < 7)}) + "\n")
                if moment == 0:
                    self.messages.append(f"surge {surge}")
                self.tasks[self.bus.submit("double", beat)] = 2 * beat


def count_lasting(child):
    """Its processes that are replaced when killed, as the executor's spare ones are not."""
    names = []
    for each in child.children():
        with suppress(psutil.NoSuchProcess):
            names.append(each.name())
    return sum(bool(re.fullmatch(r"executor/[01]|(?!executor).*/\d+", name)) for name in names)


def kill_one(daemon, chance, among=None):
    """Kill a child, its keeper or one of its own children. Return which, and its time out."""
    name = chance.choice(among or sorted(daemon.processes()))
    child = psutil.Process(daemon.pid(name))
    helpers, lasting = child.children(), count_lasting(child)
    target = chance.choices(["child", "keeper", "helper"], [8, 1, 3 * bool(helpers)])[0]
    began = time.monotonic()
    if target == "helper":
        victim = chance.choice(helpers)
        with suppress(psutil.NoSuchProcess):
            victim.kill()
        eventually(lambda: not victim.is_running() and count_lasting(child) >= lasting)
        return f"{name}: a process of its", time.monotonic() - began
    (child if target == "child" else child.parent()).kill()
    daemon.pid(name, other_than=child.pid)
    return name, time.monotonic() - began


def kill_several(daemon, chance):
    pids = {name: daemon.pid(name) for name in chance.sample(sorted(daemon.processes()), 3)}
    for pid in pids.values():
        psutil.Process(pid).kill()
    name, dead = pids.popitem()
    pids[name] = eventually(lambda: (pid := daemon.processes()[name]["pid"]) != dead and pid)
    time.sleep(chance.uniform(0, BEAT))
    psutil.Process(pids[name]).kill()
    began = time.monotonic()
    for name, pid in pids.items():
        daemon.pid(name, other_than=pid)
    return "three, and one as it starts", time.monotonic() - began


def trial(directory, name, kills, seed):
    chance, tally = random.Random(seed), Tally()
    (directory / "doubler.py").write_text(HANDLER)
    with Daemon(directory, name, CONFIG) as daemon:
        stream = Stream(directory, TaskBus(daemon.board))
        stream.start()
        try:
            for _ in range(kills):
                time.sleep(chance.uniform(0, 2 * BEAT))
                kill = kill_several if chance.random() < 0.1 else kill_one
                victim, seconds = kill(daemon, chance)
                tally.recoveries[victim].append(seconds)
        finally:
            stream.stopping.set()
            stream.join()
        for task, expected in stream.tasks.items():
            try:
                assert stream.bus.result(task, timeout=20) == expected
            except (TaskFailed, TimeoutError) as error:
                tally.tasks_lost.append(f"{task}: {error}")
        with suppress(AssertionError):  # what is missing is counted below
            eventually(lambda: {m for m, _ in alerts(directory)} >= set(stream.messages))
    written = Counter(alerts(directory))
    decisions = Counter(message for message, _ in written)
    tally.causes, tally.tasks = len(stream.messages), len(stream.tasks)
    tally.lost = [message for message in stream.messages if message not in decisions]
    tally.fired_twice = list(decisions - Counter(stream.messages))
    tally.appended_again = [message for (message, _), times in written.items() if times > 1]
    return tally


def alerts(directory):
    """The message and the decision's id in each whole line of alerts.jsonl."""
    path = directory / "alerts.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [(record["message"], record["id"]) for record in map(json.loads, lines)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    name = f"kills-{uuid.uuid4().hex[:8]}"
    try:
        with tempfile.TemporaryDirectory() as folder:
            tally = trial(Path(folder), name, options.kills, options.seed)
    finally:
        Blackboard.remove(name)
    print(f"{'killed':30} {'times':>6} {'back in: median':>16} {'longest':>9}")
    for victim, times in sorted(tally.recoveries.items()):
        print(f"{victim:30} {len(times):6} {statistics.median(times):14.2f} s {max(times):7.2f} s")
    print(
        f"{tally.causes} causes: {len(tally.lost)} lost, {len(tally.fired_twice)} fired twice, "
        f"{len(tally.appended_again)} appended again. "
        f"{tally.tasks} tasks: {len(tally.tasks_lost)} lost."
    )
    raise SystemExit("\n".join(tally.faults[:20]) or 0)


if __name__ == "__main__":
    main()
