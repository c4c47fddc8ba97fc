"""The spellings that the peers share."""

import torch
import torch._inductor.config
from torch import Tensor, nn
from torch.nn import functional


def padded(size: int) -> int:
    """A size for which cuBLAS uses its fast kernels."""
    return -(-size // 64) * 64


def compile_mode(setup: str) -> str | None:
    return "max-autotune-no-cudagraphs" if setup == "max-autotune" else None


class ReducingLinear(nn.Linear):
    """For one row, Inductor's own reduction, fused with its neighbours, beats cuBLAS."""

    def forward(self, x: Tensor) -> Tensor:
        products = x.unsqueeze(-2).float() * self.weight.float()
        sums = products.sum(-1).to(x.dtype)
        return sums if self.bias is None else sums + self.bias


class CausalAttention(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        grouped = q.shape[1] != k.shape[1]
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)


class CachedAttention(nn.Module):
    """One new token against a static cache, which is no longer than the context."""

    def __init__(self, cache_shape: tuple[int, int, int, int], as_reductions: bool) -> None:
        super().__init__()
        self.as_reductions = as_reductions
        self.register_buffer("keys", torch.randn(cache_shape))
        self.register_buffer("values", torch.randn(cache_shape))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, position: Tensor, seen: Tensor) -> Tensor:
        self.keys[:, :, position] = k
        self.values[:, :, position] = v
        keys, values = self.keys, self.values
        grouped = q.shape[1] != k.shape[1]
        if not self.as_reductions:
            mask = seen[None, None, None]
            return functional.scaled_dot_product_attention(
                q, keys, values, mask, enable_gqa=grouped
            )
        queries = q
        if grouped:
            queries = q.unflatten(1, (k.shape[1], -1))
            keys, values = keys.unsqueeze(2), values.unsqueeze(2)
        scores = (queries.float() * keys.float()).sum(-1) * q.shape[-1] ** -0.5
        weights = scores.masked_fill(~seen, float("-inf")).softmax(-1)
        return (weights.unsqueeze(-1) * values.float()).sum(-2).to(q.dtype).view(q.shape)


def set_up_decode(setup: str) -> tuple[type[nn.Linear], bool]:
    """Tunes Inductor for one token. Gives the linear layer, and whether attention is reductions."""
    torch._inductor.config.coordinate_descent_tuning = True
    linear = ReducingLinear if setup in ("reductions", "linear-reductions") else nn.Linear
    return linear, setup in ("reductions", "attention-reductions")
