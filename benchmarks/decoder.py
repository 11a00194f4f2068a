"""Writes a Llama-shaped fp16 decoder with a KV cache, of any size, in constant memory.

    python benchmarks/decoder.py m.onnx --shape 8b
    python benchmarks/decoder.py m.onnx --shape 405b --no-weights
    python benchmarks/decoder.py m.onnx --shape tiny --layers 320 --plugin

Attention is in standard ops, or with --plugin one AttentionPlugin node, which Polygraphy needs.
"""

import argparse
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx


class Shape(NamedTuple):
    layers: int
    width: int
    mlp: int
    heads: int
    kv_heads: int
    vocabulary: int


SHAPES = {
    "tiny": Shape(8, 64, 128, 8, 4, 256),
    "1b": Shape(24, 2048, 5632, 32, 8, 4096),
    "8b": Shape(32, 4096, 14336, 32, 8, 128256),
    "70b": Shape(80, 8192, 28672, 64, 8, 128256),
    "405b": Shape(126, 16384, 53248, 128, 8, 128256),
}

# The templates are in ONNX's text syntax. `@` stands for a prefix that makes names unique.
CONSTANTS = """
    epsilon = Constant <value = float {{1e-5}}> ()
    last = Constant <value_ints = [-1]> ()
    third = Constant <value_ints = [2]> ()
    join_heads = Constant <value_ints = [0, 0, -1]> ()
    cut_heads = Constant <value_ints = [0, 0, -1, {size}]> ()
    repeats = Constant <value_ints = [1, 1, {group}, 1, 1]> ()
    join_groups = Constant <value_ints = [0, {heads}, -1, {size}]> ()
    wide_scale = Constant <value = float {{{scale}}}> ()
    scale = Cast <to = 10> (wide_scale)
    x0 = Gather (embedding, tokens)
"""
NORM = """
    @wide = Cast <to = 1> ({x})
    @square = Mul (@wide, @wide)
    @mean = ReduceMean (@square, last)
    @padded = Add (@mean, epsilon)
    @root = Sqrt (@padded)
    @unit = Div (@wide, @root)
    @narrow = Cast <to = 10> (@unit)
    @y = Mul (@narrow, @gain)
"""
PROJECTIONS = """
    @q = MatMul (@norm1_y, @wq)
    @k = MatMul (@norm1_y, @wk)
    @v = MatMul (@norm1_y, @wv)
"""
PLUGIN = """
    @context, @present = trt.AttentionPlugin <
        num_q_heads = {heads}, num_kv_heads = {kv_heads}, head_size = {size}
    > (@q, @k, @v, @past, lengths, rope, starts)
"""
HEADS = """
    @_cut = Reshape (@, cut_heads)
    @_heads = Transpose <perm = [0, 2, 1, 3]> (@_cut)
"""
ROTARY = """
    @_low, @_high = Split <axis = -1, num_outputs = 2> (@_heads)
    @_minus = Neg (@_high)
    @_turned = Concat <axis = -1> (@_minus, @_low)
    @_cos = Mul (@_heads, cos)
    @_sin = Mul (@_turned, sin)
    @_rotated = Add (@_cos, @_sin)
"""
CACHE = """
    @_present = Concat <axis = 2> (@_past, @_{new})
    @_lifted = Unsqueeze (@_present, third)
    @_repeated = Expand (@_lifted, repeats)
    @_all = Reshape (@_repeated, join_groups)
"""
ATTENTION = """
    @keys = Transpose <perm = [0, 1, 3, 2]> (@k_all)
    @scores = MatMul (@q_rotated, @keys)
    @scaled = Mul (@scores, scale)
    @masked = Add (@scaled, mask)
    @shares = Softmax <axis = -1> (@masked)
    @mixed = MatMul (@shares, @v_all)
    @context = Transpose <perm = [0, 2, 1, 3]> (@mixed)
"""
OUTPUT = """
    @joined = Reshape (@context, join_heads)
    @attended = MatMul (@joined, @wo)
    @residual = Add ({x}, @attended)
"""
MLP = """
    @gate = MatMul (@norm2_y, @wgate)
    @up = MatMul (@norm2_y, @wup)
    @sigmoid = Sigmoid (@gate)
    @silu = Mul (@gate, @sigmoid)
    @gated = Mul (@silu, @up)
    @down = MatMul (@gated, @wdown)
    {y} = Add (@residual, @down)
"""


