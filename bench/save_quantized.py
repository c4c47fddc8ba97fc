"""Writes a GPTQ or FP8 checkpoint of a Llama's shape with random codes, for timing.

    python3 bench/save_quantized.py llama-8b FOLDER --code int4 --group 128

It needs only numpy. The head and the embedding table stay in f16, as they do in most such
checkpoints. There is no tokenizer.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cases import LLAMA_1B, LLAMA_8B, SMOLLM2
from common import script_parser

SHAPES: dict[str, dict[str, Any]] = {"smollm2": SMOLLM2, "llama-1b": LLAMA_1B, "llama-8b": LLAMA_8B}
# uint8 stands for FP8, which numpy lacks.
FORMATS = {"float16": "F16", "float32": "F32", "uint32": "I32", "uint8": "F8_E4M3"}
RANDOM = np.random.default_rng(0)

Tensors = dict[str, NDArray[Any]]


def random_words(*shape: int) -> NDArray[Any]:
    return RANDOM.integers(1 << 32, size=shape, dtype=np.uint32)


def fp8_layer(outputs: int, inputs: int, group: int) -> Tensors:
    """Without the exponent's top bit, a code is below 2 and is never NaN."""
    codes = (random_words(outputs, inputs // 4) & 0xBFBFBFBF).view(np.uint8)
    blocks = (math.ceil(outputs / group), math.ceil(inputs / group))
    return {"weight": codes, "weight_scale_inv": np.full(blocks, inputs**-0.5, np.float32)}


def gptq_layer(outputs: int, inputs: int, group: int, bits: int, zeros: bool) -> Tensors:
    groups = math.ceil(inputs / group)
    ones = 0x11111111 if bits == 4 else 0x01010101
    middle = np.full((groups, outputs * bits // 32), ones * (2 ** (bits - 1) - 1), np.uint32)
    return {
        "qweight": random_words(inputs * bits // 32, outputs),
        "qzeros": middle - (random_words(*middle.shape) & ones) if zeros else middle,
        "scales": np.full((groups, outputs), 2.0 ** (1 - bits) * inputs**-0.5, np.float16),
    }


def layer_shapes(config: dict[str, Any]) -> Iterator[tuple[str, int, int]]:
    width, hidden = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    for name, outputs in {"q": width, "k": keys, "v": keys, "o": width}.items():
        yield f"self_attn.{name}_proj", outputs, width
    yield "mlp.gate_proj", hidden, width
    yield "mlp.up_proj", hidden, width
    yield "mlp.down_proj", width, hidden


def save(tensors: Tensors, path: Path) -> None:
    header, end = {}, 0
    for name, tensor in tensors.items():
        offsets = [end, end := end + tensor.nbytes]
        dtype = FORMATS[tensor.dtype.name]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            tensor.tofile(file)


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--code", choices=["int4", "int8", "fp8"], default="int4")
    parser.add_argument("--group", type=int, default=128, help="for fp8, the side of a block")
    parser.add_argument("--zeros", action="store_true", help="give integer codes zero points")
    args = parser.parse_args()
    if args.group < 1 or (args.zeros and args.code == "fp8"):
        parser.error("--group must be positive, and fp8 takes no --zeros")

    config: dict[str, Any] = SHAPES[args.shape] | {"model_type": "llama", "dtype": "float16"}
    bits = 4 if args.code == "int4" else 8
    config["quantization_config"] = (
        {"quant_method": "fp8", "weight_block_size": [args.group, args.group]}
        if args.code == "fp8"
        else {"quant_method": "gptq", "bits": bits, "group_size": args.group, "sym": not args.zeros}
    )
    width = config["hidden_size"]
    gain = np.ones(width, np.float16)
    # Of either sign, from 1/128 to 1/64.
    table = (random_words(config["vocab_size"], width // 2) & 0x83FF83FF | 0x20002000).view("f2")
    tensors = {"model.embed_tokens.weight": table, "model.norm.weight": gain}
    if not config["tie_word_embeddings"]:
        tensors["lm_head.weight"] = table
    for layer in range(config["num_hidden_layers"]):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"model.layers.{layer}.{norm}.weight"] = gain
        for module, outputs, inputs in layer_shapes(config):
            parts = (
                fp8_layer(outputs, inputs, args.group)
                if args.code == "fp8"
                else gptq_layer(outputs, inputs, args.group, bits, args.zeros)
            )
            tensors |= {f"model.layers.{layer}.{module}.{k}": v for k, v in parts.items()}
    args.folder.mkdir(parents=True, exist_ok=True)
    (args.folder / "config.json").write_text(json.dumps(config, indent=2))
    save(tensors, args.folder / "model.safetensors")


if __name__ == "__main__":
    main()
