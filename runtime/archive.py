"""Feeds and results as `.npz` files."""

from __future__ import annotations

import io
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from ..base.dtypes import Array
from ..base.errors import MeshwrightError, Place
from ..base.files import read_bytes
from ..base.staging import staged
from .model import is_foreign


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(io.BytesIO(read_bytes(path, "the feeds"))) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                for name in archive.namelist()
            }
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        message = f"cannot read the feeds ({error}); write them with numpy.savez(path, name=array)"
        raise MeshwrightError(message, Place(str(path))) from None


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write all of the file or none of it."""
    # Not `numpy.savez`, which cannot store an output that is named `file`.
    with staged(path) as stage, zipfile.ZipFile(stage.add(path.name), "w") as archive:
        for name, value in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, _storable(name, value))


def _storable(name: str, value: object) -> Array:
    if not isinstance(value, np.ndarray):
        raise MeshwrightError(f"the output {name} is not a tensor, so .npz cannot hold it")
    array = cast("Array", value)
    if array.dtype.kind == "O":
        return array.astype(str)
    return array.view(f"V{array.dtype.itemsize}") if is_foreign(array.dtype) else array
