"""Two warps in different blocks have each summed a part of a tile's depth. The later one finishes.

The earlier one leaves its sums in a slot of scratch memory. Adding two parts gives the same bits in
either order, and no warp ever waits for one that has not started, so blocks may run at any time.

A slot needs no clearing: it is free unless it starts with one of two marks, which the later warp
removes. Their halves are NaNs that no arithmetic produces.
"""

from __future__ import annotations

from typing import Any

from cutlass import Boolean, Float32, Int32, cute

from coda_algebra.lower.device.ptx import Register, asm, load, store, variables, when
from coda_algebra.lower.device.staging import Warp, batches

_WRITING, _WRITTEN = 0x7FA5C0DA7F93E1B7, 0x7FA5C0DA7F8C4D29
_ARRIVE = f"""{{
.reg .pred p; .reg .b64 mark;
mov.b64 mark, 0;
@$1 atom.acquire.gpu.global.exch.b64 mark, [$2], {_WRITING};
setp.eq.b64 p, mark, {_WRITING};
vote.sync.any.pred p, p, -1;
@!p bra.uni SEEN;
WAIT: ld.acquire.gpu.global.b64 mark, [$2];
setp.eq.b64 p, mark, {_WRITTEN};
vote.sync.all.pred p, p, -1;
@!p bra.uni WAIT;
SEEN: setp.eq.b64 p, mark, {_WRITTEN};
@p st.relaxed.gpu.global.b64 [$2], 0;
vote.sync.any.pred p, p, -1;
selp.b32 $0, 1, 0, p;
}}"""
_LEAVE = f"@$0 st.release.gpu.global.b64 [$1], {_WRITTEN};"
_LINE, _AT_ONCE = 128, 8


def relayed(warp: Warp, slot: Register, accumulator: Any, only: Register) -> Register:
    """Where `only` holds, add the other warp's sums or leave ours. Say if they are whole."""
    mark = [*warp.arguments.buffers.values()][-1].address("f32", slot, 0)
    fours = batches(range(cute.size(accumulator)), 4)
    parts = [(mark + (warp.lane * 16 + _LINE) + i * 32 * 16, x) for i, x in enumerate(fours)]
    whole = variables(Int32(1))
    with when(only):
        whole[0] = asm(_ARRIVE, [Int32], Boolean(warp.lane == 0), mark)[0]
        cute.arch.sync_warp()
        with when(whole[0] == 0):
            for address, cells in parts:
                store("global.cg", address, "f32", [accumulator[k] for k in cells])
            cute.arch.sync_warp()
            asm(_LEAVE, [], Boolean(warp.lane == 0), mark)
        with when(whole[0] != 0):
            for batch in batches(parts, _AT_ONCE):
                loaded = [load("global.cg", address, "f32", 4) for address, _ in batch]
                for (_, cells), values in zip(batch, loaded, strict=True):
                    for k, value in zip(cells, values, strict=True):
                        accumulator[k] = Float32(accumulator[k]) + value
    return whole[0] != 0
