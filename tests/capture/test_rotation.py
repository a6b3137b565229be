"""Any number of rotations, at any moment, give every line once."""

import bz2
import copy
import gzip
import itertools
import lzma
import os
import random
import shutil
import subprocess
import time

import pytest

from shoald.kinds.capture import LineCapture, _rotations
from shoald.kinds.capture._followed_log import FollowedLog, file_time_now
from shoald.kinds.capture._logfile import LogFile
from tests.support import program

HISTORIES = int(os.environ.get("SHOAL_TEST_ROTATIONS", 150))
PACKERS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lambda d: lzma.compress(d, preset=0)}


class Host:
    """Stands for the capture, so that a test chooses when each step is taken."""

    def __init__(self, path):
        self.path, self.lines, self.alerts, self.marks, self.log = path, [], [], None, None
        self.start()

    def start(self):
        self.open_files = {}
        self.log = FollowedLog(self.path, self, file_time_now())
        self.log.begin(at_end=False) if self.marks is None else self.log.resume(*self.marks)
        self.moved()

    def stop(self):
        self.log.close()
        self.log = None

    def catch_up(self):
        if self.log is None:
            self.start()
        while self.log.step():
            pass
        return self.lines

    def open(self, path):
        return LogFile(path, LineCapture(), lambda: None)

    def watch(self, log, file):
        self.open_files[file.inode] = log

    def unwatch(self, file):
        del self.open_files[file.inode]

    def follower_of(self, inode):
        return self.open_files.get(inode)

    def publish(self, log, file, records):
        self.lines += [text for _, text in records]
        file.mark[0] = file.lines.settled
        self.moved()

    def moved(self):
        self.marks = copy.deepcopy((self.log.marks, self.log.past.times))

    def alert(self, message):
        self.alerts.append(message)


class Rotator:
    """Writes and rotates a log in one of the usual ways, with file times of its own."""

    def __init__(self, path, chance):
        self.path, self.count, self.written = path, 0, []
        self.now = time.time_ns() + 10**9
        self.copies = chance.random() < 0.5
        self.repeats = chance.random() < 0.1 and not self.copies
        self.naming = chance.choice(
            ["app.log.{down}", "app.log-{date}", "app-{date}.log", "app.log.{iso}", "app.log.{up}"]
        )
        self.suffix = chance.choice([None, *PACKERS])
        self.plain_kept = chance.choice([0, 1])
        self.keeps_times = self.naming.endswith("{up}") or self.repeats or chance.random() < 0.7
        self.directory = path.parent / chance.choice([".", ".", "old"])
        self.directory.mkdir(exist_ok=True)
        self.rotated = []
        path.touch()

    def stamp(self, path):
        self.now += 10**7
        os.utime(path, ns=(0, self.now))

    def write(self, lines, length):
        with self.path.open("a") as file:
            for _ in range(lines):
                self.written.append("again" if self.repeats else f"{len(self.written)};" * length)
                print(self.written[-1], file=file)
        self.stamp(self.path)

    def name(self, index, old=None):
        day = time.gmtime(1_770_000_000 + 86_400 * index)
        name = self.naming.format(
            down=self.count - index,
            up=index + 1,
            date=time.strftime("%Y%m%d", day),
            iso=time.strftime("%Y-%m-%d_%H", day),
        )
        return self.directory / (name + (old.suffix if old and old.suffix in PACKERS else ""))

    def rotate(self):
        self.count += 1
        self.rotated = [old.rename(self.name(n, old)) for n, old in enumerate(self.rotated)]
        self.rotated.append(self.name(self.count - 1))
        if self.copies:
            self.stamp(shutil.copy(self.path, self.rotated[-1]))
        else:
            self.path.rename(self.rotated[-1])
        self.path.write_text("")
        self.stamp(self.path)
        index = self.count - 1 - self.plain_kept
        if self.suffix and index >= 0:
            plain = self.rotated[index]
            packed = self.rotated[index] = plain.with_name(plain.name + self.suffix)
            packed.write_bytes(PACKERS[self.suffix](plain.read_bytes()))
            shutil.copystat(plain, packed) if self.keeps_times else self.stamp(packed)
            plain.unlink()


@pytest.mark.parametrize("clock_steps", [False, True])
def test_random_histories_give_every_line_once_and_in_order(tmp_path, clock_steps):
    for seed in range(HISTORIES):
        chance = random.Random(seed)
        (directory := tmp_path / str(seed)).mkdir()
        rotator, host = Rotator(directory / "app.log", chance), Host(directory / "app.log")
        for _ in range(chance.randrange(40)):
            if clock_steps and not rotator.repeats and chance.random() < 0.15:
                far = -86_400 if rotator.keeps_times else -3
                rotator.now += chance.choice([-3, -3, far, 3600]) * 10**9 + 1
            match chance.choice(["write", "write", "rotate", "step", "catch up", "stop or start"]):
                case "write":
                    rotator.write(chance.randint(1, 3), chance.choice([1, 1, 100, 15_000]))
                case "rotate":
                    rotator.rotate()
                case "step" if host.log:
                    host.log.step()
                case "catch up" if host.log:
                    host.catch_up()
                case "stop or start":
                    host.stop() if host.log else host.start()
        shown = [[line[:9] for line in each] for each in (host.catch_up(), rotator.written)]
        if clock_steps and rotator.naming.endswith(("{up}", "{down}")):
            shown = [sorted(each) for each in shown]  # a log's first numbers may run either way
        assert (shown[0], host.alerts) == (shown[1], []), f"seed {seed}"
        host.stop()
        shutil.rmtree(directory)


