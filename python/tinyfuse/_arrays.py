"""The graph's types as NumPy's, and NumPy arrays as the compiled module takes them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ._core import Error

if TYPE_CHECKING:
    from ._core import Memory

Array = NDArray[Any]

NUMPY_TYPES: dict[str, np.dtype[Any]] = {
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "i32": np.dtype(np.int32),
    "i64": np.dtype(np.int64),
    "bool": np.dtype(np.bool_),
}
FLOATS = ("f32", "f16", "bf16")
HALVES = ("f16", "bf16")
INTEGERS = ("i32", "i64")


def no_such_type(name: object) -> Error:
    return Error(f"the type {name} is not one of {', '.join(NUMPY_TYPES)}")


def dtype_of(array: Array) -> str:
    for name, dtype in NUMPY_TYPES.items():
        if array.dtype == dtype:
            return name
    raise no_such_type(array.dtype)


def dense(array: Array) -> Array:
    """The array itself if it is row-major, aligned and of this machine's byte order."""
    return np.require(array, array.dtype.newbyteorder("="), ["C", "A", "E"])


def memory_of(array: Array) -> Memory:
    """Of a dense array, which the caller keeps alive."""
    return (dtype_of(array), array.shape), array.ctypes.data
