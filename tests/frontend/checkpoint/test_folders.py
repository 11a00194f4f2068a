"""Folders as users have them: sharded, linked, tied, renamed, incomplete or damaged."""

import json
import linecache
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from meshwright.api import load
from safetensors.torch import load_file, save_file
from support import opt_tool
from support.checkpoints import save

INDEX = "model.safetensors.index.json"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    save("llama", root / "sharded", shard_size="40KB")
    save("llama", root / "single")
    return root


@pytest.fixture
def sharded(originals, tmp_path):
    return shutil.copytree(originals / "sharded", tmp_path / "checkpoint")


@pytest.fixture
def single(originals, tmp_path):
    return shutil.copytree(originals / "single", tmp_path / "checkpoint")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})


def first_shard(folder):
    return min(folder.glob("*.safetensors"))


def assert_refused(folder, *phrases):
    outcome = opt_tool(folder, "-o", folder.parent / "out" / "m.onnx")
    assert outcome.status == 1 and len(outcome.err.splitlines()) == 1, outcome.err
    assert [phrase for phrase in phrases if phrase not in outcome.err] == [], outcome.err
    assert not (folder.parent / "out").exists()


def test_a_missing_shard(sharded):
    (shard := first_shard(sharded)).unlink()
    assert_refused(sharded, shard.name, "missing")


@pytest.mark.parametrize("size", [0, 5, 30, -1])
def test_a_truncated_shard(sharded, size):
    (shard := first_shard(sharded)).write_bytes(shard.read_bytes()[:size])
    assert_refused(sharded, shard.name, "truncated")


@pytest.mark.parametrize(
    ("data", "phrase"), [(POINTER, "git lfs pull"), (b"<html>" * 9, "not a safetensors file")]
)
def test_something_else_in_the_place_of_a_shard(sharded, data, phrase):
    (shard := first_shard(sharded)).write_bytes(data)
    assert_refused(sharded, shard.name, phrase)


def test_an_index_that_leads_out_of_the_folder(sharded):
    edit_json(sharded / INDEX, weight_map={"model.norm.weight": "../model.safetensors"})
    assert_refused(sharded, INDEX, "outside")


def test_pickled_weights(single):
    (single / "model.safetensors").rename(single / "pytorch_model.bin")
    assert_refused(single, "pickled", "pytorch_model.bin")


@pytest.mark.parametrize("kind", ["llama", "my_own"])
def test_remote_code(single, kind):
    (single / "own.py").write_text("raise SystemExit('this ran')")
    names = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Own"}
    edit_json(single / "config.json", model_type=kind, architectures=["Own"], auto_map=names)
    assert_refused(single, "config.json", "remote code")


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"model_type": "lama"}, "did you mean llama?"),
        (
            {"intermediate_size": 64},
            "stored with shape [48, 96], but config.json makes it [48, 64]",
        ),
        ({"num_hidden_layers": 3}, "no stored tensor gives the model's model.layers.2."),
        ({"is_causal": False}, "attend to later ones"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"quantization_config": {"quant_method": "hqq"}}, 'quantized with "hqq"'),
    ],
)
def test_a_configuration_that_does_not_fit(single, changes, phrase):
    edit_json(single / "config.json", **changes)
    assert_refused(single, phrase)


@pytest.mark.parametrize(
    "changes",
    [
        {"return_dict": False, "output_attentions": True, "use_cache": False},
        {"attn_implementation": "flash_attention_2"},
        {"architectures": ["GemmaForCausalLM"]},
    ],
)
def test_keys_that_do_not_change_the_model(single, changes):
    before = load(single).text()
    edit_json(single / "config.json", **changes)
    model = load(single)
    assert model.text() == before and model.verify().error < 1e-5


def test_a_decoder_that_is_not_causal(tmp_path):
    save("bert", tmp_path / "checkpoint")
    edit_json(tmp_path / "checkpoint" / "config.json", architectures=["BertLMHeadModel"])
    assert_refused(tmp_path / "checkpoint", "attend to later ones")


def test_a_folder_that_is_no_checkpoint(single):
    (single / "config.json").unlink()
    assert_refused(single, "without config.json")


def test_unused_keys_get_a_remark_but_old_buffers_do_not(single):
    extra = {
        "extra.head": torch.ones(2),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4),
    }
    edit_tensors(single, lambda tensors: tensors | extra)
    for _ in ("traced", "cached"):
        assert [w.message for w in load(single).warnings] == [
            "the model does not use 1 stored tensor: extra.head"
        ]


def rename(old, new):
    return lambda tensors: {key.replace(old, new): value for key, value in tensors.items()}


