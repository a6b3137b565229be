"""`host`: the machine's load, and that of named mounts, processes and systemd units."""

import os
import re
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any, ClassVar, TypeVar

import psutil

from shoal import cgroup
from shoald.fields import ConfigError, Period
from shoald.kinds.capture._base import KEY_PART, Capture, CapturedKeys, History
from shoald.kinds.capture._feed import Feed
from shoald.needs import Needs

Values = dict[str, object]

_Named = TypeVar("_Named", str, Path)

_FIRST_SPAN_SECONDS = 0.1  # a percentage of CPU time needs a span to be measured over
_MOUNT_SECONDS = 5.0
_UNIT_PROPERTIES = "LoadState,ActiveState,MemoryCurrent,CPUUsageNSec,NRestarts,TasksCurrent"
_UNIT_COUNTS = {"memory": "MemoryCurrent", "restarts": "NRestarts", "tasks": "TasksCurrent"}
_NOT_SET = 2**64 - 1


class HostCapture(Capture, frozen=True, kw_only=True, tag="host"):
    """This machine's load, and that of each named mount, process and systemd unit `X`.

    `mounts`, `processes` and `units` are each a table that names its items, as in
    `{ web = "nginx" }`, or a list. In a list, `"/mnt/backup"` is named `mnt_backup`, and
    `"app.service"` is named `app`.

    One reading is one transaction. A key that can no longer be measured is deleted, so rules find
    it unknown. Disks are counted as `df` does. A mount that does not answer in 5 s, such as a dead
    NFS share, counts as not `mounted` until it does. A process's figures are summed over all that
    have its program or script name. A unit's come from `systemctl show`.

    In a container that is limited to less than the machine, `cpu.*` and `memory.*` are measured
    against its limits, and `cpu.count` may be a fraction. The load and swap are still the
    machine's.
    """

    history: History = 64
    every: Period = 5.0
    """The time between readings."""
    mounts: dict[str, Path] | tuple[Path, ...] = ()
    """File systems to watch, besides the root."""
    processes: dict[str, str] | tuple[str, ...] = ()
    """Programs to watch, by name."""
    units: dict[str, str] | tuple[str, ...] = ()
    """The systemd units to watch."""

    key_meanings: ClassVar = {
        "NAME.cpu.percent": "The use since the last reading, 0 to 100.",
        "NAME.cpu.count": "The number of CPUs.",
        "NAME.memory.percent": "The memory in use.",
        "NAME.memory.available": "The bytes available.",
        "NAME.swap.percent": "The swap in use.",
        "NAME.load.one": "The load average over a minute.",
        "NAME.load.five": "The load average over five minutes.",
        "NAME.load.fifteen": "The load average over fifteen minutes.",
        "NAME.disk.percent": "The root file system's space in use.",
        "NAME.disk.free": "Its free bytes.",
        "NAME.disk.inodes": "The percentage of its inodes in use.",
        "NAME.disk.X.percent": "The same for each of `mounts`.",
        "NAME.disk.X.free": "Its free bytes.",
        "NAME.disk.X.inodes": "The percentage of its inodes in use.",
        "NAME.disk.X.mounted": "Whether it is a mount point.",
        "NAME.network.sent": "Bytes sent a second, without loopback.",
        "NAME.network.received": "Bytes received a second.",
        "NAME.temperature.*": "The hottest sensor of each chip in °C, and their `max`.",
        "NAME.process.X.running": "Whether one of `processes` is running.",
        "NAME.process.X.count": "How many there are.",
        "NAME.process.X.cpu": "Their CPU use, where 100 is one core.",
        "NAME.process.X.memory": "Their resident bytes.",
        "NAME.unit.X.active": "Whether one of `units` is active.",
        "NAME.unit.X.state": 'Its state, or `"not-found"`.',
        "NAME.unit.X.cpu": "Its CPU use.",
        "NAME.unit.X.memory": "Its bytes of memory.",
        "NAME.unit.X.tasks": "Its processes and threads.",
        "NAME.unit.X.restarts": "How often systemd restarted it.",
    }

    def check(self) -> None:
        for field in "mounts", "processes", "units":
            written = getattr(self, field)
            if len(named := _by_name(written)) < len(written):
                why = 'two of them would share a key: name each, as in { name = "..." }'
                raise ConfigError(field, why)
            for name in named:
                if not KEY_PART.fullmatch(name):
                    why = 'a name is up to 40 letters, digits, "_" and "-"'
                    raise ConfigError(f"{field}.{name}", why)
        for unit in _by_name(self.units).values():
            if not unit or re.search(r"[*?\[\s]", unit):
                raise ConfigError("units", f'"{unit}" is not the name of one unit')

    def keys(self, name: str) -> CapturedKeys:
        named: dict[str, Any] = {"disk": self.mounts, "process": self.processes, "unit": self.units}
        only: list[str] = []
        for key in self.key_meanings:
            rest = key.removeprefix("NAME.")
            group, has_items, reading = rest.partition(".X.")
            if has_items:
                only += (f"{name}.{group}.{item}.{reading}" for item in _by_name(named[group]))
            else:
                only.append(f"{name}.{rest}")
        return CapturedKeys((f"{name}.*",), only=tuple(only), can_wait=False)

    def needs(self, directory: Path) -> Needs:
        return Needs(visible=[*_by_name(self.mounts).values()], sees_processes=bool(self.processes))

    def run(self, feed: Feed) -> None:
        sources: list[Callable[[], Values]] = [
            partial(_machine, _Rates()),
            partial(_container, _Rates()),
            _Mounts(_by_name(self.mounts), feed.bad).read,
            partial(_processes, _by_name(self.processes)),
            _Units(_by_name(self.units), feed.bad).read,
        ]
        for source in sources:  # rates and percentages need an earlier reading
            source()
        feed.sleep(_FIRST_SPAN_SECONDS)
        written = {
            key
            for group in ("disk", "process", "unit", "temperature")
            for key in feed.board.keys(f"{feed.name}.{group}.*")
        }
        due = time.monotonic()
        while True:
            readings = {
                f"{feed.name}.{key}": value for source in sources for key, value in source().items()
            }
            feed.offer("a reading", readings)
            # What can no longer be measured must become unknown, and not hold its last value.
            for key in written.difference(readings):
                feed.board.delete(key)
            written = set(readings)
            feed.context.ready()
            due = feed.next_period(due, self.every)


