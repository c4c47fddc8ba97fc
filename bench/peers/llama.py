"""Llama: a prefill and a decode step. Q, K and V are one projection, as are gate and up."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from cases import Work
from peers import DTYPES
from peers.layers import CachedAttention, CausalAttention, compile_mode, set_up_decode


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


class Layer(nn.Module):
    def __init__(self, work: Work, linear: type[nn.Linear], as_reductions: bool) -> None:
        super().__init__()
        config = work.config
        width, inner = config["hidden_size"], config["intermediate_size"]
        heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.head_size = width // heads
        self.head_counts = [heads, kv_heads, kv_heads]
        self.attention_norm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.qkv = linear(width, sum(self.head_counts) * self.head_size, bias=False)
        cache = (work.batch, kv_heads, work.length, self.head_size)
        decodes = work.role == "decode"
        self.attention = CachedAttention(cache, as_reductions) if decodes else CausalAttention()
        self.attention_out = linear(width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.gate_and_up = linear(width, 2 * inner, bias=False)
        self.down = linear(inner, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, *place: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.head_size))
        q, k, v = qkv.transpose(1, 2).split(self.head_counts, 1)
        heads = self.attention(rotate(q, cos, sin), rotate(k, cos, sin), v, *place)
        x = x + self.attention_out(heads.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class Llama(nn.Module):
    def __init__(self, work: Work, linear: type[nn.Linear], as_reductions: bool) -> None:
        super().__init__()
        config = work.config
        self.tokens = nn.Embedding(config["vocab_size"], config["hidden_size"])
        self.layers = nn.ModuleList(
            Layer(work, linear, as_reductions) for _ in range(config["num_hidden_layers"])
        )
        self.norm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])
        angles = torch.randn(work.length, self.layers[0].head_size)
        self.register_buffer("rotations", torch.stack([angles.cos(), angles.sin()]))
        nn.init.normal_(self.tokens.weight, std=0.02)

    def prefill(self, ids: Tensor) -> Tensor:
        """The last logits. Unlike tinyfuse, it is spared writing a cache and sampling."""
        cos, sin = self.rotations
        x = self.tokens(ids)
        for layer in self.layers:
            x = layer(x, cos, sin)
        return functional.linear(self.norm(x[:, -1]), self.tokens.weight)

    def decode(self, ids: Tensor, position: Tensor, context: int) -> Tensor:
        """The next tokens, greedily."""
        seen = torch.arange(context, device=ids.device) <= position
        cos, sin = self.rotations[:, position]
        x = self.tokens(ids)
        for layer in self.layers:
            x = layer(x, cos, sin, position, seen)
        return functional.linear(self.norm(x[:, -1]), self.tokens.weight).argmax(-1)


def prepare(work: Work, setup: str) -> Callable[[], object]:
    if work.role == "prefill":
        model = Llama(work, nn.Linear, as_reductions=False).to(DTYPES[work.dtype])
        ids = torch.randint(work.config["vocab_size"], (work.batch, work.length))
        prefill = torch.compile(model.prefill, fullgraph=True, mode=compile_mode(setup))
        return lambda: prefill(ids)

    model = Llama(work, *set_up_decode(setup)).to(DTYPES[work.dtype])
    ids = torch.randint(work.config["vocab_size"], (work.batch, 1))
    position = torch.tensor([work.length - 1])
    decode = torch.compile(model.decode, fullgraph=True, dynamic=False)
    return lambda: decode(ids, position, work.length)
