"""A matmul by cuBLAS, perhaps with a bias and a GELU. A set-up is any of these words, with hyphens:

transposed: the weight is stored as nn.Linear stores it, and not as the graph does.
fused: the GELU is cuBLASLt's epilogue.
padded: sizes are rounded up for the fast kernels. Each call pads its input and cuts its result.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from cases import Work
from peers import DTYPES
from peers.layers import padded


def prepare(work: Work, setup: str) -> Callable[[], object]:
    config, words, dtype = work.config, setup.split("-"), DTYPES[work.dtype]
    x = torch.randn(config["rows"], config["depth"], dtype=dtype)
    depth, columns = config["depth"], config["columns"]
    if "padded" in words:
        depth, columns = padded(depth), padded(columns)
    weight = torch.randn(depth, columns, dtype=dtype) * depth**-0.5
    if "transposed" in words:
        weight = weight.T.contiguous().T
    bias = torch.randn(columns, dtype=dtype)

    def linear(x: Tensor) -> Tensor:
        if "fused" in words:
            return torch._addmm_activation(bias, x, weight, use_gelu=True)
        sums = torch.addmm(bias, x, weight) if config["bias"] else x @ weight
        return functional.gelu(sums, approximate="tanh") if config["gelu"] else sums

    if "padded" not in words:
        return lambda: linear(x)

    wide = torch.zeros(config["rows"], depth, dtype=dtype)

    def padded_linear() -> Tensor:
        wide[:, : config["depth"]] = x
        return linear(wide)[:, : config["columns"]].contiguous()

    return padded_linear
