"""The textual form of the IR."""

from .parser import parse_module
from .printer import print_module

__all__ = ["parse_module", "print_module"]
