"""Swarm dispatch in a real daemon, beside the simulator's account of the same jobs.

    python -m bench.placement_live [--dispatch swarm] [--tasks N] [--models]

The standard workload meets four async workers of 200 slots, whose handlers sleep. The swarm process
is killed a third of the way through, and again at two thirds.

With --models, eight processes serve the shifting models at four times their pace, and sleep for
the switch too. Nothing is killed.
"""

import argparse
import asyncio
import os
import signal
import tempfile
import time
from pathlib import Path
from statistics import fmean, quantiles

from bench import page
from bench.placement_shifting import models
from shoal import Blackboard, TaskBus
from shoal.placement._simulator import simulate
from shoal.placement._workload import poisson_tasks
from shoal.placement.settings import DISPATCHES, Settings
from tests.daemon.harness import Daemon

WORKERS = 4
MODEL_WORKERS = 8
PACE = 4
SWITCH_SECONDS = 2.0 / PACE

loaded = None


async def nap(task):
    global loaded
    seconds, model = task.payload
    switch, loaded = SWITCH_SECONDS * (model != loaded), model
    await asyncio.sleep(seconds + switch)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dispatch", choices=DISPATCHES, default="swarm")
    parser.add_argument("--tasks", type=int)
    parser.add_argument("--models", action="store_true")
    args = parser.parse_args()
    if args.models:
        settings = Settings(workers=MODEL_WORKERS, switch=SWITCH_SECONDS)
        jobs = [
            job._replace(arrival=job.arrival / PACE, duration=job.duration / PACE)
            for job in models(MODEL_WORKERS, seed=1)[: args.tasks or 550]
        ]
        latencies = live(jobs, args.dispatch, MODEL_WORKERS, slots=1, kills=())
    else:
        settings = Settings(tasks=args.tasks or 8000)
        jobs = poisson_tasks(settings)
        kills = len(jobs) // 3, 2 * len(jobs) // 3
        latencies = live(jobs, args.dispatch, WORKERS, settings.workers // WORKERS, kills)
    complete = fmean(latency <= settings.within for latency in latencies)
    real = len(latencies), complete, fmean(latencies), quantiles(latencies, n=100)[-1]
    model = simulate(jobs, args.dispatch, settings)
    rows = {
        "daemon": real,
        "simulated": (model.ran, model.complete, model.mean_latency, model.p99_latency),
    }
    page.table(
        [args.dispatch, "Done", "Complete", "Mean, s", "p99, s"],
        [
            (name, done, f"{share:.1%}", f"{mean:.3f}", f"{p99:.2f}")
            for name, (done, share, mean, p99) in rows.items()
        ],
    )


def live(jobs, dispatch, workers, slots, kills):
    """The seconds from each job's submission to its end."""
    kinds = sorted({job.kind for job in jobs})
    handlers = ", ".join(f'{kind} = "bench.placement_live:nap"' for kind in kinds)
    config = f'[executor]\ndispatch = "{dispatch}"\n[swarm]\nradius = 110\n'
    for number in range(workers):
        config += f"[worker.w{number}]\nconcurrency = {slots}\nhandlers = {{{handlers}}}\n"
    name, root = f"placement-{os.getpid()}", str(Path(__file__).parents[1])
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with Daemon(Path(scratch), name, config, env={"PYTHONPATH": root}) as daemon:
                return feed(daemon, jobs, kills)
        finally:
            Blackboard.remove(name)


def feed(daemon, jobs, kills):
    bus, start, ids = TaskBus(daemon.board), time.monotonic(), []
    for number, job in enumerate(jobs):
        time.sleep(max(0.0, start + job.arrival - time.monotonic()))
        options = {"reward": job.reward, "affinity": job.affinity, "durable": False}
        ids.append(bus.submit(job.kind, [job.duration, job.affinity], **options))
        if number in kills:
            os.kill(daemon.pid("swarm"), signal.SIGKILL)
    for id in ids:
        bus.result(id, timeout=60)
    return [status.ended - status.submitted for status in map(bus.status, ids)]


if __name__ == "__main__":
    main()
