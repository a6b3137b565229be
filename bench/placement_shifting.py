"""Dispatch policies where demand moves between roles, for docs/placement.md.

    python -m bench.placement_shifting [--workers 8 100 800]

`scored` is tuned for each row on seeds from 100, as swarm dispatch was once for all. Every figure
is from seeds below that.
"""

import argparse
from functools import cache
from statistics import fmean

import numpy as np

from bench import page
from shoal.placement._simulator import simulate
from shoal.placement._workload import SimulatedTask
from shoal.placement.settings import Settings

SHIFT_SECONDS = 30.0
LEAST_SHIFTS = 2
LEAST_TASKS = 3000
STAGES = 5
MODELS = 20
BURSTY_MODELS = 80
TUNING_SEED = 100
LARGE_FLEET = 800  # its runs are eight times as long, so it has fewer
WAITS = (0, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2)  # in switches
REACHES = (2.5, 10, 30, 120)


def arrivals(random, workers, stages=1):
    """The times at which jobs arrive, at the standard load before any switching."""
    rate = Settings.load * workers / Settings.mean_duration
    tasks = max(LEAST_TASKS, rate * SHIFT_SECONDS * (LEAST_SHIFTS + 1))
    return np.cumsum(random.exponential(stages / rate, round(tasks / stages))).tolist()


def pipeline(workers, seed):
    """One stage is half of the work, and which one changes at each shift."""
    random, jobs = np.random.default_rng(seed), []
    order = random.permutation(STAGES)
    for arrival in arrivals(random, workers, STAGES):
        slow, job = order[int(arrival / SHIFT_SECONDS) % STAGES], None
        for stage in reversed(range(STAGES)):
            share = 0.5 if stage == slow else 0.5 / (STAGES - 1)
            seconds = random.exponential(share * STAGES * Settings.mean_duration)
            role = f"stage{stage}"
            job = SimulatedTask(arrival, role, seconds, affinity=role, then=job)
        jobs.append(job)
    return jobs


def models(workers, seed):
    """Popularity follows Zipf's law, and the ranks are drawn again at each shift."""
    random = np.random.default_rng(seed)
    times = arrivals(random, workers)
    ranked = [random.permutation(MODELS) for _ in range(int(times[-1] / SHIFT_SECONDS) + 1)]
    weights = 1 / np.arange(1, MODELS + 1)
    ranks = random.choice(MODELS, len(times), p=weights / weights.sum())
    durations = random.exponential(Settings.mean_duration, len(times)).tolist()
    return [
        SimulatedTask(at, "infer", seconds, affinity=f"m{ranked[int(at / SHIFT_SECONDS)][rank]}")
        for at, seconds, rank in zip(times, durations, ranks, strict=True)
    ]


def bursts(workers, seed, tasks=4000):
    """Sessions of a few 25 s tasks for one model, in spells with about 80 minutes between them.

    Models are popular by Zipf's law overall, and each spell has a pace and favourites of its own.
    """
    random, made, now = np.random.default_rng(seed), [], 0.0
    weights = 1 / np.arange(1, BURSTY_MODELS + 1) ** 1.2
    while len(made) < tasks:
        now += random.exponential(5000)
        end, gap = now + random.exponential(3000), random.lognormal(3.6, 0.7) * 8 / workers
        favourites = random.dirichlet(15 * weights / weights.sum() + 0.001)
        while now < end:
            at = now = now + random.exponential(gap)
            model = f"m{random.choice(BURSTY_MODELS, p=favourites)}"
            for _ in range(random.geometric(0.4)):
                made.append(SimulatedTask(at, "infer", random.lognormal(3.1, 0.5), affinity=model))
                at += random.exponential(25)
    return sorted(made, key=lambda task: task.arrival)[:tasks]


def best_scored(response, switch):
    """The settings of `scored` with the least `response(**settings)`: its wait, then its reach."""

    @cache
    def trial(wait, reach):
        return response(affinity_wait=wait * switch, affinity_reach=reach * switch)

    wait = descend(WAITS, 1 / 8, lambda wait: trial(wait, 30))
    reach = descend(REACHES, 30, lambda reach: trial(wait, reach))
    return {"affinity_wait": wait * switch, "affinity_reach": reach * switch}


def descend(values, start, cost):
    """Step from `start` to a neighbouring value for as long as that costs less."""
    at = values.index(start)
    for step in (-1, 1):
        while 0 <= at + step < len(values) and cost(values[at + step]) < cost(values[at]):
            at += step
    return values[at]


def row(workload, workers, switch):
    seeds = range(1, 3 if workers >= LARGE_FLEET else 7)
    tuning = range(TUNING_SEED, TUNING_SEED + len(seeds) // 2)

    def outcomes(dispatch, seeds, **given):
        given = {"workers": workers, "switch": switch} | given
        return [simulate(workload(workers, s), dispatch, Settings(seed=s, **given)) for s in seeds]

    def mean(runs, result="mean_latency"):
        return fmean(getattr(run, result) for run in runs)

    best = best_scored(lambda **given: mean(outcomes("scored", tuning, **given)), switch)
    scored, swarm = outcomes("scored", seeds, **best), outcomes("swarm", seeds)
    free, still = outcomes("fifo", seeds, switch=0.0), outcomes("swarm", seeds, still=True)
    return [
        workload.__name__,
        workers,
        ", ".join(f"{seconds:g}" for seconds in best.values()),
        *(f"{mean(runs):.2f}" for runs in (free, scored, swarm, still)),
        f"{mean(swarm) / mean(scored):.3f}",
        f"{mean(swarm, 'p99_latency') / mean(scored, 'p99_latency'):.2f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 100, 800])
    counts = parser.parse_args().workers
    rows = [row(workload, count, 2.0) for workload in (pipeline, models) for count in counts]
    titles = ["Workload", "Workers", "Wait, reach", "Free", "scored", "swarm", "still"]
    page.table([*titles, "swarm / scored", "The same at p99"], [*rows, row(bursts, 8, 25.0)])


if __name__ == "__main__":
    main()
