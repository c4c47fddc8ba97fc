"""embed, classify and rerank, on checkpoints that transformers saves with random weights."""

import json
import logging

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from models import error_of

import tinyfuse
import tinyfuse.ray

LETTERS = "abcdefghijklmnopqrstuvwxyz"
WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *LETTERS, *(f"##{x}" for x in LETTERS)]
TEXTS = ["of shoes and ships", "a", "sealing [PAD] wax", "whether pigs have wings é", "kings [PAD]"]
SIZES = {"vocab_size": len(WORDS), "max_position_embeddings": 40, "initializer_range": 0.3}
SIZES |= {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
BODY = SIZES | {"hidden_size": 32, "intermediate_size": 24}
BODY |= {"num_hidden_layers": 2, "num_attention_heads": 2}
MODERN = BODY | {"cls_token_id": 2, "sep_token_id": 3, "local_attention": 6}
ENCODERS = {
    "bert": BODY | {"hidden_act": "relu", "layer_norm_eps": 0.1},
    "roberta": BODY | {"type_vocab_size": 1},
    "xlm-roberta": BODY | {"hidden_act": "gelu_new"},
    "distilbert": SIZES
    | {"dim": 32, "hidden_dim": 24, "n_layers": 2, "n_heads": 4, "sinusoidal_pos_embds": True},
    "modernbert": MODERN,
    "modernbert with biases": MODERN
    | {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "classifier_bias": True}
    | {"classifier_pooling": "mean", "classifier_activation": "silu", "local_rope_theta": 30.0}
    | {"layer_types": ["sliding_attention", "full_attention"]},
}
DECODERS = {
    "gpt2": SIZES | {"n_embd": 32, "n_layer": 2, "n_head": 2},
    "qwen3": BODY | {"num_key_value_heads": 1, "head_dim": 16},
    "gpt_neox": BODY,
    "gemma3_text": BODY | {"num_key_value_heads": 1, "head_dim": 16, "sliding_window": 4},
}
SEQUENCE = transformers.AutoModelForSequenceClassification


def save(folder, name, kind, **keys):
    """Gives the model and its tokenizer. Only BERT is given the types of tokens."""
    family = name.split()[0]
    config = transformers.AutoConfig.for_model(family, **(ENCODERS | DECODERS)[name], **keys)
    model = kind.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
    model.save_pretrained(folder)
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    vocabulary = {word: at for at, word in enumerate(WORDS)}
    tokenizer = transformers.BertTokenizer(vocab=vocabulary, model_input_names=names)
    tokenizer.save_pretrained(folder)
    return model.requires_grad_(False), tokenizer


def load(folder, device="cpu"):
    return tinyfuse.load(folder, device=device, dtype="f32" if device == "cuda" else None)


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_embeds_and_runs_as_in_transformers(name, device, tmp_path):
    reference, tokenizer = save(tmp_path, name, transformers.AutoModel)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    states, mask = reference(**inputs)[0], inputs["attention_mask"][..., None]
    model = load(tmp_path, device)
    vectors = model.embed(TEXTS)
    assert error_of(vectors, (states * mask).sum(1) / mask.sum(1)) < 5e-5
    assert error_of(model.embed(TEXTS[1]), vectors[1]) < 5e-5
    assert np.array_equal(model.embed([model.tokenize(text) for text in TEXTS]), vectors)
    outputs = model(dict(inputs))
    assert list(outputs) == ["last_hidden_state"]
    assert error_of(outputs["last_hidden_state"] * mask, states * mask) < 5e-5


@pytest.mark.parametrize("name", ENCODERS | DECODERS)
def test_texts_and_pairs_are_classified_as_in_transformers(name, device, tmp_path):
    reference, tokenizer = save(tmp_path, name, SEQUENCE, id2label={0: "x", 1: "y", 2: "z"})
    items = [*TEXTS, (TEXTS[0], TEXTS[3])]
    inputs = tokenizer(items, padding=True, truncation=True, max_length=30, return_tensors="pt")
    wanted = reference(**inputs).logits.softmax(-1)
    model = tinyfuse.load(tmp_path, device=device, dtype="f32", max_context=30)
    found = model.classify(items)
    assert error_of([list(each.scores.values()) for each in found], wanted) < 5e-5
    assert [each.label for each in found] == ["xyz"[best] for best in wanted.argmax(-1)]


@pytest.mark.parametrize("name", ["bert", "roberta", "distilbert", "modernbert"])
def test_spans_are_those_of_the_pipeline(name, device, tmp_path):
    labels = dict(enumerate(["O", "B-X", "I-X", "Y", "S-X"]))
    reference, tokenizer = save(
        tmp_path, name, transformers.AutoModelForTokenClassification, id2label=labels
    )
    tagger = transformers.pipeline(
        "ner", reference, tokenizer=tokenizer, aggregation_strategy="simple", device="cpu"
    )
    texts = ["é " + text for text in TEXTS]
    wanted = [span for spans in tagger(texts) for span in spans]
    found = [span for each in load(tmp_path, device).classify(texts) for span in each.spans]
    assert [(x.label, x.start, x.end) for x in found] == [
        (x["entity_group"], x["start"], x["end"]) for x in wanted
    ]
    assert error_of([x.score for x in found], torch.tensor([x["score"] for x in wanted])) < 5e-5


def test_a_decoder_with_no_head_is_pooled_by_its_last_token(device, tmp_path):
    reference, tokenizer = save(tmp_path, "qwen3", transformers.AutoModel)
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2", "Normalize")]
    listed = [{"path": at, "type": f"sentence_transformers.models.{x}"} for at, x in modules]
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
    last = torch.stack([reference(**tokenizer(x, return_tensors="pt"))[0][0, -1] for x in TEXTS])
    assert error_of(load(tmp_path, device).embed(TEXTS), torch.nn.functional.normalize(last)) < 5e-5


@pytest.mark.parametrize("problem", ["regression", "multi_label_classification"])
def test_scores_follow_the_problem_type(problem, tmp_path):
    reference, tokenizer = save(tmp_path, "bert", SEQUENCE, problem_type=problem)
    logits = reference(**tokenizer(TEXTS[0], return_tensors="pt")).logits[0]
    scores = load(tmp_path).classify(TEXTS[0]).scores
    assert list(scores) == ["LABEL_0", "LABEL_1"]
    assert (
        error_of(list(scores.values()), logits if problem == "regression" else logits.sigmoid())
        < 5e-5
    )


@pytest.mark.parametrize("is_raw", [False, True])
def test_rerank_applies_the_activation_of_the_checkpoint(is_raw, device, tmp_path):
    keys = {"sentence_transformers": {"activation_fn": "torch.nn.Identity"}} if is_raw else {}
    reference, tokenizer = save(tmp_path, "bert", SEQUENCE, num_labels=1, **keys)
    inputs = tokenizer([("wax", text) for text in TEXTS], padding=True, return_tensors="pt")
    logits = reference(**inputs).logits[:, 0]
    wanted = (logits if is_raw else logits.sigmoid()).sort(descending=True)
    ranks = load(tmp_path, device).rerank("wax", iter(TEXTS))
    assert [each.index for each in ranks] == wanted.indices.tolist()
    assert error_of([each.score for each in ranks], wanted.values) < 5e-5


def test_bad_texts_are_named_and_long_ones_are_counted(tmp_path):
    save(tmp_path, "bert", transformers.AutoModel)
    model = load(tmp_path)
    assert model.embed([]).shape == (0, 32)
    assert np.array_equal(model.embed(np.array([[2, 9, 3]])), model.embed(np.array(["e"])))
    assert np.array_equal(model.embed(pa.array(["e"])), model.embed(["e"]))
    for texts, kind, message in [
        (["a", None], TypeError, "text 1: the text must be a str, not NoneType"),
        (["a", b"b"], TypeError, "text 1: the text must be a str, not bytes"),
        (["a", "\ud800"], tinyfuse.Error, "text 1: the text has half a surrogate"),
        ([[2], [2, 57]], tinyfuse.Error, "text 1: the token 57 is outside"),
        ([[2], []], tinyfuse.Error, "text 1: it has no tokens"),
        ([5] * 41, tinyfuse.Error, "the text: it has 41 token ids"),
    ]:
        with pytest.raises(kind, match=message):
            model.embed(texts)
    notes = []
    handler = logging.Handler()
    handler.emit = lambda record: notes.append(record.getMessage())
    logging.getLogger("tinyfuse").addHandler(handler)
    model.embed(["a " * 50, "b", "c " * 60])
    logging.getLogger("tinyfuse").removeHandler(handler)
    assert notes == ["tinyfuse: 2 texts were cut to 40 tokens"]


def test_a_result_that_overflows_is_an_error(tmp_path):
    reference, _ = save(tmp_path, "bert", transformers.AutoModel)
    reference.embeddings.word_embeddings.weight[WORDS.index("z")] = 3e38
    reference.save_pretrained(tmp_path)
    with pytest.raises(tinyfuse.Error, match="text 1: the model's result is NaN"):
        load(tmp_path).embed(["a b c", "z y", "d"])


def test_ray_stages_keep_columns_and_mark_bad_rows(tmp_path):
    save(tmp_path / "plain", "bert", transformers.AutoModel)
    save(tmp_path / "ranker", "bert", SEQUENCE, num_labels=1)
    table = pa.table({"text": ["ab", None, "c"], "query": ["q"] * 3})
    ranker = load(tmp_path / "ranker")
    scores = [each.scores["LABEL_0"] for each in ranker.classify(["ab", "c"])]
    fits = [each.score for each in sorted(ranker.rerank("q", ["ab", "c"]), key=lambda x: x.index)]
    for stage, folder, column, wanted in [
        (
            tinyfuse.ray.Embed,
            "plain",
            "embedding",
            load(tmp_path / "plain").embed(["ab", "c"]).tolist(),
        ),
        (tinyfuse.ray.Classify, "ranker", "scores", [[("LABEL_0", score)] for score in scores]),
        (tinyfuse.ray.Rerank, "ranker", "score", fits),
    ]:
        rows = stage(tmp_path / folder, device="cpu")(table).to_pydict()
        assert rows[column] == [wanted[0], None, wanted[1]]
        assert [error is None for error in rows["error"]] == [True, False, True]
        assert rows["query"] == ["q"] * 3
