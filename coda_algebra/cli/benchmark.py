"""`bench`: time, error and peak memory of a target, beside its peers and the floor."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from coda_algebra import capture
from coda_algebra.cli import console, targets
from coda_algebra.cli.console import Result
from coda_algebra.cli.errors import InputError
from coda_algebra.cli.floor import floor
from coda_algebra.cli.settings import Settings
from coda_algebra.cli.targets import Target
from coda_algebra.runtime import gpu
from coda_algebra.runtime.timing import peak_gib, race
from coda_algebra.runtime.tuning import tuning

MAX_CPU_FLOPS = 10**11
_COPIES = 6  # of 16-bit weights: they and their gradients, and both again in float32
_SMALLER = "make it smaller with --tokens and --set"
_COMPILERS: dict[str, Callable[[Any], Any]] = {
    "eager": lambda function: function,
    "torch.compile": torch.compile,
    "coda-algebra": capture.compile,
}

Step = Callable[[], list[Tensor | None]]


def run(settings: Settings, peers: Sequence[str], rounds: int, tune: bool) -> Result:
    device = settings.device or ("cuda" if torch.cuda.is_available() else "cpu")
    on_gpu = torch.device(device).type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        raise InputError("--device cuda needs a GPU, and PyTorch finds none")
    if not settings.is_python:
        _require_memory(targets.load(settings, "meta"), device)
    placed = torch.cuda.device(device) if on_gpu else contextlib.nullcontext()
    tuned = tuning() if tune else contextlib.nullcontext()
    with placed, tuned, torch.set_grad_enabled(settings.training):
        torch.manual_seed(0)
        data = _measured(targets.load(settings, device), [*peers, "coda-algebra"], rounds, device)
    data["device"] = torch.cuda.get_device_name(device) if on_gpu else device
    return Result(_text(settings, data), data)


def _text(settings: Settings, data: dict[str, Any]) -> str:
    work = "forward + backward" if settings.training else "forward"
    title = f"{console.one_line(settings.target)}, {settings.dtype}, {work}, on {data['device']}"
    rows = [["", "ms", "over floor", "error", "peak GiB"]]
    formats = {"ms": ".3f", "over_floor": ".3f", "error": ".2e", "peak_gib": ".2f"}
    for name, row in data["rows"].items():
        cells = ["-" if row[key] is None else format(row[key], x) for key, x in formats.items()]
        rows.append([name, *cells])
    return "\n".join([title, console.table(rows), *data["notes"]])


def _require_memory(target: Target, device: str) -> None:
    needed = _COPIES * sum(x.nbytes for x in target.tensors)
    if torch.device(device).type == "cuda":
        available = torch.cuda.mem_get_info(device)[0]
    else:
        available = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > available:
        sizes = f"at least {needed / 2**30:.0f} GiB, and {device} has {available / 2**30:.0f}"
        raise InputError(f"the benchmark needs {sizes}; {_SMALLER}")


def _measured(target: Target, names: Sequence[str], rounds: int, device: str) -> dict[str, Any]:
    on_gpu, plan = torch.device(device).type == "cuda", targets.plan(target)
    flops = sum(step["flops"] for steps in plan.to_dict().values() for step in steps)
    if not on_gpu and flops > MAX_CPU_FLOPS:
        limit = f"without a GPU the limit is {MAX_CPU_FLOPS:.0e}"
        raise InputError(f"a step takes {flops:.1e} flops, and {limit}; {_SMALLER}")
    cotangents = [torch.randn_like(x) for x in _results(target)]
    steps = {
        name: _step(target._replace(function=_COMPILERS[name](target.function)), cotangents)
        for name in names
    }
    earlier = gpu.counts["launches"]
    errors, notes = _errors(steps, target, cotangents)
    launched = gpu.counts["launches"] - earlier
    if not launched:
        notes.append("no generated kernel ran: they need a Hopper GPU and 16-bit operands")
    peaks = {name: peak_gib(step) for name, step in steps.items() if on_gpu}
    console.progress("timing")
    bare = floor(plan, functools.partial(_results, target), device)
    times = race({"floor": bare, **steps}, rounds, on_gpu=on_gpu)
    rows = {
        name: {
            "ms": time,
            "over_floor": time / times["floor"] if flops else None,
            "error": errors.get(name),
            "peak_gib": peaks.get(name),
        }
        for name, time in times.items()
    }
    return {"rows": rows, "launches": launched, "notes": notes}


def _errors(
    steps: Mapping[str, Step], target: Target, cotangents: Sequence[Tensor]
) -> tuple[dict[str, float], list[str]]:
    """Run each step once, which compiles it. Return their errors, or a note on why not."""
    errors, notes = {}, []
    try:
        exact = _exact(target, cotangents)
    except RuntimeError as error:  # such as too little memory for the wider dtype
        exact = None
        notes.append(f"no errors, as the exact run failed: {str(error).splitlines()[0]}")
    for name, step in steps.items():
        console.progress(f"compiling and checking: {name}")
        found = _seeded(step)
        if exact is not None:
            errors[name] = _error(found, exact)
        del found  # so that two steps' gradients are never held at once
    return errors, notes


def _results(target: Target) -> list[Tensor]:
    """The float results, or the loss alone if the result has one."""
    result = target.function(*target.args, **target.kwargs)
    loss = getattr(result, "loss", None)
    leaves = pytree.tree_leaves(result) if loss is None else [loss]
    return [x for x in leaves if isinstance(x, Tensor) and x.is_floating_point()]


def _step(target: Target, cotangents: Sequence[Tensor]) -> Step:
    """One call. It returns the results, and then the gradients."""
    leaves = [x for x in target.tensors if x.requires_grad]

    def step() -> list[Tensor | None]:
        results = _results(target)
        live = [i for i, x in enumerate(results) if x.requires_grad and target.training]
        if not (live and leaves):
            return [*results]
        outputs, seeds = [results[i] for i in live], [cotangents[i] for i in live]
        return [*results, *torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)]

    return step


def _seeded(step: Step) -> list[Tensor | None]:
    torch.manual_seed(0)  # the same dropout masks
    return [None if x is None else x.detach() for x in step()]


def _exact(target: Target, cotangents: Sequence[Tensor]) -> list[Tensor | None]:
    """The step in eager PyTorch, in the next wider dtype."""
    console.progress("computing exact results")
    narrow = any(x.is_floating_point() and x.itemsize < 4 for x in target.tensors)
    dtype = torch.float32 if narrow else torch.float64
    wide = target._replace(function=copy.deepcopy(target.function)).to(None, dtype)
    return _seeded(_step(wide, cotangents))


def _error(found: Sequence[Tensor | None], exact: Sequence[Tensor | None]) -> float:
    """The largest relative error, in norm, of any result or gradient."""
    pairs = [(x, y) for x, y in zip(found, exact, strict=True) if y is not None and y.norm() > 0]
    errors = [1.0 if x is None else float((x - y).norm() / y.norm()) for x, y in pairs]
    return max((x if math.isfinite(x) else math.inf for x in errors), default=0.0)
