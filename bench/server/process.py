"""Runs `tinyfuse serve`, or another server, on a free port of loopback."""

import asyncio
import contextlib
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from server.client import Client

SECONDS_TO_END = 15


async def until_answered(url: str, server: subprocess.Popen[bytes]) -> None:
    """A request for text, or an encoder's refusal of that."""
    while server.poll() is None:
        with contextlib.closing(Client(url)) as client, contextlib.suppress(ConnectionError):
            await client.call("/v1/completions", {"prompt": "A compiler is", "max_tokens": 2})
            return
        await asyncio.sleep(0.01)
    raise ChildProcessError(f"{server.args!r} did not start")


@contextlib.contextmanager
def started(words: list[str]) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """Gives the URL and the process at once. The words are Python's arguments, bar the port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([sys.executable, *words, "--port", str(port)]) as server:
        try:
            yield f"http://127.0.0.1:{port}", server
        finally:
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(SECONDS_TO_END)
            server.kill()


def serve_words(folder: Path, device: str, *options: str) -> list[str]:
    return ["-m", "tinyfuse", "serve", str(folder), "--device", device, *options]


@contextlib.contextmanager
def served(folder: Path, device: str, *options: str) -> Iterator[str]:
    """Gives its URL, once it has answered."""
    with started(serve_words(folder, device, *options)) as (url, server):
        asyncio.run(until_answered(url, server))
        yield url
