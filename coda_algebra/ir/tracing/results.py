"""What a function returned: its tensors, and the containers around them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_structure

from coda_algebra.ir.tracing.symbolic import SYMBOLIC

_LEAVES = (torch.Tensor, int, float, *SYMBOLIC)


def returned(result: Any) -> list[Any]:
    """The tensors and numbers that a function returned, flattened. Dicts go by sorted key."""
    if isinstance(result, Mapping):
        result = [result[key] for key in sorted(result, key=repr)]
    if isinstance(result, (tuple, list)) and result:
        return [leaf for part in result for leaf in returned(part)]
    leaves = tree_leaves(result)
    for leaf in leaves or [result]:
        if not isinstance(leaf, _LEAVES):
            raise TypeError(f"the function must return tensors, but returned {leaf!r}")
    return leaves


def structure(result: Any) -> str:
    """The containers of a result, as in `{'loss': _, 'stats': [_, _]}`. Tuples count as lists."""
    if isinstance(result, Mapping):
        keys = sorted(result, key=repr)
        return "{" + ", ".join(f"{k!r}: {structure(result[k])}" for k in keys) + "}"
    if isinstance(result, (tuple, list)):
        labels = [f"{field}=" for field in getattr(result, "_fields", ())] or [""] * len(result)
        return "[" + ", ".join(map(str.__add__, labels, map(structure, result))) + "]"
    return "_" if isinstance(result, _LEAVES) else str(tree_structure(result))
