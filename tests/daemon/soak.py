"""The soak: everything together under load, to see whether anything grows without end.

    python -m tests.daemon.soak 70m

The first half has a kill or a reload every few seconds. A restart would hide a leak, so the second
half reloads and kills only the detector and one capture. A measure has levelled off if its peak in
the last sixth of the run is close to that in the sixth before. Caches and histories take some
minutes to fill, so a run under ten minutes reports growth and does not fail for it. The journal
takes an hour, so it is judged apart, by the minutes that the run has beyond that.

It needs redis-server and mosquitto, and asks the model at SHOAL_TEST_LLM_URL if that is set.
"""

import argparse
import random
import re
import shutil
import sqlite3
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter, defaultdict
from contextlib import closing, suppress
from pathlib import Path

import psutil
import redis

from shoal import Blackboard, BoardNotFound
from shoal.units import format_duration, parse_duration
from tests.daemon.harness import Daemon
from tests.daemon.kills import alerts, kill_one
from tests.daemon.soak_load import Load, servers
from tests.support import eventually

APP = Path(__file__).with_name("soaked")
EXPENDABLE = ["process.detector", "capture.clock"]
SPARE = re.compile(r"executor/([2-9]|\d\d+)|python|date|true")
JUDGED_FROM_SECONDS = 600
SLACK = 1.01
NOISE = {
    "MiB": 1.0,
    "descriptors": 4,
    "threads": 2,
    "keys": 100,
    "processes": 4,
}  # allowed on top of SLACK
JOURNAL = "state journal.db"
JOURNAL_FULL_MINUTES = 62  # the tasks of actions are remembered for an hour, and then pruned
PRUNED_WITHIN_SECONDS = 180
CUT_SHORT = "restart failed: worker executor/# died"  # a command is not retried after a kill
MIB = 2**20


def lasting_processes(daemon):
    """Each by its name. Spare workers and commands come and go, so they are only counted."""
    supervisor = psutil.Process(daemon.process.pid)
    for process in supervisor, *supervisor.children(recursive=True):
        with suppress(psutil.Error):
            name = "supervisor" if process is supervisor else process.name()
            if name not in EXPENDABLE and not SPARE.fullmatch(name):
                yield name, process


def measures(daemon, hive):
    """Each is (what, unit): amount. Memory is anonymous pages, so the board is apart."""
    found = Counter()
    for name, process in lasting_processes(daemon):
        with suppress(psutil.Error, OSError, TypeError):  # it has just ended
            status = Path(f"/proc/{process.pid}/status").read_text()
            found[name, "MiB"] += int(re.search(r"RssAnon:\s*(\d+)", status)[1]) / 1024
            found[name, "descriptors"] += process.num_fds()
            found[name, "threads"] += process.num_threads()
    found["daemon", "processes"] = len(psutil.Process(daemon.process.pid).children(recursive=True))
    stats = daemon.board.stats(keys=False)
    found["board", "keys"] = stats["key_count"]
    found["board", "MiB"] = stats["memory"]["used"] / MIB
    found["Redis", "keys"] = hive.dbsize()
    found["Redis", "MiB"] = hive.info("memory")["used_memory"] / MIB
    for path in daemon.state_dir.rglob("[!.]*"):
        with suppress(FileNotFoundError):
            entry = path.relative_to(daemon.state_dir).parts[0].partition("-")[0]
            found[f"state {entry.removesuffix('.lock')}", "MiB"] += path.stat().st_size / MIB
    return found


class Peaks(threading.Thread):
    """The highest value of each measure, in each sixth of the run."""

    def __init__(self, daemon, hive, seconds):
        super().__init__(daemon=True)
        self.sixths = defaultdict(lambda: [0] * 6)
        self.journal = defaultdict(float)  # its peak in each minute
        self._daemon, self._hive, self._seconds = daemon, hive, seconds

    def run(self):
        began = time.monotonic()
        while (sixth := int(6 * (time.monotonic() - began) / self._seconds)) < 6:
            for measure, amount in measures(self._daemon, self._hive).items():
                if measure[0] == JOURNAL:
                    peaks, at = self.journal, int(time.monotonic() - began) // 60
                else:
                    peaks, at = self.sixths[measure], sixth
                peaks[at] = max(peaks[at], amount)
            time.sleep(1)


def disturb(daemon, config, seconds, chance):
    """Kill and reload until the time is up, and count both."""
    done, began = Counter(), time.monotonic()
    while (elapsed := time.monotonic() - began) < seconds:
        print(f"{elapsed:.0f} of {seconds:.0f} s: {dict(done)}", end="\r", file=sys.stderr)
        rough = elapsed < seconds / 2
        if chance.random() < 0.25:
            config = re.sub(r'"\+%s\d*"', f'"+%s{done.total()}"', config)
            if rough:
                config = re.sub(r'"1s"\) > 0\.5\d*', f'"1s") > 0.50{done.total()}', config)
            assert daemon.reload(config)["error"] is None
            done["reloads"] += 1
        else:
            kill_one(daemon, chance, among=None if rough else EXPENDABLE)
            done["kills"] += 1
        time.sleep(chance.uniform(0, 4))
    print(file=sys.stderr)
    return done


