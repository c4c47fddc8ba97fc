"""Follows docs/adding-a-model.md, with a small random model in place of the one that it names."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from models import randomize
from toy_tokenizer import write_checkpoint

import tinyfuse

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/adding-a-model.md").read_text().replace("bigcode/starcoder2-3b", "small")


def test_the_page_leads_to_a_model_that_matches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TINYFUSE_NVRTC", "absent.so")  # Counting registers would take seconds.
    monkeypatch.setenv("TINYFUSE_DRIVER", "absent.so")
    monkeypatch.syspath_prepend(ROOT / "bench")
    (tmp_path / "build").symlink_to(ROOT / "build")
    write_checkpoint(tmp_path / "small", {})
    config = transformers.Starcoder2Config(
        vocab_size=320,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=64,
        sliding_window=5,
    )
    randomize(transformers.Starcoder2ForCausalLM(config)).save_pretrained("small")
    with pytest.raises(tinyfuse.Error, match=r'"starcoder2".*from_torch.*adding-a-model\.md'):
        tinyfuse.load("small", device="cpu")

    [graph] = re.findall(r"```json\n(.*?)```", PAGE, re.DOTALL)
    Path("starcoder2.json").write_text(graph)
    [comparison] = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(comparison, {})
    echo, check, explain, generate = re.findall(r"(?m)^    ((?:echo|python3|build/).*)", PAGE)
    said = {
        command: subprocess.run(command, shell=True, check=True, capture_output=True).stdout
        for command in (echo, explain, generate)
    }
    assert re.search(rb"(?s)^persistent decode.* 30 +attention", said[explain])

    def status_of_check():
        _, script, *arguments = shlex.split(check)
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(ROOT / script), run_name="__main__")
        return ended.value.code

    assert status_of_check() == 0
    Path("starcoder2.json").write_text(graph.replace('"window": "window"', '"window": null'))
    assert status_of_check() == 1
    with pytest.raises(AssertionError, match="not close"):
        exec(comparison, {})
