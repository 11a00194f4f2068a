"""A small model with data on which the methods of quantization differ."""

import numpy as np
from onnx import numpy_helper

from .onnx_models import onnx_model

WIDTH, INNER = 64, 128
_LAYER = """
  n{0} = LayerNormalization(x{0}, gain{0}, shift{0})
  g{0} = MatMul(n{0}, gate{0})
  s{0} = Sigmoid(g{0})
  u{0} = Gemm<transB = 1>(n{0}, up{0}, bias{0})
  h{0} = Mul(s{0}, u{0})
  d{0} = MatMul(h{0}, down{0})
  x{1} = Add(x{0}, d{0})
"""


def gated_layers(dtype="float32"):
    """Two layers, whose norms make a few channels much larger than the rest."""
    random, weights = np.random.default_rng(1), {}
    for i in range(2):
        gain = np.where(np.arange(WIDTH) % 16 == i, 20, 1)
        weights |= {
            f"gain{i}": gain,
            f"shift{i}": random.normal(0, 0.1, WIDTH),
            f"gate{i}": random.normal(0, 0.03, (WIDTH, INNER)),
            f"up{i}": random.normal(0, 0.03, (INNER, WIDTH)) * random.lognormal(0, 1, (INNER, 1)),
            f"bias{i}": random.normal(0, 0.1, INNER),
            f"down{i}": random.normal(0, 0.1, (INNER, WIDTH)),
        }
    kind = f"{dtype.removesuffix('32')}[M, {WIDTH}]"
    graph = f"({kind} x0) => ({kind} x2) {{ {_LAYER.format(0, 1)}{_LAYER.format(1, 2)} }}"
    return onnx_model(graph, **{name: array.astype(dtype) for name, array in weights.items()})


def correlated(rows, seed, width=WIDTH):
    """Rows that lie near a space of few dimensions, which is the same for all seeds."""
    basis, random = np.random.default_rng(0).normal(size=(8, width)), np.random.default_rng(seed)
    x = random.normal(size=(rows, 8)) @ basis / 3 + random.normal(0, 0.1, (rows, width))
    return x.astype(np.float32)


def saved_feeds(folder, name="feeds.npz", **arrays):
    np.savez(folder / name, **(arrays or {"x0": correlated(1024, 1)}))
    return folder / name


def stored(compiled, rank=0):
    """The initializers of a rank, by name."""
    return {t.name: numpy_helper.to_array(t) for t in compiled.ranks[rank].graph.initializer}


def relative_error(found, expected):
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
