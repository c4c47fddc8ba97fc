"""Small graphs of many kinds, each at a small and a large size that is drawn from the seed."""

import inspect
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from backend.case import Case, Settings
from peers import DTYPES

# Of the largest input. The large ones are many times the L2 cache.
SMALL_BYTES, LARGE_BYTES = (2**16, 2**21), (2**28, 2**29)
# Multiplications and additions, for a graph that is bound by those.
SMALL_PRODUCTS, LARGE_PRODUCTS = (2**22, 2**27), (2**34, 2**36)
TINY_AXIS = 24

Range = tuple[int, int]
WIDE, LONG, NARROW, HEADS, SIDE = (64, 8192), (2**13, 2**22), (2, 16), (4, 32), (16, 128)
INNER = (128, 4096)
HALVES, F32 = ("f16", "bf16"), ("f32",)


@dataclass(frozen=True)
class Graph:
    """`shapes` has the axes of each input. Those in `ranges` are drawn, a small case's from the
    lower half of the range and a large one's from the upper, and `n` makes up the case's size.
    An input "n c: r" holds integers below r, and "n: n" holds each of them once."""

    function: Callable[..., Tensor]
    shapes: str
    ranges: dict[str, Range] = field(default_factory=dict)
    dtypes: tuple[str, ...] = tuple(DTYPES)
    is_memory_bound: bool = True
    odd: str = ""  # Any other axis of 32 or more is a multiple of 8.
    symbolic: str = ""


def product(
    function: Callable[..., Tensor],
    shapes: str,
    dtypes: tuple[str, ...] = HALVES,
    odd: str = "",
    symbolic: str = "",
    **ranges: Range,
) -> Graph:
    return Graph(function, shapes, ranges or {"k": INNER, "m": INNER}, dtypes, False, odd, symbolic)


def norm_along(x: Tensor, axis: int) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(wide, axis, correction=0, keepdim=True)
    return ((wide - mean) * torch.rsqrt(variance + 1e-5)).to(x.dtype)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


