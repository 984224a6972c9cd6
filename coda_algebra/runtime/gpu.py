"""Runs a schedule on a Hopper GPU, by importing the module that lowering wrote for it."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from coda_algebra.lower import module as lowering
from coda_algebra.lower.device.build import build, cache_folder
from coda_algebra.lower.device.kernel import counts
from coda_algebra.runtime.reference import Executor

__all__ = ["counts", "executors", "imported", "is_hopper"]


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
        draft = path.with_suffix(f".{os.getpid()}.partial")
        draft.write_text(source, encoding="utf-8")
        draft.replace(path)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        build(module)
        sys.modules[name] = module
    return sys.modules[name]


def executors(schedule: lowering.Schedule) -> tuple[Executor, Executor | None]:
    """The schedule's forward and backward."""
    module, symbols = imported(lowering.source([schedule])), lowering.symbols(schedule)
    forward, backward = (getattr(module, name, None) for name in lowering.function_names(0, 1))
    return functools.partial(_run, forward, symbols), backward and functools.partial(
        _run, backward, symbols
    )


def _run(
    function: Any, symbols: Sequence[Any], tensors: Sequence[Tensor], sizes: Mapping[Any, int]
) -> Sequence[Tensor]:
    with torch.cuda._DeviceGuard(max(tensor.get_device() for tensor in tensors)):
        return function(*tensors, *[sizes[symbol] for symbol in symbols])  # type: ignore[no-any-return]
