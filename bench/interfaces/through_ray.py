"""The stages of Ray Data, on one machine. Each call starts an actor, which loads the model."""

import ray

from interfaces.work import QUERY, Call, Work
from tinyfuse.ray import Classify, Embed, Generate, Rerank

ray.init("local", _node_ip_address="127.0.0.1", num_cpus=8, include_dashboard=False)


def stage(work: Work, kind: type, **options: object) -> Call:
    rows = ray.data.from_items([{"prompt": text, "query": QUERY} for text in work.texts()])
    mapped = rows.map_batches(
        kind,
        fn_constructor_args=[str(work.model)],
        fn_constructor_kwargs={"device": work.device, "column": "prompt", **options},
        batch_size=4096,
        batch_format="pyarrow",
        num_gpus=int(work.device == "cuda"),
        compute=ray.data.ActorPoolStrategy(size=1),
    )
    return lambda: mapped.materialize()


def generate(work: Work) -> Call:
    return stage(work, Generate, max_tokens=work.size.new, temperature=1)


def embed(work: Work) -> Call:
    return stage(work, Embed)


def classify(work: Work) -> Call:
    return stage(work, Classify)


def rerank(work: Work) -> Call:
    return stage(work, Rerank)