IMAGES = {"c": (16, 256), "h": SIDE}
GRAPHS = {
    "sum-all": Graph(lambda x: x.sum(), "n", dtypes=("f32", "bf16")),
    "sum-rows": Graph(lambda x: x.sum(1), "n c", {"c": WIDE}),
    "sum-odd-rows": Graph(lambda x: x.sum(1), "n c", {"c": WIDE}, odd="c"),
    "sum-short-rows": Graph(lambda x: x.sum(1), "n c", {"c": NARROW}),
    "sum-few-rows": Graph(lambda x: x.sum(1), "r n", {"r": NARROW}),
    "sum-columns": Graph(lambda x: x.sum(0), "n c", {"c": WIDE}),
    "sum-few-columns": Graph(lambda x: x.sum(0), "n c", {"c": NARROW}),
    "sum-short-columns": Graph(lambda x: x.sum(0), "r n", {"r": NARROW}),
    "mean-middle": Graph(lambda x: x.mean(1), "b n c", {"b": HEADS, "c": (32, 1024)}),
    "mean-channels": Graph(lambda x: x.mean((0, 2, 3)), "n c h h", IMAGES),
    "max-all": Graph(lambda x: x.abs().amax(), "n c", {"c": WIDE}),
    "max-columns": Graph(lambda x: x.amax(0), "n c", {"c": WIDE}, odd="c"),
    "argmax-rows": Graph(lambda x: x.argmax(1), "n c", {"c": (1024, 2**18)}),
    "argmax-columns": Graph(lambda x: x.argmax(0), "n c", {"c": WIDE}),
    "variance-rows": Graph(lambda x: x.var(1), "n c", {"c": WIDE}),
    "variance-columns": Graph(lambda x: x.var(0), "n c", {"c": WIDE}),
    "squared-error": Graph(lambda x, y: functional.mse_loss(x, y), "n c, n c", {"c": WIDE}, F32),
    "cosine": Graph(lambda x, y: functional.cosine_similarity(x, y), "n c, n c", {"c": WIDE}),
    "softmax-rows": Graph(lambda x: x.softmax(1), "n c", {"c": WIDE}),
    "softmax-short-rows": Graph(lambda x: x.softmax(1), "n c", {"c": NARROW}),
    "softmax-long-rows": Graph(lambda x: x.log_softmax(1), "n c", {"c": LONG}, odd="c"),
    "softmax-columns": Graph(lambda x: x.softmax(0), "r n", {"r": WIDE}),
    "softmax-middle": Graph(lambda x: x.softmax(1), "n c h h", IMAGES),
    "layer-norm": Graph(
        lambda x, g, b: functional.layer_norm(x, g.shape, g, b), "n c, c, c", {"c": WIDE}
    ),
    "rms-norm-of-sum": Graph(
        lambda x, y, g: functional.rms_norm(x + y, g.shape, g, 1e-6), "n c, n c, c", {"c": WIDE}
    ),
    "norm-columns": Graph(lambda x: norm_along(x, 0), "r n", {"r": WIDE}),
    "norm-channels": Graph(lambda x: norm_along(x, 1), "n c h h", IMAGES),
    "group-norm": Graph(
        lambda x: functional.silu(functional.group_norm(x, 8)),
        "n c h h",
        {"c": (32, 512), "h": SIDE},
    ),
    "transpose": Graph(lambda x: x.T.contiguous(), "n c", {"c": WIDE}),
    "transpose-odd": Graph(lambda x: x.T.contiguous(), "n c", {"c": WIDE}, odd="n c"),
    "transpose-narrow": Graph(lambda x: x.T.contiguous(), "n c", {"c": NARROW}),
    "transpose-and-add": Graph(lambda x, y: x + y.T, "n c, c n", {"c": WIDE}),
    "channels-last": Graph(lambda x: x.permute(0, 2, 3, 1).contiguous(), "n c h h", IMAGES),
    "split-heads": Graph(
        lambda x: x.transpose(1, 2).contiguous(), "b n h 64", {"b": HEADS, "h": HEADS}
    ),
    "matmul": product(lambda a, b: a @ b, "n k, k m"),
    "matmul-nt": product(lambda a, b: a @ b.T, "n k, m k"),
    "matmul-tn": product(lambda a, b: a.T @ b, "k n, k m"),
    "matmul-tt": product(lambda a, b: a.T @ b.T, "k n, m k"),
    "matmul-gelu": product(
        lambda a, w, b: functional.gelu(functional.linear(a, w, b)), "n k, m k, m"
    ),
    "matmul-long-k": product(lambda a, b: a @ b.T, "r n, m n", r=(32, 512), m=(32, 512)),
    "matmul-long-k-tn": product(lambda a, b: a.T @ b, "n r, n m", r=(32, 1024), m=(32, 1024)),
    "matmul-odd-k": product(lambda a, b: a @ b, "n k, k m", odd="k"),
    "matmul-all-odd": product(lambda a, b: a @ b.T, "n k, m k", odd="n k m"),
    "matmul-symbolic-k": product(lambda a, b: a @ b, "n k, k m", symbolic="k"),
    "matmul-batched": product(lambda a, b: a @ b, "n r k, n k r", r=(64, 1024), k=(64, 512)),
    "matmul-f32": product(lambda a, b: a @ b, "n k, k m", F32),
    "matmul-f32-nt": product(lambda a, w, b: functional.linear(a, w, b), "n k, m k, m", F32),
    "matmul-f32-tn": product(lambda a, b: a.T @ b, "n r, n m", F32, r=(32, 1024), m=(32, 1024)),
    "matmul-tiny-batched": Graph(lambda a, b: a @ b, "n r r, n r r", {"r": NARROW}),
    "matmul-few-rows": Graph(lambda a, b: a @ b.T, "r k, n k", {"r": NARROW, "k": WIDE}, HALVES),
    "matrix-vector": Graph(lambda a, v: a @ v, "n k, k", {"k": WIDE}),
    "vector-matrix": Graph(lambda v, a: v @ a, "n, n m", {"m": WIDE}),
    "matrix-vector-batched": Graph(lambda a, v: a @ v, "n r r, n r 1", {"r": SIDE}),
    "dot": Graph(lambda x, y: x @ y, "n, n", dtypes=("f32", "bf16")),
    "outer": Graph(lambda a, x, y: a + torch.outer(x, y), "n c, n, c", {"c": WIDE}),
    "cumsum-rows": Graph(lambda x: x.cumsum(1), "n c", {"c": WIDE}),
    "cumsum-columns": Graph(lambda x: x.cumsum(0), "r n", {"r": WIDE}, F32),
    "cumsum-all": Graph(lambda x: x.cumsum(0), "n", dtypes=F32),
    "index-copy": Graph(lambda x, at, y: x.index_copy(0, at, y), "n c, n: n, n c", {"c": WIDE}),
    "index-put-adding": Graph(
        lambda x, at, y: x.index_put((at,), y, accumulate=True),
        "r c, n: r, n c",
        {"r": WIDE, "c": (32, 1024)},
        F32,
    ),
    "scatter-add": Graph(
        lambda x, at, y: x.scatter_add(1, at, y), "n r, n c: r, n c", {"r": SIDE, "c": WIDE}, F32
    ),
    "gather-rows": Graph(lambda x, at: x[at], "n c, n: n", {"c": WIDE}),
    "max-pool": Graph(lambda x: functional.max_pool2d(x, 3, 2, 1), "n c h h", IMAGES),
    "average-pool": Graph(lambda x: functional.avg_pool2d(x, 2), "n c h h", IMAGES),
    "global-pool": Graph(lambda x: functional.adaptive_avg_pool2d(x, 1), "n c h h", IMAGES),
    "add": Graph(lambda x, y: x + y, "n, n"),
    "bias-gelu": Graph(lambda x, b: functional.gelu(x + b), "n c, c", {"c": WIDE}),
    "gate": Graph(lambda x, y: functional.silu(x) * y, "n c, n c", {"c": WIDE}, odd="c"),
    "pointwise-chain": Graph(
        lambda x, y: torch.where(x > y, x.tanh() * y, (x - y).exp()).clamp(-1, 1) + x, "n, n"
    ),
    "scale-channels": Graph(lambda x, g, b: (x * g + b).relu(), "n c h h, c 1 1, c 1 1", IMAGES),
    "rotary": Graph(rotate, "h n 128, n 128", {"h": HEADS}),
    "concat": Graph(lambda x, y: torch.cat([x, y], 1), "n c, n r", {"c": WIDE, "r": SIDE}),
}
CUBE = product(lambda a, b: a @ b, "k k, k k", F32)


