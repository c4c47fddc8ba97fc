"""Varied JSON schemas. Every value has a bounded length, so that an answer ends by itself."""

import random

LEAVES = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": -7, "maximum": 120},
    {"type": "integer", "minimum": 10, "maximum": 99, "multipleOf": 7},
    {"type": "string", "minLength": 1, "maxLength": 6},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{2}$"},
    {"type": "string", "format": "date"},
    {"type": ["string", "null"], "maxLength": 3},
    {"enum": ["red", "grün", "日本", 1.5, None]},
    {"const": 'a "quote", <|im_end|> and </tool_call>'},
    {"$ref": "#/$defs/side"},
]


def _draw(draws, depth):
    def inner():
        return _draw(draws, depth - 1)

    kind = draws.choice(["object", "object", "array", "tuple", "any", "leaf"]) if depth else "leaf"
    if kind == "object":
        names = draws.sample(["id", "name", "größe", "a b", "ok"], draws.randint(1, 2))
        return {
            "type": "object",
            "properties": {name: inner() for name in names},
            "required": names[: draws.randint(1, 2)],
            "additionalProperties": False,
        }
    if kind == "array":
        return {"type": "array", "items": inner(), "minItems": 1, "maxItems": 2}
    if kind == "tuple":
        return {"type": "array", "prefixItems": [inner(), inner()], "items": False, "minItems": 2}
    return {"anyOf": [inner(), inner()]} if kind == "any" else draws.choice(LEAVES)


def varied_schemas(count):
    draws, schemas = random.Random(0), []
    while len(schemas) < count:
        schema = {**_draw(draws, draws.randint(1, 2)), "$defs": {"side": {"enum": ["l", "r"]}}}
        if schema not in schemas:
            schemas.append(schema)
    return schemas
