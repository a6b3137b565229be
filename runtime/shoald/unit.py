"""The systemd unit for a config: sandboxed, except where the config needs access."""

import grp
import math
import os
import pwd
import re
import shlex
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import shoal
from shoal.errors import ShoalError
from shoald.config import Config
from shoald.pipeline import Pipeline
from shoald.pipeline.processes import LIMITS, Stage

WATCHDOG_SECONDS = 30
_HOMES = ("/home", "/root", "/run/user")
_TEMPORARY = ("/tmp", "/var/tmp")
_DRIVERS = {
    "char-video4linux": "videodev",
    "char-ttyUSB": "usbserial",
    "char-ttyACM": "cdc_acm",
    "char-drm": "drm",
}
_USER = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,30}")

# Never DynamicUser or RemoveIPC, which delete the board, or ProcSubset, since `host` reads /proc.
_ALWAYS = """\
NoNewPrivileges=yes
ProtectSystem=strict
ProtectClock=yes
ProtectControlGroups=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
LockPersonality=yes
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
SystemCallArchitectures=native
SystemCallFilter=@system-service
SystemCallErrorNumber=EPERM
UMask=0027"""


def unit_text(pipeline: Pipeline, user: str) -> str:
    """The unit file for a config that was loaded from a file."""
    if not _USER.fullmatch(user):
        raise ShoalError(f"{user!r} is not a user name that systemd accepts")
    sections = (_preamble(pipeline, user), _service(pipeline, user), _sandbox(pipeline))
    lines = [line for section in sections for line in (*section, "")]
    if bad := next((line for line in lines if not line.isprintable()), None):
        raise ShoalError(f"a unit file cannot hold the control character in {bad!r}")
    return "\n".join([*lines, "[Install]", "WantedBy=multi-user.target"])


def out_of_reach(config: Config, user: str) -> dict[Path, str]:
    """What keeps `user` from the config or from Shoal, such as a home directory with mode 0700.

    Each comes with the file that it keeps them from. systemd would say no more than "203/EXEC".
    Access control lists are not looked at.
    """
    assert config.path is not None
    uid, groups = -1, []
    with suppress(KeyError):  # it may be added later
        account = pwd.getpwnam(user)
        uid, groups = account.pw_uid, os.getgrouplist(user, account.pw_gid)

    def is_closed(path: Path) -> bool:
        file = path.stat()
        shift = 6 if file.st_uid == uid else 3 if file.st_gid in groups else 0
        return uid != 0 and not file.st_mode >> shift & (os.X_OK if path.is_dir() else os.R_OK)

    needed = {"the config": str(config.path), "Python": sys.executable, "Shoal": shoal.__file__}
    found: dict[Path, str] = {}
    for what, name in needed.items():
        real = Path(name).resolve()
        if closed := next(filter(is_closed, [*reversed(real.parents), real]), None):
            link = "" if real == Path(name) else f", to which {name} leads"
            found.setdefault(closed, f"{what} at {real}{link}")
    return found


def _preamble(pipeline: Pipeline, user: str) -> Iterator[str]:
    config = pipeline.config
    yield "# Made by `shoal unit`. Make it again when the config's paths or devices change."
    yield f"# Save it in /etc/systemd/system as shoal.service, or shoal-{config.name}.service."
    yield "# It needs its user:"
    yield f"#   useradd --system --user-group --shell /usr/sbin/nologin {user}"
    if writable := _writable(pipeline):
        yield "# and that user must be able to write in:"
        yield from (f"#   {shlex.quote(str(path))}" for path in writable)
    yield ""
    yield "[Unit]"
    yield f"Description=Shoal daemon {config.name}"
    yield "After=network.target"
    # systemd drops a class of devices that no driver has registered by the time the unit starts.
    devices = {device for needs in pipeline.needs.values() for device in needs.devices}
    if drivers := sorted(f"modprobe@{_DRIVERS[d]}.service" for d in devices & _DRIVERS.keys()):
        yield from (f"{field}={' '.join(drivers)}" for field in ("Wants", "After"))
    yield "StartLimitIntervalSec=0"


