"""The peer: Inductor with its CUDA graphs, and for attention SDPA as it is."""

from functools import partial

import torch

from interfaces import in_pytorch

compiler = partial(torch.compile, mode="reduce-overhead")

DECODED_ROWS = in_pytorch.ROWS
generate = partial(in_pytorch.generate, compiler)
run = partial(in_pytorch.run, compiler)
training = partial(in_pytorch.training, compiler)
attention = partial(in_pytorch.attend, function=in_pytorch.causal)
