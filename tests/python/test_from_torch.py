"""from_torch, and the folders that it writes."""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from models import FAMILIES, LAYERS, PlainGpt, error_of, make_inputs, make_transformer
from safetensors.numpy import load_file, save_file
from torch import nn

import tinyfuse

SIMULATOR = Path(__file__).parents[2] / "build" / "tests" / "libtinyfuse_simulator.so"


class Calls(nn.Module):
    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, x):
        return self.function(self, x)


@pytest.fixture(scope="module")
def gpt(tmp_path_factory):
    torch.manual_seed(0)
    module = PlainGpt()
    folder = tinyfuse.from_torch(
        module, torch.zeros(1, 8, dtype=torch.long), tmp_path_factory.mktemp("gpt")
    )
    assert module.training
    return module.eval(), folder


def check_greedy(module, prompt, tokens, near_tie):
    with torch.no_grad():
        logits = module(torch.tensor([prompt + tokens]))[0, len(prompt) - 1 : -1]
    assert len(tokens) == 12
    assert (logits.amax(-1) - logits[range(12), tokens] <= near_tie).all()


def test_a_plain_gpt_gets_a_cache_and_the_persistent_kernel(gpt, device, kernels_of):
    module, folder = gpt
    model = tinyfuse.load(folder, device=device, dtype="f32")
    assert model.outputs == {"logits": "f32[batch, tokens, 211]"}
    assert not any("mask" in name for name in load_file(folder / "model.safetensors"))
    ids = torch.randint(211, (3, 96))
    assert error_of(model(ids=ids)["logits"], module(ids).detach()) < 5e-5
    check_greedy(module, [5, 6, 7], model.generate([5, 6, 7], max_tokens=12).tokens, 4e-3)
    assert [kernel["kind"] for kernel in kernels_of(folder, "decode")] == ["persistent"]
    with pytest.raises(tinyfuse.Error, match="at most 96"):
        model(ids=np.zeros((1, 97), int))


def test_it_generates_in_the_persistent_kernel(gpt):
    """On the simulator, unless there is an H100."""
    has_h100 = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    simulated = dict.fromkeys(["TINYFUSE_DRIVER", "TINYFUSE_NVRTC"], str(SIMULATOR))
    script = """import sys, tinyfuse
model = tinyfuse.load(sys.argv[1], device="cuda", schedule="persistent")
print(model.generate([5, 6, 7], max_tokens=12).tokens)"""
    environment = os.environ | ({} if has_h100 else simulated)
    printed = subprocess.check_output([sys.executable, "-c", script, gpt[1]], env=environment)
    check_greedy(gpt[0], [5, 6, 7], json.loads(printed), 2e-2)


def test_the_commands_take_the_folder(gpt, tmp_path):
    module, folder = gpt

    def run(*words):
        return subprocess.check_output([sys.executable, "-m", "tinyfuse", *words], text=True)

    save_file({"ids": np.array([[1, 2, 3]])}, tmp_path / "in.safetensors")
    files = ["--input", tmp_path / "in.safetensors", "--output", tmp_path / "out.safetensors"]
    run("run", folder, "--device", "cpu", *files)
    logits = load_file(tmp_path / "out.safetensors")["logits"]
    assert error_of(logits, module(torch.tensor([[1, 2, 3]])).detach()) < 5e-5
    assert "__global__" in run("dump", folder)
    run("export", folder, "-o", tmp_path / "project")
    assert (tmp_path / "project" / "CMakeLists.txt").exists()


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_models(family, tmp_path, kernels_of):
    module = make_transformer(family, "eager" if family in ("gpt2", "vit") else "sdpa")
    more = {"use_cache": False} if family in ("gpt2", "llama") else {}
    tinyfuse.from_torch(module, make_inputs(family, 1, 8, padded=True) | more, tmp_path)
    model = tinyfuse.load(tmp_path, device="cpu")
    for batch, tokens in (3, 20), (1, 5):
        inputs = make_inputs(family, batch, tokens, padded=True)
        with torch.no_grad():
            wanted = module(**inputs, **more)
        found = model(inputs)
        assert list(found) == list(wanted)
        assert all(kind.partition("[")[2].startswith("batch,") for kind in model.inputs.values())
        assert all(error_of(found[name], wanted[name]) < 5e-5 for name in wanted)
    assert [kernel["kind"] for kernel in kernels_of(tmp_path)].count("attention") == LAYERS


