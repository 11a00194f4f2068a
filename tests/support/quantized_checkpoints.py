"""Quantizes a tiny checkpoint as each library would store it, with none of Meshwright's code.

A writer takes a matrix `[N, K]`, and gives its tensors by suffix and the matrix that they hold.
"""

import json
import re
from functools import partial

import numpy as np
import torch
from ml_dtypes import float4_e2m1fn, float8_e4m3fn
from safetensors.torch import load_file, save_file

from .checkpoints import save

SIZES = {"hidden_size": 192, "intermediate_size": 384, "head_dim": 32, "num_hidden_layers": 1}
GROUP = 32


def words(fields, bits):
    """Each row as a stream of bits, lowest first, in 32-bit words."""
    stream = (fields.astype(np.int64)[..., None] >> np.arange(bits)) & 1
    stream = stream.reshape(len(fields), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32))).reshape(len(fields), -1, 32)
    return (stream << np.arange(32)).sum(-1).astype(np.uint32).view(np.int32)


def tiles(w, rows, block):
    """The largest magnitude of each tile, and what spreads such numbers over the matrix."""
    rows, block = rows or w.shape[0], block or w.shape[1]
    high = np.maximum.reduceat(np.abs(w), range(0, w.shape[0], rows), 0)
    high = np.maximum.reduceat(high, range(0, w.shape[1], block), 1)
    return high, lambda p: p.repeat(rows, 0).repeat(block, 1)[: w.shape[0], : w.shape[1]]


def integers(w, bits, block, symmetric, order=None, scale_type=np.float32, rows=1):
    """Unsigned codes, scales, zero points and the rounded matrix. Zero points cover their range."""
    order = np.arange(w.shape[1]) if order is None else order
    high, spread = tiles(w[:, order], rows, block)
    scales = (high / 2 ** (bits - 1)).astype(scale_type)
    drawn = np.random.default_rng(w.size).integers(0, 1 << bits, scales.shape)
    zeros = np.full(scales.shape, 1 << bits - 1) if symmetric else drawn
    scale, zero = (spread(p).astype(np.float32)[:, np.argsort(order)] for p in (scales, zeros))
    codes = np.clip(np.rint(w / scale) + zero, 0, (1 << bits) - 1)
    return codes, scales, zeros, (codes - zero) * scale


def shuffled(w, key):
    """Gate and up read one activation, so they share an order. Each expert has its own."""
    seed = re.sub(r"w[13]|gate|up", "", key).encode()
    return np.random.default_rng(list(seed)).permutation(w.shape[1])


