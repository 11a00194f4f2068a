"""Random graphs keep their results on edge values, through all passes and for both targets."""

import random
import re
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from meshwright.api import MeshwrightError, load, parse
from support.edge_layers import EdgeLayers
from support.edges import check_edges
from support.onnx_models import saved
from support.random_attention import SCORE_INPUTS, random_attention
from support.random_layers import random_sharding
from support.random_pieces import Pieces

MESHES = [["tp"], ["cp"]] * 7 + [["tp", "cp"], ["cp", "tp"]]
"""Few have two axes, since the time goes into starting each rank."""
REFUSALS = "too few elements|no tensor of that name"
"""Of a `divide=` that names a value at random. The graph then goes through without it."""


def write_source(seed, folder):
    """Every fourth graph is in f16."""
    dtype = np.float16 if seed % 4 == 3 else np.float32
    if seed % 7 == 0:
        return saved(random_attention(seed, dtype), folder)
    text = Pieces(seed).text() if seed % 7 == 1 else EdgeLayers(seed, dtype).build()
    text = text.replace("f32", "f16") if dtype is np.float16 else text
    return parse(text).save(folder / "model.onnx", flush=False)


def random_pipeline(seed):
    draw = random.Random(f"pipeline {seed}")
    passes = [
        "sink-split",
        draw.choice(["fuse-attention", "fuse-gqa"]),
        random_sharding(draw, MESHES),
    ]
    return ",".join(draw.sample(passes, len(passes)))


def check_graph(seed, folder, stages=1):
    source, pipeline, outcomes = write_source(seed, folder), random_pipeline(seed), Counter()
    try:
        (model := load(source)).run(pipeline)
    except MeshwrightError as error:
        assert re.search(REFUSALS, error.message), error
        (model := load(source)).run(re.sub(r" divide=[\w:]+", "", pipeline))
    try:
        model.run("pp-shard" if stages > 1 else "", ranks=stages)
    except MeshwrightError as error:
        assert f"cannot make {stages} stages" in error.message, error
        return Counter({"too short": 1})
    written = {}
    for target in ("onnx", "tensorrt"):
        try:
            written[target] = model.save(folder / target / "m.onnx", target=target, flush=False)
        except MeshwrightError as error:
            assert target == "tensorrt" and "TensorRT" in error.message, error
            outcomes["refused"] += 1
    runs = check_edges(source, written.values(), seed, SCORE_INPUTS)
    is_compared = len(written) == 2 and all(counts["right"] for counts in runs)
    return sum(runs, outcomes) + Counter({"graphs compared": is_compared})


@pytest.mark.parametrize("first", range(0, 10_500, 1050))
def test_results_are_unchanged(first, sweep, tmp_path):
    seeds = sweep.sample(range(first, first + 1050), 4)
    for seed in seeds:
        with sweep.trying(f"seed {seed}"), TemporaryDirectory(dir=tmp_path) as folder:
            sweep.counts += check_graph(seed, Path(folder))
    assert sweep.counts["graphs compared"] >= len(seeds) * (0.96 if sweep.is_long else 0.75), (
        sweep.failures
    )


def test_results_are_unchanged_by_stages(sweep, tmp_path):
    seeds = sweep.sample(range(20_000, 20_250), 4)
    for seed in seeds:
        with sweep.trying(f"seed {seed}"), TemporaryDirectory(dir=tmp_path) as folder:
            sweep.counts += check_graph(seed, Path(folder), stages=2 + seed % 3)
    assert sweep.counts["graphs compared"] >= len(seeds) / 2, sweep.failures
