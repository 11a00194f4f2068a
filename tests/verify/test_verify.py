import numpy as np
import pytest
from meshwright.api import MeshwrightError, VerificationError, load, parse
from meshwright.runtime.plan import Plan
from meshwright.verify.files import verify_files
from support import export, opt_tool
from support.plans import rows, write_model, write_plan


def model(body, result="float[N] y", given="float[N] x"):
    return f"g ({given}) => ({result}) {{ {body} }}"


def scaled(factor):
    return model(f"k = Constant<value = float {{{factor}}}>() y = Mul(x, k)")


def verify(folder, source, *ranks, split=None, **options):
    written = Plan.read(write_plan(folder, ranks, split))
    return verify_files(written, Plan.read(write_model(folder / "s.onnx", source)), **options)


def test_the_error_is_relative_and_held_against_the_tolerance(tmp_path):
    assert verify(tmp_path, scaled(100), scaled(100.001)).error == pytest.approx(1e-5, rel=0.1)
    with pytest.raises(VerificationError, match=r"output y has an error of 1.0e-02"):
        verify(tmp_path, scaled(100), scaled(101))
    assert verify(tmp_path, scaled(100), scaled(101), tolerance=0.02).tolerance == 0.02
    assert verify(tmp_path, scaled(100), scaled(101), lossy=True).error == pytest.approx(0.01, 0.1)


def test_a_lossy_pipeline_is_judged_by_the_root_mean_square(tmp_path):
    feeds = {"x": np.float32([-0.2, *[1] * 99])}
    found = verify(tmp_path, scaled(1), model("y = Relu(x)"), inputs=feeds, lossy=True)
    assert found.error == pytest.approx(0.02, rel=0.01)
    with pytest.raises(VerificationError, match=r"error of 1.0e\+00"):
        verify(tmp_path, scaled(1), scaled(0), lossy=True)


def test_every_rank_is_checked(tmp_path):
    with pytest.raises(VerificationError, match="output y of rank 2"):
        verify(tmp_path, scaled(1), scaled(1), scaled(1), scaled(2))


def test_every_copy_of_a_shared_part_is_checked(tmp_path):
    ranks = [model(f"y = {op}(x)", "float[2] y", "float[2] x") for op in ("Neg", "Abs")]
    shared = {"y": {"axis": 0, "ranges": [[[0, 2]], [[0, 2]]]}}
    with pytest.raises(VerificationError, match="output y of rank 1"):
        verify(tmp_path, ranks[0], *ranks, split=shared)


def test_parts_must_cover_the_output(tmp_path):
    source = model("y = Concat<axis = 0>(x, x, x)", "float[3] y", "float[1] x")
    part = model("y = Identity(x)", "float[1] y", "float[1] x")
    with pytest.raises(VerificationError, match="y covers 2 of 3"):
        verify(tmp_path, source, part, part, split={"y": rows(2)})


def test_narrowing_does_not_widen_its_own_tolerance(tmp_path):
    through_f16 = model("h = Cast<to = 10>(x) y = Cast<to = 1>(h)")
    with pytest.raises(VerificationError):
        verify(tmp_path, scaled(1), through_f16)
    assert verify(tmp_path, through_f16, scaled(1)).tolerance == 1e-2


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (model("y = Cast<to = 11>(x)", "double[N] y"), r"is float64\[2\], not float32\[2\]"),
        (model("y = ReduceMax(x)", "float[1] y"), r"is float32\[1\], not float32\[2\]"),
        (model("z = Identity(x)", "float[N] z"), r"the outputs are \['z'\]"),
        (model("z = Sub(x, x) y = Div(z, z)"), "NaN or infinity in other places"),
        (model("y = Unheard(x)"), "verification failed .* cannot load"),
    ],
)
def test_other_mismatches(tmp_path, written, message):
    with pytest.raises(VerificationError, match=message):
        verify(tmp_path, scaled(1), written)


