"""Feeds and results as `.npz` files."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from ..base.dtypes import Array
from ..base.errors import MeshwrightError, Place
from .model import is_foreign


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                for name in archive.namelist()
            }
    except OSError as error:
        message = f"cannot read the feeds: {error.strerror or error}"
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        message = f"cannot read the feeds ({error}); write them with numpy.savez(path, name=array)"
    raise MeshwrightError(message, Place(str(path)))


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write all of the file or none of it."""
    partial = path.parent / f".{path.name}.{os.getpid()}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            # Not `numpy.savez`, which cannot store an output that is named `file`.
            with zipfile.ZipFile(partial, "w") as archive:
                for name, value in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, _storable(name, value))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        message = f"cannot write the results: {error.strerror}"
        raise MeshwrightError(message, Place(str(path))) from None


def _storable(name: str, value: object) -> Array:
    if not isinstance(value, np.ndarray):
        raise MeshwrightError(f"the output {name} is not a tensor, so .npz cannot hold it")
    array = cast("Array", value)
    if array.dtype.kind == "O":
        return array.astype(str)
    return array.view(f"V{array.dtype.itemsize}") if is_foreign(array.dtype) else array
