"""Host code for a generated kernel: the buffers that it fills, and its launch."""

from __future__ import annotations

import torch

from coda_algebra.ir.steps import summed_by_sequence, viewed
from coda_algebra.lower import spelling
from coda_algebra.lower.chunking import ROWS
from coda_algebra.lower.declarations import Declaration
from coda_algebra.lower.device.operands import STRIP
from coda_algebra.lower.flat import width
from coda_algebra.lower.flattening import Matrix, count
from coda_algebra.lower.scope import Scope, empty
from coda_algebra.lower.segments import Target

_MANY_HEADS = 256  # with more columns than this to a result, one block would sum them too slowly


def write_launch(scope: Scope, kernel: Declaration, name: str) -> None:
    buffers = {
        key: scope.matrix(key) if isinstance(key, Matrix) else _buffer(scope, kernel, key)
        for key in kernel.buffers
    }
    shape = kernel.scratch
    scratch = [empty(str(shape[0]), shape[1], torch.float32)] if shape else []
    numbers = [spelling.number(node, scope.size) for node in kernel.numbers]
    numbers += [scope.turn.first_row] * (kernel.chunk is not None)

    def call(*more: str) -> None:
        arguments = [scope.size(kernel.body.rows), *buffers.values(), *scratch, *numbers, *more]
        scope.code.add(f"{name}({', '.join(arguments)})")

    targets = [key for key in buffers if isinstance(key, Target)]
    if guard := next((target for target in targets if target.how == "guard"), None):
        call("0")
        buffers[guard.source] = buffers[guard]
        scope.code.add("# This returns at once, unless an estimate was too low.")
        call("1")
    else:
        call()
    for node, total in kernel.body.totals.items():
        scope.partials[node] = buffers[kernel.reduction(total)[0]]
    for target in (target for target in targets if target.how == "columns"):
        scope.partials[target.node] = partials = buffers[target]
        columns = count(target.node.shape[1:])
        if width(target.value) != columns:
            shrunk = ".sum(0)" * (width(target.value) > _MANY_HEADS * columns)
            scope.code.add(f"{partials} = {partials}{shrunk}.view(-1, {columns})")


def _buffer(scope: Scope, kernel: Declaration, target: Target) -> str:
    """Write the statement that provides a target's memory, and return its variable."""
    node, turn = target.node, scope.turn
    height = node.shape[0] if target.how == "tile" else kernel.body.rows  # a joint's tiles differ
    rows, columns = scope.size(height), width(target.value)
    if target.low:
        return scope.values[node]
    if kernel.adds(target):
        total, first = turn.sums.pop(node), empty(rows, columns, node.dtype, boxed=True)
        scope.code.add(f"{total} = {first} if {total} is None else {total}")
        scope.matrices[node] = total, (kernel.body.rows, columns)
        return total
    name = scope.names.fresh(kernel.buffers[target])
    if target in kernel.parts:
        parts = kernel.parts[target] * (2 if target.how == "sumexp" else 1)
        return scope.code.assign(name, f"dense({parts}, {rows}, torch.float32, device)")
    if target.how == "flag":
        return scope.code.assign(name, empty("1", 1, torch.int32) + ".zero_()")
    if target.how == "columns":  # rows that a loop skips must add nothing
        more = f" + {scope.size(node.shape[0])}" if summed_by_sequence(node) else ""
        partials = empty(f"({rows} + {STRIP - 1}) // {STRIP}{more}", columns, torch.float32)
        return scope.code.assign(name, partials + ".zero_()" * turn.skips_rows)
    if target.how in ("guard", "cell"):
        scope.matrices[node] = name, (kernel.body.rows, target.source.columns)
        copy = "" if _is_spare(scope, kernel, target.source) else ".clone()"
        return scope.code.assign(name, scope.matrix(target.source) + copy)
    fresh = empty(rows, columns, node.dtype, boxed=target.how == "tile" or height != 1)
    fresh += ".zero_()" * (turn.skips_rows and kernel.body.rows != ROWS and target.how == "tile")
    scope.matrices[node] = name, (height, columns)
    place = turn.places.pop(node, "") or _reusable(scope, kernel, target)
    return scope.code.assign(name, place or fresh)


def _readers(scope: Scope, kernel: Declaration, matrix: Matrix) -> int:
    """How many of the kernel's buffers show the matrix's memory."""
    read = (key for key in kernel.buffers if isinstance(key, Matrix))
    return sum(viewed(key.node, scope.stored) is matrix.node for key in read)


def _is_spare(scope: Scope, kernel: Declaration, matrix: Matrix, readers: int = 0) -> bool:
    """Whether it is a temporary that no later step reads, and this one only through `readers`."""
    temporary = matrix.node in scope.spent and matrix.node in scope.matrices
    return temporary and _readers(scope, kernel, matrix) == readers


def _reusable(scope: Scope, kernel: Declaration, target: Target) -> str | None:
    """A temporary that the target can overwrite."""
    if target.how != "tile" or kernel.body.domain != "rows":
        return None
    for matrix in kernel.buffers:
        if not isinstance(matrix, Matrix) or not _is_spare(scope, kernel, matrix, readers=1):
            continue
        variable, shape = scope.matrices[matrix.node]
        if kernel.overwrites(target, matrix) and shape == (kernel.body.rows, width(target.value)):
            scope.spent.remove(matrix.node)
            return variable
    return None
