"""`explain --html` in headless Chromium. `make browser` installs that and runs this."""

import json
import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from selenium import webdriver
from selenium.webdriver.common.by import By

ROOT = Path(__file__).resolve().parents[2]

# Each would end the tag, attribute, comment or line that it was put in.
NAMES = [
    '"><img src=x onerror="document.title=1">',
    "</title></text></svg></pre><script>document.title=1</script>",
    "*/ &lt; é 名前 \\",
    "two\n#error lines",
]

# The boxes of an SVG's parts, in the page's pixels.
BOXES = """return [...arguments[0].querySelectorAll(arguments[1])].map(part => {
  const box = part.getBoundingClientRect();
  return [box.left, box.top, box.right, box.bottom];
})"""


def holds(outer, inner):
    left, top, right, bottom = outer
    return left <= inner[0] and top <= inner[1] and inner[2] <= right and inner[3] <= bottom


def overlap(a, b):
    return min(a[2], b[2]) - max(a[0], b[0]) > 1 and min(a[3], b[3]) - max(a[1], b[1]) > 1


class PageTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.folder = Path(folder.name)
        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium")
        # Chromium refuses to start as root with its sandbox, and this opens only our own files.
        flags = ["--headless", "--window-size=1400,900", "--disable-dev-shm-usage"]
        for flag in flags + (["--no-sandbox"] if os.geteuid() == 0 else []):
            options.add_argument(flag)
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        service = webdriver.ChromeService(shutil.which("chromedriver"))
        cls.browser = webdriver.Chrome(options, service)
        cls.addClassCleanup(cls.browser.quit)

    def open(self, *arguments):
        page = self.folder / f"{len(list(self.folder.iterdir()))}.html"
        command = [ROOT / "build/tinyfuse", "explain", *arguments, "--arch", "sm_90a", "--json"]
        settings = os.environ | {"TINYFUSE_CACHE": str(ROOT / "build/tests/cache")}
        report = subprocess.check_output([*command, "--html", page], cwd=ROOT, env=settings)
        self.browser.get(page.as_uri())
        self.assertEqual(self.browser.get_log("browser"), [])
        self.assertEqual(self.all("script, img, link, iframe, [src], [href]:not([href^='#'])"), [])
        launches = json.loads(report)["kernels"]
        parts = launches[0].get("stages", launches) if launches else []
        return list({part["group"]: part for part in reversed(parts)}.values())[::-1]

    def all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def boxes(self, element, selector):
        return self.browser.execute_script(BOXES, element, selector)

    def is_in_view(self, element):
        script = "return arguments[0].getBoundingClientRect().top / innerHeight"
        return 0 <= self.browser.execute_script(script, element) < 1

    def check_graph(self, groups):
        outlines = self.all(".graph .group")
        self.assertEqual(len(outlines), len(groups))
        for group in groups:
            outline = outlines[group["group"]]
            (frame,) = self.boxes(outline, ".outline")
            nodes = self.boxes(outline, ".node rect")
            self.assertEqual(len(nodes), len(group["nodes"]))
            for i, node in enumerate(nodes):
                self.assertTrue(holds(frame, node))
                self.assertFalse(any(overlap(node, other) for other in nodes[:i]))
            for i, label in enumerate(self.boxes(outline, ".node text")):
                self.assertTrue(holds(nodes[i // 2], label))

            outline.click()
            (source,) = self.all(":target pre")
            self.assertTrue(self.is_in_view(source))
            self.assertIn(f"void {group['kernel']}(", source.text)

    def test_each_group_is_one_click_from_its_source(self):
        for arguments in (
            ["models/gpt2.json"],
            ["models/gpt2.json", "--program", "decode"],
            ["models/llama.json", "--set", "num_hidden_layers=2", "--dim", "tokens=512"],
        ):
            with self.subTest(arguments):
                self.check_graph(self.open(*arguments))

    def test_the_plots_hold_every_kernel_and_no_two_buffers_meet(self):
        groups = self.open("models/gpt2.json")
        (body,) = self.all("body")
        badges = self.boxes(body, ".roofline .badge circle")
        self.assertEqual(len(badges), len(groups))
        buffers = self.boxes(body, ".memory .buffer rect")
        self.assertGreater(len(buffers), 60)
        for plot, parts in ((".roofline", badges), (".memory", buffers)):
            (frame,) = self.boxes(body, plot)
            for i, part in enumerate(parts):
                self.assertTrue(holds(frame, part))
                self.assertFalse(any(overlap(part, other) for other in parts[:i]))

    def test_source_is_coloured_and_leads_to_its_template(self):
        self.open("examples/softmax.json")
        parts = [self.all(f"#kernel-1 {part}")[0] for part in ("pre", ".keyword", ".comment")]
        self.assertEqual(len({part.value_of_css_property("color") for part in parts}), 3)
        self.browser.find_element(By.LINK_TEXT, "rows.cuh").click()
        self.assertIn("void reduce_rows(", self.all("pre:target")[0].text)

    def test_names_stay_text(self):
        x, product, scaled, y = NAMES
        graph = {
            "format": 1,
            "inputs": {x: {"dtype": "f32", "shape": [64, 64]}},
            "nodes": [
                {"out": product, "op": "matmul", "in": [x, x]},
                {"out": scaled, "op": "softmax", "in": [product]},
                {"out": y, "op": "matmul", "in": [scaled, x]},
            ],
            "outputs": [y, scaled],
        }
        path = self.folder / "<i>&amp;.json"
        path.write_text(json.dumps(graph))
        groups = self.open(path)
        self.assertEqual(self.browser.title, f"{path}: tinyfuse explain")
        text = self.all("body")[0].get_attribute("textContent")
        for name in NAMES:
            self.assertIn(name, text)
        # They have registers only if their CUDA compiled.
        self.assertTrue(all(group["registers"] > 0 for group in groups))
        self.check_graph(groups)

    def test_a_call_with_no_launch_has_a_page(self):
        self.assertEqual(self.open("examples/identity.json", "--dim", "rows=0"), [])
        self.assertNotIn("nan", self.browser.page_source)


if __name__ == "__main__":
    unittest.main()
