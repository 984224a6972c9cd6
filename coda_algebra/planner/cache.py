"""Schedules on disk, so that a new process need not plan its regions again."""

from __future__ import annotations

import contextlib
import hashlib
import io
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import networkx
import sympy
import torch

from coda_algebra import ir
from coda_algebra.ir.node import Node, as_row, from_rows
from coda_algebra.lower.device.build import cache_folder, write_whole
from coda_algebra.planner.region import Region
from coda_algebra.planner.schedule import Schedule
from coda_algebra.rules import RULES, Rule

_VERSIONS = sys.version, torch.__version__, sympy.__version__, networkx.__version__
_FILES = sorted(Path(__file__).parents[1].rglob("*.py"))
_SOURCE = hashlib.sha256(b"".join(map(Path.read_bytes, _FILES))).hexdigest()
"""Taken on import, so that it is of the code that runs."""


def remembered(region: Region, plan: Callable[[], Schedule]) -> Schedule:
    """`plan()`, from the cache if it is there. A damaged or read-only cache only costs time."""
    name = _name(region)
    with contextlib.suppress(Exception):
        return _load((cache_folder() / name).read_bytes(), region)
    schedule = plan()
    with contextlib.suppress(Exception):
        write_whole(cache_folder() / name, _dump(schedule))
    return schedule


def _name(region: Region) -> str:
    """A digest of the whole region, of this package and of what the planner imports."""
    graph, index = region.graph, {node: i for i, node in enumerate(region.nodes)}
    nodes = [(as_row(x, index), graph.names.get(x), graph.origins.get(x)) for x in region.nodes]
    ends = [[index[x] for x in end] for end in (graph.inputs, graph.outputs)]
    uses = region.requires_grad, region.differentiable_outputs, region.example_sizes
    digest = hashlib.sha256(repr((_SOURCE, _VERSIONS, nodes, ends, uses)).encode())
    return f"plan_{digest.hexdigest()[:40]}.pickle"


class _Pickler(pickle.Pickler):
    """Writes positions for nodes, and negative ones for what every process has of its own."""

    def __init__(self, file: io.BytesIO, region: Region) -> None:
        super().__init__(file)
        self.own = {x: i for i, x in enumerate([region, *RULES], -1 - len(RULES))}
        self.nodes: dict[Node, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, Node):
            for node in ir.topological([value], stop=self.nodes):
                self.nodes.setdefault(node, len(self.nodes))
            return self.nodes[value]
        return self.own[value] if isinstance(value, Region | Rule) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, region: Region, rows: list[tuple[Any, ...]]) -> None:
        super().__init__(file)
        self.known = [*from_rows(rows), region, *RULES]

    def persistent_load(self, index: int) -> Any:
        return self.known[index]


def _dump(schedule: Schedule) -> bytes:
    pickler = _Pickler(body := io.BytesIO(), schedule.region)
    pickler.dump(schedule)
    return pickle.dumps(([as_row(x, pickler.nodes) for x in pickler.nodes], body.getvalue()))


def _load(data: bytes, region: Region) -> Schedule:
    rows, body = pickle.loads(data)
    schedule: Schedule = _Unpickler(io.BytesIO(body), region, rows).load()
    return schedule
