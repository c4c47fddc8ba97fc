"""`tinyfuse serve`: takes the address, loads the model and runs the app in uvicorn."""

from __future__ import annotations

import gc
import importlib.util
import ipaddress
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

from .. import _core
from .._core import Error

MAX_QUEUE = 1024
# The kernel drops a connection that takes no data for so long, which cancels its request.
STALL_SECONDS = 30

_LIBRARIES = ("starlette", "uvicorn", "pydantic", "prometheus_client")


def serve(command: _core.Command) -> int:
    if missing := [name for name in _LIBRARIES if importlib.util.find_spec(name) is None]:
        raise Error(f'serve needs {missing[0]}. In the source folder, run: pip install ".[serve]"')
    given = command.given
    host = given.get("--host", ["127.0.0.1"])[0]
    port = int(given.get("--port", ["8000"])[0])
    is_open = "--no-api-key" in given
    keys = given.get("--api-key") or (
        [] if is_open else os.environ.get("TINYFUSE_API_KEY", "").split()
    )
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        is_local = ipaddress.ip_address(address[0]).is_loopback
        if not (is_local or keys or is_open):
            raise Error(
                f"others can reach {host}, so give --api-key KEY, or --no-api-key to serve them all"
            )
        with socket.socket(family, kind, protocol) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * STALL_SECONDS)
            listener.bind(address)
            return _run(command, listener, keys, is_local and not is_open)
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot listen on {host}, port {port}: {error}") from None


def _run(command: _core.Command, listener: socket.socket, keys: list[str], is_local: bool) -> int:
    given = command.given
    name = given.get("--name", [command.model])[0]
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(command.load)  # while the libraries are imported
        import uvicorn

        from .app import App

        model = loading.result()
    app = App(
        model,
        name,
        keys=keys,
        is_local=is_local,
        origins=given.get("--allow-origin", []),
        max_queue=int(given.get("--max-queue", [str(MAX_QUEUE)])[0]),
    )
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=75,  # longer than clients keep an idle connection
    )
    server = uvicorn.Server(config)
    app.on_fault = lambda: setattr(server, "should_exit", True)
    # uvicorn raises the signal again once it has finished, which should then end nothing.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    # Streams pause for a full collection, and for any thread that holds the GIL.
    gc.freeze()
    sys.setswitchinterval(0.001)
    try:
        listener.listen(config.backlog)
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        print(f"serving: {name} on {model.device}, at {url}", file=sys.stderr, flush=True)
        server.run([listener])
    finally:
        app.close()
    if app.fault is not None:
        raise Error(f"a GPU has failed: {app.fault}")
    return 0
