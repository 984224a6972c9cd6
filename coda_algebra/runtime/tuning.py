"""Optional tuning: time the cost model's best few tilings for each GEMM, and keep the fastest."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import hashlib
import json
import statistics
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import click
import torch
from torch import Tensor

from coda_algebra.ir.steps import Step
from coda_algebra.lower import module as lowering
from coda_algebra.lower.device.build import cache_folder, toolchain, write_whole
from coda_algebra.lower.device.kernel import Kernel
from coda_algebra.planner import Schedule
from coda_algebra.runtime import gpu
from coda_algebra.runtime.recording import StandIn, with_kernels
from coda_algebra.runtime.timing import race, sustained

MAX_CANDIDATES = 32
_ROUNDS, _WINDOW_MS = 3, 80.0
_MARGIN, _STEP_MARGIN = 0.98, 0.99  # a smaller gain, for a kernel and for a step, is noise
_TOLERANCE = 0.02  # tilings differ only in the order of sums, which moves a few roundings

candidates = contextvars.ContextVar("tilings to try for each GEMM", default=0)


@contextlib.contextmanager
def tuning(tilings: int = 8) -> Iterator[None]:
    """Tune each region that runs inside, on its inputs, trying so many `tilings` for each GEMM.

    The regions keep the result afterwards. It is cached on disk for their sizes and this GPU.
    """
    if type(tilings) is not int or not 2 <= tilings <= MAX_CANDIDATES:
        raise ValueError(f"tuning tries 2 to {MAX_CANDIDATES} tilings, but got {tilings!r}")
    token = candidates.set(tilings)
    try:
        yield
    finally:
        candidates.reset(token)


def fastest(
    schedule: Schedule,
    tensors: Sequence[Tensor],
    sizes: list[int],
    device: torch.device,
    count: int,
) -> dict[Step, int]:
    """For each GEMM, the place of its fastest tiling in the cost model's list."""
    steps = {x.name: x.step for x in lowering.declared(schedule) if x.tilings > 1}
    if not steps:
        return {}
    card = torch.cuda.get_device_name(device)
    key = repr((_sources(schedule, count), sizes, card, toolchain()))
    path = cache_folder() / f"tuned_{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    if not path.exists():
        with torch.cuda.device(device), torch._C._DisableAutocast():
            times = _measure(schedule, tensors, sizes, count)
            best = {name: _best(times[name]) for name in steps}
            pays = _pays(schedule, tensors, sizes, {steps[name]: best[name] for name in steps})
        write_whole(path, json.dumps(best if pays else {}).encode())
    ranks = json.loads(path.read_text(encoding="utf-8"))
    return {steps[name]: rank for name, rank in ranks.items()}


def _sources(schedule: Schedule, count: int) -> list[str]:
    """The k-th module has each GEMM's k-th tiling. Partials tie a kernel to its readers."""
    kernels = lowering.declared(schedule)
    return [
        lowering.source([schedule], {x.step: min(k, x.tilings - 1) for x in kernels})
        for k in range(min(count, max(x.tilings for x in kernels)))
    ]


def _best(times: dict[int, float]) -> int:
    rank = min(times, key=times.__getitem__)
    return rank if times[rank] < _MARGIN * times[0] else 0


def _pays(
    schedule: Schedule, tensors: Sequence[Tensor], sizes: list[int], ranks: dict[Step, int]
) -> bool:
    """Whole steps have the last word: a kernel that draws more power slows the ones after it."""
    modules = {
        name: gpu.imported(lowering.source([schedule], chosen))
        for name, chosen in (("default", {}), ("tuned", ranks))
    }
    run = _runner(schedule, tensors, sizes)
    if not any(ranks.values()) or not _agree(*map(run, modules.values())):
        return False
    times = race({name: functools.partial(run, x) for name, x in modules.items()}, 10, 100)
    return times["tuned"] < _STEP_MARGIN * times["default"]


def _measure(
    schedule: Schedule, tensors: Sequence[Tensor], sizes: list[int], count: int
) -> dict[str, dict[int, float]]:
    """The milliseconds of each GEMM at each of its first tilings that gives right numbers."""
    kernels = [x for x in lowering.declared(schedule) if x.tilings > 1]
    modules = list(map(gpu.imported, _sources(schedule, count)))
    run = _runner(schedule, tensors, sizes)
    times: dict[str, dict[int, list[float]]] = {x.name: defaultdict(list) for x in kernels}
    label = f"coda_algebra: tuning {len(kernels)} GEMMs"
    with click.progressbar(
        length=len(modules) * (1 + _ROUNDS), label=label, file=sys.stderr
    ) as bar:
        expected, trusted = run(modules[0]), []
        for rank, module in enumerate(modules):
            if not rank or _agree(run(module), expected):
                trusted.append(rank)
            else:
                message = f"coda_algebra: tuning skips {module.__file__}, whose results differ"
                warnings.warn(message, stacklevel=1)
            bar.update(1)
        del expected
        for rank in trusted * _ROUNDS:
            waiting = {x.name: times[x.name][rank] for x in kernels if rank < x.tilings}
            run(modules[rank], functools.partial(_timed, waiting))
            bar.update(1)
    return {name: {k: statistics.median(x) for k, x in own.items()} for name, own in times.items()}


def _runner(
    schedule: Schedule, tensors: Sequence[Tensor], sizes: list[int]
) -> Callable[..., list[Tensor]]:
    """A function from a module to the region's results, and gradients for fixed cotangents."""
    count, cotangents = len(schedule.region.graph.outputs), dict[int, Tensor]()

    def run(module: ModuleType, stand_in: StandIn = lambda name, kernel: kernel) -> list[Tensor]:
        (forward, call), *rest = gpu.entries(module)
        given = call(with_kernels(forward, stand_in), list(tensors), sizes)
        results, given = given[:count], given[count:]
        for i in (i for i in schedule.seeded if i not in cotangents):
            generator = torch.Generator(results[i].device).manual_seed(i)
            cotangents[i] = torch.empty_like(results[i]).normal_(generator=generator)
        for backward, call in rest:
            given += cotangents.values()
            results += call(with_kernels(backward, stand_in), given, sizes)
        return results

    return run


def _agree(got: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    for pair in zip(got, expected, strict=True):
        x, y = (tensor.float().nan_to_num(0, 0, 0) for tensor in pair)
        if (x - y).norm() > _TOLERANCE * y.norm():
            return False
    return True


def _timed(waiting: dict[str, list[float]], name: str, kernel: Kernel) -> Callable[..., None]:
    """Repeat a kernel's first launch for a while, as the clock depends on the power drawn."""

    def launch(rows: int, *arguments: Any) -> None:
        integers, matrices = kernel.integers(rows, arguments)
        once = functools.partial(kernel.launch, integers, matrices[0].get_device())
        if name in waiting:
            waiting.pop(name).append(sustained(once, _WINDOW_MS))
        else:
            once()

    return launch
