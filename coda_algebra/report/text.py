"""A plan as data and as text."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from coda_algebra import ir, lower
from coda_algebra.ir import Node
from coda_algebra.ir.steps import Loop, Step, viewed
from coda_algebra.planner import costs
from coda_algebra.planner.costs import Cost
from coda_algebra.planner.region import Schedule, Unfused
from coda_algebra.report import formulas

Entry = dict[str, Any]
_WIDTH = 120


class Entries(NamedTuple):
    forward: list[Entry]
    backward: list[Entry]


def entries(part: Schedule | Unfused) -> Entries:
    """One JSON-ready entry for each step."""
    if isinstance(part, Unfused):
        # An op's backward reads what its forward read and wrote, and has two products for each.
        return Entries([_outside(part, 1)], [_outside(part, 2)] * part.has_backward)
    names = formulas.stored_names(part)
    return Entries(
        *(
            [_entry(step, loop, part, names) for step, loop in costs.steps_with_loops(pass_)]
            for pass_ in (part.forward, part.backward)
        )
    )


def _figures(fused: Cost, unfused: Cost) -> Entry:
    return {
        "bytes": fused.bytes,
        "flops": fused.flops,
        "seconds": fused.seconds,
        "unfused_bytes": unfused.bytes,
        "unfused_seconds": unfused.seconds,
    }


def _outside(op: Unfused, times: int) -> Entry:
    cost = costs.kernel(op.bytes * times, op.flops * times)
    what = {"kind": "torch", "ops": [op.name], "reason": op.reason, "origin": op.origin}
    return what | _figures(cost, cost)


def _entry(step: Step, loop: Loop | None, schedule: Schedule, names: Mapping[Node, str]) -> Entry:
    sizes, products = schedule.region.example_sizes, [x for x in step.body if x.op == "matmul"]
    lines = (schedule.origins.get(node) for node in (*step.outputs, *reversed(step.body)))
    cost = costs.fused_cost(step, sizes, loop)
    entry: Entry = {
        "kind": step.kind,
        "ops": formulas.operations(step),
        "outputs": [names.get(node, "") for node in step.outputs],
        "formulas": formulas.formulas(step, names, schedule.names),
        "primitives": formulas.primitives(step) if step.kind != "torch" else [],
        "rules": list(step.rules),
        "origin": next(filter(None, lines), ""),
        **_figures(cost, cost if step.kind == "merge" else costs.unfused_cost(step, sizes)),
    }
    if step.kind == "gemm":
        shapes = ((*x.shape, x.inputs[0].shape[1]) for x in products)
        entry["products"] = [[ir.size_value(size, sizes) for size in shape] for shape in shapes]
    if step.reason:
        entry["reason"] = step.reason
    if loop:
        entry["loop_rows"] = loop.rows
    if step.kind != "torch" and (refusal := lower.refusal(step)):
        entry["unfused_on_gpu"] = refusal
    return entry


def describe(parts: Sequence[Schedule | Unfused], brief: bool) -> str:
    """Each distinct region once, then what is left to PyTorch, then the totals."""
    counts = Counter(parts)
    rows = {part: entries(part) for part in counts}
    schedules = [part for part in counts if isinstance(part, Schedule)]
    main = max(schedules, key=lambda x: (counts[x], len(rows[x].forward)), default=None)
    lines = []
    for number, schedule in enumerate(schedules, 1):
        lines.append(heading(number, schedule, counts[schedule]))
        for name, steps in rows[schedule]._asdict().items():
            lines += _summary(name, steps) if brief and schedule is not main else _pass(name, steps)
    outside = Counter((x.name, x.origin, x.reason) for x in parts if isinstance(x, Unfused))
    lines += ["left to PyTorch"] * bool(outside)
    for (name, origin, reason), times in outside.items():
        lines += _wrapped(f"{name}{_times(times)}{_at(origin)}: {reason}", 2)
    everything = [row for part in parts for steps in rows[part] for row in steps]
    refusals = Counter(row["unfused_on_gpu"] for row in everything if "unfused_on_gpu" in row)
    lines += [f"on a GPU, {n} of these steps run unfused: {why}" for why, n in refusals.items()]
    for i, name in enumerate(Entries._fields):
        if steps := [row for part in parts for row in rows[part][i]]:
            lines.append(f"{name} in all: {census(steps)}; {comparison(steps)}")
    lines += ["plan.describe() shows every region's formulas"] * brief
    return "\n".join(line.replace("\n", " ") for line in lines) or "nothing to run"


def heading(number: int, schedule: Schedule, times: int) -> str:
    sizes = schedule.region.example_sizes
    text = f"region {number}{_times(times)}" + "".join(f", {k} = {v}" for k, v in sizes.items())
    made = [x for x in schedule.saved if viewed(x).op != "input"]
    saved = sum(costs.elements(x, sizes) * x.dtype.itemsize for x in made)
    return text + (f", saves {_bytes(saved)} beside its inputs" if schedule.backward else "")


def _pass(name: str, steps: Sequence[Entry]) -> Iterator[str]:
    yield from [f"  {name}"] * bool(steps)
    for number, row in enumerate(steps, 1):
        loop = f", {row['loop_rows']} rows at a time" if "loop_rows" in row else ""
        head = f"  {number:3}. {row['kind']:5} {comparison([row])}{loop}"
        if row["ops"] == ["matmul"] and len(row["formulas"]) == 1:
            yield f"{head}: {row['formulas'][0]}"
            continue
        yield head + "".join(f"; {', '.join(row[key])}" for key in ["primitives"] if row[key])
        yield from _packed(row["formulas"], 13)
        if row["rules"]:
            yield from _wrapped(f"by {', '.join(row['rules'])}", 13)
        yield from _why(row, 13)


def _summary(name: str, steps: Sequence[Entry]) -> Iterator[str]:
    yield from [f"  {name}: {census(steps)}; {comparison(steps)}"] if steps else []
    for row in steps:
        yield from _why(row, 4) if row["kind"] == "torch" else []


def _why(row: Entry, indent: int) -> list[str]:
    return (
        _wrapped(f"not fused{_at(row['origin'])}: {row['reason']}", indent)
        if "reason" in row
        else []
    )


def _packed(formulas_: Sequence[str], indent: int) -> Iterator[str]:
    """Short formulas share a line."""
    line = ""
    for formula in formulas_:
        if line and indent + len(line) + len(formula) + 3 > _WIDTH:
            yield " " * indent + line
            line = ""
        line += ";  " * bool(line) + formula
    yield " " * indent + line


def _wrapped(text: str, indent: int) -> list[str]:
    margins = {"initial_indent": " " * indent, "subsequent_indent": " " * (indent + 2)}
    return textwrap.wrap(text, _WIDTH, break_long_words=False, break_on_hyphens=False, **margins)  # type: ignore[arg-type]


def census(steps: Sequence[Entry]) -> str:
    counts = Counter(row["kind"] for row in steps)
    return ", ".join(f"{counts[k]} {k}" for k in ("gemm", "rows", "merge", "torch") if counts[k])


def comparison(steps: Sequence[Entry]) -> str:
    def total(prefix: str) -> str:
        moved, seconds = (sum(row[prefix + key] for row in steps) for key in ("bytes", "seconds"))
        return (
            f"{_bytes(moved)}, {seconds:.3g} s"
            if seconds >= 0.9995
            else f"{_bytes(moved)}, {seconds * 1e3:.3g} ms"
        )

    fused, unfused = total(""), total("unfused_")
    return fused if fused == unfused else f"{fused} (unfused {unfused})"


def _bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5 or unit == "GB":
            break
        count /= 1000
    return f"{count:.3g} {unit}" if count < 999.5 else f"{count:.0f} {unit}"


def _times(count: int) -> str:
    return f" ({count} times)" if count > 1 else ""


def _at(origin: str) -> str:
    return f" at {origin}" if origin else ""
