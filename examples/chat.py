"""A chat with SmolLM2 in the terminal. An empty line ends it.

python examples/chat.py [MODEL]
"""

import sys

import tinyfuse


def show(text: str) -> None:
    print(text, end="", flush=True)


def read_line() -> str:
    try:
        return input("> ")
    except (EOFError, KeyboardInterrupt):
        return ""


def main() -> None:
    model = tinyfuse.load(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = []
    while line := read_line():
        messages.append({"role": "user", "content": line})
        # The KV cache still holds the earlier turns, so only the new one is read.
        reply = model.generate(messages=messages, max_tokens=200, truncate="left", on_text=show)
        messages.append({"role": "assistant", "content": reply.text})
        print()


if __name__ == "__main__":
    main()
