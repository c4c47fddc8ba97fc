"""Training through torch.compile, against eager mode in float64."""

import copy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from models import LAYERS, PlainGpt, error_of, make_inputs, make_transformer, randomize
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from toy_tokenizer import write_checkpoint

from tinyfuse._torch.program import Program

pytestmark = pytest.mark.filterwarnings("error:tinyfuse leaves")


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="tinyfuse", dynamic=dynamic, options=options)


def loss_of(model, inputs):
    if hasattr(model, "lm_head"):
        return model(**inputs, labels=inputs["input_ids"], use_cache=False).loss
    return (model(**inputs).last_hidden_state.double() - 1).sin().mean()


def gradients_of(model, loss):
    """By name, leaving out the parameters that the loss does not depend on."""
    names, parameters = zip(*model.named_parameters(), strict=True)
    found = torch.autograd.grad(loss, parameters, allow_unused=True)
    return {name: each for name, each in zip(names, found, strict=True) if each is not None}


def check_beside(found, wanted, bounds):
    largest = max(each.norm() for each in wanted.values())
    for name, exact in wanted.items():
        # That of a bias of the keys is zero, but for rounding.
        if exact.norm() > 1e-6 * largest:
            assert error_of(found[name], exact) < bounds(name), name


def schedules_in(kernels):
    return [each["tile"].partition(",")[0] for each in kernels if each["kind"] == "attention"]


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_every_parameter_gets_its_gradient(family, device, tmp_path, kernels_of):
    model = randomize(make_transformer(family, "sdpa"), 0.05).to(device)
    exact = copy.deepcopy(model).double()
    fast = compiled(model, save=tmp_path)
    # The second call makes the sizes symbols, and the third must reuse its graphs.
    for batch, tokens in (1, 16), (2, 9), (3, 21):
        inputs = make_inputs(family, batch, tokens, device, padded=True)
        wanted = gradients_of(exact, loss_of(exact, inputs))
        check_beside(gradients_of(model, loss_of(fast, inputs)), wanted, lambda _: 2e-5)
    *_, forward, backward = graphs = [kernels_of(folder) for folder in sorted(tmp_path.iterdir())]
    assert len(graphs) == 4 and len(schedules_in(forward)) == LAYERS
    each_layer = ["backward for queries", "backward for keys and values"]
    assert schedules_in(backward) == each_layer * LAYERS


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_autocast_is_as_exact_as_pytorchs(family, device):
    model = randomize(make_transformer(family, "sdpa"), 0.05).to(device)
    exact, inputs = copy.deepcopy(model).double(), make_inputs(family, 16, 32, device)
    wanted = gradients_of(exact, loss_of(exact, inputs))
    with torch.autocast(device, torch.bfloat16):
        losses = [loss_of(each, inputs) for each in (compiled(model, strict=True), model)]
    found, theirs = (gradients_of(model, loss) for loss in losses)
    check_beside(found, wanted, lambda name: 1.5 * error_of(theirs[name], wanted[name]))


def test_attention_that_is_spelled_out(device):
    model, ids = PlainGpt().eval().to(device), torch.randint(211, (2, 40), device=device)
    found, wanted = (
        gradients_of(model, each(ids).square().mean()) for each in (compiled(model), model)
    )
    check_beside(found, wanted, lambda _: 2e-5)


def saved_by(function, *inputs):
    """The tensors that a call keeps for its backward pass, apart from its inputs."""
    saved = {}

    def keep(x):
        saved[x.untyped_storage().data_ptr()] = x
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        function(*inputs)
    for x in inputs:
        saved.pop(x.untyped_storage().data_ptr(), None)
    return [*saved.values()]


def test_pointwise_values_are_computed_again():
    def function(x):
        return x.sigmoid().sigmoid().sigmoid()

    x = torch.randn(1000, requires_grad=True)
    assert len(saved_by(function, x)) == 3
    (saved,) = saved_by(compiled(function), x)
    torch.testing.assert_close(saved, function(x))  # which is in memory anyway


