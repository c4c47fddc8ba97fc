"""Saves the generation config of a transformers model, which names the tokens that end a text."""

from __future__ import annotations

import json
import warnings
from pathlib import Path
from typing import Any

import torch

from .._core import Error

_TOKENS = ("bos_token_id", "eos_token_id")


def save_generation_config(module: torch.nn.Module, folder: Path) -> None:
    """A file that is there already stays, with a warning if it names other tokens."""
    settings = _settings_of(module)
    if not settings:
        return
    path = folder / "generation_config.json"
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(json.dumps(settings, indent=2) + "\n")
    except FileExistsError:
        tokens = {key: settings[key] for key in _TOKENS if key in settings}
        if not _holds(path, tokens):
            warnings.warn(
                f"tinyfuse keeps {path}, though it lacks the model's {json.dumps(tokens)}. "
                "To save the model's own, delete the file and import again.",
                stacklevel=3,
            )
    except OSError as error:
        raise Error(f"{path}: cannot write it: {error.strerror}") from error


def _settings_of(module: torch.nn.Module) -> dict[str, Any]:
    """Of the outermost model that has any, since the module may only wrap one."""
    for each in module.modules():
        generation, config = getattr(each, "generation_config", None), getattr(each, "config", None)
        settings: dict[str, Any] = {}
        if generation is not None and hasattr(generation, "to_json_string"):
            settings = json.loads(generation.to_json_string())
        if config is not None and hasattr(config, "get_text_config"):
            config = config.get_text_config(decoder=True)
        for key in _TOKENS:
            if settings.get(key) is None and isinstance(getattr(config, key, None), int | list):
                settings[key] = getattr(config, key)
        if settings:
            return settings
    return {}


def _holds(path: Path, tokens: dict[str, Any]) -> bool:
    try:
        saved = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(saved, dict) and tokens.items() <= saved.items()
