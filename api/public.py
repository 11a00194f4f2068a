"""The public API: all that `meshwright.api` exports."""

from ..base.errors import Diagnostic, MeshwrightError, Place
from ..runtime.runner import Runner
from ..runtime.trainer import Trainer
from ..verify.files import Verification, VerificationError
from .model import Model, Report, load, parse, register_converter
from .training import training_step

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
