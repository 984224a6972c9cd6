"""How a generated module declares a kernel: what its functions read and write, and its tiling.

A kernel works on chunks: 16 rows by a few columns, held by one warp. Four threads share a row
and take turns along it, `run` adjacent columns each. Tensor cores leave their results in runs of
two; taking every other column halves the run, and interleaving two values doubles it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

STRIP = 16  # rows in a chunk
DEPTH = 64  # of one stage of the mainloop
BAND = 256  # rows that a pair of blocks takes; a loop skips rows in multiples of this
PAIRS = 66  # of multiprocessors, on an H100 or an H200
RUN = 8  # neighbouring tiles that go to neighbouring pairs
IN_RUNS = RUN * RUN  # pairs that have a place in a run
LOW_COLUMNS = 32  # whose low bits lie together
MANY_PARTS = 64  # more partials than this to a row are merged by all of a block's warps
SHARED_BYTES = 226 * 1024  # of 227 KiB, less alignment
LOWEST = -3.4028234663852886e38  # of float32, and a usual value for a mask
ITEM_BYTES = {"bool": 1, "u8": 1, "bf16": 2, "f16": 2, "f32": 4, "i32": 4, "i64": 8}

HOLDS_BACK, FOLLOWS = 1, 2
"""How a launch overlaps its neighbours. A kernel lets the next one start early, unless it
`HOLDS_BACK` that start until its own blocks have left. A GEMM with runs would take GPCs in the
order they empty, so it starts early only if it `FOLLOWS` a kernel that holds it back."""

Reduction = Literal["sum", "max", "sumexp"]


@dataclass(frozen=True)
class Span:
    """`width` columns of a buffer from `column` on, visited `chunk` at a time."""

    buffer: str
    dtype: str
    width: int
    chunk: int
    column: int = 0
    run: int = 2
    period: int = 0  # if set, only this many columns are read, and they repeat across the width
    exists: int = 0  # if set, the buffer ends after so many of those, and the rest hold anything

    @property
    def stored(self) -> int:
        """Columns read from memory for each chunk."""
        return self.period or self.chunk


@dataclass(frozen=True)
class Tile(Span):
    """A value per row and column. It moves in boxes of 16 rows, through shared memory."""

    box: int = 0  # columns in a box; they take 16, 32, 64 or 128 bytes
    cyclic: bool = False  # the buffer has fewer rows than the kernel, and they repeat
    adds: bool = False  # in a loop, every chunk after the first adds to what the buffer holds
    low: str = ""  # a buffer with eight more bits of each bfloat16, and one row for 16 of these
    scattered: bool = False  # see `Chunk`

    @property
    def box_bytes(self) -> int:
        return self.box * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class Columns(Span):
    """A value per column, or per column and sequence: see `Rows`."""

    each: Number | None = None


@dataclass(frozen=True)
class Index(Span):
    """The number of each column, counted from `column`. It has no buffer."""


@dataclass(frozen=True)
class ColumnPartials(Span):
    """Sums over rows. The buffer has one row for every 16 rows summed.

    With `each`, every so many rows are a sequence, which has sums of its own. A strip's share of a
    sequence lies in the row whose number is the strip's plus the sequence's.
    """

    each: Number | None = None


@dataclass(frozen=True)
class Rows:
    """A value per row. With `each`, so many adjacent rows share one row of a cyclic buffer."""

    buffer: str
    dtype: str
    column: int = 0
    cyclic: bool = False
    scattered: bool = False  # see `Chunk`
    each: Number | None = None


@dataclass(frozen=True)
class Scalar:
    """One value in device memory."""

    buffer: str
    dtype: str
    column: int = 0


@dataclass(frozen=True)
class Number:
    """One value that the launch passes in."""

    buffer: str
    dtype: str


FIRST_ROW = Number("first row", "i64")
ATTEMPT = Number("attempt", "i32")


@dataclass(frozen=True)
class Cell:
    """One element of each row of a matrix. The function gives it as `put(column, value)`."""

    buffer: str
    dtype: str
    width: int


@dataclass(frozen=True)
class RowPartials:
    """A reduction of each row, as a `[count, rows]` float32 buffer. Reading merges the parts.

    For `sumexp`, the sum of `exp(x - max(x))`, the buffer holds `count` maxima, then `count` sums.
    """

    buffer: str
    how: Reduction
    count: int
    first: int = 0  # the part that a writing segment's first tile fills
    width: int = 0  # of the value that a writing segment reduces
    chunk: int = 0
    run: int = 2


@dataclass(frozen=True)
class Guard:
    """Checks an estimate of each row's maximum. The buffer starts as a copy of the estimate.

    Where a row's maximum is more than `margin` above it, the buffer gets the maximum and `flag` is
    set. The kernel's last argument counts its attempts: the second runs only if the flag is set.
    """

    buffer: str
    estimate: Rows
    margin: int
    flag: Scalar
    width: int
    chunk: int
    run: int = 2


Read = Tile | Columns | Index | ColumnPartials | Rows | Scalar | Number | RowPartials
Write = Tile | Columns | ColumnPartials | Rows | RowPartials | Cell | Guard


@dataclass(frozen=True)
class Factor:
    """A GEMM operand: a block of a buffer. `rows=None` stands for all of the buffer's rows."""

    buffer: str
    rows: int | None
    columns: int
    row: int = 0
    column: int = 0
    transposed: bool = False


