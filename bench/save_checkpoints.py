"""Has transformers save small checkpoints with random weights, for the accuracy scripts.

    python3 bench/save_checkpoints.py TOKENIZER FOLDER

FOLDER/llama3 has llama3 scaling, biases, its own head size and an untied head, in shards of bf16.
FOLDER/qwen2 and FOLDER/qwen3 have a window in their later
layers. FOLDER/bert has the prefix of a task's model. Each
gets a copy of the tokenizer, which is a folder or a hub name.
"""

from pathlib import Path

import torch
import transformers

from common import script_parser

LLAMA3 = {
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "attention_bias": True,
    "mlp_bias": True,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "eos_token_id": [1, 2],
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 256,  # short, so that the scaling shows in a passage
    },
}
QWEN2 = {
    "hidden_size": 448,
    "intermediate_size": 1216,
    "num_attention_heads": 7,
    "num_key_value_heads": 1,
    "tie_word_embeddings": True,
    "use_sliding_window": True,
    "sliding_window": 48,
    "max_window_layers": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
}
BERT = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12}


def randomise(model: torch.nn.Module) -> torch.nn.Module:
    """The usual start has no biases, unit gains and almost even attention, which hides errors."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.dim() == 2:
            torch.nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
        else:
            torch.nn.init.normal_(weight, mean=0 if name.endswith("bias") else 1, std=0.2)
    return model


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("tokenizer")
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.tokenizer)
    shared = {"vocab_size": len(tokenizer), "num_hidden_layers": 4, "max_position_embeddings": 2048}
    models = {
        "llama3": transformers.LlamaForCausalLM(transformers.LlamaConfig(**shared, **LLAMA3)),
        "qwen2": transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**shared, **QWEN2)),
        "qwen3": transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**shared, **QWEN2)),
        "bert": transformers.BertForNextSentencePrediction(
            transformers.BertConfig(**shared, **BERT)
        ),
    }
    for name, model in models.items():
        folder = args.folder / name
        if name == "llama3":
            randomise(model).bfloat16().save_pretrained(folder, max_shard_size="10MB")
        else:
            randomise(model).save_pretrained(folder)
        tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    main()
