"""Unmodified transformers models, through torch.compile."""

import copy

import pytest
import torch
import transformers
from models import FAMILIES, LAYERS, error_of, make_inputs, make_transformer, randomize

from tinyfuse._torch.program import Program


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


def checks_a_mask(kernels):
    """A call would wait for the last layer's check, and each score would pay for one."""
    return any("checks all the positions" in str(kernel["notes"]) for kernel in kernels)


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
    graphs = [kernels_of(folder) for folder in folders]
    assert [attentions_in(kernels) for kernels in graphs] == [LAYERS, LAYERS]
    assert not checks_a_mask(graphs[1])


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
def test_generate_with_its_growing_cache(device, tmp_path, kernels_of):
    model = make_transformer("llama", "sdpa").to(device)
    inputs = make_inputs("llama", 2, 5, device, padded=True)
    wanted = model.generate(**inputs, max_new_tokens=6, do_sample=False)
    model.forward = compiled(model.forward, tmp_path)
    assert torch.equal(model.generate(**inputs, max_new_tokens=6, do_sample=False), wanted)
    # The prompt, the first step, and then every step, whatever the length of its cache.
    *_, step = graphs = [kernels_of(folder) for folder in sorted(tmp_path.iterdir())]
    assert [attentions_in(kernels) for kernels in graphs] == [LAYERS] * 3
    attentions = [kernel for kernel in step if kernel["kind"] == "attention"]
    assert len({kernel["kernel"] for kernel in attentions}) == 1
    assert not checks_a_mask(step)


@torch.no_grad()
def test_generate_with_a_static_cache_writes_it_in_place(device, tmp_path, kernels_of, monkeypatch):
    model = make_transformer("llama", "sdpa").to(device)
    inputs = make_inputs("llama", 2, 5, device)
    options = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": "static"}
    wanted = model.generate(**inputs, **options, disable_compile=True)
    run, overwritten = Program.__call__, []

    def counted(program, tensors):
        given = {each.data_ptr() for each in tensors}
        outputs = run(program, tensors)
        overwritten.append(sum(each.data_ptr() in given for each in outputs))
        return outputs

    monkeypatch.setattr(Program, "__call__", counted)
    model.forward = compiled(model.forward, tmp_path)
    assert torch.equal(model.generate(**inputs, **options, disable_compile=True), wanted)
    assert overwritten[1:] == [2 * LAYERS] * 5
    step = kernels_of(max(tmp_path.iterdir()))
    assert attentions_in(step) == LAYERS
    assert sum(kernel["kind"] == "copy" for kernel in step) == 2 * LAYERS


@torch.no_grad()
def test_resnet_compiles_whole(device, tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    model = randomize(transformers.ResNetModel(config)).to(device)
    pixels = torch.randn(2, 3, 34, 30, device=device)
    found, wanted = compiled(model, tmp_path)(pixels), model(pixels)
    assert error_of(found.last_hidden_state, wanted.last_hidden_state) < 5e-5
    assert error_of(found.pooler_output, wanted.pooler_output) < 5e-5
