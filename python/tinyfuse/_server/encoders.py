"""The answers of /v1/embeddings and /v1/rerank."""

from __future__ import annotations

import base64
import contextlib
from typing import Any

import numpy as np

from .. import _core
from .._checks import as_text, each_of
from .._prompts import as_prompt, one_or_many
from .bodies import MOST_BYTES, MOST_TEXTS, EmbeddingBody, RerankBody
from .errors import ApiError


def has_endpoint(model: _core.Model) -> bool:
    for command in ("embed", "rerank"):
        with contextlib.suppress(_core.Error):
            model.width_for(command)
            return True
    return False


def checked_input(model: _core.Model, body: EmbeddingBody) -> list[str | list[int]]:
    width = model.width_for("embed")
    if body.dimensions not in (None, width):
        raise ApiError(400, f"dimensions must be the model's own, {width}", "dimensions")
    items, _ = one_or_many(body.input)
    if not 1 <= len(items) <= MOST_TEXTS:
        raise ApiError(400, f"input must have from 1 to {MOST_TEXTS} texts", "input")
    return each_of("input", items, lambda item, _: as_prompt("it", item))


def embed(model: _core.Model, body: EmbeddingBody, texts: list[str | list[int]]) -> dict[str, Any]:
    rows = np.empty((len(texts), model.width_for("embed")), "<f4")
    usage = _usage("input", *_core.embed_counted(model, texts, rows.ctypes.data))
    in_base64 = body.encoding_format == "base64"
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(row.tobytes()).decode() if in_base64 else row.tolist(),
        }
        for index, row in enumerate(rows)
    ]
    return {"object": "list", "data": data, "usage": usage}


def checked_documents(model: _core.Model, body: RerankBody) -> list[str]:
    def text_of(document: object, _: int) -> str:
        return as_text("it", document.get("text") if isinstance(document, dict) else document)

    model.width_for("rerank")  # raises if it cannot
    if len(body.query) * len(body.documents) > MOST_BYTES:  # each pair has a copy
        message = f"the query's length times the documents is over the limit of {MOST_BYTES}"
        raise ApiError(400, message, "query")
    return each_of("documents", body.documents, text_of)


def rerank(model: _core.Model, body: RerankBody, texts: list[str]) -> dict[str, Any]:
    scores, report = _core.rerank_counted(model, body.query, texts)
    usage = _usage("documents", *report)
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n]
    ]
    return {"results": results, "usage": usage}


def _usage(field: str, tokens: int, errors: dict[int, str]) -> dict[str, int]:
    if errors:
        raise ApiError(400, f"{field} {min(errors)}: {errors[min(errors)]}", field)
    return {"prompt_tokens": tokens, "total_tokens": tokens}
