"""Saving is repeatable, all or nothing, and loses nothing that was there."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from meshwright.api import MeshwrightError, load, parse
from meshwright.base.weights import File
from support import assert_close, export, opt_tool, run


@pytest.fixture
def llama():
    return export("llama", cache=True)


@pytest.fixture
def source(llama, tmp_path):
    """A copy of the export that a test may write over."""
    return shutil.copytree(llama.path.parent, tmp_path / "modèle") / "model.onnx"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_same_model(path, llama):
    assert_close(run(path, llama.feeds()), run(llama.path, llama.feeds()))


def test_saving_does_not_change_the_model(llama, tmp_path):
    model = load(llama.path)
    model.run("tp-shard", ranks=2)
    before = model.text()
    assert model.save(tmp_path / "a" / "m.onnx") == tmp_path / "a" / "m.plan.json"
    model.save(tmp_path / "b" / "m.onnx")
    assert model.text() == before
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_output_is_the_same_in_every_process(llama, tmp_path):
    for seed in "12":
        command = [sys.executable, "-m", "meshwright.api.opt_tool", llama.path, "--pass=tp-shard"]
        environment = os.environ | {"PYTHONHASHSEED": seed}
        subprocess.run([*command, "-o", tmp_path / seed / "m.onnx"], env=environment, check=True)
    assert contents(tmp_path / "1") == contents(tmp_path / "2")


def test_text_in_another_folder_keeps_the_weights(llama, tmp_path):
    text = load(llama.path).save(tmp_path / "text" / "m.mlir")
    assert text.stat().st_size < 100_000
    assert_same_model(load(text).save(tmp_path / "m.onnx"), llama)


def test_writing_over_the_input(source, llama):
    model = load(source)
    model.run("canonicalize")
    model.save(source)
    assert sorted(contents(source.parent)) == ["model.onnx", "model.onnx.data"]
    assert_same_model(source, llama)
    with pytest.raises(MeshwrightError, match="has changed since the model was loaded"):
        model.save(source.with_name("again.onnx"))


def test_weights_that_the_input_refers_to_are_left_alone(source, llama):
    text = load(source).save(source.with_suffix(".mlir"))
    weights = source.with_name("model.onnx.data").read_bytes()
    load(text).save(source)
    assert source.with_name("model.onnx.data").read_bytes() == weights
    assert_same_model(source, llama)


def test_a_model_whose_inline_weights_the_input_refers_to_is_not_replaced(llama, tmp_path):
    onnx.save(onnx.load(llama.path), inline := tmp_path / "m.onnx")
    text = load(inline).save(tmp_path / "m.mlir")
    with pytest.raises(MeshwrightError, match="holds weights that the input refers to"):
        load(text).save(inline)


def test_a_stale_plan_is_removed(llama, tmp_path):
    assert opt_tool(llama.path, "--pass=tp-shard", "-o", tmp_path / "m.onnx").status == 0
    assert (tmp_path / "m.plan.json").exists()
    assert opt_tool(llama.path, "-o", tmp_path / "m.onnx").status == 0
    assert not (tmp_path / "m.plan.json").exists()


def failed_import(cause):
    """What pybind11 raises if a signal arrives while it loads a module."""
    error = ImportError("initialization failed")
    error.__context__ = cause
    return error


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        (KeyboardInterrupt(), 130, ""),
        (failed_import(KeyboardInterrupt()), 130, ""),
        (failed_import(SystemExit(143)), 143, ""),
        (OSError(errno.ENOSPC, "No space left on device"), 1, "nothing was changed"),
    ],
)
def test_a_fault_while_writing_changes_nothing(source, monkeypatch, fault, status, message):
    def fail(*_):
        raise fault

    before = contents(source.parent)
    monkeypatch.setattr(File, "chunks", fail)
    for output in (source, source.parent / "new" / "folders" / "m.onnx"):
        outcome = opt_tool(source, "-o", output)
        assert (outcome.status, message in outcome.err) == (status, True)
        assert contents(source.parent) == before


@pytest.mark.parametrize("failing", range(4))
def test_a_fault_while_publishing_is_undone(source, monkeypatch, failing):
    before, calls, rename = contents(source.parent), iter(range(99)), Path.replace

    def flaky(path, target):
        if next(calls) == failing:
            raise OSError(errno.EIO, "Input/output error")
        return rename(path, target)

    monkeypatch.setattr(Path, "replace", flaky)
    assert opt_tool(source, "-o", source).status == 1
    assert contents(source.parent) == before


def test_an_interrupt_waits_until_all_files_are_published(source, llama, monkeypatch):
    rename = Path.replace

    def interrupted(path, target):
        signal.raise_signal(signal.SIGINT)
        return rename(path, target)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(Path, "replace", interrupted)
    status = opt_tool(source, "-o", source).status
    signal.signal(signal.SIGINT, previous)
    assert status == 130
    assert_same_model(source, llama)


def test_large_weights_in_memory_go_beside_the_text(tmp_path):
    text = """onnx.graph @main() {
      %w = onnx.Constant transpose(dense(f32, [200, 300], 1.5), [1, 0]) : f32[300, 200]
      onnx.return %w
    }"""
    saved = parse(text).save(tmp_path / "m.mlir")
    assert saved.stat().st_size < 300
    moved = shutil.copytree(tmp_path, tmp_path / "moved") / "m.mlir"
    found = run(load(moved).save(tmp_path / "m.onnx"), {})["w"]
    np.testing.assert_array_equal(found, np.full((300, 200), 1.5))


def test_a_failed_pass_is_not_saved(llama, tmp_path):
    model = load(llama.path)
    with pytest.raises(MeshwrightError):
        model.run("tp-shard{divide=nothing:0}")
    with pytest.raises(MeshwrightError, match="load the model again"):
        model.save(tmp_path / "m.onnx")
