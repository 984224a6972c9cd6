"""A gather's gradient costs what it does in eager, however many elements are picked."""

import pytest
import torch
import torch.nn.functional as F
from models.parity import assert_matches, leaf, left_to_torch, weight

import coda_algebra as ca

PICKS = {
    "top classes": lambda z, i: z.log_softmax(-1).gather(2, i),
    "along an axis": lambda z, i: z.take_along_dim(i, 2),
    "some tokens": lambda z, i: z.gather(1, i[:, :20, :1].expand(-1, -1, 96)),
    "tokens reversed": lambda z, i: z.flip(1),
    "columns reversed": lambda z, i: z.flip(2),
}


def arguments():
    return leaf(2, 96, 16), weight(96, 16), torch.randint(96, (2, 96, 24))


@pytest.mark.parametrize("name", PICKS)
def test_no_step_compares_every_index_with_every_position(name):
    def picked(x, w, indices):
        return PICKS[name](F.linear(x, w), indices).tanh()

    steps = ca.plan(picked, *arguments()).to_dict()
    logits = 2 * 96 * 96 * 8
    assert max(x["bytes"] for x in steps["forward"] + steps["backward"]) < 8 * logits
    assert_matches(picked, *arguments())


def test_one_pick_for_each_row_still_fuses_beside_class_weights():
    def loss(x, w, indices, weights):
        return F.cross_entropy(F.linear(x, w).flatten(0, 1), indices[..., 0].flatten(), weights)

    plan = ca.plan(loss, *arguments(), torch.rand(96, dtype=torch.float64))
    assert "cross_entropy" not in left_to_torch(plan)
