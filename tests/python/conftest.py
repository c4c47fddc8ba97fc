"""Tests that take `device` run on the CPU, and again on a GPU where there is one."""

import json

import pytest
import torch

import tinyfuse


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return request.param


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return "cuda"


@pytest.fixture(autouse=True)
def fresh_torch():
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    yield
    torch.compiler.reset()


@pytest.fixture
def kernels_of():
    """The launches that an H100 would make for a folder. A near match of attention fails."""

    def find(folder, program=None, **dims):
        model = tinyfuse.load(folder, device="cpu")
        report = json.loads(model.explain(dims=dims, program=program, format="json"))
        assert not [note for note in report["notes"] if "attention" in note]
        return report["kernels"]

    return find
