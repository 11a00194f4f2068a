"""The manual's samples, commands, links and generated pages are right."""

import argparse
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from meshwright.api import parse, run_tool
from meshwright.api.flags import make_parser
from meshwright.frontend.fx.registry import CONVERTERS
from meshwright.rewrite.pipeline import parse_pipeline
from support import mpi, opt_tool
from xdsl.xdsl_opt_main import xDSLOptMain

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *(ROOT / "docs").glob("*.md")])
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
PROGRAMS = "opt-tool|meshwright-run|mpiexec|mlir-opt|xdsl-opt|hf|make|pip|pytest|python"
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.M | re.S)


def fenced(page, language):
    return [body for kind, body in FENCE.findall(page.read_text("utf-8")) if kind == language]


def spans(page):
    """The code within a page's sentences and tables."""
    return re.findall(r"`([^`]+)`", FENCE.sub("", page.read_text("utf-8")))


def commands(page):
    """Those of the `sh` blocks, and those that a written page has within its sentences."""
    lines = [
        line for block in fenced(page, "sh") for line in block.replace("\\\n", " ").splitlines()
    ]
    if "\nGenerated from the code" not in page.read_text("utf-8"):
        lines += [span for span in spans(page) if re.match(f"({PROGRAMS})\\s", span)]
    split = (shlex.split(part, comments=True) for line in lines for part in line.split("&&"))
    return [words for words in split if words]


def pages_with(find):
    return pytest.mark.parametrize("page", list(filter(find, PAGES)), ids=lambda page: page.name)


@pytest.fixture(scope="module")
def demo_checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    runpy.run_path(str(ROOT / "examples" / "make_tiny_checkpoint.py"))["main"](folder)
    return folder


