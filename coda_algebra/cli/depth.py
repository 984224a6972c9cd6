"""Planning a deep model from a few of its layers, since tracing takes time for each.

If the layers repeat with some period, the model is planned with two periods and with three. The
parts that the third adds are then repeated. Where any of that does not fit, all layers are traced.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from coda_algebra.report import Plan


def extrapolated(model: Any, count: int, plan: Callable[[], Plan]) -> Plan:
    """What `plan()` gives, for a model with a list of `count` layers."""
    modules = model.modules() if count else ()
    stacks = [x for x in modules if isinstance(x, nn.ModuleList) and len(x) == count]
    if len(stacks) != 1:
        return plan()
    stack, layers = stacks[0], list(stacks[0])
    by_layer = [x for x in vars(model.config).values() if isinstance(x, list) and len(x) == count]
    kinds = [(_structure(layer), [x[i] for x in by_layer]) for i, layer in enumerate(layers)]
    period = next(p for p in range(1, count + 1) if kinds[p:] == kinds[:-p])
    periods, rest = divmod(count, period)
    if periods <= 6:
        return plan()

    def shortened(leading: int, trailing: int) -> tuple[Any, ...]:
        del stack[:]
        stack.extend(layers[: leading * period] + layers[-(trailing * period + rest) :])
        try:
            return plan().parts
        finally:
            del stack[:]
            stack.extend(layers)

    # Late layers must agree with early ones, in case a layer's code depends on its number.
    short, long = shortened(0, 2), shortened(2, 1)
    added = len(long) - len(short)
    at = next((i for i, (a, b) in enumerate(zip(short, long, strict=False)) if a != b), len(short))
    repeat = long[at : at + added]
    if added < 1 or long[at + added :] != short[at:] or long[max(at - added, 0) : at] != repeat:
        return plan()
    return Plan(short[:at] + repeat * (periods - 2) + short[at:])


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
