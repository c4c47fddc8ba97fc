"""What an importer leaves: a folder that serves as MODEL, or one error with all that it lacks."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from .. import _core
from .._arrays import Array, memory_of
from .._core import Error

GRAPH = "graph.json"
WEIGHTS = "model.safetensors"


class Refusals:
    """The ops that could not be imported, each with its first place and its reason."""

    def __init__(self) -> None:
        self._places: dict[tuple[str, str], list[str]] = {}

    def add(self, op: str, place: str, reason: str = "") -> None:
        """With no reason, the op is unknown."""
        self._places.setdefault((op, reason.rstrip(".")), []).append(place)

    def __bool__(self) -> bool:
        return bool(self._places)

    def __str__(self) -> str:
        lines = []
        for (op, reason), places in self._places.items():
            more = f" and {len(places) - 1} more" if len(places) > 1 else ""
            where = f" (at {places[0]}{more})" if places[0] else ""
            lines.append(f"  {op}{where}: {reason or 'it is not supported'}")
        return "\n".join(lines)


def write_folder(folder: str | os.PathLike[str], text: str, weights: Mapping[str, Array]) -> Path:
    """Leaves the folder's other files alone, and never replaces another kind of checkpoint."""
    path = Path(folder)
    has_others = (path / WEIGHTS).exists() and not (path / GRAPH).exists()
    if has_others or (path / "manifest.json").exists():
        raise Error(f"{path}: it holds a checkpoint or a plan, which would be lost. Name another.")
    try:
        path.mkdir(parents=True, exist_ok=True)
        # Both files are whole before either replaces an earlier one.
        with tempfile.TemporaryDirectory(dir=path, prefix=".") as scratch:
            memory = {name: memory_of(array) for name, array in weights.items()}
            _core.write_safetensors(os.fsencode(Path(scratch, WEIGHTS)), memory)
            Path(scratch, GRAPH).write_text(text, encoding="utf-8")
            for name in (GRAPH, WEIGHTS):
                Path(scratch, name).replace(path / name)
    except OSError as error:
        raise Error(f"{path}: cannot write the folder: {error.strerror}") from error
    return path
