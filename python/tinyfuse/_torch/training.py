"""Prepares a graph that needs gradients, and chooses what its forward half saves.

PyTorch's AOTAutograd derives the backward graph, and the backend compiles it as it does any other.
"""

from __future__ import annotations

from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from .translate import op_of, tensors_of

aten = torch.ops.aten


def _nll_loss_backward(
    incoming: torch.Tensor,
    x: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: torch.Tensor,
) -> torch.Tensor:
    """As pointwise work. PyTorch's own scatters into a tensor of zeros as large as the logits."""
    is_mean = reduction == 1
    of_rows = (-incoming / total_weight if is_mean else -incoming).unsqueeze(-1)
    target = target.reshape(*x.shape[:-1], 1)
    chosen = torch.where(target == ignore_index, -1, target).int()
    is_hit = torch.arange(x.shape[-1], dtype=torch.int32, device=x.device) == chosen
    return torch.where(is_hit, of_rows if weight is None else of_rows * weight, 0).view(x.shape)


def decompositions_for_training() -> dict[Any, Any]:
    """With a log-softmax in steps, a backward pass can do with its input and two numbers a row."""
    theirs = [aten._log_softmax, aten.embedding_dense_backward, aten.native_layer_norm_backward]
    return {
        **torch._decomp.get_decompositions(theirs),
        aten.nll_loss_backward.default: _nll_loss_backward,
        aten.detach.default: aten.alias.default,  # or else what is detached would be saved
    }


def _is_view(node: Node) -> bool:
    if op_of(node) == "getitem":
        return _is_view(node.args[0])
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view


def _is_cheap(node: Node) -> bool:
    cheap = ("aten.arange.", "aten.full", "aten.scalar_tensor.", "aten.index.", "aten._to_copy.")
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise or _is_view(node) or op_of(node).startswith(cheap)


def _mask_work(mask: Node, written: set[Node]) -> set[Node]:
    """The ops that make a mask out of positions, or out of smaller tensors. None, if they read an
    input that the forward pass writes to."""
    found, pending = set(), [mask]
    while pending:
        node = pending.pop()
        if node in written:
            return set()
        if node not in found and _is_cheap(node):
            found.add(node)
            pending += filter(tensors_of, node.all_input_nodes)
    return found


def split(joint: GraphModule, inputs: object, **options: Any) -> tuple[GraphModule, GraphModule]:  # noqa: ANN401
    """The forward and the backward graph, with as few bytes saved between them as is cheap.

    Views are never saved, since a slice would be copied to be read. Nor is a mask, so that the
    backward graph shows which tiles it excludes.
    """
    # PyTorch's own list of views lacks this one.
    splits = joint.graph.find_nodes(op="call_function", target=aten.split_with_sizes.default)
    again = {part for node in splits for part in (node, *node.users)}
    changed = [
        getattr(each, "mutated_input", None) for each in joint.graph.output_node().meta["desc"]
    ]
    written = {
        node for node in joint.graph.find_nodes(op="placeholder") if node.meta["desc"] in changed
    }
    forward = torch.ops.tinyfuse.attention_forward.default
    for node in joint.graph.find_nodes(op="call_function", target=forward):
        *_, mask, _ = node.args
        again |= _mask_work(mask, written) if mask is not None else set()
    # PyTorch keeps the first of equal nodes, so positions need the mark wherever they are made.
    positions = set(joint.graph.find_nodes(op="call_function", target=aten.arange.start_step))
    for node in joint.graph.nodes:
        sources = [*filter(tensors_of, node.all_input_nodes)]
        if sources and positions.issuperset(sources) and _is_cheap(node):
            positions.add(node)
    for node in again | positions:
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
    with torch._functorch.config.patch(recompute_views=True):
        halves: tuple[GraphModule, GraphModule] = min_cut_rematerialization_partition(
            joint, inputs, **options
        )
    return halves
