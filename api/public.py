"""The public API: all that `meshwright.api` exports."""

from ..dialects.errors import Diagnostic, MeshwrightError, Place
from ..runtime.runner import Runner
from ..runtime.trainer import Trainer
from .model import Model, Report, load, parse, register_converter
from .training import training_step
from .verification import Verification, VerificationError

__all__ = [
    "Diagnostic",
    "MeshwrightError",
    "Model",
    "Place",
    "Report",
    "Runner",
    "Trainer",
    "Verification",
    "VerificationError",
    "load",
    "parse",
    "register_converter",
    "training_step",
]
