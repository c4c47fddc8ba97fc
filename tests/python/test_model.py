"""tinyfuse.load, and calling what it gives."""

import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from models import GPT2_GRAPH, SMALL_GPT2, error_of, small_gpt2
from toy_tokenizer import load, write_checkpoint

import tinyfuse

ROOT = Path(__file__).parents[2]


@pytest.fixture
def graph(tmp_path):
    """y = 2 x, and rows of x."""

    def write(dtype="f32"):
        text = {
            "format": 1,
            "inputs": {
                "x": {"dtype": dtype, "shape": ["rows", 4]},
                "at": {"dtype": "i32", "shape": ["count"]},
            },
            "nodes": [
                {"out": "y", "op": "mul", "in": ["x", 2]},
                {"out": "picked", "op": "gather", "in": ["x", "at"]},
            ],
            "outputs": ["y", "picked"],
        }
        (tmp_path / "graph.json").write_text(json.dumps(text))
        return tmp_path / "graph.json"

    return write


class OnlyDlpack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


X = np.arange(24, dtype=np.float32).reshape(6, 4)


@pytest.mark.parametrize(
    "x", [X, X[::2], np.asfortranarray(X), X.astype(">f4"), X.tolist(), OnlyDlpack(X), X[:2]]
)
def test_host_tensors_give_arrays(x, device, graph):
    model = tinyfuse.load(graph(), device=device)
    outputs = model(x=x, at=np.array([1, -1]))
    wanted = np.from_dlpack(x) if isinstance(x, OnlyDlpack) else np.asarray(x)
    assert list(outputs) == ["y", "picked"]
    np.testing.assert_array_equal(outputs["y"], 2 * wanted)
    np.testing.assert_array_equal(outputs["picked"], wanted[[1, -1]])
    assert model.inputs == {"x": "f32[rows, 4]", "at": "i32[count]"}


def test_bfloat16(device, graph):
    model = tinyfuse.load(graph("bf16"), device=device)
    y = model({"x": X.astype(ml_dtypes.bfloat16), "at": [0]})["y"]
    assert y.dtype == ml_dtypes.bfloat16 and (y == 2 * X).all()
    x = torch.tensor(X, dtype=torch.bfloat16, device=device)
    assert torch.equal(model(x=x, at=torch.tensor([0], device=device))["y"], 2 * x)


def test_pytorch_tensors_stay_where_they_are(device, graph):
    model = tinyfuse.load(graph(), device=device)
    whole = torch.tensor(X, device=device)
    for x in whole, whole[1:], whole.T.contiguous().T, whole[:1].expand(3, 4):
        y = model(x=x, at=torch.tensor([0], device=device))["y"]
        assert y.device == x.device and torch.equal(y, 2 * x)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": X}, 'input "at" .* is missing'),
        ({"x": X, "at": [0], "z": X}, 'no input "z". It has: x, at'),
        ({"x": X.T, "at": [0]}, r'input "x" is f32\[4, 6\], but the graph takes f32\[rows, 4\]'),
        ({"x": X.astype(np.float64), "at": [0]}, 'input "x": the type float64 is not'),
        ({"x": "text", "at": [0]}, 'input "x": the type <U4 is not'),
        ({"x": [[1.0], []], "at": [0]}, 'input "x": it is not a tensor'),
        ({"x": X, "at": [2**32]}, 'input "at": it holds a number that does not fit in i32'),
        ({"x": X, "at": torch.tensor([2**40])}, 'input "at": it holds a number that does not fit'),
        ({"x": X, "at": [6]}, "out of range"),
        ({"x": torch.ones(2, 4, requires_grad=True), "at": [0]}, 'input "x": it needs a gradient'),
        ({"x": torch.ones(2, 4, device="meta"), "at": [0]}, 'input "x" is on meta'),
    ],
)
def test_bad_input_names_its_cause_and_harms_nothing(inputs, message, device, graph):
    model = tinyfuse.load(graph(), device=device)
    with pytest.raises(tinyfuse.Error, match=message):
        model(inputs)
    np.testing.assert_array_equal(model(x=X, at=[5])["picked"], X[5:])


