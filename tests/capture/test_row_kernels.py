"""Which calls get a kernel although no GEMM is next to them."""

import pytest
import torch
import torch.nn.functional as F
from models.parity import assert_matches, leaf

import coda_algebra as ca


def gated(z):
    gate, up = z.chunk(2, -1)
    return F.silu(gate) * up


def kinds(function, *tensors):
    plan = ca.plan(function, *tensors).to_dict()
    return {step["kind"] for step in plan["forward"] + plan["backward"]}


@pytest.mark.parametrize(
    ("function", "shape", "kind"),
    [
        (gated, (4096, 2048), "rows"),
        (gated, (256, 2048), "torch"),
        (torch.sigmoid, (4096, 2048), "torch"),
        (lambda x: x.sigmoid() * x, (64, 512, 14, 14), "torch"),
        (lambda x: x.mT.sigmoid() * 2, (4096, 2048), "torch"),
    ],
)
def test_maps_fuse_where_that_saves_a_long_pass(function, shape, kind):
    assert kinds(function, torch.empty(shape, device="meta", requires_grad=True)) == {kind}


def test_a_gated_activation_alone_is_right(device):
    assert_matches(gated, leaf(4099, 2048, device=device, dtype=torch.bfloat16))


def test_a_loss_picks_its_label_as_it_reads_given_logits(device, emulated):
    def loss(logits, labels):
        return F.cross_entropy(logits.float(), labels)

    tensors = leaf(70, 1000, device=device, dtype=torch.bfloat16), torch.arange(70, device=device)
    assert "torch" not in kinds(loss, *tensors)
    assert_matches(loss, *tensors)
