"""ONNX's pointwise ops."""

from __future__ import annotations

import math
from functools import reduce

from .._arrays import FLOATS
from .._core import Error
from .._graph import arithmetic, shapes
from .._graph.arithmetic import Function, in_f32, in_steps, named
from .._graph.graph import Value
from .registry import Call, Result, dtype_of, lowers


def _of_many(name: str) -> Function:
    return lambda *values: reduce(named(name), values)


def _whole_quotient(a: Value, b: Value) -> Value:
    return arithmetic.truncated_quotient(a, arithmetic.checked_divisor(b))


def _unit_interval(x: Value) -> Value:
    return x.op("max", 0).op("min", 1)


_SAME_NAME = "Neg Abs Exp Log Sqrt Sin Cos Tanh Erf Floor Relu Sigmoid Add Sub Mul Not And Or Where"
_PLAIN: dict[str, Function] = {name: named(name.lower()) for name in _SAME_NAME.split()} | {
    "Identity": lambda x: x,
    "Equal": named("eq"),
    "Less": named("lt"),
    "LessOrEqual": named("le"),
    "Greater": named("gt"),
    "GreaterOrEqual": named("ge"),
    "Xor": named("ne"),
    "Min": _of_many("min"),
    "Max": _of_many("max"),
    "Sum": _of_many("add"),
    "Mean": in_steps(lambda *values: _of_many("add")(*values) / len(values)),
    "Div": lambda a, b: a / b if a.dtype in FLOATS else _whole_quotient(a, b),
    "Reciprocal": arithmetic.reciprocal,
    "Ceil": arithmetic.ceil,
    "Round": arithmetic.round_to_even,
    "Sign": arithmetic.sign,
    "IsNaN": arithmetic.is_nan,
    "Softplus": arithmetic.softplus,
    "Tan": arithmetic.tan,
    "Softsign": in_steps(lambda x: x / (x.op("abs") + 1)),
    "Mish": in_steps(lambda x: x * arithmetic.softplus(x).op("tanh")),
    "HardSwish": in_steps(lambda x: x * _unit_interval(x / 6 + 0.5)),
    "PRelu": lambda x, slope: (x < 0).where(x * slope, x),
}


def _register(name: str, function: Function) -> None:
    @lowers(name)
    def lower(call: Call, *inputs: Value) -> Value:
        return function(*inputs)


for _name, _function in _PLAIN.items():
    _register(_name, _function)


def _convert(call: Call, x: Value, dtype: str) -> Value:
    call.get("saturate"), call.get("round_mode")  # which concern only 8-bit floats
    return x.cast(dtype)


@lowers("Cast")
def cast(call: Call, x: Value) -> Value:
    return _convert(call, x, dtype_of(call.need("to")))


@lowers("CastLike")
def cast_like(call: Call, x: Value, like: Value) -> Value:
    return _convert(call, x, like.dtype)


@lowers("Pow")
def power(call: Call, x: Value, exponent: Value) -> Value:
    known = exponent.known
    is_number = known is not None and known.size == 1 and known.dtype != object
    if known is not None and is_number and x.dtype in FLOATS and exponent.rank <= x.rank:
        return arithmetic.power(x, float(known.item()))
    dtype = "f32" if x.dtype in FLOATS or exponent.dtype in FLOATS else "i64"
    result = x.cast(dtype).op("pow", exponent.cast(dtype))
    if dtype == "f32" and x.dtype not in FLOATS:  # a whole power may come out just under itself
        is_whole = exponent.op("floor").op("eq", exponent) & (exponent >= 0)
        exact = x.cast("i64").op("pow", exponent.cast("i64"))
        return is_whole.where(exact.cast(x.dtype), result.cast(x.dtype))
    return result.cast(x.dtype)


@lowers("Mod")
def remainder(call: Call, a: Value, b: Value) -> Value:
    b = arithmetic.checked_divisor(b)
    return arithmetic.truncated_remainder(a, b) if call.get("fmod") else a.op("mod", b)


@lowers("Clip")
def clip(call: Call, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    for op, given, name in (("max", low, "min"), ("min", high, "max")):
        if (bound := call.get(name) if given is None else given) is not None:
            x = x.op(op, bound)
    return x


@lowers("IsInf")
def is_infinite(call: Call, x: Value) -> Value:
    found = shapes.full(call.graph, x.shape, False, "bool")
    for name, infinity in (("detect_positive", math.inf), ("detect_negative", -math.inf)):
        if call.get(name, 1):
            found |= x.op("eq", infinity)
    return found


@lowers("Gelu")
def gelu(call: Call, x: Value) -> Value:
    call.only("approximate", "none", "tanh")
    return x.op("gelu", approximate=call.get("approximate") == "tanh")


@lowers("Swish")
def swish(call: Call, x: Value) -> Value:
    return in_f32(lambda x: x * (x * call.get("alpha", 1.0)).op("sigmoid"), x)


@lowers("LeakyRelu")
def leaky_relu(call: Call, x: Value) -> Value:
    return in_f32(lambda x: (x < 0).where(x * call.get("alpha", 0.01), x), x)


@lowers("Elu")
def elu(call: Call, x: Value) -> Value:
    return in_f32(lambda x: (x < 0).where(arithmetic.expm1(x) * call.get("alpha", 1.0), x), x)


@lowers("HardSigmoid")
def hard_sigmoid(call: Call, x: Value) -> Value:
    return in_f32(lambda x: _unit_interval(x * call.get("alpha", 0.2) + call.get("beta", 0.5)), x)


@lowers("Dropout")
def dropout(
    call: Call, x: Value, ratio: Value | None = None, trains: Value | None = None
) -> Result:
    call.get("ratio"), call.get("seed")  # which concern only training
    if any(call.integers("training_mode", trains) or ()):
        raise Error("it is in training mode")
    return x, shapes.full(call.graph, x.shape, True, "bool") if call.opset >= 10 else None
