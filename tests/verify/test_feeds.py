import numpy as np
import onnx
import pytest
from meshwright.api import MeshwrightError, Runner
from meshwright.verify.feeds import made_up_samples
from support import export
from support.plans import write_model


def feeds_for(path):
    with Runner(path) as runner:
        return [
            s.feeds for s in made_up_samples(runner.ranks[0].graph, runner.interface, runner.run)
        ]


def test_a_decoder_gets_valid_feeds_whatever_its_names(tmp_path):
    model = onnx.load(export("llama", cache=True).path)
    names = {value.name: f"in{i}" for i, value in enumerate(model.graph.input)}
    symbols = {}
    for value in model.graph.input:
        value.name = names[value.name]
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param = symbols.setdefault(dim.dim_param, f"d{len(symbols)}")
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    onnx.save(model, tmp_path / "m.onnx")

    short, long = feeds_for(tmp_path / "m.onnx")
    for feeds in (short, long):
        ids, mask, past = (feeds[f"in{i}"] for i in range(3))
        (batch, length), cached = ids.shape, past.shape[2]
        assert len({1, batch, length, cached}) == 4
        assert mask.shape == (batch, length + cached)
        assert mask[0].all() and mask[1, 0] == 1 and mask[1, -1] == 0
    assert long["in0"].shape[1] > short["in0"].shape[1]
    assert long["in0"].min() < 10 and 86 < long["in0"].max() < 96


def test_positions_count_on_from_the_past(tmp_path):
    text = """g (int64[B, S] p, int64[B, T] m, float[B, P] k) => (float[B, S] y, float[B, T] z) {
        f = Cast<to = 1>(p)
        y = Sin(f)
        keep = Cast<to = 9>(m)
        all = Concat<axis = 1>(k, y)
        z = Where(keep, all, all)
    }"""
    feeds = feeds_for(write_model(tmp_path / "m.onnx", text))[0]
    assert feeds["p"][1].tolist() == list(range(feeds["k"].shape[1], feeds["m"].shape[1]))


def test_a_cache_holds_what_the_model_puts_there(tmp_path):
    text = """g (int64[B, S] ids, float[B, P] past) => (float[B, T] present)
        <float[3] table = {10, 20, 30}> {
        new = Gather(table, ids)
        present = Concat<axis = 1>(past, new)
    }"""
    for feeds in feeds_for(write_model(tmp_path / "m.onnx", text)):
        assert feeds["past"].size and set(feeds["past"].flat) <= {10, 20, 30}


def test_indices_fit_the_smallest_table(tmp_path):
    text = """g (int32[B, S] i) => (float[B, S] y)
        <float[3] small = {1, 2, 3}, float[6] large = {1, 2, 3, 4, 5, 6}> {
        wide = Cast<to = 7>(i)
        a = Gather(large, i)
        b = Gather(small, wide)
        y = Add(a, b)
    }"""
    assert set(feeds_for(write_model(tmp_path / "m.onnx", text))[1]["i"].flat) == {0, 1, 2}


@pytest.mark.parametrize(
    ("inputs", "body", "holds"),
    [
        ("float[B, S] a, float[B, T] b", "y = Add(a, b)", lambda a, b: a == b > 1),
        ("float[B, ?] a, float[B, ?] b", "y = Add(a, b)", lambda a, b: a == b > 1),
        (
            'float[B, S] a, float[B, "3*S + 1"] b',
            "y = Concat<axis = 1>(a, b)",
            lambda a, b: b == 3 * a + 1,
        ),
        (
            "float[B, S] a, float[B, S] b",
            "s = Constant<value = int64[3] {0, -1, 16}>() y = Reshape(a, s)",
            lambda a, b: a % 16 == 0,
        ),
    ],
)
def test_lengths_are_related_as_the_model_needs(tmp_path, inputs, body, holds):
    path = write_model(tmp_path / "m.onnx", f"g ({inputs}) => (float[] y) {{ {body} }}")
    for feeds in feeds_for(path):
        assert holds(feeds["a"].shape[1], feeds["b"].shape[1])


def test_floats_avoid_nan(tmp_path):
    path = write_model(tmp_path / "m.onnx", "g (float[20] x) => (float[20] y) { y = Log(x) }")
    [feeds] = feeds_for(path)
    assert feeds["x"].min() > 0 and len(np.unique(feeds["x"])) == 20


def test_both_branches_are_taken(tmp_path):
    text = "g (bool c, float[2] x) => (float[2] y) { n = Neg(x) y = Where(c, x, n) }"
    assert {bool(f["c"]) for f in feeds_for(write_model(tmp_path / "m.onnx", text))} == {
        True,
        False,
    }


@pytest.mark.parametrize(
    "text",
    [
        "g (string[2] x) => (string[2] y) { y = Identity(x) }",
        "g (float[N] x) => (float[] y) <int64[1] s = {977}> { y = Reshape(x, s) }",
    ],
)
def test_giving_up_says_what_to_do(tmp_path, text):
    with pytest.raises(MeshwrightError, match="give feeds with --inputs"):
        feeds_for(write_model(tmp_path / "m.onnx", text))


def test_a_mask_that_positions_are_counted_from_is_still_a_mask(tmp_path):
    text = """g (int64[B, S] m) => (float[B, S] y) <int64 one = {1}, float[64] table = {%s}> {
        counts = CumSum(m, one)  positions = Mul(counts, m)  y = Gather(table, positions)
    }""" % ", ".join(["1.0"] * 64)  # noqa: UP031
    for feeds in feeds_for(write_model(tmp_path / "m.onnx", text)):
        assert set(np.unique(feeds["m"])) == {0, 1}
