"""Times attention's backward pass and a training step beside PyTorch, and follows a fine-tuning.

    python3 bench/training.py attention
    python3 bench/training.py step --batch 8
    python3 bench/training.py fine-tune openai-community/gpt2 lambada_test.jsonl

A backward pass is the replay of a forward and a backward call, less that of the forward call alone.
A step is GPT-2's under bf16 autocast, with no dropout, a padded vocabulary and fused AdamW.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import flex_attention, sdpa_kernel

import tinyfuse
from cases import GPT2, Work
from checks import positive
from common import read_passages, script_parser
from peers import timing
from peers.attention import BACKENDS
from peers.gpt2 import Gpt2
from peers.layers import CausalAttention
from tables import figure, print_table, ratio
from turns import await_turn

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

SHAPES = [(8, 12, 1024, 64), (4, 12, 4096, 64), (4, 16, 4096, 128)]
WINDOW = 256
PEERS = {"cudnn": "cuDNN", "flash": "FlashAttention-2", "flex": "FlexAttention"}


def on_backend(name: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(BACKENDS[name]):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def flex_with_window(length: int) -> Attend:
    def is_seen(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key < WINDOW)

    mask = flex_attention.create_block_mask(is_seen, None, None, length, length, "cuda")
    return partial(torch.compile(flex_attention.flex_attention, dynamic=False), block_mask=mask)


def backward_pass(attend: Attend, shape: tuple[int, ...]) -> tuple[float, float]:
    """Its microseconds, and the megabytes that both passes take beyond their inputs."""
    *leaves, incoming = (torch.randn(shape, device="cuda").bfloat16() for _ in range(4))
    forward = partial(attend, *[each.requires_grad_() for each in leaves])

    def both() -> object:
        return torch.autograd.grad(forward(), leaves, incoming)

    both()
    torch.cuda.reset_peak_memory_stats()
    both()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    whole, first = (timing.median_microseconds(timing.capture(each, 1)) for each in (both, forward))
    return whole - first, extra / 1e6


def time_attention(_: argparse.Namespace) -> bool:
    causal = {name: partial(on_backend, name) for name in ("cudnn", "flash")}
    rows: list[tuple[tuple[int, ...], int | None, dict[str, Attend]]] = [
        (shape, None, {**causal}) for shape in SHAPES
    ]
    rows.append((SHAPES[1], WINDOW, {"flex": flex_with_window(SHAPES[1][2])}))

    def compare(shape: tuple[int, ...], window: int | None, peers: dict[str, Attend]) -> list[str]:
        ours, memory = backward_pass(partial(tinyfuse.attention, causal=True, window=window), shape)
        (theirs, their_memory), peer = min((backward_pass(peers[x], shape), x) for x in peers)
        title = " x ".join(map(str, shape)) + (f", window {window}" if window else "")
        times = [figure(ours), figure(theirs), ratio(theirs, ours)]
        return [title, *times, PEERS[peer], f"{memory:,.0f}", f"{their_memory:,.0f}"]

    for row in rows:  # This compiles them.
        compare(*row)
    await_turn()
    head = ["Shape", "tinyfuse", "Peer", "Speed-up", "The peer", "MB", "The peer's MB"]
    print_table("training-attention", head, [compare(*row) for row in rows])
    return True


def steps_of(
    model: nn.Module, loss_of: Callable[[Tensor], Tensor], batches: Iterator[Tensor], rate: float
) -> Iterator[Tensor]:
    """Takes a step for each batch, and gives its loss."""
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    for ids in batches:
        with torch.autocast(ids.device.type, torch.bfloat16):
            loss = loss_of(ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.detach()


def prepare_steps(backend: str, batch: int, length: int) -> Iterator[Tensor]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = Gpt2(Work("gpt2", GPT2, "score", batch, length), CausalAttention, nn.Linear)
        ids = torch.randint(GPT2["vocab_size"], (batch, length))

    def loss_of(ids: Tensor) -> Tensor:
        logits = functional.linear(model.norm(model.hidden(ids)), model.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), ids.roll(-1, 1).flatten())

    fast = torch.compile(loss_of, backend=backend, fullgraph=True, dynamic=False)
    steps = steps_of(model, fast, iter(lambda: ids, None), 1e-4)
    for _ in range(5):
        next(steps)
    return steps


def milliseconds_of(steps: Iterator[Tensor]) -> float:
    samples = []
    for _ in range(7):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(10):
            next(steps)
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) * 100)
    return statistics.median(samples)


def time_steps(args: argparse.Namespace) -> bool:
    prepared = [prepare_steps(x, args.batch, args.length) for x in ("tinyfuse", "inductor")]
    await_turn()
    times = [f"{milliseconds_of(steps):.1f}" for steps in prepared]
    print("The losses:", *(f"{next(steps):.4f}" for steps in prepared))
    work = f"GPT-2, {args.batch} x {args.length}"
    print_table("training-step", ["Step", "tinyfuse, ms", "Inductor, ms"], [[work, *times]])
    return True


def follow_fine_tuning(args: argparse.Namespace) -> bool:
    import transformers

    text = "\n\n".join(read_passages(args.passages))
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(args.model)(text).input_ids)
    size = args.batch * args.length
    if len(ids) < size * args.steps:
        sys.exit(f"error: the passages have {len(ids)} tokens, which is too few for these steps")
    batches = ids[: size * args.steps].view(-1, args.batch, args.length).to(args.device)

    def losses(is_compiled: bool) -> Tensor:
        # In eval mode there is no dropout.
        model = (
            transformers.AutoModelForCausalLM.from_pretrained(args.model).float().to(args.device)
        )

        def loss_of(ids: Tensor) -> Tensor:
            logits = model(ids, use_cache=False).logits
            return functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())

        fast = torch.compile(loss_of, backend="tinyfuse", options={"strict": True})
        return torch.stack(
            [*steps_of(model, fast if is_compiled else loss_of, iter(batches), 3e-5)]
        )

    ours, eager = losses(True), losses(False)
    apart = float(((ours - eager).abs() / eager).max())
    print(f"Eager mode's loss goes from {eager[0]:.3f} to {eager[-1]:.3f}.")
    print(f"tinyfuse's goes from {ours[0]:.3f} to {ours[-1]:.3f}, at most {apart:.2%} apart.")
    return apart <= 0.01


def main() -> int:
    parser = script_parser(__doc__)
    commands = parser.add_subparsers(required=True)
    commands.add_parser("attention").set_defaults(run=time_attention)
    step = commands.add_parser("step")
    step.set_defaults(run=time_steps)
    tune = commands.add_parser("fine-tune")
    tune.set_defaults(run=follow_fine_tuning)
    tune.add_argument("model")
    tune.add_argument("passages", type=Path)
    tune.add_argument("--steps", type=positive, default=200)
    tune.add_argument("--device", default="cuda")
    for command, length in (step, 1024), (tune, 256):
        command.add_argument("--batch", type=positive, default=8)
        command.add_argument("--length", type=positive, default=length)
    args = parser.parse_args()
    return 0 if args.run(args) else 1


if __name__ == "__main__":
    sys.exit(main())
