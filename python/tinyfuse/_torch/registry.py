"""The table of ATen ops that tinyfuse writes itself, and PyTorch's decompositions for the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
import torch._decomp

from .._graph.graph import Graph, Operand, Shape, Value


@dataclass(frozen=True)
class Call:
    """A lowering takes one of these, and then the op's own arguments."""

    graph: Graph
    node: torch.fx.Node
    dtype: str  # of the result, or of the first of several
    shape: Shape

    def value(self, operand: Operand, dtype: str | None = None) -> Value:
        """A tensor or a number, in the result's type unless another is given."""
        dtype = dtype or self.dtype
        if isinstance(operand, Value):
            return operand.cast(dtype)
        return self.graph.scalar(operand, dtype)


# Of several results, those that only a backward pass needs are None.
Result = Value | Sequence[Value | None]
Lowering = Callable[..., Result]
_Function = TypeVar("_Function", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}  # by names such as aten.add.Tensor

# Why an op is refused, where the user can avoid it.
_FAST_PATH = "it is a whole layer in one op. Call torch.backends.mha.set_fastpath_enabled(False)."
ADVICE = {
    "aten._transformer_encoder_layer_fwd.default": _FAST_PATH,
    "aten._native_multi_head_attention.default": _FAST_PATH,
    "aten.native_dropout.default": "it is for training. Call eval() on the model.",
}

# Beyond those that PyTorch takes to reach its core set of ops.
_ALSO_DECOMPOSED = (
    "_native_batch_norm_legit_no_training _native_batch_norm_legit_functional _adaptive_avg_pool2d "
    "elu hardtanh leaky_relu native_batch_norm native_group_norm select_scatter"
)


def lowers(names: str) -> Callable[[_Function], _Function]:
    """Registers a function for ops such as "add.Tensor relu prims.iota"."""

    def register(function: _Function) -> _Function:
        for name in names.split():
            name = name if name.startswith(("prims.", "tinyfuse.")) else f"aten.{name}"
            LOWERINGS[name if name.count(".") == 2 else f"{name}.default"] = function
        return function

    return register


@cache
def decompositions() -> dict[Any, Any]:
    more = [getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED.split()]
    table = {**torch._decomp.core_aten_decompositions(), **torch._decomp.get_decompositions(more)}
    return {op: function for op, function in table.items() if str(op) not in LOWERINGS}
