"""Rewrites the generated blocks of the docs, and the README's chart."""

import re
from collections.abc import Mapping
from pathlib import Path

import chart
import headlines
from parts import PARTS
from tables import Table, blocks_in, replace_blocks

PAGES = ["README.md", "docs/measurements.md", "docs/techniques.md"]
OWN_BLOCKS = ["headlines", "machines", "stale"]  # which no script prints


def read_blocks(root: Path) -> dict[str, str]:
    return blocks_in("".join((root / page).read_text(encoding="utf-8") for page in PAGES))


def write_blocks(root: Path, blocks: Mapping[str, str]) -> None:
    for path in (root / page for page in PAGES):
        path.write_text(replace_blocks(path.read_text(encoding="utf-8"), blocks), encoding="utf-8")


def parts_in(text: str) -> set[str]:
    return set(re.findall(r"`(\w+)`", text))


def listed(parts: set[str]) -> str:
    return ", ".join(f"`{name}`" for name in PARTS if name in parts)


def note_machine(root: Path, part: str, machine: str) -> None:
    table = Table.parse(read_blocks(root)["machines"])
    parts = {described: parts_in(names) - {part} for names, described in table.rows}
    parts.setdefault(machine, set()).add(part)
    table.rows = [[listed(names), described] for described, names in parts.items() if names]
    write_blocks(root, {"machines": str(table)})


def note_current(root: Path, part: str) -> None:
    stale = listed(parts_in(read_blocks(root)["stale"]) - {part})
    sentence = f"The tables of these parts predate the present code: {stale}.\n"
    write_blocks(root, {"stale": sentence if stale else ""})


def redraw(root: Path) -> None:
    """What the README shows, from the tables as they stand."""
    blocks = read_blocks(root)
    write_blocks(root, {"headlines": headlines.sentences(blocks)})
    (root / "docs" / "speed.svg").write_text(chart.draw(headlines.bars(blocks)), encoding="utf-8")
