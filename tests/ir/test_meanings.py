"""The operators that only the verifier translates agree with PyTorch, at ties and zeros too."""

import math

import pytest
import torch
import torch.nn.functional as F

from coda_algebra import ir
from coda_algebra.ir.tracing import default_dtype, returned
from coda_algebra.proofs import parse_inputs, trace
from coda_algebra.proofs.sampling import Sampler

SPECS = {"x": "M N", "y": "M N", "i": "M N; index N", "k": "M; index 256", "t": "M 3"}
SPECS |= {"a": "M 2 2*M+2 2*N+2", "w": "2 2 3 2"}

CASES = {
    "rounding": lambda x, y: (x.frac(), x.fmod(-1.5), (x / 3).round(decimals=1), x.copysign(-2)),
    "choices": lambda x, y: (x.heaviside(y), x.fmax(y), x.fmin(y), x.nan_to_num(), x.isclose(y)),
    "signs": lambda x, y: (x.copysign(y + 0.1), (y + 0.1).signbit(), x.sinc(), x.deg2rad()),
    "logs": lambda x, y: (x.logaddexp2(y), (x.abs() + 1).acosh(), x.rad2deg()),
    "special": lambda x, y: (
        *(torch.special.entr(x.abs()), torch.special.xlog1py(x, y.abs())),
        *(torch.special.log_ndtr(x), torch.special.erfcx(x)),
    ),
    "bits": lambda k: [
        z for n in [k - 99] for z in (n & 45, n & -4, n | 6, n ^ 9, ~n, n >> 3, n << 2)
    ],
    "products": lambda x, t: (x.prod(), x.prod(1, True), x.cumprod(0), t.cumprod(1), t.prod(1)),
    "running_extrema": lambda x: (*x.cummax(1), *x.cummin(0)),
    "sorting": lambda x: (*x.sort(stable=True), *x.sort(dim=0, descending=True, stable=True)),
    "selection": lambda x, t: (
        *(x.topk(1).values, t.topk(2, largest=False).values, t.kthvalue(2).values),
        *(t.median(1).values, t[:, :2].median(1, True).values, t[0].median()),
    ),
    "positions": lambda t: [
        z for u in [t + torch.arange(3) / 8] for z in (u.topk(2)[1], u.argsort(), u.median(1)[1])
    ],
    "buckets": lambda x: [torch.bucketize(x, torch.arange(3) / 2, right=r) for r in (False, True)],
    "covariance": lambda a: (a[0, 0].cov(), torch.cov(a[0, 0, 0], correction=0)),
    "shifts": lambda k: (k[:, None] - 99) >> torch.arange(0, 8, 3),
    "membership": lambda x, t: (torch.isin(x, t), torch.isin(t, x, invert=True)),
    "counts": lambda x, i: [i.flatten().bincount(w, x.size(1)) for w in (None, x.flatten())],
    "fills": lambda x, i: (
        *(x.scatter(1, i, 7.0), x.index_fill(1, i[0] - 1, 7.0), x.clone().fill_diagonal_(7)),
        x.T.index_put((i[0],), torch.tensor(7.0)),
    ),
    "copies": lambda x, y: x.index_copy(0, torch.arange(len(x)).flip(0), y),
    "scatter_reduce": lambda x, y, i: [
        x.scatter_reduce(1, i, y, reduce, include_self=own)
        for reduce in ("sum", "mean", "amax", "amin")
        for own in (True, False)
    ],
    "index_reduce": lambda x, y, i: x.index_reduce(1, i[0], y, "amin", include_self=False),
    "separated_indices": lambda a, i: a[i * 0, :, i % 2],
    "diagonals": lambda x, w: (
        w.diagonal(-1, 2, 3),
        w.diagonal(1, 2, 0),
        x.diag_embed(-2),
        x[0].diag(1),
    ),
    "turns": lambda x, t: (x.rot90(), x.rot90(-1), torch.linalg.cross(t, t.flip(0) ** 2)),
    "norms": lambda x: (
        *(torch.linalg.matrix_norm(x, order) for order in (1, -1, math.inf)),
        *(x.norm(0, dim=1), x.norm(-math.inf, dim=1), x.renorm(2, 0, 1.5)),
    ),
    "convolutions": lambda a, w: (
        *(F.conv2d(a, w, w[0, 0, 0], 2, 1), F.conv2d(a[0], w[:, :1], None, 1, "same", (1, 3), 2)),
        F.conv3d(a[:, :, None], w[:, :, None], padding="valid"),
    ),
    "transposed": lambda a, w: (
        F.conv_transpose2d(a, w, w[0, 0, 0], (2, 3), (1, 2), (1, 0), 1, (2, 1)),
        F.conv_transpose1d(a[..., 0], w[..., 0], groups=2),
    ),
    "pools": lambda a: (
        *(F.avg_pool2d(a, 3, 2, 1, count_include_pad=False), F.avg_pool1d(a[0], 3, 1, 1)),
        *(F.max_pool2d(a, 3, 2, 1), F.max_pool1d(a[0], 2, 1, 0, 2), F.lp_pool2d(a, 2, 2)),
    ),
    "shuffles": lambda a: [
        z
        for u in [F.pixel_unshuffle(a, 2)]
        for z in (u, F.pixel_shuffle(F.channel_shuffle(u, 2), 2))
    ],
    "padding": lambda a: [F.pad(a, (2, 1, 0, 3), m) for m in ("reflect", "replicate", "circular")],
    "cells": lambda t, w: [
        z
        for u in [w.view(8, 3).repeat(2, 1)]
        for z in (
            torch.gru_cell(t, t.flip(0), u[:9], u[1:10], u[:9, 0], u[:9, 1]),
            *torch.lstm_cell(t, (t.flip(0), -t), u[:12], u[1:13]),
            torch.rnn_relu_cell(t, -t, u[:3], u[3:6]),
        )
    ],
    "bags": lambda x, y, i: (
        *(F.embedding_bag(i, x.T, mode=mode) for mode in ("mean", "max")),
        F.embedding_bag(i, x.T, mode="sum", per_sample_weights=y),
    ),
    "layers": lambda x, y: (
        *(F.bilinear(x, y, (x.T @ y)[None]), F.gaussian_nll_loss(x, y, y[:, 0].abs(), full=True)),
        torch.logspace(0, 1, 4, 2),
    ),
    "for_each": lambda x, y: (
        *torch._foreach_addcmul([x, y], [y, y], [x, x], [2, 3]),
        *torch._foreach_norm(torch._foreach_add([x, y], [y, y], alpha=3), 1),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_match_eager(name):
    function = CASES[name]
    code = function.__code__
    specs = {key: SPECS[key] for key in code.co_varnames[: code.co_argcount]}
    outputs = trace(function, specs).outputs
    left_open = [x for x in ir.topological(outputs) if x.op == "input" and x.attrs[0] not in specs]
    signature = parse_inputs(specs)
    sampler = Sampler(signature._replace(nodes=(*signature.nodes, *left_open)))
    for rows, columns in ((3, 5), (1, 1)):
        sizes = {ir.symbol("M"): rows, ir.symbol("N"): columns}
        values = sampler.sample(sizes, sampler.choice([-2, -0.5, 0, 0.5, 2.25])).values
        with default_dtype(torch.float64):
            expected = returned(function(*(values[key] for key in specs)))
        torch.testing.assert_close(list(ir.evaluate(outputs, values, sizes)), expected)
