"""Writes checkpoints with random weights, in shapes that nothing was tuned to."""

from pathlib import Path
from typing import Any


def decoder(width: int, inner: int, layers: int, heads: int, groups: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "eos_token_id": 2,
    }


def encoder(width: int, layers: int, labels: int) -> dict[str, Any]:
    return {
        "model_type": "bert",
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 64,
        "num_labels": labels,
    }


# Each one's class in transformers, and its config.
SHAPES = {
    "decoder": ("AutoModelForCausalLM", decoder(1280, 3456, 20, 20, 4)),
    "large decoder": ("AutoModelForCausalLM", decoder(3072, 8192, 28, 24, 8)),
    "embedder": ("AutoModel", encoder(512, 8, 2)),
    "classifier": ("AutoModelForSequenceClassification", encoder(640, 6, 5)),
    "reranker": ("AutoModelForSequenceClassification", encoder(448, 10, 1)),
}
TINY = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def write_checkpoints(folder: Path, tokenizers: dict[str, str], device: str, tiny: bool) -> None:
    """`tokenizers` has a folder or a hub name for each model_type."""
    import torch
    import transformers

    for name, (kind, shape) in SHAPES.items():
        config = transformers.AutoConfig.for_model(**shape | (TINY if tiny else {}))
        with torch.device(device):
            model = getattr(transformers, kind).from_config(config, dtype=torch.float16)
        model.save_pretrained(folder / name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizers[shape["model_type"]])
        tokenizer.save_pretrained(folder / name)
