"""The adapter to QuACK: its Hopper mainloop, fed from several operands, with our epilogues."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass.pipeline import pipeline_init_arrive, pipeline_init_wait
from cutlass.utils import LayoutEnum
from quack.copy_utils import tma_get_block_copy_fn
from quack.gemm_sm90 import GemmSm90
from quack.pipeline import PipelineStateWAdvance
from quack.sm90_utils import gemm_w_idx, partition_fragment_ABC

from coda_algebra.lower.device.arguments import ELEMENTS, Arguments
from coda_algebra.lower.device.holding import Holder, comes_early
from coda_algebra.lower.device.operands import (
    ATTEMPT,
    DEPTH,
    FOLLOWS,
    IN_RUNS,
    ITEM_BYTES,
    STRIP,
    Factor,
    Segment,
    Tile,
)
from coda_algebra.lower.device.order import HALF, PAIR, Work, rounds
from coda_algebra.lower.device.ptx import (
    Register,
    asm,
    choose,
    divide,
    greater,
    lesser,
    loop,
    prefetch,
    variables,
    when,
)
from coda_algebra.lower.device.relay import relayed
from coda_algebra.lower.device.staging import Place, Warp
from coda_algebra.lower.device.strip import Strip, loaded_tiles
from coda_algebra.lower.device.values import Value

_MATH_WARPS = 8
_LEAD = 16  # the epilogue's tiles move into L2 during this many last stages of the mainloop
_EXCUSE = (
    "mbarrier.complete_tx.shared::cta.b64 [$0], {size};\n"
    "mbarrier.arrive.shared::cta.b64 _, [$1], {warps};"
)

_Copy = Callable[..., None]
"""Starts a stage's load. It takes the stage's number, its slot and its barrier."""


def _switching(at: Register, before: _Copy, after: _Copy) -> _Copy:
    def copy(stage: Register, *rest: Any, **options: Any) -> None:
        for condition, chosen in (stage < at, before), (stage >= at, after):
            with when(condition):
                chosen(stage, *rest, **options)

    return copy


class GemmProgram(GemmSm90):
    """A persistent kernel: one warp loads, and two warp groups multiply and run the epilogues."""

    def __init__(self, declared: Any) -> None:
        self.declared, self.tiling, self.segments = declared, declared.tiling, declared.segments
        tiling, first = self.tiling, self.segments[0]
        element = ELEMENTS[tiling.dtype]
        shape = (tiling.rows, tiling.columns, DEPTH)
        super().__init__(Float32, element, shape, (PAIR, 1, 1), pingpong=tiling.pingpong)
        self.a_dtype = self.b_dtype = element
        self.a_layout = LayoutEnum.COL_MAJOR if first.left[0].transposed else LayoutEnum.ROW_MAJOR
        self.b_layout = (
            LayoutEnum.ROW_MAJOR if first.right[0][0].transposed else LayoutEnum.COL_MAJOR
        )
        self.ab_stage = tiling.stages
        self.num_tma_load_bytes = (tiling.rows + tiling.columns) * DEPTH * ITEM_BYTES[tiling.dtype]
        self.starts = [0, *itertools.accumulate(map(tiling.across, self.segments))]
        self.height = tiling.rows if tiling.pingpong else HALF  # of a warp group's share
        # Each operand, as (factor, is the right one, its tile's length).
        lefts = [(x, False, self.height) for s in self.segments for x in s.left]
        rights = [(x, True, tiling.width(s)) for s in self.segments for xs in s.right for x in xs]
        self.factors = list(dict.fromkeys(lefts + rights))

    @cute.jit
    def __call__(self, integers: Any, stream: Any) -> None:
        self._launch(integers, stream)

    def _launch(self, integers: Sequence[Register], stream: Any) -> None:
        arguments = Arguments.read(self.declared, integers)
        self._setup_tiled_mma()
        layouts = self._make_smem_layouts(
            self.cta_tile_shape_mnk, None, self.a_dtype, self.a_layout, self.b_dtype,
            self.b_layout, self.ab_stage, None, None, 0, None, None, 0,
        )[:2]  # fmt: skip
        sources = []
        for factor, right, length in self.factors:
            buffer = arguments.buffers[factor.buffer]
            rows = buffer.rows if factor.rows is None else factor.rows
            part = buffer.block(self.tiling.dtype, rows, factor.columns, factor.row, factor.column)
            if factor.transposed != right:  # both operands are indexed (tile, depth)
                part = cute.make_tensor(part.iterator, cute.select(part.layout, [1, 0]))
            stage = cute.slice_(layouts[right], (None, None, 0))
            share = cute.composition(stage, (cute.make_layout(length), cute.make_layout(DEPTH)))
            sources.append(tuple(self._make_tma_atoms_and_tensors(part, share, (length, DEPTH), 1)))
        items = self.tiling.most_pairs(arguments.rows, self.segments)
        pairs = lesser(arguments.processors // PAIR, items)
        atoms = arguments.describe(self.segments)
        needless = self.declared.guard is not None and arguments.numbers[ATTEMPT.buffer] != 0
        self.kernel(self.tiled_mma, sources, atoms, *layouts, integers).launch(
            grid=(pairs * PAIR, 1, 1),
            block=(self.threads_per_cta, 1, 1),
            cluster=self.cluster_shape_mnk,
            stream=stream,
            min_blocks_per_mp=1,
            use_pdl=(pairs < IN_RUNS) | ((arguments.overlap & FOLLOWS) != 0) | needless,
        )

    @cute.kernel
    def kernel(
        self,
        mma: cute.TiledMma,
        sources: list[Any],
        atoms: list[Any],
        left: cute.ComposedLayout,
        right: cute.ComposedLayout,
        integers: Any,
    ) -> None:
        self._run(mma, sources, atoms, (left, right), Arguments.read(self.declared, integers))

    def _run(
        self, mma: Any, sources: list[Any], atoms: list[Any], layouts: Any, arguments: Arguments
    ) -> None:
        arguments.attach(self.segments, atoms)
        index = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        with when(index == _MATH_WARPS):
            for atom in [*(atom for atom, _ in sources), *atoms]:
                cute.nvgpu.cpasync.prefetch_descriptor(atom)
        smem = cutlass.utils.SmemAllocator()
        stages = [smem.allocate_tensor(self.a_dtype, x.outer, 1024, x.inner) for x in layouts]
        warp = Warp(arguments, self.tiling.staging, smem, _MATH_WARPS, index)
        pipeline = self.make_ab_pipeline(mma, cute.make_layout((1, *self.cluster_shape_mnk)))
        pipeline_init_arrive(cluster_shape_mn=(PAIR, 1), is_relaxed=True)
        pipeline_init_wait(cluster_shape_mn=(PAIR, 1))
        arguments.follow_previous_kernel()
        arguments.skip_dead_rows(self.declared)
        arguments.skip_needless_attempt(self.declared)
        with when(index >= _MATH_WARPS):
            cute.arch.setmaxregister_decrease(self.num_regs_load)
            with when(index == _MATH_WARPS):
                self._load(warp, pipeline, dict(zip(self.factors, sources, strict=True)), stages)
        with when(index < _MATH_WARPS):
            cute.arch.setmaxregister_increase(self.num_regs_mma)
            self._multiply(warp, index, pipeline, mma, stages)

    # ---- A tile's stages -------------------------------------------------------------------------

    def _branches(
        self, arguments: Arguments, work: Work
    ) -> Iterator[tuple[Segment, Register, Register]]:
        """Trace the loop's body once per segment, on the first row and the tile's number across."""
        row, column = work.row, work.column
        for segment, (start, stop) in zip(
            self.segments, itertools.pairwise(self.starts), strict=True
        ):
            with when(len(self.segments) == 1 or (column >= start) & (column < stop)):
                if segment.stack == 1:
                    yield segment, row, column - start
                else:
                    level, tile = divide(column - start, self.tiling.parts(segment))
                    yield segment, row + level * arguments.rows, tile

    @staticmethod
    def _depth(arguments: Arguments, left: Factor) -> Register:
        """Mainloop stages in one product."""
        inner = left.rows if left.transposed else left.columns
        if inner is None:
            return divide(arguments.buffers[left.buffer].rows + DEPTH - 1, DEPTH)[0]
        return -(-inner // DEPTH)

    def _segment_depth(self, arguments: Arguments, segment: Segment) -> Register:
        return sum(self._depth(arguments, x) for x in segment.left)

    def _total_depth(self, arguments: Arguments, column: Register) -> Register:
        total, *others = (self._segment_depth(arguments, x) for x in self.segments)
        for start, depth in zip(self.starts[1:], others, strict=False):
            total = choose(column >= start, Int32(depth), total)
        return total

    def _work(
        self, arguments: Arguments, group: Register | None = None
    ) -> Iterator[tuple[Work, Work]]:
        """A warp group's items, or else all. With `pingpong`, each comes with the other group's."""
        firsts = [self._depth(arguments, x.left[0]) for x in self.segments]
        totals = [self._segment_depth(arguments, x) for x in self.segments]
        sizes = [arguments.rows, *(functools.reduce(lesser, x) for x in (firsts, totals))]
        turns = (group, 2) if self.pingpong and group is not None else (0, 1)
        halves = group is None or group == 0
        for count, work in rounds(self.tiling, self.starts[-1], sizes, halves):
            for i in loop(turns[0], count, turns[1]):
                own = work(i)
                yield own, work(i ^ 1) if turns[1] == 2 and len(self.segments) > 1 else own

    def _stages(
        self, arguments: Arguments, segment: Segment, work: Work
    ) -> tuple[list[tuple[Register, Register]], Register]:
        """Each product's first stage and its count of them, and those that are staggered."""
        taken = [work.stages(i, self._depth(arguments, x)) for i, x in enumerate(segment.left)]
        return taken, lesser(self.tiling.stagger, taken[0][1])

    def _state(self, done: Register, producer: bool) -> Any:
        lap, stage = divide(done, self.ab_stage)
        return PipelineStateWAdvance(self.ab_stage, done, stage, (lap + int(producer)) & 1)

    # ---- The loading warp -----------------------------------------------------------------------

    def _load(self, warp: Warp, pipeline: Any, sources: dict[Any, Any], stages: list[Any]) -> None:
        arguments, done = warp.arguments, variables(Int32(0))

        def copier(factor: Factor, right: bool, length: int, tile: Register, slot: int) -> _Copy:
            atom, tensor = sources[factor, right, length]
            shared = {"cluster_shape": (PAIR, 1), "multicast_dim": "N" if right else "M"}
            target = cute.local_tile(stages[right], (length, DEPTH), (slot, 0, None))
            source = cute.local_tile(tensor, (length, DEPTH), (tile, None))
            return tma_get_block_copy_fn(atom, source, target, shared)  # type: ignore[no-any-return]

        def rows(left: Factor, row: Register, group: int) -> _Copy:
            return copier(left, False, self.height, divide(row, self.height)[0] + group, group)

        def columns(segment: Segment, i: int, tile: Register) -> list[_Copy]:
            width = self.tiling.width(segment)
            return [copier(xs[i], True, width, tile, j) for j, xs in enumerate(segment.right)]

        def excuse(stage: Register, slot: Register, tma_bar_ptr: Any) -> None:
            """Stand in for the rows, and the release, of a warp group that sits a stage out."""
            barriers = tma_bar_ptr, pipeline.sync_object_empty.get_barrier(slot)
            size = HALF * DEPTH * ITEM_BYTES[self.tiling.dtype]
            text = _EXCUSE.format(size=size, warps=PAIR * _MATH_WARPS // 2)
            with cute.arch.elect_one():
                asm(text, [], *(Int32(x.toint()) for x in barriers))

        def stream(copies: list[_Copy], start: Register, count: Register) -> None:
            self.load_tma(pipeline, self._state(done[0], True), copies, Int32(count), start)
            done[0] += count

        for work, _ in self._work(arguments):
            half = work.half
            for segment, row, tile in self._branches(arguments, work):
                taken, stagger = self._stages(arguments, segment, work)
                for i, left in enumerate(segment.left):
                    copies, depth = [rows(left, row, 0)], self._depth(arguments, left)
                    if not self.pingpong:
                        alone = choose(half, Int32(depth), 0 if i else taken[0][0] + stagger)
                        copies.append(_switching(alone, excuse, rows(left, row, 1)))
                    copies += columns(segment, i, tile)
                    if i == len(segment.left) - 1 and self._prefetched(segment):
                        copies.append(self._prefetcher(warp, segment, row, tile, depth))
                    stream(copies, *taken[i])
                if self.tiling.stagger:  # the second group catches up on the first stages
                    copies = [excuse, rows(segment.left[0], row, 1), *columns(segment, 0, tile)]
                    stream(copies, taken[0][0], choose(half, Int32(0), stagger))
        pipeline.producer_tail(self._state(done[0], True))

    def _prefetched(self, segment: Segment) -> list[Tile]:
        """A loop's totals, and what the epilogue loads unless it can wait: loading comes first."""
        loaded, chunks = loaded_tiles(segment), self.tiling.width(segment) // segment.chunk
        early = loaded if comes_early(self.tiling.staging, loaded, chunks) else []
        urgent = [] if self.pingpong else [x for x in loaded if not (x.cyclic or x.scattered)]
        return [x for x in segment.tiles if (x.adds or x in urgent) and x not in early]

    def _prefetcher(
        self, warp: Warp, segment: Segment, row: Register, tile: Register, depth: Register
    ) -> _Copy:
        lead = min(_LEAD, depth) if isinstance(depth, int) else _LEAD
        rows, chunks = self.tiling.rows, self.tiling.width(segment) // segment.chunk

        def at_stage(stage: Register, *_: Any, **__: Any) -> None:
            turn = stage - (depth - lead)
            with when(turn >= 0):
                for span in self._prefetched(segment):
                    line = 128 // ITEM_BYTES[span.dtype]
                    lines = -(-(span.period or chunks * span.chunk) // line)
                    each = -(-rows * lines // (32 * lead))
                    for i in range(each):
                        down, across = divide((turn * each + i) * 32 + warp.lane, lines)
                        r = row + down
                        c = across * line + (0 if span.period else tile * (chunks * span.chunk))
                        buffer = warp.arguments.buffers[span.buffer]
                        inside = (down < rows) & (r < buffer.rows) & (c < span.width)
                        if span.adds:
                            inside &= warp.arguments.continues
                        prefetch("L2", buffer.address(span.dtype, r, span.column + c), inside)

        return at_stage

    # ---- The warp groups that multiply ----------------------------------------------------------

    def _multiply(
        self, warp: Warp, index: Register, pipeline: Any, mma: Any, stages: list[Any]
    ) -> None:
        arguments, done, group = warp.arguments, variables(Int32(0)), index >> 2
        share = mma.get_slice(0 if self.pingpong else group * 128)
        accumulator, a, b = partition_fragment_ABC(share, self.cta_tile_shape_mnk, *stages)
        multiply = functools.partial(gemm_w_idx, mma, accumulator, a, b)
        # A barrier shows only the parity of its lap, so a group that skips stages waits its turn.
        takes_turns = self.pingpong or self.tiling.stagger
        if takes_turns:
            with when(group == 0):
                self.pingpong_barrier_arrive(0, "mma")

        def mainloop(segment: Segment, work: Work) -> Register:
            """Return whether the accumulator has the whole sums."""
            taken, stagger = self._stages(arguments, segment, work)
            # If it could be 0, the last tile's sums would keep their registers in its epilogue.
            depth = greater(sum(count for _, count in taken), 1)
            turn = choose(group == 0, Int32(stagger), depth)  # ends with its last stage alone
            issued = variables(Int32(0))

            def issue(**stage: Any) -> None:
                multiply(**stage)
                if self.tiling.stagger:
                    with when(issued[0] + 1 == turn):
                        self.pingpong_barrier_arrive(choose(work.half, group, 1 - group), "mma")
                holders[id(segment)].at_stage(issued[0], depth)
                issued[0] += 1

            if takes_turns:
                self.pingpong_barrier_sync(group, "mma")
            state = self._state(done[0] + group * stagger, False)
            self.mma(pipeline, state, issue, accumulator, None, depth, group)
            done[0] += depth + choose(work.half, Int32(0), stagger)
            if not self.tiling.relay:
                return True
            return relayed(warp, work.slot * _MATH_WARPS + index, accumulator, work.lead > 0)

        if self.pingpong:
            offsets = [(index & 3) * STRIP + r for r in range(0, self.tiling.rows, HALF)]
        else:
            offsets = [index * STRIP]
        spare = variables(*[Int32(0)] * max(1, self.tiling.staging.held))
        lags, holders = len(self.segments) == 1, {}
        for segment in self.segments:
            chunks = len(offsets) * self.tiling.width(segment) // segment.chunk
            holders[id(segment)] = Holder(warp, segment, chunks, spare, lags)
        for work, other in self._work(arguments, group):
            skipped = self._total_depth(arguments, other.column) if self.pingpong else 0
            done[0] += group * skipped  # the first group's stages come first
            for segment, row, tile in self._branches(arguments, work):
                rows = [row + offset for offset in offsets]
                sums = functools.partial(mainloop, segment, work)
                self._tile(holders[id(segment)], segment, rows, tile, sums, accumulator)
            done[0] += (1 - group) * skipped
        for holder in holders.values():
            holder.drain()
        warp.drain()

    def _tile(
        self,
        holder: Holder,
        segment: Segment,
        rows: list[Register],
        tile: Register,
        mainloop: Callable[[], Register],
        accumulator: Any,
    ) -> None:
        width = self.tiling.width(segment)
        chunks = width // segment.chunk
        places = [Place(row, tile * chunks + c) for row in rows for c in range(chunks)]
        holder.start(places)
        strips = [Strip(holder.warp, segment, row, segment.width % width != 0) for row in rows]
        strips[0].warm(tile * chunks, chunks)
        for strip in strips:
            strip.load_low_bits(tile * chunks, chunks)
        crowded = self.pingpong and self.tiling.columns > 128  # no registers for unmerged parts
        for strip in strips if crowded else ():
            strip.begin()
        whole = mainloop()
        if whole is not True:
            with when(whole ^ Boolean(True)):
                holder.abandon()
        with when(whole):
            for strip in () if crowded else strips:
                strip.begin()
            for m, strip in enumerate(strips):
                for c in range(chunks):
                    values = []
                    for start in range(c * segment.chunk, self.tiling.columns, width):
                        blocks = range(start // 8, (start + segment.chunk) // 8)
                        cells = [[(i, r, j) for j in blocks for i in range(2)] for r in range(2)]
                        values.append(Value([[accumulator[x, m, 0] for x in row] for row in cells]))
                    number = m * chunks + c
                    take = functools.partial(holder.take, number)
                    holder.give(number, strip.step(places[number], take, values))
                    strip.flush()
                strip.finish(tile)
