"""Finds the inputs that a call may write over.

Some a traced function updates at indices, such as a static KV cache. PyTorch hands a backend a
graph that returns each such input's new value, and then copies that into the input. The copy does
nothing if the value is written over the input in the first place.

Others are "donated": a forward pass saved them, and nothing but its backward pass can read them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import torch
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from .._graph.graph import Value
from .tensors import is_graph_retained
from .translate import Translator, is_arithmetic_of_sizes, tensors_of

_REPLACES = "tinyfuse_replaces"
_DONATED = "tinyfuse_donated"


def mark_mutations(aten: GraphModule) -> None:
    """Marks each result that is the new value of an input which nothing else reads."""
    context = torch._guards.TracingContext.try_get()
    traced = context and context.fw_metadata
    if not traced or traced.tokens:  # of effects, which come before the inputs and the results
        return
    inputs = aten.graph.find_nodes(op="placeholder")
    results = aten.graph.output_node().args[0]
    for k, result in zip(traced.mutated_inp_runtime_indices, results, strict=False):
        readers = [user for user in inputs[k].users if tensors_of(user) or user.op == "output"]
        if readers == [result] and not traced.input_info[k].mutates_metadata:
            result.meta[_REPLACES] = inputs[k]


def find_overwrites(
    translator: Translator, nodes: Sequence[Node], outputs: Mapping[str, Value]
) -> dict[int, str]:
    """By its position, each output that may have the memory of an input, and that input's name."""
    values = list(outputs.values())
    overwrites = {}
    for k, (node, value) in enumerate(zip(nodes, values, strict=True)):
        if _REPLACES in node.meta and values.count(value) == 1:
            table = translator.graph.overwritten_by(value)
            if table is not None and table == translator.value(node.meta[_REPLACES]).name:
                overwrites[k] = table
    return overwrites


def mark_donations(forward: GraphModule, backward: GraphModule, user_results: int) -> None:
    """Marks each saved tensor whose memory nothing else shares. PyTorch's own list may be another
    graph's under DistributedDataParallel, and leaves in those that share it with each other."""
    if not torch._functorch.config.donated_buffer:
        return

    def memory_of(node: object) -> list[StorageWeakRef]:
        examples = tensors_of(node) if isinstance(node, Node) else []
        return [StorageWeakRef(x.untyped_storage()) for x in examples if x.layout == torch.strided]

    results, gradients = (half.graph.output_node().args[0] for half in (forward, backward))
    given = [node for node in forward.graph.nodes if node.op in ("placeholder", "get_attr")]
    sharers = Counter(each for node in (*given, *results, *gradients) for each in memory_of(node))
    alone = {
        node.name
        for node in results[user_results:]
        if node.op == "call_function" and [sharers[each] for each in memory_of(node)] == [1]
    }
    for node in backward.graph.find_nodes(op="placeholder"):
        node.meta[_DONATED] = node.name in alone


def is_donated_to(region: Collection[Node], node: Node) -> bool:
    if not node.meta.get(_DONATED) or is_graph_retained():
        return False
    return all(user in region or is_arithmetic_of_sizes(user) for user in node.users)
