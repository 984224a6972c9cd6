"""Claims about caches, routing, quantized inference and training tricks.

The format is that of `claims.py`. The labels are model-labelled, and the tests check each one
numerically.
"""

import math

import torch
import torch.nn.functional as F

CLAIMS = []


def twins(name, before, right, wrong, /, **inputs):
    """A true claim, and a slip in it."""
    for label, holds, after in ((name, True, right), (f"{name}_slip", False, wrong)):
        sides = {"before": before, "after": after}
        CLAIMS.append({"name": f"serving/{label}", "holds": holds, "inputs": inputs, **sides})


def gradient(fn, dy, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(fn(x), x, dy)[0]


def appended(cache, new, at):
    cache = cache.clone()
    cache[:, at] = new
    return cache


def int8(x, limit=127):
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-8) / 127
    return (x / scale).round().clamp(-limit, limit).to(torch.int8), scale


def dequantized(x, w):
    q, scale = int8(x)
    return (q * scale) @ w


def scaled_late(x, w, limit):
    q, scale = int8(x, limit)
    return (q.to(w.dtype) @ w).mul_(scale)


def top_two(scores, values, gate):
    top, index = scores.topk(2, dim=-1)
    return (gate(top).unsqueeze(-1) * values[index]).sum(1)


def two_gates(top, sharpness):
    first = torch.sigmoid(sharpness * (top[:, :1] - top[:, 1:]))
    return torch.cat([first, 1 - first], 1)


def heads_first(q, k, order):
    scores = q.unflatten(1, order) @ k.unsqueeze(2 if order[1] == 2 else 1).mT
    return scores.flatten(1, 2)


def unsqueezed_in_place(x, r, dim):
    return x * r.clone().unsqueeze_(dim)


def hadamard(x):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([a + b, a - b], -1).flatten(-2)


def delta_rule(s, k, v, beta):
    return s + beta * torch.outer(v - s @ k, k)


def penalized(z, seen, factor):
    return torch.where(seen, torch.where(z < 0, z * factor, z / factor), z)


twins("cache_append",
      lambda cache, new, at: appended(cache, new, at),
      lambda cache, new, at: cache.index_copy(1, at, new),
      lambda cache, new, at: cache.index_add(1, at, new),
      cache="B S D", new="B 1 D", at="1; index S")  # fmt: skip
twins("paged_scores",
      lambda q, pool, pages: pool[pages].flatten(0, 1) @ q,
      lambda q, pool, pages: (pool @ q).index_select(0, pages).reshape(-1),
      lambda q, pool, pages: (pool @ q).index_select(0, pages).T.reshape(-1),
      q="D", pool="P S D", pages="N; index P")  # fmt: skip
twins("latent_absorption",
      lambda q, c, up: torch.einsum("hd,shd->hs", q, torch.einsum("sr,hdr->shd", c, up)),
      lambda q, c, up: torch.bmm(q[:, None], up).squeeze(1) @ c.T,
      lambda q, c, up: (q @ up.mean(0)) @ c.T,
      q="H D", c="S R", up="H D R")  # fmt: skip
twins("grouped_queries",
      lambda q, k: q @ k.repeat_interleave(2, dim=1).mT,
      lambda q, k: heads_first(q, k, (-1, 2)),
      lambda q, k: heads_first(q, k, (2, -1)),
      q="B 2*G T D", k="B G S D")  # fmt: skip
twins("int8_scale_after_gemm",
      dequantized,
      lambda x, w: scaled_late(x, w, 127),
      lambda x, w: scaled_late(x, w, 126),
      x="M K", w="K N")  # fmt: skip
twins("signed_nibble",
      lambda p: ((p & 0xF) ^ 8) - 8,
      lambda p: torch.where(p % 16 >= 8, p % 16 - 16, p % 16),
      lambda p: torch.where(p % 16 > 8, p % 16 - 16, p % 16),
      p="N; index 256")  # fmt: skip
twins("shifted_nibbles",
      lambda p: (p[:, None] >> torch.arange(0, 8, 4)) & 15,
      lambda p: torch.stack([p & 15, (p >> 4) & 15], 1),
      lambda p: torch.stack([(p >> 4) & 15, p & 15], 1),
      p="N; index 256")  # fmt: skip
twins("rotated_weights",
      lambda x, w: F.linear(x, w),
      lambda x, w: F.linear(hadamard(x), hadamard(w)) / 2,
      lambda x, w: F.linear(hadamard(x), hadamard(w)) / math.sqrt(2),
      x="M 2*K", w="N 2*K")  # fmt: skip
twins("two_expert_gate",
      lambda s, v: top_two(s, v, lambda top: top.softmax(-1)),
      lambda s, v: top_two(s, v, lambda top: two_gates(top, 1)),
      lambda s, v: top_two(s, v, lambda top: two_gates(top, 2)),
      s="T 4", v="4 D")  # fmt: skip
twins("second_largest",
      lambda s: s.sort(-1, descending=True).values[:, 1],
      lambda s: s.sum(-1) - s.amax(-1) - s.amin(-1),
      lambda s: s.mean(-1),
      s="T 3")  # fmt: skip
