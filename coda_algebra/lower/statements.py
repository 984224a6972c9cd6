"""The body of a generated Python function, in which each tensor is freed after its last use."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


def _mentions(statement: str) -> set[str]:
    code = "\n".join(line for line in statement.split("\n") if not line.lstrip().startswith("#"))
    return set(re.findall(r"(?<![\w.])[A-Za-z_]\w*", code))


class Statements:
    """Statements in order. A loop counts as one, and frees its own temporaries on each turn."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.assigned: list[str] = []

    def add(self, line: str) -> None:
        self.lines.append(line)

    def assign(self, name: str, expression: str) -> str:
        self.assigned.append(name)
        self.add(f"{name} = {expression}")
        return name

    def unpack(self, names: Sequence[str], source: str) -> None:
        """Move a list's items into variables."""
        self.assigned += names
        self.add(f"[{', '.join(names)}] = {source}")
        self.add(f"{source}.clear()")

    @contextmanager
    def loop(self, header: str) -> Iterator[None]:
        """Nothing that is assigned inside may be used afterwards."""
        outer, self.lines, self.assigned = (self.lines, self.assigned), [], []
        yield
        body = self.text()
        self.lines, self.assigned = outer
        self.add(f"{header}\n{body}")

    def text(self) -> str:
        """The statements, indented once."""
        last = {name: i for i, line in enumerate(self.lines) for name in _mentions(line)}
        lines = []
        for i, line in enumerate(self.lines):
            lines += line.split("\n")
            dead = [name for name in self.assigned if last[name] == i]
            if dead and not line.startswith("return "):
                lines.append(f"del {', '.join(dead)}")
        return "\n".join(f"    {line}" for line in lines)
