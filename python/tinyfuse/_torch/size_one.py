"""Checks a trace at sizes of 1, by running it beside its module.

PyTorch traces a varying size as if it were 2 or more, and records no branch on whether it is 1.
Many such branches change no value, as when a decoder drops its causal mask for one token.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch
from torch.fx import Node
from torch.utils import _pytree

from .._core import larger, provably_le
from .._graph.graph import Extent, Graph
from .examples import Arguments, tensors_in
from .symbols import Symbols, value_of

_MOST_CHECKED = 6  # sizes, each set of which takes runs of its own. Any others may not be 1.


def require_sizes_of_one(
    graph: Graph,
    symbols: Symbols,
    inputs: Sequence[Node],
    given: Arguments,
    agrees: Callable[[Arguments], bool],
) -> None:
    """Makes the graph refuse each set of sizes that the trace gets wrong when they are 1."""
    declared = dict.fromkeys(symbols.declared.values())
    sizes = [size for size in declared if not provably_le(2, size) and not isinstance(size, int)]
    for size in sizes[_MOST_CHECKED:]:
        graph.require(size - 2, f"{size} may not be 1, since too many sizes vary to check that")
    sizes = sizes[:_MOST_CHECKED]
    for count in range(1, len(sizes) + 1):
        for ones in itertools.combinations(sizes, count):
            if not agrees(_cut_to_one(symbols, inputs, given, ones)):
                slack = sum(size - 1 for size in ones) - 1
                for other in sizes:
                    slack = slack if other in ones else larger(slack, 1 - other)
                where = " and ".join(f"{size} is 1" for size in ones)
                way_out = "import it with an example of that size"
                graph.require(slack, f"the module takes another branch where {where}; {way_out}")


def _cut_to_one(
    symbols: Symbols, inputs: Sequence[Node], given: Arguments, ones: Sequence[Extent]
) -> Arguments:
    traced = [node.meta["val"] for node in inputs]
    hints = symbols.hints() | {
        size.node.expr: real  # a batch of one was traced as two
        for example, tensor in zip(traced, tensors_in(given), strict=True)
        for size, real in zip(example.shape, tensor.shape, strict=True)
        if isinstance(size, torch.SymInt)
    }
    values = {
        symbol: 1 if size in ones else hints[symbol] for symbol, size in symbols.declared.items()
    }
    cuts = iter([tuple(slice(value_of(size, values)) for size in x.shape) for x in traced])
    cut: Arguments = _pytree.tree_map_only(torch.Tensor, lambda x: x[next(cuts)], given)
    return cut
