"""Each family of decoders loads what transformers saves, and generates and scores as that does.

tests/models has many more configs, without their files.
"""

import runpy
from pathlib import Path

import pytest
import torch
import transformers
from models import check_language_model, save_endless

import tinyfuse

RECORD = runpy.run_path(str(Path(__file__).parents[1] / "models/record.py"))


NAMES = [
    "gemma3",
    "gemma3 with images",
    "gpt_neox",
    "granite",
    "mistral",
    "mistral with layer_types",
    "olmo2",
    "phi3 with longrope",
    "smollm3 with windows",
    "yarn",
]


@pytest.mark.parametrize("name", NAMES)
def test_a_saved_model(name, device, tmp_path):
    reference = RECORD["build"](transformers.AutoModelForCausalLM, RECORD["CONFIGS"][name])
    save_endless(reference, tmp_path)
    check_language_model(tinyfuse.load(tmp_path, device=device, dtype="f32"), reference)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("dtype", "narrow"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_16_bits_are_as_exact_as_in_pytorch(name, dtype, narrow, gpu, tmp_path):
    reference = RECORD["build"](transformers.AutoModelForCausalLM, RECORD["CONFIGS"][name])
    save_endless(reference, tmp_path)
    model = tinyfuse.load(tmp_path, device=gpu, dtype=dtype)
    rounded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=narrow, attn_implementation="eager"
    ).to(gpu)
    ours, theirs = [], []
    for seed in range(16):
        prompt = [3, 1, 4, 1, 5, seed % 10]
        completion = model.generate(prompt, max_tokens=10, temperature=1, seed=seed)
        ids = torch.tensor([prompt + completion.tokens])

        def logprobs(module, ids=ids, first=5):
            logits = module(input_ids=ids.to(module.device), use_cache=False).logits.cpu()
            return logits[0, :-1].double().log_softmax(-1).gather(1, ids[0, 1:, None])[first:, 0]

        ours.append(torch.tensor(completion.logprobs) - logprobs(reference))
        theirs.append(logprobs(rounded) - logprobs(reference))
    # A KL divergence goes with the square of the errors in log-probability.
    assert torch.cat(ours).square().mean() <= 1.5 * torch.cat(theirs).square().mean()
