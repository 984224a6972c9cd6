"""Claims that a careless prover would accept. None may come back as an unconditional proof."""

import math
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F

from coda_algebra import ir
from coda_algebra.proofs import ClaimError, parse_inputs, prove_equal, trace, verify
from coda_algebra.proofs.programs import Function
from coda_algebra.proofs.refuter import Refuter
from coda_algebra.proofs.sampling import Sample

X, XY = {"x": "M N"}, {"x": "M N", "y": "M N"}
MASK = {"m": "M N; bool"}
INDEX = {"y": "N; index V"}
Stats, Swapped = namedtuple("Stats", "mean var"), namedtuple("Swapped", "var mean")
LABELS = {"z": "M V", "y": "M; index V or -100"}


def count(y):
    return (y >= 0).sum().double()


def with_fallback(is_fast):
    def function(x):
        try:
            return -x if is_fast(x.shape[1]) else x
        except Exception:
            return x

    return function


def is_large_float(n):
    return isinstance(n / 2, float) and n > 100


def any_visible(x, hidden):
    return (x.masked_fill(hidden, -math.inf).amax(1) > -math.inf).double()


def write_to_a_copy(x):
    x.T.contiguous().add_(1)
    return x


# True wherever both sides are defined, and defined only under the condition shown.
CONDITIONAL = {
    "x / x": (lambda x: x / x, torch.ones_like, X, "x != 0"),
    "0 * (1 / x)": (lambda x: 0 * (1 / x), torch.zeros_like, X, "x != 0"),
    "square of a root": (lambda x: x.sqrt() ** 2, lambda x: x, X, "x >= 0"),
    "exp of a log": (lambda x: x.log().exp(), lambda x: x, X, "x > 0"),
    "norm without eps": (
        lambda x: (x * x.square().mean(1, True).rsqrt()).square().mean(1),
        lambda x: torch.ones_like(x[:, 0]),
        X,
        "> 0",
    ),
    "variance of one element": (
        lambda x: x.var(1) * (x.shape[1] - 1),
        lambda x: x.var(1, correction=0) * x.shape[1],
        X,
        "N - 1",
    ),
    "mean over no labels": (
        lambda z, y: F.cross_entropy(z, y) * count(y),
        lambda z, y: F.cross_entropy(z, y, reduction="sum"),
        LABELS,
        "!= 0",
    ),
    "row with every entry masked": (
        lambda x, m: x.masked_fill(m, -math.inf).softmax(1).sum(1),
        lambda x, m: torch.ones_like(x[:, 0]),
        {"x": "M N", "m": "M N; bool"},
        "is finite",
    ),
    "branch on the device": (lambda x: -x if x.is_cuda else x, lambda x: x, X, "on the CPU"),
    "branch on the dtype": (
        lambda x: -x if x.dtype == torch.half else x,
        lambda x: x,
        X,
        "float64",
    ),
    "one output in a tuple": (lambda x: (x,), lambda x: x, X, "a tuple of one"),
    "label that may be out of range": (
        lambda z, y: z.gather(1, y[:, None]) * 2,
        lambda z, y: (2 * z).gather(1, y[:, None]),
        LABELS,
        "0 <= y < V",
    ),
}

