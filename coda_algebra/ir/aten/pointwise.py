"""Elementwise ATen operators. Each keeps PyTorch's gradient at its kinks."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import torch

from coda_algebra.ir import build as b
from coda_algebra.ir import composites as c
from coda_algebra.ir.aten.layout import chunk
from coda_algebra.ir.aten.registry import (
    Unsupported,
    add,
    aligned,
    arbitrary,
    broadcasting,
    converted,
    div,
    mul,
    sub,
    translates,
    verifier_only,
    where,
    widened,
)
from coda_algebra.ir.constants import exact
from coda_algebra.ir.node import Node, Operand

_SHARES_TIES = torch.__version__ >= "2.14.0.dev0"
"""Before, `clamp`, `fmax` and `fmin` gave their first operand the whole gradient at a tie."""


def _on_booleans(function: Callable[..., Node]) -> Callable[..., Node]:
    def handler(*operands: Operand) -> Node:
        if b.result_dtype(*operands) != torch.bool:
            raise Unsupported("bitwise operators are translated for booleans only")
        return function(*aligned(*operands))

    return handler


translates("bitwise_and __and__")(_on_booleans(b.logical_and))
translates("bitwise_or __or__")(_on_booleans(b.logical_or))
translates("bitwise_xor __xor__")(_on_booleans(b.ne))
translates("bitwise_not")(_on_booleans(b.logical_not))


def _scaled(x: Operand, alpha: Any) -> Operand:
    if alpha == 1:
        return x
    return mul(x, alpha) if isinstance(x, Node) else exact(x) * exact(alpha)


@translates("add")
def _add(x: Operand, y: Operand, alpha: Any = 1) -> Node:
    return add(x, _scaled(y, alpha))


@translates("sub subtract")
def _sub(x: Operand, y: Operand, alpha: Any = 1) -> Node:
    return sub(x, _scaled(y, alpha))


@translates("rsub")
def _rsub(x: Operand, y: Operand, alpha: Any = 1) -> Node:
    return sub(y, _scaled(x, alpha))


@translates("div divide")
def _div(x: Operand, y: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode is not None:
        raise Unsupported(f"division with rounding_mode={rounding_mode!r}")
    return div(x, y)


@translates("addcmul")
def _addcmul(x: Node, y: Node, z: Node, value: Any = 1) -> Node:
    return add(x, _scaled(mul(y, z), value))


@translates("addcdiv")
def _addcdiv(x: Node, y: Node, z: Node, value: Any = 1) -> Node:
    return add(x, _scaled(div(y, z), value))


@translates("pow")
def _pow(x: Operand, exponent: Operand) -> Node:
    if isinstance(exponent, Node) and exponent.op == "const":
        exponent = exponent.attrs[0]
    if not isinstance(exponent, Node) and isinstance(exact(exponent), Fraction):
        return b.pow(x, exponent)
    if not b.result_dtype(x, exponent).is_floating_point:
        raise Unsupported("an integer to a power that may be negative")
    base = b.as_node(x)
    if base.op != "const" or not base.attrs[0] > 0:
        raise Unsupported(
            "a power needs a constant exponent or a base that is known to be positive"
        )
    return power_of_positive(base, exponent)


def power_of_positive(base: Operand, exponent: Operand) -> Node:
    """`exp(exponent * log(base))`."""
    dtype = torch.promote_types(b.result_dtype(base, exponent), torch.float32)
    return b.exp(mul(exponent, b.log(b.cast(base, dtype))))


def clamp(x: Node, min: Operand = None, max: Operand = None) -> Node:
    """On a bound, the gradient goes to `x`."""
    x, low, high = aligned(x, min, max)
    if isinstance(low, Node) and high is not None and b.detach(low) is not low:
        low = b.where(b.lt(low, high), low, b.detach(low))  # equal bounds get no gradient
    if low is not None:
        x = b.where(b.lt(x, low), low, x)
    return x if high is None else b.where(b.gt(x, high), high, x)


@translates("clamp clip")
def _clamp(x: Node, min: Operand = None, max: Operand = None) -> Node:
    """On a bound, `x` gets no gradient, or half of it if the bound is a tensor."""
    if not _SHARES_TIES:
        return clamp(x, min, max)
    x, low, high = aligned(x, min, max)
    if not (isinstance(low, Node) or isinstance(high, Node)):
        x = x if low is None else b.where(b.le(x, low), low, x)
        return x if high is None else b.where(b.ge(x, high), high, x)
    if low is None or high is None:
        return b.minimum(x, high) if low is None else b.maximum(x, low)
    pinned = b.where(b.lt(x, low), low, b.where(b.gt(x, high), high, x))
    return b.where(b.eq(low, high), pinned, b.minimum(b.maximum(x, low), high))


translates("clamp_min")(lambda x, low: _clamp(x, low, None))
translates("clamp_max")(lambda x, high: _clamp(x, None, high))


@translates("threshold")
def _threshold(x: Node, limit: Any, value: Any) -> Node:
    if not x.dtype.is_floating_point:
        raise Unsupported("a threshold on integers, which truncates its limit")
    return b.where(b.le(x, limit), value, x)


@translates("hardtanh")
def _hardtanh(x: Node, low: Any = -1, high: Any = 1) -> Node:
    return b.where(b.le(x, low), low, b.where(b.ge(x, high), high, x))


@translates("masked_fill")
def _masked_fill(x: Node, mask: Node, value: Operand) -> Node:
    if not isinstance(value, Node):
        value = b.const(value, x.dtype)
    return where(mask, b.cast(value, x.dtype), x)


@translates("leaky_relu")
def _leaky_relu(x: Node, slope: Any = 0.01) -> Node:
    return b.where(b.gt(x, 0), x, x * slope)


@translates("elu")
def _elu(x: Node, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Node:
    below = (b.exp(clamp(x, None, 0) * input_scale) - 1) * alpha
    return b.where(b.gt(x, 0), x, below) * scale


@translates("softplus")
def _softplus(x: Node, beta: Any = 1, threshold: Any = 20) -> Node:
    scaled = widened(x) * beta
    smooth = b.log(b.exp(clamp(scaled, None, threshold)) + 1) / beta
    return b.where(b.gt(scaled, threshold), x, b.cast(smooth, x.dtype))


@translates("gelu")
def _gelu(x: Node, approximate: str = "none") -> Node:
    wide = widened(x)
    if approximate == "tanh":
        step = b.tanh((wide + wide**3 * 0.044715) * math.sqrt(2 / math.pi))
    else:
        step = b.erf(wide * math.sqrt(0.5))
    return b.cast(wide * 0.5 * (step + 1), x.dtype)


@translates("glu")
def _glu(x: Node, dim: int = -1) -> Node:
    value, gate = chunk(x, 2, dim)
    return value * b.sigmoid(gate)


@translates("logaddexp")
def logaddexp(x: Node, y: Node) -> Node:
    x, y = aligned(x, y)
    shift = b.detach(b.maximum(x, y))
    return shift + b.log(b.exp(x - shift) + b.exp(y - shift))


@translates("_to_copy to.dtype to.dtype_layout")
def _to(x: Node, dtype: torch.dtype | None = None, *flags: Any, **options: Any) -> Node:
    return converted(x, dtype)


translates("to.device")(lambda x, device, dtype, *flags, **options: b.cast(x, dtype))
translates("type_as to.other")(lambda x, other, *flags, **options: b.cast(x, other.dtype))
translates("convert_element_type")(b.cast)
translates("clone contiguous alias lift_fresh lift_fresh_copy positive")(lambda x: x)


@translates("dropout")
def _dropout(x: Node, p: float, train: bool) -> Node:
    if train and p:
        raise Unsupported("dropout is random")
    return x


_DIRECT: dict[str, Callable[..., Any]] = {
    "mul multiply": b.mul,
    "true_divide": b.div,
    "neg negative": b.neg,
    "abs absolute": b.abs,
    "exp": b.exp,
    "log": b.log,
    "tanh": b.tanh,
    "sigmoid special_expit": b.sigmoid,
    "erf special_erf": b.erf,
    "sin": b.sin,
    "cos": b.cos,
    "sqrt": c.sqrt,
    "rsqrt": c.rsqrt,
    "relu": c.relu,
    "silu": c.silu,
    "sign sgn": c.sign,
    "maximum max.other": b.maximum,
    "minimum min.other": b.minimum,
    "lt less": b.lt,
    "le less_equal": b.le,
    "gt greater": b.gt,
    "ge greater_equal": b.ge,
    "eq": b.eq,
    "ne not_equal": b.ne,
    "logical_and": b.logical_and,
    "logical_or": b.logical_or,
    "logical_not": b.logical_not,
    "logical_xor": lambda x, y: b.ne(b.cast(x, torch.bool), b.cast(y, torch.bool)),
    "where.self where.ScalarSelf where.ScalarOther where.Scalar": b.where,
    "detach": b.detach,
    "square": lambda x: x**2,
    "reciprocal": lambda x: x**-1,
    "expm1": lambda x: b.exp(x) - 1,
    "exp2": lambda x: b.exp(x * math.log(2)),
    "log1p": lambda x: b.log(x + 1),
    "log2": lambda x: b.log(x) / math.log(2),
    "log10": lambda x: b.log(x) / math.log(10),
    "erfc": lambda x: 1 - b.erf(x),
    "special_ndtr": lambda x: (b.erf(x * math.sqrt(0.5)) + 1) / 2,
    "tan": lambda x: b.sin(x) / b.cos(x),
    "sinh": lambda x: (b.exp(x) - b.exp(x * -1.0)) / 2,  # booleans have no `-x`
    "cosh": lambda x: (b.exp(x) + b.exp(x * -1.0)) / 2,
    "hypot": lambda x, y: c.sqrt(x**2 + y**2),
    "lerp": lambda x, y, weight: x + weight * (y - x),
    "relu6": lambda x: _hardtanh(x, 0, 6),
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    "mish": lambda x: x * b.tanh(_softplus(x)),
    "log_sigmoid": lambda x: -logaddexp(-x, b.const(0, x.dtype)),
    "log_sigmoid_forward": lambda x: (-logaddexp(-x, b.const(0, x.dtype)), x),
    "log_sigmoid_backward": lambda grad, x, _: grad * b.sigmoid(-x),
    "sigmoid_backward": lambda grad, y: grad * (y * (1 - y)),
    "tanh_backward": lambda grad, y: grad * (1 - y**2),
    "threshold_backward": lambda grad, x, limit: b.where(b.le(x, limit), 0, grad),
}
for _names, _function in _DIRECT.items():
    translates(_names)(broadcasting(_function))


@verifier_only("logit")
def _logit(x: Node, eps: Any = None) -> Node:
    x = x if eps is None else clamp(x, eps, 1 - exact(eps))
    return b.log(x / (1 - x))


@verifier_only("celu")
def _celu(x: Node, alpha: Any = 1.0) -> Node:
    return _elu(x, alpha, 1, 1 / exact(alpha))


@verifier_only("softshrink")
def _softshrink(x: Node, limit: Any = 0.5) -> Node:
    return c.relu(x - limit) - c.relu(-x - limit)


@verifier_only("hardshrink")
def _hardshrink(x: Node, limit: Any = 0.5) -> Node:
    return b.where(b.le(b.abs(x), limit), 0, x)


def _signbit(x: Operand) -> Node:
    """The reals have one zero, so which of the two floats it is must not matter."""
    if not isinstance(x, Node):
        return b.const(math.copysign(1, x) < 0)
    negative = b.lt(x, 0)
    if not x.dtype.is_floating_point:
        return negative
    return b.logical_or(negative, b.logical_and(b.eq(x, 0), arbitrary("sign of zero", negative)))


@verifier_only("copysign")
def _copysign(x: Node, y: Operand) -> Node:
    dtype = b.result_dtype(x, y)
    size = b.cast(b.abs(x), dtype if dtype.is_floating_point else torch.get_default_dtype())
    return where(_signbit(y), -size, size)


@verifier_only("nan_to_num")
def _nan_to_num(x: Node, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Node:
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(x.dtype).max
    y = b.where(b.eq(x, math.inf), largest if posinf is None else posinf, x)
    y = b.where(b.eq(x, -math.inf), -largest if neginf is None else neginf, y)
    return b.where(b.ne(x, x), nan or 0, y)


def _skipping_nan(extremum: Callable[[Node, Node], Node]) -> Callable[[Node, Node], Node]:
    def handler(x: Node, y: Node) -> Node:
        chosen = extremum(x, y) if _SHARES_TIES else b.where(b.eq(x, y), x, extremum(x, y))
        return b.where(b.ne(x, x), y, b.where(b.ne(y, y), x, chosen))

    return handler


def _sinc(x: Node) -> Node:
    angle = x * math.pi
    return b.where(b.eq(x, 0), 1, b.sin(angle) / angle)


_RARER: dict[str, Callable[..., Any]] = {
    "isnan": lambda x: b.ne(x, x),
    "isposinf": lambda x: b.eq(x, math.inf),
    "isneginf": lambda x: b.eq(x, -math.inf),
    "isinf": lambda x: b.logical_or(b.eq(x, math.inf), b.eq(x, -math.inf)),
    "atanh": lambda x: b.log((1 + x) / (1 - x)) / 2,
    "asinh": lambda x: b.log(x + c.sqrt(x**2 + 1)),
    "acosh": lambda x: b.log(x + c.sqrt(x**2 - 1)),
    "sinc": _sinc,
    "signbit": _signbit,
    "heaviside": lambda x, at_zero: b.where(b.eq(x, 0), at_zero, b.cast(b.gt(x, 0), x.dtype)),
    "fmax": _skipping_nan(b.maximum),
    "fmin": _skipping_nan(b.minimum),
    "deg2rad": lambda x: x * math.pi / 180,
    "rad2deg": lambda x: x * 180 / math.pi,
    "logaddexp2": lambda x, y: logaddexp(x * math.log(2), y * math.log(2)) / math.log(2),
    "special_xlog1py": lambda x, y: b.where(b.eq(x, 0), 0, x * b.log(b.add(y, 1))),
    "special_entr": lambda x: b.where(b.eq(x, 0), 0, -x * b.log(x)),
    "special_log_ndtr": lambda x: b.log(_DIRECT["special_ndtr"](x)),
    "special_erfcx": lambda x: b.exp(x**2) * (1 - b.erf(x)),
}
for _names, _function in _RARER.items():
    verifier_only(_names)(broadcasting(_function))
