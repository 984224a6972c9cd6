"""Planning a deep model from a few of its layers, since tracing takes time for each.

If the layers repeat with some period, the model is planned with two periods and with three. The
parts that the third adds are then repeated. Where any of that does not fit, all layers are traced.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from coda_algebra.report import Plan
from coda_algebra.report.entries import Part

Parts = tuple[Part, ...]
_FEW_PERIODS = 6  # up to here, tracing all is as quick as tracing two and then three


def extrapolated(model: Any, count: int, plan: Callable[[], Plan]) -> Plan:
    """What `plan()` gives, for a model with a list of `count` layers."""
    modules = model.modules() if count else ()
    stacks = [x for x in modules if isinstance(x, nn.ModuleList) and len(x) == count]
    if len(stacks) != 1:
        return plan()
    stack, layers = stacks[0], list(stacks[0])
    period = _period(layers, model.config)
    periods, rest = divmod(count, period)
    if periods <= _FEW_PERIODS:
        return plan()

    def shortened(leading: int, trailing: int) -> Parts:
        del stack[:]
        stack.extend(layers[: leading * period] + layers[-(trailing * period + rest) :])
        try:
            return plan().parts
        finally:
            del stack[:]
            stack.extend(layers)

    # Late layers must agree with early ones, in case a layer's code depends on its number.
    parts = _extended(shortened(0, 2), shortened(2, 1), periods - 2)
    return plan() if parts is None else Plan(parts)


def _period(layers: list[nn.Module], config: Any) -> int:
    """After how many layers they repeat, in their structure and in the config's lists."""
    count = len(layers)
    lists = [x for x in vars(config).values() if isinstance(x, list) and len(x) == count]
    kinds = [(_structure(layer), [x[i] for x in lists]) for i, layer in enumerate(layers)]
    return next(p for p in range(1, count + 1) if kinds[p:] == kinds[:-p])


def _extended(short: Parts, long: Parts, times: int) -> Parts | None:
    """If `long` is `short` with one stretch doubled, `short` with it `times` more often."""
    added = len(long) - len(short)
    differences = (i for i, (a, b) in enumerate(zip(short, long, strict=False)) if a != b)
    at = next(differences, len(short))
    stretch, before = long[at : at + added], long[max(at - added, 0) : at]
    if added < 1 or stretch != before or long[at + added :] != short[at:]:
        return None
    return short[:at] + stretch * times + short[at:]


def _structure(layer: nn.Module) -> list[Any]:
    """All that tells one layer from another, but for its number and its weights' values."""
    plain = bool | int | float | str | tuple | None
    return [
        (
            type(module),
            [(x.shape, x.dtype, x.requires_grad) for x in module.parameters(recurse=False)],
            {k: v for k, v in vars(module).items() if isinstance(v, plain) and k != "layer_idx"},
        )
        for module in layer.modules()
    ]
