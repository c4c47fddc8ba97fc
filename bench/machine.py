"""Describes this machine, for the docs."""

import contextlib
import importlib.metadata
import os
import re
import subprocess
from pathlib import Path

PACKAGES = {"torch": "PyTorch", "transformers": "transformers", "vllm": "vLLM"}


def describe_gpu() -> str:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        name, driver = subprocess.check_output(query, text=True).splitlines()[0].rsplit(", ", 1)
    except (OSError, subprocess.CalledProcessError, IndexError, ValueError):
        return "No GPU"
    return f"{name}, driver {driver}"


def describe_machine() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = f"{len(os.sched_getaffinity(0))} cores"
    words = [describe_gpu(), f"{cores} of {found[1]}" if found else cores]
    for package, title in PACKAGES.items():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            words.append(f"{title} {importlib.metadata.version(package)}")
    return ", ".join(words)
