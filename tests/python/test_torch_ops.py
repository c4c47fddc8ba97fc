"""Each kind of ATen op that is written by hand, against PyTorch."""

import pytest
import torch
import torch.nn.functional as F

import tinyfuse
from tinyfuse._torch.registry import LOWERINGS


def pointwise(x, i):
    edges = torch.cat([x.flatten(), x.new_tensor([0, 0.5, 1.5, -2.5, 1e-9, torch.inf, torch.nan])])
    names = "neg abs exp log sqrt rsqrt sin cos tanh erf floor relu sigmoid reciprocal ceil trunc"
    names += " round sign log1p expm1 log2 log10 exp2 isnan isinf logical_not"
    layers = F.silu, F.gelu, F.elu, F.softplus, F.leaky_relu, F.hardtanh, F.mish
    return [getattr(edges, name)() for name in names.split()], [each(x) for each in layers], x.tan()


def promotion(x, i):
    half, flags = x.half(), i > 0
    return (
        (i / 2, i * 0.5, i + flags, 3 - i, i.int() + i, x.sum() * half, i**2, 2**x, x**3, i < 0.5),
        (half * 1e5 * 1e-5, half + 1e-8, x.add(half, alpha=3), flags + flags, flags * flags),
        (flags & ~flags, flags ^ True, flags | (x < 0), torch.where(flags, i, 0.5), x.long()),
        (x.clamp(-1, 0.5), i.clamp(min=0), x.maximum(i), x.abs() ** -0.5, x.bool()),
    )


def division(x, i):
    pairs = (i, 3), (i, -3), (x, 0.7), (x.new_ones(1), 0.1), (x, x.flip(0) + 0.01)
    modes = "floor", "trunc"
    return [(a % b, a.fmod(b), [a.div(b, rounding_mode=m) for m in modes]) for a, b in pairs]


def reductions(x, i):
    return (
        (x.sum(), x.sum((0, 2), keepdim=True), (i > 0).sum(1), x.mean(-1), x.amax((0, 1)), x.min()),
        (x.argmax(), i.argmin(1), tuple(i.max(2)), tuple(x.min(0, keepdim=True)), (i > 3).any(1)),
        ((i > -9).all(), x.var(1), x.std((0, 2), correction=0), torch.var_mean(x, 2), x.cumsum(1)),
        (x.norm(dim=1), F.normalize(x, p=1), x.softmax(0), x.log_softmax(-1), x[:0].sum(0)),
    )


def moves(x, i):
    written = x.clone()
    written[1:, ::2, 1] = 7
    written[0, 1:3] = x[1, :2]
    views = x.permute(2, 0, 1), x[-1, 1:-1, ::3], x.split([1, 3], 1)[1]
    return (
        [each + 1 for each in (*views, x[:, :1].squeeze(1), x[None].expand(2, -1, -1, -1))],
        (torch.cat([x, i, x.new_empty(0)], 1), torch.stack([x, x], -1), x.repeat(2, 1, 2, 1)),
        (x.flip(0, 2), x.roll(2, 1), x.tril(1), F.pad(x, (1, -2, 0, 3), value=4), written),
        (torch.arange(9, 2, -2, device=x.device), torch.arange(0, 1, 0.3, device=x.device)),
        x + torch.eye(*x.shape[1:], device=x.device),
    )


def indexing(x, i):
    rows, columns = i[0, :2] % 3, i[1, :2] % 5 - 5
    return (
        (
            x[rows],
            x[:, rows],
            x[rows, :, columns],
            x[:, rows, columns],
            x.gather(1, i[:2, :, :3] % 4),
        ),
        (x.index_select(2, rows[0]), F.embedding(rows, x[0]), x.masked_fill(i > 0, -torch.inf)),
    )


