"""Polygraphy's hints files."""

import json
import random

import pytest
from meshwright.api import MeshwrightError
from meshwright.ir.names import set_name
from meshwright.passes.sharding.hints.file import read_hints
from support import opt_tool
from support.blocks import B, Net


def hints(**changes):
    """Hints for `model`, with entries replaced by dotted path."""
    data = {
        "parallelism": "CP",
        "attention_layers": [{"q": "q", "gather_kv": True, "gather_q": False, "replace": None}],
        "dist_collectives": {
            "group_size": 0,
            "root": -1,
            "nb_rank": 2,
            "reduce_op": "max",
            "groups": [],
        },
        "inputs": [{"name": "x", "seq_len_idx": 1, "rank": 3}],
        "outputs": [{"name": "y", "seq_len_idx": 1, "rank": 3}],
        "k_seq_len_idx": 3,
        "v_seq_len_idx": 2,
        "kv_rank": 4,
        "polygraphy_class": "ShardHints",
    }
    sections = [data, data["dist_collectives"], *data["attention_layers"], *data["inputs"]]
    for key, value in changes.items():
        next(section for section in sections if key in section)[key] = value
    return data


FUSED = {"is_causal": False, "q_shuffle": None, "k_shuffle": [0, 1, 3, 2], "nb_rank": 2}


@pytest.fixture
def model(tmp_path):
    net = Net(x=[B, 8, 16])
    q, k, v = (net.heads(net.linear(net.inputs[0], 16), 4) for _ in range(3))
    set_name(q, "q")
    scores = net.op("MatMul", q, net.transpose(k, [0, 1, 3, 2]))
    context = net.op("MatMul", net.op("Softmax", scores), v)
    (tmp_path / "m.mlir").write_text(net.text(y=net.linear(net.merge(context), 16)))
    return tmp_path / "m.mlir"


def apply(model, data, *flags):
    path = model.with_name("hints.json")
    path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return opt_tool(model, "--hints", path, "--verify", *flags)


@pytest.mark.parametrize(
    ("changes", "gathers", "shown"),
    [
        ({}, 3, "f32[B, 4, 4, 8]"),
        ({"inputs": [], "outputs": [], "attention_layers": []}, 3, "f32[B, 4, 4, 8]"),
        ({"gather_q": True}, 4, "f32[B, 4, 8, 8]"),
        ({"seq_len_idx": 0, "outputs": []}, 1, "f32[ceildiv(B, 2), 4, 8, 8]"),
        ({"gather_kv": False, "replace": FUSED}, 1, "nb_rank = 2"),
        ({"parallelism": "TP", "reduce_op": "max"}, 0, '{over = "tp"}'),
    ],
)
def test_hints_are_obeyed(model, changes, gathers, shown):
    status, out, err = apply(model, hints(**changes))
    assert status == 0, err
    assert out.count("collective.all_gather") == gathers
    assert shown in out


def test_groups_name_the_ranks_of_a_larger_communicator(model):
    output = model.with_name("out.onnx")
    assert apply(model, hints(groups=[5, 3], group_size=2), "-o", output).status == 0
    assert json.loads(output.with_suffix(".plan.json").read_text())["devices"] == [5, 3]
    assert "groups = [5, 3]" in apply(model, hints(groups=[5, 3]), "--lower").out


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"reduce_op": "sum"}, "reduce_op sum would combine"),
        ({"gather_kv": False}, "would see only its own rank's keys"),
        ({"k_seq_len_idx": 2}, "the sequence of K in q is axis 3"),
        ({"v_seq_len_idx": 0}, "the sequence of V in q is axis 2"),
        ({"replace": FUSED | {"is_causal": True}}, "is_causal would change"),
        ({"replace": FUSED | {"k_shuffle": [0, 1, 2, 3]}}, "k_shuffle [0, 1, 2, 3]"),
        ({"q": "nothing"}, "no tensor nothing"),
        ({"name": "nothing"}, "no input nothing"),
        ({"seq_len_idx": 3}, "seq_len_idx is 3"),
        ({"kv_rank": 3}, "kv_rank is 3"),
        ({"groups": [0, 0]}, "must name 2 different ranks"),
        ({"group_size": 3}, "group_size is 3"),
        ({"nb_rank": "2"}, "dist_collectives.nb_rank must be an integer"),
        ({"parallelism": "PP"}, "parallelism must be one of CP, TP"),
    ],
)
def test_a_wrong_hint_is_refused_with_the_reason(model, changes, reason):
    status, out, err = apply(model, hints(**changes))
    assert (status, out) == (1, "")
    assert "hints.json: error" in err and reason in err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_crlf_change_nothing(model, encoding):
    saved = json.dumps(hints(), indent=2).replace("\n", "\r\n").encode(encoding)
    assert apply(model, saved).out == apply(model, hints()).out != ""


@pytest.mark.parametrize("pipeline", ["tp-shard", "cp-shard", "cp-shard{strategy=tensorrt}"])
def test_emitted_hints_give_the_same_division(model, pipeline):
    path = model.with_name("emitted.json")
    first = opt_tool(model, f"--pass={pipeline}", "--ranks=4", "--emit-hints", path)
    second = opt_tool(model, "--hints", path, "--verify")
    assert (first.status, second.status) == (0, 0)
    assert first.out.count(".all_gather") == second.out.count(".all_gather")
    assert second.err.startswith(first.err)
    assert json.loads(path.read_text())["dist_collectives"]["polygraphy_class"] == "DistCollective"


def test_given_hints_are_emitted_as_they_are(model):
    path = model.with_name("emitted.json")
    assert apply(model, hints(gather_q=True), "--emit-hints", path).status == 0
    assert read_hints(path) == read_hints(model.with_name("hints.json"))


def test_damaged_files_give_errors_and_never_crash(tmp_path):
    generator, clean, refused = random.Random(0), json.dumps(hints(replace=FUSED)).encode(), 0
    pieces = [b"null", b"[]", b"{}", b"-1", b'"', b"1e999", b"true", b"\xff", b"[" * 5000, b""]
    for _ in range(600):
        start = generator.randrange(len(clean))
        stop = start + generator.randrange(6)
        (tmp_path / "h.json").write_bytes(clean[:start] + generator.choice(pieces) + clean[stop:])
        try:
            read_hints(tmp_path / "h.json")
        except MeshwrightError as error:
            assert error.place.file.endswith("h.json")
            refused += 1
    assert refused > 400
