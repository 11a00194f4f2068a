"""onnxruntime's time for a layer of 64 experts with 4 chosen, as exported and as compiled.

python benchmarks/experts.py
"""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from meshwright.api import load

EXPERTS, CHOSEN, ROUNDS = 64, 4, 9
SHAPES = [(256, 128), (256, 512), (1024, 512)]
"""The model's width, and an expert's hidden size."""

ROUTER = """logits = MatMul(x, router)  best, chosen = TopK(logits, k)  shares = Softmax(best)
    size = Shape(logits)  zeros = ConstantOfShape(size)
    gates = ScatterElements<axis = 1>(zeros, chosen, shares)"""
EXPERT = """h{0} = MatMul(x, up{0})  g{0}, u{0} = Split<axis = -1, num_outputs = 2>(h{0})
    s{0} = Sigmoid(g{0})  a{0} = Mul(g{0}, s{0})  m{0} = Mul(a{0}, u{0})
    out{0} = MatMul(m{0}, down{0})  term{0} = Mul(out{0}, gate{0})"""


def layer(width, hidden, looped):
    """All experts run on all tokens: one after the other, or as a batch."""
    generator = np.random.default_rng(0)
    up = generator.standard_normal((EXPERTS, width, 2 * hidden), np.float32) / width**0.5
    down = generator.standard_normal((EXPERTS, hidden, width), np.float32) / hidden**0.5
    weights = {"router": generator.standard_normal((width, EXPERTS), np.float32) / width**0.5}
    weights["k"] = np.array([CHOSEN])
    if looped:
        gates, terms = (
            ", ".join(f"{stem}{e}" for e in range(EXPERTS)) for stem in ("gate", "term")
        )
        body = f"""{gates} = Split<axis = 1, num_outputs = {EXPERTS}>(gates)
            {" ".join(map(EXPERT.format, range(EXPERTS)))}  y = Sum({terms})"""
        weights |= {f"up{e}": up[e] for e in range(EXPERTS)}
        weights |= {f"down{e}": down[e] for e in range(EXPERTS)}
    else:
        body = f"""turned = Transpose(gates)  gate = Unsqueeze(turned, last)  {EXPERT.format("")}
            y = ReduceSum<keepdims = 0>(term, first)"""
        weights |= {"up": up, "down": down, "first": np.array([0]), "last": np.array([2])}
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        layer (float[T, {width}] x) => (float[T, {width}] y) {{ {ROUTER} {body} }}""")
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, weights.values(), weights))
    return model


def sessions(width, hidden, folder):
    """For the batch, the loop, and what Meshwright writes for the loop."""
    paths = [folder / "batch.onnx", folder / "loop.onnx"]
    for looped, path in enumerate(paths):
        onnx.save(layer(width, hidden, looped), path)
    paths.append(load(paths[1]).save(folder / "sparse.onnx"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return [onnxruntime.InferenceSession(path, options) for path in paths]


def measure(forms, tokens, width):
    """The median milliseconds of each form. They take turns, on new tokens in each round."""
    generator, times = np.random.default_rng(1), [[] for _ in forms]
    for _ in range(ROUNDS):
        feeds, results = {"x": generator.standard_normal((tokens, width), np.float32)}, []
        for session, spent in zip(forms, times, strict=True):
            start = time.process_time()
            results += session.run(None, feeds)
            spent.append(1000 * (time.process_time() - start))
        np.testing.assert_allclose(results[-1], results[0], atol=1e-4)
    return [statistics.median(spent) for spent in times]


def main():
    print("| Width, hidden | Tokens | Batch, ms | Loop, ms | Compiled, ms | Of the faster |")
    print("|---|---|---|---|---|---|")
    for width, hidden in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            forms = sessions(width, hidden, Path(folder))
            for tokens in (1, 256):
                batch, loop, sparse = measure(forms, tokens, width)
                cells = f"{batch:.2f} | {loop:.2f} | {sparse:.2f} | {sparse / min(batch, loop):.2f}"
                print(f"| {width}, {hidden} | {tokens} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