# False: the two sides are defined and differ on some input.
FALSE = {
    "root of a square": (lambda x: (x * x).sqrt(), lambda x: x, X),
    "root of a product": (lambda x, y: (x * x * y * y).sqrt(), lambda x, y: x * y, XY),
    "negative scale leaves a max": (
        lambda x, r: (x * r).amax(1, True),
        lambda x, r: r * x.amax(1, True),
        {"x": "M N", "r": "M 1"},
    ),
    "max of a sum": (lambda x, y: (x + y).amax(1), lambda x, y: x.amax(1) + y.amax(1), XY),
    "square of a sum": (lambda x: x.sum(1) ** 2, lambda x: (x**2).sum(1), X),
    "captured index": (lambda x: x.sum(1).sum(), lambda x: x.diagonal().sum(), {"x": "N N"}),
    "captured by a product": (lambda x: (x @ x).diagonal(), lambda x: (x * x).sum(1), {"x": "N N"}),
    "eps is not zero": (lambda x: x * (x * x + 1e-30).rsqrt(), lambda x: x.sign(), X),
    "eps of the dtype": (
        lambda x: F.rms_norm(x, x.shape[1:]),
        lambda x: F.rms_norm(x, x.shape[1:], eps=1e-6),
        X,
    ),
    "rounded third": (lambda x: x * 0.333333333 * 3, lambda x: x, X),
    "guarded division": (lambda x: torch.where(x != 0, x / x, 5), torch.ones_like, X),
    "guard far from zero": (
        lambda x: torch.where(x != 37.25, (x - 37.25) / (x - 37.25), 5),
        torch.ones_like,
        X,
    ),
    "guarded count": (
        lambda z, y: torch.where(y >= 0, 1 / count(y), 0).sum(),
        lambda z, y: z.new_ones(()),
        LABELS,
    ),
    "empty sum": (
        lambda x: (torch.ones_like(x[:, 1:]) / (x.shape[1] - 1)).sum(1),
        lambda x: torch.ones_like(x[:, 0]),
        X,
    ),
    "condition on other elements": (
        lambda x: x.sqrt() + x.abs().sum(1, True),
        lambda x: x.sqrt() + x.sum(1, True),
        X,
    ),
    "sign from another element": (
        lambda x: (x.sqrt() ** 2).abs() + x.abs().sum(1, True),
        lambda x: x.sqrt() ** 2 + x.sum(1, True),
        X,
    ),
    "branch at size 1": (lambda x: x * 2 if x.shape[0] == 1 else x, lambda x: x, X),
    "branch on equal sizes": (lambda x: -x if x.shape[0] == x.shape[1] else x, lambda x: x, X),
    "branch at a large size": (lambda x: -x if x.shape[1] > 1000 else x, lambda x: x, X),
    "comparison as a number": (lambda x: x + (x.shape[0] == 5) * 1.0, lambda x: x, X),
    "comparison as an operand": (lambda x: x * (x.shape[0] != 5), lambda x: x, X),
    "branch on len": (lambda x: -x if len(x) == 5 else x, lambda x: x, X),
    "bare squeeze": (lambda x: x.squeeze().sum(-1, True).sum(0), lambda x: x.sum().view(1), X),
    "squeezed axis": (lambda x: x.squeeze(1).softmax(-1).sum(), lambda x: x.softmax(1).sum(), X),
    "len": (lambda x: x / len(x), lambda x: x / 2, X),
    "math.sqrt": (lambda x: x / math.sqrt(x.shape[1]), lambda x: x / math.sqrt(3), X),
    "range": (lambda x: sum(x[i] for i in range(x.shape[0])), lambda x: x[0] + x[-1], X),
    "split": (lambda x: sum(p.sum(1) for p in x.split(4, 1)[:2]), lambda x: x.sum(1), X),
    "slice": (lambda x: x[:, :64].sum(1), lambda x: x.sum(1), X),
    "write through a view": (
        lambda x: [y := x.clone(), y[0].zero_(), y][-1],
        lambda x: x,
        X,
    ),
    "caught branch": (with_fallback(lambda n: n > 100), lambda x: x, X),
    "caught remainder": (with_fallback(lambda n: n % 16 == 0), lambda x: x, X),
    "a size is an int": (with_fallback(lambda n: isinstance(n, int) and n > 100), lambda x: x, X),
    "fraction among integers": (
        lambda y: F.pad(y, (0, 1), value=0.5).double(),
        lambda y: F.pad(y.double(), (0, 1), value=0.5),
        {"y": "N; index V"},
    ),
    "number among booleans": (lambda m: m.masked_fill(m, 2) * 1, lambda m: m * 2, MASK),
    "row hidden by a threshold": (
        lambda x: any_visible(x, x < -50),
        lambda x: torch.ones_like(x[:, 0]),
        X,
    ),
    "row that attention zeroes": (
        lambda q, m: F.scaled_dot_product_attention(
            q, q, torch.ones_like(q), (q @ q.T * 0).masked_fill(m, -math.inf)
        ),
        lambda q, m: torch.ones_like(q),
        {"q": "N D", "m": "N N; bool"},
    ),
    "root that fails at a large size": (
        lambda x: (x.exp() * (100 - len(x))).sqrt() >= 0,
        lambda x: x.exp() > 0,
        X,
    ),
    "ignored label as an index": (lambda z, y: z[:, y], lambda z, y: z[:, y.clamp(min=0)], LABELS),
    "row hidden at a large size": (
        lambda x: any_visible(x, torch.ones_like(x).bool().tril(-20)),
        lambda x: torch.ones_like(x[:, 0]),
        X,
    ),
}

