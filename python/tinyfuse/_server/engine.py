"""Joins the event loop to the replicas' threads, which python/core/streams.h describes."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import NamedTuple

from .. import _core
from .errors import ApiError
from .metrics import Metrics

# Seconds for which a stream's tokens collect into one chunk. Its first and last wait for nothing.
_PACE = 0.005


class Chunk(NamedTuple):
    choice: int
    text: str
    tokens: list[int]
    logprobs: list[float]
    likeliest: list[list[tuple[int, float]]]
    reused: int  # of the prompt's tokens
    guessed: int  # tokens of the choice so far
    kept: int  # of those
    ending: str  # of the last: a stop reason, "error" or "failure"


class Run:
    """The choices of one request, on one replica so that they share their prompt's pages."""

    def __init__(self, replica: _Replica, arrived_at: float, is_streamed: bool) -> None:
        self.numbers: set[int] = set()  # of the choices that have not ended
        self._replica = replica
        self._arrived_at: float | None = arrived_at
        self._is_streamed = is_streamed
        self._chunks: list[Chunk] = []
        self._has_news = asyncio.Event()

    def deliver(self, chunk: Chunk, metrics: Metrics) -> None:
        if self._arrived_at is not None and chunk.tokens:
            metrics.first_token.observe(time.perf_counter() - self._arrived_at)
            self._arrived_at = None
        self._chunks.append(chunk)
        if self._is_streamed or chunk.ending:
            self._has_news.set()

    async def __aiter__(self) -> AsyncIterator[list[Chunk]]:
        """Gives all that has come since the last time."""
        while self.numbers or self._chunks:
            await self._has_news.wait()
            self._has_news.clear()
            chunks, self._chunks = self._chunks, []
            for chunk in chunks:
                if chunk.ending in ("error", "failure"):
                    raise ApiError(400 if chunk.ending == "error" else 500, chunk.text)
            yield chunks

    def cancel(self) -> None:
        while self.numbers:
            self._replica.cancel(self.numbers.pop())


class _Replica:
    def __init__(self, model: _core.Model, index: int, metrics: Metrics) -> None:
        self.streams = _core.Streams(model, index)
        self.choices: dict[int, tuple[Run, int]] = {}  # by their numbers
        self.scored = 0  # prompts
        self._metrics = metrics
        self._loop: asyncio.AbstractEventLoop | None = None
        self._timer: asyncio.TimerHandle | None = None

    def load(self) -> int:
        return len(self.choices) + self.scored

    def listen(self) -> None:
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
            self._loop.add_reader(self.streams.alarm, self._take)

    def cancel(self, number: int) -> None:
        del self.choices[number]
        self.streams.cancel(number)

    def _take(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        taken = self.streams.take()
        self._timer = asyncio.get_running_loop().call_later(_PACE, self._take) if taken else None
        for each in taken:
            if (found := self.choices.get(number := each[0])) is None:
                continue
            run, choice = found
            chunk = Chunk(choice, *each[1:])
            if chunk.ending:
                self._metrics.guessed.inc(chunk.guessed)
                self._metrics.kept.inc(chunk.kept)
                del self.choices[number]
                run.numbers.remove(number)
            run.deliver(chunk, self._metrics)
        self._metrics.generated.inc(sum(len(each[2]) for each in taken))


class Engine:
    def __init__(self, model: _core.Model, metrics: Metrics) -> None:
        count = _core.count_replicas(model)
        self._replicas = [_Replica(model, index, metrics) for index in range(count)]
        self._numbers = itertools.count()
        for index, replica in enumerate(self._replicas):
            metrics.watch(index, replica.choices, replica.streams)

    @contextlib.contextmanager
    def least_busy(self, prompts: int) -> Iterator[int]:
        """The index of the replica that is to score so many."""
        replica = min(self._replicas, key=_Replica.load)
        replica.scored += prompts
        try:
            yield self._replicas.index(replica)
        finally:
            replica.scored -= prompts

    def start(
        self,
        choices: Sequence[tuple[list[int], _core.GenerateOptions]],
        tenant: int,
        arrived_at: float,
        is_streamed: bool,
    ) -> Run:
        """The caller cancels the run once it is done with it."""
        replica = min(self._replicas, key=_Replica.load)
        replica.listen()
        run = Run(replica, arrived_at, is_streamed)
        try:
            for choice, (prompt, options) in enumerate(choices):
                number = next(self._numbers)
                replica.streams.add(number, prompt, options, tenant)
                replica.choices[number] = run, choice
                run.numbers.add(number)
        except BaseException:
            run.cancel()
            raise
        return run

    def close(self) -> None:
        for replica in self._replicas:
            replica.streams.close()
