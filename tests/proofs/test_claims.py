"""Every claim of the corpus gets the verdict that its label says."""

import itertools
import runpy
from pathlib import Path

import pytest
import torch

from coda_algebra.ir.tracing import default_dtype, returned
from coda_algebra.proofs import parse_inputs, verify
from coda_algebra.proofs.sampling import Sampler

CORPUS = Path(__file__).parent / "corpus"
CLAIMS = [c for file in sorted(CORPUS.glob("*.py")) for c in runpy.run_path(str(file))["CLAIMS"]]
BEYOND_THE_METHOD = {
    "algebra/telescope",
    "algebra/reshape_across",
    "model/target_by_masked_max",
    "kernel/selected_rows",
    "serving/branches_into_one_conv",
    "serving/row_scale_in_place",
}


def gap(claim, values):
    """The largest difference where the sides are not both undefined, relative to 1 + |before|."""
    with default_dtype(torch.float64):
        copies = ({name: x.clone() for name, x in values.items()} for _ in range(2))
        sides = [returned(claim[s](**next(copies))) for s in ("before", "after")]
    worst = 0.0
    for a, b in zip(*sides, strict=True):
        a, b = a.double(), b.double()
        error = ((a - b).abs() / (1 + a.abs())).nan_to_num(torch.inf)
        worst = max(worst, error.masked_fill((a == b) | (a.isnan() & b.isnan()), 0).max().item())
    return worst


@pytest.mark.parametrize("claim", CLAIMS, ids=lambda claim: claim["name"])
def test_verdict(claim):
    is_beyond = claim["name"] in BEYOND_THE_METHOD
    limit = 1 if is_beyond else 60  # more time would only be spent
    verdict = verify(claim["before"], claim["after"], claim["inputs"], time_limit=limit)
    if claim["holds"]:
        samples = itertools.islice(Sampler(parse_inputs(claim["inputs"]), seed=1).ordinary(), 3)
        assert all(gap(claim, sample.values) < 1e-6 for sample in samples), "the label is wrong"
        expected = "unknown" if is_beyond else "proved"
        assert verdict.status == expected, verdict
    else:
        assert verdict.status == "refuted", verdict
        assert verdict.counterexample.keys() == claim["inputs"].keys()
        assert 1e-10 < gap(claim, verdict.counterexample) < torch.inf