ONES = torch.ones(20, 30)
MASKS = {
    "triangle": (ONES.tril(), True),
    "above, as bool": (ONES.triu(1).bool(), True),
    "additive band": (ONES.tril(2).triu(-5).log().expand(2, 20, 30), True),
    "outside a band": ((1 - ONES.tril().triu(-3)).long(), True),
    "with a hole": (
        ONES.tril().index_put((torch.tensor(9), torch.tensor(4)), torch.tensor(0.0)),
        False,
    ),
    "two bands": (ONES.tril().triu(-1) + ONES.triu(5).tril(6), False),
    "three values": (ONES.tril() + ONES.tril(3), False),
    "one for each head": (torch.stack([ONES.tril(), ONES.tril(1)]), False),
}


@pytest.mark.parametrize(("mask", "is_band"), MASKS.values(), ids=MASKS)
def test_only_a_true_band_becomes_a_comparison(mask, is_band, tmp_path):
    module = Calls(lambda self, x: self.mask + x, mask=mask)
    tinyfuse.from_torch(module, torch.ones(()), tmp_path)
    assert bool(load_file(tmp_path / "model.safetensors")) != is_band
    assert torch.equal(tinyfuse.load(tmp_path)(x=torch.ones(()))["output"], mask + 1.0)


def test_a_size_that_takes_another_branch_is_refused(tmp_path):
    module = Calls(lambda self, x: x + 1 if x.shape[0] % 3 == 0 else x - 1)
    model = tinyfuse.load(tinyfuse.from_torch(module, torch.ones(6, 2), tmp_path))
    assert (model(x=torch.ones(9, 2))["output"] == 2).all()
    with pytest.raises(tinyfuse.Error, match="traced"):
        model(x=torch.ones(7, 2))


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: x.squeeze(0).softmax(0),
        lambda self, x: x + 1 if x.shape[0] == 1 else x - 1,
        lambda self, x: x + torch.ones(2, 4),
    ],
)
def test_a_batch_of_one_that_matters_stays_one(function, tmp_path):
    x = torch.randn(1, 4)
    model = tinyfuse.load(tinyfuse.from_torch(Calls(function), x, tmp_path))
    torch.testing.assert_close(model(x=x)["output"], function(None, x))


BRANCHES = {
    "on the batch": (lambda self, x: x * (2 if x.shape[0] == 1 else 3), {(1, 1), (1, 5)}),
    "on the tokens": (lambda self, x: x * (2 if x.shape[1] > 1 else 3), {(1, 1), (5, 1)}),
    "on both": (lambda self, x: x * (2 if x.shape[:2] == (1, 1) else 3), {(1, 1)}),
    "harmless": (lambda self, x: x.softmax(1) if x.shape[1] > 1 else torch.ones_like(x), set()),
}


@pytest.mark.parametrize(("function", "refused"), BRANCHES.values(), ids=BRANCHES)
def test_a_branch_on_a_size_of_one_is_right_or_refused(function, refused, tmp_path):
    model = tinyfuse.load(tinyfuse.from_torch(Calls(function), torch.zeros(3, 4, 2), tmp_path))
    for shape in (1, 1), (1, 5), (5, 1), (2, 2):
        x = torch.randn(*shape, 2)
        if shape in refused:
            with pytest.raises(tinyfuse.Error, match=r"another branch where .* is 1"):
                model(x=x)
        else:
            torch.testing.assert_close(model(x=x)["output"], function(None, x))


def test_a_language_model_that_treats_one_token_apart(tmp_path):
    class Apart(PlainGpt):
        def forward(self, ids):
            return super().forward(ids) * (-1 if ids.shape[1] == 1 else 1)

    module = Apart(width=32).eval()
    tinyfuse.from_torch(module, torch.zeros(2, 4, dtype=torch.long), tmp_path)
    model = tinyfuse.load(tmp_path, device="cpu")
    with pytest.raises(tinyfuse.Error, match="tokens is 1"):
        model.generate([5], max_tokens=1)


def test_batch_norm_and_eye(tmp_path):
    norm, x = nn.BatchNorm1d(3).eval(), torch.randn(4, 3)
    norm.running_mean += 1
    module = nn.Sequential(norm, Calls(lambda self, x: x @ (torch.eye(3) + 1)))
    found = tinyfuse.load(tinyfuse.from_torch(module, x, tmp_path))(input=x)["output"]
    torch.testing.assert_close(found.cpu(), module(x).detach())


