"""Further graphs, and the files that go beside a plan."""

import json
import shutil

import pytest
from meshwright.api import MeshwrightError, load
from meshwright.ir.graph import graphs
from meshwright.runtime.generation.vocabulary import Vocabulary
from meshwright.runtime.plan import Plan
from support import opt_tool
from support.decoders import byte_tokenizer, described, write_decoder, write_json
from tokenizers import Tokenizer


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_each_further_graph_has_files_and_a_plan_of_its_own(tmp_path):
    text, out = described(tmp_path, "audio").save(tmp_path / "m.mlir"), tmp_path / "out"
    write_json(tmp_path / "config.json", pad_token_id=None, text_config={"pad_token_id": 3})
    flags = [text, "--pass=tp-shard", "--ranks=2", "-o", out / "m.onnx"]
    preview = json.loads(opt_tool(*flags, "--dry-run").out)
    assert opt_tool(*flags).status == 0
    plan = json.loads((out / "m.plan.json").read_text())
    assert plan["graphs"] == preview["graphs"] == {"audio": "m_audio.plan.json"}
    assert plan["files"] == preview["files"]
    rules = out / plan["files"]["generation_config.json"]
    assert json.loads(rules.read_text()) == {"pad_token_id": 3}
    further = json.loads((out / "m_audio.plan.json").read_text())
    assert further["roles"] == {"sound": "data"}
    assert further["ranks"][0] == "m_audio_tp2_rank0.onnx"
    assert preview["bytes"] == {path.name: path.stat().st_size for path in out.glob("*.data")}


def test_nothing_is_written_unless_all_can_be(tmp_path):
    write_json(tmp_path / "generation_config.json")
    (tmp_path / "out" / "m.plan.json").mkdir(parents=True)
    with pytest.raises(MeshwrightError, match="is a folder"):
        described(tmp_path, "audio").save(tmp_path / "out" / "m.onnx")
    assert names_in(tmp_path / "out") == ["m.plan.json"]


def test_graphs_that_nothing_links_are_refused(tmp_path):
    model = described(tmp_path, "audio")
    graphs(model.module)[1].sym_name = "other"
    with pytest.raises(MeshwrightError, match="is one graph, and the module has 2"):
        model.save(tmp_path / "m.onnx")


def test_an_export_gets_roles_and_its_tokenizer_only_with_a_plan(tmp_path):
    byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    model = load(write_decoder(tmp_path / "decoder.onnx"))
    model.save(tmp_path / "one" / "m.onnx")
    assert names_in(tmp_path / "one") == ["m.onnx", "m.onnx.data"]
    model.run("tp-shard", ranks=2)
    plan = json.loads(model.save(tmp_path / "m.onnx").read_text())
    assert plan["roles"]["position_ids"] == "positions"
    assert plan["generation"]["states"][1] == {
        "input": "past_key_1",
        "output": "present_key_1",
        "grows": 1,
    }
    assert plan["files"] == {"tokenizer.json": "m.tokenizer.json"}
    assert (tmp_path / "m.tokenizer.json").read_bytes() == (
        tmp_path / "tokenizer.json"
    ).read_bytes()
    assert "roles =" not in model.text()


def test_text_finds_the_companions_beside_its_safetensors(tmp_path):
    home = tmp_path / "checkpoint"
    write_json(home / "generation_config.json", eos_token_id=1)
    (home / "model.safetensors").write_bytes(bytes(8))
    (tmp_path / "m.mlir").write_text(
        """onnx.graph @main(%x: f32[2]) attributes {roles = {x = "data"}} {
          %w = onnx.Constant file("checkpoint/model.safetensors", 0) : f32[2]
          %y = onnx.Add %x, %w : f32[2]
          onnx.return %y
        }"""
    )
    plan = json.loads(load(tmp_path / "m.mlir").save(tmp_path / "m.onnx").read_text())
    assert plan["files"] == {"generation_config.json": "m.generation_config.json"}


@pytest.mark.parametrize("stored", ["tokenizer.json", "vocab.json", "vocab.txt"])
def test_a_checkpoints_tokenizer_is_written_as_transformers_builds_it(tmp_path, stored):
    from transformers import AutoTokenizer

    raw, settings = byte_tokenizer(), {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}
    if stored == "tokenizer.json":
        raw.save(str(tmp_path / stored))
    elif stored == "vocab.json":
        raw.model.save(str(tmp_path))
    else:
        (tmp_path / stored).write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n##b\n")
        settings = {"tokenizer_class": "BertTokenizer"}
    write_json(tmp_path / "tokenizer_config.json", **settings)
    described(tmp_path).save(tmp_path / "out" / "m.onnx")
    written = Tokenizer.from_file(str(tmp_path / "out" / "m.tokenizer.json"))
    expected = AutoTokenizer.from_pretrained(tmp_path)("ab a")["input_ids"]
    assert written.encode("ab a").ids == expected != raw.encode("ab a").ids


def test_a_tokenizer_that_transformers_cannot_read_is_a_warning(tmp_path):
    (tmp_path / "tokenizer.json").write_text("broken")
    outcome = opt_tool(described(tmp_path).save(tmp_path / "m.mlir"), "-o", tmp_path / "m.onnx")
    assert outcome.status == 0
    assert "warning: cannot get the tokenizer from transformers" in outcome.err
    assert (tmp_path / "m.tokenizer.json").read_text() == "broken"


@pytest.mark.parametrize("replaced", ["m_audio.plan.json", "m.tokenizer.json"])
def test_a_plan_knows_what_it_links(tmp_path, replaced):
    byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    model, out = described(tmp_path, "audio"), tmp_path / "out"
    plan = Plan.read(model.save(out / "m.onnx"))

    def open_links():
        plan.linked("audio")
        Vocabulary(plan)

    open_links()
    shutil.copy(plan.path, out / replaced)
    with pytest.raises(MeshwrightError, match=f"{replaced}: error: is not the"):
        open_links()
