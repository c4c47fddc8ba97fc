"""The backend of torch.compile, with its default options."""

from functools import partial

import torch

from interfaces import in_pytorch

compiler = partial(torch.compile, backend="tinyfuse")

DECODED_ROWS = in_pytorch.ROWS
generate = partial(in_pytorch.generate, compiler)
run = partial(in_pytorch.run, compiler)
training = partial(in_pytorch.training, compiler)
attention = partial(in_pytorch.attend, function=compiler(in_pytorch.causal))
