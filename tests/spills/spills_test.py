"""That scripts/spills.py finds a spill where there is one, and fails where it cannot look."""

import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "scripts"))

import spills
from spills import Spills, find_spills

SPILL = "LDL R0, [R1]"

# A loop over tiles around a loop over depth. Each name in braces is a place for an instruction.
KERNEL = """{before}
.L_x_0:
{tile}
.L_x_1:
{product}
{depth}
@P0 BRA `(.L_x_1)
@!P1 BRA `(.L_x_0)
{after}
EXIT
.L_x_2:
BRA `(.L_x_2)"""


def listing(code):
    return "\n".join(
        line if line.endswith(":") else f"        /*{16 * at:04x}*/       {line} ;"
        for at, line in enumerate(code.splitlines())
    )


def kernel(**filled):
    empty = dict.fromkeys(["before", "tile", "depth", "after"], "NOP")
    product = {"product": "HGMMA.64x64x16.F32 R24, gdesc[UR4], R24"}
    return listing(KERNEL.format(**(empty | product | filled)))


class SpillsTest(unittest.TestCase):
    def test_only_the_loop_of_the_products_is_a_main_loop(self):
        self.assertEqual(find_spills(kernel()), Spills(0, 0))
        self.assertEqual(find_spills(kernel(depth=SPILL)), Spills(1, 1))
        self.assertEqual(find_spills(kernel(depth="@P2 STL.64 [R1+0x8], R2")), Spills(1, 1))
        self.assertEqual(find_spills(kernel(before=SPILL, tile=SPILL, after=SPILL)), Spills(0, 3))

    def test_with_no_products_every_loop_is_one(self):
        code = kernel(product="NOP", before=SPILL, tile=SPILL, depth=SPILL)
        self.assertEqual(find_spills(code), Spills(2, 3))

    def test_code_that_is_moved_out_of_line_stays_in_its_loop(self):
        code = kernel(depth="@P2 BRA `(.L_x_4)\n.L_x_3:")
        moved = listing(f".L_x_4:\n{SPILL}\nBRA `(.L_x_3)")
        self.assertEqual(find_spills(f"{code}\n{moved}"), Spills(1, 1))

    def test_a_miscompiled_copy_is_a_failure(self):
        copy = "LDGSTS.E.128 [R23+UR0], desc[UR{}][R4.64]"
        self.assertEqual(find_spills(kernel(depth=copy.format(12))), Spills(0, 0))
        with self.assertRaisesRegex(ValueError, "odd register"):
            find_spills(kernel(depth=copy.format(1)))

    def test_a_missing_listing_is_a_failure(self):
        for text in ["", "nvdisasm fatal : File does not exist"]:
            with self.assertRaisesRegex(ValueError, "no kernel"):
                find_spills(text)

    def test_a_missing_tool_is_a_failure(self):
        with (
            tempfile.TemporaryDirectory() as empty,
            mock.patch.object(spills, "BUILD", Path(empty)),
            mock.patch.object(sys, "argv", ["spills.py"]),
            self.assertRaisesRegex(SystemExit, "could not be checked"),
        ):
            spills.main()


if __name__ == "__main__":
    unittest.main()
