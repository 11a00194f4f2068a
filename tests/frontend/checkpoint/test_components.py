"""The folders of diffusers' components: their inputs, their files, and what is wrong with them."""

import json
import shutil

import numpy as np
import pytest
from meshwright.api import load
from safetensors.numpy import load_file, save_file
from support import opt_tool
from support.diffusion import HEADS, TINY, build, save, save_config

WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def dit(tmp_path_factory):
    return save("dit", tmp_path_factory.mktemp("dit"))


def inputs_of(model):
    [graph] = model.module.ops
    return [str(value.type) for value in graph.block.args]


def test_a_size_that_the_code_branches_on_is_the_models_own_unless_stated(dit):
    assert inputs_of(load(dit)) == [
        "f32[batch_size, 4, 16, 16]",
        "f32[batch_size]",
        "i64[batch_size]",
    ]
    stated = load(dit, input_shapes={"hidden_states": ["B", 4, 6, 6]})
    assert inputs_of(stated) == ["f32[B, 4, 6, 6]", "f32[B]", "i64[B]"]
    assert stated.verify().error < 1e-5


def test_an_optional_input_is_taken_where_weights_wait_for_it(tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [8], "layers_per_block": 1, "norm_num_groups": 2}
    settings = blocks | sizes | {"mid_block_type": None, "cross_attention_dim": 20}
    folder = save_config("UNet2DConditionModel", settings | {"time_cond_proj_dim": 10}, tmp_path)
    remark = opt_tool(folder, "--dry-run").err
    assert "timestep_cond:[batch_size,10]" in remark and "class_labels" not in remark


def test_shards_of_a_variant_in_16_bits(tmp_path):
    model = build(*TINY["dit"]).half()
    model.save_pretrained(tmp_path / "in", variant="fp16", max_shard_size="40KB")
    assert len([*tmp_path.glob("in/*.safetensors")]) > 1
    outcome = opt_tool(tmp_path / "in", "--verify", "-o", tmp_path / "out" / "m.onnx")
    assert outcome.status == 0 and "within rounding" in outcome.err, outcome.err


def test_a_large_component_is_verified_with_its_weights_on_disk(dit, monkeypatch):
    monkeypatch.setattr("meshwright.frontend.checkpoint.unread_tensor.HELD_BYTES", 0)
    assert load(dit).verify().error < 1e-5


def test_wrong_weights_fail_against_diffusers(dit, tmp_path):
    model = load(dit)
    plan = model.save(tmp_path / "m.onnx")
    data = tmp_path / "m.onnx.data"
    np.memmap(data, np.float32, shape=data.stat().st_size // 8)[:] *= 1.1  # The first half.
    with pytest.raises(Exception, match="verification failed"):
        model.verify(plan)


def test_a_dry_run_needs_only_the_configuration(dit, tmp_path):
    flags = ("--pass=tp-shard", "--ranks=2", "-o", tmp_path / "out" / "m.onnx")
    (bare := tmp_path / "bare").mkdir()
    shutil.copy(dit / "config.json", bare)
    sizes = json.loads(opt_tool(bare, "--dry-run", *flags).out)["bytes"]
    assert opt_tool(dit, *flags).status == 0
    assert sizes == {path.name: path.stat().st_size for path in tmp_path.glob("out/*.data")}


def test_a_pipeline_names_its_components_and_the_hub_gives_one(dit, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--owner--name"
    shutil.copytree(dit, (snapshot := repository / "snapshots" / ("a" * 40)) / "transformer")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    parts = {"transformer": ["diffusers", TINY["dit"][0]], "safety_checker": [None, None]}
    parts |= {"scheduler": ["diffusers", "DDIMScheduler"], "_class_name": "DiTPipeline"}
    (snapshot / "model_index.json").write_text(json.dumps(parts))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name in ("hf://owner/name", snapshot):
        assert opt_tool(name).err.endswith(
            f"components:\n  {name}/transformer ({TINY['dit'][0]})\n"
        )
    assert opt_tool("hf://owner/name/transformer@main", "-o", tmp_path / "m.onnx").status == 0
    assert "owner/name has no model in unet/" in opt_tool("hf://owner/name/unet").err


@pytest.mark.parametrize(
    ("shapes", "phrase"),
    [
        ("hidden_state:[1,4,8,8]", "did you mean hidden_states?"),
        ("hidden_states:[1,5,8,8]", "cannot find the inputs of DiTTransformer2DModel"),
        ("hidden_states:[1,4,H,H]", "does not let H of hidden_states vary"),
    ],
)
def test_shapes_that_cannot_be(dit, shapes, phrase):
    outcome = opt_tool(dit, "--input-shapes", shapes, "--dry-run")
    assert outcome.status and phrase in outcome.err, outcome.err


@pytest.mark.parametrize(
    ("name", "settings", "phrase"),
    [
        ("DiTTransformer2Model", {}, "did you mean DiTTransformer2DModel?"),
        ("DDIMScheduler", {}, "is not a model with weights"),
        ("DiTTransformer2DModel", HEADS | {"num_layers": "two"}, "cannot build"),
        ("DiTTransformer2DModel", {"quantization_config": {"bits": 4}}, "quantized"),
    ],
)
def test_configurations_that_cannot_be(name, settings, phrase, tmp_path):
    outcome = opt_tool(save_config(name, settings, tmp_path), "--dry-run")
    assert outcome.status == 1 and phrase in outcome.err, outcome.err


def test_tensors_that_are_missing_or_misshapen(dit, tmp_path):
    folder, tensors = shutil.copytree(dit, tmp_path / "copy"), load_file(dit / WEIGHTS)
    save_file(tensors | {"proj_out_1.bias": np.zeros(3, np.float32)}, folder / WEIGHTS)
    assert "proj_out_1.bias is stored with shape [3]" in opt_tool(folder).err
    del tensors["proj_out_1.bias"]
    save_file(tensors, folder / WEIGHTS)
    assert "no stored tensor gives the model's proj_out_1.bias" in opt_tool(folder).err
