"""Causal attention: SDPA, one of its backends, or FlexAttention for a window."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from cases import Work
from peers import DTYPES


def prepare(work: Work, setup: str) -> Callable[[], object]:
    shape = (work.batch, work.config["heads"], work.length, work.config["head_size"])
    q, k, v = (torch.randn(shape, dtype=DTYPES[work.dtype]) for _ in range(3))

    def sdpa() -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    def flash() -> Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return sdpa()

    if "window" not in work.config:
        return flash if setup == "flash" else sdpa

    window = work.config["window"]

    def is_seen(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key < window)

    mask = flex_attention.create_block_mask(is_seen, None, None, work.length, work.length, q.device)
    mode = "max-autotune-no-cudagraphs" if setup == "max-autotune" else None
    flex = torch.compile(flex_attention.flex_attention, mode=mode)
    return lambda: flex(q, k, v, block_mask=mask)
