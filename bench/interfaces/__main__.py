"""Times each feature through each interface, on a small and a large input, and from a cold start.

    PYTHONPATH=bench python3 -m interfaces lambada_test.jsonl [--only python server]

The models have random weights, and only their tokenizers are downloaded. A cold start is a
feature's first small call, with an empty kernel cache, while the other interfaces start too.
"""

import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import waves
from common import script_parser
from contender import Record
from interfaces.checkpoints import write_checkpoints
from interfaces.work import SIZES
from tables import print_table

TEXT_TASKS = "embed classify rerank"
# The features of each interface. Those in one string share a process, and so its kernels.
PROCESSES = {
    "command": ["generate score load", "chat", f"{TEXT_TASKS} run compile"],
    "python": ["generate chat score load", f"{TEXT_TASKS} run attention"],
    "library": ["generate score load", f"{TEXT_TASKS} run"],
    "export": ["generate load", "run"],
    "server": ["generate chat score load", "embed rerank"],
    "backend": ["generate", "attention run training"],
    "ray": [f"generate {TEXT_TASKS}"],
    "pytorch": ["generate", "attention run", "training"],
}


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def against_floor(record: Record) -> str:
    if "microseconds" not in record:
        return "failed"
    seconds = record["microseconds"] / 1e6
    return duration(seconds) + (f" ({seconds / record['floor']:,.1f})" if record["floor"] else "")


def main() -> int:
    parser = script_parser(__doc__)
    add = parser.add_argument
    add("passages", type=Path, help="JSON Lines, with a `text` on each line")
    add("--only", nargs="+", choices=[*PROCESSES, *SIZES], default=[], help="of either kind")
    add("--decoder-tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--encoder-tokenizer", default="sentence-transformers/all-MiniLM-L6-v2")
    add("--patience", type=float, default=400, metavar="SECONDS", help="for all cold starts")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="the CPU only tries the script")
    args = parser.parse_args()
    is_trial = args.device == "cpu"
    interfaces = [each for each in PROCESSES if each in args.only] or PROCESSES
    features = [each for each in SIZES if each in args.only] or SIZES
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # since workers change their folder

    with tempfile.TemporaryDirectory() as folder:
        tokenizers = {"llama": args.decoder_tokenizer, "bert": args.encoder_tokenizer}
        with ProcessPoolExecutor(1) as apart:  # so that PyTorch leaves the GPU again
            apart.submit(
                write_checkpoints, Path(folder), tokenizers, args.device, is_trial
            ).result()
        cases: waves.Cases = {}
        for interface in interfaces:
            for group in PROCESSES[interface]:
                own = [each for each in group.split() if each in features]
                words = [interface, folder, str(args.passages.resolve()), args.device]
                words += [str(1 + 999 * is_trial), *own]
                command = (sys.executable, "-m", "interfaces.worker", *words)
                for feature in own:
                    cases[f"{feature} {interface}"] = {
                        size: waves.Entry(command, f"{feature} {size}", rests=False)
                        for size in ("small", "large")
                    }
        results = waves.measure(cases, args.patience)

    rows = []
    for name in sorted(results, key=lambda name: list(SIZES).index(name.split()[0])):
        (feature, interface), (small, large) = name.split(), results[name].values()
        cold = duration(small["cold"][feature]) if "cold" in small else "failed"
        rows.append([feature, interface, against_floor(small), against_floor(large), cold])
    print_table("interfaces", ["Feature", "Interface", "Small", "Large", "Cold start"], rows)
    return int(waves.any_failed(results))


if __name__ == "__main__":
    sys.exit(main())
