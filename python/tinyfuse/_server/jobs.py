"""Turns the body of a completion or a chat into token ids and the engine's settings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .._checks import each_of
from .._core import GenerateOptions
from .._model import Model
from .._prompts import DEFAULTS, as_prompt, checkpoint_settings, make_request, one_or_many
from .._replies import ReplyForm, form_of
from .bodies import MOST_CHOICES, ChatBody, CompletionBody, GenerationBody, plain_message
from .errors import ApiError

# Those of a prompt are all in memory at once while `echo` scores it.
MOST_LOGITS = 1 << 29
MOST_ECHOED = 1 << 21  # log-probabilities in one response
# Seconds for which one request's slow masks may hold up a replica's other answers.
PATIENCE = 0.5


@dataclass
class Job:
    body: GenerationBody
    prompts: list[list[int]]
    choices: list[tuple[list[int], GenerateOptions]]  # each prompt's n, in turn
    form: ReplyForm
    top_logprobs: int | None  # unless log-probabilities are not wanted
    given: Sequence[str | list[int]] = ()  # the prompts of a completion, as they came


class JobMaker:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._context = model._loaded.max_context
        self._defaults = checkpoint_settings(model._loaded)

    def of_chat(self, body: ChatBody) -> Job:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        form = form_of(body.response_format, body.tools, body.tool_choice, body.parallel_tool_calls)
        messages = [plain_message(message, at) for at, message in enumerate(body.messages)]
        chat = self._model._chat
        if not chat.shows_calls and any("tool_calls" in message for message in messages):
            message = "messages have tool_calls, which the model's chat template would leave out"
            raise ApiError(400, message, "messages")
        ids, form = chat.open(
            messages,
            form,
            body.tools,
            body.chat_template_kwargs,
            require_room=lambda count: self._require_room(body, count, 0),
        )
        top_logprobs = body.top_logprobs if body.logprobs else None
        return self._job(body, [ids], form, top_logprobs, self._context)

    def of_completion(self, body: CompletionBody) -> Job:
        items, _ = one_or_many(body.prompt)
        if not 1 <= len(items) * body.n <= MOST_CHOICES:
            message = f"the prompts times n must be from 1 to {MOST_CHOICES}"
            raise ApiError(400, message, "prompt")
        checked = each_of("prompt", items, lambda item, _: as_prompt("it", item))
        prompts = [self._model.tokenize(x) if isinstance(x, str) else x for x in checked]
        size = self._model._loaded.vocabulary_size
        if (largest := max(max(each, default=0) for each in prompts)) >= size:
            raise ApiError(
                400, f"the token {largest} is outside the vocabulary of {size}", "prompt"
            )
        if body.echo and body.logprobs is not None:
            most = MOST_LOGITS // size
            if body.logprobs > 1 and max(map(len, prompts)) > most:
                message = f"echo with logprobs above 1 takes at most {most} tokens"
                raise ApiError(400, message, "echo")
            if body.n * sum(map(len, prompts)) * (body.logprobs + 1) > MOST_ECHOED:
                message = f"echo gives at most {MOST_ECHOED} log-probabilities. Send fewer prompts."
                raise ApiError(400, message, "echo")
        job = self._job(body, prompts, form_of(body.response_format), body.logprobs, 16)
        return replace(job, given=checked)

    def _require_room(self, body: GenerationBody, prompt: int, answer: int) -> None:
        if prompt + answer > self._context:
            raise ApiError(
                400,
                f"the prompt has {prompt} tokens, but the context holds {self._context}, "
                "the answer's too",
                "messages" if isinstance(body, ChatBody) else "prompt",
                "context_length_exceeded",
            )

    def _job(
        self,
        body: GenerationBody,
        prompts: list[list[int]],
        form: ReplyForm,
        top_logprobs: int | None,
        usual_tokens: int,
    ) -> Job:
        given = {name: getattr(body, name, None) for name in DEFAULTS}
        if body.max_completion_tokens is not None:
            given["max_tokens"] = body.max_completion_tokens
        if body.seed is not None:
            given["seed"] = body.seed % 2**64
        if body.top_k == -1:  # which other servers take for no limit
            given["top_k"] = 0
        settings = {
            **DEFAULTS,
            "max_tokens": usual_tokens,
            **self._defaults,
            **{name: value for name, value in given.items() if value is not None},
            "top_logprobs": top_logprobs or 0,
        }
        self._require_room(body, max(map(len, prompts)), int(settings["max_tokens"] != 0))
        constrain = self._model._constraint(form, PATIENCE)
        choices: list[tuple[list[int], GenerateOptions]] = []
        for prompt in prompts:
            for _ in range(body.n):
                options = make_request("", settings, len(choices))[1]
                options.check()
                constrain(options)
                choices.append((prompt, options))
        return Job(body, prompts, choices, form, top_logprobs)
