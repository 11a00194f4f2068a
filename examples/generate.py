"""Generates text from Python, with a sharded plan, a streamed plan or an exported model.

    python examples/export_smollm2.py out/smollm2.onnx
    python examples/generate.py out/smollm2.onnx

    opt-tool out/smollm2.onnx --pass=tp-shard --ranks 3 -o out/sharded.onnx
    mpiexec -n 3 python examples/generate.py out/sharded.plan.json --threads 1

    opt-tool out/smollm2.onnx --pass='stream-memory{budget=128MiB}' -o out/streamed.onnx
    python examples/generate.py out/streamed.plan.json

Decoding is greedy, so all three print the same text. `meshwright-run PLAN --prompt TEXT` does too.
"""

import argparse
import sys

from meshwright.api import Generator, MeshwrightError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("plan", help="a .plan.json, or the exported .onnx")
    parser.add_argument("--prompt", default="The three laws of motion are")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--threads", type=int, default=0)
    flags = parser.parse_args()
    with Generator(flags.plan, threads=flags.threads) as generator:
        [completion] = generator.generate(flags.prompt, max_new_tokens=flags.tokens)
        if 0 in generator.runner.ranks:  # Under MPI every process has the text, and one prints it.
            print(flags.prompt + completion.text)
            print(completion.tokens, *generator.diagnostics, sep="\n", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except MeshwrightError as error:
        sys.exit(str(error))
