"""Train a small Llama on real text with eager PyTorch, torch.compile and coda_algebra.

All three start from the same weights and see the same batches: the words of the help topics that
ship with Python. Weights are float32 under bf16 autocast, or bf16 themselves. A fourth run in
float32 shows how far rounding alone moves the curve. Writes a JSON file and a picture.

    python benchmarks/loss_curve.py FOLDER [--weights bfloat16]
"""

from __future__ import annotations

import argparse
import copy
import functools
import json
import multiprocessing
import re
import statistics
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers as hf

import coda_algebra as ca
from coda_algebra.runtime.gpu import counts

BATCH, SEQUENCE, WARMUP = 16, 256, 20
PROCESSES = 8  # so small a model waits for Python, not for the GPU
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CONFIG = hf.LlamaConfig(
    vocab_size=2048, hidden_size=256, intermediate_size=768, num_hidden_layers=2,
    num_attention_heads=4, num_key_value_heads=2, use_cache=False,
)  # fmt: skip
FLOAT32 = "eager, float32"
CONTENDERS: dict[str, Callable[[Any], Any]] = {
    "eager": lambda model: model,
    "torch.compile": torch.compile,
    "coda_algebra": ca.compile,
}


def batches(steps: int, device: str) -> torch.Tensor:
    words = re.findall(r"\w+|\S", "\n".join(topics[name] for name in sorted(topics)))
    common = Counter(words).most_common(CONFIG.vocab_size - 1)
    numbers = {word: i for i, (word, _) in enumerate(common, 1)}
    text = torch.tensor([numbers.get(word, 0) for word in words])
    starts = torch.randint(len(text) - SEQUENCE, (steps, BATCH, 1))
    return text[starts + torch.arange(SEQUENCE)].to(device)


def train(model: Any, data: torch.Tensor, autocast: bool) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / WARMUP, total_iters=WARMUP)
    losses = []
    for ids in data:
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=autocast):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def distances(losses: dict[str, list[float]], origin: str = "eager") -> dict[str, list[float]]:
    return {
        name: [abs(a - b) for a, b in zip(curve, losses[origin], strict=True)]
        for name, curve in losses.items()
        if name != origin
    }


def mean_distances(runs: list[dict[str, list[float]]], origin: str) -> dict[str, list[float]]:
    gaps = [distances(losses, origin) for losses in runs]
    return {name: [round(statistics.fmean(gap[name]), 6) for gap in gaps] for name in gaps[0]}


@functools.cache
def contenders(weights: str) -> dict[str, Any]:
    model, exact = (
        hf.AutoModelForCausalLM.from_config(copy.copy(CONFIG), dtype=dtype).to(DEVICE).train()
        for dtype in (weights, "float32")
    )
    return {name: wrap(model) for name, wrap in CONTENDERS.items()} | {FLOAT32: exact}


def curves(weights: str, steps: int, seed: int) -> dict[str, list[float]]:
    wrapped = contenders(weights)
    torch.manual_seed(seed)
    start, data = hf.AutoModelForCausalLM.from_config(CONFIG).state_dict(), batches(steps, DEVICE)
    losses = {}
    for name, contender in wrapped.items():
        wrapped["eager"].load_state_dict(start)
        wrapped[FLOAT32].load_state_dict(wrapped["eager"].state_dict())
        losses[name] = train(contender, data, autocast=weights == "float32" and name != FLOAT32)
    assert DEVICE == "cpu" or counts["launches"], "no generated kernel was launched"
    return losses


def measure(weights: str, steps: int, seeds: int) -> dict[str, Any]:
    with multiprocessing.get_context("spawn").Pool(min(seeds, PROCESSES)) as pool:
        runs = pool.map(functools.partial(curves, weights, steps), range(seeds), chunksize=1)
    summary = {
        "device": torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU",
        "torch": torch.__version__,
        "mean distance from eager, by seed": mean_distances(runs, "eager"),
        "mean distance from float32, by seed": mean_distances(runs, FLOAT32),
    }
    print(json.dumps(summary))
    return summary | {"losses": runs[0]}


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    gaps = distances(results["losses"])
    for i, (name, curve) in enumerate(results["losses"].items()):
        left.plot(curve, f"C{i}", label=name, linewidth=3.5 - i)
        if name in gaps:
            right.plot(gaps[name], f"C{i}", label=name, linewidth=1)
    left.set(xlabel="optimizer step", ylabel="loss (nats per word)")
    right.set(xlabel="optimizer step", ylabel="distance from eager's loss")
    left.legend()
    right.legend()
    figure.suptitle(f"A 2-layer Llama on Python's help topics ({results['device']})")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--weights", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=32, help="the picture shows the first")
    parser.add_argument("--redraw", action="store_true", help="only draw the folder's JSON again")
    options = parser.parse_args()
    record = options.folder / f"loss_curve_{options.weights}.json"
    if not options.redraw:
        options.folder.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(measure(options.weights, options.steps, options.seeds)))
    draw(json.loads(record.read_text()), record.with_suffix(".png"))


if __name__ == "__main__":
    main()
