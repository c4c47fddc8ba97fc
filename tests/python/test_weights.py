"""A model keeps what it loaded, and refuses what transformers would compute otherwise."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from toy_tokenizer import SMALL_LLAMA, write_checkpoint

import tinyfuse

IDS = np.array([[3, 1, 4]])


def save_llama(folder, kind=transformers.LlamaForCausalLM, **config):
    write_checkpoint(folder, {})
    kind(transformers.LlamaConfig(vocab_size=320, **SMALL_LLAMA, **config)).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("change", ["removed", "overwritten"])
def test_a_loaded_model_keeps_its_weights_and_tokenizer(tmp_path, device, change):
    folder = save_llama(tmp_path / "model")
    other = save_llama(tmp_path / "other")
    model = tinyfuse.load(folder, device=device, dtype="f32")
    wanted, tokens = model(ids=IDS)["logits"], model.tokenize("ab a")
    if change == "removed":
        shutil.rmtree(folder)
    else:
        shutil.copyfile(other / "model.safetensors", folder / "model.safetensors")
        (folder / "tokenizer.json").write_text("")
    np.testing.assert_array_equal(model(ids=IDS)["logits"], wanted)
    np.testing.assert_allclose(model(ids=IDS.repeat(2, axis=0))["logits"][1:], wanted, atol=1e-5)
    assert model.tokenize("ab a") == tokens
    assert len(model.generate(["ab a"] * 20, max_tokens=1)) == 20


def test_a_classifier_is_never_taken_for_a_language_model(tmp_path):
    kind = transformers.LlamaForSequenceClassification
    folder = save_llama(tmp_path, kind, tie_word_embeddings=True)
    with pytest.raises(tinyfuse.Error, match="not a language model"):
        tinyfuse.load(folder, device="cpu").generate("a")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": None}))
    with pytest.raises(tinyfuse.Error, match=r"score\.weight"):
        tinyfuse.load(folder, device="cpu")


def test_an_imported_mask_may_hold_minus_infinity(tmp_path):
    class Masked(torch.nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("mask", torch.tensor([0, -torch.inf, 1, -torch.inf]))

        def forward(self, x):
            return super().forward((super().forward(x) + self.mask).softmax(-1))

    module, x = Masked().eval(), torch.randn(2, 4)
    model = tinyfuse.load(tinyfuse.from_torch(module, (x,), tmp_path / "masked"), device="cpu")
    [found] = model(x=x).values()
    torch.testing.assert_close(found, module(x))
