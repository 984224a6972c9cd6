"""The planner's few choices that are a matter of policy."""

from __future__ import annotations

from dataclasses import dataclass

from coda_algebra.rules import Declared, Rule


@dataclass(frozen=True)
class Options:
    memory_price: float = 1.25
    """The cost of keeping a byte for the backward, in bytes moved. Above 1, it pays to write a
    wide activation a second time in the backward instead of saving it."""
    loop_rows: int | None = None
    """Rows per chunk of a head's loop. By default they follow from `chunk_bytes`."""
    chunk_bytes: int = 1 << 29
    """About what one chunk of a head's result takes, unless its weight's gradient is larger."""
    kept_head_bytes: int = 1 << 30
    """Under a per-token loss, a head's result above this size is recomputed instead of saved."""
    declared: tuple[Declared, ...] = ()
    """Users' rules to try. Without options, `plan_region` tries all that are in force."""
    excluded: frozenset[Rule] = frozenset()
    """Rules not to apply."""
