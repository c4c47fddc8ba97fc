"""tinyfuse compiles a small transformer to a few fused CUDA kernels, and runs them.

PyTorch, onnx and Ray are imported only by the functions that need them.
"""

from __future__ import annotations

import importlib
import importlib.util
from typing import TYPE_CHECKING

from . import _core, _nvrtc
from ._core import Error

if TYPE_CHECKING:
    from . import ray as ray
    from ._model import Completion, Model, Score, load
    from ._onnx.importer import from_onnx
    from ._texts import Classification, RankedText, Span
    from ._torch.attention import attention
    from ._torch.export import from_torch

__all__ = [
    "Classification",
    "Completion",
    "Error",
    "Model",
    "RankedText",
    "Score",
    "Span",
    "attention",
    "from_onnx",
    "from_torch",
    "load",
]
__version__ = _core.VERSION

# The module that defines each, and the library that it needs.
_HOMES = {
    **dict.fromkeys(("Classification", "RankedText", "Span"), ("._texts", "numpy")),
    "attention": ("._torch.attention", "torch"),
    "from_torch": ("._torch.export", "torch"),
    "from_onnx": ("._onnx.importer", "onnx"),
}

_nvrtc.add_wheels()


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # where it would make every misspelt name valid

    def __getattr__(name: str) -> object:
        if name == "ray":
            return importlib.import_module(".ray", __name__)
        if name not in __all__:
            raise AttributeError(f"module 'tinyfuse' has no attribute {name!r}")
        home, library = _HOMES.get(name, ("._model", "numpy"))
        if importlib.util.find_spec(library) is None:
            advice = f"tinyfuse.{name} needs {library}: pip install {library}"
            raise ModuleNotFoundError(advice, name=library)
        globals()[name] = getattr(importlib.import_module(home, __name__), name)
        return globals()[name]
