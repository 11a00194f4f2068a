"""Compiles IR text or a model file, runs what was written, and compares numbers.

compiled = compile_model(text_or_path, tmp_path, "tp-shard", ranks=2)
compiled.check(B=2, S=5)               # the same results as the source, on seeded feeds
compiled.check(export("llama").feeds())
compiled.count("DistCollective")
"""

import json
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from meshwright.api import Model, Report, Runner, load, parse


def run(path, feeds):
    """The whole outputs of a model or a plan, by name."""
    with Runner(path, threads=1, optimize=False, use_mpi=False) as runner:
        return runner.run(feeds)


def random_feeds(path, seed=0, **sizes):
    """Feeds for a model file. Symbols not in `sizes` are 2, 3, 4...; integers are 0 or 1."""
    generator, feeds = np.random.default_rng(seed), {}
    graph = onnx.load(path, load_external_data=False).graph
    stored = {tensor.name for tensor in graph.initializer}
    for value in (value for value in graph.input if value.name not in stored):
        kind = value.type.tensor_type
        shape = [
            d.dim_value
            if d.HasField("dim_value")
            else sizes.setdefault(d.dim_param, len(sizes) + 2)
            for d in kind.shape.dim
        ]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        exact = dtype.kind in "biu"
        values = generator.integers(0, 2, shape) if exact else generator.standard_normal(shape)
        feeds[value.name] = np.asarray(values).astype(dtype)
    return feeds


def assert_close(found, expected, tolerance=1e-5):
    """Equal names, types and shapes, and errors within `tolerance` of each largest value."""
    assert list(found) == list(expected)
    for name, want in expected.items():
        got = found[name]
        assert (got.dtype, got.shape) == (want.dtype, want.shape), name
        if want.dtype.kind in "biuO":
            np.testing.assert_array_equal(got, want, err_msg=name)
            continue
        got, want = got.astype(np.float64), want.astype(np.float64)
        assert not want.size or not np.isnan(want).all(), f"{name} is all NaN"
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale, err_msg=name)


@dataclass
class Compiled:
    model: Model
    """The IR after the passes."""
    report: Report
    path: Path
    """The plan, or the model where there is no plan."""
    source: object
    """The IR text or the path that was compiled."""

    @cached_property
    def plan(self):
        alone = {"ranks": [self.path.name], "split": {}}
        return json.loads(self.path.read_text()) if self.path.suffix == ".json" else alone

    @cached_property
    def files(self):
        return [self.path.with_name(name) for name in self.plan["ranks"]]

    @cached_property
    def ranks(self):
        """Each rank's ModelProto, with its weights."""
        return [onnx.load(path) for path in self.files]

    @cached_property
    def reference(self):
        """What to run for the source: the file itself if it is ONNX, else it without passes."""
        if not isinstance(self.source, str) and self.source.suffix == ".onnx":
            return self.source
        return _read(self.source).save(self.path.parent / "reference" / "m.onnx")

    def count(self, op_type, rank=0):
        return sum(node.op_type == op_type for node in self.ranks[rank].graph.node)

    def run(self, feeds):
        return run(self.path, feeds)

    def check(self, feeds=None, *, tolerance=1e-5, **sizes):
        """Assert that the written files give the source's results, and return those."""
        if feeds is None:
            whole = self.reference if self.reference.suffix == ".onnx" else self.files[0]
            feeds = random_feeds(whole, **sizes)
        found = self.run(feeds)
        assert_close(found, run(self.reference, feeds), tolerance)
        return found


def _read(source):
    return parse(source) if isinstance(source, str) else load(source)


def compile_model(source, folder, pipeline="", *, ranks=None, target="onnx"):
    """Compile IR text, a Path, an `Export` or a ModelProto into a new folder below `folder`.

    Every written model must pass ONNX's full check.
    """
    folder = Path(tempfile.mkdtemp(dir=folder))
    if isinstance(source, onnx.ModelProto):
        onnx.save(source, folder / "source.onnx")
        source = folder / "source.onnx"
    source = getattr(source, "path", source)
    model = _read(source)
    report = model.run(pipeline, ranks=ranks)
    compiled = Compiled(model, report, model.save(folder / "m.onnx", target=target), source)
    for path in set(compiled.files):
        onnx.checker.check_model(path, full_check=True)
    return compiled
