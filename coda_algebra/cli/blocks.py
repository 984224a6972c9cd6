"""The built-in targets, in plain PyTorch. Each builder returns a block and its arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from coda_algebra.cli.errors import InputError

Example = tuple[Callable[..., Any], tuple[Tensor, ...]]


def _activations(*shape: int) -> Tensor:
    return torch.randn(shape, requires_grad=True)


def _weight(rows: int, columns: int) -> Tensor:
    return (torch.randn(rows, columns) / columns**0.5).requires_grad_()


def _gain(width: int) -> Tensor:
    return (1 + torch.randn(width) / 10).requires_grad_()


def _heads(hidden: int, head: int) -> int:
    if hidden % head or head % 2:
        raise InputError(f"head ({head}) must be even, and divide hidden ({hidden})")
    return hidden // head


def _tables(length: int, head: int) -> tuple[Tensor, Tensor]:
    """RoPE's cosines and sines, as [position, 1, pair]."""
    frequency = 1e4 ** (-torch.arange(0, head, 2).float() / head)
    angle = (torch.arange(length).float()[:, None] * frequency)[:, None]
    return angle.cos().to(torch.get_default_dtype()), angle.sin().to(torch.get_default_dtype())


def rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    wide = x.float()
    r = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    return gain * (wide * r).to(x.dtype)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Split the columns into heads, and rotate each head's halves."""
    low, high = x.unflatten(-1, (-1, 2 * cos.shape[-1])).chunk(2, -1)
    return torch.cat((low * cos - high * sin, low * sin + high * cos), -1)


def gated_mlp(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    gate, up = F.linear(x, w_gate), F.linear(x, w_up)
    hidden = F.silu(gate) * up
    return F.linear(hidden, w_down)


def _mlp_weights(hidden: int, intermediate: int) -> tuple[Tensor, ...]:
    shapes = [(intermediate, hidden), (intermediate, hidden), (hidden, intermediate)]
    return tuple(_weight(*shape) for shape in shapes)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention of [batch, position, head, column] tensors."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    grouped = k.shape[1] != q.shape[1]
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)
    return attended.transpose(1, 2).flatten(2)


def coda_layer(
    tokens: int, hidden: int = 4096, intermediate: int = 11008, head: int = 128
) -> Example:
    """The CODA paper's layer: from one attention's output to the next one's inputs."""

    def layer(
        attended: Tensor, x: Tensor, w_o: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor,
        w_qkv: Tensor, gain1: Tensor, gain2: Tensor, cos: Tensor, sin: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        h = x + F.linear(attended, w_o)
        y = h + gated_mlp(rms_norm(h, gain1), w_gate, w_up, w_down)
        q, k, v = F.linear(rms_norm(y, gain2), w_qkv).chunk(3, -1)
        q_rot, k_rot = rope(q, cos, sin), rope(k, cos, sin)
        return y, q_rot, k_rot, v

    streams = _activations(tokens, hidden), _activations(tokens, hidden)
    qkv = _weight(3 * _heads(hidden, head) * head, hidden)
    weights = _weight(hidden, hidden), *_mlp_weights(hidden, intermediate), qkv
    return layer, (*streams, *weights, _gain(hidden), _gain(hidden), *_tables(tokens, head))


class _Llama(nn.Module):
    def __init__(self, hidden: int, intermediate: int, head: int, kv_heads: int) -> None:
        super().__init__()
        self.w_q, self.w_o = (nn.Parameter(_weight(hidden, hidden)) for _ in range(2))
        self.w_k, self.w_v = (nn.Parameter(_weight(kv_heads * head, hidden)) for _ in range(2))
        self.w_gate, self.w_up, self.w_down = map(nn.Parameter, _mlp_weights(hidden, intermediate))
        self.gain1, self.gain2 = (nn.Parameter(_gain(hidden)) for _ in range(2))
        self.head = head

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        n = rms_norm(x, self.gain1)
        q, k = rope(F.linear(n, self.w_q), cos, sin), rope(F.linear(n, self.w_k), cos, sin)
        v = F.linear(n, self.w_v).unflatten(-1, (-1, self.head))
        h = x + F.linear(attend(q, k, v), self.w_o)
        y = h + gated_mlp(rms_norm(h, self.gain2), self.w_gate, self.w_up, self.w_down)
        return y


def llama(
    tokens: int, batch: int, hidden: int = 4096, intermediate: int = 14336, head: int = 128,
    group: int = 4,
) -> Example:  # fmt: skip
    """A Llama block, by default with the widths of Llama 3 8B. `group` queries share a key."""
    heads, length = _heads(hidden, head), tokens // batch
    if heads % group:
        raise InputError(f"group ({group}) must divide the number of heads ({heads})")
    block = _Llama(hidden, intermediate, head, heads // group)
    return block, (_activations(batch, length, hidden), *_tables(length, head))


class _GPT2(nn.Module):
    def __init__(self, hidden: int, heads: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(hidden), nn.LayerNorm(hidden)
        self.qkv, self.out = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.up, self.down = nn.Linear(hidden, 4 * hidden), nn.Linear(4 * hidden, hidden)
        self.heads = heads

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3 * self.heads, -1)).chunk(3, 2)
        h = x + self.out(attend(q, k, v))
        y: Tensor = h + self.down(F.gelu(self.up(self.norm2(h)), approximate="tanh"))
        return y


def gpt(tokens: int, batch: int, hidden: int = 768, head: int = 64) -> Example:
    """A GPT-2 block: LayerNorm, biases and GELU."""
    return _GPT2(hidden, _heads(hidden, head)), (_activations(batch, tokens // batch, hidden),)


def swiglu(tokens: int, hidden: int = 4096, intermediate: int = 14336) -> Example:
    """A gated MLP alone."""
    return gated_mlp, (_activations(tokens, hidden), *_mlp_weights(hidden, intermediate))


def lm_head(tokens: int, hidden: int = 4096, vocabulary: int = 128256) -> Example:
    """The final norm, the head and the mean cross-entropy."""

    def loss(x: Tensor, gain: Tensor, w: Tensor, labels: Tensor) -> Tensor:
        logits = F.linear(rms_norm(x, gain), w)
        return F.cross_entropy(logits.float(), labels)

    labels = torch.randint(vocabulary, (tokens,))
    return loss, (_activations(tokens, hidden), _gain(hidden), _weight(vocabulary, hidden), labels)


def lora(tokens: int, hidden: int = 4096, rank: int = 16) -> Example:
    """A norm, a frozen projection with a low-rank update, and a residual."""

    def adapted(x: Tensor, gain: Tensor, w: Tensor, a: Tensor, b: Tensor) -> Tensor:
        n = rms_norm(x, gain)
        return x + F.linear(n, w) + 2 * F.linear(F.linear(n, a), b)

    frozen = _gain(hidden).detach(), _weight(hidden, hidden).detach()
    trained = _weight(rank, hidden), _weight(hidden, rank)
    return adapted, (_activations(tokens, hidden), *frozen, *trained)
