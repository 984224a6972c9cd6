"""What a user reads: verdicts, derivations, and errors that name their line."""

import inspect

import pytest
import torch
import torch.nn.functional as F

from coda_algebra.proofs import ClaimError, assert_equivalent, trace, verify

X = {"x": "M N"}
ROW_SCALE = {"x": "M K", "r": "M 1", "w": "K N"}


def line_of(function, offset=1):
    return f"test_messages.py:{inspect.getsourcelines(function)[1] + offset}"


def test_a_proof_prints_its_derivation():
    verdict = verify(lambda x, r, w: (x * r) @ w, lambda x, r, w: r * (x @ w), ROW_SCALE)
    assert str(verdict) == (
        "proved: equal over the reals, for all sizes >= 1\n"
        "derivation:\n"
        "  x @ w at [i, j] is sum(k<K: w[k, j] * x[i, k])\n"
        "  the left side at [i, j] is r[i, 0] * sum(k<K: w[k, j] * x[i, k])\n"
        "  the right side has the same normal form"
    )
    assert r"$$r_{i, 0}\,\left(\sum_{k<K} w_{k, j}\,x_{i, k}\right)$$" in verdict._repr_markdown_()


def test_a_refutation_can_be_checked_by_hand_and_pasted():
    def after(gate):
        limited = gate.clamp(max=1e4)
        return F.silu(limited)

    verdict = verify(lambda gate: F.silu(gate), after, {"gate": "M H"})
    assert verdict.counterexample["gate"].shape == (1, 1)
    pasted = {"torch": torch}
    exec(verdict.reason.splitlines()[1].strip(), pasted)
    assert torch.equal(pasted["gate"], verdict.counterexample["gate"])
    assert "they first part at limited, where `before` has gate" in verdict.reason
    assert line_of(after) in verdict.reason


def test_unknown_shows_the_term_that_is_left():
    verdict = verify(lambda x: x.diff(dim=1).sum(1), lambda x: x[:, -1] - x[:, 0], {"x": "M N+1"})
    assert verdict.status == "unknown"
    assert "not shown to be 0" in verdict.reason and "sum(k<" in verdict.reason


def test_the_time_limit_gives_unknown():
    verdict = verify(lambda x: (x + 1) ** 2, lambda x: x * x + 2 * x + 1, X, time_limit=1e-9)
    assert (verdict.status, verdict.reason) == ("unknown", "the time limit was reached")


def test_assert_equivalent_raises_with_the_verdict():
    assert assert_equivalent(lambda x: x + x, lambda x: 2 * x, inputs=X).status == "proved"
    with pytest.raises(AssertionError, match="refuted: output 0"):
        assert_equivalent(lambda x: x + x, lambda x: x * x, inputs=X)


def unsupported(x):
    return x.lgamma()


def branch_on_data(x):
    return x if x.sum() < 1e9 else x + 0


def branch_on_size(x):
    return x if x.shape[0] > 8 else x + 0


def size_as_number(x):
    return x * float(x.shape[0])


def random(x):
    return x + 0 * torch.rand_like(x)


def swallowed(x):
    try:
        return x.lgamma()
    except Exception:
        return x


@pytest.mark.parametrize(
    ("function", "words", "offset"),
    [
        (unsupported, "aten.lgamma", 1),
        (branch_on_data, "a branch on data", 1),
        (branch_on_size, "a branch on whether M - 9 >= 0", 1),
        (size_as_number, "the size M is used as a plain number", 1),
        (random, "aten.rand_like", 1),
        (swallowed, "aten.lgamma", 2),
    ],
)
def test_what_cannot_be_traced_is_unknown_at_the_users_line(function, words, offset):
    verdict = verify(function, function, X)
    assert verdict.status == "unknown"
    assert words in verdict.reason and line_of(function, offset) in verdict.reason


def test_what_cannot_be_traced_can_still_be_refuted():
    verdict = verify(unsupported, lambda x: x, X)
    assert verdict.status == "refuted" and line_of(unsupported) in str(verdict)


@pytest.mark.parametrize("spec", ["M -1", "M 0", "M; big", "M; index", "M,N", 3])
def test_a_bad_spec_names_the_call(spec):
    with pytest.raises(ClaimError, match=r"(?s)bad spec.*'x'.*test_messages.py:\d+: `verify"):
        verify(lambda x: x, lambda x: x, {"x": spec})


def test_arguments_that_do_not_fit_the_specs():
    with pytest.raises(ClaimError, match="cannot take"):
        verify(lambda x, w: x, lambda x, w: x, X)
    with pytest.raises(ClaimError, match="cannot take"):
        verify(lambda w, y: y, lambda x, w: x, {"x": "N", "w": "N"})
    with pytest.raises(ClaimError, match="must return tensors"):
        verify(lambda x: None, lambda x: x, X)


def test_shapes_that_do_not_fit_inside_a_function():
    def product(x, w):
        return x @ w

    with pytest.raises(ClaimError, match=rf"(?s)\[M, K\] and \[N, K\].*{line_of(product)}"):
        verify(product, product, {"x": "M K", "w": "N K"})


def test_a_function_that_does_not_run_is_never_proved():
    def strided(x):
        return x.T.view(-1, 2)

    with pytest.raises(ClaimError, match=rf"(?s)view size is not compatible.*{line_of(strided)}"):
        verify(strided, strided, {"x": "2*M+2 N+1"})


def test_dicts_are_compared_by_key():
    assert verify(lambda x: {"a": x, "b": -x}, lambda x: {"b": -x, "a": x}, X)


def test_outputs_of_different_shapes_are_refuted():
    def after(x):
        return x.sum(1, keepdim=True)

    verdict = verify(lambda x: x.sum(1), after, X)
    assert verdict.status == "refuted"
    assert "[M] before and [M, 1] after" in verdict.reason and line_of(after) in verdict.reason


def test_fixed_sizes_of_a_real_model():
    inputs = {"x": "M 1024", "r": "M 1", "w": "1024 2048"}
    assert verify(lambda x, r, w: (x * r) @ w, lambda x, r, w: r * (x @ w), inputs)
    wrong = verify(lambda x, r, w: (x * r) @ w, lambda x, r, w: r + x @ w, inputs, time_limit=60)
    assert wrong.status == "refuted"


def test_verify_leaves_global_state_alone():
    state, dtype, length = torch.get_rng_state(), torch.get_default_dtype(), len
    verify(random, lambda x: x * len(x), X)
    assert torch.equal(state, torch.get_rng_state())
    assert (dtype, length) == (torch.get_default_dtype(), len)
    with torch.no_grad():
        assert verify(lambda x: torch.func.grad(lambda x: x.square().sum())(x), lambda x: 2 * x, X)


def test_trace_names_the_line_that_it_cannot_follow():
    with pytest.raises(ClaimError, match=r"(?s)no stated meaning.*x\.lgamma\(\)"):
        trace(lambda x: x.lgamma(), {"x": "N"})
