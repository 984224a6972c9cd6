"""Further claims, in other formulas and spellings than those of `claims.py`.

The format is the same. The labels are model-labelled, and the tests check each one numerically.
"""

import math

import torch
import torch.nn.functional as F
from torch import einsum

CLAIMS = []
EPS = 1e-5
INF = float("inf")
OPEN_CLAMP = torch.__version__ >= "2.14.0.dev0"  # on a bound, there is then no gradient


def claim(name, holds, before, after, /, **inputs):
    CLAIMS.append(
        {"name": name, "holds": holds, "inputs": inputs, "before": before, "after": after}
    )


def inv_rms(x, dim=-1):
    return 1 / (torch.mean(x * x, dim, keepdim=True) + EPS).sqrt()


def rms(x, g=None):
    return F.rms_norm(x, (x.size(-1),), weight=g, eps=EPS)


def ln(x, g=None, b=None):
    return F.layer_norm(x, (x.size(-1),), g, b)


def vjp(fn, dy, *xs):
    leaves = [x.clone().requires_grad_(True) for x in xs]
    return torch.autograd.grad(fn(*leaves), leaves, dy)


def rotate_half(x):
    half = x.shape[-1] // 2
    return torch.cat([-x[..., half:], x[..., :half]], dim=-1)


def rope(x, t):
    angles = torch.cat([t, t], -1)
    return x * angles.cos() + rotate_half(x) * angles.sin()


def target(z, y):
    return z[torch.arange(z.shape[0]), y]


def hot(z, y):
    return F.one_hot(y, z.shape[-1]).to(z.dtype)


def causal(s):
    return torch.ones(s.shape[-2], s.shape[-1], dtype=torch.bool).tril()


# fmt: off

# ---- Norms --------------------------------------------------------------------------------------


def hf_norm(x, g):
    h = x.to(torch.float32)
    h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + EPS)
    return g * h.to(x.dtype)


def in_place_norm(x, w):
    y = x @ w
    total = x.square().sum(1, keepdim=True)
    total /= x.shape[1]
    y *= total.add_(EPS).rsqrt_()
    return y


def ragged_norm(x, tiles, rest):
    body, tail = x.split([tiles.numel(), rest.shape[0]], 1)
    total = body.reshape(-1, *tiles.shape).square().sum(2).sum(1) + tail.square().sum(1)
    return x * (total[:, None] / x.shape[1] + EPS) ** -0.5


def tiled_variance(x):
    means = x.mean(2)
    return x.var(2, correction=0).mean(1) + (means - means.mean(1, keepdim=True)).square().mean(1)


def welford(x, new):
    n, mean = x.shape[1], x.mean(1)
    updated = mean + (new - mean) / (n + 1)
    return x.var(1, correction=0) * n + (new - mean) * (new - updated)


claim("norm/hugging_face", True, hf_norm, lambda x, g: rms(x, g), x="B S K", g="K")
claim("norm/in_place", True, lambda x, w: rms(x).mm(w), in_place_norm, x="M K", w="K N")
claim("norm/ragged_tiles", True,
      lambda x, tiles, rest: rms(x),
      ragged_norm,
      x="M T*B+R", tiles="T B", rest="R")
claim("norm/by_vector_norm", True,
      lambda x: rms(x),
      lambda x: x / (torch.linalg.vector_norm(x, dim=-1, keepdim=True) ** 2 / x.shape[-1]
          + EPS).sqrt(),
      x="M K")
claim("norm/math_sqrt", True, lambda x: x * torch.rsqrt(x.square().mean(1, True)),
      lambda x: x * math.sqrt(x.shape[1]) / x.norm(dim=1, keepdim=True), x="M K")
claim("norm/normalize_delayed", True, lambda x, w: F.normalize(x, dim=1) @ w,
      lambda x, w: (x @ w) / x.norm(2, 1, True).clamp_min(1e-12), x="M K", w="K N")
claim("norm/normalize_without_floor", False, lambda x: F.normalize(x, dim=1),
      lambda x: x / x.norm(2, 1, True), x="M K")
claim("norm/scale_moves_eps", True,
      lambda x, c: rms(x * c),
      lambda x, c: x * torch.rsqrt(x.square().mean(1, True) + EPS / c**2),
      x="M K", c="M 1; positive")
claim("norm/scale_any_sign", False, lambda x, c: rms(x * c),
      lambda x, c: x * torch.rsqrt(x.square().mean(1, True) + EPS / c**2), x="M K", c="M 1")
claim("norm/twice", True, lambda x: rms(rms(x)),
      lambda x: x * torch.rsqrt((1 + EPS) * x.square().mean(1, True) + EPS * EPS), x="M K")
claim("norm/idempotent", False, lambda x: rms(rms(x)), lambda x: rms(x), x="M K")
claim("norm/default_eps", False, lambda x: F.rms_norm(x, x.shape[1:]),
      lambda x: x / x.square().mean(1, True).sqrt(), x="M K")
claim("norm/residual_expanded", True,
      lambda a, b: inv_rms(a + b),
      lambda a, b: (((a * a).sum(1) + 2 * einsum("mk,mk->m", a, b) + (b * b).sum(1)) / a.shape[1]
          + EPS).pow(-0.5).unsqueeze(1),
      a="M K", b="M K")
claim("norm/by_gram_matrix", True,
      lambda x, w: inv_rms(x @ w),
      lambda x, w: torch.rsqrt(((x @ (w @ w.T)) * x).sum(1, True) / w.shape[1] + EPS),
      x="M K", w="K N")
claim("norm/four_chunks", True, lambda x: x.square().mean(1),
      lambda x: sum(part.square().mean(1) for part in x.chunk(4, 1)) / 4, x="M 4*K")
claim("norm/strided_partials", True, lambda x: x.square().sum(1),
      lambda x: sum(x[:, i::3].square().sum(1) for i in range(3)), x="M 3*K")