def test_the_loss_keeps_one_copy_of_the_logits():
    def function(x, head, targets):
        with torch.autocast("cpu", torch.bfloat16):
            return F.cross_entropy(F.linear(x, head).float(), targets)

    x, head = (torch.randn(rows, 8, requires_grad=True) for rows in (64, 1000))
    saved = saved_by(compiled(function), x, head, torch.randint(1000, (64,)))
    assert [each.dtype for each in saved if each.numel() >= 64 * 1000] == [torch.bfloat16]


def test_attention_keeps_no_scores_and_no_mask():
    def function(x):
        positions = torch.arange(x.shape[-2])
        return F.scaled_dot_product_attention(x, x, x, positions[:, None] >= positions)

    saved = saved_by(compiled(function), torch.randn(1, 2, 300, 8, requires_grad=True))
    assert sorted(each.numel() for each in saved) == [2 * 300, 2 * 300 * 8]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_with_its_options(reduction, device):
    def function(x, weight):
        return F.cross_entropy(x, targets, weight, ignore_index=2, reduction=reduction).sin().sum()

    x = torch.randn(6, 5, device=device, requires_grad=True)
    targets = torch.tensor([0, 2, 4, 4, 1, 2], device=device)
    for weight in None, torch.rand(5, device=device):
        found = [torch.autograd.grad(each(x, weight), x) for each in (compiled(function), function)]
        torch.testing.assert_close(*found)


def test_dropout_stays_in_pytorch_with_one_warning(device):
    model = make_transformer("gpt2", "sdpa").to(device).train()
    inputs, found = make_inputs("gpt2", 2, 9, device), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for each in compiled(model), torch.compile(model, backend="aot_eager"):
            torch.manual_seed(1)
            found.append(gradients_of(model, loss_of(each, inputs)))
    (said,) = [str(each.message) for each in caught if "tinyfuse" in str(each.message)]
    assert "dropout" in said
    check_beside(*found, lambda _: 2e-5)
    with pytest.raises(BackendCompilerFailed, match="dropout"):
        loss_of(compiled(model, strict=True), inputs)


