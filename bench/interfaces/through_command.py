"""The command. Each call is a whole process, so it includes loading the model."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import safetensors.numpy

from common import BUILD
from interfaces.work import QUERY, Call, Work

BINARY = (str(BUILD / "tinyfuse"),)
SAMPLING = ("--temperature", "1", "--seed", "1")  # random weights repeat themselves if greedy


def command(
    name: str, work: Work, *words: object, program: tuple[str, ...] = BINARY, typed: str = ""
) -> Call:
    line = [*program, name, str(work.model), *map(str, words), "--device", work.device]
    return lambda: subprocess.run(line, input=typed.encode(), stdout=subprocess.DEVNULL, check=True)


def file_of(work: Work) -> str:
    Path("texts.txt").write_text("\n".join(work.texts()))
    return "texts.txt"


def generate(work: Work) -> Call:
    prompts = ["--prompts", file_of(work)] if work.size.count > 1 else ["-"]
    return command(
        "generate", work, *prompts, "-n", work.size.new, *SAMPLING, typed=work.texts()[0]
    )


def chat(work: Work) -> Call:
    python, typed = (sys.executable, "-m", "tinyfuse"), "\n".join(work.texts())
    return command("chat", work, "-n", work.size.new, *SAMPLING, program=python, typed=typed)


def score(work: Work) -> Call:
    lines = "\n".join(json.dumps({"text": text}) for text in work.texts())
    return command("score", work, "-", "--json", typed=lines)


def embed(work: Work) -> Call:
    return command("embed", work, file_of(work))


def classify(work: Work) -> Call:
    return command("classify", work, file_of(work))


def rerank(work: Work) -> Call:
    return command("rerank", work, QUERY, file_of(work))


def run(work: Work) -> Call:
    safetensors.numpy.save_file(work.batch(), "in")
    return command("run", work, "--input", "in", "--output", "out", "--dtype", "f16")


def compile(work: Work) -> Call:
    empty = os.environ | {"TINYFUSE_CACHE": tempfile.mkdtemp(dir=".")}
    line = [*BINARY, "compile", str(work.model), "-o", "plan"]
    return lambda: subprocess.run(line, env=empty, check=True)


def load(work: Work) -> Call:
    return command("generate", work, QUERY, "-n", 1)
