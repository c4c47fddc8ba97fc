"""A merged LoRA gives what peft does with the adapter beside the weights, as in training."""

import peft
import pytest
import torch
import transformers
from models import check_language_model, make_transformer, randomize, save_endless

import tinyfuse

PROJECTIONS = ["q_proj", "v_proj", "down_proj"]
PATTERNS = {
    "rank_pattern": {"v_proj": 2, r"layers\.1\..*_proj": 6},
    "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 40, "mlp.down_proj": 0.5},
}
ADAPTERS = {
    "plain": ("llama", {"target_modules": "all-linear"}),
    "patterns": ("llama", {"target_modules": PROJECTIONS, "use_rslora": True, **PATTERNS}),
    "embedding and head": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "saved modules": ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "bias": "all"}),
    "conv1d and a tied head": ("gpt2", {"target_modules": ["c_proj", "lm_head"]}),
    "a tied embedding": ("tied", {"target_modules": ["embed_tokens", "q_proj"]}),
    "a saved tied embedding": ("tied", {"modules_to_save": ["embed_tokens"]}),
    "both saved": ("tied", {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "kept tied": ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved and kept tied": (
        "tied",
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save_adapted(folder, family, config):
    """Writes `base` and `adapter` there, and gives the model that peft loads from them."""
    model = make_transformer("gpt2" if family == "gpt2" else "llama", "eager")
    if family == "tied":
        model.config.tie_word_embeddings = True
        model = type(model)(model.config)
    save_endless(model, folder / "base")

    def base():
        return transformers.AutoModelForCausalLM.from_pretrained(folder / "base")

    randomize(peft.get_peft_model(base(), config), 0.05).save_pretrained(folder / "adapter")
    return peft.PeftModel.from_pretrained(base(), folder / "adapter").eval()


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_is_merged(name, tmp_path):
    family, options = ADAPTERS[name]
    reference = save_adapted(tmp_path, family, peft.LoraConfig(r=4, lora_alpha=12, **options))
    named = tinyfuse.load(tmp_path / "base", adapter=tmp_path / "adapter", device="cpu")
    check_language_model(named, reference)
    check_language_model(tinyfuse.load(tmp_path / "adapter", device="cpu"), reference)
    with pytest.raises(AssertionError):
        check_language_model(tinyfuse.load(tmp_path / "base", device="cpu"), reference)


def test_an_adapter_in_bf16_on_each_device(device, tmp_path):
    adapted = save_adapted(tmp_path, "llama", peft.LoraConfig())
    for name, weight in adapted.named_parameters():
        weight.data = weight.data.to(torch.bfloat16 if "lora_" in name else torch.float32)
    adapted.save_pretrained(tmp_path / "adapter")
    model = tinyfuse.load(tmp_path / "adapter", device=device, dtype="f32")
    check_language_model(model, adapted.float())


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (peft.LoraConfig(use_dora=True), "use_dora"),
        (peft.LoraConfig(init_lora_weights="pissa"), "pissa"),
        (peft.LoraConfig(trainable_token_indices=[1]), "trainable_token_indices"),
        (peft.IA3Config(), "IA3"),
    ],
)
def test_other_methods_are_refused_by_name(config, named, tmp_path):
    save_adapted(tmp_path, "llama", config)
    with pytest.raises(tinyfuse.Error, match=named):
        tinyfuse.load(tmp_path / "adapter", device="cpu")
