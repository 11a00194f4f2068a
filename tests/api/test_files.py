"""No command loses a file or mixes two up, whatever it is asked."""

import errno
import json
import os
import re
import shutil
import stat
from pathlib import Path

import numpy as np
import onnx
import pytest
from meshwright.api import MeshwrightError, Runner, load, parse
from meshwright.api.run_tool import run_tool
from meshwright.base.staging import staged
from meshwright.runtime.processes import mpi
from meshwright.runtime.session import GPU_INSTALL
from support import opt_tool, run

FEEDS = {"x": np.linspace(-1, 1, 128, dtype="f").reshape(2, 64)}
SHARD = ("--pass=tp-shard", "--ranks=2")


def mlp(seed=1):
    """Every seed gives files of the same sizes."""
    return f"""onnx.graph @main(%x: f32[2, 64]) {{
      %up = onnx.Constant random({seed}) : f32[64, 256]
      %down = onnx.Constant random({seed + 100}) : f32[256, 64]
      %h = onnx.MatMul %x, %up : f32[2, 256]
      %a = onnx.Relu %h : f32[2, 256]
      %y = onnx.MatMul %a, %down : f32[2, 64]
      onnx.return %y
    }}"""


def compile_to(output, *flags, seed=1):
    outcome = opt_tool("-o", output, *flags, stdin=mlp(seed))
    assert outcome.status == 0, outcome.err
    return Path(output)


def result(path):
    return run(Path(path), FEEDS)["y"].tolist()


def contents(folder="."):
    return {str(p): p.is_file() and p.read_bytes() for p in Path(folder).rglob("*")}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("feeds.npz", **FEEDS)


@pytest.mark.parametrize("other", ["old.onnx", "m.onnx.bak", "m.old", "m.mlir"])
@pytest.mark.parametrize("over_itself", [True, False])
def test_a_side_file_that_another_model_names_stays(other, over_itself):
    compile_to("m.onnx")
    if other == "m.mlir":
        load("m.onnx").save(other)
    else:
        shutil.copy("m.onnx", other)
    weights = Path("m.onnx.data").read_bytes()
    for _ in range(2):
        source = ["m.onnx", "--pass=quantize{format=int8}"] if over_itself else []
        compile_to("m.onnx", *source, seed=2)
    assert Path("m.onnx.data").read_bytes() == weights
    assert sorted(map(str, Path().glob("*.data"))) == ["m.onnx.1.data", "m.onnx.data"]
    result("m.onnx")


def test_a_side_file_that_a_model_in_the_folder_above_names_stays():
    model = onnx.load(compile_to("sub/m.onnx"))
    Path("sub/m.onnx.data").unlink()
    onnx.save(model, "top.onnx", save_as_external_data=True, location="sub/m.onnx.data")
    expected = result("top.onnx")
    compile_to("sub/m.onnx", seed=2)
    assert result("top.onnx") == expected


@pytest.mark.parametrize("flags", [(), SHARD])
def test_a_runner_refuses_files_that_were_replaced_before_it_opened_them(flags):
    compile_to("m.onnx", *flags)
    entry = "m.plan.json" if flags else "m.onnx"
    with Runner(entry) as waiting, Runner(entry) as running:
        expected = running.run(FEEDS)["y"].tolist()
        compile_to("m.onnx", *flags, seed=2)
        assert running.run(FEEDS)["y"].tolist() == expected
        with pytest.raises(MeshwrightError, match="has changed since the model was loaded"):
            waiting.run(FEEDS)


@pytest.mark.parametrize("form", ["saved", "piped", "text"])
def test_stale_text_is_refused(form):
    source = compile_to("a/m.onnx")
    text = Path("m.mlir")
    if form == "saved":
        load(source).save(text)
    else:
        text.write_text(opt_tool(source).out if form == "piped" else load(source).text())
    text.write_text(opt_tool(text).out)
    compile_to(source)
    assert opt_tool(text, "--verify").status == 0
    compile_to(source, seed=2)
    status, _, err = opt_tool(text, "--verify")
    assert (status, "m.onnx.data has changed since this text was printed" in err) == (1, True)


