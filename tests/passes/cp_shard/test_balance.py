"""cp-shard{balance} evens out causal attention."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from support import compile_model
from support.blocks import B, Net, S


def causal(length=S):
    net = Net(x=[B, length, 8])
    q, k, v = (net.heads(net.linear(net.x, 8), 2) for _ in range(3))
    return net.text(y=net.linear(net.merge(net.op("Attention", q, k, v, is_causal=1)), 8))


def visible_scores(model, length):
    """How many pairs of a query and a key the mask of a rank's Attention lets through."""
    [mask] = (node.input[3] for node in model.graph.node if node.op_type == "Attention")
    model.graph.value_info.add(name=mask)
    part = onnx.utils.Extractor(model).extract_model(["x"], [mask])
    return ReferenceEvaluator(part).run(None, {"x": np.zeros((1, length, 8), np.float32)})[0].sum()


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("length", [S, 1024])
def test_causal_work_is_even(tmp_path, length, ranks):
    def spread(pipeline):
        compiled = compile_model(causal(length), tmp_path, pipeline, ranks=ranks)
        work = [visible_scores(model, 1024) for model in compiled.ranks]
        return max(work) / min(work)

    assert spread("cp-shard{balance}") < 1.01 < 2.9 < spread("cp-shard")


@pytest.mark.parametrize("options", ["", "divide=x:1", "strategy=ulysses"])
@pytest.mark.parametrize(("length", "ranks"), [(S, 2), (S, 3), (8, 2), (7, 2)])
def test_any_length_gives_the_same_results(tmp_path, options, length, ranks):
    compiled = compile_model(
        causal(length), tmp_path, f"cp-shard{{balance {options}}}", ranks=ranks
    )
    assert compiled.count("DistCollective") <= 5
    for size in (1, 5, 12, 13) if length is S else [length]:
        compiled.check(B=2, S=size)
