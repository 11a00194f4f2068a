"""Every stage dump of a sharding pass resumes to the output of the whole pass."""

import re

import pytest
from meshwright.api import parse
from support import opt_tool
from support.blocks import B, Net, S

STAGES = ["shard-seeds", "shard-propagate", "shard-collectives", "shard-localise"]


def decoder():
    net = Net(x=[B, S, 16], past=[B, 2, 3, 4])
    q, k, v = (net.heads(net.linear(net.x, 4 * n, bias=True), n) for n in (4, 2, 2))
    k, v = (net.concat([net.past, each], 2) for each in (k, v))
    x = net.op("Add", net.x, net.linear(net.merge(net.attend(q, k, v)), 16, bias=True))
    return net.text(y=net.linear(net.mlp(x, 34), 48), k=k)


def fused_attention():
    net = Net(x=[2, 8, 16])
    q, k, v = (net.heads(net.linear(net.x, 16), 4) for _ in range(3))
    return net.text(y=net.linear(net.merge(net.op("Attention", q, k, v)), 16))


def head_beside_an_output():
    """Choosing seeds a second time would divide the last matmul by vocabulary as well."""
    net = Net(x=[B, 12])
    hidden = net.linear(net.x, 12)
    return net.text(y=net.linear(hidden, 18), side=net.op("Abs", hidden))


def dumps(model, pipeline, folder):
    """The IR after each stage, and the output."""
    (folder / "model.mlir").write_text(model())
    printed = opt_tool(folder / "model.mlir", "-p", pipeline, "--print-ir-after", ",".join(STAGES))
    texts = re.findall(r"^onnx\.graph.*?^}$", printed.err, re.M | re.S)
    return dict(zip(STAGES, texts, strict=True)), printed.out


def without_locations(text):
    return re.sub(r" loc\(.*\)$", "", text, flags=re.M)


@pytest.mark.parametrize(
    ("model", "pipeline"),
    [
        (decoder, "tp-shard"),
        (decoder, "tp-shard{ranks=3}"),
        (decoder, "tp-shard{over=model replicate=up}"),
        (decoder, "tp-shard{divide=down:1}"),
        (head_beside_an_output, "tp-shard"),
        (decoder, "tp-shard{sequence}"),
        (decoder, "cp-shard"),
        (decoder, "cp-shard{balance}"),
        (decoder, "cp-shard{over=tokens ranks=3 divide=x:1}"),
        (fused_attention, "cp-shard{strategy=ulysses}"),
        (fused_attention, "cp-shard{strategy=tensorrt}"),
    ],
)
def test_the_pass_resumes_each_dump(tmp_path, model, pipeline):
    texts, expected = dumps(model, pipeline, tmp_path)
    assert "collective." in expected
    for stage, text in texts.items():
        (path := tmp_path / f"{stage}.mlir").write_text(text)
        resumed = opt_tool(path, "-p", pipeline, "--verify")
        assert resumed.status == 0, resumed.err
        assert without_locations(resumed.out) == without_locations(expected), stage


@pytest.mark.parametrize("pipeline", ["tp-shard", "cp-shard"])
def test_the_later_stages_finish_each_dump(tmp_path, pipeline):
    texts, expected = dumps(decoder, pipeline, tmp_path)
    for index, stage in enumerate(STAGES[:-1], 1):
        (path := tmp_path / f"{stage}.mlir").write_text(texts[stage])
        resumed = opt_tool(path, "-p", ",".join(STAGES[index:]), "--verify")
        assert resumed.status == 0, resumed.err
        assert without_locations(resumed.out) == without_locations(expected), stage


def test_a_dump_of_the_second_mesh_axis_resumes(tmp_path):
    first = parse(decoder())
    first.run("tp-shard")
    texts, expected = dumps(first.text, "cp-shard", tmp_path)
    for stage, text in texts.items():
        (path := tmp_path / f"{stage}.mlir").write_text(text)
        resumed = opt_tool(path, "-p", "tp-shard,cp-shard", "--verify")
        assert resumed.status == 0, resumed.err
        assert without_locations(resumed.out) == without_locations(expected), stage
