"""The bodies of requests, and their limits. A field that is not listed here is refused."""

from __future__ import annotations

import json
from typing import Annotated, Any, Literal, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from .errors import ApiError

MOST_BYTES = 8 << 20
MOST_CHOICES = 128  # n, times the prompts
MOST_SCHEMA_BYTES = 64 << 10  # of response_format, and of tools
MOST_TEXTS = 2048

# These change no answer.
_IGNORED = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
}
# These are not supported, but clients send them with the values that ask for nothing.
_NEUTRAL = {"best_of": 1, "suffix": "", "modalities": ["text"]}

_B = TypeVar("_B", bound="Body")


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True)

    model: str = ""


class StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(Body):
    """The engine checks the ranges of its own settings."""

    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=0)
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float = 0
    presence_penalty: float = 0
    logit_bias: dict[str, Any] = Field({}, max_length=1024)
    seed: int | None = None
    stop: list[Annotated[str, Field(max_length=256)]] = Field([], max_length=16)
    ignore_eos: bool = False
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    response_format: dict[str, Any] | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None


class CompletionBody(GenerationBody):
    prompt: str | list[Any]
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)


class ChatBody(GenerationBody):
    messages: list[dict[str, Any]] = Field(min_length=1, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}


class EmbeddingBody(Body):
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class RerankBody(Body):
    query: str
    documents: list[Any] = Field(max_length=MOST_TEXTS)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = True


def parse(kind: type[_B], data: bytes) -> _B:
    try:
        given = pydantic_core.from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON: {error}") from None
    if not isinstance(given, dict):
        raise ApiError(400, "the body must be a JSON object")
    fields = {
        name: value
        for name, value in given.items()
        if value is not None and name not in _IGNORED and _NEUTRAL.get(name) != value
    }
    for name, value in fields.items():
        if name not in kind.model_fields:
            raise ApiError(
                400, f"{name[:100]} is not supported", name[:100], "unsupported_parameter"
            )
        if name in ("response_format", "tools") and len(json.dumps(value)) > MOST_SCHEMA_BYTES:
            raise ApiError(400, f"{name} is over the limit of {MOST_SCHEMA_BYTES} bytes", name)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]] if fields["stop"] else []
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        name = str(first["loc"][0])
        raise ApiError(400, f"{name}: {first['msg']}", name) from None


def plain_message(message: dict[str, Any], at: int) -> dict[str, Any]:
    """As chat templates take one: its content is a text, and a call's arguments are an object."""

    def refusal(fault: str) -> ApiError:
        return ApiError(400, f"messages[{at}]: {fault}", "messages")

    def text_of(part: object) -> str:
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                return text
        raise refusal('only parts like {"type": "text", "text": ...} are supported')

    def call_of(call: object) -> dict[str, Any]:
        match call:
            case {"function": {"name": str(name), "arguments": arguments}, **rest}:
                try:
                    if isinstance(arguments, str):
                        arguments = pydantic_core.from_json(arguments or "{}")
                except ValueError:
                    raise refusal("a call's arguments are not JSON") from None
                return {**rest, "function": {"name": name, "arguments": arguments}}  # type: ignore[dict-item]
        raise refusal("a call needs a function with a name and arguments")

    plain = {name: value for name, value in message.items() if value is not None}
    if plain.get("role") not in ("system", "developer", "user", "assistant", "tool"):
        raise refusal("its role must be system, developer, user, assistant or tool")
    if unsupported := plain.keys() & {"audio", "function_call"}:
        raise refusal(f"{min(unsupported)} is not supported")
    if plain["role"] == "developer":
        plain["role"] = "system"
    content = plain.get("content", "" if plain["role"] == "assistant" else None)
    calls = plain.pop("tool_calls", [])
    if not isinstance(content, str | list) or not isinstance(calls, list):
        raise refusal("its content must be a text or a list of parts, and its tool_calls a list")
    plain["content"] = content if isinstance(content, str) else "\n".join(map(text_of, content))
    return plain | ({"tool_calls": [call_of(call) for call in calls]} if calls else {})
