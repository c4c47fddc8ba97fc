"""Runs `tinyfuse serve` on a free port of loopback."""

import asyncio
import contextlib
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from server.client import Client


async def until_answered(url: str, server: subprocess.Popen[bytes]) -> None:
    """A request for text, or an encoder's refusal of that."""
    while server.poll() is None:
        with contextlib.closing(Client(url)) as client, contextlib.suppress(ConnectionError):
            await client.call("/v1/completions", {"prompt": "A compiler is", "max_tokens": 2})
            return
        await asyncio.sleep(0.01)
    sys.exit("error: the server did not start")


@contextlib.contextmanager
def served(folder: Path, device: str, *options: str) -> Iterator[str]:
    """Gives its URL, once it has answered."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    words = ["-m", "tinyfuse", "serve", str(folder), "--device", device, "--port", str(port)]
    with subprocess.Popen([sys.executable, *words, *options]) as server:
        try:
            asyncio.run(until_answered(url, server))
            yield url
        finally:
            server.terminate()
