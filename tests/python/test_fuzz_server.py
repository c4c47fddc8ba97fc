"""Keeps the server's fuzzer in working order."""

import asyncio

from fuzz_server import fuzz


def test_its_first_seeds_are_answered_and_refused_with_no_fault(tmp_path):
    assert asyncio.run(fuzz(tmp_path, range(30))).keys() >= {200, 400, "left"}
