"""Attention written in ONNX's text form, and what the fusion tests ask of a compiled model."""

import numpy as np

from support.compiling import random_feeds
from support.onnx_models import onnx_model

QKV = "float[B,4,S,8] q, float[B,4,T,8] k, float[B,4,T,8] v"
KT = "kt = Transpose<perm=[0,1,3,2]>(k)"
QK = f"{KT} s = MatMul(q, kt)"
PV = "p = Softmax<axis=-1>(l) y = MatMul(p, v)"
GUARDED_PV = "p = Softmax<axis=-1>(l) n = IsNaN(p) w = Where(n, zero, p) y = MatMul(w, v)"
LOWEST = float(np.finfo(np.float32).min)
NUMBERS = {"zero": 0.0, "half": 0.5, "two": 2.0, "three": 3.0, "ninf": -np.inf}


def model(inputs, nodes, outputs="float[?,?,?,?] y", *, dtype=np.float32, opset=23, **constants):
    """Floats become scalars of `dtype` and lists int64 vectors. `float` stands for `dtype`."""
    known = {**NUMBERS, "lowest": float(np.finfo(dtype).min), **constants}
    arrays = {
        name: np.asarray(value, {float: dtype, list: np.int64, int: np.int64}.get(type(value)))
        for name, value in known.items()
    }
    name = {"float16": "float16[", "float32": "float[", "float64": "double["}[np.dtype(dtype).name]
    text = f"({inputs}) => ({outputs}) {{ {nodes} }}".replace("float[", name)
    return onnx_model(text.replace("single[", "float["), opset, **arrays)


def feeds_for(compiled, **sizes):
    return random_feeds(compiled.reference, **{"B": 2, "S": 3, "T": 5, **sizes})


def ops(compiled, kind):
    return [op for op in compiled.model.module.walk() if getattr(op, "kind", None) == kind]


def attention(compiled):
    """The one Attention op, which must be all that is left of the softmax."""
    assert not ops(compiled, "Softmax"), compiled.report
    [op] = ops(compiled, "Attention")
    return op


def kv_heads(op):
    return op.operands[1].type.shape[1]
