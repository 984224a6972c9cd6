"""Checking that a hand-written backward is the derivative of its forward."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from coda_algebra import ir
from coda_algebra.ir import Graph, Node, tracing
from coda_algebra.ir.aten import Unsupported
from coda_algebra.ir.sizes import UndecidedSize
from coda_algebra.ir.tracing.results import structure
from coda_algebra.proofs.claims import decide
from coda_algebra.proofs.equality import TIME_LIMIT
from coda_algebra.proofs.errors import ClaimError, at_users_line, explained
from coda_algebra.proofs.programs import Function
from coda_algebra.proofs.sampling import Sample, run_graph
from coda_algebra.proofs.specs import Domain, Signature, parse_inputs
from coda_algebra.proofs.verdict import Verdict


def verify_backward(
    function: type[torch.autograd.Function] | Callable[..., Any],
    inputs: Mapping[str, str],
    *,
    wrt: Sequence[str] | None = None,
    time_limit: float = TIME_LIMIT,
) -> Verdict:
    """Decide whether an `autograd.Function`'s backward is the derivative of its forward.

    `function` is the class, whose `apply` gets the inputs in order, or any function that calls
    it. `wrt` names the inputs to check, by default all the real ones; a gradient of None is zero.
    At ties and kinks the derivative is PyTorch's. A counterexample also holds the upstream
    gradients, as `grad_output` or `grad_output_0`, `grad_output_1`, ...
    """
    signature = parse_inputs(inputs)
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        function = function.apply
    forward = Function(function, signature.names)
    reals = [x.attrs[0] for x in signature.nodes if x.dtype.is_floating_point]
    wrt = reals if wrt is None else list(wrt)
    if not wrt or not set(wrt) <= set(reals):
        raise ClaimError(at_users_line(f"wrt must name some of the real inputs {reals}, got {wrt}"))
    try:
        outputs, differentiable = _outputs(forward, signature, wrt)
    except (Unsupported, UndecidedSize) as error:
        return Verdict("unknown", explained(error))
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise ClaimError(explained(error)) from error
    if not differentiable:
        raise ClaimError(at_users_line("the function has no output that takes a gradient"))
    names = [f"grad_output_{i}" if len(outputs) > 1 else "grad_output" for i in differentiable]
    upstream = [
        ir.input(name, outputs[i].shape, torch.float64)
        for name, i in zip(names, differentiable, strict=True)
    ]
    full = Signature(
        (*signature.nodes, *upstream), {**signature.domains, **dict.fromkeys(names, Domain())}
    )
    problem = _Problem(forward, wrt, differentiable)
    written = Function(problem.by_autograd, full.names)
    verdict = decide(full, _Derivative(problem, full), written, time_limit)
    key = ", ".join(f"output {i} is the gradient of {name}" for i, name in enumerate(wrt))
    note = f"`before` is the derivative of the forward and `after` is the backward; {key}"
    return replace(verdict, notes=(note, *verdict.notes))


def _with_gradients(forward: Function, wrt: Sequence[str], tensors: Sequence[Tensor]) -> Any:
    """Call the forward on copies, which it may overwrite. Return its outputs and the leaves."""
    given = dict(zip(forward.names, tensors, strict=False))
    leaves = {name: given[name].detach().requires_grad_() for name in wrt}
    copies = given | {name: leaf.clone() for name, leaf in leaves.items()}
    return tracing.returned(forward(*copies.values())), list(leaves.values())


def _outputs(
    forward: Function, signature: Signature, wrt: Sequence[str]
) -> tuple[Sequence[Node], list[int]]:
    """The forward's outputs, and the positions of those that take a gradient."""
    differentiable: list[int] = []

    def probe(*tensors: Tensor) -> Any:
        outputs, _ = _with_gradients(forward, wrt, tensors)
        differentiable[:] = [i for i, y in enumerate(outputs) if getattr(y, "requires_grad", False)]
        return outputs

    return Function(probe, signature.names).trace(signature).outputs, differentiable


@dataclass
class _Problem:
    forward: Function
    wrt: Sequence[str]
    differentiable: Sequence[int]

    def by_autograd(self, *tensors: Tensor) -> Sequence[Tensor]:
        """The gradients that the hand-written backward gives."""
        outputs, leaves = _with_gradients(self.forward, self.wrt, tensors)
        chosen = [outputs[i] for i in self.differentiable]
        upstream = [g.to(y.dtype) for g, y in zip(tensors[-len(chosen) :], chosen, strict=True)]
        grads = torch.autograd.grad(chosen, leaves, upstream, allow_unused=True)
        return [torch.zeros_like(x) if g is None else g for g, x in zip(grads, leaves, strict=True)]


@dataclass
class _Derivative:
    """The derivative of the traced forward, as one side of a claim."""

    problem: _Problem
    signature: Signature
    traces: dict[tuple[Node, ...], Graph] = field(default_factory=dict)

    def trace(self, signature: Signature) -> Graph:
        problem, count = self.problem, len(self.problem.differentiable)
        nodes, upstream = signature.nodes[:-count], signature.nodes[-count:]
        graph = problem.forward.trace(signature._replace(nodes=nodes))
        # A detach inside the forward does not change the function that it computes.
        plain: dict[Node, Node] = {}
        for node in ir.topological(graph.outputs):
            operands = [plain[x] for x in node.inputs]
            plain[node] = operands[0] if node.op == "detach" else ir.rebuild(node, operands)
        leaves = [nodes[signature.names.index(name)] for name in problem.wrt]
        grads = ir.gradients(
            [plain[graph.outputs[i]] for i in problem.differentiable], upstream, leaves
        )
        outputs = (g or ir.full(x.shape, 0, x.dtype) for g, x in zip(grads, leaves, strict=True))
        conduct = replace(graph.conduct, structure=structure([0] * len(leaves)))
        return replace(graph, inputs=signature.nodes, outputs=tuple(outputs), conduct=conduct)

    def run(self, sample: Sample) -> Sequence[Tensor]:
        shapes = ((name, sample.values[name]) for name in self.signature.names)
        fixed = tuple(ir.input(name, value.shape, value.dtype) for name, value in shapes)
        if fixed not in self.traces:
            self.traces[fixed] = self.trace(self.signature._replace(nodes=fixed))
        return run_graph(self.traces[fixed], sample)
