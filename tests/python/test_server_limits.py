"""The server's guards, limits and endings, on a toy model."""

import asyncio
import contextlib
import itertools
import json
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import pytest
from serving import (
    COMMAND,
    ON_SIMULATOR,
    SIMULATOR,
    TOY_END,
    as_format,
    function,
    raw_request,
    serve,
    serve_toy,
    user,
    wait_until,
    write_toy,
)
from toy_tokenizer import SMALL_LLAMA, load, write_checkpoint

from tinyfuse import _chat_encoder, _core, _grammar
from tinyfuse._server.answers import Answer
from tinyfuse._server.app import App
from tinyfuse._server.bodies import ChatBody
from tinyfuse._server.errors import ApiError
from tinyfuse._server.jobs import JobMaker

LONG = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}
IMPATIENT = """import sys, tinyfuse.__main__, tinyfuse._server.command, tinyfuse._server.exchange
tinyfuse._server.command.STALL_SECONDS = tinyfuse._server.exchange.BODY_SECONDS = 1
sys.exit(tinyfuse.__main__.main())"""


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return write_toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="module")
def served(toy):
    with serve_toy(toy, "--max-queue", "130") as served:
        yield served
        assert "secret" not in served.log() and "File" not in served.log()


def send(served, body):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", served.port))
    connection.sendall(body if isinstance(body, bytes) else raw_request(body))
    return connection


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("best_of", 2),
        ("suffix", "secret"),
        ("min_tokens", 3),
        ("n", 0),
        ("n", 129),
        ("prompt", []),
        ("prompt", ["a"] * 129),
        ("prompt", [1, 320]),
        ("prompt", [1, -1]),
        ("prompt", [1, "secret"]),
        ("prompt", [{}]),
        ("prompt", "secret" * 700),
        ("max_tokens", -1),
        ("max_tokens", 2**40),
        ("temperature", "secret"),
        ("temperature", 1e39),
        ("top_p", 0),
        ("top_k", -2),
        ("min_p", 2),
        ("repetition_penalty", 0),
        ("frequency_penalty", 3),
        ("presence_penalty", -3),
        ("logit_bias", {"320": 1}),
        ("logit_bias", {"x": 1}),
        ("logit_bias", {"1": 101}),
        ("logit_bias", {"1": 10**400}),
        ("logprobs", 21),
        ("stop", ["a"] * 17),
        ("stop", "a" * 257),
        ("stop", [""]),
        ("response_format", {"type": "xml"}),
        ("response_format", {"type": "json_object", "schema": {"required": ["a"]}}),
        ("response_format", as_format({"description": "a" * 70_000})),
        ("response_format", as_format({"type": "array", "uniqueItems": True})),
        ("response_format", as_format({"not": {}, "x-guidance": {"lenient": True}})),
        ("response_format", as_format({"$ref": "other.json"})),
    ],
    ids=lambda each: str(each)[:24],
)
def test_a_bad_field_of_a_completion_is_named(served, name, value):
    response = served.complete(**{name: value})
    assert (response.status_code, response.json()["error"]["param"]) == (400, name)


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("messages", {"messages": []}),
        ("messages", {"messages": [{"role": "king", "content": "secret"}]}),
        ("messages", {"messages": [{"role": "user"}]}),
        ("messages", {"messages": user([{"type": "image_url", "image_url": {}}])}),
        ("messages", {"messages": [{"role": "assistant", "tool_calls": [1]}]}),
        ("top_logprobs", {"top_logprobs": 2}),
        ("top_logprobs", {"top_logprobs": 21, "logprobs": True}),
        ("reasoning_effort", {"reasoning_effort": "low"}),
        ("tools", {"tools": [{"type": "web_search"}]}),
        ("tools", {"tools": [function("f", a={"type": "x"})], "tool_choice": "required"}),
        ("tool_choice", {"tool_choice": "required"}),
        ("tool_choice", {"tools": [function("f")], "tool_choice": function("g")}),
        ("stop", {"stop": "}", "response_format": {"type": "json_object"}}),
        ("ignore_eos", {"ignore_eos": True, "response_format": {"type": "json_object"}}),
        ("chat_template_kwargs", {"chat_template_kwargs": {"messages": []}}),
    ],
)
def test_a_bad_field_of_a_chat_is_named(served, name, body):
    response = served.http.post("/v1/chat/completions", json={"messages": user("a"), **body})
    assert (response.status_code, response.json()["error"]["param"]) == (400, name)


