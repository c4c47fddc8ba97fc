"""The ASGI app: its routes, its queue, and the way of a request from its body to its answer."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import re
import time
import traceback
from collections.abc import Callable, Collection, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import prometheus_client
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from .. import _core
from .._core import Error
from .._model import Model
from . import encoders
from .answers import Answer, ChatAnswer, CompletionAnswer, PromptScores, to_json
from .bodies import Body, ChatBody, CompletionBody, EmbeddingBody, RerankBody, parse
from .engine import Chunk, Engine
from .errors import ApiError
from .exchange import Exchange
from .guard import Guard
from .jobs import Job, JobMaker
from .metrics import Metrics

_B = TypeVar("_B", bound=Body)
_T = TypeVar("_T")
_Work = Callable[[Exchange], Coroutine[Any, Any, None]]

# Work on so few bytes or chunks takes less time than handing it to a thread would.
_SMALL_BODY = 16 << 10
_FEW_CHUNKS = 512
_SCORED_AT_ONCE = 8192  # tokens, which fill a step

_log = logging.getLogger("tinyfuse")


class App:
    def __init__(
        self,
        model: _core.Model,
        name: str,
        *,
        keys: Collection[str],
        is_local: bool,
        origins: Collection[str],
        max_queue: int,
    ) -> None:
        """If it `is_local`, it answers only to the names of loopback."""
        self.fault: str | None = None  # of a GPU, after which nothing can run
        self.on_fault: Callable[[], None] = lambda: None
        self._model = model
        self._name = name
        self._started_at = int(time.time())
        self._max_queue = max_queue
        self._queued = 0
        self._metrics = Metrics()
        self._metrics.queue.set_function(lambda: self._queued)
        self._language: tuple[JobMaker, Engine] | None = None
        if model.is_language_model:
            model.tokenize("")  # raises if it has no tokenizer
            self._language = JobMaker(Model(model)), Engine(model, self._metrics)
        elif not (model.is_encoder and encoders.has_endpoint(model)):
            raise Error(
                f"{name}: only a language model or an encoder that embeds or reranks can be served"
            )
        # For calls that take no scheduler. Each at once needs memory of its own.
        self._device = ThreadPoolExecutor(1 if self._language else 4)
        self._scorers = ThreadPoolExecutor(32)  # which only wait for the scheduler
        # A short schema can take seconds to compile, for which other work must not wait.
        self._compilers = ThreadPoolExecutor(4)
        self._checker = ThreadPoolExecutor(1)  # so that /health waits behind no request

        posts = {
            "/v1/chat/completions": self._chat,
            "/v1/completions": self._complete,
            "/v1/embeddings": self._embed,
            "/v1/rerank": self._rerank,
        }
        routes = [Route(at, _Post(self, work), methods=["POST"]) for at, work in posts.items()]
        routes += [
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name:path}", self._get_model),
            Route("/health", self._health),
            Route("/metrics", self._give_metrics),
        ]
        router = Router(routes, redirect_slashes=False)
        app: ASGIApp = ExceptionMiddleware(
            router, dict.fromkeys((HTTPException, ApiError), _refusal)
        )
        app = Guard(app, keys, is_local)
        if origins:
            app = CORSMiddleware(app, [*origins], ["GET", "POST"], allow_headers=["*"])
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # so that the router raises, and leaves the wording to us
        await self._app(scope, receive, send)

    def as_response(self) -> Response:
        """For a framework that wants one, and then gives it the connection."""
        return _Forward(self)

    def close(self) -> None:
        if self._language:
            self._language[1].close()
        self._scorers.shutdown(cancel_futures=True)
        self._device.shutdown(cancel_futures=True)

    async def handle(self, exchange: Exchange, work: _Work) -> None:
        status = 499
        try:
            self._require_health()
            self._take_places(exchange, 1)
            await exchange.read()
            if await exchange.unless_left(work(exchange)):
                status = 200
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = error if isinstance(error, ApiError) else _unexpected(error)
            status = refusal.status
            if status == 500:
                _log.error("a request failed: %s", refusal.body["error"]["message"])
                await self.look_for_fault()
            await exchange.refuse(refusal)
        finally:
            self._queued -= exchange.places
            self._metrics.requests.labels(status).inc()

    def _take_places(self, exchange: Exchange, count: int) -> None:
        if count > self._max_queue:
            raise ApiError(400, f"n asks for more answers than the queue's {self._max_queue}", "n")
        if self._queued - exchange.places + count > self._max_queue:
            message = f"the queue is full, with {self._queued} answers. Try again soon."
            raise ApiError(429, message, code="queue_full")
        self._queued += count - exchange.places
        exchange.places = count

    def _require_health(self) -> None:
        if self.fault is not None:
            raise ApiError(503, f"a GPU has failed: {self.fault}")

    async def look_for_fault(self) -> None:
        try:
            free = await _in(self._checker, lambda: _core.free_gpu_bytes(self._model))
            for gpu, count in free.items():
                self._metrics.gpu_free.labels(gpu).set(count)
        except Error as error:
            self.fault = str(error)
            self.on_fault()

    async def _prepare(
        self, exchange: Exchange, kind: type[_B], make: Callable[[_B], _T]
    ) -> tuple[_B, _T]:
        data = exchange.body
        is_small = len(data) <= _SMALL_BODY
        body = parse(kind, data) if is_small else await asyncio.to_thread(parse, kind, data)
        if body.model:
            self._require_name(body.model)
        with _as_bad_request(kind):
            if getattr(body, "response_format", None) or getattr(body, "tools", None):
                return body, await _in(self._compilers, lambda: make(body))
            return body, make(body) if is_small else await asyncio.to_thread(make, body)

    def _require_name(self, name: str) -> None:
        if name != self._name:
            message = f"this server has only the model {self._name!r}"
            raise ApiError(404, message, "model", "model_not_found")

    def _require_language(self) -> tuple[JobMaker, Engine]:
        if self._language is None:
            raise ApiError(400, f"{self._name} is an encoder, and generates no text", "model")
        return self._language

    async def _chat(self, exchange: Exchange) -> None:
        _, job = await self._prepare(exchange, ChatBody, self._require_language()[0].of_chat)
        self._take_places(exchange, len(job.choices))
        await self._generate(exchange, ChatAnswer(job, self._model, self._name))

    async def _complete(self, exchange: Exchange) -> None:
        maker = self._require_language()[0]
        body, job = await self._prepare(exchange, CompletionBody, maker.of_completion)
        self._take_places(exchange, len(job.choices))
        echoes = await self._score(job, exchange.tenant) if body.echo else None
        await self._generate(exchange, CompletionAnswer(job, self._model, self._name, echoes))

    async def _score(self, job: Job, tenant: int) -> list[PromptScores]:
        if (count := job.top_logprobs) is None:
            return [([], [])] * len(job.prompts)
        # Forward calls take turns, a prompt each, and score steps are shared among all requests.
        # Either way a call is short, since it runs on if the client leaves.
        pool = self._device if count > 1 else self._scorers
        each = 1 if count > 1 else max(_SCORED_AT_ONCE // max(1, *map(len, job.prompts)), 1)
        scores = []
        try:
            for at in range(0, len(job.prompts), each):
                some = job.prompts[at : at + each]
                with self._require_language()[1].least_busy(len(some)) as replica:
                    work = partial(_core.score_prompts, self._model, some, count, tenant, replica)
                    scores += await _in(pool, work)
        except ValueError as error:
            raise ApiError(400, str(error), "prompt") from None
        return scores

    async def _generate(self, exchange: Exchange, answer: Answer) -> None:
        job, engine = answer.job, self._require_language()[1]
        with _as_bad_request(type(job.body)):
            run = engine.start(job.choices, exchange.tenant, exchange.arrived_at, job.body.stream)

        async def spell(work: Callable[[list[Chunk]], str], chunks: list[Chunk]) -> str:
            """Log-probabilities and echoes take Python some time for each token."""
            is_plain = job.top_logprobs is None and not getattr(job.body, "echo", False)
            is_quick = is_plain and len(chunks) <= _FEW_CHUNKS
            return work(chunks) if is_quick else await asyncio.to_thread(work, chunks)

        try:
            if job.body.stream:
                async for chunks in run:
                    are_last = not run.numbers
                    events = await spell(answer.events, chunks)
                    await exchange.send_events(
                        events + (answer.last_events() if are_last else ""), are_last
                    )
            else:
                chunks = [chunk async for some in run for chunk in some]
                await exchange.send_whole(await spell(answer.whole, chunks))
        finally:
            run.cancel()
        usage = answer.usage()
        self._metrics.prompt.inc(usage["prompt_tokens"])
        self._metrics.cached.inc(usage["prompt_tokens_details"]["cached_tokens"])

    async def _embed(self, exchange: Exchange) -> None:
        await self._encode(exchange, EmbeddingBody, encoders.checked_input, encoders.embed)

    async def _rerank(self, exchange: Exchange) -> None:
        await self._encode(exchange, RerankBody, encoders.checked_documents, encoders.rerank)

    async def _encode(
        self,
        exchange: Exchange,
        kind: type[_B],
        check: Callable[[_core.Model, _B], _T],
        answer: Callable[[_core.Model, _B, _T], dict[str, Any]],
    ) -> None:
        body, texts = await self._prepare(exchange, kind, lambda body: check(self._model, body))

        def work() -> str:
            whole = answer(self._model, body, texts)
            self._metrics.prompt.inc(whole["usage"]["prompt_tokens"])
            return to_json({"model": self._name, **whole})

        await exchange.send_whole(await _in(self._device, work))

    def _describe(self) -> dict[str, Any]:
        about = {"id": self._name, "object": "model", "created": self._started_at}
        context = {"max_model_len": self._model.max_context} if self._language else {}
        return {**about, "owned_by": "tinyfuse", **context}

    async def _list_models(self, _: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._describe()]})

    async def _get_model(self, request: Request) -> Response:
        self._require_name(request.path_params["name"])
        return JSONResponse(self._describe())

    async def _health(self, _: Request) -> Response:
        await self.look_for_fault()
        self._require_health()
        return JSONResponse({"status": "ok"})

    async def _give_metrics(self, _: Request) -> Response:
        await self.look_for_fault()
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")


class _Post:
    """Starlette gives an object, unlike a function, the connection itself."""

    def __init__(self, app: App, work: _Work) -> None:
        self._app = app
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app.handle(Exchange(scope, receive, send), self._work)


class _Forward(Response):
    def __init__(self, app: App) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


async def _in(pool: ThreadPoolExecutor, work: Callable[[], _T]) -> _T:
    return await asyncio.wrap_future(pool.submit(work))


@contextlib.contextmanager
def _as_bad_request(kind: type[Body]) -> Iterator[None]:
    """The first field that the message names is the one at fault."""
    try:
        yield
    except (Error, TypeError) as error:
        fields = kind.model_fields.keys() - {"model", "n"}
        param = next((word for word in re.findall(r"\w+", str(error)) if word in fields), None)
        raise ApiError(400, str(error), param) from None


def _unexpected(error: Exception) -> ApiError:
    if isinstance(error, Error):
        return ApiError(500, str(error))
    # Python's own messages may quote a prompt, so only the place is logged.
    _log.error("".join(traceback.format_tb(error.__traceback__)).rstrip())
    return ApiError(500, f"internal error: {type(error).__name__}")


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(
            error.status_code, f"{request.method} {request.scope['path']}: {error.detail}"
        )
    assert isinstance(error, ApiError)
    return error.response()
