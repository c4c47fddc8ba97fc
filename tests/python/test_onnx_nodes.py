"""ONNX's own node tests, from the onnx package. Each passes, or is refused by name.

Many give as an input what a model holds as a constant, such as the shape of a Reshape. Those are
refused as they stand, and then run with that input as a constant.
"""

import re
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import tinyfuse
from tinyfuse._onnx.importer import LOWERINGS

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = collect_testcases()

DOCS = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text()

# The limits that the docs state. An op that they list is refused for no other reason.
LIMITS = "|".join(
    [
        r"the type \w+ is not one of",
        "only sums are supported",
        r"input .*: it is a \w+, and not a tensor",
        r"(mode|group|\w+_window_size) = \S+ is not supported",
        r"Attention: (nonpad_kv_seqlen|its output 4) is not supported",
        r"Dropout: it is in training mode",
        r"Einsum: a letter twice",
    ]
)


def as_array(data):
    return (
        onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.asarray(data)
    )


def with_constants(model, inputs):
    """Small integer inputs but the first become constants, as do those of ops with no data."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    has_no_data = any(node.op_type in ("Range", "ConstantOfShape") for node in model.graph.node)
    for position, (name, data) in enumerate(inputs.items()):
        array = as_array(data)
        is_setting = array.dtype.kind in "ib" and array.ndim <= 1 and position > 0
        if is_setting or (has_no_data and array.size <= 8 and array.ndim <= 1):
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def try_import(case, folder):
    """Gives "as it stands", "with constants", or the refusal."""
    inputs = dict(
        zip([each.name for each in case.model.graph.input], case.data_sets[0][0], strict=True)
    )
    model, outcome = case.model, "as it stands"
    while True:
        onnx.save(model, folder / "model.onnx")
        try:
            tinyfuse.from_onnx(folder / "model.onnx", folder)
            return outcome
        except tinyfuse.Error as error:
            if "must be a constant" not in str(error) or model is not case.model:
                return error
        model, outcome = with_constants(model, inputs), "with constants"


def check_refusal(case, error):
    unknown = {node.op_type for node in case.model.graph.node} - LOWERINGS.keys()
    if "its opset is" in str(error):
        assert case.model.opset_import[0].version < 7
        return
    for line in str(error).splitlines()[1:]:
        name = re.match(r"  (?:[\w.]+\.)?(\w+)", line)[1]
        assert line.endswith("it is not supported") if name in unknown else re.search(LIMITS, line)


def tolerance_of(case, dtype):
    """ONNX's own runner allows bfloat16 two units in the last place. Attention in float16 gets the
    same here, since its reference rounds after every step and is itself one unit out."""
    if dtype == "bfloat16":
        return max(case.rtol, 2**-6)
    return 2**-9 if dtype == "float16" and "attention" in case.name else case.rtol


def test_the_docs_list_the_ops_and_the_counts(tmp_path):
    listed = DOCS.partition("## Ops")[2].partition("\n## ")[0]
    assert set(re.findall(r"`([A-Z]\w+)`", listed)) == LOWERINGS.keys()
    if f"onnx {onnx.__version__}" not in DOCS:
        pytest.skip("the docs count the tests of another version of onnx")
    outcomes = [(try_import(case, tmp_path), case) for case in CASES]
    counts = Counter(each if isinstance(each, str) else "refused" for each, _ in outcomes)
    assert all(f"| {count:,} |" in DOCS for count in counts.values()), counts
    passing = [case.model.graph.node for outcome, case in outcomes if isinstance(outcome, str)]
    assert {node.op_type for nodes in passing for node in nodes} == LOWERINGS.keys()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case, device, tmp_path):
    outcome = try_import(case, tmp_path)
    if isinstance(outcome, tinyfuse.Error):
        return check_refusal(case, outcome)
    model = tinyfuse.load(tmp_path, device=device)
    names = [each.name for each in case.model.graph.input]
    for inputs, outputs in case.data_sets:
        given = {name: as_array(data) for name, data in zip(names, inputs, strict=True)}
        found = model({name: given[name] for name in model.inputs})
        for declared, data in zip(case.model.graph.output, outputs, strict=True):
            mine, theirs = found[declared.name], as_array(data)
            assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape)
            if theirs.dtype.kind in "ib":
                np.testing.assert_array_equal(mine, theirs)
                continue
            rtol = tolerance_of(case, theirs.dtype.name)
            mine, theirs = mine.astype(np.float64), theirs.astype(np.float64)
            np.testing.assert_allclose(mine, theirs, rtol=rtol, atol=case.atol)