def test_a_class_out_of_range_is_an_error(tmp_path):
    module = Calls(lambda self, x: nn.functional.one_hot(x, 3))
    tinyfuse.from_torch(module, torch.tensor([0, 1]), tmp_path)
    model = tinyfuse.load(tmp_path, device="cpu")
    assert model(x=torch.tensor([2]))["output"].tolist() == [[0, 0, 1]]
    for index in -1, 3:
        with pytest.raises(tinyfuse.Error, match="out of range"):
            model(x=torch.tensor([index]))


def test_generation_ends_where_the_models_own_does(tmp_path):
    module, ids = make_transformer("gpt2", "eager"), torch.tensor([[5, 6]])
    module.generation_config.eos_token_id = [100, module(ids).logits[0, -1].argmax().item()]
    tinyfuse.from_torch(module, {"input_ids": ids, "use_cache": False}, tmp_path)
    completion = tinyfuse.load(tmp_path, device="cpu").generate([5, 6], max_tokens=12)
    assert len(completion.tokens) <= 1


def test_a_saved_generation_config_is_kept(tmp_path):
    module, file = nn.Sequential(nn.ReLU()), tmp_path / "generation_config.json"
    module[0].config = transformers.GPT2Config(bos_token_id=1, eos_token_id=2)
    for _ in range(2):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "tinyfuse keeps")
            tinyfuse.from_torch(module, torch.ones(3), tmp_path)
        assert json.loads(file.read_text()) == {"bos_token_id": 1, "eos_token_id": 2}
    file.write_text('{"eos_token_id": 7}')
    with pytest.warns(UserWarning, match='generation_config.json.*"eos_token_id": 2'):
        tinyfuse.from_torch(module, torch.ones(3), tmp_path)
    assert file.read_text() == '{"eos_token_id": 7}'


def test_a_size_that_an_op_treats_apart_is_refused(tmp_path):
    module = Calls(lambda self, x: x[1:].squeeze(0).softmax(0))
    model = tinyfuse.load(tinyfuse.from_torch(module, torch.ones(5, 4), tmp_path))
    with pytest.raises(tinyfuse.Error, match="batch"):
        model(x=torch.ones(2, 4))


@pytest.mark.parametrize(("family", "attention"), [("gpt2", "eager"), ("llama", "sdpa")])
def test_a_transformers_decoder_gets_a_cache(family, attention, tmp_path, kernels_of):
    module, inputs = make_transformer(family, attention), make_inputs(family, 1, 8)
    with pytest.raises(tinyfuse.Error, match='Give it "use_cache": False'):
        tinyfuse.from_torch(module, inputs, tmp_path)
    tinyfuse.from_torch(module, inputs | {"use_cache": False}, tmp_path)
    assert kernels_of(tmp_path, "decode")
    tokens = tinyfuse.load(tmp_path, device="cpu").generate([5, 6], max_tokens=12).tokens
    check_greedy(lambda ids: module(ids).logits, [5, 6], tokens, 4e-3)


def test_names_of_outputs_and_tied_weights(tmp_path):
    module = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    module[1].weight = module[0].weight
    tinyfuse.from_torch(module, torch.ones(2, 4), tmp_path, output_names=["y"])
    assert len(load_file(tmp_path / "model.safetensors")) == 1
    assert list(tinyfuse.load(tmp_path).outputs) == ["y"]
    tinyfuse.from_torch(Calls(lambda self, x: (x + 1, None, {"a": x})), torch.ones(2), tmp_path)
    assert list(tinyfuse.load(tmp_path).outputs) == ["output_0", "output_2_a"]


def test_unsupported_ops_are_listed_at_once(tmp_path):
    module = Calls(lambda self, x: torch.lgamma(x.sort().values + 1).atan() * 2)
    with pytest.raises(tinyfuse.Error, match=r"(?s)aten\.sort.*aten\.lgamma.*aten\.atan"):
        tinyfuse.from_torch(module, torch.ones(3), tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(tinyfuse.Error, match="changes count as it runs"):
        tinyfuse.from_torch(
            Calls(lambda self, x: self.count.add_(1) + x, count=torch.ones(1)),
            torch.ones(3),
            tmp_path,
        )


def test_a_checkpoint_is_not_replaced(tmp_path):
    (tmp_path / "model.safetensors").write_text("the only copy")
    for folder in (tmp_path, tmp_path / "absent" / ".."):
        with pytest.raises(tinyfuse.Error, match="would be lost"):
            tinyfuse.from_torch(nn.ReLU(), torch.ones(3), folder)
    assert (tmp_path / "model.safetensors").read_text() == "the only copy"
