"""Times the way from a checkpoint to ranks, beside torch's exporters, and prints Markdown tables.

    python benchmarks/checkpoints.py [export] [large] [dry-run] [verify]

`export` compares with torch.onnx.export on a checkpoint of TinyLlama's shape, `large` compiles one
of Llama-8B's shape and needs 33 GB of disk, and `dry-run` compares with torch.export on Llama-70B.
`verify` runs --verify on 4 GB of weights, beside one run of the model in transformers.
Each of our runs is a whole command with an empty cache, unless it is called a second layout.
"""

import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from speed import COSTS, OPT_TOOL, Bench, flag_parser, row, table

KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
KEYS += ("num_key_value_heads", "vocab_size")
SHAPES = {
    "1B": (2048, 5632, 22, 32, 4, 32000),
    "2B": (2048, 8192, 25, 32, 8, 128256),
    "8B": (4096, 14336, 32, 32, 8, 128256),
    "70B": (8192, 28672, 80, 64, 8, 128256),
}
SHARD_BYTES = 5 << 30


def write_config(folder: Path, shape: str) -> Path:
    folder.mkdir()
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    sizes = dict(zip(KEYS, SHAPES[shape], strict=True))
    (folder / "config.json").write_text(json.dumps(config | sizes))
    return folder


def write_weights(folder: Path) -> None:
    """Shards of noise, written a block at a time."""
    import torch

    shards, size = [{}], 0
    for name, tensor in empty_model(folder).state_dict().items():
        if size + tensor.nbytes > SHARD_BYTES:
            shards, size = [*shards, {}], 0
        offsets = [size, size := size + tensor.nbytes]
        shards[-1][name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": offsets}
    noise = (torch.randn(1 << 22) / 50).bfloat16().view(torch.uint8).numpy().tobytes()
    places = {}
    for number, header in enumerate(shards):
        places |= dict.fromkeys(header, name := f"model-{number}.safetensors")
        text, size = json.dumps(header).encode(), [*header.values()][-1]["data_offsets"][1]
        with (folder / name).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.writelines(noise[: size - start] for start in range(0, size, len(noise)))
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def empty_model(folder: Path):
    import torch
    import transformers

    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        return transformers.AutoModelForCausalLM.from_config(config).eval()


def with_cache(model):
    """The model with a cache as flat ports, its example inputs, and their dynamic axes."""
    import torch
    import transformers

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, ids, mask, positions, past):
            cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
            logits = self.model(ids, mask, positions, cache=cache, logits_to_keep=1).logits
            return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    config, free = model.config, torch.export.Dim.DYNAMIC
    with model.device:
        shape = (2, config.num_key_value_heads, 5, config.head_dim)
        past = [torch.zeros(shape, dtype=model.dtype) for _ in range(2 * config.num_hidden_layers)]
        tokens = [torch.ones((2, length), dtype=torch.int64) for length in (3, 8, 3)]
    axes = (*[{0: free, 1: free}] * 3, [{0: free, 2: free}] * len(past))
    return Step().eval(), (*tokens, past), axes


def without_cache(model):
    """A smaller job than ours, with far fewer symbols. It gives the exporters their best time."""
    import torch

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, ids):
            return self.model(ids, use_cache=False, logits_to_keep=1).logits

    ids = torch.ones((2, 3), dtype=torch.int64, device=model.device)
    return Logits().eval(), (ids,), (dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC),)


def peer(job: str, folder: Path, output: Path) -> None:
    """Run in a process of its own. Only the exporter's call is timed, and printed last."""
    if job == "weights":
        return write_weights(folder)
    import torch
    import transformers

    if job == "forward":
        model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
        model(torch.arange(37).expand(3, -1), logits_to_keep=1)
        return None
    wrap = without_cache if job.endswith("no cache") else with_cache
    if job.startswith("torch.export"):
        step, inputs, axes = wrap(empty_model(folder))
        start = time.perf_counter()
        torch.export.export(step, inputs, dynamic_shapes=axes)
    else:
        step, inputs, axes = wrap(transformers.AutoModelForCausalLM.from_pretrained(folder))
        start = time.perf_counter()
        torch.onnx.export(step, inputs, output, dynamic_shapes=axes, external_data=True)
    print(f"\n{time.perf_counter() - start}", file=sys.stderr)


class Checkpoints(Bench):
    sections = ("export", "large", "dry-run", "verify")

    def checkpoint(self, shape: str, weights: bool = True) -> Path:
        folder = write_config(self.folder / shape, shape)
        if weights:
            self.once(sys.executable, __file__, "--peer", "weights", folder, self.output)
        table(f"Llama-{shape}", *COSTS, "Time beside the peer's")
        return folder

    def peer(self, exporter: str, folder: Path) -> float:
        """The time of the exporter's call alone, for a step with a cache."""
        times = []
        for job in (exporter, f"{exporter}, no cache"):
            command = (sys.executable, __file__, "--peer", job, folder, self.output)
            costs = [self.once(*command) for _ in range(self.repeats)]
            seconds, cost = min((float(cost.log.split()[-1]), cost) for cost in costs)
            times.append(seconds)
            row(job, f"{seconds:.2f}", "", f"{cost.megabytes:.0f}", f"{seconds / times[0]:.2f}")
        return times[0]

    def ours(self, folder: Path, peer: float | None, *flags: str) -> None:
        os.environ["MESHWRIGHT_CACHE"] = str(cache := self.folder / "cache")
        for label, ranks in (("First layout", 2), ("Second layout", 4)):
            command = (OPT_TOOL, folder, "--pass=tp-shard", f"--ranks={ranks}", *flags)
            costs = []
            for _ in range(self.repeats):
                if ranks == 2:
                    shutil.rmtree(cache, ignore_errors=True)
                costs.append(self.once(*command, "-o", self.output))
            cost = min(costs)
            row(
                f"{label}, {ranks} ranks",
                *cost.cells(),
                f"{cost.seconds / peer:.2f}" if peer else "",
            )
        shutil.rmtree(folder)

    def export(self) -> None:
        folder = self.checkpoint("1B")
        self.ours(folder, self.peer("torch.onnx.export", folder))

    def large(self) -> None:
        self.ours(self.checkpoint("8B"), None)

    def dry_run(self) -> None:
        folder = self.checkpoint("70B", weights=False)
        self.ours(folder, self.peer("torch.export", folder), "--dry-run")

    def verify(self) -> None:
        folder = self.checkpoint("2B")
        peer = self.once(sys.executable, __file__, "--peer", "forward", folder, self.output)
        row("One run in transformers", *peer.cells(), "1.00")
        cost = self.once(OPT_TOOL, folder, "--pass=tp-shard", "--verify", "-o", self.output)
        row("tp-shard with --verify", *cost.cells(), f"{cost.seconds / peer.seconds:.2f}")
        print(cost.log, file=sys.stderr)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peer"]:
        sys.exit(peer(sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4])))
    flags = flag_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory(dir=flags.scratch) as scratch:
        Checkpoints(Path(scratch), flags.repeats).run(flags.sections)
