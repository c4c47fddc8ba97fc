"""Each family of decoders loads what transformers saves, and generates and scores as that does.

tests/models has many more configs, without their files.
"""

import runpy
from pathlib import Path

import pytest
import transformers
from models import check_language_model, save_endless

import tinyfuse

RECORD = runpy.run_path(str(Path(__file__).parents[1] / "models/record.py"))


@pytest.mark.parametrize(
    "name",
    [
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
    ],
)
def test_a_saved_model(name, device, tmp_path):
    reference = RECORD["build"](transformers.AutoModelForCausalLM, RECORD["CONFIGS"][name])
    save_endless(reference, tmp_path)
    check_language_model(tinyfuse.load(tmp_path, device=device, dtype="f32"), reference)
