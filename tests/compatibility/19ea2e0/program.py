"""A user's program that uses all that this release documents. Run it in a copy of its folder."""

import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from meshwright.api import (
    Diagnostic,
    MeshwrightError,
    Model,
    Place,
    Report,
    Runner,
    Trainer,
    Verification,
    VerificationError,
    load,
    parse,
    register_converter,
    training_step,
)

INPUTS = "decoder/inputs.npz"
FEEDS, RESULTS = dict(np.load(INPUTS)), dict(np.load("decoder/results.npz"))
BAD = """onnx.graph @main(%x: f32[4]) {
  // expected-error @+1 {{f32[5]}}
  %y = onnx.Relu %x : f32[5]
  onnx.return %y
}
"""


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5)


def raised(kind, function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except kind as error:
        return error
    raise AssertionError(f"{function} did not raise {kind.__name__}")


def command(line, status=0, stdin=""):
    name, *arguments = shlex.split(line)
    words = [Path(sys.executable).with_name(name), *arguments]
    done = subprocess.run(words, input=stdin, capture_output=True, text=True, check=False)
    assert done.returncode == status, f"{line}\n{done.stderr}"
    return done


def models():
    model = load("decoder.onnx", weights_dirs=["."])
    assert isinstance(model, Model) and not list(model.warnings)
    assert str(model) == model.text(generic=False, locations=True)
    assert "loc(" in str(model) and "loc(" not in model.text(locations=False)
    assert parse(model.text(generic=True), weights_dirs=["."]).text() == model.text()
    assert model.save("new/m.mlir") == Path("new/m.mlir")
    assert model.save("new/one.onnx") == Path("new/one.onnx")

    report = model.run("tp-shard", ranks=2, rules=["arithmetic.rules"])
    assert isinstance(report, Report) and report.summaries[0] in str(report)
    plan = model.save("new/m.onnx", target="onnx")
    assert plan == Path("new/m.plan.json") and Path("new/m_tp2_rank1.onnx").exists()
    assert json.loads(model.save("new/t.onnx", target="tensorrt").read_text())["mesh"] == {"tp": 2}
    check = model.verify(path=plan, target="onnx", inputs=INPUTS, tolerance=1e-3)
    assert isinstance(check, Verification) and "verified" in str(check)
    assert set(check.errors) == set(RESULTS) and max(model.verify().errors.values()) < 1e-4
    error = raised(VerificationError, model.verify, "int4/m.plan.json", inputs=FEEDS)
    assert isinstance(error, MeshwrightError)

    diagnostic = load("weights.mlir").run(pipeline="tp-shard").diagnostics[0]
    assert isinstance(diagnostic, Diagnostic) and isinstance(diagnostic.place, Place)
    assert diagnostic.severity in ("warning", "remark") and diagnostic.message
    error = raised(MeshwrightError, parse, text=BAD)
    assert "f32[5]" in error.message and error.place.file
    assert (error.place.line, error.place.column, error.place.node) == (3, 3, "y")


def passes():
    Path("tp.json").write_text(Path("hints.json").read_text().replace('"CP"', '"TP"'))
    for pipeline in [
        "canonicalize,fuse-attention,fuse_gqa,sink-split",
        'tp-shard{ranks=2 divide="d?wn:0" replicate=[wq, wk] vocabulary=false}',
        "tp-shard{vocabulary, hints=tp.json}",
        "cp-shard{ranks=2 divide=ids:1 replicate=past_key,past_value strategy=gather}",
        "quantize{format=int8 scales=tensor symmetric=false exclude=layers.0.q tied}",
        "quantize{format=int8 scales=channel activations=per-token}",
        "quantize{format=int8 activations=static calibration=decoder/inputs.npz}",
        "quantize{format=int4 block=16 activations=none}",
        "quantize{format=fp8 activations=dynamic}",
        "quantize{format=mxfp8}",
        "quantize{format=mxfp4}",
        "quantize{format=nvfp4}",
        "stream-memory{budget=8KiB shapes=B:2,S:5,P:3 prefetch=0}",
        "stream-memory{phases=4 stages=2 schedule=batch weights=off-chip,preload,min:4 trace}",
        "stream-memory{phases=2 replicas=4 over=dp schedule=batch-clustered-io "
        'weights=off-chip,consecutive:2,min-sharded:8 place="w*=on-chip"}',
    ]:
        model = load("decoder.onnx")
        model.run(pipeline)
        assert model.verify(inputs=FEEDS).errors, pipeline
    for option in ("strategy=ulysses", "strategy=tensorrt", "hints=hints.json"):
        model = load("attention.mlir")
        model.run(f"fuse-attention,cp-shard{{{option}}}")
        assert "collective." in model.text() and model.verify().errors


def runners():
    carry = {"present_key": "past_key", "present_value": "past_value"}
    options = {"provider": "cpu", "threads": 1, "optimize": True, "prepack": False}
    with Runner(plan="tp2/m.plan.json", carry=carry, use_mpi=False, **options) as runner:
        assert str(runner.inputs["ids"].dtype) == "i64"
        assert tuple(runner.outputs["logits"].shape) == ("B", "S", 24)
        assert list(runner.run(feeds=FEEDS)) == ["logits"]
        close(runner.state()["past_key"], RESULTS["present_key"])
        later = runner.run({"ids": FEEDS["ids"]}, outputs=["present_key"])
        assert later["present_key"].shape == (2, 2, 13, 4)
        runner.reset()
        raised(MeshwrightError, runner.run, {"ids": FEEDS["ids"]})
    with Runner("tp2/m.plan.json") as runner:
        close(runner.run_ranks(FEEDS)[1]["present_key"], RESULTS["present_key"][:, 1:])
    with Runner("budget/m.plan.json") as runner:
        close(runner.run(FEEDS)["logits"], RESULTS["logits"])
        usage = runner.memory_usage
        assert 0 < usage.peak <= usage.budget == 8192 and usage.moved > 0


def torch_programs():
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))
    x, target = torch.randn(8, 4), torch.randn(8, 4)
    program = torch.export.export(module, (x,))
    torch.export.save(program, "module.pt2")
    rows = ({0: torch.export.Dim.DYNAMIC},)
    for model in [
        load(module, example_inputs=(x,), dynamic_shapes=rows),
        load(module, {"input": x}),
        load(program),
        load(make_fx(module)(x)),
        load("module.pt2"),
    ]:
        assert list(model.verify().errors) == ["output_0"]

    class Reduced(torch.nn.Module):
        def forward(self, x):
            ops = torch.ops._c10d_functional
            return ops.wait_tensor(ops.all_reduce(x, "sum", "1"))

    with Runner(load(Reduced(), (x,), mesh={"1": 2}).save("new/reduced.onnx")) as runner:
        close(runner.run({"x": x.numpy()})["output_0"], 2 * x)

    @torch.library.custom_op("mylib::softcap", mutates_args=())
    def softcap(x: torch.Tensor, cap: float) -> torch.Tensor:
        return torch.tanh(x / cap).clamp(min=0) * cap

    softcap.register_fake(lambda x, cap: torch.empty_like(x))

    @register_converter("mylib::softcap")
    def convert(call, x, cap):
        if cap <= 0:
            raise call.refuse("the cap must be positive")
        assert tuple(call.shape) == (8, 4)
        y = call.op("Tanh", call.div(x, cap))
        y = call.choose(call.apply("Greater", y, 0), y, 0.0)
        y = call.concat(call.split(call.transpose(y, [1, 0]), 0, [1, 3]), 0)
        y = call.op("Squeeze", call.slice(call.expand(y, [2, 4, 8]), 0, 0, 1), [0])
        y = call.reshape(call.op("Transpose", y, perm=[1, 0]), call.shape)
        y = call.sub(call.add(y, call.constant(1.0, call.dtype)), 1)
        return call.cast(call.mul(y, cap), call.dtype)

    class Capped(torch.nn.Module):
        def forward(self, x, cap):
            return softcap(x, cap)

    assert load(Capped(), (x, 2.0)).verify().errors["output_0"] < 1e-5
    assert "must be positive" in raised(MeshwrightError, load, Capped(), (x, -1.0)).message

    loss = torch.nn.functional.mse_loss
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
    step = training_step(
        module=module,
        loss=loss,
        optimizer=optimizer,
        inputs=x,
        targets=target,
        replicas=4,
        accumulation=2,
        max_grad_norm=0.5,
        defer_reduction=True,
    )
    step.run(
        "stream-memory{phases=2 recompute schedule=interleaving activations=off-chip "
        "optimizer=off-chip,orthogonal:2,on-demand,min-sharded:8 accumulators=on-chip}"
    )
    with Trainer(step.save("new/step.onnx"), threads=1) as trainer:
        first = trainer.step(x, target, lr_scale=0.5)
        weights = trainer.weights()
        assert set(weights) == set(module.state_dict()) < set(trainer.state())
        assert trainer.state_bytes()[3]["optimizer"] > 0
    expected = loss(module(x), target)
    expected.backward()
    close(first["loss"], expected.item())
    close(first["grad_norm"], torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5))
    close(weights["0.weight"], (module[0].weight - 0.05 * module[0].weight.grad).detach())


