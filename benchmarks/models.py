"""A training step of Hugging Face models. The floor is the model's bare GEMMs and attention.

Each contender has its own process, since Liger patches globally. They compile side by side from
empty caches, then use the GPU one at a time. New processes then start from the full caches.
"""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import defaultdict

import torch
import torch.nn.functional as F
from timing import bare_gemms, launching, race, randn

import coda_algebra as ca

BATCH, SEQ = 4, 2048
CONTENDERS = ["eager", "torch.compile", "Liger", "ours"]
COMPILERS = ["Dynamo alone", "torch.compile", "ours"]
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

    backend = {"torch.compile": "inductor", "Dynamo alone": "eager"}.get(contender)
    loss = torch.compile(loss, backend=backend) if backend else loss

    def step():
        loss(ids).backward()
        model.zero_grad()

    return step


def _first_step(step):
    start = time.time()
    step()
    torch.cuda.synchronize()
    return time.time() - start


def _cold(name, contender, all_warm, gpu):
    try:
        step = trainer(name, contender)
        with contextlib.nullcontext() if contender in COMPILERS else gpu:
            first = _first_step(step)
            torch.cuda.empty_cache()
    finally:
        all_warm.wait(timeout=600)
    with gpu:
        torch.cuda.reset_peak_memory_stats()
        launching(step) if contender == "ours" else step()
        peak = torch.cuda.max_memory_allocated() / 2**30
        times = race({"step": step, "floor": floor(*MODELS[name][1])}, rounds=5, budget_ms=400)
        torch.cuda.empty_cache()
    ratio = times["step"] / times["floor"]
    return {"ratio": ratio, "peak_gib": peak, "cold_s": first, "floors_ms": times["floor"]}


def _warm(name, contender, all_ready, gpu):
    step = trainer(name, contender)
    all_ready.wait(timeout=600)
    return {"warm_s": _first_step(step)}


def _job(work, name, contender, folder, results, *shared):
    caches = ("CODA_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    os.environ.update(dict.fromkeys(caches, folder))
    results.put((name, contender, work(name, contender, *shared)))


def _side_by_side(work, names, contenders, folder):
    spawn = multiprocessing.get_context("spawn")
    jobs = [(name, contender) for name in names for contender in contenders]
    results, shared = spawn.SimpleQueue(), (spawn.Barrier(len(jobs)), spawn.Lock())
    processes = [
        spawn.Process(target=_job, args=(work, *job, folder, results, *shared)) for job in jobs
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    while not results.empty():
        yield results.get()


def measure(caches=None):
    """Yield one row for each model."""
    rows = {name: defaultdict(dict, work=name) for name in MODELS}
    with contextlib.nullcontext(caches) if caches else tempfile.TemporaryDirectory() as folder:
        for phase in (_cold, MODELS, CONTENDERS), *((_warm, [name], COMPILERS) for name in MODELS):
            for name, contender, figures in _side_by_side(*phase, str(folder)):
                for key, figure in figures.items():
                    rows[name][key][contender] = figure
    for row in rows.values():
        yield {**row, "floor_ms": statistics.median(row["floors_ms"].values())}
