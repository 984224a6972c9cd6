"""Claims in the style of fused kernels and their reference code. The format is that of `claims.py`.

The labels are model-labelled, and the tests check each one numerically.
"""

import math

import torch
import torch.nn.functional as F

CLAIMS = []
EPS = 1e-6
LOG2E = 1 / math.log(2)


def claim(name, holds, before, after, /, **inputs):
    sides = {"before": before, "after": after}
    CLAIMS.append({"name": f"kernel/{name}", "holds": holds, "inputs": inputs, **sides})


def rstd(x):
    return torch.rsqrt(torch.linalg.vecdot(x, x).unsqueeze(-1) / x.size(-1) + EPS)


def backward(fn, dy, *xs):
    leaves = [x.detach().requires_grad_() for x in xs]
    fn(*leaves).backward(dy)
    return [x.grad for x in leaves]


def softcap_loss_gradient(z, y):
    t = torch.tanh(z / 30)
    p = torch.softmax(30 * t, -1)
    p.scatter_add_(1, y[:, None], -torch.ones_like(p[:, :1]))
    return [p * (1 - t * t) / z.size(0)]


def two_blocks_of_attention(q, k, v, rescale):
    (k0, k1), (v0, v1) = k.chunk(2), v.chunk(2)
    s0, s1 = q @ k0.t() * LOG2E, q @ k1.t() * LOG2E
    m0 = s0.max(-1, keepdim=True).values
    m1 = torch.maximum(m0, s1.max(-1, keepdim=True).values)
    p0, p1, alpha = torch.exp2(s0 - m0), torch.exp2(s1 - m1), torch.exp2(m0 - m1)
    total = p0.sum(-1, keepdim=True) * alpha + p1.sum(-1, keepdim=True)
    return ((p0 @ v0) * (alpha if rescale else 1) + p1 @ v1) / total


def sharded_target(z, y):
    width, total = z.size(1) // 2, 0
    for rank, shard in enumerate(z.chunk(2, 1)):
        local = y - rank * width
        outside = (local < 0) | (local >= width)
        picked = shard.gather(1, local.masked_fill(outside, 0)[:, None])[:, 0]
        total = total + picked.masked_fill(outside, 0)
    return total


def rope(x, angle):
    out = torch.empty_like(x)
    out[..., 0::2] = x[..., 0::2] * angle.cos() - x[..., 1::2] * angle.sin()
    out[..., 1::2] = x[..., 1::2] * angle.cos() + x[..., 0::2] * angle.sin()
    return out


def offsets(s):
    return torch.arange(s.size(0))[:, None] - torch.arange(s.size(1))


def adam(p, g, m, v):
    m.mul_(0.9).add_(g, alpha=0.1)
    v.mul_(0.99).addcmul_(g, g, value=0.01)
    return p.addcdiv_(m, v.sqrt().add_(1e-8), value=-0.001)


def into_buffer(x, w, b):
    out = x.new_empty(x.size(0), w.size(1))
    torch.mm(x, w, out=out)
    return out.add_(b)


def dense_experts(x, gate, w):
    return torch.einsum("me,mk,ekn->mn", gate.softmax(-1), x, w)


# fmt: off

# ---- Norms --------------------------------------------------------------------------------------

claim("gemma_gain_in_weight", True,
      lambda x, g, w: F.linear(x * rstd(x) * (1 + g), w),
      lambda x, g, w: F.linear(x, w + w * g) * rstd(x),
      x="B S K", g="K", w="N K")
claim("norm_by_normalize", False,
      lambda x: x * rstd(x),
      lambda x: F.normalize(x, dim=-1, eps=EPS) * x.size(-1) ** 0.5,
      x="M K")
