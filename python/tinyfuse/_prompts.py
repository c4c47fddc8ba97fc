"""What `generate` is given: one prompt or many, and the settings of each."""

from __future__ import annotations

import json
import math
import numbers
import secrets
from collections.abc import Iterable, Mapping, Set
from typing import Any, cast

from . import _core
from ._checks import as_ids, as_real, as_text, as_whole
from ._core import Error

Prompt = str | Iterable[int]
Request = tuple[str | list[int], _core.GenerateOptions]

DEFAULTS: Mapping[str, object] = {
    "max_tokens": 64,
    "temperature": None,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "seed": None,
    "repetition_penalty": 1.0,
    "stop": (),
    "truncate": None,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "logit_bias": None,
    "ignore_eos": False,
}


def checkpoint_settings(model: _core.Model) -> dict[str, Any]:
    """How a checkpoint asks to be sampled. The temperature is 1 unless it says otherwise."""
    try:
        config = json.loads(model.generation_config() or b"{}")
    except ValueError as error:
        raise Error(f"generation_config.json: it is not JSON: {error}") from None
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")
    given = {
        name.replace("_new", ""): config[name] for name in names if config.get(name) is not None
    }
    settings = {"temperature": 1.0, **given}
    if config.get("do_sample") is False:
        settings["temperature"] = 0.0
    try:
        check_settings({**DEFAULTS, **settings})
    except (Error, TypeError) as error:
        raise Error(f"generation_config.json: {error}") from None
    return settings


def is_id(item: object) -> bool:
    """Whether it is a number, and so not a prompt. An array of ids has `__index__` too."""
    is_number = isinstance(item, float) or hasattr(item, "__index__")
    return is_number and getattr(item, "ndim", 0) == 0


def items_of(given: Iterable[object]) -> list[object]:
    if hasattr(given, "columns"):
        raise TypeError("a table is no list of prompts. Give one column, or a dict for each row.")
    if isinstance(given, Set):
        raise TypeError("a set has no order, so its results could not be told apart. Give a list.")
    return list(given)


def one_or_many(given: object) -> tuple[list[object], bool]:
    """The prompts, and whether they came as a list. A list of token ids is one prompt."""
    if not isinstance(given, Iterable) or isinstance(given, str | bytes | Mapping):
        return [given], False
    items = items_of(given)
    return ([items], False) if items and is_id(items[0]) else (items, True)


def as_prompt(what: str, given: object) -> str | list[int]:
    return as_text(what, given) if isinstance(given, str) else as_ids(given)


def without_gaps(row: Mapping[str, object]) -> dict[str, object]:
    """A table spells a gap as None or NaN, and whole numbers in such a column as floats."""
    values: dict[str, object] = {}
    for name, value in row.items():
        if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
            real = float(value)
            if not math.isnan(real):
                values[name] = int(real) if real.is_integer() and abs(real) < 2**53 else real
        elif value is not None:
            values[name] = value
    return values


def temperature_of(settings: Mapping[str, object]) -> object:
    if settings["temperature"] is not None:
        return settings["temperature"]
    return float(any(settings[limit] != DEFAULTS[limit] for limit in ("top_k", "top_p", "min_p")))


def _as_bias(given: object) -> dict[int, float]:
    """JSON spells a token id as a text, and Arrow a map as a list of pairs."""
    try:
        pairs = {} if given is None else dict(cast("Mapping[object, object]", given))
    except (TypeError, ValueError):
        raise TypeError("logit_bias must be a dict from token ids to numbers") from None
    return {
        as_whole(
            "a key of logit_bias",
            int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key,
        ): as_real("a value of logit_bias", bias)
        for key, bias in pairs.items()
        if bias is not None
    }


def check_settings(shared: Mapping[str, object]) -> None:
    """Raises for a fault that would otherwise be laid to each prompt."""
    make_request("", shared)[1].check()


def make_request(item: object, shared: Mapping[str, object], index: int = 0) -> Request:
    """`item` is a prompt, or a dict of one and the settings in which it differs from `shared`."""
    own: dict[str, object] = {"prompt": item}
    if isinstance(item, Mapping):
        own = without_gaps(item)
        if "role" in own:
            raise TypeError("give a conversation as messages=, and not as the prompt")
        if unknown := [key for key in own if key not in (*DEFAULTS, "prompt", "id")]:
            raise TypeError(f"{unknown[0]!r} is none of prompt, id, {', '.join(DEFAULTS)}")
    prompt = own.get("prompt")
    if prompt is None:
        raise TypeError("there is no prompt")
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
        raise TypeError("give conversations as messages=, and not as the prompts")
    settings = {**shared, **own}
    if settings["truncate"] not in (None, "left"):
        raise Error(f'truncate is {settings["truncate"]!r}, but must be "left" or None')
    seed = secrets.randbits(64) if settings["seed"] is None else settings["seed"]
    stop = settings["stop"]
    stops = stop if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    options = _core.GenerateOptions(
        as_whole("max_tokens", settings["max_tokens"]),
        as_real("temperature", temperature_of(settings)),
        as_whole("top_k", settings["top_k"]),
        as_real("top_p", settings["top_p"]),
        _core.seed_at(as_whole("seed", seed, 2**64), 0 if "seed" in own else index),
        as_real("repetition_penalty", settings["repetition_penalty"]),
        [as_text("stop", each) for each in stops],
        settings["truncate"] == "left",
        as_real("min_p", settings["min_p"]),
        as_real("frequency_penalty", settings["frequency_penalty"]),
        as_real("presence_penalty", settings["presence_penalty"]),
        _as_bias(settings["logit_bias"]),
        as_whole("top_logprobs", settings.get("top_logprobs", 0)),
        bool(settings["ignore_eos"]),
    )
    return as_prompt("the prompt", prompt), options
