"""The text form round-trips, and damaged text gives an error with a place."""

# ruff: noqa: E501  (the IR has one line for each op)

import os
import random
import re

import numpy as np
import pytest
from meshwright.api import MeshwrightError, parse
from meshwright.base.dtypes import DType, unpack
from meshwright.base.weights import Dense
from support.blocks import Net

TEXT = """\
onnx.graph @main(%x: f32[B, S, 8], %"a/é": i64["a b", ?, ?0], %c: bool[]) attributes {mesh = {tp = 2}} {
  %w = onnx.Constant random(1) : f32[8, 16]
  %part = onnx.Constant take(random(f32, [8, 16], 2), 1, [[tp[0, 6], tp[6, 16]]]) : f32[8, tp[6, 10]]
  %k = onnx.Constant [1.0, -0.0, inf, nan] : f16[2, 2]
  %m = onnx.Constant 6.0e-07 : f32[]
  %h_1 = onnx.MatMul %x, %w : f32[B, S, 16] loc("node \\"é\\"")
  %s = collective.shard %h_1 {over = "tp", sharding = shard<tp, 2 = [0:1, 2:3 | 1:3] of 4 x 4>} : f32[B, S, 16]
  %r = onnx.Reshape %h_1 : f32[B*S, 2, 8]
  %d = onnx.dims {values = [B, ceildiv(S, 2)]} : i64[2]
  %0 = onnx.Clip %r, none, %m : f32[B*S, 2, 8]
  %1 = onnx.Cast %0 {to = f16} : f16[B*S, 2, 8]
  %n = onnx.NonZero %1 : i64[3, ?1]
  %2, %3 = onnx.custom "acme::Op" %1 {a = dense(i4, [2], [-1, 2]), b = ["x", "y"]} : unknown[*], seq<f32[2]>
  %i = onnx.If %c : f32[] region then_branch() {
    onnx.return %m
  } region else_branch() {
    onnx.return %m
  }
  %g = collective.all_gather %r {axis = 1, over = "tp"} : f32[B*S, 4, 8]
  %a = collective.all_to_all %g {concat_axis = 2, over = "tp", split_axis = 1} : f32[B*S, 2, 16]
  %b = collective.broadcast %a {over = "tp", root = 1} : f32[B*S, 2, 16]
  %e = collective.reduce_scatter %b {axis = 2, over = "tp", reduce = "max"} : f32[B*S, 2, 8]
  %f = collective.slice %e {axis = 1, over = "tp"} : f32[B*S, 1, 8]
  %y = collective.all_reduce %f {over = "tp"} : f32[B*S, 1, 8]
  onnx.return %y as "out" : f32[T, 1, 8], %1, %i
}
"""


def test_the_short_and_generic_forms_round_trip():
    assert parse(TEXT).text() == TEXT
    assert parse(parse(TEXT).text(generic=True)).text() == TEXT


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_a_byte_order_mark_and_line_ends_change_nothing(line_end):
    assert parse(f"\ufeff// A comment\n{TEXT}".replace("\n", line_end)).text() == TEXT


@pytest.mark.parametrize("dtype", [d for d in DType if d not in (DType.UNKNOWN, DType.STRING)])
def test_constants_keep_their_bits(dtype):
    generator, net = np.random.default_rng(0), Net()
    noise = generator.integers(0, 2 if dtype is DType.BOOL else 256, (8, 64), np.uint8)
    weights = [Dense.of(unpack(row, dtype, 4)) for row in noise]
    text = net.text(**{f"y{i}": net.constant(weight) for i, weight in enumerate(weights)})
    [graph] = parse(text).module.ops
    assert [op.weight for op in graph.ops[:-1]] == weights


@pytest.mark.parametrize("generic", [False, True])
def test_damaged_text_never_crashes(generic):
    generator = random.Random(int(os.environ.get("MESHWRIGHT_FUZZ_SEED", 0)))
    tokens = re.findall(r'\s+|"[^"]*"|[%\w.]+|.', parse(TEXT).text(generic=generic))
    spare = [*sorted(set(tokens)), "", "0", "-1", "9" * 30, "[" * 200, "1.5", '"', "[]", "{}"]
    refused = 0
    for _ in range(int(os.environ.get("MESHWRIGHT_FUZZ_RUNS", 400))):
        damaged = list(tokens)
        damaged[generator.choice([i for i, t in enumerate(tokens) if t.strip()])] = (
            generator.choice(spare)
        )
        try:
            text = parse("".join(damaged)).text()
        except MeshwrightError as error:
            assert error.place.line, error
            refused += 1
        else:
            assert parse(text).text() == text
    assert refused > 200