def key_part(text: str) -> str:
    """`text` as one part of a key that a rule can spell: "/var/log" gives "var_log"."""
    word = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:32] or "root"
    return f"_{word}" if word[0].isdigit() else word


def _by_name(items: Mapping[str, _Named] | Sequence[_Named]) -> dict[str, _Named]:
    if isinstance(items, Mapping):
        return dict(items)
    return {key_part(str(item).removesuffix(".service")): item for item in items}


class _Rates:
    """Turns counters into their growth a second since the last reading."""

    def __init__(self) -> None:
        self._last: Mapping[str, float] = {}
        self._time = 0.0

    def of(self, counters: Mapping[str, float]) -> dict[str, float]:
        now = time.monotonic()
        rates = {
            name: (count - self._last[name]) / (now - self._time)
            for name, count in counters.items()
            if count >= self._last.get(name, count + 1)
        }
        self._last, self._time = counters, now
        return rates


def _machine(rates: _Rates) -> Values:
    memory = psutil.virtual_memory()
    one, five, fifteen = os.getloadavg()
    cards = [card for name, card in psutil.net_io_counters(pernic=True).items() if name != "lo"]
    traffic = {
        "network.sent": sum(card.bytes_sent for card in cards),
        "network.received": sum(card.bytes_recv for card in cards),
    }
    return {
        "cpu.percent": psutil.cpu_percent(),
        "cpu.count": os.cpu_count(),
        "memory.percent": memory.percent,
        "memory.available": memory.available,
        "swap.percent": psutil.swap_memory().percent,
        "load.one": round(one, 2),
        "load.five": round(five, 2),
        "load.fifteen": round(fifteen, 2),
        **_disk("disk", Path("/")),
        **{key: round(rate) for key, rate in rates.of(traffic).items()},
        **_temperatures(),
    }


def _container(rates: _Rates) -> Values:
    """In a container with limits, these replace the machine's readings."""
    readings: Values = {}
    if cpu := cgroup.container_cpu():
        readings["cpu.count"] = cpu.limit
        for key, cores in rates.of({"cpu.percent": cpu.used}).items():
            readings[key] = round(min(100.0, 100 * cores / cpu.limit), 1)
    if memory := cgroup.container_memory():
        readings["memory.percent"] = round(100 * memory.used / memory.limit, 1)
        readings["memory.available"] = max(0, int(memory.limit - memory.used))
    return readings


def _temperatures() -> Values:
    """The hottest sensor of each chip, and of all."""
    chips = {
        f"temperature.{key_part(chip)}": max(sensor.current for sensor in sensors)
        for chip, sensors in psutil.sensors_temperatures().items()
        if sensors
    }
    return {**chips, "temperature.max": max(chips.values())} if chips else {}


def _disk(prefix: str, path: Path) -> Values:
    """As `df` counts: the blocks that are reserved for root are neither used nor free."""
    status = os.statvfs(path)
    used = status.f_blocks - status.f_bfree
    readings: Values = {f"{prefix}.free": status.f_bavail * status.f_frsize}
    if used + status.f_bavail:
        readings[f"{prefix}.percent"] = round(100 * used / (used + status.f_bavail), 1)
    if status.f_files:
        readings[f"{prefix}.inodes"] = round(100 * (1 - status.f_ffree / status.f_files), 1)
    return readings


