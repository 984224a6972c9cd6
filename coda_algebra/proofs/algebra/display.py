"""Polynomials in index notation, as plain text or LaTeX."""

from __future__ import annotations

from fractions import Fraction

from coda_algebra.ir import format_value
from coda_algebra.proofs.algebra.terms import Atom, Monomial, Poly, Rational, order

MAX_TERMS = 8
MAX_ATOMS = 150
_FREE, _BOUND = "ijlmn", "kuvab"


def show(poly: Poly, latex: bool = False) -> str:
    """Return a formula. Terms and subformulas past a readable number are shown as dots."""
    return _Printer(latex).poly(poly)


class _Printer:
    def __init__(self, latex: bool) -> None:
        self.latex, self.budget = latex, MAX_ATOMS
        self.bound: dict[Atom, str] = {}

    def either(self, text: str, latex: str) -> str:
        return latex if self.latex else text

    def name(self, name: object) -> str:
        escaped = str(name).replace("_", r"\_")
        return self.either(str(name), escaped if len(escaped) == 1 else rf"\mathit{{{escaped}}}")

    def poly(self, poly: Poly) -> str:
        terms = sorted(poly.terms.items(), key=lambda t: (t[1] < 0, not t[0], order(t[0])))
        text = ""
        for factors, coefficient in terms[:MAX_TERMS]:
            if coefficient < 0:
                text += " - " if text else "-"
            elif text:
                text += " + "
            text += self.term(factors, abs(Fraction(coefficient)))
        hidden = len(terms) - MAX_TERMS
        if hidden > 0:
            text += self.either(f" + ({hidden} more)", r" + \dots")
        return text or "0"

    def term(self, factors: Monomial, coefficient: Fraction) -> str:
        ordered = sorted(factors, key=lambda item: (item[0].depth, str(item[0].label), item[0].key))
        upper = [self.power(a, e) for a, e in ordered if e > 0 or a.kind == "exp"]
        lower = [self.power(a, -e) for a, e in ordered if e < 0 and a.kind != "exp"]
        if coefficient != 1 or not upper:
            upper.insert(0, format_value(coefficient))
        top, bottom = (self.either(" * ", r"\,").join(part) for part in (upper, lower))
        if not lower:
            return top
        divisor = f"({bottom})" if len(lower) > 1 else bottom
        return self.either(f"{top} / {divisor}", rf"\frac{{{top}}}{{{bottom}}}")

    def power(self, factor: Atom, exponent: Rational) -> str:
        self.budget -= 1
        if self.budget < 0 and factor.depth > 3:
            return self.either("...", r"\dots")
        if factor.kind == "exp":
            return self.call("exp", factor.args[0] * exponent)
        if exponent == Fraction(1, 2):
            inner = self.poly(factor.args[0]) if factor.kind == "base" else self.atom(factor)
            return self.either(f"sqrt({inner})", rf"\sqrt{{{inner}}}")
        text = self.atom(factor)
        shown = exponent if isinstance(exponent, int) else f"({exponent})"
        return (
            text if exponent == 1 else self.either(f"{text}^{shown}", f"{{{text}}}^{{{exponent}}}")
        )

    def group(self, text: str, brackets: str = "()") -> str:
        left, right = tuple(brackets)
        return self.either(f"{left}{text}{right}", rf"\left{left}{text}\right{right}")

    def call(self, name: str, *args: Poly) -> str:
        arguments = self.group(", ".join(map(self.poly, args)))
        return self.either(name, rf"\operatorname{{{name}}}") + arguments

    def atom(self, factor: Atom) -> str:
        label = factor.label
        match factor.kind:
            case "variable":
                return _letter(_FREE, label) if isinstance(label, int) else self.bound[factor]
            case "size":
                return self.name(label)
            case "constant":
                return self.either("pi", r"\pi")
            case "element":
                index = ", ".join(map(self.poly, factor.args))
                return self.name(label) + (
                    self.either(f"[{index}]", f"_{{{index}}}") if index else ""
                )
            case "base":
                return self.group(self.poly(factor.args[0]))
            case "above" | "zero":
                relation = ">" if factor.kind == "above" else self.either("==", "=")
                test = factor.args[0]
                limit = format_value(Fraction(-test.offset))
                return self.group(f"{self.poly(test.variable_part)} {relation} {limit}", "[]")
            case "sum" | "max":
                return self.binder(factor)
        return self.call(factor.kind, *factor.args)

    def binder(self, factor: Atom) -> str:
        outer = dict(self.bound)
        self.bound.update({v: _letter(_BOUND, len(outer) + i) for i, v in enumerate(factor.bound)})
        ranges = ", ".join(f"{self.bound[v]}<{self.poly(v.args[0])}" for v in factor.bound)
        body = self.poly(factor.args[0])
        self.bound = outer
        latex = rf"\left(\{factor.kind}_{{{ranges}}} {body}\right)"
        return self.either(f"{factor.kind}({ranges}: {body})", latex)


def _letter(letters: str, number: int) -> str:
    return letters[number % len(letters)] + "'" * (number // len(letters))
