"""The JSON Schema accepts real graphs and refuses misspelt ones.

tests/ir/read/schema_test.cpp holds its ops and keys to the reader's.
"""

import json
import re
from pathlib import Path

import pytest
import torch
from jsonschema import Draft7Validator

import tinyfuse

ROOT = Path(__file__).parents[2]
SCHEMA_FILE = ROOT / "docs/graph.schema.json"
SCHEMA = json.loads(SCHEMA_FILE.read_text())
MODELS = sorted(ROOT.glob("models/**/*.json"))


def faults_in(text: str) -> list[str]:
    graph = json.loads(re.sub(r"(?m)^\s*//.*", "", text))
    return [error.message for error in Draft7Validator(SCHEMA).iter_errors(graph)]


def test_it_is_a_schema() -> None:
    Draft7Validator.check_schema(SCHEMA)


@pytest.mark.parametrize(
    "path", [*MODELS, *sorted(ROOT.glob("examples/*.json"))], ids=lambda path: path.name
)
def test_shipped_graphs_are_valid(path: Path) -> None:
    assert faults_in(path.read_text()) == []


def test_each_model_names_the_schema() -> None:
    assert MODELS
    for path in MODELS:
        [named] = re.findall(r'"\$schema": "(.*)"', path.read_text())
        assert (path.parent / named).samefile(SCHEMA_FILE)


def test_an_imported_graph_is_valid(tmp_path: Path) -> None:
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    tinyfuse.from_torch(layer, (torch.randn(2, 3, 16),), tmp_path / "layer")
    assert faults_in((tmp_path / "layer/graph.json").read_text()) == []


@pytest.mark.parametrize(
    ("file", "right", "wrong", "named"),
    [
        ("examples/identity.json", '"op": "sin"', '"op": "sine"', "sine"),
        ("examples/identity.json", '"out": "s", ', "", "out"),
        ("examples/identity.json", '["s", "s"]', '["s"]', "too short"),
        ("examples/identity.json", '"dtype"', '"type"', "dtype"),
        ("examples/identity.json", '"format": 1', '"format": 2', "1"),
        ("examples/linear.json", '"op": "gelu"', '"op": "gleu"', "gleu"),
        ("examples/linear.json", '"aliases"', '"alias"', "alias"),
        ("models/gpt2.json", '"outputs"', '"ouputs"', "ouputs"),
        ("examples/linear.json", '"approximate"', '"aproximate"', "aproximate"),
        ("examples/attention.json", '"perm"', '"axes"', "axes"),
        ("models/gpt2.json", '"axis": -1', '"axis": 0.5', "0.5"),
        ("models/gpt2.json", '"count"', '"times"', "times"),
        ("models/gpt2.json", '"attributes"', '"attrs"', "attrs"),
        ("models/gpt2.json", '{"min"', '{"least"', "least"),
        ("models/gpt2.json", ', "eps": "layer_norm_epsilon"', "", "eps"),
        ("models/gpt2.json", '{"op": "matmul"', '{"out": "product", "op": "matmul"', "product"),
    ],
)
def test_the_schema_and_the_reader_both_refuse(
    file: str, right: str, wrong: str, named: str, tmp_path: Path
) -> None:
    text = (ROOT / file).read_text().replace(right, wrong, 1)
    assert any(named in fault for fault in faults_in(text))
    (tmp_path / "graph.json").write_text(text)
    with pytest.raises(tinyfuse.Error, match=r"graph\.json: "):
        tinyfuse.load(tmp_path / "graph.json", weights="random", device="cpu")
