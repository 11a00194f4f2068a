"""Random arithmetic on sizes gives the same numbers after folding, at every size."""

import os
import random

import numpy as np
import pytest
from meshwright.api import Runner, load
from support.onnx_models import onnx_model, saved

NUMBERS = {f"n{i}": np.array([n]) for i, n in enumerate([-7, -2, -1, 0, 1, 2, 3, 4, 6])}
DIVISORS = ["n0", "n1", "n4", "n5", "n6", "n7"]
FLOATS = {f"f{i}": np.float32([n]) for i, n in enumerate([0.5, 0.1, 2, 3, -1.5, 7])}


def step(generator, values, y):
    a, b, c = generator.choice(values), *generator.choices([*values, *NUMBERS], k=2)
    divisor, factor = generator.choice(DIVISORS), generator.choice([*FLOATS])
    pick = generator.choice
    return pick(
        [
            f"{y} = {pick(['Add', 'Sub', 'Mul', 'Min', 'Max'])}({a}, {b})",
            f"{y} = {pick(['Div', 'Mod', 'Mod<fmod=1>'])}({a}, {divisor})",
            f"{y} = {pick(['Neg', 'Abs'])}({a})",
            f"""{y}c = {pick(["Equal", "Less", "GreaterOrEqual"])}({a}, {b})
              {y} = Where({y}c, {a}, {c})""",
            f"""{y}f = Cast<to=1>({a}) {y}g = {pick(["Mul", "Div", "Add"])}({y}f, {factor})
              {y}h = {pick(["Floor", "Ceil", "Identity"])}({y}g) {y} = Cast<to=7>({y}h)""",
            f"{y}s = Slice(x, {b}, {c}, n4, {divisor}) {y} = Shape<start=1>({y}s)",
            f"""{y}a = Squeeze({a}) {y}b = Squeeze({b}) {y}d = Squeeze({divisor})
              {y}r = Range({y}a, {y}b, {y}d) {y} = Shape({y}r)""",
        ]
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("MESHWRIGHT_FUZZ", 800)) // 20))
def test_folding_preserves_sizes(tmp_path, seed):
    generator, values, nodes = random.Random(seed), ["p", "q"], ""
    for index in range(10):
        nodes += step(generator, values, f"v{index}") + "\n"
        values.append(f"v{index}")
    text = f"""(float[P, Q] x) => (int64[12] y) {{ p = Shape<end=1>(x) q = Shape<start=1>(x)
      {nodes} y = Concat<axis=0>({", ".join(values)}) }}"""
    path = saved(onnx_model(text, **NUMBERS, **FLOATS), tmp_path)
    written = load(path).save(tmp_path / "folded.onnx")
    with Runner(path, threads=1) as source, Runner(written, threads=1) as folded:
        for shape in [(0, 1), (1, 0), (1, 1), (2, 5), (7, 3), (9, 10)]:
            feeds = {"x": np.zeros(shape, np.float32)}
            assert folded.run(feeds)["y"].tolist() == source.run(feeds)["y"].tolist(), shape