twins("segment_mean",
      lambda x, seg, n: n.scatter_reduce(0, seg, x, "mean", include_self=False),
      lambda x, seg, n: torch.where(
          (count := seg.bincount(minlength=len(n))) > 0,
          torch.zeros_like(n).index_add(0, seg, x) / count.clamp(min=1), n),
      lambda x, seg, n: n.scatter_reduce(0, seg, x, "mean"),
      x="T", seg="T; index S", n="S")  # fmt: skip
twins("length_mask",
      lambda x, n: (x * (torch.arange(x.size(1)) <= n[:, None])).sum(1),
      lambda x, n: x.cumsum(1).gather(1, n[:, None]).squeeze(1),
      lambda x, n: (x.cumsum(1) - x).gather(1, n[:, None]).squeeze(1),
      x="B T", n="B; index T")  # fmt: skip
twins("repetition_penalty",
      lambda z, seen: penalized(z, seen, 1.25),
      lambda z, seen: torch.where(seen, torch.minimum(z * 1.25, z * 0.8), z),
      lambda z, seen: torch.where(seen, z * 0.8, z),
      z="B V", seen="B V; bool")  # fmt: skip
twins("min_p_filter",
      lambda z: z.softmax(-1) < 0.1 * z.softmax(-1).amax(-1, keepdim=True),
      lambda z: (z - z.amax(-1, keepdim=True)).exp() < 0.1,
      lambda z: z.softmax(-1) < 0.1,
      z="B V")  # fmt: skip
twins("exponential_race",
      lambda z, e: (z.softmax(-1) / e).argmax(-1),
      lambda z, e: (z.exp() / e).argmax(-1),
      lambda z, e: (z / e).argmax(-1),
      z="B V", e="B V; positive")  # fmt: skip
twins("speculative_acceptance",
      lambda p, q: (q * (p / q).clamp(max=1)).sum(-1),
      lambda p, q: (p.sum(-1) + q.sum(-1) - (p - q).abs().sum(-1)) / 2,
      lambda p, q: p.sum(-1) - (p - q).abs().sum(-1) / 2,
      p="B V; positive", q="B V; positive")  # fmt: skip
twins("delta_rule",
      delta_rule,
      lambda s, k, v, beta: s @ (torch.eye(len(k)) - beta * k.outer(k)) + beta * v.outer(k),
      lambda s, k, v, beta: s * (1 - beta * k.dot(k)) + beta * v.outer(k),
      s="V K", k="K", v="V", beta="")  # fmt: skip
twins("returns_to_go",
      lambda r: r.flip(1).cumsum(1).flip(1),
      lambda r: r.sum(1, keepdim=True) - r.cumsum(1) + r,
      lambda r: r.sum(1, keepdim=True) - r.cumsum(1),
      r="B T")  # fmt: skip
twins("branches_into_one_conv",
      lambda x, w, u: F.conv2d(x, w, padding=1) + F.conv2d(x, u),
      lambda x, w, u: F.conv2d(x, w + F.pad(u, (1, 1, 1, 1)), padding=1),
      lambda x, w, u: F.conv2d(x, w + F.pad(u, (0, 2, 0, 2)), padding=1),
      x="B C H W", w="D C 3 3", u="D C 1 1")  # fmt: skip
twins("conv_input_gradient",
      lambda x, w, dy: gradient(lambda x: F.conv1d(x, w, padding=1), dy, x),
      lambda x, w, dy: F.conv_transpose1d(dy, w, padding=1),
      lambda x, w, dy: F.conv1d(dy, w.transpose(0, 1), padding=1),
      x="B C T", w="D C 3", dy="B D T")  # fmt: skip
twins("pool_gradient",
      lambda x, dy: gradient(lambda x: F.avg_pool1d(x, 2), dy, x),
      lambda x, dy: dy.repeat_interleave(2, -1) / 2,
      lambda x, dy: dy.repeat(1, 1, 2) / 2,
      x="B C 2*T", dy="B C T")  # fmt: skip
twins("row_scale_in_place",
      lambda x, r: torch.diag(r) @ x,
      lambda x, r: unsqueezed_in_place(x, r, 1),
      lambda x, r: unsqueezed_in_place(x, r, 0),
      x="N N", r="N")  # fmt: skip
twins("bucket_of_value",
      lambda x: torch.bucketize(x, torch.tensor([-1.0, 0.0, 1.0])),
      lambda x: (x > -1).long() + (x > 0) + (x > 1),
      lambda x: (x >= -1).long() + (x >= 0) + (x >= 1),
      x="M N")  # fmt: skip
twins("whitened_gram",
      lambda x: torch.cov(x.T),
      lambda x: (x.T @ x - len(x) * x.mean(0).outer(x.mean(0))) / (len(x) - 1),
      lambda x: x.T @ x / len(x) - x.mean(0).outer(x.mean(0)),
      x="M+1 N+1")  # fmt: skip
twins("entropy_from_logits",
      lambda z: torch.special.entr(z.softmax(-1)).sum(-1),
      lambda z: z.logsumexp(-1) - (z.softmax(-1) * z).sum(-1),
      lambda z: z.logsumexp(-1) - z.mean(-1),
      z="B V")  # fmt: skip
