"""The plain PyTorch that is timed."""

import torch.nn.functional as F

from coda_algebra.cli.blocks import rms_norm, rope

HEAD, SEQ, EPS = 128, 4096, 1e-6


def swiglu(z):
    gate, up = z.chunk(2, -1)
    return F.silu(gate) * up


def layer(a, x, wo, wgu, wd, wqkv, g1, g2, cos, sin):
    """The CODA paper's layer: from one attention's output to the next one's inputs."""
    h = x + F.linear(a, wo)
    h = h + F.linear(swiglu(F.linear(rms_norm(h, g1), wgu)), wd)
    q, k, v = F.linear(rms_norm(h, g2), wqkv).chunk(3, -1)
    return h, rope(q, cos, sin).flatten(1), rope(k, cos, sin).flatten(1), v


def head(x, gamma, w, labels):
    return F.cross_entropy(F.linear(rms_norm(x, gamma), w).float(), labels)


def residual_norm(a, x, wo, gamma, w):
    h = x + F.linear(a, wo)
    return h, F.linear(rms_norm(h, gamma), w)


def mlp(x, wgu, wd):
    return F.linear(swiglu(F.linear(x, wgu)), wd)


def projection_with_rope(x, w, cos, sin):
    return rope(F.linear(x, w), cos, sin).flatten(1)


def cross_entropy(x, w, labels):
    return F.cross_entropy(F.linear(x, w).float(), labels)


def gpt2_layer(a, x, wo, bo, g1, b1, w1, c1, w2, c2, g2, b2, wqkv, bqkv):
    h = x + F.linear(a, wo, bo)
    hidden = F.linear(F.layer_norm(h, g1.shape, g1, b1), w1, c1)
    h = h + F.linear(F.gelu(hidden, approximate="tanh"), w2, c2)
    return h, F.linear(F.layer_norm(h, g2.shape, g2, b2), wqkv, bqkv)


def lora_mlp(x, a1, b1, a2, b2, gamma, wgu, wd):
    def adapted(t, w, a, b):
        return F.linear(t, w) + 2.0 * F.linear(F.linear(t, a), b)

    return x + adapted(swiglu(adapted(rms_norm(x, gamma), wgu, a1, b1)), wd, a2, b2)
