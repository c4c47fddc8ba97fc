"""Attention, norms and convolution, spelled as the compiler recognises them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .._core import Error
from . import shapes
from .graph import Extent, Value


def repeat_heads(x: Value, heads: Extent) -> Value:
    """Gives each of `heads` the one of x[..., groups, tokens, size] that its group shares."""
    *batch, groups, tokens, size = x.shape
    if groups == heads:
        return x
    if heads % groups != 0:
        raise Error(f"{heads} heads of queries cannot share {groups} of keys and values")
    apart = shapes.broadcast(
        shapes.unsqueeze(x, -3), (*batch, groups, heads // groups, tokens, size)
    )
    return shapes.reshape(apart, (*batch, heads, tokens, size))


def attention(
    q: Value,
    k: Value,
    v: Value,
    causal: bool = False,
    window: int | None = None,
    mask: Value | None = None,
    scale: float | None = None,
    first_query: Extent = 0,
    cap: float = 0,
) -> Value:
    """As PyTorch's scaled_dot_product_attention. A row that sees no key gives zeros.

    `first_query` is the position of that query among the keys. Scores are softly held within
    `cap`, unless that is 0.
    """
    if min(q.rank, k.rank, v.rank) >= 3 and q.shape[-3] != 1:
        k, v = repeat_heads(k, q.shape[-3]), repeat_heads(v, q.shape[-3])
    v = v.graph.assume(v, -2, k.shape[-2])  # A cache may give each a symbol of its own.
    scores = q.cast("f32") @ shapes.swap(k.cast("f32"))
    if scale is None and isinstance(size := q.shape[-1], int):
        scale = 1 / math.sqrt(max(size, 1))
    scores *= q.graph.scalar(q.shape[-1], "f32").op("rsqrt") if scale is None else scale
    if cap != 0:
        scores = (scores / cap).op("tanh") * cap
    if mask is not None:
        scores = (
            mask.where(scores, -math.inf) if mask.dtype == "bool" else scores + mask.cast("f32")
        )
    ahead = shapes.distances(q.graph, q.shape[-2], k.shape[-2])
    ahead = ahead if first_query == 0 else ahead - first_query
    if causal:
        scores = (ahead <= 0).where(scores, -math.inf)
    if window is not None:
        scores = ((ahead > -window) & (ahead < window)).where(scores, -math.inf)
    weights = scores.op("softmax")
    if mask is not None or window is not None:
        weights = scores.op("reduce_max", keepdims=True).op("eq", -math.inf).where(0, weights)
    return weights.cast(v.dtype) @ v


def norm(
    op: str, x: Value, axes: int, gain: Value | None, shift: Value | None, eps: float
) -> Value:
    """A layer_norm or an rms_norm over the last `axes`, which the gain and shift broadcast to."""
    last = x.shape[x.rank - axes :]
    count = shapes.count_of(last)
    given = [each for each in (gain, shift) if each is not None]
    dtype = x.dtype if all(each.dtype == x.dtype for each in given) else "f32"

    def flat(vector: Value | None, otherwise: int) -> Value | int:
        if vector is None:
            return otherwise
        return shapes.reshape(shapes.broadcast(vector.cast(dtype), last), [count])

    rows = shapes.reshape(x.cast(dtype), (*x.shape[: x.rank - axes], count))
    vectors = [flat(gain, 1), flat(shift, 0)] if op == "layer_norm" else [flat(gain, 1)]
    return shapes.reshape(rows.op(op, *vectors, eps=eps), x.shape).cast(x.dtype)


def windows(x: Value, axis: int, width: Extent, stride: int, dilation: int) -> Value:
    """Splits an axis into [positions, width]."""
    count = (x.shape[axis] - dilation * (width - 1) - 1) // stride + 1
    if stride == width and dilation == 1:  # patches, which are only a view
        whole = shapes.cut(x, axis, 0, count * width)
        return shapes.reshape(whole, (*x.shape[:axis], count, width, *x.shape[axis + 1 :]))
    starts = shapes.unsqueeze(x.graph.iota(count) * stride, 1)
    return shapes.take(x, axis, [starts + x.graph.iota(width) * dilation], from_end=False)


def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    strides: Sequence[int],
    padding: Sequence[tuple[Extent, Extent]],
    dilations: Sequence[int],
) -> Value:
    """Of x[batch, channels, ...] by weight[filters, channels, ...], as one matmul."""
    spatial = range(x.rank - 2)
    for k in reversed(spatial):
        x = shapes.pad(x, 2 + k, *padding[k], x.graph.scalar(0, x.dtype))
        x = windows(x, 2 + k, weight.shape[2 + k], strides[k], dilations[k])
    inner = [1, *[3 + 2 * k for k in spatial]]
    channels, width = weight.shape[1], weight.shape[-1]
    if isinstance(channels, int) and isinstance(width, int) and 1 < width < 8 <= channels:
        # Runs as short as a window's row copy slowly. With channels last, the copy is a transpose.
        inner = [*inner[1:], 1]
        weight = shapes.transpose(weight, [0, *[2 + k for k in spatial], 1])
    x = shapes.transpose(x, [0, *[2 + 2 * k for k in spatial], *inner])
    positions, depth = x.shape[1 : 1 + len(spatial)], shapes.count_of(weight.shape[1:])
    rows = shapes.reshape(x, [x.shape[0], shapes.count_of(positions), depth])
    y = rows @ shapes.swap(shapes.reshape(weight, [weight.shape[0], depth]))
    if bias is not None:
        y += bias
    return shapes.reshape(shapes.swap(y), [x.shape[0], weight.shape[0], *positions])
