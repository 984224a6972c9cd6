"""Claims in the style of model and kernel code. The format is that of `claims.py`.

The labels are model-labelled, and the tests check each one numerically.
"""

import math

import torch
import torch.nn.functional as F
from torch import einsum

CLAIMS = []
EPS = 1e-6


def claim(name, holds, before, after, /, **inputs):
    sides = {"before": before, "after": after}
    CLAIMS.append({"name": f"model/{name}", "holds": holds, "inputs": inputs, **sides})


def scale(x):
    return (x.square().mean(dim=-1, keepdim=True) + EPS).pow(-0.5)


def norm(x, g=1):
    return x * scale(x) * g


def ln(x, g=None, b=None):
    return torch.layer_norm(x, [x.shape[-1]], g, b, EPS)


def pullback(fn, dy, *xs):
    return torch.func.vjp(fn, *xs)[1](dy)


def chosen(z, y):
    return torch.take_along_dim(z, y.unsqueeze(-1), -1).squeeze(-1)


def turn(x, cos, sin):
    a, b = x.unflatten(-1, (2, -1)).unbind(-2)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


def is_label(z, y):
    return torch.arange(z.shape[-1], device=z.device)[None, :] == y[:, None]


def moments(x):
    mean = x.mean(-1)
    return x.shape[-1], mean, (x - mean.unsqueeze(-1)).square().sum(-1)


def merged(p, q):
    (na, ma, sa), (nb, mb, sb) = p, q
    n = na + nb
    return n, (na * ma + nb * mb) / n, sa + sb + (ma - mb).square() * (na * nb / n)


def layer_norm_by_tiles(x, t):
    width, means, squares = moments(x.view(x.shape[0], *t.shape))
    mean = means.mean(1, keepdim=True)
    variance = (squares + width * (means - mean) ** 2).sum(1, keepdim=True) / x.shape[1]
    return (x - mean) / torch.sqrt(variance + EPS)


def shifted_variance(x):
    d = x - x[:, :1]
    return (d * d).mean(1) - d.mean(1) ** 2


def state(z, v):
    m = z.amax(-1, keepdim=True)
    p = torch.exp(z - m)
    return m, p.sum(-1, keepdim=True), p @ v


def combine(a, b):
    m = torch.where(a[0] > b[0], a[0], b[0])
    wa, wb = torch.exp(a[0] - m), torch.exp(b[0] - m)
    return m, wa * a[1] + wb * b[1], wa * a[2] + wb * b[2]


def three_blocks(a, b, c, va, vb, vc):
    _, total, out = combine(state(a, va), combine(state(b, vb), state(c, vc)))
    return out / total


def lse_pair(a, b):
    p, q = a.logsumexp(1), b.logsumexp(1)
    return torch.maximum(p, q) + torch.log1p(torch.exp(-(p - q).abs()))


def ragged_lse(z):
    m1, m2 = z[:, :-5].unflatten(1, (-1, 8)).amax(2), z[:, -5:].amax(1, True)
    s1 = (z[:, :-5].unflatten(1, (-1, 8)) - m1[..., None]).exp().sum(2)
    m, s = torch.cat((m1, m2), 1), torch.cat((s1, (z[:, -5:] - m2).exp().sum(1, True)), 1)
    return m.amax(1) + (s * (m - m.amax(1, True)).exp()).sum(1).log()


def lazy_rescale(a, b):
    ma, mb = a.amax(1, True), b.amax(1, True)
    m = torch.where(mb - ma > 8, mb, ma)
    return m + ((a - ma).exp().sum(1, True) * (ma - m).exp() + (b - m).exp().sum(1, True)).log()


def sharded_loss(h, wa, wb, y):
    za, zb = h @ wa.T, h @ wb.T
    here = y < wa.shape[0]
    mine, other = y.clamp(max=wa.shape[0] - 1), (y - wa.shape[0]).clamp(min=0)
    return lse_pair(za, zb) - torch.where(here, chosen(za, mine), chosen(zb, other))


def qkv(x, g, w, cos, sin):
    q, k, v = (norm(x, g) @ w).view(x.shape[0], 3, -1, 2 * cos.shape[1]).unbind(1)
    return turn(norm(q), cos[:, None], sin[:, None]), turn(k, cos[:, None], sin[:, None]), v


