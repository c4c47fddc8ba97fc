"""Prints, reads and replaces Markdown between markers. The scripts and the docs share this form:

<!-- figures: NAME -->
| Work | Time |
| --- | ---: |
<!-- end -->
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

BLOCK = re.compile(r"<!-- figures: ([\w-]+) -->\n(.*?)<!-- end -->", re.DOTALL)


@dataclass
class Table:
    head: list[str]
    rows: list[list[str]]

    @staticmethod
    def parse(markdown: str) -> "Table":
        lines = [line.split("|")[1:-1] for line in markdown.splitlines()]
        head, _, *rows = [[cell.strip() for cell in line] for line in lines]
        return Table(head, rows)

    def __str__(self) -> str:
        """A column of words is aligned to the left, and one of figures to the right."""
        rule = [
            "---" if at == 0 or any(re.match("[A-Za-z`]", row[at]) for row in self.rows) else "---:"
            for at in range(len(self.head))
        ]
        return "".join(
            "|" + "".join(f" {cell} |" if cell else " |" for cell in line) + "\n"
            for line in [self.head, rule, *self.rows]
        )

    def cell(self, row: str, column: str) -> str:
        """A row is named by its first cell."""
        for cells in self.rows:
            if cells[0] == row:
                return cells[self.head.index(column)]
        raise ValueError(f"the table of {' | '.join(self.head)} has no row {row!r}")


def marked(name: str, markdown: str) -> str:
    return f"<!-- figures: {name} -->\n{markdown}<!-- end -->"


def print_table(name: str, head: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """With no rows it prints nothing."""
    table = Table(list(head), [list(row) for row in rows])
    if table.rows:
        print(f"\n{marked(name, str(table))}", flush=True)


def blocks_in(text: str) -> dict[str, str]:
    return dict(BLOCK.findall(text))


def replace_blocks(text: str, blocks: Mapping[str, str]) -> str:
    return BLOCK.sub(lambda found: marked(found[1], blocks.get(found[1], found[2])), text)


def figure(value: float | None) -> str:
    if value is None:
        return "failed"
    return f"{value:.1f}" if value < 100 else f"{value:,.0f}"


def ratio(over: float | None, under: float | None) -> str:
    return f"{over / under:.2f}x" if over and under else ""
