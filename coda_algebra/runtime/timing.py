"""Time and memory. Contenders take turns, so that all meet the same clocks."""

from __future__ import annotations

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

Work = Callable[[], object]


def race(
    functions: Mapping[str, Work], rounds: int = 7, budget_ms: float = 60.0, on_gpu: bool = True
) -> dict[str, float]:
    """Median milliseconds per call of each function."""
    timed = _on_gpu if on_gpu else _on_cpu
    for function in functions.values():
        function()
    calls = {name: _calls(budget_ms, f, timed) for name, f in functions.items()}
    times = defaultdict(list)
    for name in _turns(list(functions), rounds):
        times[name].append(timed(functions[name], calls[name]))
    return {name: statistics.median(times[name]) for name in functions}


def _turns(names: Sequence[str], rounds: int) -> Iterator[str]:
    """Each name once a round. Next is the one that has least often followed the last.

    A GPU at its power limit runs faster just after light work, so the one before matters.
    """
    followed: dict[str, Counter[str]] = defaultdict(Counter)
    last = names[-1]
    for _ in range(rounds):
        waiting = list(names)
        while waiting:
            name = min(waiting, key=followed[last].__getitem__)
            waiting.remove(name)
            followed[last][name] += 1
            yield (last := name)


def sustained(function: Work, budget_ms: float) -> float:
    """Milliseconds per call on the GPU, over about `budget_ms`."""
    return _on_gpu(function, _calls(budget_ms, function, _on_gpu))


def _calls(budget_ms: float, function: Work, timed: Callable[[Work, int], float]) -> int:
    """A lone call waits for its own launches, so it only says how many to time together."""
    calls = 1
    for window_ms in budget_ms / 4, budget_ms:
        calls = max(1, int(window_ms / max(timed(function, calls), 0.01)))
    return calls


def _on_gpu(function: Work, calls: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(calls):
        function()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end) / calls)


def _on_cpu(function: Work, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return 1e3 * (time.perf_counter() - start) / calls


def peak_gib(step: Work) -> float:
    """The most GPU memory that `step` holds at once, above what was in use before it."""
    step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**30
