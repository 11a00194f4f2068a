"""Random graphs, with random annotations, over random meshes keep their results."""

import os
import re

import pytest
from meshwright.api import MeshwrightError, parse
from support import compile_model
from support.blocks import collectives
from support.random_layers import CachedLayers, Layers, random_sharding
from support.regions import NestedLayers, collectives_by_depth

SEEDS = range(int(os.environ.get("MESHWRIGHT_SEEDS", 120)))


@pytest.mark.parametrize("seed", SEEDS)
def test_results_are_unchanged(tmp_path, seed):
    generator = Layers(seed)
    check(tmp_path, generator.build(), random_sharding(generator.random))


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])
def test_results_are_unchanged_with_regions(tmp_path, seed):
    generator = NestedLayers(seed)
    check(tmp_path, generator.build((4, 7)), random_sharding(generator.random))


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 6])
def test_results_are_unchanged_with_divided_caches(tmp_path, seed):
    generator = CachedLayers(seed)
    meshes, options = (["cp"], ["tp", "cp"], ["cp", "tp"]), ("cache", "tokens=false")
    check(tmp_path, generator.build((4, 7)), random_sharding(generator.random, meshes, options))


def check(tmp_path, text, pipeline):
    try:
        compiled = compile_model(text, tmp_path, pipeline)
    except MeshwrightError as error:
        assert "too few elements" in error.message or "no tensor of that name" in error.message
        compiled = compile_model(text, tmp_path, re.sub(r" divide=[\w:]+", "", pipeline))
    assert parse(compiled.model.text()).text() == compiled.model.text()
    compiled.check(B=3, S=5, P=4, **{"P + S": 9}, tolerance=1e-4)
    compiled.check(B=1, S=1, P=0, **{"P + S": 1}, tolerance=1e-4)


def test_most_random_graphs_are_divided(tmp_path):
    texts = [Layers(seed).build() for seed in range(10)]
    assert sum(bool(collectives(compile_model(t, tmp_path, "tp-shard"))) for t in texts) >= 8


def test_most_random_regions_are_divided(tmp_path):
    models = [compile_model(NestedLayers(n).build((4, 7)), tmp_path, "tp-shard") for n in range(6)]
    assert sum(any(">" in kind for kind in collectives_by_depth(m)) for m in models) >= 4
