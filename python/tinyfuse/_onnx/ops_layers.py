"""ONNX's reductions, matmuls, norms, convolution and attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from .._arrays import FLOATS
from .._core import Error, larger
from .._graph import arithmetic, layers, shapes
from .._graph.arithmetic import in_f32
from .._graph.attention import Attention
from .._graph.graph import Extent, Value
from .einsum import contract
from .registry import Call, Result, dtype_of, lowers

Reduce = Callable[[str, Value], Value]


def _extreme(op: str, x: Value, reduce: Reduce) -> Value:
    """The largest of nothing is the least that its type holds."""
    if 0 not in x.shape or x.dtype not in (*FLOATS, "bool"):
        return reduce(op, x)
    shape = reduce("reduce_sum", x.cast("f32")).shape
    is_max = op == "reduce_max"
    nothing = not is_max if x.dtype == "bool" else -math.inf if is_max else math.inf
    return shapes.full(x.graph, shape, nothing, x.dtype)


def _as_float(function: Callable[[Value, Reduce], Value]) -> Callable[[Value, Reduce], Value]:
    def apply(x: Value, reduce: Reduce) -> Value:
        if x.dtype not in FLOATS:
            raise Error(f"it is not supported on {x.dtype}")
        return in_f32(lambda x: function(x, reduce), x)

    return apply


_REDUCTIONS: dict[str, Callable[[Value, Reduce], Value]] = {
    "Sum": lambda x, reduce: reduce("reduce_sum", x),
    "Mean": lambda x, reduce: reduce("reduce_mean", x),
    "Max": lambda x, reduce: _extreme("reduce_max", x, reduce),
    "Min": lambda x, reduce: _extreme("reduce_min", x, reduce),
    "L1": lambda x, reduce: reduce("reduce_sum", x.op("abs")),
    "SumSquare": lambda x, reduce: in_f32(lambda x: reduce("reduce_sum", x * x), x),
    "L2": _as_float(lambda x, reduce: reduce("reduce_sum", x * x).op("sqrt")),
    "LogSum": _as_float(lambda x, reduce: reduce("reduce_sum", x).op("log")),
}


def _register_reduction(name: str, function: Callable[[Value, Reduce], Value]) -> None:
    @lowers(f"Reduce{name}")
    def lower(call: Call, x: Value, axes: Value | None = None) -> Value:
        unnamed = [] if call.get("noop_with_empty_axes") else range(x.rank)
        along, keeps = call.integers("axes", axes) or unnamed, bool(call.get("keepdims", 1))
        return function(x, lambda op, x: arithmetic.reduce(op, x, along, keeps))


for _name, _function in _REDUCTIONS.items():
    _register_reduction(_name, _function)


@lowers("ArgMax")
def argmax(call: Call, x: Value) -> Value:
    axis, keeps = call.get("axis", 0), bool(call.get("keepdims", 1))
    if not call.get("select_last_index"):
        return arithmetic.reduce("argmax", x, [axis], keeps)
    from_end = arithmetic.reduce("argmax", shapes.cut(x, axis, step=-1), [axis], keeps)
    return call.graph.op("sub", x.shape[axis] - 1, from_end)


@lowers("ArgMin")
def argmin(call: Call, x: Value) -> Value:
    return argmax(call, arithmetic.reversed_order(x))


@lowers("CumSum")
def running_sum(call: Call, x: Value, axis: Value) -> Value:
    (along,) = call.integers("axis", axis) or []
    return arithmetic.running_sum(x, along, bool(call.get("exclusive")), bool(call.get("reverse")))


def _register_softmax(name: str, op: str) -> None:
    @lowers(name)
    def lower(call: Call, x: Value) -> Value:
        if call.opset >= 13:
            return x.op(op, axis=call.get("axis", -1))
        axis = shapes.axis_of(call.get("axis", 1), x.rank)  # and all after it, as one
        rows = shapes.reshape(x, [*x.shape[:axis], shapes.count_of(x.shape[axis:])])
        return shapes.reshape(rows.op(op), x.shape)


_register_softmax("Softmax", "softmax")
_register_softmax("LogSoftmax", "log_softmax")


@lowers("MatMul")
def matmul(call: Call, a: Value, b: Value) -> Value:
    return a @ b


@lowers("Gemm")
def gemm(call: Call, a: Value, b: Value, bias: Value | None = None) -> Value:
    def scaled(x: Value, factor: float) -> Value:
        return x if factor == 1 else in_f32(lambda x: x * factor, x)

    a, b = (shapes.swap(x) if call.get(f"trans{name}") else x for name, x in (("A", a), ("B", b)))
    product, beta = scaled(a @ b, call.get("alpha", 1)), call.get("beta", 1)
    return product if bias is None or beta == 0 else product + scaled(bias, beta)


@lowers("Einsum")
def einsum(call: Call, *operands: Value) -> Value:
    return contract(call.need("equation"), operands)


@lowers("LpNormalization")
def normalise(call: Call, x: Value) -> Value:
    call.only("p", 2, 1)
    axis = call.get("axis", -1)

    def unit(x: Value) -> Value:
        length = _REDUCTIONS[f"L{call.get('p', 2)}"](
            x, lambda op, x: x.op(op, axis=axis, keepdims=True)
        )
        return length.op("eq", 0).where(0, x / length)

    return in_f32(unit, x)


def _norm(call: Call, op: str, x: Value, gain: Value, shift: Value | None) -> tuple[Value, range]:
    call.only("stash_type", 1)
    axes = range(shapes.axis_of(call.get("axis", -1), x.rank), x.rank)
    eps = call.get("epsilon", 1e-5)
    if all(each is None or each.rank <= len(axes) for each in (gain, shift)):
        return layers.norm(op, x, len(axes), gain, shift, eps), axes
    scaled = layers.norm(op, x, len(axes), None, None, eps) * gain
    return scaled if shift is None else scaled + shift, axes


@lowers("LayerNormalization")
def layer_norm(call: Call, x: Value, gain: Value, shift: Value | None = None) -> Result:
    result, axes = _norm(call, "layer_norm", x, gain, shift)
    if not any(call.outputs[1:]):
        return result
    mean = arithmetic.reduce("reduce_mean", x.cast("f32"), axes, True)
    centred = x.cast("f32") - mean
    variance = arithmetic.reduce("reduce_mean", centred * centred, axes, True)
    return result, mean, (variance + call.get("epsilon", 1e-5)).op("rsqrt")


@lowers("RMSNormalization")
def rms_norm(call: Call, x: Value, gain: Value) -> Value:
    return _norm(call, "rms_norm", x, gain, None)[0].cast(gain.dtype)


@lowers("Conv")
def convolution(call: Call, x: Value, weight: Value, bias: Value | None = None) -> Value:
    call.only("group", 1)
    call.only("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    call.get("kernel_shape")  # which the weight has too
    axes, mode = x.rank - 2, call.get("auto_pad", "NOTSET")
    strides, dilations = (call.get(name, [1] * axes) for name in ("strides", "dilations"))
    pads = call.get("pads", [0] * 2 * axes)
    sides: list[tuple[Extent, Extent]] = list(zip(pads[:axes], pads[axes:], strict=True))
    for k in range(axes) if mode.startswith("SAME") else ():
        size, reach = x.shape[2 + k], (weight.shape[2 + k] - 1) * dilations[k] + 1
        total = larger((size - 1) // strides[k] * strides[k] + reach - size, 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        sides[k] = (before, total - before)
    return layers.convolution(x, weight, bias, strides, sides, dilations)


def _split_heads(x: Value, heads: int) -> Value:
    """From [batch, tokens, heads * size] to [batch, heads, tokens, size]."""
    return shapes.swap(shapes.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 1, 2)


def _join_heads(x: Value) -> Value:
    batch, heads, tokens, size = x.shape
    return shapes.reshape(shapes.swap(x, 1, 2), (batch, tokens, heads * size))


@lowers("Attention")
def attention(
    call: Call,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    lengths: Value | None = None,
) -> Sequence[Value]:
    call.get("qk_matmul_output_mode")  # of an output that is refused
    dtype_of(call.get("softmax_precision", 1))  # which is f32 here, whatever it says
    call.only("left_window_size", -1)
    call.only("right_window_size", -1)
    if lengths is not None:
        raise Error("nonpad_kv_seqlen is not supported")
    is_flat, counts = q.rank == 3, (call.get("q_num_heads"), call.get("kv_num_heads"))
    if is_flat:
        q = _split_heads(q, counts[0] or call.need("q_num_heads"))
        k, v = (_split_heads(each, counts[1] or call.need("kv_num_heads")) for each in (k, v))
    is_causal, offset = bool(call.get("is_causal")), 0 if past_k is None else past_k.shape[2]
    if past_k is not None and past_v is not None:
        k, v = shapes.concat([past_k, k], 2), shapes.concat([past_v, v], 2)
    if mask is not None and call.opset >= 24 and isinstance(k.shape[2] - mask.shape[-1], int):
        fill = call.graph.scalar(False if mask.dtype == "bool" else -math.inf, mask.dtype)
        mask = shapes.pad(mask, -1, 0, k.shape[2] - mask.shape[-1], fill)
    scale, cap = call.get("scale"), call.get("softcap", 0)
    result = Attention(q, k, v, is_causal, None, mask, scale, offset, cap).result()
    return _join_heads(result) if is_flat else result, k, v


@lowers("RotaryEmbedding")
def rotate(call: Call, x: Value, cos: Value, sin: Value, positions: Value | None = None) -> Value:
    is_flat, count = x.rank == 3, call.get("num_heads")
    heads = _split_heads(x, count or call.need("num_heads")) if is_flat else x
    size = call.get("rotary_embedding_dim") or heads.shape[-1]
    cos, sin = (
        shapes.unsqueeze(
            table if positions is None else shapes.take(table, 0, [positions], from_end=False), 1
        )
        for table in (cos, sin)
    )
    # Partners are neighbours, or half a head apart.
    axis, pairs = (-1, (size // 2, 2)) if call.get("interleaved") else (-2, (2, size // 2))
    paired = shapes.reshape(shapes.cut(heads, -1, 0, size), (*heads.shape[:3], *pairs))
    a, b = shapes.select(paired, axis, 0), shapes.select(paired, axis, 1)
    turned = [shapes.unsqueeze(each, axis) for each in (cos * a - sin * b, sin * a + cos * b)]
    rotated = shapes.reshape(shapes.concat(turned, axis), (*heads.shape[:3], size))
    result = shapes.concat([rotated, shapes.cut(heads, -1, size)], -1)
    return _join_heads(result) if is_flat else result
