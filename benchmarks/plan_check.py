"""Times `opt-tool --check` on a plan of Llama-70B's shape, beside its compilation.

    python benchmarks/plan_check.py [PIPELINE ...]

The side files are sparse, so the compilation's time leaves out the copying of 140 GB of weights.
Times are CPU seconds in one process; the checkpoint's trace is made anew for each compilation.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from checkpoints import write_config
from meshwright.api import Model
from meshwright.base.marks import TRAILER_BYTES, mark_of, trailer
from meshwright.frontend.sources import Source
from meshwright.verify.check import check_plan
from speed import row, table


def write_sparse(files, progress=None):
    marks = {path: mark_of(path.name.encode()) for path in files}
    for path, layout in files.items():
        with path.open("wb") as file:
            file.seek(layout.size - TRAILER_BYTES)
            file.write(trailer(marks[path]))
    return marks


def timed(function, *arguments, **options):
    start = time.process_time()
    return function(*arguments, **options), time.process_time() - start


def main(pipelines):
    table("Pipeline", "Read", "Passes", "Lower and write", "Check", "Outcome")
    for pipeline in pipelines:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["MESHWRIGHT_CACHE"] = str(Path(folder, "cache"))
            config = write_config(Path(folder, "70b"), "70B")
            model, reading = timed(Model, Source.named(str(config), (), needs_weights=False))
            _, passes = timed(model.run, pipeline)
            with mock.patch("meshwright.lowering.model_writer.write_side_files", write_sparse):
                plan, writing = timed(model.save, Path(folder, "m.onnx"), flush=False, check=False)
            outcome, checking = timed(check_plan, plan)
            seconds = (f"{each:.2f} s" for each in (reading, passes, writing, checking))
            row(f"`{pipeline}`", *seconds, outcome.required())


if __name__ == "__main__":
    main(sys.argv[1:] or ["tp-shard{ranks=8}"])