def commands():
    done = command(
        "opt-tool decoder.onnx -p canonicalize --pass=cp-shard --pass-pipeline fuse-gqa --ranks 3 "
        f"--target onnx --weights-dir . --verify --inputs {INPUTS} --tolerance 1e-3 --timing "
        "--emit-hints emitted.json --report report.html --print-ir-after=shard-propagate "
        "--output cli/m.onnx"
    )
    assert "verified 3 outputs on 3 ranks" in done.stderr and "shard<cp" in done.stderr
    assert json.loads(Path("emitted.json").read_text())["parallelism"] == "CP"
    assert "<html" in Path("report.html").read_text("utf-8")

    done = command(
        "opt-tool attention.mlir --hints hints.json --target tensorrt --dry-run -o dry/m.onnx "
        "--mlir-timing --mlir-print-ir-after-all --mlir-print-op-generic"
    )
    assert json.loads(done.stdout)["devices"] == [3, 1] and not Path("dry").exists()

    done = command(
        "opt-tool rewritten.mlir --rules arithmetic.rules --rules structure.rules --rule-stats "
        "--disable-rule user_square --explain-rule user_reciprocal --lower --print-generic "
        "--no-locations --print-ir-after-all"
    )
    assert "user_double_negation" in done.stderr and "onnx.Pow" in parse(done.stdout).text()

    command(
        "opt-tool --split-input-file --verify-diagnostics -p canonicalize "
        "--mlir-print-ir-after=canonicalize",
        stdin=f"{BAD}// -----\n{BAD}",
    )
    assert "stream-memory" in command("opt-tool --list-passes").stdout
    command("opt-tool decoder.onnx --pass=no-such-pass", status=2)

    command(
        f"meshwright-run tp2/m.plan.json --inputs {INPUTS} -o results.npz --provider cpu "
        "--threads 1 --optimize --steps 2 --carry present_key=past_key "
        "--carry present_value=past_value"
    )
    assert np.load("results.npz")["present_key"].shape == (2, 2, 13, 4)


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:  # The commands spend their time in starting.
        started = pool.submit(commands)
        models()
        passes()
        runners()
        torch_programs()
        started.result()