@pytest.mark.parametrize(
    ("taken", "replaced"),
    [
        ("a/m_tp2_rank1.onnx", "a/m_tp2_rank0.onnx"),
        ("a/m_tp2_rank1.onnx.data", "a/m_tp2_rank0.onnx.data"),
        ("b/m_tp2_rank1.onnx", "a/m_tp2_rank1.onnx"),
        ("b/m_tp2_rank1.onnx.data", "a/m_tp2_rank1.onnx.data"),
        ("unmarked", "a/m_tp2_rank1.onnx.data"),
    ],
)
def test_a_file_from_another_rank_or_run_is_refused(taken, replaced):
    compile_to("a/m.onnx", *SHARD)
    compile_to("b/m.onnx", *SHARD, seed=2)
    Path("unmarked").write_bytes(bytes(1 << 18))
    shutil.copy(taken, replaced)
    with pytest.raises(MeshwrightError, match=f"^{replaced}: error: is not the"):
        Runner("a/m.plan.json")


def test_a_lone_model_knows_its_side_file():
    compile_to("a/m.onnx")
    shutil.copy(f"{compile_to('b/m.onnx', seed=2)}.data", "a")
    for read in (Runner, load):
        with pytest.raises(MeshwrightError, match=r"a/m\.onnx\.data.*is not the side file"):
            read("a/m.onnx")


def test_a_model_that_another_tool_has_saved_anew_still_runs():
    expected, model = result(compile_to("m.onnx")), onnx.load("m.onnx")
    Path("m.onnx.data").unlink()
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.onnx.data")
    assert result("m.onnx") == result(load("m.onnx").save("n.onnx")) == expected


def test_an_older_model_that_a_plan_leaves_in_place_gets_a_warning():
    assert "warning" not in opt_tool("-o", "m.onnx", *SHARD, stdin=mlp()).err
    old = result(compile_to("m.onnx"))
    err = opt_tool("-o", "m.onnx", *SHARD, stdin=mlp(2)).err
    assert "m.onnx: warning: stays as it was" in err and "run m.plan.json" in err
    assert result("m.onnx") == old


def test_a_plan_without_marks_runs():
    compile_to("m.onnx", *SHARD)
    expected, plan = result("m.plan.json"), json.loads(Path("m.plan.json").read_bytes())
    del plan["marks"]
    Path("m.plan.json").write_text(json.dumps(plan))
    assert result("m.plan.json") == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--pass=tp-shard -o out/m.onnx --emit-hints out/m.plan.json", "both --emit-hints and -o"),
        ("--pass=tp-shard -o m.onnx --emit-hints here/m.plan.json", "both --emit-hints and -o"),
        ("--hints h.json --emit-hints here/h.json", "is the file of --hints"),
        ("--pass=tp-shard{hints=h.json} --emit-hints h.json", "is read by tp-shard"),
        ("--pass=tp-shard --emit-hints tokenizer.json", "belongs to the input"),
        ("--hints h.plan.json -o h.onnx", "is the file of --hints"),
        ("--rules r.mlir -o r.mlir", "is a file of --rules"),
        ("--report weights.html", "holds weights that the input refers to"),
        ("--pass=tp-shard -o s.onnx", "is the input"),
        ("-o n.onnx --report feeds.npz/r.html", "a file is in the place of its folder"),
        ("-o r.html/n.onnx --report r.html", "the folder of another"),
        ("-o n.onnx --report folder.html", "is a folder"),
    ],
)
def test_no_output_replaces_an_input_or_another_output(arguments, message):
    source = compile_to("s_tp2_rank0.onnx")
    assert opt_tool(source, *SHARD, "--emit-hints", "h.json").status == 0
    shutil.copy("h.json", "h.plan.json")
    Path("here").symlink_to(".")
    Path("weights.html").hardlink_to(f"{source}.data")
    Path("folder.html").mkdir()
    shutil.copy(Path(__file__).parents[2] / "examples" / "square.rules", "r.mlir")
    Path("tokenizer.json").write_text("{}")
    before = contents()
    status, _, err = opt_tool(source, *arguments.split())
    assert (status, message in err) == (1, True), err
    assert contents() == before


