"""tinyfuse.attention, against attention in float64."""

import pytest
import torch
import torch.nn.functional as F
from models import error_of

import tinyfuse
from tinyfuse._graph.attention import Attention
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
    folder = write_folder(tmp_path, *graph.finish({"out": Attention(q, k, v).result()}))
    lengths = {"q_length": 3, "k_length": 5, "v_length": 5}
    assert [kernel["kind"] for kernel in kernels_of(folder, **lengths)] == ["attention"]
    model, x = tinyfuse.load(folder, device="cpu"), torch.randn(2, 5, 8)
    with pytest.raises(tinyfuse.Error, match="differ"):
        model(q=x, k=x, v=x[:, :4])


def gradients_of(function, tensors, incoming, dtype=None, **options):
    leaves = {name: x.detach().to(dtype or x.dtype).requires_grad_() for name, x in tensors.items()}
    result = function(**leaves, **options)
    return torch.autograd.grad(result, [*leaves.values()], incoming.to(result.dtype))


def check_gradients(tensors, **options):
    q, v = tensors["q"], tensors["v"]
    incoming = torch.randn(*q.shape[:-1], v.shape[-1], device=q.device).to(q.dtype)
    found = gradients_of(tinyfuse.attention, tensors, incoming, **options)
    theirs = gradients_of(reference, tensors, incoming, **options)
    wanted = gradients_of(reference, tensors, incoming, torch.float64, **options)
    for ours, own, exact in zip(found, theirs, wanted, strict=True):
        bound = 5e-6 if q.dtype == torch.float32 else 1.5 * error_of(own, exact)
        assert ours.dtype == own.dtype and error_of(ours, exact) < bound


def heads(device, dtype=torch.float32, groups=4, queries=70, keys=90):
    sizes = {"q": (4, queries), "k": (groups, keys), "v": (groups, keys)}
    return {
        name: torch.randn(2, *each, 32, device=device).to(dtype) for name, each in sizes.items()
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_gradients(dtype, device):
    check_gradients(heads(device, dtype), causal=True)
    check_gradients(heads(device, dtype, queries=150), window=20, scale=0.3)
    check_gradients(heads(device, dtype, groups=2), causal=True)
    for shape in (2, 1, 1, 90), (70, 90):
        check_gradients(heads(device, dtype), mask=torch.rand(shape, device=device) < 0.7)


@pytest.mark.parametrize("shape", [(2, 4, 70, 90), (4, 1, 90), (70, 90)], ids=str)
def test_a_mask_gets_its_gradient(shape, device):
    check_gradients(heads(device) | {"mask": torch.randn(shape, device=device)}, causal=True)


def test_gradients_of_odd_shapes(device):
    q, k, v = heads(device).values()
    check_gradients({"q": q[:, :, :1], "k": k[:1, :1], "v": v[:1, :1, :, :5]})
    check_gradients({"q": q[0, 0], "k": k[0, 0], "v": v[0, 0]})
    check_gradients({"q": q.transpose(0, 1), "k": k.transpose(0, 1), "v": v.transpose(0, 1)})
    empty = {"q": q, "k": k[:, :, :0], "v": v[:, :, :0]}
    assert not gradients_of(tinyfuse.attention, empty, torch.ones_like(q))[0].any()


@pytest.mark.parametrize("name", "qkv")
def test_one_gradient_alone(name, device):
    tensors, found = heads(device), []
    for function in tinyfuse.attention, reference:
        leaf = tensors[name].clone().requires_grad_()
        function(**tensors | {name: leaf}, causal=True).sum().backward()
        found.append(leaf.grad)
    assert error_of(*found) < 1e-5


def test_rows_that_are_masked_whole_have_their_gradients(device):
    tensors, incoming = heads(device), torch.randn(2, 4, 70, 32, device=device)
    is_kept = (torch.arange(90, device=device) >= 3).expand(70, 90)
    check_gradients(tensors, mask=is_kept, causal=True)
    # The first rows see only keys with the fill, and so are their values' mean.
    mask = torch.where(is_kept, 0, torch.finfo(torch.float32).min)
    of_values = gradients_of(tinyfuse.attention, tensors, incoming, mask=mask, causal=True)[2]
    assert error_of(of_values.sum(-2), incoming.sum(-2)) < 1e-5


def test_a_second_derivative_is_refused():
    q = Q.clone().requires_grad_()
    (first,) = torch.autograd.grad(tinyfuse.attention(q, Q, Q).sum(), q, create_graph=True)
    with pytest.raises(tinyfuse.Error, match="no second derivative"):
        first.sum().backward()


def test_other_kinds_of_derivative_are_refused():
    def function(q):
        return tinyfuse.attention(q, Q, Q).sum()

    with pytest.raises(tinyfuse.Error, match="no forward-mode"):
        torch.func.jvp(function, (Q,), (Q,))
    with pytest.raises(tinyfuse.Error, match=r"torch\.func"):
        torch.func.grad(function)(Q)


def test_autocast_chooses_the_type(device):
    with torch.autocast(device, torch.bfloat16):
        assert tinyfuse.attention(**heads(device)).dtype == torch.bfloat16


def test_it_is_a_well_formed_op(device, tmp_path, kernels_of):
    q, k, v = (torch.randn(2, 4, 5, 8, device=device) for _ in "qkv")
    tinyfuse.attention(q, k, v)
    torch.library.opcheck(torch.ops.tinyfuse.attention, (q, k, v, True, 3, None, None))

    bias = torch.randn(5, 5, device=device)
    *leaves, bias = (each.clone().requires_grad_() for each in (q, k, v, bias))
    torch.library.opcheck(torch.ops.tinyfuse.attention, (*leaves, True, 3, bias, None))

    def function(q, k, v):
        return tinyfuse.attention(q, k, v, causal=True)

    for options in {"backend": "aot_eager"}, {"backend": "tinyfuse", "options": {"save": tmp_path}}:
        found = torch.compile(function, fullgraph=True, **options)(q, k, v)
        torch.testing.assert_close(found, function(q, k, v))
    assert [kernel["kind"] for kernel in kernels_of(tmp_path / "0")] == ["attention"]
