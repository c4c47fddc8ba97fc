"""What users build outside the checkout: a program on the installed library, and exports.

`make shipping` runs this. Kernels are compiled by nvcc, and then again by the simulator to be run.
"""

import ctypes
import json
import os
import shutil
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
SIMULATOR = str(BUILD / "tests/libtinyfuse_simulator.so")
JOBS = str(os.cpu_count())
GPT2 = "openai-community/gpt2"
# The first 256 of GPT-2's tokens are its bytes.
SMALL = [ROOT / "models/gpt2.json", "--weights", "random", "--tokenizer", GPT2] + [
    f"--set={each}"
    for each in ("n_layer=1", "n_embd=64", "n_head=1", "n_positions=32", "vocab_size=256")
]

os.environ.update(
    TINYFUSE_DRIVER=SIMULATOR, TINYFUSE_NVRTC=SIMULATOR, TINYFUSE_CACHE=str(BUILD / "tests/cache")
)


def run(*words, status=0, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == status, f"{words} gave {done.returncode}:\n{done.stdout}{done.stderr}"
    return done


def tinyfuse(*words):
    return run(BUILD / "tinyfuse", *words).stdout


def cmake(folder, *options):
    run("cmake", "-S", folder, "-B", folder / "build", *options)
    run("cmake", "--build", folder / "build", "--parallel", JOBS)


def compile_for_simulator(source, cubin):
    nvrtc = ctypes.CDLL(SIMULATOR)
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), b"", 0, None, None)
    assert nvrtc.nvrtcCompileProgram(program, 1, (ctypes.c_char_p * 1)(b"-arch=sm_90a")) == 0
    nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
    image = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetCUBIN(program, image)
    cubin.write_bytes(image.raw)


class Shipping(unittest.TestCase):
    def setUp(self):
        self.work = Path(tempfile.mkdtemp(prefix="tinyfuse shipping "))
        self.addCleanup(shutil.rmtree, self.work)
        self.project = self.work / "project"

    def test_the_example_builds_and_runs_against_an_installed_copy(self):
        run("cmake", "--install", BUILD, "--prefix", self.work / "first")
        prefix = (self.work / "first").rename(self.work / "moved")
        shutil.copytree(ROOT / "examples/completion", self.project)
        cmake(self.project, f"-DCMAKE_PREFIX_PATH={prefix}")
        example = self.project / "build/completion"
        self.assertNotIn(str(ROOT), run("ldd", example).stdout)

        def check(model, device, typed):
            done = run(example, model, device, input="".join(line + "\n" for line in typed))
            options = ["-n", 8, "--repetition-penalty", 1.1, "--stop", "\n", "--stop", "."]
            command = [prefix / "bin/tinyfuse", "generate", model, "--device", device, "--json"]
            texts = [json.loads(run(*command, line, *options).stdout)["text"] for line in typed]
            self.assertEqual(done.stdout.split("\n")[:-1], texts)
            self.assertTrue(all(texts))
            return done.stderr

        notes = check(GPT2, "cpu", ["The capital of Fran", "The capital of France is"])
        self.assertIn("reused 3 of 5 tokens", notes)
        tinyfuse("compile", *SMALL, "--dtype", "f32", "--bundle", "-o", self.work / "bundle")
        self.assertIn("reused 2 of 4 tokens", check(self.work / "bundle", "cuda", ["a!", "a!b?"]))

    def test_gpt2_builds_with_cmake_and_links_to_nothing_of_ours(self):
        tinyfuse("export", GPT2, "--name", "gpt2", "-o", self.project)
        cmake(self.project)
        library = self.project / "build/libgpt2.so"
        self.assertNotRegex(run("ldd", library).stdout, "tinyfuse|nvrtc|fmt|cuda")
        self.assertIn("gpt2_step", run("nm", "-D", "--defined-only", library).stdout)

    def test_a_language_model_builds_with_nvcc_alone_and_gives_the_tokens_of_generate(self):
        tinyfuse("export", *SMALL, "-o", self.project)
        lines = (self.project / "README.md").read_text().splitlines()
        kernels, host = (line for line in lines if line.startswith("    nvcc"))
        run("sh", "-c", kernels, cwd=self.project)
        compile_for_simulator(self.project / "kernels.cu", self.project / "kernels.cubin")
        run("sh", "-c", host, cwd=self.project)

        example, weights = self.project / "example", self.project / "weights.bin"
        ids = tinyfuse("tokenize", GPT2, "a!b?").split()
        expected = json.loads(tinyfuse("generate", *SMALL, "a!b?", "-n", 12, "--json"))["tokens"]
        self.assertEqual(run(example, weights, 12, *ids).stdout.split(), list(map(str, expected)))
        self.assertIn("vocabulary of 256", run(example, weights, 1, 256, status=1).stderr)
        self.assertIn("holds 32", run(example, weights, 1, *[1] * 33, status=1).stderr)
        weights.write_bytes(weights.read_bytes()[::-1])
        self.assertIn("checksum", run(example, weights, 1, 1, status=1).stderr)

    def test_any_graph_runs_on_the_callers_memory_whatever_its_names(self):
        x, y = 'x" @NAME@ ??/\n#error', "int */ é\\"
        graph = {
            "format": 1,
            "inputs": {x: {"dtype": "f32", "shape": ["int", 2]}},
            "nodes": [{"out": y, "op": "mul", "in": [x, 3]}],
            "outputs": [y],
        }
        (self.work / "graph.json").write_text(json.dumps(graph))
        tinyfuse("export", self.work / "graph.json", "-o", self.project)
        cmake(self.project)
        compile_for_simulator(self.project / "kernels.cu", self.project / "build/kernels.cubin")
        cmake(self.project)

        library, driver = ctypes.CDLL(self.project / "build/libmodel.so"), ctypes.CDLL(SIMULATOR)
        library.model_create.restype = ctypes.c_void_p
        library.model_error.restype = ctypes.c_char_p
        handle = ctypes.c_void_p(library.model_create(bytes(self.project / "weights.bin"), 0, None))
        context, given, result = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        driver.cuCtxSetCurrent(context)
        for memory in (given, result):  # which the host can reach too, on the simulator
            driver.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(16))
        ctypes.memmove(given, struct.pack("4f", 1, 2, 3, 4), 16)
        self.assertEqual(library.model_run(handle, ctypes.c_int64(2), given, given), 1)
        self.assertIn(y, library.model_error().decode())
        self.assertEqual(library.model_run(handle, ctypes.c_int64(2), given, result), 0)
        self.assertEqual(library.model_finish(handle), 0)
        self.assertEqual(struct.unpack("4f", ctypes.string_at(result, 16)), (3, 6, 9, 12))
        library.model_destroy(handle)


if __name__ == "__main__":
    unittest.main(verbosity=2)
