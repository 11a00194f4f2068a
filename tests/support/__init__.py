"""Helpers for all tests: `from support import compile_model, export, opt_tool`."""

from .compiling import Compiled, assert_close, compile_model, random_feeds, run
from .exports import Export, export
from .tool import Outcome, opt_tool

__all__ = [
    "Compiled",
    "Export",
    "Outcome",
    "assert_close",
    "compile_model",
    "export",
    "opt_tool",
    "random_feeds",
    "run",
]
