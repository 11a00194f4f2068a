"""The `meshwright-run` command."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Final, NoReturn

from ..base.errors import Diagnostic, MeshwrightError, Place, UsageError
from ..base.files import read_bytes
from ..base.wording import counted
from ..runtime.archive import read_arrays, write_arrays
from ..runtime.gpu.triton import write_triton_model
from ..runtime.opening import BACKENDS, wants_processes
from ..runtime.plan import Plan
from ..runtime.processes import launcher, mpi, sockets
from ..runtime.processes.wire import Departed
from ..runtime.runner import Runner
from .command import (
    PLUGIN_FLAG,
    PLUGIN_HELP,
    VERSION_HELP,
    guarded,
    load_plugins,
    run_as_process,
    version_text,
)
from .generate_tool import add_generation_flags, generate, generation_misuse, runner_options
from .help import HelpFormatter, with_examples
from .paths import check_runner_output, triton_outputs


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 1 << 31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _pair(text: str) -> tuple[str, str]:
    output, _, target = text.partition("=")
    if not output or not target:
        raise argparse.ArgumentTypeError(f"write OUTPUT=INPUT, not {text!r}")
    return output, target


def _sizes(text: str) -> dict[str, int]:
    pairs = [item.rpartition("=") for item in text.split(",")]
    if not all(name for name, _, _ in pairs):
        raise argparse.ArgumentTypeError(f"write DIM=N,DIM=N, not {text!r}")
    return {name.strip(): _count(size.strip()) for name, _, size in pairs}


EXAMPLES: Final = {
    "Answer a question": "meshwright-run out/m.plan.json --chat 'What is the capital of France?'",
    "Continue a text by sampling": (
        "meshwright-run out/m.plan.json --prompt 'The capital' --temperature 0.8 --max-new-tokens 8"
    ),
    "Run any model on arrays": "meshwright-run model.onnx --inputs feeds.npz -o results.npz",
}


def make_parser() -> tuple[argparse.ArgumentParser, list[str]]:
    """The parser, and the names of the arguments that ask for generation."""
    parser = argparse.ArgumentParser(
        prog="meshwright-run",
        usage="%(prog)s PLAN (--chat TEXT | --prompt TEXT | --inputs FEEDS.npz) [options]",
        description=with_examples(
            "Runs what opt-tool has written: all ranks in this process, "
            "or one rank per process with --processes or under mpiexec.",
            EXAMPLES,
        ),
        formatter_class=HelpFormatter,
    )
    add = parser.add_argument
    add("plan", type=Path, metavar="PLAN", help="a .plan.json, or a single .onnx model")
    add("--version", action="version", version=version_text(), help=VERSION_HELP)
    generation_flags = add_generation_flags(parser, _count)
    add = parser.add_argument_group("to run a model on arrays").add_argument
    add("--inputs", type=Path, metavar="FEEDS.npz", help="whole arrays, by input name")
    add("-o", "--output", type=Path, metavar="RESULTS.npz", help="where to write the outputs")
    add("--steps", type=_count, default=1, metavar="N", help="run N times (default: 1)")
    add(
        "--carry",
        type=_pair,
        action="append",
        default=[],
        metavar="OUTPUT=INPUT",
        help="keep an output on its ranks as an input of the next step; may be repeated",
    )
    add = parser.add_argument_group("to choose where and how it runs").add_argument
    add("--provider", default="cpu", metavar="NAME", help="cpu (the default), or cuda for GPUs")
    add(
        "--backend",
        choices=BACKENDS,
        default=BACKENDS[0],
        help="what runs the ranks (default: %(default)s)",
    )
    add("--processes", action="store_true", help="start a process for each rank on this machine")
    add("--threads", type=_count, default=0, metavar="N", help="compute threads per process")
    add(
        "--optimize",
        action=argparse.BooleanOptionalAction,
        help="allow all of onnxruntime's graph optimisations, or none "
        "(default: those that keep results)",
    )
    add(PLUGIN_FLAG, action="append", metavar="FILE.py|MODULE", help=PLUGIN_HELP)
    add = parser.add_argument_group("to serve it with Triton").add_argument
    add("--triton", type=Path, metavar="FOLDER", help="write a model for Triton, and run nothing")
    add("--sizes", type=_sizes, metavar="DIM=N,...", help="the largest sizes that --triton allows")
    return parser, generation_flags


def _run(args: argparse.Namespace) -> int:
    carry: dict[str, str] = dict(args.carry)
    with Runner(args.plan, carry=carry, **runner_options(args)) as runner:
        feeds = read_arrays(args.inputs) if args.inputs else {}
        try:
            runner.interface.check(feeds)
        except MeshwrightError as error:
            if runner.plan.generation is not None and not feeds.keys() & runner.inputs.keys():
                raise runner.plan.error(
                    "this model generates: give --prompt, --chat or --prompt-ids, or "
                    "--max-new-tokens after audio; one step needs all its inputs in --inputs"
                ) from None
            if args.inputs is None:
                raise MeshwrightError(f"{error.message}; give them with --inputs") from None
            raise MeshwrightError(error.message, Place(str(args.inputs))) from None
        start = time.perf_counter()
        for _ in range(args.steps - 1):
            runner.run(feeds, outputs=())
            feeds = {name: value for name, value in feeds.items() if name not in carry.values()}
        results = runner.run(feeds, list(runner.outputs))
        seconds = time.perf_counter() - start
        if 0 not in runner.ranks:
            return 0
        if args.output:
            write_arrays(args.output, results)
        else:
            for name, value in results.items():
                print(f"{name}: {getattr(value, 'dtype', '')}{list(getattr(value, 'shape', ()))}")
        steps, ranks = counted(args.steps, "step"), counted(len(runner.plan.ranks), "rank")
        print(f"ran {steps} on {ranks} in {seconds:.2f} s", file=sys.stderr)
        for note in filter(None, [*runner.diagnostics, runner.memory_usage]):
            print(note, file=sys.stderr)
    return 0


def _processes_to_start(args: argparse.Namespace) -> int:
    if sockets.launched() or (ranks := len(Plan.read(args.plan).ranks)) == 1:
        return 0
    if not mpi.launched(ranks):
        return ranks * (args.processes or wants_processes(ranks, args.provider, args.backend))
    if args.processes:
        raise UsageError("--processes starts the ranks itself; leave out either it or mpiexec")
    return 0


def _launch(arguments: Sequence[str], feeds: Path | None, ranks: int) -> int:
    """Feeds from a pipe, or from a descriptor of this process, reach the ranks as a copy."""
    command = [sys.executable, "-P", "-m", __spec__.name, *arguments]
    if feeds is None or (feeds.is_file() and str(feeds.parent) not in ("/dev", "/dev/fd")):
        return launcher.launch(command, ranks)
    with NamedTemporaryFile(prefix="meshwright-feeds-", suffix=".npz") as copy:
        Path(copy.name).write_bytes(read_bytes(feeds, "the feeds"))
        # The last --inputs counts, and everything after a "--" would be taken for the plan.
        end = command.index("--") if "--" in command else len(command)
        return launcher.launch([*command[:end], "--inputs", copy.name, *command[end:]], ranks)


def _write_triton(args: argparse.Namespace) -> int:
    plan = Plan.read(args.plan)
    for warning in write_triton_model(plan, args.triton, args.sizes or {}, triton_outputs(args)):
        print(Diagnostic("warning", warning, Place(str(args.triton))), file=sys.stderr)
    return 0


def run_tool(arguments: Sequence[str]) -> int:
    """Run the command in this process, and return its exit status."""
    parser, generation_flags = make_parser()
    args = parser.parse_args(arguments)
    if args.output and args.output.suffix.lower() != ".npz":
        parser.error(f"the results are written as .npz, not as {args.output.name}")
    generates = any(getattr(args, name) is not None for name in generation_flags)
    if generates and (misuse := generation_misuse(args)):
        parser.error(misuse)
    runs = args.inputs or args.output or args.processes or args.carry or args.steps != 1
    if args.triton and (generates or runs):
        parser.error("--triton only writes a folder, so it takes none of the flags of a run")
    if args.sizes and not args.triton:
        parser.error("--sizes needs --triton")

    def body() -> int:
        load_plugins(arguments)
        if args.triton:
            return _write_triton(args)
        check_runner_output(args)
        if ranks := _processes_to_start(args):
            return _launch(arguments, args.inputs, ranks)
        try:
            return generate(args) if generates else _run(args)
        except Departed as error:
            if not sockets.launched():
                raise
            print(error, file=sys.stderr)
            return launcher.FOLLOWED

    status = guarded(parser.prog, body)
    if status and mpi.launched():
        mpi.abort()
    return status


def main() -> NoReturn:
    # Python's signal handler could not run while a rank waits inside MPI.
    run_as_process(lambda: run_tool(sys.argv[1:]), unwinds=not mpi.launched())


if __name__ == "__main__":
    main()
