"""`tinyfuse serve`, with clients on loopback that do not parse what they have no need of."""

import asyncio
import contextlib
import json
import time
from functools import cache
from pathlib import Path
from typing import Any

from interfaces.work import QUERY, Call, Work
from server.client import Client
from server.process import served

DECODED_ROWS = 256
OPTIONS = ("--cache-memory", "4GB")  # since other processes share the card
servers = contextlib.ExitStack()
loop = asyncio.new_event_loop()


@cache
def clients_of(model: Path, device: str) -> list[Client]:
    url = servers.enter_context(served(model, device, *OPTIONS))
    return [Client(url) for _ in range(DECODED_ROWS)]


def post(work: Work, path: str, bodies: list[dict[str, Any]], streams: int) -> Call:
    clients = clients_of(work.model, work.device)[: min(streams, len(bodies))]
    waiting = iter([json.dumps(body).encode() for body in bodies])

    async def take_bodies(client: Client) -> None:
        for body in waiting:
            reply = await client.call(path, body)
            assert reply.status == 200, reply.body
        client.close()  # which the server would do before the next call

    async def post_all() -> None:
        await asyncio.gather(*map(take_bodies, clients))

    return lambda: loop.run_until_complete(post_all())


def in_lists(work: Work, length: int) -> list[list[str]]:
    texts = work.texts()
    return [texts[at : at + length] for at in range(0, len(texts), length)]


def generate(work: Work) -> Call:
    options = {"max_tokens": work.size.new, "temperature": 1, "stream": True}
    bodies = [{"prompt": text, **options} for text in work.texts()]
    return post(work, "/v1/completions", bodies, DECODED_ROWS)


def chat(work: Work) -> Call:
    client, texts = clients_of(work.model, work.device)[0], work.texts()

    async def converse() -> None:
        messages = []
        for text in texts:
            messages.append({"role": "user", "content": text})
            body = {"messages": messages, "max_tokens": work.size.new, "temperature": 1}
            reply = await client.call("/v1/chat/completions", body)
            messages.append(json.loads(reply.body)["choices"][0]["message"])
        client.close()

    return lambda: loop.run_until_complete(converse())


def score(work: Work) -> Call:
    options = {"max_tokens": 0, "echo": True, "logprobs": 1}  # as lm-evaluation-harness asks
    return post(work, "/v1/completions", [{"prompt": x, **options} for x in in_lists(work, 32)], 8)


def embed(work: Work) -> Call:
    bodies = [{"input": texts, "encoding_format": "base64"} for texts in in_lists(work, 256)]
    return post(work, "/v1/embeddings", bodies, 8)


def rerank(work: Work) -> Call:
    bodies = [{"query": QUERY, "documents": texts} for texts in in_lists(work, 256)]
    return post(work, "/v1/rerank", bodies, 8)


def load(work: Work) -> Call:
    def start() -> float:
        started = time.perf_counter()
        with served(work.model, work.device, *OPTIONS):
            return time.perf_counter() - started

    return start