def report_growth(sixths):
    """Print the peaks, and return the measures that are still growing."""
    growing, constant = [], 0
    print(f"{'peak in each sixth of the run':40}" + "".join(f"{n:9}" for n in range(1, 7)))
    for (what, unit), peaks in sorted(sixths.items(), key=lambda item: item[0][::-1]):
        if peaks[5] <= peaks[4] * SLACK + NOISE[unit]:
            verdict = "level"
        else:
            verdict = "GROWING"
            growing.append(f"{what}, {unit}: still growing")
        if max(peaks) - min(peaks) < 0.1:
            constant += 1
            continue
        figures = "".join(f"{peak:9.{int(unit == 'MiB')}f}" for peak in peaks)
        print(f"{f'{what}, {unit}':40}{figures}  {verdict}")
    print(f"{constant} more measures did not change.")
    return growing


def report_journal(minutes):
    """Print its size, and return a fault if it kept a fifth of its pace after it had filled."""
    sizes = list(minutes.values())
    print("The journal's MiB in each minute:", *(f"{size:.1f}" for size in sizes))
    if len(sizes) < JOURNAL_FULL_MINUTES + 5:
        print("That is too short a run for it to level off.")
        return []
    full, later = sizes[JOURNAL_FULL_MINUTES], len(sizes) - 1 - JOURNAL_FULL_MINUTES
    before, after = (full - sizes[0]) / JOURNAL_FULL_MINUTES, (sizes[-1] - full) / later
    print(f"It grew by {before:.2f} MiB a minute as it filled, and then by {after:.2f}.")
    return ["the journal: still growing"] if after > before / 5 else []


def unpruned(daemon):
    with closing(sqlite3.connect(daemon.state_dir / "journal.db")) as journal:
        query = "SELECT count(*) FROM tasks WHERE expires < ?"
        return journal.execute(query, [time.time() - PRUNED_WITHIN_SECONDS]).fetchone()[0]


def soak(directory, name, seconds, seed):
    """Run it, print the report, and return the faults."""
    shutil.copy(APP / "parts.py", directory)
    (directory / "app.log").touch()
    config = (APP / "shoal.toml").read_text()
    with servers(directory) as env, Daemon(directory, name, config, env=env) as daemon:
        peaks = Peaks(daemon, redis.Redis.from_url(env["SOAK_REDIS_URL"]), seconds)
        with Load(directory, daemon.board, int(env["SOAK_MQTT_PORT"])) as load:
            peaks.start()
            done = disturb(daemon, config, seconds, random.Random(seed))
            peaks.join()
        with suppress(AssertionError):  # what is missing is counted below
            eventually(lambda: len(alerts(directory)) >= len(load.fatal))
            eventually(lambda: daemon.board.get("numbers.counted") == load.items)
        missed = load.items - daemon.board.get("numbers.counted", 0)
        status, structure = daemon.stop(), daemon.board.check()
    growing = report_growth(peaks.sixths) + report_journal(peaks.journal)
    written, due = Counter(message for message, _ in alerts(directory)), Counter(load.fatal)
    troubles = Counter(
        (record["level"], re.sub(r"[\da-f]*\d[\da-f]*", "#", record["message"])[:120])
        for record in daemon.logs()
        if record["level"] != "info" and "killed by SIGKILL" not in record["message"]
    )
    print("\nIn the log, apart from the kills:")
    for (level, message), times in troubles.most_common(20):
        print(f"{times:6} {level}: {message}")
    print(
        f"\n{format_duration(seconds)}, {done['kills']} kills, {done['reloads']} reloads: "
        f"{due.total()} fatal lines, {load.tasks} tasks, {load.plans} plans, "
        f"{load.items} stream items, {load.approvals} approvals. "
        f"board.check(): {structure or 'clean'}"
    )
    counted = {
        "fatal lines were lost": (due - written).total(),
        "fatal lines were written twice": (written - due).total(),
        "stream items came after one that was missed": missed,
        "expired tasks were left in the journal": unpruned(daemon),
        "errors were logged": sum(
            times
            for (level, message), times in troubles.items()
            if level != "warning" and not message.startswith(CUT_SHORT)
        ),
        "was the daemon's exit status": status,
    }
    faults = [*structure, *load.faults, *(f"{n} {what}" for what, n in counted.items() if n)]
    return faults + (growing if seconds >= JUDGED_FROM_SECONDS else [])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("duration", type=parse_duration, help="such as 80s or 30m")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    name, directory = f"soak-{uuid.uuid4().hex[:8]}", Path(tempfile.mkdtemp(prefix="shoal-soak-"))
    try:
        faults = soak(directory, name, options.duration, options.seed)
    finally:
        with suppress(BoardNotFound):
            Blackboard.remove(name)
    if faults:
        raise SystemExit("\n".join([*faults[:30], f"FAILED. The log and state are in {directory}"]))
    shutil.rmtree(directory)
    print("No faults.")


if __name__ == "__main__":
    main()
