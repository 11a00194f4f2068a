"""The manual's samples, commands, links and generated pages are right."""

import re
import runpy
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from meshwright.api import parse
from meshwright.api.flags import make_parser
from meshwright.api.run_tool import run_tool
from support import opt_tool
from xdsl.xdsl_opt_main import xDSLOptMain

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *(ROOT / "docs").glob("*.md")])


def fenced(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def pages_with(language):
    found = [page for page in PAGES if fenced(page, language)]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.name)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A folder in which `model.onnx` is a tiny export, and `feeds.npz` fits it."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copy(ROOT / "examples" / "tiny_llama.onnx", tmp_path / "model.onnx")
    ids = np.arange(12).reshape(2, 6)
    np.savez(tmp_path / "feeds.npz", input_ids=ids, attention_mask=np.ones_like(ids))
    monkeypatch.chdir(tmp_path)


def make_demo_checkpoint(folder):
    runpy.run_path(str(ROOT / "examples" / "make_tiny_checkpoint.py"))["main"](folder)


def test_the_demo_answers_its_question(workspace, capsys):
    make_demo_checkpoint("tiny")
    assert opt_tool("tiny", "--pass=tp-shard", "--ranks=3", "-o", "out/m.onnx").status == 0
    shutil.rmtree("tiny")
    assert run_tool(["out/m.plan.json", "--chat", "What is the capital of France?"]) == 0
    assert capsys.readouterr().out == "The capital of France is Paris.\n"


@pages_with("mlir")
def test_ir_samples_verify_and_round_trip(page):
    for sample in fenced(page, "mlir"):
        text = parse(sample).text()
        assert "onnx.graph" in text and parse(text).text() == text


@pages_with("sh")
def test_commands_succeed(page, workspace):
    """Installation and MPI have tests of their own. The demo's checkpoint stands for SmolLM2."""
    if "opt-tool smollm2" in page.read_text("utf-8"):
        make_demo_checkpoint("smollm2")
    for block in fenced(page, "sh"):
        for line in block.replace("\\\n", " ").splitlines():
            command, *arguments = shlex.split(line, comments=True) or [""]
            if command == "opt-tool":
                outcome = opt_tool(*arguments)
                assert outcome.status == 0, f"{line}\n{outcome.err}"
            elif command == "meshwright-run":
                assert run_tool(arguments) == 0, line
            elif command == "xdsl-opt":
                xDSLOptMain(args=arguments).run()
            elif command == "mlir-opt" and shutil.which(command):
                subprocess.run([command, *arguments], check=True)
            else:
                assert command in ("", "make", "pip", "python", "mpiexec", "mlir-opt"), line


@pytest.mark.parametrize("name", ["README.md", "docs/python-api.md"])
def test_the_first_python_sample_runs(name, workspace, capsys):
    exec(fenced(ROOT / name, "python")[0], {})
    assert "verified 1 output on 2 ranks" in capsys.readouterr().out


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.M | re.S)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
                slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert anchor in slugs, f"{page.name}: {path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [p.name for p in PAGES[1:] if f"docs/{p.name}" not in readme] == []


def test_the_install_beside_the_gpu_build_has_every_other_dependency():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    [block] = (b for b in fenced(ROOT / "docs" / "gpu.md", "sh") if "--no-deps" in b)
    assert re.findall("'(.*?)'", block) == [n for n in needed if not n.startswith("onnxruntime")]


def test_the_help_starts_with_examples_and_leaves_out_other_spellings(capsys):
    with pytest.raises(SystemExit):
        run_tool(["--help"])
    for text in (capsys.readouterr().out, make_parser().format_help()):
        assert text.index("examples:") < text.index("\nto ") and "--mlir-" not in text


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="they list the ops of onnx 1.24")
def test_generated_pages_are_current():
    for name, text in runpy.run_path(ROOT / "docs" / "generate.py")["pages"]().items():
        assert (ROOT / "docs" / name).read_text("utf-8") == text, "run python docs/generate.py"
