"""Generation as a stage of Ray Data, which does the scheduling, the transport and the retries.

dataset.map_batches(Generate, fn_constructor_args=[MODEL], batch_size=4096, num_gpus=1)
"""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from . import _core
from ._checks import as_batch, as_flags, as_text, as_whole
from ._core import Error
from ._prompts import DEFAULTS, check_settings, make_request, temperature_of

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
        name = as_text("the model's name", os.fspath(model))
        self._model = _core.load_for_batches(name, as_flags(**options), self._batch)

    def __call__(self, rows: Mapping[str, Any]) -> dict[str, Any]:
        self._check_columns(rows)
        count = len(rows[self._column])
        faults: dict[int, str] = {}
        requests = []
        for row in range(count):
            own = {name: _plain(rows[name][row]) for name in DEFAULTS if name in rows}
            own = {name: value for name, value in own.items() if value is not None}
            own["prompt"] = _plain(rows[self._column][row])
            is_indexed = self._needs_index(own)
            if is_indexed and "index" not in rows:
                raise Error(
                    "sampling with one seed needs a column 'index' with a number for each prompt, "
                    "since Ray's rows have no order. Add it, or leave out the seed."
                )
            try:
                index = as_whole("index", _plain(rows["index"][row]), 2**63) if is_indexed else 0
                requests.append(make_request(own, self._settings, index))
            except (Error, TypeError) as error:
                faults[row] = str(error)

        made = iter(self._model.generate_many(requests, self._batch, False))
        outcomes = [faults[row] if row in faults else next(made) for row in range(count)]
        results = [
            (None,) * 4 + (each,) if isinstance(each, str) else (*each, None) for each in outcomes
        ]
        added = {
            name: pa.array([result[at] for result in results], kind)
            for at, (name, kind) in enumerate(_RESULTS.items())
        }
        return {**rows, **added}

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


def _plain(value: object) -> object:
    """Ray gives a column of whole numbers with gaps as floats, with NaN in the gaps."""
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        real = float(value)
        return None if math.isnan(real) else int(real) if real.is_integer() else real
    return value
