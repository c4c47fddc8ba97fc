"""Installs the Python package into a fresh environment outside the checkout, and generates text.

python3 tests/shipping/package_test.py build/wheels/*.whl
python3 tests/shipping/package_test.py git+file://$PWD
"""

import os
import re
import subprocess
import sys
import tempfile
import unittest
import venv
from pathlib import Path

MODEL = "openai-community/gpt2"
PROMPT = "The capital of France is"
CONTINUED = " the capital of the French Republic"
# What every Linux that a manylinux wheel installs on has.
ALWAYS_THERE = r"(lib(c|m|z|dl|rt|pthread|resolv|gcc_s|stdc\+\+)|linux-vdso|.*ld-linux[\w-]*)\.so"


class Installed(unittest.TestCase):
    source = ""

    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.home = Path(folder.name).resolve()
        venv.create(cls.home / "env", with_pip=True)
        cls.call("pip", "install", "-q", "--disable-pip-version-check", cls.source)

    @classmethod
    def call(cls, program, *words):
        hidden = ("PYTHONPATH", "TINYFUSE_NVRTC")
        environment = {name: value for name, value in os.environ.items() if name not in hidden}
        command = [cls.home / "env" / "bin" / program, *words]
        return subprocess.check_output(command, cwd=cls.home, env=environment, text=True)

    def test_the_command_generates(self):
        printed = self.call("tinyfuse", "generate", MODEL, PROMPT, "-n", "6", "--device", "cpu")
        self.assertEqual(printed.rstrip("\n"), PROMPT + CONTINUED)

    def test_python_generates_with_neither_pytorch_nor_onnx(self):
        script = f"""import importlib.util, tinyfuse
assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("onnx")
print(tinyfuse.load({MODEL!r}, device="cpu").generate({PROMPT!r}, max_tokens=6))
try:
    tinyfuse.from_torch
except ImportError as error:
    print(error)"""
        text, advice = self.call("python", "-c", script).splitlines()
        self.assertEqual(text, CONTINUED)
        self.assertIn("pip install", advice)

    def test_nvrtc_comes_from_nvidias_wheel(self):
        self.assertRegex(self.call("tinyfuse", "doctor"), rf"NVRTC .*{self.home}/env/.*/nvidia/")
        graph = Path(__file__).resolve().parents[2] / "examples" / "softmax.json"
        self.assertIn(".entry", self.call("tinyfuse", "dump", graph, "--stage", "ptx"))

    def test_it_is_typed(self):
        for name in "py.typed", "_core.pyi":
            self.assertTrue(list(self.home.glob(f"env/lib/*/site-packages/tinyfuse/{name}")))

    def test_a_wheel_needs_no_system_package(self):
        if not self.source.endswith(".whl"):
            self.skipTest("a build from source links to the system's libraries")
        (module,) = self.home.glob("env/lib/*/site-packages/tinyfuse/_core*.so")
        for line in subprocess.check_output(["ldd", module], text=True).splitlines():
            self.assertTrue("tinyfuse.libs" in line or re.match(ALWAYS_THERE, line.strip()), line)


if __name__ == "__main__":
    source = sys.argv.pop(1)
    Installed.source = str(Path(source).resolve()) if Path(source).exists() else source
    unittest.main()
