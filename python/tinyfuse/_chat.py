"""Applies a checkpoint's chat template. It is a stranger's code, so it runs in Jinja's sandbox."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import jinja2.utils

from ._core import Error

Message = Mapping[str, Any]

_CONFIG = "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
_MOST_CHARACTERS = 1 << 18  # Jinja takes seconds and hundreds of MB to compile a longer one


class _Generation(jinja2.ext.Extension):
    """{% generation %} marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Undefined(jinja2.Undefined):
    """Jinja prints an undefined name as nothing, which would leave a token out of the prompt."""

    def __str__(self) -> str:
        name = str(self._undefined_name)
        if name.endswith("_token") and self._undefined_obj is jinja2.utils.missing:
            _refuse(f"it prints {name}, which the tokenizer lacks. Set {name} in {_CONFIG}.")
        return ""


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _to_json(value: object, **options: Any) -> str:  # noqa: ANN401
    """Jinja's own filter escapes HTML, which a model was not trained on."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _environment() -> jinja2.Environment:
    """With what templates on the hub expect to find."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=_Undefined,
        extensions=[jinja2.ext.loopcontrols, _Generation],
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def _default_of(written: object) -> object:
    """A config may list several templates by name."""
    if not isinstance(written, list):
        return written
    named = (each for each in written if isinstance(each, dict) and each.get("name") == "default")
    return next(named, {}).get("template")


def _check_text(text: str) -> None:
    """Jinja takes any text for a template, and would make it the prompt."""
    if len(text) > _MOST_CHARACTERS:
        _refuse(f"it is over the limit of {_MOST_CHARACTERS} characters")
    if text.startswith("version https://git-lfs"):
        _refuse("it is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")
    if "\0" in text:
        _refuse("it holds NUL bytes, so it is UTF-16 or not text. Save it as UTF-8.")


class ChatTemplate:
    def __init__(self, read: Callable[[str], bytes | None], tokens: Mapping[str, str]) -> None:
        """`read` gives a file of the tokenizer's, or None. `tokens` has eos_token and its kin."""
        try:
            config = json.loads(read(_CONFIG) or b"{}")
        except ValueError as error:
            raise Error(f"{_CONFIG}: it is not JSON: {error}") from error
        if not isinstance(config, dict):
            raise Error(f"{_CONFIG}: it must hold an object")
        file = read(_TEMPLATE)
        try:
            text = file.decode("utf-8-sig") if file else _default_of(config.get("chat_template"))
            if not isinstance(text, str):
                raise Error(
                    f"the model has no chat template, in {_TEMPLATE} or in {_CONFIG}. "
                    "It can only continue a prompt."
                )
            _check_text(text)
            self._template = _environment().from_string(text)
        except Error:
            raise
        except Exception as error:  # Jinja leaves some faults, such as deep nesting, to Python
            raise Error(f"the chat template cannot be read: {error}") from error
        self.text = text
        self._tokens = tokens

    @cached_property
    def variables(self) -> set[str]:
        """Those that it reads."""
        return jinja2.meta.find_undeclared_variables(self._template.environment.parse(self.text))

    def apply(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, object] | None = None,
        *,
        opens_reply: bool = True,
    ) -> str:
        """The text of the messages, and then of the start of the assistant's reply."""
        if isinstance(messages, str | Mapping) or not messages:
            raise Error('messages must be a list such as [{"role": "user", "content": "Hello"}]')
        for number, message in enumerate(messages):
            if not isinstance(message, Mapping) or "role" not in message:
                raise Error(f'messages[{number}] must be a dict with "role" and "content"')
            if "content" not in message and "tool_calls" not in message:
                raise Error(f'messages[{number}] has no "content"')
        for name in variables or ():
            if name in ("messages", "add_generation_prompt", *self._tokens):
                raise Error(f"chat_template_kwargs cannot set {name}")
        try:
            return self._template.render(
                {"tools": None, "documents": None, **(variables or {}), **self._tokens},
                messages=list(messages),
                add_generation_prompt=opens_reply,
            )
        except Exception as error:  # a template can make Python raise nearly anything
            raise Error(f"the chat template failed: {error}") from error
