"""Each case builds its contenders: a name for each, and a function that runs one step."""

import functools

import blocks
import torch
import torch.nn.functional as F
from blocks import EPS, HEAD, SEQ
from hand_schedule import CONFIGS, HandCoda
from timing import bare_gemms, launching, new, on_one_thread, randn, replayed, training, weight
from torch.utils.checkpoint import checkpoint
from variants import SIZES, VARIANTS

import coda_algebra as ca
from coda_algebra.runtime.function import bind

SEARCHED = 8
PATTERNS = {
    "GEMM, residual, RMSNorm, GEMM": "residual_norm",
    "GEMM, SwiGLU, GEMM": "mlp",
    "GEMM, RoPE": "projection_with_rope",
    "GEMM, cross-entropy": "cross_entropy",
}


def gain(width, dtype=torch.bfloat16):
    return 1 + randn(width, std=0.1, dtype=dtype)


def tables(tokens):
    """RoPE's positions, frequencies, cosines and sines."""
    frequency = 1e4 ** (-torch.arange(HEAD // 2, device="cuda").double() / (HEAD // 2))
    position = (torch.arange(tokens, device="cuda") % SEQ).float()
    angle = (position[:, None] * frequency)[:, None]
    return position, frequency, angle.cos().float(), angle.sin().float()


def layer_inputs(m, h, f, dtype=torch.bfloat16):
    weights = [weight(n, k, dtype) for n, k in [(h, h), (2 * f, h), (h, f), (3 * h, h)]]
    leaves = [randn(m, h), randn(m, h, dtype=dtype), *weights, gain(h, dtype), gain(h, dtype)]
    return leaves, [t.bfloat16() for t in tables(m)[2:]]


def products(tokens, weights, gated=()):
    """The floor's operands. They look like activations, since power draw depends on the values."""
    found = []
    for w in weights:
        x = randn(tokens, w.shape[1])
        x = F.silu(x) * torch.randn_like(x) if any(w is g for g in gated) else x
        found.append((x, w.bfloat16(), randn(tokens, w.shape[0])))
    return found


def liger_layer(a, x, wo, wg, wu, wd, wq, wk, wv, g1, g2, cos, sin):
    from liger_kernel import ops

    def heads(t):
        return t.view(-1, SEQ, t.shape[-1] // HEAD, HEAD).transpose(1, 2)

    n, h = ops.LigerFusedAddRMSNormFunction.apply(F.linear(a, wo), x, g1, EPS)
    s = ops.LigerSiLUMulFunction.apply(F.linear(n, wg), F.linear(n, wu))
    n, h = ops.LigerFusedAddRMSNormFunction.apply(F.linear(s, wd), h, g2, EPS)
    q, k = ops.LigerRopeFunction.apply(heads(F.linear(n, wq)), heads(F.linear(n, wk)), cos, sin)
    return h, q, k, F.linear(n, wv)


def compilers(function, step):
    """torch.compile and ours. `step` turns a compiled function into one step."""
    ours = launching(step(ca.compile(function)))
    return {"torch.compile": step(torch.compile(function, dynamic=False)), "ours": ours}


def layer(m, h, f, wrap=lambda step: step, configs=CONFIGS):
    leaves, low = layer_inputs(m, h, f)
    a, x, wo, wgu, wd, wqkv, g1, g2 = leaves
    dh, dqkv = randn(m, h), randn(m, 3 * h)
    cotangents = [dh, *(t.contiguous() for t in dqkv.chunk(3, -1))]
    by_head = [t.view(-1, SEQ, h // HEAD, HEAD).transpose(1, 2).clone() for t in cotangents[1:3]]
    hand = HandCoda(leaves, *tables(m), configs)
    steps = {
        "floor": bare_gemms(products(m, (wo, wgu, wd, wqkv), [wd])),
        "eager": training(blocks.layer, leaves, low, cotangents),
        "Liger": training(
            liger_layer,
            [a, x, wo, *wgu.chunk(2), wd, *wqkv.chunk(3), g1, g2],
            [torch.cat((t, t), -1)[None, :SEQ, 0] for t in low],
            [dh.clone(), *by_head, cotangents[3]],
        ),
        "hand schedule": lambda: hand.step(dh, dqkv),
        **compilers(blocks.layer, lambda fast: training(fast, leaves, low, cotangents)),
    }
    return {name: wrap(step) for name, step in steps.items()}


def warm_hand_schedule(config):
    leaves, _ = layer_inputs(512, 768, 1536)
    HandCoda(leaves, *tables(512), [config]).step(randn(512, 768), randn(512, 3 * 768))


def liger_head(x, gamma, w, labels):
    from liger_kernel.transformers import functional as liger

    return liger.liger_fused_linear_cross_entropy(liger.liger_rms_norm(x, gamma, EPS), w, labels)


def quack_head(x, gamma, w, labels):
    from quack.linear_cross_entropy import chunked_linear_cross_entropy
    from quack.rmsnorm import rmsnorm

    chunk = 2048 if x.shape[1] == 4096 else 4096  # QuACK 0.6.5 raises where chunk == hidden
    return chunked_linear_cross_entropy(rmsnorm(x, gamma, eps=EPS), w, labels, chunk, tuned=False)


def head(m, h, v, peers=True, ignored=0.0):
    leaves = [randn(m, h), new(h).fill_(1), randn(v, h, std=0.02)]
    x, _, w = leaves
    labels = torch.randint(v, (m,), device="cuda")
    labels[torch.rand(m, device="cuda") < ignored] = -100
    step = functools.partial(training, leaves=leaves, others=[labels])
    steps = {"floor": bare_gemms([(x, w, ((x @ w.T).softmax(-1) / m).bfloat16())])}
    if peers:
        steps |= {"eager": step(blocks.head), "Liger": step(liger_head), "QuACK": step(quack_head)}
    return steps | compilers(blocks.head, step)


def against_compile(function, leaves, others, floor, wrap=lambda step: step):
    """A block with random cotangents, against torch.compile alone."""
    with torch.no_grad():
        outputs = wrap(lambda: function(*leaves, *others))()
    cotangents = torch.utils._pytree.tree_map(torch.randn_like, outputs)
    steps = compilers(function, lambda fast: wrap(training(fast, leaves, others, cotangents)))
    return {"floor": floor} | steps


def plain_layer(m, h, f, function=blocks.layer):
    leaves, low = layer_inputs(m, h, f)
    return against_compile(function, leaves, low, bare_gemms(products(m, leaves[2:6], [leaves[4]])))


def checkpointed(*arguments):
    return checkpoint(blocks.layer, *arguments, use_reentrant=False)


def autocast(m, h, f):
    leaves, low = layer_inputs(m, h, f, torch.float32)
    floor = bare_gemms(products(m, leaves[2:6], [leaves[4]]))
    return against_compile(torch.autocast("cuda", torch.bfloat16)(blocks.layer), leaves, low, floor)


def forward_only(m, h, f):
    leaves, low = layer_inputs(m, h, f)
    operands = products(m, leaves[2:6], [leaves[4]])
    steps = compilers(blocks.layer, lambda fast: lambda: fast(*leaves, *low))
    return {"floor": lambda: [x @ w.T for x, w, _ in operands]} | steps


def gpt2_layer(m, h):
    wo, w1, w2, wqkv = weights = [weight(*s) for s in [(h, h), (4 * h, h), (h, 4 * h), (3 * h, h)]]
    bo, b1, c1, c2, b2, bqkv = (randn(n * h, std=0.1) for n in (1, 1, 4, 1, 1, 3))
    leaves = [
        randn(m, h),
        randn(m, h),
        wo,
        bo,
        gain(h),
        b1,
        w1,
        c1,
        w2,
        c2,
        gain(h),
        b2,
        wqkv,
        bqkv,
    ]
    return against_compile(blocks.gpt2_layer, leaves, [], bare_gemms(products(m, weights)))


def lora(m, h, f, rank=16):
    wgu, wd = weight(2 * f, h), weight(h, f)
    leaves = [randn(m, h), *(weight(*s) for s in [(rank, h), (2 * f, rank), (rank, f), (h, rank)])]
    operands = products(m, [wgu, wd], [wd])

    def floor():
        return [(x @ w.T, d @ w) for x, w, d in operands]

    return against_compile(blocks.lora_mlp, leaves, [gain(h), wgu, wd], floor)


def pattern(name, part="both", m=16384, h=4096, f=11008):
    """One of the paper's single patterns. Its backward kernels leave the weights' gradients out."""
    x = randn(m, h)
    leaves, others = {
        "residual_norm": lambda: ([x, randn(m, h), weight(h, h), gain(h), weight(h, h)], []),
        "mlp": lambda: ([x, weight(2 * f, h), weight(h, f)], []),
        "projection_with_rope": lambda: ([x, weight(h, h)], [t.bfloat16() for t in tables(m)[2:]]),
        "cross_entropy": lambda: (
            [x, weight(32768, h)],
            [torch.randint(32768, (m,), device="cuda")],
        ),
    }[name]()
    function, weights = getattr(blocks, name), [w for w in leaves if w.ndim == 2 and len(w) != m]
    operands = products(m, weights)
    if part == "both":
        return against_compile(function, leaves, others, bare_gemms(operands))
    if part == "forward":
        steps = compilers(function, lambda fast: lambda: fast(*leaves, *others))
        return {"floor": lambda: [x @ w.T for x, w, _ in operands]} | steps
    trained = [t.requires_grad_() for t in leaves if not any(t is w for w in weights)]

    def backward(fast):
        outputs = fast(*leaves, *others)
        cotangents = torch.utils._pytree.tree_map(torch.randn_like, outputs)
        return lambda: torch.autograd.grad(outputs, trained, cotangents, retain_graph=True)

    with torch._functorch.config.patch(donated_buffer=False):  # or its graph cannot be retained
        steps = compilers(function, backward)
        steps["torch.compile"]()
    return {"floor": lambda: [d @ w for _, w, d in operands]} | steps


def variant(function, specs):
    makers = {
        "x": randn,
        "t": randn,
        "w": weight,
        "g": lambda *shape: 1 + randn(shape, std=0.1),
        "l": lambda *shape: torch.randint(SIZES["V"], shape, device="cuda"),
    }
    made = [(kind, makers[kind](*shape)) for kind, shape in specs]
    leaves, others = ([x for kind, x in made if kind in kinds] for kinds in ("xwg", "tl"))
    weights = [x for kind, x in made if kind == "w"]
    floor = bare_gemms(products(SIZES["B"] * SIZES["S"], weights))
    return against_compile(function, leaves, others, floor)


def searched(case):
    """A case with the cost model's tilings, and with the fastest that a search finds."""
    default = case()
    bind.cache_clear()  # or both would share the tuned kernels
    with ca.tuning(SEARCHED):
        tuned = case()["ours"]
    return {"floor": default["floor"], "ours": default["ours"], "ours, tuned": tuned}


def _case(builder, *arguments, **options):
    return functools.partial(builder, *arguments, **options)


SUITES = {
    "layer": {
        "Layer, hidden 2048": _case(layer, 16384, 2048, 5632),
        "Layer, hidden 4096": _case(layer, 16384, 4096, 11008),
        "Layer, hidden 8192": _case(layer, 16384, 8192, 22016),
        "Small layer, from Python": _case(layer, 4096, 1024, 3072),
        "Small layer, on one thread": _case(layer, 4096, 1024, 3072, on_one_thread),
        "Small layer, CUDA graph": _case(layer, 4096, 1024, 3072, replayed),
    },
    "head": {
        "Head, vocabulary 32,768": _case(head, 16384, 2048, 32768),
        "Head, vocabulary 128,256": _case(head, 16384, 4096, 128256),
    },
    "patterns": {
        f"{title}: {part}": _case(pattern, name, part)
        for title, name in PATTERNS.items()
        for part in ("forward", "backward", "both")
        if (name, part) != ("cross_entropy", "backward")  # ours runs inside its forward
    },
    "others": {
        "Layer 2560, 9,001 tokens": _case(plain_layer, 9001, 2560, 6912),
        "Layer 2560, 512 tokens": _case(plain_layer, 512, 2560, 6912),
        "Layer 2560, 163,840 tokens": _case(plain_layer, 163840, 2560, 6912),
        "Layer 2560, forward only": _case(forward_only, 8192, 2560, 6912),
        "Layer 2560, float32 weights under autocast": _case(autocast, 8192, 2560, 6912),
        "Layer 2560, checkpointed": _case(plain_layer, 8192, 2560, 6912, checkpointed),
        "LoRA MLP 2560, rank 16": _case(lora, 8192, 2560, 6912),
        "GPT-2 layer, 8,192 tokens": _case(gpt2_layer, 8192, 768),
        "GPT-2 head, 8,192 tokens": _case(head, 8192, 768, 50257, peers=False),
        "Head 2048, half the labels ignored": _case(head, 16384, 2048, 32768, False, 0.5),
    },
    "variants": {title: _case(variant, *block) for title, block in VARIANTS.items()},
    "tuning": {
        "Layer 2560, 9,001 tokens": _case(searched, _case(plain_layer, 9001, 2560, 6912)),
        "Layer 1536, 16,384 tokens": _case(searched, _case(plain_layer, 16384, 1536, 8960)),
        "GPT-2 layer 1280, 16,384 tokens": _case(searched, _case(gpt2_layer, 16384, 1280)),
    },
}
