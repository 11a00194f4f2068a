"""Checkpoints of every kind generate from stages what transformers does."""

from support import opt_tool
from support.checkpoints import KINDS, save


def test_stages_agree_with_transformers(tmp_path, sweep):
    for kind in sweep.sample(KINDS, 1):
        with sweep.trying(kind):
            save(kind, tmp_path / kind)
            flags = ["--pass=tp-shard{ranks=2},pp-shard{ranks=3}", "--verify"]
            outcome = opt_tool(tmp_path / kind, *flags, "-o", tmp_path / "out" / f"{kind}.onnx")
            assert outcome.status == 0, outcome.err
            assert "on 6 ranks" in outcome.err and "against transformers" in outcome.err
            assert "several stages use the state" not in outcome.err
            sweep.count("right")
