"""Imports torch functions and modules, and compares what is written with eager torch."""

import copy
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
from meshwright.api import load
from meshwright.frontend.fx.eager import to_numpy
from torch.utils import _pytree as pytree

from .compiling import assert_close, run


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def randn(*shape, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(dtype)


def saved(module, inputs, folder, dynamic_shapes=None):
    """The path of the module's exported program."""
    path = Path(tempfile.mkdtemp(dir=folder), "model.pt2")
    torch.export.save(torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes), path)
    return path


def outputs_of(model, inputs, folder):
    """Write a `Model`, check the files and run them on tensors given in order."""
    path = model.save(Path(tempfile.mkdtemp(dir=folder), "m.onnx"))
    first = min(path.parent.glob("*.onnx"))
    onnx.checker.check_model(first, full_check=True)
    names = [value.name for value in onnx.load(first, load_external_data=False).graph.input]
    return run(path, dict(zip(names, map(to_numpy, inputs), strict=True)))


def assert_matches(model, function, inputs, folder, tolerance=1e-5):
    """The written model's first outputs are what `function` returns. Gives all outputs."""
    found = outputs_of(model, inputs, folder)
    results = pytree.tree_leaves(function(*copy.deepcopy(tuple(inputs))))
    expected = [to_numpy(result) for result in results if result is not None]
    named = {f"output_{index}": np.asarray(value) for index, value in enumerate(expected)}
    assert_close({name: found[name] for name in named}, named, tolerance)
    return found


def check(function, *inputs, folder, tolerance=1e-5):
    """Export a function or module, and compare it with itself. Gives the `Model`."""
    module = function if isinstance(function, torch.nn.Module) else Function(function)
    model = load(module, inputs)
    assert_matches(model, copy.deepcopy(module), inputs, folder, tolerance)
    return model
