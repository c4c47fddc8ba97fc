"""The table of ATen ops that tinyfuse writes itself, and PyTorch's decompositions for the rest."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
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


# Of several results, those that tinyfuse does not give are None.
Result = Value | Sequence[Value | None]
Lowering = Callable[..., Result]
_Function = TypeVar("_Function", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}  # by names such as aten.add.Tensor

# Why an op is refused, where the user can avoid it.
_FAST_PATH = "it is a whole layer in one op. Call torch.backends.mha.set_fastpath_enabled(False)."
ADVICE = {
    "aten._transformer_encoder_layer_fwd.default": _FAST_PATH,
    "aten._native_multi_head_attention.default": _FAST_PATH,
    "aten.native_dropout.default": "it is random. For inference, call eval() on the model.",
}

# Beyond those that PyTorch takes to reach its core set of ops.
_ALSO_DECOMPOSED = (
    "_native_batch_norm_legit_functional elu hardtanh leaky_relu "
    "_native_batch_norm_legit.no_stats native_batch_norm native_group_norm select_scatter"
)


def lowers(names: str) -> Callable[[_Function], _Function]:
    """Registers a function for ops such as "add.Tensor relu prims.iota"."""

    def register(function: _Function) -> _Function:
        for name in names.split():
            name = name if name.startswith(("prims.", "tinyfuse.")) else f"aten.{name}"
            LOWERINGS[name if name.count(".") == 2 else f"{name}.default"] = function
        return function

    return register


def one_hot(input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """PyTorch's own, once traced, gives a row of zeros for a class that is out of range."""
    count = input.max().item() + 1 if num_classes == -1 else num_classes
    classes = torch.arange(count, device=input.device)
    checked = classes.index_select(0, input.flatten()).view(*input.shape, 1)
    return (checked == classes).long()


def _only_for_floats(decomposition: Callable[..., object], *args: object, **kwargs: Any) -> object:  # noqa: ANN401
    """Eager mode makes a range's ends whole first, and the decomposition does not."""
    is_float = (kwargs.get("dtype") or torch.float32).is_floating_point
    return decomposition(*args, **kwargs) if is_float else NotImplemented


@cache
def decompositions() -> dict[Any, Any]:
    more = [operator.attrgetter(name)(torch.ops.aten) for name in _ALSO_DECOMPOSED.split()]
    table = {**torch._decomp.core_aten_decompositions(), **torch._decomp.get_decompositions(more)}
    table[torch.ops.aten.one_hot.default] = one_hot
    for op in table:
        if str(op).startswith(("aten.linspace.", "aten.logspace.")):
            table[op] = partial(_only_for_floats, table[op])
    return {op: function for op, function in table.items() if str(op) not in LOWERINGS}
