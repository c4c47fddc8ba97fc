"""Trains small tokenizers, and saves them in the layouts that published models have."""

import json
import struct

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

MARKER = "\u2581"
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def precompiled(rules):
    """SentencePiece's table for these replacements. Each node of its trie gets 256 units."""
    units, texts = {0: 256 << 10}, b""
    blocks = {b"": 256}
    for key, value in rules.items():
        spelled = key.encode()
        for length in range(1, len(spelled) + 1):
            block = blocks.setdefault(spelled[:length], 256 * (len(blocks) + 1))
            at = blocks[spelled[: length - 1]] ^ spelled[length - 1]
            units.setdefault(at, (at ^ block) << 10 | spelled[length - 1])
        units[at] |= 1 << 8
        units[block] = 1 << 31 | len(texts)
        texts += value.encode() + b"\0"
    array = [units.get(at, 0) for at in range(256 * (len(blocks) + 1))]
    return norm.Precompiled(struct.pack(f"<{len(array) + 1}I", 4 * len(array), *array) + texts)


RULES = {"\n": " ", "\r": " ", "\x1c": "", "\ufb01": "fi", "e\u0301": "\xe9", "\xb2": "2"}


def train(model, trainer, texts, normalizer, pre_tokenizer):
    tokenizer = Tokenizer(model)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def with_ids(tokenizer, *tokens):
    return [(token, tokenizer.token_to_id(token)) for token in tokens]


def word_piece(texts, size, normalizer=None):
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    trainer = trainers.WordPieceTrainer(vocab_size=size, special_tokens=special)
    normalizer = normalizer or norm.BertNormalizer()
    model = models.WordPiece(unk_token="[UNK]")
    tokenizer = train(model, trainer, texts, normalizer, pre.BertPreTokenizer())
    tokenizer.post_processor = processors.BertProcessing(*with_ids(tokenizer, "[SEP]", "[CLS]"))
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def unigram(texts, size, special, byte_fallback=False):
    trainer = trainers.UnigramTrainer(vocab_size=size, special_tokens=special, unk_token="<unk>")
    normalizer = norm.Sequence([precompiled(RULES), norm.Replace(Regex(" {2,}"), " ")])
    tokenizer = train(models.Unigram(), trainer, texts, normalizer, pre.Metaspace())
    tokenizer.decoder = decoders.Metaspace()
    # Rounded, so that no tie depends on how a JSON parser reads the last digit.
    trained = json.loads(tokenizer.to_str())["model"]["vocab"]
    scores = [(token, round(score * 64) / 64) for token, score in trained]
    scores += [(byte, 0.0) for byte in BYTES if byte_fallback]
    tokenizer.model = models.Unigram(scores, special.index("<unk>"), byte_fallback)
    return tokenizer


def byte_level(texts, size, prefix_space=False):
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<s>", "<pad>", "</s>", "<unk>"],
        initial_alphabet=pre.ByteLevel.alphabet(),
    )
    tokenizer = train(models.BPE(), trainer, texts, norm.NFC(), pre.ByteLevel(prefix_space))
    tokenizer.add_special_tokens([AddedToken("<mask>", lstrip=True)])
    tokenizer.add_tokens(["  ", "     "])
    ends = with_ids(tokenizer, "</s>", "<s>")
    tokenizer.post_processor = processors.RobertaProcessing(*ends, True, prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def byte_fallback(texts, size, style):
    """BPE as SentencePiece makes it, with the steps of Llama 2, Mistral, Phi-3 or Gemma 3."""
    bos, eos = ("<bos>", "<eos>") if style == "gemma" else ("<s>", "</s>")
    special = ["<unk>", bos, eos]
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special + BYTES, limit_alphabet=60
    )
    model = json.loads(train(models.BPE(), trainer, texts, None, pre.Metaspace()).to_str())["model"]
    # These cross the starts of words.
    crossing = [(MARKER, MARKER), (MARKER * 2, MARKER * 2), (",", MARKER)]
    vocabulary, merges = model["vocab"], crossing + [tuple(pair) for pair in model["merges"]]
    for pair in crossing:
        vocabulary.setdefault("".join(pair), len(vocabulary))
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    steps = [decoders.Replace(MARKER, " "), decoders.ByteFallback(), decoders.Fuse()]
    if style == "gemma":
        tokenizer.normalizer = norm.Replace(" ", MARKER)
        tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    else:
        steps.append(decoders.Strip(" ", 1))
        if style == "mistral":
            tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
        else:
            tokenizer.normalizer = norm.Sequence([norm.Prepend(MARKER), norm.Replace(" ", MARKER)])
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(special)
    if style == "phi3":
        tokenizer.add_special_tokens([AddedToken("<|end|>", rstrip=True)])
        tokenizer.add_tokens(["snake"])
    if style == "gemma":
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("\n", "\n\n")])
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{bos} $A", f"{bos} $A {bos}:1 $B:1", with_ids(tokenizer, bos)
    )
    return tokenizer


