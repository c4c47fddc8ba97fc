"""`tinyfuse chat`: a conversation in the terminal."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections.abc import Mapping
from typing import Any

from . import _core
from ._core import Error
from ._model import Model
from ._prompts import checkpoint_settings

_SETTINGS: Mapping[str, type] = {
    **dict.fromkeys(("max_tokens", "top_k", "seed"), int),
    **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), float),
}


def chat(command: _core.Command) -> int:
    given = {flag[2:].replace("-", "_"): words[0] for flag, words in command.given.items()}
    loaded = command.load()
    model = Model(loaded)
    settings = {"max_tokens": loaded.max_context // 2, **checkpoint_settings(loaded)}
    settings |= {name: kind(given[name]) for name, kind in _SETTINGS.items() if name in given}
    system = [{"role": "system", "content": given["system"]}] if "system" in given else []
    conversation = _Conversation(model, system, settings, loaded.max_context)

    model._chat.open([*system, {"role": "user", "content": "?"}])  # raises if it cannot chat

    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # gives `input` line editing and a history
        _tell("Ctrl-C stops an answer, /clear starts again, and /exit or Ctrl-D ends.")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    while True:
        try:
            if (line := _read_line(is_terminal)) in (None, "/exit"):
                return 0
            if line == "/clear":
                conversation.turns.clear()
            elif line:
                conversation.answer(line)
        except KeyboardInterrupt:
            print()
        except BrokenPipeError:  # its reader has all that it wants
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the last flush
            return 0
        except (Error, UnicodeDecodeError) as error:
            _tell(f"error: {error}")


def _read_line(is_terminal: bool) -> str | None:
    try:
        return input("> " if is_terminal else "").strip()
    except EOFError:
        print(end="\n" if is_terminal else "")
        return None


def _tell(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class _Conversation:
    def __init__(
        self, model: Model, system: list[dict[str, str]], settings: dict[str, Any], context: int
    ) -> None:
        self.turns: list[dict[str, Any]] = []
        self._model = model
        self._system = system
        self._settings = settings
        self._room = context - min(settings["max_tokens"], context // 2)
        self._is_stopped = False

    def answer(self, line: str) -> None:
        messages = self._fit({"role": "user", "content": line})
        began: list[float] = []

        def show(text: str) -> bool:
            if not began:
                began.append(time.perf_counter())
            print(text, end="", flush=True)
            return not self._is_stopped

        self._is_stopped = False
        signal.signal(signal.SIGINT, self._stop)
        try:
            reply = self._model.generate(messages=messages, on_text=show, **self._settings)
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        self.turns += [messages[-1], reply.message or {}]
        print(flush=True)
        count = len(reply.tokens)
        figures = [f"{count} token{'s' * (count != 1)}"]
        if began and count > 1:
            figures.append(f"{(count - 1) / (time.perf_counter() - began[0]):,.1f} tokens a second")
        if reply.guessed_tokens:
            figures.append(f"{reply.kept_guesses} of {reply.guessed_tokens} guesses kept")
        if reply.stop_reason != "end_token":
            figures.append("stopped" if reply.stop_reason == "cancelled" else "cut at the limit")
        _tell(f"[{', '.join(figures)}]")

    def _stop(self, *_: object) -> None:
        """The first Ctrl-C keeps the answer so far. A second does not wait for its next token."""
        if self._is_stopped:
            raise KeyboardInterrupt
        self._is_stopped = True

    def _fit(self, question: dict[str, str]) -> list[dict[str, Any]]:
        """Forgets the oldest turns until an answer has room."""
        for first in range(0, len(self.turns) + 1, 2):
            messages = [*self._system, *self.turns[first:], question]
            if (count := len(self._model._chat.open(messages)[0])) <= self._room:
                if first > 0:
                    _tell("note: the context is full, so the oldest turns are forgotten")
                del self.turns[:first]
                return messages
        raise Error(f"that makes {count} tokens, but only {self._room} leave room for an answer")
