"""Feeds that hold edge values, and the judgement of results on them.

Edge values make graphs ill-conditioned, so no one tolerance fits. A difference is put down to
rounding only where the source itself moves as far when it is rounded otherwise, and such a run
does not count as compared. Nor does one in which a part of a sum overflows, since ranks hold such
parts.
"""

import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from meshwright.api import MeshwrightError, Runner
from meshwright.runtime.session import OrtSession, SessionSettings
from onnx import TensorProto, helper, numpy_helper

from .compiling import random_feeds

F16 = np.finfo(np.float16)
ZEROS = [0.0, -0.0]
FINITE = [*ZEROS, F16.max, F16.min, F16.smallest_normal, F16.smallest_subnormal]
INFINITE = [np.inf, -np.inf]
VOCABULARY = 24
"""Of the table that an input named `ids` indexes."""
OUTSIDE = [VOCABULARY, -VOCABULARY - 1, -2 * VOCABULARY, 2**31, 2**63 - 1, -(2**63)]

_TOLERANCES = {np.dtype(np.float16): 1e-2, np.dtype(np.float32): 1e-4}
_TRIALS = 12
_EMPTY_ATTENTION = r"running Attention node.* (length|size) must be greater than 0"
"""onnxruntime's kernel takes no empty batch or sequence, although the plain ops do."""


def edge_feeds(path, seed, moderate=()):
    """One set each with finite extremes, with infinities, and with an empty dim or a bad index.

    The inputs named in `moderate` get zeros only.
    """
    draw = random.Random(seed)
    last = draw.choice(["B", "S", "index"])
    for values, oddity in ((FINITE, None), (INFINITE + FINITE[:3], None), (FINITE, last)):
        sizes = {"B": draw.randint(1, 3), "S": draw.randint(1, 5), "P": draw.choice([0, 0, 1, 3])}
        sizes |= {oddity: 0} if oddity in sizes else {}
        sizes["T"] = sizes["P"] + _length(path, sizes["S"])
        feeds = random_feeds(path, draw.getrandbits(32), **sizes)
        for name, array in feeds.items():
            if name == "ids":
                array.flat = [draw.randrange(-VOCABULARY, VOCABULARY) for _ in array.flat]
                _plant(array, OUTSIDE if oddity == "index" else [-VOCABULARY, -1], draw)
            elif array.dtype.kind == "f":
                _plant(array, ZEROS if name in moderate else values, draw)
            elif array.size:  # A mask, of which one row hides everything or nothing.
                array[tuple(map(draw.randrange, array.shape[:-1]))] = draw.random() < 0.3
        yield feeds


def _length(path, otherwise):
    """The sequence's length, which the first input may fix."""
    first = onnx.load(path, load_external_data=False).graph.input[0]
    dims = first.type.tensor_type.shape.dim
    return (dims[1].dim_value if first.name == "x" else 0) or otherwise


def _plant(array, values, draw):
    """Few enough that most rows keep ordinary values, whose results are checked tightly."""
    for _ in range(draw.randint(1, 2) if array.size else 0):
        index, value = tuple(map(draw.randrange, array.shape)), draw.choice(values)
        fills_row = abs(value) != float(F16.max) and draw.random() < 0.3
        array[index[:-1] if fills_row else index] = value


def check_edges(source, written, seed, moderate=()):
    """Assert that each written model or plan agrees with the `.onnx` source.

    Each has a folder of its own, and of folders with the same content one is run. Returns the
    count of each outcome for those.
    """
    distinct = {tuple(map(Path.read_bytes, sorted(p.parent.iterdir()))): p for p in written}
    outcomes = {Runner(path, threads=1, use_mpi=False): Counter() for path in distinct.values()}
    reference = session(source)
    for feeds in edge_feeds(source, seed, moderate):
        expected = attempt(reference, feeds)
        for runner, counts in outcomes.items():
            counts[_judge(attempt(runner, feeds), expected, source, feeds)] += 1
    return list(outcomes.values())


def session(model):
    folder = model.parent if isinstance(model, Path) else Path()
    return OrtSession(model, folder, SessionSettings(threads=1))


def attempt(runner, feeds):
    try:
        return runner.run(feeds)
    except MeshwrightError as error:
        return error


