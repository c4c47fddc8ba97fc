"""A small client for any OpenAI endpoint on plain HTTP. It needs only the standard library.

It keeps one connection, and parses only the last event of a stream, so that it is not the
bottleneck.
"""

import asyncio
import json
import time
import urllib.parse
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Reply:
    status: int = 0
    sent_at: float = field(default_factory=time.monotonic)  # a clock that processes share
    times: list[float] = field(default_factory=list)  # of each part of the body
    body: bytearray = field(default_factory=bytearray)

    def usage(self) -> dict[str, Any]:
        """Raises unless the answer is whole."""
        text = bytes(self.body)
        if self.status != 200 or not (text.startswith(b"{") or text.endswith(b"[DONE]\n\n")):
            raise ValueError(f"status {self.status}: {text[-300:]!r}")
        last = text if text.startswith(b"{") else text.rsplit(b"data: ", 2)[-2]
        return dict(json.loads(last)["usage"])


class Client:
    def __init__(self, url: str) -> None:
        self._address = urllib.parse.urlsplit(url)
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    def close(self) -> None:
        if self._streams:
            self._streams[1].transport.abort()
        self._streams = None

    async def send(self, path: str, body: object = None) -> None:
        if self._streams is None:
            self._streams = await asyncio.open_connection(
                self._address.hostname, self._address.port
            )
        data = (
            body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
        )
        head = (
            f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\n"
            f"Host: {self._address.netloc}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
        )
        self._streams[1].write(head.encode() + data)

    async def call(
        self,
        path: str,
        body: object = None,
        most_parts: int | None = None,
        reply: Reply | None = None,
    ) -> Reply:
        """It hangs up after `most_parts` of the body. A given `reply` fills as they come."""
        reply = reply or Reply()
        await self.send(path, body)
        async for part in self._parts(reply):
            reply.times.append(time.monotonic())
            reply.body += part
            if len(reply.times) == most_parts:
                self.close()
                break
        return reply

    async def _parts(self, reply: Reply) -> AsyncIterator[bytes]:
        assert self._streams
        reader = self._streams[0]
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        reply.status = int(head.split()[1])
        if b"content-length:" in head:
            yield await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
            return
        while size := int(await reader.readline(), 16):
            yield (await reader.readexactly(size + 2))[:-2]
        await reader.readline()

    async def model(self) -> str:
        return str(json.loads((await self.call("/v1/models")).body)["data"][0]["id"])