def _service(pipeline: Pipeline, user: str) -> Iterator[str]:
    config = pipeline.config
    assert config.path is not None
    script = Path(sys.executable).with_name("shoal")
    shoal = [str(script)] if script.exists() else [sys.executable, "-P", "-m", "shoald"]
    specs = pipeline.processes.values()
    # The rules start before the sources, and each stage stops before the next.
    start = LIMITS.start + max((max(r.limits.start, r.limits.grace) for r in specs), default=0)
    stop = sum(max((r.limits.drain for r in specs if r.stage is s), default=0) for s in Stage)
    yield "[Service]"
    yield "Type=notify"
    yield f"ExecStart={_command(*shoal, 'run', str(config.path))}"
    yield f"ExecReload={_command(*shoal, 'reload', '--board', config.name)}"
    variables = config.path.with_suffix(".env")  # the config's `${VARIABLES}`
    yield f"EnvironmentFile=-{str(variables).replace('%', '%%')}"
    yield f"User={user}"
    if groups := sorted(set(_groups(pipeline))):
        yield f"SupplementaryGroups={' '.join(groups)}"
    yield f"StateDirectory=shoal/{config.name}"
    yield "StateDirectoryMode=0700"
    yield f"SyslogIdentifier=shoal-{config.name}"
    yield "Restart=always"
    yield "RestartSec=1"
    yield f"WatchdogSec={WATCHDOG_SECONDS}"
    yield f"TimeoutStartSec={math.ceil(start + stop) + 10}"  # it also bounds a reload
    yield f"TimeoutStopSec={math.ceil(stop) + 10}"
    yield "KillMode=mixed"
    yield "OOMPolicy=continue"


def _sandbox(pipeline: Pipeline) -> Iterator[str]:
    needs = pipeline.needs.values()
    paths = [pipeline.config.directory, Path(sys.executable), Path(shoal.__file__)]
    paths += [path for each in needs for path in (*each.reads, *each.visible)]
    paths += _writable(pipeline)
    paths += [path.resolve() for path in paths]
    yield from _ALWAYS.splitlines()
    yield f"ProtectHome={'read-only' if _any_within(paths, _HOMES) else 'yes'}"
    if not _any_within(paths, _TEMPORARY):
        yield "PrivateTmp=yes"
    if not any(each.sees_processes for each in needs):
        yield "ProtectProc=invisible"
    # With "-", a missing directory gets Shoal's message, and not systemd's "226/NAMESPACE".
    yield from (f"ReadWritePaths={_quote(f'-{path}')}" for path in _writable(pipeline))
    if devices := sorted({device for each in needs for device in each.devices}):
        yield "DevicePolicy=closed"
        yield from (f"DeviceAllow={device} rw" for device in devices)
    else:
        yield "PrivateDevices=yes"
    if any(port < 1024 for each in needs for port in each.ports):
        yield "AmbientCapabilities=CAP_NET_BIND_SERVICE"
        yield "CapabilityBoundingSet=CAP_NET_BIND_SERVICE"
    else:
        yield "CapabilityBoundingSet="


def _writable(pipeline: Pipeline) -> list[Path]:
    paths = {path.parent for needs in pipeline.needs.values() for path in needs.writes}
    if pipeline.config.state_dir_given:
        paths.add(pipeline.config.state_dir)
    return sorted({Path(os.path.normpath(path)) for path in paths})


def _groups(pipeline: Pipeline) -> Iterator[str]:
    if pipeline.config.board.group:
        yield pipeline.config.board.group
    for needs in pipeline.needs.values():
        yield from needs.groups
        for path in needs.reads:
            for each in {path, *path.parents, *path.resolve().parents}:
                yield from _group_that_admits(each)
        for device in map(Path, needs.devices):
            if os.path.exists(device) and device.is_char_device():  # never a disk's group
                yield from _group_that_admits(device)


def _group_that_admits(path: Path) -> Iterator[str]:
    """The group that may read or enter it where others may not, as "adm" under /var/log."""
    with suppress(OSError, KeyError):
        file = path.stat()
        bit = stat.S_IXOTH if stat.S_ISDIR(file.st_mode) else stat.S_IROTH
        if file.st_gid and file.st_mode & bit << 3 and not file.st_mode & bit:
            yield grp.getgrgid(file.st_gid).gr_name


def _any_within(paths: list[Path], roots: tuple[str, ...]) -> bool:
    return any(path.is_relative_to(root) for path in paths for root in roots)


def _command(program: str, *arguments: str) -> str:
    return " ".join([_quote(program), *(_quote(word.replace("$", "$$")) for word in arguments)])


def _quote(word: str) -> str:
    """One word of a unit file, in which "%" would begin a specifier."""
    word = word.replace("%", "%%")
    if re.fullmatch(r"[\w@%$+=:,./-]+", word):
        return word
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"') + '"'