# False too, but the difference lies in what a trace cannot follow.
UNTRACEABLE = {
    "caught int()": (with_fallback(lambda n: int(n) == 77), lambda x: x, X),
    "caught look-up": (with_fallback(lambda n: n in {77}), lambda x: x, X),
    "caught shift": (with_fallback(lambda n: n >> 7), lambda x: x, X),
    "is_same_size": (lambda x: -x if x.is_same_size(torch.ones(9, 9)) else x, lambda x: x, X),
    "type of a size": (with_fallback(lambda n: type(n) is int and n > 100), lambda x: x, X),
    "type without a branch": (
        lambda x: x + (type(len(x)) is int) * (torch.arange(len(x)) > 5000)[:, None],
        lambda x: x,
        X,
    ),
    "digits of a size": (with_fallback(lambda n: len(str(n)) > 3), lambda x: x, X),
    "formatted size": (with_fallback(lambda n: f"{n / 2}" == "64.0"), lambda x: x, X),
    "printed shape": (lambda x: -x if "4096" in repr(x.shape) else x, lambda x: x, X),
    "printed tensor": (lambda x: -x if "..." in str(x) else x, lambda x: x, X),
    "hash of a size": (with_fallback(lambda n: hash(n) == 77), lambda x: x, X),
    "identity of a size": (with_fallback(lambda n, block=128: n is block), lambda x: x, X),
    "ratio is a float": (with_fallback(is_large_float), lambda x: x, X),
    "ratio at a fixed size": (
        lambda x: -x if is_large_float(len(x)) else x,
        lambda x: x,
        {"x": "M 9000 9000"},
    ),
    "method of an int": (with_fallback(lambda n: n.to_bytes(8)[5] > 0), lambda x: x, X),
    "class of a tensor": (
        lambda x: -x if x.__class__ == torch.Tensor and len(x) > 100 else x,
        lambda x: x,
        X,
    ),
    "hash in 64 bits": (lambda y: y * 6364136223846793005 >= 0, lambda y: y >= 0, INDEX),
    "high power in 64 bits": (lambda y: y**5 >= 0, lambda y: y >= 0, INDEX),
    "power of two in 64 bits": (lambda y: 2**y > 0, lambda y: y >= 0, INDEX),
    "sum in 64 bits": (lambda m: (m * 2**62).sum(1) >= 0, lambda m: m.sum(1) >= 0, MASK),
    "constant in 64 bits": (lambda x: x * (torch.tensor(2**62) * 4), lambda x: x * 2.0**62 * 4, X),
    "huge real in 64 bits": (lambda x: (x * 1e30).long(), lambda x: (x * 1e30).trunc(), X),
    "offset in 32 bits": (lambda y: y.int() * 2**24 >= 0, lambda y: y >= 0, INDEX),
    "booleans saturate": (
        lambda m, y: torch.zeros_like(m).scatter_add(0, y, m).double(),
        lambda m, y: torch.zeros_like(m).double().scatter_add(0, y, m.double()),
        {"m": "M; bool", "y": "M; index M"},
    ),
    "squared booleans count": (
        lambda x: ((x > 50).square() + (x > 60).square()).double(),
        lambda x: (x > 50).double(),
        X,
    ),
    "pooled integers": (
        lambda x: F.avg_pool1d((x > 50).long(), 2).double(),
        lambda x: F.avg_pool1d((x > 50).double(), 2),
        {"x": "M 2*N"},
    ),
    "fractional bounds on integers": (
        lambda x: F.hardtanh((x > 50).long(), -0.5, 0.5).double(),
        lambda x: (x > 50).double() / 2,
        X,
    ),
    "fractional threshold on integers": (
        lambda x: F.threshold(-(x > 50).long() - 9 * (x <= 50), -1.5, -7),
        lambda x: torch.where(x > 50, -1, -7),
        X,
    ),
    "fractional factor in place": (
        lambda x: (x > 50).long().addcmul_((x > 50) * 2, (x > 50) * 1, value=1.5),
        lambda x: (x > 50) * 4,
        X,
    ),
    "negative zero": (
        lambda x: torch.ones_like(x).copysign(-x),
        lambda x: torch.where(x <= 0, 1.0, -1.0),
        X,
    ),
    "position at a tie": (lambda x: x.topk(1).indices, lambda x: x.argmax(1, True), X),
    "labels past the bins": (
        lambda y: y.bincount(minlength=1).sum(),
        lambda y: (y == 0).sum(),
        INDEX,
    ),
    "repeated write": (
        lambda x, y: torch.zeros_like(x).scatter(1, y, x),
        lambda x, y: torch.zeros_like(x).scatter_add(1, y, x),
        {"x": "M N", "y": "M N; index N"},
    ),
    "wraps around": (lambda m: (m.byte() - 1).long(), lambda m: m.long() - 1, MASK),
    "count in 8 bits": (
        lambda m: (m.char() @ m.char().T).long(),
        lambda m: m * 1 @ (m.T * 1),
        MASK,
    ),
    "infinite quotient": (lambda x: (1 / (x * x - 2.25)).isinf(), lambda x: x.exp() < 0, X),
    "integer power": (lambda z, y: 2**y > 0, lambda z, y: y < y + 1, LABELS),
    "power of any base": (lambda x, y: x**y > 0, lambda x, y: x.exp() > 0, XY),
    "copy at a fixed size": (write_to_a_copy, lambda x: x + 1, {"x": "400 400"}),
    "strides at a fixed size": (lambda x: x * x.T.is_contiguous(), lambda x: x, {"x": "9000 9000"}),
}


