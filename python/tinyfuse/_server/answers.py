"""Spells a job's chunks as OpenAI's completions and chats, whole or as events."""

from __future__ import annotations

import codecs
import itertools
import json
import secrets
import time
from collections.abc import Sequence
from typing import Any

from .. import _core
from .._replies import ReplyParser
from .engine import Chunk
from .jobs import Job

Json = dict[str, Any]
# A prompt's log-probabilities and likeliest tokens, from its second token on.
PromptScores = tuple[list[float], list[list[tuple[int, float]]]]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity

to_json = json.JSONEncoder(separators=(",", ":")).encode


def event(data: Json) -> str:
    return f"data: {to_json(data)}\n\n"


class Answer:
    """A subclass spells one choice's chunk."""

    id_prefix: str
    objects: tuple[str, str]  # of the whole answer, and of an event

    def __init__(self, job: Job, model: _core.Model, name: str) -> None:
        self.job = job
        self._model = model
        self._head = {
            "id": self.id_prefix + secrets.token_hex(12),
            "object": self.objects[job.body.stream],
            "created": int(time.time()),
            "model": name,
        }
        self._generated = 0
        self._reused = [0] * len(job.prompts)

    def usage(self) -> Json:
        prompt = sum(map(len, self.job.prompts))
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "prompt_tokens_details": {"cached_tokens": sum(self._reused)},
        }

    def events(self, chunks: Sequence[Chunk]) -> str:
        options = self.job.body.stream_options
        events = []
        for chunk in chunks:
            self._count(chunk)
            data = {**self._head, "choices": [self._choice(chunk)]}
            if options and options.include_usage:
                data["usage"] = self.usage() if options.continuous_usage_stats else None
            events.append(event(data))
        return "".join(events)

    def last_events(self) -> str:
        options = self.job.body.stream_options
        usage = {**self._head, "choices": [], "usage": self.usage()}
        return (event(usage) if options and options.include_usage else "") + "data: [DONE]\n\n"

    def whole(self, chunks: Sequence[Chunk]) -> str:
        pieces: list[list[Chunk]] = [[] for _ in self.job.choices]
        for chunk in chunks:
            self._count(chunk)
            pieces[chunk.choice].append(chunk)
        # One at a time, since `to_json` holds the GIL until it is done.
        choices = ",".join(to_json(self._choice(_joined(each))) for each in pieces)
        rest = to_json({**self._head, "usage": self.usage()})
        return f'{rest[:-1]},"choices":[{choices}]}}'

    def _count(self, chunk: Chunk) -> None:
        self._generated += len(chunk.tokens)
        prompt, repeat = divmod(chunk.choice, self.job.body.n)
        if repeat == 0:
            self._reused[prompt] = chunk.reused

    def _choice(self, chunk: Chunk) -> Json:
        raise NotImplementedError

    def _spell(self, token: int) -> str:
        return _spelled(self._model.token_bytes(token))


def _spelled(token: bytes) -> str:
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def _joined(chunks: Sequence[Chunk]) -> Chunk:
    return chunks[-1]._replace(
        text="".join(chunk.text for chunk in chunks),
        tokens=[each for chunk in chunks for each in chunk.tokens],
        logprobs=[each for chunk in chunks for each in chunk.logprobs],
        likeliest=[each for chunk in chunks for each in chunk.likeliest],
    )


def _finish_reason(chunk: Chunk) -> str | None:
    if not chunk.ending:
        return None
    return "length" if chunk.ending in ("length", "context") else "stop"


def _likeliest(chunk: Chunk) -> list[list[tuple[int, float]]]:
    return chunk.likeliest or [[] for _ in chunk.tokens]