def test_bad_options(graph):
    for options, message in [
        ({"dtype": "f8"}, "f8. is not one of f32, f16, bf16"),
        ({"max_batch": 0}, "^`max_batch`: "),
        ({"device": "cpu", "devices": [0]}, "`device` excludes `devices`"),
        ({"device": "tpu"}, "tpu. is not one of"),
    ]:
        with pytest.raises(tinyfuse.Error, match=message):
            tinyfuse.load(graph(), **options)
    with pytest.raises(tinyfuse.Error, match=r'set\["depth"\]: the graph has no such'):
        tinyfuse.load(graph(), set={"depth": 2})
    with pytest.raises(tinyfuse.Error, match="no such file"):
        tinyfuse.load("./absent.json")
    with pytest.raises(tinyfuse.Error, match="not a language model"):
        tinyfuse.load(graph()).generate("text")
    with pytest.raises(TypeError, match=r"inputs go by name.*x, at"):
        tinyfuse.load(graph())(X)


def test_a_language_model_takes_any_batch_unless_it_was_limited(device):
    ids = np.arange(15).reshape(3, 5)
    model = small_gpt2(device, dtype="f32")
    alone = model(ids=ids[2:])["logits"]
    assert error_of(model(ids=ids)["logits"][2:], alone) < 5e-5
    assert model(ids=ids.repeat(200, axis=0))["logits"].shape[0] == 600
    with pytest.raises(tinyfuse.Error, match="batch is 3, but it must be at most 2"):
        small_gpt2(device, max_batch=2)(ids=ids)


def test_the_context_is_the_models_own_unless_it_was_limited(tmp_path):
    folder = write_checkpoint(tmp_path, {})
    sizes = {"max_position_embeddings": 4100, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = load(folder, set=sizes)
    text = "x" * 4098
    score = model.score(text)
    reply = model.generate(text, max_tokens=3)
    [listed] = load(folder, set=sizes).generate([text], max_tokens=3)
    assert (reply.tokens, reply.stop_reason) == (listed.tokens, listed.stop_reason)
    assert len(reply.tokens) >= 2
    assert model.score(text).logprob == pytest.approx(score.logprob, rel=1e-5)
    assert load(folder, max_context=8).generate("xxxx").stop_reason == "context"


def test_an_interrupt_ends_scoring_and_leaves_the_model_usable(tmp_path):
    model = load(write_checkpoint(tmp_path, {}), max_context=512)
    before = model.score("ab ab")
    calls = []

    def interrupt_twice(*_):
        """Python's own check, after a call that is deaf, would get only one."""
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, 0.3)

    earlier = signal.signal(signal.SIGALRM, interrupt_twice)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            model.score("x " * 500_000)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
    assert model.score("ab ab") == before


def test_a_revision_chooses_among_the_cached_commits(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    snapshots = tmp_path / "models--owner--model" / "snapshots"
    snapshots.mkdir(parents=True)
    for digit in "12":
        write_checkpoint(snapshots / (digit * 40), {}, added=[f"<{digit}>"])
    for digit, lengths in ("1", [1, 3]), ("2", [3, 1]):
        model = load("owner/model", revision=digit * 40)
        assert [len(model.tokenize(text)) for text in ("<1>", "<2>")] == lengths


def test_generate_from_ids_follows_the_logits(device):
    model = small_gpt2(device, dtype="f32")
    completion = model.generate([3, 1, 4], max_tokens=5)
    logits = torch.tensor(model(ids=[[3, 1, 4, *completion.tokens]])["logits"][0, 2:-1])
    assert completion.tokens == logits.argmax(-1).tolist()
    assert completion.logprobs == pytest.approx(logits.log_softmax(-1).amax(-1).tolist(), abs=2e-3)
    assert completion.stop_reason == "length"
    draws = [model.generate([3], top_k=50, seed=seed).tokens for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({}, TypeError, "either a prompt or messages"),
        ({"prompt": [97]}, tinyfuse.Error, "97"),
        ({"prompt": [-1]}, tinyfuse.Error, "a token id is -1"),
        ({"prompt": [1, "b"]}, TypeError, "a token id must be an int, not str"),
        ({"prompt": [1] * 33}, tinyfuse.Error, "the context holds 32"),
        ({"prompt": [1], "top_p": 2}, tinyfuse.Error, "top_p"),
        ({"prompt": [1], "min_p": 2}, tinyfuse.Error, "min_p"),
        ({"prompt": [1], "max_tokens": 1.5}, TypeError, "max_tokens must be an int"),
        ({"prompt": "text"}, tinyfuse.Error, "takes only token ids"),
        ({"prompt": "\ud800"}, tinyfuse.Error, "surrogate"),
    ],
)
def test_bad_requests(arguments, kind, message):
    with pytest.raises(kind, match=message):
        small_gpt2("cpu").generate(**arguments)


def test_threads_get_what_they_would_alone(device):
    model = small_gpt2(device, dtype="f32")

    def work(seed):
        completion = model.generate([seed], temperature=1, seed=seed, max_tokens=20)
        return completion.tokens, model(ids=[completion.tokens])["logits"].tobytes()

    alone = [work(seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(12))) == alone


