"""The stored tensors of one quantized weight: found in the files, or made up for a dry run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ....base.dtypes import Array, DType
from ....base.errors import MeshwrightError, Place
from ....base.weights import File, Leaf
from ....base.weights.named import Named


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


@dataclass
class Tensors:
    """A suffix that starts with a dot follows the module's name, and any other the weight's."""

    name: str
    """The key that the weight would have if it were not quantized."""
    dtype: DType
    """The type in which the model computes."""
    own_dtype: DType
    """The type in which the checkpoint was saved."""
    files: Mapping[str, File] | None = None
    used: set[str] = field(default_factory=set[str])

    def key(self, suffix: str) -> str:
        return (module_of(self.name) if suffix.startswith(".") else self.name) + suffix

    def has(self, suffix: str, expected: bool) -> bool:
        """`expected` is what the configuration implies, and counts only without files."""
        return expected if self.files is None else self.key(suffix) in self.files

    def file(self, suffix: str, least_rank: int = 0) -> File:
        assert self.files is not None
        if (found := self.files.get(key := self.key(suffix))) is None:
            raise MeshwrightError(f"the quantized weight {self.name} lacks its tensor {key}")
        if len(found.dims) < least_rank:
            raise self.error(suffix, f"has the shape {list(found.dims)}, which has too few axes")
        self.used.add(key)
        return found

    def get(self, suffix: str, dtypes: Sequence[DType], shape: Sequence[int]) -> Leaf:
        """The first of `dtypes` is the usual one. Axes of size 1 may differ in the files."""
        if self.files is None:
            return Named(dtypes[0], tuple(shape), self.key(suffix))
        found = self.file(suffix)
        is_shaped = [n for n in found.dims if n != 1] == [n for n in shape if n != 1]
        if found.dtype not in dtypes or not is_shaped:
            stored, wanted = f"{found.dtype}{list(found.dims)}", f"{dtypes[0]}{list(shape)}"
            raise self.error(suffix, f"is {stored}, but the configuration makes it {wanted}")
        return replace(found, dims=tuple(shape))

    def values(self, suffix: str, shape: Sequence[int]) -> Array:
        return self.get(suffix, (DType.I32, DType.I64), shape).array()

    def error(self, suffix: str, message: str) -> MeshwrightError:
        found = (self.files or {}).get(key := self.key(suffix))
        return MeshwrightError(f"{key} {message}", found and Place(str(found.path)))
