"""Statistics as an `.npz` file, which is written and read a site at a time.

`N/peaks` and so on are the fields of site N, and `N/products` holds only lower triangles. The index
gives each weight's site by the weight's name, with a sample that tells it from another model's.
"""

from __future__ import annotations

import dataclasses
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence, Set
from pathlib import Path
from typing import Final

import msgspec
import numpy as np

from ...base.dtypes import Array, DType
from ...base.errors import MeshwrightError, Place
from ...base.marks import mark_of
from ...base.staging import staged
from ...ir.graph import GraphOp
from ...ir.names import name_of
from ...rewrite.passes import Session
from ..analysis.weight_uses import MatmulWeight
from .observers import BIN_CENTRES, Extra, Statistics
from .sites import Site

_INDEX: Final = "meshwright-statistics-1.json"
_CORNER: Final = 16
_DAMAGE: Final = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, KeyError, IndexError)


class _Entry(msgspec.Struct):
    """A weight's site, and what stays of its corner when it is transposed or given another type."""

    site: int
    signs: str
    sizes: list[float]
    """The mean magnitude of each channel. Rescaling them changes the inputs, but no sign."""

    def matches(self, other: _Entry) -> bool:
        return self.signs == other.signs and np.allclose(self.sizes, other.sizes, 0.01, 1e-7)


def is_statistics(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return _INDEX in archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return False


def write_statistics(path: Path, found: Iterable[tuple[GraphOp, Site, Statistics]]) -> None:
    index: dict[str, list[_Entry]] = {}
    with staged(path) as stage, zipfile.ZipFile(stage.add(path.name), "w") as archive:
        for number, (graph, site, statistics) in enumerate(found):
            for weight in site.weights:
                index.setdefault(_key(graph, weight), []).append(_entry(weight, number))
            for field in dataclasses.fields(statistics):
                if (array := getattr(statistics, field.name)) is None:
                    continue
                if field.name == "products":
                    array = np.stack([each[np.tri(site.channels, dtype=bool)] for each in array])
                with archive.open(f"{number}/{field.name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)
        archive.writestr(_INDEX, msgspec.json.encode(index))


def read_statistics(
    path: Path, graph: GraphOp, sites: Sequence[Site], extras: Set[Extra], session: Session
) -> Iterator[tuple[Site, Statistics]]:
    try:
        with zipfile.ZipFile(path) as archive:
            index = msgspec.json.decode(archive.read(_INDEX), type=dict[str, list[_Entry]])
            if not any(key.startswith(f"{graph.sym_name}/") for key in index) and graph.prev_op:
                session.warn(None, f"{graph.sym_name} is not calibrated: {path} has nothing for it")
                return
            numbers = [_number(index, graph, site) for site in sites]
            for site, number in zip(sites, numbers, strict=True):
                yield site, _read(archive, number, site, extras)
    except (*_DAMAGE, msgspec.DecodeError) as error:
        message = f"the statistics are damaged ({error}); run calibrate again"
        raise MeshwrightError(message, Place(str(path))) from None
    except MeshwrightError as error:
        place = error.place if error.place.file else Place(str(path))
        raise MeshwrightError(error.message, place) from None


def _key(graph: GraphOp, weight: MatmulWeight) -> str:
    return f"{graph.sym_name}/{name_of(weight.constants[0].results[0]) or ''}"


def _entry(weight: MatmulWeight, site: int = 0) -> _Entry:
    shape = weight.whole.static_shape
    corner = weight.whole.read(tuple((0, min(size, _CORNER)) for size in shape))
    corner = np.moveaxis(corner.astype(DType.F32.numpy), weight.axis, 0)
    signs = mark_of(str(sorted(shape)).encode(), np.signbit(corner).tobytes())
    sizes = np.nan_to_num(np.abs(corner).reshape(len(corner), -1).mean(1))
    return _Entry(site, signs, sizes.tolist())


def _number(index: dict[str, list[_Entry]], graph: GraphOp, site: Site) -> int:
    numbers = set[int]()
    for weight in site.weights:
        label, entries = weight.constants[0].label, index.get(_key(graph, weight), [])
        if (found := next(filter(_entry(weight).matches, entries), None)) is None:
            fault = f"{label} had other values" if entries else f"there are none for {label}"
            raise MeshwrightError(
                f"these statistics are of another model: {fault}; run calibrate on this one, "
                "after the passes that come before quantize"
            )
        numbers.add(found.site)
    return min(numbers)


def _read(archive: zipfile.ZipFile, number: int, site: Site, extras: Set[Extra]) -> Statistics:
    def array(name: str, *shape: int | None) -> Array:
        found = np.lib.format.read_array(archive.open(f"{number}/{name}.npy"))
        sizes = zip(shape, found.shape, strict=True)
        if any(wanted not in (None, size) for wanted, size in sizes):
            raise ValueError(f"{number}/{name} has the shape {list(found.shape)}")
        return found

    channels = site.channels
    found = Statistics(
        array("counts", None),
        array("peaks", None, channels),
        array("magnitudes", channels),
        array("squares", channels),
        array("rows", None, channels),
    )
    if len(found.peaks) != len(site.inputs):  # Other passes have joined or parted the inputs.
        found.peaks = np.tile(found.peaks.max(0), (len(site.inputs), 1))
    if "histogram" in extras:
        found.histogram = array("histogram", channels, len(BIN_CENTRES))
    if "products" in extras:
        if f"{number}/products.npy" not in archive.namelist():
            raise MeshwrightError("gptq needs the products; run calibrate without products=false")
        packed = array("products", len(found.counts), channels * (channels + 1) // 2)
        found.products = np.zeros((len(packed), channels, channels), np.float32)
        lower = np.tri(channels, dtype=bool)
        for matrix, triangle in zip(found.products, packed, strict=True):
            matrix[lower] = matrix.T[lower] = triangle
    return found
