"""Write a release's sample files: `python write_samples.py FOLDER`, with that release installed.

A folder is never written again once it is committed: it stands for what users have on their disks.
`samples.json` says what each file must give. Copy the newest `program.py` beside it, and extend it.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from meshwright.api import Runner, Trainer, load, parse, training_step

SOURCES = Path(__file__).resolve().with_name("sources")
SIZES = {"B": 2, "S": 5, "P": 3}
# Name: source, pipeline, target.
PIPELINES = {
    "tp2": ("decoder.onnx", "tp-shard{ranks=2}", "onnx"),
    "tp3": ("decoder.onnx", "canonicalize,tp-shard{ranks=3}", "onnx"),
    "cp2": ("decoder.onnx", "cp-shard{ranks=2}", "onnx"),
    "mesh": ("decoder.onnx", "tp-shard{ranks=2},cp-shard{ranks=2}", "onnx"),
    "pipeline": ("decoder.onnx", "tp-shard{ranks=2},pp-shard{ranks=2}", "onnx"),
    "streamed_pipeline": ("decoder.onnx", "pp-shard,stream-memory{weights=off-chip}", "onnx"),
    "int4": (
        "decoder.onnx",
        "quantize{format=int4 block=8 symmetric=false exclude=w*},tp-shard",
        "onnx",
    ),
    "int8": ("decoder.onnx", "quantize{format=int8 activations=dynamic exclude=w*}", "onnx"),
    "nvfp4": (
        "decoder.onnx",
        "quantize{format=nvfp4 activations=dynamic exclude=w*,up*}",
        "tensorrt",
    ),
    "tensorrt": ("decoder.onnx", "tp-shard,stream-memory{budget=1MiB}", "tensorrt"),
    "ulysses": ("attention.mlir", "cp-shard{strategy=ulysses}", "onnx"),
    "nb_rank": ("attention.mlir", "cp-shard{strategy=tensorrt}", "tensorrt"),
    "budget": ("decoder.onnx", "stream-memory{budget=8KiB shapes=B:2,S:5,P:3}", "onnx"),
    "stages": ("decoder.onnx", "stream-memory{phases=4 stages=2 weights=off-chip}", "onnx"),
    "replicas": (
        "decoder.onnx",
        "stream-memory{phases=2 replicas=2 weights=off-chip,sharded,min-sharded:8}",
        "onnx",
    ),
}
# Name: options of `training_step`, pipeline.
TRAINING = {
    "train1": ({}, "stream-memory{phases=2 activations=off-chip}"),
    "train2": (
        {"replicas": 2, "accumulation": 2, "max_grad_norm": 1.0},
        "stream-memory{optimizer=off-chip,sharded,min-sharded:8}",
    ),
}
samples = {"texts": {}, "plans": {}, "rules": {}}


def opt_tool(*arguments):
    command = [Path(sys.executable).with_name("opt-tool"), *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True)


def write(name, text):
    Path(name).write_text(text.replace(f"{Path.cwd()}{os.sep}", ""), "utf-8")


def store_text(name, model, case=None):
    """Store both forms of the IR. `case` says what it gives, if it can run."""
    write(f"{name}.mlir", model.text())
    write(f"{name}.generic.mlir", model.text(generic=True))
    samples["texts"][name] = case


def store_plan(name, model, inputs=None, target="onnx"):
    """Store the ONNX files and their results. Without `inputs`, feeds are made up."""
    plan = Path(os.path.relpath(model.save(f"{name}/m.onnx", target=target)))
    with Runner(plan) as runner:
        if inputs is None:
            inputs = f"{name}/inputs.npz"
            np.savez(inputs, **made_up(runner.inputs))
        np.savez(f"{name}/results.npz", **runner.run(dict(np.load(inputs))))
    case = {"inputs": inputs, "results": f"{name}/results.npz", "target": target}
    samples["plans"][plan.as_posix()] = case
    return case


def made_up(inputs):
    random, feeds = np.random.default_rng(0), {}
    for name, kind in inputs.items():
        shape = [SIZES.get(dim, 3) if isinstance(dim, str) else dim for dim in kind.shape]
        dtype = {"f32": np.float32, "i64": np.int64, "u8": np.uint8}[str(kind.dtype)]
        is_float = dtype is np.float32
        values = random.normal(size=shape) if is_float else random.integers(24, size=shape)
        feeds[name] = values.astype(dtype)
    return feeds


def write_sources():
    for path in sorted(SOURCES.glob("*.mlir")):
        shutil.copy(path, f"{path.stem}.handwritten.mlir")
        model = load(path)
        store_text(path.stem, model, store_plan(path.stem, model))

    proto = onnx.load("decoder/m.onnx")
    proto.doc_string, proto.graph.doc_string = 'A "tiny" decoder.\n', "One layer."
    proto.domain, proto.model_version = "org.example", 3
    proto.metadata_props.add(key="licence", value="none")
    proto.graph.metadata_props.add(key="kind", value="decoder")
    onnx.save(proto, "decoder.onnx", save_as_external_data=True, location="decoder.onnx.data")
    store_text("imported", load("decoder.onnx"), samples["texts"]["decoder"])


def write_pipelines():
    for name, (source, pipeline, target) in PIPELINES.items():
        model = load(source)
        report = model.run(pipeline)
        inputs = f"{Path(source).stem}/inputs.npz"
        store_text(name, model, store_plan(name, model, inputs, target))
        write(f"{name}/report.txt", f"{pipeline}\n{report}\n")

    for name, pipeline in (("tp", "tp-shard{ranks=3}"), ("cp", "cp-shard")):
        stages = ["shard-propagate", "shard-collectives"]
        printed = opt_tool("decoder.onnx", "-p", pipeline, "--print-ir-after", ",".join(stages))
        dumps = re.findall(r"^onnx\.graph.*?^}$", printed.stderr, re.M | re.S)
        for stage, dump in zip(stages, dumps, strict=True):
            store_text(f"{name}-{stage}", parse(dump))

    lowered = opt_tool("decoder.onnx", "-p", PIPELINES["budget"][1], "--lower").stdout
    store_text("lowered", parse(lowered), samples["texts"]["budget"])


def write_hints():
    opt_tool("attention.mlir", "-p", "fuse-attention,cp-shard", "--emit-hints", "hints.json")
    hints = json.loads(Path("hints.json").read_text("utf-8"))
    hints["dist_collectives"].update(groups=[3, 1], group_size=2)
    write("hints.json", json.dumps(hints, indent=2) + "\n")
    model = load("attention.mlir")
    model.run("fuse-attention,cp-shard{hints=hints.json}")
    store_text("hinted", model, store_plan("hinted", model, "attention/inputs.npz"))


def write_rules():
    for path in sorted(SOURCES.glob("*.rules")):
        shutil.copy(path, path.name)
        model = load("rewritten.mlir")
        model.run("", rules=[path.name])
        store_text(path.stem, model, samples["texts"]["rewritten"])
        samples["rules"][path.name] = {"before": "rewritten.mlir", "after": f"{path.stem}.mlir"}


def store_step(name, step, case):
    """Saving turns references to torch's live tensors into something that a file can hold."""
    store_text(name, load(step.save(f"{name}.mlir")), case)


