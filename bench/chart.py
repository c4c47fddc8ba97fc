"""Draws speed-ups as an SVG bar chart. headlines.py picks those of the README."""

import html
from dataclasses import dataclass

# Each has enough contrast on both of GitHub's backgrounds, so the chart needs none of its own.
INK, FASTER, SLOWER = "#727c87", "#3b82e6", "#c9771a"
FONT_SIZE = 13
CHARACTER_WIDTH = 6.8  # a generous mean, because the reader's font is unknown
ROW_HEIGHT, BAR_HEIGHT, LONGEST_BAR = 22, 14, 260
TOP, GAP = 26, 10


@dataclass
class Bar:
    work: str
    speed_up: float
    label: str
    peer: str


def width_of(texts: list[str]) -> int:
    return round(max(map(len, texts)) * CHARACTER_WIDTH)


def text(x: float, y: float, words: str, anchor: str = "start", bold: bool = False) -> str:
    style = f'text-anchor="{anchor}"' + (' font-weight="bold"' if bold else "")
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{html.escape(words)}</text>'


def draw(rows: list[Bar]) -> str:
    scale = LONGEST_BAR / max(1, *(row.speed_up for row in rows))
    bars = width_of([row.work for row in rows]) + GAP
    labels = bars + LONGEST_BAR + 2 * GAP + width_of([row.label for row in rows])
    peers = labels + GAP
    width = peers + width_of(["Against", *(row.peer for row in rows)]) + GAP
    height = TOP + len(rows) * ROW_HEIGHT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img" fill="{INK}" font-size="{FONT_SIZE}" '
        'font-family="Helvetica, Arial, sans-serif">',
        "<title>The speed-up of tinyfuse over each peer</title>",
        text(bars + scale, FONT_SIZE, "1x", "middle"),
        text(labels, FONT_SIZE, "Speed-up", "end"),
        text(peers, FONT_SIZE, "Against"),
    ]
    for index, row in enumerate(rows):
        top = TOP + index * ROW_HEIGHT
        baseline = top + BAR_HEIGHT - 2
        parts += [
            text(bars - GAP, baseline, row.work, "end"),
            f'<rect x="{bars}" y="{top}" width="{row.speed_up * scale:.1f}" height="{BAR_HEIGHT}" '
            f'rx="2" fill="{FASTER if row.speed_up >= 1 else SLOWER}"/>',
            text(labels, baseline, row.label, "end", bold=True),
            text(peers, baseline, row.peer),
        ]
    line = f"M{bars + scale:.1f} {FONT_SIZE + 5}V{height}"
    parts.append(f'<path d="{line}" stroke="{INK}" stroke-width="1.5"/>')
    return "\n".join([*parts, "</svg>", ""])
