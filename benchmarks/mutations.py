"""Counts the planted faults that `--verify` and `--check` catch, and prints Markdown tables.

    python benchmarks/mutations.py [check] [verify] [--sites first,middle,last] [--only TEXT]

The models are a tiny Llama with biases and a tiny Mixtral, or the checkpoints given as `--dense`
and `--experts`. Each right plan must pass first. Every miss and false alarm is listed at the end.
"""

import argparse
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from faults import KINDS, faults
from meshwright.api import MeshwrightError, load
from meshwright.verify.check import check_plan
from meshwright.verify.verifier import Verifier
from speed import row, table

TP, CP, EP = "tp-shard{ranks=2}", "cp-shard{ranks=2}", "ep-shard{ranks=2}"
WEIGHTS, ACTIVATIONS = "quantize{format=int4}", "quantize{format=int8 activations=dynamic}"
CASES = [
    *(("dense", dtype, p) for dtype in ("f32", "bf16") for p in (TP, CP, f"{TP},{CP}")),
    ("dense", "f32", "cp-shard{ranks=2 cache=false}"),
    *(("dense", "f32", p) for q in (WEIGHTS, ACTIVATIONS) for p in (f"{q},{TP}", f"{TP},{q}")),
    ("dense", "bf16", f"{ACTIVATIONS},{TP},{CP}"),
    ("dense", "bf16", f"{TP},{CP},{WEIGHTS}"),
    *(("experts", dtype, EP) for dtype in ("f32", "bf16")),
    ("experts", "f32", f"{WEIGHTS},{EP}"),
    ("experts", "bf16", f"{EP},{ACTIVATIONS}"),
]
SIZES = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4}


def write_checkpoint(kind, folder):
    import torch
    import transformers as hf

    torch.manual_seed(0)
    if kind == "dense":
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, attention_bias=True, mlp_bias=True))
    else:
        model = hf.MixtralForCausalLM(hf.MixtralConfig(**SIZES, num_local_experts=4))
    with torch.no_grad():
        for parameter in model.parameters():  # Zero biases and flat attention would hide faults.
            parameter.add_(torch.randn_like(parameter) * 0.08)
    model.save_pretrained(folder)
    return folder


def verdict(tool, model, plan):
    """`passed`, `caught`, or for the check also `undecided`, which does not count as caught."""
    try:
        if tool == "verify":
            Verifier(model, explains=False).check(plan)
        elif check_plan(plan).doubts:
            return "undecided"
    except MeshwrightError:
        return "caught"
    return "passed"


def run_case(model, folder, flags, notes):
    """Yield each planted fault, with the tools that have caught it."""
    plan = model.save(folder / "right" / "m.onnx", flush=False)
    for tool in flags.tools:
        if (found := verdict(tool, model, plan)) != "passed":
            notes.append(f"false alarm of {tool} ({found})")
    for fault in faults(plan, sites=flags.sites.split(",")):
        shutil.rmtree(folder / "broken", ignore_errors=True)
        broken = fault.plant(folder / "broken")
        caught = {tool for tool in flags.tools if verdict(tool, model, broken) == "caught"}
        for tool in flags.tools:
            if tool not in caught and (tool == "verify" or fault.in_graphs):
                notes.append(f"{tool} missed: {fault}")
        yield fault, caught


def cells(counts, tools):
    shown = f"{counts['check']} of {counts['in graphs']}" if "check" in tools else ""
    verified = f"{counts['verify']} of {counts['planted']}" if "verify" in tools else ""
    return counts["planted"], verified, shown, counts["check, though not in graphs"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tools", nargs="*", default=["check", "verify"])
    parser.add_argument("--sites", default="first,middle,last")
    parser.add_argument("--only", default="", help="only the cases whose names hold this text")
    parser.add_argument("--dense", type=Path)
    parser.add_argument("--experts", type=Path)
    flags = parser.parse_args()
    headings = ["Planted", "`--verify`", "`--check`, of those in the graphs", "and of the others"]
    by_kind, problems = {kind: Counter() for kind in (*KINDS, "all")}, []
    table("Pipeline", *headings)
    with tempfile.TemporaryDirectory() as scratch:
        for kind, dtype, pipeline in CASES:
            if flags.only not in (name := f"{kind} {dtype} `{pipeline}`"):
                continue
            if getattr(flags, kind) is None:
                setattr(flags, kind, write_checkpoint(kind, Path(scratch, kind)))
            model, counts, notes = load(getattr(flags, kind), dtype=dtype), Counter(), []
            model.run(pipeline)
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                for fault, caught in run_case(model, Path(folder), flags, notes):
                    if "check" in caught and not fault.in_graphs:
                        caught = caught - {"check"} | {"check, though not in graphs"}
                    for each in (counts, by_kind[fault.kind], by_kind["all"]):
                        each.update(["planted", *caught, *["in graphs"] * fault.in_graphs])
            row(name, *cells(counts, flags.tools))
            problems += (f"{name}: {note}" for note in notes)
    table("Fault", *headings)
    for kind, counts in by_kind.items():
        row(kind, *cells(counts, flags.tools))
    print("", *problems, sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
