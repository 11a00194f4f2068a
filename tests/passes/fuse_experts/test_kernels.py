"""MoE and QMoE, taken apart, give what onnxruntime's own kernels give."""

import numpy as np
import pytest
from meshwright.api import MeshwrightError
from support import compile_model
from support.ir import kinds
from support.onnx_models import onnx_model

EXPERTS, WIDTH, HIDDEN = 4, 32, 64
SWIGLU = 'activation_type = "swiglu", swiglu_fusion = 1'
CLAMPED = f"{SWIGLU}, activation_alpha = 1.702, activation_beta = 1.0, swiglu_limit = 0.7"


def model_of(kind, attributes, operands, **weights):
    return onnx_model(
        f"""(float[B, S, {WIDTH}] x, float[T, {EXPERTS}] scores) => (float[B, S, {WIDTH}] y) {{
            y = com.microsoft.{kind}<k = 2, {attributes}>(x, scores, {operands}) }}""",
        **weights,
    )


def moe(attributes, legacy=False):
    first = HIDDEN * (2 if "swiglu" in attributes else 1)
    step = -1 if legacy else 1
    return model_of(
        "MoE",
        attributes,
        "w1, b1, w2, b2",
        w1=(EXPERTS, *(first, WIDTH)[::step]),
        b1=(EXPERTS, first),
        w2=(EXPERTS, *(WIDTH, HIDDEN)[::step]),
        b2=(EXPERTS, WIDTH),
    )


def qmoe(attributes, bits=4, block=None, zeros=False, mixing=False):
    generator, weights = np.random.default_rng(1), {}
    first = HIDDEN * (2 if "swiglu" in attributes else 1)
    for layer, (columns, inner) in enumerate([(first, WIDTH), (WIDTH, HIDDEN)], 1):
        groups = (columns, inner // block) if block else (columns,)
        packed = (*groups[:-1], -(-groups[-1] * bits // 8))
        weights |= {
            f"w{layer}": generator.integers(
                0, 256, (EXPERTS, columns, inner * bits // 8), np.uint8
            ),
            f"s{layer}": generator.uniform(0.5, 1, (EXPERTS, *groups)).astype("f") / 2**bits,
            f"b{layer}": (EXPERTS, columns),
        }
        if zeros:
            weights[f"z{layer}"] = generator.integers(0, 256, (EXPERTS, *packed), np.uint8)
    operands = ["w1, s1, b1, w2, s2, b2", '"", "", ""', "z1, z2" if zeros else '"", ""', '""']
    operands = ", ".join([*operands, "scores" if mixing else '""'])
    attributes += f", expert_weight_bits = {bits}" + (f", block_size = {block}" if block else "")
    return model_of("QMoE", attributes, operands, **weights)


CASES = {
    "relu": lambda: moe('activation_type = "relu"'),
    "gelu, normalised": lambda: moe('activation_type = "gelu", normalize_routing_weights = 1'),
    "silu": lambda: moe('activation_type = "silu"'),
    "identity in the old shapes": lambda: moe('activation_type = "identity"', legacy=True),
    "swiglu": lambda: moe(SWIGLU),
    "clamped swiglu": lambda: moe(CLAMPED),
    "4 bits": lambda: qmoe(CLAMPED),
    "8 bits": lambda: qmoe(SWIGLU, bits=8),
    "2 bits in blocks": lambda: qmoe(SWIGLU, bits=2, block=16),
    "4 bits in blocks": lambda: qmoe('activation_type = "silu"', block=16),
    "zero points": lambda: qmoe(SWIGLU, zeros=True),
    "zero points in blocks": lambda: qmoe(SWIGLU, block=32, zeros=True),
    "mixing weights": lambda: qmoe(SWIGLU, mixing=True),
    "normalised mixing": lambda: qmoe(f"{SWIGLU}, normalize_routing_weights = 1", mixing=True),
}


def feeds():
    generator = np.random.default_rng(0)
    scores = generator.standard_normal((6, EXPERTS), np.float32)
    scores[0], scores[1] = 0, [1, 0.5, 0.5, 0.5]  # Ties.
    return {"x": generator.standard_normal((2, 3, WIDTH), np.float32), "scores": scores}


@pytest.mark.parametrize("name", CASES)
def test_it_matches_the_kernel(name, tmp_path):
    compiled = compile_model(CASES[name](), tmp_path, "fuse-experts")
    assert kinds(compiled.model)["tensor.routed_matmul"] == 2
    compiled.check(feeds())


@pytest.mark.parametrize("pipeline", ["ep-shard{ranks=3}", "tp-shard"])
@pytest.mark.parametrize("name", ["clamped swiglu", "4 bits", "zero points in blocks"])
def test_it_is_divided(name, pipeline, tmp_path):
    compiled = compile_model(CASES[name](), tmp_path, pipeline)
    assert compiled.count("DistCollective") == 1
    compiled.check(feeds())


def test_only_tensorrt_needs_it_taken_apart(tmp_path):
    assert compile_model(moe(SWIGLU), tmp_path).count("MoE") == 1
    compiled = compile_model(moe(SWIGLU), tmp_path, target="tensorrt")
    assert compiled.count("MoE") == 0
    compiled.check(feeds())


def test_a_feature_without_a_cpu_kernel_is_named(tmp_path):
    compiled = compile_model(moe("use_sparse_mixer = 1"), tmp_path, "fuse-experts")
    assert compiled.count("MoE") == 1
    assert "use_sparse_mixer" in compiled.report.diagnostics[0].message


def test_weights_that_do_not_fit_are_an_error(tmp_path):
    model = model_of("MoE", SWIGLU, 'w1, "", w2', w1=(EXPERTS, 10, 5), w2=(EXPERTS, WIDTH, 5))
    with pytest.raises(MeshwrightError, match="does not hold 4 x N x 32"):
        compile_model(model, tmp_path, "fuse-experts")
