"""Fits the overheads of the estimates to serving engines' measurements, and reports the errors.

    python benchmarks/estimates.py SERVING.csv [--config NAME=FOLDER ...] [--rows] [--no-fit]

The table has the columns model, gpu, precision, tp, moe_ep, concurrency, input_tokens,
output_tokens, ttft_ms and itl_ms, as aiconfigurator's `silicon_sample.csv` gives them. Each row's
model is traced from its config, quantized and divided by the real passes, and priced as
`--machine TPxGPU,collectives=fused` prices it. `--config` adds a model that `MODELS` lacks.

"Left out" predicts each model from a fit to the others. Models of one architecture and size, such
as Llama 3.1 and 3.3, are left out together. No fit starts from the values that ship.
"""

import argparse
import csv
import json
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from meshwright.api import Model
from meshwright.base import fitting
from meshwright.base.load import Load
from meshwright.base.machine import Overheads
from meshwright.base.machine.reading import read_machine
from meshwright.frontend.sources import Source
from meshwright.passes.estimate import stages_of
from meshwright.passes.estimate.serving import forecast


def decoder(kind, name, layers, hidden, heads, kv_heads, vocabulary, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    sizes |= {"num_key_value_heads": kv_heads} if kv_heads else {}
    names = {"model_type": kind, "architectures": [f"{name}ForCausalLM"]}
    return names | sizes | {"vocab_size": vocabulary, "max_position_embeddings": 16384} | more


LLAMA_3 = decoder("llama", "Llama", 80, 8192, 64, 8, 128256, intermediate_size=28672)
QWEN_3 = {"moe_intermediate_size": 1536, "num_experts": 128, "num_experts_per_tok": 8}
FALCON = {"num_kv_heads": 8, "new_decoder_architecture": True}
MODELS = {
    "meta-llama/Llama-3.1-70B": LLAMA_3,
    "meta-llama/Llama-3.3-70B-Instruct": LLAMA_3,
    "Qwen/Qwen3-235B-A22B-FP8": decoder(
        "qwen3_moe", "Qwen3Moe", 94, 4096, 64, 4, 151936, head_dim=128, **QWEN_3
    ),
    "openai/gpt-oss-120b": decoder("gpt_oss", "GptOss", 36, 2880, 64, 8, 201088),
    "GPT-J 6B": decoder("gptj", "GPTJ", 28, 4096, 16, None, 50400),
    "LLaMA 7B": decoder("llama", "Llama", 32, 4096, 32, 32, 32000, intermediate_size=11008),
    "LLaMA 70B": LLAMA_3 | {"vocab_size": 32000},
    "Falcon 180B": decoder("falcon", "Falcon", 80, 14848, 232, None, 65024, **FALCON),
}
FORMATS = {"fp8": "quantize{format=fp8}", "fp4": "quantize{format=nvfp4}"}
ONLY_EXPERTS = {"gpt_oss": "quantize{format=mxfp4 exclude=self_attn,router,lm_head}"}
"""Checkpoints that are published with all but their experts in bf16."""
START = {"launch_us": 3.0, "prompt_launch_us": 20.0, "four_bit_rate": 1.0, "queueing": 0.5}
FIRST_TOKEN_WEIGHT = 0.3
"""Engines differ far more in their first tokens, by how they queue."""


class Row:
    def __init__(self, cells, config, scratch):
        self.cells, self.config = cells, json.dumps(config, sort_keys=True)
        ranks, gpu = int(cells["tp"]), cells["gpu"].removesuffix("_sxm")
        self.machine = read_machine(f"{ranks}x{gpu},collectives=fused")
        self.load = Load(*(int(cells[k]) for k in ("concurrency", "input_tokens", "output_tokens")))
        passes = [ONLY_EXPERTS.get(config["model_type"]) or FORMATS.get(cells["precision"])]
        passes += ["ep-shard{over=tp}"] * (int(cells.get("moe_ep") or 1) > 1)
        passes += ["tp-shard"] * (ranks > 1)
        self.stages = compiled(self.config, ",".join(filter(None, passes)), ranks, scratch)
        self.has_experts = any(op.kind.startswith("tensor.routed") for op in self.products)
        self.measured = np.array([float(cells[key] or "nan") for key in ("itl_ms", "ttft_ms")])

    @property
    def products(self):
        return self.stages[0].ledger.products

    def ratios(self, overheads):
        """Estimated over measured: the time between tokens, and that to the first."""
        found = forecast(self.stages, [], replace(self.machine, overheads=overheads), self.load)
        return np.array([found.token, found.first_token]) * 1e3 / self.measured


@cache
def compiled(config, pipeline, ranks, scratch):
    (scratch / "config.json").write_text(config)
    model = Model(Source.named(str(scratch), (), needs_weights=False, dtype="bf16"))
    model.run(pipeline, ranks=ranks)
    return stages_of(model.module, read_machine(f"{ranks}xh100"), Load(), {})[0]


def fit(rows):
    def errors(**figures):
        ratios = [row.ratios(Overheads(**figures)) for row in rows]
        return np.nan_to_num(np.log(ratios) * [1, FIRST_TOKEN_WEIGHT]).ravel()

    return Overheads(**fitting.fit(errors, START, pull=0.05))


def left_out(rows):
    fits = {}
    for config, name in {row.config: row.cells["model"] for row in rows}.items():
        fits[config] = fit([row for row in rows if row.config != config] or rows)
        print(f"without {name}: {fits[config]}", flush=True)
    print(f"fitted to all: {fit(rows)}\nas shipped: {Overheads()}\n")
    return np.array([row.ratios(fits[row.config]) for row in rows])


def report(rows, ratios):
    print("| Rows | Count | " + " | ".join(f"{name}: mean, worst" for name in ratios) + " |")
    print("|---|--:|" + "--:|" * len(ratios))
    experts = np.array([row.has_experts for row in rows])
    alone = np.array([row.load.requests == 1 for row in rows])
    for name, chosen, column in (
        ("Between tokens, dense", ~experts, 0),
        ("Between tokens, experts", experts, 0),
        ("First token, one request", alone, 1),
        ("First token, under load", ~alone, 1),
    ):
        errors = [abs(each[chosen, column] - 1) for each in ratios.values()]
        errors = [each[~np.isnan(each)] for each in errors]
        if len(errors[0]):
            cells = " | ".join(f"{each.mean():.1%}, {each.max():.0%}" for each in errors)
            print(f"| {name} | {len(errors[0])} | {cells} |")


def main(flags, scratch):
    configs = dict(MODELS)
    for name, _, folder in (each.rpartition("=") for each in flags.config):
        configs[name] = json.loads(Path(folder, "config.json").read_text())
    with flags.table.open(newline="") as file:
        table = list(csv.DictReader(file))
    for name in sorted({cells["model"] for cells in table} - configs.keys()):
        print(f"skipping {name}: give its folder with --config")
    rows = [
        Row(each, configs[each["model"]], scratch) for each in table if each["model"] in configs
    ]
    ratios = {} if flags.no_fit else {"Left out": left_out(rows)}
    ratios["As shipped"] = np.array([row.ratios(Overheads()) for row in rows])
    for row, *each in zip(rows, *ratios.values(), strict=True) if flags.rows else ():
        keys = ("model", "gpu", "engine", "precision", "tp")
        print(*map(row.cells.get, keys), row.load, row.measured, *np.round(each, 2))
    report(rows, ratios)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--config", action="append", default=[], metavar="NAME=FOLDER")
    parser.add_argument("--rows", action="store_true", help="print each row's ratios too")
    parser.add_argument("--no-fit", action="store_true", help="only try the values that ship")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
