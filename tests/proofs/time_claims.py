"""Decide every claim of the corpus, and report verdicts and times, tracing included.

python tests/proofs/time_claims.py [FILE ...]
"""

import runpy
import statistics
import sys
import time
from pathlib import Path

from coda_algebra.proofs import verify


def report(path):
    seconds, wrong, undecided = [], [], []
    for claim in runpy.run_path(str(path))["CLAIMS"]:
        start = time.perf_counter()
        status = verify(claim["before"], claim["after"], claim["inputs"]).status
        seconds.append(time.perf_counter() - start)
        if status == "unknown":
            undecided.append(claim["name"])
        elif (status == "proved") != claim["holds"]:
            wrong.append(claim["name"])
    print(f"{path.name}: {len(seconds)} claims, wrong {wrong}, unknown {undecided}")
    print(f"  median {statistics.median(seconds):.3f} s, slowest {max(seconds):.2f} s")


if __name__ == "__main__":
    corpus = sorted((Path(__file__).parent / "corpus").glob("*.py"))
    for file in [*map(Path, sys.argv[1:])] or corpus:
        report(file)
