"""Blocks of other architectures, each with its inputs.

An input is `x` (an activation), `w` (a weight), `g` (a gain), `t` (a table) or `l` (labels), and
then its shape. The floor multiplies every token by every weight.
"""

import torch
import torch.nn.functional as F
from torch.nn.functional import linear

from coda_algebra.cli.blocks import rms_norm, rope

SIZES = {"B": 8, "S": 2048, "H": 2048, "F": 6144, "V": 32768}
VARIANTS = {}
_OUT = "x B S H, x B S H, w H H"
_MLP = "w F H, w H F"


def variant(title, *inputs):
    def register(function):
        listed = [x.split() for x in ", ".join(inputs).split(", ")]
        specs = [(kind, [SIZES.get(n) or int(n) for n in shape]) for kind, *shape in listed]
        VARIANTS[title] = function, specs
        return function

    return register


def mlp(x, w1, w2):
    return linear(F.gelu(linear(x, w1), approximate="tanh"), w2)


@variant("Dynamic tanh in place of a norm", _OUT, "g H, g H, g", _MLP)
def dynamic_tanh(a, x, wo, gain, bias, slope, w1, w2):
    h = x + linear(a, wo)
    return h + mlp(torch.tanh(slope * h) * gain + bias, w1, w2)


@variant("DiT: scale, shift and gate per image", _OUT, "x B 1 H, x B 1 H, x B 1 H", _MLP)
def adaptive_norm(a, x, wo, gate, scale, shift, w1, w2):
    h = x + gate * linear(a, wo)
    return h + gate * mlp(F.layer_norm(h, h.shape[-1:]) * (1 + scale) + shift, w1, w2)


@variant("A norm after each branch", _OUT, "g H, g H", _MLP)
def norm_after(a, x, wo, g1, g2, w1, w2):
    h = x + rms_norm(linear(a, wo), g1)
    return h + rms_norm(mlp(h, w1, w2), g2)


@variant("nGPT: steps on a sphere", _OUT, "g H, g H", _MLP)
def on_a_sphere(a, x, wo, rate1, rate2, w1, w2):
    def step(h, toward, rate):
        return F.normalize(h + rate * (F.normalize(toward, dim=-1) - h), dim=-1)

    h = step(x, linear(a, wo), rate1)
    return step(h, mlp(h, w1, w2), rate2)


@variant(
    "Gemma 3: normed heads of 256", _OUT, "g H, w H H, w 1024 H, w 1024 H, g 256, g 256",
    "t S 1 128, t S 1 128",
)  # fmt: skip
def wide_heads(a, x, wo, gain, wq, wk, wv, gq, gk, cos, sin):
    def turned(z, g):
        return rope(rms_norm(z.unflatten(-1, (-1, 256)), g).flatten(-2), cos, sin)

    h = x + linear(a, wo)
    n = rms_norm(h, gain)
    return h, turned(linear(n, wq), gq), turned(linear(n, wk), gk), linear(n, wv)


@variant("A weighted sum of eight experts", "x B S 8 H, x B S 8 1, x B S H, g H, w F H")
def experts(outputs, weights, x, gain, w):
    h = x + (outputs * weights).sum(2)
    return h, linear(rms_norm(h, gain), w)


@variant("Mamba 2: a gated norm in groups", "x B S 4096, x B S 4096, g 8 512, w H 4096")
def grouped_norm(y, z, gain, w):
    return linear(rms_norm((y * F.silu(z)).unflatten(-1, gain.shape), gain).flatten(-2), w)


@variant("A short convolution between GEMMs", "x B S H, w H H, x H 1 4, w H H")
def short_convolution(x, w1, taps, w2):
    mixed = F.conv1d(linear(x, w1).mT, taps, padding=3, groups=len(taps))[..., :-3]
    return linear(F.silu(mixed.mT), w2)


@variant("RoPE on 20 of 80 columns", _OUT, "g H, w 2560 H, w 2560 H, t S 1 10, t S 1 10")
def partial_rope(a, x, wo, gain, wq, wv, cos, sin):
    h = x + linear(a, wo)
    n = F.layer_norm(h, gain.shape, gain)
    low, high, rest = linear(n, wq).unflatten(-1, (-1, 80)).split([10, 10, 60], -1)
    return h, torch.cat([low * cos - high * sin, low * sin + high * cos, rest], -1), linear(n, wv)


@variant("A head with a focal loss", "x B S H, g H, w V H, l B S")
def focal_loss(x, gain, w, labels):
    logits = linear(rms_norm(x, gain), w).float().flatten(0, 1)
    losses = F.cross_entropy(logits, labels.flatten(), reduction="none")
    return ((1 - torch.exp(-losses)) ** 2 * losses).mean()


@variant("A head pooled by its maximum", "x B S H, w V H")
def pooled_head(x, w):
    return torch.log1p(linear(x, w).relu()).amax(1)


@variant("Logits that are returned", _OUT, "g H, w V H")
def returned_logits(a, x, wo, gain, w):
    return linear(rms_norm(x + linear(a, wo), gain), w)


@variant("A LayerNorm before a wide output", _OUT, "g H, g H, w F H")
def wide_output(a, x, wo, gain, bias, w):
    h = x + linear(a, wo)
    return h, linear(F.layer_norm(h, gain.shape, gain, bias), w)