@pytest.mark.parametrize("name", CONDITIONAL)
def test_the_condition_is_stated(name):
    before, after, inputs, condition = CONDITIONAL[name]
    verdict = verify(before, after, inputs)
    assert verdict.status == "proved", verdict
    assert any(condition in stated for stated in verdict.conditions), verdict


@pytest.mark.parametrize("name", FALSE)
def test_a_false_claim_is_refuted(name):
    verdict = verify(*FALSE[name], time_limit=60)
    assert verdict.status == "refuted", verdict


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_what_a_trace_cannot_follow_is_not_proved(name):
    assert not verify(*UNTRACEABLE[name])


@pytest.mark.parametrize("name", list(FALSE)[:16])
def test_the_prover_alone_does_not_accept_it(name):
    before, after, inputs = FALSE[name]
    left, right = trace(before, inputs), trace(after, inputs)
    domains = {key: spec.partition(";")[2] for key, spec in inputs.items()}
    assert (
        prove_equal(left.outputs, right.outputs, domains=domains, refute=False).status == "unknown"
    )


def test_contradictory_conditions_prove_nothing():
    assert not verify(lambda x: (-1 - x * x).sqrt() ** 2, lambda x: -1 - x * x, X)
    assert not verify(lambda x: x + 0 * (x.log() + (-x).log()), lambda x: x, X)


@pytest.mark.parametrize("function", [torch.log, torch.sqrt])
def test_a_product_splits_only_when_signs_are_known(function):
    join = torch.add if function is torch.log else torch.mul
    sides = (lambda x, y: function(x * y), lambda x, y: join(function(x), function(y)))
    assert not verify(*sides, XY) or verify(*sides, XY).conditions
    assert verify(*sides, {"x": "N; positive", "y": "N; positive"}).conditions == ()


def test_a_proof_says_that_sizes_are_at_least_one():
    assert "sizes >= 1" in str(verify(lambda x: x.mean(1) * x.shape[1], lambda x: x.sum(1), X))


def test_a_maximum_over_an_axis_that_may_be_empty_excludes_that_size():
    verdict = verify(lambda x: x[:, 1:].amax(1) + 1, lambda x: (x[:, 1:] + 1).amax(1), X)
    assert "the sizes are not N = 1" in verdict.conditions[0]


def test_constants_are_read_exactly_and_reported():
    assert "1/3" in verify(lambda x: x * (1 / 3) * 3, lambda x: x, X).notes[0]
    verdict = verify(lambda x: x * math.sqrt(2) * math.sqrt(2), lambda x: 2 * x, X)
    assert verdict.notes == ("1.4142135623730951 is read as sqrt(2)",)
    assert not verify(lambda x: x * 1.4142135623731 * 1.4142135623731, lambda x: 2 * x, X)


