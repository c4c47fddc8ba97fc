"""GPT-2: a prefill, scoring and a decode step."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from cases import Work
from peers import DTYPES
from peers.layers import CachedAttention, CausalAttention, compile_mode, padded, set_up_decode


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
        self.vocabulary = config["vocab_size"]
        self.tokens = nn.Embedding(padded(self.vocabulary), config["n_embd"])
        self.positions = nn.Embedding(config["n_positions"], config["n_embd"])
        self.layers = nn.ModuleList(
            Layer(work, attention(), linear) for _ in range(config["n_layer"])
        )
        self.norm = nn.LayerNorm(config["n_embd"])
        nn.init.normal_(self.tokens.weight, std=0.02)

    def hidden(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        for layer in self.layers:
            x = layer(x)
        return x

    def prefill(self, ids: Tensor) -> Tensor:
        """The last logits. Unlike tinyfuse, it is spared writing a cache and sampling."""
        return functional.linear(self.norm(self.hidden(ids)[:, -1:]), self.tokens.weight)

    def score(self, ids: Tensor, targets: Tensor, cuts_padding: bool) -> Tensor:
        """Each token's loss. Masking the padding keeps the rows a multiple of a vector's width."""
        x = self.norm(self.hidden(ids)).flatten(0, 1)
        logits = functional.linear(x, self.tokens.weight).float()
        if cuts_padding:
            logits = logits[:, : self.vocabulary]
        else:
            is_padding = torch.arange(logits.shape[1], device=ids.device) >= self.vocabulary
            logits = logits.masked_fill(is_padding, float("-inf"))
        return functional.cross_entropy(logits, targets.flatten(), reduction="none")

    def decode(self, ids: Tensor, position: Tensor, context: int) -> Tensor:
        """The next tokens, greedily."""
        seen = torch.arange(context, device=ids.device) <= position
        x = self.tokens(ids) + self.positions(position)
        for layer in self.layers:
            x = layer(x, position, seen)
        return functional.linear(self.norm(x), self.tokens.weight).argmax(-1)


def prepare(work: Work, setup: str) -> Callable[[], object]:
    config = work.config
    if work.role != "decode":
        model = Gpt2(work, CausalAttention, nn.Linear).to(DTYPES[work.dtype])
        ids = torch.randint(config["vocab_size"], (work.batch, work.length))
        if work.role == "score":
            targets = ids.roll(-1, 1)
            score = torch.compile(model.score, fullgraph=True, mode=compile_mode(setup))
            return lambda: score(ids, targets, setup == "cut")
        prefill = torch.compile(model.prefill, fullgraph=True, mode=compile_mode(setup))
        return lambda: prefill(ids)

    linear, as_reductions = set_up_decode(setup)
    cache = (work.batch, config["n_head"], work.length, config["n_embd"] // config["n_head"])
    model = Gpt2(work, lambda: CachedAttention(cache, as_reductions), linear)
    model = model.to(DTYPES[work.dtype])
    ids = torch.randint(config["vocab_size"], (work.batch, 1))
    position = torch.tensor([work.length - 1])
    decode = torch.compile(model.decode, fullgraph=True, dynamic=False, disable=setup == "eager")
    return lambda: decode(ids, position, work.length)
