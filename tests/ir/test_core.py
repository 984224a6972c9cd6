"""Nodes, builders, evaluation, gradients and printing."""

import pickle
from fractions import Fraction

import pytest
import torch

from coda_algebra import ir
from coda_algebra.ir.constants import exact

M = ir.symbol("M")
X, W = ir.input("x", [M, 8], torch.bfloat16), ir.input("w", [8, 6], torch.bfloat16)


def test_equal_graphs_are_one_object():
    assert (X * 2) @ W is (2 * X) @ W
    assert X * X is X**2 and 1 / ir.sqrt(X) is ir.rsqrt(X)
    with pytest.raises(AttributeError):
        X.op = "const"


def test_deep_graphs_need_no_recursion():
    y = x = ir.input("x", [2], torch.float64)
    for _ in range(5000):
        y = y + x
    assert pickle.loads(pickle.dumps(y)) is y
    (grad,) = ir.gradients([y], [x], [x])
    values = ir.evaluate([y, grad], {"x": torch.ones(2, dtype=torch.float64)})
    assert [value.tolist() for value in values] == [[5001.0] * 2] * 2
    assert ir.substitute([y], {x: -x})[0].shape == (2,)
    assert "..." in ir.formula(y)


def test_constants_are_exact():
    assert exact(1e-6) == Fraction(1, 10**6) and exact(1 / 3) == Fraction(1, 3)
    assert exact(0.333333333) != Fraction(1, 3)
    assert (X / M).dtype == torch.bfloat16


@pytest.mark.parametrize(
    "build",
    [
        lambda: W @ X,
        lambda: X + W,
        lambda: ir.reshape(X, [M, 7]),
        lambda: ir.slice(X, 1, 4, 9),
        lambda: ir.cat([X, W], 0),
        lambda: ir.sum(X, 2),
        lambda: ir.expand(X, [M, 16]),
    ],
)
def test_shapes_that_do_not_fit(build):
    with pytest.raises(ir.ShapeError):
        build()


def test_evaluation_in_one_dtype_and_at_symbolic_sizes():
    x = torch.randn(3, 8)
    (mean,) = ir.evaluate([ir.mean(X, 0) + 1e-6], {X: x}, dtype=torch.float64)
    torch.testing.assert_close(mean, x.double().mean(0, True) + 1e-6, rtol=0, atol=1e-15)


def test_gradients_of_covering_slices_are_one_cat():
    grad = ir.input("grad", [M, 4], X.dtype)
    halves = ir.slice(X, 1, 0, 4) * ir.slice(X, 1, 4, 8)
    pairs = ir.slice(X, 1, 0, 8, 2) * ir.slice(X, 1, 1, 8, 2)
    assert ir.gradients([halves], [grad], [X, W])[0].op == "cat"
    assert ir.gradients([pairs], [grad], [X])[0].inputs[0].op == "cat"
    assert ir.gradients([ir.detach(halves)], [grad], [X]) == (None,)


def test_printing():
    z = X @ W
    y = (z + 1) / ir.sqrt(ir.sum(z**2, 1) + 1e-6)
    assert ir.formula(y, {z: "z"}) == "(z + 1) * rsqrt(sum(z ** 2, 1) + 1e-06)"
    assert str(ir.Graph((X, W), (ir.exp(z),), {z: "z"})) == (
        "graph(x: bf16[M, 8], w: bf16[8, 6]):\n"
        "    z: bf16[M, 6] = x @ w\n"
        "    t0: bf16[M, 6] = exp(z)\n"
        "    return t0"
    )
