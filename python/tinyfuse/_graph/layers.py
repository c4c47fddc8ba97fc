"""Norms and convolution, spelled as the compiler recognises them."""

from __future__ import annotations

from collections.abc import Sequence

from . import shapes
from .graph import Extent, Value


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
