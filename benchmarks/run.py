"""Times coda-algebra beside its peers on a Hopper GPU, and writes the figures, a table and a chart.

    python benchmarks/run.py OUT [layer head patterns others variants tuning models]

Suites that are not named keep the rows that OUT/results.json already has.
"""

import argparse
import contextlib
import importlib.metadata
import json
import multiprocessing
import os
import traceback
from pathlib import Path

import cases
import models
import report
import torch
from hand_schedule import CONFIGS
from timing import peak_gib, race

PACKAGES = ["torch", "nvidia-cutlass-dsl", "quack-kernels", "liger-kernel", "transformers"]
ROUNDS = {"layer": 15, "head": 15, "tuning": 30}


def warm(job):
    """Fill the compilers' disk caches. Failures show again, one at a time, when it is timed."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the jobs fill the cores already
    with contextlib.suppress(Exception):
        if isinstance(job, dict):
            cases.warm_hand_schedule(job)
            return
        options = {"configs": CONFIGS[:2]} if job[0] == "layer" else {}
        for name, step in cases.SUITES[job[0]][job[1]](**options).items():
            if name not in ("floor", "eager"):  # they compile nothing, and take the most memory
                step()


def row_of(suite, work):
    steps = cases.SUITES[suite][work]()
    peaks = {name: peak_gib(step) for name, step in steps.items() if suite == "head"}
    times = race(steps, rounds=ROUNDS.get(suite, 9), budget_ms=100)
    floor = times.pop("floor")
    ratios = {name: time / floor for name, time in times.items()}
    return {"work": work, "floor_ms": floor, "ratio": ratios, "peak_gib": peaks}


def measure(suite):
    for work in cases.SUITES[suite]:
        torch.compiler.reset()
        try:
            yield row_of(suite, work)
        except Exception:  # the row is left out, and the rest of a long run still counts
            traceback.print_exc()
        torch.cuda.empty_cache()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("suites", nargs="*", default=[*cases.SUITES, "models"])
    parser.add_argument("--caches", type=Path, help="an empty folder for the models' caches")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    path = arguments.out / "results.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    versions = {name: importlib.metadata.version(name) for name in PACKAGES}
    shared = [x for x in arguments.suites if x != "tuning"]  # a search needs the GPU to itself
    jobs = [(suite, work) for suite in shared for work in cases.SUITES.get(suite, ())]
    jobs += CONFIGS * ("layer" in arguments.suites)
    with multiprocessing.get_context("spawn").Pool(
        len(os.sched_getaffinity(0)), maxtasksperchild=1
    ) as pool:
        pool.map(warm, jobs, chunksize=1)
    for suite in arguments.suites:
        results[suite] = {"card": torch.cuda.get_device_name(), "versions": versions, "rows": []}
        for row in models.measure(arguments.caches) if suite == "models" else measure(suite):
            print(json.dumps(row), flush=True)
            results[suite]["rows"].append(row)
            path.write_text(json.dumps(results, indent=1) + "\n")
    report.write(results, arguments.out)


if __name__ == "__main__":
    main()
