"""A rule: a rewrite of one node, which is applied only once it is proved."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.proofs import Verdict
from coda_algebra.proofs.specs import parse_size
from coda_algebra.rules.instances import prove_statement
from coda_algebra.rules.matching import Bindings, by_rows, matches, pointwise
from coda_algebra.rules.reals import REAL


class Rewrite(NamedTuple):
    """What a rule made of a node."""

    rule: Rule
    result: Node


@dataclass(frozen=True, eq=False, kw_only=True)
class Rule:
    """What every rule has. The prover reads `statements`, which the rewrite itself produces."""

    name: str
    effect: str
    needs_range: bool = False
    """It stores values before they are normalised, which can overflow float16."""
    keeps_gradients: bool = True
    """Otherwise it may only be applied once the gradients are derived."""

    @property
    def statements(self) -> Sequence[tuple[Node, Node]]:
        """Left and right sides, at symbolic sizes."""
        raise NotImplementedError

    @functools.cached_property
    def verdict(self) -> Verdict:
        """The proof of all the statements."""
        # Two statements may use one name for variables of different shapes.
        verdicts = [prove_statement(*sides, self.keeps_gradients) for sides in self.statements]
        conditions = dict.fromkeys(x for verdict in verdicts for x in verdict.conditions)
        failed = next((verdict for verdict in verdicts if not verdict), None)
        return replace(verdicts[0], conditions=tuple(conditions)) if failed is None else failed

    def _if_proved(self, node: Node, result: Node | None) -> Rewrite | None:
        if result is None or result is node or not self.verdict:
            return None
        return Rewrite(self, result)

    def __str__(self) -> str:
        lines = [f"  {ir.formula(a)} = {ir.formula(b)}" for a, b in self.statements]
        if self.needs_range:
            lines.append("  not in float16, whose range is too small")
        return "\n".join([f"{self.name}: {self.effect}", *lines])


@dataclass(frozen=True, eq=False, kw_only=True)
class Identity(Rule):
    """`before == after`, two functions of the same variables. The left side is the pattern."""

    before: Callable[..., Node]
    after: Callable[..., Node]
    shapes: Mapping[str, str] | None = None
    """Each variable's rows and columns. Without them, the identity holds element by element."""
    forms: Sequence[str] = ()
    """If some variables are optional, the sets of them to try, in order."""

    @functools.cached_property
    def variables(self) -> dict[str, Node]:
        shapes = self.shapes or dict.fromkeys(inspect.signature(self.before).parameters, "M N")
        return {name: variable(name, shape) for name, shape in shapes.items()}

    @functools.cached_property
    def statements(self) -> Sequence[tuple[Node, Node]]:  # type: ignore[override]
        forms = [form.split() for form in self.forms] or [list(self.variables)]
        calls = [{name: self.variables[name] for name in form} for form in forms]
        return [(self.before(**call), self.after(**call)) for call in calls]

    def __call__(
        self, node: Node, when: Callable[..., Any] = lambda **_: True, **given: Node
    ) -> Rewrite | None:
        """Rewrite `node` by the first match for which `when(**variables)` holds."""
        for found in self._matches(node, given):
            if when(**found):
                return self._if_proved(node, self.after(**found))
        return None

    def _matches(self, node: Node, given: Mapping[str, Node]) -> Iterator[dict[str, Node]]:
        start: Bindings = {self.variables[name]: value for name, value in given.items()}
        for pattern, _ in self.statements:
            for found in matches(pattern, node, start, by_rows if self.shapes else pointwise):
                yield {name: found[x] for name, x in self.variables.items() if x in found}


@dataclass(frozen=True, eq=False, kw_only=True)
class Law(Rule):
    """A rewrite for a family of ops or of axes, such as "a slice commutes with any map".

    It is proved on what it makes of `cases`, and again at each use by `Plan.verify`.
    """

    rewrite: Callable[..., Node | None]
    cases: Callable[[], Sequence[Any]]
    """Nodes to rewrite, or tuples of a node and the further arguments of `rewrite`."""

    @functools.cached_property
    def statements(self) -> Sequence[tuple[Node, Node]]:  # type: ignore[override]
        pairs = []
        for case in self.cases():
            before, *arguments = case if isinstance(case, tuple) else (case,)
            if (after := self.rewrite(before, *arguments)) is None:
                raise ValueError(f"the rule {self.name!r} does not apply to one of its own cases")
            pairs.append((before, after))
        return pairs

    def __call__(self, node: Node, *arguments: Any) -> Rewrite | None:
        return self._if_proved(node, self.rewrite(node, *arguments))


def law(
    name: str, cases: Callable[[], Sequence[Any]], **flags: bool
) -> Callable[[Callable[..., Node | None]], Law]:
    """Make a law of a function. The first line of its docstring is the law's effect."""

    def declare(rewrite: Callable[..., Node | None]) -> Law:
        effect = (inspect.getdoc(rewrite) or name).splitlines()[0]
        effect = effect[0].lower() + effect[1:].rstrip(".")
        return Law(name=name, effect=effect, rewrite=rewrite, cases=cases, **flags)

    return declare


def variable(name: str, shape: str, dtype: torch.dtype = REAL) -> Node:
    """An input whose shape is written as in `"M 2*H"`."""
    return ir.input(name, map(parse_size, shape.split()), dtype)