@pytest.mark.parametrize("output", ["feeds.npz", "here/feeds.npz", "weights.npz", "m.onnx/r.npz"])
def test_results_replace_no_input(output, capsys):
    compile_to("m.onnx")
    Path("here").symlink_to(".")
    Path("weights.npz").hardlink_to("m.onnx.data")
    before = contents()
    assert run_tool(["m.onnx", "--inputs", "feeds.npz", "-o", output]) == 1
    assert capsys.readouterr().err.startswith(f"{output}: error: ")
    assert contents() == before


def test_a_report_that_fails_last_is_reported_truly(monkeypatch):
    rename = Path.replace

    def refuse_the_report(path, target):
        if path.suffix == ".html":
            raise OSError(errno.EIO, "Input/output error")
        return rename(path, target)

    monkeypatch.setattr(Path, "replace", refuse_the_report)
    status, _, err = opt_tool("-o", "m.onnx", "--report", "new/r.html", stdin=mlp())
    assert (status, "the model was written" in err, Path("m.onnx").exists()) == (1, True, True)


def test_replaced_files_keep_their_modes():
    compile_to("m.onnx")
    modes = {"m.onnx": 0o600, "m.onnx.data": 0o640}
    for name, mode in modes.items():
        Path(name).chmod(mode)
    compile_to("m.onnx", seed=2)
    assert {name: stat.S_IMODE(Path(name).stat().st_mode) for name in modes} == modes


@pytest.mark.parametrize("flush", [True, False])
def test_files_are_flushed_before_their_renames(monkeypatch, flush):
    flushed, rename = set(), Path.replace

    def checked(path, target):
        assert (path.stat().st_ino in flushed) == flush
        flushed.discard(Path().stat().st_ino)
        return rename(path, target)

    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(Path, "replace", checked)
    compile_to("m.onnx", *SHARD, *([] if flush else ["--no-flush"]))
    assert (Path().stat().st_ino in flushed) == flush


def test_a_living_commands_stage_is_left_alone():
    with staged(Path("note")) as stage:
        stage.add("note").write_text("kept")
        compile_to("m.onnx")
    assert Path("note").read_text() == "kept"


@pytest.mark.parametrize("location", [None, "model.onnx_data", "any name"])
def test_text_of_a_model_in_the_hub_cache_is_read(location):
    expected = result(compile_to("m.onnx"))
    snapshot, blobs = Path("hub/snapshots/abc/onnx"), Path("hub/blobs").absolute()
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    external = {"save_as_external_data": True, "location": location} if location else {}
    onnx.save(onnx.load("m.onnx"), snapshot / "model.onnx", **external)
    for number, path in enumerate(sorted(snapshot.iterdir())):
        path.symlink_to(path.rename(blobs / f"{number:064}"))
    text = load(snapshot / "model.onnx").save("text/m.mlir")
    assert result(load(text).save("n.onnx")) == expected


def test_the_missing_gpu_provider_comes_with_its_install():
    with pytest.raises(MeshwrightError, match=re.escape(GPU_INSTALL)):
        Runner(parse(mlp()).save("m.onnx"), provider="cuda")
    assert GPU_INSTALL in (Path(__file__).parents[2] / "docs" / "gpu.md").read_text()


@pytest.mark.parametrize(
    ("variables", "launched"),
    [
        ("PMIX_RANK=0", False),
        ("PMIX_RANK=0 SLURM_STEP_NUM_TASKS=1", False),
        ("PMIX_RANK=3 SLURM_STEP_NUM_TASKS=8", False),
        ("PMI_SIZE=1 SLURM_STEP_NUM_TASKS=1", False),
        ("PMIX_RANK=0 SLURM_STEP_NUM_TASKS=2", True),
        ("PMI_SIZE=2 SLURM_STEP_NUM_TASKS=1", True),
        ("PMIX_RANK=0 OMPI_COMM_WORLD_SIZE=2", True),
    ],
)
def test_a_slurm_task_runs_alone_unless_it_is_one_of_the_ranks(monkeypatch, variables, launched):
    compile_to("m.onnx", *SHARD)
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert mpi.launched(2) == launched
    if not launched:
        assert list(Runner("m.plan.json").ranks) == [0, 1]
