"""Runs speed.py's jobs with this installation and with another in turn, and prints the ratios.

python benchmarks/against.py OTHER_VENV [weights] [large] [depth] [scaling] [dry-run] [start-up]
"""

import contextlib
import io
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import speed
from speed import HERE, OPT_TOOL, Bench, Cost, row, table


class Paired(Bench):
    def __init__(self, folder: Path, repeats: int, other: Path) -> None:
        super().__init__(folder, repeats)
        self.other, self.shape = other / "bin", ""
        self.costs: dict[str, list[tuple[Cost, Cost]]] = defaultdict(list)
        # A release that cannot wait for the disk is compared with a run that does not.
        usage = subprocess.check_output([self.other / "opt-tool", "--help"], text=True)
        self.other_flushes = "--no-flush" in usage

    def model(self, shape: str, *flags: object) -> Path:
        self.shape = f"{shape} {flags[1]}" if flags[:1] == ("--layers",) else shape
        return super().model(shape, *flags)

    def compare(self, *_: object) -> None:
        """Polygraphy is no part of this comparison."""

    def once(self, *command: object) -> Cost:
        program, *arguments = command
        is_one_pass = HERE / "one_pass.py" in arguments
        if program != OPT_TOOL and not is_one_pass:
            return super().once(*command)
        ours = () if is_one_pass or self.other_flushes else ("--no-flush",)
        other = self.other / Path(program).name
        pair = super().once(*command, *ours), super().once(other, *arguments)
        if is_one_pass:
            # The pass alone, without start-up and import.
            figures = ([*map(float, cost.log.split()[-2:])] for cost in pair)
            job = f"{arguments[2]}, {arguments[1].stem}"
            self.costs[job].append(tuple(Cost(s, s, megabytes, "") for s, megabytes in figures))
        else:
            flags = [str(word) for word in arguments if not isinstance(word, Path) and word != "-o"]
            subject = "one op" if arguments[0].suffix == ".mlir" else self.shape
            self.costs[" ".join([subject, *flags])].append(pair)
        return pair[0]

    def report(self) -> None:
        table("Job", *(f"{name}: this / other" for name in speed.COSTS))
        for job, pairs in self.costs.items():
            best = [[min(pair[side][i] for pair in pairs) for side in (0, 1)] for i in range(3)]
            row(f"`{job}`", *(f"{a:.2f} / {b:.2f} = {a / max(b, 1e-9):.2f}" for a, b in best))


if __name__ == "__main__":
    parser = speed.flag_parser(__doc__, "other")
    flags = parser.parse_args()
    if not (Path(flags.other) / "bin" / "opt-tool").exists():
        sys.exit(f"{flags.other} is not a virtual environment with Meshwright in it")
    with tempfile.TemporaryDirectory(dir=flags.scratch) as folder:
        bench = Paired(Path(folder), flags.repeats, Path(flags.other).absolute())
        with contextlib.redirect_stdout(io.StringIO()):
            bench.run(flags.sections)
        bench.report()
