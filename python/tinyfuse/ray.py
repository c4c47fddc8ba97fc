"""Generation as a stage of Ray Data, which does the scheduling, the transport and the retries.

dataset.map_batches(Generate, fn_constructor_args=[MODEL], batch_format="pyarrow", num_gpus=1)
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from . import _core
from ._checks import as_batch, as_flags, as_text, as_whole
from ._core import Error
from ._model import load
from ._prompts import DEFAULTS, check_settings, make_request, temperature_of, without_gaps

__all__ = ["Generate"]

# Typed here, since Ray would infer another type for a block whose rows happen to be alike.
_RESULTS = {
    "text": pa.string(),
    "tokens": pa.list_(pa.int32()),
    "logprobs": pa.list_(pa.float32()),
    "stop_reason": pa.string(),
    "error": pa.string(),
}


class Generate:
    """A callable for `map_batches`, which loads the model once in each actor.

    `options` are those of `tinyfuse.load`, and the settings of `generate`. It reads the prompts
    from `column`, and a row's own settings from columns with their names. It keeps every column,
    and adds text, tokens, logprobs and stop_reason; or, for a bad row, error.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        column: str = "prompt",
        batch: int | None = None,
        **options: object,
    ) -> None:
        self._column = column
        self._batch = as_batch(batch)
        self._settings = {name: options.pop(name, usual) for name, usual in DEFAULTS.items()}
        check_settings(self._settings)
        if unknown := options.keys() - inspect.signature(load).parameters.keys():
            raise TypeError(f"{min(unknown)!r} is no keyword of tinyfuse.load or of generate")
        name = as_text("the model's name", os.fspath(model))
        self._model = _core.load(name, as_flags(**options))
        self._model.generate_many([], None, True, None)  # raises if it is no language model

    def __call__(self, rows: pa.Table | Mapping[str, Any]) -> pa.Table | dict[str, Any]:
        is_table = isinstance(rows, pa.Table)
        columns = {name: rows[name] for name in getattr(rows, "column_names", rows)}
        self._check_columns(columns)
        read = {
            name: column.to_pylist() if is_table else list(column)
            for name, column in columns.items()
            if name in (self._column, "index", *DEFAULTS)
        }
        results = self._generate(
            [dict(zip(read, row, strict=True)) for row in zip(*read.values(), strict=True)]
        )
        added = {
            name: pa.array([result[at] for result in results], kind)
            for at, (name, kind) in enumerate(_RESULTS.items())
        }
        if is_table:
            return pa.table(columns | added)
        return {name: _with_nulls(np.asarray(column)) for name, column in columns.items()} | added

    def _generate(self, rows: Sequence[Mapping[str, object]]) -> list[tuple[object, ...]]:
        """For each row, its value in each of _RESULTS."""
        faults: dict[int, str] = {}
        requests = []
        for at, row in enumerate(rows):
            cells = without_gaps(row)
            own = {name: cells[name] for name in DEFAULTS if not _is_empty(cells.get(name, ""))}
            own["prompt"] = cells.get(self._column)
            is_indexed = self._needs_index(own)
            if is_indexed and "index" not in row:
                raise Error(
                    "sampling with one seed needs a column 'index' with a number for each prompt, "
                    "since Ray's rows have no order. Add it, or leave out the seed."
                )
            try:
                index = as_whole("index", cells.get("index"), 2**63) if is_indexed else 0
                requests.append(make_request(own, self._settings, index))
            except (Error, TypeError) as error:
                faults[at] = str(error)
        made = iter(self._model.generate_many(requests, self._batch, False, None))
        outcomes = [faults[at] if at in faults else next(made) for at in range(len(rows))]
        return [(None,) * 4 + (x,) if isinstance(x, str) else (*x, None) for x in outcomes]

    def _check_columns(self, rows: Mapping[str, Any]) -> None:
        if self._column not in rows:
            raise Error(
                f"there is no column {self._column!r}, but only {', '.join(rows)}. "
                "Name the prompts' with column=."
            )
        if taken := [name for name in _RESULTS if name in rows]:
            raise Error(
                f"the results would replace the column {taken[0]!r}. "
                f"Rename it first, as with rename_columns({{{taken[0]!r}: 'prompt'}})."
            )

    def _needs_index(self, own: Mapping[str, object]) -> bool:
        shares_seed = self._settings["seed"] is not None and "seed" not in own
        return shares_seed and temperature_of({**self._settings, **own}) != 0


def _is_empty(cell: object) -> bool:
    """CSV spells a gap in a column of texts so."""
    return isinstance(cell, str) and not cell


def _with_nulls(column: np.ndarray[Any, Any]) -> object:
    """Ray gives a gap among texts as NaN, and would pickle such a column if it came back."""
    if column.dtype != object or column.ndim != 1:
        return column
    column = column.copy()
    column[[isinstance(cell, float) and np.isnan(cell) for cell in column]] = None
    return column
