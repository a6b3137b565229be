import getpass
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from shoal import ShoalError
from shoald.config import parse
from shoald.pipeline import Pipeline
from shoald.unit import out_of_reach, unit_text
from tests.daemon.harness import Daemon, shoal
from tests.support import missing, program

NEEDY = """
state_dir = "/srv/my state/100%"
[capture.host]
kind = "host"
processes = ["nginx"]
[capture.journal]
kind = "journal"
[capture.door]
kind = "video"
source = 0
[capture.log]
kind = "tail"
path = "/tmp/app.log"
[action.note]
kind = "append"
path = "/home/ann/alerts/a.jsonl"
[observer]
listen = "127.0.0.1:80"
"""


def unit_lines(config, path=Path("/etc/shoal/a.toml"), user="shoal"):
    return unit_text(
        Pipeline.compile(parse(f'name = "a"\n{config}', path.parent, path)), user
    ).splitlines()


class Manager:
    """The other end of NOTIFY_SOCKET."""

    def __init__(self, address):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(address.replace("@", "\0"))
        self.socket.settimeout(30)
        self.lines = []
        self.env = {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "400000"}

    def next_with(self, line):
        while True:
            lines = self.socket.recv(65536).decode().split("\n")
            self.lines += lines
            if line in lines:
                return lines

    def heard(self, line):
        return line in self.lines or self.next_with(line)


@pytest.fixture(params=["abstract", "path"])
def manager(request, board_name, tmp_path_factory):
    folder = "@" if request.param == "abstract" else f"{tmp_path_factory.mktemp('n')}/"
    manager = Manager(folder + board_name)
    with manager.socket:
        yield manager


def test_systemd_hears_of_readiness_reload_and_stop(tmp_path, board_name, manager):
    config = """
    [process.env]
    argv = ["sh", "-c", "echo [$NOTIFY_SOCKET$WATCHDOG_USEC]; exec sleep 600"]
    [process.broken]
    argv = ["./absent"]
    """
    with Daemon(tmp_path, board_name, config, env=manager.env).unhealthy() as daemon:
        assert manager.next_with("READY=1")[1].startswith("STATUS=")
        failure = 'process.broken failed: the program "./absent" was not found'
        manager.heard(f"STATUS=1 of 2 processes running; {failure}")
        daemon.wait_for_log("[]")
        manager.next_with("WATCHDOG=1")
        daemon.configure("")
        daemon.process.send_signal(signal.SIGHUP)
        assert manager.next_with("RELOADING=1")[1].startswith("MONOTONIC_USEC=")
        assert manager.next_with("READY=1")[1] == "STATUS=0 of 0 processes running"
        daemon.process.terminate()
        manager.next_with("STOPPING=1")


def test_the_watchdog_goes_hungry_while_the_loop_is_stuck(tmp_path, board_name):
    manager = Manager(f"@{board_name}")
    with manager.socket, Daemon(tmp_path, board_name, "", env=manager.env) as daemon:
        manager.next_with("WATCHDOG=1")
        text = daemon.config_path.read_text()
        daemon.config_path.unlink()
        os.mkfifo(daemon.config_path)  # a reload blocks on it, as on a dead network mount
        daemon.process.send_signal(signal.SIGHUP)
        manager.next_with("RELOADING=1")
        manager.socket.settimeout(0.5)
        with pytest.raises(TimeoutError):
            manager.next_with("WATCHDOG=1")
        daemon.config_path.write_text(text)
        manager.socket.settimeout(30)
        manager.next_with("WATCHDOG=1")


@pytest.mark.parametrize("config", ["", NEEDY], ids=["bare", "needy"])
def test_systemd_accepts_the_unit_and_finds_it_hardened(tmp_path, config):
    (tmp_path / "a b.toml").write_text(f'name = "a"\n{config}')
    unit = tmp_path / "shoal-a.service"
    unit.write_text(shoal("unit", tmp_path / "a b.toml").stdout)

    def analyze(*args):
        command = [program("systemd-analyze"), *args, unit]
        return subprocess.run(command, capture_output=True, text=True)

    verified = analyze("verify")
    if "Failed to create directory" in verified.stderr:
        missing("root, or a machine that systemd has booted")
    assert verified.returncode == 0 and unit.name not in verified.stderr
    score = re.search(
        r"exposure level for \S+ (\d+\.\d)", analyze("security", "--offline=true").stdout
    )
    assert float(score[1]) <= 3.0
    assert not re.search("DynamicUser|RemoveIPC|ProcSubset", unit.read_text())


