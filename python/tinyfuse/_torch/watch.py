"""Tells whether tensors have been written to, without reading them.

A tensor's version counter misses writes through `.data`, which is how adapters are merged. But
PyTorch can mark a storage as copy-on-write, and takes the mark away when anything asks to write to
it. With no second owner, nothing is ever copied. The mark in turn misses the GPU's kernels for many
tensors at once, which the counter sees, and fused optimizers, which neither does.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
import threading
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch._C._dynamo.guards import TensorGuards
from torch.optim.optimizer import register_optimizer_step_post_hook

_is_marked = torch._C._is_cow_tensor
_address_of = torch._C._data_address  # of its storage; data_ptr() would count as a write
_version_of = operator.attrgetter("_version")

_watches: weakref.WeakSet[Watch] = weakref.WeakSet()
_changing = threading.RLock()


def _note_writes(tensors: Iterable[torch.Tensor]) -> None:
    written = set(map(_address_of, tensors))
    with _changing:
        for watch in _watches:
            watch.is_stale |= not written.isdisjoint(watch.addresses)


def mark(tensors: Sequence[torch.Tensor]) -> list[bool]:
    """Says of each whether it can be watched: not if NumPy or a mapped file owns its memory."""
    with _changing:
        unmarked = [tensor for tensor in tensors if not _is_marked(tensor)]
        _note_writes(unmarked)  # which the new marks would hide from others who watch them
        for tensor in unmarked:
            with contextlib.suppress(RuntimeError):
                torch._lazy_clone(tensor.detach())
        return list(map(_is_marked, tensors))


class Watch:
    """It holds no reference to its tensors."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.addresses = list(map(_address_of, tensors))
        # Of types, shapes and strides, which torch.compile does not check again for a parameter.
        self._kinds = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._has_version = [not tensor.is_inference() for tensor in tensors]
        self._versions = self._versions_of(tensors)
        # Only a part of a storage can move within it and keep its shape.
        self._offsets = [
            (k, tensor.storage_offset())
            for k, tensor in enumerate(tensors)
            if tensor.nbytes != tensor.untyped_storage().nbytes()
        ]
        with _changing:
            self.is_stale = not all(mark(tensors))
            if tensors:
                _watches.add(self)

    def holds(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether these are the watched tensors, unchanged."""
        return (
            self._kinds.check(*tensors)
            and all(map(_is_marked, tensors))
            and list(map(_address_of, tensors)) == self.addresses
            and self._versions_of(tensors) == self._versions
            and all(tensors[k].storage_offset() == offset for k, offset in self._offsets)
            and not self.is_stale
        )

    def _versions_of(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        return list(map(_version_of, itertools.compress(tensors, self._has_version)))


def is_plain_parameter(tensor: object) -> bool:
    return type(tensor) is torch.nn.Parameter and torch._C._has_storage(tensor)


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling() and _watches:
        tensors = (each for group in optimizer.param_groups for each in group["params"])
        _note_writes(filter(is_plain_parameter, tensors))


register_optimizer_step_post_hook(_after_step)
