"""Causal attention: SDPA, one of its backends, or FlexAttention for a window."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from cases import Work
from peers import DTYPES
from peers.layers import compile_mode

BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def prepare(work: Work, setup: str) -> Callable[[], object]:
    shape = (work.batch, work.config["heads"], work.length, work.config["head_size"])
    q, k, v = (torch.randn(shape, dtype=DTYPES[work.dtype]) for _ in range(3))

    def sdpa() -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    def on_backend() -> Tensor:
        with sdpa_kernel(BACKENDS[setup]):
            return sdpa()

    if "window" not in work.config:
        return sdpa if setup == "default" else on_backend

    window = work.config["window"]

    def is_seen(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key < window)

    mask = flex_attention.create_block_mask(is_seen, None, None, work.length, work.length, q.device)
    flex = torch.compile(flex_attention.flex_attention, mode=compile_mode(setup))
    return lambda: flex(q, k, v, block_mask=mask)
