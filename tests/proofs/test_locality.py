"""Epilogues are classified by what each output tile needs, forward and backward."""

import pytest
import torch
import torch.nn.functional as F

from coda_algebra import ir, proofs
from coda_algebra.proofs import ClaimError, locality
from coda_algebra.proofs.theorem import theorem_cases

ACC = {"acc": "M N"}
LOCAL, PARTIAL, NONLOCAL = "local", "partial", "nonlocal"


def rstd(x):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def rope_pairs(acc, cos, sin):
    even, odd = acc[:, 0::2], acc[:, 1::2]
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1).flatten(1)


def rope_heads(acc, cos, sin):
    x = acc.view(acc.shape[0], -1, 128)
    low, high = x.chunk(2, -1)
    return (x * cos[:, None] + torch.cat((-high, low), -1) * sin[:, None]).flatten(1)


def head_norm(acc, g):
    x = acc.unflatten(1, (-1, g.shape[0]))
    return (x * rstd(x) * g).flatten(1)


def manual_lse(acc):
    top = acc.max(1, keepdim=True).values
    return top + (acc - top).exp().sum(1, keepdim=True).log()


def block_scaled(acc):
    blocks = acc.view(acc.shape[0] // 8, 8, -1, 8)
    return (blocks / blocks.abs().amax((1, 3), keepdim=True)).view_as(acc)


def rotate_queries(acc, c):
    q, v = acc.split([c.shape[1], acc.shape[1] - c.shape[1]], 1)
    return torch.cat((q * c, v), 1)


CASES = {
    "activation": (lambda acc: F.gelu(acc), ACC, LOCAL, LOCAL),
    "residual": (lambda acc, res: acc + res, ACC | {"res": "M N"}, LOCAL, LOCAL),
    "gain": (lambda acc, g: acc * (1 + g), ACC | {"g": "N"}, LOCAL, PARTIAL),
    "expanded_bias": (lambda acc, b: acc + b.expand_as(acc), ACC | {"b": "N"}, LOCAL, PARTIAL),
    "row_scale": (lambda acc, r: acc * r[:, None], ACC | {"r": "M"}, LOCAL, PARTIAL),
    "scalar": (lambda acc, s: acc * s, ACC | {"s": ""}, LOCAL, PARTIAL),
    "mask": (lambda acc, m: acc.masked_fill(m, 0), ACC | {"m": "N; bool"}, LOCAL, LOCAL),
    "batched": (lambda acc, g: acc.relu() * g, {"acc": "B S N", "g": "N"}, LOCAL, PARTIAL),
    "pairs": (lambda acc: F.silu(acc[:, ::2]) * acc[:, 1::2], {"acc": "M 2*H"}, LOCAL, LOCAL),
    "unbound_pairs": (
        lambda acc: torch.mul(*acc.unflatten(1, (-1, 2)).unbind(-1)),
        {"acc": "M 2*H"},
        LOCAL,
        LOCAL,
    ),
    "rope_pairs": (rope_pairs, {"acc": "M 2*D", "cos": "M D", "sin": "M D"}, LOCAL, LOCAL),
    "rope_heads": (rope_heads, {"acc": "M 128*H", "cos": "M 128", "sin": "M 128"}, LOCAL, PARTIAL),
    "head_norm": (head_norm, {"acc": "M H*D", "g": "D"}, LOCAL, PARTIAL),
    "block_scale": (block_scaled, {"acc": "8*M 8*N"}, LOCAL, LOCAL),
    "split_outputs": (lambda acc: acc.chunk(3, 1), {"acc": "M 3*H"}, LOCAL, LOCAL),
    "by_range": (rotate_queries, {"acc": "M A+B", "c": "M A"}, LOCAL, LOCAL),
    "causal": (lambda acc: acc.tril(), ACC, LOCAL, LOCAL),
    "squares": (lambda acc: (acc, acc.square().sum(1)), ACC, PARTIAL, LOCAL),
    "partial_rms": (lambda acc, g: (acc * g, rstd(acc)), ACC | {"g": "N"}, PARTIAL, PARTIAL),
    "column_sum": (lambda acc: acc.sum(0), ACC, PARTIAL, LOCAL),
    "biased_total": (lambda acc, b: (acc + b).sum(1), ACC | {"b": "N"}, PARTIAL, PARTIAL),
    "amax": (lambda acc: acc.abs().amax(), ACC, PARTIAL, LOCAL),
    "logsumexp": (lambda acc: acc.logsumexp(1), ACC, PARTIAL, LOCAL),
    "manual_logsumexp": (manual_lse, ACC, PARTIAL, LOCAL),
    "argmax": (lambda acc: acc.argmax(1), ACC, PARTIAL, LOCAL),
    "variance": (lambda acc: acc.var(1), ACC, PARTIAL, LOCAL),
    "row_dot": (lambda acc, t: (acc * t).sum(1), ACC | {"t": "M N"}, PARTIAL, LOCAL),
    "loss": (lambda acc, y: F.cross_entropy(acc, y), ACC | {"y": "M; index N"}, PARTIAL, LOCAL),
    "picked": (
        lambda acc, y: acc.log_softmax(1).gather(1, y),
        ACC | {"y": "M 1; index N"},
        PARTIAL,
        LOCAL,
    ),
    "norm": (lambda acc: acc * rstd(acc), ACC, NONLOCAL, NONLOCAL),
    "fixed_norm": (lambda acc: acc * rstd(acc), {"acc": "M 64"}, NONLOCAL, NONLOCAL),
    "softmax": (lambda acc: acc.softmax(1), ACC, NONLOCAL, NONLOCAL),
    "centred_columns": (lambda acc: acc - acc.mean(0), ACC, NONLOCAL, NONLOCAL),
    "halves": (lambda acc: F.glu(acc), {"acc": "M 2*H"}, NONLOCAL, NONLOCAL),
    "swapped": (
        lambda acc: torch.cat(acc.chunk(2, 1)[::-1], 1),
        {"acc": "M 2*H"},
        NONLOCAL,
        NONLOCAL,
    ),
    "roll": (lambda acc: acc.roll(1, 1), ACC, NONLOCAL, NONLOCAL),
    "token_shift": (lambda acc: F.pad(acc, (0, 0, 1, -1)), ACC, NONLOCAL, NONLOCAL),
    "difference": (lambda acc: acc[:, 1:] - acc[:, :-1], ACC, NONLOCAL, NONLOCAL),
    "first_column": (lambda acc: acc - acc[:, :1], ACC, NONLOCAL, NONLOCAL),
    "symmetrized": (lambda acc: acc + acc.T, {"acc": "N N"}, NONLOCAL, NONLOCAL),
    "flip": (lambda acc: acc.flip(1), ACC, NONLOCAL, NONLOCAL),
    "cumsum": (lambda acc: acc.cumsum(1), ACC, NONLOCAL, NONLOCAL),
    "second_gemm": (lambda acc, w: acc @ w, ACC | {"w": "N K"}, NONLOCAL, NONLOCAL),
    "scales_another": (lambda acc, t: t * rstd(acc), ACC | {"t": "M N"}, NONLOCAL, NONLOCAL),
    "two_passes": (lambda acc: (acc - acc.mean(1, True)).abs().sum(1), ACC, NONLOCAL, LOCAL),
    "sort": (lambda acc: acc.sort(1).values, ACC, NONLOCAL, NONLOCAL),
}


@pytest.mark.parametrize("name", CASES)
def test_classes(name):
    epilogue, inputs, forward, backward = CASES[name]
    report = locality(epilogue, inputs)
    assert (report.forward, report.backward) == (forward, backward), report


def test_a_nonlocal_answer_names_an_element_and_the_foreign_tile():
    assert locality(F.glu, {"acc": "M 2*H"}).of_forward.reason == (
        "output at [i, j] needs acc[i, j] and also the tile that holds acc[i, H + j]"
    )
    assert (
        "the other tiles of acc[i, :]"
        in locality(lambda acc: acc.softmax(1), ACC).of_forward.reason
    )


@pytest.mark.parametrize(("name", "group"), [("gain", 1), ("pairs", 2), ("rope_heads", 128)])
def test_the_group_is_the_smallest_that_works(name, group):
    assert locality(*CASES[name][:2]).of_forward.group == group


def test_a_given_statistic_makes_a_norm_local():
    acc = ir.input("x", ["M", 4096]) @ ir.input("w", [4096, 11008])
    scale = ir.rsqrt(ir.mean(acc**2, 1))
    assert proofs.classify(acc, acc * scale).kind == NONLOCAL
    assert proofs.classify(acc, acc * scale, given=[scale]).kind == LOCAL
    assert proofs.classify(acc, ir.logsumexp(acc, 1)).running
    assert proofs.inherits_locality(acc, [scale, ir.silu(acc)])


def test_the_backward_inherits_locality_for_each_primitive_and_composition():
    used = {node.op for _, _, output in theorem_cases() for node in ir.topological([output])}
    assert used >= ir.PRIMITIVES.keys() - {"iota", "opaque"}
    assert proofs.check_theorem() == []


def test_the_first_input_must_be_a_matrix():
    with pytest.raises(ClaimError, match="GEMM's output"):
        locality(lambda acc: acc, {"acc": "N"})
