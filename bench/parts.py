"""The parts of bench/figures.py: the scripts of each, and the tables that they print.

A part's scripts share the card's memory and the cores while they compile. So scripts that compile
on one core go together, and one that fills the machine has a part to itself.
"""

from dataclasses import dataclass, field

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MODELS = [GPT2, SMOLLM2, SMOLLM2_360M, MINILM, RERANKER]
EACH_TYPE = "--device cuda --dtype f32 f16 bf16"


@dataclass(frozen=True)
class Script:
    command: str  # Python's arguments. PASSAGES stands for that file, and RAW for the raw output.
    tables: str  # Scripts that print a table of one name each give some of its rows.
    picture: str = ""  # a file for docs/, which it writes into RAW


@dataclass(frozen=True)
class Part:
    seconds: int  # roughly, with an H100, 16 cores and empty caches
    scripts: dict[str, Script]
    environment: dict[str, str] = field(default_factory=dict)

    def tables(self) -> list[str]:
        names = (name for script in self.scripts.values() for name in script.tables.split())
        return list(dict.fromkeys(names))


def accuracy_scripts() -> dict[str, Script]:
    scripts = {}
    for name, model in {"gpt2": GPT2, "smollm2": SMOLLM2}.items():
        command = f"bench/accuracy.py {model} PASSAGES --count 40 {EACH_TYPE}"
        scripts[name] = Script(command, "accuracy-models")
        for option in ("--quantize int8", "--quantize fp8", "--cache-dtype fp8"):
            command = f"bench/perplexity.py {model} PASSAGES --device cuda {option}"
            scripts[name + option[1:].replace(" ", "-")] = Script(command, "perplexity")
    for task, model in {"embed": MINILM, "rerank": RERANKER}.items():
        command = f"bench/accuracy_tasks.py {model} PASSAGES --task {task} {EACH_TYPE}"
        scripts[task] = Script(command, "accuracy-outputs")
    scripts["attention"] = Script(f"bench/accuracy_attention.py {EACH_TYPE}", "accuracy-outputs")
    return scripts


PARTS = {
    "speed": Part(
        330,
        {"run": Script("bench/run.py --processes 42 --patience 380", "speed matmuls techniques")},
    ),
    "decode": Part(
        170,
        {
            "guessing": Script(f"bench/guessing.py {SMOLLM2_360M} --runs 2", "guessing"),
            "quantized": Script("bench/quantized.py", "quantized-weights fp8-cache"),
            "sweep": Script("bench/sweep.py --svg RAW/sweep.svg", "sweep", "sweep.svg"),
        },
    ),
    "vllm": Part(
        270,
        {
            "server": Script("-m server.suite --rounds 2", "server"),
            "steps": Script("bench/versus_vllm.py", "vllm"),
        },
    ),
    "models": Part(
        165,
        {
            "models": Script(
                "-m backend models --seed 3 --json RAW/models.jsonl "
                "--only qwen3 modernbert resnet-f16 roberta dinov2 t5 whisper",
                "backend-models backend-means",
            )
        },
    ),
    "pytorch": Part(
        240,
        {
            "step": Script("bench/training.py step", "training-step"),
            "backward": Script("bench/training.py attention", "training-attention"),
            "embedding": Script(f"bench/embedding.py {MINILM} PASSAGES", "embedding"),
            "attention": Script("-m backend attention --processes 1", "backend-attention"),
            "graphs": Script(
                "-m backend graphs --seed 3 --processes 11 --json RAW/graphs.jsonl",
                "backend-graphs",
            ),
        },
    ),
    "interfaces": Part(
        380,
        {
            "interfaces": Script(
                f"-m interfaces PASSAGES --decoder-tokenizer {SMOLLM2} "
                f"--encoder-tokenizer {MINILM}",
                "interfaces",
            )
        },
    ),
    "accuracy": Part(
        150,
        accuracy_scripts() | {"traffic": Script("bench/traffic.py", "traffic-kernels traffic")},
        {"OMP_NUM_THREADS": "1"},
    ),
    "cpu": Part(
        200,
        {
            "scaling": Script("bench/scaling.py", "scaling"),
            "tokenizer": Script(f"bench/tokenizer_growth.py {GPT2}", "tokenizer"),
        },
    ),
}
