"""Whether models write the same files after their generic form has been through `mlir-opt`.

python benchmarks/mlir_round_trip.py [--pass PIPELINE] MODEL...
"""

import argparse
import filecmp
import subprocess
import sys
import tempfile
from pathlib import Path

from meshwright.api import load, parse


def differences(path, pipeline):
    model = load(path)
    model.run(pipeline)
    command, text = ["mlir-opt", "--allow-unregistered-dialect"], model.text(generic=True)
    back = parse(subprocess.check_output(command, input=text, encoding="utf-8"))
    with tempfile.TemporaryDirectory() as scratch:
        direct, through = Path(scratch, "direct"), Path(scratch, "through")
        model.save(direct / "m.onnx", flush=False)
        back.save(through / "m.onnx", flush=False)
        names = {file.name for file in (*direct.iterdir(), *through.iterdir())}
        same, _, _ = filecmp.cmpfiles(direct, through, names, shallow=False)
    return sorted(names.difference(same))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--pass", dest="pipeline", default="tp-shard")
    flags, failed = parser.parse_args(), False
    for path in flags.models:
        other = differences(path, flags.pipeline)
        print(f"{path}: {'differs in ' + ', '.join(other) if other else 'the same'}", flush=True)
        failed |= bool(other)
    return failed


if __name__ == "__main__":
    sys.exit(main())