@pytest.mark.parametrize(
    "change",
    [
        rename("model.embed_tokens", "lm_head"),
        rename("model.", ""),
        lambda tensors: tensors | {"lm_head.weight": torch.randn(90, 48)},
    ],
    ids=["only the other side of a tie", "no prefix", "both sides of a tie, and they differ"],
)
def test_keys_are_read_as_transformers_reads_them(single, change):
    edit_tensors(single, change)
    assert load(single).verify().error < 1e-5


def test_tied_weights_are_one_constant(single):
    assert load(single).text().count(": f32[90, 48]") == 1


def test_the_hubs_cache_of_links(sharded, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--owner--name"
    snapshot = repository / "snapshots" / ("a" * 40)
    for folder in (snapshot, repository / "blobs", repository / "refs"):
        folder.mkdir(parents=True)
    (repository / "refs" / "main").write_text(snapshot.name)
    for number, path in enumerate(sorted(sharded.iterdir())):
        path.rename(repository / "blobs" / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert opt_tool("hf://owner/name", "-o", tmp_path / "ir" / "m.mlir").status == 0
    assert opt_tool(tmp_path / "ir" / "m.mlir", "--verify", "-o", tmp_path / "m.onnx").status == 0
    assert "hf://owner/other: error: cannot download" in opt_tool("hf://owner/other").err


def test_a_dry_run_needs_only_the_configuration(sharded, tmp_path):
    flags = ("--pass=tp-shard", "--ranks=3", "-o", tmp_path / "out" / "m.onnx")
    (bare := tmp_path / "bare").mkdir()
    shutil.copy(sharded / "config.json", bare)
    sizes = json.loads(opt_tool(bare, "--dry-run", *flags).out)["bytes"]
    assert opt_tool(sharded, *flags).status == 0
    assert sizes == {path.name: path.stat().st_size for path in tmp_path.glob("out/*.data")}


def test_a_cached_trace_needs_no_torch_and_gives_the_same_text(sharded, tmp_path, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path / "cache"))
    text = load(sharded).text()
    script = (
        "import sys; from meshwright.api import load; print(load(sys.argv[1]).text(), end='');"
        "assert not {'torch', 'transformers'} & {*sys.modules}"
    )
    again = subprocess.run([sys.executable, "-c", script, sharded], capture_output=True, text=True)
    assert (again.returncode, again.stdout) == (0, text), again.stderr
    for entry in (tmp_path / "cache").rglob("*.json"):
        os.truncate(entry, 200)
    assert load(sharded).text() == text


def test_remarks_on_a_cached_trace_name_the_folder_and_the_node(single):
    for _ in range(2):
        report = load(single).run("tp-shard", ranks=7)
    assert f"{single}: remark: model.layers.0.self_attn" in str(report)


def test_ops_lead_to_the_line_of_the_models_class_from_a_cached_trace_too(single):
    for _ in range(2):
        out = opt_tool(single, "--pass=tp-shard", "--print-debuginfo").out
    found = re.search(r'all_reduce .*down_proj[^"]*"\("(.*)":(\d+):0', out)
    assert found and "self.down_proj(" in linecache.getline(found[1], int(found[2]))


def test_another_configuration_is_traced_again(single):
    before = load(single).text()
    edit_json(single / "config.json", rms_norm_eps=0.25)
    assert "0.25" not in before and "0.25" in load(single).text()


def test_options_for_checkpoints_are_refused_elsewhere(tmp_path):
    (tmp_path / "m.mlir").write_text("")
    outcome = opt_tool(tmp_path / "m.mlir", "--dtype=f16")
    assert outcome.status == 2 and "for a checkpoint's folder only" in outcome.err


def test_a_dry_run_takes_its_type_from_the_weights_and_its_name_from_the_folder(tmp_path):
    save("llama", folder := tmp_path / "llama-3.1", dtype=torch.float16)
    sizes = json.loads(opt_tool(folder, "--dry-run").out)["bytes"]
    edit_json(folder / "config.json", dtype=None)
    assert json.loads(opt_tool(folder, "--dry-run").out)["bytes"] == sizes
    assert [*sizes] == ["llama-3.1.onnx.data"]


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("owner/name-3.1", "write hf://owner/name-3.1"),
        ("https://huggingface.co/owner/name", "write hf://owner/name"),
        ("./misspelt", "No such file"),
        ("models/m.onnx", "No such file"),
    ],
)
def test_a_name_that_is_no_path(name, phrase):
    outcome = opt_tool(name, "--dtype=f16")
    assert outcome.status == 1 and phrase in outcome.err, outcome.err


def test_ranks_without_a_pass_get_a_warning(single):
    assert "no pass used the 2 ranks" in opt_tool(single, "--ranks=2", "--dry-run").err
