"""Makes each traced op give the strides that it gives in eager mode.

Neither an op's decomposition nor its fake kernel always does, once an operand is permuted. So the
real op is asked, on tensors of its own.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._ops import OpOverload
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes

from .program import Layout
from .registry import LOWERINGS, decompositions
from .symbols import hint_of

_ALWAYS_CONTIGUOUS = ("aten.mm.", "aten.bmm.", "aten.addmm.")
_DIVISIONS = ("aten.div.", "aten.floor_divide.", "aten.remainder.", "aten.fmod.")

_thread = threading.local()


@cache
def decompositions_with_eager_strides() -> dict[OpOverload, Callable[..., object]]:
    lowered = [
        operator.attrgetter(name)(torch.ops)
        for name in LOWERINGS
        if name.startswith("aten.") and not name.startswith(_ALWAYS_CONTIGUOUS)
    ]
    asked = filter(_can_be_asked, [*decompositions(), *lowered])
    return decompositions() | {op: partial(_trace, op) for op in asked}


def _can_be_asked(op: OpOverload) -> bool:
    """Not if it has an effect. An entry would also hide a composite op's own decomposition."""
    has_effect = op._schema.is_mutable or torch.Tag.nondeterministic_seeded in op.tags
    return not has_effect and not op.is_view and (op in decompositions() or not op._can_decompose())


def _trace(op: OpOverload, *args: object, **kwargs: object) -> object:
    """NotImplemented leaves the op in the graph as it is."""
    decomposition = decompositions().get(op)
    tensors = [each for each in _pytree.tree_leaves((args, kwargs)) if torch.is_tensor(each)]
    if getattr(_thread, "is_inside", False) or not _are_worth_asking_about(tensors):
        return decomposition(*args, **kwargs) if decomposition else NotImplemented
    _thread.is_inside = True
    try:
        traced = (decomposition or op)(*args, **kwargs)
    finally:
        _thread.is_inside = False
    if traced is NotImplemented:
        return traced
    try:
        real = _run_eagerly(op, args, kwargs)
    except Exception:  # such as for want of memory
        return traced
    if isinstance(traced, list | tuple):
        results = [*map(_with_strides_of, traced, real)]
        return results if isinstance(traced, list) else tuple(results)
    return _with_strides_of(traced, real)


def order_of(x: torch.Tensor) -> tuple[int, ...]:
    return Layout.of([*map(hint_of, x.shape)], [*map(hint_of, x.stride())]).order


def _are_worth_asking_about(tensors: Sequence[torch.Tensor]) -> bool:
    """If any is permuted. None may be empty, since no index of it would be valid."""
    sizes = [size for x in tensors for size in x.shape]
    if not all(isinstance(size, int) or size.node.has_hint() for size in sizes):
        return False
    if not all(map(hint_of, sizes)) or any(x.layout != torch.strided for x in tensors):
        return False
    return any(order_of(x) != tuple(range(x.ndim)) for x in tensors)


def _run_eagerly(op: OpOverload, args: object, kwargs: object) -> Any:  # noqa: ANN401
    def real(x: object) -> object:
        if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
            return x.node.require_hint()
        if not isinstance(x, torch.Tensor):
            return x
        shape, strides = [*map(real, x.shape)], [*map(real, x.stride())]
        tensor = torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)
        memory = tensor.new_empty(0).set_(tensor.untyped_storage())
        memory.fill_(str(op).startswith(_DIVISIONS))  # 0 is a valid index, and 1 a valid divisor
        return tensor

    with _disable_current_modes(), no_python_dispatcher():
        given, named = _pytree.tree_map(real, (args, kwargs))
        return op(*given, **named)


def _with_strides_of(traced: object, real: torch.Tensor) -> object:
    if not isinstance(traced, torch.Tensor) or traced.ndim < 2 or traced.ndim != real.ndim:
        return traced
    order = order_of(real)
    if order_of(traced) == order:
        return traced
    strides, count = [1] * traced.ndim, 1
    for axis in reversed(order):
        strides[axis], count = count, count * traced.shape[axis]
    return torch.ops.prims.copy_strided(traced, strides)
