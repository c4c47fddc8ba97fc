"""Small models with random weights, and the accuracy contract."""

import math
from pathlib import Path

import torch
import transformers
from torch import nn

import tinyfuse

GPT2_GRAPH = Path(__file__).parents[2] / "models" / "gpt2.json"
SMALL_GPT2 = {"n_layer": 1, "n_embd": 64, "n_head": 2, "vocab_size": 97, "n_positions": 32}
LAYERS = 2
FAMILIES = ["gpt2", "llama", "bert", "vit"]


def small_gpt2(device, **options):
    return tinyfuse.load(GPT2_GRAPH, weights="random", set=SMALL_GPT2, device=device, **options)


def make_transformer(family, attention):
    sizes = {"hidden_size": 64, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
    sizes |= {"attn_implementation": attention, "initializer_range": 0.1}
    text = {"vocab_size": 101, "bos_token_id": 0, "eos_token_id": 0, "max_position_embeddings": 64}
    if family == "gpt2":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **text))
        model.loss_type = "ForCausalLM"  # or else its loss logs a warning, which breaks a graph
    elif family == "llama":
        config = transformers.LlamaConfig(
            **sizes, **text, intermediate_size=96, num_key_value_heads=2
        )
        model = transformers.LlamaForCausalLM(config)
    elif family == "bert":
        model = transformers.BertModel(
            transformers.BertConfig(**sizes, **text, intermediate_size=96)
        )
    else:
        config = transformers.ViTConfig(**sizes, intermediate_size=96, image_size=32, patch_size=8)
        model = transformers.ViTForImageClassification(config)
    return model.eval()


def make_inputs(family, batch, tokens, device="cpu", padded=False):
    if family == "vit":
        return {"pixel_values": torch.randn(batch, 3, 32, 32, device=device)}
    inputs = {"input_ids": torch.randint(101, (batch, tokens), device=device)}
    if padded:
        inputs["attention_mask"] = torch.ones(batch, tokens, dtype=torch.long, device=device)
        inputs["attention_mask"][0, -3:] = 0
    return inputs


def error_of(found, wanted):
    """The relative L2 error."""
    found, wanted = (torch.as_tensor(each).cpu().double() for each in (found, wanted))
    assert found.shape == wanted.shape
    return ((found - wanted).norm() / wanted.norm()).item()


def randomize(model, spread=0.2):
    """Moves each trainable weight, since norms, biases and adapters start out doing nothing."""
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += spread * torch.randn_like(weight)
    return model.eval()


def save_endless(model, folder):
    """With no end token, which a random model would soon draw."""
    model.save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": []}')


@torch.no_grad()
def check_language_model(model, reference):
    """Generates through the cache, and scores, to the bounds of f32."""
    prompt = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5]
    completion = model.generate(prompt, max_tokens=8)
    ids = torch.tensor([prompt + completion.tokens])
    wanted = reference(input_ids=ids, use_cache=False).logits[0, :-1].log_softmax(-1)
    chosen = wanted.gather(1, ids[0, 1:, None])[:, 0]
    new = slice(len(prompt) - 1, None)
    assert len(completion.tokens) == 8
    assert (chosen[new] - torch.tensor(completion.logprobs)).abs().max() <= 2e-3
    assert (wanted.max(-1).values - chosen)[new].max() <= 4e-3
    assert abs(model.score(prompt[:1], ids[0, 1:].tolist()).logprob - chosen.sum()) <= 2e-3


class Block(nn.Module):
    def __init__(self, width, heads, context):
        super().__init__()
        self.heads = heads
        self.norm_1, self.norm_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(0.1)
        self.register_buffer(
            "mask", torch.ones(context, context).tril().view(1, 1, context, context)
        )

    def forward(self, x):
        batch, tokens, width = x.shape
        parts = self.qkv(self.norm_1(x)).split(width, dim=2)
        q, k, v = (each.view(batch, tokens, self.heads, -1).transpose(1, 2) for each in parts)
        scores = q @ k.transpose(-2, -1) * (1 / math.sqrt(k.size(-1)))
        scores = scores.masked_fill(self.mask[:, :, :tokens, :tokens] == 0, float("-inf"))
        mixed = self.dropout(scores.softmax(-1)) @ v
        x = x + self.project(mixed.transpose(1, 2).contiguous().view(batch, tokens, width))
        return x + self.mlp(self.norm_2(x))


class PlainGpt(nn.Module):
    """As a tutorial writes it: attention spelled out, and its mask in a buffer."""

    def __init__(self, vocabulary=211, width=128, heads=2, context=96):
        super().__init__()
        self.words, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*[Block(width, heads, context) for _ in range(LAYERS)])
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, ids):
        x = self.words(ids) + self.positions(torch.arange(ids.size(1), device=ids.device))
        return self.head(self.norm(self.blocks(x)))