def test_steps_follow_eager_mode_and_repeat_their_bits(device, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    start, inputs = make_transformer("gpt2", "sdpa").to(device), make_inputs("gpt2", 4, 30, device)

    def train(compiles):
        model = copy.deepcopy(start)
        # A copy of the weights would not see the optimizer's steps.
        fast = compiled(model, copy_weights=True) if compiles else model
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(5):
            losses.append(loss_of(fast, inputs))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(losses).detach()

    torch.use_deterministic_algorithms(True)
    try:
        first, second, wanted = train(True), train(True), train(False)
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(first, second) and error_of(first, wanted) < 1e-5 and first[-1] < first[0]


def test_a_backward_pass_writes_only_over_what_it_alone_holds(device, monkeypatch):
    spoilt = []
    run = Program.__call__

    def run_and_spoil(program, tensors):
        """The CPU writes over nothing, and the GPU only over what it needs."""
        results = run(program, tensors)
        spoilt.extend(tensors[k].data.fill_(7).shape for k in program._donated)
        return results

    def loss(x, a, b):
        shown = x @ a
        return shown, ((shown.tanh() @ b).softmax(-1) ** 2).sum()

    def check(total, **how):
        found = torch.autograd.grad(total, leaves, **how)
        assert all(error_of(*pair) < 1e-4 for pair in zip(found, wanted, strict=True))

    monkeypatch.setattr(Program, "__call__", run_and_spoil)
    leaves = [torch.randn(shape, device=device) for shape in ((16, 8), (8, 32), (32, 64))]
    wanted = torch.autograd.grad(loss(*[x.requires_grad_() for x in leaves])[1], leaves)
    shown, total = compiled(loss)(*leaves)
    check(total)
    assert (16, 64) in spoilt and error_of(shown, leaves[0] @ leaves[1]) < 1e-5

    # A pass that retains the graph is given copies, unless it was the first, which donates nothing.
    with torch._functorch.config.patch(donated_buffer=False):
        total = compiled(loss)(*leaves)[1]
        check(total, retain_graph=True)
        check(total)
    torch.compiler.reset()
    spoilt.clear()
    total = compiled(loss)(*leaves)[1]
    check(total, retain_graph=True)
    check(total)
    assert not spoilt


def test_activation_checkpointing(device):
    model = make_transformer("llama", "sdpa").to(device).train()
    inputs = make_inputs("llama", 2, 20, device)
    wanted = gradients_of(model, loss_of(model, inputs))
    model.gradient_checkpointing_enable()
    check_beside(gradients_of(model, loss_of(compiled(model), inputs)), wanted, lambda _: 2e-5)


def test_a_gradient_that_flows_through_a_write():
    def function(total, x):
        total.add_(x * 3)

    total, x = torch.zeros(2), torch.ones(2, requires_grad=True)
    compiled(function)(total, x)
    assert torch.autograd.grad(total.sum(), x)[0].tolist() == [3, 3]


def test_a_mask_whose_source_is_then_written_to():
    def function(x, count):
        y = F.scaled_dot_product_attention(x, x, x, torch.arange(5)[None] < count)
        count += 1
        return y.sin().sum()

    x = torch.randn(1, 2, 5, 8, requires_grad=True)
    found = [torch.autograd.grad(f(x, torch.tensor(3)), x) for f in (compiled(function), function)]
    torch.testing.assert_close(*found)


def test_what_only_pytorchs_attention_allows():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    warnings.simplefilter("ignore")  # of what is left to PyTorch
    x = torch.randn(4, 5, 8, requires_grad=True)
    for function in (
        lambda x: attend(x).add_(1),
        torch.func.grad(lambda x: attend(x).sin().sum()),
        lambda x: torch.func.jvp(
            lambda y: F.scaled_dot_product_attention(y, x, x), (x,), (x.cos(),)
        )[1],
    ):
        found = [torch.autograd.grad(f(x).sin().sum(), x) for f in (compiled(function), function)]
        torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_a_batch_norm_keeps_its_statistics(device):
    model, x = nn.BatchNorm1d(3).to(device), torch.randn(8, 3, device=device)
    twin = copy.deepcopy(model)
    found = gradients_of(model, compiled(model)(x).sin().sum())
    torch.testing.assert_close(found, gradients_of(twin, twin(x).sin().sum()))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_the_example_fine_tunes_and_generates(tmp_path):
    base, text = tmp_path / "base", tmp_path / "text.txt"
    write_checkpoint(base, {}, "gpt2")
    config = transformers.AutoConfig.from_pretrained(base, bos_token_id=None, eos_token_id=None)
    transformers.GPT2LMHeadModel(config).save_pretrained(base)
    text.write_text("xyz" * 50)
    example = Path(__file__).parents[2] / "examples" / "fine_tune.py"
    command = [sys.executable, example, text, tmp_path / "tuned", "--model", base, "--tokens", "9"]
    said = subprocess.run(command, capture_output=True, text=True, check=True)
    *steps, answer = said.stdout.split("\n", 20)
    losses = [float(line.split()[-1]) for line in steps]
    assert losses[-1] < losses[0] and answer.startswith("xyzxyzxy") and len(answer) > 20
    assert "tinyfuse leaves" not in said.stderr


def test_two_processes_share_their_gradients(tmp_path):
    script = Path(__file__).with_name("distributed.py")
    ranks = [
        subprocess.Popen([sys.executable, script, str(rank), tmp_path / "store"]) for rank in (0, 1)
    ]
    try:
        assert [each.wait(300) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