def test_nan_must_be_in_the_same_places_and_proves_nothing(tmp_path):
    root = model("y = Sqrt(x)")
    assert verify(tmp_path, root, root, inputs={"x": np.float32([-1, 4, np.inf])}).error == 0
    with pytest.raises(VerificationError, match="NaN"):
        verify(tmp_path, root, model("a = Abs(x) y = Sqrt(a)"), inputs={"x": np.float32([-1, 4])})
    with pytest.raises(MeshwrightError, match="gives only NaN"):
        verify(tmp_path, root, root, inputs={"x": np.float32([-1])})
    with pytest.raises(MeshwrightError, match="nothing to verify"):
        verify(tmp_path, root, root, inputs={"x": np.float32([])})


def test_a_mask_value_does_not_hide_errors_beside_it(tmp_path):
    written = model("k = Constant<value = float {1}>() y = Add(x, k)")
    with pytest.raises(VerificationError):
        verify(tmp_path, scaled(1), written, inputs={"x": np.float32([-3e38, 1])})


def test_other_codes_of_a_narrow_float_are_not_called_nan(tmp_path):
    source = model("a = Neg(x) y = Cast<to = 17>(a)", "float8e4m3fn[N] y")
    written = source.replace("a = Neg", "b = Abs").replace("(a)", "(b)")
    with pytest.raises(VerificationError, match="which no rounding explains"):
        verify(tmp_path, source, written, inputs={"x": np.float32([1, 2])})


@pytest.mark.parametrize("size", range(1, 6))
def test_a_made_up_count_turns_a_loop(tmp_path, size):
    body = f"b (int64 i, bool c, float[{size}] h) => (bool c, float[{size}] r) {{ r = Add(h, h) }}"
    ports = f"float[{size}] y", f"float[{size}] x, int64 n"
    source = model(f"y = Loop<body = {body}>(n, , x)", *ports)
    with pytest.raises(VerificationError):  # The first turn is right.
        verify(tmp_path, source, source.replace("Add(h, h)", "Add(h, x)"))


@pytest.mark.parametrize("options", [{"inputs": (np.ones(2),)}, {"tolerance": "1e-3"}])
def test_arguments_of_other_types(tmp_path, options):
    with pytest.raises(MeshwrightError, match="must be"):
        load(write_model(tmp_path / "m.onnx", scaled(1))).verify(**options)


def test_integers_must_be_equal(tmp_path):
    source = model("y = Identity(x)", "int64[N] y", "int64[N] x")
    x = np.arange(-1, 50_000)
    with pytest.raises(VerificationError, match="differs in"):
        verify(tmp_path, source, source.replace("Identity", "Abs"), inputs={"x": x})


def test_command_verifies_a_sharded_decoder_with_or_without_output(tmp_path):
    decoder = export("llama", cache=True)
    done = opt_tool(decoder.path, "--pass=tp-shard", "--verify")
    assert (done.status, "on 2 ranks" in done.err, "onnx.graph" in done.out) == (0, True, True)
    np.savez(tmp_path / "in.npz", **decoder.feeds(past=0))
    flags = ["--verify", "--inputs", tmp_path / "in.npz", "-o", tmp_path / "m.onnx"]
    assert opt_tool(decoder.path, "--pass=tp-shard", *flags).status == 0
    assert (tmp_path / "m.plan.json").exists()


def test_a_failed_check_writes_nothing(tmp_path):
    flags = ["--pass=quantize{format=int8}", "--verify", "--tolerance=1e-6"]
    done = opt_tool(export("llama", cache=True).path, *flags, "-o", tmp_path / "m.onnx")
    assert done.status == 1
    assert "verification failed: output logits has an error of" in done.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flags", [["--tolerance=1"], ["--verify", "--tolerance=nan"]])
def test_bad_usage(flags):
    assert opt_tool(*flags).status == 2


def test_the_files_are_run_and_not_the_ir(tmp_path):
    text = "onnx.graph @g(%x: f32[N]) { %y = onnx.Neg %x : f32[N] onnx.return %y }"
    negation = parse(text)
    path = negation.save(tmp_path / "m.onnx")
    assert negation.verify(path).error == negation.verify().error == 0
    write_model(path, model("y = Abs(x)"))
    with pytest.raises(VerificationError):
        negation.verify(path)


def test_a_source_is_not_its_own_proof(tmp_path):
    path = write_model(tmp_path / "m.onnx", scaled(1))
    with pytest.raises(MeshwrightError, match="it is the source model itself"):
        load(path).verify(path)
