"""tinyfuse.ray, on a local Ray with CPU workers."""

import json
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pyarrow.parquet
import pytest
from models import GPT2_GRAPH, SMALL_GPT2, small_gpt2
from serving import user, write_toy
from toy_tokenizer import load

import tinyfuse

OPTIONS = {"weights": "random", "set": SMALL_GPT2, "device": "cpu"}
PROMPTS = [[(3 * row + at) % 97 for at in range(1 + row * 7 % 20)] for row in range(96)]

# The first actor to start its second block is killed before it hands that back.
JOB = """
import json, os, signal, sys
from pathlib import Path
import ray, tinyfuse.ray

folder, graph, (options, rows) = Path(sys.argv[1]), sys.argv[2], json.load(sys.stdin)

class Mortal(tinyfuse.ray.Generate):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.blocks = 0
        with open(folder / "loads", "a") as loads:
            print(os.getpid(), file=loads)

    def __call__(self, rows):
        results = super().__call__(rows)
        self.blocks += 1
        if self.blocks == 2:
            try:
                (folder / "killed").symlink_to(str(os.getpid()))
            except FileExistsError:
                return results
            os.kill(os.getpid(), signal.SIGKILL)
        return results

ray.init("local", num_cpus=3, num_gpus=0, include_dashboard=False, object_store_memory=200 << 20)
ray.data.from_items(rows, override_num_blocks=12).map_batches(
    Mortal,
    fn_constructor_args=[graph],
    fn_constructor_kwargs=options,
    batch_size=8,
    batch_format="pyarrow",
    num_cpus=1,
    compute=ray.data.ActorPoolStrategy(size=2),
).write_parquet(folder / "results")
"""

# One of two replicas is killed. The other answers meanwhile, and Ray starts a third.
SERVICE = """
import json, os, signal, sys, time
from pathlib import Path
import openai, ray, tinyfuse.ray
from ray import serve

folder, (port, messages) = Path(sys.argv[1]), json.load(sys.stdin)

class Mortal(tinyfuse.ray.Server):
    async def __call__(self, request):
        with open(folder / "calls", "a") as calls:
            print(os.getpid(), file=calls)
        return await super().__call__(request)

ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=200 << 20)
serve.start(http_options={"host": "127.0.0.1", "port": port})
deployment = serve.deployment(Mortal, num_replicas=2, health_check_period_s=1)
serve.run(deployment.bind(sys.argv[2], name="m", api_keys=["key"], weights="random", device="cpu"))
client = openai.OpenAI(
    base_url=f"http://127.0.0.1:{port}/v1",
    api_key="key",
    http_client=openai.DefaultHttpxClient(trust_env=False),
)
texts = []

def ask_until_served_by(count):
    body = {"model": "m", "messages": messages, "max_tokens": 9, "temperature": 0}
    while True:
        texts.append(client.chat.completions.create(**body).choices[0].message.content)
        chunks = client.chat.completions.create(**body, stream=True)
        texts.append("".join(chunk.choices[0].delta.content or "" for chunk in chunks))
        if len(replicas := set((folder / "calls").read_text().split())) >= count:
            return replicas
        time.sleep(0.1)

os.kill(int(min(ask_until_served_by(2))), signal.SIGKILL)
ask_until_served_by(3)
try:
    client.with_options(api_key="other").models.list()
except openai.AuthenticationError:
    (folder / "texts").write_text(json.dumps(texts))
"""


def run_on_ray(folder, script, model, given):
    # Ray asks cloud metadata servers where it is unless it finds this file, reports its use, and
    # listens on every address. None of that belongs in a test.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    alone = {
        "HOME": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    command = [sys.executable, "-c", script, folder, model]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, env=os.environ | alone, start_new_session=True
    ) as job:
        try:
            job.communicate(json.dumps(given).encode(), timeout=600)
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGKILL)
    assert job.returncode == 0


def run_job(folder, options, rows):
    run_on_ray(folder, JOB, GPT2_GRAPH, [options, rows])
    return pyarrow.parquet.read_table(folder / "results").sort_by("index").to_pylist()


def test_a_killed_worker_loses_and_repeats_nothing(tmp_path):
    rows = [
        {"index": at, "prompt": prompt, "max_tokens": at % 7 or None, "note": f"row {at}"}
        for at, prompt in enumerate(PROMPTS)
    ]
    settings = {"temperature": 1, "seed": 3, "max_tokens": 9}
    bad = {"index": len(rows), "prompt": [1] * 40, "max_tokens": 1, "note": "too long"}
    *results, refused = run_job(tmp_path, OPTIONS | settings, [bad, *reversed(rows)])

    own = [{"prompt": row["prompt"], "max_tokens": row["max_tokens"]} for row in rows]
    expected = small_gpt2("cpu").generate(own, **settings)
    assert [row["note"] for row in results] == [row["note"] for row in rows]
    assert [row["tokens"] for row in results] == [each.tokens for each in expected]
    assert {row["error"] for row in results} == {None}
    assert "the context holds 32" in refused["error"] and refused["text"] is None
    loads = (tmp_path / "loads").read_text().split()
    assert os.readlink(tmp_path / "killed") in loads
    assert len(loads) == len(set(loads)) <= 3


