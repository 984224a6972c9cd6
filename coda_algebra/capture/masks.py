"""Drop an attention mask that is causal or hides nothing.

Traced model code cannot look at a mask's values, so it spells causality out as a dense mask. Here
each mask is examined once per call, or once per size if nothing but sizes goes into it.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from coda_algebra.capture.fragments import Fragment
from coda_algebra.capture.program import Program
from coda_algebra.capture.values import example

type Mask = Tensor | bool | None
"""A mask as PyTorch takes it, or True for the causal one."""

_EXAMINATION = Fragment(reason="it examines a mask")
_examined = WeakIdKeyDictionary()


def _can_read(mask: Tensor) -> bool:
    return not mask.is_meta and not (mask.is_cuda and torch.cuda.is_current_stream_capturing())


def _examine(mask: Tensor) -> bool | None:
    """Return None for a mask that hides nothing, True for the causal one, and else False."""
    causal = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril_()
    is_open, is_causal = torch.stack([mask.all(), (mask == causal).all()]).tolist()
    return None if is_open else is_causal


def simplified_mask(mask: Tensor) -> Mask:
    """Examine a mask once, even if it enters many graphs, as it does under checkpointing."""
    if not _can_read(mask):
        return mask
    # An inference tensor counts no writes, so it is examined every time.
    version = object() if mask.is_inference() else mask._version
    if mask not in _examined or _examined[mask][0] != version:
        _examined[mask] = version, _examine(mask)
    verdict = _examined[mask][1]
    return mask if verdict is False else verdict


def _remembering(build: Callable[..., Tensor]) -> Callable[..., Mask]:
    """Wrap a function from sizes to a mask, so that it runs again only if the mask is needed."""
    verdicts: dict[tuple[int, ...], Mask] = {}

    def mask_for_sizes(*sizes: int) -> Mask:
        if sizes in verdicts:
            return build(*sizes) if verdicts[sizes] is False else verdicts[sizes]
        dense = build(*sizes)
        mask = simplified_mask(dense)
        if _can_read(dense):
            verdicts[sizes] = False if mask is dense else mask
        return mask

    return mask_for_sizes


def simplify(program: Program, mask: fx.Node) -> fx.Node:
    """Return a node whose value is the simplified mask."""
    recipe = _recipe(mask, program)
    first_use = min(mask.users)
    with program.graph.inserting_before(first_use):
        if recipe is None:
            node = program.graph.call_function(simplified_mask, (mask,))
        else:
            build, sizes = recipe
            node = program.graph.call_function(_remembering(build), sizes)
    return program.add(node, mask, example(mask), _EXAMINATION)


def _recipe(mask: fx.Node, program: Program) -> tuple[fx.GraphModule, tuple[fx.Node, ...]] | None:
    """Return a function of sizes alone that builds the mask, if any does, and its arguments."""
    needed, stack = set(), [mask]
    while stack:
        node = stack.pop()
        if node not in needed:
            needed.add(node)
            stack += node.all_input_nodes
    sizes = tuple(node for node in program.symbols.nodes.values() if node in needed)
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in sizes}
    for node in sorted(needed.difference(sizes)):
        fragment = program.fragments.get(node)
        if fragment is None or fragment.has_effects or program.is_changed(node):
            return None
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[mask])
    return fx.GraphModule({}, graph), sizes