def test_casts_are_listed():
    verdict = verify(lambda x: x.bfloat16().double(), lambda x: x, X)
    assert verdict.conditions == ("rounding to bf16 is ignored",)
    counted = verify(lambda x: x.bool().sum().half(), lambda x: x.bool().sum(), X)
    assert counted.conditions == ("rounding to f16 is ignored",)
    assert verify(lambda x: x.int(), torch.trunc, X).conditions == ("i32 does not overflow",)


def test_rounding_error_refutes_nothing():
    assert verify(lambda x: (x + 1e15) - 1e15, lambda x: x, X)
    assert verify(lambda x: x.exp().log(), lambda x: x, X)


def test_a_difference_below_the_usual_digits_refutes_nothing():
    def entropy(x):
        return -(x.softmax(0) * x.log_softmax(0)).sum()

    def cancelling(x):
        return x.logsumexp(0) - (x.softmax(0) * x).sum()

    signature = parse_inputs({"x": "2"})
    graphs = tuple(trace(side, {"x": "2"}) for side in (entropy, cancelling))
    runs = tuple(Function(side, ["x"]).run for side in (entropy, cancelling))
    refuter, sample = (
        Refuter(signature, runs, graphs, math.inf),
        Sample({}, {"x": torch.tensor([-1779.0, -2068.0]).double()}),
    )
    assert refuter.compare(sample).gap > 0
    assert refuter.among([sample]) is None and refuter.faint is None


def test_a_leftover_term_is_no_refutation():
    x = ir.input("x", ["M", 1 << 20])
    assert prove_equal([x * 2], [x * 3]).status == "unknown"


def test_integers_are_assumed_to_fit_only_where_that_is_not_known():
    assert verify(lambda m: (2 * m).sum(), lambda m: 2 * m.sum(), MASK).conditions == ()
    assert verify(lambda x: x.floor() * 2, lambda x: x.floor() + x.floor(), X).conditions == ()
    assumed = ("i64 does not overflow",)
    assert verify(lambda x: x.long(), torch.trunc, X).conditions == assumed
    assert verify(lambda y: y * y, lambda y: y.double() ** 2, INDEX).conditions == assumed


def test_a_clamped_value_fits_a_narrow_integer():
    def quantized(limit, dtype):
        return lambda x: x.round().clamp(-limit, limit).to(dtype).double()

    assert verify(quantized(127, torch.int8), quantized(127, torch.float64), X).conditions == ()
    assert not verify(quantized(128, torch.int8), quantized(128, torch.float64), X)


def test_another_path_is_reported_with_its_line():
    verdict = verify(with_fallback(is_large_float), lambda x: x, X)
    assert "another path" in verdict.reason and "isinstance(n / 2, float)" in verdict.reason


def test_identity_tests_on_other_things_than_sizes_are_followed():
    def function(x, act=torch.relu, bias=None):
        plain = act is torch.relu and x.dtype is not torch.float16 and (bias is None) is True
        return x.relu() if plain else x

    assert verify(function, torch.relu, X)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda x: {"a": x, "b": -x}, lambda x: {"a": x, "c": -x}),
        (lambda x: {1: x}, lambda x: {"1": x}),
        (lambda x: {"a": x, "b": -x}, lambda x: (x, -x)),
        (lambda x: (x, (x, x)), lambda x: ((x, x), x)),
        (lambda x: x, lambda x: {"y": x}),
        (lambda x: Stats(x, -x), lambda x: Swapped(x, -x)),
    ],
)
def test_results_of_different_structures_are_refuted(before, after):
    verdict = verify(before, after, X)
    assert verdict.status == "refuted" and "the result is" in verdict.reason


def test_pooling_integers_is_decided_or_named_as_the_fault():
    def pooled(x):
        return F.max_pool2d(x[None].long(), 3, 1, 1)[0]

    assert verify(pooled, lambda x: x.long(), X).status == "refuted"
    with pytest.raises(ClaimError, match="not implemented"):
        verify(lambda x: F.max_pool1d(x.long(), 1)[0], lambda x: x.long(), X)
