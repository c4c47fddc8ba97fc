"""Buffers for the interfaces in C and C++, which take addresses."""

import ctypes
from functools import cache

from interfaces.work import Work


@cache
def buffers_of(work: Work) -> list[int]:
    """An encoder's three inputs, and then its hidden states. They are never freed."""
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    inputs = [array.tobytes() for array in work.batch().values()]
    addresses = []
    for data in [*inputs, bytes(len(inputs[0]) // 2 * work.config["hidden_size"])]:
        address, size = ctypes.c_void_p(), ctypes.c_size_t(len(data))
        assert cuda.cuMemAlloc_v2(ctypes.byref(address), size) == 0
        assert cuda.cuMemcpyHtoD_v2(address, data, size) == 0
        addresses.append(address.value or 0)
    return addresses
