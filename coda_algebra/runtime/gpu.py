"""Runs a schedule on a Hopper GPU, by importing the module that lowering wrote for it."""

from __future__ import annotations

import ast
import functools
import hashlib
import importlib.util
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from coda_algebra.ir.steps import Step
from coda_algebra.lower import module as lowering
from coda_algebra.lower.device.build import build, cache_folder, write_whole
from coda_algebra.lower.device.kernel import counts
from coda_algebra.planner import Schedule
from coda_algebra.runtime.recording import Entry
from coda_algebra.runtime.reference import Executor
from coda_algebra.runtime.replay import Replayed, replayed

__all__ = ["counts", "entries", "executors", "imported", "is_hopper"]

_FOR_THE_COMPILER = ("cutlass", "coda_algebra.lower.device.values")


def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def imported(source: str) -> ModuleType:
    """Import generated source, and start compiling its kernels. CuTeDSL needs it in a file."""
    if not all(map(importlib.util.find_spec, ("cutlass", "quack"))):
        raise ModuleNotFoundError(
            "coda-algebra needs its `gpu` extra to run on this GPU. "
            "In its source folder, run: pip install '.[gpu]'"
        )
    name = f"coda_{hashlib.sha256(source.encode()).hexdigest()[:32]}"
    if name not in sys.modules:
        path = cache_folder() / f"{name}.py"
        write_whole(path, source.encode())
        module = ModuleType(name)
        module.__file__ = str(path)
        exec(compile(_for_the_host(source), path, "exec"), vars(module))
        build(module)
        sys.modules[name] = module
    return sys.modules[name]


def _for_the_host(source: str) -> ast.Module:
    """Only the compiler's process calls a kernel's functions, so only it imports what they need."""
    tree = ast.parse(source)
    tree.body = [x for x in tree.body if getattr(x, "module", None) not in _FOR_THE_COMPILER]
    for function in (x for x in tree.body if isinstance(x, ast.FunctionDef)):
        function.decorator_list.clear()
    return tree


def entries(module: Any) -> list[Entry]:
    """A module's forward, and its backward if it has one."""
    forward, backward = lowering.function_names(0, 1)
    found = [Entry(getattr(module, forward), lambda f, tensors, sizes: f(*tensors, *sizes))]
    if hasattr(module, backward):
        found.append(Entry(getattr(module, backward), lambda f, tensors, sizes: f(tensors, *sizes)))
    return found


def executors(
    schedule: Schedule, device: torch.device, ranks: Mapping[Step, int] | None = None
) -> list[Executor]:
    """The schedule's forward, and its backward if it has one."""
    module = imported(lowering.source([schedule], ranks))
    index = torch.cuda._get_device_index(device, optional=True)
    return [functools.partial(_run, x) for x in replayed(entries(module), schedule, index)]


def _run(work: Replayed, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    previous = torch.cuda._exchange_device(work.device)
    try:
        return work.run(tensors, sizes)
    finally:
        if previous != work.device:
            torch.cuda._maybe_exchange_device(previous)
