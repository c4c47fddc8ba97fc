"""Lists of prompts."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas
import pytest
from models import small_gpt2

import tinyfuse

PROMPTS = [[(3 * row + at) % 97 for at in range(1 + row * 7 % 30)] for row in range(40)]


def tokens_of(completions):
    return [each.tokens for each in completions]


@pytest.mark.parametrize("batch", [None, 3])
def test_a_list_gives_in_order_what_each_prompt_would_alone(batch, device):
    model = small_gpt2(device, dtype="f32")
    together = model.generate(PROMPTS, max_tokens=6, batch=batch)
    for prompt, completion in zip(PROMPTS, together, strict=True):
        alone = model.generate(prompt, max_tokens=6)
        assert (completion.tokens, completion.stop_reason) == (alone.tokens, alone.stop_reason)
        assert completion.logprobs == pytest.approx(alone.logprobs, abs=1e-4)
    assert {each.stop_reason for each in together} == {"length", "context"}


def test_what_counts_as_a_list():
    model = small_gpt2("cpu")
    one = model.generate([1, 2], max_tokens=3).tokens
    assert model.generate(np.array([1, 2]), max_tokens=3).tokens == one
    for many in np.array([[1, 2], [1, 2]]), ((1, 2) for _ in "ab"), [[1, 2], {"prompt": [1, 2]}]:
        assert tokens_of(model.generate(many, max_tokens=3)) == [one, one]
    assert model.generate([]) == []


def test_seeds_and_own_settings(device):
    model = small_gpt2(device, dtype="f32")
    drawn = tokens_of(model.generate([[1]] * 4, top_k=50, seed=7, max_tokens=9))
    assert len(set(map(tuple, drawn))) == 4
    assert drawn[0] == model.generate([1], top_k=50, seed=7, max_tokens=9).tokens
    own = [{"prompt": [1], "seed": 7, "top_k": 50}, {"prompt": [1], "top_k": 50, "id": "b"}]
    from_a_table = {"prompt": [6], "max_tokens": 2.0, "top_p": float("nan"), "stop": None}
    mixed = model.generate([[5], from_a_table, *own], seed=7, max_tokens=9)
    assert tokens_of(mixed[2:]) == [drawn[0], drawn[3]]
    assert len(mixed[1].tokens) == 2


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"prompt": [[1], [1] * 33]}, tinyfuse.Error, "prompt 1: .*the context holds 32"),
        ({"prompt": [[1], [97]]}, tinyfuse.Error, "prompt 1: the token 97"),
        ({"prompt": [[1], "text"]}, tinyfuse.Error, "prompt 1: .*only token ids"),
        ({"prompt": [[1], None]}, TypeError, "prompt 1: there is no prompt"),
        ({"prompt": [{"prompt": [1], "top_p": 2}]}, tinyfuse.Error, "prompt 0: top_p"),
        ({"prompt": [{"prompt": [1], "n": 2}]}, TypeError, "'n' is none of"),
        ({"prompt": [{"role": "user", "content": "a"}]}, TypeError, "as messages="),
        ({"prompt": [[1]], "top_p": 2}, tinyfuse.Error, "^top_p is 2"),
        ({"prompt": [[{"role": "user", "content": "a"}]]}, TypeError, "as messages="),
        ({"prompt": pandas.DataFrame({"prompt": ["a"]})}, TypeError, "a table"),
        ({"prompt": {"a", "b"}}, TypeError, "no order"),
        ({"prompt": [[1]], "batch": 0}, tinyfuse.Error, "batch is 0"),
        ({"prompt": [[1]], "on_text": print}, TypeError, "one prompt"),
    ],
)
def test_bad_lists(arguments, kind, message):
    with pytest.raises(kind, match=message):
        small_gpt2("cpu").generate(**arguments)


def test_an_interrupt_ends_a_list_and_leaves_the_model_usable():
    model = small_gpt2("cpu")
    before = model.generate(PROMPTS)
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.5)
            model.generate([[1]] * 20_000)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(model.generate, [PROMPTS] * 2)) == [before] * 2


def test_two_replicas_give_the_bits_of_one(gpu):
    results = [
        small_gpt2(None, devices=devices).generate(PROMPTS * 20, temperature=1, seed=1, batch=16)
        for devices in ([0], [0, 0], "all")
    ]
    assert results[0] == results[1] == results[2]
