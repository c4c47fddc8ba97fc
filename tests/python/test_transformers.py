"""Unmodified transformers models, through torch.compile."""

import copy

import pytest
import torch
from models import FAMILIES, LAYERS, error_of, make_inputs, make_transformer


def compiled(model, folder, **options):
    return torch.compile(
        model,
        backend="tinyfuse",
        fullgraph=True,
        options={"strict": True, "save": folder},
        **options,
    )


def attentions_in(kernels):
    return sum(kernel["kind"] == "attention" for kernel in kernels)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_whole_model_compiles_for_any_size(family, attention, device, tmp_path, kernels_of):
    model = make_transformer(family, attention).to(device)
    fast = compiled(model, tmp_path)
    # The second call makes the sizes symbols, and the third must reuse its graph.
    for batch, tokens in (1, 16), (2, 9), (3, 21):
        inputs = make_inputs(family, batch, tokens, device, padded=True)
        assert error_of(fast(**inputs)[0], model(**inputs)[0]) < 5e-5
    folders = sorted(tmp_path.iterdir())
    assert [attentions_in(kernels_of(folder)) for folder in folders] == [LAYERS, LAYERS]


@pytest.mark.parametrize(("attention", "dtype"), [("eager", torch.half), ("sdpa", torch.bfloat16)])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_16_bits_are_as_exact_as_pytorchs(family, attention, dtype, device, tmp_path, kernels_of):
    model = make_transformer(family, attention).to(device)
    narrow = copy.deepcopy(model).to(dtype)
    inputs = make_inputs(family, 32, 24, device)
    wanted = model(**inputs)[0]
    found = compiled(narrow, tmp_path)(**inputs)[0]
    assert found.dtype == dtype
    assert error_of(found, wanted) < 1.5 * error_of(narrow(**inputs)[0], wanted)
    assert attentions_in(kernels_of(tmp_path / "0")) == LAYERS


@torch.no_grad()
def test_generate_with_its_growing_cache(device, tmp_path):
    model = make_transformer("llama", "sdpa").to(device)
    inputs = make_inputs("llama", 1, 5, device)
    wanted = model.generate(**inputs, max_new_tokens=6, do_sample=False)
    model.forward = compiled(model.forward, tmp_path)
    assert torch.equal(model.generate(**inputs, max_new_tokens=6, do_sample=False), wanted)