def qkv_delayed(x, g, w, cos, sin):
    parts = (((x * g) @ part).view(x.shape[0], -1, 2 * cos.shape[1]) for part in w.chunk(3, 1))
    (q, k, v), r, table = parts, scale(x)[..., None], (cos[:, None], sin[:, None])
    inner = torch.rsqrt(q.square().mean(-1, True) * r * r + EPS)
    return turn(q, *table) * r * inner, turn(k, *table) * r, v * r


def block_interleaved(x, wg, wu):
    w = torch.stack((wg.unflatten(1, (-1, 8)), wu.unflatten(1, (-1, 8))), 2).flatten(1)
    z = (x @ w).view(x.shape[0], -1, 16)
    return (F.silu(z[..., :8]) * z[..., 8:]).flatten(1)


def ln_gemm_backward(x, g, w, dy):
    centred = x - x.mean(1, True)
    r, wg = scale(centred), g[:, None] * w
    y = (centred * r) @ wg
    dot, shift = (dy * y).sum(1, True), (dy @ wg.sum(0))[:, None]
    return (r * (dy @ wg.T - (shift + centred * r * dot) / x.shape[1]),)


def geglu_backward(z, dy):
    a, b = z[:, ::2], z[:, 1::2]
    cdf = 0.5 * (1 + torch.erf(a * math.sqrt(0.5)))
    pdf = torch.exp(-0.5 * a * a) * (2 * math.pi) ** -0.5
    return (torch.stack((dy * b * (cdf + a * pdf), dy * a * cdf), 2).flatten(1),)


def head_gradients(h, g, w, y):
    valid = (y != -100).to(h.dtype)[:, None]
    z = norm(h, g) @ w.T
    dz = (torch.exp(z - z.logsumexp(1, True)) - is_label(z, y).to(h.dtype)) * valid
    dz = dz / valid.sum()
    dh = scale(h) * (dz @ w) * g - h * scale(h) ** 2 * (dz * z).sum(1, True) / h.shape[1]
    return dh, (w * (dz.T @ norm(h))).sum(0), (dz * scale(h)).T @ h * g


def head_loss_gradients(h, g, w, y):
    def loss(h, g, w):
        return F.cross_entropy(F.linear(norm(h, g), w), y)

    return torch.func.grad(loss, argnums=(0, 1, 2))(h, g, w)


def dynamic_fp8(x, w):
    sx, sw = x.abs().amax(1, True).clamp(min=1e-12) / 448, w.abs().amax().clamp(min=1e-12) / 448
    return ((x / sx).clamp(-448, 448) @ (w / sw).clamp(-448, 448)) * sx * sw


def experts(x, p, w1, w2):
    return einsum("me,emk->mk", p.softmax(1), F.silu(x @ w1) @ w2)


def experts_flat(x, p, w1, w2):
    hidden = F.silu(x @ w1.transpose(0, 1).flatten(1))
    weights = p.exp().repeat_interleave(w1.shape[2], 1)
    return (hidden * weights) @ w2.flatten(0, 1) / p.exp().sum(1, True)


# fmt: off
XW, AB, Z = {"x": "M K", "w": "K N"}, {"a": "M A", "b": "M B"}, {"z": "M V"}
ZY, ZI = Z | {"y": "M; index V"}, Z | {"y": "M; index V or -100"}
XD, TABLE = {"x": "M N", "dy": "M N"}, {"cos": "M D", "sin": "M D"}

claim("three_way_merge", True,
      lambda a, b, c: moments(torch.cat((a, b, c), 1))[1:],
      lambda a, b, c: merged(merged(moments(a), moments(b)), moments(c))[1:],
      c="M C", **AB)
claim("layer_norm_by_tiles", True, lambda x, t: ln(x), layer_norm_by_tiles, x="M T*B", t="T B")
claim("shifted_variance", True, lambda x: x.var(1, correction=0), shifted_variance, x="M K")
claim("pairwise_variance", True,
      lambda x: x.var(1),
      lambda x: (x[:, :, None] - x[:, None]).square().sum((1, 2))
          / (2 * x.shape[1] * (x.shape[1] - 1)),
      x="M K+1")