def test_python_exits_cleanly_while_daemon_threads_use_a_model():
    script = f"""
import threading, tinyfuse
model = tinyfuse.load({str(GPT2_GRAPH)!r}, weights="random", set={SMALL_GPT2}, device="cpu")
started = threading.Barrier(4)
def repeat(call, given):
    started.wait()
    while True:
        call(given)
for work in (model.generate, [1]), (model.generate, [[1]] * 999), (model.score, [[1, 2]] * 999):
    threading.Thread(target=repeat, args=work, daemon=True).start()
started.wait()
model.generate([[1]] * 20)
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ended.returncode == 0
    assert "Traceback" not in ended.stderr


def test_python_runs_during_a_call():
    """With so long a switch interval, the other thread runs only if this one lets go of the GIL."""
    model = small_gpt2("cpu")
    may_run, ran = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: may_run.wait() and ran.set())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        may_run.set()
        assert any(model.generate([1], seed=0) and ran.is_set() for _ in range(1000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_explain_and_source():
    model = tinyfuse.load(ROOT / "examples" / "attention.json", device="cpu")
    report = json.loads(model.explain(dims={"batch": 2}, format="json"))
    assert [kernel["kind"] for kernel in report["kernels"]] == ["attention"]
    assert "attention" in model.explain() and "<html" in model.explain(format="html")
    assert "__global__" in model.source() and "__global__" not in model.source("lowered")
    with pytest.raises(tinyfuse.Error, match="is not one of lowered"):
        model.source("sass")


def test_gpu_tensors_are_read_in_place_on_the_current_stream(gpu, graph):
    model = tinyfuse.load(graph())
    x, at = torch.zeros(1 << 20, 4, device=gpu), torch.zeros(1, dtype=torch.int32, device=gpu)
    model(x=x, at=at)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # so that work on any other stream would read zeros
        x.fill_(3)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        y = model(x=x, at=at)["y"]
        assert torch.cuda.max_memory_allocated() - before < 1.5 * x.nbytes
        assert (y == 6).all()
        with pytest.raises(tinyfuse.Error, match="out of range"):
            model(x=x[:2], at=at + 2)
    with pytest.raises(tinyfuse.Error, match="must lie in one place"):
        model(x=x, at=[0])
    with pytest.raises(tinyfuse.Error, match="is on cuda:0, but the model is on cpu"):
        tinyfuse.load(graph(), device="cpu")(x=x, at=at)


def test_a_call_can_be_captured_in_a_cuda_graph(gpu, graph):
    model = tinyfuse.load(graph())
    x, at = torch.ones(3, 4, device=gpu), torch.zeros(1, dtype=torch.int32, device=gpu)
    with torch.cuda.graph(recording := torch.cuda.CUDAGraph()):
        y = model(x=x, at=at)["y"]
    x.fill_(4)
    recording.replay()
    assert (y == 8).all()


def test_any_dlpack_tensor_on_a_gpu(gpu, graph):
    model = tinyfuse.load(graph())
    x, at = torch.tensor(X, device=gpu), OnlyDlpack(torch.zeros(1, dtype=torch.int32, device=gpu))
    assert torch.equal(torch.from_dlpack(model(x=OnlyDlpack(x), at=at)["y"]), 2 * x)
    with pytest.raises(tinyfuse.Error, match='input "x": it is not contiguous'):
        model(x=OnlyDlpack(x[::2]), at=at)


@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_other_libraries_get_their_own_arrays(library, gpu, graph, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module = pytest.importorskip(library)
    x = module.asarray(X)
    y = tinyfuse.load(graph())(x=x, at=module.zeros(1, np.int32))["y"]
    assert type(y) is type(x) and (y == 2 * x).all()


def test_an_integer_that_does_not_fit_is_an_error_or_else_nan(tmp_path, gpu):
    graph = {
        "format": 1,
        "inputs": {"x": {"dtype": "i32", "shape": [2]}},
        "nodes": [{"out": "y", "op": "cast", "in": ["x"], "dtype": "f32"}],
        "outputs": ["y"],
    }
    (tmp_path / "cast.json").write_text(json.dumps(graph))
    model, x = tinyfuse.load(tmp_path / "cast.json"), torch.tensor([1, 2], device=gpu)
    assert model(x=x)["y"].tolist() == [1, 2]
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        y = model(x=x)["y"]
    x[1] = 2**32
    with pytest.raises(tinyfuse.Error, match="does not fit in i32"):
        model(x=x)
    captured.replay()
    assert y.isnan().all()
