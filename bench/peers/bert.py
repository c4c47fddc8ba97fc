"""A BERT encoder with a padding mask: that of transformers, or with Q, K and V as one matmul."""

from collections.abc import Callable

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from cases import Work
from peers import DTYPES


class MergedAttention(nn.Module):
    """Stands in for the self-attention of transformers."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)

    def forward(self, x: Tensor, attention_mask: Tensor, **_: object) -> tuple[Tensor, None]:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(q, k, v, attention_mask)
        return heads.transpose(1, 2).flatten(2), None


def prepare(work: Work, setup: str) -> Callable[[], object]:
    config = transformers.BertConfig(**work.config)
    model = transformers.BertModel(config, add_pooling_layer=False)
    if setup == "merged-qkv":
        for layer in model.encoder.layer:
            layer.attention.self = MergedAttention(config.hidden_size, config.num_attention_heads)
    model = model.to(DTYPES[work.dtype]).eval()
    ids = torch.randint(config.vocab_size, (work.batch, work.length))
    # With four axes, transformers takes the mask as it is.
    mask = torch.ones(work.batch, 1, work.length, work.length, dtype=torch.bool)
    encode = torch.compile(lambda ids, mask: model(ids, attention_mask=mask)[0], fullgraph=True)
    return lambda: encode(ids, mask)
