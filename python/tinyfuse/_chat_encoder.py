"""Turns a conversation into token ids, such that only the template can write a turn's tokens.

A template may join, trim and rewrite the messages' strings, so looking for a token in each string
would miss some. Instead the template runs twice. The second time, an escape follows each character
of the messages that could start or end such a token, and the tokenizer takes that character as
text. If both runs give the same turn tokens, the messages spelled none, and the first run stands.
"""

from __future__ import annotations

import contextlib
import numbers
import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import cast

from . import _core
from ._chat import ChatTemplate, Message
from ._checks import as_text
from ._core import Error
from ._replies import CALL, END_THINK, THINK, ReplyForm, with_calls_as_text

Escape = Callable[[str], str]

_FREE = ReplyForm()
_TOOL_VARIABLES = ("tools", "xml_tools")  # the names by which templates know them
_PLAIN_TURNS = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]


class ChatEncoder:
    def __init__(self, model: _core.Model) -> None:
        self._model = model
        self._template = template = ChatTemplate(model.chat_file, model.named_tokens)
        self._writes_calls = CALL in template.text and "<function=" not in template.text
        added = model.added_tokens
        # Some tokenizers, such as DeepSeek's, do not call the tokens that start a turn special.
        plain = ""
        with contextlib.suppress(Error):
            plain = template.apply(_PLAIN_TURNS, opens_reply=False)
        self._guarded = {
            text: token
            for text, (token, special) in added.items()
            if special or (text in plain and not text.isspace())
        }
        self._guarded_ids = set(self._guarded.values())
        self._others = added.keys() - self._guarded.keys()
        # A letter is left alone, since templates compare words such as "user".
        ends = {end for text in self._guarded for end in (text[0], text[-1]) if not end.isalnum()}
        longest_first = sorted({*added, *ends}, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)))

    @property
    def shows_calls(self) -> bool:
        """Whether a message's tool_calls reach the prompt."""
        return "tool_calls" in self._template.text or self._writes_calls

    def open(
        self,
        messages: Sequence[Message],
        form: ReplyForm = _FREE,
        tools: object = None,
        variables: Mapping[str, object] | None = None,
        parse_special_tokens: bool = False,
        require_room: Callable[[int], None] = lambda _: None,
    ) -> tuple[list[int], ReplyForm]:
        """The prompt, and the form of its reply with what the template says of thinking.

        `require_room` may refuse a count of tokens, before escapes make the text far longer.
        """
        source = self._template.text
        variables = {**(variables or {})}
        if taken := variables.keys() & _TOOL_VARIABLES:
            raise Error(f"chat_template_kwargs cannot set {min(taken)}")
        if tools:
            read = [name for name in _TOOL_VARIABLES if name in self._template.variables]
            if not (self._writes_calls and read):
                raise Error(f"tools need a chat template that writes calls as JSON in {CALL} tags")
            variables[read[0]] = tools
        if self._writes_calls and "tool_calls" not in source and isinstance(messages, list | tuple):
            messages = [with_calls_as_text(message) for message in messages]
        ids = self._encode(messages, variables, parse_special_tokens, require_room)
        if THINK in source or END_THINK in source:
            end = self._model.detokenize(ids[-16:]).rstrip()
            if not end.endswith(END_THINK):
                form = replace(form, thinking="begun" if end.endswith(THINK) else "maybe")
        return ids, form

    def _encode(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, object],
        parse_special_tokens: bool,
        require_room: Callable[[int], None],
    ) -> list[int]:
        tokenize = self._model.tokenize_escaped
        ids = tokenize(as_text("a message", self._template.apply(messages, variables)), "")
        require_room(len(ids))
        if parse_special_tokens or not self._guarded:
            return ids
        # Digits pass unchanged through filters such as tojson and lower.
        escape = str(secrets.randbits(128))

        def escape_match(match: re.Match[str]) -> str:
            text = match[0]
            return text if text in self._others else text[0] + escape + text[1:]

        def escaped(value: object) -> object:
            return _escaped(value, lambda text: self._pattern.sub(escape_match, text))

        text = self._template.apply(
            cast("Sequence[Message]", escaped(list(messages))),
            {name: escaped(value) for name, value in variables.items()},
        )
        safe_ids = tokenize(as_text("a message", text), escape)
        return ids if self._turn_tokens(ids) == self._turn_tokens(safe_ids) else safe_ids

    def _turn_tokens(self, ids: Sequence[int]) -> list[int]:
        return [token for token in ids if token in self._guarded_ids]


def _escaped(value: object, escape: Escape) -> object:
    """A copy in which every string is escaped, however deep it lies."""
    if isinstance(value, str):
        return escape(value)
    if value is None or isinstance(value, numbers.Number):
        return value
    if isinstance(value, Mapping):
        return {_escaped(key, escape): _escaped(each, escape) for key, each in value.items()}
    if isinstance(value, Collection) and not isinstance(value, bytes):
        items = [_escaped(each, escape) for each in value]
        return tuple(items) if isinstance(value, tuple) else items
    return _EscapedObject(value, escape)


class _EscapedObject:
    """Stands for any other object in a message, such as a tool call of a client library."""

    def __init__(self, value: object, escape: Escape) -> None:
        self._value = value
        self._escape = escape

    def __getattr__(self, name: str) -> object:
        return _escaped(getattr(self._value, name), self._escape)

    def __call__(self, *arguments: object) -> object:
        return _escaped(cast("Callable[..., object]", self._value)(*arguments), self._escape)

    def __str__(self) -> str:
        return self._escape(str(self._value))

    def __repr__(self) -> str:
        return self._escape(repr(self._value))