def test_calls_that_the_template_would_drop_are_refused(tmp_path):
    model = load(write_checkpoint(tmp_path, {"chat_template.jinja": "{{ messages[0].content }}"}))
    said = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    with pytest.raises(ApiError, match="would leave out"):
        JobMaker(model).of_chat(ChatBody(messages=[*user("a"), said]))


def test_fields_that_change_nothing_are_taken(served):
    body = {"user": "u", "best_of": 1, "suffix": None, "top_k": -1, "seed": -1, "stop": ""}
    assert served.complete(**body, prompt="", echo=True, logprobs=0).status_code == 200


def test_bad_bodies_and_paths(served):
    def status(content, kind="application/json"):
        response = served.http.post(
            "/v1/completions", content=content, headers={"content-type": kind}
        )
        assert response.json()["error"]["message"]
        return response.status_code

    for content in (
        b"",
        b"{",
        b"[]",
        b"{}",
        b"[" * 10**5,
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
    ):
        assert status(content) == 400
    assert status(b'{"prompt": "a", "temperature": NaN}') == 400
    assert status(b'{"prompt": "a"}', "text/plain") == 415
    assert status(iter([b" " * (1 << 20)] * 9)) == 413
    with send(served, raw_request({}).replace(b"Length: 2", b"Length: 9000000")) as connection:
        assert b" 413 " in connection.recv(100)
    assert "/v1/none" in served.http.get("/v1/none").json()["error"]["message"]
    assert served.http.get("/v1/completions").status_code == 405


def test_only_loopbacks_names_and_no_cors(served):
    for host, status in [
        ("localhost:1", 200),
        ("[::1]:1", 200),
        ("localhost.example", 403),
        ("", 403),
    ]:
        assert served.http.get("/v1/models", headers={"host": host}).status_code == status
    asking = {"origin": "http://page.example", "access-control-request-method": "POST"}
    for method in ("GET", "OPTIONS"):
        headers = served.http.request(method, "/v1/models", headers=asking).headers
        assert not [name for name in headers if name.startswith("access-control")]


@pytest.mark.filterwarnings("ignore:deprecated")
def test_keys_and_origins(toy):
    flags = ["--api-key", "one", "--api-key", "two", "--allow-origin", "http://page.example"]
    with serve_toy(toy, *flags) as served:

        def cached(key):
            answer = served.client_for(key).completions.create(
                model="m", prompt=[5] * 130, max_tokens=1
            )
            return answer.usage.prompt_tokens_details.cached_tokens

        assert [cached(key) for key in ("one", "two", "one", "two")] == [0, 0, 128, 128]
        with pytest.raises(openai.AuthenticationError):
            cached("three")
        paths = ("/health", "/metrics", "/v1/models")
        assert [served.http.get(path).status_code for path in paths] == [200, 401, 401]
        for origin, status in [("http://page.example", 200), ("http://other.example", 400)]:
            asking = {"origin": origin, "access-control-request-method": "POST"}
            assert served.http.options("/v1/completions", headers=asking).status_code == status


def test_the_key_may_come_from_the_environment(toy):
    environment = {"TINYFUSE_API_KEY": "one"}
    with serve_toy(toy, environment=environment) as served:
        assert served.complete().status_code == 401
        assert served.client_for("one").models.list().data
    with serve_toy(toy, "--no-api-key", environment=environment) as served:
        assert served.http.get("/v1/models", headers={"host": "proxy.example"}).status_code == 200


def test_what_cannot_be_served(toy, served, tmp_path):
    def refusal(model, *flags):
        words = [*COMMAND, "serve", model, "--weights", "random", "--device", "cpu", *flags]
        done = subprocess.run(words, capture_output=True, text=True, timeout=100)
        assert done.returncode == 1
        return done.stderr

    assert "give --api-key KEY, or --no-api-key" in refusal(toy, "--host", "0.0.0.0")
    assert "cannot listen on 127.0.0.1" in refusal(toy, "--port", str(served.port))
    graph = Path(__file__).parents[2] / "examples" / "softmax.json"
    assert "only a language model or an encoder" in refusal(graph, "--port", "0")
    config = {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}
    config |= {**SMALL_LLAMA, "id2label": {"0": "no", "1": "yes"}}
    classifier = write_checkpoint(tmp_path, {"config.json": config})
    assert "that embeds or reranks" in refusal(classifier, "--port", "0")


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_it(served, is_streamed):
    made = served.metric("generated_tokens_total")
    with send(served, LONG | {"n": 128, "stream": is_streamed}):
        wait_until(lambda: served.metric("running") == 128)
        full = served.complete(n=3)
        assert (full.status_code, full.headers["retry-after"]) == (429, "1")
        assert served.complete(n=2).status_code == 200
    wait_until(served.is_idle)
    assert served.metric("generated_tokens_total") - made < 128 * 4000


