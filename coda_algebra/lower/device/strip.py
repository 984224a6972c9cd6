"""One warp runs a segment's function along 16 rows: the epilogue, and the body of a row kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cutlass import Float32, Int32

from coda_algebra.lower.device.low_bits import LowBits
from coda_algebra.lower.device.operands import (
    ITEM_BYTES,
    STRIP,
    Cell,
    ColumnPartials,
    Columns,
    Guard,
    Index,
    Number,
    Read,
    RowPartials,
    Rows,
    Scalar,
    Segment,
    Span,
    Tile,
)
from coda_algebra.lower.device.partials import Condensed, Merge, Running, start_merges
from coda_algebra.lower.device.ptx import (
    Register,
    Store,
    choose,
    divide,
    exchange,
    lesser,
    load,
    loop,
    prefetch,
    raise_to,
    store,
    when,
)
from coda_algebra.lower.device.staging import Place, Warp
from coda_algebra.lower.device.values import Value, each


def loaded_tiles(segment: Segment) -> list[Tile]:
    """The tiles that it reads, and the totals that TMA cannot add to."""
    return [x for x in segment.tiles if x in segment.reads or (x.adds and x.low)]


class Strip:
    """Creating it starts the loads of per-row values; `begin`, `step`s and `finish` follow.

    With `overhang`, the warp may visit chunks that lie wholly past the segment's last column.
    """

    def __init__(
        self,
        warp: Warp,
        segment: Segment,
        row: Register,
        overhang: bool,
        condensed: Condensed | None = None,
    ) -> None:
        self.warp, self.segment, self.row, self.overhang = warp, segment, row, overhang
        self.buffers = warp.arguments.buffers
        self.rows = [row + warp.line + 8 * r for r in range(2)]
        self.live = [row < warp.arguments.rows for row in self.rows]
        self.inside = [lesser(row, warp.arguments.rows - 1) for row in self.rows]
        self.merges = {}
        for x in (x for x in segment.reads if isinstance(x, RowPartials)):
            source = (condensed or {}).get(x, (x, self.buffers[x.buffer]))
            self.merges[x] = [Merge(*source, row, warp.quad) for row in self.inside]
        self.known: dict[Read, Value] = {
            x: self._rows(x) if isinstance(x, Rows) else warp.arguments.scalar(x)
            for x in segment.reads
            if isinstance(x, Rows | Scalar | Number)
        }
        self.tables = {
            x: self._cycled(x) if x.each else [0] for x in segment.reads if isinstance(x, Columns)
        }
        start_merges([merge for pair in self.merges.values() for merge in pair])
        self.lows: dict[Tile, LowBits] = {}
        self.waiting: list[Store] = []

    def _cycled(self, operand: Rows | Columns) -> list[Register]:
        """The rows of a cyclic buffer that this thread's rows read."""
        sequences = (self.warp.arguments.sequence(operand.each, row) for row in self.inside)
        return [divide(x, self.buffers[operand.buffer].rows)[1] for x in sequences]

    def _rows(self, operand: Rows) -> Value:
        buffer = self.buffers[operand.buffer]
        rows = self._cycled(operand) if operand.cyclic else self.inside
        rows = [self.warp.arguments.source(row) for row in rows] if operand.scattered else rows
        addresses = [buffer.address(operand.dtype, row, operand.column) for row in rows]
        return Value([load("global", address, operand.dtype) for address in addresses])

    def warm(self, chunk: Register, chunks: int) -> None:
        """Start bringing the per-column values of some chunks into the cache."""
        for span, (row, *_) in self.tables.items():
            column = self.warp.lane * (128 // ITEM_BYTES[span.dtype])
            wanted = column < (span.period or chunks * span.chunk)
            column += 0 if span.period else chunk * span.chunk
            address = self.buffers[span.buffer].address(span.dtype, row, span.column + column)
            prefetch("L1", address, wanted & (column < span.width))

    def load_low_bits(self, chunk: Register, chunks: int) -> None:
        """Start loading those of the chunks that the next steps visit."""
        split = (x for x in self.segment.tiles if x.low)
        self.lows = {x: LowBits(x, self.warp, self.row, chunk, chunks) for x in split}

    def begin(self) -> None:
        for operand, pair in self.merges.items():
            self.known[operand] = Value([[merge.result()] for merge in pair])
        self.running = {
            x: [Running(x.how if isinstance(x, RowPartials) else "max") for _ in self.rows]
            for x in self.segment.writes
            if isinstance(x, RowPartials | Guard)
        }

    def step(
        self,
        place: Place,
        take: Callable[[], dict[Tile, Value]],
        accumulators: Sequence[Value] = (),
    ) -> dict[Tile, Value]:
        """Compute a chunk, and write all results but its tiles. `take` gives the loaded ones."""
        segment, values = self.segment, dict(self.known)
        values.update(
            {x: self._columns(x, place) for x in segment.reads if isinstance(x, Columns | Index)}
        )
        values.update(take().items())
        values.update({x: low.refined(values[x]) for x, low in self.lows.items()})
        operands = [self._repeated(x, values[x]) for x in segment.reads]
        results = segment.function(*accumulators, *operands)
        tiles = {}
        for target, result in zip(segment.writes, results, strict=True):
            value = each(lambda x: x, result)
            if isinstance(target, Tile):
                tiles[target] = value + values[target] if target.low else value
                if target.low:
                    self.waiting += self.lows[target].stores(tiles[target])
            elif isinstance(target, RowPartials | Guard):
                self._reduce_rows(target, value, place)
            elif isinstance(target, ColumnPartials):
                self._reduce_columns(target, value, place)
            else:
                assert isinstance(target, Rows | Cell)
                self._store_per_row(target, value, place)
        return tiles

    def _store_per_row(self, target: Rows | Cell, value: Value, place: Place) -> None:
        for r, row in enumerate(self.rows):
            only = self.live[r] & (self.warp.quad == 0) & (place.chunk == 0)
            column = value.row(r)[0] if isinstance(target, Cell) else target.column
            if isinstance(target, Cell):
                only &= (column >= 0) & (column < target.width)
            address = self.buffers[target.buffer].address(target.dtype, row, column)
            store("global", address, target.dtype, value.row(r)[-1:], only)

    def flush(self) -> None:
        """Make a chunk's plain stores once its boxes have left, whose fence would wait for them."""
        for arguments in self.waiting:
            store("global", *arguments)
        self.waiting.clear()

    def finish(self, part: Register) -> None:
        """Leave the row reductions as the partials numbered `part`."""
        for operand, pair in self.running.items():
            for r, running in enumerate(pair):
                only = self.live[r] & (self.warp.quad == 0)
                if isinstance(operand, Guard):
                    self._check(operand, running.result()[0], r, only)
                else:
                    running.leave(operand, self.buffers[operand.buffer], part, self.rows[r], only)

    def _check(self, guard: Guard, top: Register, r: int, only: Register) -> None:
        (estimate,) = self.known[guard.estimate].row(r)
        with when(only & (top - estimate > guard.margin)):
            raise_to(self.buffers[guard.buffer].address("f32", self.rows[r], 0), top)
            store("global", self.buffers[guard.flag.buffer].base, "i32", [Int32(1)])

    @staticmethod
    def _repeated(operand: Read, value: Value) -> Value:
        if isinstance(operand, Span) and operand.period:
            return Value([row * (operand.chunk // operand.period) for row in value.rows])
        return value

    def _column(self, first: Register, run: int, register: Register) -> Register:
        """The column of one of this thread's registers, in the chunk that starts at `first`."""
        lap, offset = (divmod if isinstance(register, int) else divide)(register, run)
        return Int32(first + self.warp.quad * run) + (lap * 4 * run + offset)

    def _columns(self, span: Columns | Index, place: Place) -> Value:
        first = 0 if span.period else place.chunk * span.chunk
        columns = [self._column(first, span.run, i) for i in range(span.stored // 4)]
        if isinstance(span, Index):
            return Value([[column + span.column for column in columns]])
        count = min(span.run, 16 // ITEM_BYTES[span.dtype])
        end = span.exists or span.width
        count = 1 if end % count or span.column % count else count
        ragged = span.exists or (not span.period and (self.overhang or span.width % span.chunk))
        buffer, size = self.buffers[span.buffer], ITEM_BYTES[span.dtype]
        found = Value([[] for _ in self.tables[span]])
        for i in range(0, len(columns), count):
            column, skip = columns[0], i // span.run * 4 * span.run + i % span.run
            if ragged:
                column, skip = lesser(columns[i], end - count), 0
            for row, registers in zip(self.tables[span], found.rows, strict=True):
                address = buffer.address(span.dtype, row, span.column + column) + skip * size
                registers += load("global", address, span.dtype, count)
        return found

    def _reduce_rows(self, target: RowPartials | Guard, value: Value, place: Place) -> None:
        first = place.chunk * target.chunk
        for r, running in enumerate(self.running[target]):
            registers = list(map(Float32, value.row(r)))
            if target.width % target.chunk:
                registers = [
                    choose(self._column(first, target.run, i) < target.width, x, running.neutral)
                    for i, x in enumerate(registers)
                ]
            running.add(registers, first < target.width if self.overhang else True)

    def _reduce_columns(self, target: ColumnPartials, value: Value, place: Place) -> None:
        arguments, strip = self.warp.arguments, divide(self.row, STRIP)[0]
        if not target.each:
            self.waiting += self._sums(target, value, place, self.live, strip)
            return
        ends = self.row, lesser(self.row + STRIP, arguments.rows) - 1
        first, last, *own = (arguments.sequence(target.each, x) for x in (*ends, *self.rows))

        def of_sequence(number: Register) -> list[Store]:
            return self._sums(target, value, place, [x == number for x in own], strip + number)

        self.waiting += of_sequence(first)
        for number in loop(first + 1, last + 1):
            for part in of_sequence(number):
                store("global", *part)

    def _sums(
        self,
        target: ColumnPartials,
        value: Value,
        place: Place,
        counted: Sequence[Register],
        part: Register,
    ) -> list[Store]:
        """The stores that leave the sums of the `counted` rows as one part."""
        upper, lower = ([choose(counted[r], Float32(x), 0) for x in value.row(r)] for r in (0, 1))
        sums, first = [a + b for a, b in zip(upper, lower, strict=True)], Int32(0)
        for lanes in (4, 8, 16):  # each exchange also halves the columns that a thread keeps
            if len(sums) % 2:
                sums = [x + exchange(x, lanes) for x in sums]
                continue
            half, high = len(sums) // 2, (self.warp.lane & lanes) != 0
            pairs = zip(sums[:half], sums[half:], strict=True)
            sums = [choose(high, b, a) + exchange(choose(high, a, b), lanes) for a, b in pairs]
            first += choose(high, Int32(half), 0)
        buffer, stores = self.buffers[target.buffer], list[Store]()
        for i, total in enumerate(sums):
            column = self._column(place.chunk * target.chunk, target.run, first + i)
            only = (column < target.width) & (self.row < self.warp.arguments.rows)
            address = buffer.address("f32", part, target.column + column)
            stores.append((address, "f32", [total], only))
        return stores