claim("head_norm_is_group_norm", True,
      lambda x: F.group_norm(x, 4, eps=EPS),
      lambda x: F.layer_norm(x.unflatten(1, (4, -1)), [x.size(1) // 4], eps=EPS).flatten(1),
      x="M 4*D+4")
claim("instance_norm", True,
      lambda x: F.instance_norm(x, eps=EPS),
      lambda x: F.layer_norm(x, x.shape[-1:], eps=EPS),
      x="B C L+1")
claim("residual_norm_backward", True,
      lambda x, r, dy: backward(lambda x: (x + r) * rstd(x + r), dy, x),
      lambda x, r, dy: [rstd(x + r) * dy
                        - (x + r) * rstd(x + r) ** 3 * ((x + r) * dy).mean(-1, keepdim=True)],
      x="M K", r="M K", dy="M K")
claim("group_norm_gain_gradient", True,
      lambda x, g, dy: backward(lambda g: F.group_norm(x, 2, g), dy, g),
      lambda x, g, dy: [(dy * F.group_norm(x, 2)).sum((0, 2))],
      x="B 2*C L+1", g="2*C", dy="B 2*C L+1")
claim("squared_distances", True,
      lambda a, b: torch.cdist(a, b) ** 2,
      lambda a, b: a.square().sum(1)[:, None] - 2 * a @ b.T + b.square().sum(1),
      a="M K", b="N K")
claim("absmax_by_aminmax", True,
      lambda x: x.abs().amax(-1),
      lambda x: torch.maximum(-x.aminmax(dim=-1).min, x.aminmax(dim=-1).max),
      x="M K")

# ---- Softmax, attention and masks ---------------------------------------------------------------

claim("flash_in_base_two", True,
      lambda q, k, v: F.scaled_dot_product_attention(q, k, v, scale=1.0),
      lambda q, k, v: two_blocks_of_attention(q, k, v, rescale=True),
      q="M D", k="2*N D", v="2*N E")
claim("flash_without_rescaling", False,
      lambda q, k, v: F.scaled_dot_product_attention(q, k, v, scale=1.0),
      lambda q, k, v: two_blocks_of_attention(q, k, v, rescale=False),
      q="M D", k="2*N D", v="2*N E")
claim("attention_sink", True,
      lambda s, sink: torch.cat([s, sink], -1).softmax(-1)[:, :-1],
      lambda s, sink: s.softmax(-1) * torch.sigmoid(s.logsumexp(-1, True) - sink),
      s="M N", sink="M 1")
claim("alibi_by_key_position", True,
      lambda s, slope: (s - slope * offsets(s)).softmax(-1),
      lambda s, slope: (s + slope * torch.arange(s.size(1))).softmax(-1),
      s="M N", slope="")
claim("sliding_window", True,
      lambda s: s * ((offsets(s) >= 0) & (offsets(s) < 4)),
      lambda s: s.tril().triu(-3),
      s="N N")
claim("window_off_by_one", False,
      lambda s: s * ((offsets(s) >= 0) & (offsets(s) <= 16)),
      lambda s: s.tril().triu(-15),
      s="N N")
claim("mask_by_log", True,
      lambda s, m: s.masked_fill(~m, -math.inf).softmax(-1),
      lambda s, m: (s + m.to(s.dtype).log()).softmax(-1),
      s="M N", m="M N; bool")
claim("finite_mask_value", False,
      lambda s: (s + torch.full_like(s, -math.inf).triu(1)).softmax(-1),
      lambda s: (s + torch.full_like(s, -1e4).triu(1)).softmax(-1),
      s="N N")
claim("guarded_row_max", True,
      lambda s: (s - s.amax(-1, True)).exp(),
      lambda s: (s - torch.where(s.amax(-1, True).isinf(), 0, s.amax(-1, True))).exp(),
      s="M N")
claim("decayed_linear_attention", True,
      lambda q, k, v, g: ((q @ k.T) * (g.cumsum(0)[:, None] - g.cumsum(0)).exp()).tril() @ v,
      lambda q, k, v, g: ((q * g.cumsum(0).exp()[:, None])
                          @ (k / g.cumsum(0).exp()[:, None]).T).tril() @ v,
      q="T D", k="T D", v="T E", g="T")

# ---- Losses -------------------------------------------------------------------------------------

claim("softcap_loss_gradient", True,
      lambda z, y: backward(lambda z: F.cross_entropy(30 * (z / 30).tanh(), y), None, z),
      softcap_loss_gradient,
      z="M V", y="M; index V")
claim("sharded_target", True,
      lambda z, y: -F.nll_loss(z, y, reduction="none"),
      sharded_target,
      z="M 2*V", y="M; index 2*V or -100")
claim("mean_of_chunk_means", False,
      lambda z, y: F.cross_entropy(z, y),
      lambda z, y: sum(map(F.cross_entropy, z.chunk(2), y.chunk(2))) / 2,
      z="2*M V", y="2*M; index V or -100")
claim("distillation", True,
      lambda s, t: F.kl_div(s.log_softmax(-1), t.softmax(-1), reduction="batchmean"),
      lambda s, t: ((t.softmax(-1) * (t - s)).sum(-1) + s.logsumexp(-1) - t.logsumexp(-1)).mean(),
      s="M V", t="M V")
claim("preference_loss", True,
      lambda a, b: -F.logsigmoid(0.1 * (a - b)).mean(),
      lambda a, b: F.soft_margin_loss(0.1 * (a - b), torch.ones_like(a)),
      a="M", b="M")
claim("clipped_policy_loss", True,
      lambda d, a: torch.min(d.exp() * a, d.exp().clamp(0.8, 1.2) * a),
      lambda d, a: a * torch.where(a > 0, d.exp().clamp(max=1.2), d.exp().clamp(min=0.8)),
      d="M", a="M")
claim("focal_by_power", True,
      lambda z, gamma: torch.sigmoid(-z) ** gamma,
      lambda z, gamma: torch.exp(gamma * F.logsigmoid(-z)),
      z="M", gamma="; positive")
claim("smooth_l1_gradient", True,
      lambda x, t: backward(lambda x: F.smooth_l1_loss(x, t, reduction="sum"), None, x),
      lambda x, t: [(x - t).clamp(-1, 1)],
      x="M N", t="M N")
claim("selected_rows", True,
      lambda x, m: x[m].sum(),
      lambda x, m: (x * m).sum(),
      x="M", m="M; bool")

# ---- RoPE ---------------------------------------------------------------------------------------

claim("rope_is_undone", True,
      lambda x, t: rope(rope(x, t), -t),
      lambda x, t: x,
      x="S H 2*D", t="S 1 D")
claim("rope_is_relative", True,
      lambda q, k, a, b: (rope(q, a) * rope(k, b)).sum(-1),
      lambda q, k, a, b: (rope(q, a - b) * k).sum(-1),
      q="S 2*D", k="S 2*D", a="S D", b="S D")
claim("gain_past_rope", False,
      lambda x, g, t: rope(x * g, t),
      lambda x, g, t: rope(x, t) * g,
      x="S 2*D", g="2*D", t="S D")
claim("frequencies", True,
      lambda x, base: x / base ** (torch.arange(0, 2 * len(x), 2) / (2 * len(x))),
      lambda x, base: x * torch.exp(-base.log() * torch.arange(len(x)) / len(x)),
      x="D", base="; positive")
claim("frequencies_by_linspace", True,
      lambda x: x * 10000 ** -torch.linspace(0, 1, len(x)),
      lambda x: x * torch.exp(-math.log(10000) * torch.arange(len(x)) / (len(x) - 1)),
      x="D+1")

# ---- LoRA and experts ---------------------------------------------------------------------------

claim("lora_by_multi_dot", True,
      lambda x, w, a, b: F.linear(x, torch.addmm(w, b, a, alpha=2 / a.size(0))),
      lambda x, w, a, b: x @ w.T + torch.linalg.multi_dot([x, a.T, b.T]) * 2 / len(a),
      x="M K", w="N K", a="R K", b="N R")
claim("dora_norm", True,
      lambda w, a, b: torch.linalg.norm(w + b @ a, dim=1) ** 2,
      lambda w, a, b: (w * w).sum(1) + ((2 * w @ a.T + b @ (a @ a.T)) * b).sum(1),
      w="N K", a="R K", b="N R")
claim("adapter_per_token", True,
      lambda x, a, i: torch.bmm(x[:, None], a[i]).squeeze(1),
      lambda x, a, i: torch.einsum("me,mk,ekr->mr", F.one_hot(i, len(a)).to(x), x, a),
      x="M K", a="E K R", i="M; index E")
claim("renormalized_gates", True,
      lambda z, i: F.normalize(z.softmax(-1).gather(1, i), p=1, dim=-1, eps=0),
      lambda z, i: z.gather(1, i).softmax(-1),
      z="M E", i="M K; index E")
claim("top_gate", True,
      lambda z: z.softmax(-1).topk(1).values,
      lambda z: (z - z.amax(-1, True)).exp().sum(-1, True).reciprocal(),
      z="M E")
claim("gates_into_one_gemm", True,
      dense_experts,
      lambda x, gate, w: (gate.softmax(-1)[..., None] * x[:, None]).flatten(1) @ w.flatten(0, 1),
      x="M K", gate="M E", w="E K N")
claim("load_balance", True,
      lambda p, i: (F.one_hot(i, p.size(1)).to(p).mean(0) * p.mean(0)).sum(),
      lambda p, i: p.mean(0)[i].mean(),
      p="M E", i="M; index E")
claim("gate_before_activation", False,
      lambda h, gate: F.silu(h) * gate.sigmoid(),
      lambda h, gate: F.silu(h * gate.sigmoid()),
      h="M N", gate="M 1")

# ---- Tilings and spellings ----------------------------------------------------------------------

claim("split_k", True,
      lambda a, b: a.flatten(1) @ b.flatten(0, 1),
      lambda a, b: torch.addbmm(a.new_zeros(()), a.movedim(1, 0), b),
      a="M S K", b="S K N")
claim("tiles_by_unfold", True,
      lambda x: x.square().sum(1),
      lambda x: x.unfold(1, 8, 8).square().sum(2).sum(1),
      x="M 8*T")
claim("padded_tile_max", False,
      lambda x: x.amax(1),
      lambda x: F.pad(x, (0, -x.size(1) % 4)).unflatten(1, (-1, 4)).amax(2).amax(1),
      x="M N")
claim("pointwise_convolution", True,
      lambda x, w: F.conv1d(x, w[..., None]),
      lambda x, w: w @ x,
      x="B C L", w="N C")
claim("into_a_buffer", True,
      lambda x, w, b: torch.addmm(b, x, w),
      into_buffer,
      x="M K", w="K N", b="N")
claim("adam_in_place", True,
      adam,
      lambda p, g, m, v: p - 0.001 * m.lerp(g, 0.1) / (v.lerp(g * g, 0.01).sqrt() + 1e-8),
      p="N", g="N", m="N", v="N; nonnegative")
claim("elu_feature_gradient", True,
      lambda x, dy: backward(lambda x: F.elu(x) + 1, dy, x),
      lambda x, dy: [dy * x.clamp(max=0).exp()],
      x="M N", dy="M N")
claim("tanh_by_copysign", True,
      lambda x: x.tanh(),
      lambda x: torch.copysign(2 / (1 + torch.exp(-2 * x.abs())) - 1, x),
      x="M N")