claim("clamped_variance", True,
      lambda x: x.var(1, correction=0),
      lambda x: ((x * x).mean(1) - x.mean(1) ** 2).clamp(min=0),
      x="M K")
claim("ln_twice_centred", True,
      lambda x, w: ln(ln(x) @ w),
      lambda x, w: norm(norm(x - x.mean(1, True)) @ (w - w.mean(1, True))),
      **XW)
claim("ln_mean_from_weight", True,
      lambda x, w, b: (x @ w + b).mean(1),
      lambda x, w, b: torch.mv(x, w.mean(1)) + b.mean(),
      b="N", **XW)
claim("ln_augmented_weight", True,
      lambda x, w: ln(x) @ w,
      lambda x, w: torch.cat((x, x.mean(1, True)), 1) @ torch.cat((w, -w.sum(0, True)))
          * scale(x - x.mean(1, True)),
      **XW)
claim("norm_of_concatenation", True,
      lambda a, b: norm(torch.cat((a, b), 1))[:, : a.shape[1]],
      lambda a, b: a * torch.rsqrt((a.shape[1] * (scale(a) ** -2) + b.shape[1] / scale(b) ** 2)
          / (a.shape[1] + b.shape[1])),
      **AB)
claim("norm_by_largest", True,
      lambda x: norm(x),
      lambda x: (x / (1 + x.abs().amax(1, True)))
          * torch.rsqrt((x / (1 + x.abs().amax(1, True))).square().mean(1, True) + EPS
          / (1 + x.abs().amax(1, True)) ** 2),
      x="M K")
claim("norm_by_exp_log", True,
      lambda x: norm(x),
      lambda x: x * torch.exp(-0.5 * torch.log(x.pow(2).mean(1, True) + EPS)),
      x="M K")
claim("norm_by_hypot", True,
      lambda x: norm(x),
      lambda x: x / torch.hypot(x.square().mean(1, True).sqrt(), x.new_tensor(1e-3)),
      x="M K")
claim("norm_eps_as_floor", False,
      lambda x: norm(x),
      lambda x: x * x.square().mean(1, True).clamp_min(EPS).rsqrt(),
      x="M K")
claim("norm_scale_capped", False, lambda x: norm(x), lambda x: x * scale(x).clamp(max=500), x="M K")
claim("norm_scale_cap_unreached", True,
      lambda x: norm(x),
      lambda x: x * scale(x).clamp(max=1000),
      x="M K")
claim("norm_squares_saturate", False,
      lambda x: norm(x),
      lambda x: x * (x.square().clamp(max=65504).mean(1, True) + EPS).rsqrt(),
      x="M K")
claim("sandwich", True,
      lambda x, w, g, h: x + norm(norm(x, 1 + g) @ w, 1 + h),
      lambda x, w, g, h: x + (1 + h) * ((x + x * g) @ w)
          * torch.rsqrt(((x + x * g) @ w).square().mean(1, True) + EPS
          * (x.square().mean(1, True) + EPS)),
      x="M K", w="K K", g="K", h="K")
claim("embedding_scale", True,
      lambda x: norm(x * math.sqrt(x.size(1))),
      lambda x: x * torch.rsqrt(x.square().mean(1, True) + EPS / x.size(1)),
      x="M K")
claim("qkv_delayed", True, qkv, qkv_delayed, x="M K", g="K", w="K 6*H*D", **TABLE)
claim("head_sums_by_matrix", True,
      lambda x, g: x.square().view(x.shape[0], -1, g.shape[0]).sum(2),
      lambda x, g: x.square() @ torch.eye(x.shape[1] // g.shape[0]).repeat_interleave(g.shape[0],
          0),
      x="M H*D", g="D")
