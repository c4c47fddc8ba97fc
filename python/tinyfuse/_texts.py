"""What `embed`, `classify` and `rerank` are given, and what they give."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._checks import as_ids, as_text, each_of
from ._core import Error

_T = TypeVar("_T")
Text = str | Iterable[int] | tuple[str, str]
Checked = str | list[int] | tuple[str, str]
Errors = dict[int, str]


@dataclass(frozen=True)
class Span:
    """Neighbouring tokens that have one label, such as a person's name."""

    label: str  # without its "B-" or "I-"
    score: float  # the mean of its tokens' probabilities
    text: str
    start: int
    end: int


@dataclass(frozen=True)
class Classification:
    """A classifier of texts fills the first two, and one of tokens the last."""

    label: str | None  # the likeliest
    scores: dict[str, float]
    spans: list[Span]


@dataclass(frozen=True)
class RankedText:
    index: int  # among the texts that were given
    score: float


def as_item(given: object) -> Checked:
    if hasattr(given, "as_py"):  # a cell of an Arrow array
        given = given.as_py()
    if isinstance(given, list | tuple) and any(isinstance(part, str) for part in given):
        if len(given) != 2:
            raise TypeError(f"a pair has two texts, not {len(given)}")
        return as_text("a pair's first text", given[0]), as_text("a pair's second text", given[1])
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        return as_text("the text", given)
    return as_ids(given)


def embed(
    loaded: _core.Model, items: Sequence[object], is_alone: bool
) -> tuple[NDArray[np.float32], Errors]:
    rows = np.empty((len(items), loaded.width_for("embed")), np.float32)
    return rows, _call(lambda plain: loaded.embed(plain, is_alone, rows.ctypes.data), items)


def classify(
    loaded: _core.Model, items: Sequence[object], is_alone: bool
) -> tuple[list[Classification], Errors]:
    labels = loaded.labels
    items = [each.as_py() if hasattr(each, "as_py") else each for each in items]
    answers, errors = _call(lambda plain: loaded.classify(plain, is_alone), items)
    return [
        Classification(
            label if scores else None,
            dict(zip(labels, scores, strict=False)),
            [
                Span(kind, score, str(item)[start:end], start, end)
                for kind, score, start, end in spans
            ],
        )
        for item, (label, scores, spans) in zip(items, answers, strict=True)
    ], errors


def raise_first(errors: Errors, is_list: bool) -> None:
    if errors:
        first = min(errors)
        raise Error(f"{f'text {first}' if is_list else 'the text'}: {errors[first]}")


def _call(work: Callable[[Sequence[object]], _T], items: Sequence[object]) -> _T:
    """Checking each item here would take longer than the GPU, so that waits for a fault."""
    try:
        return work([each.tolist() if hasattr(each, "tolist") else each for each in items])
    except TypeError:
        pass
    return work(each_of("text", items, lambda item, _: as_item(item)))
