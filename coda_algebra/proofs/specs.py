"""Input specs, such as "M 2*H", "M; positive" and "M; index V or -100"."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from coda_algebra import ir
from coda_algebra.ir import Node, Size
from coda_algebra.ir.sizes import replaced
from coda_algebra.proofs import signs
from coda_algebra.proofs.errors import ClaimError, at_users_line

IGNORE_INDEX = -100

_SIGNS = {"": signs.ANY, "positive": signs.POSITIVE, "nonnegative": signs.NONNEGATIVE}
_FACTOR = re.compile(r"[A-Za-z_]\w*|0*[1-9]\d*")
_INDEX = re.compile(r"index\s+(.+?)(\s+or\s+-100)?")


class Domain(NamedTuple):
    """The values that an input's elements may take."""

    sign: signs.Sign = signs.ANY
    limit: Size | None = None
    """An index lies in `range(limit)`."""
    ignorable: bool = False
    """An index may also be -100."""

    def resized(self, sizes: Mapping[Any, Size]) -> Domain:
        return self._replace(limit=replaced(self.limit, sizes))


class Signature(NamedTuple):
    """The inputs of a claim: their nodes, and their domains by name."""

    nodes: tuple[Node, ...]
    domains: Mapping[str, Domain]

    @property
    def names(self) -> list[str]:
        return [node.attrs[0] for node in self.nodes]

    @staticmethod
    def of(nodes: Iterable[Node], domains: Mapping[str, Domain]) -> Signature:
        """The inputs among the nodes."""
        return Signature(tuple(node for node in nodes if node.op == "input"), domains)

    def domain(self, name: str) -> Domain:
        """An input that has no domain may hold anything."""
        return self.domains.get(name, Domain())

    def resized(self, sizes: Mapping[Any, Size]) -> Signature:
        domains = {name: domain.resized(sizes) for name, domain in self.domains.items()}
        return Signature(ir.resized(self.nodes, sizes), domains)


def parse_size(text: str) -> Size:
    """Read a sum of products of symbols and positive integers."""
    terms = [[factor.strip() for factor in term.split("*")] for term in text.split("+")]
    if not all(_FACTOR.fullmatch(factor) for term in terms for factor in term):
        raise ValueError(f"{text!r} is not a sum of products of names and positive integers")
    products = (ir.product(int(f) if f.isdigit() else ir.symbol(f) for f in term) for term in terms)
    return ir.as_size(sum(products))


def parse_domain(text: str) -> Domain:
    """Read what follows the semicolon of a spec."""
    text = text.strip()
    if index := _INDEX.fullmatch(text):
        sign = signs.ANY if index[2] else signs.NONNEGATIVE
        return Domain(sign, parse_size(index[1]), bool(index[2]))
    if text == "bool":
        return Domain(signs.NONNEGATIVE)
    if text not in _SIGNS:
        raise ValueError(
            f"the domain {text!r} is none of positive, nonnegative, bool, index N, index N or -100"
        )
    return Domain(_SIGNS[text])


def parse_inputs(inputs: Mapping[str, str], dtype: torch.dtype = torch.float64) -> Signature:
    """Read `{name: spec}`. Real inputs get `dtype`."""
    if not isinstance(inputs, Mapping):
        raise ClaimError(at_users_line('inputs must map names to specs, as {"x": "M K"} does'))
    nodes, domains = [], {}
    for name, spec in inputs.items():
        try:
            if not isinstance(spec, str):
                raise ValueError('a spec is a string, such as "M K" or "M; positive"')
            dims, _, kind = spec.partition(";")
            shape = [*map(parse_size, re.sub(r"\s*([+*])\s*", r"\1", dims).split())]
            domains[name] = parse_domain(kind)
        except ValueError as error:
            raise ClaimError(at_users_line(f"bad spec {spec!r} for {name!r}: {error}")) from None
        own = dtype if domains[name].limit is None else torch.int64
        nodes.append(ir.input(name, shape, torch.bool if kind.strip() == "bool" else own))
    return Signature(tuple(nodes), domains)