def scatters(x, i):
    rows, columns, masked = i[0, :2] % 3, i[1, :2] % 5 - 5, x.clone()
    masked[i > 2] = 9
    apart = x.clone()
    apart[rows, :, columns] = x[0, :, 0]
    return (
        (
            masked,
            apart,
            x.index_put((rows,), x[0], accumulate=True),
            x.index_fill(2, columns[0], 3),
        ),
        (x.index_copy(1, rows[0, :1], x[:, :1]), x.index_add(2, rows[0], x, alpha=2)),
        [x.scatter_reduce(2, i % 5, x, "sum", include_self=each) for each in (True, False)],
        (x[:, :0].any(1), x[:, :0].all()),
        (x.scatter(1, i[:2, :, :3] % 4, 5), x.scatter_add(2, i % 5, x), i.scatter_add(0, i % 3, i)),
    )


def pooling(x, i):
    return (
        (F.max_pool2d(x, 3, 2, 1), F.max_pool1d(x, 2, ceil_mode=True), F.avg_pool2d(x, 2)),
        (F.avg_pool2d(x, 3, 2, 1, True, False), F.adaptive_avg_pool2d(x, (2, 3))),
    )


def layers(x, i):
    gain, image = x[0, 0], x[None]
    return (
        (x @ x[0].T, x @ x.mT, F.linear(x, x[0], gain[:4]), torch.einsum("abc,adc->bd", x, x)),
        (torch.addmm(x[0, :, :4], x[1], x[2].T, beta=2, alpha=0.5), F.rms_norm(x, [5], gain)),
        (F.layer_norm(x, [5], gain, gain), F.layer_norm(x, [4, 5]), F.group_norm(x, 2)),
        (F.conv1d(x, x[:2, :, :3], gain[:2], 2, 1), F.conv2d(image, image[..., :2, :2], stride=2)),
        F.conv2d(image, image[..., :2, :2], padding=(1, 2), dilation=2),
        (F.batch_norm(x, gain[:4], gain[1:].abs(), gain[1:], gain[:4]), F.instance_norm(x)),
    )


