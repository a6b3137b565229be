"""What programs may rely on. surface.txt may grow, but whatever leaves it breaks somebody.

To add to it: python -m tests.test_surface > tests/surface.txt
"""

import inspect
import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from shoal import Blackboard
from shoald.cli import cli
from shoald.config import parse
from shoald.observer._api import Api
from shoald.observer._main_thread import MainThread
from shoald.process.context import Context
from tests.daemon.harness import shoal

NEVER_MADE_BY_USERS = {
    "AsyncBoard",
    "AsyncBus",
    "AsyncStream",
    "AsyncStreamReader",
    "BatchFunction",
    "Frame",
    "Lease",
    "Lock",
    "Simulation",
    "Stream",
    "StreamReader",
    "TaskFunction",
    "TaskFuture",
    "Transaction",
    "Watch",
}
DAEMON_ONLY = {"aiohttp", "click", "msgspec", "prometheus_client", "redis", "rich", "shoald"}


def signature(function):
    try:
        found = inspect.signature(function)
    except (TypeError, ValueError):
        return ""
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def library():
    for name in "shoal", "shoal.plans", "shoal.swarm", "shoald":
        module = import_module(name)
        for public in module.__all__:
            thing = getattr(module, public)
            yield f"{name}.{public}{'' if public in NEVER_MADE_BY_USERS else signature(thing)}"
            is_class = isinstance(thing, type) and not issubclass(thing, BaseException | tuple)
            if is_class and (name, public) != ("shoal.swarm", "Swarm"):
                members = (member for member in dir(thing) if not member.startswith("_"))
                yield from (f"{name}.{public}.{m}{signature(getattr(thing, m))}" for m in members)


def commands(command=cli, path="shoal"):
    options = [each.opts[-1] for each in command.params]
    yield " ".join([f"$ {path}", *options])
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), f"{path} {name}")


def config():
    whole = json.loads(shoal("check", "--schema").stdout)
    for table, schema in (whole["$defs"] | {"Config": whole}).items():
        yield " ".join([f"[{table}]", *schema.get("properties", ())])


def routes():
    with TemporaryDirectory() as folder, Blackboard(f"test-surface-{os.getpid()}") as board:
        Blackboard.remove(board.name)
        config = parse('name = "t"\nstate_dir = "."', Path(folder))
        api = Api(Context("observer", config, board), None, MainThread())
        for route in api.routes():
            yield " ".join(
                [route.method, route.path, *getattr(route.fields, "__struct_fields__", ())]
            )


def surface():
    return sorted([*library(), *commands(), *config(), *routes()])


def test_the_surface_is_as_pinned():
    assert surface() == Path(__file__).with_name("surface.txt").read_text().splitlines()


def test_the_library_loads_nothing_that_only_the_daemon_needs():
    code = "from shoal import *; import sys; print(*sys.modules)"
    assert not DAEMON_ONLY & set(subprocess.getoutput(f'{sys.executable} -c "{code}"').split())


if __name__ == "__main__":
    print(*surface(), sep="\n")
