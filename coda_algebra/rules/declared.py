"""Users' own rules: two PyTorch functions, proved equal when they are declared."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from coda_algebra import ir, proofs
from coda_algebra.ir import Node
from coda_algebra.proofs import Domain, Verdict, signs
from coda_algebra.proofs.definedness import infer_signs
from coda_algebra.rules.instances import prove_statement
from coda_algebra.rules.kinds import Rewrite, Rule
from coda_algebra.rules.matching import exactly, matches, sizes_of
from coda_algebra.rules.reals import without_casts

_DECLARED: list[Declared] = []


class RuleError(ValueError):
    """A rule that was refused. `verdict` says why, and holds any counterexample."""

    def __init__(self, problem: str, verdict: Verdict) -> None:
        super().__init__(f"{problem}\n{verdict}")
        self.verdict = verdict


@dataclass(frozen=True, eq=False, kw_only=True)
class Declared(Rule):
    """A user's rule. It is in force until `withdraw`, or until the end of a `with` block."""

    before: Node
    after: Node
    domains: Mapping[str, Domain]

    @property
    def statements(self) -> Sequence[tuple[Node, Node]]:
        return [(self.before, self.after)]

    @functools.cached_property
    def verdict(self) -> Verdict:
        return prove_statement(self.before, self.after, True, self.domains)

    def __call__(self, node: Node) -> Rewrite | None:
        """Rewrite a node of the left side's form, if its operands evidently fit their specs."""
        pattern = self.before
        while pattern.op == "reshape" and node.op != "reshape" and pattern.inputs[0].inputs:
            pattern = pattern.inputs[0]  # a reduction that dropped its axis, which rows keep
        for found in matches(pattern, node, {}, exactly):
            values = {x: value for x, value in found.items() if isinstance(x, Node)}
            if all(self._fits(self.domains[x.attrs[0]], value) for x, value in values.items()):
                after, *variables = ir.resized([self.after, *values], sizes_of(found))
                operands = dict(zip(variables, values.values(), strict=True))
                (result,) = ir.substitute([after], operands)
                return self._if_proved(node, ir.reshape(result, node.shape))
        return None

    @staticmethod
    def _fits(domain: Domain, value: Node) -> bool:
        if domain.sign == signs.ANY or not value.dtype.is_floating_point:
            return True
        return infer_signs(ir.topological([value]), {})[value] <= domain.sign

    def withdraw(self) -> None:
        """Plans made from now on do not use the rule."""
        if self in _DECLARED:
            _DECLARED.remove(self)

    def __enter__(self) -> Declared:
        return self

    def __exit__(self, *error: object) -> None:
        self.withdraw()


def declared_rules() -> tuple[Declared, ...]:
    """The users' rules that are in force."""
    return tuple(_DECLARED)


def rule(
    before: Callable[..., Any],
    after: Callable[..., Any],
    inputs: Mapping[str, str],
    *,
    name: str | None = None,
) -> Declared:
    """Declare that the planner may replace `before` by `after` wherever that lowers the cost.

    The arguments are those of `verify`. Write both sides for matrices with a row for each token.
    Raises RuleError unless the two are proved equal, and `after` is defined wherever `before` is.
    """
    name = name or getattr(after, "__name__", "").replace("<lambda>", "") or "declared rule"
    verdict = proofs.verify(before, after, inputs)
    if not verdict:
        raise RuleError(f"the rule {name!r} is refused", verdict)
    if extra := set(verdict.conditions) - set(proofs.verify(before, before, inputs).conditions):
        advice = 'a spec such as "M 1; positive" may rule that out'
        raise RuleError(f"the rule {name!r} needs {', '.join(sorted(extra))}; {advice}", verdict)
    outputs = [proofs.trace(side, inputs).outputs for side in (before, after)]
    if len(outputs[0]) != 1:
        raise RuleError(f"the rule {name!r} has {len(outputs[0])} results, and needs one", verdict)
    left, right = (without_casts(side)[side[0]] for side in outputs)
    used = [{x for x in ir.topological([side]) if x.op == "input"} for side in (left, right)]
    if left.op == "input" or not used[1] <= used[0]:
        raise RuleError(f"the left side of {name!r} does not determine its right side", verdict)
    domains = proofs.parse_inputs(inputs).domains
    declared = Declared(
        name=name, effect="a user's rule", before=left, after=right, domains=domains
    )
    if not declared.verdict:
        raise RuleError(f"the rule {name!r} may change a gradient", declared.verdict)
    _DECLARED.append(declared)
    return declared