def test_the_unit_opens_only_what_the_config_needs(monkeypatch):
    monkeypatch.setattr("sys.executable", "/opt/shoal/bin/python")  # and not, say, under /tmp
    monkeypatch.setattr("shoal.__file__", "/opt/shoal/lib/shoal/__init__.py")
    bare, needy = unit_lines(""), unit_lines(NEEDY, user="ann")
    closed = {
        "PrivateDevices=yes",
        "PrivateTmp=yes",
        "ProtectProc=invisible",
        "CapabilityBoundingSet=",
    }
    assert closed <= set(bare) and not closed & set(needy)
    assert not any(line.startswith("ReadWritePaths") for line in bare)
    assert {
        "User=ann",
        "SupplementaryGroups=systemd-journal video",
        "DeviceAllow=char-video4linux rw",
        "ReadWritePaths=-/home/ann/alerts",
        'ReadWritePaths="-/srv/my state/100%%"',
        "ProtectHome=read-only",
        "AmbientCapabilities=CAP_NET_BIND_SERVICE",
    } <= set(needy)


def test_a_folder_that_the_user_cannot_enter_is_named(tmp_path):
    (tmp_path / "a.toml").touch()
    tmp_path.chmod(0o700)
    config = parse('name = "a"', tmp_path, tmp_path / "a.toml")
    assert any(map(tmp_path.resolve().is_relative_to, out_of_reach(config, "nobody-yet")))
    assert out_of_reach(config, getpass.getuser()) == {}
    assert f"the config at {config.path}" in str(out_of_reach(config, "nobody-yet"))


def test_a_path_or_a_user_cannot_add_to_the_unit():
    start = next(x for x in unit_lines("", Path('/etc/$A %n "b".toml')) if "ExecStart" in x)
    assert start.endswith(r' run "/etc/$$A %%n \"b\".toml"')
    with pytest.raises(ShoalError, match="control character"):
        unit_lines(r'state_dir = "/a\nUser=root"')
    with pytest.raises(ShoalError, match="not a user name"):
        unit_lines("", user="a\nUser=root")


def test_a_unit_loads_the_driver_of_a_camera_first():
    assert {"Wants=modprobe@videodev.service", "After=modprobe@videodev.service"} <= {
        *unit_lines(NEEDY)
    }


@pytest.mark.parametrize(
    ("word", "allowed"),
    [
        ("/dev/ttyUSB0", "char-ttyUSB"),
        ("--port=/dev/ttyACM1", "char-ttyACM"),
        ("cat /dev/ttyAMA0 2>/dev/null", "char-ttyAMA"),
        ("/dev/serial/by-id/usb-FTDI_0:1-port0", "char-ttyUSB"),
    ],
)
def test_a_unit_admits_a_serial_port_named_in_argv(word, allowed):
    lines = unit_lines(f'[process.gps]\nargv = ["read", "{word}"]')
    assert {f"DeviceAllow={allowed} rw", "SupplementaryGroups=dialout"} <= {*lines}
    assert "PrivateDevices=yes" not in lines and not any("/dev/null" in line for line in lines)


def test_a_unit_joins_the_group_that_may_enter_a_logs_directory(tmp_path):
    if os.geteuid():
        missing("root")
    (logs := tmp_path / "apache2").mkdir(0o750)
    shutil.chown(logs, group="adm")
    lines = unit_lines(f'[capture.log]\nkind = "tail"\npath = "{logs}/not/yet.log"')
    assert "SupplementaryGroups=adm" in lines


def test_a_kernel_without_pidfds_is_refused_at_the_start(tmp_path, board_name):
    (path := tmp_path / "a.toml").write_text(f'name = "{board_name}"')
    old = "import shoald.process.linux as l, shoald.cli as c; l._PIDFD_OPEN = 99999; c.main()"
    ran = subprocess.run([sys.executable, "-c", old, "run", path], capture_output=True, timeout=60)
    assert ran.returncode and b"needs Linux 5.3 or later" in ran.stderr
