"""ATen's pointwise ops, with PyTorch's promotion of types."""

from __future__ import annotations

import math

import torch

from .._arrays import FLOATS, HALVES
from .._core import Error, Size
from .._graph import arithmetic
from .._graph.arithmetic import Function, in_steps, named
from .._graph.graph import Operand, Value
from .registry import Call, lowers
from .tensors import name_of


def _fits(call: Call, operand: Operand) -> bool:
    if isinstance(operand, Value):
        return operand.dtype != "f32"
    exact = None if isinstance(operand, Size) else call.value(operand).known
    return exact is not None and float(exact) == operand


def compute(call: Call, function: Function, *operands: Operand) -> Value:
    """In the result's type. Like PyTorch, it does not round a number to 16 bits first."""
    widens = call.dtype in HALVES and not all(_fits(call, operand) for operand in operands)
    dtype = "f32" if widens else call.dtype
    return function(*[call.value(operand, dtype) for operand in operands]).cast(call.dtype)


def _on_bools(name: str, otherwise: str | None = None) -> Function:
    def function(x: Value, *others: Value) -> Value:
        if x.dtype != "bool" and otherwise is None:
            raise Error("it is supported only on bool")
        return x.op(name if x.dtype == "bool" or otherwise is None else otherwise, *others)

    return function


def _sign(x: Value) -> Value:
    """That of NaN is 0."""
    return x if x.dtype == "bool" else (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


_multiply = _on_bools("and", "mul")

_SAME_NAME = "neg abs exp log sqrt rsqrt sin cos tanh erf floor relu sigmoid silu"
_ARITHMETIC: dict[str, Function] = {name: named(name) for name in _SAME_NAME.split()} | {
    "reciprocal": arithmetic.reciprocal,
    "ceil": arithmetic.ceil,
    "trunc": arithmetic.truncate,
    "round": arithmetic.round_to_even,
    "frac": lambda x: x - arithmetic.truncate(x),
    "sign": _sign,
    "log1p": arithmetic.log1p,
    "expm1": arithmetic.expm1,
    "log2": in_steps(lambda x: x.op("log") / math.log(2)),
    "log10": in_steps(lambda x: x.op("log") / math.log(10)),
    "exp2": lambda x: x.graph.op("pow", 2, x),
    "tan": arithmetic.tan,
    "mul.Tensor mul.Scalar": _multiply,
    "pow.Tensor_Tensor pow.Scalar": named("pow"),
    "minimum min.other": named("min"),
    "maximum max.other": named("max"),
    "bitwise_not": _on_bools("not"),
    "bitwise_and.Tensor bitwise_and.Scalar": _on_bools("and"),
    "bitwise_or.Tensor bitwise_or.Scalar": _on_bools("or"),
    "bitwise_xor.Tensor bitwise_xor.Scalar": _on_bools("ne"),
    "logical_not": named("not"),
    "logical_and": named("and"),
    "logical_or": named("or"),
    "logical_xor": named("ne"),
}


def _register_arithmetic(names: str, function: Function) -> None:
    @lowers(names)
    def lower(call: Call, *operands: Operand) -> Value:
        return compute(call, function, *operands)


def _register_comparison(name: str) -> None:
    @lowers(f"{name}.Tensor {name}.Scalar")
    def lower(call: Call, a: Operand, b: Operand) -> Value:
        given = [each.meta["val"] if hasattr(each, "meta") else each for each in call.node.args]
        kinds = {torch.SymInt: 0, torch.SymFloat: 0.0}  # any number of the same kind will do
        dtype = name_of(torch.result_type(*[kinds.get(type(each), each) for each in given]))
        return call.value(a, dtype).op(name, call.value(b, dtype))


for _names, _function in _ARITHMETIC.items():
    _register_arithmetic(_names, _function)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _register_comparison(_name)


def _sum(call: Call, function: Function, a: Operand, b: Operand, alpha: Operand) -> Value:
    if isinstance(alpha, int | float) and alpha == 1:
        return compute(call, function, a, b)
    return compute(call, lambda a, b, alpha: function(a, _multiply(b, alpha)), a, b, alpha)


@lowers("add.Tensor add.Scalar")
def add(call: Call, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return _sum(call, _on_bools("or", "add"), a, b, alpha)


@lowers("sub.Tensor sub.Scalar")
def sub(call: Call, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return _sum(call, named("sub"), a, b, alpha)


def _divisor(call: Call, x: Value) -> Value:
    """PyTorch refuses an integer 0 only on the CPU, so code for a GPU may mask out its result."""
    return arithmetic.checked_divisor(x) if call.node.meta["val"].is_cpu else x


# Unlike other arithmetic, the remainders round a number to 16 bits first.


@lowers("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")
def remainder(call: Call, a: Operand, b: Operand) -> Value:
    a = call.value(a)
    return arithmetic.signed_zero(a.op("mod", _divisor(call, call.value(b))), a)


@lowers("fmod.Tensor fmod.Scalar")
def fmod(call: Call, a: Operand, b: Operand) -> Value:
    return arithmetic.truncated_remainder(call.value(a), _divisor(call, call.value(b)))


def _floor_quotient(a: Value, b: Value) -> Value:
    if a.dtype not in FLOATS:
        return a / b

    # Flooring a / b would give 10 for 1 // 0.1, whose exact quotient is just under it.
    def exact(a: Value, b: Value) -> Value:
        whole = arithmetic.round_to_even((a - arithmetic.truncated_remainder(a, b)) / b)
        is_below = a.op("mod", b).op("ne", 0) & (a < 0).op("ne", b < 0)
        floored = arithmetic.signed_zero(is_below.where(whole - 1, whole), a / b)
        return b.op("eq", 0).where(a / b, floored)

    return arithmetic.in_f32(exact, a, b)


@lowers("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def div(call: Call, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    modes = {None: named("div"), "floor": _floor_quotient, "trunc": arithmetic.truncated_quotient}
    return compute(call, lambda a, b: modes[rounding_mode](a, _divisor(call, b)), a, b)


@lowers("floor_divide floor_divide.Scalar")
def floor_divide(call: Call, a: Operand, b: Operand) -> Value:
    return div(call, a, b, "floor")


@lowers("pow.Tensor_Scalar")
def power(call: Call, x: Value, exponent: Operand) -> Value:
    if isinstance(exponent, int | float):
        return arithmetic.power(call.value(x), exponent)
    return compute(call, named("pow"), x, exponent)


@lowers("round.decimals")
def round_to_decimals(call: Call, x: Value, decimals: int) -> Value:
    def rounded(x: Value) -> Value:
        factor = 10.0 ** abs(decimals)
        if decimals < 0:
            return arithmetic.round_to_even(x / factor) * factor
        return arithmetic.round_to_even(x * factor) / factor

    return arithmetic.in_f32(rounded, x)


@lowers("clamp clamp.Tensor")
def clamp(call: Call, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    x = call.value(x)
    x = x if min is None else x.op("max", call.value(min))
    return x if max is None else x.op("min", call.value(max))


@lowers("where.self")
def where(call: Call, condition: Value, a: Value, b: Value) -> Value:
    return condition.where(call.value(a), call.value(b))


@lowers("gelu")
def gelu(call: Call, x: Value, approximate: str = "none") -> Value:
    return x.op("gelu", approximate=True) if approximate == "tanh" else x.op("gelu")


@lowers("isnan")
def is_nan(call: Call, x: Value) -> Value:
    return arithmetic.is_nan(x)


@lowers("isinf")
def is_infinite(call: Call, x: Value) -> Value:
    return arithmetic.is_infinite(x)
