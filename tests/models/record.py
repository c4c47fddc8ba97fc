"""Writes recorded.json: what transformers computes, in float32, for the suites in this folder.

Run it, where PyTorch and transformers are installed, after a change to the cases below.
"""

import json
import tempfile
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
GROUPED = DECODER | {"num_key_value_heads": 2, "pad_token_id": None}
MISTRAL = GROUPED | {"model_type": "mistral", "sliding_window": 5}
PHI3 = GROUPED | {"model_type": "phi3", "hidden_size": 64}
NEOX = DECODER | {"model_type": "gpt_neox", "num_attention_heads": 2}
SMOLLM3 = GROUPED | {"model_type": "smollm3", "num_hidden_layers": 4}
OLMO2 = GROUPED | {"model_type": "olmo2"}
GEMMA3 = GROUPED | {"model_type": "gemma3_text", "head_dim": 16, "sliding_window": 5}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
# For three quarters of a head of 16.
LONGROPE = {"short_factor": [1, 1.1, 1.5, 2.0, 3.0, 9.0], "long_factor": [2, 3, 4.5, 5, 6, 20]}
PHI4 = PHI3 | {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 32}
VISION = {
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}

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
    "linear scaling": LLAMA | {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "dynamic scaling": LLAMA | {"rope_parameters": {"rope_type": "dynamic", "factor": 3.0}},
    "yarn": QWEN3 | {"rope_theta": 100.0, "rope_scaling": YARN},
    "yarn with its own ramp": LLAMA3_BODY
    | {
        "rope_parameters": YARN
        | {"rope_theta": 20.0, "beta_fast": 2, "beta_slow": 0.5, "truncate": False}
        | {"mscale": 2.0, "mscale_all_dim": 0.5}
    },
    "yarn with its own gain": LLAMA3_BODY
    | {"rope_scaling": YARN | {"factor": None, "attention_factor": 0.8}},
    "rope_scaling hides rope_parameters": LLAMA3_BODY
    | {"rope_scaling": YARN, "rope_parameters": YARN | {"attention_factor": 0.5, "rope_theta": 9}},
    "mistral": MISTRAL | {"head_dim": 16, "attention_bias": True, "mlp_bias": True},
    "mistral with layer_types": MISTRAL
    | {"layer_types": ["full_attention", "sliding_attention"], "head_dim": 8},
    "mistral with no window": MISTRAL | {"sliding_window": None, "tie_word_embeddings": True},
    "phi3 with a window": PHI3 | {"sliding_window": 5, "hidden_act": "gelu_new"},
    "phi3 with longrope": PHI4 | {"rope_scaling": LONGROPE | {"type": "longrope"}},
    "phi3 with longrope by an old name": PHI4
    | {"rope_parameters": LONGROPE | {"type": "yarn", "factor": 9.0, "rope_theta": 50.0}},
    "phi3 past its trained context": PHI4
    | {"original_max_position_embeddings": 16, "use_long_factor": True}
    | {"rope_scaling": LONGROPE | {"type": "longrope", "attention_factor": 1.3}},
    "gpt_neox": NEOX,
    "gpt_neox in sequence": NEOX
    | {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True}
    | {"rotary_pct": 1.0, "rotary_emb_base": 50, "rope_theta": 7.0, "layer_norm_eps": 0.1},
    "gpt_neox as transformers 5 saves it": NEOX
    | {"rope_parameters": YARN | {"partial_rotary_factor": 0.5, "rope_theta": 50.0}},
    "smollm3": SMOLLM3,
    "smollm3 with windows": SMOLLM3
    | {"no_rope_layers": [0, 1, 0, 1], "use_sliding_window": True, "sliding_window": 5}
    | {"attention_bias": True, "mlp_bias": True, "rope_scaling": YARN},
    "olmo2": OLMO2,
    "olmo2 with biases": OLMO2 | {"attention_bias": True, "mlp_bias": True, "head_dim": 4},
    "granite": GROUPED
    | {"model_type": "granite", "embedding_multiplier": 3, "attention_multiplier": 0.2}
    | {"residual_multiplier": 0.4, "logits_scaling": 2.5, "mlp_bias": True},
    "gemma3": GEMMA3
    | {"sliding_window_pattern": 2, "rope_local_base_freq": 20.0, "query_pre_attn_scalar": 90}
    | {"rope_theta": 300.0, "rope_scaling": YARN, "final_logit_softcapping": 3.0},
    "gemma3 as transformers 5 saves it": GEMMA3
    | {"layer_types": ["full_attention", "sliding_attention"], "attention_bias": True}
    | {"hidden_activation": "silu", "tie_word_embeddings": False}
    | {
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 70.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
        }
    },
    "gemma3 with images": {
        "model_type": "gemma3",
        "text_config": GEMMA3 | {"sliding_window_pattern": 2},
        "vision_config": VISION | {"image_size": 4, "patch_size": 2},
        "mm_tokens_per_image": 4,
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


@torch.no_grad()
def build(kind: type, config: Config) -> torch.nn.Module:
    with tempfile.TemporaryDirectory() as folder:  # Only from a file are some keys looked at.
        Path(folder, "config.json").write_text(json.dumps(config))
        parsed = transformers.AutoConfig.from_pretrained(folder)
    model = kind.from_config(parsed, attn_implementation="eager").eval()
    for name, weight in model.named_parameters():
        in_graph = name.removeprefix(f"{model.base_model_prefix}.").removeprefix("language_model.")
        weight.copy_(weight_for(in_graph, weight.shape))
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