def test_a_client_that_stalls_is_dropped_and_holds_up_nobody(toy):
    with (
        serve_toy(toy, command=[sys.executable, "-c", IMPATIENT]) as served,
        send(served, LONG | {"n": 64, "stream": True}),
        send(served, raw_request(LONG)[:-5]) as slow,
    ):
        wait_until(lambda: served.metric("running") == 64)
        assert served.complete().status_code == 200
        assert b" 408 " in slow.recv(100)
        wait_until(served.is_idle)
        assert served.metric("generated_tokens_total") < 64 * 4000


def test_a_request_that_fails_leaves_the_others_alone(toy):
    """The pool has four pages, so a long answer cannot fit."""
    short = {"max_tokens": 100, "ignore_eos": True, "temperature": 0}
    expected = load(toy).generate("a", **short).text
    with (
        serve_toy(toy, "--cache-memory", str(4 * 64 * 2 * 16 * 4)) as served,
        ThreadPoolExecutor(8) as pool,
    ):
        bodies = [LONG, LONG | {"stream": True}, {"prompt": [1] * 300}, *[short] * 5]
        whole, streamed, long, *others = pool.map(lambda body: served.complete(**body), bodies)
        assert whole.status_code == long.status_code == 400 and "--cache-memory" in whole.text
        assert "error" in json.loads(streamed.text.split("data: ")[-1])
        assert [each.json()["choices"][0]["text"] for each in others] == [expected] * 5
        wait_until(served.is_idle)


def run_in_process(toy, work):
    """`work` is given a function that posts a completion to the app."""
    app = App(load(toy)._loaded, "m", keys=(), is_local=True, origins=(), max_queue=200)
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")

    def complete(**body):
        return client.post("/v1/completions", json={"prompt": "a", "max_tokens": 3, **body})

    with contextlib.closing(app):
        return asyncio.run(asyncio.wait_for(work(complete), 100))


def test_schemas_that_compile_slowly_hold_up_no_other_request(toy, monkeypatch):
    is_over = threading.Event()
    monkeypatch.setattr(_grammar.Grammars, "compile", lambda *_: is_over.wait() and id)

    async def work(complete):
        slow = asyncio.gather(*(complete(response_format=as_format({})) for _ in range(40)))
        try:
            for _ in range(2):
                assert (await complete(logprobs=1)).status_code == 200
        finally:
            is_over.set()
        await slow

    run_in_process(toy, work)


