"""from_onnx on whole models, against onnxruntime, and on bad files."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from models import LAYERS, PlainGpt, error_of, make_inputs, make_transformer
from torch import nn

import tinyfuse


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask=None):
        return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)[0]


def export(module, inputs, path, **options):
    axes = {name: {0: "batch", 1: "tokens"} for name in inputs}
    sizes = {"dynamic_shapes" if options.get("dynamo", True) else "dynamic_axes": axes}
    names = {"input_names": list(inputs), "output_names": ["logits"]}
    torch.onnx.export(module.eval(), tuple(inputs.values()), path, **names, **sizes, **options)
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


@pytest.mark.parametrize(
    ("family", "attention", "options"),
    [
        ("gpt2", "eager", {"external_data": True}),
        ("gpt2", "sdpa", {}),
        ("gpt2", "eager", {"dynamo": False, "opset_version": 14}),
        ("gpt2", "sdpa", {"opset_version": 23}),
        ("llama", "sdpa", {}),
    ],
    ids=str,
)
def test_pytorchs_exports(family, attention, options, device, tmp_path, kernels_of):
    module = FirstOutput(make_transformer(family, attention))
    session = export(module, make_inputs(family, 2, 8, padded=True), tmp_path / "m.onnx", **options)
    folder = tinyfuse.from_onnx(tmp_path / "m.onnx", tmp_path / "out")
    model = tinyfuse.load(folder, device=device)
    for batch, tokens in (3, 21), (1, 6):
        inputs = {
            name: x.numpy() for name, x in make_inputs(family, batch, tokens, padded=True).items()
        }
        assert error_of(model(inputs)["logits"], session.run(None, inputs)[0]) < 5e-5
    assert [kernel["kind"] for kernel in kernels_of(folder)].count("attention") == LAYERS


@pytest.mark.parametrize("dynamo", [True, False])
def test_a_constant_mask_gives_a_cache(dynamo, tmp_path, kernels_of):
    module = PlainGpt()
    export(module, {"ids": torch.zeros(2, 8, dtype=torch.long)}, tmp_path / "m.onnx", dynamo=dynamo)
    tinyfuse.from_onnx(tmp_path / "m.onnx", tmp_path)
    assert [kernel["kind"] for kernel in kernels_of(tmp_path, "decode")] == ["persistent"]
    token = tinyfuse.load(tmp_path, device="cpu").generate([4, 5], max_tokens=1).tokens[0]
    assert token == module(torch.tensor([[4, 5]]))[0, -1].argmax()


def save(folder, text, opset=18):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "other": 1]>'
    onnx.save(onnx.parser.parse_model(header + text), folder / "m.onnx")
    return folder / "m.onnx"


def test_a_negative_index_counts_from_the_end_unless_it_is_an_id(tmp_path):
    text = """g (int64[n, 1] ids, int64[n] i, float[3, 2] x) => (float[] rows, float[] a, float[] b)
        <float[3, 2] table = {1, 5, 2, 7, 4, 3}, int64[1] flat = {-1}> {
        plain = Reshape(ids, flat)
        rows = Gather(table, plain)
        a = Gather(x, i)
        b = Gather<axis = 1>(table, i)
    }"""
    model = tinyfuse.load(tinyfuse.from_onnx(save(tmp_path, text), tmp_path), device="cpu")
    others = {"i": np.array([-1]), "x": np.arange(6, dtype=np.float32).reshape(3, 2)}
    found = [each.tolist() for each in model(ids=np.array([[1]]), **others).values()]
    assert found == [[[2, 7]], [[4, 5]], [[5], [7], [3]]]
    with pytest.raises(tinyfuse.Error, match="out of range"):
        model(ids=np.array([[-1]]), **others)


@pytest.mark.parametrize(("op", "wanted"), [("Div", -3), ("Mod", 1)])
def test_an_integer_divided_by_zero_is_an_error(op, wanted, tmp_path):
    path = save(tmp_path, f"g (int64[1] a, int64[1] b) => (int64[1] y) {{ y = {op}(a, b) }}")
    model = tinyfuse.load(tinyfuse.from_onnx(path, tmp_path), device="cpu")
    assert model(a=np.array([-7]), b=np.array([2]))["y"].tolist() == [wanted]
    with pytest.raises(tinyfuse.Error, match=r"divided.by.zero"):
        model(a=np.array([-7]), b=np.array([0]))


def test_arithmetic_of_shapes_leaves_no_nodes(tmp_path):
    path = save(
        tmp_path,
        """g (float[tokens, "rows + 1"] tokens, float[rows] inf) => (float[] y)
        <int64 one = {1}, int64[1] zero = {0}, int64[1] rest = {-1}, int64[2] ones = {1, 1}> {
            shape = Shape(tokens)
            columns = Gather(shape, one)
            listed = Unsqueeze(columns, zero)
            wanted = Concat<axis = 0>(listed, rest)
            is_rest = Equal(wanted, rest)
            column = Where(is_rest, ones, wanted)
            positions = Range(one, columns, one)
            numbers = Cast<to = 1>(positions)
            sum = Add(numbers, inf)
            y = Expand(sum, column)
        }""",
    )
    model = tinyfuse.load(tinyfuse.from_onnx(path, tmp_path))
    y = model(tokens=np.ones((5, 3), np.float32), inf=np.ones(2, np.float32))["y"]
    np.testing.assert_array_equal(y, [[2, 3]] * 3)
    assert "concat" not in (tmp_path / "graph.json").read_text()
    fixed = tinyfuse.load(tinyfuse.from_onnx(path, tmp_path, dims={"rows": 2}))
    assert fixed.outputs == {"y": "f32[3, 2]"}


def test_sizes_through_floats_divisions_and_backward_slices(tmp_path):
    path = save(
        tmp_path,
        """g (float[n] x) => (float[] counted, float[] halved, float[] reversed)
        <float zero = {0}, float one = {1}, int64[1] three = {3}, int64[1] two = {2},
         int64[1] start = {-5}, int64[1] end = {-99}, int64[1] axis = {0}, int64[1] back = {-1}> {
            shape = Shape(x)
            size = ReduceSum<keepdims = 0>(shape)
            limit = Cast<to = 1>(size)
            counted = Range(zero, limit, one)
            less = Sub(shape, three)
            half = Div(less, two)
            wanted = Add(half, three)
            halved = Expand(one, wanted)
            reversed = Slice(x, start, end, axis, back)
        }""",
    )
    model = tinyfuse.load(tinyfuse.from_onnx(path, tmp_path))
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for size in 2, 3, 8:
        inputs = {"x": np.arange(size, dtype=np.float32)}
        for found, wanted in zip(model(inputs).values(), session.run(None, inputs), strict=True):
            np.testing.assert_array_equal(found, wanted)
    with pytest.raises(tinyfuse.Error, match=r"tinyfuse\.from_onnx"):
        tinyfuse.load(path)


def test_unsupported_ops_are_listed_at_once(tmp_path):
    path = save(
        tmp_path,
        """g (float[3] x, int64[1] shape) => (float[3] y) {
            a = Atan(x)
            b = other.Custom(a)
            c = Reshape(x, shape)
            d = Relu<slope = 2>(x)
            unused = Acos(x)
            y = Sum(b, c, d)
        }""",
    )
    with pytest.raises(tinyfuse.Error) as raised:
        tinyfuse.from_onnx(path, tmp_path / "out")
    assert str(raised.value).splitlines()[1:] == [
        "  Atan: it is not supported",
        "  other.Custom: it is not supported",
        "  Reshape: its input shape must be a constant, or be worked out from shapes",
        "  Relu: its attribute slope is not supported",
    ]
    assert not (tmp_path / "out").exists()


def test_bad_files(tmp_path):
    def refusal(path):
        with pytest.raises(tinyfuse.Error) as raised:
            tinyfuse.from_onnx(path, tmp_path / "out")
        return str(raised.value)

    text = "g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> { y = Add(x, w) }"
    assert "opset is 6" in refusal(save(tmp_path, text, 6))
    assert "No such file" in refusal(tmp_path / "absent.onnx")
    whole = save(tmp_path, text).read_bytes()
    for damaged in whole[: len(whole) // 2], b"", b"version https://git-lfs":
        (tmp_path / "m.onnx").write_bytes(damaged)
        assert "is not an ONNX model" in refusal(tmp_path / "m.onnx")

    model = onnx.load_from_string(whole)
    weight = model.graph.initializer[0]
    weight.ClearField("float_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    location = weight.external_data.add(key="location")
    (tmp_path / "inner").mkdir()
    (tmp_path / "outside.bin").write_bytes(bytes(8))
    (tmp_path / "inner" / "short.bin").write_bytes(bytes(4))
    for name, cause in (
        ("../outside.bin", "outside"),
        ("absent.bin", "absent.bin"),
        ("short.bin", '"w"'),
    ):
        location.value = name
        (tmp_path / "inner" / "m.onnx").write_bytes(model.SerializeToString())
        assert cause in refusal(tmp_path / "inner" / "m.onnx")
