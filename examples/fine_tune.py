"""Fine-tunes GPT-2 on a text for a few steps, and then generates from the result.

python examples/fine_tune.py README.md build/tuned
"""

import argparse
from pathlib import Path

import torch
import transformers
from torch.nn import functional

import tinyfuse


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path, help="gets the checkpoint")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=64, help="in each of a step's four rows")
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    ids = torch.tensor(tokenizer(args.text.read_text("utf-8-sig"), verbose=False).input_ids)
    if len(ids) <= args.tokens:
        parser.error(f"{args.text} has only {len(ids)} tokens")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # It loads in eval mode, which has no dropout, so all of it compiles.
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model).float().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)

    # With the loss inside, the logits are neither a result nor kept a second time.
    @torch.compile(backend="tinyfuse")
    def loss_of(rows: torch.Tensor) -> torch.Tensor:
        inputs = rows[:, :-1]
        logits = model(inputs, attention_mask=torch.ones_like(inputs), use_cache=False).logits
        return functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())

    windows = ids.unfold(0, args.tokens + 1, 1)
    for step in range(args.steps):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = loss_of(windows[torch.randint(len(windows), (4,))].to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.3f}")

    model.save_pretrained(args.folder)
    tokenizer.save_pretrained(args.folder)
    prompt = tokenizer.decode(ids[:8])
    print(prompt + tinyfuse.load(args.folder).generate(prompt, max_tokens=24).text)


if __name__ == "__main__":
    main()
