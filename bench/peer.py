"""The peer: GPT-2 124M in f16 under torch.compile, spelled in the fastest ways known.

bench/run.py starts one process for each set-up. It compiles, reports that on stdout, waits for a
line on stdin, which says that the GPU is now its alone, and then reports its time.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch._inductor.config
from torch import Tensor, nn
from torch.nn import functional

LAYERS = 12
HEADS = 12
HEAD_SIZE = 64
WIDTH = HEADS * HEAD_SIZE
POSITIONS = 1024
VOCABULARY = 50304  # 50257, padded so that the head can use the fast matmul kernels

# The same as in time_model.cpp.
WARM_UPS = 20
SAMPLES = 15
REPLAYS_PER_SAMPLE = 5


class ReducingLinear(nn.Linear):
    """For one row, Inductor's own reduction, fused with its neighbours, beats cuBLAS."""

    def forward(self, x: Tensor) -> Tensor:
        products = x.unsqueeze(-2).float() * self.weight.float()
        return products.sum(-1).to(x.dtype) + self.bias


class CausalAttention(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


class CachedAttention(nn.Module):
    """One new token against a static cache, which is no longer than the context."""

    def __init__(self, batch: int, context: int, as_reductions: bool) -> None:
        super().__init__()
        self.as_reductions = as_reductions
        self.register_buffer("keys", torch.randn(batch, HEADS, context, HEAD_SIZE))
        self.register_buffer("values", torch.randn(batch, HEADS, context, HEAD_SIZE))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, position: Tensor, seen: Tensor) -> Tensor:
        self.keys[:, :, position] = k
        self.values[:, :, position] = v
        if not self.as_reductions:
            mask = seen[None, None, None]
            return functional.scaled_dot_product_attention(q, self.keys, self.values, mask)
        scores = (q.float() * self.keys.float()).sum(-1) * HEAD_SIZE**-0.5
        weights = scores.masked_fill(~seen, float("-inf")).softmax(-1)
        return (weights.unsqueeze(-1) * self.values.float()).sum(-2, keepdim=True).to(q.dtype)


class Layer(nn.Module):
    def __init__(self, attention: nn.Module, linear: type[nn.Linear]) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.qkv = linear(WIDTH, 3 * WIDTH)
        self.attention = attention
        self.attention_out = linear(WIDTH, WIDTH)
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.mlp_up = linear(WIDTH, 4 * WIDTH)
        self.mlp_down = linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor, *place: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, HEAD_SIZE))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        heads = self.attention(q, k, v, *place)
        x = x + self.attention_out(heads.transpose(1, 2).flatten(2))
        hidden = functional.gelu(self.mlp_up(self.mlp_norm(x)), approximate="tanh")
        return x + self.mlp_down(hidden)


class Gpt2(nn.Module):
    def __init__(self, attention: Callable[[], nn.Module], linear: type[nn.Linear]) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(POSITIONS, WIDTH)
        self.layers = nn.ModuleList(Layer(attention(), linear) for _ in range(LAYERS))
        self.norm = nn.LayerNorm(WIDTH)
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


def compile_case(case: str, setup: str, device: str) -> Callable[[], object]:
    """`case` is decode-BATCHxCONTEXT or prefill-BATCHxTOKENS."""
    role, shape = case.split("-")
    batch, length = map(int, shape.split("x"))
    if role == "prefill":
        model = Gpt2(CausalAttention, nn.Linear).to(device, torch.float16)
        ids = torch.randint(VOCABULARY, (batch, length), device=device)
        mode = "max-autotune-no-cudagraphs" if setup == "max-autotune" else None
        prefill = torch.compile(model.prefill, fullgraph=True, mode=mode)
        return lambda: prefill(ids)

    torch._inductor.config.coordinate_descent_tuning = True
    as_reductions = setup == "reductions"
    linear = ReducingLinear if as_reductions else nn.Linear
    model = Gpt2(lambda: CachedAttention(batch, length, as_reductions), linear)
    model = model.to(device, torch.float16)
    ids = torch.randint(VOCABULARY, (batch, 1), device=device)
    position = torch.tensor([length - 1], device=device)
    decode = torch.compile(model.decode, fullgraph=True, dynamic=False)
    return lambda: decode(ids, position, length)


def capture(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    # Libraries set themselves up at their first calls, which must not be part of the graph.
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    torch.cuda.synchronize()
    return graph


def median_microseconds(graph: torch.cuda.CUDAGraph) -> float:
    for _ in range(WARM_UPS):
        graph.replay()
    samples: list[float] = []
    for _ in range(SAMPLES):
        start = torch.cuda.Event(enable_timing=True)
        stop = torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(REPLAYS_PER_SAMPLE):
            graph.replay()
        stop.record()
        stop.synchronize()
        samples.append(start.elapsed_time(stop) * 1000 / REPLAYS_PER_SAMPLE)
    return statistics.median(samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("case")
    parser.add_argument("setup", choices=["reductions", "sdpa", "default", "max-autotune"])
    args = parser.parse_args()

    with torch.no_grad():
        work = compile_case(args.case, args.setup, "cuda")
        start = time.monotonic()
        work()
        torch.cuda.synchronize()
        compile_seconds = time.monotonic() - start
        graph = capture(work)
    versions = f"PyTorch {torch.__version__} (CUDA {torch.version.cuda})"
    print(json.dumps({"compile_seconds": compile_seconds, "versions": versions}), flush=True)
    if sys.stdin.readline():
        print(json.dumps({"microseconds": median_microseconds(graph)}), flush=True)


if __name__ == "__main__":
    main()
