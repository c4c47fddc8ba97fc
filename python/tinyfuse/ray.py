"""Models as stages of Ray Data or replicas of Ray Serve. Ray schedules, transports and retries.

dataset.map_batches(Generate, fn_constructor_args=[MODEL], batch_format="pyarrow", num_gpus=1)
serve.run(serve.deployment(Server, num_replicas=2, max_ongoing_requests=1024).bind(MODEL))
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyarrow as pa

from . import _core, _texts
from ._checks import as_batch, as_flags, as_text, as_whole
from ._core import Error
from ._model import load
from ._prompts import DEFAULTS, check_settings, make_request, temperature_of, without_gaps
from ._server.command import MAX_QUEUE

if TYPE_CHECKING:
    from starlette.requests import Request
    from starlette.responses import Response

__all__ = ["Classify", "Embed", "Generate", "Rerank", "Server"]

_T = TypeVar("_T")
_Row = Mapping[str, object]


def _flags_of(options: Mapping[str, object], task: str) -> list[str]:
    if unknown := options.keys() - inspect.signature(load).parameters.keys():
        raise TypeError(f"{min(unknown)!r} is no keyword of tinyfuse.load or of {task}")
    return as_flags(**options)


class _Stage:
    """Keeps a block's columns, and adds the results and an `error` for each row."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        options: Mapping[str, object],
        needs: Sequence[str],
        reads: Sequence[str] = (),
    ) -> None:
        flags = _flags_of(options, type(self).__name__.lower())
        self._needs = needs
        self._reads = {*needs, *reads}
        self._model = _core.load(as_text("the model's name", os.fspath(model)), flags)
        # Typed here, since Ray would infer another type for a block whose rows happen to be alike.
        self._results: dict[str, pa.DataType] = {}

    def __call__(self, rows: pa.Table | Mapping[str, Any]) -> pa.Table | dict[str, Any]:
        is_table = isinstance(rows, pa.Table)
        columns = {name: rows[name] for name in getattr(rows, "column_names", rows)}
        self._check_columns(columns)
        read = {
            name: column.to_pylist() if is_table else list(column)
            for name, column in columns.items()
            if name in self._reads
        }
        outcomes = self._answer(
            [dict(zip(read, row, strict=True)) for row in zip(*read.values(), strict=True)]
        )
        added = {
            name: pa.array([None if isinstance(x, str) else x[at] for x in outcomes], kind)
            for at, (name, kind) in enumerate(self._results.items())
        }
        added["error"] = pa.array(
            [x if isinstance(x, str) else None for x in outcomes], pa.string()
        )
        if is_table:
            return pa.table(columns | added)
        return {name: _with_nulls(np.asarray(column)) for name, column in columns.items()} | added

    def _answer(self, rows: Sequence[_Row]) -> Sequence[Sequence[object] | str]:
        """For each row, its value in each of the results, or why it is bad."""
        raise NotImplementedError

    def _check_columns(self, rows: Mapping[str, Any]) -> None:
        if missing := [name for name in self._needs if name not in rows]:
            raise Error(
                f"there is no column {missing[0]!r}, but only {', '.join(rows)}. "
                "Name the texts' with column=."
            )
        if taken := [name for name in (*self._results, "error") if name in rows]:
            raise Error(
                f"the results would replace the column {taken[0]!r}. "
                f"Rename it first, as with rename_columns({{{taken[0]!r}: 'prompt'}})."
            )


class _TextStage(_Stage):
    def _answer_texts(
        self,
        rows: Sequence[_Row],
        work: Callable[[Sequence[object]], tuple[Sequence[_T], Mapping[int, str]]],
        columns_of: Callable[[_T], Sequence[object]],
    ) -> list[Sequence[object] | str]:
        faults: dict[int, str] = {}
        items = []
        for at, row in enumerate(rows):
            cells = [without_gaps(row).get(name) for name in self._needs]
            try:
                items.append(_texts.as_item(cells if len(cells) == 2 else cells[0]))
            except (Error, TypeError) as error:
                faults[at] = str(error)
        answers, errors = work(items)
        made = (errors.get(at) or columns_of(each) for at, each in enumerate(answers))
        return [faults.get(at) or next(made) for at in range(len(rows))]