@pytest.mark.parametrize("names", [("app.log.2", "app.log.1"), ("app.log.1", "app.log.2")])
def test_two_renames_with_a_step_back_between_them_hide_no_line(tmp_path, names):
    (path := tmp_path / "app.log").touch()
    os.utime(path, (1000, 1000))
    host = Host(path)
    host.stop()
    path.rename(tmp_path / names[0])
    (second := tmp_path / names[1]).write_text("a\n")
    os.utime(second, (997, 997))
    path.write_text("b\n")
    assert (host.catch_up(), host.alerts) == (["a", "b"], [])
    host.stop()


def append(path, text):
    time.sleep(0.011)  # the clock that stamps files may tick as slowly as this
    with path.open("a") as file:
        file.write(text)


@pytest.fixture
def logrotate(tmp_path, monkeypatch):
    monkeypatch.setattr(_rotations, "LOGROTATE_CONFIG", tmp_path / "config")
    (tmp_path / "logs").mkdir(mode=0o755)
    (tmp_path / "logs/app.log").touch()
    rounds = itertools.count(1_770_000_000)

    def rotate(options):
        lines = options.format(round=next(rounds)).replace("; ", "\n")
        (tmp_path / "config").write_text(f"{tmp_path}/logs/*.log {{\nrotate 9\n{lines}\n}}\n")
        (tmp_path / "config").chmod(0o644)
        argv = [program("logrotate"), "--force", f"--state={tmp_path}/state", tmp_path / "config"]
        subprocess.run(argv, check=True)

    return rotate


@pytest.mark.parametrize("is_down", [True, False])
@pytest.mark.parametrize("method", ["create", "copytruncate"])
@pytest.mark.parametrize(
    "options",
    [
        "nocompress",
        "compress",
        "compress; delaycompress; start 0",
        "compress; extension .log",
        "compress; dateext; dateformat -{round}",
        "compress; compresscmd /usr/bin/zstd; compressext .zst",
        "olddir ../archive; createolddir",
    ],
)
def test_logrotate(tmp_path, logrotate, options, method, is_down):
    if "zstd" in options:
        program("zstd")
    host = Host(path := tmp_path / "logs/app.log")
    for lines in ["a", "b", "", "c"], ["d"], ["", "e", "f"]:
        if is_down:
            host.stop()
        for line in lines:
            append(path, line and f"{line}\n")
            logrotate(f"{method}; {options}")
        host.catch_up()
    append(path, "g\n")
    assert (host.catch_up(), host.alerts) == (list("abcdefg"), [])
    host.stop()


@pytest.mark.parametrize("is_down", [True, False])
def test_a_line_that_is_the_same_after_each_copytruncate_is_read_each_time(
    tmp_path, logrotate, is_down
):
    append(path := tmp_path / "logs/app.log", "failed\n")
    host = Host(path)
    for count in (1, 2, 3):
        assert host.catch_up() == ["failed"] * count
        if is_down:
            host.stop()
        logrotate("copytruncate")
        append(path, "failed\n")


def test_a_copy_that_is_not_followed_by_a_truncation_repeats_nothing(tmp_path, logrotate):
    append(path := tmp_path / "logs/app.log", "a\n")
    host = Host(path)
    host.catch_up()
    host.stop()
    logrotate("copy")
    assert host.catch_up() == ["a"]


@pytest.mark.parametrize("is_down", [True, False])
@pytest.mark.parametrize("method", ["create", "copytruncate"])
def test_rotations_that_were_deleted_unread_raise_an_alert(tmp_path, logrotate, method, is_down):
    append(path := tmp_path / "logs/app.log", "a\n")
    host = Host(path)
    host.catch_up()
    if is_down:
        host.stop()
    for line in "bcd":
        logrotate(f"{method}; rotate 1")
        append(path, f"{line}\n")
    assert host.catch_up() == list("acd")
    [alert] = host.alerts
    assert "are missed" in alert


def test_a_damaged_rotation_raises_an_alert_and_the_rest_are_read(tmp_path, logrotate):
    host = Host(path := tmp_path / "logs/app.log")
    host.stop()
    for line in "ab":
        append(path, f"{line}\n")
        logrotate("create; compress")
    damaged = path.with_name("app.log.2.gz")
    status = damaged.stat()
    damaged.write_bytes(b"not gzip")
    os.utime(damaged, ns=(0, status.st_mtime_ns))
    assert host.catch_up() == ["b"]
    assert host.alerts == [f"{damaged} is missed: Not a gzipped file (b'no')"]
