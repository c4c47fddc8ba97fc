"""Runs the samples of PyTorch's own OpInfo database through the backend, against eager."""

import functools
import math
import re
import warnings

import torch
from torch.utils import _pytree

from tinyfuse._torch.tensors import TORCH_TYPES

EDGES = [0.0, -0.0, 0.25, -0.25, 0.5, -0.5, 1, -1, 1.5, -2.5, 2.7, 7, -30, 1000]
EDGES += [math.inf, -math.inf, math.nan]
SAMPLES_IN_A_GRAPH = 40


@functools.cache
def database():
    """By names such as div.floor_rounding. The import takes seconds, so it waits until needed."""
    # It would also forbid every later test to set a flag such as allow_tf32.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        from torch.testing._internal.common_methods_invocations import op_db
    return {op.full_name: op for op in op_db}


def types_of(op, device):
    return [dtype for dtype in TORCH_TYPES.values() if op.supports_dtype(dtype, device)]


def samples_of(op, dtype, device):
    """PyTorch's own, and harder ones with special values or permuted axes, as (args, kwargs)."""
    from torch.testing._internal.opinfo import core

    with warnings.catch_warnings(record=True):
        given = list(op.sample_inputs(device, dtype))
    own = [((x.input, *x.args), x.kwargs) for x in given if not x.kwargs.get("dropout_p")]
    # An infinity or a NaN has no defined value as an integer.
    stays_float = dtype.is_floating_point and op.name not in ("int", "long")
    edges = torch.tensor([x for x in EDGES if stays_float or math.isfinite(x)]).to(device, dtype)
    harder = []
    if isinstance(op, core.UnaryUfuncInfo):
        harder.append(((edges, *own[0][0][1:]), own[0][1]))
    elif isinstance(op, core.BinaryUfuncInfo):
        divides = not dtype.is_floating_point and re.search("div|mod|remainder", op.name)
        harder.append(((edges[:, None], edges[edges != 0] if divides else edges), own[0][1]))
    elif isinstance(op, core.ReductionOpInfo):
        pairs = torch.cartesian_prod(edges, edges)
        args, kwargs = next(op.generate_args_kwargs(pairs, dim=1))
        harder.append(((pairs, *args), kwargs | {"dim": 1}))
    permutable = [(args, kwargs) for args, kwargs in own if has_two_axes(args[0])]
    for (first, *others), kwargs in permutable[:1] + permutable[1:][-1:]:
        axes = list(reversed(range(first.ndim)))
        harder.append(((first.permute(axes).contiguous().permute(axes), *others), kwargs))
    return own, harder


def has_two_axes(x):
    return torch.is_tensor(x) and x.layout == torch.strided and sum(n > 1 for n in x.shape) > 1


def run_eagerly(op, sample):
    """No tensors, if eager refuses the sample."""
    try:
        with warnings.catch_warnings(record=True):
            return tensors_in(op(*sample[0], **sample[1]))
    except Exception:
        return []


def with_eager_results(op, samples):
    return [(sample, wanted) for sample in samples if (wanted := run_eagerly(op, sample))]


def run_compiled(op, cases, told, fullgraph):
    """Gives (sample, result, eager's result) for each. The backend's warnings go to `told`."""
    results = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for start in range(0, len(cases), SAMPLES_IN_A_GRAPH):
            results += run_as_one_graph(op, cases[start : start + SAMPLES_IN_A_GRAPH], fullgraph)
    told += [str(each.message) for each in caught if "tinyfuse" in str(each.message)]
    return results


def run_as_one_graph(op, cases, fullgraph):
    leaves, structure = _pytree.tree_flatten([sample for sample, _ in cases])
    places = [k for k, each in enumerate(leaves) if torch.is_tensor(each)]

    @torch.compiler.allow_in_graph  # which spares the reading of its bytecode
    def run_all(anchor, *tensors):
        given = dict(zip(places, tensors, strict=True))
        calls = _pytree.tree_unflatten([given.get(k, x) for k, x in enumerate(leaves)], structure)
        return [tensors_in(op(*args, **kwargs)) for args, kwargs in calls]

    torch.compiler.reset()
    options = {"backend": "tinyfuse", "dynamic": False, "fullgraph": fullgraph}
    # PyTorch compiles no function that lacks a tensor, as a sample of arange does.
    results = torch.compile(lambda *x: run_all(*x), **options)(
        torch.ones(()), *[leaves[k] for k in places]
    )
    return [(sample, each, wanted) for (sample, wanted), each in zip(cases, results, strict=True)]


def tensors_in(result):
    return [each for each in _pytree.tree_leaves(result) if torch.is_tensor(each)]


def strides_of(x):
    """Those that place any element."""
    return [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1 and x.numel()]


def difference(found, wanted, exact, signed_zeros):
    """Says how a result is wrong, if it is. `exact` gives eager's result in f64, or None."""
    kinds = [(x.dtype, x.shape, x.device, x.layout) for x in (found, wanted)]
    if kinds[0] != kinds[1]:
        return f"it is {kinds[0]}, and not {kinds[1]}"
    if found.layout == torch.strided and strides_of(found) != strides_of(wanted):
        return f"its strides are {found.stride()}, and not {wanted.stride()}"
    try:
        torch.testing.assert_close(found, wanted, equal_nan=True)
    except AssertionError as error:
        if not found.is_floating_point() or not is_as_exact(found, wanted, exact()):
            return " ".join(str(error).split())
    if signed_zeros and found.is_floating_point():
        flipped = (found == 0) & (wanted == 0) & (found.signbit() != wanted.signbit())
        if flipped.any():
            return f"the zero at {flipped.nonzero()[0].tolist()} has the other sign"
    return None


def is_as_exact(found, wanted, exact):
    """Whether each element is eager's, or lies about as near to the exact result as eager's do."""
    if exact is None or exact.shape != wanted.shape:
        return False
    eps = torch.finfo(found.dtype).eps
    found, wanted, exact = found.double(), wanted.double(), exact.double()
    worst = (wanted - exact).abs().nan_to_num(0, 0).max()
    bound = 3 * worst + 2 * eps * exact.abs().nan_to_num(0, 0)
    is_same = torch.isclose(found, wanted, rtol=0, atol=0, equal_nan=True)
    return bool((is_same | ((found - exact).abs() <= bound)).all())


def widen(x):
    if isinstance(x, torch.dtype):
        return torch.double if x.is_floating_point else x
    return x.to(widen(x.dtype))


def describe(sample):
    def brief(x):
        return f"{x.dtype}{list(x.shape)}/{x.stride() if x.layout == torch.strided else x.layout}"

    return str(_pytree.tree_map_only(torch.Tensor, brief, sample))


def differences(op, sample, result, wanted, signed_zeros):
    """A line for each tensor of the result that is wrong."""

    def exact(k):
        wide = run_eagerly(op, _pytree.tree_map_only((torch.Tensor, torch.dtype), widen, sample))
        return wide[k] if wide else None

    return [
        f"{op.full_name}{describe(sample)}: result {k}: {how}"
        for k, pair in enumerate(zip(result, wanted, strict=True))
        if (how := difference(*pair, functools.partial(exact, k), signed_zeros))
    ]
