"""tinyfuse.attention, against attention in float64."""

import pytest
import torch
import torch.nn.functional as F
from models import error_of

import tinyfuse
from tinyfuse._graph import layers
from tinyfuse._graph.folder import write_folder
from tinyfuse._graph.graph import Graph


def reference(q, k, v, causal=False, window=None, mask=None, scale=None):
    i, j = torch.arange(q.shape[-2])[:, None], torch.arange(k.shape[-2])
    seen = ((j <= i) | (not causal)) & ((i - j).abs() < (window or 10**9))
    bias = torch.where(seen.to(q.device), 0.0, -torch.inf).to(q.dtype)
    if mask is not None:
        bias = bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask.to(q.dtype)
    grouped = q.ndim > 2 and q.shape[-3] != k.shape[-3]
    return F.scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=grouped)


def check(q, k, v, **options):
    found = tinyfuse.attention(q, k, v, **options)
    wanted = reference(q.double(), k.double(), v.double(), **options)
    bound = (
        5e-5 if q.dtype == torch.float32 else 1.5 * error_of(reference(q, k, v, **options), wanted)
    )
    assert found.dtype == q.dtype and error_of(found, wanted) < bound


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"causal": True, "window": 20}, {"window": 9, "scale": 0.3}],
    ids=str,
)
def test_positional_masks(options, dtype, device):
    for queries, keys in (150, 150), (40, 77):
        q, k, v = (torch.randn(2, 3, n, 64, device=device).to(dtype) for n in (queries, keys, keys))
        check(q, k, v, **options)


@pytest.mark.parametrize("shape", [(33, 50), (2, 1, 1, 50), (2, 4, 33, 50), (4, 1, 50)], ids=str)
def test_masks_from_tensors(shape, device):
    q, k, v = (torch.randn(2, 4, n, 32, device=device) for n in (33, 50, 50))
    bias = torch.randn(shape, device=device)
    check(q, k, v, mask=bias)
    check(q, k, v, mask=(bias > 0).expand(2, 4, 33, 50), causal=True)


def test_a_row_that_sees_no_key_is_zeros(device):
    q, k, v = torch.randn(3, 1, 2, 4, 16, device=device)
    mask = torch.tensor([[True], [False], [True], [True]], device=device)
    assert (tinyfuse.attention(q, k, v, mask=mask)[:, :, 1] == 0).all()
    assert (tinyfuse.attention(q, k[:, :, :0], v[:, :, :0]) == 0).all()
    assert tinyfuse.attention(q[:0], k[:0], v[:0]).shape == (0, 2, 4, 16)


def test_shapes_and_strides(device):
    def random(*shape):
        return torch.randn(shape, device=device)

    check(random(2, 6, 9, 16), random(2, 2, 11, 16), random(2, 2, 11, 24))
    check(random(2, 6, 1, 16), random(1, 1, 300, 16), random(1, 1, 300, 16))
    check(*random(3, 5, 8), causal=True)
    check(*random(3, 2, 3, 2, 5, 8))
    check(*[random(2, 10, 3, 16).transpose(1, 2) for _ in "qkv"], causal=True)
    check(*random(2, 10, 3, 4, 16).permute(2, 0, 3, 1, 4))
    check(*[random(1, 1, 7, 16).expand(3, 4, 7, 16) for _ in "qkv"])


def test_new_sizes_compile_nothing(monkeypatch):
    tinyfuse.attention(*torch.randn(3, 2, 5, 9, 8))
    monkeypatch.delattr(tinyfuse._core, "load_text")
    check(*torch.randn(3, 4, 5, 30, 8))


Q = torch.zeros(2, 4, 5, 8)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ((Q, Q.half(), Q), {}, "share one of the types"),
        ((Q, Q[..., :4], Q), {}, "share their last size"),
        ((Q, Q[:, :3], Q[:, :3]), {}, "multiple of k's"),
        ((Q, Q[0], Q[0]), {}, "as many axes"),
        ((Q, Q, Q), {"mask": torch.ones(5, 4)}, "must broadcast"),
        ((Q, Q, Q), {"mask": torch.ones(5, 5).long()}, "must be bool"),
        ((Q, Q, Q), {"window": 0}, "window is 0"),
    ],
)
def test_bad_input(inputs, options, message):
    with pytest.raises(tinyfuse.Error, match=message):
        tinyfuse.attention(*inputs, **options)


def test_an_imported_cache_may_give_keys_and_values_a_symbol_each(tmp_path, kernels_of):
    graph = Graph(["q", "k", "v", "out"])
    q, k, v = (graph.input(x, "f32", [2, graph.symbol(f"{x}_length", 1), 8]) for x in "qkv")
    folder = write_folder(tmp_path, *graph.finish({"out": layers.attention(q, k, v)}))
    lengths = {"q_length": 3, "k_length": 5, "v_length": 5}
    assert [kernel["kind"] for kernel in kernels_of(folder, **lengths)] == ["attention"]
    model, x = tinyfuse.load(folder, device="cpu"), torch.randn(2, 5, 8)
    with pytest.raises(tinyfuse.Error, match="differ"):
        model(q=x, k=x, v=x[:, :4])


def test_a_backward_pass_is_refused():
    result = tinyfuse.attention(Q.clone().requires_grad_(), Q, Q)
    with pytest.raises(tinyfuse.Error, match="no backward pass"):
        result.sum().backward()


def test_it_is_a_well_formed_op(device, tmp_path, kernels_of):
    q, k, v = (torch.randn(2, 4, 5, 8, device=device) for _ in "qkv")
    tinyfuse.attention(q, k, v)
    torch.library.opcheck(torch.ops.tinyfuse.attention, (q, k, v, True, 3, None, None))

    def function(q, k, v):
        return tinyfuse.attention(q, k, v, causal=True)

    for options in {"backend": "aot_eager"}, {"backend": "tinyfuse", "options": {"save": tmp_path}}:
        found = torch.compile(function, fullgraph=True, **options)(q, k, v)
        torch.testing.assert_close(found, function(q, k, v))
    assert [kernel["kind"] for kernel in kernels_of(tmp_path / "0")] == ["attention"]
