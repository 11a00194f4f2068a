"""The values of initializers, and of the sizes that each rank computes for itself."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import msgspec
import numpy as np
import onnx
from onnx import numpy_helper

from ...base.dtypes import Array, DType
from ...base.part_records import PART_KEY, PartRecord, decode
from ...base.parts import Parts, classes_of, joined, length_of, union
from .findings import Fault
from .shapes import of_ranks
from .sizes import MOST_ELEMENTS
from .values import REPEATED, Value, Zeros, describe, own_values, settled


def record_of(tensor: onnx.TensorProto) -> str | None:
    return next((entry.value for entry in tensor.metadata_props if entry.key == PART_KEY), None)


def small(tensor: onnx.TensorProto) -> Array | None:
    """The elements of an inline scalar or vector of integers, or a single float."""
    dims, dtype = tensor.dims, DType(tensor.data_type)
    if tensor.external_data or tensor.metadata_props or len(dims) > 1 or dtype.is_narrow:
        return None
    is_counted = dtype.is_integer or dtype is DType.BOOL
    limit = MOST_ELEMENTS if is_counted else int(dtype.is_float)
    return numpy_helper.to_array(tensor) if (dims[0] if dims else 1) <= limit else None


def computed(arrays: Sequence[Array]) -> Value:
    """Sizes and positions may differ between the ranks, whose parts they count."""
    value = of_ranks([(DType.of(array.dtype), array.shape) for array in arrays])
    numbers = tuple(tuple(array.reshape(-1).tolist()) for array in arrays)
    classes = classes_of(numbers)
    is_repeated = value.ndim == 1 and all(len(set(each)) == 1 < len(each) for each in numbers)
    return value._replace(
        axes=(REPEATED,) if is_repeated else value.axes,
        own=(own_values(classes),) if any(classes) else (),
        zeros=Zeros.NOWHERE if any(chain(*numbers)) else Zeros.EVERYWHERE,
        stored=True,
        numbers=numbers,
    )


@dataclass
class Weights:
    """Reads the ranks' initializers, and notes how their parts cover each whole tensor."""

    is_recorded: bool
    """Whether the files say which weights are parts, so that all others are whole."""
    count: int = 0
    _covered: dict[tuple[int, int], tuple[str, list[Parts]]] = field(default_factory=dict)

    def read(self, tensors: Sequence[onnx.TensorProto], doubts: list[str]) -> Value:
        first = tensors[0]
        for rank, tensor in enumerate(tensors):
            if (tensor.data_type, len(tensor.dims)) != (first.data_type, len(first.dims)):
                raise Fault(f"its {tensor.name} has another type than the other ranks'", rank)
        value = of_ranks([(DType(first.data_type), tuple(each.dims)) for each in tensors])
        value = value._replace(stored=True)
        records = [*map(record_of, tensors)]
        if any(records):
            return self._divided(first.name, value, records)
        contents = classes_of(map(self._content, tensors))
        if not any(contents):
            return value if first.external_data else _with_repeats(value, first)
        if self.is_recorded:
            message = f"its {first.name} differs from the other ranks', and is no part of a weight"
            raise Fault(message, contents.index(1), certain=False)
        doubts.append("the files do not say which part of each weight a rank holds; compile again")
        return value._replace(own=(own_values(contents),))

    def _content(self, tensor: onnx.TensorProto) -> object:
        if not tensor.external_data:
            return tuple(tensor.dims), tensor.raw_data or str(numpy_helper.to_array(tensor))
        place = None if self.is_recorded else tuple(entry.value for entry in tensor.external_data)
        return tuple(tensor.dims), place

    def _divided(self, name: str, value: Value, texts: Sequence[str | None]) -> Value:
        records: list[tuple[PartRecord, ...]] = []
        for rank, text in enumerate(texts):
            try:
                records.append(decode(text or ""))
            except msgspec.DecodeError as error:
                raise Fault(f'its {name} has no valid "{PART_KEY}": {error}', rank) from None
            if [(r.axis, r.size) for r in records[-1]] != [(r.axis, r.size) for r in records[0]]:
                raise Fault(f"its {name} is divided in another way than the other ranks'", rank)
        axes, own = list(value.axes), list[Parts]()
        for column in zip(*records, strict=True):
            axis, parts = (
                column[0].axis,
                Parts(column[0].size, tuple(joined(r.ranges) for r in column)),
            )
            self._covered.setdefault((column[0].source, parts.size), (name, []))[1].append(parts)
            for rank, ranges in enumerate(parts.held):
                fits = axis is None or value.shape(rank)[axis : axis + 1] == (length_of(ranges),)
                if not fits or any(stop > parts.size for _, stop in ranges):
                    message = f"its {name} cannot be the part {describe(ranges)} of {parts.size}"
                    raise Fault(f"{message}: it has the shape {list(value.shape(rank))}", rank)
            if axis is None:
                own.append(parts)
            else:
                axes[axis] = parts
        self.count += 1
        return settled(value._replace(axes=tuple(axes), own=tuple(own)))

    def gaps(self) -> Iterator[tuple[str, str, bool]]:
        """Each weight that the ranks do not cover, what is missing, and whether that is a fault.

        A part that the model never reads is left out on purpose, which the graphs cannot show.
        """
        for (_, size), (name, every) in self._covered.items():
            edges = [0, *chain(*union(span for parts in every for span in parts.covered)), size]
            if missing := joined(zip(edges[::2], edges[1::2], strict=True)):
                copies = Counter(every[0].held)
                yield name, describe(missing), len(copies) == 1 or len({*copies.values()}) > 1


def _with_repeats(value: Value, tensor: onnx.TensorProto) -> Value:
    if value.dtype is DType.STRING or len(tensor.raw_data) > 1 << 12:
        return value
    array = numpy_helper.to_array(tensor)
    axes = (
        REPEATED if length > 1 and np.all(array == array.take([0], axis)) else None
        for axis, length in enumerate(array.shape)
    )
    is_zero = tensor.raw_data and not any(tensor.raw_data)
    return value._replace(axes=tuple(axes), zeros=Zeros.EVERYWHERE if is_zero else Zeros.NOWHERE)
