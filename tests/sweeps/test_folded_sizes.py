"""A size that the compiler works out is the one that onnxruntime gives, for any attributes."""

import random
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from meshwright.api import MeshwrightError, load
from support.compiling import random_feeds
from support.edges import attempt, session
from support.onnx_models import onnx_model, saved

BOUNDS = [0, 1, 2, 5, -1, -2, -7, 100, -100, 2**31 - 1, 2**31, -(2**31), 2**63 - 1, -(2**63)]
PADDINGS = ["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
SCALES = [0.5, 0.7, 1.1, 1.5, 1 / 3, 2.0, 0.015625]


def ints(*values):
    return np.array(values, np.int64)


def window(draw):
    mode = draw.choice(PADDINGS)
    pads = f", pads=[{draw.randrange(2)}, {draw.randrange(2)}]" * (mode == "NOTSET")
    steps = f"strides=[{draw.randint(1, 3)}], dilations=[{draw.choice([1, 1, 2])}]"
    return f'auto_pad="{mode}", {steps}{pads}'


def pool(draw):
    kind, width = draw.choice(["MaxPool", "AveragePool", "LpPool"]), draw.randint(1, 3)
    attributes = f"kernel_shape=[{width}], ceil_mode={draw.randrange(2)}, {window(draw)}"
    return f"t = {kind}<{attributes}>(x)", {}


def convolution(draw):
    kind = draw.choice(["Conv", "ConvTranspose"])
    extra = f", output_padding=[{draw.randrange(2)}]" * (kind != "Conv")
    return f"t = {kind}<{window(draw)}{extra}>(x, w)", {"w": (2, 2, draw.randint(1, 3))}


def sliced(draw):
    step = draw.choice([1, 1, 2, 3, -1, -1, -2, 2**63 - 1, -(2**63) + 1])
    bounds = {"a": ints(draw.choice(BOUNDS)), "b": ints(draw.choice(BOUNDS))}
    return "t = Slice(x, a, b, c, d)", bounds | {"c": ints(2), "d": ints(step)}


def sliced_by_size(draw):
    bounds = draw.choice(["m, b", "b, m", "n, m", "m, n"])
    nodes = f"n = Shape<start=2>(x) m = Sub({draw.choice(['n, a', 'a, n'])})"
    numbers = {"a": ints(draw.randrange(4)), "b": ints(draw.choice(BOUNDS)), "c": ints(2)}
    step = {"d": ints(draw.choice([1, 1, 2, -1]))}
    return f"{nodes} t = Slice(x, {bounds}, c, d)", numbers | step


def resized(draw):
    if draw.random() < 0.5:
        return "t = Resize(x, , s)", {"s": np.array([1, 1, draw.choice(SCALES)], np.float32)}
    policy = draw.choice(["stretch", "not_larger", "not_smaller"])
    node = f't = Resize<axes=[1, 2], keep_aspect_ratio_policy="{policy}">(x, , , s)'
    return node, {"s": ints(draw.randint(1, 5), draw.randint(1, 9))}


def reshaped(draw):
    """`m` is a computed size that may come out as 0 or as -1."""
    parts = ", ".join(draw.choices(["m", "n", "zero", "rest", "one", "two"], k=3))
    nodes = f"n = Shape<start=2>(x) m = {draw.choice(['Sub', 'Div', 'Mod', 'Min'])}(n, a)"
    nodes += f" s = Concat<axis=0>({parts}) t = Reshape<allowzero={draw.choice([0, 0, 1])}>(x, s)"
    numbers = {"a": draw.randint(1, 3), "zero": 0, "rest": -1, "one": 1, "two": 2}
    return nodes, {name: ints(number) for name, number in numbers.items()}


def with_axes(draw):
    reduce = f"ReduceSum<keepdims={draw.randrange(2)}, noop_with_empty_axes={draw.randrange(2)}>"
    kind = draw.choice(["Squeeze", "Unsqueeze", reduce])
    return f"t = {kind}(x, a)", {"a": ints(*draw.choices([0, -3, 2, -1], k=draw.randrange(3)))}


def counted(draw):
    dtype, to = draw.choice([(np.float32, 1), (np.int64, 7)])
    steps = [1, 2, -1, -3] + [0.1, 0.7, -0.3] * (to == 1)
    numbers = {"a": dtype(draw.choice([0, 1, -2, 4])), "d": dtype(draw.choice(steps))}
    return (
        f"n = Size(x) m = Cast<to={to}>(n) t = Range({draw.choice(['a, m', 'm, a'])}, d)",
        numbers,
    )


def others(draw):
    pads = ints(0, 0, draw.randint(-2, 2), 0, 0, draw.randint(-2, 2))
    return draw.choice(
        [
            ("t = Pad(x, a)", {"a": pads}),
            ("t = Tile(x, a)", {"a": ints(1, 1, draw.randrange(3))}),
            ("t = Expand(x, a)", {"a": ints(*draw.choices([0, 1, 1, 2], k=draw.randrange(5)))}),
            ("u, v, t = Split<axis=2, num_outputs=3>(x)", {}),
            (f"t = Flatten<axis={draw.randint(-3, 3)}>(x)", {}),
            ("t, u = TopK(x, a)", {"a": ints(draw.randrange(3))}),
        ]
    )


KINDS = [pool, convolution, sliced, sliced_by_size, resized, reshaped, with_axes, counted, others]


def compare(kind, seed, folder):
    draw = random.Random(seed)
    # Import assumes that a window fits into its input, and that a reshaped tensor is not empty.
    lengths = [n for n in (0, 1, 2, 3, 5, 6, 10, 90) if n >= {pool: 5, reshaped: 1}.get(kind, 0)]
    length, (nodes, constants) = draw.choice(["S", draw.choice(lengths)]), kind(draw)
    text = f"(float[1, 2, {length}] x) => (int64[?] y) {{ {nodes} y = Shape(t) }}"
    source = saved(onnx_model(text, draw.choice([19, 21, 22]), **constants), folder)
    feeds = [random_feeds(source, S=size) for size in (lengths if length == "S" else [length])]
    try:
        reference = session(source)
    except MeshwrightError:
        return "the source does not run"
    runs = [(each, y) for each in feeds if isinstance(y := attempt(reference, each), dict)]
    if not runs:
        return "the source does not run"
    (model := load(source)).run("canonicalize")
    written = session(model.save(folder / "m.onnx", flush=False))
    for each, expected in runs:
        found, want = written.run(each)["y"].tolist(), expected["y"].tolist()
        assert found == want, f"{found} for {want}: {nodes} {constants} {length} {each['x'].shape}"
    return "right"


@pytest.mark.parametrize("kind", KINDS)
def test_sizes_are_those_of_onnxruntime(kind, sweep, tmp_path):
    for seed in sweep.sample(range(300), 12):
        with sweep.trying(f"seed {seed}"), TemporaryDirectory(dir=tmp_path) as folder:
            sweep.count(compare(kind, seed, Path(folder)))
    assert sweep.counts["right"]