claim("norm/odd_halves", True,
      lambda x: x.square().sum(1),
      lambda x: x[:, : x.shape[1] // 2].square().sum(1) + x[:, x.shape[1] // 2 :].square().sum(1),
      x="M K")
claim("norm/first_and_rest", True, lambda x: x.sum(1), lambda x: x[:, 0] + x[:, 1:].sum(1), x="M K")
claim("norm/split_at_16", True,
      lambda x: x.sum(1),
      lambda x: x[:, :16].sum(1) + x[:, 16:].sum(1),
      x="M K")
claim("norm/first_4096", False, lambda x: x.sum(1), lambda x: x[:, :4096].sum(1), x="M K")
claim("norm/drops_remainder", False,
      lambda x: x.sum(1),
      lambda x: x[:, : x.shape[1] // 8 * 8].sum(1),
      x="M K+7")
claim("norm/padded_tiles", True, lambda x: x.square().sum(1),
      lambda x: F.pad(x, (0, 3)).view(x.shape[0], -1, 8).square().sum(2).sum(1), x="M 8*T+5")
claim("norm/padded_mean", False,
      lambda x: x.square().mean(1),
      lambda x: F.pad(x, (0, 3)).square().mean(1),
      x="M 8*T+5")
claim("norm/norm_of_norms", True,
      lambda x: x.flatten(1).norm(dim=1),
      lambda x: x.norm(dim=2).norm(dim=1),
      x="M T B")
claim("norm/sum_of_rms", False,
      lambda x: inv_rms(x.flatten(1))[:, 0],
      lambda x: inv_rms(x).mean((1, 2)),
      x="M T B")
claim("norm/total_variance", True,
      lambda x: x.flatten(1).var(1, correction=0),
      tiled_variance,
      x="M T B")
claim("norm/welford", True,
      lambda x, new: torch.cat([x, new[:, None]], 1).var(1) * x.shape[1],
      welford,
      x="M K", new="M")
claim("norm/shift_invariant", True, lambda x, c: ln(x + c), lambda x, c: ln(x), x="M K", c="M 1")
claim("norm/column_shift", False, lambda x, c: ln(x + c), lambda x, c: ln(x), x="M K", c="K")
claim("norm/as_centred_rms", True,
      lambda x, g, b: ln(x, g, b),
      lambda x, g, b: rms(x - x.mean(-1, True), g) + b,
      x="B S K", g="K", b="K")
claim("norm/centre_the_weight", True,
      lambda x, w: ln(x) @ w,
      lambda x, w: x @ (w - w.mean(0)) / (torch.var(x, 1, False, True) + EPS).sqrt(),
      x="M K", w="K N")
claim("norm/centring_matrix", True, lambda x: x - x.mean(1, True),
      lambda x: x @ (torch.eye(x.shape[1]) - 1 / x.shape[1]), x="M K")
claim("norm/output_sums_to_zero", True,
      lambda x: ln(x).sum(1),
      lambda x: torch.zeros_like(x[:, 0]),
      x="M K")
claim("norm/std_plus_eps", False,
      lambda x: ln(x),
      lambda x: (x - x.mean(1, True)) / (x.std(1, False, True) + EPS),
      x="M K")
claim("norm/groups", True,
      lambda x: F.group_norm(x, 4),
      lambda x: ln(x.view(x.shape[0], 4, -1)).flatten(1),
      x="M 4*K+4")
claim("norm/batch_norm_folds", True,
      lambda x, w, m, v, g, b: F.batch_norm(x @ w, m, v, g, b),
      lambda x, w, m, v, g, b: x @ (w * g / (v + EPS).sqrt()) + b - m * g * (v + EPS).rsqrt(),
      x="M K", w="K N", m="N", v="N; nonnegative", g="N", b="N")
claim("norm/adaptive", True,
      lambda x, s, t, w: (ln(x) * (1 + s[:, None]) + t[:, None]) @ w,
      lambda x, s, t, w: torch.baddbmm((t @ w)[:, None], ln(x), (1 + s)[:, :, None] * w),
      x="B S K", s="B K", t="B K", w="K N")
claim("norm/weight_norm", True,
      lambda x, v, g: F.linear(x, g[:, None] * v / v.norm(dim=1, keepdim=True)),
      lambda x, v, g: F.linear(x, v) * (g * v.square().sum(1).rsqrt()),
      x="M K", v="N K", g="N")
claim("norm/cosine", True,
      lambda a, b: F.cosine_similarity(a, b),
      lambda a, b: (a * b).sum(1) / (a.norm(dim=1).clamp(min=1e-8) * b.norm(dim=1).clamp(min=1e-8)),
      a="M K", b="M K")


def two_layers(norm_gemm):
    def run(x, g, up, down, g2, up2, down2):
        for gain, first, second in ((g, up, down), (g2, up2, down2)):
            a, b = norm_gemm(x, gain, first).chunk(2, -1)
            x = x + (F.silu(a) * b) @ second
        return x
    return run


def eager_gemm(x, g, w):
    return rms(x, g) @ w


def delayed_gemm(x, g, w):
    return (x @ (g[:, None] * w)) * inv_rms(x)


LAYERS = {
    "x": "M K",
    "g": "K",
    "up": "K 2*H",
    "down": "H K",
    "g2": "K",
    "up2": "K 2*H",
    "down2": "H K",
}
claim("norm/two_layers", True, two_layers(eager_gemm), two_layers(delayed_gemm), **LAYERS)
claim("norm/two_layers_backward", True,
      lambda dy, **t: vjp(two_layers(eager_gemm), dy, *t.values()),
      lambda dy, **t: vjp(two_layers(delayed_gemm), dy, *t.values()), dy="M K", **LAYERS)

# ---- Activations --------------------------------------------------------------------------------

X, XW = {"x": "M N"}, {"x": "M K", "w": "K N"}
claim("act/gelu_erf", True,
      lambda x: F.gelu(x),
      lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))),
      **X)
claim("act/gelu_erf_power", True,
      lambda x: F.gelu(x),
      lambda x: x * torch.erfc(-x * 2**-0.5) / 2,
      **X)
claim("act/gelu_tanh", True, lambda x: F.gelu(x, approximate="tanh"),
      lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))), **X)
claim("act/gelu_sigmoid", True,
      lambda x, w: F.gelu(x, approximate="tanh") @ w,
      lambda x, w: (x * torch.sigmoid(2 * math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))) @ w,
      **XW)
claim("act/gelu_rounded", False, lambda x: F.gelu(x, approximate="tanh"),
      lambda x: 0.5 * x * (1 + torch.tanh(0.79788456 * (x + 0.044715 * x**3))), **X)
claim("act/quick_gelu", False, lambda x: F.gelu(x), lambda x: x * torch.sigmoid(1.702 * x), **X)
claim("act/gelu_odd_part", True, lambda x: F.gelu(x) - F.gelu(-x), lambda x: x, **X)
claim("act/silu_by_tanh", True,
      lambda x, w: F.silu(x) @ w,
      lambda x, w: (x / 2 * (1 + (x / 2).tanh())) @ w,
      **XW)
claim("act/silu_odd_part", True,
      lambda x, w: (F.silu(x) - F.silu(-x)) @ w,
      lambda x, w: x @ w,
      **XW)
claim("act/silu_by_exp2", True,
      lambda x: F.silu(x),
      lambda x: x / (1 + torch.exp2(-x * math.log2(math.e))),
      **X)
claim("act/tanh_by_exp", True, lambda x, w: (x.tanh() @ w).relu(),
      lambda x, w: (((x.exp() - (-x).exp()) / (x.exp() + (-x).exp())) @ w).relu(), **XW)
claim("act/stable_sigmoid", True,
      lambda x: x.sigmoid(),
      lambda x: torch.where(x >= 0, 1 / (1 + (-x.abs()).exp()), (-x.abs()).exp()
          / (1 + (-x.abs()).exp())),
      **X)
