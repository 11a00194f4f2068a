"""Measures ONNX import beside onnx's own loading and inference, and prints a Markdown table.

python benchmarks/onnx_import.py
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODELS = {"320 tiny layers": ("tiny", 320, False), "4 layers of a 1B, inline": ("1b", 4, True)}
READERS = ("import_onnx", "onnx.load + infer_shapes")


def make(path: Path, label: str) -> None:
    import decoder
    import onnx

    shape, layers, inline = MODELS[label]
    sizes = decoder.SHAPES[shape]._replace(layers=layers)
    decoder.write(path, sizes, plugin=False, with_weights=True)
    model = onnx.load(path, load_external_data=inline)
    onnx.save(model, path)
    print(f"{len(model.graph.node):,} | {path.stat().st_size / 1e6:.0f}")


def read(path: Path, reader: str) -> None:
    import gc

    import onnx
    from meshwright.frontend.onnx import import_onnx

    gc.disable()  # opt-tool all but does the same.
    start = time.process_time()
    if reader == "import_onnx":
        import_onnx(path)
    else:
        onnx.shape_inference.infer_shapes(onnx.load(path, load_external_data=False), data_prop=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 976.6
    print(f"{time.process_time() - start:.2f} | {peak:.0f}")


def apart(*arguments: object) -> str:
    """Each step has a process of its own, so that peaks of memory do not carry over."""
    command = [sys.executable, __file__, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def main() -> None:
    print("| Model | Nodes | File MB | Reader | CPU s | Peak MB |\n|---|---|---|---|---|---|")
    for label in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "m.onnx"
            facts = apart("make", path, label)
            for reader in READERS:
                print(f"| {label} | {facts} | `{reader}` | {apart('read', path, reader)} |")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        {"make": make, "read": read}[sys.argv[1]](Path(sys.argv[2]), sys.argv[3])
