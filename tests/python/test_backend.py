"""What torch.compile promises, whatever the model: sizes, strides, weights and fallback."""

import copy
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from models import error_of
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed

import tinyfuse
from tinyfuse._torch import region, registry, strides

pytestmark = pytest.mark.filterwarnings("error:tinyfuse leaves")


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="tinyfuse", dynamic=dynamic, options=options)


def make_mlp(device):
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 8)).to(
        device
    )


def test_sizes_and_numbers_may_vary(device, tmp_path):
    def function(x, count, scale):
        rows = torch.arange(count, device=x.device)[:, None, None]
        return (x[1:] * scale + rows).flatten(1) / x.shape[1] ** 0.5 + count

    fast = compiled(function, dynamic=True, save=tmp_path)
    for rows, columns, count in (5, 3, 4), (8, 7, 2), (6, 9, 11):
        x = torch.randn(rows, columns, device=device)
        torch.testing.assert_close(fast(x, count, 0.5), function(x, count, 0.5))
    assert len(list(tmp_path.iterdir())) == 1
    torch.testing.assert_close(fast(x, 3, 1.5), function(x, 3, 1.5))


def test_a_number_may_leave_the_range_of_sizes(device):
    fast, x = compiled(lambda x, n: x + n), torch.zeros(3, dtype=torch.long, device=device)
    numbers = [2, 3, 0, -4, 5, 2**41, -6]
    assert [fast(x, n)[0].item() for n in numbers] == numbers


def test_an_index_may_be_a_symbol(device):
    fast, x = compiled(lambda x, a, b: x[-a] + x[a - b]), torch.arange(5.0, device=device)
    for a, b in (3, 1), (2, 2), (1, 2), (1, 0):
        assert fast(x, a, b) == x[-a] + x[a - b]


def test_inputs_of_any_strides(device):
    fast, whole = compiled(lambda x: x.sin().sum(0)), torch.randn(6, 7, 8, device=device)
    views = [whole.permute(2, 0, 1), whole[1:], whole[:, ::2, 3:], whole[:1].expand(5, 7, 8)]
    for x in [whole, *views, whole[2:], whole[:0], torch._neg_view(whole)]:
        torch.testing.assert_close(fast(x), x.sin().sum(0))


def test_outputs_have_pytorchs_strides_and_aliases(device):
    def function(x):
        y = x.transpose(0, 2) * 2
        return y, y[1:, ::2], y.sum(0).expand(2, -1, -1), x[0]

    x = torch.randn(3, 4, 5, device=device)
    found = compiled(function)(x)
    torch.testing.assert_close(found, function(x), check_stride=True)
    assert found[1].data_ptr() == found[0][1].data_ptr() and found[3].data_ptr() == x.data_ptr()


def test_an_output_outlasts_later_calls(device):
    model, inputs = make_mlp(device), torch.randn(40, 2, 16, device=device)
    fast, x = compiled(model), torch.empty(2, 16, device=device)
    kept = [fast(x.copy_(each)) for each in inputs]
    # With each output freed, the addresses repeat, and a GPU replays a CUDA graph.
    replayed = [fast(x.copy_(each)).cpu() for each in inputs]
    assert error_of(torch.stack(kept), model(inputs)) < 5e-5
    assert torch.equal(torch.stack(replayed), torch.stack(kept).cpu())


def test_inputs_that_are_written_to(device):
    def function(x, total):
        x[:, 1::2] *= 2
        total += x.sum()
        return x + total

    mine, theirs = ([torch.ones(2, 5, device=device), torch.zeros((), device=device)] for _ in "ab")
    fast = compiled(function)
    for _ in range(2):
        torch.testing.assert_close([fast(*mine), *mine], [function(*theirs), *theirs])


def step_optimizer(model, **options):
    model[0].weight.grad = torch.randn_like(model[0].weight)
    torch.optim.SGD(model.parameters(), lr=1, **options).step()


def view_anew(model):
    weight = model[3].weight
    weight.data = weight.data.as_strided(
        weight.shape, (1, 8) if weight.is_contiguous() else (32, 1)
    )