def other_steps(texts, size, *normalizers):
    tokenizer = word_piece(texts, size, norm.Sequence(list(normalizers)))
    tokenizer.pre_tokenizer = pre.Sequence(
        [
            pre.Split(Regex(r"\s"), "merged_with_next"),
            pre.Split(Regex(r"\p{L}+"), "merged_with_previous", invert=True),
            pre.Split(".", "merged_with_previous"),
            pre.WhitespaceSplit(),
        ]
    )
    tokenizer.decoder = None
    return tokenizer


def named(name, **options):
    return {"tokenizer_class": name, **options}


PLAIN = named("PreTrainedTokenizerFast")
XLM_R = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
T5 = ["<pad>", "</s>", "<unk>"]
# Each has a model_type, a tokenizer_config.json, and the function that trains it with its options.
LAYOUTS = {
    "bert": ("bert", {"model_max_length": 512, "clean_up_tokenization_spaces": True}, word_piece),
    "bert, as its file": ("bert", PLAIN | {"truncation_side": "left"}, word_piece),
    "vocab.txt": ("distilbert", named("DistilBertTokenizer", strip_accents=False), word_piece),
    "vocab.txt, cased": (
        "bert",
        {"do_lower_case": False, "tokenize_chinese_chars": False, "max_len": 64},
        word_piece,
    ),
    "electra": ("electra", named("ElectraTokenizer", model_input_names=["input_ids"]), word_piece),
    "nfkc": ("bert", PLAIN, other_steps, norm.NFKC(), norm.Lowercase(), norm.Strip()),
    "nfkd": ("bert", PLAIN, other_steps, norm.NFD(), norm.NFKD(), norm.StripAccents()),
    "xlm-r": ("xlm-roberta", {}, unigram, XLM_R),
    "xlm-r, no prefix": ("xlm-roberta", {"add_prefix_space": False}, unigram, XLM_R),
    "t5": ("t5", {"extra_ids": 0}, unigram, T5),
    "unigram, as its file": ("bert", PLAIN, unigram, XLM_R, True),
    "roberta": ("roberta", {}, byte_level),
    "bart": ("bart", named("BartTokenizer", add_prefix_space=True, trim_offsets=False), byte_level),
    "roberta, as its file": ("modernbert", PLAIN, byte_level, True),
    "llama 2": ("llama", named("LlamaTokenizer", legacy=False), byte_fallback, "llama"),
    "llama 2, legacy": ("llama", named("LlamaTokenizerFast", legacy=True), byte_fallback, "llama"),
    "llama 2, no prefix": (
        "llama",
        named("LlamaTokenizer", add_prefix_space=False),
        byte_fallback,
        "llama",
    ),
    "mistral": ("mistral", named("LlamaTokenizer", legacy=True), byte_fallback, "mistral"),
    "phi-3": ("phi3", named("LlamaTokenizer", legacy=False), byte_fallback, "phi3"),
    "gemma 3": ("gemma3_text", named("GemmaTokenizer"), byte_fallback, "gemma"),
    "gemma 3, as its file": ("gemma3_text", PLAIN, byte_fallback, "gemma"),
}


def save_layout(name, folder, texts, size):
    model_type, config, make, *options = LAYOUTS[name]
    tokenizer = make(texts, size, *options)
    folder.mkdir(exist_ok=True)
    if name.startswith("vocab.txt"):
        tokenizer.model.save(str(folder))
    else:
        if name in ("roberta", "bart"):  # whose class has no normaliser
            tokenizer.normalizer = None
        if name == "nfkc":
            tokenizer.enable_truncation(5, direction="left")
        tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
