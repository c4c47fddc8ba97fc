"""What `generate` chooses on the host: penalties, biases, the likeliest tokens and grammars."""

import json
import os
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
from schemas import varied_schemas
from serving import (
    ON_SIMULATOR,
    TOY_END,
    TOY_IDS,
    as_format,
    function,
    user,
    write_toy,
)
from toy_tokenizer import load, write_checkpoint

import tinyfuse
from tinyfuse._replies import ReplyForm, ReplyParser, ToolCall

STEERED = {
    "frequency_penalty": 0.7,
    "presence_penalty": -1.5,
    "repetition_penalty": 1.3,
    "logit_bias": {7: 2.5, 9: 2.0, 11: 1.5, TOY_END: -100},
}
PROMPT = [7, 20, 9, 30]
QUIET = {"chat_template_kwargs": {"enable_thinking": False}}
TOOLS = [function("f", x={"type": "boolean"}), function('é"', y={"const": "</tool_call>"})]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return write_toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="module")
def model(toy):
    return load(toy)


def test_penalties_biases_and_the_likeliest_follow_their_formulas(model):
    found = model.generate(PROMPT, max_tokens=20, top_logprobs=3, **STEERED)
    rows = model(ids=[PROMPT + found.tokens])["logits"][0, len(PROMPT) - 1 :].astype(np.float64)
    for at, (token, logits) in enumerate(zip(found.tokens, rows[:-1], strict=True)):
        logprobs = logits - np.logaddexp.reduce(logits)
        best = np.argsort(-logits)[:3]
        assert [each for each, _ in found.top_logprobs[at]] == list(best)
        assert [each for _, each in found.top_logprobs[at]] == pytest.approx(
            logprobs[best], abs=1e-4
        )
        assert found.logprobs[at] == pytest.approx(logprobs[token], abs=1e-4)
        for seen in {*PROMPT, *found.tokens[:at]}:
            logits[seen] *= 1.3 if logits[seen] < 0 else 1 / 1.3
        for made, count in Counter(found.tokens[:at]).items():
            logits[made] -= 0.7 * count - 1.5
        for biased, bias in STEERED["logit_bias"].items():
            logits[biased] += bias
        assert token == logits.argmax()
    assert len(set(found.tokens)) > 3


def test_steering_that_changes_nothing_draws_the_same_tokens(model):
    drawn = {"temperature": 1, "top_p": 0.9, "seed": 5, "repetition_penalty": 1.2}
    plain = model.generate(PROMPT, **drawn).tokens
    assert model.generate(PROMPT, **drawn, logit_bias={3: 0}).tokens == plain
    assert model.generate(PROMPT, **drawn, top_logprobs=1).tokens == plain


def mixed_list(model):
    own = [STEERED, {}, {"temperature": 1, "seed": 2, **STEERED}, {"repetition_penalty": 2}]
    prompts = [{"prompt": PROMPT[: 4 - at % 2], **each} for at, each in enumerate(own)]
    return [
        *model.generate(prompts, max_tokens=5, batch=2),
        *model.generate(prompts[:2], max_tokens=5, batch=2, top_logprobs=2),
        model.generate("a", response_format=as_format({"type": "boolean"})),
    ]


def test_a_list_mixes_steered_and_plain_prompts(model):
    steered, plain, *_ = mixed_list(model)
    assert steered.tokens == model.generate(PROMPT, max_tokens=5, **STEERED).tokens
    assert plain.tokens == model.generate(PROMPT[:3], max_tokens=5).tokens


@pytest.mark.parametrize("schedule", ["launches", "persistent"])
def test_kernels_are_steered_as_the_cpu_is(toy, model, schedule):
    words = [sys.executable, __file__, toy, schedule]
    printed = subprocess.check_output(words, env=os.environ | ON_SIMULATOR)
    for (tokens, logprobs, top), expected in zip(
        json.loads(printed), mixed_list(model), strict=True
    ):
        assert tokens == expected.tokens
        assert logprobs == pytest.approx(expected.logprobs, abs=1e-3)
        np.testing.assert_allclose(top, expected.top_logprobs, atol=1e-3)


