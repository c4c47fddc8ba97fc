"""Starts `tinyfuse serve` on loopback, and has a toy model for it that thinks and calls tools."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
from tokenizers import AddedToken
from toy_tokenizer import NEXT_ID, SMALL_LLAMA, write_checkpoint

COMMAND = [sys.executable, "-m", "tinyfuse"]
BUILD_TESTS = Path(__file__).parents[2] / "build" / "tests"
SIMULATOR = BUILD_TESTS / "libtinyfuse_simulator.so"
ON_SIMULATOR = {
    **dict.fromkeys(["TINYFUSE_DRIVER", "TINYFUSE_NVRTC"], str(SIMULATOR)),
    "TINYFUSE_CACHE": str(BUILD_TESTS / "cache"),
}

TOOLS_TEMPLATE = """\
{%- if tools %}<|im_start|>system
To use one of these, write <tool_call>, JSON with its name and arguments, and </tool_call>.
{% for tool in tools %}{{ tool.function | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking %}<think>{% elif enable_thinking is false %}<think></think>{% endif %}
{% endif %}"""
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TOY_IDS = {text: NEXT_ID + at for at, text in enumerate(["<|im_start|>", "<|im_end|>", *TAGS])}
TOY_END = TOY_IDS["<|im_end|>"]


def write_toy(folder, **config):
    added = [AddedToken(text, special=text not in TAGS) for text in TOY_IDS]
    config = {"model_type": "llama", **SMALL_LLAMA, "vocab_size": 320, **config}
    files = {
        "chat_template.jinja": TOOLS_TEMPLATE,
        "config.json": {"eos_token_id": TOY_END, "max_position_embeddings": 4096, **config},
    }
    return write_checkpoint(folder, files, added=added)


def function(name, strict=False, **properties):
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    schema["additionalProperties"] = False
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def user(text):
    return [{"role": "user", "content": text}]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


class Served:
    def __init__(self, process, log):
        self.process, self._log = process, log

        def port():
            assert process.poll() is None, self.log()
            return re.search(r"serving: .*:(\d+)/v1", self.log())

        self.port = int(wait_until(port, 600)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
        self.client = self.client_for("none")

    def client_for(self, key):
        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=direct
        )

    def log(self):
        return self._log.read_text()

    def complete(self, **body):
        return self.http.post("/v1/completions", json={"prompt": "a", **body})

    def metric(self, name):
        """The sum over its labels, unless the name has those."""
        lines = re.findall(
            rf"^tinyfuse_{name}(?:{{.*}})? (.*)$", self.http.get("/metrics").text, re.M
        )
        return sum(map(float, lines))

    def is_idle(self):
        holds_pages = self.metric("cache_free_pages") < self.metric("cache_pages")
        return not (holds_pages or self.metric("queue_length") or self.metric("running"))


@contextlib.contextmanager
def serve(model, *flags, environment=None, command=COMMAND):
    words = [*command, "serve", model, "--name", "m", "--port", "0", *flags]
    with tempfile.NamedTemporaryFile() as log:
        env = os.environ | (environment or {})
        process = subprocess.Popen(words, stdout=log, stderr=log, env=env)
        try:
            yield Served(process, Path(log.name))
        finally:
            process.kill()
            process.wait()


def serve_toy(folder, *flags, **options):
    return serve(folder, "--weights", "random", "--device", "cpu", *flags, **options)


def raw_request(body, path="/v1/completions"):
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data
