"""The converters, one file for each family of ops.

A converter takes a `Call` and the op's arguments as torch's schema names and orders them. It need
not cast its result: the importer does, to the type that torch recorded.
"""

from importlib import import_module
from pkgutil import iter_modules

for _family in iter_modules(__path__):
    import_module(f"{__name__}.{_family.name}")
