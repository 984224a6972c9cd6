"""Blocks in plain PyTorch, and inputs for them. B, S and M count tokens; the rest are widths."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from coda_algebra import ir
from coda_algebra.ir.tracing import trace
from coda_algebra.planner import Region

TOKENS = {"B": 2, "S": 75, "M": 150}
RAGGED = {"H": 144, "F": 200, "D": 16, "Q": 160, "G": 32, "V": 301, "R": 8}
ALIGNED = {"H": 512, "F": 768, "D": 64, "Q": 512, "G": 128, "V": 2048, "R": 16}


@dataclass(frozen=True)
class Block:
    """Each input is `"shape"` or `"shape; kind"`: weight, gain, table, mask, label or frozen."""

    function: Callable
    specs: dict[str, str]

    def _parsed(self, sizes):
        for name, spec in self.specs.items():
            shape, _, kind = spec.partition("; ")
            yield name, [eval(size, {}, sizes) for size in shape.split()], kind

    def tensors(self, dtype=torch.float64, device="cpu", **sizes):
        sizes = TOKENS | RAGGED | sizes
        made = [_tensor(shape, kind, sizes["V"]) for _, shape, kind in self._parsed(sizes)]
        moved = [x.to(device, dtype if x.is_floating_point() else x.dtype) for x in made]
        kinds = [kind for _, _, kind in self._parsed(sizes)]
        trained = [kind in ("", "weight", "gain") for kind in kinds]
        return [x.requires_grad_(flag) for x, flag in zip(moved, trained, strict=True)]

    def region(self, dtype=torch.float64, symbolic=True, **sizes):
        sizes = TOKENS | RAGGED | sizes
        symbols = {name: ir.symbol(name) for name in TOKENS if symbolic}
        dtypes = {"mask": torch.bool, "label": torch.int64}
        parsed = list(self._parsed(sizes | symbols))
        inputs = [ir.input(name, shape, dtypes.get(kind, dtype)) for name, shape, kind in parsed]
        trained = tuple(kind in ("", "weight", "gain") for _, _, kind in parsed)
        examples = {symbol: sizes[name] for name, symbol in symbols.items()}
        return Region(trace(self.function, inputs), trained, examples)


def _tensor(shape, kind, classes):
    if kind == "label":
        return torch.where(torch.rand(shape) < 0.2, -100, torch.randint(classes, shape))
    if kind == "mask":
        return torch.rand(shape) < 0.9
    x = torch.randn(shape, dtype=torch.float64)
    if kind in ("weight", "frozen"):
        return x / math.sqrt(max(shape, default=1))
    return 1 + x / 10 if kind == "gain" else x.cos() if kind == "table" else x


BLOCKS = {}


def block(table=BLOCKS, /, **specs):
    def register(function):
        table[function.__name__] = Block(function, specs)
        return function

    return register


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms_norm(x, gain):
    y = wide(x)
    return gain * (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def offset_norm(x, gain):
    y = wide(x)
    return (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + wide(gain))).type_as(x)


def heads(x, size):
    return x.unflatten(-1, (-1, size)).transpose(1, 2)


def rotate(x, cos, sin):
    u, v = x.chunk(2, -1)
    return x * cos.unsqueeze(1) + torch.cat((-v, u), -1) * sin.unsqueeze(1)


def merged_heads(a):
    return a.transpose(1, 2).flatten(2)


PAPER = dict(
    a="M H", x="M H", wo="H H; weight", wgu="2*F H; weight", wd="H F; weight",
    wqkv="3*H H; weight", g1="H; gain", g2="H; gain", cos="M 1 D//2; table", sin="M 1 D//2; table",
)  # fmt: skip


def _paper_layer(a, x, wo, wgu, wd, wqkv, g1, g2, cos, sin, halves, join):
    def rope(t):
        u, v = halves(t.unflatten(-1, (-1, 2 * cos.shape[-1])))
        return join((u * cos - v * sin, u * sin + v * cos), -1).flatten(1)

    h1 = x + F.linear(a, wo)
    gate, up = halves(F.linear(rms_norm(h1, g1), wgu))
    s = F.silu(gate) * up
    h2 = h1 + F.linear(s, wd)
    q, k, v = F.linear(rms_norm(h2, g2), wqkv).chunk(3, -1)
    return h2, rope(q), rope(k), v


@block(**PAPER)
def paper(*inputs):
    return _paper_layer(*inputs, lambda t: t.chunk(2, -1), torch.cat)


@block(**PAPER)
def paper_interleaved(*inputs):
    return _paper_layer(*inputs, lambda t: (t[..., 0::2], t[..., 1::2]), torch.stack)


DECODER = dict(
    a="B Q//D S D", x="B S H", wo="H Q; weight", wg="F H; weight", wu="F H; weight",
    wd="H F; weight", wq="Q H; weight", wk="G H; weight", wv="G H; weight", g1="H; gain",
    g2="H; gain", cos="1 S D; table", sin="1 S D; table",
)  # fmt: skip


def _gated_mlp(a, x, wo, wg, wu, wd, g1):
    h = x + F.linear(merged_heads(a), wo)
    n = rms_norm(h, g1)
    return h + F.linear(F.silu(F.linear(n, wg)) * F.linear(n, wu), wd)


@block(**DECODER)
def llama(a, x, wo, wg, wu, wd, wq, wk, wv, g1, g2, cos, sin):
    h = _gated_mlp(a, x, wo, wg, wu, wd, g1)
    q, k, v = (heads(F.linear(rms_norm(h, g2), w), a.shape[-1]) for w in (wq, wk, wv))
    return h, rotate(q, cos, sin), rotate(k, cos, sin), v


@block(**DECODER, bq="Q", bk="G", bv="G")
def qwen2(a, x, wo, wg, wu, wd, wq, wk, wv, g1, g2, cos, sin, bq, bk, bv):
    h = _gated_mlp(a, x, wo, wg, wu, wd, g1)
    pairs = (wq, bq), (wk, bk), (wv, bv)
    q, k, v = (heads(F.linear(rms_norm(h, g2), w, b), a.shape[-1]) for w, b in pairs)
    return h, rotate(q, cos, sin), rotate(k, cos, sin), v


@block(**DECODER, gq="D; gain", gk="D; gain")
def qwen3(a, x, wo, wg, wu, wd, wq, wk, wv, g1, g2, cos, sin, gq, gk):
    h = _gated_mlp(a, x, wo, wg, wu, wd, g1)
    q, k, v = (F.linear(rms_norm(h, g2), w).unflatten(-1, (-1, len(gq))) for w in (wq, wk, wv))
    q, k = (rotate(rms_norm(t, g).transpose(1, 2), cos, sin) for t, g in ((q, gq), (k, gk)))
    return h, q, k, v.transpose(1, 2)


@block(
    a="B Q//D S D", x="B S H", wo="H Q; weight", wgu="2*F H; weight", wd="H F; weight",
    wqkv="Q+2*G H; weight", g1="H; gain", g2="H; gain", cos="1 S D//2; table",
    sin="1 S D//2; table",
)  # fmt: skip
def phi3(a, x, wo, wgu, wd, wqkv, g1, g2, cos, sin):
    def partly_rotated(t):
        turned, rest = t[..., : cos.shape[-1]], t[..., cos.shape[-1] :]
        return torch.cat((rotate(turned, cos, sin), rest), -1)

    h = x + F.linear(merged_heads(a), wo)
    gate, up = F.linear(rms_norm(h, g1), wgu).chunk(2, -1)
    h = h + F.linear(up * F.silu(gate), wd)
    queries = wo.shape[1]
    widths = [queries, *[(len(wqkv) - queries) // 2] * 2]
    q, k, v = (heads(t, a.shape[-1]) for t in F.linear(rms_norm(h, g2), wqkv).split(widths, -1))
    return h, partly_rotated(q), partly_rotated(k), v


@block(**DECODER, p1="H; gain", p2="H; gain")
def gemma2(a, x, wo, wg, wu, wd, wq, wk, wv, g1, g2, cos, sin, p1, p2):
    h = x + offset_norm(F.linear(merged_heads(a), wo), p1)
    n = offset_norm(h, g1)
    s = F.gelu(F.linear(n, wg), approximate="tanh") * F.linear(n, wu)
    h = h + offset_norm(F.linear(s, wd), p2)
    q, k, v = (heads(F.linear(offset_norm(h, g2), w), a.shape[-1]) for w in (wq, wk, wv))
    return h, rotate(q, cos, sin), rotate(k, cos, sin), v


@block(
    a="B H//D S D", x="B S H", wo="H H; weight", bo="H", wf="H F; weight", bf="F",
    wd="F H; weight", bd="H", wqkv="H 3*H; weight", bqkv="3*H", g1="H; gain", b1="H",
    g2="H; gain", b2="H", keep1="B S H; mask", keep2="B S H; mask",
)  # fmt: skip
def gpt2(a, x, wo, bo, wf, bf, wd, bd, wqkv, bqkv, g1, b1, g2, b2, keep1, keep2):
    def conv(t, w, b):
        return torch.addmm(b, t.flatten(0, 1), w).unflatten(0, t.shape[:2])

    h = x + conv(merged_heads(a), wo, bo) * keep1 / 0.9
    s = F.gelu(conv(F.layer_norm(h, g1.shape, g1, b1), wf, bf), approximate="tanh")
    h = h + conv(s, wd, bd) * keep2 / 0.9
    qkv = conv(F.layer_norm(h, g2.shape, g2, b2), wqkv, bqkv)
    return h, *(heads(t, a.shape[-1]) for t in qkv.chunk(3, -1))


@block(a="M H", x="M H", wo="H H; weight", g="H; gain", b="H", wqkv="3*H H; weight")
def layer_norm_linear(a, x, wo, g, b, wqkv):
    h = x + F.linear(a, wo)
    return h, *F.linear(F.layer_norm(h, g.shape, g, b), wqkv).chunk(3, -1)


@block(a="B S H", x="B S H", wo="H H; weight", g="H; gain", w="V H; weight", b="V")
def logits(a, x, wo, g, w, b):
    return F.linear(rms_norm(x + F.linear(a, wo), g), w, b)


@block(a="M H", x="M H", wo="H H; weight", w="F H; weight")
def bare_layer_norm(a, x, wo, w):
    h = x + F.linear(a, wo)
    return h, F.gelu(F.linear(F.layer_norm(h, h.shape[-1:]), w))


@block(a="M H", x="M H", wo="H H; weight", g="H; gain", w="F H; weight")
def centred(a, x, wo, g, w):
    h = x + F.linear(a, wo)
    return h, F.linear((h - h.mean(-1, keepdim=True)) * g, w).tanh()


@block(x="M H", w="V H; weight", labels="M; label")
def head_by_hand(x, w, labels):
    z = wide(F.linear(x, w))
    top = z.max(-1, keepdim=True).values
    normalizer = top + (z - top).exp().sum(-1, keepdim=True).log()
    return (normalizer - z.gather(1, labels.clamp(min=0)[:, None])).mean()


@block(a="M H", x="M H", wo="H H; weight", g="H; gain", wf="F H; weight", wd="H F; weight")
def relu_squared(a, x, wo, g, wf, wd):
    h = x + a @ wo.T
    return h + F.relu(F.rms_norm(h, g.shape, g, 1e-6) @ wf.T).square() @ wd.T


@block(a="M H", x="M H", wo="H H; weight", w="F H; weight")
def max_norm(a, x, wo, w):
    h = x + torch.einsum("mk,nk->mn", a, wo)
    size = h.abs().amax(-1, keepdim=True) + h.abs().mean(-1, keepdim=True)
    return h, torch.tanh(F.linear(h / size, w))


@block(a="M H", x="M H", wo="H H; weight", wf="F H; weight", wd="H F; weight")
def parallel(a, x, wo, wf, wd):
    return x + F.linear(a, wo) + F.linear(F.gelu(F.linear(x, wf)), wd)


@block(
    a="M H", x="M H", wo="H H; frozen", g="H; table", w="F H; frozen", down="R H; weight",
    up="F R; weight",
)  # fmt: skip
def lora(a, x, wo, g, w, down, up):
    h = x + F.linear(a, wo)
    n = rms_norm(h, g)
    return h, F.silu(F.linear(n, w) + F.linear(F.linear(n, down), up) * 2)


@block(x="M H", g="H; table", w="2*F H; frozen", down="R H; weight", up="2*F R; weight")
def stacked_lora(x, g, w, down, up):
    n = rms_norm(x, g)
    gate, value = (F.linear(n, w) + F.linear(F.linear(n, down), up) * 2).chunk(2, -1)
    return F.silu(gate) * value


@block(x="B S H", g="H; gain")
def norm_alone(x, g):
    return rms_norm(x, g)


@block(x="M H", w="V H; weight")
def logsumexp(x, w):
    return torch.logsumexp(F.linear(x, w), -1)


@block(x="M H", w="V H; weight")
def softmax(x, w):
    return F.linear(x, w).softmax(-1)


HEAD = dict(x="M H", g="H; gain", w="V H; weight", labels="M; label")


def _logits(x, g, w):
    return wide(F.linear(rms_norm(x, g), w))


@block(**HEAD)
def head(x, g, w, labels):
    return F.cross_entropy(_logits(x, g, w), labels)


@block(**HEAD)
def head_per_token(x, g, w, labels):
    return F.cross_entropy(_logits(x, g, w), labels, reduction="none")


@block(**HEAD, b="V")
def head_with_everything(x, g, w, labels, b):
    logits = 30 * torch.tanh((_logits(x, g, w) + b) / 30)
    penalty = torch.logsumexp(logits, -1).square().mean()
    return F.cross_entropy(logits, labels, label_smoothing=0.1) + 1e-2 * penalty


@block(x="B S H", w="V H; weight", labels="B S; label")
def log_probabilities(x, w, labels):
    scores = wide(F.linear(x, w)).log_softmax(-1)
    return scores.gather(-1, labels.clamp(min=0).unsqueeze(-1)).squeeze(-1).sum(-1)


@block(s="B S F", x="B S H", wd="H F; weight", g="H; gain", w="V H; weight", labels="B S; label")
def last_layer(s, x, wd, g, w, labels):
    logits = _logits(x + F.linear(s, wd), g, w)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


@block(s="M F", x="M H", wd="H F; weight", g="H; gain", b="H", w="V H; weight", labels="M; label")
def layer_norm_head(s, x, wd, g, b, w, labels):
    n = F.layer_norm(x + F.linear(s, wd), g.shape, g, b)
    return F.cross_entropy(wide(F.linear(n, w)), labels)


@block(x="B S+1 H", g="H; gain", w="V H; weight", labels="B S+1; label")
def shifted_head(x, g, w, labels):
    return F.cross_entropy(_logits(x, g, w)[:, :-1].transpose(1, 2), labels[:, 1:])