CHANGES = {
    "in place": lambda model: model[0].weight.mul_(2),
    "through data": lambda model: model[3].weight.data.add_(torch.randn_like(model[3].weight)),
    "one element": lambda model: model[3].bias.data[2:3].add_(1),
    "new data": lambda model: setattr(model[3].bias, "data", model[3].bias + 1),
    "new parameter": lambda model: setattr(model[3], "bias", nn.Parameter(model[3].bias + 1)),
    "another view": view_anew,
    "swapped": lambda model: torch.utils.swap_tensors(
        model[3].bias, nn.Parameter(model[3].bias + 1)
    ),
    "state dict": lambda model: model.load_state_dict(make_mlp("cpu").state_dict()),
    "optimizer": step_optimizer,
    "fused optimizer": lambda model: step_optimizer(model, fused=True),
    "many at once": lambda model: torch._foreach_mul_([model[0].weight, model[3].bias], 2),
    "many, through data": lambda model: torch._foreach_mul_([model[3].weight.data], 2),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_weights_that_change_between_calls(change, device):
    model, x = make_mlp(device), torch.randn(4, 16, device=device)
    fast = compiled(model)
    for _ in range(5):
        assert error_of(fast(x), copy.deepcopy(model)(x)) < 5e-5
        change(model)


def test_a_call_runs_no_python_for_each_weight(device):
    def lines_run(layers):
        model = nn.Sequential(*[nn.Linear(8, 8) for _ in range(layers)]).to(device)
        fast, x, lines = compiled(lambda x: model(x)), torch.randn(4, 8, device=device), []

        def trace(frame, event, _):
            lines.extend([event] if "tinyfuse/_torch" in frame.f_code.co_filename else [])
            return trace

        fast(x)
        before = sys.gettrace()
        sys.settrace(trace)
        try:
            fast(x)
        finally:
            sys.settrace(before)
        return len(lines)

    assert 0 < lines_run(1) == lines_run(6)


def test_indices_that_form_a_grid(device):
    def function(x):
        rows, columns = (torch.arange(size, device=x.device) for size in x.shape[1:3])
        crossed = x[:, rows[:, None, None], columns[None, None, 1:]]
        return crossed, x[:, rows, columns[:, None]], x[:, rows[:1], columns // 2]

    fast = compiled(function, dynamic=True, strict=True)
    for shape in (2, 3, 4, 5), (3, 6, 5, 2):
        x = torch.randn(shape, device=device)
        torch.testing.assert_close(fast(x), function(x))


def test_sizes_that_were_equal_may_come_apart(device):
    fast = compiled(lambda x, y: x[torch.arange(len(y), device=x.device)] + y)
    for long, short in (4, 3), (6, 6), (7, 7), (9, 5):
        x, y = torch.randn(long, device=device), torch.randn(short, device=device)
        torch.testing.assert_close(fast(x, y), x[:short] + y)


def test_copied_weights_are_frozen_at_the_first_call(device, tmp_path):
    model, x = make_mlp(device), torch.randn(4, 16, device=device)
    fast, wanted = compiled(model, copy_weights=True, save=tmp_path), model(x)
    for _ in range(2):
        assert error_of(fast(x), wanted) < 5e-5
        model[3].bias.add_(1)
    assert '"0.weight"' in (tmp_path / "0" / "graph.json").read_text()


def test_a_converted_model_is_never_misread(device):
    model, ids = nn.Embedding(5, 4).to(device), torch.tensor([1, 4], device=device)
    fast = compiled(nn.Sequential(model, nn.Tanh()))
    fast(ids)
    model.bfloat16()
    try:
        found = fast(ids)  # where PyTorch itself notices
    except tinyfuse.Error as error:
        assert "torch.compiler.reset()" in str(error)
        torch.compiler.reset()
        found = fast(ids)
    torch.testing.assert_close(found, model(ids).tanh())


@pytest.mark.parametrize("copies", [False, True])
def test_one_graph_serves_several_modules(copies, device):
    models, x = [make_mlp(device) for _ in range(3)], torch.randn(4, 16, device=device)
    fast = compiled(lambda model: model(x), copy_weights=copies)
    for k in [0, 1, 2] * 3:
        assert error_of(fast(models[k]), models[k](x)) < 5e-5
    for _ in range(5):  # a new parameter often takes the address of one that was freed
        models[0][3].bias = None
        models[0][3].bias = nn.Parameter(torch.randn(8, device=device))
        assert error_of(fast(models[0]), models[0](x)) < 5e-5


def test_weights_in_numpys_memory():
    model, x = make_mlp("cpu"), torch.randn(4, 16)
    array = model[3].bias.numpy().copy()
    model[3].bias = nn.Parameter(torch.from_numpy(array))
    fast = compiled(model)
    before = fast(x)
    array += 1
    torch.testing.assert_close(fast(x), before + 1)


def partly_supported(x):
    y = (x * 2).T.sort(dim=0).values[:, 1:]
    return torch.lgamma(y.abs() + 1).cos() + x.sum() + x.double().mean().float(), y


def test_other_ops_stay_in_pytorch_with_one_warning(device, tmp_path):
    x = torch.randn(5, 6, device=device)
    fast = compiled(partly_supported, dynamic=True, save=tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for each in x, x, torch.randn(7, 4, device=device):
            torch.testing.assert_close(fast(each), partly_supported(each))
    (warning,) = [str(each.message) for each in caught if "tinyfuse" in str(each.message)]
    assert all(word in warning for word in ("aten.sort", "aten.lgamma", "float64"))
    assert len(list(tmp_path.iterdir())) == 3


def test_strict_makes_that_an_error():
    with pytest.raises(BackendCompilerFailed, match=r"(?s)aten\.sort.*aten\.lgamma"):
        compiled(partly_supported, strict=True)(torch.randn(5, 6))
    with pytest.raises(BackendCompilerFailed, match='no option "strictly"'):
        compiled(torch.sin, strictly=True)(torch.randn(5))


def fail(*_):
    raise ValueError("a fault of ours")


@pytest.mark.parametrize("stage", ["tracing", "translation", "compilation"])
def test_a_failure_falls_back(stage, device, monkeypatch):
    def function(x, count):
        return F.hardswish(x[1:]).sin().flatten() * count + x.shape[0] ** 0.5

    if stage == "tracing":
        table = strides.decompositions_with_eager_strides()
        monkeypatch.setitem(table, torch.ops.aten.hardswish.default, fail)
    elif stage == "translation":
        monkeypatch.setitem(registry.LOWERINGS, "aten.sin.default", fail)
    else:
        monkeypatch.setattr(region, "Program", fail)
    fast = compiled(function, dynamic=True)
    with pytest.warns(UserWarning, match=f"{stage} failed with ValueError: a fault of ours"):
        for rows in 4, 7:
            x = torch.randn(rows, 3, device=device)
            torch.testing.assert_close(fast(x, rows + 2), function(x, rows + 2))
    torch.compiler.reset()
    with pytest.raises((BackendCompilerFailed, tinyfuse.Error), match="a fault of ours"):
        compiled(function, strict=True)(x, 2)


def test_random_numbers_keep_their_order(device):
    def function(x):
        return torch.rand_like(x.exp()) + 1, torch.rand(3, device=x.device) * 2

    results = []
    with pytest.warns(UserWarning, match="aten.rand"):
        for each in compiled(function), function:
            torch.manual_seed(1)
            results.append(each(torch.ones(3, device=device)))
    torch.testing.assert_close(*results)


def test_frozen_weights_need_no_no_grad(device):
    model, x = make_mlp(device).requires_grad_(False), torch.randn(4, 16, device=device)
    with torch.enable_grad():
        assert error_of(compiled(model, strict=True)(x), model(x)) < 5e-5


def test_inference_mode_and_autocast(device):
    with torch.inference_mode():
        model, x = make_mlp(device), torch.randn(64, 16, device=device)
        assert error_of(compiled(model, copy_weights=True)(x), model(x)) < 5e-5
        fast = compiled(model)
        for _ in range(2):
            assert error_of(fast(x), model(x)) < 5e-5
            model[3].bias.add_(1)
        with torch.autocast(device, torch.bfloat16):
            assert fast(x).dtype == torch.bfloat16 and error_of(fast(x), model(x)) < 2e-2


@pytest.mark.parametrize("index", [5, -1])
def test_an_index_out_of_range_is_an_error(index, device):
    table = nn.Embedding(5, 4).to(device)
    fast, good = compiled(table), torch.tensor([1], device=device)
    with pytest.raises(tinyfuse.Error, match="out of range"):
        fast(torch.tensor([index], device=device)).cpu()
        fast(good)  # a GPU is not waited for, so it tells at the next call
    assert torch.equal(fast(good), table(good))


def test_streams_and_cuda_graphs(gpu):
    model, x = make_mlp(gpu), torch.zeros(4, 16, device=gpu)
    fast = compiled(model)
    fast(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        fast(x)
        torch.cuda._sleep(200_000_000)
        x.normal_()
        assert error_of(fast(x), model(x)) < 5e-5
    with torch.cuda.graph(recording := torch.cuda.CUDAGraph()):
        y = fast(x)
    fast(torch.zeros(4000, 16, device=gpu))
    x.normal_()
    recording.replay()
    assert error_of(y, model(x)) < 5e-5


def test_tensors_on_two_devices(gpu):
    def function(x, scalar, host):
        return x * scalar + (host + 1).to(x.device)

    inputs = torch.randn(3, device=gpu), torch.tensor(2.0), torch.randn(3)
    with pytest.warns(UserWarning, match="on cpu"):
        torch.testing.assert_close(compiled(function)(*inputs), function(*inputs))
