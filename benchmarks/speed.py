"""Measures opt-tool's time and memory beside Polygraphy and cp, and prints Markdown tables.

    python benchmarks/speed.py [weights] [large] [depth] [scaling] [dry-run] [start-up]

Polygraphy (`pip install polygraphy onnx-graphsurgeon`) is left out where it is not installed.
`large` needs 33 GB of disk, and Polygraphy needs 9 GB of memory in `weights`.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HERE, BIN = Path(__file__).parent, Path(sys.executable).parent
OPT_TOOL, POLYGRAPHY = BIN / "opt-tool", BIN / "polygraphy"
SMALL = "onnx.graph @main(%x: f32[B, 4]) {\n  %y = onnx.Relu %x : f32[B, 4]\n  onnx.return %y\n}\n"
SECTIONS = ("weights", "large", "depth", "scaling", "dry-run", "start-up")
SETTLE_SECONDS = 6.0
PASSES = (
    "canonicalize",
    "tp-shard",
    "cp-shard",
    "sink-split",
    "fuse-attention",
    "fuse-gqa",
    "quantize{format=int8}",
    "stream-memory{budget=1MiB}",
)


class Cost(NamedTuple):
    seconds: float
    cpu: float
    megabytes: float
    log: str

    def cells(self) -> list[str]:
        return [f"{self.seconds:.2f}", f"{self.cpu:.2f}", f"{self.megabytes:.0f}"]


COSTS = ("Wall s", "CPU s", "Peak MB")


def table(*headings: object) -> None:
    print()
    row(*headings)
    row(*["---"] * len(headings))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


class Bench:
    """This process stays small, since a child's peak memory starts at its parent's."""

    sections = SECTIONS

    def __init__(self, folder: Path, repeats: int) -> None:
        self.folder, self.repeats = folder, repeats
        self.output = folder / "out" / "m.onnx"
        self.pause = 0.0

    def run(self, sections: list[str]) -> None:
        if unknown := set(sections) - set(self.sections):
            sys.exit(f"no section {', '.join(unknown)}")
        for section in sections or self.sections:
            getattr(self, section.replace("-", "_"))()

    def once(self, *command: object) -> Cost:
        time.sleep(self.pause)
        self.output.parent.mkdir()
        with tempfile.TemporaryFile("w+") as log:
            start = time.perf_counter()
            child = subprocess.Popen([*map(str, command)], stdout=subprocess.DEVNULL, stderr=log)
            _, status, usage = os.wait4(child.pid, 0)
            seconds = time.perf_counter() - start
            log.seek(0)
            cost = Cost(
                seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 976.6, log.read()
            )
        shutil.rmtree(self.output.parent)
        if status:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{cost.log[-2000:]}")
        return cost

    def best(self, *command: object) -> Cost:
        return min(self.once(*command) for _ in range(self.repeats))

    def model(self, shape: str, *flags: object) -> Path:
        """A new model, in place of the last."""
        path, script = self.folder / "in" / "m.onnx", HERE / "decoder.py"
        shutil.rmtree(path.parent, ignore_errors=True)
        self.once(sys.executable, script, path, "--shape", shape, *flags)
        return path

    def shard(self, model: Path, ranks: int, *flags: object) -> Cost:
        sharding = ("--pass=tp-shard", "--ranks", ranks)
        return self.best(OPT_TOOL, model, *sharding, *flags, "-o", self.output)

    def compare(self, model: Path, ranks: int, ours: Cost, label: object) -> None:
        """A row for Polygraphy. It runs once on large models, which take it half a minute."""
        if POLYGRAPHY.exists():
            command = (POLYGRAPHY, "multi-device", "shard", model, "--one-shot")
            flags = ("--parallelism", "TP", "--nb-rank", ranks, "-o", self.output)
            cost = self.once(*command, *flags)
            cost = min(cost, self.best(*command, *flags)) if cost.seconds < 10 else cost
            row(label, "Polygraphy", *cost.cells(), f"{cost.seconds / ours.seconds:.1f} x opt-tool")

    def small(self, *flags: str) -> Cost:
        (path := self.folder / "small.mlir").write_text(SMALL)
        return self.best(OPT_TOOL, path, *flags)

    def weights(self) -> None:
        table("2.2 GB, ranks", "Tool", *COSTS, "Wall time")
        model, start_up = self.model("1b", "--plugin"), self.small()
        # A virtual machine hands freed memory back to its host within seconds, and filling it again
        # is slow. Without a pause, only cp starts soon enough to reuse the last run's pages.
        os.sync()
        self.pause = SETTLE_SECONDS
        copy = self.best("cp", f"{model}.data", self.output)
        row("", "cp", *copy.cells()[:2], "", "")
        for ranks in (2, 8):
            ours = self.shard(model, ranks)
            ratio = (ours.seconds - start_up.seconds) / copy.seconds
            row(ranks, "opt-tool", *ours.cells(), f"{ratio:.1f} x cp, less start-up")
            self.compare(model, ranks, ours, ranks)
        self.pause = 0.0

    def large(self) -> None:
        table("Llama-3-8B shape, 16 GB", *COSTS)
        model = self.model("8b")
        row("cp", *self.once("cp", f"{model}.data", self.output).cells()[:2], "")
        command = (OPT_TOOL, model, "--pass=tp-shard", "--ranks", 2, "-o", self.output)
        row("opt-tool, 2 ranks", *self.once(*command).cells())

    def depth(self) -> None:
        table("Tiny layers", "Tool", *COSTS, "Wall time")
        for layers in (80, 320):
            model = self.model("tiny", "--layers", layers, "--plugin")
            ours = self.shard(model, 2)
            row(layers, "opt-tool", *ours.cells(), "")
            self.compare(model, 2, ours, layers)

    def scaling(self) -> None:
        table("Pass", "CPU s, 32 layers", "320", "Ratio", "MB, 32 layers", "320", "Ratio")
        small, large = self.folder / "small.onnx", self.folder / "large.onnx"
        for path, layers in ((small, 32), (large, 320)):
            self.once(sys.executable, HERE / "decoder.py", path, "--shape=tiny", "--layers", layers)
        for name in PASSES:
            # The machine's speed drifts. So the two sizes take turns, and the small one runs ten
            # times over, which makes both measurements equally long.
            runs = [
                self.once(sys.executable, HERE / "one_pass.py", path, name, count).log.split()[-2:]
                for _ in range(self.repeats)
                for path, count in ((small, 10), (large, 1))
            ]
            best = [min([*map(float, run)] for run in runs[start::2]) for start in (0, 1)]
            seconds, megabytes = zip(*best, strict=True)
            times = [f"{value:.2f}" for value in seconds] + [f"{seconds[1] / seconds[0]:.1f}"]
            sizes = [f"{value:.0f}" for value in megabytes] + [f"{megabytes[1] / megabytes[0]:.1f}"]
            row(f"`{name}`", *times, *sizes)

    def dry_run(self) -> None:
        table("`--dry-run`, 8 ranks, no weight file", *COSTS)
        for shape in ("70b", "405b"):
            cost = self.shard(self.model(shape, "--no-weights"), 8, "--dry-run")
            row(f"Llama-3-{shape.upper()} shape", *cost.cells())

    def start_up(self) -> None:
        table("Start-up", *COSTS)
        imports = "import onnx, xdsl.dialects.builtin"
        row(f"`{imports}`", *self.best(sys.executable, "-c", imports).cells())
        row("opt-tool on one op", *self.small().cells())
        row("the same with `--pass=canonicalize`", *self.small("--pass=canonicalize").cells())


def flag_parser(doc: str, *positionals: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc.partition("\n")[0])
    for name in positionals:
        parser.add_argument(name)
    parser.add_argument("sections", nargs="*", help="default: all")
    parser.add_argument("--repeats", type=int, default=3, help="the best run of these is reported")
    parser.add_argument("--scratch", type=Path, help="a folder on the disk to use")
    return parser


if __name__ == "__main__":
    flags = flag_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory(dir=flags.scratch) as folder:
        Bench(Path(folder), flags.repeats).run(flags.sections)
