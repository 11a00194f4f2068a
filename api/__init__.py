"""Meshwright from Python. Each name is imported on first use, so that running needs no compiler."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "Completion",
    "Diagnostic",
    "Generator",
    "MeshwrightError",
    "Model",
    "Place",
    "Report",
    "Runner",
    "Trainer",
    "Verification",
    "VerificationError",
    "load",
    "load_plugin",
    "parse",
    "register_converter",
    "training_step",
]

if TYPE_CHECKING:
    from ..base.errors import Diagnostic, MeshwrightError, Place
    from ..base.plugins import load_plugin
    from ..runtime.generation.generator import Generator
    from ..runtime.generation.row import Completion
    from ..runtime.runner import Runner
    from ..runtime.trainer import Trainer
    from ..verify.outcome import Verification, VerificationError
    from .model import Model, Report, load, parse, register_converter
    from .training import training_step
else:
    _LIGHTEST_FIRST = (
        "..base.errors",
        "..base.plugins",
        "..runtime.trainer",
        "..runtime.generation.generator",
        ".model",
        ".training",
        "..verify.outcome",
    )

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        modules = (import_module(module, __name__) for module in _LIGHTEST_FIRST)
        return next(getattr(module, name) for module in modules if hasattr(module, name))

    def __dir__():
        return __all__
