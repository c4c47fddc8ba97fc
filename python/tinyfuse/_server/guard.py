"""Decides who may call: by the name that they gave the host, and by their key."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import ApiError


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name.lower() == "localhost"


def _name_in(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


class Guard:
    """It also gives each request the `tenant` of its key, even where any key will do."""

    def __init__(self, app: ASGIApp, keys: Collection[str], is_local: bool) -> None:
        self._app = app
        self._digests = [_digest(key.encode()) for key in keys]
        self._is_local = is_local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        try:
            scope["tenant"] = self._admit(scope)
        except ApiError as refusal:
            return await refusal.response()(scope, receive, send)
        await self._app(scope, receive, send)

    def _admit(self, scope: Scope) -> int:
        headers = Headers(scope=scope)
        # A web page can reach loopback under a name of its own, by changing that name's address.
        if self._is_local and not is_loopback(_name_in(headers.get("host", ""))):
            raise ApiError(403, "the Host header must be localhost or a loopback address")
        scheme, _, key = headers.get("authorization", "").partition(" ")
        digest = _digest(key.strip().encode("latin-1") if scheme.lower() == "bearer" else b"")
        is_known = any(hmac.compare_digest(digest, each) for each in self._digests)
        is_open = scope["path"].removeprefix(scope.get("root_path", "")) == "/health"
        if self._digests and not is_known and not is_open:
            message = "give one of the server's keys, as `Authorization: Bearer KEY`"
            raise ApiError(401, message, code="invalid_api_key")
        return int.from_bytes(digest[:8], "little") >> 1
