"""The placement study of docs/placement.md: each dispatch policy on the same jobs and workers.

    python -m bench.placement [--azure AzureLLMInferenceTrace_code.csv] [--seeds 2] [--csv FILE]

Runs are on a virtual clock, so the figures do not depend on the machine's speed. Each is appended
to --csv, and one that is already there is not run again: an interrupted study goes on. Where
there is a cost to switch, `scored` is first tuned, on a seed that is not reported.
"""

import argparse
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from statistics import fmean, stdev

from bench import page
from bench.placement_shifting import TUNING_SEED, best_scored
from shoal.placement.experiment import Experiment, ResultsCsv
from shoal.placement.settings import SCENARIOS
from shoal.placement.traces import Columns, read_trace

POLICIES = {
    "fifo": ("fifo", {}),
    "scored": ("scored", {}),
    "swarm": ("swarm", {}),
    "swarm, still": ("swarm", {"still": True}),
}
SETTINGS = {
    "A": {"crowding": 0.5},
    "B": {},
    "C": {"crowding": 0.9},
    "D": {"alignment": 0.3},
    "E": {"alignment": 1.8},
    "F": {"separation": 0.5},
    "still": {"still": True},
}
# The trace has token counts and no durations. This is a model: 5,000 prompt tokens a second,
# and 30 ms for each token generated.
AZURE_SECONDS = {"ContextTokens": 0.0002, "GeneratedTokens": 0.03}
FEW = {"workers": 100, "tasks": 2500}
AZURE_WORKERS = (16, 64)
TARGETS = [
    ("standard", "complete", "at least", 0.968),
    ("standard", "mean_latency", "at most", 2.6),
    ("standard", "balance", "at most", 0.25),
    ("affinity", "complete", "at least", 0.968),
]
SHOWN = {
    "complete": ("Complete, %", 100, 1),
    "mean_latency": ("Mean, s", 1, 2),
    "p99_latency": ("p99, s", 1, 1),
    "balance": ("Balance", 1, 2),
    "entropy": ("Entropy", 1, 3),
    "switched": ("Switched, %", 100, 0),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--azure", type=Path, help="the Azure LLM inference trace")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--csv", type=Path, help="keep every run here")
    args = parser.parse_args()
    drawn = Experiment()
    workloads = {name: (drawn, given) for name, given in SCENARIOS.items()}
    workloads["affinity, 100 workers"] = drawn, SCENARIOS["affinity"] | FEW
    if args.azure:
        jobs = read_trace(args.azure, Columns(duration=AZURE_SECONDS), on_bad=sys.exit)
        trace = Experiment(args.azure.name, jobs)
        workloads |= {f"Azure, {n} workers": (trace, {"workers": n}) for n in AZURE_WORKERS}
    policies = {
        (name, label): (experiment, dispatch, given | more | tuned(experiment, dispatch, given))
        for name, (experiment, given) in workloads.items()
        for label, (dispatch, more) in POLICIES.items()
    }
    settings = {
        (name, ", ".join(f"{k} = {str(v).lower()}" for k, v in given.items()) or "defaults"): (
            drawn,
            "swarm",
            given,
        )
        for name, given in SETTINGS.items()
    }
    with tempfile.TemporaryDirectory() as scratch:
        results_csv = ResultsCsv(args.csv or Path(scratch, "runs.csv"))
        rows = run_all(policies | settings, args.seeds, results_csv)

    titles = [title for title, _, _ in SHOWN.values()]
    order = sorted(policies, key=lambda key: list(workloads).index(key[0]))
    page.table(["Workload", "Policy", *titles], [[*key, *cells(rows[key])] for key in order])
    page.table(["Setting", "Change", *titles], [[*key, *cells(rows[key])] for key in settings])
    for scenario, result, side, target in TARGETS:
        values = [row[result] for row in rows[scenario, "swarm"]]
        worst = min(values) if side == "at least" else max(values)
        met = worst >= target if side == "at least" else worst <= target
        verdict = "met" if met else "MISSED"
        print(f"swarm, {scenario}: {result} {worst:.3f} at worst; {side} {target}: {verdict}")


def tuned(experiment, dispatch, given):
    if dispatch != "scored" or "switch" not in given:
        return {}

    def response(**tried):
        settings = experiment.settings(given | tried | {"seed": TUNING_SEED})
        return experiment.run(dispatch, settings)["mean_latency"]

    best = best_scored(response, given["switch"])
    print(f"scored, with {given}: {best}", file=sys.stderr)
    return best


def run_all(cases, seeds, results_csv):
    """The rows of each case, one for each seed. Cases that are the same run share it."""
    described, todo = {}, {}
    for key, (experiment, dispatch, given) in cases.items():
        for seed in range(seeds):
            settings = experiment.settings(given | {"seed": seed})
            described.setdefault(key, []).append(row := experiment.describe(dispatch, settings))
            if not results_csv.find(row):
                todo[str(row)] = experiment.run, dispatch, settings
    with ProcessPoolExecutor() as pool:
        runs = [pool.submit(*call) for call in todo.values()]
        for number, run in enumerate(as_completed(runs), start=1):
            results_csv.append(run.result())
            print(f"run {number} of {len(runs)}", file=sys.stderr)
    return {key: [results_csv.find(row) for row in each] for key, each in described.items()}


def cells(rows):
    """Means over the seeds, with the standard deviation where it shows."""
    for result, (_, scale, digits) in SHOWN.items():
        values = [row[result] * scale for row in rows]
        spread = round(stdev(values), digits) if len(values) > 1 else 0
        yield f"{fmean(values):.{digits}f}" + (f" ± {spread:.{digits}f}" if spread else "")


if __name__ == "__main__":
    main()
