"""Writes recorded.json: what transformers computes, in float32, for the suites in this folder.

Run it, where PyTorch and transformers are installed, after a change to the cases below.
"""

import copy
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

Config = dict[str, Any]

DECODER = {
    "vocab_size": 12,
    "max_position_embeddings": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
LLAMA = DECODER | {"model_type": "llama"}
QWEN2 = DECODER | {"model_type": "qwen2", "num_key_value_heads": 2, "sliding_window": 5}
QWEN3 = QWEN2 | {"model_type": "qwen3", "head_dim": 16}
BERT = DECODER | {"model_type": "bert", "hidden_size": 16, "num_attention_heads": 2}
GPT2 = {"model_type": "gpt2", "vocab_size": 12, "n_embd": 16, "n_layer": 2, "n_head": 2}
# With a head size of 16, this keeps two frequencies, blends two and slows the rest.
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 48,
}
LLAMA3_BODY = LLAMA | {"head_dim": 16, "num_key_value_heads": 1}

CONFIGS: dict[str, Config] = {
    "gpt2 with every default": GPT2 | {"n_inner": None},
    "gpt2 with other numbers": GPT2
    | {"n_inner": 24, "activation_function": "relu", "layer_norm_epsilon": 0.1},
    "gpt2 untied and unscaled": GPT2 | {"tie_word_embeddings": False, "scale_attn_weights": False},
    "gpt2 scaled by layer": GPT2 | {"scale_attn_by_inverse_layer_idx": True},
    "llama with every default": LLAMA,
    "llama as transformers 5 saves it": LLAMA
    | {"dtype": "float32", "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
    "llama with biases": LLAMA | {"attention_bias": True, "mlp_bias": True},
    "llama with other numbers": LLAMA
    | {"tie_word_embeddings": True, "hidden_act": "gelu", "rms_norm_eps": 0.1, "rope_theta": 50},
    "llama ignores a window": LLAMA | {"sliding_window": 5, "use_sliding_window": True},
    "llama3 as rope_scaling": LLAMA3_BODY
    | {"rope_theta": 100.0, "rope_scaling": LLAMA3 | {"rope_type": "llama3"}},
    "llama3 as rope_scaling.type": LLAMA3_BODY
    | {"rope_theta": 100.0, "rope_scaling": LLAMA3 | {"type": "llama3"}},
    "llama3 as rope_parameters": LLAMA3_BODY
    | {"rope_parameters": LLAMA3 | {"rope_type": "llama3", "rope_theta": 100.0}},
    "qwen2 with its window off": QWEN2 | {"max_window_layers": 0},
    "qwen2 with a window": QWEN2 | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen2 with layer_types": QWEN2
    | {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen2 ignores the bias keys": QWEN2 | {"attention_bias": True, "mlp_bias": True},
    "qwen3": QWEN3 | {"tie_word_embeddings": True, "rope_theta": 50},
    "qwen3 with its own head size": QWEN2 | {"model_type": "qwen3", "hidden_size": 8},
    "qwen3 with biases and a window": QWEN3
    | {
        "attention_bias": True,
        "mlp_bias": True,
        "use_sliding_window": True,
        "max_window_layers": 1,
    },
    "bert": BERT,
    "bert with other numbers": BERT
    | {"hidden_act": "relu", "layer_norm_eps": 0.1, "type_vocab_size": 3},
}

IDS = [(place * place + 3 * place) // 2 % 12 for place in range(24)]
# No padding, padding on the right, holes, and nothing but padding.
MASKS = [[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [0, 1, 0, 1, 1], [0, 0, 0, 0, 0]]
TYPES = [[0, 0, 1, 1, 1]] * 4


def weight_for(name: str, shape: torch.Size) -> Tensor:
    """The same as in recorded.h."""
    state = 1
    for byte in name.encode():
        state = (state * 131 + byte) % 2147483647
    values = []
    for _ in range(shape.numel()):
        state = state * 48271 % 2147483647
        values.append(state / 2147483647 - 0.5)
    is_gain = len(shape) == 1 and name.endswith("weight")
    return torch.tensor(values).view(shape) + is_gain


def build(kind: type, config: Config) -> torch.nn.Module:
    parsed = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
    model = kind.from_config(parsed, attn_implementation="eager").eval()
    for name, weight in model.named_parameters():
        weight.copy_(weight_for(name.removeprefix(f"{model.base_model_prefix}."), weight.shape))
    return model


def numbers(tensor: Tensor) -> list[float]:
    return [round(number, 5) for number in tensor.flatten().tolist()]


def encoder_case(model: torch.nn.Module, ids: list[int], columns: int) -> Config:
    inputs = {"input_ids": [ids] * 4, "attention_mask": MASKS, "token_type_ids": TYPES}
    states = model(**{name: torch.tensor(rows) for name, rows in inputs.items()}).last_hidden_state
    return {
        "inputs": inputs,
        "columns": columns,
        "last_hidden_state": numbers(states[..., :columns]),
    }


def small_case(config: Config) -> Config:
    if config["model_type"] == "bert":
        model = build(transformers.AutoModel, config)
        return {"config": config, **encoder_case(model, [3, 1, 4, 1, 5], 3)}
    model = build(transformers.AutoModelForCausalLM, config)
    logits = model(torch.tensor([IDS]), use_cache=False).logits[0, -1]
    return {"config": config, "ids": IDS, "last_logits": numbers(logits)}


def real_decoder(name: str, prompt: str) -> Config:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(prompt)
    text = model.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)[0].tolist()
    logits = model(torch.tensor([ids])).logits[0, -1, :12]
    return {"ids": ids, "last_logits": numbers(logits), "greedy": text[len(ids) :]}


def real_encoder(name: str, text: str) -> Config:
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")
    return encoder_case(model, transformers.AutoTokenizer.from_pretrained(name).encode(text), 3)


def main() -> None:
    torch.set_grad_enabled(False)
    cases = {name: small_case(config) for name, config in CONFIGS.items()}
    decoder = "HuggingFaceTB/SmolLM2-135M-Instruct"
    encoder = "sentence-transformers/all-MiniLM-L6-v2"
    cases[decoder] = real_decoder(decoder, "The capital of France is")
    cases[encoder] = real_encoder(encoder, "Kernels fuse")
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(case)}" for name, case in cases.items())
    note = f"// Written by record.py, from transformers {transformers.__version__}."
    Path(__file__).with_name("recorded.json").write_text(f"{note}\n{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
