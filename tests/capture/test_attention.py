"""Attention keeps its fast kernels where the mask allows, and its meaning where it does not."""

import pytest
import torch
import torch.nn.functional as F
from models import zoo
from models.parity import assert_matches, leaf

import coda_algebra as ca
from coda_algebra.capture import attention, masks


@pytest.fixture
def calls(monkeypatch):
    """Each attention call as (has a mask, is causal, reads grouped heads), and each mask read."""
    seen = {"attention": [], "reads": 0}

    def attend(*args, is_causal, enable_gqa, **options):
        seen["attention"].append((args[3] is not None, is_causal, enable_gqa))
        return F.scaled_dot_product_attention(
            *args, is_causal=is_causal, enable_gqa=enable_gqa, **options
        )

    def read(mask, plain=masks._examine):
        seen["reads"] += 1
        return plain(mask)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", attend)
    monkeypatch.setattr(masks, "_examine", read)
    return seen


def test_a_mask_made_from_sizes_is_read_once(calls):
    fast = ca.compile(zoo.language_model())
    for _ in range(3):
        fast(**zoo.batch())
    assert calls["attention"] == [(False, True, True)] * 6
    assert calls["reads"] <= 1


def test_a_padding_mask_is_read_once_per_call_and_kept_if_it_hides_anything(calls):
    model, mask = zoo.language_model(), torch.ones(2, 37, dtype=torch.long)
    fast = ca.compile(model)
    for _ in range(2):
        assert_matches(
            model, **zoo.batch(), attention_mask=mask, fast=fast, pick=zoo.loss, tolerance=1e-4
        )
        mask[1, :5] = 0
    assert calls["attention"] == [(False, True, True)] * 2 + [(True, False, False)] * 2
    assert calls["reads"] == 2


def test_checkpointed_layers_share_one_reading(calls):
    model = zoo.language_model()
    model.gradient_checkpointing_enable()
    ca.compile(model)(**zoo.batch()).loss.backward()
    assert calls["attention"] == [(False, True, True)] * 4
    assert calls["reads"] <= 1


def test_a_window_is_causal_only_while_the_sequence_fits(calls):
    def windowed(q):
        places = torch.arange(q.shape[2])
        distance = places[:, None] - places
        return F.scaled_dot_product_attention(q, q, q, (distance >= 0) & (distance < 6))

    fast = ca.compile(windowed)
    for length in (4, 5, 9, 6, 9):
        assert_matches(windowed, leaf(2, 2, length, 8), fast=fast)
    assert [causal for _, causal, _ in calls["attention"]] == [True, True, False, True, False]


@pytest.mark.parametrize(
    ("repeat", "grouped"),
    [
        (lambda x: x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2), True),
        (lambda x: x.repeat_interleave(2, dim=1), True),
        (lambda x: x.repeat(1, 2, 1, 1), False),
        (lambda x: x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2), False),
    ],
)
def test_only_a_repeat_of_each_head_in_turn_is_grouped_attention(repeat, grouped, calls):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, repeat(k), repeat(v), is_causal=True)

    assert_matches(attend, leaf(2, 4, 5, 8), leaf(2, 2, 5, 8), leaf(2, 2, 5, 8))
    assert calls["attention"] == [(False, True, grouped)]


def test_values_may_be_narrower_than_keys(calls):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, torch.ones(5, 5, dtype=torch.bool).tril())

    assert_matches(attend, leaf(2, 2, 5, 8), leaf(2, 2, 5, 8), leaf(2, 2, 5, 4))
    assert calls["attention"] == [(False, True, False)]
