"""One POST and its response: reading the body, and noticing that the client has left."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Coroutine
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .answers import event
from .bodies import MOST_BYTES
from .errors import ApiError

BODY_SECONDS = 30

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.arrived_at = time.perf_counter()
        self.tenant: int = scope["tenant"]
        self.places = 0  # that it holds in the queue
        self.body = b""
        self._request = Request(scope, receive)
        self._send = send
        self._is_streaming = False

    async def read(self) -> None:
        headers = self._request.headers
        # A web page can post any other type without the browser asking first.
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, "the Content-Type must be application/json")
        _check_size(int(headers.get("content-length", 0)))
        try:
            self.body = await asyncio.wait_for(self._read_parts(), BODY_SECONDS)
        except asyncio.TimeoutError:
            raise ApiError(408, f"the body took over {BODY_SECONDS} seconds to arrive") from None

    async def _read_parts(self) -> bytes:
        body = bytearray()
        async for part in self._request.stream():
            body += part
            _check_size(len(body))
        return bytes(body)

    async def unless_left(self, work: Coroutine[Any, Any, None]) -> bool:
        """Says whether the work was finished. It is cancelled if the client leaves."""
        working = asyncio.ensure_future(work)
        watching = asyncio.ensure_future(self._until_left())
        watching.add_done_callback(lambda _: working.cancel())
        try:
            await working
            return True
        except asyncio.CancelledError:
            if not watching.done():
                raise
            return False
        finally:
            watching.cancel()

    async def _until_left(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass

    async def send_whole(self, text: str) -> None:
        await self._respond(Response(text, media_type="application/json"))

    async def send_events(self, events: str, are_last: bool) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            start = {"type": "http.response.start", "status": 200, "headers": [*_EVENT_HEADERS]}
            await self._send(start)
        await self._send(
            {"type": "http.response.body", "body": events.encode(), "more_body": not are_last}
        )

    async def refuse(self, error: ApiError) -> None:
        if self._is_streaming:
            await self.send_events(event(error.body), True)
        else:
            await self._respond(error.response())

    async def _respond(self, response: Response) -> None:
        await response(self._request.scope, self._request.receive, self._send)


def _check_size(count: int) -> None:
    if count > MOST_BYTES:
        raise ApiError(413, f"the body is over the limit of {MOST_BYTES} bytes")
