"""Tells whether tensors have been written to, without reading them.

A tensor's version counter misses writes through `.data`, which is how adapters are merged. But
PyTorch can mark a storage as copy-on-write, and takes the mark away when anything asks to write to
it. With no second owner, nothing is ever copied. The mark in turn misses the GPU's kernels for many
tensors at once, which the counter sees, and fused optimizers, which neither does.
"""

from __future__ import annotations

import itertools
import operator
import threading
import weakref
from collections.abc import Sequence

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

_is_marked = torch._C._is_cow_tensor
_address_of = torch._C._data_address  # of its storage; data_ptr() would count as a write

_version_of = operator.attrgetter("_version")

_watches: weakref.WeakSet[Watch] = weakref.WeakSet()
_marking = threading.Lock()


def watchable(tensors: Sequence[torch.Tensor]) -> list[bool]:
    """A tensor is not, if its memory belongs to NumPy, a mapped file or another process."""
    with _marking:
        _notice_changes()
        return [_mark(tensor) for tensor in tensors]


def _mark(tensor: torch.Tensor) -> bool:
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return bool(_is_marked(tensor))


def _notice_changes() -> None:
    """A new mark would hide an earlier write from those who watch the same tensor."""
    for watch in _watches:
        watch.look()


class Watch:
    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = [weakref.ref(tensor) for tensor in tensors]
        self._addresses = list(map(_address_of, tensors))
        self._has_version = [not tensor.is_inference() for tensor in tensors]
        self._versions = self._versions_of(tensors)
        # Only a part of a storage can move within it.
        self._offsets = [
            (k, tensor.storage_offset())
            for k, tensor in enumerate(tensors)
            if tensor.nbytes != tensor.untyped_storage().nbytes()
        ]
        with _marking:
            _notice_changes()
            self._is_stale = False in [_mark(tensor) for tensor in tensors]
            if tensors:
                _watches.add(self)

    def holds(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether these are the watched tensors, unchanged."""
        return (
            all(map(_is_marked, tensors))
            and list(map(_address_of, tensors)) == self._addresses
            and self._versions_of(tensors) == self._versions
            and all(tensors[k].storage_offset() == offset for k, offset in self._offsets)
            and not self._is_stale
        )

    def look(self) -> None:
        alive = [tensor for each in self._tensors if (tensor := each()) is not None]
        self._is_stale = len(alive) != len(self._tensors) or not self.holds(alive)

    def drop_if_any_of(self, written: set[int]) -> None:
        """`written` has the addresses of storages."""
        self._is_stale |= not written.isdisjoint(self._addresses)

    def _versions_of(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        return list(map(_version_of, itertools.compress(tensors, self._has_version)))


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling() or not _watches:
        return
    tensors = [each for group in optimizer.param_groups for each in group["params"]]
    written = {_address_of(each) for each in tensors if type(each) is torch.nn.Parameter}
    with _marking:
        for watch in _watches:
            watch.drop_if_any_of(written)


register_optimizer_step_post_hook(_after_step)
