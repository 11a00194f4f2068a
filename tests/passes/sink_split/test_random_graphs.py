"""Seeded graphs of splits, concats and ops on the pieces keep their results."""

import re

import pytest
from support import compile_model
from support.random_pieces import Pieces


@pytest.mark.parametrize("first", range(0, 150, 25))
def test_results_are_unchanged(tmp_path, first):
    shrunk = 0
    for seed in range(first, first + 25):
        text = Pieces(seed).text()
        print(f"seed {seed}")
        compiled = compile_model(text, tmp_path, "sink-split")
        compiled.check()
        before, after = re.search(r"ops (\d+) -> (\d+)", compiled.report.summaries[0]).groups()
        shrunk += int(after) < int(before)
        settled = compiled.model.text()
        compiled.model.run("sink-split")
        assert compiled.model.text() == settled, "the pass stops at a fixed point"
    assert shrunk >= 8