claim("act/stable_softplus", True,
      lambda x: torch.log1p(x.exp()),
      lambda x: x.relu() + torch.log1p((-x.abs()).exp()),
      **X)
claim("act/softplus_threshold", False,
      lambda x: F.softplus(x, threshold=10),
      lambda x: torch.log1p(x.exp()),
      **X)
claim("act/log_sigmoid", True, lambda x: F.logsigmoid(x), lambda x: x.sigmoid().log(), **X)
claim("act/relu_by_abs", True,
      lambda x, w: x.relu() @ w,
      lambda x, w: (x @ w + x.abs() @ w) / 2,
      **XW)
claim("act/relu_by_maximum", True,
      lambda x, w: rms(x.relu() @ w),
      lambda x, w: rms(torch.maximum(x, torch.zeros_like(x)) @ w),
      **XW)
claim("act/relu_parts", True,
      lambda x, w: x.relu() @ w - (-x).clamp(min=0) @ w,
      lambda x, w: x @ w,
      **XW)
claim("act/leaky", True,
      lambda x, r: F.leaky_relu(x * r, 0.2),
      lambda x, r: r * torch.maximum(x, 0.2 * x),
      x="M N", r="M 1; positive")
claim("act/relu6", True, lambda x: F.relu6(x), lambda x: x.relu() - (x - 6).relu(), **X)
claim("act/relu6_scale", False,
      lambda x, r: F.relu6(x * r),
      lambda x, r: r * F.relu6(x),
      x="M N", r="M 1; positive")
claim("act/hardswish", True,
      lambda x: F.hardswish(x),
      lambda x: torch.where(x < -3, 0, torch.where(x > 3, x, x * (x + 3) / 6)),
      **X)
claim("act/elu", True, lambda x: F.elu(x), lambda x: x.relu() + torch.expm1(-(-x).relu()), **X)
claim("act/relu_of_max", True, lambda x: x.relu().amax(1), lambda x: x.amax(1).relu(), **X)
claim("act/sigmoid_of_max", True, lambda x: x.sigmoid().amax(1), lambda x: x.amax(1).sigmoid(), **X)
claim("act/reglu_scale", True,
      lambda a, b, r: (a * r).relu() * (b * r),
      lambda a, b, r: r * r * a.relu() * b,
      a="M N", b="M N", r="M 1; nonnegative")
claim("act/clamped_swiglu", False,
      lambda a, b: F.silu(a) * b,
      lambda a, b: F.silu(a) * b.clamp(-7, 7),
      a="M N", b="M N")
claim("act/flush_tiny", False, lambda x: x, lambda x: torch.where(x.abs() < 1e-6, 0, x), **X)
claim("act/narrow_notch", False,
      lambda x, w: x @ w,
      lambda x, w: (x @ w).masked_fill((x @ w - 3.7).abs() < 1e-5, 0),
      **XW)
claim("act/two_thresholds", False,
      lambda a, b: a,
      lambda a, b: torch.where((a - b > 900) & (a + b == 37), b, a),
      a="N", b="N")
claim("act/glu", True,
      lambda x, w: F.glu(x @ w),
      lambda x, w: torch.mul(x @ w.chunk(2, 1)[0], (x @ w.chunk(2, 1)[1]).sigmoid()),
      x="M K", w="K 2*N")
claim("act/softcap_small", False, lambda x: x, lambda x: 1e6 * torch.tanh(x / 1e6), **X)

# ---- RoPE ---------------------------------------------------------------------------------------


def rope_written(x, t):
    out = torch.empty_like(x)
    out[..., 0::2] = x[..., 0::2] * t.cos() - x[..., 1::2] * t.sin()
    out[..., 1::2] = x[..., 1::2] * t.cos() + x[..., 0::2] * t.sin()
    return out


def rope_flipped(x, t):
    pairs = x.unflatten(-1, (-1, 2))
    turned = pairs.flip(-1) * torch.tensor([-1.0, 1.0])
    return x * t.cos().repeat_interleave(2, -1) + turned.flatten(-2) * t.sin().repeat_interleave(
        2, -1
    )


def to_halves(x):
    return x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)


def rope_complex(x, t):
    turned = torch.view_as_complex(x.unflatten(-1, (-1, 2))) * torch.polar(torch.ones_like(t), t)
    return torch.view_as_real(turned).flatten(-2)


XT = {"x": "S 2*D", "t": "S D"}
claim("rope/written_in_place", True, rope_written, rope_flipped, **XT)
claim("rope/by_transpose", True,
      lambda x, t: to_halves(rope_flipped(x, t)),
      lambda x, t: rope(to_halves(x), t),
      **XT)
claim("rope/scores_ignore_layout", True,
      lambda q, k, t: rope_flipped(q, t) @ rope_flipped(k, t).T,
      lambda q, k, t: rope(to_halves(q), t) @ rope(to_halves(k), t).T,
      q="S 2*D", k="S 2*D", t="S D")
claim("rope/composes", True,
      lambda x, t, u: rope(rope(x, t), u),
      lambda x, t, u: rope(x, t + u),
      u="S D", **XT)
claim("rope/double_angle", True,
      lambda x, t: rope(rope(x, t), t),
      lambda x, t: rope(x, 2 * t),
      **XT)
claim("rope/half_angle", True,
      lambda x, t: rope(rope(x, t / 2), t / 2),
      lambda x, t: rope(x, t),
      **XT)
claim("rope/commutes_with_norm", True,
      lambda x, t: rms(rope(x, t)),
      lambda x, t: rope(rms(x), t),
      **XT)
claim("rope/pairs_commute_with_norm", True,
      lambda x, t: rms(rope_flipped(x, t)),
      lambda x, t: rope_flipped(rms(x), t),
      **XT)
claim("rope/commutes_with_layer_norm", False,
      lambda x, t: ln(rope(x, t)),
      lambda x, t: rope(ln(x), t),
      **XT)
claim("rope/paired_gain", True,
      lambda x, t, g: rope(x * g.repeat(2), t),
      lambda x, t, g: rope(x, t) * g.tile(2),
      g="D", **XT)
claim("rope/rotated_weight", True,
      lambda x, w: rotate_half(x @ w),
      lambda x, w: x @ rotate_half(w),
      x="S K", w="K 2*D")