@dataclass(frozen=True)
class Segment:
    """Columns that share one function: `function(*accumulators, *reads)` returns the writes.

    Accumulator `j` is the sum over `i` of `left[i] @ right[j][i]`. With a `stack`, the segment has
    up to so many times the kernel's rows, and only its tiles may differ from row to row.
    """

    function: Callable[..., Any]
    width: int
    chunk: int
    reads: Sequence[Read]
    writes: Sequence[Write]
    left: Sequence[Factor] = ()
    right: Sequence[Sequence[Factor]] = ()
    after: bool = False  # it reads partials that earlier segments of the kernel wrote
    stack: int = 1

    @property
    def operands(self) -> list[Read | Write | Factor]:
        pairs = ((x, getattr(x, "each", None)) for x in (*self.reads, *self.writes))
        own = [x for pair in pairs for x in pair if x]
        return [*own, *self.left, *(x for xs in self.right for x in xs)]

    @property
    def tiles(self) -> list[Tile]:
        return [x for x in (*self.reads, *self.writes) if isinstance(x, Tile)]


@dataclass(frozen=True)
class Chunk:
    """A kernel inside a loop: its last argument is the number of the chunk's first row.

    `live` names a buffer with one integer. Rows from that number on may be left alone.
    The buffer of a `scattered` read has all of the loop's rows, and `order` says which comes when.
    """

    live: str = ""
    order: str = ""


@dataclass(frozen=True)
class Staging:
    """Each warp's shared memory: slots for boxes on their way in and out.

    In a GEMM, boxes also wait in `held` registers, so that they move during a mainloop.
    With `evicts`, L2 drops the boxes' lines first, so that it keeps the right operand.
    """

    slot_bytes: int
    loads: int
    stores: int
    held: int = 0
    evicts: bool = False

    @property
    def bytes(self) -> int:
        return self.slot_bytes * (self.loads + self.stores)


@dataclass(frozen=True)
class GemmTiling:
    """Pairs of blocks share a tile of the right operand and take `rows` rows each.

    Without `pingpong`, two warp groups take half of the rows each. The first runs `stagger` stages
    alone, and the second repeats those alone at the end. Each hides the other's epilogue then.

    With `relay`, pairs that the last wave leaves idle take over a part of the others' depth. The
    kernel's last buffer is then float32 scratch memory, of the shape `scratch`.
    """

    dtype: str
    rows: int
    columns: int
    pingpong: bool  # two warp groups take turns: one's epilogue hides under the other's mainloop
    stages: int
    slab: int  # tiles across that go down all rows together, while L2 keeps their right operand
    staging: Staging
    stagger: int = 0
    relay: bool = False

    @property
    def scratch(self) -> tuple[int, int]:
        """A row for each strip of one wave: a line for its mark, and then its sums."""
        return PAIRS * BAND // STRIP, 32 + STRIP * self.columns

    @property
    def handover(self) -> int:
        """The time to leave a tile's sums in memory, in stages. Adding them takes twice as long."""
        return 2 + 512 // self.columns

    def width(self, segment: Segment) -> int:
        """Columns of each accumulator in one tile."""
        return self.columns // len(segment.right)

    def parts(self, segment: Segment) -> int:
        """Tiles across the segment."""
        return -(-segment.width // self.width(segment))

    def across(self, segment: Segment) -> int:
        """Its tiles for each band of the kernel's rows."""
        return self.parts(segment) * segment.stack

    def most_pairs(self, rows: Any, segments: Sequence[Segment]) -> Any:
        """How many it can keep busy, with halves of tiles and with a relay."""
        shares = 1 if self.pingpong else 4 if self.relay else 2
        return bands(rows) * shares * sum(map(self.across, segments))


def bands(rows: Any) -> Any:
    return (rows + BAND - 1) // BAND


def leading_stages(depth: Any, busy: Any, idle: Any, handover: Any) -> Any:
    """How many stages of each `busy` pair's item the `idle` pairs can sum and pass on in time."""
    turns = (busy + idle - 1) // idle
    return (depth - turns * handover) // (turns + 1)


@dataclass(frozen=True)
class RowTiling:
    """`blocks` blocks of `warps` warps share 16 rows, and take turns at their chunks."""

    warps: int
    blocks: int
    staging: Staging

    def parts(self, segment: Segment) -> int:
        """Warps that have a share of the segment."""
        return min(self.warps * self.blocks, -(-segment.width // segment.chunk))


@dataclass(frozen=True)
class ColumnTiling:
    """A block of `threads` threads merges the partials of `columns` columns."""

    threads: int = 512
    columns: int = 8
    narrow: int = 0  # a segment of at most this width has four columns to a block

    def share(self, segment: Segment) -> int:
        """A block's columns."""
        return 4 if segment.width <= self.narrow else self.columns


@dataclass(frozen=True)
class Pairing:
    """Finds each row a partner, so that swapping partners brings the live rows to the front.

    The buffers are a flag for each row, the partners, two int32 of scratch for each row, and the
    count of live rows. A row that can stay is its own partner.
    """


@dataclass(frozen=True)
class Swapping:
    """Swaps rows in place. The buffers are the matrix as bytes, the partners, and the count.

    With `restores`, the live rows go back, and the dead ones become zero.
    """

    restores: bool = False


@dataclass(frozen=True)
class Transposing:
    """Copies the bits of matrices into their transposes. The kernel's rows count the matrices.

    The buffers are the source and the target. Each has its matrices one below the other.
    """

    dtype: str


Tiling = GemmTiling | RowTiling | ColumnTiling
