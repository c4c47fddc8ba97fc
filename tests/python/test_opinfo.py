"""PyTorch's own samples of each op, through the backend.

A seeded subset runs by default, and all of them with TINYFUSE_OPINFO=all.
"""

import os
import random
import re

import opinfo
import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException

RUNS_ALL = os.environ.get("TINYFUSE_OPINFO") == "all"

# What docs/pytorch.md lists, and what decomposes into it.
POINTWISE = """
abs add addcdiv addcmul bitwise_and bitwise_not bitwise_or bitwise_xor ceil clamp clamp_max
clamp_min cos deg2rad div.floor_rounding div.no_rounding_mode div.trunc_rounding eq erf exp exp2
expm1 floor floor_divide fmod frac ge gt heaviside isclose isfinite isinf isnan isneginf isposinf le
lerp log log10 log1p log2 logaddexp logaddexp2 logical_and logical_not logical_or logical_xor logit
lt masked_fill max.binary maximum min.binary minimum mul nan_to_num ne neg positive pow rad2deg
reciprocal remainder round round.decimals_0 round.decimals_3 round.decimals_neg_3 rsqrt rsub sgn
sigmoid sign sin sinc special.entr special.ndtr special.xlog1py sqrt square sub tan tanh true_divide
trunc where xlogy __radd__ __rand__ __rdiv__ __rmod__ __rmul__ __ror__ __rpow__ __rsub__ __rxor__
bfloat16 bool float half int long to
"""
REDUCTIONS = """
all amax amin aminmax any argmax argmin count_nonzero cumsum cumulative_trapezoid diff
linalg.vector_norm log_softmax logsumexp max.reduction_no_dim max.reduction_with_dim mean
min.reduction_no_dim min.reduction_with_dim nanmean nansum norm norm.fro norm.inf renorm softmax std
std.unbiased std_mean std_mean.unbiased sum sum_to_size trace trapezoid var var.unbiased var_mean
var_mean.unbiased native_batch_norm native_layer_norm
"""
PRODUCTS = """
addmm addmm.decomposed addr baddbmm bmm cross dot einsum inner kron linalg.multi_dot linalg.vecdot
matmul mm mv outer tensordot vdot __rmatmul__
"""
SHAPES = """
H T mT arange atleast_3d block_diag broadcast_tensors broadcast_to cartesian_prod cat chunk clone
column_stack constant_pad_nd contiguous diag diag_embed diagflat diagonal dsplit dstack empty
empty_like expand expand_as eye fill flatten flip fliplr flipud full full_like hsplit hstack
linspace meshgrid.variadic_tensors movedim narrow new_full new_ones new_zeros ones ones_like permute
ravel repeat reshape reshape_as roll rot90 scalar_tensor select select_scatter slice slice_scatter
split split.list_args split_with_sizes squeeze squeeze.multiple stack t tile transpose
tril triu unbind unflatten unfold unsqueeze view view_as vsplit vstack zeros zeros_like
__getitem__ gather index_select take take_along_dim
index_add index_copy index_fill index_put scatter scatter_add
"""
LAYERS = """
batch_norm binary_cross_entropy binary_cross_entropy_with_logits celu channel_shuffle conv1d conv2d
conv3d cosine_embedding_loss cosine_similarity cross_entropy elu embedding gelu glu group_norm
hardshrink hardsigmoid hardswish hardtanh huber_loss instance_norm kl_div l1_loss layer_norm
leaky_relu linear logsigmoid mish mse_loss nll_loss normalize pad.circular pad.constant pad.reflect
pad.replicate pairwise_distance pixel_shuffle pixel_unshuffle prelu relu relu6 rms_norm
scaled_dot_product_attention selu silu smooth_l1_loss softmin softplus softshrink softsign
tanhshrink threshold unfold
adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d avg_pool1d avg_pool2d avg_pool3d
max_pool1d max_pool2d max_pool3d
"""
CLAIMED = (POINTWISE + REDUCTIONS + PRODUCTS + SHAPES).split()
CLAIMED += [f"nn.functional.{name}" for name in LAYERS.split()]

# Why a sample of those ops may stay in PyTorch.
LIMITS = (
    "is not one of f32|only on bool|transposed or has groups|a backward pass needs|embedding_renorm"
    '|_local_scalar_dense|_assert_scalar|"eps" must be|size depends on the values|aten.linspace'
    "|has a tensor on cpu|aten.abs.default: it does not take bool"
    "|only sums are supported|indices of its maxima|average takes only floats|indexing by a mask"
)
# These choose between equal values, and eager's own kernels differ on which zero that is.
TAKES_EITHER_ZERO = "max|min|clamp|relu|hardtanh|hardswish|shrink"
IS_RANDOM = (
    "rand|normal|bernoulli|dropout|uniform|cauchy|exponential|geometric|multinomial|rrelu"
    "|_attention_forward"  # which gives its generator's state, or memory that it never wrote
)
SHARDS = 32


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def some(items, count, seed):
    return random.Random(seed).sample(items, min(count, len(items)))


@pytest.mark.parametrize("name", CLAIMED)
def test_a_claimed_op_equals_eager(name, device, record_property):
    op = opinfo.database()[name]
    types = opinfo.types_of(op, device)
    cases, counts, told, wrong = [], {}, [], []
    for dtype in types if RUNS_ALL else some(types, 1, name):
        own, harder = opinfo.samples_of(op, dtype, device)
        taken = opinfo.with_eager_results(op, (own if RUNS_ALL else some(own, 3, name)) + harder)
        counts[str(dtype)] = len(taken)
        cases += taken
    signed_zeros = not re.search(TAKES_EITHER_ZERO, name)
    for sample, result, wanted in opinfo.run_compiled(op, cases, told, fullgraph=True):
        for each in (*result, *wanted) if "empty" in name else ():
            each.zero_()
        wrong += opinfo.differences(op, sample, result, wanted, signed_zeros)
    reasons = [line for text in told for line in text.splitlines() if not line.endswith("ops:")]
    wrong += [line for line in reasons if not re.search(LIMITS, line)]
    record_property("samples", counts)
    assert not wrong, "\n".join(wrong)
    assert sum(counts.values()) > 0


@pytest.mark.parametrize("shard", range(SHARDS if RUNS_ALL else 1))
def test_any_other_op_falls_back_or_equals_eager(shard, device, record_property):
    names = [name for name in opinfo.database() if name not in CLAIMED and "sparse" not in name]
    counts, wrong = {}, []
    for name in names[shard::SHARDS]:
        op = opinfo.database()[name]
        for dtype in opinfo.types_of(op, device)[:1]:
            samples = some(opinfo.samples_of(op, dtype, device)[0], 4, name)
            cases, told = opinfo.with_eager_results(op, samples), []
            try:
                results = opinfo.run_compiled(op, cases, told, fullgraph=False)
            except TorchDynamoException as error:  # before any backend is reached
                assert not isinstance(error, BackendCompilerFailed), name
                continue
            counts[name] = len(cases)
            # A random op must be reseeded, and a factorisation magnifies any rounding.
            if not re.search(f"{IS_RANDOM}|empty|lowrank", name + "".join(told)):
                for sample, result, wanted in results:
                    wrong += opinfo.differences(op, sample, result, wanted, signed_zeros=False)
    record_property("samples", counts)
    assert not wrong, "\n".join(wrong)
    assert sum(counts.values()) > 0
