"""Single instructions and control flow, as plain Python calls for use while a kernel is traced."""

# mypy: disable-error-code="attr-defined"
from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith, llvm, scf
from cutlass.cutlass_dsl import LoopUnroll, for_generate, yield_out

from coda_algebra.lower.device.operands import ITEM_BYTES

Register = Any
"""A CuTeDSL scalar."""

Store = tuple[Register, str, Sequence[Register], Register]
"""A `store` yet to be made: its address, dtype, values and condition."""

_CONSTRAINTS = {Int32: "r", Int64: "l", Float32: "f", Boolean: "b"}
_VECTORS = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}
_WIDEN = {
    "bf16": "{.reg .b32 t; shl.b32 t, $2, 16; mov.b32 $0, t;"
    " and.b32 t, $2, 0xffff0000; mov.b32 $1, t;}",
    "f16": "{.reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b;}",
}


def asm(text: str, results: Sequence[Any], *operands: Register, pure: bool = False) -> list[Any]:
    """Emit PTX, in which `$0, $1, ...` name the results and then the operands."""
    types = [kind.mlir_type for kind in results]
    constraints = [f"={_CONSTRAINTS[kind]}" for kind in results]
    constraints += [_CONSTRAINTS[type(x)] for x in operands] + ([] if pure else ["~{memory}"])
    several = len(types) > 1
    value = llvm.inline_asm(
        llvm.StructType.get_literal(types) if several else types[0] if types else None,
        [x.ir_value() for x in operands],
        text,
        ",".join(constraints),
        has_side_effects=not pure,
        is_align_stack=False,
        asm_dialect=llvm.AsmDialect.AD_ATT,
    )
    return [
        kind(llvm.extractvalue(kind.mlir_type, value, [i]) if several else value)
        for i, kind in enumerate(results)
    ]


@contextmanager
def when(condition: Register) -> Iterator[None]:
    """Run the block on the device only where `condition` holds."""
    if condition is True:
        yield
        return
    with ir.InsertionPoint(scf.IfOp(Boolean(condition).ir_value(), []).then_block):
        yield
        yield_out()


def loop(start: Register, stop: Register, step: Register = 1) -> Iterator[Any]:
    """Run the body as a loop on the device. Values that change live in `variables`."""
    for index in for_generate(Int32(start), Int32(stop), Int32(step), unroll=LoopUnroll(count=1)):
        yield Int32(index)
        yield_out()


def repeat(condition: Callable[[], Register]) -> Iterator[None]:
    """Run the body on the device for as long as `condition()` holds."""
    operation = scf.WhileOp([], [])
    with ir.InsertionPoint(operation.before.blocks.append()):
        scf.ConditionOp(Boolean(condition()).ir_value(), [])
    with ir.InsertionPoint(operation.after.blocks.append()):
        yield
        yield_out()


def variables(*values: Register) -> Any:
    """Registers that can be assigned inside `when` and `loop`."""
    cells = cute.make_rmem_tensor(len(values), type(values[0]))
    for i, value in enumerate(values):
        cells[i] = value
    return cells


def choose(condition: Register, a: Register, b: Register) -> Register:
    """`a if condition else b`, for operands of one type, of which `b` may be a Python number."""
    if isinstance(condition, bool):
        return a if condition else b
    kind = type(a)
    return kind(arith.select(Boolean(condition).ir_value(), a.ir_value(), kind(b).ir_value()))


def lesser(a: Register, b: Register) -> Register:
    """The smaller of two indices."""
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b)
    return Int32(arith.minsi(Int32(a).ir_value(), Int32(b).ir_value()))


def greater(a: Register, b: Register) -> Register:
    """The larger of two indices."""
    return Int32(arith.maxsi(Int32(a).ir_value(), Int32(b).ir_value()))


def divide(a: Register, b: Register) -> tuple[Register, Register]:
    """Quotient and remainder of indices that are not negative."""
    x, y = Int32(a).ir_value(), Int32(b).ir_value()
    return Int32(arith.divui(x, y)), Int32(arith.remui(x, y))