@pytest.mark.parametrize(
    "function",
    [pointwise, promotion, division, reductions, moves, indexing, scatters, pooling, layers],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_against_pytorch(function, dynamic, device):
    x, i = torch.randn(3, 4, 5, device=device), torch.randint(-7, 8, (3, 4, 5), device=device)
    torch.testing.assert_close(compiled(function, dynamic)(x, i), function(x, i), equal_nan=True)


def compiled(function, dynamic=False):
    return torch.compile(function, backend="tinyfuse", dynamic=dynamic, options={"strict": True})


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_a_remainder_rounds_its_number_first(dtype, device):
    def function(x):
        return x % 2.7, x.fmod(2.7), 1000.3 % x

    x = torch.tensor([2.7, 1000, -77], dtype=dtype, device=device)
    torch.testing.assert_close(compiled(function)(x), function(x), rtol=0, atol=0)


def test_a_rounded_zero_keeps_its_sign(device):
    x = torch.tensor([-0.25, -0.5, 0.25, -0.0], device=device)
    assert compiled(torch.round)(x).signbit().tolist() == [True, True, False, True]


@pytest.mark.parametrize("size", [1e19, 3e37, 1e-30])
def test_a_spread_whose_squares_leave_the_type(size, device):
    def function(x):
        return *torch.std_mean(x), x.var()

    x = torch.tensor([size, -size] * 4 + [size], device=device)
    wanted = [each.float() for each in function(x.double())]
    torch.testing.assert_close(compiled(function)(x), wanted, rtol=1e-6, atol=0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_strides_are_eagers_where_its_fake_kernels_differ(dynamic, device):
    def function(a, b):
        return (a // b).exp(), F.batch_norm(a, b[0, :, 0], b[1, :, 0]), a.baddbmm(b, b.mT @ b)

    a, b = torch.rand(5, 4, 3, device=device).permute(2, 1, 0), torch.rand(3, 4, 5, device=device)
    found = compiled(function, dynamic)(a, b + 1)
    torch.testing.assert_close(found, function(a, b + 1), check_stride=True)


DIVISIONS = {
    "floor": lambda a, b: a // b,
    "trunc": lambda a, b: a.div(b, rounding_mode="trunc"),
    "remainder": lambda a, b: a % b,
    "fmod": lambda a, b: a.fmod(b),
    "of a number": lambda a, b: 7 % b,
}


@pytest.mark.parametrize("function", DIVISIONS.values(), ids=DIVISIONS)
def test_an_integer_divided_by_zero_is_an_error(function):
    fast, a = compiled(function), torch.tensor([5, -6])
    with pytest.raises(tinyfuse.Error, match=r"divided.by.zero"):
        fast(a, torch.tensor([4, 0]))
    assert torch.equal(fast(a, torch.tensor([4, -4])), function(a, torch.tensor([4, -4])))


def test_an_integer_divided_by_the_number_zero_is_an_error():
    with pytest.raises(tinyfuse.Error, match=r"divided.by.zero"):
        compiled(lambda a: a % 0)(torch.tensor([5, -6]))


LOOKUPS = {
    "embedding": lambda x, i: F.embedding(i, x),
    "index_select": lambda x, i: x.index_select(1, i),
    "gather": lambda x, i: x.gather(1, i[None]),
    "gather of a vector": lambda x, i: x[0].gather(0, i),
    "index": lambda x, i: x[i],
    "two indices": lambda x, i: x[i, i.flip(0)],
    "take": lambda x, i: x[0].take(i),
    "take_along_dim": lambda x, i: x.take_along_dim(i[None], 1),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i),
    "index_put": lambda x, i: x.index_put((i, i.flip(0)), x[0, :2]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "scatter": lambda x, i: x.scatter(1, i[None], 1),
    "one_hot": lambda x, i: F.one_hot(i, 4),
}


@pytest.mark.parametrize("function", LOOKUPS.values(), ids=LOOKUPS)
def test_an_index_is_refused_just_where_eager_refuses_it(function, device):
    fast, x = compiled(function), torch.randn(4, 4)
    for index in 3, 4, -1, -4, -5, -100, 2**32:
        i = torch.tensor([1, index])
        try:
            wanted = function(x, i)  # on the CPU, since a GPU would not survive it
        except (IndexError, RuntimeError):
            with pytest.raises(tinyfuse.Error, match="out of range"):
                fast(x.to(device), i.to(device))
        else:
            torch.testing.assert_close(fast(x.to(device), i.to(device)).cpu(), wanted)


@pytest.mark.parametrize("reads_old_values", [False, True])
def test_an_input_is_updated_in_place(reads_old_values, device, tmp_path, kernels_of):
    def function(table, at, other, rows):
        before = table.sum(1) if reads_old_values else 0
        table.index_copy_(0, at, rows * 2)
        kept = other.index_copy(0, at, rows)
        other.copy_(kept)  # which must not become the memory of `kept`
        return table.sum(1) - before, kept

    given = torch.randn(6, 4), torch.tensor([4, 1]), torch.randn(6, 4), torch.randn(2, 4)
    mine = [each.to(device, copy=True) for each in given]
    options = {"strict": True, "save": tmp_path}
    found = torch.compile(function, backend="tinyfuse", options=options)(*mine)
    torch.testing.assert_close((found, mine), (function(*given), given), check_device=False)
    assert found[1].data_ptr() != mine[2].data_ptr()
    kinds = [kernel["kind"] for kernel in kernels_of(tmp_path / "0")]
    assert kinds.count("copy") == 2 - reads_old_values


def test_every_name_in_the_table_is_an_op():
    import tinyfuse._torch.attention
    import tinyfuse._torch.backend  # noqa: F401

    assert len(LOWERINGS) > 100
    for name in LOWERINGS:
        space, op, overload = name.split(".")
        assert overload in getattr(getattr(torch.ops, space), op).overloads(), name
