"""The C++ library, through library.cpp, which times each call itself."""

import ctypes
import json
from dataclasses import replace

from common import BUILD
from interfaces.device_memory import buffers_of
from interfaces.work import QUERY, Call, Work

DECODED_ROWS = 32
library = ctypes.CDLL(str(BUILD / "libtinyfuse_calls.so"))
library.seconds_of.restype = ctypes.c_double


def call(work: Work) -> Call:
    request = {
        "feature": work.feature,
        "model": str(work.model),
        "device": work.device,
        "texts": work.texts(),
        "new": work.size.new,
        "query": QUERY,
        "threads": DECODED_ROWS,
    }
    if work.feature == "run":
        request["shape"] = [work.size.count, work.size.words[0]]
        request["buffers"] = buffers_of(replace(work, seed=0))
    text = json.dumps(request).encode()
    return lambda: library.seconds_of(text)


generate = score = embed = classify = rerank = run = load = call
