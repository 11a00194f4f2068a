"""The kinds of source, sizes, weights, locations and errors."""

import json
import random
import re
import subprocess
import sys
import zipfile

import pytest
import torch
from meshwright.api import MeshwrightError, VerificationError, load, parse, register_converter
from meshwright.base.weights import File
from meshwright.frontend.fx.registry import CONVERTERS
from meshwright.ir.core_ops import ConstantOp
from meshwright.ir.graph import graphs
from support.torch_models import Function, assert_matches, randn, saved
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

DYNAMIC = torch.export.Dim.DYNAMIC


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(40, 16)
        self.layers = nn.Sequential(nn.Linear(16, 16), nn.GELU())
        self.head = nn.Linear(16, 40, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.layers(self.table(ids)))


IDS = torch.tensor([[1, 5, 7], [39, 0, 2]])
SOURCES = {
    "module": lambda module, folder: load(module, (IDS,)),
    "keywords": lambda module, folder: load(module, {"ids": IDS}),
    "program": lambda module, folder: load(torch.export.export(module, (IDS,))),
    "archive": lambda module, folder: load(saved(module, (IDS,), folder)),
    "make_fx": lambda module, folder: load(make_fx(module)(IDS)),
    "symbolic_trace": lambda module, folder: load(torch.fx.symbolic_trace(module), (IDS,)),
}


def weights(model):
    return [op.weight for op in graphs(model.module)[0].ops if isinstance(op, ConstantOp)]


@pytest.mark.parametrize("kind", SOURCES)
def test_each_source_matches_and_keeps_tied_weights_once(kind, tmp_path):
    model = SOURCES[kind](Tied(), tmp_path)
    assert_matches(model, Tied(), (IDS,), tmp_path)
    assert [weight.shape for weight in weights(model)].count((40, 16)) == 1
    assert_matches(parse(model.text(), weights_dirs=[tmp_path]), Tied(), (IDS,), tmp_path)
    assert model.verify().error < 1e-5


def test_names_and_locations_come_from_the_module(tmp_path):
    model = load(saved(Tied(), (IDS,), tmp_path))
    assert "%layers.0.weight = onnx.Constant file(" in model.text()
    place = next(op for op in graphs(model.module)[0].ops if op.kind == "MatMul").place
    line = Tied.forward.__code__.co_firstlineno + 1
    assert (place.node, place.file, place.line) == ("layers.0/linear", __file__, line)


def test_an_archive_is_referred_to_and_needs_no_torch(tmp_path):
    path = saved(Tied(), (IDS,), tmp_path)
    assert all(isinstance(weight, File) and weight.path == path for weight in weights(load(path)))
    code = "import sys, meshwright.api as m; m.load(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, path], check=True)


def test_weights_with_any_strides(tmp_path):
    class Strided(nn.Module):
        def __init__(self):
            super().__init__()
            base = randn(6, 8)
            self.register_buffer("whole", base)
            self.register_buffer("flipped", base.t()[None])
            self.register_buffer("part", base[1::2, 2:7])
            self.register_buffer("spread", randn(5).expand(3, 5))

        def forward(self, x):
            return x * self.whole, x * self.flipped, x * self.part, x * self.spread

    for source in (saved(Strided(), (randn(1),), tmp_path), Strided()):
        assert_matches(load(source, (randn(1),)), Strided(), (randn(1),), tmp_path)


@pytest.mark.parametrize("archived", [False, True])
def test_sizes_are_symbolic_and_known_equalities_are_used(archived, tmp_path):
    def step(q, past_k, past_v, mask):
        k, v = torch.cat([past_k, q], 2), torch.cat([past_v, q], 2)
        y = nn.functional.scaled_dot_product_attention(q, k, v, mask[:, None, None])
        return y.flatten(0, 1)[:, -1], torch.arange(k.shape[2]) * q.shape[0] ** -0.5, k[:, :, ::2]

    def inputs(batch, length, past):
        caches = [randn(batch, 2, past, 4, seed=seed) for seed in (1, 2)]
        return randn(batch, 2, length, 4), *caches, randn(batch, past + length) > -1

    shapes = ((*[{0: DYNAMIC, 2: DYNAMIC}] * 3, {0: DYNAMIC, 1: DYNAMIC}),)
    source = (
        saved(Function(step), inputs(2, 3, 5), tmp_path, shapes) if archived else Function(step)
    )
    model = load(source, inputs(2, 3, 5), dynamic_shapes=shapes)
    q, k, v, mask = (value.type.shape for value in graphs(model.module)[0].block.args)
    assert k == v
    assert mask == (q[0], q[2] + k[2])
    for sizes in ((3, 4, 9), (1, 1, 6), (2, 5, 0)):
        assert_matches(model, step, inputs(*sizes), tmp_path)


def test_sizes_that_depend_on_data_get_fresh_symbols(tmp_path):
    def kept(x):
        rows = x[x[:, 0] > 0]
        return rows.reshape(-1) * 2, torch.ones(rows.shape[0] + 1)

    model = load(Function(kept), (randn(8, 3),))
    assert "f32[3*?0]" in model.text()
    for x in (randn(8, 3, seed=5), -torch.ones(8, 3)):
        assert_matches(model, kept, (x,), tmp_path)


