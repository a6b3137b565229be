"""`shoal workers`."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click

from shoal.errors import ShoalError
from shoald.cli._options import DURATION, json_option, print_json, print_table, printable
from shoald.cli.tasks import bus_options, duration, open_bus, parse_json


@click.group(invoke_without_command=True)
@bus_options
@json_option
@click.pass_context
def workers(context: click.Context, /, as_json: bool, **where: Any) -> None:
    """List workers, and any canaries; or admit a benched worker, or hold a trial."""
    if context.invoked_subcommand:
        return
    bus = open_bus(**where)
    found = bus.workers()
    if as_json:
        return print_json(found)
    if not found:
        click.echo("no workers")
    else:
        print_table(
            ("ID", "STATE", "VERSION", "RUNNING", "DONE", "REFUSED", "WEIGHT", "PID", "KINDS"),
            [
                (
                    *(w[name] for name in ("id", "state", "version")),
                    f"{w['running']}/{w['concurrency']}",
                    *(w["done"], w["refused"], f"{w['weight']:.3g}", w["pid"]),
                    ", ".join(w["kinds"]),
                )
                for w in found
            ],
        )
    if described := bus.canaries():
        click.echo()
        _print_canaries(described)


@workers.command()
@bus_options
@json_option
def canaries(as_json: bool, **where: Any) -> None:
    """Set each canary's error rate and latency beside the stable version's."""
    described = open_bus(**where).canaries()
    if as_json:
        return print_json(described)
    if not described:
        return click.echo("no canaries")
    _print_canaries(described)


@workers.command()
@click.argument("name")
@bus_options
def admit(name: str, **where: Any) -> None:
    """Forget a worker's refusals: it leaves the bench, at its full weight."""
    from shoald.fields import nearest

    bus = open_bus(**where)
    if bus.admit(name):
        return click.echo(f"admitted {printable(name)}")
    known = {worker[field] for worker in bus.workers() for field in ("id", "name")}
    if name not in known:
        raise ShoalError(f'no worker is called "{name}"{nearest(name, known)}')
    click.echo(f"{printable(name)} has refused nothing")


@workers.command()
@click.argument("kind")
@click.argument("samples", metavar="[JSON]...", nargs=-1)
@click.option("--count", type=click.IntRange(1), default=5, help="How many recent payloads.")
@click.option("--timeout", type=DURATION, default=60.0, help="For the whole trial. Default: 60s.")
@bus_options
@json_option
def trial(
    kind: str,
    samples: Sequence[str],
    count: int,
    timeout: float,
    as_json: bool,
    **where: Any,
) -> None:
    """Run the same payloads on every worker of a kind, and record how each does.

    With no JSON, the payloads of the kind's latest finished tasks are run again, for real. It
    records success, time, CPU time and quality, which is how far a worker's results agree with the
    most common ones. So quality needs deterministic handlers, and three or more workers.
    """
    from shoal.tasks.fleet import trials

    bus = open_bus(**where)
    payloads = [parse_json(sample) for sample in samples]
    payloads = payloads or trials.recent_payloads(bus, kind, count)
    if not payloads:
        raise ShoalError(f'no "{kind}" task has been done lately: give sample payloads, as JSON')
    if sys.stderr.isatty():
        click.echo(f"Running {len(payloads)} samples on each worker...", err=True)
    profiles = trials.trial(bus, kind, payloads, timeout)
    if as_json:
        return print_json({name: asdict(profile) for name, profile in profiles.items()})
    print_table(
        ("WORKER", "SUCCESS", "TIME", "CPU", "QUALITY"),
        [
            (name, f"{p.success:.0%}", duration(p.seconds), duration(p.cost), f"{p.quality:.0%}")
            for name, p in profiles.items()
        ],
    )


def _print_canaries(described: dict[str, dict[str, Any]]) -> None:
    rows = []
    for kind, canary in described.items():
        state = "rolled back" if canary["rolled_back"] else f"{canary['share']:.0%} of tasks"
        for arm, version, note in (("canary", canary["version"], state), ("stable", "stable", "")):
            runs, rate, seconds = (canary[arm][name] for name in ("runs", "error_rate", "seconds"))
            rows.append((kind, version, runs, f"{rate:.1%}", duration(seconds), note))
    print_table(("CANARY", "VERSION", "RUNS", "ERRORS", "LATENCY", "STATE"), rows)
