"""The `shoal` command. A subcommand's module is imported only when it is used."""

import os
import sys
from importlib import import_module
from typing import NoReturn

import click

from shoal.errors import ShoalError
from shoald.process.terminal import printable

# For each section of the help: the modules of this package, and the commands that each defines.
COMMANDS = {
    "Run the daemon": {
        "init": ["init"],
        "run": ["run", "reload"],
        "demo": ["demo"],
        "check": ["check"],
        "unit": ["unit"],
        "help": ["help"],
    },
    "See how it is doing": {
        "status": ["status", "top"],
        "nodes": ["nodes"],
        "doctor": ["doctor"],
    },
    "Use the board": {
        "keys": ["ls", "get", "set", "rm", "watch"],
        "snapshot": ["snapshot", "restore"],
        "record": ["record", "replay"],
        "bench": ["bench"],
    },
    "Work with rules": {
        "why": ["why", "ack", "feedback", "mute"],
        "approve": ["approve", "deny"],
        "backtest": ["backtest"],
        "mcp": ["mcp"],
    },
    "Work with tasks": {
        "tasks": ["submit", "tasks"],
        "workers": ["workers"],
        "plan": ["plan"],
    },
    "Simulate": {
        "swarm": ["swarm"],
        "simulate": ["simulate", "sweep", "shadow"],
    },
}
_MODULES = {
    name: module
    for section in COMMANDS.values()
    for module, names in section.items()
    for name in names
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            from shoald.fields import nearest

            if ctx.resilient_parsing:
                return None
            ctx.fail(f'no command is called "{cmd_name}"{nearest(cmd_name, _MODULES)}')
        members = vars(import_module(f"{__name__}.{_MODULES[cmd_name]}")).values()
        commands = [m for m in members if isinstance(m, click.Command) and m.name == cmd_name]
        return commands[0]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in COMMANDS.items():
            commands = [self.get_command(ctx, name) for names in section.values() for name in names]
            with formatter.section(title):
                formatter.write_dl(
                    [(f"{c.name:8}", c.get_short_help_str(66)) for c in commands if c]
                )


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="shoal", message="shoal %(version)s")
def cli() -> None:
    """Run programs that sense, decide and act around a shared-memory blackboard."""


def main() -> NoReturn:
    """Run the command line. A user's mistake is one line on stderr and exit status 2."""
    # A standard stream that was closed must not lend its number to a board or a lock.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    try:
        status = cli.main(prog_name="shoal", standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        status = 0
    except click.ClickException as error:
        _refuse(" ".join(error.format_message().split()))
    except (click.Abort, KeyboardInterrupt):
        status = 130
    except BrokenPipeError:
        # Python flushes stdout once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    except OSError as error:
        _refuse(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except ShoalError as error:
        _refuse(str(error))
    sys.exit(status if isinstance(status, int) else 0)


def _refuse(why: str) -> NoReturn:
    click.echo(f"shoal: {printable(why)}", err=True)
    sys.exit(2)
