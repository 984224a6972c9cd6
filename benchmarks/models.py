"""A training step of Hugging Face models. The floor is the model's bare GEMMs and attention.

Each contender has its own process, since Liger patches globally, and its own empty caches.
They compile side by side, then use the GPU one at a time.
"""

import contextlib
import multiprocessing
import os
import tempfile
import time

import torch
import torch.nn.functional as F
from timing import bare_gemms, launching, race, randn

import coda_algebra as ca

BATCH, SEQ = 4, 2048
CONTENDERS = ["eager", "torch.compile", "Liger", "ours"]
_FIELDS = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
           "num_key_value_heads", "head_dim", "vocab_size"]  # fmt: skip
MODELS = {
    "Llama 3.2 1B": ("llama", (2048, 8192, 16, 32, 8, 64, 128256)),
    "Qwen3 0.6B": ("qwen3", (1024, 3072, 28, 16, 8, 128, 151936)),
}


def floor(h, f, layers, heads, kv_heads, head, vocabulary):
    def products(*shapes):
        tokens = BATCH * SEQ
        operands = [(randn(tokens, k), randn(n, k, std=0.02), randn(tokens, n)) for n, k in shapes]
        return bare_gemms(operands)

    block = products(((heads + 2 * kv_heads) * head, h), (h, heads * head), (2 * f, h), (h, f))
    last = products((vocabulary, h))
    qkv = [randn(BATCH, SEQ, n, head).transpose(1, 2) for n in (heads, kv_heads, kv_heads)]
    qkv = [x.requires_grad_() for x in qkv]

    def step():
        for _ in range(layers):
            block()
            out = F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)
            torch.autograd.grad(out, qkv, qkv[0])
        last()

    return step


def trainer(name, contender):
    import transformers as hf

    family, sizes = MODELS[name]
    fields = dict(zip(_FIELDS, sizes, strict=True))
    config = hf.AutoConfig.for_model(family, **fields, tie_word_embeddings=True, use_cache=False)
    if contender == "Liger":
        import liger_kernel.transformers as liger

        getattr(liger, f"apply_liger_kernel_to_{family}")()
    with torch.device("cuda"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        ids = torch.randint(config.vocab_size, (BATCH, SEQ))
    model = ca.compile(model) if contender == "ours" else model

    def loss(ids):
        return model(input_ids=ids, labels=ids).loss

    loss = torch.compile(loss) if contender == "torch.compile" else loss

    def step():
        loss(ids).backward()
        model.zero_grad()

    return step


def _measure(name, contender, all_warm, gpu, results):
    with tempfile.TemporaryDirectory() as folder:
        caches = ("CODA_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        os.environ.update(dict.fromkeys(caches, folder))
        try:
            step = trainer(name, contender)
            with contextlib.nullcontext() if contender in ("torch.compile", "ours") else gpu:
                start = time.time()
                step()
                torch.cuda.synchronize()
                first = time.time() - start
                torch.cuda.empty_cache()
        finally:
            all_warm.wait(timeout=600)
        with gpu:
            torch.cuda.reset_peak_memory_stats()
            launching(step) if contender == "ours" else step()
            peak = torch.cuda.max_memory_allocated() / 2**30
            times = race({"step": step, "floor": floor(*MODELS[name][1])}, rounds=5, budget_ms=400)
            torch.cuda.empty_cache()
        results.put((name, contender, times, peak, first))


def measure(contenders=CONTENDERS):
    """Yield one row for each model."""
    spawn = multiprocessing.get_context("spawn")
    jobs = [(name, contender) for name in MODELS for contender in contenders]
    shared = spawn.Barrier(len(jobs)), spawn.Lock(), spawn.SimpleQueue()
    processes = [spawn.Process(target=_measure, args=(*job, *shared)) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    rows = {name: {"work": name, "ratio": {}, "peak_gib": {}, "first_s": {}} for name in MODELS}
    while not shared[2].empty():
        name, contender, times, peak, first = shared[2].get()
        row = rows[name]
        row["floor_ms"], row["ratio"][contender] = times["floor"], times["step"] / times["floor"]
        row["peak_gib"][contender], row["first_s"][contender] = peak, first
    yield from rows.values()
