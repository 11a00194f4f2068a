"""A replayed session gives what a fresh run does, or says that it cannot."""

import numpy as np
import onnx
import pytest
from meshwright.runtime.replay import Replay
from meshwright.runtime.session import OrtSession, SessionSettings


def recorded(graph, feeds, into=None):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 24]> {graph}')
    session = OrtSession(model, None, SessionSettings())
    return Replay.of(session, feeds, session.run(feeds, into))


@pytest.mark.parametrize("width", [3, 100_000])
def test_new_operands_are_read_and_left_as_they_are(width):
    arrays = [np.full((2, width), n, np.float32) for n in range(4)]
    arrays += [np.arange(4 * width, dtype=np.float32).reshape(2, -1)[:, ::2], arrays[0]]
    before = [array.copy() for array in arrays]
    replay = recorded("g (float[A, B] x) => (float[A, B] y) { y = Neg(x) }", {"x": arrays[0]})
    for array in arrays:
        np.testing.assert_array_equal(replay.run({"x": array})["y"], -array)
    np.testing.assert_array_equal(arrays, before)


def test_an_operand_may_change_its_shape():
    graph = "g (float[A] x) => (float[1] y) { y = ReduceSum(x) }"
    replay = recorded(graph, {"x": np.ones(1, np.float32)})
    assert [replay.run({"x": np.ones(n, np.float32)})["y"][0] for n in (3, 1, 5)] == [3, 1, 5]


def test_a_result_of_another_shape_is_refused_even_at_the_same_size():
    graph = "g (float[6] x, int64[2] s) => (float[A, B] y) { y = Reshape(x, s) }"
    x = np.ones(6, np.float32)
    assert (
        recorded(graph, {"x": x, "s": np.array([2, 3])}).run({"x": x, "s": np.array([3, 2])})
        is None
    )


def test_another_buffer_is_refused():
    graph = """g (float[1, 1, 4, 1] old, float[1, 1, 1, 1] x, int64[1] at)
        => (float[1, 1, 4, 1] new) { new = TensorScatter(old, x, at) }"""
    old, x = np.zeros((1, 1, 4, 1), np.float32), np.ones((1, 1, 1, 1), np.float32)
    feeds = {"old": old, "x": x, "at": np.array([0])}
    replay = recorded(graph, feeds, {"new": old})
    assert replay.run(feeds | {"at": np.array([2])})["new"] is old
    assert old.ravel().tolist() == [1, 0, 1, 0]
    assert replay.run(feeds | {"old": old.copy()}) is None


def test_packed_results_are_not_replayed():
    graph = "g (float[2] x) => (int4[2] y) { y = Cast<to = 22>(x) }"
    assert recorded(graph, {"x": np.ones(2, np.float32)}) is None
