"""Prints the tables that docs/measurements.md has for each suite."""

import statistics
from collections.abc import Callable

from backend.case import Case
from backend.models import MODELS
from backend.table import Records, fastest_peer, speed_up
from tables import figure, print_table

Results = dict[Case, Records]
TITLES = {
    "roberta": "RoBERTa-base",
    "modernbert": "ModernBERT-base",
    "dinov2": "DINOv2-small",
    "t5": "T5-small's encoder",
    "whisper": "Whisper-tiny's encoder",
    "qwen3": "Qwen3-0.6B",
    "resnet": "ResNet-50",
}


def shown(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else ""


def ratios_of(results: Results, timing: str, is_member: Callable[[Case], bool]) -> list[float]:
    members = [each for case, each in results.items() if case.is_in_mean and is_member(case)]
    return [ratio for each in members if (ratio := speed_up(each, "tinyfuse", timing))]


def mean(ratios: list[float]) -> str:
    return shown(statistics.geometric_mean(ratios) if ratios else None)


def print_models(results: Results) -> None:
    named = {case.name: records for case, records in results.items()}

    def cell(name: str) -> str:
        if name not in named:
            return ""
        time = figure(named[name]["tinyfuse"].get("in a row"))
        return f"{time} ({shown(speed_up(named[name], 'tinyfuse', 'in a row'))})"

    rows = []
    for name, title in TITLES.items():
        model = MODELS[name]
        cells = [cell(f"{name}-{x}-{y}") for x in (model.half, "f32") for y in ("one", "batch")]
        if any(cells):
            rows.append([title, " x ".join(map(str, (model.batch, *model.shape))), *cells])
    columns = [f"{x}, {y}" for x in ("16 bits", "f32") for y in ("one input", "batch")]
    print_table("backend-models", ["Model", "Its batch", *columns], rows)
    groups: dict[str, Callable[[Case], bool]] = {
        "16 bits": lambda case: case.dtype != "f32",
        "f32": lambda case: case.dtype == "f32",
    }
    rows = [
        [title, *(mean(ratios_of(results, x, is_member)) for x in ("in a row", "waited for"))]
        for title, is_member in groups.items()
    ]
    print_table("backend-means", ["Type", "In a row", "Waited for"], rows)


def print_graphs(results: Results) -> None:
    groups: dict[str, Callable[[Case], bool]] = {
        "All": lambda _: True,
        "Small": lambda case: not case.is_large,
        "Large": lambda case: case.is_large,
    }
    timings = ("replayed", "in a row")
    rows = [
        [title, *(mean(ratios_of(results, timing, is_member)) for timing in timings)]
        for title, is_member in groups.items()
    ]
    for title, group in {"Worst": "All", "Worst large": "Large"}.items():
        least = (min(ratios_of(results, x, groups[group]), default=None) for x in timings)
        rows.append([title, *map(shown, least)])
    print_table("backend-graphs", ["Cases", "Replayed", "In a row"], rows)


def print_attention(results: Results) -> None:
    rows = [
        [
            f"`{case.name}`, {case.sizes.replace('x', ' x ')}",
            figure(records["tinyfuse"].get("replayed")),
            figure(fastest_peer(records, "replayed")),
            shown(speed_up(records, "tinyfuse", "replayed")),
        ]
        for case, records in results.items()
    ]
    print_table("backend-attention", ["Case", "tinyfuse", "SDPA", "Speed-up"], rows)


SUMMARIES = {"models": print_models, "graphs": print_graphs, "attention": print_attention}
