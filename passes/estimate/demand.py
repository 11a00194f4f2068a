"""What each kernel asks of each rank in one run: bytes and multiply-adds, on no device yet."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Generic, TypeVar

import numpy as np
from xdsl.ir import SSAValue

from ...base.dims import Dim, Polynomial
from ...base.dtypes import Array, DType
from ...base.machine import Arithmetic
from ...dialects.tensor.grouped import RoutedMatMulOp
from ...ir.graph import Mesh
from ...ir.op import Op
from ...ir.query import form_of
from ...ir.types import dtype_of, stated_dims
from ..analysis.cost import Costs
from ..analysis.sizes import Sizes
from ..sharding.differences import differing_values
from .kernels import Kernel, Kernels
from .points import Point, Ports

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Resizing:
    """Turns a graph's figures on its first rank into those of the ranks of another mesh.

    Each array has a column for each of those ranks, and holds factors.
    """

    mesh: Mesh
    values: Array
    """For each of `Ledger.values`."""
    products: Array
    """For the work of each of `Ledger.products`."""
    experts: Array
    """For the number of experts on a rank."""
    pieces: int = 1
    """Tokens are padded to so many equal pieces, which is most of a step that has only one."""


@dataclass(frozen=True)
class Demand:
    """Each array has a row for each kernel and a column for each rank, unless it says otherwise."""

    sizes: Array
    """The bytes of each of `Ledger.values`."""
    work: Array
    read: Array
    """Bytes of weights."""
    moved: Array
    """Bytes of activations and caches, read and written."""
    live: Array
    """Bytes of activations held meanwhile."""
    turns: Array = field(repr=False)
    """One column."""


class Ledger:
    """A graph's kernels as arrays, so that each further size and layout is cheap to price."""

    def __init__(self, kernels: Kernels, ports: Ports, others: int) -> None:
        """`others` is the size of the symbols that neither the load nor sample inputs decide."""
        self.kernels, self.ports, self._others = kernels, ports, others
        self.mesh, every = kernels.graph.mesh, kernels.all
        self.values: dict[SSAValue, int] = {}
        self._reads = self._pairs((i, v) for i, k in enumerate(every) for v in k.reads)
        self.read_whole = self._pairs(
            (i, v) for i, k in enumerate(every) for v, is_read in k.weights.items() if is_read
        )
        needed = [(i, v) for i, k in enumerate(every) for v in k.weights]
        unread = {*kernels.constants.values()} - {value for _, value in needed}
        self.held = self._pairs([*needed, *((0, value) for value in unread)])
        """Kernels and the constants that they need, as two rows of indices."""
        self.states = self._pairs((self._first_reader(value), value) for value in kernels.states)
        self._find_lives()
        self.products = [op for k in every if k.kind in ("matmuls", "attention") for op in k.ops]
        self._homes = np.array([kernels.place[op] for op in self.products], int)
        self.exchanges = {
            i: (k.ops[0], [self.index(v) for v in (k.ops[0].operands[0], k.ops[0].results[0])])
            for i, k in enumerate(every)
            if k.kind == "collectives"
        }
        """Each collective by its kernel, with the indices of its operand and its result."""
        self._routed = {i: op for op, i in kernels.place.items() if isinstance(op, RoutedMatMulOp)}
        differing = {a: differing_values(kernels.graph, a) for a in kernels.graph.experts}
        self.placed = {
            op: axis
            for op in self._routed.values()
            for axis, values in differing.items()
            if op.w in values
        }
        """The matmuls whose experts lie on different ranks, with the mesh axis."""
        self.launches = np.array([float(kernel.kind != "collectives") for kernel in every])
        arithmetic = [*map(_arithmetic, every)]
        self.arithmetic = _Alike(arithmetic, arithmetic)
        pairs = zip(every, arithmetic, strict=True)
        self.unrounded = {a for k, (a, wide) in pairs if a != wide and _narrowest(k.reads) > 8}
        """The narrow multipliers that are counted on for activations that the graph leaves wide."""
        self.weight_bits = np.array([_narrowest(k.weights) for k in every])
        self.is_bf16 = np.array([any(map(_is_bf16, k.reads)) for k in every])
        self.bits = np.array([_narrowest([value]) for value in self.values])
        """For each of `values`; 32 for a vector."""
        self.kinds = np.array([kernel.kind for kernel in every])
        self._types = _Alike(list(self.values), [value.type for value in self.values])
        self._forms = _Alike(self.products, [*map(form_of, self.products)])
        self._measured: dict[tuple[Point, int, int], tuple[Sizes, Array, Array]] = {}

    def index(self, value: SSAValue) -> int:
        return self.values.setdefault(value, len(self.values))

    def _pairs(self, pairs: Iterable[tuple[int, SSAValue]]) -> Array:
        rows = [(kernel, self.index(value)) for kernel, value in pairs]
        return np.array(rows, int).reshape(-1, 2).T

    def _first_reader(self, value: SSAValue) -> int:
        """Views are no kernels, so the search goes through them."""
        place, todo = self.kernels.place, [value]
        for each in todo:
            readers = [use.operation for use in each.uses]
            if found := [place[op] for op in readers if isinstance(op, Op) and op in place]:
                return min(found)
            todo += [result for op in readers for result in op.results]
        return 0

    def _find_lives(self) -> None:
        kernels, end = self.kernels, len(self.kernels.all) - 1
        place = {kernel: index for index, kernel in enumerate(kernels.all)}
        last = {value: index for kernel, index in place.items() for value in kernel.reads}
        last |= dict.fromkeys(kernels.outputs, end)
        kept = {*kernels.caches, *kernels.states, *kernels.constants.values()}
        last = {value: index for value, index in last.items() if value not in kept}
        makers = {v: place[kernels.makers[v]] for v in last if v in kernels.makers}
        self._writes = self._pairs((index, value) for value, index in makers.items())
        self._births = self._pairs((makers.get(value, 0), value) for value in last)
        self._deaths = self._pairs((index + 1, value) for value, index in last.items())

    def sizes_at(self, point: Point, rank: int = 0) -> Sizes:
        return self._measure(point, rank)[0]

    def _measure(self, point: Point, rank: int, pieces: int = 1) -> tuple[Sizes, Array, Array]:
        """The bytes of each value and the work of each product."""
        if (point, rank, pieces) not in self._measured:
            rest = self._others, self.mesh.position(rank)
            sizes = _PaddedSizes(self.ports.sizes(point), *rest)
            padded = point._replace(length=-(-point.length // pieces) * pieces)
            sizes.padded = Sizes(self.ports.sizes(padded), *rest) if padded != point else None
            work = Costs(self.kernels.facts, sizes).work
            self._measured[point, rank, pieces] = (
                sizes,
                np.array([*map(sizes, self._types.samples)], float)[self._types.indices],
                np.array([*map(work, self._forms.samples)], float)[self._forms.indices],
            )
        return self._measured[point, rank, pieces]

    def demand(self, point: Point, resizing: Resizing | None = None) -> Demand:
        ranks, pieces = (1, resizing.pieces) if resizing else (self.mesh.ranks, 1)
        measured = [self._measure(point, rank, pieces) for rank in range(ranks)]
        sizes: Array = np.stack([each[1] for each in measured], axis=1)
        products: Array = np.stack([each[2] for each in measured], axis=1)
        if resizing is not None:
            sizes, products = sizes * resizing.values, products * resizing.products
        count = len(self.kernels.all)

        def totals(pairs: Sequence[Array] | Array, amounts: Array = sizes) -> Array:
            columns = (np.bincount(pairs[0], each, count + 1) for each in amounts[pairs[1]].T)
            return np.stack([*columns], axis=1)[:count].astype(float)

        work = totals([self._homes, np.arange(len(products))], products)
        read, moved = totals(self.read_whole), totals(self._reads) + totals(self._writes)
        shares: dict[Hashable, tuple[Array, Array]] = {}
        for index, op in self._routed.items():
            if (key := (op.x.type, op.w.type, self.placed.get(op))) not in shares:
                shares[key] = self._routing(op, point, [each[0] for each in measured], resizing)
            touched, own = shares[key]
            read[index] *= touched
            work[index] *= own
            moved[index] *= own
        live = (totals(self._births) - totals(self._deaths)).cumsum(axis=0)
        turns = np.array([[measured[0][0].dim(kernel.turns)] for kernel in self.kernels.all])
        return Demand(sizes, work, read, moved, live, turns)

    def _routing(
        self, op: RoutedMatMulOp, point: Point, ranks: Sequence[Sizes], resizing: Resizing | None
    ) -> tuple[Array, Array]:
        """The part of a rank's experts that have rows, and the part of the rows that are its own.

        Tokens choose evenly. Ranks wait for the one whose experts happen to be chosen most.
        """
        stack, rows = stated_dims(op.w)[0], ranks[0].dim(stated_dims(op.x)[0])
        local = np.array([sizes.dim(stack) for sizes in ranks], float)
        total, peers = float(local[0]), 1
        if (axis := self.placed.get(op)) is not None:
            total = sum(self.sizes_at(point, rank).dim(stack) for rank in self.mesh.group(0, axis))
            local = local * resizing.experts if resizing else local
            peers = (resizing.mesh if resizing else self.mesh).axes[axis]
        tokens = max(min(point.rows * point.length, rows), 1)
        chance = 1 - (1 - min(rows / tokens / max(total, 1), 1)) ** tokens
        luck = NormalDist().inv_cdf((peers - 0.375) / (peers + 0.25))  # The largest of so many.
        touched = chance + luck * np.sqrt(chance * (1 - chance) / np.maximum(local, 1))
        return np.minimum(touched, 1), local / max(total, 1)


class _PaddedSizes(Sizes):
    """A dim that rounds, as a rank's piece of the tokens does, follows other sizes."""

    padded: Sizes | None = None

    def dim(self, dim: Dim | None) -> int:
        terms = dim.terms if self.padded and isinstance(dim, Polynomial) else ()
        rounds = any(atom.args for atoms in terms for atom in atoms)
        return self.padded.dim(dim) if self.padded and rounds else super().dim(dim)


class _Alike(Generic[T]):
    """One sample of each kind of item, and each item's kind as an index. Layers repeat."""

    def __init__(self, items: Sequence[T], kinds: Sequence[Hashable]) -> None:
        samples: Mapping[Hashable, T] = dict(zip(kinds, items, strict=True))
        numbers = {kind: index for index, kind in enumerate(samples)}
        self.samples = list(samples.values())
        self.indices = np.array([numbers[kind] for kind in kinds], int)


def _narrowest(values: Iterable[SSAValue]) -> int:
    return min((_bits(v) for v in values if len(stated_dims(v)) > 1), default=32)


def _bits(value: SSAValue) -> int:
    return 32 if (dtype := dtype_of(value)) is DType.UNKNOWN else dtype.bits


def _is_bf16(value: SSAValue) -> bool:
    return bool(stated_dims(value)) and dtype_of(value) is DType.BF16


def _arithmetic(kernel: Kernel) -> tuple[Arithmetic, Arithmetic]:
    """The multipliers that a kernel would use, and those for a device that lacks them.

    Engines round the activations to suit weights of a narrow float type.
    """
    results = [_bits(value) for op in kernel.ops[:1] for value in op.results[:1]]
    wide: Arithmetic = "f16" if 16 in results else "f32"
    matrices = [dtype_of(value) for value in kernel.weights if len(stated_dims(value)) > 1]
    if kernel.kind == "matmuls" and (bits := _narrowest(kernel.weights)) <= 8:
        if any(each.is_float and each.bits == bits for each in matrices):
            return "fp8" if bits > 4 else "fp4", wide
        if _narrowest(kernel.reads) == 8:
            return "int8", wide
    return wide, wide
