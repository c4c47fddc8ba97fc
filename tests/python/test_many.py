"""Lists of prompts."""

import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas
import pytest
from models import GPT2_GRAPH, SMALL_GPT2, small_gpt2
from toy_tokenizer import load, write_checkpoint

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


def test_a_batch_past_the_limit_is_cut_with_a_warning(capfd):
    small_gpt2("cpu", max_batch=8).generate(PROMPTS[:2], max_tokens=1, batch=64)
    assert "batch=64 is cut to max_batch=8" in capfd.readouterr().err


def test_ids_that_begin_with_the_start_token_get_no_second_one(tmp_path):
    config = {"model_type": "gpt2", **SMALL_GPT2, "vocab_size": 320, "bos_token_id": 5}
    model = load(write_checkpoint(tmp_path, {"config.json": config}))
    assert model.score([5, 1, 2]) == model.score([1, 2])
    assert model.score([1, 2]).count == 2
    assert model.score([], [1, 2]) == model.score([1, 2])
    assert model.score([1], []).count == 0
    assert small_gpt2("cpu").score([1, 2]).count == 1  # its start token is past its vocabulary


def test_a_text_that_the_cache_cannot_hold_is_named_before_any_is_run(tmp_path):
    model = load(write_checkpoint(tmp_path, {}), cache_memory=1)
    with pytest.raises(tinyfuse.Error, match=r"prompt 0: a text of .* Raise `cache_memory`"):
        model.generate(["a", "b"], on_text=lambda index, text: 1 / 0)
    with pytest.raises(tinyfuse.Error, match="text 1: a text of"):
        model.score(["", "ab x"])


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
    ],
)
def test_bad_lists(arguments, kind, message):
    with pytest.raises(kind, match=message):
        small_gpt2("cpu").generate(**arguments)


def test_an_interrupt_ends_a_list_and_leaves_the_model_usable():
    model = small_gpt2("cpu")
    before = model.generate(PROMPTS)
    gc.collect()  # An interrupt is lost if it lands in a finalizer of other tests' garbage.
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.5)
            model.generate([[1]] * 20_000)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
    with ThreadPoolExecutor(2) as pool:
        for again in pool.map(model.generate, [PROMPTS] * 2):
            assert tokens_of(again) == tokens_of(before)


def test_a_list_streams_and_a_callback_can_stop_one_prompt(tmp_path):
    model = load(write_checkpoint(tmp_path, {}))
    prompts = ["ab", "b a", "x", "ab ab"]
    heard = dict.fromkeys(range(4), "")

    def hear(index, text):
        assert threading.current_thread() is threading.main_thread()
        heard[index] += text
        return index != 2

    whole = model.generate(prompts, max_tokens=12)
    streamed = model.generate(prompts, max_tokens=12, on_text=hear)
    assert [each.text for each in streamed] == list(heard.values())
    assert streamed[2].stop_reason == "cancelled"
    assert tokens_of(streamed[:2] + streamed[3:]) == tokens_of(whole[:2] + whole[3:])
    with pytest.raises(ZeroDivisionError):
        model.generate(prompts * 50, on_text=lambda index, text: 1 / 0)
    assert tokens_of(model.generate(prompts, max_tokens=12)) == tokens_of(whole)


def test_scores_of_lists_and_of_token_ids(tmp_path):
    model = load(write_checkpoint(tmp_path, {}))
    texts = ["ab ab x", "x" * 150 + " a", "x" * 150 + " b", ""]

    def check_alike(found, wanted):
        assert [(each.count, each.greedy) for each in found] == [
            (each.count, each.greedy) for each in wanted
        ]
        assert [each.logprob for each in found] == pytest.approx(
            [each.logprob for each in wanted], rel=1e-5
        )

    check_alike(model.score(texts), [model.score(text) for text in texts])
    check_alike(model.score([model.tokenize(text) for text in texts[:3]]), model.score(texts[:3]))
    ends = [" a", " b", " ab x"]
    alone = [model.score("x" * 150, end) for end in ends]
    check_alike(model.score("x" * 150, ends), alone)
    check_alike(model.score(["x" * 150] * 3, ends), alone)
    context = model.tokenize("x" * 150)
    end = model.tokenize("x" * 150 + " a")[len(context) :]
    check_alike([model.score(np.array(context), end)], alone[:1])
    assert model.score([]) == []
    for arguments, message in [
        ((texts, ends), "4 texts, but 3 continuations"),
        (("a", [1, 2]), "both be texts, or both token ids"),
        (([[1, 2], [1, 9999]],), "text 1: the token 9999"),
    ]:
        with pytest.raises(tinyfuse.Error, match=message):
            model.score(*arguments)


def test_a_small_cache_slows_a_list_and_refuses_only_what_cannot_fit(device):
    options = {"weights": "random", "set": SMALL_GPT2 | {"n_positions": 400}, "device": device}
    page = 64 * 64 * 2 * 4
    model = tinyfuse.load(GPT2_GRAPH, dtype="f32", cache_memory=3 * page, **options)
    prompts = [each * 2 for each in PROMPTS[:10]]
    wanted = tinyfuse.load(GPT2_GRAPH, dtype="f32", **options).generate(prompts, max_tokens=70)
    assert tokens_of(model.generate(prompts, max_tokens=70)) == tokens_of(wanted)
    with pytest.raises(tinyfuse.Error, match=r"needs 0.131 MB .* 3 of those .*`cache_memory`"):
        model.generate([1] * 200)
    with pytest.raises(tinyfuse.Error, match="not a size such as"):
        tinyfuse.load(GPT2_GRAPH, cache_memory="8 gallons", **options)


def test_an_fp8_cache_takes_a_byte_for_each_value():
    options = {"weights": "random", "set": SMALL_GPT2 | {"n_positions": 400}, "device": "cpu"}
    model = tinyfuse.load(GPT2_GRAPH, cache_dtype="fp8", cache_memory=3 * 64 * 64 * 2, **options)
    assert len(model.generate([1] * 180, max_tokens=4).tokens) == 4
    with pytest.raises(tinyfuse.Error, match="3 of those"):
        model.generate([1] * 200)
    with pytest.raises(tinyfuse.Error, match=r"`cache_dtype`: .*int8"):
        tinyfuse.load(GPT2_GRAPH, cache_dtype="int8", **options)


def test_two_replicas_give_the_bits_of_one(gpu):
    results = [
        small_gpt2(None, devices=devices).generate(PROMPTS * 20, temperature=1, seed=1, batch=16)
        for devices in ([0], [0, 0], "all")
    ]
    assert results[0] == results[1] == results[2]
