"""`shoal unit`."""

from pathlib import Path

import click

from shoald.cli._options import config_argument, printable


@click.command()
@config_argument
@click.option("--user", default="shoal", show_default=True, help="The system user to run as.")
def unit(config_path: Path, user: str) -> None:
    """Print a hardened systemd unit for CONFIG.

    It runs as a static system user, with no capabilities, a read-only file system and a system call
    filter. `systemd-analyze security` of systemd 252 scores that 1.5, where 10 is the most exposed.
    The state is in /var/lib/shoal/NAME, unless the config sets `state_dir`. This warns if the user
    cannot reach the config or Shoal itself, as in a closed home directory.

    The directory of a `state_dir` or of an `append` action is made writable; create it, and give it
    to the user. /home and /tmp are hidden unless the config has a path there.

    A `journal` capture brings the group systemd-journal. A file that only its group may read, or
    that is in such a directory, brings that group.

    A camera or a worker with a GPU brings that class of device and its group, and the camera's
    driver is loaded first. A device in an `argv` brings that device and its group, and a serial
    port brings its whole class and the group dialout.

    Other users' processes are visible only if the config watches `processes`, or runs code of your
    own. A port below 1024 brings CAP_NET_BIND_SERVICE.

    The service is ready once every process is ready or has failed once, and `systemctl status`
    names any that is failing. The supervisor's own loop feeds a watchdog of 30 s. If that loop is
    stuck, the log shows where as systemd restarts it. `systemctl reload` fails if the config is
    refused.
    """
    from shoald.config import load
    from shoald.pipeline import Pipeline
    from shoald.unit import out_of_reach, unit_text

    config = load(config_path)
    click.echo(unit_text(Pipeline.compile(config), user))
    for path, needed in out_of_reach(config, user).items():
        why = f"the service would not start: {path} is closed to {user}, who needs {needed}"
        click.echo(f"shoal: warning: {printable(why)}", err=True)