def gptq(w, key, bits=4, block=GROUP, symmetric=False, reorder=None, version=1):
    order = reorder(w, key) if reorder else np.arange(w.shape[1])
    codes, scales, zeros, rounded = integers(w, bits, block, symmetric, order, np.float16)
    qzeros = words(zeros.T, bits)
    if version == 1 and bits == 3:
        qzeros = words((zeros.T - 1) % 8, bits)
    elif version == 1:
        qzeros -= words(np.ones((1, 32 // bits)), bits)
    groups = (np.argsort(order) // (block or w.shape[1])).astype(np.int32)
    tensors = {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T}
    return tensors | {"g_idx": groups}, rounded


def awq(w, key):
    codes, scales, zeros, rounded = integers(w, 4, GROUP, False, scale_type=np.float16)
    order = (np.arange(0, len(w), 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).reshape(-1)
    qweight, qzeros = (words(fields[order].T, 4) for fields in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, rounded


def packed(w, key, bits=4, block=GROUP, symmetric=True):
    codes, scales, zeros, rounded = integers(w, bits, block, symmetric)
    tensors = {"weight_packed": words(codes, bits), "weight_scale": scales}
    tensors |= {} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}
    return tensors | {"weight_shape": np.array(w.shape)}, rounded


def int8(w, key):
    codes, scales, _, rounded = integers(w, 8, None, True)
    return {"weight": (codes - 128).astype(np.int8), "weight_scale": scales}, rounded


def fp8(w, key, rows=None, block=None, name="weight_scale"):
    high, spread = tiles(w, rows, block)
    scales = high / 448
    codes = (w / spread(scales)).astype(float8_e4m3fn)
    tensors = {"weight": codes, name: scales if rows else scales.reshape(())}
    tensors |= {} if rows else {"input_scale": np.ones((), np.float32)}
    return tensors, codes.astype(np.float32) * spread(scales)


def _fp4(w, steps):
    codes = np.clip(w / steps, -6, 6).astype(float4_e2m1fn)
    bits = codes.view(np.uint8)
    return bits[:, ::2] | bits[:, 1::2] << 4, codes.astype(np.float32) * steps


def nvfp4(w, key, modelopt=False):
    high, spread = tiles(w, 1, 16)
    upper = np.array(high.max() / (6 * 448), np.float32)
    scales = (high / 6 / upper).astype(float8_e4m3fn)
    codes, rounded = _fp4(w, spread(scales.astype(np.float32) * upper))
    if modelopt:
        return {"weight": codes, "weight_scale": scales, "weight_scale_2": upper}, rounded
    tensors = {"weight_packed": codes, "weight_scale": scales}
    return tensors | {"weight_global_scale": (1 / upper).reshape(1)}, rounded


def mxfp4(w, key):
    high, spread = tiles(w, 1, 32)
    exponents = np.ceil(np.log2(high / 6))
    codes, rounded = _fp4(w, spread(np.exp2(exponents)))
    return {"weight_packed": codes, "weight_scale": (exponents + 127).astype(np.uint8)}, rounded


def gptq_config(**changes):
    return {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False} | changes


def compressed(form, bits, kind="int", **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": bits, "type": kind} | weights}
    config = {"quant_method": "compressed-tensors", "format": form, "ignore": ["lm_head"]}
    return config | {"config_groups": {"group_0": group}}


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}


IN_GROUPS = {"strategy": "group", "group_size": GROUP}
FORMATS = {
    "gptq": (gptq_config(), gptq),
    "gptq_v2": (gptq_config(checkpoint_format="gptq_v2"), partial(gptq, version=2)),
    "gptq_symmetric": (
        gptq_config(sym=True, group_size=64),
        partial(gptq, symmetric=True, block=64),
    ),
    "gptq_reordered": (gptq_config(desc_act=True), partial(gptq, reorder=shuffled)),
    "gptq_by_channel": (gptq_config(group_size=-1), partial(gptq, block=None)),
    "gptq2": (gptq_config(bits=2), partial(gptq, bits=2)),
    "gptq3": (gptq_config(bits=3), partial(gptq, bits=3)),
    "gptq8": (gptq_config(bits=8), partial(gptq, bits=8)),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}, awq),
    "packed": (compressed("pack-quantized", 4, **IN_GROUPS), packed),
    "packed_asymmetric": (
        compressed("pack-quantized", 4, symmetric=False, **IN_GROUPS),
        partial(packed, symmetric=False),
    ),
    "packed8": (
        compressed("pack-quantized", 8, strategy="channel"),
        partial(packed, bits=8, block=None),
    ),
    "int8": (compressed("int-quantized", 8, strategy="channel"), int8),
    "fp8": (compressed("float-quantized", 8, "float", strategy="channel"), partial(fp8, rows=1)),
    "nvfp4": (compressed("nvfp4-pack-quantized", 4, "float", group_size=16), nvfp4),
    "mxfp4": (compressed("mxfp4-pack-quantized", 4, "float", **IN_GROUPS), mxfp4),
    "block_fp8": (
        {"quant_method": "fp8", "weight_block_size": [64, 64]},
        partial(fp8, rows=64, block=64, name="weight_scale_inv"),
    ),
    "modelopt_fp8": (modelopt("FP8"), fp8),
    "modelopt_nvfp4": (modelopt("NVFP4"), partial(nvfp4, modelopt=True)),
    "expert_blocks": ({"quant_method": "mxfp4"}, None),
}


def _expert_blocks(key, stack):
    parts, rounded = zip(*(mxfp4(matrix.T, key) for matrix in stack), strict=True)
    codes, scales = (np.stack([part[name] for part in parts]) for name in parts[0])
    tensors = {f"{key}_blocks": codes.reshape(*scales.shape, 16), f"{key}_scales": scales}
    return tensors, np.stack(rounded).swapaxes(1, 2)


def _to_torch(array):
    if array.dtype == float8_e4m3fn:
        return torch.tensor(array.view(np.uint8)).view(torch.float8_e4m3fn).contiguous()
    return torch.tensor(array).contiguous()


def save_quantized(kind, form, folder, **changes):
    """Write a checkpoint in one of `FORMATS`, and return transformers' model of its weights."""
    config, write = FORMATS[form] if isinstance(form, str) else form
    model = save(kind, folder, **({} if kind == "gpt2" else SIZES) | changes)
    floats, stored = load_file(path := folder / "model.safetensors"), {}
    for key, tensor in floats.items():
        tensors, rounded = {key: tensor.numpy()}, tensor.numpy()
        if write is None and tensor.ndim == 3:
            tensors, rounded = _expert_blocks(key, rounded)
        elif write is not None and re.search(r"(proj\w*|\.w\d|c_attn|c_fc)\.weight", key):
            parts, rounded = write(rounded.T if kind == "gpt2" else rounded, key)
            tensors = {key.removesuffix("weight") + name: part for name, part in parts.items()}
            rounded = rounded.T if kind == "gpt2" else rounded
        stored |= {name: _to_torch(array) for name, array in tensors.items()}
        floats[key] = _to_torch(rounded.astype(np.float32))
    save_file(stored, path)
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    return type(model).from_pretrained(None, config=model.config, state_dict=floats).eval()
