"""bench/figures.py writes the docs' tables and charts from what its scripts print."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "bench"))

import figures  # noqa: E402
import pages  # noqa: E402
import turns  # noqa: E402
from parts import GPT2, PARTS  # noqa: E402
from tables import BLOCK, Table, marked  # noqa: E402

WRITTEN = [*pages.PAGES, "docs/speed.svg", "docs/sweep.svg"]


def texts_in(root):
    return {name: (root / name).read_text(encoding="utf-8") for name in WRITTEN}


@pytest.fixture
def copy(tmp_path):
    (tmp_path / "docs").mkdir()
    for name in WRITTEN:
        shutil.copyfile(ROOT / name, tmp_path / name)
    pages.write_blocks(tmp_path, {"stale": "`speed`, `accuracy`\n"})
    return tmp_path


def write_raw(folder, failed=None):
    """Each script of the part `accuracy` prints one row, which names it and a model's folder."""
    scripts = PARTS["accuracy"].scripts
    for key, script in scripts.items():
        table = str(Table(["Script", "Model"], [[key, "/models/gpt2"]]))
        blocks = [marked(name, table) for name in script.tables.split()]
        (folder / f"{key}.out").write_text("\nchatter\n".join(blocks))
    statuses = {key: int(key == failed) for key in scripts}
    record = {"machine": "A card", "models": {GPT2: "/models/gpt2"}, "statuses": statuses}
    (folder / figures.RECORD).write_text(json.dumps(record))


def test_each_marker_has_one_part_and_each_part_its_markers():
    markers = [name for text in texts_in(ROOT).values() for name, _ in BLOCK.findall(text)]
    tables = [name for part in PARTS.values() for name in part.tables()]
    assert sorted(markers) == sorted(tables + pages.OWN_BLOCKS)


def test_the_readme_and_its_chart_are_current(copy):
    before = texts_in(copy)
    pages.redraw(copy)
    assert texts_in(copy) == before, "run `python3 bench/figures.py`"


def test_the_sweep_chart_has_the_ratios_of_its_table():
    table = Table.parse(pages.read_blocks(ROOT)["sweep"])
    maps = re.split(r">([A-Z][\w.-]+)</text>", texts_in(ROOT)["docs/sweep.svg"])
    assert maps[1::2] == table.head[1:]
    for shape, cells in zip(maps[1::2], maps[2::2], strict=True):
        ratios = re.findall(r"\((.*?)\)", "".join(table.cell(row[0], shape) for row in table.rows))
        assert ratios and set(ratios) <= set(re.findall(r">([\d.]+)<", cells))


def test_a_part_replaces_its_own_tables_and_nothing_else(copy):
    write_raw(copy)
    before, prose = pages.read_blocks(copy), [BLOCK.sub("", x) for x in texts_in(copy).values()]
    assert figures.write("accuracy", copy, copy, keeps_failed=False)
    after = pages.read_blocks(copy)
    changed = {name for name in after if after[name] != before[name]}
    assert changed == {*PARTS["accuracy"].tables(), "machines", "stale"}
    assert prose == [BLOCK.sub("", text) for text in texts_in(copy).values()]
    assert Table.parse(after["accuracy-models"]).rows == [["gpt2", GPT2], ["smollm2", GPT2]]
    assert after["machines"].count("`accuracy`") == 1
    assert Table.parse(after["machines"]).cell("`accuracy`", "Machine") == "A card"
    assert pages.parts_in(after["stale"]) == {"speed"}
    pages.note_current(copy, "speed")
    assert pages.read_blocks(copy)["stale"] == ""


def test_a_failed_script_leaves_its_table_alone(copy, capsys):
    write_raw(copy, failed="rerank")
    before = pages.read_blocks(copy)
    assert not figures.write("accuracy", copy, copy, keeps_failed=False)
    after = pages.read_blocks(copy)
    assert after["accuracy-outputs"] == before["accuracy-outputs"]
    assert after["perplexity"] != before["perplexity"]
    assert "accuracy" in pages.parts_in(after["stale"])
    assert "rerank failed, so the table accuracy-outputs stays" in capsys.readouterr().err


def test_scripts_compile_together_and_are_timed_in_turn(tmp_path):
    log = tmp_path / "log"
    start = f"import turns; log = open({str(log)!r}, 'a', 1); log.write('ready\\n'); "
    codes = {name: f"turns.await_turn(); log.write('{name}\\n')" for name in ("first", "second")}
    commands = {
        name: [sys.executable, "-c", start + code]
        for name, code in (codes | {"broken": "exit(3)"}).items()
    }
    environment = os.environ | {"PYTHONPATH": str(ROOT / "bench")}
    statuses = dict(turns.run_in_turns(commands, environment, tmp_path, limit=600))
    assert statuses == {"first": 0, "second": 0, "broken": 3}
    assert log.read_text().split() == ["ready"] * 3 + ["first", "second"]