class CompletionAnswer(Answer):
    id_prefix = "cmpl-"
    objects = ("text_completion", "text_completion")

    def __init__(
        self, job: Job, model: _core.Model, name: str, echoes: Sequence[PromptScores] | None
    ) -> None:
        super().__init__(job, model, name)
        self._echoes = echoes
        self._offsets: dict[int, _Offsets] = {}  # of each choice that has begun

    def _choice(self, chunk: Chunk) -> Json:
        text, tokens, likeliest = chunk.text, chunk.tokens, _likeliest(chunk)
        logprobs = chunk.logprobs
        if chunk.choice not in self._offsets:
            self._offsets[chunk.choice] = _Offsets()
            if self._echoes is not None:
                at = chunk.choice // self.job.body.n
                prompt, scores = self.job.prompts[at], self._echoes[at]
                given = self.job.given[at]
                echoed = given if isinstance(given, str) else self._model.detokenize(prompt)
                # A text's tokens may spell more before it, such as a start token.
                spelled = b"".join(map(self._model.token_bytes, prompt)).decode(errors="replace")
                self._offsets[chunk.choice] = _Offsets(len(echoed) - len(spelled))
                text, tokens = echoed + text, prompt + tokens
                logprobs, likeliest = scores[0] + logprobs, scores[1] + likeliest
        choice: Json = {"index": chunk.choice, "text": text, "logprobs": None}
        if self.job.top_logprobs is not None:
            unscored = [None] * (len(tokens) - len(logprobs))  # a prompt's first
            pieces = [*map(self._model.token_bytes, tokens)]
            names = [*map(_spelled, pieces)]
            logprobs = [max(each, _LEAST_LOGPROB) for each in logprobs]
            scored = zip(names[len(unscored) :], logprobs, likeliest, strict=True)
            choice["logprobs"] = {
                "tokens": names,
                "token_logprobs": unscored + logprobs,
                "top_logprobs": [*unscored, *itertools.starmap(self._by_spelling, scored)],
                "text_offset": self._offsets[chunk.choice].of(pieces),
            }
        return choice | {"finish_reason": _finish_reason(chunk)}

    def _by_spelling(
        self, name: str, logprob: float, best: Sequence[tuple[int, float]]
    ) -> dict[str, float]:
        """Of tokens that are spelled alike, the first stands."""
        spelled: dict[str, float] = {}
        for token, own in best:
            spelled.setdefault(self._spell(token), max(own, _LEAST_LOGPROB))
        spelled.setdefault(name, logprob)
        return spelled


class _Offsets:
    """Counts the characters before each token."""

    def __init__(self, start: int = 0) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._count = start

    def of(self, pieces: Sequence[bytes]) -> list[int]:
        lengths = map(len, map(self._decoder.decode, pieces))
        *starts, self._count = itertools.accumulate(lengths, initial=self._count)
        return [max(start, 0) for start in starts]


class ChatAnswer(Answer):
    id_prefix = "chatcmpl-"
    objects = ("chat.completion", "chat.completion.chunk")

    def __init__(self, job: Job, model: _core.Model, name: str) -> None:
        super().__init__(job, model, name)
        self._parsers: dict[int, ReplyParser] = {}  # of each choice that has begun
        self._calls = [0] * len(job.choices)

    def _choice(self, chunk: Chunk) -> Json:
        is_streamed = self.job.body.stream
        message: Json = {}
        if chunk.choice not in self._parsers:
            self._parsers[chunk.choice] = ReplyParser(self.job.form)
            message = {"role": "assistant", "content": ""}
        parts = self._parsers[chunk.choice].push(chunk.text, bool(chunk.ending))
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        if parts.content or (parts.calls and not is_streamed):
            message["content"] = parts.content or None
        for call in parts.calls:
            place = {"index": self._calls[chunk.choice]} if is_streamed else {}
            spelled = {"id": "call_" + secrets.token_hex(12), "type": "function"}
            message.setdefault("tool_calls", []).append(
                {**place, **spelled, "function": call._asdict()}
            )
            self._calls[chunk.choice] += 1
        reason = _finish_reason(chunk)
        return {
            "index": chunk.choice,
            "delta" if is_streamed else "message": message,
            "logprobs": None if self.job.top_logprobs is None else self._logprobs(chunk),
            "finish_reason": "tool_calls"
            if reason == "stop" and self._calls[chunk.choice]
            else reason,
        }

    def _logprobs(self, chunk: Chunk) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {
                "token": self._spell(token),
                "logprob": max(logprob, _LEAST_LOGPROB),
                "bytes": list(self._model.token_bytes(token)),
            }

        each = zip(chunk.tokens, chunk.logprobs, _likeliest(chunk), strict=True)
        return {
            "content": [
                entry(token, logprob) | {"top_logprobs": [entry(*other) for other in best]}
                for token, logprob, best in each
            ]
        }
