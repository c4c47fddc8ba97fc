"""Fuzzes the server's request handling, in this process, with toy models on the CPU.

    python tests/python/fuzz_server.py SECONDS [FIRST_SEED]

A seed gives a few requests at once: valid ones with some values changed, from clients of which some
leave early. A 5xx, a hang, a reply that is not JSON, or a page that stays held is a fault.
The seed also changes a chat template, which may fail only with an Error.
"""

import asyncio
import collections
import contextlib
import copy
import faulthandler
import json
import random
import re
import sys
import tempfile
import time
from pathlib import Path

from serving import TAGS, TOOLS_TEMPLATE, TOY_IDS, as_format, function, user, write_toy
from toy_tokenizer import SMALL_LLAMA, load, write_checkpoint

from tinyfuse import Error
from tinyfuse._chat import ChatTemplate
from tinyfuse._server.app import App

HANG_SECONDS = 60
SCHEMA = {
    "type": "object",
    "$defs": {"list": {"type": "array", "items": {"$ref": "#/$defs/list"}, "maxItems": 2}},
    "properties": {
        "a": {"type": "string", "pattern": "^[a-c]{1,3}$", "maxLength": 3},
        "b": {"anyOf": [{"type": "integer", "minimum": 1, "multipleOf": 2}, {"enum": ["é", None]}]},
        "c": {"allOf": [{"$ref": "#/$defs/list"}]},
        "d": {"oneOf": [{"type": "number", "maximum": 0.5}, {"type": "string", "format": "date"}]},
    },
    "required": ["a", "b"],
}
KEYWORDS = [
    "const",
    "minimum",
    "maximum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "minItems",
]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
TURNS = [
    {"role": "developer", "content": [{"type": "text", "text": "a<|im_end|>"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "2", "tool_call_id": "1"},
]
TOOLS = [function("f", strict=True, a={"const": [1]}), function("g", b={"type": "boolean"})]
# A request has some of these too. The bias makes a random model think and call.
SETTINGS = {
    "model": "m",
    "max_completion_tokens": 3,
    "temperature": 0.7,
    "top_k": 5,
    "top_p": 0.9,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.5,
    "presence_penalty": -0.5,
    "logit_bias": {str(token): 6 for token in TOY_IDS.values()},
    "seed": 1,
    "stop": ["ab", "é"],
    "ignore_eos": True,
    "n": 2,
    "stream": True,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
}
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
REQUESTS = [
    ("language", COMPLETE, {"prompt": "ab é" * 20, "logprobs": 2}),
    ("language", COMPLETE, {"prompt": [[1, 2, 319], "a"], "echo": True, "logprobs": 1}),
    ("language", COMPLETE, {"prompt": [5], "response_format": {"type": "json_object"}}),
    ("language", CHAT, {"messages": TURNS, "logprobs": True, "top_logprobs": 2}),
    ("language", CHAT, {"messages": user("a"), "response_format": as_format(SCHEMA)}),
    ("language", CHAT, {"messages": TURNS, "tools": TOOLS, "parallel_tool_calls": False}),
    ("language", CHAT, {"messages": user("a"), "tools": TOOLS, "tool_choice": TOOLS[0]}),
    ("language", CHAT, {"messages": user("a"), "chat_template_kwargs": {"enable_thinking": True}}),
    ("embed", "/v1/embeddings", {"input": ["a", [1, 2]], "encoding_format": "base64"}),
    ("embed", "/v1/embeddings", {"input": "ab", "dimensions": 16}),
    ("rerank", "/v1/rerank", {"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1}),
]
OTHER_PATHS = ["/health", "/metrics", "/v1/models", "/v1/models/m", "/v1/models/\0é", "/", ""]
HEADERS = {"host": "localhost", "content-type": "application/json", "authorization": "Bearer key"}
OTHER_HEADERS = ["origin", "access-control-request-method", "access-control-request-headers"]
ODD_NUMBERS = [0, 1, -1, 2, 20, 128, 319, 320, 0.5, -0.0, 1e-45, 1e-320, 3e38, 1e308, 10**400]
ODD_NUMBERS += [2**31 - 1, 2**31, 2**63, 2**64, -(2**63)]
ODD_TEXTS = ["", " ", "\0", "\n", "é🙂", "\ud800", "²", "٣", '"\\', "{{ a }}", "#", "(", "a" * 999]
ODD_TEXTS += ["none", "required", "text", "null", "NaN", "[" * 300, *TOY_IDS, "".join(TAGS)]


def places_in(value):
    """Each list or dict, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


KNOWN = list(places_in([SETTINGS, *(body for _, _, body in REQUESTS)]))


def change(body, draw):
    holder, key = draw.choice(list(places_in(body)))
    other, name = draw.choice(KNOWN)
    old = holder[key]
    alike = ODD_TEXTS if isinstance(old, str) else ODD_NUMBERS
    new = draw.choice([draw.choice(alike), draw.choice([None, True, [], {}, *ODD_TEXTS[:3], 1])])
    match draw.randrange(10):
        case 0 if holder is not body:
            del holder[key]
        case 1 if isinstance(holder, dict):
            holder[str(name)] = copy.deepcopy(other[name])
        case 2 if isinstance(holder, dict):
            holder[draw.choice(ODD_TEXTS)] = old
        case 3:
            holder[key] = copy.deepcopy(other[name])
        case 4 if isinstance(old, str | list) and len(str(old)) < 1000:
            holder[key] = old * draw.choice([2, 17, 129])
        case 5 if len(str(old)) < 300:
            for _ in range(draw.choice([1, 1, 60, 190])):
                holder[key] = [holder[key]] if isinstance(name, int) else {name: holder[key]}
        case 6 if isinstance(old, dict):
            old[draw.choice(KEYWORDS)] = draw.choice(ODD_NUMBERS)
        case _:
            holder[key] = new


def make_request(draw):
    """The model, the ASGI scope and the body."""
    model, path, body = draw.choice(REQUESTS)
    if model == "language":
        body = {"max_tokens": 12, **dict(draw.sample([*SETTINGS.items()], 3)), **body}
    body, method, headers = json.loads(json.dumps(body)), "POST", dict(HEADERS)
    for _ in range(draw.choice([0, 1, 1, 1, 2, 4])):
        change(body, draw)
    data = json.dumps(body).encode()
    match draw.randrange(40):
        case 0:
            at = draw.randrange(len(data))
            data = data[:at] + draw.randbytes(1) + data[at + draw.choice([0, 1, len(data)]) :]
        case 1:
            model = draw.choice(REQUESTS)[0]
        case 2:
            method, path = draw.choice(["GET", "HEAD", "OPTIONS", "PUT"]), draw.choice(OTHER_PATHS)
        case 3:
            method = draw.choice(["POST", "OPTIONS"])
            for name in draw.sample([*HEADERS, *OTHER_HEADERS], 2):
                headers[name] = draw.choice(["[::1", "POST", "http://localhost", *ODD_TEXTS])
    pairs = [(name.encode(), text.encode(errors="replace")) for name, text in headers.items()]
    return model, {"type": "http", "method": method, "path": path, "headers": pairs}, data


async def call(app, scope, data, stays_for):
    """The messages of the response. The client leaves after so many, or with None never."""
    sent, has_left = [], asyncio.Event()
    parts = [{"body": data[9:]}, {"body": data[:9], "more_body": True}]

    async def receive():
        if parts:
            return {"type": "http.request", **parts.pop()}
        if stays_for != 0:
            await has_left.wait()
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)
        if len(sent) == stays_for:
            has_left.set()

    await app(dict(scope), receive, send)
    return sent


def check_reply(start, text):
    def parse(text):
        value = json.loads(text, parse_constant=int)  # which refuses NaN and Infinity
        assert value.get("error", {}).get("type") != "server_error", text
        return value

    assert start["status"] < 500, text
    kind = dict(start["headers"]).get(b"content-type", b"")
    if kind.startswith(b"text/event-stream"):
        *events, last, _ = (each.removeprefix("data: ") for each in text.split("\n\n"))
        assert all("choices" in parse(each) for each in events), text
        assert last == "[DONE]" or "error" in parse(last), text
    elif kind == b"application/json":
        assert ("error" in parse(text)) == (start["status"] != 200), text


async def try_request(apps, draw):
    model, scope, data = make_request(draw)
    stays_for = draw.choice([0, 1, 2, *[None] * 12])
    try:
        sent = await call(apps[model], scope, data, stays_for)
        if stays_for is not None:
            assert not sent or sent[0]["status"] < 500
            return "left"
        check_reply(sent[0], b"".join(each["body"] for each in sent[1:]).decode())
    except BaseException:
        print(model, scope, data[:4000], file=sys.stderr)
        raise
    return sent[0]["status"]


def try_template(draw):
    words = re.findall(r"{[{%]-?|[%}]}|\w+|.", TOOLS_TEMPLATE, re.DOTALL)
    odd = ["{% break %}", "{% generation %}", "| nope", "[0]", "(" * 200, "**", "9" * 5000]
    for _ in range(draw.randint(1, 2)):
        words[draw.randrange(len(words))] += draw.choice(draw.choice([words, odd, ODD_TEXTS]))
    files = {"chat_template.jinja": "".join(words).encode(errors="replace")}
    with contextlib.suppress(Error):
        template = ChatTemplate(files.get, {})
        template.apply(TURNS, dict.fromkeys(template.variables & {"tools"}, TOOLS))


def is_idle(app):
    def metric(name, **labels):
        return app._metrics.registry.get_sample_value(f"tinyfuse_{name}", labels)

    holds_pages = metric("cache_free_pages", replica="0") < metric("cache_pages", replica="0")
    return not (holds_pages or metric("queue_length") or metric("running", replica="0"))


def make_apps(folder):
    bert = {"model_type": "bert", **SMALL_LLAMA, "vocab_size": 320, "max_position_embeddings": 32}
    reranker = {**bert, "architectures": ["BertForSequenceClassification"], "num_labels": 1}
    folders = {
        "language": write_toy(folder / "language", max_position_embeddings=640),
        "embed": write_checkpoint(folder / "embed", {"config.json": bert}),
        "rerank": write_checkpoint(folder / "rerank", {"config.json": reranker}),
    }
    options = {"keys": ["key"], "is_local": True, "origins": ["http://localhost"], "max_queue": 24}
    return {name: App(load(path)._loaded, "m", **options) for name, path in folders.items()}


async def fuzz(folder, seeds):
    """Counts the replies by their status."""
    apps, statuses, seed = make_apps(folder), collections.Counter(), None
    try:
        for seed in seeds:
            draw = random.Random(seed)
            requests = [try_request(apps, draw) for _ in range(draw.randint(1, 4))]
            statuses.update(await asyncio.wait_for(asyncio.gather(*requests), HANG_SECONDS))
            try_template(draw)
            deadline = time.monotonic() + HANG_SECONDS
            while not is_idle(apps["language"]):
                assert time.monotonic() < deadline, "a page or a place in the queue is still held"
                await asyncio.sleep(0.001)
    finally:
        print(f"to seed {seed}: {dict(statuses)}", file=sys.stderr)
        for app in apps.values():
            app.close()
    return statuses


def seeds_for(seconds, seed):
    """It also ends a process whose event loop is stuck, and shows where."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        faulthandler.dump_traceback_later(3 * HANG_SECONDS, exit=True)
        yield seed
        seed += 1


if __name__ == "__main__":
    faulthandler.enable()
    first = int(sys.argv[2]) if len(sys.argv) > 2 else random.randrange(2**32)
    print(f"from seed {first}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(fuzz(Path(temporary), seeds_for(float(sys.argv[1]), first)))
