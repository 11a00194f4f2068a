"""The ATen calls that torch's own OpInfo samples make, and programs of such calls."""

import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from meshwright.frontend.fx.registry import find_converter
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

MOST_ELEMENTS = 20_000


@cache
def op_infos():
    """Importing them takes seconds, and would freeze torch's flags and reseed it."""
    with torch.random.fork_rng(), torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return [info for info in op_db if not info.name.startswith("jiterator")]  # Those need a GPU.


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, list | tuple | dict):
            found += tensors_in(*(value.values() if isinstance(value, dict) else value))
        elif isinstance(value, torch.Tensor):
            found.append(value)
    return found


def copied(values):
    """Copies that keep their strides, on which some ops depend."""

    def copy(x):
        storage = x.untyped_storage().clone()
        return torch.empty(0, dtype=x.dtype).set_(storage, x.storage_offset(), x.shape, x.stride())

    return pytree.tree_map_only(torch.Tensor, copy, values)


def _is_plain(x):
    is_dense = x.layout == torch.strided and not x.is_nested and type(x) is torch.Tensor
    return is_dense and not x.is_complex() and not x.is_meta and x.numel() <= MOST_ELEMENTS


def _described(x):
    """The type, and the kinds of edge value that it holds."""
    sizes = np.abs(x.detach().double().numpy())
    marks = {
        " 0": sizes == 0,
        " nan": sizes != sizes,
        " inf": sizes == np.inf,
        " large": sizes > 1e3,
    }
    held = "".join(mark for mark, found in marks.items() if found.any())
    return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}{held}"


@dataclass
class AtenCall:
    op: torch._ops.OpOverload
    args: tuple
    kwargs: dict
    results: object

    def __str__(self):
        args, kwargs = pytree.tree_map_only(torch.Tensor, _described, (self.args, self.kwargs))
        listed = [*map(str, args), *(f"{key}={value}" for key, value in kwargs.items())]
        return f"{self.op}({', '.join(listed)})"

    @property
    def inputs(self):
        return tensors_in(self.args, self.kwargs)


def graph_module(calls):
    """One program that takes the inputs of all the calls, and gives all their results."""
    graph, results = torch.fx.Graph(), []

    def placeholder(x):
        node = graph.placeholder(f"x{len(graph.nodes)}")
        node.meta["val"] = x
        return node

    for call in calls:
        args, kwargs = pytree.tree_map_only(torch.Tensor, placeholder, (call.args, call.kwargs))
        results.append(graph.call_function(call.op, tuple(args), kwargs))
        results[-1].meta["val"] = call.results
    graph.output(results)
    return torch.fx.GraphModule(torch.nn.Module(), graph)


class _Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not find_converter(str(op)):
            parts = NotImplemented
            if torch.is_inference_mode_enabled():
                with self:
                    parts = op.decompose(*args, **kwargs)
            return op(*args, **kwargs) if parts is NotImplemented else parts
        # A model's input has no memory round it for `as_strided` to read.
        reads_beyond = "as_strided" in str(op) and args[0].storage_offset()
        if reads_beyond or not all(map(_is_plain, tensors_in(args, kwargs))):
            return op(*args, **kwargs)
        if "scaled_dot_product" in str(op) and args[0].element_size() == 2:
            # onnxruntime keeps the scores in 16 bits, and the samples' own would reach 100.
            args = (args[0] / 16, *args[1:])
        before, results = copied((args, kwargs)), op(*args, **kwargs)
        if all(map(_is_plain, tensors_in(results))):
            self.calls.append(AtenCall(op, *before, copied(results)))
        return results


def calls_made_by(function):
    with torch.inference_mode(), _Calls() as recorder, warnings.catch_warnings(action="ignore"):
        function()
    return recorder.calls


def _samples(info, dtype, requires_grad):
    """Elementwise ops have a second set, with infinities, NaNs and numbers of other types."""
    torch.manual_seed(0)
    is_elementwise = "Ufunc" in type(info).__name__ and find_converter(f"aten.{info.aten_name}")
    make = info.reference_inputs_func if is_elementwise and not requires_grad else None
    for sample in (make or info.sample_inputs_func)(info, "cpu", dtype, requires_grad):
        if all(map(_is_plain, tensors_in(sample.input, sample.args))):
            yield sample


def calls_of(info, dtype):
    """The calls with a converter that the samples make.

    In inference mode an op arrives whole, as `torch.export` keeps it. With autograd it arrives as
    the ops that it is made of, and its backward ops follow, as in a training step.
    """
    recorder = _Calls()
    trains = dtype is torch.float32 and info.supports_autograd
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng():
        for sample in _samples(info, dtype, False) if info.supports_dtype(dtype, "cpu") else ():
            # torch itself rejects a few of the samples that mix types.
            with suppress(RuntimeError, TypeError), torch.inference_mode(), recorder:
                info(sample.input, *sample.args, **sample.kwargs)
        for sample in _samples(info, dtype, True) if trains and dtype in info.dtypes else ():
            leaves = [
                x for x in tensors_in(sample.input, sample.args, sample.kwargs) if x.requires_grad
            ]
            with recorder:
                results = tensors_in(info(sample.input, *sample.args, **sample.kwargs))
            if results := [y for y in results if y.requires_grad and _is_plain(y)]:
                upstream = [torch.randn_like(y) for y in results]
                with suppress(RuntimeError), recorder:
                    torch.autograd.grad(results, leaves, upstream, allow_unused=True)
    return recorder.calls
