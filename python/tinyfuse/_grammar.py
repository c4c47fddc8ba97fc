"""Keeps a reply to its form, through llguidance, which says what tokens may come next."""

from __future__ import annotations

import json
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal

from . import _core
from ._core import Error
from ._replies import CALL, END_CALL, END_THINK, THINK, Json, ReplyForm

try:
    import llguidance
except ModuleNotFoundError as error:
    raise Error("a constrained reply needs llguidance: pip install llguidance") from error

# With free white space, a small model can write nothing else until its limit. These also replace
# any options in the schema, such as one that would skip keywords.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

# A mask usually takes under a millisecond, but a pattern can make one take a second.
_SLOW_SECONDS = 0.05

# llguidance's own limits miss these. A multipleOf takes it time and memory in proportion to its
# digits as a number, and it recurses without end on an integer that it cannot negate.
_MOST_MULTIPLE = 100_000
_LEAST_INT64 = -(2.0**63)

_STACK_SIZE_LOCK = threading.Lock()  # since that setting is the whole process's


class Grammars:
    def __init__(self, model: _core.Model) -> None:
        ends = [token for token in model.end_tokens if token < model.vocabulary_size]
        if not ends:
            raise Error("a constrained reply needs an end token, and the model has none")
        self._tokenizer = _Tokenizer(model, ends).guided

    def compile(self, form: ReplyForm, patience: float) -> Callable[[_core.GenerateOptions], None]:
        """Gives a function that keeps one more request to the form.

        Those requests fail once their slow masks have taken `patience` seconds in all.
        """
        try:
            start = _start_matcher(self._tokenizer, _lark_of(form))
        except Error as error:
            what = "response_format" if form.schema is not None else "tools"
            raise Error(f"{what}: the schema cannot be followed: {error}") from None
        shared = _Patience(patience)
        return lambda options: options.constrain(_Follower(start.deep_copy(), shared))


def _start_matcher(tokenizer: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
    """llguidance recurses along a chain of $refs, with up to 512 bytes of stack for a character."""
    with ThreadPoolExecutor(1) as pool, _STACK_SIZE_LOCK:
        usual = threading.stack_size(min(8 + len(grammar) // 1024, 1024) << 20)
        try:
            started = pool.submit(llguidance.LLMatcher, tokenizer, grammar, log_level=0)
        finally:
            threading.stack_size(usual)
    matcher = started.result()
    if matcher.is_error():
        raise Error(_cause(matcher))
    return matcher


def _cause(matcher: llguidance.LLMatcher) -> str:
    """The lines after the first quote the grammar."""
    return matcher.get_error().partition("\n")[0]


@dataclass
class _Patience:
    seconds: float  # that are left


class _Follower:
    def __init__(self, matcher: llguidance.LLMatcher, patience: _Patience) -> None:
        self._patience = patience
        self._matcher = matcher
        self._count = 0

    def __call__(self, count: int, last: int) -> bytes:
        """A bit for each token that may follow so many. An interrupted step asks again."""
        if self._patience.seconds < 0:
            raise Error("the schema is too slow to follow. Simplify its patterns and constants.")
        began = time.thread_time()
        if count > self._count:
            self._count = count
            self._matcher.consume_token(last)
        bits = self._matcher.compute_bitmask()
        if (spent := time.thread_time() - began) > _SLOW_SECONDS:
            self._patience.seconds -= spent
        if self._matcher.is_error():
            raise Error(f"the reply cannot be kept to its schema: {_cause(self._matcher)}")
        return bits


class _Tokenizer:
    """With the members that llguidance reads."""

    def __init__(self, model: _core.Model, ends: list[int]) -> None:
        self._model = model
        self.tokens = [model.token_bytes(token) for token in range(model.vocabulary_size)]
        self.eos_token_id = ends[0]
        self.bos_token_id = None
        self._special = set(ends) | {
            token
            for text, (token, is_special) in model.added_tokens.items()
            if is_special and text not in (THINK, END_THINK, CALL, END_CALL)
        }
        self.special_token_ids = [token for token in self._special if token < len(self.tokens)]
        self.guided = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=ends)

    def __call__(self, text: str) -> list[int]:
        """Text that the grammar forces must keep its bytes, which a normalizer may change."""
        ids = self._model.tokenize_escaped(text, "")
        are_plain = all(token < len(self.tokens) and token not in self._special for token in ids)
        if are_plain and b"".join(self.tokens[token] for token in ids) == text.encode():
            return ids
        return self.guided.greedy_tokenize(text)


def _json_rule(schema: Json) -> str:
    text = json.dumps({**schema, "x-guidance": _SPACING})
    _check_numbers(text)
    return "%json " + text


def _check_numbers(schema: str) -> None:
    multiple = 1  # of all, since allOf and $ref may join any of them

    def read_number(text: str) -> Decimal:
        if float(text) <= _LEAST_INT64:
            raise Error(f"a number must be above -2^63, and {text:.30} is not")
        return Decimal(text)

    def read_object(members: Json) -> None:
        nonlocal multiple
        if isinstance(step := members.get("multipleOf"), Decimal) and step:
            multiple = math.lcm(multiple, int(f"{step.normalize():f}".replace(".", "")))
            if multiple > _MOST_MULTIPLE:
                raise Error(
                    f"with multipleOf {step:.6}, the least common multiple of such values, "
                    f"without their decimal points, is over the limit of {_MOST_MULTIPLE}"
                )

    json.loads(schema, parse_int=read_number, parse_float=read_number, object_hook=read_object)


def _lark_of(form: ReplyForm) -> str:
    quote = json.dumps
    rules = {"TEXT": "/(?s:.*)/", "thought[lazy]": f"TEXT {quote(END_THINK)}"}
    calls = []
    for at, function in enumerate(form.functions):
        parameters = function.get("parameters") or {"additionalProperties": False}
        rules[f"arguments_{at}"] = _json_rule({"type": "object", **parameters})
        head = f'\n{{"name": {quote(function["name"], ensure_ascii=False)}, "arguments": '
        calls.append(f"{quote(head)} arguments_{at}")
    if calls:
        rules["call"] = f"({' | '.join(calls)}) " + quote("}\n" + END_CALL)

    if form.schema is None and not form.must_call:
        rules["lead[lazy]"] = f"TEXT {quote(CALL)}"
        rules["said"] = "lead call | TEXT" if form.calls_once else "(lead call)* TEXT"
        # A thought may mention the tag, which starts no call there.
        rules["THINKS"] = rf"/\s*/ {quote(THINK)} TEXT"
        rules["whole_thought[lazy]"] = f"THINKS {quote(END_THINK)}"
        rules["first_lead[lazy]"] = f"(TEXT {quote(CALL)}) & ~THINKS"
        after = "" if form.calls_once else "said"
        rules["start"] = {
            "never": "said",
            "maybe": f"whole_thought said | first_lead call {after} | TEXT",
            "begun": "thought said | TEXT",
        }[form.thinking]
    else:
        bodies = []
        if calls:
            more = "" if form.calls_once else f' ("\\n" {quote(CALL)} call)*'
            bodies.append(f"{quote(CALL)} call{more}")
        if form.schema is not None and not form.must_call:
            rules["answer"] = _json_rule(form.schema)
            bodies.append("answer")
        thought = r"thought /\n{1,2}/?"
        before = {"never": "", "maybe": f"({quote(THINK)} {thought})?", "begun": thought}
        rules["start"] = f"{before[form.thinking]} ({' | '.join(bodies)})"
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())
