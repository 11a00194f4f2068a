"""xDSL's own tools understand our ops, and we leave xDSL as it is."""

import io
import subprocess
import sys

import pytest
from meshwright.api import MeshwrightError, parse
from meshwright.base.registry import registry
from meshwright.dialects.quant.ops import QuantizeOp
from meshwright.dialects.tensor.standard import AttentionOp
from meshwright.ir.factors import factors_for
from meshwright.ir.graph import graphs
from meshwright.ir.lookup import dialect_ops
from meshwright.ir.text import parse_module, print_module
from xdsl.context import Context
from xdsl.dialects import get_all_dialects
from xdsl.dialects.builtin import Builtin
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.transforms.common_subexpression_elimination import CommonSubexpressionElimination
from xdsl.transforms.dead_code_elimination import DeadCodeElimination
from xdsl.utils.exceptions import VerifyException

EVERY_DIALECT = """onnx.graph @m(%x: f32[4, 8], %w: i8[2, 8, 3], %z: i8[2, 1]) attributes {mesh = {tp = 2}} {
  %s = onnx.Constant 0.5 : f32[]
  %q = quant.quantize %x, %s {to = i8} : i8[4, 8]
  %g = tensor.grouped_matmul_integer %q, %w, none, %z {sizes = [1, 3]} : i32[4, 3]
  %r = collective.all_reduce %g {over = "tp"} : i32[4, 3]
  %c = onnx.custom "my::Op" %r, none, %s {n = 1} : i32[4, 3]
  %y = memory.place %c {priority = 1.0} : i32[4, 3]
  onnx.return %y
}
"""  # noqa: E501


def graph_text(*lines, attributes=""):
    body = "\n".join(lines)
    return f"onnx.graph @m(%x: f32[4]) attributes {{{attributes}}} {{\n{body}\nonnx.return %y\n}}"


def kinds_after_stock_passes(*lines):
    module = parse(graph_text(*lines)).module
    for stock in (CommonSubexpressionElimination, DeadCodeElimination):
        stock().apply(Context(), module)
    module.verify()
    return [op.kind for op in graphs(module)[0].ops[:-1]]


def test_stock_passes_merge_and_remove_pure_ops():
    assert kinds_after_stock_passes(
        "%a = onnx.Relu %x : f32[4]",
        "%b = onnx.Relu %x : f32[4]",
        "%dead = onnx.Neg %x : f32[4]",
        "%y = onnx.Add %a, %b : f32[4]",
    ) == ["Relu", "Add"]


@pytest.mark.parametrize(
    ("op", "kinds"),
    [
        ("onnx.RandomNormalLike", ["RandomNormalLike"] * 2),
        ('onnx.custom "my::Unknown"', ["my::Unknown"] * 3),
        ('onnx.custom "com.microsoft::Gelu"', ["com.microsoft::Gelu"]),
        ("memory.place", ["memory.place"] * 3),
    ],
)
def test_stock_passes_respect_effects(op, kinds):
    lines = [f"%{name} = {op} %x : f32[4]" for name in ("a", "b", "dead")]
    assert kinds_after_stock_passes(*lines, "%y = onnx.Sub %a, %b : f32[4]") == [*kinds, "Sub"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%y = onnx.Add %x : f32[4]", "operand B is required"),
        ("%y = onnx.Relu %x : f32[5]", r"its type is f32\[4\]"),
        ("%y = quant.quantize %x {to = i8} : i8[4]", "Expected 2 or 3 operands"),
        ('%y = collective.all_reduce %x {over = "tp"} : f32[4]', 'no axis "tp"'),
    ],
)
def test_the_stock_verifier_refuses_invalid_ops(line, message):
    with pytest.raises(VerifyException, match=message):
        parse_module(graph_text(line)).verify()


def test_a_stock_context_reads_what_the_stock_printer_writes():
    stream, context = io.StringIO(), Context()
    Printer(stream).print_op(parse(EVERY_DIALECT).module)
    for dialect in (Builtin, *registry().dialects.values()):
        context.load_dialect(dialect)
    module = Parser(context, stream.getvalue()).parse_module()
    module.verify()
    assert print_module(module) == EVERY_DIALECT == parse(stream.getvalue()).text()


def test_our_dialects_have_names_that_xdsl_does_not():
    names = {dialect.name for dialect in registry().dialects.values()}
    assert names.isdisjoint(get_all_dialects())
    assert {cls.dialect_name() for cls in dialect_ops()} == names


def test_operands_and_attributes_have_names():
    [graph] = graphs(parse(EVERY_DIALECT).module)
    scale, quantize, *_ = graph.ops
    assert isinstance(quantize, QuantizeOp)
    assert (quantize.x, quantize.scale, quantize.zero) == (graph.block.args[0], scale.y, None)
    assert (quantize.to.name, quantize.saturate, quantize.axis) == ("I8", 1, None)
    q, k, v = graph.block.args
    attention = AttentionOp.make([q, k, v, None, k, v], [])
    assert (attention.mask, attention.past_key, attention.past_value) == (None, k, v)


def test_a_second_row_for_an_op_is_refused():
    with pytest.raises(MeshwrightError, match="Relu already has the trait HasFactors"):
        factors_for("Relu")(print)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ("split = 3", '"split" must be a map from names to'),
        ('split = {x = {axis = 0, over = "tp", ranges = [[[0, 4]]]}}', 'the split of "x" needs'),
        ("divided = 3", '"divided" must be of type strings'),
        ('devices = "all"', '"devices" must be of type ints'),
        ("accumulation = 0", "micro-batches, 1 or more"),
        ('memory = {budget = "1g"}', '"memory" must be numbers of bytes'),
        ("opsets = [1]", '"opsets" must be a map'),
        ("metadata = {doc_string = 1}", '"metadata" must be fields'),
    ],
)
def test_graph_attributes_have_types(attributes, message):
    with pytest.raises(MeshwrightError, match=message):
        parse(graph_text("%y = onnx.Relu %x : f32[4]", attributes=attributes))


@pytest.mark.parametrize("mesh", ["", "mesh = {cp = 2}", "mesh = {tp = 3}"])
def test_a_sharding_must_fit_the_mesh(mesh):
    line = "%y = onnx.Relu %x : f32[4] shard<tp, 0 = [0:1 | 1:2] of 2 x 2>"
    with pytest.raises(MeshwrightError, match="needs a mesh with tp = 2"):
        parse(graph_text(line, attributes=mesh))


def test_importing_the_compiler_changes_no_class_of_xdsl():
    script = """
import xdsl.ir, xdsl.parser, xdsl.printer
modules = (xdsl.ir, xdsl.parser, xdsl.printer)
classes = [each for module in modules for each in vars(module).values() if isinstance(each, type)]
def members():
    return [{k: v for k, v in vars(each).items() if k != "__annotations__"} for each in classes]
before = members()
from meshwright.api import load
load("examples/tiny_llama.onnx").run("tp-shard")
assert members() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
