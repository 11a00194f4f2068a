"""MLIR's and xDSL's tools read the generic form, and what they print comes back whole."""

import io
import shutil
import subprocess
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import NamedTemporaryFile

import pytest
from meshwright.api import MeshwrightError, load, parse
from meshwright.api.universe import UNIVERSE
from meshwright.base.registry import registry
from support import opt_tool
from xdsl.xdsl_opt_main import xDSLOptMain

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "compatibility" / "19ea2e0"

NAMES = r"""onnx.graph @"a b"(%"in/é": f32[B, "n + 1"], %x_1: i8[4], %0: f32[]) attributes {conditions = ["x_1.shape[0] <= 4"]} {
  %"/enc/Relu_0" = onnx.Relu %"in/é" : f32[B, "n + 1"] loc("say \"é\""("net.py":12:0))
  %$ff, %1 = onnx.custom "my::Op" %"/enc/Relu_0", none, %0 {text = "a > b // ]"} : f32[2], f32[2] loc(""("y"))
  %arg0 = quant.dequantize %x_1, %0 : f32[4] loc("plain"("net.py":13:0))
  onnx.return %1 as "y", %arg0 loc("net.py":14:0)
} loc("net.py":1:0)
"""  # noqa: E501


def mlir_opt(text, *flags):
    if shutil.which("mlir-opt") is None:
        pytest.skip("needs mlir-opt, which conda-forge has in the package mlir")
    command = ["mlir-opt", "--allow-unregistered-dialect", *flags]
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout


def xdsl_opt(text, *flags):
    with NamedTemporaryFile(suffix=".mlir") as file, redirect_stdout(io.StringIO()) as out:
        Path(file.name).write_text(text, "utf-8")
        xDSLOptMain(args=[file.name, *flags]).run()
    return out.getvalue()


tools = pytest.mark.parametrize("tool", [mlir_opt, xdsl_opt])


@pytest.mark.parametrize(
    ("tool", "flags"),
    [
        (mlir_opt, []),
        (mlir_opt, ["--mlir-print-debuginfo"]),
        (mlir_opt, ["--mlir-print-op-generic", "--strip-debuginfo", "--canonicalize"]),
        (xdsl_opt, []),
        (xdsl_opt, ["--print-debuginfo", "--print-op-generic"]),
    ],
)
def test_names_and_locations_come_back(tool, flags):
    generic = opt_tool("--print-generic", "--print-debuginfo", stdin=NAMES).out
    assert opt_tool("--print-debuginfo", stdin=tool(generic, *flags)).out == NAMES


@tools
@pytest.mark.parametrize("name", ["control", "quant", "grouped", "budget", "cp-shard-propagate"])
def test_every_dialect_comes_back(tool, name):
    model = load(STORED / f"{name}.mlir")
    assert parse(tool(model.text(generic=True))).text() == model.text()


@tools
def test_a_pipeline_writes_the_same_files(tool, tmp_path):
    model = load(ROOT / "examples" / "tiny_llama.onnx")
    model.run("tp-shard,pp-shard")
    for name, each in (("a", model), ("b", parse(tool(model.text(generic=True))))):
        each.save(tmp_path / name / "m.onnx", flush=False)
    a, b = ({p.name: p.read_bytes() for p in (tmp_path / name).iterdir()} for name in "ab")
    assert len(a) > 4 and a == b


@tools
def test_stale_offsets_are_still_refused(tool, tmp_path):
    source = shutil.copy(ROOT / "examples" / "tiny_llama.onnx", tmp_path)
    text = tool(load(source).text(generic=True))
    with open(source, "ab") as file:
        file.write(b"more")
    with pytest.raises(MeshwrightError, match="has changed since this text was printed"):
        parse(text)


def test_names_do_not_keep_xdsl_from_merging_ops():
    model = parse("""onnx.graph @m(%x: f32[4]) {
      %a = onnx.Relu %x : f32[4] loc("first")
      %b = onnx.Relu %x : f32[4] loc("second")
      %y = onnx.Add %a, %b : f32[4]
      onnx.return %y
    }""")
    assert "onnx.Add %a, %a" in parse(xdsl_opt(model.text(generic=True), "-p", "cse")).text()


def test_xdsl_is_told_the_names_that_the_dialects_have():
    assert [*UNIVERSE.all_dialects] == [each.name for each in registry().dialects.values()]


@pytest.mark.parametrize(
    ("written", "printed"),
    [
        ("#late", '"n"("a.py":3:4)'),
        ('callsite("n" at "a.py":3:4)', '"n"("a.py":3:4)'),
        ('fused<"why">[unknown, "n", "m"("a.py":3:4 to :9)]', '"n"("a.py":3:4)'),
        ('"a.py":3', '"a.py":3:0'),
        ('"n"', '"n"("<stdin>":2:1)'),
    ],
)
def test_every_form_of_location_is_read(written, printed):
    text = f"onnx.graph @m(%x: f32[4]) {{\n%y = onnx.Relu %x : f32[4] loc({written})\n"
    text += 'onnx.return %y\n}\n#line = loc("a.py":3:4)\n#late = loc("n"(#line))\n'
    assert f"f32[4] loc({printed})\n" in opt_tool("--print-debuginfo", stdin=text).out


@pytest.mark.parametrize(
    ("ending", "message"),
    [("", "the location #a is not defined"), ("#a = loc(#a)", "nested more than")],
)
def test_a_location_that_leads_nowhere_is_an_error(ending, message):
    with pytest.raises(MeshwrightError, match=message):
        parse(f"onnx.graph @m(%x: f32[4]) {{\nonnx.return %x loc(#a)\n}}\n{ending}")


def test_messages_point_into_the_text_and_not_at_the_origin():
    outcome = opt_tool(stdin=NAMES.replace("f32[4] loc", "f32[5] loc"))
    assert outcome.err.startswith("<stdin>:4:3: error:")
