"""The adapter to QuACK: its Hopper mainloop, fed from several operands, with our epilogues."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.pipeline import pipeline_init_arrive, pipeline_init_wait
from cutlass.utils import LayoutEnum
from quack.copy_utils import tma_get_block_copy_fn
from quack.gemm_sm90 import GemmSm90
from quack.pipeline import PipelineStateWAdvance
from quack.sm90_utils import gemm_w_idx, partition_fragment_ABC

from coda_algebra.lower.device.arguments import ELEMENTS, Arguments
from coda_algebra.lower.device.operands import DEPTH, ITEM_BYTES, STRIP, Factor, Segment
from coda_algebra.lower.device.ptx import (
    Register,
    choose,
    divide,
    follow_previous_kernel,
    lesser,
    loop,
    prefetch,
    variables,
    when,
)
from coda_algebra.lower.device.staging import Place, Warp
from coda_algebra.lower.device.strip import Strip, loaded_tiles
from coda_algebra.lower.device.values import Value

_PAIR = 2  # blocks in a cluster, stacked along the rows
_MATH_WARPS = 8
_LEAD = 16  # the epilogue's tiles move into L2 during this many last stages of the mainloop


class GemmProgram(GemmSm90):
    """A persistent kernel: one warp loads, and two warp groups multiply and run the epilogues."""

    def __init__(self, declared: Any) -> None:
        self.declared, self.tiling, self.segments = declared, declared.tiling, declared.segments
        tiling, first = self.tiling, self.segments[0]
        element = ELEMENTS[tiling.dtype]
        shape = (tiling.rows, tiling.columns, DEPTH)
        super().__init__(Float32, element, shape, (_PAIR, 1, 1), pingpong=tiling.pingpong)
        self.a_dtype = self.b_dtype = element
        self.a_layout = LayoutEnum.COL_MAJOR if first.left[0].transposed else LayoutEnum.ROW_MAJOR
        self.b_layout = (
            LayoutEnum.ROW_MAJOR if first.right[0][0].transposed else LayoutEnum.COL_MAJOR
        )
        self.ab_stage = tiling.stages
        self.num_tma_load_bytes = (tiling.rows + tiling.columns) * DEPTH * ITEM_BYTES[tiling.dtype]
        self.starts = [0, *itertools.accumulate(map(tiling.parts, self.segments))]
        # Each operand, as (factor, is the right one, its tile's length).
        lefts = [(x, False, tiling.rows) for s in self.segments for x in s.left]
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
        pairs = lesser(arguments.processors // _PAIR, self._bands(arguments) * self.starts[-1])
        atoms = arguments.describe(self.segments)
        self.kernel(self.tiled_mma, sources, atoms, *layouts, integers).launch(
            grid=(pairs * _PAIR, 1, 1),
            block=(self.threads_per_cta, 1, 1),
            cluster=self.cluster_shape_mnk,
            stream=stream,
            min_blocks_per_mp=1,
            use_pdl=True,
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
        pipeline_init_arrive(cluster_shape_mn=(_PAIR, 1), is_relaxed=True)
        pipeline_init_wait(cluster_shape_mn=(_PAIR, 1))
        follow_previous_kernel()
        arguments.skip_dead_rows(self.declared)
        arguments.skip_needless_attempt(self.declared)
        with when(index >= _MATH_WARPS):
            cute.arch.setmaxregister_decrease(self.num_regs_load)
            with when(index == _MATH_WARPS):
                self._load(warp, pipeline, dict(zip(self.factors, sources, strict=True)), stages)
        with when(index < _MATH_WARPS):
            cute.arch.setmaxregister_increase(self.num_regs_mma)
            self._multiply(warp, index, pipeline, mma, stages)

    # ---- The order of tiles ---------------------------------------------------------------------

    def _bands(self, arguments: Arguments) -> Register:
        return divide(arguments.rows + _PAIR * self.tiling.rows - 1, _PAIR * self.tiling.rows)[0]

    def _items(self, arguments: Arguments) -> tuple[Register, Register, Register]:
        """The range of work items that this pair of blocks takes."""
        first, step = cute.arch.block_idx()[0] >> 1, cute.arch.grid_dim()[0] >> 1
        return first, self._bands(arguments) * self.starts[-1], step

    def _locate(self, arguments: Arguments, item: Register) -> tuple[Register, Register]:
        """The tile's numbers down and across. Neighbours in time share operands in L2."""
        group, across = self.tiling.group, self.starts[-1]
        lap, rest = divide(item, group * across)
        column, band = divide(rest, lesser(group, self._bands(arguments) - lap * group))
        column = choose((lap & 1) == 0, column, across - 1 - column)
        return (lap * group + band) * _PAIR + (cute.arch.block_idx()[0] & 1), column

    def _branches(self, column: Register) -> Iterator[tuple[Segment, Register]]:
        """Trace the loop's body once per segment, each under its own condition."""
        for segment, (start, stop) in zip(
            self.segments, itertools.pairwise(self.starts), strict=True
        ):
            with when(len(self.segments) == 1 or (column >= start) & (column < stop)):
                yield segment, column - start

    @staticmethod
    def _depth(arguments: Arguments, left: Factor) -> Register:
        """Mainloop stages in one product."""
        inner = left.rows if left.transposed else left.columns
        if inner is None:
            return divide(arguments.buffers[left.buffer].rows + DEPTH - 1, DEPTH)[0]
        return -(-inner // DEPTH)

    def _total_depth(self, arguments: Arguments, column: Register) -> Register:
        depths = [sum(self._depth(arguments, x) for x in s.left) for s in self.segments]
        total = Int32(depths[0])
        for start, depth in zip(self.starts[1:], depths[1:], strict=False):
            total = choose(column >= start, Int32(depth), total)
        return total

    def _state(self, done: Register, producer: bool) -> Any:
        lap, stage = divide(done, self.ab_stage)
        return PipelineStateWAdvance(self.ab_stage, done, stage, (lap + int(producer)) & 1)

    # ---- The loading warp -----------------------------------------------------------------------

    def _load(self, warp: Warp, pipeline: Any, sources: dict[Any, Any], stages: list[Any]) -> None:
        arguments, done = warp.arguments, variables(Int32(0))

        def copier(factor: Factor, right: bool, length: int, tile: Register, slot: int) -> Any:
            atom, tensor = sources[factor, right, length]
            shared = {"cluster_shape": (_PAIR, 1), "multicast_dim": "N" if right else "M"}
            target = cute.local_tile(stages[right], (length, DEPTH), (slot, 0, None))
            source = cute.local_tile(tensor, (length, DEPTH), (tile, None))
            return tma_get_block_copy_fn(atom, source, target, shared)

        for item in loop(*self._items(arguments)):
            row, column = self._locate(arguments, item)
            for segment, tile in self._branches(column):
                width = self.tiling.width(segment)
                for i, left in enumerate(segment.left):
                    copies = [copier(left, False, self.tiling.rows, row, 0)]
                    copies += [
                        copier(xs[i], True, width, tile, j) for j, xs in enumerate(segment.right)
                    ]
                    depth = self._depth(arguments, left)
                    if i == len(segment.left) - 1:
                        copies.append(self._prefetcher(warp, segment, row, tile, depth))
                    self.load_tma(pipeline, self._state(done[0], True), copies, Int32(depth))
                    done[0] += depth
        pipeline.producer_tail(self._state(done[0], True))

    def _prefetcher(
        self, warp: Warp, segment: Segment, row: Register, tile: Register, depth: Register
    ) -> Callable[..., None]:
        lead = min(_LEAD, depth) if isinstance(depth, int) else _LEAD
        rows, chunks = self.tiling.rows, self.tiling.width(segment) // segment.chunk

        def at_stage(stage: Register, *_: Any, **__: Any) -> None:
            turn = stage - (depth - lead)
            with when(turn >= 0):
                for span in loaded_tiles(segment):
                    if span.cyclic:
                        continue
                    line = 128 // ITEM_BYTES[span.dtype]
                    lines = -(-(span.period or chunks * span.chunk) // line)
                    each = -(-rows * lines // (32 * lead))
                    for i in range(each):
                        down, across = divide((turn * each + i) * 32 + warp.lane, lines)
                        r = row * rows + down
                        c = across * line + (0 if span.period else tile * (chunks * span.chunk))
                        buffer = warp.arguments.buffers[span.buffer]
                        inside = (down < rows) & (r < buffer.rows) & (c < span.width)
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
        first, stop, step = self._items(arguments)
        if self.pingpong:
            with when(group == 0):
                self.pingpong_barrier_arrive(0, "mma")
        turns, height = (2, 64) if self.pingpong else (1, 128)
        offset = (index & (height // STRIP - 1)) * STRIP
        for item in loop(first + (group * step if self.pingpong else 0), stop, turns * step):
            if self.pingpong:  # skip the stages that the other group uses
                with when(item > first):
                    done[0] += self._total_depth(arguments, self._locate(arguments, item - step)[1])
            row, column = self._locate(arguments, item)
            rows = [row * self.tiling.rows + offset + r for r in range(0, self.tiling.rows, height)]

            def mainloop(column: Register = column) -> None:
                depth = self._total_depth(arguments, column)
                if self.pingpong:
                    self.pingpong_barrier_sync(group, "mma")
                self.mma(
                    pipeline, self._state(done[0], False), multiply, accumulator, None, depth, group
                )
                done[0] += depth

            for segment, tile in self._branches(column):
                self._tile(warp, segment, rows, tile, mainloop, accumulator)
        warp.drain()

    def _tile(
        self,
        warp: Warp,
        segment: Segment,
        rows: list[Register],
        tile: Register,
        mainloop: Callable[[], None],
        accumulator: Any,
    ) -> None:
        width = self.tiling.width(segment)
        chunks = width // segment.chunk
        places = [Place(row, tile * chunks + c) for row in rows for c in range(chunks)]

        def route(now: int, ahead: int) -> Place | None:
            return places[now + ahead] if now + ahead < len(places) else None

        warp.prime(loaded_tiles(segment), functools.partial(route, 0))
        strips = [Strip(warp, segment, row, segment.width % width != 0) for row in rows]
        strips[0].warm(tile * chunks, chunks)
        if self.pingpong:  # waiting is free here, and registers are scarce later
            for strip in strips:
                strip.begin()
        mainloop()
        for m, strip in enumerate(strips):
            if not self.pingpong:
                strip.begin()
            for c in range(chunks):
                values = []
                for start in range(c * segment.chunk, self.tiling.columns, width):
                    blocks = range(start // 8, (start + segment.chunk) // 8)
                    cells = [[(i, r, j) for j in blocks for i in range(2)] for r in range(2)]
                    values.append(Value([[accumulator[x, m, 0] for x in row] for row in cells]))
                strip.step(functools.partial(route, m * chunks + c), values)
            strip.finish(tile)
