"""Models that come already quantized."""

import numpy as np

from .onnx_models import onnx_model


def _packed(values, bits, unit):
    per_byte = 8 // bits
    padded = np.pad(values, [(0, 0), (0, -values.shape[1] % (per_byte * unit))])
    shifted = padded.reshape(len(values), -1, per_byte) << np.arange(per_byte) * bits
    return shifted.sum(-1).astype(np.uint8)


def nbits_weights(inner, columns, bits=4, zeros="packed"):
    """MatMulNBits' operands for blocks of 32, by name, and the `[K, N]` matrix that they hold."""
    generator, blocks = np.random.default_rng(inner), -(-inner // 32)
    q = generator.integers(0, 1 << bits, (columns, inner))
    scales = (generator.standard_normal((columns, blocks)) / (1 << bits)).astype(np.float32)
    stored = {"q": _packed(q, bits, 4 * bits).reshape(columns, blocks, -1), "scales": scales}
    offsets = np.full(scales.shape, 1 << bits - 1)
    if zeros == "packed":
        offsets = generator.integers(0, 1 << bits, scales.shape)
        stored["zeros"] = _packed(offsets, bits, 1)
    elif zeros == "float":
        offsets = stored["zeros"] = generator.uniform(0, 3, scales.shape).astype(np.float32)
    owner = np.arange(inner) // 32
    return stored, ((q - offsets[:, owner]) * scales[:, owner]).T.astype(np.float32)


def matmul_nbits(inner, columns, bits, zeros, accuracy_level=0):
    """`y = x @ w + 1` as one node, and `w`."""
    stored, weight = nbits_weights(inner, columns, bits, zeros)
    attributes = f"K = {inner}, N = {columns}, bits = {bits}, accuracy_level = {accuracy_level}"
    graph = f"""(float[M, {inner}] x) => (float[M, {columns}] y) {{
      [linear] y = com.microsoft.MatMulNBits<{attributes}, block_size = 32>(
          x, q, scales, {"zeros" if zeros else '""'}, "", bias)
    }}"""
    return onnx_model(graph, **stored, bias=np.ones(columns, np.float32)), weight
