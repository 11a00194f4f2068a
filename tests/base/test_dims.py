"""Symbolic sizes agree with integer arithmetic."""

import itertools
import operator
import random

import pytest
from meshwright.api import parse
from meshwright.base import dims

A, B = dims.symbol("A"), dims.symbol("B")
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.minimum, min),
    (dims.maximum, max),
]


def expression(generator, depth):
    """A dim, and a function of A, B and the rank that gives its value."""
    if not depth:
        n = generator.randrange(5)
        return generator.choice(
            [
                (A, lambda a, b, r: a),
                (B, lambda a, b, r: b),
                (n, lambda a, b, r: n),
                (dims.per_rank("tp", [n, A]), lambda a, b, r: a if r else n),
            ]
        )
    left, first = expression(generator, depth - 1)
    if generator.random() < 0.3:
        n = generator.choice([2, 3, 4, -2])
        return left // n, lambda *at: first(*at) // n
    right, second = expression(generator, generator.randrange(depth))
    symbolic, plain = generator.choice(OPERATIONS)
    return symbolic(left, right), lambda *at: plain(first(*at), second(*at))


@pytest.mark.parametrize("seed", range(4))
def test_simplification_and_proofs_are_sound(seed):
    generator = random.Random(seed)
    for _ in range(100):
        dim, value = expression(generator, 4)
        for a, b, rank in itertools.product((0, 1, 7), (0, 2, 9), (0, 1)):
            found = dims.substitute(dims.on_rank(dim, {"tp": rank}), {"A": a, "B": b})
            assert found == value(a, b, rank)
            assert found >= 0 or not dims.is_nonnegative(dim)


def test_text_reads_back_as_the_same_dim():
    generator = random.Random(0)
    for _ in range(100):
        dim, _ = expression(generator, 3)
        text = f"""onnx.graph @g(%x: f32[A, B]) attributes {{mesh = {{tp = 2}}}} {{
          %y = onnx.dims {{values = [{dim}]}} : i64[1]
          onnx.return %y
        }}"""
        [graph] = parse(text).module.ops
        assert graph.ops[0].attr("values") == (dim,)


def test_exact_division():
    assert dims.exact_div(8 * A * (A + B), 2 * (A + B)) == 4 * A
    assert dims.exact_div(8 * A + 1, 2) is None
    assert dims.exact_div(dims.per_rank("tp", [128, 64]), dims.per_rank("tp", [2, 1])) == 64


def test_unknown_is_not_equal_to_unknown():
    assert not dims.same(None, None) and not dims.differ(None, None)


def test_broadcasting_keeps_what_it_cannot_prove():
    assert dims.broadcast(A, 1) == dims.broadcast(dims.minimum(A, 512), A) == A
    assert [
        dims.substitute(dims.broadcast(A, B), {"A": a, "B": b}) for a, b in ((1, 0), (5, 1))
    ] == [0, 5]
