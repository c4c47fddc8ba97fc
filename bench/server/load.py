"""Times any OpenAI endpoint: streams at 1, 8 and 64, the first token, and pauses for a long prompt.

    PYTHONPATH=bench python3 -m server.load http://127.0.0.1:8000

Each stream continues random token ids, greedily and past any end token, and then asks again. Each
work runs twice on other ids, and the second is timed.
"""

import argparse
import asyncio
import itertools
import multiprocessing
import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

from server.client import Client, Reply
from tables import figure

STREAMS = (1, 8, 64)
STREAMS_IN_A_PROCESS = 8
RATE = "Tokens a second"
PATH = "/v1/completions"


@dataclass(frozen=True)
class Sizes:
    prompt: int = 128
    new: int = 256
    rounds: int = 4  # requests of each stream
    long_prompt: int = 16_000
    vocabulary: int = 10_000

    def ids(self, count: int) -> list[int]:
        return random.choices(range(self.vocabulary), k=count)


def add_sizes(parser: argparse.ArgumentParser) -> None:
    for name, usual in vars(Sizes()).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=usual)


def sizes_in(args: argparse.Namespace) -> Sizes:
    return Sizes(**{name: getattr(args, name) for name in vars(Sizes())})


def body_of(model: str, prompt: list[int], new: int) -> dict[str, object]:
    return {
        "model": model,
        "prompt": prompt,
        "max_tokens": new,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


async def run_streams(url: str, sizes: Sizes, count: int, start: float) -> tuple[int, float]:
    """Gives the tokens that came, and when the last did."""

    async def stream() -> int:
        client = Client(url)
        model = await client.model()
        bodies = [body_of(model, sizes.ids(sizes.prompt), sizes.new) for _ in range(sizes.rounds)]
        await asyncio.sleep(start - time.monotonic())
        replies = [await client.call(PATH, body) for body in bodies]
        client.close()
        return sum(reply.usage()["completion_tokens"] for reply in replies)

    return sum(await asyncio.gather(*(stream() for _ in range(count)))), time.monotonic()


def in_process(url: str, sizes: Sizes, count: int, start: float) -> tuple[int, float]:
    return asyncio.run(run_streams(url, sizes, count, start))


def rate(pool: ProcessPoolExecutor, url: str, sizes: Sizes, streams: int) -> float:
    start = time.monotonic() + 0.25  # by when each has connected
    shares = range(streams, 0, -STREAMS_IN_A_PROCESS)
    running = [
        pool.submit(in_process, url, sizes, min(x, STREAMS_IN_A_PROCESS), start) for x in shares
    ]
    tokens, ends = zip(*(each.result() for each in running), strict=True)
    if sum(tokens) != streams * sizes.rounds * sizes.new:
        raise ValueError(f"{sum(tokens)} tokens came, which is not what was asked for")
    return float(sum(tokens) / (max(ends) - start))


async def first_token(url: str, sizes: Sizes) -> float:
    """The median, with nothing else running."""
    client = Client(url)
    model = await client.model()
    waits = []
    for _ in range(16 * sizes.rounds):
        reply = await client.call(PATH, body_of(model, sizes.ids(sizes.prompt), 2))
        reply.usage()
        waits.append(reply.times[0] - reply.sent_at)
    client.close()
    return statistics.median(waits)


async def longest_pause(url: str, sizes: Sizes) -> tuple[float, float]:
    """Of 8 streams while a long prompt is read, and the time that the reading takes."""
    reader, *others = [Client(url) for _ in range(9)]
    model = await reader.model()
    long_body = body_of(model, sizes.ids(sizes.long_prompt), 1)
    replies = [Reply() for _ in others]
    streams = [
        asyncio.ensure_future(
            client.call(
                PATH, body_of(model, sizes.ids(sizes.prompt), sizes.long_prompt), reply=reply
            )
        )
        for client, reply in zip(others, replies, strict=True)
    ]

    async def until_all_pass(moment: float) -> None:
        while not all(reply.times and reply.times[-1] > moment for reply in replies):
            if any(stream.done() for stream in streams):
                raise ValueError("a stream ended before the long prompt had been read")
            await asyncio.sleep(0.005)

    await until_all_pass(0)
    await until_all_pass(time.monotonic() + 0.1)
    long = await reader.call(PATH, long_body)
    long.usage()
    await until_all_pass(long.times[0])
    for stream in streams:
        stream.cancel()
    for client in (reader, *others):
        client.close()
    pauses = [
        later - earlier
        for reply in replies
        for earlier, later in itertools.pairwise(reply.times)
        if later > long.sent_at and earlier < long.times[0]
    ]
    return max(pauses), long.times[0] - long.sent_at


def measure(url: str, sizes: Sizes) -> Iterator[tuple[str, float]]:
    workers = max(STREAMS) // STREAMS_IN_A_PROCESS
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        for streams in STREAMS:
            rate(pool, url, sizes, streams)
            yield f"{RATE}, {streams} stream{'s' * (streams > 1)}", rate(pool, url, sizes, streams)
    asyncio.run(first_token(url, sizes))
    yield "The first token, median ms", 1e3 * asyncio.run(first_token(url, sizes))
    asyncio.run(longest_pause(url, sizes))
    pause, reading = asyncio.run(longest_pause(url, sizes))
    yield f"Reading {sizes.long_prompt:,} tokens beside 8 streams, ms", 1e3 * reading
    yield "Those streams' longest pause, ms", 1e3 * pause


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url")
    add_sizes(parser)
    args = parser.parse_args()
    for name, value in measure(args.url, sizes_in(args)):
        print(f"{name}: {figure(value)}", flush=True)


if __name__ == "__main__":
    main()
