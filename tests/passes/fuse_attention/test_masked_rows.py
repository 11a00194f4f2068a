"""Rows with nothing to attend to give what the source gives: a mean, zeros or NaN."""

import numpy as np
import pytest
from support.attention import GUARDED_PV, PV, QK, QKV, attention, feeds_for, model
from support.compiling import compile_model

SPELLINGS = {
    "added": "m = Where(c, zero, fill) l = Add(s, m)",
    "input": "l = Add(s, given)",
    "selected": "l = Where(c, s, fill)",
    "filled": "h = Not(c) l = Where(h, fill, s)",
    "biased": "m = Where(c, bias, fill) l = Add(s, m)",
    "twice": "m = Where(c, zero, fill) a = Add(s, m) l = Add(a, given)",
    "scaled after": "a = Where(c, s, fill) l = Mul(a, two)",
}
INPUTS = f"{QKV}, bool[B,1,S,T] c, float[B,1,S,T] given, float[4,S,T] bias"


def left_padded(compiled, fill, dtype):
    """Causal rows, the first two of which see only padding in the first batch row."""
    feeds = feeds_for(compiled, S=5)
    padding = np.array([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]], bool)[:, None, None]
    feeds["c"] = padding & np.tri(5, dtype=bool)
    feeds["given"] = np.where(padding | np.zeros((5, 5), bool), 0, fill).astype(dtype)
    feeds["given"][1, :, 3] = fill
    return feeds


def check(nodes, fill, guard, dtype, tmp_path):
    fill = float(np.finfo(dtype).min) if fill == "lowest" else fill
    source = model(INPUTS, f"{QK} {nodes} {GUARDED_PV if guard else PV}", dtype=dtype, fill=fill)
    compiled = compile_model(source, tmp_path, "fuse-attention")
    feeds = left_padded(compiled, fill, dtype)
    # Near -1e4 float32 keeps three decimals of a score, and near -65504 two.
    tolerance = 1e-2 if dtype is np.float16 else 2e-3 if fill == -1e4 else 1e-5
    return attention(compiled), feeds, compiled.check(feeds, tolerance=tolerance)["y"]


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("fill", [-np.inf, "lowest", -1e9, -1e4])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_float32(spelling, fill, guard, tmp_path):
    check(SPELLINGS[spelling], fill, guard, np.float32, tmp_path)


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("fill", [-np.inf, "lowest"])
@pytest.mark.parametrize("spelling", ["added", "input", "selected", "biased", "twice"])
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_types(dtype, spelling, fill, guard, tmp_path):
    check(SPELLINGS[spelling], fill, guard, dtype, tmp_path)


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Where(c, s, fill) l = Add(a, given)",
        "a = Add(s, bias) l = Where(c, a, fill)",
        "m = Where(c, zero, fill) a = Add(s, m) b = Add(a, given) l = Max(b, lowest)",
    ],
)
@pytest.mark.parametrize("fill", [-np.inf, "lowest", -1e9])
def test_selection_beside_a_bias(nodes, fill, tmp_path):
    check(nodes, fill, False, np.float32, tmp_path)


def test_the_three_kinds_of_empty_row(tmp_path):
    _, feeds, y = check(SPELLINGS["added"], "lowest", True, np.float32, tmp_path)
    np.testing.assert_allclose(y[0, :, 0], feeds["v"][0].mean(axis=1), atol=1e-6)

    _, _, y = check(SPELLINGS["added"], -np.inf, False, np.float32, tmp_path)
    assert np.isnan(y[0, :, :2]).all()
    assert np.isfinite(y[0, :, 2:]).all()

    op, _, y = check(SPELLINGS["added"], -np.inf, True, np.float32, tmp_path)
    assert not y[0, :, :2].any()
    assert op.operands[3] is op.parent.args[3]


def test_nan_to_num_is_a_nan_guard(tmp_path):
    nodes = f"""{QK} l = Where(keep, s, ninf) p = Softmax<axis=-1>(l)
        n = IsNaN(p) a = Where(n, zero, p)
        wide = Cast<to=11>(a) i = IsInf(wide) above = Greater(a, zero) high = And(i, above)
        b = Where(high, three, a)
        low = IsInf<detect_positive=0>(b) w = Where(low, lowest, b) y = MatMul(w, v)"""
    compiled = compile_model(model(f"{QKV}, bool[B,1,S,T] keep", nodes), tmp_path, "fuse-attention")
    attention(compiled)
    feeds = feeds_for(compiled)
    feeds["keep"][0, 0, 0] = False
    assert not compiled.check(feeds)["y"][0, :, 0].any()
