"""What the suites share: a case, and the settings from which they make theirs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

OURS = ("tinyfuse", "copied")  # the contenders that are no peers


@dataclass(frozen=True)
class Settings:
    """Every process makes the same cases from these."""

    suite: str
    device: str
    seed: int
    is_tiny: bool
    layers: int | None
    attention: str
    save: str | None


@dataclass(frozen=True)
class Case:
    """`make` and `inputs` put random tensors on the default device."""

    name: str
    dtype: str
    sizes: str  # for the table
    make: Callable[[], Callable[..., Any]]
    inputs: Callable[[], dict[str, Tensor]]
    is_large: bool = True
    is_memory_bound: bool = False
    is_in_mean: bool = True
    op: Callable[..., Tensor] | None = None  # tinyfuse's own, if it does not compile the function
    symbolic: tuple[tuple[str, int], ...] = ()  # inputs and axes, whose sizes only a peer knows
