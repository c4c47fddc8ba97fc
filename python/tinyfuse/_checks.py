"""Checks on a caller's values, so that an error names the argument and not the compiled module."""

import json
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from typing import SupportsFloat, SupportsIndex, TypeVar, cast

from ._core import Error

_T = TypeVar("_T")


def as_text(what: str, text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a str, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Error(
            f"{what} has half a surrogate pair at {error.start}, which is no text"
        ) from None
    return text


def as_whole(what: str, given: object, limit: int = 2**31) -> int:
    try:
        number = operator.index(cast(SupportsIndex, given))
    except TypeError:
        raise TypeError(f"{what} must be an int, not {type(given).__name__}") from None
    if not 0 <= number < limit:
        raise Error(f"{what} is {number}, but must be from 0 to {limit - 1}")
    return number


def as_batch(batch: object) -> int | None:
    if batch == 0:
        raise Error("batch is 0, but must be 1 or more")
    return None if batch is None else as_whole("batch", batch)


def as_real(what: str, number: object) -> float:
    if not hasattr(number, "__float__"):  # isinstance with a Protocol is slow
        raise TypeError(f"{what} must be a number, not {type(number).__name__}")
    try:
        return float(cast(SupportsFloat, number))
    except OverflowError:
        raise Error(f"{what} is too large") from None


def as_ids(ids: object) -> list[int]:
    if isinstance(ids, str | bytes | Mapping) or not isinstance(ids, Iterable):
        raise TypeError(f"token ids must be a list of ints, not {type(ids).__name__}")
    listed = ids.tolist() if hasattr(ids, "tolist") else list(ids)
    # A call for each id would take longer than the GPU takes to read it.
    if set(map(type, listed)) == {int} and min(listed) >= 0 and max(listed) < 2**31:
        return listed
    return [as_whole("a token id", each) for each in listed]


def each_of(noun: str, items: Iterable[object], make: Callable[[object, int], _T]) -> list[_T]:
    """An error says which item it is about."""
    made = []
    for index, item in enumerate(items):
        try:
            made.append(make(item, index))
        except (Error, TypeError) as error:
            raise type(error)(f"{noun} {index}: {error}") from None
    return made


def as_flags(**options: object) -> list[str]:
    """Spells options as the command line does, whose parser then checks them."""

    def spelled(value: object) -> str:
        if value is None or isinstance(value, bool | list | tuple):
            return json.dumps(value, default=str)
        return os.fspath(value) if isinstance(value, os.PathLike) else str(value)

    flags = []
    for name, value in options.items():
        if isinstance(value, Mapping):
            values = [f"{key}={spelled(each)}" for key, each in value.items()]
        elif name == "devices" and isinstance(value, list | tuple | range):
            values = [",".join(map(spelled, value))]
        elif isinstance(value, list | tuple):
            values = [spelled(each) for each in value]
        else:
            values = [] if value is None else [spelled(value)]
        for each in values:
            flags += [f"--{name.replace('_', '-')}", as_text(name, each)]
    return flags
