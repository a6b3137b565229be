"""`shoal swarm`: runs a flock by itself, with no daemon and no tasks."""

import csv
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

from shoal.extras import needs_extra
from shoald.cli._options import json_option, parameter_type, print_json

if TYPE_CHECKING:
    from shoal.swarm import Observation, Swarm

_FRAMES_PER_ROW = 5
_MAX_PICTURES = 120
_FILE = click.Path(dir_okay=False, path_type=Path)
_MOTION = {
    "radius": "How far an agent sees. Default: by --neighbours.",
    "neighbours": "How many an agent sees when all are evenly spread. Default: 8.",
    "separation-radius": "Default: 0.4 of the radius.",
    "separation": "Weight. Default: 1.8.",
    "alignment": "Weight. Default: 0.9.",
    "cohesion": "Weight. Default: 0.7.",
    "v-max": "Top speed. Default: 12.",
    "a-max": "Top acceleration. Default: 3 times --v-max.",
    "dt": "Seconds in a frame. Default: 1/60.",
    "damping": "Share of speed lost each second. Default: 0.",
}


def _motion_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, text in reversed(_MOTION.items()):
        command = click.option(f"--{name}", type=float, help=text)(command)
    return command


def _parse_world(text: str) -> float | tuple[float, ...]:
    try:
        sides = tuple(map(float, text.lower().replace(",", "x").split("x")))
    except ValueError:
        raise ValueError(f"{text!r} is not a side, or sides such as 4000x1000") from None
    return sides[0] if len(sides) == 1 else sides


@click.command()
@click.option("--agents", type=int, default=800, show_default=True)
@click.option("--frames", type=click.IntRange(min=1), default=600, show_default=True)
@click.option("--seed", type=int, help="Default: a new one, which is reported.")
@json_option
@click.option("--gif", type=_FILE, help="Draw the run, in up to 120 pictures.")
@click.option("--metrics", type=_FILE, help="Write a CSV row for every fifth frame.")
@click.option(
    "--world",
    type=parameter_type("world", _parse_world),
    metavar="SIDES",
    help="One side, or each: 4000x1000, 900x600x300. Default: 2000 for 800 agents in a square, "
    "1000 in a cube, and the same density for others.",
)
@click.option("--dimensions", type=int, help="2 or 3. Default: as many as --world has sides, or 2.")
@_motion_options
@click.option("--boundary", type=click.Choice(["wrap", "bounce"]), help="Default: wrap.")
@click.option("--threads", type=int, help="Default: the cores that this process may use.")
@click.option("--kernel", help="avx512, avx2, portable or scalar. Default: the CPU's best.")
def swarm(
    agents: int,
    frames: int,
    seed: int | None,
    as_json: bool,
    gif: Path | None,
    metrics: Path | None,
    **keywords: Any,
) -> None:
    """Run a flock as fast as it will go, and report how it moved."""
    from secrets import randbits

    from shoal.swarm import Observation, Swarm

    if gif and metrics and gif.resolve() == metrics.resolve():
        raise click.UsageError("--gif and --metrics name the same file")
    seed = randbits(32) if seed is None else seed
    with warnings.catch_warnings(record=True) as caught:
        given = {name: value for name, value in keywords.items() if value is not None}
        flock = Swarm(agents, seed=seed, **given)
    for warning in caught:
        click.echo(f"warning: {warning.message}", err=True)
    observation = Observation(flock)
    seconds = _run(flock, observation, frames, gif, metrics)
    report = observation.report() | {
        "frames": frames,
        "seed": seed,
        "kernel": flock.kernel,
        "frame_seconds": seconds / frames,
        "fps": frames / seconds,
        "motion": asdict(flock.motion),
    }
    if as_json:
        print_json(report)
    else:
        _describe(report)


def _run(
    flock: "Swarm", observation: "Observation", frames: int, gif: Path | None, metrics: Path | None
) -> float:
    """Returns the seconds spent in steps. After Ctrl-C the files hold the run so far."""
    seconds = 0.0
    with ExitStack() as stack:
        outputs: list[tuple[int, Callable[[], None]]] = []  # each with its period in frames
        if gif:
            with needs_extra("plot"):
                from shoal.swarm.gif import Animation
            gif.open("ab").close()  # Fail now, and keep an earlier file until this one is made.
            animation = Animation(flock)
            stack.callback(animation.save, gif)
            outputs.append((-(-frames // _MAX_PICTURES), animation.add_picture))
        if metrics:
            file = stack.enter_context(metrics.open("w", newline=""))
            outputs.append((_FRAMES_PER_ROW, _row_writer(file, observation, flock.motion.dt)))
        progress = click.progressbar(
            length=frames,
            file=sys.stderr,
            hidden=not sys.stderr.isatty(),
            update_min_steps=max(1, frames // 200),
        )
        for _ in stack.enter_context(progress):
            started = time.perf_counter()
            flock.step()
            seconds += time.perf_counter() - started
            observation.update()
            for period, write in outputs:
                if flock.frames % period == 0:
                    write()
    return seconds


def _row_writer(file: TextIO, observation: "Observation", dt: float) -> Callable[[], None]:
    writer = csv.writer(file)
    figures = ["agents", "top_speed", "mean_speed", "polarisation", "mean_neighbours"]
    *exact, last = range(len(observation.report()["histogram"]))
    bins = [*(f"neighbours_{count}" for count in exact), f"neighbours_{last}_or_more"]
    writer.writerow(["frame", "seconds", *figures, "diagnoses", *bins])

    def write() -> None:
        report = observation.report()
        numbers = [report["frame"], report["frame"] * dt, *(report[name] for name in figures)]
        names = "; ".join(found["name"] for found in report["diagnoses"])
        writer.writerow([*(round(number, 6) for number in numbers), names, *report["histogram"]])

    return write


def _describe(report: dict[str, Any]) -> None:
    click.echo(
        "{agents:,} agents, {frames:,} frames, seed {seed}, {kernel} kernel\n"
        "step          {milliseconds:,.3f} ms ({fps:,.0f} frames a second)\n"
        "speed         {mean_speed:.2f} mean, {top_speed:.2f} top\n"
        "neighbours    {mean_neighbours:.1f} mean\n"
        "polarisation  {polarisation:.2f}".format(
            milliseconds=1000 * report["frame_seconds"], **report
        )
    )
    for found in report["diagnoses"]:
        click.echo("{name}: {evidence}; {remedy}".format(**found))