def exchange(value: Register, lanes: int) -> Register:
    """The value of the thread whose lane differs in the bits of `lanes`."""
    return cute.arch.shuffle_sync_bfly(value, lanes)


def unpack(words: Sequence[Register], dtype: str) -> list[Register]:
    """Split 32-bit words into the values that they hold. Floats become float32."""
    if dtype in _WIDEN:
        return [x for word in words for x in asm(_WIDEN[dtype], [Float32] * 2, word, pure=True)]
    if dtype == "bool":
        return [
            (word & (0xFF << 8 * i if i < 3 else -1 << 24)) != 0 for word in words for i in range(4)
        ]
    if dtype == "i64":
        pairs = zip(words[::2], words[1::2], strict=True)
        return [asm("mov.b64 $0, {$1, $2};", [Int64], *pair, pure=True)[0] for pair in pairs]
    return [word.bitcast(Float32) if dtype == "f32" else word for word in words]


def pack(values: Sequence[Register], dtype: str) -> list[Register]:
    """Round values to `dtype` and join them into 32-bit words."""
    if dtype in _WIDEN:
        floats = [*map(Float32, values), Float32(0)]
        convert = f"cvt.rn.{dtype}x2.f32 $0, $2, $1;"
        starts = range(0, len(values), 2)
        return [asm(convert, [Int32], *floats[i : i + 2], pure=True)[0] for i in starts]
    if dtype == "bool":
        bits = [choose(x, Int32(1 << 8 * (i % 4)), 0) for i, x in enumerate(values)]
        return [sum(bits[i + 1 : i + 4], bits[i]) for i in range(0, len(bits), 4)]
    if dtype == "i64":
        split = "mov.b64 {$0, $1}, $2;"
        return [word for x in values for word in asm(split, [Int32] * 2, Int64(x), pure=True)]
    return [Float32(x).bitcast(Int32) if dtype == "f32" else Int32(x) for x in values]


def _registers(first: int, count: int) -> str:
    names = ", ".join(f"${first + i}" for i in range(count))
    return names if count == 1 else f"{{{names}}}"


def load(space: str, address: Register, dtype: str, count: int = 1) -> list[Register]:
    """Read `count` adjacent values, 16 bytes at most, from `global` or `shared` memory."""
    return unpack(load_words(space, address, count * ITEM_BYTES[dtype]), dtype)[:count]


def load_words(space: str, address: Register, size: int) -> list[Register]:
    """Read `size` bytes, and leave them packed."""
    words = -(-size // 4)
    text = f"ld.{space}.{_VECTORS[size]} {_registers(0, words)}, [${words}];"
    return asm(text, [Int32] * words, address)


def store(
    space: str, address: Register, dtype: str, values: Sequence[Register], only: Register = True
) -> None:
    """Write adjacent values, 16 bytes at most, in the threads where `only` holds."""
    store_words(space, address, len(values) * ITEM_BYTES[dtype], pack(values, dtype), only)


def store_words(
    space: str, address: Register, size: int, words: Sequence[Register], only: Register = True
) -> None:
    """Write `size` bytes that are packed already."""
    text = f"@$0 st.{space}.{_VECTORS[size]} [$1], {_registers(2, len(words))};"
    asm(text, [], Boolean(only), address, *words)


def raise_to(address: Register, value: Register) -> None:
    """An atomic maximum of floats in global memory. The bits of negative ones order in reverse."""
    bits = value.bitcast(Int32)
    asm("@$0 red.global.max.s32 [$1], $2;", [], Boolean(bits >= 0), address, bits)
    asm("@$0 red.global.min.u32 [$1], $2;", [], Boolean(bits < 0), address, bits)


def prefetch(level: str, address: Register, only: Register = True) -> None:
    """Start bringing a line of global memory into the `L1` or `L2` cache."""
    asm(f"@$0 prefetch.global.{level} [$1];", [], Boolean(only), address)
