"""Claims about convolutions, recurrences, quantization, losses and optimizers.

The format is that of `claims.py`. The labels are model-labelled, and the tests check each one
numerically.
"""

import torch
import torch.nn.functional as F

CLAIMS = []


def twins(name, before, right, wrong, /, **inputs):
    """A true claim, and a slip in it."""
    for label, holds, after in ((name, True, right), (f"{name}_slip", False, wrong)):
        sides = {"before": before, "after": after}
        CLAIMS.append({"name": f"layer/{label}", "holds": holds, "inputs": inputs, **sides})


def patches(x, order):
    b, c, h, w = x.shape
    return x.view(b, c, h // 2, 2, w // 2, 2).permute(0, 2, 4, *order).flatten(3)


def folded_conv(x, w, g, mean, var, root):
    scale = g / root(var)
    return F.conv2d(x, w * scale.view(-1, 1, 1, 1), -mean * scale, padding=1)


def recurrence(a, x):
    state, states = torch.zeros_like(x[:, 0]), []
    for t in range(4):
        state = a[:, t] * state + x[:, t]
        states.append(state)
    return torch.stack(states, 1)


def gru_by_hand(x, h, wi, wh, mix):
    (ir, iz, inew), (hr, hz, hnew) = (x @ wi.T).chunk(3, 1), (h @ wh.T).chunk(3, 1)
    new = torch.tanh(inew + torch.sigmoid(ir + hr) * hnew)
    return mix(new, h, torch.sigmoid(iz + hz))


def lion(p, m, g, sign):
    return p.mul(1 - 0.01).add(sign(m.lerp(g, 0.1)), alpha=-0.001)


def hidden_diagonal(s):
    s = s.clone()
    s.fill_diagonal_(0)
    return s


def foreach_step(p, q, g, h, rate):
    params = [p.clone(), q.clone()]
    torch._foreach_mul_(params, 0.99)
    torch._foreach_add_(params, [g, h], alpha=rate)
    return params


def gaussian_loss(mu, y, var, floor):
    var = floor(var)
    return 0.5 * (var.log() + (y - mu).square() / var).mean()


twins("patch_embedding",
      lambda x, w: F.conv2d(x, w, stride=2).permute(0, 2, 3, 1),
      lambda x, w: patches(x, (1, 3, 5)) @ w.flatten(1).T,
      lambda x, w: patches(x, (1, 5, 3)) @ w.flatten(1).T,
      x="B C 2*H 2*W", w="D C 2 2")  # fmt: skip
twins("batch_norm_into_conv",
      lambda x, w, g, mean, var: F.batch_norm(F.conv2d(x, w, padding=1), mean, var, g),
      lambda x, w, g, mean, var: folded_conv(x, w, g, mean, var, lambda v: (v + 1e-5).sqrt()),
      lambda x, w, g, mean, var: folded_conv(x, w, g, mean, var, lambda v: v.sqrt() + 1e-5),
      x="B C H W", w="D C 3 3", g="D", mean="D", var="D; positive")  # fmt: skip
twins("pooled_pairs",
      lambda x: F.avg_pool1d(x, 2),
      lambda x: (x[..., ::2] + x[..., 1::2]) * 0.5,
      lambda x: torch.stack(x.chunk(2, -1)).mean(0),
      x="B C 2*L")  # fmt: skip
twins("pool_before_relu",
      lambda x: F.max_pool2d(x.relu(), 2),
      lambda x: F.max_pool2d(x, 2).relu(),
      lambda x: F.max_pool2d(x.abs(), 2),
      x="B C 2*H 2*W")  # fmt: skip
twins("global_pool_before_head",
      lambda x, w: F.adaptive_avg_pool2d(x, 1).flatten(1) @ w,
      lambda x, w: torch.einsum("bchw,cd->bd", x, w) / (x.size(2) * x.size(3)),
      lambda x, w: torch.einsum("bchw,cd->bd", x, w) / x.size(2) ** 2,
      x="B C H W", w="C D")  # fmt: skip
twins("nearest_upsampling",
      lambda x: F.interpolate(x, scale_factor=2, mode="nearest"),
      lambda x: x.repeat_interleave(2, -1).repeat_interleave(2, -2),
      lambda x: x.repeat(1, 1, 2, 2),
      x="B C H W")  # fmt: skip
twins("pixel_shuffle",
      lambda x: F.pixel_shuffle(x, 2),
      lambda x: x.unflatten(1, (-1, 2, 2)).permute(0, 1, 4, 2, 5, 3).flatten(4).flatten(2, 3),
      lambda x: x.unflatten(1, (-1, 2, 2)).permute(0, 1, 4, 3, 5, 2).flatten(4).flatten(2, 3),
      x="B 4*C H W")  # fmt: skip
twins("token_shift",
      lambda x: F.pad(x, (1, 0), mode="replicate")[..., :-1],
      lambda x: torch.cat([x[..., :1], x[..., :-1]], -1),
      lambda x: x.roll(1, -1),
      x="B C T")  # fmt: skip
twins("scan_by_products",
      recurrence,
      lambda a, x: a.cumprod(1) * (x / a.cumprod(1)).cumsum(1),
      lambda a, x: a.cumprod(1) * (x * a / a.cumprod(1)).cumsum(1),
      a="B 4; positive", x="B 4")  # fmt: skip
twins("decay_in_log_space",
      lambda a: torch.cumprod(torch.sigmoid(a), -1),
      lambda a: F.logsigmoid(a).cumsum(-1).exp(),
      lambda a: (F.logsigmoid(a).cumsum(-1) - F.logsigmoid(a)).exp(),
      a="B T")  # fmt: skip
twins("gru_cell",
      lambda x, h, wi, wh: torch.gru_cell(x, h, wi, wh),
      lambda x, h, wi, wh: gru_by_hand(x, h, wi, wh, torch.lerp),
      lambda x, h, wi, wh: gru_by_hand(x, h, wi, wh, lambda n, h, z: torch.lerp(h, n, z)),
      x="B K", h="B H", wi="3*H K", wh="3*H H")  # fmt: skip
twins("zero_point_after_gemm",
      lambda x, q, s, z: x @ ((q - z) * s),
      lambda x, q, s, z: torch.addr(x @ q.to(x.dtype), x.sum(1), z, alpha=-1) * s,
      lambda x, q, s, z: torch.addr(x @ q.to(x.dtype) * s, x.sum(1), z, alpha=-1),
      x="M K", q="K N; index 16", s="N", z="N")  # fmt: skip
twins("unpacked_nibbles",
      lambda p: torch.stack([p & 15, p >> 4], -1),
      lambda p: torch.stack([p % 16, p // 16], -1),
      lambda p: torch.stack([p % 15, p // 16], -1),
      p="K N; index 256")  # fmt: skip
twins("round_away_from_zero",
      lambda x: x.sign() * (x.abs() + 0.5).floor(),
      lambda x: torch.copysign(torch.floor(x.abs() + 0.5), x),
      lambda x: x.round(),
      x="M N")  # fmt: skip
twins("fractional_part",
      lambda x: torch.frac(x),
      lambda x: torch.fmod(x, 1),
      lambda x: torch.remainder(x, 1),
      x="M N")  # fmt: skip
twins("lion_step",
      lambda p, m, g: p * 0.99 - 0.001 * (0.9 * m + 0.1 * g).sign(),
      lambda p, m, g: lion(p, m, g, torch.sign),
      lambda p, m, g: lion(p, m, g, lambda u: torch.where(u >= 0, 1.0, -1.0)),
      p="N", m="N", g="N")  # fmt: skip
twins("foreach_step",
      lambda p, q, g, h: [0.99 * p - 0.1 * g, 0.99 * q - 0.1 * h],
      lambda p, q, g, h: foreach_step(p, q, g, h, -0.1),
      lambda p, q, g, h: foreach_step(p, q, g, h, -0.099),
      p="M N", q="N", g="M N", h="N")  # fmt: skip
twins("global_gradient_norm",
      lambda a, b: torch.stack([torch.linalg.matrix_norm(a), torch.linalg.norm(b)]).norm(),
      lambda a, b: (a.square().sum() + b.dot(b)).sqrt(),
      lambda a, b: a.square().sum().sqrt() + b.dot(b).sqrt(),
      a="M N", b="K")  # fmt: skip
twins("probabilities_or_logits",
      lambda z, y: F.soft_margin_loss(z, y),
      lambda z, y: -F.logsigmoid(y * z).mean(),
      lambda z, y: F.binary_cross_entropy_with_logits(z, (y + 1) / 2),
      z="M N", y="M N")  # fmt: skip
twins("gaussian_likelihood",
      lambda mu, y, var: F.gaussian_nll_loss(mu, y, var),
      lambda mu, y, var: gaussian_loss(mu, y, var, lambda v: v.clamp_min(1e-6)),
      lambda mu, y, var: gaussian_loss(mu, y, var, lambda v: v + 1e-6),
      mu="M N", y="M N", var="M N; positive")  # fmt: skip
twins("ranking_margin",
      lambda a, b: F.margin_ranking_loss(a, b, torch.ones_like(a), margin=0.5),
      lambda a, b: (b - a + 0.5).relu().mean(),
      lambda a, b: (b - a + 0.5).mean().relu(),
      a="N", b="N")  # fmt: skip
twins("tokens_per_expert",
      lambda e, w: torch.bincount(e, minlength=w.size(0)) * w,
      lambda e, w: F.one_hot(e, w.size(0)).sum(0) * w,
      lambda e, w: F.one_hot(e, w.size(0)).amax(0) * w,
      e="T; index E", w="E")  # fmt: skip
twins("bag_of_embeddings",
      lambda ids, table: F.embedding_bag(ids, table, mode="mean"),
      lambda ids, table: table[ids].sum(1) / ids.size(1),
      lambda ids, table: table[ids].sum(1) / ids.size(0),
      ids="B L; index V", table="V D")  # fmt: skip
twins("self_similarity_removed",
      lambda z: hidden_diagonal(z @ z.T).sum(1),
      lambda z: z @ z.sum(0) - z.square().sum(1),
      lambda z: z @ z.sum(0) - 1,
      z="N D")  # fmt: skip
twins("best_expert",
      lambda s: s.softmax(-1).topk(1, dim=-1).values,
      lambda s: 1 / (s - s.amax(-1, keepdim=True)).exp().sum(-1, keepdim=True),
      lambda s: s.topk(1, dim=-1).values.softmax(-1),
      s="T E")  # fmt: skip