def _judge(found, expected, source, feeds):
    if isinstance(expected, MeshwrightError):
        if "out of data bounds" not in expected.message:
            return "the source does not run"
        assert isinstance(found, MeshwrightError), f"no error, where the source has {expected}"
        return "the source's error"
    if isinstance(found, MeshwrightError):
        if not re.search(_EMPTY_ATTENTION, found.message):
            raise found
        return "refused by onnxruntime"
    assert {n: (a.dtype, a.shape) for n, a in found.items()} == {
        n: (a.dtype, a.shape) for n, a in expected.items()
    }
    if not any(_is_off(found[name], want).any() for name, want in expected.items()):
        is_void = all(want.size and np.isnan(want).all() for want in expected.values())
        return "all NaN" if is_void else "right"
    others = list(_rounded_otherwise(source, feeds))
    for name, want in expected.items():
        slack = 4 * np.max([_distance(other[name], want) for other in others], axis=0)
        off = _is_off(found[name], want, _row_maximum(slack))
        if off.any() and _can_overflow_in_part(source, feeds):
            return "decided by overflow"
        assert not off.any(), f"{name} has {found[name][off][:6]} for {want[off][:6]}"
    return "decided by rounding"


def _can_overflow_in_part(source, feeds):
    """Whether the finite terms of one sign overflow in some sum of the source."""
    model = onnx.load(source)
    sums = [node for node in model.graph.node if node.op_type in ("Gemm", "MatMul", "ReduceSum")]
    names = {name for node in sums for name in node.input} - {v.name for v in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = session(model).run(feeds)
    for node in sums:
        a, b = (np.nan_to_num(values[name], posinf=0, neginf=0) for name in node.input[:2])
        largest = float(np.finfo(a.dtype).max)
        if node.op_type == "ReduceSum":
            total, magnitude = (x.sum(tuple(b), np.float64) for x in (a, abs(a)))
        else:
            b = (b.T if node.op_type == "Gemm" else b).astype(np.float64)
            total, magnitude = a @ b, abs(a) @ abs(b)
        if (magnitude + abs(total) > 2 * largest).any():
            return True
    return False


def _row_maximum(array):
    return array.max(axis=-1, keepdims=True, initial=0)


def _distance(got, want):
    """It is infinite between a NaN or an infinity and anything else."""
    with np.errstate(invalid="ignore"):
        gap = np.abs(got.astype(np.float64) - want)
    is_same = (got == want) | (np.isnan(got) & np.isnan(want))
    return np.where(is_same, 0, np.where(np.isnan(gap), np.inf, gap))


def _is_off(got, want, slack=0):
    """Each row has its own scale, so that an extreme in one hides no fault in another."""
    scale = _row_maximum(np.where(np.isfinite(want), np.abs(want), 0).astype(np.float64))
    scale = np.maximum(scale, np.finfo(want.dtype).smallest_normal)
    return _distance(got, want) > _TOLERANCES[want.dtype] * scale + slack


def _rounded_otherwise(source, feeds):
    """The source's results when no op rounds to f16, when each does, and on data a bit off.

    onnxruntime computes runs of f16 ops in f32, so where it rounds depends on the ops around.
    """
    noise, model = np.random.default_rng(0), onnx.load(source)
    weights = {t.name: numpy_helper.to_array(t) for t in model.graph.initializer}
    weights = {name: a for name, a in weights.items() if a.dtype.kind == "f" and a.size > 1}
    rounding = session(_rounding_each_op(model, weights))

    def moved(array):
        if array.dtype.kind != "f":
            return array
        error = 4 * np.finfo(array.dtype).eps * noise.uniform(-1, 1, array.shape)
        # Which keys a mask hides must not change.
        return (array * (1 + np.where(np.abs(array) < 1e3, error, 0))).astype(array.dtype)

    yield session(_in_f32(model)).run({name: _wide(array) for name, array in feeds.items()})
    yield rounding.run(feeds | weights)
    for _ in range(_TRIALS):
        yield rounding.run({name: moved(array) for name, array in (feeds | weights).items()})


def _wide(array):
    return array.astype(np.float32) if array.dtype == np.float16 else array


def _in_f32(source):
    (model := onnx.ModelProto()).CopyFrom(source)
    graph = model.graph
    for tensor in graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(_wide(numpy_helper.to_array(tensor)), tensor.name))
    for value in (*graph.input, *graph.value_info, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.name in ("to", "output_dtype") and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
    return model


def _rounding_each_op(model, fed):
    """onnxruntime rounds to f16 before two ops in a row that have kernels for it, as Expand has."""
    graph = (model := onnx.shape_inference.infer_shapes(model)).graph
    for tensor in graph.initializer:
        if tensor.name in fed:
            graph.input.append(
                helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            )
    declared = (*graph.value_info, *graph.output)
    narrow = {v.name for v in declared if v.type.tensor_type.elem_type == TensorProto.FLOAT16}
    graph.initializer.append(numpy_helper.from_array(np.zeros(0, np.int64), "no shape"))
    for node in list(graph.node):
        for index, name in enumerate(node.output):
            if name in narrow:
                node.output[index] = f"{name} 0"
                for source, result in ((f"{name} 0", f"{name} 1"), (f"{name} 1", name)):
                    graph.node.append(helper.make_node("Expand", [source, "no shape"], [result]))
    return model
