"""Spare a cross-entropy the pass that turns its logits into their gradient.

The head's epilogue shifts the logits by an estimate of their maximum, and stores exponentials.
Once their sum is known, one element of each row is replaced, and the division by the sum moves
past the gradient's GEMMs.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import Guard, guarded, is_row_statistic, running_max
from coda_algebra.planner.dependence import descendants, since_last_gemms, wide_values
from coda_algebra.planner.derivation import Derivation, Note
from coda_algebra.rules import Rewrite, Rule, row_scale, softmax
from coda_algebra.rules.matching import width

_SAMPLE = 64  # the estimate comes from this many columns of the head
_HEADROOM = 30  # added to the sample's maximum, so that the true one may be 80 above it
_FEWEST_COLUMNS = 16 * _SAMPLE


def lacks(program: Derivation, heads: Sequence[Node]) -> list[str]:
    """What the heads would need for an estimate, whatever the loss does with their logits."""
    if len(heads) != 1:
        return ["logits that are a single product"]
    (head,), missing = heads, []
    operand, note = head.inputs[0], program.notes[head]
    if note.dtype != torch.bfloat16:
        missing.append("a head in bfloat16")
    if operand.shape[1] < _SAMPLE or head.shape[1] < _FEWEST_COLUMNS:
        missing.append(f"at least {_SAMPLE} features and {_FEWEST_COLUMNS} classes")
    # The weight's gradient rounds a scaled operand. That must replace a rounding of the user's.
    if not ir.is_elementwise(operand.op) and row_scale.ROW_SCALE not in note.rules:
        missing.append("the norm before the head in the same compiled function")
    return missing


def with_estimate(program: Derivation, head: Node) -> Derivation | None:
    """The forward with its head's log-sum-exp shifted by an estimate, if it has one that can be."""
    wide = wide_values([head], program.nodes)
    sums = [x for x in program.nodes if running_max(x) and x.inputs[0] in wide]
    if len(sums) != 1:
        return None
    top = running_max(sums[0])
    assert top is not None
    (logits,) = top.inputs
    if logits.shape != head.shape or (sample := _sampled(logits, head)) is None:
        return None
    # Lowered by more than any rounding error, since the guard only sees estimates that are too low.
    highest = ir.max(sample[logits], 1)
    guard = Guard(logits, highest - ir.abs(highest) / 1024 + _HEADROOM)

    def rewrite(node: Node, rebuilt: Node) -> Rewrite | None:
        return softmax.ESTIMATED_SHIFT(rebuilt, x=logits, m=top, c=guard.node)

    shifted = program.sweep(rewrite)
    if guard.node not in shifted.users:
        return None
    shifted.notes.add(sample[head], Note(dtype=torch.bfloat16))
    shifted.notes.add(guard.estimate, Note(name="estimate"))
    shifted.notes.add(guard.node, Note(name="shift"))
    return shifted


def _sampled(logits: Node, head: Node) -> dict[Node, Node] | None:
    """The first columns of each value from the head to the logits, if only maps lie between."""
    left, right = head.inputs
    sample = {head: left @ ir.slice(right, 1, 0, _SAMPLE)}
    for node in ir.topological([logits], stop={head}):
        if node is head or sample.keys().isdisjoint(node.inputs):
            continue
        others = [x for x in node.inputs if x not in sample and width(x) != 1]
        if not ir.is_elementwise(node.op) or any(x.op != "reshape" for x in others):
            return None
        cut = sample | {x: ir.slice(x, 1, 0, _SAMPLE) for x in others}
        sample[node] = ir.rebuild(node, [cut.get(x, x) for x in node.inputs])
    return sample


def without_gradient_pass(joint: Derivation) -> Derivation | None:
    """Rewrite the gradients of a forward that has an estimate. None, if a pass would remain."""
    ((shift, guard),) = guards(joint).items()
    users = {user for part in guard.parts for user in joint.users[part]}
    if users - {shift, *guard.parts}:
        return None  # the maximum itself is wanted too
    total = ir.sum(ir.exp(guard.values - shift), 1)
    products = (x for x in since_last_gemms(guard.values) if x.op == "matmul")
    head = max(products, key=width)  # another may give each row its temperature

    def factored(node: Node, rebuilt: Node) -> Rewrite | None:
        """Only a whole product is offered, so that the rule sees all of its factors."""
        whole = not any(user and user.op == "mul" for user in joint.users[node])
        wanted = whole and node is rebuilt and node.shape == head.shape
        return softmax.scale_of_gradient(node, total, head) if wanted else None

    program = _with_exact_labels(joint.sweep(factored))
    matrices = patched(program)
    program = program.sweep(lambda _, rebuilt: row_scale.past_gemms(rebuilt, matrices))
    if len(matrices) != 1 or _count_products(program) != _count_products(joint):
        return None
    if _tiles_after_sums(program, shift, head.shape) != matrices:
        return None
    (matrix,) = matrices
    _, element, exponentials = matrix.inputs
    for node, name in {matrix: "dexps", element: "at_label", exponentials: "exps"}.items():
        program.notes[node] = program.notes[node]._replace(name=name, dtype=torch.bfloat16)
    return program


def _count_products(program: Derivation) -> int:
    return sum(node.op == "matmul" for node in program.nodes)


def _tiles_after_sums(program: Derivation, shift: Node, shape: ir.Shape) -> set[Node]:
    """The values of a shape that wait for a sum of shifted logits. Each would need a pass."""
    sums = [x for x in descendants([shift], program.nodes) if is_row_statistic(x) and x.op == "sum"]
    return {x for x in descendants(sums, program.nodes) if x.shape == shape}


def _with_exact_labels(program: Derivation) -> Derivation:
    """Let the row scale undo the rounding of the label's element, and merge it with the rest."""
    made = _made_by(program, softmax.scale_of_gradient)

    def rewrite(node: Node, rebuilt: Node) -> Rewrite | None:
        if node in made and node.op == "where" and node.inputs[1].rank and node.inputs[2].rank:
            return softmax.exact_label(rebuilt)
        if node.op != "mul" or node not in made or node is rebuilt:
            return None
        narrow = any(width(x) == 1 for x in node.inputs)
        rule = row_scale.MERGE_SCALES if narrow else row_scale.SCALE_OF_PRODUCT
        return rule(rebuilt, lambda r, x, **_: width(r) == 1 and width(x) != 1)

    return program.sweep(rewrite)


def _made_by(program: Derivation, *rules: Rule) -> list[Node]:
    return [x for x in program.nodes if any(rule in program.notes[x].rules for rule in rules)]


def guards(program: Derivation) -> dict[Node, Guard]:
    """The guards that `with_estimate` made."""
    made = _made_by(program, softmax.ESTIMATED_SHIFT)
    return {node: guard for node in made if (guard := guarded(node))}


def patched(program: Derivation) -> set[Node]:
    """The selections between a label's element and the stored exponentials."""
    made = _made_by(program, softmax.exact_label)
    return {node for node in made if node.op == "where" and node.inputs[1].op == "detach"}


def rescaled(program: Derivation) -> set[Node]:
    """The head's operand times the gradient's row scale."""
    made = _made_by(program, row_scale.SCALE_TO_THE_LEFT, row_scale.SCALE_TO_THE_RIGHT)
    return {node for node in made if node.op == "mul" and width(node) != 1}
