"""Attention and its gradients, spelled as the compiler recognises them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

from .._core import Error
from . import arithmetic, shapes
from .graph import Extent, Operand, Value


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


def _sum_to(gradient: Value, x: Value) -> Value:
    """Sums over the axes along which x was broadcast."""
    shape = (*[1] * (gradient.rank - x.rank), *x.shape)
    axes = [k for k, size in enumerate(shape) if size == 1 and gradient.shape[k] != 1]
    summed = arithmetic.reduce("reduce_sum", gradient, axes, True) if axes else gradient
    return shapes.reshape(summed, x.shape).cast(x.dtype)


def _sum_groups(gradient: Value, x: Value) -> Value:
    """Undoes repeat_heads too."""
    if x.rank >= 3 and x.shape[-3] not in (1, gradient.shape[-3]):
        *batch, heads, tokens, size = gradient.shape
        apart = shapes.reshape(gradient, (*batch, x.shape[-3], heads // x.shape[-3], tokens, size))
        gradient = apart.op("reduce_sum", axis=-3)
    return _sum_to(gradient, x)


@dataclass(frozen=True)
class Attention:
    """As PyTorch's scaled_dot_product_attention. A row that sees no key gives zeros."""

    q: Value
    k: Value
    v: Value
    causal: bool = False
    window: int | None = None
    mask: Value | None = None
    scale: float | None = None
    first_query: Extent = 0  # the position of that query among the keys
    cap: float = 0  # that scores are softly held within, unless it is 0

    def result(self) -> Value:
        return self._weigh(self._logits())

    def result_and_log_sums(self) -> tuple[Value, Value]:
        """The second, [..., queries, 1], is all that `gradients` needs of the softmax."""
        logits = self._centred(self._logits())
        result = self._weigh(logits)
        top = logits.op("reduce_max", keepdims=True)
        log_sums = top + (logits - top).op("exp").op("reduce_sum", keepdims=True).op("log")
        if self._may_mask_rows():
            log_sums = top.op("eq", -math.inf).where(-math.inf, log_sums)
        return result, log_sums

    def gradients(
        self, incoming: Value, result: Value, log_sums: Value, wanted: Sequence[bool]
    ) -> list[Value]:
        """Those that are wanted of q, k, v and the mask, given that of the result."""
        assert self.cap == 0
        k, v = self._for_each_head()
        if self._may_mask_rows():
            log_sums = log_sums.op("eq", -math.inf).where(math.inf, log_sums)
        weights = (self._centred(self._logits()) - log_sums).op("exp")
        wide = incoming.cast("f32")
        deltas = (wide * result.cast("f32")).op("reduce_sum", keepdims=True)
        of_logits = weights * (wide @ shapes.swap(v.cast("f32")) - deltas)
        narrow = of_logits.cast(k.dtype)

        def scaled(x: Value) -> Value:
            return (x.cast("f32") * self._scale()).cast(x.dtype)

        makers: list[Callable[[], Value]] = [
            lambda: _sum_to(scaled(narrow @ k), self.q),
            lambda: _sum_groups(scaled(shapes.swap(narrow) @ self.q), self.k),
            lambda: _sum_groups(shapes.swap(weights.cast(v.dtype)) @ incoming, self.v),
            lambda: _sum_to(of_logits, cast(Value, self.mask)),
        ]
        return [make() for make, is_wanted in zip(makers, wanted, strict=True) if is_wanted]

    def _for_each_head(self) -> tuple[Value, Value]:
        q, k, v = self.q, self.k, self.v
        if min(q.rank, k.rank, v.rank) >= 3 and q.shape[-3] != 1:
            k, v = repeat_heads(k, q.shape[-3]), repeat_heads(v, q.shape[-3])
        return k, v.graph.assume(v, -2, k.shape[-2])  # A cache may give each a symbol of its own.

    def _scale(self) -> Operand:
        if self.scale is not None:
            return self.scale
        if isinstance(size := self.q.shape[-1], int):
            return 1 / math.sqrt(max(size, 1))
        return self.q.graph.scalar(size, "f32").op("rsqrt")

    def _may_mask_rows(self) -> bool:
        return self.mask is not None or self.window is not None

    def _logits(self) -> Value:
        k, _ = self._for_each_head()
        scores = self.q.cast("f32") @ shapes.swap(k.cast("f32")) * self._scale()
        if self.cap != 0:
            scores = (scores / self.cap).op("tanh") * self.cap
        if (mask := self.mask) is not None:
            is_bool = mask.dtype == "bool"
            scores = mask.where(scores, -math.inf) if is_bool else scores + mask.cast("f32")
        return self._within_band(scores)

    def _within_band(self, x: Value) -> Value:
        ahead = shapes.distances(x.graph, self.q.shape[-2], self.k.shape[-2])
        ahead = ahead if self.first_query == 0 else ahead - self.first_query
        if self.causal:
            x = (ahead <= 0).where(x, -math.inf)
        if self.window is not None:
            x = ((ahead > -self.window) & (ahead < self.window)).where(x, -math.inf)
        return x

    def _centred(self, logits: Value) -> Value:
        """A row that a float mask fills with -1e9 has a log-sum-exp so large that the sum's own
        part is rounded away. A softmax does not see this shift, which prevents that."""
        if self.mask is None or self.mask.dtype == "bool":
            return logits
        mask = shapes.reshape(self.mask.cast("f32"), self.mask.shape or [1])
        top = self._within_band(mask).op("reduce_max", keepdims=True)
        return logits - top.op("eq", -math.inf).where(0, top)

    def _weigh(self, logits: Value) -> Value:
        _, v = self._for_each_head()
        weights = logits.op("softmax")
        if self._may_mask_rows():
            weights = logits.op("reduce_max", keepdims=True).op("eq", -math.inf).where(0, weights)
        return weights.cast(v.dtype) @ v
