"""`shoal init`."""

import json
import os
import re
import shlex
import socket
from pathlib import Path

import click

from shoal.errors import ShoalError
from shoald.cli._options import printable
from shoald.cli.demo import free_port

_MOST_MOUNTS = 8

_START = """\
# Check this file with `shoal check`, try it with `shoal run`, and install it with `shoal unit`.
name = {name}

[observer]
listen = "127.0.0.1:{port}"  # the dashboard

# Notices go to the log. To be paged, write kind = "notify" and urls = ["ntfy://${{TOPIC}}"].
[action.tell]
kind = "log"

# A capture writes keys, such as host.disk.percent. While it runs, `shoal ls` lists them.
[capture.host]
kind = "host"
{mounts}
# A rule fires once its condition has lasted, and not again until it has cleared.
[[rule]]
name = "disk-full"
for_each = "host.disk*.percent"
when = "it > 90"
for = "2m"
clear = "it < 85"
action = "tell"
resolved = "tell"
message = "{{it_key}} is at {{it:.0f}}%"

[[rule]]
name = "memory-low"
when = "host.memory.percent > 90"
for = "5m"
action = "tell"
message = "Memory is at {{host.memory.percent:.0f}}%"
"""

_TEMPERATURE = """
[[rule]]
name = "too-hot"
when = "host.temperature.max > 90"
for = "2m"
action = "tell"
message = "The hottest sensor is at {host.temperature.max:.0f} °C"
"""

_JOURNAL = """
[capture.errors]
kind = "journal"
priority = "err"

[[rule]]
name = "new-error"
on = "each"
when = 'novel(errors["message"])'  # an error that repeats is told once
action = "tell"
message = "{errors['identifier']}: {errors['message']}"
"""

_TEST = """
# `shoal check` runs tests on a virtual clock.
[[test]]
name = "a disk that stays full is reported once"
inputs = [{ at = "0s", set = { "host.disk.percent" = 95 } }]
until = "1h"
expect = [{ rule = "disk-full", outcome = "act", count = 1 }]
"""


@click.command()
@click.argument("path", metavar="[CONFIG]", default="app.toml", type=click.Path(path_type=Path))
def init(path: Path) -> None:
    """Write a first config that watches this machine.

    CONFIG is app.toml by default, and - prints it. A file that exists is never replaced.
    """
    if path.suffix == ".py":
        raise ShoalError(f"{path} would be read as Python, but this writes TOML: name it .toml")
    text = _starter_config()
    if str(path) == "-":
        click.echo(text, nl=False)
        return
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
    click.echo(printable(f"Wrote {path}. Start it with: shoal run {shlex.quote(str(path))}"))


def _starter_config() -> str:
    import psutil

    from shoald.kinds.capture.journal import can_read_journal

    name = re.sub(r"[^a-z0-9]+", "-", socket.gethostname().lower().partition(".")[0])
    mounts = json.dumps(_other_mounts(), ensure_ascii=False)
    start = _START.format(
        name=json.dumps(name[:32].strip("-") or "box"),
        port=free_port(),
        mounts="" if mounts == "[]" else f"mounts = {mounts}  # besides /\n",
    )
    temperature = _TEMPERATURE if any(psutil.sensors_temperatures().values()) else ""
    return start + temperature + (_JOURNAL if can_read_journal() else "") + _TEST


def _other_mounts() -> list[str]:
    """One folder for each disk that can fill up, apart from the root's."""
    import psutil

    from shoald.kinds.capture.host import key_part

    by_device: dict[str, str] = {}
    for disk in sorted(psutil.disk_partitions(), key=lambda disk: len(disk.mountpoint)):
        path = disk.mountpoint
        # A container mounts single files too, and a config reads "$" as the start of a variable.
        is_usable = path.isprintable() and "$" not in path and os.path.isdir(path)
        if is_usable and "rw" in disk.opts.split(","):
            by_device.setdefault(disk.device, path)
    by_key = {key_part(path): path for path in by_device.values() if path != "/"}
    return list(by_key.values())[:_MOST_MOUNTS]
