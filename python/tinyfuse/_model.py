"""A loaded model: calling it, generating, scoring, embedding and looking at its kernels."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypedDict, cast, overload

from . import _core, _texts
from ._checks import as_batch, as_flags, as_ids, as_text, each_of
from ._core import Error
from ._prompts import (
    Prompt,
    Request,
    as_prompt,
    check_settings,
    items_of,
    make_request,
    one_or_many,
)
from ._replies import ReplyForm, form_of, message_of
from ._tensors import Tensor, library_of, place_of
from ._texts import Classification, RankedText, Text

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from typing_extensions import Unpack

    from ._chat import Message
    from ._chat_encoder import ChatEncoder
    from ._grammar import Grammars

Location = str | os.PathLike[str]
Program = Literal["forward", "prefill", "decode", "score", "encode"]


@dataclass(frozen=True)
class Completion:
    """It prints as its text."""

    text: str  # without the prompt, and without a stop text
    tokens: list[int]
    logprobs: list[float]  # the model's own, before temperature and any penalty
    stop_reason: str  # length, context, end_token, stop_text or cancelled
    # For each token, the likeliest ids there and their log-probabilities, if they were asked for.
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    # A reply to messages, to add to them: its content, and any reasoning_content and tool_calls.
    message: dict[str, Any] | None = field(default=None, compare=False)
    # Tokens that were looked up in the text and checked, and those of them that the model chose.
    guessed_tokens: int = field(default=0, compare=False)
    kept_guesses: int = field(default=0, compare=False)

    def __str__(self) -> str:
        return self.text


class _Settings(TypedDict, total=False):
    max_tokens: int
    temperature: float | None
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    repetition_penalty: float
    stop: str | Sequence[str]
    truncate: Literal["left"] | None
    parse_special_tokens: bool
    frequency_penalty: float
    presence_penalty: float
    logit_bias: Mapping[int, float] | None
    ignore_eos: bool
    top_logprobs: int
    response_format: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    chat_template_kwargs: Mapping[str, object] | None


@dataclass(frozen=True)
class Score:
    logprob: float  # the sum over the scored tokens, in nats
    count: int  # of those tokens
    greedy: bool  # whether each was the most likely


def load(
    model: Location,
    *,
    device: str | None = None,
    devices: Sequence[int] | Literal["all"] | None = None,
    weights: Location | None = None,
    tokenizer: Location | None = None,
    revision: str | None = None,
    adapter: Location | None = None,
    dtype: Literal["f32", "f16", "bf16"] | None = None,
    quantize: Literal["int8", "fp8"] | None = None,
    max_batch: int | None = None,
    max_context: int | None = None,
    cache_dtype: Literal["fp8"] | None = None,
    cache_memory: int | str | None = None,
    schedule: Literal["auto", "persistent", "launches"] | None = None,
    speculate: Literal["auto", "off"] | None = None,
    arch: str | None = None,
    tier: Literal["plain", "mma", "wgmma"] | None = None,
    set: Mapping[str, object] | None = None,
    disable: Sequence[str] = (),
) -> Model:
    """Loads a graph file, a plan, a checkpoint folder or a hub name.

    The options are the command line's. Kernels compile when they are first needed.
    """
    flags = as_flags(
        device=device,
        devices=devices,
        weights=weights,
        tokenizer=tokenizer,
        revision=revision,
        adapter=adapter,
        dtype=dtype,
        quantize=quantize,
        max_batch=max_batch,
        max_context=max_context,
        cache_dtype=cache_dtype,
        cache_memory=cache_memory,
        schedule=schedule,
        speculate=speculate,
        arch=arch,
        tier=tier,
        set=set,
        disable=disable,
    )
    return Model(_core.load(as_text("the model's name", os.fspath(model)), flags))


class Model:
    """What `load` gives. Any number of threads may use one, and its work releases the GIL."""

    def __init__(self, loaded: _core.Model) -> None:
        self._loaded = loaded
        self._dtypes = {name: dtype for name, dtype, _ in loaded.inputs}
        self._outputs = [name for name, _, _ in loaded.outputs]

    def __repr__(self) -> str:
        def listed(tensors: Mapping[str, str]) -> str:
            return ", ".join(f"{name}: {kind}" for name, kind in tensors.items())

        return (
            f"<tinyfuse.Model on {self.device} ({listed(self.inputs)}) -> ({listed(self.outputs)})>"
        )

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return self._loaded.device

    @property
    def inputs(self) -> dict[str, str]:
        """The type of each, such as "i32[batch, tokens]"."""
        return _types_of(self._loaded.inputs)

    @property
    def outputs(self) -> dict[str, str]:
        return _types_of(self._loaded.outputs)

    def __call__(
        self,
        inputs: Mapping[str, Tensor] | None = None,
        /,
        *,
        stream: int | None = None,
        **named: Tensor,
    ) -> dict[str, Tensor]:
        """Runs the graph. Outputs are of the inputs' library, and lie where they do.

        Tensors on a GPU are read in place, on `stream`: a cudaStream_t, by default the library's
        current one.
        """
        if inputs is not None and not isinstance(inputs, Mapping):
            raise TypeError(f"inputs go by name. The model's are: {', '.join(self._dtypes)}")
        given = {**(inputs or {}), **named}
        library = library_of(list(given.values()), self._place_of(given), stream)
        borrowed = {}
        for name, tensor in given.items():
            try:
                borrowed[name] = library.borrow(tensor, self._dtypes[name])
            except Error as error:
                raise Error(f'input "{name}": {error}') from None
        types = {name: kind for name, (_, (kind, _)) in borrowed.items()}
        call = self._loaded.check(types)
        outputs = [library.allocate(kind) for kind in call.outputs]
        addresses = [borrowed[name][1][1] for name in self._dtypes] + [at for _, at in outputs]
        if library.stream is None:
            self._loaded.run_on_host(call, addresses)
        else:
            self._loaded.run_on_gpu(call, addresses, library.stream)
        pairs = zip(self._outputs, outputs, strict=True)
        return {name: library.give(output) for name, (output, _) in pairs}

    @overload
    def generate(
        self,
        prompt: Prompt | None = None,
        *,
        messages: Sequence[Message] | None = None,
        on_text: Callable[[str], object] | None = None,
        **settings: Unpack[_Settings],
    ) -> Completion: ...

    @overload
    def generate(
        self,
        prompt: Iterable[Prompt | Mapping[str, object]] | None = None,
        *,
        messages: Sequence[Sequence[Message]] | None = None,
        on_text: Callable[[int, str], object] | None = None,
        batch: int | None = None,
        **settings: Unpack[_Settings],
    ) -> list[Completion]: ...

    def generate(
        self,
        prompt: Prompt | Iterable[Prompt | Mapping[str, object]] | None = None,
        *,
        messages: Sequence[Message] | Sequence[Sequence[Message]] | None = None,
        max_tokens: int = 64,
        temperature: float | None = None,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
        repetition_penalty: float = 1.0,
        stop: str | Sequence[str] = (),
        truncate: Literal["left"] | None = None,
        parse_special_tokens: bool = False,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        ignore_eos: bool = False,
        top_logprobs: int = 0,
        response_format: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, object] | None = None,
        on_text: Callable[..., object] | None = None,
        batch: int | None = None,
    ) -> Completion | list[Completion]:
        """Continues a text or a list of token ids, or replies to `messages`.

        It is greedy unless `temperature`, `top_k`, `top_p` or `min_p` is given. `on_text` hears
        each new piece, and may return False to stop. The cache is kept, so a prompt that starts as
        an earlier one did is read only from where they part.

        A special token that a message spells stays text, unless `parse_special_tokens` is set. The
        options after that one are those of the same names in OpenAI's API and in the server.

        A list of prompts or of conversations gives a list, made `batch` at a time. A prompt there
        may be a dict with "prompt" and settings of its own, and `on_text` is given the prompt's
        index before each piece.
        """
        if (prompt is None) == (messages is None):
            raise TypeError("generate takes either a prompt or messages")
        settings = {
            "max_tokens": max_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "seed": seed,
            "repetition_penalty": repetition_penalty,
            "stop": stop,
            "truncate": truncate,
            "frequency_penalty": frequency_penalty,
            "presence_penalty": presence_penalty,
            "logit_bias": logit_bias,
            "ignore_eos": ignore_eos,
            "top_logprobs": top_logprobs,
        }
        form = form_of(response_format, tools, tool_choice, parallel_tool_calls)
        if messages is None:
            if tools or chat_template_kwargs:
                raise TypeError("tools and chat_template_kwargs go with messages, not a prompt")
            items, is_list = one_or_many(prompt)
            prompts: Sequence[tuple[object, ReplyForm]] = [(item, form) for item in items]
        else:

            def opened(conversation: object, _: int = 0) -> tuple[list[int], ReplyForm]:
                turns = cast("Sequence[Message]", conversation)
                return self._chat.open(
                    turns, form, tools, chat_template_kwargs, parse_special_tokens
                )

            is_list = isinstance(messages, list | tuple) and any(
                isinstance(first, list | tuple) for first in messages[:1]
            )
            prompts = each_of("conversation", messages, opened) if is_list else [opened(messages)]
        outcomes = self._generate(prompts, settings, is_list, batch, on_text)
        completions = [
            Completion(
                *outcome[:5],
                None if messages is None else message_of(own, outcome[0]),
                *outcome[5:],
            )
            for outcome, (_, own) in zip(outcomes, prompts, strict=True)
        ]
        return completions if is_list else completions[0]

    @overload
    def score(  # type: ignore[overload-overlap]  # a text is also an iterable of texts
        self, text: Prompt, continuation: Prompt | None = None
    ) -> Score: ...

    @overload
    def score(
        self, text: Prompt | Iterable[Prompt], continuation: Iterable[Prompt] | None = None
    ) -> list[Score]: ...

    def score(
        self,
        text: Prompt | Iterable[Prompt],
        continuation: Prompt | Iterable[Prompt] | None = None,
    ) -> Score | list[Score]:
        """How likely a text is or, with `continuation`, how likely that is after it.

        Each may be a text or its token ids. A list of those gives a list. One text with a list of
        continuations scores each after it.
        """
        texts, many_texts = one_or_many(text)
        ends, many_ends = one_or_many(continuation)
        # Beside one list of ids, an empty list is ids too.
        if not texts and not many_ends and isinstance(ends[0], list):
            texts, many_texts = [[]], False
        if not ends and not many_texts and isinstance(texts[0], list):
            ends, many_ends = [[]], False
        if many_texts and many_ends and len(texts) != len(ends):
            raise Error(f"there are {len(texts)} texts, but {len(ends)} continuations")
        count = len(texts if many_texts else ends)

        def pair(_: object, at: int) -> tuple[str | list[int] | None, str | list[int]]:
            first = as_prompt("the text", texts[at if many_texts else 0])
            if continuation is None:
                return None, first
            return first, as_prompt("the text", ends[at if many_ends else 0])

        if not (many_texts or many_ends):
            return Score(*self._loaded.score([pair(None, 0)])[0])
        return [Score(*each) for each in self._loaded.score(each_of("text", range(count), pair))]

    def embed(self, texts: Prompt | Iterable[Text]) -> NDArray[np.float32]:
        """A row for each of a list of texts, or one vector for one text.

        A text may be given as its token ids. One that is too long is cut, which is logged.
        """
        items, is_list = one_or_many(texts)
        rows, errors = _texts.embed(self._loaded, items, not is_list)
        _texts.raise_first(errors, is_list)
        return rows if is_list else rows.reshape(-1)

    @overload
    def classify(self, texts: Prompt) -> Classification: ...  # type: ignore[overload-overlap]

    @overload
    def classify(self, texts: Iterable[Text]) -> list[Classification]: ...

    def classify(self, texts: Prompt | Iterable[Text]) -> Classification | list[Classification]:
        """Labels a text, or spans of it. A list, which may hold pairs of texts, gives a list."""
        items, is_list = one_or_many(texts)
        answers, errors = _texts.classify(self._loaded, items, not is_list)
        _texts.raise_first(errors, is_list)
        return answers if is_list else answers[0]

    def rerank(self, query: str, texts: Iterable[str]) -> list[RankedText]:
        """Scores how well each text answers the query. The best comes first."""
        if isinstance(texts, str | bytes | Mapping):
            raise TypeError(f"texts must be a list, not {type(texts).__name__}")
        checked = each_of("text", items_of(texts), lambda text, _: as_text("the text", text))
        ranks = self._loaded.rerank(as_text("the query", query), checked)
        return [RankedText(*each) for each in ranks]

    def tokenize(self, text: str) -> list[int]:
        return self._loaded.tokenize(as_text("the text", text))

    def detokenize(self, ids: Iterable[int]) -> str:
        return self._loaded.detokenize(as_ids(ids))

    def explain(
        self,
        *,
        dims: Mapping[str, int] | None = None,
        program: Program | None = None,
        measure: bool = False,
        format: Literal["text", "json", "html"] = "text",
    ) -> str:
        """What `tinyfuse explain` prints: the kernels of one call, and why each exists."""
        if format not in ("text", "json", "html"):
            raise Error(f'format is {format!r}, but must be "text", "json" or "html"')
        return self._loaded.explain(as_flags(dim=dims, program=program), format, bool(measure))

    def source(
        self,
        stage: str = "cuda",
        *,
        dims: Mapping[str, int] | None = None,
        program: Program | None = None,
    ) -> str:
        """What `tinyfuse dump` prints: the CUDA, or a stage such as "lowered" or "ptx"."""
        return self._loaded.dump(as_flags(dim=dims, program=program), as_text("stage", stage))

    @cached_property
    def _chat(self) -> ChatEncoder:
        from ._chat_encoder import ChatEncoder

        return ChatEncoder(self._loaded)

    @cached_property
    def _grammars(self) -> Grammars:
        from ._grammar import Grammars

        return Grammars(self._loaded)

    def _constraint(
        self, form: ReplyForm, patience: float = math.inf
    ) -> Callable[[_core.GenerateOptions], None]:
        """A function that keeps one more request to the form."""
        return self._grammars.compile(form, patience) if form.is_constrained else lambda _: None

    def _generate(
        self,
        prompts: Sequence[tuple[object, ReplyForm]],
        settings: Mapping[str, object],
        is_list: bool,
        batch: int | None,
        on_text: Callable[..., object] | None,
    ) -> list[_core.Completion]:
        # One call's forms differ only in this.
        forms = {form.thinking: form for _, form in prompts}
        constraints = {thinking: self._constraint(form) for thinking, form in forms.items()}

        def request_of(_: object, at: int) -> Request:
            item, form = prompts[at]
            request = make_request(item, settings, at)
            constraints[form.thinking](request[1])
            return request

        if not is_list:
            return [self._loaded.generate(*request_of(None, 0), on_text)]
        check_settings(settings)
        requests = each_of("prompt", prompts, request_of)
        outcomes = self._loaded.generate_many(requests, as_batch(batch), True, on_text)
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, str):
                raise Error(f"prompt {index}: {outcome}")
        return cast("list[_core.Completion]", outcomes)

    def _place_of(self, inputs: Mapping[str, Tensor]) -> str:
        places = {name: place_of(tensor) for name, tensor in inputs.items()}
        for name, place in places.items():
            if name not in self._dtypes:
                raise Error(f'the model has no input "{name}". It has: {", ".join(self._dtypes)}')
            if place not in ("cpu", self.device):
                raise Error(f'input "{name}" is on {place}, but the model is on {self.device}')
        if len(distinct := set(places.values())) > 1:
            listed = ", ".join(f'"{name}" on {place}' for name, place in places.items())
            raise Error(f"the inputs must lie in one place, but are {listed}")
        return next(iter(distinct), "cpu")


def _types_of(tensors: Iterable[tuple[str, str, list[str]]]) -> dict[str, str]:
    return {name: f"{dtype}[{', '.join(shape)}]" for name, dtype, shape in tensors}