class _Mounts:
    """Each mount is read on a thread, since one whose server is gone blocks for ever."""

    def __init__(self, mounts: Mapping[str, Path], on_bad: Callable[[str], None]) -> None:
        self._mounts = mounts
        self._on_bad = on_bad
        self._hung: dict[str, Thread] = {}

    def read(self) -> Values:
        self._hung = {name: thread for name, thread in self._hung.items() if thread.is_alive()}
        answers: dict[str, Values] = {}

        def ask(name: str, path: Path) -> None:
            answer: Values = {f"disk.{name}.mounted": os.path.ismount(path)}
            with suppress(OSError):
                answer |= _disk(f"disk.{name}", path)
            answers[name] = answer

        threads = {
            name: Thread(target=ask, args=(name, path), daemon=True)
            for name, path in self._mounts.items()
            if name not in self._hung
        }
        for thread in threads.values():
            thread.start()
        readings: Values = {}
        deadline = time.monotonic() + _MOUNT_SECONDS
        for name, thread in threads.items():
            thread.join(max(0.0, deadline - time.monotonic()))
            if name in answers:
                readings |= answers[name]
            else:
                self._hung[name] = thread
                self._on_bad(f"{self._mounts[name]} has not answered in {_MOUNT_SECONDS:g} s")
        return {f"disk.{name}.mounted": False for name in self._hung} | readings


def _processes(programs: Mapping[str, str]) -> Values:
    """Sums over the processes whose program, or the script that it runs, has a given name."""
    if not programs:
        return {}
    found: dict[str, list[tuple[float, int]]] = {name: [] for name in programs}
    for process in psutil.process_iter():
        with suppress(psutil.Error), process.oneshot():
            known_as = _names_of(process)
            names = [name for name, program in programs.items() if program in known_as]
            if names and process.status() != psutil.STATUS_ZOMBIE:
                load = process.cpu_percent(), process.memory_info().rss
                for name in names:
                    found[name].append(load)
    readings: Values = {}
    for name, loads in found.items():
        readings[f"process.{name}.running"] = bool(loads)
        readings[f"process.{name}.count"] = len(loads)
        readings[f"process.{name}.cpu"] = round(sum((cpu for cpu, _ in loads), 0.0), 1)
        readings[f"process.{name}.memory"] = sum(memory for _, memory in loads)
    return readings


def _names_of(process: psutil.Process) -> set[str]:
    name, argv = process.name(), process.cmdline()
    words = argv[:1]
    if re.fullmatch(r"(python|perl|ruby|node|php|java|bash|dash|sh)[\d.]*", name):
        words += [word for word in argv[1:] if not word.startswith("-")][:1]
    return {name, *words, *map(os.path.basename, words)}


class _Units:
    def __init__(self, units: Mapping[str, str], on_bad: Callable[[str], None]) -> None:
        self._units = units
        self._on_bad = on_bad
        self._rates = _Rates()
        self._trouble = ""

    def read(self) -> Values:
        readings: Values = {}
        busy = {}
        for name, unit in zip(self._units, self._show(), strict=False):
            known = unit.get("LoadState") != "not-found"
            state = unit.get("ActiveState") if known else "not-found"
            readings[f"unit.{name}.state"] = state
            readings[f"unit.{name}.active"] = state in ("active", "reloading")
            counts = {
                field: int(text)
                for field, text in unit.items()
                if text.isdigit() and int(text) != _NOT_SET
            }
            for key, field in _UNIT_COUNTS.items():
                if field in counts:
                    readings[f"unit.{name}.{key}"] = counts[field]
            if "CPUUsageNSec" in counts:
                busy[f"unit.{name}.cpu"] = counts["CPUUsageNSec"] / 1e7
        return readings | {key: round(rate, 1) for key, rate in self._rates.of(busy).items()}

    def _show(self) -> list[dict[str, str]]:
        """The properties of each unit, in order. A lasting failure is reported once."""
        if not self._units:
            return []
        argv = ["systemctl", "show", f"--property={_UNIT_PROPERTIES}", "--", *self._units.values()]
        try:
            shown = subprocess.run(argv, capture_output=True, text=True, timeout=5.0, check=True)
        except (OSError, subprocess.SubprocessError) as error:
            trouble = " ".join(str(getattr(error, "stderr", None) or error).split())
            if trouble != self._trouble:
                self._on_bad(f"cannot read the units: {trouble}")
            self._trouble = trouble
            return []
        self._trouble = ""
        return [dict(re.findall(r"(\w+)=(.*)", block)) for block in shown.stdout.split("\n\n")]