def write_training():
    import torch

    for name, (options, pipeline) in TRAINING.items():
        torch.manual_seed(0)
        layers = torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2)
        module, batch = torch.nn.Sequential(*layers), (torch.randn(8, 4), torch.randn(8, 2))
        optimizer = torch.optim.AdamW(module.parameters(), lr=0.01)
        step = training_step(module, torch.nn.functional.mse_loss, optimizer, *batch, **options)
        case = {"inputs": f"{name}/inputs.npz", "results": f"{name}/results.npz", "steps": 3}
        if not options:
            store_step(f"{name}-step", step, case)
        report = step.run(pipeline)
        store_step(name, step, case)
        with Trainer(step.save(f"{name}/m.onnx")) as trainer:
            feeds = {key: x.numpy() for key, x in zip(trainer.inputs, batch, strict=False)}
            for _ in range(case["steps"]):
                results = trainer.step(**feeds)
            np.savez(case["inputs"], **feeds)
            np.savez(case["results"], **results, **trainer.state())
        write(f"{name}/report.txt", f"{pipeline}\n{report}\n")
        samples["plans"][f"{name}/m.plan.json"] = case


def main():
    (folder,) = sys.argv[1:]
    Path(folder).mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    if Path("samples.json").exists():
        sys.exit(f"{folder} already holds a release's samples; name a new folder")
    write_sources()
    write_pipelines()
    write_hints()
    write_rules()
    write_training()
    write("samples.json", json.dumps(samples, indent=1) + "\n")


if __name__ == "__main__":
    main()