claim("head_of_column", True,
      lambda x, s: x * s.repeat_interleave(4, 1),
      lambda x, s: x * s[:, torch.arange(x.shape[1]) // 4],
      x="M 4*H", s="M H")
claim("gain_of_column", True,
      lambda x, g: (x.view(x.shape[0], -1, g.shape[0]) * g).flatten(1),
      lambda x, g: x * g[torch.arange(x.shape[1]) % g.shape[0]],
      x="M H*D", g="D")
claim("gain_interleaved", False,
      lambda x, g: (x.view(x.shape[0], -1, g.shape[0]) * g).flatten(1),
      lambda x, g: x * g.repeat_interleave(x.shape[1] // g.shape[0]),
      x="M H*D", g="D")
claim("block_interleaved", True,
      lambda x, wg, wu: F.silu(x @ wg) * (x @ wu),
      block_interleaved,
      x="M K", wg="K 8*T", wu="K 8*T")
claim("partner_by_index", True,
      lambda x: x.unflatten(1, (-1, 2)).flip(2).flatten(1),
      lambda x: x[:, torch.arange(x.shape[1]) + 1 - 2 * (torch.arange(x.shape[1]) % 2)],
      x="M 2*D")
claim("partner_by_roll", True,
      lambda x: torch.stack((-x[:, 1::2], x[:, ::2]), 2).flatten(1),
      lambda x: torch.where(torch.arange(x.shape[1]) % 2 == 0, -x.roll(-1, 1), x.roll(1, 1)),
      x="M 2*D")
claim("permuted_hidden", True,
      lambda x, w, v: (x @ w).relu() @ v,
      lambda x, w, v: (x @ torch.cat((w[:, ::2], w[:, 1::2]), 1)).relu()
          @ torch.cat((v[::2], v[1::2])),
      x="M K", w="K 2*H", v="2*H N")
claim("halves_and_pairs", True,
      lambda x: x[:, ::2].sum(1) + x[:, 1::2].sum(1),
      lambda x: sum(part.sum(1) for part in x.chunk(2, 1)),
      x="M 2*H")
claim("tensor_parallel", True,
      lambda x, w, v: F.gelu(x @ w) @ v,
      lambda x, w, v: sum(F.gelu(x @ a) @ b for a,
          b in zip(w.chunk(4, 1), v.chunk(4), strict=True)),
      x="M K", w="K 4*H", v="4*H N")
claim("table_scale", True,
      lambda x, cos, sin: turn(x, cos, sin).square().sum(1),
      lambda x, cos, sin: (x.square() * (cos**2 + sin**2).repeat(1, 2)).sum(1),
      x="M 2*D", **TABLE)
claim("rotation_by_shears", True,
      lambda a, b, t: a * t.cos() - b * t.sin(),
      lambda a, b, t: a - 2 * (t / 2).sin() * (a * (t / 2).sin() + b * (t / 2).cos()),
      a="N", b="N", t="N")
claim("quarter_turn", True, lambda t: torch.sin(t + math.pi / 2), lambda t: t.cos(), t="M D")
claim("sine_by_root", False, lambda t: t.sin(), lambda t: (1 - t.cos() ** 2).sqrt(), t="M D")
claim("three_blocks", True,
      lambda a, b, c, va, vb, vc: torch.cat((a, b, c), 1).softmax(1) @ torch.cat((va, vb, vc)),
      three_blocks,
      c="M C", va="A D", vb="B D", vc="C D", **AB)
claim("merge_commutes", True,
      lambda a, b, va, vb: combine(state(a, va), state(b, vb)),
      lambda a, b, va, vb: state(torch.cat((b, a), 1), torch.cat((vb, va))),
      va="A D", vb="B D", **AB)
claim("lse_pair", True, lambda a, b: torch.cat((a, b), 1).logsumexp(1), lse_pair, **AB)
claim("lse_by_softplus", True,
      lambda a, b: torch.cat((a, b), 1).logsumexp(1),
      lambda a, b: a.logsumexp(1) - F.logsigmoid(a.logsumexp(1) - b.logsumexp(1)),
      **AB)
claim("lse_softplus_cutoff", False,
      lambda a, b: torch.cat((a, b), 1).logsumexp(1),
      lambda a, b: a.logsumexp(1) + F.softplus(b.logsumexp(1) - a.logsumexp(1), threshold=15),
      **AB)
claim("ragged_lse", True, lambda z: z.logsumexp(1), ragged_lse, z="M 8*T+5")
claim("lazy_rescale", True,
      lambda a, b: torch.cat((a, b), 1).logsumexp(1, True),
      lazy_rescale,
      **AB)
claim("max_starts_at_zero", True,
      lambda z: z.softmax(1),
      lambda z: F.normalize((z - z.amax(1, True).relu()).exp(), 1, 1, 0),
      **Z)
claim("max_starts_low", False, lambda z: z.amax(1), lambda z: z.amax(1).clamp(min=-5e4), **Z)
claim("exponent_never_positive", True,
      lambda z: (z - z.amax(1, True)).exp().sum(1),
      lambda z: (z - z.amax(1, True)).clamp(max=0).exp().sum(1),
      **Z)
claim("sum_at_least_one", True,
      lambda z: z.softmax(1),
      lambda z: (z - z.amax(1, True)).exp()
          / (z - z.amax(1, True)).exp().sum(1, True).clamp(min=1e-9),
      **Z)
claim("scaled_max", True,
      lambda z, r: (z * r).logsumexp(1, True),
      lambda z, r: r * z.amax(1, True) + (r * (z - z.amax(1, True))).exp().sum(1, True).log(),
      r="M 1", **Z)
claim("alibi_row_term", True,
      lambda z, s: (z + s * (torch.arange(z.shape[1])
          - torch.arange(z.shape[0])[:, None])).softmax(1),
      lambda z, s: (z + s * torch.arange(z.shape[1])).softmax(1),
      s="", **Z)
claim("argmax_ignores_scale", True, lambda z: norm(z).argmax(1), lambda z: z.argmax(1), **Z)
claim("sharded_loss", True,
      lambda h, wa, wb, y: F.cross_entropy(h @ torch.cat((wa, wb)).T, y, reduction="none"),
      sharded_loss,
      h="M K", wa="A K", wb="B K", y="M; index A+B")
claim("padded_vocabulary", True,
      lambda z, y: F.cross_entropy(z, y),
      lambda z, y: F.cross_entropy(F.pad(z, (0, 7), value=-math.inf), y),
      **ZI)
claim("padded_vocabulary_low", False,
      lambda z, y: F.cross_entropy(z, y),
      lambda z, y: F.cross_entropy(F.pad(z, (0, 7), value=-1e4), y),
      **ZY)
claim("centred_head", True,
      lambda h, w, y: F.cross_entropy(h @ w.T, y),
      lambda h, w, y: F.cross_entropy(h @ (w - w.mean(0)).T, y),
      h="M K", w="V K", y="M; index V or -100")
claim("smoothing_by_mean_row", True,
      lambda h, w, y: F.cross_entropy(h @ w.T, y, label_smoothing=0.05),
      lambda h, w, y: ((h @ w.T).logsumexp(1)
          - (h * ((1 - 0.05) * w[y] + 0.05 * w.mean(0))).sum(1)).mean(),
      h="M K", w="V K", y="M; index V")
claim("target_by_masked_max", True,
      lambda z, y: chosen(z, y),
      lambda z, y: z.masked_fill(~is_label(z, y), -math.inf).amax(1),
      **ZY)
claim("without_the_target", True,
      lambda z, y: F.cross_entropy(z, y, reduction="none"),
      lambda z, y: torch.log1p(((z - chosen(z, y)[:, None]).exp() * ~is_label(z, y)).sum(1)),
      **ZY)
claim("focal", True,
      lambda z, y: (1 - chosen(z.softmax(1), y)) ** 2 * -chosen(z.log_softmax(1), y),
      lambda z, y: torch.expm1(-F.cross_entropy(z, y, reduction="none")) ** 2
          * F.cross_entropy(z, y, reduction="none"),
      **ZY)
claim("ignored_as_class_zero", False,
      lambda z, y: F.cross_entropy(z, y, reduction="sum"),
      lambda z, y: F.cross_entropy(z, y.clamp(min=0), reduction="sum"),
      **ZI)
claim("labels_below_256", False, lambda z, y: chosen(z, y), lambda z, y: chosen(z, y % 256), **ZY)
claim("labels_capped", False,
      lambda z, y: chosen(z, y),
      lambda z, y: chosen(z, y.clamp(max=999)),
      **ZY)
claim("tiny_gradients_skipped", False,
      lambda z, w: z.softmax(1) @ w,
      lambda z, w: (z.softmax(1) * (z.softmax(1) > 2**-12)) @ w,
      w="V K", **Z)
claim("weighted_chunks", True,
      lambda z, y, c: F.cross_entropy(z, y, weight=c, reduction="sum"),
      lambda z, y, c: -(is_label(z, y) * c * z.log_softmax(1)).sum(),
      c="V; positive", **ZI)
claim("head_gradients", True,
      head_loss_gradients,
      head_gradients,
      h="M K", g="K", w="V K", y="M; index V or -100")
claim("ln_gemm_backward", True,
      lambda x, g, w, dy: pullback(lambda x: ln(x, g) @ w, dy, x),
      ln_gemm_backward,
      g="K", dy="M N", **XW)
claim("geglu_backward", True,
      lambda z, dy: pullback(lambda z: F.gelu(z[:, ::2]) * z[:, 1::2], dy, z),
      geglu_backward,
      z="M 2*H", dy="M H")
claim("silu_slope_from_output", True,
      lambda x, w, dy: pullback(F.silu, dy, x)[0] @ w,
      lambda x, w, dy: (dy * (F.silu(x) + x.sigmoid() * (1 - F.silu(x)))) @ w,
      w="N K", **XD)
claim("silu_slope_by_tanh", True,
      lambda x, dy: pullback(F.silu, dy, x)[0].sum(0),
      lambda x, dy: (dy * (0.5 + 0.5 * (x / 2).tanh() + x / 4 * (1 - (x / 2).tanh() ** 2))).sum(0),
      **XD)
claim("log_softmax_backward", True,
      lambda x, dy: pullback(lambda x: x.log_softmax(1), dy, x)[0],
      lambda x, dy: dy - x.softmax(1) * dy.sum(1, True),
      **XD)
claim("softplus_backward", False,
      lambda x, dy: pullback(lambda x: F.softplus(x, threshold=12), dy, x)[0],
      lambda x, dy: dy * x.sigmoid(),
      **XD)
claim("leaky_at_zero", False,
      lambda x, dy: pullback(F.leaky_relu, dy, x)[0],
      lambda x, dy: torch.where(x < 0, 0.01 * dy, dy),
      **XD)
claim("max_backward_ties", False,
      lambda x: pullback(lambda x: x.max(1).values.sum(), x.new_ones(()), x)[0],
      lambda x: pullback(lambda x: x.amax(1).sum(), x.new_ones(()), x)[0],
      x="M N")
claim("relu_mask_from_output", True,
      lambda x, w, dy: pullback(lambda x: (norm(x) @ w).relu(), dy, x),
      lambda x, w, dy: pullback(lambda x: norm(x) @ w, dy * (x @ w > 0), x),
      dy="M N", **XW)
claim("gain_gradient_by_tiles", True,
      lambda x, g, dy: pullback(lambda g: norm(x, g), dy, g)[0],
      lambda x, g, dy: (dy * norm(x)).view(-1, 4, x.shape[1]).sum(1).sum(0),
      x="4*T K", g="K", dy="4*T K")
claim("residual_gradient", True,
      lambda x, w, dy: pullback(lambda x: norm(x + norm(x) @ w), dy, x),
      lambda x, w, dy: pullback(lambda x: x + scale(x) * (x @ w),
          pullback(norm, dy, x + norm(x) @ w)[0], x),
      x="M K", w="K K", dy="M K")
claim("second_derivative", True,
      lambda x: torch.func.grad(lambda x: torch.func.grad(lambda x: x.tanh().sum())(x).sum())(x),
      lambda x: -2 * x.tanh() * (1 - x.tanh() ** 2),
      x="N")
claim("dynamic_fp8", True, lambda x, w: x @ w, dynamic_fp8, **XW)
claim("scale_from_first_row", False,
      lambda x: x,
      lambda x: (x / (x[:1].abs().amax() + 1) * 448).clamp(-448, 448) * (x[:1].abs().amax() + 1)
          / 448,
      x="M K")
claim("amax_after_gain", False,
      lambda x, g: (x * g).abs().amax(1),
      lambda x, g: x.abs().amax(1) * g.abs().max(),
      x="M K", g="K")
claim("amax_of_outer", True,
      lambda a, b: torch.outer(a, b).abs().max(),
      lambda a, b: a.abs().max() * b.abs().max(),
      a="A", b="B")
claim("amax_of_scaled_tiles", True,
      lambda x, s: (x * s[..., None]).abs().amax((1, 2)),
      lambda x, s: (x.abs().amax(2) * s).amax(1),
      x="M T B", s="M T; positive")
claim("amax_after_relu_squared", True,
      lambda x: x.relu().square().amax(1),
      lambda x: x.amax(1).relu() ** 2,
      x="M K")
claim("power_of_two_scale", True,
      lambda x, w, e: (x * torch.exp2(e)) @ w * 2.0**-e,
      lambda x, w, e: x @ w,
      e="M 1", **XW)
claim("scale_ratio_chain", True,
      lambda a, b, s, t: a * s + b * t,
      lambda a, b, s, t: (a * (s / t) + b) * t,
      a="M N", b="M N", s="M 1; positive", t="M 1; positive")
claim("split_in_two_parts", True,
      lambda x, w: x @ w,
      lambda x, w: x.round() @ w + (x - x.round()) @ w,
      **XW)
claim("experts_flat", True, experts, experts_flat, x="M K", p="M E", w1="E K H", w2="E H K")
claim("router_root_into_input", True,
      lambda x, w, p: p * (x @ w).relu().square(),
      lambda x, w, p: ((p.sqrt() * x) @ w).relu().square(),
      p="M 1; nonnegative", **XW)
claim("masked_router", True,
      lambda z, k: z.masked_fill(~k, -math.inf).softmax(1),
      lambda z, k: z.softmax(1) * k / (z.softmax(1) * k).sum(1, True),
      k="M V; bool", **Z)
claim("scatter_outputs", True,
      lambda x, w, i, o: o.index_add(0, i, x) @ w,
      lambda x, w, i, o: (o @ w).index_add(0, i, x @ w),
      i="M; index T", o="T K", **XW)
claim("dropout_mask", True,
      lambda x, w, k: (x * k / 0.9) @ w,
      lambda x, w, k: torch.where(k, x, 0) @ w * (1 / 0.9),
      k="M K; bool", **XW)
claim("adapter_per_row", True,
      lambda x, a, b, i: torch.bmm(torch.bmm(x[:, None], a[i]), b[i])[:, 0],
      lambda x, a, b, i: (x @ (a @ b))[i, torch.arange(x.shape[0])],
      x="M K", a="E K R", b="E R N", i="M; index E")
claim("strassen_term", True,
      lambda a, b: (a @ b).chunk(2)[0].chunk(2, 1)[0],
      lambda a, b: a[: a.shape[0] // 2, : b.shape[0] // 2]
          @ b[: b.shape[0] // 2, : b.shape[1] // 2] + a[: a.shape[0] // 2, b.shape[0] // 2 :]
          @ b[b.shape[0] // 2 :, : b.shape[1] // 2],
      a="2*M 2*K", b="2*K 2*N")
claim("four_cycle", True,
      lambda a: (a @ a @ a @ a).trace(),
      lambda a: ((a @ a) * (a @ a).T).sum(),
      a="N N")
claim("newton_schulz", True,
      lambda x: 3 * x - 4 * (x @ x.T) @ x + 2 * (x @ x.T) @ (x @ x.T) @ x,
      lambda x: x @ (3 * torch.eye(x.shape[1]) + (x.T @ x)
          @ (2 * x.T @ x - 4 * torch.eye(x.shape[1]))),
      x="M K")
claim("symmetric_by_triangle", True,
      lambda x: x @ x.T,
      lambda x: (x @ x.T).tril() + (x @ x.T).tril(-1).T,
      x="M K")
claim("batch_of_seventeen", False,
      lambda x: x.mean(0),
      lambda x: x.sum(0) / x.new_ones(x.shape[0]).sum().clamp(max=16),
      x="M K")
