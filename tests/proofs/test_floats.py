"""Rewrites that are exact over the reals, and their behaviour in half precision."""

import pytest
import torch
import torch.nn.functional as F

from coda_algebra.proofs import ClaimError, verify


def delayed(x, w):
    scale = torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)
    unscaled = x @ w
    return (unscaled * scale).to(x.dtype)


def test_a_delayed_scale_overflows_in_fp16_only():
    def before(x, w):
        return F.rms_norm(x, x.shape[-1:], eps=1e-6) @ w

    verdict = verify(before, delayed, {"x": "M K", "w": "K N"}, floats=True)
    assert verdict.status == "proved" and verdict.floats.sizes["K"] == 4096
    assert verdict.floats.findings == ("in fp16 with outlier rows, `after` overflows at unscaled",)
    assert "overflow" in str(verdict)


def test_one_pass_variance_loses_accuracy_with_a_large_mean():
    verdict = verify(
        lambda x: x.var(1, correction=0),
        lambda x: (x * x).mean(1) - x.mean(1) ** 2,
        {"x": "M K"},
        floats={"M": 8},
    )
    lost = [finding for finding in verdict.floats.findings if "loses accuracy" in finding]
    assert verdict.floats.sizes["M"] == 8
    assert [finding.split(",")[0] for finding in lost] == [
        "in bf16 with a large mean",
        "in fp16 with a large mean",
    ]
    assert all("`after`" in finding for finding in lost)


def test_a_harmless_rewrite_has_no_findings():
    assert verify(lambda x: x + x, lambda x: 2 * x, {"x": "M K"}, floats=True).floats.findings == ()


def test_floats_are_measured_only_on_request():
    assert verify(lambda x: x, lambda x: x, {"x": "N"}).floats is None


@pytest.mark.parametrize("sizes", [{"Q": 4}, {"N": 0}, {"N": 10**12}])
def test_bad_sizes(sizes):
    with pytest.raises(ClaimError, match="floats"):
        verify(lambda x: x, lambda x: x, {"x": "N"}, floats=sizes)
