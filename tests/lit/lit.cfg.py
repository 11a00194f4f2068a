# ruff: noqa: F821  (lit provides `config` and `lit_config`)
import os
import runpy
import sys

import lit.formats

here = os.path.dirname(__file__)
config.name = "meshwright"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.excludes = ["Inputs"]
config.test_source_root = here
config.test_exec_root = os.path.join(here, "..", "..", "build", "lit")
config.environment["OMP_NUM_THREADS"] = "1"
if coverage := os.environ.get("MESHWRIGHT_RULE_COVERAGE"):
    config.environment["MESHWRIGHT_RULE_COVERAGE"] = coverage

path = [os.path.dirname(sys.executable), os.environ["PATH"]]
if "cold" not in lit_config.params:  # `lit -Dcold` starts the real commands instead.
    path.insert(0, runpy.run_path(os.path.join(here, "warm.py"))["start"](config.environment))
config.environment["PATH"] = os.pathsep.join(path)
