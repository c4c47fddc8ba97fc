"""Sends `tinyfuse serve` a mix of good, abandoned and bad requests, and checks that none is lost.

    PYTHONPATH=bench python3 -m server.soak http://127.0.0.1:8000 --requests 100000 --clients 256

A tenth as many go first, so that the server's buffers have grown. It fails unless the server then
ends with the free pages, the open files and about the memory that it began with.
"""

import argparse
import asyncio
import contextlib
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from server.client import Client

KINDS = {"whole": 34, "streamed": 34, "chat": 10, "steered": 1, "json": 1, "left": 10, "bad": 10}
BAD_BODIES = [
    b"{",
    b"[]",
    b'{"prompt": [-1]}',
    b'{"prompt": "a", "n": 0}',
    b'{"prompt": "a", "x": 1}',
]
FORMAT = {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}}
PATH = "/v1/completions"


async def ask(client: Client, kind: str) -> None:
    """Raises unless the server does what it should."""
    shared = [random.randrange(8)] * random.choice([0, 0, 0, 64])
    prompt = shared + random.choices(range(256), k=random.randint(1, 16))
    new = random.randint(1, 8)
    body: dict[str, object] = {"prompt": prompt, "max_tokens": new, "ignore_eos": True}
    if kind == "bad":
        if (status := (await client.call(PATH, random.choice(BAD_BODIES))).status) != 400:
            raise ValueError(f"status {status}")
    elif kind == "left" and random.random() < 0.5:
        await client.call(PATH, body | {"max_tokens": 900, "stream": True}, most_parts=1)
    elif kind == "left":
        await client.send(PATH, body | {"max_tokens": 900})
        await asyncio.sleep(random.random() / 100)
        client.close()
    elif kind == "json":
        reply = await client.call(PATH, {"prompt": prompt, "response_format": FORMAT})
        if json.loads(reply.body)["choices"][0]["text"] not in ("true", "false"):
            raise ValueError(bytes(reply.body))
    else:
        if kind == "streamed":
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        if kind == "steered":
            body |= {"frequency_penalty": 1, "logprobs": 2}
        if kind == "chat":
            body["messages"] = [{"role": "user", "content": str(body.pop("prompt"))[-20:]}]
        reply = await client.call("/v1/chat/completions" if kind == "chat" else PATH, body)
        if (count := reply.usage()["completion_tokens"]) != new:
            raise ValueError(f"{count} tokens for {new}")


async def run_clients(url: str, clients: int, requests: int) -> Counter[str]:
    kinds = random.choices([*KINDS], [*KINDS.values()], k=requests)
    counts: Counter[str] = Counter()

    async def run_client() -> None:
        with contextlib.closing(Client(url)) as client:
            while kinds:
                kind = kinds.pop()
                try:
                    await asyncio.wait_for(ask(client, kind), 120)
                    counts[kind] += 1
                except (OSError, ValueError, KeyError, EOFError, asyncio.TimeoutError) as error:
                    print(f"lost a request ({kind}): {error!r}", file=sys.stderr)
                    counts["lost"] += 1
                    client.close()

    await asyncio.gather(*(run_client() for _ in range(clients)))
    return counts


def in_process(url: str, clients: int, requests: int) -> Counter[str]:
    return asyncio.run(run_clients(url, clients, requests))


async def state_at_rest(url: str) -> Counter[str]:
    """The server's metrics, each summed over its labels."""
    with contextlib.closing(Client(url)) as client:
        for _ in range(100):
            await asyncio.sleep(0.2)
            state: Counter[str] = Counter()
            for line in (await client.call("/metrics")).body.decode().splitlines():
                if not line.startswith("#"):
                    name, value = line.rsplit(" ", 1)
                    state[name.partition("{")[0].removeprefix("tinyfuse_")] += int(float(value))
            if not state["queue_length"] and state["cache_free_pages"] == state["cache_pages"]:
                break
    return state


def soak(url: str, requests: int, clients: int, processes: int, most_growth: float) -> bool:
    def send(total: int) -> Counter[str]:
        with ProcessPoolExecutor(processes) as pool:
            shares = [
                pool.submit(in_process, url, (clients + at) // processes, (total + at) // processes)
                for at in range(processes)
            ]
            return sum((share.result() for share in shares), Counter())

    lost = send(requests // 10)["lost"]
    before, start = asyncio.run(state_at_rest(url)), time.monotonic()
    counts = send(requests)
    seconds, after = time.monotonic() - start, asyncio.run(state_at_rest(url))
    lost += counts["lost"]
    print(f"{counts.total():,} requests in {seconds:.1f} s, {lost} lost: {dict(counts)}")
    memory = "process_resident_memory_bytes"
    for name in (
        "cache_pages",
        "cache_free_pages",
        "queue_length",
        "process_open_fds",
        memory,
        "gpu_free_bytes",
    ):
        print(f"| {name} | {before[name]:,} | {after[name]:,} |", flush=True)
    return (
        lost == after["queue_length"] == 0
        and after["cache_free_pages"] == after["cache_pages"] == before["cache_pages"]
        and after["process_open_fds"] <= before["process_open_fds"]
        and after[memory] <= before[memory] * (1 + most_growth)
        and before["gpu_free_bytes"] - after["gpu_free_bytes"] <= before[memory] * most_growth
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url")
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--processes", type=int, default=8)
    parser.add_argument("--most-growth", type=float, default=0.05, help="a share of the memory")
    if not soak(**vars(parser.parse_args())):
        sys.exit("error: the server lost requests, or did not end as it began")


if __name__ == "__main__":
    main()
