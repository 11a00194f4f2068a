"""A bad model gets one clear message, exit status 1 and no output."""

import contextlib
import os
import random
import shutil

import numpy as np
import onnx
import pytest
from meshwright.api import MeshwrightError, load
from meshwright.frontend.onnx import import_onnx
from meshwright.frontend.onnx.limits import MAX_NESTING
from meshwright.ir.graph import graphs, walk
from meshwright.ir.verifier import verify
from onnx import helper
from support import opt_tool
from support.onnx_models import imported, onnx_model, saved

PORTS = "(float[B, 32] x) => (float[B, 32] y)"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4096\n"


def linear():
    return onnx_model(f"{PORTS} {{ y = MatMul(x, w) }}", w=(32, 32))


def external(folder, **entries):
    """A model with its weight in `weights.bin`, and then `entries` changed."""
    folder.mkdir(exist_ok=True)
    onnx.save(linear(), folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = str(entries.get(entry.key, entry.value))
    return saved(model, folder)


def refused(path, *words):
    outcome = opt_tool(path, "-o", path.parent / "out" / "m.onnx")
    [line] = outcome.err.splitlines()
    assert outcome.status == 1
    assert line.startswith(f"{path}: error: ")
    assert all(word in line for word in words), line
    assert not list(path.parent.glob("out/*"))


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda data: data[: len(data) // 2], "past the end"),
        (lambda data: b"", "the file is empty"),
        (lambda data: b"<!DOCTYPE html><title>Not found</title>", "not an ONNX model"),
        (lambda data: bytes(100) + data[100:], "corrupt"),
        (lambda data: POINTER, "git lfs pull"),
    ],
)
def test_a_damaged_model(tmp_path, edit, words):
    (tmp_path / "model.onnx").write_bytes(edit(linear().SerializeToString()))
    refused(tmp_path / "model.onnx", words)


@pytest.mark.parametrize("dims", [[32, 33], [2], [-32, -32], [1 << 40, 1 << 40]])
def test_a_weight_that_does_not_fit_its_shape(tmp_path, dims):
    model = linear()
    model.graph.initializer[0].dims[:] = dims
    refused(saved(model, tmp_path), "w: ", f"f32{dims}")


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda path: path.unlink(), "weights.bin is missing"),
        (lambda path: os.truncate(path, 100), "which has only 100"),
        (lambda path: path.write_bytes(POINTER), "git lfs pull"),
        (lambda path: (path.unlink(), path.mkdir()), "not a regular file"),
    ],
)
def test_a_damaged_side_file(tmp_path, edit, words):
    path = external(tmp_path)
    edit(tmp_path / "weights.bin")
    refused(path, "w: ", words)


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({"offset": 8}, "needs bytes 8 to 4104"),
        ({"offset": -8}, "not a byte count"),
        ({"length": 12}, "has 12 bytes of data"),
        ({"location": ""}, "names no valid file"),
    ],
)
def test_a_bad_reference_to_a_side_file(tmp_path, entries, words):
    refused(external(tmp_path, **entries), words)


def test_a_missing_side_file_can_be_left_until_it_is_read(tmp_path):
    path = external(tmp_path)
    (tmp_path / "weights.bin").unlink()
    [graph] = graphs(import_onnx(path, require_weights=False))
    with pytest.raises(MeshwrightError, match="cannot read weights"):
        graph.ops[0].weight.array()


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_weights_in_another_folder_are_read_only_if_it_is_named(tmp_path, way):
    external(tmp_path / "other")
    target = tmp_path / "other" / "weights.bin"
    location = {"relative": "../other/weights.bin", "absolute": target, "link": "link.bin"}[way]
    path = external(tmp_path / "model", location=location)
    (tmp_path / "model" / "link.bin").symlink_to(target)
    refused(path, "outside the model's folder", f"--weights-dir {target.parent}")
    assert opt_tool(path, "--weights-dir", target.parent, "--verify").status == 0


def test_a_hugging_face_cache_under_a_non_ascii_path(tmp_path):
    source = external(tmp_path / "source").parent
    blobs, snapshot = tmp_path / "模型 é" / "blobs", tmp_path / "模型 é" / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for name, digest in (("model.onnx", "a1"), ("weights.bin", "b2")):
        shutil.copy(source / name, blobs / digest)
        (snapshot / name).symlink_to(f"../../blobs/{digest}")
    written = onnx.load(load(snapshot / "model.onnx").save(tmp_path / "out.onnx"))
    assert written.graph.initializer[0].raw_data == (source / "weights.bin").read_bytes()
    assert opt_tool(snapshot / "model.onnx", "--verify").status == 0


@pytest.mark.parametrize(
    ("opset", "nodes", "words"),
    [
        (21, "a = Add(x, y) y = Neg(a)", "the graph has a cycle"),
        (21, "y = Add(x, nothing)", '"nothing" is used, but nothing defines it'),
        (21, "y = Neg(x) y = Abs(x)", '"y" is defined twice'),
        (21, "y = Add(x)", "operand B is required"),
        (21, "y = Reshape(x)", "needs a shape operand"),
        (21, "y = Softmax<axis=5>(x)", "axis 5 is out of range"),
        (21, 'y = Softmax<axis="last">(x)', "must be of type int"),
        (21, "y = MatMul(w, v)", "sizes 3 and 4 must be equal"),
        (99, "y = Neg(x)", "opset 99 is not supported"),
        (13, "y = Gelu(x)", "Gelu needs opset 20"),
        (5, "y = Tile(x, w, v)", "Tile of opset 5 is not supported"),
        (9, "y = Crop<border=[1]>(x)", "needs a border of 4 numbers"),
        (6, "y = Add<broadcast=1, axis=0>(x, x)", "is not supported"),
    ],
)
def test_an_invalid_graph(tmp_path, opset, nodes, words):
    model = onnx_model(f"{PORTS} {{ {nodes} }}", opset, w=(2, 3), v=(4, 5))
    refused(saved(model, tmp_path), words)


