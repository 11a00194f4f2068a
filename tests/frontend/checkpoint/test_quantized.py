"""Quantized checkpoints give the logits of their dequantized weights, and stay small."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from meshwright.api import Generator, load
from safetensors.torch import load_file, save_file
from support import opt_tool
from support.checkpoints import greedy
from support.quantized_checkpoints import (
    FORMATS,
    GROUP,
    compressed,
    gptq,
    gptq_config,
    integers,
    modelopt,
    packed,
    save_quantized,
    shuffled,
)
from support.tensorrt import needs_tensorrt

PROMPT = [5, 9, 31, 8, 77, 4, 12, 7]
EXPERTS = {"num_local_experts": 4}
FOR_MATRICES = [name for name in FORMATS if name != "expert_blocks"]


def assert_runs(folder, reference, pipeline="", ranks=1, target="onnx"):
    model = load(folder / "checkpoint")
    model.run(pipeline, ranks=ranks) if pipeline else None
    shutil.rmtree(folder / "out", ignore_errors=True)
    plan = model.save(folder / "out" / "m.onnx", target=target)
    with Generator(plan) as generator:
        (completion,) = generator.generate(PROMPT, max_new_tokens=2, logits=True)
    _, logits = greedy(reference, PROMPT, 2)
    np.testing.assert_allclose(completion.logits, logits, atol=2e-5 * np.abs(logits).max())
    stored = (folder / "checkpoint" / "model.safetensors").stat().st_size
    largest = max(path.stat().st_size for path in plan.parent.glob("*.data"))
    scheme = json.loads((folder / "checkpoint" / "config.json").read_text())["quantization_config"]
    growth = 4 / 3 if scheme.get("bits") == 3 else 1.15  # ONNX has no type of 3 bits.
    assert largest <= growth * stored * (1 / ranks if "tp-shard" in pipeline else 1)
    return model


def dry_sizes(folder, *flags):
    status, out, err = opt_tool(folder, "--dry-run", *flags)
    assert status == 0, err
    return list(json.loads(out)["bytes"].values())


@pytest.mark.parametrize(
    "form",
    [
        "gptq_v2",
        "gptq_symmetric",
        "gptq3",
        "awq",
        "packed_asymmetric",
        "int8",
        "nvfp4",
        "block_fp8",
    ],
)
def test_each_layout_on_three_ranks(tmp_path, form):
    reference = save_quantized("llama", form, tmp_path / "checkpoint")
    assert_runs(tmp_path, reference, "tp-shard", 3)


@pytest.mark.parametrize("form", ["gptq_reordered", "modelopt_nvfp4", "expert_blocks"])
def test_experts_are_divided(tmp_path, form):
    kind = "fused_experts" if form == "expert_blocks" else "experts"
    reference = save_quantized(kind, form, tmp_path / "checkpoint", **EXPERTS)
    assert_runs(tmp_path, reference, "tp-shard", 3)
    assert_runs(tmp_path, reference, "ep-shard", 2)


def test_every_format_under_every_pass(tmp_path, sweep):
    cases = [(kind, form) for kind in ("llama", "experts") for form in FOR_MATRICES]
    for kind, form in sweep.sample([*cases, ("fused_experts", "expert_blocks")], 1):
        folder, options = tmp_path / f"{kind}-{form}", {} if kind == "llama" else EXPERTS
        reference = save_quantized(kind, form, folder / "checkpoint", **options)
        runs = [("", 1), ("tp-shard", 3), ("ep-shard" if options else "pp-shard", 2)]
        for pipeline, ranks in runs:
            with sweep.trying(f"{kind} {form} {pipeline}"):
                assert_runs(folder, reference, pipeline, ranks)
                sweep.count("right")


def test_experts_with_unlike_orders_stay_quantized(tmp_path):
    write = partial(gptq, reorder=lambda w, key: np.roll(np.arange(w.shape[1]), int(key[-8], 36)))
    reference = save_quantized(
        "experts", (gptq_config(), write), tmp_path / "checkpoint", **EXPERTS
    )
    assert_runs(tmp_path, reference, "ep-shard", 2)


def test_an_expert_that_is_in_order_is_divided_with_those_that_are_not(tmp_path):
    def order(w, key):
        return np.arange(w.shape[1]) if "experts.1." in key else shuffled(w, key)

    form = (gptq_config(desc_act=True), partial(gptq, reorder=order))
    reference = save_quantized("experts", form, tmp_path / "checkpoint", **EXPERTS)
    assert_runs(tmp_path, reference, "ep-shard", 2)
    (whole,) = dry_sizes(tmp_path / "checkpoint")
    assert max(dry_sizes(tmp_path / "checkpoint", "--pass=ep-shard")) < whole * 2 / 3


def test_a_transposed_module_is_stored_as_a_linear(tmp_path):
    reference = save_quantized("gpt2", "gptq", tmp_path / "checkpoint", n_embd=64, n_layer=1)
    assert "against transformers" in str(assert_runs(tmp_path, reference).verify())


def unpacked_zeros(w, key, symmetric=False):
    """As early releases of compressed-tensors wrote them."""
    tensors, rounded = packed(w, key, symmetric=symmetric)
    zeros = integers(w, 4, GROUP, symmetric)[2] - 8
    return tensors | {"weight_zero_point": zeros.astype(np.int8)}, rounded


@pytest.mark.parametrize(
    "form",
    [
        (gptq_config(sym=True), gptq),
        (FORMATS["packed"][0], partial(packed, symmetric=False)),
        (FORMATS["packed"][0], partial(unpacked_zeros, symmetric=True)),
        (FORMATS["packed_asymmetric"][0], unpacked_zeros),
    ],
)
def test_stored_zero_points_apply_whatever_the_configuration_says(tmp_path, form):
    assert_runs(tmp_path, save_quantized("llama", form, tmp_path / "checkpoint"))


@needs_tensorrt
def test_tensorrt_builds_them(tmp_path, sweep):
    for form in sweep.sample(FOR_MATRICES, 1):
        reference = save_quantized("llama", form, tmp_path / form / "checkpoint")
        model = assert_runs(tmp_path / form, reference, target="tensorrt")
        assert "built every rank" in str(model.verify(target="tensorrt"))


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        ("llama", "gptq_reordered"),
        ("experts", "block_fp8"),
        ("fused_experts", "expert_blocks"),
    ],
)
def test_a_dry_run_needs_only_the_configuration(tmp_path, kind, form):
    save_quantized(kind, form, tmp_path, **({} if kind == "llama" else EXPERTS))
    from_files = dry_sizes(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert dry_sizes(tmp_path) == from_files


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    save_quantized("llama", "modelopt_fp8", folder := tmp_path_factory.mktemp("original"))
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "checkpoint")


def set_scheme(folder, scheme):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))


def assert_refused(folder, phrase):
    status, _, err = opt_tool(folder, "-o", folder / "out" / "m.onnx")
    assert (status, phrase in err, str(folder) in err) == (1, True, True), err


def test_modelopts_own_file_is_read_and_its_activation_scales_get_a_remark(folder):
    set_scheme(folder, None)
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    status, out, err = opt_tool(folder)
    assert (status, out.count("quant.dequantize")) == (0, 7)
    assert "here they stay float" in err
    assert "does not use" not in err


@pytest.mark.parametrize(
    ("scheme", "phrase"),
    [
        ({"quant_method": "bitsandbytes"}, 'quantized with "bitsandbytes", which cannot be read'),
        (None, "is quantized to f8e4m3fn, but nothing says how"),
        ({"bits": 4}, "has no quant_method"),
        ({"quant_method": "gptq"}, "bits is missing"),
        (gptq_config(checkpoint_format="marlin"), '"marlin" cannot be read'),
        (gptq_config(rotation="hadamard"), 'rotation "hadamard" cannot be read'),
        (gptq_config(dynamic={"(": {}}), "not a regular expression"),
        ({"quant_method": "awq", "version": "gemv"}, '"gemv"'),
        (compressed("marlin-24", 4), '"marlin-24"'),
        (compressed("int-quantized", 8) | {"transform_config": {"a": 1}}, "transform_config"),
        (modelopt("NVFP4_AWQ"), '"NVFP4_AWQ" cannot be read'),
        (modelopt("NVFP4"), "is f8e4m3fn[192, 384], but the configuration makes it u8"),
        (gptq_config(), "is f8e4m3fn, but has no scale"),
    ],
)
def test_a_scheme_is_refused_by_name(folder, scheme, phrase):
    set_scheme(folder, scheme)
    assert_refused(folder, phrase)


def test_a_scale_that_nothing_would_apply_is_refused(folder):
    tensors = load_file(path := folder / "model.safetensors")
    save_file(tensors | {"model.layers.0.mlp.act.scales": torch.ones(384)}, path)
    assert_refused(folder, "model.layers.0.mlp.act.scales is a scale that belongs to no")