def describe(shape: Shape, plugin: bool) -> tuple[str, dict[str, tuple[int, ...]]]:
    """The model as text, and the shapes of its weights."""
    width, size, kv = shape.width, shape.width // shape.heads, shape.kv_heads
    sizes = shape._asdict() | {"size": size, "group": shape.heads // kv, "scale": size**-0.5}
    inputs, outputs = ["int64[B, S] tokens"], [f"float16[B, S, {shape.vocabulary}] logits"]
    if plugin:
        inputs += ["int32[B] lengths", f"float[B, N, {size}] rope", "int32[B] starts"]
    else:
        inputs += [f"float16[B, 1, S, {size}] {name}" for name in ("cos", "sin")]
        inputs += ["float16[B, 1, S, T] mask"]
    body: list[str] = []
    weights: dict[str, tuple[int, ...]] = {"embedding": (shape.vocabulary, width)}

    def add(template: str, prefix: str = "", **names: str) -> None:
        body.append(template.format(**sizes, **names).replace("@", prefix))

    def add_norm(prefix: str, x: str) -> None:
        add(NORM, prefix, x=x)
        weights[f"{prefix}gain"] = (width,)

    def add_cache(past: str, present: str, leading: str) -> None:
        inputs.append(f"float16[{leading}, P, {size}] {past}")
        outputs.append(f"float16[{leading}, T, {size}] {present}")

    add(CONSTANTS)
    for layer in range(shape.layers):
        at = f"l{layer}_"
        add_norm(f"{at}norm1_", f"x{layer}")
        add(PROJECTIONS, at)
        if plugin:
            add(PLUGIN, at)
            add_cache(f"{at}past", f"{at}present", f"B, 2, {kv}")
        else:
            add(HEADS + ROTARY, f"{at}q")
            add(HEADS + ROTARY + CACHE, f"{at}k", new="rotated")
            add(HEADS + CACHE, f"{at}v", new="heads")
            add(ATTENTION, at)
            for part in "kv":
                add_cache(f"{at}{part}_past", f"{at}{part}_present", f"B, {kv}")
        add(OUTPUT, at, x=f"x{layer}")
        add_norm(f"{at}norm2_", f"{at}residual")
        add(MLP, at, y=f"x{layer + 1}")
        columns = {"q": width, "k": kv * size, "v": kv * size, "o": width}
        columns |= {"gate": shape.mlp, "up": shape.mlp}
        weights |= {f"{at}w{name}": (width, count) for name, count in columns.items()}
        weights[f"{at}wdown"] = (shape.mlp, width)
    add_norm("final_", f"x{shape.layers}")
    add("logits = MatMul (final_y, head)")
    weights["head"] = (width, shape.vocabulary)
    opsets = '"" : 21' + ', "trt" : 1' * plugin
    signature = f"decoder ({', '.join(inputs)}) => ({', '.join(outputs)})"
    return f"<ir_version: 10, opset_import: [{opsets}]> {signature} {{{''.join(body)}}}", weights


def write(
    path: Path, shape: Shape, *, plugin: bool, with_weights: bool, float32: bool = False
) -> None:
    text, weights = describe(shape, plugin)
    dtype = np.dtype("<f4" if float32 else "<f2")
    if float32:
        text = text.replace("float16[", "float[").replace("<to = 10>", "<to = 1>")
    model, location, end = onnx.parser.parse_model(text), f"{path.name}.data", 0
    for node in model.graph.node:
        node.name = f"{node.output[0]}/{node.op_type}"
    for name, dims in weights.items():
        tensor = model.graph.initializer.add(name=name, dims=dims)
        tensor.data_type = tensor.FLOAT if float32 else tensor.FLOAT16
        tensor.data_location = tensor.EXTERNAL
        length = dtype.itemsize * math.prod(dims)
        for key, value in {"location": location, "offset": end, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
        end += length
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    if with_weights:
        # A prime number of values, repeated, is quick to write and gives no two weights alike.
        noise = np.random.default_rng(0).normal(0, shape.width**-0.5, 1_000_003)
        block = noise.astype(dtype).tobytes()
        with path.with_name(location).open("wb") as file:
            for start in range(0, end, len(block)):
                file.write(block[: end - start])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("path", type=Path)
    parser.add_argument("--shape", choices=SHAPES, required=True)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--plugin", action="store_true")
    parser.add_argument("--no-weights", action="store_true")
    parser.add_argument("--float32", action="store_true")
    flags = parser.parse_args()
    chosen = SHAPES[flags.shape]._replace(layers=flags.layers or SHAPES[flags.shape].layers)
    write(
        flags.path,
        chosen,
        plugin=flags.plugin,
        with_weights=not flags.no_weights,
        float32=flags.float32,
    )