@pytest.fixture
def workspace(tmp_path, monkeypatch, demo_checkpoint):
    """A folder with the files that the manual names. Tiny models stand for those of the hub."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copytree(demo_checkpoint, "smollm2")
    shutil.copy("examples/tiny_llama.onnx", "model.onnx")
    ids = np.arange(12).reshape(2, 6)
    np.savez("feeds.npz", input_ids=ids, attention_mask=np.ones_like(ids))
    Path("text.txt").write_text((ROOT / "README.md").read_text("utf-8")[:1500], "utf-8")

    def download(repository, **_):
        if "FLUX" not in repository:
            return "smollm2"
        pytest.importorskip("support.diffusion").save("flux", "flux/transformer")
        return "flux"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)


def run_model(arguments):
    """meshwright-run, with stand-ins wherever it would need a GPU."""
    program = ["-m", "meshwright.api.run_tool"]
    if {"cuda", "tensorrt", "--triton"} & set(arguments):
        pytest.importorskip("nccl.bindings", reason="the bindings exist for Linux only")
        from support import stand_ins

        if not stand_ins.runtime.cudaGetDeviceCount()[0]:
            pytest.skip("a real driver would be given the stand-ins' addresses")
        program = ["-P", stand_ins.__file__]
    elif "--processes" not in arguments:
        assert run_tool.run_tool(arguments) == 0
        return
    done = subprocess.run([sys.executable, *program, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


class Parsed(Exception):
    pass


def start_script(script, arguments, monkeypatch):
    """Benchmarks take minutes, so a script is imported, and stopped once it has read its flags."""
    path, parse_args = ROOT / script, argparse.ArgumentParser.parse_args

    def stop(parser):
        parse_args(parser, arguments)
        raise Parsed

    with monkeypatch.context() as patch:
        patch.syspath_prepend(path.parent)
        patch.setattr(argparse.ArgumentParser, "parse_args", stop)
        if ".parse_args()" in path.read_text("utf-8"):
            with pytest.raises(Parsed):
                runpy.run_path(str(path), run_name="__main__")
        else:
            runpy.run_path(str(path))


def run_command(words, monkeypatch):
    match words:
        case ["opt-tool", *arguments]:
            outcome = opt_tool(*arguments)
            assert outcome.status == 0, outcome.err
        case ["meshwright-run", *arguments]:
            run_model(arguments)
        case ["mpiexec", "-n", count, "meshwright-run", *arguments]:
            if not mpi.needs_mpi.args[0]:
                done = mpi.launch(".", count, ["-m", "meshwright.api.run_tool", *arguments])
                assert done.returncode == 0, done.stderr
        case ["xdsl-opt", *arguments]:
            xDSLOptMain(args=arguments).run()
        case ["mlir-opt", *_]:
            if shutil.which("mlir-opt"):
                subprocess.run(words, check=True)
        case ["hf", "download", *arguments]:
            from huggingface_hub.cli import download, hf

            asked = []
            monkeypatch.setattr(
                download, "snapshot_download", lambda **request: asked.append(request) or "smollm2"
            )
            hf.app(["download", *arguments], standalone_mode=False)
            assert [Path(request["local_dir"]).name for request in asked] == ["smollm2"]
        case ["python", script, *arguments]:
            start_script(script, arguments, monkeypatch)
        # The rest would change the environment, or start these tests. test_install.py runs pip.
        case ["make", target]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text("utf-8")
        case ["pytest", *_, path]:
            assert (ROOT / path).exists()
        case ["pip", "install" | "uninstall", *packages]:
            for extras in re.findall(r"^\.\[(.*)\]$", "\n".join(packages), re.M):
                assert set(extras.split(",")) <= set(PROJECT["optional-dependencies"])
        case _:
            pytest.fail("the tests cannot run this command")


@pages_with(lambda page: commands(page) or fenced(page, "python"))
def test_commands_and_then_python_samples_run(page, workspace, monkeypatch, capsys):
    for words in commands(page):
        print(shlex.join(words))
        run_command(words, monkeypatch)
    for sample in fenced(page, "python"):
        if "meshwright.api" in sample:  # The others are parts of source files.
            with mock.patch.dict(CONVERTERS):
                exec(sample, {"__name__": __name__})
    if page.name == "README.md":
        printed = capsys.readouterr().out
        assert "France is Paris." in printed and "verified 1 output on 2 ranks" in printed


def test_the_demo_answers_its_question(workspace, capsys):
    assert opt_tool("smollm2", "--pass=tp-shard", "--ranks=3", "-o", "out/m.onnx").status == 0
    shutil.rmtree("smollm2")
    assert run_tool.run_tool(["out/m.plan.json", "--chat", "What is the capital of France?"]) == 0
    assert capsys.readouterr().out == "The capital of France is Paris.\n"


def test_no_command_hides_in_a_block_that_is_not_run():
    for page in PAGES:
        for kind, body in FENCE.findall(page.read_text("utf-8")):
            assert kind == "sh" or not re.search(rf"^(\$ )?({PROGRAMS}) ", body, re.M), page.name


def test_flags_and_pipelines_within_sentences_exist():
    parsers = (make_parser(), run_tool.make_parser()[0])
    known = {flag for parser in parsers for flag in parser._option_string_actions}
    # These two pages also give the flags of other programs.
    for page in (page for page in PAGES if page.stem not in ("polygraphy", "benchmarks")):
        for span in spans(page):
            if flag := re.match(r"--[\w-]+", span):
                assert flag[0] in known, f"{page.name}: {span}"
            elif re.match(r"[a-z-]+\{.*\}", span) and "FILE" not in span:
                parse_pipeline(span)


def test_the_sample_machine_is_read(workspace):
    [machine] = fenced(ROOT / "docs" / "auto-shard.md", "json")
    Path("machine.json").write_text(machine)
    flags = ("--pass=tp-shard", "--ranks=3", "--machine=machine.json", "--dry-run")
    plan = json.loads(opt_tool("model.onnx", *flags).out)
    assert sorted(plan["estimate"]["gpus"]) == ["a100", "a100", "mine"]


@pages_with(lambda page: fenced(page, "mlir"))
def test_ir_samples_verify_and_round_trip(page):
    for sample in fenced(page, "mlir"):
        text = parse(sample).text()
        assert "onnx.graph" in text and parse(text).text() == text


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
    needed = PROJECT["dependencies"]
    [block] = (b for b in fenced(ROOT / "docs" / "gpu.md", "sh") if "--no-deps" in b)
    assert re.findall("'(.*?)'", block) == [n for n in needed if not n.startswith("onnxruntime")]


def test_the_help_starts_with_examples_and_leaves_out_other_spellings(capsys):
    with pytest.raises(SystemExit):
        run_tool.run_tool(["--help"])
    for text in (capsys.readouterr().out, make_parser().format_help()):
        assert text.index("examples:") < text.index("\nto ") and "--mlir-" not in text


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="they list the ops of onnx 1.24")
def test_generated_pages_are_current():
    for name, text in runpy.run_path(ROOT / "docs" / "generate.py")["pages"]().items():
        assert (ROOT / "docs" / name).read_text("utf-8") == text, "run python docs/generate.py"
