"""Steps written by hand, one for each thing that a kernel can do, and the check that they hold."""

from types import SimpleNamespace

import torch

from coda_algebra import ir
from coda_algebra.ir.steps import Guard, Loop, Pass, Step, unrolled
from coda_algebra.lower import module as lowering

M, S, B = map(ir.symbol, "MSB")
BF16, F32 = torch.bfloat16, torch.float32
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def new(name, *shape, dtype=BF16):
    return ir.input(name, shape, dtype)


def wide(x):
    return ir.cast(x, F32)


def narrow(x):
    return ir.cast(x, BF16)


def linear(x, w):
    return wide(x @ ir.permute(w, (1, 0)))


def columns(x, start, stop, step=1):
    return ir.slice(x, x.rank - 1, start, stop, step)


def rope(x, cos, sin, interleaved=False):
    size = 2 * cos.shape[1]
    heads = ir.reshape(x, (x.shape[0], -1, size))
    cos, sin = (ir.reshape(wide(t), (x.shape[0], 1, -1)) for t in (cos, sin))
    if interleaved:
        u, v = columns(heads, 0, size, 2), columns(heads, 1, size, 2)
        pair = [ir.unsqueeze(t, 3) for t in (u * cos - v * sin, u * sin + v * cos)]
        return ir.reshape(ir.cat(pair, 3), x.shape)
    u, v = columns(heads, 0, size // 2), columns(heads, size // 2, size)
    return ir.reshape(ir.cat([u * cos - v * sin, u * sin + v * cos], 2), x.shape)


def steps(*listed):
    """Each is (kind, outputs). Its inputs are the earlier outputs, the inputs and their views."""
    made, result = set(), []
    for kind, outputs in listed:
        in_memory = set(made)
        for node in ir.topological(outputs):
            is_view = node.op in ("reshape", "permute", "slice", "expand")
            if node.op == "input" or (is_view and node.inputs[0] in in_memory):
                in_memory.add(node)
        inputs = [x for x in ir.topological(outputs, stop=in_memory) if x in in_memory]
        result.append(Step(kind, tuple(inputs), tuple(outputs)))
        made.update(outputs)
    return tuple(result)


def schedule(listed, outputs):
    inputs = tuple(x for x in ir.topological(outputs) if x.op == "input")
    forward = Pass(inputs, listed, tuple(outputs))
    return SimpleNamespace(forward=forward, backward=None, saved=(), names={}, recomputes=False)


@case
def residual_norm_swiglu(k=200, h=328, f=424):
    total = linear(new("a", M, k), new("wo", h, k)) + wide(new("x", M, h))
    scaled, squares = narrow(total * wide(new("gain", 1, h))), ir.sum(total**2, 1)
    r = ir.rsqrt(squares / h + 1e-6)
    gate, up = (linear(scaled, new(name, f, h)) * r for name in ("wg", "wu"))
    outputs = [narrow(total), narrow(ir.cat([gate, up], 1)), narrow(ir.silu(gate) * up)]
    return schedule(steps(("gemm", [outputs[0], scaled, squares]), ("gemm", outputs[1:])), outputs)


@case
def three_projections_with_rope(k=136, h=384, head=128, interleaved=False):
    x, w = new("x", M, k), new("w", 3 * h, k)
    cos, sin = new("cos", M, head // 2), new("sin", M, head // 2)
    q, k, v = (
        linear(x, ir.slice(w, 0, i * h, i * h + h)) * new("r", M, 1, dtype=F32) for i in range(3)
    )
    outputs = [narrow(rope(t, cos, sin, interleaved)) for t in (q, k)] + [narrow(v)]
    return schedule(steps(("gemm", outputs)), outputs)


@case
def interleaved_rope():
    return three_projections_with_rope(head=64, interleaved=True)


@case
def head_norm_with_shared_table(k=72, h=192, head=64):
    rows = B * S
    z = ir.reshape(linear(new("x", rows, k), new("w", h, k)), (rows, -1, head))
    normed = z * ir.rsqrt(ir.mean(z**2, 2) + 1e-6) * wide(new("gain", 1, 1, head))
    cos, sin = (
        ir.reshape(ir.expand(new(name, 1, S, head // 2), (B, S, head // 2)), (rows, -1))
        for name in ("cos", "sin")
    )
    outputs = [narrow(rope(ir.reshape(normed, (rows, h)), cos, sin))]
    return schedule(steps(("gemm", outputs)), outputs)


@case
def interleaved_gate(k=64, f=168):
    z = linear(new("x", M, k), new("w", 2 * f, k))
    outputs = [narrow(ir.tanh(columns(z, 0, 2 * f, 2)) * columns(z, 1, 2 * f, 2)), z]
    return schedule(steps(("gemm", outputs)), outputs)


@case
def gate_backward_then_norm_backward(h=264, f=392):
    pre, r = new("pre", M, 2 * f), new("r", M, 1, dtype=F32)
    gate, up, ds = (
        wide(columns(pre, 0, f)),
        wide(columns(pre, f, 2 * f)),
        wide(new("d", M, h) @ new("wd", h, f)),
    )
    sigma = ir.sigmoid(gate)
    dgate, dup = ds * up * sigma * (1 + gate * (1 - sigma)), ds * gate * sigma
    dz, statistic = narrow(ir.cat([dgate * r, dup * r], 1)), ir.sum(dgate * gate + dup * up, 1)
    dp = wide(columns(dz, 0, f) @ new("wg", f, h)) + wide(columns(dz, f, 2 * f) @ new("wu", f, h))
    x = wide(new("x", M, h))
    dx = narrow(dp * wide(new("gain", 1, h)) - x * (statistic * r**3 / h) + wide(new("dy", M, h)))
    dgain, s = ir.sum(dp * x, 0), narrow(gate * sigma * up)
    listed = steps(("gemm", [dz, statistic, s]), ("gemm", [dx, dgain]), ("merge", [narrow(dgain)]))
    return schedule(listed, [s, dx, narrow(dgain)])


@case
def weight_gradient_with_epilogue(n=136, k=200):
    dw = wide(ir.permute(new("d", M, n), (1, 0)) @ new("x", M, k))
    outputs = [dw * new("scale", dtype=F32) / M + new("old", n, k, dtype=F32)]
    return schedule(steps(("gemm", outputs)), outputs)


@case
def rope_backward_rows(h=384, head=128):
    cos, sin, r = new("cos", M, head // 2), new("sin", M, head // 2), new("r", M, 1, dtype=F32)
    grads = [wide(new(name, M, h)) for name in ("dq", "dk", "dv")]
    dz = narrow(
        ir.cat([rope(grads[0], cos, sin) * r, rope(grads[1], cos, sin) * r, grads[2] * r], 1)
    )
    statistic = ir.sum(
        ir.cat([d * wide(new(y, M, h)) for d, y in zip(grads, "qkv", strict=True)], 1), 1
    )
    return schedule(
        steps(("rows", [dz, statistic]), ("merge", [statistic * r])), [dz, statistic * r]
    )


@case
def layer_norm_with_dropout(h=333):
    x = ir.where(new("keep", M, h, dtype=torch.bool), new("x", M, h, dtype=F32), 0)
    centred = x - ir.mean(x, 1)
    y = centred * ir.rsqrt(ir.mean(centred**2, 1) + 1e-5) * wide(new("gain", 1, h))
    outputs = [narrow(y * (1 + ir.erf(y))), ir.max(ir.abs(y), 1) * 2, ir.lt(y, 0.5)]
    return schedule(steps(("rows", outputs)), outputs)


def _head(k, v):
    x, w, labels = new("x", M, k), new("w", v, k), new("labels", M, 1, dtype=torch.int64)
    z, hit = linear(x, w), ir.eq(ir.reshape(ir.iota(v), (1, v)), labels)
    top = ir.max(z, 1)
    total, target = ir.sum(ir.exp(z - ir.detach(top)), 1), ir.sum(ir.where(hit, z, 0), 1)
    return x, w, labels, z, hit, top, total, target


@case
def log_sum_exp(k=72, v=20001):
    *_, top, total, target = _head(k, v)
    losses = top + ir.log(total) - target
    summed = ir.sum(losses, 0)
    listed = steps(
        ("gemm", [top, total, target]), ("merge", [losses, summed]), ("merge", [summed / M])
    )
    return schedule(listed, [losses, summed / M])


@case
def chunked_head(k=72, v=1003, skip=False):
    x, w, labels, z, hit, top, total, _ = _head(k, v)
    live = ir.lt(labels, 150 if skip else v)
    logits, lse = narrow(z), top + ir.log(total)
    dz = narrow(ir.where(live, ir.exp(wide(logits) - lse) - wide(hit), 0))
    dx, dw = dz @ w, wide(ir.permute(dz, (1, 0)) @ x)
    losses = ir.where(live, lse, 0)
    loss = ir.sum(losses, 0)
    *body, mask = steps(
        ("gemm", [logits, top, total]), ("merge", [lse, losses, loss]), ("merge", [loss * 2]),
        ("rows", [dz]), ("gemm", [dx]), ("gemm", [dw]), ("merge", [live]),
    )  # fmt: skip
    loop = Loop(tuple(body), 512, (x, labels), (losses, dx), (dw, loss * 2), live if skip else None)
    return schedule((mask, loop), [losses, dx, dw, loss * 2])


@case
def chunked_head_that_skips_rows():
    return chunked_head(skip=True)


@case
def guarded_exponentials(k=72, v=20001):
    """Some estimates are far too low. The partials are many, and one element a row is replaced."""
    _, _, _, z, hit, *_ = _head(k, v)
    shift = Guard(z, new("estimate", M, 1, dtype=F32)).node
    exps = ir.exp(z - shift)
    stored, total = narrow(exps), ir.sum(exps, 1)
    lse = shift + ir.log(total)
    patched = narrow(ir.where(hit, lse, wide(stored)))
    listed = steps(("gemm", [shift, stored, total]), ("merge", [lse]), ("rows", [patched]))
    return schedule(listed, [lse, patched])


def draw(planned, tokens, device):
    """Inputs for a schedule, and its sizes."""
    batch = next(n for n in (7, 4, 3, 1) if tokens % n == 0)
    sizes, generator = (
        {M: tokens, B: batch, S: tokens // batch},
        torch.Generator(device).manual_seed(0),
    )
    tensors = []
    for node in planned.forward.inputs:
        shape = [ir.size_value(size, sizes) for size in node.shape]
        x = torch.randn(shape, generator=generator, device=device)
        x = x * shape[-1] ** -0.5 if node.attrs[0].startswith("w") else x
        x = x.abs() * -20 if node.attrs[0] == "estimate" else x
        x = (
            x > -1
            if node.dtype == torch.bool
            else (x * 300).abs()
            if node.dtype == torch.int64
            else x
        )
        tensors.append(x.to(node.dtype))
    return tensors, [sizes[x] for x in lowering.symbols(planned)]


def check(planned, run, tokens, device):
    """Every row of every output is within bfloat16's rounding of the float64 result."""
    tensors, numbers = draw(planned, tokens, device)
    sizes = dict(zip(lowering.symbols(planned), numbers, strict=True))
    values = dict(zip(planned.forward.inputs, tensors, strict=True))
    for step in unrolled(planned.forward.steps):  # later steps read what was stored, rounded
        stored = [x for x in step.outputs if x.dtype == BF16 and x not in planned.forward.outputs]
        exact = ir.evaluate(stored, values, sizes, dtype=torch.float64)
        values |= {node: x.to(BF16) for node, x in zip(stored, exact, strict=True)}
    wanted = ir.evaluate(planned.forward.outputs, values, sizes, dtype=torch.float64)
    found = run(tensors, numbers)
    for node, got, want in zip(planned.forward.outputs, found, wanted, strict=True):
        assert (got.shape, got.dtype) == (want.shape, node.dtype)
        if node.dtype == torch.bool:
            assert (got != want).double().mean() < 1e-3
            continue
        error = (got.double() - want).norm(dim=-1)
        scale = want.norm(dim=-1) + want.norm(dim=-1).mean()
        assert (error <= 0.008 * scale).all(), (node, (error / scale).max().item())
