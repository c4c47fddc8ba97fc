"""The table of suites: the cases of each, who contends in it, and how they are timed."""

from collections.abc import Callable
from typing import NamedTuple

from backend import attention, graphs, models
from backend.case import Case, Settings
from peers.attention import BACKENDS


class Suite(NamedTuple):
    cases: Callable[[Settings], list[Case]]
    contenders: list[str]
    timings: list[str]  # The first is the one that the table goes by.
    reference: str  # the type in which eager mode gives the results to compare with
    patience: float  # seconds, for one compile
    sample_seconds: float  # of calls in a row
    default: tuple[str, ...] = ("",)  # how the names of the cases to run start


SUITES = {
    "graphs": Suite(
        graphs.cases,
        ["tinyfuse", "eager", "inductor"],
        ["replayed", "in a row"],
        "float64",
        60,
        0.004,
    ),
    "models": Suite(
        models.cases,
        ["tinyfuse", "eager", "reduce-overhead"],
        ["in a row", "waited for"],
        "float32",
        240,
        0.02,
        models.DEFAULT,
    ),
    "attention": Suite(
        attention.cases,
        ["tinyfuse", "eager", *BACKENDS],
        ["replayed", "in a row"],
        "float32",
        60,
        0.01,
    ),
}
COMPILED = ["reduce-overhead", "inductor", "tinyfuse", "copied"]  # the slowest to compile first
CONTENDERS = [*COMPILED, "eager", *BACKENDS]
