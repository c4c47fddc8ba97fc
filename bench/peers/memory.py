"""Reading so many bytes from the card's memory, and nothing else: the floor of a large model."""

from collections.abc import Callable

import torch

from cases import Work


def prepare(work: Work, setup: str) -> Callable[[], object]:
    values = torch.randn(work.config["bytes"] // 4)
    return lambda: values.sum() if setup == "sum" else values.amax()