def axes_of(graph: Graph) -> list[list[str]]:
    return [shape.partition(":")[0].split() for shape in graph.shapes.split(",")]


def draw_sizes(graph: Graph, dtype: str, is_large: bool, draws: random.Random) -> dict[str, int]:
    def between(low: float, high: float) -> int:
        return round(math.exp(draws.uniform(math.log(low), math.log(high))))

    def rounded(axis: str, size: int) -> int:
        return size | 1 if axis in graph.odd.split() else size if size < 32 else size // 8 * 8

    shapes = axes_of(graph)
    sizes = {axis: int(axis) for shape in shapes for axis in shape if axis.isdigit()}
    for axis, (low, high) in graph.ranges.items():
        middle = math.sqrt(low * high)
        sizes[axis] = rounded(axis, between(middle, high) if is_large else between(low, middle))
    if graph.is_memory_bound:
        total = between(*(LARGE_BYTES if is_large else SMALL_BYTES)) // DTYPES[dtype].itemsize
        counted = [shape for shape in shapes if "n" in shape]
    else:
        total = between(*(LARGE_PRODUCTS if is_large else SMALL_PRODUCTS))
        counted = [[*shapes[0], "m" if "m" in sizes else shapes[1][-1]]]
    others = max(math.prod(sizes.get(axis, 1) for axis in shape) for shape in counted)
    return sizes | {"n": rounded("n", max(2, total // others))}


def make_inputs(graph: Graph, dtype: str, sizes: dict[str, int]) -> dict[str, Tensor]:
    def make(spelling: str) -> Tensor:
        axes, _, limit = (part.split() for part in spelling.partition(":"))
        shape = [sizes[axis] for axis in axes]
        if not limit:
            return torch.randn(shape, dtype=DTYPES[dtype])
        return torch.randperm(*shape) if axes == limit else torch.randint(sizes[limit[0]], shape)

    names = inspect.signature(graph.function).parameters
    return dict(zip(names, map(make, graph.shapes.split(",")), strict=True))


def case_of(
    name: str, graph: Graph, dtype: str, sizes: dict[str, int], is_large: bool, is_tiny: bool
) -> Case:
    if is_tiny:
        cut = {axis: min(size, TINY_AXIS + size % 2) for axis, size in sizes.items()}
        sizes = cut | {axis: size for axis, size in sizes.items() if axis.isdigit()}
    shapes = dict(zip(inspect.signature(graph.function).parameters, axes_of(graph), strict=True))
    return Case(
        name,
        dtype,
        ", ".join("x".join(str(sizes[axis]) for axis in shape) for shape in shapes.values()),
        lambda: graph.function,
        partial(make_inputs, graph, dtype, sizes),
        is_large,
        graph.is_memory_bound,
        symbolic=tuple(
            (input_name, shape.index(graph.symbolic))
            for input_name, shape in shapes.items()
            if graph.symbolic in shape
        ),
    )


def cases(settings: Settings) -> list[Case]:
    made = [case_of("matmul-f32-4096", CUBE, "f32", {"k": 4096}, True, settings.is_tiny)]
    for kind, graph in GRAPHS.items():
        for name, is_large in ((f"{kind}-small", False), (f"{kind}-large", True)):
            draws = random.Random(f"{settings.seed} {name}")  # A new graph changes no other.
            dtype = draws.choice(graph.dtypes)
            sizes = draw_sizes(graph, dtype, is_large, draws)
            made.append(case_of(name, graph, dtype, sizes, is_large, settings.is_tiny))
    return made