@torch.library.custom_op("demo::softcap", mutates_args=())
def softcap(x: torch.Tensor, cap: float) -> torch.Tensor:
    return (x / cap).tanh() * cap


softcap.register_fake(lambda x, cap: torch.empty_like(x))


@pytest.fixture
def forgetting():
    yield
    CONVERTERS.pop("demo.softcap", None)


def test_one_error_lists_every_unknown_op():
    module = Function(lambda x: softcap(softcap(x, 2), 3).lgamma() + x.digamma())
    with pytest.raises(MeshwrightError, match="no converter for 3 torch ops") as caught:
        load(module, (randn(3),))
    assert re.search(r"demo.softcap.default in softcap at .*torch_models.py:\d+", str(caught.value))
    assert all(word in str(caught.value) for word in ("and 1 more", "aten.lgamma", "aten.digamma"))


def test_a_user_registers_a_converter(forgetting, tmp_path):
    @register_converter(torch.ops.demo.softcap)
    def convert(call, x, cap):
        return call.mul(call.op("Tanh", call.div(x, cap)), cap)

    module = Function(lambda x: softcap(x, 0.5))
    assert_matches(load(module, (randn(3),)), module, (randn(3),), tmp_path)


def test_verification_is_against_torch_so_it_catches_a_wrong_converter(forgetting):
    register_converter("demo::softcap")(lambda call, x, cap: call.op("Tanh", x))
    with pytest.raises(VerificationError):
        load(Function(lambda x: softcap(x, 0.5)), (randn(3),)).verify()


@pytest.mark.parametrize(
    ("source", "inputs", "message"),
    [
        (nn.Dropout(0.5), (randn(3),), "call eval"),
        (nn.ReLU(), None, "give example_inputs"),
        (nn.Linear(2, 2), (randn(3),), "cannot trace"),
        (Function(lambda x: x.view(torch.int32)), (randn(3),), "reinterpreting"),
        (3, None, "cannot import a"),
    ],
)
def test_refusals_say_why(source, inputs, message):
    with pytest.raises(MeshwrightError, match=message):
        load(source, inputs)


def rewritten(path, ending, change):
    """A copy of an archive in which one member is changed."""
    copy = path.with_name("changed.pt2")
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(copy, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(ending) else old.read(name))
    return copy


@pytest.mark.parametrize(
    ("ending", "change", "message"),
    [
        (
            "weights_config.json",
            lambda data: data.replace(b'pickle": false', b'pickle": true'),
            "pickle",
        ),
        ("weight_1", lambda data: data[:-4], "needs more bytes"),
        ("model.json", lambda data: data[:99], "malformed"),
        (
            "model.json",
            lambda data: data.replace(b'"name": "ids"', b'"name": "?"'),
            "\\? has no type",
        ),
        (
            "model.json",
            lambda data: json.dumps({"schema_version": {"major": 3}}),
            "schema version 3",
        ),
        ("model.json", lambda data: data.replace(b'"as_int": 16', b'"as_int": 17', 1), "17"),
    ],
)
def test_a_damaged_archive_is_refused(ending, change, message, tmp_path):
    with pytest.raises(MeshwrightError, match=message):
        load(rewritten(saved(Tied(), (IDS,), tmp_path), ending, change))


def test_a_mangled_program_imports_or_is_refused(tmp_path):
    def mangle(data):
        document = json.loads(data)
        node = document["graph_module"]
        while (
            isinstance(node, dict | list)
            and node
            and (node is document["graph_module"] or generator.random() < 0.9)
        ):
            parent, key = (
                node,
                generator.choice(list(node) if isinstance(node, dict) else range(len(node))),
            )
            node = parent[key]
        parent[key] = generator.choice([None, -1, 0, 99, "x", [], {}, {"as_int": 3}])
        return json.dumps(document)

    generator, path = random.Random(0), saved(Tied(), (IDS,), tmp_path)
    refused = 0
    for _ in range(150):
        try:
            load(rewritten(path, "model.json", mangle))
        except MeshwrightError:
            refused += 1
    assert 0 < refused < 150  # Much of the JSON is metadata, which may be anything.


def test_a_fault_in_the_importer_is_not_blamed_on_the_file(tmp_path, monkeypatch):
    def broken(graph):
        raise TypeError("a bug of ours")

    path = saved(Tied(), (IDS,), tmp_path)
    monkeypatch.setattr("meshwright.frontend.fx.importer.remove_dead", broken)
    with pytest.raises(TypeError, match="a bug of ours"):
        load(path)


def test_an_output_that_no_node_gives_is_named(tmp_path):
    def without_last_node(data):
        document = json.loads(data)
        document["graph_module"]["graph"]["nodes"].pop()
        return json.dumps(document)

    with pytest.raises(MeshwrightError, match="used before its definition"):
        load(rewritten(saved(Tied(), (IDS,), tmp_path), "model.json", without_last_node))


def test_a_truncated_archive_is_refused(tmp_path):
    path = saved(Tied(), (IDS,), tmp_path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(MeshwrightError, match=r"not a whole \.pt2"):
        load(path)


def test_the_pickled_sample_inputs_are_never_read(tmp_path):
    path = rewritten(saved(Tied(), (IDS,), tmp_path), "model.pt", lambda data: b"not a pickle")
    assert load(path).verify().error < 1e-5
