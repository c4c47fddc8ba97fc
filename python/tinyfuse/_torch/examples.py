"""A module's example arguments, and runs of it on them beside its trace."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree

Arguments = tuple[tuple[object, ...], dict[str, object]]


def arguments_of(examples: object) -> Arguments:
    given: Arguments
    if isinstance(examples, Mapping):
        given = (), dict(examples)
    else:
        given = tuple(examples) if isinstance(examples, list | tuple) else (examples,), {}
    for each in _pytree.tree_leaves(given):
        if hasattr(each, "__array__") and not torch.is_tensor(each):
            raise TypeError(f"an example must be a torch.Tensor, not {type(each).__name__}")
    return given


def tensors_in(tree: object) -> list[torch.Tensor]:
    return [each for each in _pytree.tree_leaves(tree) if torch.is_tensor(each)]


@contextlib.contextmanager
def for_inference(module: torch.nn.Module) -> Iterator[None]:
    modes = {each: each.training for each in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for each, mode in modes.items():
            each.training = mode


def comparison(program: ExportedProgram, module: torch.nn.Module) -> Callable[[Arguments], bool]:
    """Says whether the two give the same results, for arguments of some shapes."""
    traced = program.module(check_guards=False)

    def run(function: torch.nn.Module, given: Arguments) -> list[torch.Tensor] | None:
        args, kwargs = _pytree.tree_map_only(torch.Tensor, dense_copy, given)
        try:
            return tensors_in(function(*args, **kwargs))
        except Exception:
            return None

    def agrees(given: Arguments) -> bool:
        # An example of zeros would hide most differences, so other values are tried too.
        other = _pytree.tree_map_only(torch.Tensor, _other_values, given)
        with for_inference(module):
            if not _are_close(run(traced, given), run(module, given)):
                return False
            wanted = run(module, other)
            return wanted is None or _are_close(run(traced, other), wanted)

    return agrees


def dense_copy(x: torch.Tensor) -> torch.Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _other_values(x: torch.Tensor) -> torch.Tensor:
    """Integers may be ids, so they stay small."""
    if x.is_floating_point():
        return torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
    return x.masked_fill(x == 0, 1)


def _are_close(found: list[torch.Tensor] | None, wanted: list[torch.Tensor] | None) -> bool:
    if found is None or wanted is None or [x.shape for x in found] != [x.shape for x in wanted]:
        return False
    for a, b in zip(found, wanted, strict=True):
        bound = 0 if not b.is_floating_point() else 1e-4 if b.dtype.itemsize >= 4 else 5e-2
        if a.dtype != b.dtype or not torch.equal(a.isfinite(), b.isfinite()):
            return False
        ours, theirs = (x.cpu().double().nan_to_num(0, 0, 0) for x in (a, b))
        if (ours - theirs).norm() > bound * theirs.norm():
            return False
    return True
