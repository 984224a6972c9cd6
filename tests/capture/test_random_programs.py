"""Random programs of GEMMs, views, writes and opaque ops match eager at any token count."""

import random

import pytest
import torch
import torch.nn.functional as F
from models.parity import assert_same, fused, leaf, results, rms_norm, weight

import coda_algebra as ca

# Each keeps the shape [batch, sequence, 8]. `a` and `b` are earlier values, `new` is the result.
STATEMENTS = [
    *["{new} = {a} @ w", "{new} = F.linear({a}, v, gain)"] * 3,
    "{new} = {a} + {b}",
    "{new} = {a} * {b}.tanh()",
    "{new} = rms_norm({a}, gain)",
    "{new} = F.layer_norm({a}, (8,), gain)",
    "{new} = {a}.softmax(-1)",
    "{new} = {a} - {a}.mean(1, keepdim=True)",
    "{new} = {a} / {a}.shape[1]",
    "{new} = torch.cat({a}.chunk(2, -1)[::-1], -1)",
    "{new} = torch.cat([{a}[:, 1:], {b}[:, :1]], 1)",
    "{new} = {a} + {b}[:, -1:]",
    "{new} = {a}.flatten(0, 1).view_as({a})",
    "{new} = {a}.transpose(0, 1).contiguous().transpose(0, 1)",
    "{new} = {a}[..., :1].expand_as({a}) * 1.5",
    "{new} = {a}[:]",
    "{new} = {a}.clone()",
    "{new} = {a}.detach()",
    "{new} = {a}.cumsum(1)",
    "{new} = F.dropout({a}.contiguous(), 0.25)",
    "{new} = F.scaled_dot_product_attention({a}[:, None], {b}[:, None], {b}[:, None])[:, 0]",
    "{new} = {a}.add_({b}.tanh())",
    "{new} = {a}.mul_(0.5)",
    "{a}[..., :4] += 1; {new} = {a}",
]


def program(seed):
    rng = random.Random(seed)
    names, lines = ["h0"], ["def run(x, w, v, gain):", "h0 = x * 0.5"]
    for i in range(1, rng.randint(4, 12)):
        a, b = rng.choice(names[-3:]), rng.choice(names)
        lines.append(rng.choice(STATEMENTS).format(new=f"h{i}", a=a, b=b))
        names.append(f"h{i}")
    source = "\n    ".join([*lines, f"return {names[-1]}, {', '.join(rng.sample(names, 2))}"])
    scope = {"torch": torch, "F": F, "rms_norm": rms_norm}
    exec(source, scope)
    return scope["run"], source


@pytest.mark.parametrize("seed", range(24))
def test_random_program(seed):
    function, source = program(seed)
    fast = ca.compile(function)
    for tokens in random.Random(seed).sample([(2, 8), (3, 5), (1, 1), (1, 4), (8, 8)], 2):
        args = leaf(*tokens, 8), weight(8, 8), weight(8, 8), leaf(8)
        try:
            eager = results(function, args, {})
        except RuntimeError:  # it writes to a value that autograd saved: compare the forward only
            args = tuple(x.detach() for x in args)
            eager = results(function, args, {})
        print(source)
        with fused():
            assert_same(results(fast, args, {}), eager, 1e-8)
