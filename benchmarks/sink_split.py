"""onnxruntime's time for a mixture-of-experts block, before and after sink-split.

python benchmarks/sink_split.py
"""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from meshwright.api import parse
from meshwright.lowering.fused import LowerFused
from meshwright.rewrite.passes import Session
from meshwright.rewrite.rules import RuleLog

ROUNDS = 100
SHAPES = [(64, 128, 4), (256, 512, 16)]
"""The model's width, an expert's hidden size, and the mean number of rows for an expert."""


def block(sizes, width, hidden):
    pieces = ", ".join(f"%x{e}" for e in range(len(sizes)))
    types = ", ".join(f"f32[{rows}, {width}]" for rows in sizes)
    lines = [f"{pieces} = onnx.Split %x {{axis = 0}} : {types}"]
    for e, rows in enumerate(sizes):
        half = f"f32[{rows}, {hidden}]"
        lines.append(f"""
            %w{e} = onnx.Constant random({2 * e}) : f32[{width}, {2 * hidden}]
            %v{e} = onnx.Constant random({2 * e + 1}) : f32[{hidden}, {width}]
            %h{e} = onnx.MatMul %x{e}, %w{e} : f32[{rows}, {2 * hidden}]
            %g{e}, %u{e} = onnx.Split %h{e} {{axis = 1}} : {half}, {half}
            %s{e} = onnx.Sigmoid %g{e} : {half}
            %a{e} = onnx.Mul %g{e}, %s{e} : {half}
            %m{e} = onnx.Mul %a{e}, %u{e} : {half}
            %y{e} = onnx.MatMul %m{e}, %v{e} : f32[{rows}, {width}]""")
    whole = f"f32[{sum(sizes)}, {width}]"
    lines.append(f"%y = onnx.Concat {pieces.replace('x', 'y')} {{axis = 0}} : {whole}")
    return "\n".join([f"onnx.graph @experts(%x: {whole}) {{", *lines, "onnx.return %y }"])


def measure(sizes, width, hidden, folder):
    """The median milliseconds of each form. They take turns, so that both see the same load."""
    model, options = parse(block(sizes, width, hidden)), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    paths = [model.save(folder / "before.onnx")]
    model.run("sink-split")
    paths.append(model.save(folder / "after.onnx"))
    model.apply(LowerFused(), Session(rules=RuleLog(frozenset({"unroll_large_matmul"}))))
    paths.append(model.save(folder / "batched.onnx"))
    sessions = [onnxruntime.InferenceSession(path, options) for path in paths]
    feeds = {"x": np.random.default_rng(0).standard_normal((sum(sizes), width), np.float32)}
    expected, *results = (session.run(None, feeds)[0] for session in sessions)
    for result in results:
        np.testing.assert_allclose(result, expected, atol=1e-4)
    times = [[] for _ in sessions]
    for _ in range(ROUNDS):
        for session, spent in zip(sessions, times, strict=True):
            start = time.process_time()
            session.run(None, feeds)
            spent.append(1000 * (time.process_time() - start))
    return [statistics.median(spent) for spent in times]


def main():
    print("| Width, hidden | Experts | Rows each | Before, ms | After, ms | Speed-up | Batched |")
    print("|---|---|---|---|---|---|---|")
    for width, hidden, rows in SHAPES:
        for experts in (8, 64):
            unequal = np.linspace(1, 2 * rows - 1, experts).round().astype(int).tolist()
            for sizes, label in (([rows] * experts, rows), (unequal, f"1 to {2 * rows - 1}")):
                with tempfile.TemporaryDirectory() as folder:
                    before, after, batched = measure(sizes, width, hidden, Path(folder))
                cells = f"{before:.3f} | {after:.3f} | {before / after:.2f}"
                cells += f" | {before / batched:.2f}"
                print(f"| {width}, {hidden} | {experts} | {label} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
