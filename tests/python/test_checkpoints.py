"""Real checkpoints, which these tests download, and the examples that use them."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from models import error_of

import tinyfuse

EXAMPLES = Path(__file__).parents[2] / "examples"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SENTENCES = ["A cat sits on the mat.", "Stocks fell sharply on a grey Monday in the city."]


@pytest.fixture(scope="module")
def smol():
    return tinyfuse.load(SMOL, dtype="f32")


def test_a_reply_is_that_of_transformers(smol):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    inputs = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    wanted = reference.generate(**inputs, max_new_tokens=20, do_sample=False)
    wanted = wanted[0, inputs["input_ids"].shape[1] :]
    pieces = []
    reply = smol.generate(messages=QUESTION, max_tokens=20, on_text=pieces.append)
    assert reply.text == str(reply) == "".join(pieces) == tokenizer.decode(wanted[:-1])
    assert reply.stop_reason == "end_token"


def test_a_list_of_conversations(smol):
    replies = smol.generate(messages=[QUESTION] * 2, max_tokens=3)
    alone = smol.generate(messages=QUESTION, max_tokens=3)
    assert [each.text for each in replies] == [alone.text] * 2
    with pytest.raises(tinyfuse.Error, match=r"conversation 1: messages\[0\] has no"):
        smol.generate(messages=[QUESTION, [{"role": "user"}]])


def test_a_callback_can_stop_the_text_or_raise(smol):
    assert smol.generate("Once upon", on_text=lambda text: False).stop_reason == "cancelled"
    assert smol.generate("Once upon", on_text=lambda text: np.False_).stop_reason == "cancelled"
    with pytest.raises(ZeroDivisionError):
        smol.generate("Once upon", on_text=lambda text: 1 / 0)
    assert smol.generate("1, 2, 3,", stop=" 6").text == " 4, 5,"


def test_score_agrees_with_generate(smol):
    completion = smol.generate("Once upon", max_tokens=3)
    score = smol.score("Once upon", completion.text)
    assert (score.count, score.greedy) == (3, True)
    assert score.logprob == pytest.approx(sum(completion.logprobs), abs=2e-3)
    assert smol.score("Once upon a time").logprob > smol.score("upon time a Once").logprob
    assert smol.detokenize(smol.tokenize("héllo 世界")) == "héllo 世界"


def test_the_chat_example():
    command = [sys.executable, EXAMPLES / "chat.py"]
    said = subprocess.run(command, input=QUESTION[0]["content"], capture_output=True, text=True)
    assert said.returncode == 0 and "Paris" in said.stdout


def test_the_embedding_example():
    said = subprocess.run([sys.executable, EXAMPLES / "embed.py"], capture_output=True, text=True)
    assert said.returncode == 0 and "kitten" in said.stdout.splitlines()[0]


def test_minilm_embeds_as_its_files_say(device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    inputs = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    with torch.no_grad():
        hidden = transformers.AutoModel.from_pretrained(MINILM)(**inputs)[0]
    wanted = torch.nn.functional.normalize((hidden * inputs["attention_mask"][..., None]).sum(1))
    assert (
        error_of(tinyfuse.load(MINILM, device=device, dtype="f32").embed(SENTENCES), wanted) < 5e-5
    )


def test_minilm_from_onnx_matches_onnxruntime(device, tmp_path, kernels_of):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model = tinyfuse.load(tinyfuse.from_onnx(path, tmp_path), device=device)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    for sentences in SENTENCES, SENTENCES[:1]:
        inputs = dict(tokenizer(sentences, padding=True, return_tensors="np"))
        assert error_of(model(inputs)["last_hidden_state"], session.run(None, inputs)[0]) < 5e-5
    assert [kernel["kind"] for kernel in kernels_of(tmp_path)].count("attention") == 6
