"""PyTorch's tensors as the compiled module takes them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch._C._dynamo import guards

from .._arrays import INTEGERS, NUMPY_TYPES, Array, no_such_type
from .._core import Error

if TYPE_CHECKING:
    from .._core import Memory, Type

TORCH_TYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i32": torch.int32,
    "i64": torch.int64,
    "bool": torch.bool,
}
_NAMES = {dtype: name for name, dtype in TORCH_TYPES.items()}

ALIGNMENT = 256  # bytes, of a tensor on a GPU. PyTorch's allocator gives 512.


def name_of(dtype: torch.dtype) -> str:
    if dtype not in _NAMES:
        raise no_such_type(dtype)
    return _NAMES[dtype]


def to_array(tensor: torch.Tensor, copy: bool = False) -> Array:
    dtype = NUMPY_TYPES[name_of(tensor.dtype)]
    host = tensor.detach().contiguous().to("cpu", copy=copy)
    array: Array = (host.view(torch.int16) if host.dtype == torch.bfloat16 else host).numpy()
    return array.view(dtype)


def current_stream(device: torch.device) -> int:
    # The public call builds a Stream object, and takes as long as two launches.
    stream: int = torch._C._cuda_getCurrentRawStream(device.index)
    return stream


def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """Makes a tensor of a shape, strides and a type. As Inductor's code does, it goes past
    PyTorch's dispatcher where it can."""
    direct: Callable[..., torch.Tensor] = guards._empty_strided_cpu
    if device.type == "cuda":
        direct = guards._empty_strided_cuda
        if torch._C._cuda_getDevice() != device.index:
            return lambda *layout: torch.empty_strided(*layout[:2], dtype=layout[2], device=device)
    return direct


def likeness_test(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Tells in C++ whether tensors have the types, shapes, strides and devices of these, which it
    does not keep. It may also say no to some that have, such as to one that is given twice."""
    test: Callable[..., bool] = guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return test


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor that a kernel can read: this one, if it is so."""
    tensor = tensor.resolve_neg().contiguous()
    return tensor.clone() if tensor.is_cuda and tensor.data_ptr() % ALIGNMENT else tensor


class TorchTensors:
    """The tensors of one call of a loaded model."""

    def __init__(self, device: torch.device, stream: int | None) -> None:
        self._device = device
        self._misfits: list[torch.Tensor] = []  # whether an integer overflowed, in a captured call
        self.stream = current_stream(device) if device.type == "cuda" else None
        if stream is not None and self.stream not in (None, stream):
            raise Error("PyTorch's tensors follow its current stream. Use torch.cuda.stream().")

    def borrow(self, tensor: torch.Tensor, dtype: str) -> tuple[object, Memory]:
        if tensor.requires_grad and torch.is_grad_enabled():
            raise Error("it needs a gradient, which tinyfuse cannot give. Use torch.no_grad().")
        if tensor.layout != torch.strided:
            raise Error(f"its layout is {tensor.layout}. Make it dense.")
        is_integer = not (tensor.is_floating_point() or tensor.is_complex())
        if (
            dtype in INTEGERS
            and is_integer
            and tensor.dtype not in (torch.bool, TORCH_TYPES[dtype])
        ):
            tensor = self._as_integers(tensor, dtype)
        own, tensor = name_of(tensor.dtype), aligned(tensor)
        return tensor, ((own, tensor.shape), tensor.data_ptr())

    def allocate(self, kind: Type) -> tuple[object, int]:
        tensor = torch.empty(kind[1], dtype=TORCH_TYPES[kind[0]], device=self._device)
        return tensor, tensor.data_ptr()

    def give(self, output: torch.Tensor) -> torch.Tensor:
        for misfit in self._misfits if output.is_floating_point() else ():
            output.masked_fill_(misfit, torch.nan)
        return output

    def _as_integers(self, tensor: torch.Tensor, dtype: str) -> torch.Tensor:
        converted = tensor.to(TORCH_TYPES[dtype])
        if converted.element_size() > tensor.element_size():
            return converted
        misfit = (converted != tensor.long()).any()
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            self._misfits.append(misfit)
        elif misfit:
            raise Error(f"it holds a number that does not fit in {dtype}")
        return converted


def is_graph_retained() -> bool:
    """Whether a later backward pass may need the saved tensors of the one that is running."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())
