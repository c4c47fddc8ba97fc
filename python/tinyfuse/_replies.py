"""The form that a reply may take, and the parts that it is split into: thought, text and calls."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ._core import Error

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"

# An argument may quote the closing tag. No string of JSON goes on past its line.
_STRING_OR_END = re.compile(r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?|' + END_CALL, re.DOTALL)

Json = Mapping[str, Any]
Thinking = Literal["never", "maybe", "begun"]


@dataclass(frozen=True)
class ReplyForm:
    schema: Json | None = None  # of its text
    functions: Sequence[Json] = ()  # that it may call
    must_call: bool = False
    calls_once: bool = False  # at most
    thinking: Thinking = "never"

    @property
    def is_constrained(self) -> bool:
        limits_calls = self.calls_once or any(each.get("strict") for each in self.functions)
        return self.schema is not None or self.must_call or (bool(self.functions) and limits_calls)


def form_of(
    response_format: object, tools: object = None, tool_choice: object = None, parallel: bool = True
) -> ReplyForm:
    """From the options of those names in OpenAI's API."""
    if tools is not None and not isinstance(tools, list | tuple):
        raise TypeError(f"tools must be a list, not {type(tools).__name__}")
    functions = [_function_in(f"tools[{at}]", tool) for at, tool in enumerate(tools or ())]
    is_named = isinstance(tool_choice, Mapping)
    if is_named:
        name = _function_in("tool_choice", tool_choice)["name"]
        functions = [each for each in functions if each["name"] == name]
    elif tool_choice not in (None, "auto", "none", "required"):
        raise Error('tool_choice must be "auto", "none", "required" or a function')
    must_call = is_named or tool_choice == "required"
    if must_call and not functions:
        raise Error("tool_choice asks for a function that is not among the tools")
    callable_ones = () if tool_choice == "none" else functions
    return ReplyForm(
        _schema_in(response_format), callable_ones, must_call, is_named or not parallel
    )


def _function_in(what: str, tool: object) -> Json:
    match tool:
        case {"type": "function", "function": {"name": str()} as function}:
            if isinstance(function.get("parameters") or {}, Mapping):
                return dict(function)
    raise Error(f'{what} must be like {{"type": "function", "function": {{"name": ...}}}}')


def _schema_in(response_format: object) -> Json | None:
    match response_format:
        case None:
            return None
        case {"type": "text" | "json_object", **rest} if any(rest.values()):
            pass  # such as a schema, which some servers take there
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": {**schema}}}:
            return schema  # type: ignore[return-value]
    raise Error(
        'response_format must be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "json_schema": {"schema": {...}}}'
    )


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object, as the model wrote it


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """Splits a reply as it arrives. The parts do not depend on where its pieces were cut.

    White space beside a tag is dropped. What looks like a call and is none stays text.
    """

    def __init__(self, form: ReplyForm) -> None:
        self._form = form
        self._state = {"never": "content", "maybe": "start", "begun": "thought"}[form.thinking]
        self._may_call = bool(form.functions)
        self._follows_tag = form.thinking == "begun"
        self._held = ""

    def push(self, text: str, is_last: bool) -> Parts:
        self._held += text
        parts = Parts()
        while self._advance(parts, is_last):
            pass
        return parts

    def _advance(self, parts: Parts, is_last: bool) -> bool:
        """Says whether the state changed."""
        if self._state == "start":
            start = self._held.lstrip()
            if start.startswith(THINK):
                return self._enter("thought", start[len(THINK) :])
            if THINK.startswith(start) and not is_last:
                return False
            self._state = "content"
            return True
        if self._state == "call":
            return self._read_call(parts, is_last)
        if self._follows_tag:
            self._held = self._held.lstrip()
            self._follows_tag = not self._held
        if self._state == "thought":
            thought, has_ended = self._read_until(END_THINK, is_last)
            parts.reasoning += thought
            return has_ended and self._enter("content", self._held)
        # JSON may quote the tag, so a reply that has begun as JSON makes no call.
        if self._form.schema is not None and self._held[:1] not in CALL[0]:
            self._may_call = False
        if not self._may_call:
            parts.content, self._held = parts.content + self._held, ""
            return False
        content, has_ended = self._read_until(CALL, is_last)
        parts.content += content
        return has_ended and self._enter("call", self._held)

    def _enter(self, state: str, rest: str) -> bool:
        self._state, self._held, self._follows_tag = state, rest, True
        return True

    def _read_until(self, tag: str, is_last: bool) -> tuple[str, bool]:
        before, found, after = self._held.partition(tag)
        if found or is_last:
            self._held = after
            return before.rstrip() if found else before, bool(found)
        start = before.rfind(tag[0])
        sure = (
            before[:start] if start >= 0 and tag.startswith(before[start:]) else before
        ).rstrip()
        self._held = before[len(sure) :]
        return sure, False

    def _read_call(self, parts: Parts, is_last: bool) -> bool:
        held = self._held
        found = _STRING_OR_END.finditer(held) if END_CALL in held else ()
        tag = next((each for each in found if each[0] == END_CALL), None)
        if tag is None and not is_last:
            return False
        start, end = tag.span() if tag else (len(held), len(held))  # a model may leave it out
        if call := _call_in(held[:start]):
            parts.calls.append(call)
        else:
            parts.content += CALL + held[:end]
        self._state, self._held, self._follows_tag = "content", held[end:], call is not None
        return True


def _call_in(text: str) -> ToolCall | None:
    try:
        match json.loads(text):
            case {"name": str(name), "arguments": dict() as arguments}:
                for key in re.finditer(r'"arguments"\s*:\s*', text):
                    value, end = json.JSONDecoder().raw_decode(text, key.end())
                    if value == arguments:
                        return ToolCall(name, text[key.end() : end])
    except (ValueError, RecursionError):
        pass
    return None


def message_of(form: ReplyForm, text: str) -> dict[str, Any]:
    """A whole reply, as a chat template takes it back."""
    parts = ReplyParser(form).push(text, True)
    message: dict[str, Any] = {"role": "assistant", "content": parts.content}
    if parts.reasoning:
        message["reasoning_content"] = parts.reasoning
    if parts.calls:
        message["tool_calls"] = [
            {"type": "function", "function": {"name": name, "arguments": json.loads(arguments)}}
            for name, arguments in parts.calls
        ]
    return message


def with_calls_as_text(message: Json) -> Json:
    """For a template that asks for calls, but would leave out those of earlier turns."""
    if not isinstance(message, Mapping) or not message.get("tool_calls"):
        return message
    try:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"]]
        texts = [message.get("content"), *(f"{CALL}\n{call}\n{END_CALL}" for call in calls)]
        return {**message, "content": "\n".join(filter(None, texts))}
    except (TypeError, KeyError):
        raise Error('messages: a call must be like {"function": {"name": ..., ...}}') from None
