"""onnxruntime's quantized ops."""

import numpy as np
import onnx
from onnx import helper

from .draw import CONTRIB, draws


@draws(CONTRIB, "MatMulNBits")
def _matmul_nbits(d):
    bits, block, inner = d.pick(2, 4, 4, 8), d.pick(16, 32, 64), d.pick(64, 96, 40, 128)
    blocks, columns = -(-inner // block), d.pick(1, 5, 8)
    zeros, flat = d.pick(None, "packed", "float"), d.pick(False, True)

    def per_column(count):
        return str(columns * count) if flat else f"{columns} {count}"

    # With groups, the kernel ignores packed zero points, and reads 4 bits whatever `bits` says.
    has_groups = bits == 4 and zeros != "packed" and d.pick(False, False, True)
    if zeros == "float":
        zeros = d.stored(*d.integers(per_column(blocks), 0, 1 << bits, d.float))
    elif zeros:
        zeros = d.stored(*d.integers(per_column(-(-blocks * bits // 8)), 0, 256, np.uint8))
    groups = d.numbers.permutation(np.arange(inner, dtype=np.int32) // block)
    return d.node(
        d.fed(d.pick(f"B S {inner}", f"S {inner}", str(inner)) if columns > 1 else f"7 {inner}"),
        d.stored(*d.integers(f"{columns} {blocks} {block * bits // 8}", 0, 256, np.uint8)),
        d.stored(*d.scales(per_column(blocks))),
        zeros,
        d.stored(str(inner) if has_groups else None, groups),
        d.stored(d.maybe(str(columns))),
        K=inner,
        N=columns,
        bits=d.maybe(4) if bits == 4 else bits,
        block_size=block,
        accuracy_level=d.pick(None, 0, 1),
    )


@draws(CONTRIB, "GatherBlockQuantized")
def _gather_block_quantized(d):
    kind, block = d.pick("UINT8", "UINT8", "INT4", "UINT4"), d.pick(16, 32)
    dtype = helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind))
    shape = [d.pick(5, 32), *d.pick([], [2]), d.pick(32, 48, 64, 24)]
    bits, axis, blocked = d.pick(2, 4, 8), 0, d.pick(len(shape) - 1, -1)
    if kind != "UINT8":
        bits, axis, blocked = 4, d.pick(0, 1, -1), d.pick(0, 1, -1)
    blocks = list(shape)
    blocks[blocked] = -(-shape[blocked] // block)

    def codes(dims):
        if kind == "UINT8":
            return d.integers(_text([*dims[:-1], -(-dims[-1] * bits // 8)]), 0, 256, dtype)
        return d.integers(_text(dims), *((-8, 8) if kind == "INT4" else (0, 16)), dtype)

    index_type = d.pick(np.int32, np.int64)
    return d.node(
        d.stored(*codes(shape)),
        d.fed(*d.integers(d.pick("B S", "S"), -shape[axis], shape[axis], index_type)),
        d.stored(*d.scales(_text(blocks))),
        d.stored(*codes(blocks)) if d.pick(0, 1) else None,
        bits=bits,
        block_size=block,
        gather_axis=axis,
        quantize_axis=blocked,
    )


def _text(dims):
    return " ".join(map(str, dims))


def _bytes(d, shape, dtype):
    """Small enough that onnxruntime's 16-bit sums of pairs do not saturate on AVX2."""
    return d.integers(shape, -60 if dtype is np.int8 else 0, 60, dtype)


@draws(CONTRIB, "DynamicQuantizeMatMul MatMulIntegerToFloat")
def _integer_matmul(d):
    d.float, dtype, each = np.float32, d.pick(np.int8, np.uint8), d.pick("", "1", "6")
    weight, scale = d.stored(*_bytes(d, "8 6", dtype)), d.stored(*d.scales(each))
    zero, bias = d.stored(*_bytes(d, d.maybe(each), dtype)), d.stored(d.maybe("6"))
    if d.kind == "DynamicQuantizeMatMul":
        return d.node(d.fed(d.pick("B S 8", "S 8")), weight, scale, zero, bias)
    dtype, each = d.pick(dtype, np.uint8), d.pick("", "1")
    x, x_zero = (d.fed(*_bytes(d, shape, dtype)) for shape in ("B S 8", d.maybe(each)))
    return d.node(x, weight, d.fed(*d.scales(each)), scale, x_zero, zero, bias)


@draws(CONTRIB, "QuantizeLinear DequantizeLinear")
def _scaling(d):
    dtype = d.pick(np.int8, np.int8, np.uint8, np.uint8, np.int16, np.uint16)
    axis, each = d.pick((None, ""), (None, "1"), (None, "4"), (1, "4"), (-1, "6"), (2, ""))
    x = d.fed("B 4 6") if d.kind == "QuantizeLinear" else d.fed(*_bytes(d, "B 4 6", dtype))
    zero = d.stored(*d.integers(d.maybe(each), 0, d.pick(1, 9), dtype))
    return d.node(x, d.stored(*d.scales(each)), zero, axis=axis)
