"""The op table: an einsum-like row for each op, read by inference, sharding and split sinking."""

from importlib import import_module
from pkgutil import iter_modules

for _rows in iter_modules(__path__):
    import_module(f"{__name__}.{_rows.name}")
