"""The server's API on real weights, through the official client and lm-evaluation-harness."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import jsonschema
import numpy as np
import openai
import pydantic
import pytest
from schemas import varied_schemas
from serving import TOOLS_TEMPLATE, as_format, function, serve, user

import tinyfuse

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = user("What is a compiler?")
PROMPT = "A compiler is"
GREEDY = {"model": "m", "temperature": 0, "max_tokens": 6}
DRAWN = {"temperature": 1.5, "top_k": 5, "seed": 11, "max_tokens": 6}
WEATHER = function("weather", city={"enum": ["Paris", "Oslo"]})
CLOCK = function("clock", hours={"type": "boolean"})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """SmolLM2, with a template that has tools and thinking, and with settings for sampling."""
    folder = tmp_path_factory.mktemp("smol")
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).symlink_to(huggingface_hub.hf_hub_download(SMOL, name))
    (folder / "chat_template.jinja").write_text(TOOLS_TEMPLATE)
    settings = {"eos_token_id": 2, "do_sample": True, "temperature": 1.5, "top_k": 5}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return tinyfuse.load(folder, device="cpu")


@pytest.fixture(scope="module")
def served(folder):
    with serve(folder, "--device", "cpu") as served:
        yield served
        assert "compiler" not in served.log() and "Traceback" not in served.log()


@pytest.fixture
def chat(served):
    return lambda **body: served.client.chat.completions.create(
        **GREEDY | {"messages": QUESTION} | body
    )


@pytest.fixture
def complete(served):
    return lambda **body: served.client.completions.create(**GREEDY | {"prompt": PROMPT} | body)


def test_models_and_health(served):
    assert [each.id for each in served.client.models.list()] == ["m"]
    assert served.client.models.retrieve("m").max_model_len == 8192
    assert served.http.get("/health").status_code == 200
    with pytest.raises(openai.NotFoundError, match="only the model 'm'"):
        served.client.completions.create(model="other", prompt="a")
    with pytest.raises(openai.BadRequestError, match="it is a language model"):
        served.client.embeddings.create(model="m", input="a")


def test_a_chat_whole_and_streamed(chat, model):
    expected = model.generate(messages=QUESTION, max_tokens=6, top_logprobs=2)
    whole = chat(logprobs=True, top_logprobs=2)
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    entries = choice.logprobs.content
    assert b"".join(bytes(each.bytes) for each in entries).decode() == expected.text
    assert [each.logprob for each in entries] == pytest.approx(expected.logprobs, abs=1e-3)
    assert [[other.token for other in each.top_logprobs] for each in entries] == [
        [model.detokenize([token]) for token, _ in best] for best in expected.top_logprobs
    ]

    parts = user([{"type": "text", "text": QUESTION[0]["content"]}])
    options = {"stream_options": {"include_usage": True}, "max_completion_tokens": 6}
    *chunks, last = chat(
        messages=parts, stream=True, logprobs=True, max_tokens=None, stop=None, **options
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert "".join(each.delta.content or "" for each in choices) == expected.text
    assert sum(len(each.logprobs.content) for each in choices) == 6
    assert [each.finish_reason for each in choices] == [None] * (len(choices) - 1) + ["length"]
    assert last.choices == [] and last.usage == whole.usage
    assert last.usage.total_tokens == last.usage.prompt_tokens + 6


def test_prompts_as_texts_and_ids(complete, model):
    texts = [PROMPT, "The sea is"]
    expected = [each.text for each in model.generate(texts, max_tokens=6) for _ in range(2)]
    ids = [model.tokenize(text) for text in texts]
    whole = complete(prompt=texts, n=2)
    assert [(each.index, each.text) for each in whole.choices] == [*enumerate(expected)]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (6, 24)
    streamed = [""] * 4
    for chunk in complete(prompt=ids, n=2, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected
    assert complete(prompt=ids[0]).choices[0].text == expected[0]
    stop = expected[0].split()[2]
    (stopped,) = complete(stop=stop).choices
    assert (stopped.text, stopped.finish_reason) == (expected[0].split(stop)[0], "stop")


def test_echo_scores_the_prompt(complete, model):
    (choice,) = complete(echo=True, logprobs=2, max_tokens=1).choices
    first, *rest = model.tokenize(PROMPT)
    logprobs = choice.logprobs
    assert choice.text == PROMPT + model.generate(PROMPT, max_tokens=1).text
    assert [
        choice.text[at:].startswith(x)
        for at, x in zip(logprobs.text_offset, logprobs.tokens, strict=True)
    ] == [True] * 4
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    assert sum(logprobs.token_logprobs[1:3]) == pytest.approx(
        model.score([first], rest).logprob, abs=1e-3
    )
    assert max(logprobs.top_logprobs[3].values()) == logprobs.token_logprobs[3]
    assert complete(echo=True, max_tokens=0).choices[0].text == PROMPT


@pytest.mark.parametrize("count", [0, 1])
def test_echoes_from_score_steps_are_those_from_logits(complete, count):
    asked = {"prompt": [PROMPT * 30, "a", PROMPT], "echo": True, "max_tokens": 0}
    choices = complete(**asked, logprobs=count).choices, complete(**asked, logprobs=2).choices
    for quick, whole in ([each.logprobs for each in pair] for pair in zip(*choices, strict=True)):
        assert quick.tokens == whole.tokens
        assert quick.token_logprobs[1:] == pytest.approx(whole.token_logprobs[1:], abs=1e-3)
        for name, best, two in [
            *zip(whole.tokens, quick.top_logprobs, whole.top_logprobs, strict=True)
        ][1:]:
            assert best == pytest.approx({x: two[x] for x in [*[*two][:count], name]}, abs=1e-3)


@pytest.fixture(scope="module")
def usual(model):
    return model.generate([PROMPT] * 2, **DRAWN)


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 2},
        {"top_p": 0.3, "top_k": 0},
        {"min_p": 0.6},
        {"temperature": 0.3},
        {"repetition_penalty": 0.2},
        {"frequency_penalty": -2},
        {"presence_penalty": -2},
        {"logit_bias": {"260": 100}},
    ],
)
def test_each_setting_is_that_of_generate_over_the_checkpoints(settings, complete, model, usual):
    expected = model.generate([PROMPT] * 2, **DRAWN | settings)
    answer = complete(temperature=None, seed=11, n=2, extra_body=settings)
    assert [each.text for each in answer.choices] == [each.text for each in expected]
    assert expected != usual


def test_ignore_eos(chat):
    ended = chat(logit_bias={"2": 100})
    assert (ended.choices[0].finish_reason, ended.usage.completion_tokens) == ("stop", 0)
    endless = chat(logit_bias={"2": 100}, extra_body={"ignore_eos": True})
    assert (endless.choices[0].message.content, endless.usage.completion_tokens) == ("", 6)


def test_usage_and_metrics_count_cached_tokens(complete, served):
    names = ["prompt_tokens_total", "cached_prompt_tokens_total", "generated_tokens_total"]
    names += ["time_to_first_token_seconds_count", "requests_total"]
    before = [served.metric(name) for name in names]
    answers = [complete(prompt=[*range(100, 170)], max_tokens=1) for _ in range(2)]
    assert [each.usage.prompt_tokens_details.cached_tokens for each in answers] == [0, 64]
    assert [served.metric(x) - old for x, old in zip(names, before, strict=True)] == [
        140,
        64,
        2,
        2,
        2,
    ]


def test_guesses_change_no_answer_and_are_counted(complete, served, model):
    prompt = "one two three four five six " * 4
    settings = {"max_tokens": 12, "temperature": 0}
    alone, [listed] = model.generate(prompt, **settings), model.generate([prompt], **settings)
    assert alone.tokens == listed.tokens
    assert alone.guessed_tokens >= alone.kept_guesses > listed.guessed_tokens == 0
    names = ["guessed_tokens_total", "kept_guesses_total"]
    before = [served.metric(name) for name in names]
    assert complete(prompt=prompt, max_tokens=12).choices[0].text == alone.text
    counted = [served.metric(name) - old for name, old in zip(names, before, strict=True)]
    assert counted == [alone.guessed_tokens, alone.kept_guesses]


def test_200_constrained_answers_validate(chat):
    def answer(at, schema):
        (choice,) = chat(
            messages=user("JSON:"),
            response_format=as_format(schema),
            max_tokens=400,
            temperature=at % 2,
            seed=at,
            extra_body={"chat_template_kwargs": {"enable_thinking": False}},
        ).choices
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), schema)

    with ThreadPoolExecutor(200) as pool:
        assert len([*pool.map(answer, range(200), varied_schemas(200))]) == 200


def test_the_clients_own_parsing_and_a_cut_answer(served):
    class Verdict(pydantic.BaseModel):
        is_blue: bool

    def parse(tokens):
        return served.client.chat.completions.parse(
            **GREEDY | {"max_tokens": tokens},
            messages=user("Is the sky blue?"),
            response_format=Verdict,
            extra_body={"chat_template_kwargs": {"enable_thinking": False}},
        )

    assert isinstance(parse(30).choices[0].message.parsed, Verdict)
    with pytest.raises(openai.LengthFinishReasonError):
        parse(2)


def test_forced_calls_and_their_results(chat, served):
    body = {
        "messages": user("Is it raining in Oslo?"),
        "tools": [CLOCK, WEATHER],
        "max_tokens": 60,
        "extra_body": {"chat_template_kwargs": {"enable_thinking": False}},
    }
    (choice,) = chat(
        **body, tool_choice={"type": "function", "function": {"name": "weather"}}
    ).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "weather"
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["function"]["parameters"])

    with served.client.chat.completions.stream(
        **GREEDY | body, tool_choice="required", parallel_tool_calls=False
    ) as stream:
        (streamed,) = stream.get_final_completion().choices
    (other,) = streamed.message.tool_calls
    assert streamed.finish_reason == "tool_calls" and other.id != call.id
    tool = {"weather": WEATHER, "clock": CLOCK}[other.function.name]
    jsonschema.validate(json.loads(other.function.arguments), tool["function"]["parameters"])

    body["messages"] += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "No"}]
    (reply,) = chat(**body | {"max_tokens": 3}, tool_choice="none", logit_bias={"2": -100}).choices
    assert reply.message.content and reply.message.tool_calls is None


def test_thinking_goes_to_reasoning_content(chat):
    thinks = {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
    message = chat(**thinks).choices[0].message
    assert message.reasoning_content and message.content == ""
    deltas = [chunk.choices[0].delta for chunk in chat(**thinks, stream=True)]
    assert (
        "".join(getattr(each, "reasoning_content", "") for each in deltas)
        == message.reasoning_content
    )


def test_lm_evaluation_harness_gets_the_figures_of_score():
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    name = "openai-community/gpt2"
    lines = (Path(__file__).parents[2] / "LICENSE").read_text().splitlines()
    passages = [line.rsplit(" ", 1) for line in lines if len(line) > 40][:12]
    pairs = [(context, " " + word) for context, word in passages]
    with serve(name, "--device", "cpu") as served, pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "no_proxy", "127.0.0.1")
        harness = LocalCompletionsAPI(
            base_url=f"{served.url}/v1/completions",
            model="m",
            tokenizer=name,
            tokenizer_backend="huggingface",
            batch_size=4,
        )
        found = harness.loglikelihood([SimpleNamespace(args=pair) for pair in pairs])
    scores = tinyfuse.load(name, device="cpu").score(*map(list, zip(*pairs, strict=True)))
    assert [each[0] for each in found] == pytest.approx([each.logprob for each in scores], abs=1e-3)
    assert [each[1] for each in found] == [each.greedy for each in scores]
    assert {each.greedy for each in scores} == {True, False}


def test_embeddings():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [PROMPT, "The sea"]
    model = tinyfuse.load(name, device="cpu")
    ids = [model.tokenize(text) for text in texts]
    with serve(name, "--device", "cpu") as served:
        create = served.client.embeddings.create
        for body in (
            {"input": texts},
            {"input": ids, "encoding_format": "float", "dimensions": 384},
        ):
            answer = create(model="m", **body)
            np.testing.assert_allclose(
                [x.embedding for x in answer.data], model.embed(texts), atol=1e-5
            )
            assert answer.usage.prompt_tokens == sum(map(len, ids))
        assert len(create(model="m", input=PROMPT).data) == 1
        for name, value in [
            ("dimensions", 8),
            ("input", []),
            ("input", [[10**6]]),
            ("input", [None]),
        ]:
            with pytest.raises(openai.BadRequestError) as refusal:
                create(**{"model": "m", "input": "a", name: value})
            assert refusal.value.param == name
        assert "is an encoder" in served.complete().json()["error"]["message"]


def test_rerank():
    name, texts = "cross-encoder/ms-marco-MiniLM-L6-v2", ["Cats purr.", "Oslo is in Norway.", "Hi"]
    expected = tinyfuse.load(name, device="cpu").rerank("Where is Oslo?", texts)[:2]
    body = {"query": "Where is Oslo?", "documents": [*texts[:2], {"text": texts[2]}], "top_n": 2}
    with serve(name, "--device", "cpu") as served:
        results = served.client.post("/rerank", body=body, cast_to=object)["results"]
        huge = {"query": "a" * 5000, "documents": [""] * 2000}
        assert served.http.post("/v1/rerank", json=huge).json()["error"]["param"] == "query"
        assert (
            served.client.post("/rerank", body=body | {"documents": []}, cast_to=object)["results"]
            == []
        )
    assert [(x["index"], x["document"]["text"]) for x in results] == [
        (x.index, texts[x.index]) for x in expected
    ]
    assert [x["relevance_score"] for x in results] == pytest.approx([x.score for x in expected])
