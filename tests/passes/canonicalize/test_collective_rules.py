"""Collectives are simplified on graphs whose ranks really hold different values."""

import pytest
from support import compile_model
from support.blocks import Net
from support.ir import kinds


class Ranks(Net):
    def __init__(self):
        super().__init__(mesh={"tp": 2, "dp": 1}, x=[4, 8], z=[4, 8])
        self.a, self.b = (self.on("slice", value, axis=1) for value in (self.x, self.z))

    def on(self, name, value, over="tp", **attributes):
        return self.op(f"collective.{name}", value, over=over, **attributes)

    def both(self, kind, first="sum", second=None):
        a = self.on("all_reduce", self.a, reduce=first)
        return self.op(kind, a, self.on("all_reduce", self.b, reduce=second or first))

    def gathered(self, value, axis=0):
        return self.on("all_gather", value, axis=axis)

    def exchanged(self, value, split, concat):
        return self.on("all_to_all", value, split_axis=split, concat_axis=concat)


def shared_sum(g):
    total = g.both("Add")
    return g.op("Mul", total, total.owner.operands[0])


CASES = {
    "sums": (lambda g: g.both("Add"), ["all_reduce"]),
    "differences": (lambda g: g.both("Sub"), ["all_reduce"]),
    "maxima": (lambda g: g.both("Max", "max"), ["all_reduce"]),
    "minima": (lambda g: g.both("Min", "min"), ["all_reduce"]),
    "sum of maxima": (lambda g: g.both("Add", "max"), ["all_reduce"] * 2),
    "sum and maximum": (lambda g: g.both("Add", "sum", "max"), ["all_reduce"] * 2),
    "product of sums": (lambda g: g.both("Mul"), ["all_reduce"] * 2),
    "a sum with two users": (shared_sum, ["all_reduce"] * 2),
    "group of one": (lambda g: g.on("all_reduce", g.x, "dp"), []),
    "slice of gather": (
        lambda g: g.gathered(g.op("Exp", g.on("slice", g.gathered(g.a), axis=-2))),
        ["all_gather"],
    ),
    "slice of gather on another axis": (
        lambda g: g.gathered(g.on("slice", g.gathered(g.a), axis=1)),
        ["all_gather"] * 2,
    ),
    "gather of slice": (lambda g: g.gathered(g.on("slice", g.op("Exp", g.x), axis=0)), []),
    "gather of slices that differ": (
        lambda g: g.gathered(g.on("slice", g.a, axis=0)),
        ["all_gather"],
    ),
    "there and back": (
        lambda g: g.gathered(g.op("Exp", g.exchanged(g.exchanged(g.a, 0, 1), 1, 0))),
        ["all_gather"],
    ),
    "slice of sum": (
        lambda g: g.gathered(g.op("Abs", g.on("slice", g.on("all_reduce", g.a), axis=0))),
        ["all_gather", "reduce_scatter"],
    ),
    "gather of scatter": (
        lambda g: g.gathered(g.on("reduce_scatter", g.a, axis=0, reduce="max")),
        ["all_reduce"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_simplification(tmp_path, case):
    build, expected = CASES[case]
    g = Ranks()
    compiled = compile_model(g.text(build(g)), tmp_path, "canonicalize")
    names = [kind.partition("collective.")[2] for kind in kinds(compiled.model).elements()]
    assert sorted(name for name in names if name not in ("", "slice")) == expected
    compiled.check()
