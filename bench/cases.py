"""What bench/run.py times, and against which peers."""

from dataclasses import dataclass, field
from typing import Any

GPT2 = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}
SMOLLM2 = {
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000.0,
    "tie_word_embeddings": True,
}
GPT2_XL = GPT2 | {"n_embd": 1600, "n_layer": 48, "n_head": 25}
LLAMA_1B = SMOLLM2 | {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
QWEN3_06B = SMOLLM2 | {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
QWEN2_05B = QWEN3_06B | {
    "model_type": "qwen2",
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
LLAMA_8B = LLAMA_1B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "tie_word_embeddings": False,
}
GEMMA3_1B = {
    "vocab_size": 262144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
    "sliding_window_pattern": 6,
}
# What a step at context 256 must read in 16 bits: the layers' matrices, the head and the cache.
GPT2_XL_BYTES = 2 * (48 * 12 * 1600**2 + 50257 * 1600 + 48 * 2 * 256 * 1600)
LLAMA_1B_BYTES = 2 * (16 * 2048 * (3072 + 2048 + 3 * 8192) + 128256 * 2048 + 16 * 2 * 256 * 512)
MINILM = {
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
}
# Columns, depth and whether a GELU follows, for each matmul of a GPT-2 layer.
GPT2_MATMULS = [(2304, 768, False), (768, 768, False), (3072, 768, True), (768, 3072, False)]

COMPILE_MODES = ["default", "max-autotune"]
SDPA_BACKENDS = ["default", "cudnn", "flash", "efficient"]


@dataclass
class Work:
    graph: str
    config: dict[str, Any]
    role: str  # decode, prefill, score or forward
    batch: int
    length: int  # the context of a decode step, or else the tokens
    dtype: str = "f16"
    repeats: int = 1  # calls in one CUDA graph, whose launch would else swamp a short kernel


@dataclass
class Case:
    title: str
    work: Work
    peer: str
    setups: list[str]  # Those of peers/ that contend. The fastest one counts.
    options: list[str] = field(default_factory=list)  # for tinyfuse
    rival: list[str] | None = None  # With these options instead, tinyfuse is its own peer.
    peer_work: Work | None = None  # if it is not the same

    def peer_compiles(self) -> bool:
        return self.peer in ("torch.compile", "FlexAttention")


def gpt2(role: str, batch: int, length: int, setups: list[str], tier: str = "") -> Case:
    title = f"GPT-2 prefill {batch} x {length}"
    if role == "decode":
        title = f"GPT-2 decode, batch {batch}, context {length}"
    elif role == "score":
        title = f"GPT-2 scoring {batch} x {length}"
    work = Work("models/gpt2.json", GPT2, role, batch, length)
    peer = "eager PyTorch" if setups == ["eager"] else "torch.compile"
    return on_tier(tier, Case(title, work, peer, setups))


def large(title: str, graph: str, config: dict[str, Any], size: int) -> Case:
    """Its speed-up is the share of the card's read bandwidth that it reaches."""
    reading = Work("memory", {"bytes": size}, "forward", 1, 1)
    work = Work(graph, config, "decode", 1, 256)
    title += " decode, batch 1, context 256"
    return Case(title, work, f"Reading {size / 1e9:.2f} GB", ["sum", "amax"], peer_work=reading)


def only_with(case: Case, *switch: str) -> Case:
    """Its speed-up is what the technique that the switch turns on is worth."""
    return Case(case.title, case.work, "tinyfuse", [], list(switch), rival=[])


def without(case: Case, *switch: str, instead: Work | None = None) -> Case:
    """Its speed-up is what the technique that the switch turns off is worth."""
    return Case(case.title, case.work, "tinyfuse", [], rival=list(switch), peer_work=instead)


def attention(
    dtype: str,
    batch: int,
    length: int,
    heads: int = 12,
    head_size: int = 64,
    repeats: int = 1,
    **more: int,
) -> tuple[str, Work]:
    title = f"Causal {dtype} attention {batch} x {heads} x {length} x {head_size}"
    title += "".join(f", {name} {value}" for name, value in more.items())
    config = {"dtype": dtype, "heads": heads, "head_size": head_size, **more}
    return title, Work("examples/attention.json", config, "forward", batch, length, dtype, repeats)


def matmul(rows: int, columns: int, depth: int, bias: bool = False, gelu: bool = False) -> Case:
    title = f"Matmul {rows} x {columns} x {depth}"
    title += (" with bias" if bias else "") + (" and GELU" if gelu else "")
    sizes = {"rows": rows, "depth": depth, "columns": columns}
    config = {"dtype": "f16", **sizes, "bias": bias, "gelu": gelu}
    repeats = 20 if rows * columns * depth < 10**10 else 4
    setups = ["plain", "transposed"]
    if gelu:
        setups += ["fused", "fused-transposed"]
    if columns % 64 or depth % 64:
        setups += ["padded", "padded-transposed"]
    work = Work("examples/linear.json", config, "forward", 1, 1, repeats=repeats)
    return Case(title, work, "cuBLAS", setups)


def on_tier(tier: str, case: Case) -> Case:
    if tier:
        case.title += f", {tier} tier"
        case.options += ["--tier", tier]
        if case.rival is not None:
            case.rival += ["--tier", tier]
    return case


HEADLINE = gpt2("decode", 1, 256, ["reductions"])
LLAMA = large("Llama-3.2-1B's shape", "models/llama.json", LLAMA_1B, LLAMA_1B_BYTES)

PROMPTS = {
    "prefill-1x128": gpt2("prefill", 1, 128, COMPILE_MODES),
    "prefill-1x1024": gpt2("prefill", 1, 1024, COMPILE_MODES),
    "prefill-8x1024": gpt2("prefill", 8, 1024, COMPILE_MODES),
    "score-8x1024": gpt2("score", 8, 1024, [*COMPILE_MODES, "cut"]),
}
MATMULS = {
    f"matmul-{rows}x{columns}x{depth}": matmul(rows, columns, depth, bias=True, gelu=gelu)
    for rows in (8192, 1024)
    for columns, depth, gelu in GPT2_MATMULS
}
SQUARES = {f"square-{n}": matmul(n, n, n) for n in (1024, 1792, 1793, 1800, 2048, 4096)}
ATTENTIONS = {
    "attention-1x1024": Case(*attention("f16", 1, 1024, repeats=20), "SDPA", SDPA_BACKENDS),
    "attention-8x1024": Case(*attention("f16", 8, 1024, repeats=4), "SDPA", SDPA_BACKENDS),
    "attention-4x4096": Case(*attention("f16", 4, 4096), "SDPA", SDPA_BACKENDS),
}
SMOLLM2_DECODE = Case(
    "SmolLM2-135M decode, batch 1, context 256",
    Work("models/llama.json", SMOLLM2, "decode", 1, 256),
    "torch.compile",
    ["reductions", "linear-reductions", "sdpa"],
)
WINDOW = Case(*attention("f16", 4, 4096, window=256), "FlexAttention", COMPILE_MODES)
PROMPT = PROMPTS["prefill-1x1024"]
LAYER_NORM = Case(
    "Layer norm, 262,144 x 1024",
    Work("examples/layer_norm.json", {"dtype": "f16"}, "forward", 1, 262144),
    "",
    [],
)
ALL_LOGITS = Case(
    "GPT-2 1 x 1024, all logits", Work("models/gpt2.json", GPT2, "forward", 1, 1024), "", []
)
# Without a cache, each token takes a forward call on the whole text.
WHOLE_TEXT = Work("models/gpt2.json", GPT2, "forward", 1, 256)
TECHNIQUES = {
    "Pointwise fusion": without(PROMPT, "--disable", "fuse"),
    "Recomputing a producer": without(HEADLINE, "--disable", "recompute"),
    "Tiled attention": without(PROMPT, "--disable", "attention"),
    "Skipping masked tiles": without(WINDOW, "--disable", "bands"),
    "QKV fusion, and gate with up": without(SMOLLM2_DECODE, "--disable", "merge"),
    "The KV cache": without(HEADLINE, "--disable", "cache", instead=WHOLE_TEXT),
    "16-bit types": without(HEADLINE, "--dtype", "f32"),
    "Vectorised loads": without(LAYER_NORM, "--disable", "vectorise"),
    "Vocabulary padding": only_with(ALL_LOGITS, "--set", "vocab_size=50304"),
    "Wave-aware tiles": without(PROMPT, "--tile", "128x256"),
    "Tuning": only_with(PROMPT, "--tune"),
    "The persistent kernel": without(HEADLINE, "--schedule", "launches"),
}

CASES = {
    "decode-1x256": HEADLINE,
    "decode-1x1024": gpt2("decode", 1, 1024, ["reductions"]),
    "decode-8x256": gpt2("decode", 8, 256, ["sdpa"]),
    "decode-64x256": gpt2("decode", 64, 256, ["sdpa", "attention-reductions"]),
    "large-gpt2-xl": large("GPT-2 XL's shape", "models/gpt2.json", GPT2_XL, GPT2_XL_BYTES),
    "large-llama": LLAMA,
    **PROMPTS,
    "llama-prefill": Case(
        "Llama-3.2-1B's shape prefill 1 x 2048",
        Work("models/llama.json", LLAMA_1B, "prefill", 1, 2048),
        "torch.compile",
        COMPILE_MODES,
    ),
    "smollm2": SMOLLM2_DECODE,
    "minilm": Case(
        "MiniLM-L6 1 x 128",
        Work("models/bert.json", MINILM, "forward", 1, 128),
        "torch.compile",
        ["transformers", "merged-qkv"],
    ),
    **MATMULS,
    **SQUARES,
    **ATTENTIONS,
    "attention-head-128": Case(
        *attention("f16", 4, 4096, heads=16, head_size=128), "SDPA", SDPA_BACKENDS
    ),
    "attention-f32": Case(*attention("f32", 4, 4096), "SDPA", ["default"]),
    "attention-window": WINDOW,
    "mma-attention": on_tier("mma", Case(*attention("f16", 4, 4096), "SDPA", ["flash"])),
    "mma-decode": gpt2("decode", 1, 256, ["reductions"], tier="mma"),
    "plain-attention": on_tier(
        "plain",
        Case(*attention("f16", 1, 1024), "tinyfuse, unfused", [], rival=["--disable", "attention"]),
    ),
    "plain-decode": gpt2("decode", 1, 256, ["eager"], tier="plain"),
    **{f"technique: {name}": case for name, case in TECHNIQUES.items()},
}
