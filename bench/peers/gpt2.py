"""GPT-2: a prefill and a decode step."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from cases import Work
from peers import DTYPES
from peers.layers import CachedAttention, set_up_decode


class CausalAttention(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


class Layer(nn.Module):
    def __init__(self, work: Work, attention: nn.Module, linear: type[nn.Linear]) -> None:
        super().__init__()
        width = work.config["n_embd"]
        self.heads = work.config["n_head"]
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = linear(width, 3 * width)
        self.attention = attention
        self.attention_out = linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_up = linear(width, 4 * width)
        self.mlp_down = linear(4 * width, width)

    def forward(self, x: Tensor, *place: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        heads = self.attention(q, k, v, *place)
        x = x + self.attention_out(heads.transpose(1, 2).flatten(2))
        hidden = functional.gelu(self.mlp_up(self.mlp_norm(x)), approximate="tanh")
        return x + self.mlp_down(hidden)


class Gpt2(nn.Module):
    def __init__(
        self, work: Work, attention: Callable[[], nn.Module], linear: type[nn.Linear]
    ) -> None:
        super().__init__()
        config = work.config
        # Padded, so that the head can use the fast matmul kernels.
        vocabulary = -(-config["vocab_size"] // 64) * 64
        self.tokens = nn.Embedding(vocabulary, config["n_embd"])
        self.positions = nn.Embedding(config["n_positions"], config["n_embd"])
        self.layers = nn.ModuleList(
            Layer(work, attention(), linear) for _ in range(config["n_layer"])
        )
        self.norm = nn.LayerNorm(config["n_embd"])
        nn.init.normal_(self.tokens.weight, std=0.02)

    def prefill(self, ids: Tensor) -> Tensor:
        """The last logits. Unlike tinyfuse, it is spared writing a cache and sampling."""
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        for layer in self.layers:
            x = layer(x)
        return functional.linear(self.norm(x[:, -1:]), self.tokens.weight)

    def decode(self, ids: Tensor, position: Tensor, context: int) -> Tensor:
        """The next tokens, greedily."""
        seen = torch.arange(context, device=ids.device) <= position
        x = self.tokens(ids) + self.positions(position)
        for layer in self.layers:
            x = layer(x, position, seen)
        return functional.linear(self.norm(x), self.tokens.weight).argmax(-1)


def prepare(work: Work, setup: str) -> Callable[[], object]:
    config = work.config
    if work.role == "prefill":
        model = Gpt2(work, CausalAttention, nn.Linear).to(DTYPES[work.dtype])
        ids = torch.randint(config["vocab_size"], (work.batch, work.length))
        mode = "max-autotune-no-cudagraphs" if setup == "max-autotune" else None
        prefill = torch.compile(model.prefill, fullgraph=True, mode=mode)
        return lambda: prefill(ids)

    linear, as_reductions = set_up_decode(setup)
    cache = (work.batch, config["n_head"], work.length, config["n_embd"] // config["n_head"])
    model = Gpt2(work, lambda: CachedAttention(cache, as_reductions), linear)
    model = model.to(DTYPES[work.dtype])
    ids = torch.randint(config["vocab_size"], (work.batch, 1))
    position = torch.tensor([work.length - 1])
    decode = torch.compile(model.decode, fullgraph=True, dynamic=False, disable=setup == "eager")
    return lambda: decode(ids, position, work.length)