class Embed(_TextStage):
    """A callable for `map_batches`, which adds `embedding`. `options` are those of `load`."""

    def __init__(
        self, model: str | os.PathLike[str], *, column: str = "text", **options: object
    ) -> None:
        super().__init__(model, options, [column])
        self._model.width_for("embed")  # raises if it cannot
        self._results = {"embedding": pa.list_(pa.float32())}

    def _answer(self, rows: Sequence[_Row]) -> Sequence[Sequence[object] | str]:
        def work(items: Sequence[object]) -> tuple[list[object], Mapping[int, str]]:
            vectors, errors = _texts.embed(self._model, items, False)
            return list(vectors), errors

        return self._answer_texts(rows, work, lambda vector: [vector])


class Classify(_TextStage):
    """The same, which adds `predicted_label`, `scores` and `spans`."""

    def __init__(
        self, model: str | os.PathLike[str], *, column: str = "text", **options: object
    ) -> None:
        super().__init__(model, options, [column])
        self._model.width_for("classify")
        span = {"label": pa.string(), "score": pa.float32(), "text": pa.string()}
        self._results = {
            "predicted_label": pa.string(),
            "scores": pa.map_(pa.string(), pa.float32()),
            "spans": pa.list_(pa.struct(span | {"start": pa.int64(), "end": pa.int64()})),
        }

    def _answer(self, rows: Sequence[_Row]) -> Sequence[Sequence[object] | str]:
        return self._answer_texts(
            rows,
            lambda items: _texts.classify(self._model, items, False),
            lambda each: [each.label, list(each.scores.items()), [*map(asdict, each.spans)]],
        )


class Rerank(_TextStage):
    """The same, which adds the `score` of each row's text for the query in its `query_column`."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        column: str = "text",
        query_column: str = "query",
        **options: object,
    ) -> None:
        super().__init__(model, options, [query_column, column])
        self._model.width_for("rerank")
        self._results = {"score": pa.float32()}

    def _answer(self, rows: Sequence[_Row]) -> Sequence[Sequence[object] | str]:
        return self._answer_texts(rows, self._model.relevance, lambda score: [score])


class Generate(_Stage):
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
        super().__init__(model, options, [column], ["index", *DEFAULTS])
        self._model.generate_many([], None, True, None)  # raises if it is no language model
        self._results = {
            "text": pa.string(),
            "tokens": pa.list_(pa.int32()),
            "logprobs": pa.list_(pa.float32()),
            "stop_reason": pa.string(),
        }

    def _answer(self, rows: Sequence[_Row]) -> Sequence[Sequence[object] | str]:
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
        return [faults[at] if at in faults else next(made) for at in range(len(rows))]

    def _needs_index(self, own: Mapping[str, object]) -> bool:
        shares_seed = self._settings["seed"] is not None and "seed" not in own
        return shares_seed and temperature_of({**self._settings, **own}) != 0


class Server:
    """The app of `tinyfuse serve`, for `serve.deployment`. `options` are those of `load`.

    The other keywords are the command's flags. With neither of those for keys, it answers only to
    the names of loopback.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        name: str | None = None,
        api_keys: Sequence[str] = (),
        no_api_key: bool = False,
        allow_origins: Sequence[str] = (),
        max_queue: int = MAX_QUEUE,
        **options: object,
    ) -> None:
        from ._server.app import App

        if isinstance(api_keys, str) or isinstance(allow_origins, str):
            raise TypeError("api_keys and allow_origins must be lists")
        if not all(api_keys) or (api_keys and no_api_key):
            raise Error("api_keys must not be empty texts, or come with no_api_key")
        path = as_text("the model's name", os.fspath(model))
        self._app = App(
            _core.load_to_serve(path, _flags_of(options, "Server")),
            name or path,
            keys=api_keys,
            is_local=not (api_keys or no_api_key),
            origins=allow_origins,
            max_queue=as_whole("max_queue", max_queue),
        )

    async def __call__(self, request: Request) -> Response:
        return self._app.as_response()

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        await self._app.look_for_fault()
        if self._app.fault is not None:
            raise Error(f"a GPU has failed: {self._app.fault}")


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