def test_a_schema_with_slow_masks_fails_with_all_its_answers(toy, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(_grammar, "time", SimpleNamespace(thread_time=lambda: next(ticks)))
    body = {"n": 128, "response_format": {"type": "json_object"}}
    response = run_in_process(toy, lambda complete: complete(**body))
    assert response.status_code == 400 and "too slow" in response.text
    assert next(ticks) < 2 * 128


def test_echoes_are_limited_and_spelled_off_the_event_loop(toy, monkeypatch):
    threads, whole = [], Answer.whole
    monkeypatch.setattr(
        Answer, "whole", lambda *given: threads.append(threading.current_thread()) or whole(*given)
    )

    async def work(complete):
        huge = await complete(prompt=[5] * 800, n=128, echo=True, logprobs=20)
        assert huge.json()["error"]["param"] == "echo"
        assert (await complete(echo=True, max_tokens=0)).json()["choices"][0]["text"] == "a"

    run_in_process(toy, work)
    assert len(threads) == 1 and threads != [threading.current_thread()]


def test_scoring_an_echo_stops_when_its_client_leaves(toy, monkeypatch):
    scored, has_left = [], threading.Event()

    def score(model, prompts, *_):
        scored.extend(prompts)
        has_left.wait()
        return [([], [])] * len(prompts)

    async def work(complete):
        request = asyncio.ensure_future(complete(prompt=[[5] * 2000] * 32, echo=True, logprobs=1))
        while not scored:
            await asyncio.sleep(0.01)
        request.cancel()
        await asyncio.wait([request])
        has_left.set()
        assert (await complete()).status_code == 200

    monkeypatch.setattr(_core, "score_prompts", score)
    run_in_process(toy, work)
    assert len(scored) == 4


def test_a_long_chat_is_refused_before_it_is_escaped(toy, monkeypatch):
    monkeypatch.delattr(_chat_encoder, "_escaped")
    with pytest.raises(ApiError, match="context_length_exceeded"):
        JobMaker(load(toy)).of_chat(ChatBody(messages=user("<" * 5000)))


def test_sigterm_finishes_what_is_running(toy):
    with serve_toy(toy) as served, ThreadPoolExecutor(1) as pool:
        running = pool.submit(served.complete, **LONG)
        wait_until(lambda: served.metric("running"))
        served.process.send_signal(signal.SIGTERM)
        assert running.result().json()["usage"]["completion_tokens"] == 4000
        assert served.process.wait(100) == 0


def test_a_short_soak_loses_nothing(served):
    bench = Path(__file__).parents[2] / "bench"
    words = [
        sys.executable,
        "-m",
        "server.soak",
        served.url,
        "--requests",
        "600",
        "--clients",
        "32",
    ]
    subprocess.run([*words, "--processes", "1", "--most-growth", "1"], cwd=bench, check=True)


# A driver that is the simulator until a file appears, and then reports a fault as CUDA does.
FAULTY_DRIVER = """
#include <dlfcn.h>
#include <unistd.h>
#define UNLESS_BROKEN(name) extern "C" int name(void* a, void* b) { \\
  if (access(BROKEN, F_OK) == 0) return 700; \\
  return ((int (*)(void*, void*))dlsym(dlopen(SIMULATOR, RTLD_NOW), #name))(a, b); }
UNLESS_BROKEN(cuStreamSynchronize)
UNLESS_BROKEN(cuMemGetInfo_v2)
"""


def test_replicas_on_two_cards_and_then_a_fault(toy, tmp_path):
    broken, driver = tmp_path / "broken", tmp_path / "driver.so"
    names = [f'-DBROKEN="{broken}"', f'-DSIMULATOR="{SIMULATOR}"']
    words = ["c++", "-shared", "-fPIC", *names, "-o", driver, "-Wl,--no-as-needed", SIMULATOR]
    subprocess.run(
        [*words, f"-Wl,-rpath,{SIMULATOR.parent}", "-x", "c++", "-"],
        input=FAULTY_DRIVER,
        text=True,
        check=True,
    )
    environment = ON_SIMULATOR | {"TINYFUSE_DRIVER": str(driver), "TINYFUSE_SIMULATED_CARDS": "2"}
    flags = ["--weights", "random", "--devices", "0,1", "--dtype", "f32", "--tier", "plain"]
    flags += ["--max-batch", "1", "--max-context", "256"]
    body = {
        "max_tokens": 3,
        "temperature": 0,
        "logit_bias": {TOY_END: -100},
        "echo": True,
        "logprobs": 1,
    }
    expected = load(toy).generate("ab c", max_tokens=3, logit_bias={TOY_END: -100})
    with serve(toy, *flags, environment=environment) as served:
        assert served.metric("cache_pages") == 8 and served.metric("gpu_free_bytes") > 0
        with send(served, LONG | {"n": 100}):
            wait_until(lambda: served.metric('running{replica="0"}'))
            logprobs = served.complete(prompt="ab c", **body).json()["choices"][0]["logprobs"]
            assert logprobs["token_logprobs"][-3:] == pytest.approx(expected.logprobs, abs=1e-3)
            with send(served, LONG | {"n": 100}):
                wait_until(lambda: served.metric('running{replica="1"}'))
        wait_until(served.is_idle)
        broken.touch()
        assert served.complete(**body).status_code == 500
        with contextlib.suppress(httpx.TransportError):  # if it has closed its port already
            assert served.http.get("/health").status_code == 503
        assert served.process.wait(100) == 1
        assert "error: a GPU has failed" in served.log()
