"""What the scripts here share: the built programs and their options, and passages of text."""

import argparse
import json
import sys
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
# vLLM stays on this machine, and compiles no kernel that greedy decoding does not use.
VLLM_SETTINGS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}


def script_parser(description: str) -> argparse.ArgumentParser:
    """Its help keeps the lines of a script's docstring, which has a command in it."""
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def require_program(path: Path) -> str:
    if not path.is_file():
        sys.exit(f"error: {path} does not exist. Run `make bench`, or give its path with --binary.")
    return str(path.resolve())


def given_options(options: Mapping[str, str | None]) -> list[str]:
    """Each option that has a value, and then that value."""
    return [word for name, value in options.items() if value for word in (name, value)]


def set_options(config: Mapping[str, object]) -> list[str]:
    settings = [f"{name}={json.dumps(value)}" for name, value in config.items()]
    return [word for setting in settings for word in ("--set", setting)]


def read_passages(path: Path) -> list[str]:
    """The `text` of each line of a JSON Lines file."""
    try:
        with path.open(encoding="utf-8") as lines:
            passages = [json.loads(line)["text"] for line in lines if line.strip()]
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f'error: {path}: cannot read it as lines of {{"text": ...}}: {error!r}')
    if not passages:
        sys.exit(f"error: {path}: it holds no passages")
    return passages