def calling(bodies):
    """A model that calls F0. `bodies` gives the nodes of F0, F1..."""
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    functions = [f"{header} F{i} (x) => (y) {{ {body} }}" for i, body in enumerate(bodies)]
    return onnx_model(f"{PORTS} {{ y = local.F0(x) }} {' '.join(functions)}")


def test_a_function_that_calls_itself(tmp_path):
    refused(saved(calling(["y = local.F1(x)", "y = local.F0(x)"]), tmp_path), "F0 calls itself")


def test_functions_that_expand_beyond_the_limit(tmp_path):
    doubling = [f"t = local.F{i + 1}(x) y = local.F{i + 1}(t)" for i in range(21)]
    refused(saved(calling([*doubling, "y = Neg(x)"]), tmp_path), "over 2,000,000 nodes")


def nested_loops(depth):
    """Each loop lengthens its value, so each body is imported more than once."""
    scalar, vector = helper.make_tensor_value_info, lambda name: scalar(name, 1, [None])
    node = helper.make_node("Concat", ["v0", "v0"], ["r0"], axis=0)
    for level in range(depth):
        inputs = [scalar(f"i{level}", 7, []), scalar(f"c{level}", 9, []), vector(f"v{level}")]
        body = helper.make_graph([node], "body", inputs, [inputs[1], vector(f"r{level}")])
        node = helper.make_node("Loop", ["n", "", f"v{level + 1}"], [f"r{level + 1}"], body=body)
    model = onnx_model(f"(int64 n, float[2] v{depth}) => (float[N] r{depth}) {{ }}")
    model.graph.node.append(node)
    return model


def test_nesting_up_to_the_limit_and_beyond(tmp_path):
    graph = imported(nested_loops(MAX_NESTING), tmp_path)
    assert sum(op.kind == "Loop" for op in walk(graph.block)) == MAX_NESTING
    refused(saved(nested_loops(MAX_NESTING + 1), tmp_path), f"more than {MAX_NESTING} deep")


def varied():
    text = """(float[B, S, 32] x, bool flag) => (float[B, S, 32] y) {
      shape = Shape(x) rows = Slice(shape, zero, two) t = Concat<axis=0>(rows, two, rest)
      r = Reshape(x, t) p = Transpose<perm=[0, 2, 1, 3]>(r) s = Softmax<axis=2>(p)
      a, b = Split<axis=3>(s) c = Concat<axis=3>(b, a) f = Reshape(c, shape)
      h = Cast<to=1>(half) m = MatMul(f, h) g = local.F<k=1>(m)
      n = com.microsoft.MultiHeadAttention<num_heads=2>(g, g, g)
      y = If(flag) <then_branch = a () => (float[B, S, 32] u) { u = MatMul(n, w) },
        else_branch = b () => (float[B, S, 32] u) { u = Neg(n) }> }
    <domain: "local", opset_import: ["": 12]>
    F <k> (x) => (y) { m = ReduceMean<axes=[1], keepdims: int = @k>(x) y = Sub(x, m) }"""
    numbers = {name: np.array([n]) for name, n in (("zero", 0), ("two", 2), ("rest", -1))}
    model = onnx_model(text, 12, w=(32, 32), **numbers)
    half = helper.make_tensor("half", onnx.TensorProto.FLOAT16, [32, 32], np.ones(1024))
    model.graph.initializer.append(half)
    return model


def mutated(data, structure, generator):
    data = bytearray(data)
    for _ in range(generator.randint(1, 2)):
        at = generator.choice(structure) % len(data)
        match generator.randrange(8):
            case 0:
                del data[at : at + generator.randint(1, 9)]
            case 1:
                data[at:at] = generator.randbytes(generator.randint(1, 9))
            case 2 | 3:
                data[at] ^= 1 << generator.randrange(8)
            case _:
                data[at] = generator.choice([0, 1, 2, 3, 7, 127, 255, *b"abcfghmnprstuxy"])
    return data


def test_fuzzed_models_import_or_are_refused(tmp_path):
    model, generator = varied(), random.Random(0)
    data, imports = model.SerializeToString(), 0
    # Changes inside the weights would test nothing.
    spans = [
        (data.index(model.graph.initializer[0].raw_data), 4096),
        (data.index(b"\x80x" * 9), 2048),
    ]
    structure = [i for i in range(len(data)) if not any(0 <= i - at < n for at, n in spans)]
    imported(model, tmp_path)
    for _ in range(int(os.environ.get("MESHWRIGHT_FUZZ", 800))):
        (tmp_path / "model.onnx").write_bytes(mutated(data, structure, generator))
        with contextlib.suppress(MeshwrightError):
            module = import_onnx(tmp_path / "model.onnx")
            verify(module)
            for op in walk(module.body.block):
                if op.kind == "Constant":
                    op.weight.array()
            imports += 1
    assert imports > 30
