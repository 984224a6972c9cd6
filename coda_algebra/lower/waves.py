"""How well a GEMM fills the GPU, whose pairs of blocks take its tiles in waves."""

from __future__ import annotations

from coda_algebra.lower.device.operands import (
    BAND,
    DEPTH,
    PAIRS,
    RUN,
    GemmTiling,
    Staging,
    bands,
    leading_stages,
)

IDLE_COST = 0.7  # time grows with this power of the cycles, as an idle GPU clocks higher
_GOOD_TILES = (128, 192, 256)  # narrower ones move too many bytes for each multiply
_RELAYED = GemmTiling("bf16", 128, 256, False, 4, RUN, Staging(0, 0, 0), relay=True)


def filled(rows: int, columns: int) -> float:
    """The share of the GPU that whole tiles of a result of this size can keep busy."""
    counts = {tile: bands(rows) * -(-columns // tile) for tile in _GOOD_TILES}
    least = min(tile * -(-count // PAIRS) for tile, count in counts.items())
    return float(rows * columns / (BAND * PAIRS * least))


def filled_with_relay(rows: int, columns: int, depth: int) -> float:
    """Like `filled`, for a product that may also be cut along its depth."""
    tiles = bands(rows) * -(-columns // _RELAYED.columns)
    time = waves(tiles, _RELAYED, -(-depth // DEPTH)) * _RELAYED.columns
    return max(filled(rows, columns), rows * columns / (BAND * PAIRS * time))


def waves(tiles: int, tiling: GemmTiling, stages: int) -> float:
    """The time of so many pairs of tiles, each `stages` deep, as a multiple of one's."""
    whole, busy = divmod(tiles, PAIRS)
    if not busy:
        return whole
    last, handover = 1.0, tiling.handover
    if not tiling.pingpong and 2 * busy <= PAIRS:
        last, busy, handover = 0.5 + 24 / tiling.columns, 2 * busy, 2 * handover
    if tiling.relay and busy < PAIRS:
        lead = leading_stages(stages, busy, PAIRS - busy, handover)
        last *= 1 - max(0, lead - 2 * handover) / stages
    return whole + last
