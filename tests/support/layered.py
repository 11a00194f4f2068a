"""Stacks of layers as IR text, for inference and for training, with a numpy trainer to match."""

import itertools

import numpy as np
from meshwright.base.dtypes import DType
from meshwright.base.weights import Random

RATE, MOMENTUM = 0.05, 0.9


def chain(widths, skips=()):
    """MatMul and Tanh layers. Each skip (i, j) adds layer i's result to that of layer j."""
    lines = [f"onnx.graph @chain(%h0: f32[B, {widths[0]}]) {{"]
    for i, (rows, columns) in enumerate(itertools.pairwise(widths), 1):
        kind, value = f"f32[B, {columns}]", f"%m{i}"
        lines.append(f"%w{i} = onnx.Constant random({i}) : f32[{rows}, {columns}]")
        lines.append(f"{value} = onnx.MatMul %h{i - 1}, %w{i} : {kind}")
        for source in sorted({a for a, b in skips if b == i and widths[a] == columns}):
            lines.append(f"%s{i}.{source} = onnx.Add {value}, %h{source} : {kind}")
            value = f"%s{i}.{source}"
        lines.append(f"%h{i} = onnx.Tanh {value} : {kind}")
    return "\n".join([*lines, f'onnx.return %h{len(widths) - 1} as "y"', "}"])


def training_step(widths, *, replicas=1, accumulation=1, batch=8):
    """SGD with momentum on the squared error. Each replica takes its rows of the batch."""
    rows, last = batch // replicas, len(widths) - 1
    shapes = [f"[{a}, {b}]" for a, b in itertools.pairwise(widths)]
    acts = [f"f32[{rows}, {width}]" for width in widths]
    lines = [
        f"onnx.graph @step(%x: f32[{batch}, {widths[0]}], %t: f32[{batch}, {widths[-1]}])",
        f"attributes {{mesh = {{dp = {replicas}}}, accumulation = {accumulation}}} {{",
        *(f"%{k} = onnx.Constant {v} : f32[]" for k, v in _SCALARS.items()),
    ]
    for i, shape in enumerate(shapes):
        lines.append(f"%w{i} = memory.variable {{value = random(f32, {shape}, {i})}} : f32{shape}")
        lines.append(f'%v{i} = memory.variable {{role = "optimizer"}} : f32{shape}')
        if accumulation > 1:
            lines.append(f'%sum{i} = memory.variable {{role = "accumulator"}} : f32{shape}')
    lines.append(f'%h0 = collective.slice %x {{over = "dp", axis = 0}} : {acts[0]}')
    for i in range(last):
        lines.append(f"%m{i} = onnx.MatMul %h{i}, %w{i} : {acts[i + 1]}")
        lines.append(f"%h{i + 1} = onnx.Tanh %m{i} : {acts[i + 1]}")
    lines += [
        f'%mine = collective.slice %t {{over = "dp", axis = 0}} : {acts[-1]}',
        f"%dh{last} = onnx.Sub %h{last}, %mine : {acts[-1]}",
        f"%part = onnx.ReduceSumSquare %dh{last} {{keepdims = 0}} : f32[]",
        '%loss = collective.all_reduce %part {over = "dp"} : f32[]',
        "memory.loss %loss",
    ]
    for i in reversed(range(last)):
        out, kind = acts[i + 1], f"f32{shapes[i]}"
        lines += [
            f"%sq{i} = onnx.Mul %h{i + 1}, %h{i + 1} : {out}",
            f"%slope{i} = onnx.Sub %one, %sq{i} : {out}",
            f"%dm{i} = onnx.Mul %dh{i + 1}, %slope{i} : {out}",
            f"%dw{i} = onnx.Gemm %h{i}, %dm{i} {{transA = 1}} : {kind}",
            f"%wt{i} = onnx.Transpose %w{i} {{perm = [1, 0]}} : f32[{widths[i + 1]}, {widths[i]}]",
            f"%dh{i} = onnx.MatMul %dm{i}, %wt{i} : {acts[i]}",
        ]
        if accumulation > 1:
            lines.append(f"%more{i} = onnx.Add %sum{i}, %dw{i} : {kind}")
            lines.append(f"%g{i} = memory.update %sum{i}, %more{i} : {kind}")
    if accumulation > 1:
        lines.append('memory.context {name = "accumulate"}')
    for i, kind in enumerate(f"f32{shape}" for shape in shapes):
        gradient = f"%g{i}" if accumulation > 1 else f"%dw{i}"
        lines += [
            f'%total{i} = collective.all_reduce {gradient} {{over = "dp"}} : {kind}',
            f"%slow{i} = onnx.Mul %v{i}, %momentum : {kind}",
            f"%fast{i} = onnx.Add %slow{i}, %total{i} : {kind}",
            f"%v{i}.new = memory.update %v{i}, %fast{i} : {kind}",
            f"%change{i} = onnx.Mul %v{i}.new, %rate : {kind}",
            f"%moved{i} = onnx.Sub %w{i}, %change{i} : {kind}",
            f"%w{i}.new = memory.update %w{i}, %moved{i} : {kind}",
        ]
        if accumulation > 1:
            lines.append(f"%cleared{i} = onnx.Mul %g{i}, %zero : {kind}")
            lines.append(f"%sum{i}.new = memory.update %g{i}, %cleared{i} : {kind}")
    return "\n".join([*lines, "onnx.return %loss", "}"])


_SCALARS = {"zero": 0.0, "one": 1.0, "rate": RATE, "momentum": MOMENTUM}


def train_with_numpy(widths, batches, accumulation=1):
    """The loss of each micro-batch, and the final weights."""
    shapes = list(itertools.pairwise(widths))
    weights = [Random(DType.F32, shape, i).array() for i, shape in enumerate(shapes)]
    velocities, sums = ([np.zeros(shape, np.float32) for shape in shapes] for _ in range(2))
    losses = []
    for count, batch in enumerate(batches, 1):
        results = [batch["x"]]
        for weight in weights:
            results.append(np.tanh(results[-1] @ weight))
        error = results[-1] - batch["t"]
        losses.append((error**2).sum())
        for i in reversed(range(len(weights))):
            error = error * (1 - results[i + 1] ** 2)
            sums[i] += results[i].T @ error
            error = error @ weights[i].T
        for i in range(len(weights)) if count % accumulation == 0 else ():
            velocities[i] = MOMENTUM * velocities[i] + sums[i]
            weights[i], sums[i] = weights[i] - RATE * velocities[i], 0 * sums[i]
    return losses, weights