def test_the_server_outlives_a_killed_replica(tmp_path):
    toy = write_toy(tmp_path / "toy")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    run_on_ray(tmp_path, SERVICE, toy, [port, user("a")])
    expected = load(toy).generate(messages=user("a"), max_tokens=9).message["content"]
    assert set(json.loads((tmp_path / "texts").read_text())) == {expected}


def test_bad_rows_and_columns():
    stage = tinyfuse.ray.Generate(GPT2_GRAPH, **OPTIONS, max_tokens=2)
    rows = {"prompt": np.array([[1], None, [2]], object), "top_p": np.array([np.nan, 1, 7])}
    errors = stage(rows)["error"].to_pylist()
    assert errors[0] is None and "no prompt" in errors[1] and "top_p is 7" in errors[2]
    with pytest.raises(tinyfuse.Error, match="no column 'prompt', but only question"):
        stage({"question": [[1]]})
    with pytest.raises(tinyfuse.Error, match="would replace the column 'text'"):
        stage({"prompt": [[1]], "text": ["mine"]})
    with pytest.raises(tinyfuse.Error, match="temperature is -1"):
        tinyfuse.ray.Generate(GPT2_GRAPH, **OPTIONS, temperature=-1)
    with pytest.raises(tinyfuse.Error, match="needs a column 'index'"):
        tinyfuse.ray.Generate(GPT2_GRAPH, **OPTIONS, seed=1, top_k=5)({"prompt": [[1]]})
    with pytest.raises(TypeError, match="'max_new_tokens' is no keyword"):
        tinyfuse.ray.Generate(GPT2_GRAPH, **OPTIONS, max_new_tokens=1)


def test_columns_with_gaps_are_kept():
    stage = tinyfuse.ray.Generate(GPT2_GRAPH, **OPTIONS, max_tokens=5, temperature=1)
    large = 2**53 + 1
    table = pyarrow.table({"prompt": [[1], [1]], "seed": [large, None], "stop": ["", None]})
    results = stage(table)
    assert results.select(table.column_names) == table
    expected = small_gpt2("cpu").generate([1], max_tokens=5, temperature=1, seed=large)
    assert results["tokens"][0].as_py() == expected.tokens
    assert results["error"].to_pylist() == [None, None]

    arrays = {
        "prompt": np.array([[1], [1]]),
        "seed": np.array([large, np.nan]),
        "note": np.array(["a", np.nan], object),
    }
    results = stage(arrays)
    assert list(results["note"]) == ["a", None]
    assert results["error"].to_pylist() == ["seed must be an int, not float", None]


def test_nan_logits_are_an_error_of_their_own_row(tmp_path):
    """The logits after the token 0 are NaN."""
    nodes = [
        {"out": "column", "op": "reshape", "in": ["ids"], "shape": ["batch", "tokens", 1]},
        {"out": "real", "op": "cast", "in": ["column"], "dtype": "f32"},
        {"out": "less", "op": "sub", "in": ["real", 1]},
        {"out": "root", "op": "sqrt", "in": ["less"]},
        {"out": "count", "op": "iota", "size": 4},
        {"out": "rising", "op": "cast", "in": ["count"], "dtype": "f32"},
        {"out": "logits", "op": "mul", "in": ["root", "rising"]},
    ]
    inputs = {"ids": {"dtype": "i32", "shape": ["batch", "tokens"]}}
    graph = tmp_path / "graph.json"
    graph.write_text(
        json.dumps({"format": 1, "inputs": inputs, "nodes": nodes, "outputs": ["logits"]})
    )
    stage = tinyfuse.ray.Generate(graph, device="cpu", max_tokens=2)
    results = stage(pyarrow.table({"prompt": [[2], [0], [3]]})).to_pydict()
    assert results["tokens"] == [[3, 3], None, [3, 3]]
    assert results["error"][::2] == [None, None] and "NaN" in results["error"][1]
    model = tinyfuse.load(graph, device="cpu")
    with pytest.raises(tinyfuse.Error, match=r"prompt 1: .*NaN"):
        model.generate([[2], [0]])
    with pytest.raises(tinyfuse.Error, match="NaN"):
        model.generate([0])
