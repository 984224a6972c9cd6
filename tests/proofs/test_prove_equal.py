"""Proofs on IR nodes, at the sizes of real models."""

import torch

from coda_algebra import ir
from coda_algebra.proofs import prove_equal

T, B, R = map(ir.symbol, "TBR")


def scale_of(x):
    return ir.rsqrt(ir.mean(ir.cast(x, torch.float32) ** 2, 1) + 1e-6)


def layer(x, number, delayed):
    gain = ir.input(f"gain{number}", [1, 4096])
    up, down = ir.input(f"up{number}", [4096, 22016]), ir.input(f"down{number}", [11008, 4096])
    z = ((x * gain) @ up) * scale_of(x) if delayed else (x * scale_of(x) * gain) @ up
    return x + (ir.silu(ir.slice(z, 1, 0, 11008)) * ir.slice(z, 1, 11008, 22016)) @ down


def test_a_layer_and_its_gradients_at_full_width():
    x, upstream = ir.input("x", ["M", 4096]), ir.input("dy", ["M", 4096])
    sides = []
    for delayed in (False, True):
        y = layer(x, 0, delayed)
        leaves = sorted((n for n in ir.topological([y]) if n.op == "input"), key=lambda n: n.attrs)
        sides.append([y, *ir.gradients([y], [upstream], leaves)])
    assert prove_equal(*sides).conditions == () and prove_equal(*sides)


def test_what_both_sides_share_is_not_expanded():
    x = ir.input("x", ["M", 4096])
    for number in range(200):
        x = layer(x, number, delayed=False)
    assert prove_equal([layer(x, 200, False)], [layer(x, 200, True)], time_limit=60)


def test_a_ragged_last_tile():
    x = ir.input("x", ["M", T * B + R])
    tiles, rest = (
        ir.reshape(ir.slice(x, 1, 0, T * B), ["M", T, B]),
        ir.slice(x, 1, T * B, T * B + R),
    )
    partials = ir.cat([ir.squeeze(ir.logsumexp(tiles, 2), 2), ir.logsumexp(rest, 1)], 1)
    assert prove_equal([ir.logsumexp(x, 1)], [ir.logsumexp(partials, 1)])
    dropped = prove_equal([ir.logsumexp(x, 1)], [ir.logsumexp(ir.slice(partials, 1, 0, T), 1)])
    assert dropped.status == "refuted" and set(dropped.counterexample) == {"x"}


def test_domains_and_cuts_carry_signs():
    x, r = ir.input("x", ["M", "K"]), ir.input("r", ["M", 1])
    assert prove_equal([ir.relu(x * r)], [ir.relu(x) * r]).status == "refuted"
    assert prove_equal([ir.relu(x * r)], [ir.relu(x) * r], domains={r: "nonnegative"})
    scale = scale_of(x)
    assert prove_equal([ir.relu(x * scale)], [ir.relu(x) * scale], cuts=[scale])


def test_nothing_is_refuted_across_a_cut():
    x = ir.input("x", ["N"])
    assert prove_equal([x + x], [x * 2], cuts=[x + x]).status == "unknown"


def test_an_opaque_op_is_a_function_of_its_inputs():
    x = ir.input("x", ["M", 8])

    def attention(value, name="attention"):
        return ir.opaque(name, [value], x.shape, x.dtype)

    assert prove_equal([attention(x + x) * 2], [attention(x * 2) + attention(x + x)])
    assert not prove_equal([attention(x)], [attention(x * 2)])
    assert not prove_equal([attention(x)], [attention(x, "another")])


def test_an_axis_that_may_be_empty_is_a_case_of_its_own():
    x = ir.input("x", [T])
    parts = ir.sum(ir.slice(x, 0, 1, T)) + ir.slice(x, 0, 0, 1)
    assert "T = 1" in str(prove_equal([ir.sum(x)], [parts]))
