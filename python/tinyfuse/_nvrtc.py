"""Tells the compiler where NVIDIA's wheels keep NVRTC."""

import importlib.util
import os
from pathlib import Path

from . import _core


def add_wheels() -> None:
    package = importlib.util.find_spec("nvidia")
    for root in (package.submodule_search_locations or ()) if package else ():
        for name in ("cu13", "cuda_nvrtc"):  # those of CUDA 13 and of CUDA 12
            if (folder := Path(root, name, "lib")).is_dir():
                _core.add_nvrtc_folder(os.fsencode(folder))
