"""An exported project, built as its README says. It needs nvcc and CMake."""

import ctypes
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path

from common import BUILD
from interfaces.device_memory import buffers_of
from interfaces.work import Call, Work

DECODED_ROWS = 1


@cache
def built(model: Path) -> ctypes.CDLL:
    for line in (
        [BUILD / "tinyfuse", "export", model, "--dtype", "f16", "-o", model.name],
        ["cmake", "-S", model.name, "-B", f"{model.name}/build"],
        ["cmake", "--build", f"{model.name}/build", "--parallel"],
    ):
        subprocess.run([*map(str, line)], stdout=subprocess.DEVNULL, check=True)
    library = ctypes.CDLL(f"./{model.name}/build/libmodel.so")
    library.model_create.restype = ctypes.c_void_p
    return library


def create(model: Path) -> ctypes.c_void_p:
    handle = built(model).model_create(f"{model.name}/weights.bin".encode(), 0, None)
    assert handle
    return ctypes.c_void_p(handle)


handle_of = cache(create)


def continue_ids(library: ctypes.CDLL, handle: ctypes.c_void_p, ids: list[int], new: int) -> None:
    token, prompt = ctypes.c_int32(), (ctypes.c_int32 * len(ids))(*ids)
    kept, count = ctypes.c_int64(0), ctypes.c_int64(len(ids))
    assert library.model_prefill(handle, kept, prompt, count, ctypes.byref(token), None) == 0
    for _ in range(new - 1):
        assert library.model_step(handle, token, ctypes.byref(token), None) == 0


def generate(work: Work) -> Call:
    library, handle, prompts = built(work.model), handle_of(work.model), work.ids()

    def call() -> None:
        for ids in prompts:
            continue_ids(library, handle, ids, work.size.new)

    return call


def run(work: Work) -> Call:
    library, handle = built(work.model), handle_of(work.model)
    sizes = [*map(ctypes.c_int64, (work.size.count, work.size.words[0]))]
    buffers = [*map(ctypes.c_void_p, buffers_of(replace(work, seed=0)))]

    def call() -> None:
        assert library.model_run(handle, *sizes, *buffers) == library.model_finish(handle) == 0

    return call


def load(work: Work) -> Call:
    library, ids = built(work.model), work.ids()[0]

    def call() -> None:
        handle = create(work.model)
        continue_ids(library, handle, ids, 1)
        library.model_destroy(handle)

    return call
