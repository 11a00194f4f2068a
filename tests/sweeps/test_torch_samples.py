"""torch's own OpInfo samples give eager torch's results, or are refused with a reason."""

from collections import defaultdict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from meshwright.api import MeshwrightError, load
from meshwright.frontend.fx.eager import to_numpy
from meshwright.runtime.session import MissingKernel
from support import run
from support.torch_calls import calls_made_by, calls_of, copied, graph_module, op_infos, tensors_in
from torch.utils import _pytree as pytree

DTYPES = ("float32", "float64", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool")
TOLERANCES = {"float64": 1e-6, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
"""Relative to an element, plus as much of the typical one. ONNX's attributes are all f32."""
UNSTABLE = {"aten.topk.default": 2, "aten.sort.default": 1, "aten.argsort.default": 1}
"""The ops that may put equal elements in any order, with the place of their axis."""
TOGETHER = 40
"""How many calls share a model, which is much quicker than a model for each."""


def picked(call, indices):
    [axis, *_] = [*call.args[UNSTABLE[str(call.op)] :], -1]
    return to_numpy(call.args[0].gather(axis, torch.tensor(indices)))


def in_f64(call):
    def wide(x):
        if isinstance(x, torch.dtype):
            return torch.float64 if x.is_floating_point else x
        return x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x

    args, kwargs = pytree.tree_map(wide, copied((call.args, call.kwargs)))
    return [to_numpy(y.double()) for y in tensors_in(call.op(*args, **kwargs))]


def may_drop_nan(call):
    """The one difference that the manual lists: passes know an extreme as a single op."""
    is_extreme = call.op.overloadpacket.__name__ in ("amax", "amin", "max", "min")
    return is_extreme and len(call.inputs) == 1 and call.inputs[0].isnan().any()


def assert_same(call, found):
    expected = [to_numpy(y) for y in pytree.tree_leaves(call.results) if y is not None]
    floats = [str(x.dtype)[6:] for x in call.inputs if x.is_floating_point()]
    if str(call.op) in UNSTABLE:
        found[-1], expected[-1] = picked(call, found[-1]), picked(call, expected[-1])
    for index, (got, want) in enumerate(zip(found, expected, strict=True)):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if "empty" in str(call.op) or "bernoulli" in str(call.op):
            continue
        if want.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want)
            continue
        tolerance = max(TOLERANCES[name] for name in (want.dtype.name, *floats))
        got, want = got.astype(np.float64), want.astype(np.float64)
        finite = np.abs(want[np.isfinite(want)])
        typical = max(np.median(finite), 1) if finite.size else 1
        allowed = {"rtol": tolerance, "atol": tolerance * typical}
        if not np.allclose(got, want, **allowed, equal_nan=True):
            # Where terms cancel, torch is itself off. Then its result in f64 is the judge.
            exact = in_f64(call)[index]
            is_closer = np.abs(got - exact) <= np.abs(want - exact)
            is_right = is_closer | np.isclose(got, exact, **allowed)
            np.testing.assert_allclose(got[~is_right], want[~is_right], **allowed)


def results_of(calls, folder):
    """Each call's results from the written model, or None if it is refused."""
    module = graph_module(calls)
    try:
        path = load(module).save(folder / "m.onnx")
    except MeshwrightError:
        return None
    inputs = module.graph.find_nodes(op="placeholder")
    outputs = run(path, {node.name: to_numpy(node.meta["val"]) for node in inputs})
    found = iter(outputs.values())
    return [[next(found) for y in pytree.tree_leaves(c.results) if y is not None] for c in calls]


def compare(calls, sweep, folder):
    if len(calls) > 1:
        try:
            results = results_of(calls, folder)
        except Exception:  # The halves show whose fault it is.
            results = None
        if results is None:
            compare(calls[: len(calls) // 2], sweep, folder)
            compare(calls[len(calls) // 2 :], sweep, folder)
            return
    for index, call in enumerate(calls):
        if may_drop_nan(call):
            sweep.count("extremes of NaN, not compared")
            continue
        with sweep.trying(str(call)):
            try:
                results = results if len(calls) > 1 else results_of(calls, folder)
            except MissingKernel:
                sweep.count("without a kernel in onnxruntime")
                continue
            if results is not None:
                assert_same(call, results[index])
            sweep.count("refused" if results is None else "right")


def distinct_calls(infos, dtype):
    by_op = defaultdict(dict)
    for info in infos:
        for call in calls_of(info, dtype):
            by_op[call.op].setdefault(str(call), call)
    return [list(calls.values()) for calls in by_op.values()]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_sample(dtype, sweep, tmp_path):
    start = DTYPES.index(dtype) * 7  # Each type's sample has other ops.
    infos = sweep.sample([*op_infos()[start:], *op_infos()[:start]], 6)
    for calls in distinct_calls(infos, getattr(torch, dtype)):
        calls = sweep.sample(calls, 8)
        for first in range(0, len(calls), TOGETHER):
            compare(calls[first : first + TOGETHER], sweep, tmp_path)
    assert sweep.counts["right"] > sweep.counts["refused"]


def hard_cases():
    edges = torch.tensor([0.0, -0.0, 2, -3, torch.inf, -torch.inf, torch.nan])
    x, n = torch.linspace(-2, 3, 32).view(1, 2, 4, 4), torch.arange(-4, 5)
    twice = torch.tensor([1, 1])
    edges.sign(), edges.atan2(edges[:, None]), edges.argmax(), edges.argmin()
    edges.norm(torch.inf), edges.isclose(edges, equal_nan=True)
    x[:0].mean(), x[:0].var(0, unbiased=False), torch.tensor(2.0).nonzero()
    F.pad(x, (-4, 5, 0, 0), "replicate"), F.pad(x, (-2, 3, 1, -1), "reflect")
    F.pad(x[:0], (1, 2, 0, 0), "circular")
    F.conv_transpose2d(x, x.view(2, 1, 4, 4), edges[2:3], (3, 1), (1, 2), (3, 3), 1, 4)
    torch.einsum("...ik,...j->ij", x, edges[:4]), torch.einsum("...i,...i->...", x, x[0])
    torch.arange(2.1, -2.9, -1.0, dtype=torch.int64), torch.linspace(4.3, -3, 50, dtype=torch.int64)
    n.byte().eq(-1), edges[:0].bfloat16().sort()
    (n * 31).char() // 100
    F.grid_sample(x, (n[1:] / 2).view(1, 2, 2, 2), "nearest", "reflection", False)
    n.addmv(n.expand(9, 9), n, beta=2.5, alpha=0.6)
    n.pow(n[:, None] * 9), n.pow(0), (n * 7).pow(13), 2 ** (n * 20)
    x.half().index_add(1, twice, x.half()), (n > 0).scatter_reduce(0, twice, n > -4, "amax")


def test_the_hard_cases_that_a_sample_may_miss(sweep, tmp_path):
    compare(calls_made_by(hard_cases), sweep, tmp_path)
    assert sweep.counts.keys() <= {"right", "wrong"}