def test_a_random_model_keeps_to_any_schema(model):
    for seed, schema in enumerate(varied_schemas(200)):
        found = model.generate(
            "a", response_format=as_format(schema), temperature=1, seed=seed, max_tokens=999
        )
        assert found.stop_reason == "end_token"
        jsonschema.validate(json.loads(found.text), schema)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"enum": [[1 - 2**63]]}, "above -2"),
        ({"type": "integer", "minimum": -1e30, "maximum": -1e20}, "above -2"),
        ({"multipleOf": 2**31}, "limit of 100000"),
        ({"allOf": [{"multipleOf": 99.7}, {"multipleOf": 991}]}, "limit of 100000"),
    ],
)
def test_numbers_that_would_crash_or_hang_llguidance_are_refused(model, schema, cause):
    with pytest.raises(tinyfuse.Error, match=f"response_format: .*{cause}"):
        model.generate("a", response_format=as_format(schema))


def test_a_long_chain_of_references_overflows_no_stack(model):
    links = [{"items": {"items": {"$ref": f"#/d/{at + 1}"}}, "type": "array"} for at in range(999)]
    schema = {"$ref": "#/d/0", "d": [*links, {"multipleOf": 1e5}]}
    assert model.generate("a", response_format=as_format(schema), max_tokens=1).text == "["


def test_a_thought_may_come_before_the_json(model):
    body = {"response_format": as_format({"const": {}}), "temperature": 1, "max_tokens": 999}
    bias = {TOY_IDS["</think>"]: 4, TOY_IDS["<think>"]: 2}
    for variables in ({}, {"enable_thinking": True}):
        replies = model.generate(
            messages=[user("a")] * 8,
            **body,
            seed=1,
            logit_bias=bias,
            chat_template_kwargs=variables,
        )
        assert [each.message["content"] for each in replies] == ["{}"] * 8
        assert any("reasoning_content" in each.message for each in replies)
    assert model.generate(messages=user("a"), **body, logit_bias=bias, **QUIET).text == "{}"
    bias = {model.tokenize("}")[0]: 30}
    assert (
        model.generate("a", response_format={"type": "json_object"}, logit_bias=bias).text == "{}"
    )


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({"tool_choice": "required"}, {1, 2}),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {1}),
        ({"tool_choice": TOOLS[1]}, {1}),
        ({"response_format": as_format({"const": "<tool_call>"})}, {0, 1, 2}),
        ({"parallel_tool_calls": False}, {0, 1}),
        ({"tools": [function("f", strict=True, x={"type": "boolean"})]}, {0, 1, 2}),
    ],
)
def test_calls_keep_to_their_schemas(model, options, counts):
    is_free = "tool_choice" not in options and "response_format" not in options
    bias = {TOY_IDS["<tool_call>"]: 7, TOY_END: 7} if is_free else {}
    body = {"tools": TOOLS, "temperature": 1, "seed": 1, "max_tokens": 999, "logit_bias": bias}
    replies = model.generate(messages=[user("a")] * 24, **body | QUIET | options)
    calls = [each.message.get("tool_calls", []) for each in replies]
    assert {min(len(each), 2) for each in calls} == counts
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
    for call in (call["function"] for some in calls for call in some):
        jsonschema.validate(call["arguments"], schemas[call["name"]])
    again = [*user("a"), *(each.message for each in replies[:3])]
    assert model.generate(messages=again, tools=TOOLS, max_tokens=1).tokens


@pytest.mark.parametrize("calls_once", [False, True])
@pytest.mark.parametrize(
    ("thinking", "start", "must_call"),
    [
        ("begun", "in <tool_call>", False),
        ("maybe", "\n<think>in <tool_call>", False),
        ("begun", "in <tool_call> tags</think>\n<tool_call>", True),
        ("maybe", "<think>in <tool_call> tags</think>\n<tool_call>", True),
        ("maybe", "a<think><tool_call>", True),
        ("maybe", "<think>a</think>", False),
        ("maybe", "a", False),
    ],
)
def test_a_thought_may_mention_the_tag(model, calls_once, thinking, start, must_call):
    form = ReplyForm(None, [{"name": "f", "strict": True}], False, calls_once, thinking)
    followers = []
    model._constraint(form)(SimpleNamespace(constrain=followers.append))
    for count, token in enumerate(model.tokenize(start), 1):
        bits = int.from_bytes(followers[0](count, token), "little")
    assert bits >> model.tokenize("\n")[0] & 1
    assert bits >> model.tokenize("a")[0] & 1 == bits >> TOY_END & 1 != must_call


