"""Tiny transformers with random weights, exported by torch.onnx and cached in build/exports.

    llama = export("llama", cache=True)     # llama.path, llama.feeds(batch=1, length=3, past=0)
    export("gpt2", exporter="legacy"); export("llama", attention="eager", attention_bias=True)

An export takes many seconds, so prefer one that another test already asks for.
"""

import fcntl
import hashlib
import json
import shutil
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx

CACHE = Path(__file__).parents[2] / "build" / "exports"
VOCABULARY = 96


@dataclass(frozen=True)
class Export:
    path: Path
    """The .onnx file. Other tests read it too: do not write to its folder."""

    def feeds(self, batch=2, length=5, past=3, seed=0):
        """Valid feeds, with the last row padded on the right if there are several."""
        generator, feeds = np.random.default_rng(seed), {}
        inputs = onnx.load(self.path, load_external_data=False).graph.input
        past = past if any(value.name.startswith("past") for value in inputs) else 0
        for value in inputs:
            kind = value.type.tensor_type
            if value.name == "input_ids":
                array = generator.integers(0, VOCABULARY, (batch, length))
            elif value.name == "attention_mask":
                array = np.ones((batch, past + length))
                array[-1, -1] = batch == 1 or length == 1
            else:
                heads, size = (kind.shape.dim[axis].dim_value for axis in (1, 3))
                array = generator.standard_normal((batch, heads, past, size))
            feeds[value.name] = array.astype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
        return feeds


def export(family, *, cache=False, attention="sdpa", opset=18, exporter="dynamo", **config):
    """`family` is a transformers model type, and `config` overrides fields of its configuration.

    By default there are 2 layers, a width of 64, 8 heads (4 for keys where the family can group
    them) and an MLP of 128. With `cache`, pasts are inputs and presents are outputs.
    """
    settings = {"cache": cache, "attention": attention, "opset": opset, "exporter": exporter}
    recipe = Path(__file__).with_name("torch_export.py").read_text()
    versions = [version(name) for name in ("torch", "transformers", "onnx", "onnxscript")]
    key = json.dumps([settings, config, recipe, versions], sort_keys=True)
    folder = CACHE / f"{family}-{hashlib.sha256(key.encode()).hexdigest()[:12]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            from .torch_export import write_export

            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            write_export(partial / "model.onnx", family, VOCABULARY, config, **settings)
            partial.rename(folder)
    return Export(folder / "model.onnx")
