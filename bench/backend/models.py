"""transformers' models, unmodified and with random weights, at batch 1 and at a large batch."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from backend.case import Case, Settings
from cases import QWEN3_06B, SMOLLM2
from peers import DTYPES

TOKENS = 1000  # Ids are below this, which every vocabulary holds.
TINY_BATCH, TINY_TEXT = 2, 16


@dataclass(frozen=True)
class Model:
    kind: str  # its class in transformers
    half: str  # the 16-bit type that it is usually run in
    batch: int
    shape: tuple[int, ...]  # of one row of the input
    config: dict[str, Any] = field(default_factory=dict)
    input_name: str = "input_ids"
    is_in_mean: bool = True


IMAGE = (3, 224, 224)
QWEN3 = {key: value for key, value in QWEN3_06B.items() if key != "model_type"}
ROBERTA = {"vocab_size": 50265, "max_position_embeddings": 514, "type_vocab_size": 1}
DINOV2_SMALL = {"hidden_size": 384, "num_attention_heads": 6, "patch_size": 14, "image_size": 224}
# Those that take longest to compile come first. A class's own defaults are ModernBERT-base,
# T5-small, Whisper-tiny and ResNet-50.
MODELS = {
    "qwen3": Model("Qwen3ForCausalLM", "bf16", 8, (256,), QWEN3),
    "modernbert": Model("ModernBertModel", "bf16", 16, (512,)),
    "resnet": Model("ResNetModel", "f16", 16, IMAGE, {}, "pixel_values", is_in_mean=False),
    "roberta": Model("RobertaModel", "f16", 64, (128,), ROBERTA),
    "dinov2": Model("Dinov2Model", "f16", 32, IMAGE, DINOV2_SMALL, "pixel_values"),
    "t5": Model("T5EncoderModel", "bf16", 32, (256,)),
    "whisper": Model("WhisperModel", "f16", 16, (80, 3000), {}, "input_features"),
    "gpt2": Model("GPT2LMHeadModel", "f16", 16, (128,), is_in_mean=False),
    "llama": Model("LlamaForCausalLM", "f16", 16, (128,), SMOLLM2, is_in_mean=False),
    "bert": Model("BertModel", "f16", 64, (128,), is_in_mean=False),
    "vit": Model(
        "ViTForImageClassification", "f16", 32, IMAGE, {}, "pixel_values", is_in_mean=False
    ),
}
# These run unless others are named.
DEFAULT = ("qwen3", "modernbert", "resnet", "roberta", "dinov2", "t5", "whisper")


def make_model(model: Model, dtype: str, settings: Settings) -> Any:  # noqa: ANN401
    import transformers  # which the other suites need not wait for

    kind = getattr(transformers, model.kind)
    config = dict(model.config)
    if model.kind != "ResNetModel":
        config["attn_implementation"] = settings.attention
    if layers := settings.layers:
        names = kind.config_class.attribute_map
        config[names.get("num_hidden_layers", "num_hidden_layers")] = layers
        config |= {"depths": [layers] * 4} if model.kind == "ResNetModel" else {}
    made = kind(kind.config_class(**config)).to(DTYPES[dtype]).eval()
    return made.encoder if model.kind == "WhisperModel" else made


def make_inputs(model: Model, dtype: str, shape: tuple[int, ...]) -> dict[str, Tensor]:
    """The first text is whole, and each other is padded from half its length or more."""
    if model.input_name != "input_ids":
        return {model.input_name: torch.randn(shape, dtype=DTYPES[dtype])}
    batch, tokens = shape
    lengths = torch.randint(tokens // 2, tokens + 1, (batch, 1))
    lengths[0] = tokens
    mask = (torch.arange(tokens) < lengths).long()
    return {"input_ids": torch.randint(3, TOKENS, shape), "attention_mask": mask}


def cases(settings: Settings) -> list[Case]:
    made = []
    for name, model in MODELS.items():
        row = (TINY_TEXT,) if settings.is_tiny and len(model.shape) == 1 else model.shape
        for dtype in (model.half, "f32"):
            for batch in (1, model.batch):
                shape = (min(batch, TINY_BATCH) if settings.is_tiny else batch, *row)
                case = Case(
                    f"{name}-{dtype}-{'one' if batch == 1 else 'batch'}",
                    dtype,
                    "x".join(map(str, shape)),
                    partial(make_model, model, dtype, settings),
                    partial(make_inputs, model, dtype, shape),
                    is_in_mean=model.is_in_mean,
                )
                made.append(case)
    return made
