"""Identifiers for generated code. Whatever a user's name holds, it becomes one plain word."""

from __future__ import annotations

import builtins
import itertools
import keyword
import re
from collections.abc import Iterable


class Namespace:
    """Hands out identifiers that are distinct from each other and from the `reserved` ones."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.taken = {*reserved, *keyword.kwlist, *vars(builtins)}

    def fresh(self, wish: str | None) -> str:
        stem = "_".join(re.findall(r"[A-Za-z0-9]+", wish or ""))[-40:].lstrip("_0123456789")
        tries = (f"{stem}_{i}" if stem else f"t{i}" for i in itertools.count(2 if stem else 0))
        name = next(x for x in itertools.chain([stem] * bool(stem), tries) if x not in self.taken)
        self.taken.add(name)
        return name
