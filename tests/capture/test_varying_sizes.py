"""What fuses at the first call's sizes still fuses once Dynamo leaves them open."""

import pytest
import torch
import torch.nn.functional as F
from models.parity import assert_matches, leaf, watching_regions, weight

import coda_algebra as ca

LOSSES = {
    "per token": lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten(), reduction="none"),
    "classes second": lambda z, y: F.cross_entropy(z.transpose(1, 2), y, reduction="none"),
    "nll": lambda z, y: F.nll_loss(z.flatten(0, 1).log_softmax(1), y.flatten(), reduction="none"),
    "gather": lambda z, y: z[:, :-1].log_softmax(-1).gather(2, y[:, 1:, None]),
    "flat gather": lambda z, y: z.flatten(0, 1).log_softmax(-1).gather(1, y.view(-1, 1)),
}


def arguments(batch, length, labelled):
    return leaf(batch, length, 16), weight(40, 16), torch.randint(40, (batch, labelled))


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_per_token_stays_in_its_region(name):
    def loss(x, w, y):
        return LOSSES[name](F.linear(x, w), y)

    fast = ca.compile(loss)
    for batch, length in (2, 9), (3, 7), (5, 11):
        with watching_regions() as regions:
            assert_matches(loss, *arguments(batch, length, length), fast=fast)
        ((bound, tensors, _),) = (call.args for call in regions.call_args_list)
        assert any(x.dtype == torch.int64 for x in tensors)
        assert all(40 not in x.shape for x in bound.schedule.results)


def test_an_index_that_is_shorter_in_a_later_call_is_traced_again():
    def picked(x, w, y):
        return F.linear(x, w).log_softmax(-1).gather(2, y[..., None])

    fast = ca.compile(picked)
    for length, labelled in (9, 9), (7, 7), (11, 6), (8, 8):
        assert_matches(picked, *arguments(2, length, labelled), fast=fast)
