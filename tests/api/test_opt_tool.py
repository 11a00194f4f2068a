"""The command's behaviour at its edges: usage, bad input, terminals and pipes."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from meshwright import api
from meshwright.api import compilation, progress
from meshwright.api.flags import FLAGS
from meshwright.base.registry import registry
from support import export, opt_tool, run

RELU = 'onnx.graph @main(%"é": f32[4]) {\n  %y = onnx.Relu %"é" : f32[4]\n  onnx.return %y\n}\n'


def reading(path, offset=0):
    constant = f'%w = onnx.Constant file("{path}", {offset}) : f32[2]'
    return f"onnx.graph @main() {{\n{constant}\nonnx.return %w\n}}"


@pytest.mark.parametrize(
    "arguments",
    [
        "--bogus",
        "--pass=bogus",
        "--ranks 0",
        "--ranks 1000000",
        "--target tpu",
        "-o m.txt",
        "-o m.mlir --split-input-file",
        "--dry-run --verify",
        "--weights-dir no/such/folder",
    ],
)
def test_bad_usage_is_one_line_and_status_2(arguments):
    status, out, err = opt_tool(*arguments.split(), stdin=RELU)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("opt-tool: error: ")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.onnx", None, "No such file"),
        ("binary.mlir", b"\x08\x0a\x12\xff\x80", "not UTF-8 text"),
        ("empty.mlir", b"", "the module has 0"),
        ("two.mlir", (RELU + RELU.replace("main", "other")).encode(), "the module has 2"),
        ("missing.mlir", reading("w.bin").encode(), "cannot read weights"),
        ("short.mlir", reading("short.mlir", 999).encode(), "needs bytes 999 to 1007"),
        ("folder.mlir", reading(".").encode(), "not a regular file"),
    ],
)
def test_bad_input_names_the_file_and_writes_nothing(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    status, _, err = opt_tool(tmp_path / name, "-o", tmp_path / "out" / "m.onnx")
    assert (status, err.startswith(str(tmp_path / name)), message in err) == (1, True, True)
    assert not (tmp_path / "out").exists()


def test_an_output_path_that_is_taken(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "folder.onnx").mkdir()
    for output in ("file/m.onnx", "folder.onnx"):
        status, _, err = opt_tool("-o", tmp_path / output, stdin=RELU)
        assert (status, "cannot write" in err) == (1, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_marks_and_crlf_read_as_clean_text(encoding):
    assert opt_tool(stdin=RELU.replace("\n", "\r\n").encode(encoding)) == (0, RELU, "")


@pytest.mark.parametrize("path", ["../other/w.bin", "{other}/w.bin", "link.bin"])
def test_text_reads_outside_its_folder_only_where_allowed(tmp_path, path):
    for folder in ("text", "other"):
        (tmp_path / folder).mkdir()
    other, text = tmp_path / "other", tmp_path / "text" / "m.mlir"
    np.array([1, 2], "f").tofile(other / "w.bin")
    text.with_name("link.bin").symlink_to(other / "w.bin")
    text.write_text(reading(path.format(other=other)))
    status, _, err = opt_tool(text)
    assert (status, f"--weights-dir {other}" in err) == (1, True)
    assert opt_tool(text, "--weights-dir", other, "-o", tmp_path / "m.onnx").status == 0
    assert run(tmp_path / "m.onnx", {})["w"].tolist() == [1, 2]


def test_piped_text_finds_the_weights_of_its_model(tmp_path):
    model, source = onnx.load(export("llama", cache=True).path), tmp_path / "source.onnx"
    onnx.save(model, source, save_as_external_data=True, location="any name.bin")
    assert opt_tool("-o", tmp_path / "m.onnx", stdin=opt_tool(source).out) == (0, "", "")


def test_wrong_expectations_fail_both_ways():
    text = RELU.replace("Relu", "Rleu").replace("{\n", "{ // expected-remark {{hello}}\n")
    status, _, err = opt_tool("--verify-diagnostics", stdin=text)
    assert status == 1
    assert "<stdin>:2:8: error: unexpected error: unknown op" in err
    assert 'expected remark "hello" was not produced' in err


def test_every_pass_is_listed():
    lines = opt_tool("--list-passes").out.splitlines()
    assert [line.split()[0] for line in lines if line[0] != " "] == sorted(registry().passes)


def test_a_dry_run_needs_no_weights_and_predicts_the_files(tmp_path):
    source = export("llama", cache=True).path
    alone = shutil.copy(source, tmp_path)
    arguments = ("--pass=tp-shard", "--ranks", 4, "-o", tmp_path / "out" / "m.onnx")
    plan = json.loads(opt_tool(alone, "--dry-run", *arguments).out)
    assert not (tmp_path / "out").exists()
    assert opt_tool(source, *arguments).status == 0
    assert plan.pop("bytes") == {p.name: p.stat().st_size for p in tmp_path.glob("out/*.data")}
    written = json.loads((tmp_path / "out" / "m.plan.json").read_text())
    assert written.pop("marks")  # They depend on the weights.
    assert plan == written


def test_a_bug_is_one_line_unless_a_traceback_is_asked_for(monkeypatch):
    monkeypatch.setattr(compilation, "stamped_text", lambda *_, **__: 1 / 0)
    monkeypatch.delenv("MESHWRIGHT_TRACEBACK", raising=False)
    status, _, err = opt_tool(stdin=RELU)
    assert (status, err.count("\n"), "internal error: ZeroDivisionError" in err) == (1, 1, True)
    monkeypatch.setenv("MESHWRIGHT_TRACEBACK", "1")
    with pytest.raises(ZeroDivisionError):
        opt_tool(stdin=RELU)


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "meshwright.api.opt_tool"]
    done = subprocess.run(command, input=RELU.encode(), stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_progress_shows_on_a_terminal_only(monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    with progress.progress_bar("write") as update:
        assert update is None
    screen.isatty = lambda: True
    with progress.progress_bar("write") as update:
        update(1_000_000, 4_000_000)
        for _ in range(600):
            if "1.0 MB of 4.0 MB" in screen.getvalue():
                break
            time.sleep(0.05)
    assert "1.0 MB of 4.0 MB" in screen.getvalue()


def test_heavy_libraries_are_imported_only_when_used():
    script = (
        "import sys; from meshwright.api import *; from meshwright.api.opt_tool import opt_tool\n"
        "opt_tool([])\n"
        "print(*{'torch', 'onnxruntime', 'mpi4py', 'rich'} & {*sys.modules}, end='')"
    )
    done = subprocess.run([sys.executable, "-c", script], input=RELU.encode(), capture_output=True)
    assert (done.returncode, done.stdout.decode()) == (0, RELU)


def test_the_manual_has_every_flag_and_public_name():
    docs = Path(__file__).parents[2] / "docs"
    flags = [name for group in FLAGS.values() for names, _ in group for name in names]
    for page, names in (("commands.md", flags[1:]), ("python-api.md", api.__all__)):
        text = (docs / page).read_text()
        assert [name for name in names if not re.search(rf"`{name}[`( =]|## {name}\n", text)] == []
