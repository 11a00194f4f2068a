"""Models of one op each, drawn over its optional operands and attributes.

for case in drawn_cases(sweep, "MatMulNBits", range(100)):
    compare(run(path, case.feeds), case)     # with onnxruntime's results
"""

from dataclasses import replace

import numpy as np

from ..node_tests import on_onnxruntime
from . import contrib, contrib_attention, contrib_quant, standard  # noqa: F401 - They fill tables.
from .draw import CONTRIB, STANDARD, Draw


def drawn_cases(sweep, kind, seeds):
    """Each case that onnxruntime's CPU kernel takes, with its results."""
    table, domain = (CONTRIB, "com.microsoft") if kind in CONTRIB else (STANDARD, "")
    for seed in seeds:
        case = table[kind](Draw(kind, seed, domain))
        try:
            results = on_onnxruntime(case.model, case.feeds)
        except Exception:
            sweep.count("without a kernel")
        else:
            yield replace(case, expected=results)


def compare(found, case):
    """Errors are measured against each result's largest value, or 0.1 if they all cancel.

    Where the kernel gives NaN, as for a row that is wholly masked by minus infinity, any value
    will do.
    """
    is_half = any(x.dtype == np.float16 for x in (*case.feeds.values(), *case.expected))
    tolerance = 4e-3 if is_half else case.rtol
    names = [info.name for info in case.model.graph.output]
    assert sorted(found) == sorted(names)
    for name, want in zip(names, case.expected, strict=True):
        got = found[name]
        assert (got.dtype, got.shape) == (want.dtype, want.shape), name
        got, want = (x[~np.isnan(want)].astype(np.float64) for x in (got, want))
        limit = tolerance * abs(want[np.isfinite(want)]).max(initial=0.1)
        np.testing.assert_allclose(got, want, rtol=0, atol=limit, err_msg=name)
