"""`shoal demo`."""

import json
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from shoald.cli._options import DURATION
from shoald.process import keys

if TYPE_CHECKING:
    from shoal.board import Blackboard
    from shoald.config import Config

USUAL_PORT = 8420
CONFIG = Path(__file__).parent.with_name("demo") / "demo.toml"


@click.command()
@click.option("--for", "duration", type=DURATION, help="Stop this long after becoming ready.")
@click.option("--board", "name", metavar="NAME", help="Its board. Default: demo, if that is free.")
@click.option("--port", type=click.IntRange(0, 65535), help="Default: 8420, if that is free.")
def demo(duration: float | None, name: str | None, port: int | None) -> None:
    """See Shoal at work, with nothing to set up.

    It watches this machine, feeds synthetic tasks to the executors, runs a swarm, serves the
    dashboard on loopback, and prints what it decides. It leaves nothing behind.
    """
    from shoald.config import parse
    from shoald.process.logs import Log
    from shoald.supervisor.instance_lock import RunMode, spare_name
    from shoald.supervisor.loop import supervise

    text = (
        CONFIG.read_text(encoding="utf-8")
        .replace(f":{USUAL_PORT}", f":{free_port() if port is None else port}")
        .replace('"python"', json.dumps(sys.executable, ensure_ascii=False))
        .replace('"demo"', json.dumps(name or spare_name("demo")), 1)
    )
    output = Log(sys.stdout.fileno(), for_people=True)
    supervise(lambda _: parse(text, CONFIG.parent), output, RunMode.DEMO, duration, _welcome)


def free_port() -> int:
    """The dashboard's usual port or one soon after it; failing that 0, which means any."""
    for port in range(USUAL_PORT, USUAL_PORT + 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    return 0


def _welcome(board: "Blackboard", config: "Config") -> None:
    from shoald.observer.access import token
    from shoald.pipeline.processes import RULES

    which = "" if board.names() == [board.name] else f" --board {board.name}"
    tries = {
        f"shoal set oven 250{which}": "write a key, and see a rule fire",
        f"shoal why oven-hot{which}": "ask why it did",
        f"shoal top{which}": "processes, rules, tasks and workers, live",
    }
    if pid := board.get(keys.PROCESS + RULES, {}).get("pid"):
        tries[f"kill -9 {pid}"] = "kill the rules' process, and see it come back"
    width = max(map(len, tries))
    lines = [
        click.style("Shoal is watching this machine, and prints what it decides.", bold=True),
        "The host's readings are real; whatever is called synthetic is made up. Ctrl-C stops.",
        "",
    ]
    if url := board.get("shoal.observer.url"):
        link = f"{url.rstrip('/')}/#token={token(config.state_dir)}"
        lines.append(f"Dashboard  {click.style(link, fg='cyan')}")
    lines += [f"Config     {CONFIG}", "", "Try, in another terminal:"]
    lines += [f"  {click.style(c.ljust(width), fg='cyan')}   {why}" for c, why in tries.items()]
    click.echo("\n".join(f"  {line}".rstrip() for line in ["", *lines, ""]))