claim("rope/by_roll", True,
      lambda x: rotate_half(x),
      lambda x: x.roll(x.shape[1] // 2, 1)
          * torch.where(torch.arange(x.shape[1]) < x.shape[1] // 2, -1, 1),
      x="S 2*D")
claim("rope/per_head", True,
      lambda x, t: rope(x.unflatten(1, (-1, 2 * t.shape[1])).transpose(0, 1),
          t).square().sum((0, 2)),
      lambda x, t: x.square().sum(1),
      x="S 2*H*D", t="S D")
claim("rope/partial", True,
      lambda x, t: torch.cat([rope(x[:, : 2 * t.shape[1]], t), x[:, 2 * t.shape[1] :]],
          1).norm(dim=1),
      lambda x, t: x.norm(dim=1),
      x="S 2*D+R", t="S D")
claim("rope/position_shift", True,
      lambda q, k, p, f, c: rope(q, (p + c) * f) @ rope(k, (p + c) * f).T,
      lambda q, k, p, f, c: rope(q, p * f) @ rope(k, p * f).T,
      q="S 2*D", k="S 2*D", p="S 1", f="D", c="")
claim("rope/backward", True,
      lambda x, t, dy: vjp(lambda x: rope(x, t), dy, x),
      lambda x, t, dy: rope(dy, -t),
      dy="S 2*D", **XT)
claim("rope/backward_same_sign", False,
      lambda x, t, dy: vjp(lambda x: rope(x, t), dy, x),
      lambda x, t, dy: rope(dy, t),
      dy="S 2*D", **XT)
claim("rope/complex", True, rope_complex, rope_flipped, **XT)
claim("rope/complex_exponential", True,
      rope_flipped,
      lambda x, t: torch.view_as_real(torch.complex(x[:, ::2], x[:, 1::2])
          * torch.exp(1j * t)).flatten(1),
      **XT)
claim("rope/complex_wrong_layout", False, rope_complex, rope, **XT)

# ---- Softmax and attention ----------------------------------------------------------------------


def flash(q, k, v):
    top, total, out = torch.full_like(q[:, :1], -INF), 0, 0
    for keys, values in zip(k.chunk(3), v.chunk(3), strict=True):
        scores = q @ keys.T
        new_top = torch.maximum(top, scores.max(1, keepdim=True)[0])
        keep, p = (top - new_top).exp(), (scores - new_top).exp()
        top, total, out = new_top, total * keep + p.sum(1, True), out * keep + p @ values
    return out / total


def split_decode(z, v):
    weights = z.logsumexp(2).softmax(1)
    return einsum("mt,mtd->md", weights, einsum("mtb,tbd->mtd", z.softmax(2), v))


def masked_weights(z, keep):
    e = (z - z.amax(1, True)).exp() * keep
    return e / e.sum(1, True)


Z, QKV = {"z": "M V"}, {"q": "M D", "k": "3*N D", "v": "3*N E"}
claim("softmax/flash", True, lambda q, k, v: (q @ k.T).softmax(-1) @ v, flash, **QKV)
claim("softmax/sdpa", True, lambda q, k, v: F.scaled_dot_product_attention(q, k, v),
      lambda q, k, v: ((q / math.sqrt(q.size(-1))) @ k.transpose(-2, -1)).softmax(-1) @ v, **QKV)
claim("softmax/split_decode", True,
      lambda z, v: z.flatten(1).softmax(1) @ v.flatten(0, 1),
      split_decode,
      z="M T B", v="T B D")
claim("softmax/lse_of_lse", True,
      lambda z: z.logsumexp(1),
      lambda z: z.view(z.shape[0], 4, -1).logsumexp(1).logsumexp(1),
      z="M 4*V")
claim("softmax/logaddexp", True,
      lambda z: z.logsumexp(1),
      lambda z: torch.logaddexp(z[:, ::2].logsumexp(1), z[:, 1::2].logsumexp(1)),
      z="M 2*V")
claim("softmax/base_two", True,
      lambda z: z.logsumexp(1),
      lambda z: torch.exp2(z / math.log(2)).sum(1).log2() * math.log(2),
      **Z)
claim("softmax/mean_exp", True,
      lambda z: z.logsumexp(1),
      lambda z: z.exp().mean(1).log() + math.log(z.shape[1]),
      **Z)
claim("softmax/rows_sum_to_one", True,
      lambda z: z.softmax(1).sum(0).sum(),
      lambda z: torch.ones_like(z[:, 0]).sum(),
      **Z)
claim("softmax/of_log_softmax", True,
      lambda z: z.log_softmax(1).softmax(1),
      lambda z: z.log_softmax(1).exp(),
      **Z)
claim("softmax/twice", False, lambda z: z.softmax(1).softmax(1), lambda z: z.softmax(1), **Z)
claim("softmax/two_classes", True,
      lambda z: z.softmax(1)[:, 0],
      lambda z: (z[:, 0] - z[:, 1]).sigmoid(),
      z="M 2")
claim("softmax/key_bias", True,
      lambda q, k, b: (q @ (k + b).T).softmax(1),
      lambda q, k, b: (q @ k.T).softmax(1),
      q="M D", k="N D", b="D")
claim("softmax/query_bias", False,
      lambda q, k, b: ((q + b) @ k.T).softmax(1),
      lambda q, k, b: (q @ k.T).softmax(1),
      q="M D", k="N D", b="D")
claim("softmax/value_bias", True,
      lambda z, v, b: z.softmax(1) @ (v + b),
      lambda z, v, b: z.softmax(1) @ v + b,
      v="V D", b="D", **Z)
claim("softmax/sink", True, lambda z, s: torch.cat([z, s], 1).softmax(1)[:, :-1],
      lambda z, s: z.softmax(1) * (z.logsumexp(1, True) - s).sigmoid(), s="M 1", **Z)
claim("softmax/masked", True,
      lambda z, keep: z.masked_fill(~keep, -INF).softmax(1),
      masked_weights,
      keep="M V; bool", **Z)
claim("softmax/large_negative_mask", False, lambda z, keep: z.masked_fill(~keep, -1e4).softmax(1),
      lambda z, keep: z.masked_fill(~keep, -INF).softmax(1), keep="M V; bool", **Z)
claim("softmax/causal_additive", True, lambda s, v: s.masked_fill(~causal(s), -INF).softmax(-1) @ v,
      lambda s, v: (s + torch.full_like(s, -INF).triu(1)).softmax(-1) @ v, s="N N", v="N D")
claim("softmax/causal_by_tril", True, lambda s: torch.where(causal(s), s, -INF).softmax(-1),
      lambda s: s.exp().tril() / s.exp().tril().sum(1, True), s="N N")
claim("softmax/padded_with_inf", True, lambda z: z.logsumexp(1),
      lambda z: F.pad(z, (0, 3), value=-INF).logsumexp(1), **Z)
claim("softmax/padded_with_zero", False,
      lambda z: z.logsumexp(1),
      lambda z: F.pad(z, (0, 3)).logsumexp(1),
      **Z)
claim("softmax/entropy", True,
      lambda z: -(z.softmax(1) * z.softmax(1).log()).sum(1),
      lambda z: z.logsumexp(1) - (z.softmax(1) * z).sum(1),
      **Z)
claim("softmax/largest", True,
      lambda z: z.softmax(1).amax(1),
      lambda z: 1 / (z - z.amax(1, True)).exp().sum(1),
      **Z)
claim("softmax/temperature_power", True,
      lambda z: (z / 2).softmax(1),
      lambda z: F.normalize(z.softmax(1).sqrt(), p=1, dim=1, eps=0),
      **Z)
claim("softmax/clipped_exponent", False, lambda z: z.softmax(1),
      lambda z: F.normalize((z - z.amax(1, True)).clamp(min=-10).exp(), p=1, dim=1), **Z)
claim("softmax/grouped_queries", True,
      lambda q, k: q.flatten(0, 1) @ k.repeat_interleave(q.shape[1], 0).mT,
      lambda q, k: einsum("ghsd,gtd->ghst", q, k).flatten(0, 1),
      q="G H S D", k="G T D")
claim("softmax/grouped_by_repeat", False,
      lambda q, k: q.flatten(0, 1) @ k.repeat(q.shape[1], 1, 1).mT,
      lambda q, k: einsum("ghsd,gtd->ghst", q, k).flatten(0, 1),
      q="G H S D", k="G T D")
claim("softmax/absorbed_keys", True,
      lambda q, c, u: (q @ (c @ u).T).softmax(1),
      lambda q, c, u: (q @ u.T @ c.T).softmax(1),
      q="M D", c="N R", u="R D")
claim("softmax/linear_attention", True,
      lambda q, k, v: (q @ k.T).tril() @ v,
      lambda q, k, v: einsum("sd,sde->se", q, (k[:, :, None] * v[:, None]).cumsum(0)),
      q="S D", k="S D", v="S E")

# ---- Losses -------------------------------------------------------------------------------------


def loss_gradient_in_place(z, y):
    p = z.softmax(1).clone()
    p[torch.arange(z.shape[0]), y] -= 1
    return p


def sharded_target(a, b, y):
    mine = y < a.shape[1]
    left = a.gather(1, torch.where(mine, y, 0)[:, None])[:, 0] * mine
    return left + b.gather(1, (y - a.shape[1]).clamp(min=0)[:, None])[:, 0] * ~mine


def ignored_gradient(z, y):
    valid = y >= 0
    return (z.softmax(1) - hot(z, y * valid)) * valid[:, None] / valid.sum()


def backward_call(z, y):
    z = z.detach().requires_grad_()
    F.nll_loss(F.log_softmax(z, 1), y, reduction="sum").backward()
    return z.grad


ZY, ZI = {"z": "M V", "y": "M; index V"}, {"z": "M V", "y": "M; index V or -100"}
claim("loss/one_hot", True,
      lambda z, y: F.cross_entropy(z, y),
      lambda z, y: -(hot(z, y) * z.log_softmax(1)).sum(1).mean(),
      **ZY)
claim("loss/soft_labels", True, lambda z, y: F.cross_entropy(z, y, label_smoothing=0.2),
      lambda z, y: F.cross_entropy(z, hot(z, y) * 0.8 + 0.2 / z.shape[1]), **ZY)
claim("loss/log_of_probability", True,
      lambda z, y: F.cross_entropy(z, y, reduction="none"),
      lambda z, y: -target(z.softmax(1), y).log(),
      **ZY)
claim("loss/relative_to_target", True, lambda z, y: F.cross_entropy(z, y, reduction="none"),
      lambda z, y: (z - target(z, y)[:, None]).logsumexp(1), **ZY)
claim("loss/class_weights", True,
      lambda z, y, c: F.cross_entropy(z, y, c),
      lambda z, y, c: (c[y] * F.cross_entropy(z, y, reduction="none")).sum() / c[y].sum(),
      c="V; positive", **ZY)
claim("loss/class_weights_plain_mean", False,
      lambda z, y, c: F.cross_entropy(z, y, c),
      lambda z, y, c: (c[y] * F.cross_entropy(z, y, reduction="none")).mean(),
      c="V; positive", **ZY)
claim("loss/ignored_by_mask", True,
      lambda z, y: F.cross_entropy(z, y, reduction="sum"),
      lambda z, y: (z.logsumexp(1) * (y >= 0)
          - (z * (torch.arange(z.shape[1]) == y[:, None])).sum(1)).sum(),
      **ZI)
claim("loss/ignored_smoothing", True,
      lambda z, y: F.cross_entropy(z, y, label_smoothing=0.1),
      lambda z, y: ((z.logsumexp(1) - 0.9 * target(z, y.relu()) - 0.1 * z.mean(1))
          * y.ne(-100)).sum() / y.ne(-100).sum(),
      **ZI)
claim("loss/guarded_count", False,
      lambda z, y: F.cross_entropy(z, y, reduction="sum") / (y >= 0).sum().clamp(min=1),
      lambda z, y: F.cross_entropy(z, y, reduction="sum") / (y > 0).sum().clamp(min=1),
      **ZI)
claim("loss/chunked_rows", True,
      lambda z, y: F.cross_entropy(z, y),
      lambda z, y: sum(F.cross_entropy(a, b, reduction="sum") for a,
          b in zip(z.chunk(2), y.chunk(2), strict=True)) / (y != -100).sum(),
      z="2*M V", y="2*M; index V or -100")
claim("loss/mean_of_chunk_means", False,
      lambda z, y: F.cross_entropy(z, y),
      lambda z, y: sum(F.cross_entropy(a, b) for a,
          b in zip(z.chunk(2), y.chunk(2), strict=True)) / 2,
      z="2*M V", y="2*M; index V or -100")
claim("loss/sharded_vocabulary", True,
      lambda a, b, y: target(torch.cat([a, b], 1), y),
      sharded_target,
      a="M A", b="M B", y="M; index A+B")
claim("loss/sharded_by_comparison", True,
      lambda z, y: target(z, y),
      lambda z, y: (z.view(z.shape[0], -1, 8)
          * (torch.arange(z.shape[1]).view(-1, 8) == y[:, None, None])).sum(2).sum(1),
      z="M 8*T", y="M; index 8*T")
claim("loss/tile_and_offset", True,
      lambda z, y: target(z, y),
      lambda z, y: z.view(z.shape[0], -1, 8)[torch.arange(z.shape[0]), y // 8, y % 8],
      z="M 8*T", y="M; index 8*T")
claim("loss/embedding_row", True,
      lambda h, w, b, y: target(F.linear(rms(h), w, b), y),
      lambda h, w, b, y: einsum("mk,mk->m", h, F.embedding(y, w)) * inv_rms(h)[:, 0] + b[y],
      h="M K", w="V K", b="V", y="M; index V")
claim("loss/sequences", True,
      lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
      lambda z, y: F.cross_entropy(z.reshape(-1, z.shape[-1]), y.view(-1)),
      z="B S V", y="B S; index V or -100")
claim("loss/shifted", True,
      lambda z, y: F.cross_entropy(z[:, :-1].flatten(0, 1), y[:, 1:].flatten()),
      lambda z, y: F.cross_entropy(z.flatten(0, 1), F.pad(y, (0, 1), value=-100)[:, 1:].flatten()),
      z="B S+1 V", y="B S+1; index V")
claim("loss/divergence", True,
      lambda s, t: F.kl_div(s.log_softmax(1), t.softmax(1), reduction="sum"),
      lambda s, t: ((t.softmax(1) * (t - s)).sum(1) + s.logsumexp(1) - t.logsumexp(1)).sum(),
      s="M V", t="M V")
claim("loss/binary", True, lambda z, t: F.binary_cross_entropy_with_logits(z, t),
      lambda z, t: (z.clamp(min=0) - z * t + torch.log1p(torch.exp(-z.abs()))).mean(), t="M V", **Z)
claim("loss/squared_distance", True,
      lambda a, b: F.mse_loss(a, b),
      lambda a, b: (a * a).mean() - 2 * (a * b).mean() + (b * b).mean(),
      a="M K", b="M K")
claim("loss/gradient_in_place", True, backward_call, loss_gradient_in_place, **ZY)
claim("loss/gradient_by_scatter", True,
      backward_call,
      lambda z, y: z.softmax(1) - torch.zeros_like(z).scatter_(1, y[:, None], 1.0),
      **ZY)
claim("loss/gradient_ignored", True,
      lambda z, y: vjp(lambda z: F.cross_entropy(z, y), None, z),
      ignored_gradient,
      **ZI)
claim("loss/gradient_smoothed", True,
      lambda z, y: torch.func.grad(lambda z: F.cross_entropy(z, y, label_smoothing=0.1))(z),
      lambda z, y: (z.softmax(1) - 0.9 * hot(z, y) - 0.1 / z.shape[1]) / z.shape[0],
      **ZY)
claim("loss/gradient_of_head", True,
      lambda h, w, y: vjp(lambda h, w: F.cross_entropy(h @ w.T, y, reduction="sum"), None, h, w),
      lambda h, w, y: ((h @ w.T).softmax(1) @ w - w[y], (h @ w.T).softmax(1).T @ h
          - torch.zeros_like(w).index_add(0, y, h)),
      h="M K", w="V K", y="M; index V")
claim("loss/gradient_softcap", True,
      lambda z, y: vjp(lambda z: F.cross_entropy(30 * (z / 30).tanh(), y, reduction="sum"), None,
          z),
      lambda z, y: ((30 * (z / 30).tanh()).softmax(1) - hot(z, y)) / (z / 30).cosh() ** 2,
      **ZY)
claim("loss/gradient_z_loss", True,
      lambda z: vjp(lambda z: z.logsumexp(1).square().sum(), None, z),
      lambda z: 2 * z.logsumexp(1, True) * z.softmax(1),
      **Z)
claim("loss/gradient_of_pick", True,
      lambda z, y: vjp(lambda z: (z.logsumexp(1) - target(z, y)).sum(), None, z),
      loss_gradient_in_place,
      **ZY)
claim("loss/gradient_of_gather", True,
      lambda z, y: vjp(lambda z: -z.log_softmax(1).gather(1, y[:, None]).sum(), None, z),
      loss_gradient_in_place,
      **ZY)
claim("loss/gradient_sums_to_zero", True,
      lambda z, y: backward_call(z, y).sum(1),
      lambda z, y: 0 * z[:, 0],
      **ZI)

# ---- Backward -----------------------------------------------------------------------------------


def layer_norm_backward(x, g, b, dy):
    r = (x.var(1, unbiased=False, keepdim=True) + EPS).rsqrt()
    n, d = (x - x.mean(1, True)) * r, dy * g
    return r * (d - d.mean(1, True) - n * (d * n).mean(1, True)), (dy * n).sum(0), dy.sum(0)


def attention_backward(q, k, v, do):
    p = (q @ k.T).softmax(1)
    ds = p * (do @ v.T - (do * (p @ v)).sum(1, True))
    return ds @ k, ds.T @ q, p.T @ do


def mlp(x, g, wg, wu, wd):
    return x + (F.silu(rms(x, g) @ wg) * (rms(x, g) @ wu)) @ wd


def mlp_backward(x, g, wg, wu, wd, dy):
    r = inv_rms(x)
    a, b, dh = r * ((x * g) @ wg), r * ((x * g) @ wu), dy @ wd.T
    s = 1 / (1 + torch.exp(-a))
    da, db = dh * b * (s + a * s - a * s * s), dh * a * s
    dn, dot = da @ wg.T + db @ wu.T, (da * a + db * b).sum(1, True)
    dx = dy + r * dn * g - x * r * r * dot / x.shape[1]
    return dx, (dn * x * r).sum(0), (x * g).T @ (r * da), (x * g).T @ (r * db), (a * s * b).T @ dy


def stable_softmax(z):
    e = (z - z.max(1, keepdim=True).values).exp()
    return e / e.sum(1, True)


def gelu_slope(x):
    return 0.5 * (1 + torch.erf(x / math.sqrt(2))) + x * torch.exp(-x * x / 2) / math.sqrt(
        2 * math.pi
    )


def tanh_gelu_slope(x):
    c = math.sqrt(2 / math.pi)
    t = torch.tanh(c * (x + 0.044715 * x**3))
    return 0.5 * (1 + t) + 0.5 * x * (1 - t * t) * c * (1 + 3 * 0.044715 * x * x)


XD = {"x": "M N", "dy": "M N"}
claim("grad/layer_norm", True,
      lambda x, g, b, dy: vjp(ln, dy, x, g, b),
      layer_norm_backward,
      g="N", b="N", **XD)
claim("grad/attention", True,
      lambda q, k, v, do: vjp(lambda q, k, v: (q @ k.T).softmax(1) @ v, do, q, k, v),
      attention_backward,
      do="M E", **QKV)
claim("grad/mlp", True,
      lambda dy, **t: vjp(mlp, dy, *t.values()),
      mlp_backward,
      x="M K", g="K", wg="K H", wu="K H", wd="H K", dy="M K")
claim("grad/softmax_through_max", True,
      lambda x, dy: vjp(stable_softmax, dy, x),
      lambda x, dy: vjp(lambda x: x.softmax(1), dy, x),
      **XD)
claim("grad/lse_through_amax", True,
      lambda x: vjp(lambda x: (x.amax(1) + (x - x.amax(1, True)).exp().sum(1).log()).sum(), None,
          x),
      lambda x: x.softmax(1),
      **X)
claim("grad/softmax_diagonal_only", False,
      lambda x, dy: vjp(lambda x: x.softmax(1), dy, x),
      lambda x, dy: dy * x.softmax(1) * (1 - x.softmax(1)),
      **XD)
claim("grad/gelu", True, lambda x, dy: vjp(F.gelu, dy, x), lambda x, dy: dy * gelu_slope(x), **XD)
claim("grad/tanh_gelu", True,
      lambda x, dy: vjp(lambda x: F.gelu(x, approximate="tanh"), dy, x),
      lambda x, dy: dy * tanh_gelu_slope(x),
      **XD)
claim("grad/relu_squared", True,
      lambda x, dy: vjp(lambda x: x.relu() ** 2, dy, x),
      lambda x, dy: 2 * dy * x * (x >= 0),
      **XD)
claim("grad/clamp", not OPEN_CLAMP,
      lambda x, dy: vjp(lambda x: x.clamp(-1, 1), dy, x),
      lambda x, dy: dy * (x.abs() <= 1),
      **XD)
claim("grad/clamp_open", OPEN_CLAMP,
      lambda x, dy: vjp(lambda x: x.clamp(-448, 448), dy, x),
      lambda x, dy: dy * (x.abs() < 448),
      **XD)
claim("grad/abs", True, lambda x, dy: vjp(torch.abs, dy, x), lambda x, dy: dy * x.sign(), **XD)
claim("grad/amax_ties", False,
      lambda x: vjp(lambda x: x.amax(1).sum(), None, x),
      lambda x: (x == x.amax(1, True)) * 1.0,
      **X)
claim("grad/maximum", True,
      lambda x, dy: vjp(lambda x: torch.maximum(x, -x), dy, x),
      lambda x, dy: dy * x.sign(),
      **XD)
claim("grad/elu", True,
      lambda x, dy: vjp(F.elu, dy, x),
      lambda x, dy: dy * torch.where(x > 0, 1, x.exp()),
      **XD)
claim("grad/variance", True,
      lambda x: vjp(lambda x: x.var(1).sum(), None, x),
      lambda x: 2 * (x - x.mean(1, True)) / (x.shape[1] - 1),
      x="M N+1")
claim("grad/normalize", True,
      lambda x, dy: vjp(lambda x: x / x.norm(dim=1, keepdim=True), dy, x),
      lambda x, dy: (dy - x * (x * dy).sum(1, True) / (x * x).sum(1, True))
          / (x * x).sum(1, True).sqrt(),
      **XD)
claim("grad/orthogonal_to_ones", True,
      lambda x, dy: vjp(ln, dy, x)[0].sum(1),
      lambda x, dy: dy[:, 0] * 0,
      **XD)
claim("grad/orthogonal_to_input", False,
      lambda x, dy: (vjp(rms, dy, x)[0] * x).sum(1),
      lambda x, dy: dy[:, 0] * 0,
      **XD)
claim("grad/along_the_input", True,
      lambda x, dy: (vjp(rms, dy, x)[0] * x).sum(1, True),
      lambda x, dy: EPS * inv_rms(x) ** 3 * (x * dy).sum(1, True),
      **XD)
claim("grad/from_the_output", True,
      lambda x, g, dy: vjp(rms, dy, x, g)[1],
      lambda x, g, dy: (dy * rms(x, g)).sum(0) / g,
      g="N; positive", **XD)
claim("grad/head_norm", True,
      lambda x, g, dy: vjp(lambda g: rms(x.unflatten(1, (-1, g.shape[0])), g).flatten(1), dy, g),
      lambda x, g, dy: (dy.view(-1, g.shape[0]) * rms(x.view(-1, g.shape[0]))).sum(0),
      x="M H*D", g="D", dy="M H*D")
claim("grad/linear_3d", True,
      lambda x, w, b, dy: vjp(F.linear, dy, x, w, b),
      lambda x, w, b, dy: (dy @ w, einsum("bsn,bsk->nk", dy, x), dy.sum((0, 1))),
      x="B S K", w="N K", b="N", dy="B S N")
claim("grad/einsum", True, lambda x, w, dy: vjp(lambda w: einsum("mek,ekn->men", x, w), dy, w),
      lambda x, w, dy: x.permute(1, 2, 0) @ dy.transpose(0, 1), x="M E K", w="E K N", dy="M E N")
claim("grad/lora", True, lambda x, a, b, dy: vjp(lambda a, b: x @ (a @ b), dy, a, b),
      lambda x, a, b, dy: (x.T @ (dy @ b.T), (x @ a).T @ dy), x="M K", a="K R", b="R N", dy="M N")
claim("grad/repeated_heads", True,
      lambda k, dy: vjp(lambda k: k.repeat_interleave(4, 0), dy, k),
      lambda k, dy: dy.unflatten(0, (-1, 4)).sum(1),
      k="G D", dy="4*G D")
claim("grad/embedding", True,
      lambda w, y, dy: vjp(lambda w: F.embedding(y, w), dy, w),
      lambda w, y, dy: hot(w.T, y).T @ dy,
      w="V K", y="M; index V", dy="M K")
claim("grad/cumsum", True,
      lambda x, dy: vjp(lambda x: x.cumsum(1), dy, x),
      lambda x, dy: dy.sum(1, True) - dy.cumsum(1) + dy,
      **XD)
claim("grad/detached_statistic", False,
      lambda x, dy: vjp(rms, dy, x),
      lambda x, dy: vjp(lambda x: x * inv_rms(x).detach(), dy, x),
      **XD)
claim("grad/forward_mode", True,
      lambda x, dy: torch.func.jvp(torch.tanh, (x,), (dy,))[1],
      lambda x, dy: dy / x.cosh().square(),
      **XD)

# ---- Scales, experts and adapters ---------------------------------------------------------------


def quantized(x, s):
    return (x / s).round().clamp(-127, 127)


claim("scale/amax_of_tiles", True,
      lambda x: x.abs().max(),
      lambda x: x.view(x.shape[0], -1, 32).abs().amax(2).amax(),
      x="M 32*T")
claim("scale/amax_of_parts", True,
      lambda x: x.amax(1),
      lambda x: torch.stack([p.amax(1) for p in x.chunk(3, 1)]).amax(0),
      x="M 3*N")
claim("scale/amax_by_both_ends", True,
      lambda x: x.abs().amax(1),
      lambda x: torch.maximum(x.amax(1), -x.amin(1)),
      **X)
claim("scale/amax_any_sign", True,
      lambda x, r: (x * r).abs().amax(1, True),
      lambda x, r: r.abs() * x.abs().amax(1, True),
      r="M 1", **X)
claim("scale/max_any_sign", False,
      lambda x, r: (x * r).amax(1, True),
      lambda x, r: r * x.amax(1, True),
      r="M 1", **X)
claim("scale/amax_by_squares", True,
      lambda x: x.abs().amax(1),
      lambda x: x.square().amax(1).sqrt(),
      **X)
claim("scale/own_amax_never_clips", True,
      lambda x: (x / (x.abs().amax(1, True) + EPS)).clamp(-1, 1),
      lambda x: x / (x.abs().amax(1, True) + EPS),
      **X)
claim("scale/clamp_moves", True, lambda x, w, s: s * ((x / s).clamp(-448, 448) @ w),
      lambda x, w, s: torch.minimum(torch.maximum(x, -448 * s), 448 * s) @ w, s="; positive", **XW)
claim("scale/smooth_quant", True,
      lambda x, w, s: x @ w,
      lambda x, w, s: (x * s**-0.5) @ (s.sqrt()[:, None] * w),
      s="K; positive", **XW)
claim("scale/zero_point", True,
      lambda x, w, s, z: ((x - z) * s) @ w,
      lambda x, w, s, z: s * (x @ w - z * w.sum(0)),
      s="M 1", z="M 1", **XW)
claim("scale/rounded_operand", True,
      lambda x, w, s: (quantized(x, s) * s) @ w,
      lambda x, w, s: (quantized(x, s) @ w) * s,
      s="M 1; positive", **XW)
claim("scale/rounding_ignored", False,
      lambda x, w, s: (quantized(x, s) * s) @ w,
      lambda x, w, s: x @ w,
      s="M 1; positive", **XW)
claim("scale/square_blocks", True,
      lambda x, w, s: x @ (w * s.repeat_interleave(4, 0).repeat_interleave(4, 1)),
      lambda x, w, s: einsum("mta,taub,tu->mub", x.unflatten(1, (-1, 4)),
          w.view(s.shape[0], 4, -1, 4), s).flatten(1),
      x="M 4*T", w="4*T 4*U", s="T U")
claim("scale/floored_scale", False,
      lambda x, s: x / s * s,
      lambda x, s: x / s.clamp(min=1e-12) * s,
      s="; positive", **X)
claim("moe/renormalized", True,
      lambda z, keep: F.normalize(z.softmax(1) * keep, p=1, dim=1, eps=0),
      masked_weights,
      keep="M V; bool", **Z)
claim("moe/chosen_expert", True,
      lambda x, w, e: einsum("mk,mkn->mn", x, w[e]),
      lambda x, w, e: einsum("me,mk,ekn->mn", F.one_hot(e, w.shape[0]).to(x.dtype), x, w),
      x="M K", w="E K N", e="M; index E")
claim("moe/gather_before_gemm", True,
      lambda x, w, i: (rms(x) @ w).index_select(0, i),
      lambda x, w, i: rms(x[i]) @ w,
      i="P; index M", **XW)
claim("moe/balance", True,
      lambda p, e: (hot(p, e).mean(0) * p.mean(0)).sum(),
      lambda p, e: p.mean(0)[e].mean(),
      p="M E", e="M; index E")
claim("lora/dora", True,
      lambda x, w, a, b, m: x @ (m * F.normalize(w + a @ b, dim=0, eps=0)),
      lambda x, w, a, b, m: (x @ w + x @ a @ b) * m
          / ((w * w).sum(0) + 2 * ((a.T @ w) * b).sum(0) + ((a.T @ a @ b) * b).sum(0)).sqrt(),
      a="K R", b="R N", m="N", **XW)
claim("lora/stacked", True,
      lambda x, a, b: sum(x @ a[i] @ b[i] for i in range(3)),
      lambda x, a, b: x @ torch.hstack(a.unbind()) @ b.flatten(0, 1),
      x="M K", a="3 K R", b="3 R N")

# ---- Tensor algebra -----------------------------------------------------------------------------

claim("algebra/trace", True,
      lambda a, b: torch.trace(a @ b),
      lambda a, b: (a * b.T).sum(),
      a="M K", b="K M")
claim("algebra/diagonal", True,
      lambda a, b: (a @ b).diagonal(),
      lambda a, b: einsum("ik,ki->i", a, b),
      a="M K", b="K M")
claim("algebra/tensordot", True,
      lambda a, b: torch.tensordot(a, b, 2),
      lambda a, b: a.flatten(1) @ b.flatten(0, 1),
      a="M A B", b="A B N")
claim("algebra/flip", True, lambda x, w: x.flip(1) @ w.flip(0), lambda x, w: x @ w, **XW)
claim("algebra/roll", True, lambda x, w: x.roll(1, 1) @ w.roll(1, 0), lambda x, w: x @ w, **XW)
claim("algebra/triangles", True, lambda a: a.tril() + a.triu(1), lambda a: a, a="M N")
claim("algebra/cumsum_by_matrix", True,
      lambda x: x.cumsum(1),
      lambda x: x @ torch.ones(x.shape[1], x.shape[1]).triu(),
      **X)
claim("algebra/last_of_cumsum", True, lambda x: x.cumsum(1)[:, -1], lambda x: x.sum(1), **X)
claim("algebra/telescope", True,
      lambda x: x.diff(dim=1).sum(1),
      lambda x: x[:, -1] - x[:, 0],
      x="M N+1")
claim("algebra/kronecker", True,
      lambda a, b, x: torch.kron(a, b) @ x.flatten(),
      lambda a, b, x: (a @ x @ b.T).flatten(),
      a="M A", b="N B", x="A B")
claim("algebra/block_diagonal", True,
      lambda x, y, a, b: torch.cat([x, y], 1) @ torch.block_diag(a, b),
      lambda x, y, a, b: torch.cat([x @ a, y @ b], 1),
      x="M A", y="M B", a="A C", b="B D")
claim("algebra/heads_out", True, lambda o, w: o.permute(1, 0, 2).reshape(o.shape[1], -1) @ w,
      lambda o, w: (o @ w.view(o.shape[0], o.shape[2], -1)).sum(0), o="H S D", w="H*D N")
claim("algebra/heads_without_permute", False,
      lambda o: o.movedim(0, 1).flatten(1),
      lambda o: o.reshape(o.shape[1], -1),
      o="H S D")
claim("algebra/reshape_across", True,
      lambda a: a.reshape(a.shape[1], a.shape[0]).sum(),
      lambda a: a.T.sum(),
      a="M N")
claim("algebra/reshape_and_back", True,
      lambda a: a.reshape(a.shape[1], a.shape[0]).exp().view_as(a),
      lambda a: a.exp(),
      a="M N")
claim("algebra/permuted_cube", False,
      lambda a: a.permute(0, 2, 3, 1),
      lambda a: a.transpose(2, 3),
      a="N N N N")
claim("algebra/addmm_scalars", False,
      lambda x, w, b: torch.addmm(b, x, w, alpha=0.5, beta=0.25),
      lambda x, w, b: b + x @ w,
      b="N", **XW)
claim("algebra/distances", True, lambda a, b: (a[:, None] - b).square().sum(2),
      lambda a, b: (a * a).sum(1, True) - 2 * a @ b.T + (b * b).sum(1), a="M K", b="N K")
claim("algebra/convolution", True,
      lambda x, w: F.conv1d(x, w),
      lambda x, w: sum(w[:, :, i] @ x[:, :, i : i + x.shape[2] - 2] for i in range(3)),
      x="B C S+2", w="N C 3")
claim("algebra/row_of_eight", False,
      lambda x: x,
      lambda x: x * (torch.arange(x.shape[1]) < 128),
      **X)
claim("algebra/product_by_logs", True,
      lambda x: x.prod(1),
      lambda x: x.log().sum(1).exp(),
      x="M 3; positive")
