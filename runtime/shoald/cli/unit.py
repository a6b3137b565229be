"""`shoal unit`."""

from pathlib import Path

import click

from shoald.cli._options import config_argument, printable


@click.command()
@config_argument
@click.option("--user", default="shoal", show_default=True, help="The system user to run as.")
def unit(config_path: Path, user: str) -> None:
    """Print a hardened systemd unit for CONFIG."""
    from shoald.config import load
    from shoald.pipeline import Pipeline
    from shoald.unit import out_of_reach, unit_text

    config = load(config_path)
    click.echo(unit_text(Pipeline.compile(config), user))
    for path, needed in out_of_reach(config, user).items():
        why = f"the service would not start: {path} is closed to {user}, who needs {needed}"
        click.echo(f"shoal: warning: {printable(why)}", err=True)
