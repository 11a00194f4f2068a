"""Diffusion models of every kind agree with diffusers when divided, and divide evenly."""

import pytest
from meshwright.api import Model, load
from meshwright.frontend.sources import Source
from meshwright.passes.sharding.pipeline import weight_bytes
from support.diffusion import REAL, TINY, save, save_config

MAIN = ("flux", "sd3", "wan", "unet")
CONVOLUTIONAL = ("unet", "sdxl", "controlnet", "vae")


@pytest.mark.parametrize("kind", TINY)
def test_divided_models_agree_with_diffusers(kind, tmp_path, sweep):
    if not sweep.is_long and kind not in ("flux", "wan", "unet"):
        pytest.skip("runs with --long")
    folder = save(kind, tmp_path / kind)
    passes = ["tp-shard"] if kind in CONVOLUTIONAL else ["tp-shard", "cp-shard"]
    for name in passes:
        for ranks in (2, 3) if sweep.is_long else (3,):
            with sweep.trying(f"{name} on {ranks} ranks"):
                model = load(folder)
                report = str(model.run(name, ranks=ranks))
                assert f"{name} over {ranks} ranks" in report
                if name == "tp-shard" and kind in MAIN:
                    assert "since no head" not in report, report
                assert "against diffusers" in str(model.verify())
                sweep.count("right")


def test_an_autoencoder_decodes_unless_its_encoders_input_is_stated(tmp_path, sweep):
    if not sweep.is_long:
        pytest.skip("runs with --long")
    folder = save("vae", tmp_path)
    assert "%z: f32[batch_size, 4, rows, columns]" in load(folder).text()
    encoder = load(folder, input_shapes={"x": [1, 3, 8, 12]})
    assert "f32[1, 8, 4, 6]" in encoder.text() and encoder.verify().error < 1e-5


@pytest.mark.parametrize("kind", REAL)
def test_real_sizes_divide_evenly(kind, tmp_path, sweep):
    if not sweep.is_long:
        pytest.skip("runs with --long")
    folder = save_config(*REAL[kind], tmp_path / kind)
    model = Model(Source.named(str(folder), dtype="bf16", needs_weights=False))
    [graph] = model.module.ops
    [whole] = weight_bytes(graph)
    model.run("tp-shard", ranks=4)
    assert max(weight_bytes(graph)) / whole <= 0.28