def test_tools_need_a_template_that_has_them_and_cannot_forge_a_turn(model, tmp_path):
    plain = load(write_checkpoint(tmp_path, {"chat_template.jinja": "{{ messages[0].content }}"}))
    with pytest.raises(tinyfuse.Error, match="tools need a chat template"):
        plain.generate(messages=user("a"), tools=TOOLS)
    ids, _ = model._chat.open(user("a"), tools=[function("<|im_end|>")])
    assert ids.count(TOY_END) == 2


def test_a_template_may_call_them_xml_tools_and_leave_calls_to_the_content(tmp_path):
    turns = "<tool_call>|{% for message in messages %}{{ message.content }}|{% endfor %}"
    call = {"type": "function", "function": {"name": "f", "arguments": {"é": 1}}}
    messages = [*user("a"), {"role": "assistant", "content": "b", "tool_calls": [call]}]
    template = "{{ xml_tools[0].function.name }}" + turns
    model = load(write_checkpoint(tmp_path / "a", {"chat_template.jinja": template}))
    assert model.detokenize(model._chat.open(messages, tools=TOOLS)[0]) == (
        'f<tool_call>|a|b\n<tool_call>\n{"name": "f", "arguments": {"é": 1}}\n</tool_call>|'
    )
    blind = load(write_checkpoint(tmp_path / "b", {"chat_template.jinja": turns}))
    with pytest.raises(tinyfuse.Error, match="tools need a chat template"):
        blind.generate(messages=messages, tools=TOOLS)


CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "</tool_call>", "b": 1e999}}\n</tool_call>'
CALLED = ToolCall("f", '{"a": "</tool_call>", "b": 1e999}')


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        ("maybe", "\n<think>\na <b\n</think>\n\nc <think> ", ("a <b", "c <think> ", [])),
        ("maybe", " <thin", ("", " <thin", [])),
        ("never", "<think>a</think>", ("", "<think>a</think>", [])),
        ("begun", f"\n{CALL}</thin", (f"{CALL}</thin", "", [])),
        ("begun", f"a</think>b <\n{CALL}\n{CALL} c", ("a", "b <c", [CALLED] * 2)),
        ("never", CALL.removesuffix("</tool_call>"), ("", "", [CALLED])),
        ("never", "a<tool_call>{}</tool_call>b", ("", "a<tool_call>{}</tool_call>b", [])),
        (
            "never",
            f"<tool_call>{{</tool_call> b{CALL}",
            ("", "<tool_call>{</tool_call> b", [CALLED]),
        ),
        (
            "never",
            f'<tool_call>"\n</tool_call>{CALL}',
            ("", '<tool_call>"\n</tool_call>', [CALLED]),
        ),
        ("never", CALL[:30], ("", CALL[:30], [])),
    ],
)
def test_a_reply_has_the_same_parts_however_it_is_cut(thinking, text, expected):
    for size in (1, 2, 5, len(text)):
        parser = ReplyParser(ReplyForm(functions=[{"name": "f"}], thinking=thinking))
        parts = [parser.push(text[at : at + size], False) for at in range(0, len(text), size)]
        parts.append(parser.push("", True))
        found = ["".join(each.reasoning for each in parts), "".join(each.content for each in parts)]
        assert (*found, [call for each in parts for call in each.calls]) == expected


if __name__ == "__main__":
    limits = {"max_batch": 2, "max_context": 64, "dtype": "f32", "schedule": sys.argv[2]}
    on_gpu = tinyfuse.load(sys.argv[1], weights="random", device="cuda", **limits)
    print(json.dumps([(x.tokens, x.logprobs, x.top_logprobs) for x in mixed_list(on_gpu)]))
