"""ATen's reductions, matmuls, norms, pooling and attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from .._core import Error, provably_le
from .._graph import arithmetic, layers, pooling, shapes
from .._graph.attention import Attention
from .._graph.graph import Extent, Operand, Value
from .ops_pointwise import compute
from .registry import Call, Result, lowers

Dims = int | Sequence[int] | None
Sizes = int | Sequence[int]
_Number = TypeVar("_Number", bound=Extent)


def _axes(x: Value, dim: Dims) -> Sequence[int]:
    """No axes means all of them."""
    axes = [dim] if isinstance(dim, int) else dim
    return axes if axes and x.rank > 0 else range(x.rank)


def _register_reduction(names: str, op: str) -> None:
    @lowers(names)
    def lower(call: Call, x: Value, dim: Dims = None, keepdim: bool = False, **_: object) -> Value:
        return arithmetic.reduce(op, call.value(x), _axes(x, dim), keepdim)


_register_reduction("sum sum.dim_IntList prims.sum", "reduce_sum")
_register_reduction("mean mean.dim", "reduce_mean")
_register_reduction("amax max", "reduce_max")
_register_reduction("amin min", "reduce_min")


@lowers("any any.dim any.dims")
def any_of(call: Call, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    if dim == []:  # here, unlike elsewhere, it means none
        return call.value(x)
    if 0 in x.shape:
        return shapes.broadcast(call.value(False), call.shape)
    return arithmetic.reduce("reduce_max", call.value(x), _axes(x, dim), keepdim)


@lowers("argmax")
def argmax(call: Call, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return arithmetic.reduce("argmax", x, _axes(x, dim), keepdim)


@lowers("argmin")
def argmin(call: Call, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return argmax(call, arithmetic.reversed_order(x), dim, keepdim)


@lowers("max.dim")
def largest(call: Call, x: Value, dim: int, keepdim: bool = False) -> Result:
    return arithmetic.reduce("reduce_max", x, _axes(x, dim), keepdim), argmax(call, x, dim, keepdim)


@lowers("min.dim")
def least(call: Call, x: Value, dim: int, keepdim: bool = False) -> Result:
    return arithmetic.reduce("reduce_min", x, _axes(x, dim), keepdim), argmin(call, x, dim, keepdim)


def _spread(
    x: Value, dim: Dims, correction: float | None, keepdim: bool, is_root: bool
) -> tuple[Value, Value]:
    """The variance or its root, and the mean, in f32."""
    axes, wide = _axes(x, dim), x.cast("f32")
    count = shapes.count_of([x.shape[axis] for axis in axes])
    unit = x.graph.scalar(1, "f32")
    # Squares, or their sum, could leave the range of f32 where the result does not. A power of 2
    # is exact, and only a root needs one that takes a pass over the values.
    if x.dtype != "f16" and not is_root:
        bits = count.bit_length() if isinstance(count, int) else 32
        unit = x.graph.scalar(2.0 ** (bits // 2 + 1), "f32")
        wide *= x.graph.scalar(1, "f32") / unit
    elif x.dtype != "f16" and provably_le(1, count):
        most = arithmetic.reduce("reduce_max", wide.op("abs"), axes, True)
        unit = (most > 2.0**48).where(2.0**80, (most < 2.0**-32).where(2.0**-80, unit))
        wide *= x.graph.scalar(1, "f32") / unit
    mean = arithmetic.reduce("reduce_mean", wide, axes, True)
    squares = arithmetic.reduce("reduce_sum", (wide - mean) * (wide - mean), axes, True)
    degrees = x.graph.scalar(count, "f32") - (1 if correction is None else correction)
    variance = squares / degrees.op("max", 0)
    spread, mean = variance.op("sqrt") * unit if is_root else variance * unit * unit, mean * unit
    dropped = () if keepdim else axes
    return shapes.squeeze(spread, dropped), shapes.squeeze(mean, dropped)


def _register_spread(names: str, is_root: bool, has_mean: bool) -> None:
    @lowers(names)
    def lower(
        call: Call,
        x: Value,
        dim: Dims = None,
        correction: float | None = None,
        keepdim: bool = False,
    ) -> Result:
        results = _spread(x, dim, correction, keepdim, is_root)
        return results if has_mean else results[0]


_register_spread("var.correction prims.var", is_root=False, has_mean=False)
_register_spread("var_mean.correction", is_root=False, has_mean=True)
_register_spread("std.correction", is_root=True, has_mean=False)
_register_spread("std_mean.correction", is_root=True, has_mean=True)


@lowers("linalg_vector_norm")
def vector_norm(
    call: Call, x: Value, ord: float = 2, dim: Dims = None, keepdim: bool = False, **_: object
) -> Value:
    sizes, axes = x.cast("f32").op("abs"), _axes(x, dim)
    if abs(ord) == float("inf"):
        return arithmetic.reduce("reduce_max" if ord > 0 else "reduce_min", sizes, axes, keepdim)
    terms = arithmetic.power(sizes, ord) if ord != 0 else sizes.op("ne", 0).cast("f32")
    return arithmetic.power(arithmetic.reduce("reduce_sum", terms, axes, keepdim), 1 / (ord or 1))


@lowers("cumsum")
def running_sum(call: Call, x: Value, dim: int, **_: object) -> Value:
    return arithmetic.running_sum(call.value(x), dim) if x.rank > 0 else call.value(x)


def _register_softmax(op: str) -> None:
    @lowers(f"_{op}")
    def lower(call: Call, x: Value, dim: int, half_to_float: bool) -> Value:
        return shapes.reshape(call.value(x), x.shape or [1]).op(op, axis=dim)


_register_softmax("softmax")
_register_softmax("log_softmax")


def _unflattened(x: Value, kept: int) -> Value:
    """PyTorch joins the leading axes before a matmul. The passes see more with them apart."""
    source = x.reshaped
    if source is not None and source.rank > x.rank and source.shape[-kept:] == x.shape[-kept:]:
        return source
    return x


@lowers("mm")
def matmul(call: Call, a: Value, b: Value) -> Value:
    return _unflattened(a, 1) @ b


@lowers("bmm")
def batch_matmul(call: Call, a: Value, b: Value) -> Value:
    batch = max((_unflattened(each, 2).shape[:-2] for each in (a, b)), key=len)
    if a.shape[0] != b.shape[0]:
        return a @ b
    return shapes.reshape(a, (*batch, *a.shape[1:])) @ shapes.reshape(b, (*batch, *b.shape[1:]))


@lowers("addmm")
def addmm(call: Call, bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    def scaled(x: Value, factor: Operand) -> Value:
        return x if factor == 1 else compute(call, lambda x, factor: x * factor, x, factor)

    product = scaled(matmul(call, a, b) if bias.rank < 2 else a @ b, alpha)
    return product if beta == 0 else product + scaled(bias, beta)


@lowers("native_layer_norm")
def layer_norm(
    call: Call,
    x: Value,
    shape: Sequence[Extent],
    gain: Value | None,
    shift: Value | None,
    eps: float,
) -> Result:
    # The statistics are spelled as the norm spells its own, so the compiler works them out once.
    rows = shapes.reshape(x, (*x.shape[: x.rank - len(shape)], shapes.count_of(shape))).cast("f32")
    mean = rows.op("reduce_mean", keepdims=True)
    variance = ((rows - mean) * (rows - mean)).op("reduce_mean", keepdims=True)
    normalised = layers.norm("layer_norm", x, len(shape), gain, shift, eps)
    return normalised, mean, (variance + eps).op("rsqrt")


@lowers("_native_batch_norm_legit_no_training")
def batch_norm(
    call: Call,
    x: Value,
    gain: Value | None,
    shift: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    eps: float,
) -> Result:
    def by_channel(vector: Value) -> Value:
        return shapes.along(vector.cast("f32"), 1, x.rank)

    y = (x.cast("f32") - by_channel(mean)) * (by_channel(variance) + eps).op("rsqrt")
    y = y if gain is None else y * by_channel(gain)
    return y if shift is None else y + by_channel(shift), None, None


def _for_each_axis(numbers: _Number | Sequence[_Number], axes: int) -> list[_Number]:
    """One number may serve them all."""
    given = [*numbers] if isinstance(numbers, Sequence) else [numbers]
    return given * (axes // len(given))


@lowers("convolution")
def convolution(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[Extent],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: object,
    groups: int,
) -> Value:
    if transposed or groups != 1:
        raise Error("it is transposed or has groups")
    sides = [(each, each) for each in _for_each_axis(padding, x.rank - 2)]
    strides, dilations = (_for_each_axis(each, x.rank - 2) for each in (stride, dilation))
    return layers.convolution(x, weight, bias, strides, sides, dilations)


def _register_pooling(axes: int) -> None:
    def windows(call: Call, width: Sizes, stride: Sizes, *rest: Sizes) -> list[pooling.Window]:
        numbers = [_for_each_axis(each, axes) for each in (width, stride or width, *rest)]
        return [pooling.Window(*each) for each in zip(call.shape[-axes:], *numbers, strict=True)]

    # The result's shape already has the effect of ceil_mode.

    @lowers(f"max_pool{axes}d_with_indices")
    def largest(
        call: Call,
        x: Value,
        kernel_size: Sizes,
        stride: Sizes = (),
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
    ) -> Result:
        if any(user.args[1] == 1 and user.users for user in call.node.users):
            raise Error("the indices of its maxima are used")
        return pooling.largest(x, windows(call, kernel_size, stride, padding, dilation)), None

    @lowers(f"avg_pool{axes}d")
    def average(
        call: Call,
        x: Value,
        kernel_size: Sizes,
        stride: Sizes = (),
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Value:
        each = windows(call, kernel_size, stride, padding)
        return pooling.average(x, each, count_include_pad, divisor_override)

    @lowers(f"_adaptive_avg_pool{axes}d")
    def adaptive_average(call: Call, x: Value, output_size: object) -> Value:
        return pooling.adaptive_average(x, call.shape[-axes:])


_register_pooling(2)
_register_pooling(3)


@lowers("scaled_dot_product_attention")
def attention(
    call: Call,
    q: Value,
    k: Value,
    v: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    if dropout_p != 0:
        raise Error("it has dropout. For inference, call eval() on the model.")
    return own_attention(call, q, k, v, is_causal, None, attn_mask, scale)


def _register_attention_kernel(name: str, *parameters: str) -> None:
    """What scaled_dot_product_attention has become, if PyTorch chose a kernel as it traced."""

    @lowers(name)
    def lower(call: Call, q: Value, k: Value, v: Value, *given: object, **named: object) -> Result:
        options = {"attn_mask": named.pop("attn_bias", None)} | named
        options |= dict(zip(parameters, given, strict=False))
        for unused in ("compute_log_sumexp", "return_debug_mask"):
            options.pop(unused, None)
        result = attention(call, q, k, v, **options)  # type: ignore[arg-type]
        return [result, *[None] * (len(call.node.meta["val"]) - 1)]


_MASKED = ("attn_mask", "compute_log_sumexp", "dropout_p", "is_causal", "return_debug_mask")
_register_attention_kernel("_scaled_dot_product_flash_attention", *_MASKED[2:])
_register_attention_kernel("_scaled_dot_product_flash_attention_for_cpu", *_MASKED[2:])
_register_attention_kernel("_scaled_dot_product_efficient_attention", *_MASKED)
_register_attention_kernel("_scaled_dot_product_cudnn_attention", *_MASKED)


@lowers("tinyfuse.attention")
def own_attention(
    call: Call,
    q: Value,
    k: Value,
    v: Value,
    causal: bool,
    window: int | None,
    mask: Value | None,
    scale: float | None,
) -> Value:
    return Attention(q, k, v, causal, window, mask, scale).result()


@lowers("tinyfuse.attention_forward")
def attention_forward(call: Call, order: object, *arguments: Any) -> Result:  # noqa: ANN401
    return Attention(*arguments).result_and_log_sums()


@lowers("tinyfuse.attention_backward")
def attention_backward(
    call: Call,
    incoming: Value,
    result: Value,
    log_sums: Value,
    wanted: Sequence[bool],
    order: object,
    *arguments: Any,  # noqa: ANN401
) -> Result:
    return Attention(*arguments).gradients(incoming, result, log_sums, wanted)
