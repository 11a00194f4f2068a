"""The tensors that can be moved, and where each lives: overrides, annotations, class settings."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Final, Literal, TypeAlias, cast

from msgspec import Struct
from msgspec.structs import replace
from xdsl.ir import SSAValue, Use

from ...base.dtypes import DType
from ...base.errors import MeshwrightError
from ...dialects.memory.ops import CopyOp, GatherShardsOp, UpdateOp, VariableOp, tensor_name
from ...ir.core_ops import ConstantOp, DimsOp
from ...ir.graph import GraphOp, ReturnOp, graph_of
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import SMALL_CONSTANT_BYTES, users
from ...ir.types import dtype_of, shape_of

Storage: TypeAlias = Literal["on-chip", "off-chip", "auto"]
"""With `auto` the budget decides."""

_WORDS: Final = (
    "on-chip, off-chip, sharded, consecutive:K, orthogonal:K, preload, on-demand, "
    "min:ELEMENTS and min-sharded:ELEMENTS"
)
Persistent: TypeAlias = ConstantOp | VariableOp | UpdateOp
"""The ops whose results outlast a step."""


class Location(Struct, frozen=True, omit_defaults=True):
    """The location of a tensor, or the setting for a class of them."""

    storage: Storage = "on-chip"
    sharded: str | None = None
    """The groups of replicas that the tensor is divided over, as `Groups` reads them."""
    preload: bool = True
    min_off_chip: int = 2
    """The fewest elements for which a class's `storage` applies."""
    min_sharded: int = 8192
    reason: str = ""

    @property
    def is_remote(self) -> bool:
        return self.storage != "on-chip" or self.sharded is not None

    def __str__(self) -> str:
        return self.storage + (f", sharded over {self.sharded}" if self.sharded else "")

    def updated(self, *words: str) -> Location:
        location = self
        for word in filter(None, re.split(r"[+,\s]+", ",".join(words).lower().replace("_", "-"))):
            location = location._with(word)
        return location

    def _with(self, word: str) -> Location:
        if match := re.fullmatch(r"min:([0-9]{1,18})", word):
            return replace(self, min_off_chip=int(match[1]))
        if match := re.fullmatch(r"min-sharded:([0-9]{1,18})", word):
            return replace(self, min_sharded=int(match[1]))
        if word in ("on-chip", "off-chip"):
            return replace(self, storage=word)
        if word in ("preload", "on-demand"):
            return replace(self, preload=word == "preload")
        if word == "sharded":
            return replace(self, sharded=self.sharded or "all")
        if re.fullmatch(r"all|none|(consecutive|orthogonal):[1-9][0-9]*", word):
            return replace(self, sharded=word)
        raise MeshwrightError(f'"{word}" is not part of a location; the words are {_WORDS}')

    def unsharded(self, why: str) -> Location:
        return replace(self, sharded=None, reason=f"{self.reason}; {why}")


class Words(str):
    """Words that change a location, such as `off-chip+sharded`."""

    noun = "a word of a location"

    def __init__(self, text: str) -> None:
        Location().updated(text)


class Override(str):
    """`NAME=LOCATION`. ONNX names may hold any character, so the last `=` divides."""

    noun = "NAME=LOCATION"

    def __init__(self, text: str) -> None:
        self.pattern, _, words = text.rpartition("=")
        if not self.pattern or not words:
            raise MeshwrightError(
                f'cannot read the override "{text}"; write it as "lm_head.*=off-chip+sharded"'
            )
        self.words = Words(words)


@dataclass(eq=False)
class Tensor:
    name: str
    role: str
    versions: list[SSAValue]
    """The value, followed by the result of each update."""
    location: Location = field(default_factory=Location)

    @property
    def value(self) -> SSAValue:
        return self.versions[0]

    @property
    def op(self) -> Op:
        return cast("Op", self.value.owner)

    @property
    def is_persistent(self) -> bool:
        return self.role != "activation"

    @property
    def differs_by_replica(self) -> bool:
        return isinstance(self.op, VariableOp) and self.op.shared == "none"

    @property
    def updates(self) -> list[Op]:
        return [cast("Op", version.owner) for version in self.versions[1:]]

    def uses(self) -> Iterator[Use]:
        for version in self.versions:
            yield from version.uses


def top_level(use: Use) -> Op:
    """The op of the graph that makes the use, itself or within its regions."""
    op = use.operation
    while (parent := op.parent_op()) is not None and not isinstance(parent, GraphOp):
        op = parent
    return cast("Op", op)


def readers(value: SSAValue) -> list[Op]:
    return list(dict.fromkeys(map(top_level, value.uses)))


def all_readers(value: SSAValue) -> list[Op]:
    """With those that read a copy gathered from the value."""
    direct = readers(value)
    return direct + [o for op in direct if isinstance(op, GatherShardsOp) for o in readers(op.y)]


def is_weight(op: Op) -> bool:
    """Whether an op is a constant other than a scalar or the sizes and axes of another op."""
    if not isinstance(op, ConstantOp) or op.weight.dtype is DType.STRING or not op.weight.shape:
        return False
    is_list = op.weight.dtype in (DType.I64, DType.I32, DType.BOOL)
    return not is_list or op.weight.nbytes > SMALL_CONSTANT_BYTES


def persistent_tensors(graph: GraphOp) -> list[Tensor]:
    tensors: list[Tensor] = []
    of_version: dict[SSAValue, Tensor] = {}
    for op in graph.ops:
        if is_weight(op):
            tensors.append(Tensor(name_of(op.results[0]) or "weight", "weight", [*op.results]))
        elif isinstance(op, VariableOp):
            tensors.append(of_version.setdefault(op.y, Tensor(tensor_name(op), op.role, [op.y])))
        elif isinstance(op, UpdateOp) and op.target in of_version:
            of_version.setdefault(op.y, of_version[op.target]).versions.append(op.y)
    return tensors


def activations(graph: GraphOp) -> list[Tensor]:
    """Results that another op reads. Outputs stay on the device until the step returns them."""
    tensors: list[Tensor] = []
    for op in graph.ops:
        if isinstance(op, Persistent | DimsOp | GatherShardsOp):
            continue
        if isinstance(op, CopyOp) and isinstance(op.x.owner, ConstantOp):
            continue
        for value in op.results:
            is_plain = dtype_of(value) not in (DType.UNKNOWN, DType.STRING)
            is_returned = any(isinstance(user, ReturnOp) for user in users(value))
            if is_plain and shape_of(value) is not None and value.first_use and not is_returned:
                tensors.append(Tensor(name_of(value) or op.label, "activation", [value]))
    return tensors


class Placement:
    """The rules that give tensors their locations. Replicas lie on the mesh axis `over`."""

    def __init__(
        self,
        storage: Storage,
        classes: Mapping[str, Iterable[Words]],
        overrides: Iterable[Override] = (),
        over: str = "dp",
    ) -> None:
        self.classes = {
            role: Location(storage, preload=role != "optimizer").updated(*classes.get(role, ()))
            for role in ("weight", "activation", "optimizer", "accumulator")
        }
        self.overrides, self.over = {each.pattern: each.words for each in overrides}, over
        self.unused = set(self.overrides)
        """The patterns that no tensor has taken yet."""

    def add_replicas(self, graph: GraphOp, replicas: int | None, ranks: int | None) -> None:
        """Add the mesh axis. `ranks` counts only if something is sharded and there is no mesh."""
        axes, overridden = graph.axes, Location().updated(*self.overrides.values())
        shards = any(each.sharded for each in (*self.classes.values(), overridden))
        replicas = replicas or (ranks if shards and not axes else None)
        if replicas is None:
            return
        if (size := axes.get(self.over, replicas)) != replicas:
            raise graph.error(f'the mesh axis "{self.over}" has {size} ranks, not {replicas}')
        graph.add_mesh_axis(self.over, replicas)

    def check_overrides(self, pass_name: str, hint: str = "") -> None:
        for key in sorted(self.unused):
            raise MeshwrightError(f'{pass_name}: the override "{key}" matches no tensor{hint}')

    def resolve(self, tensor: Tensor, elements: int, annotation: str | None) -> Location:
        role = tensor.role
        limits = timing = self.classes["optimizer" if role == "dual" else role]
        if role == "dual":
            graph = graph_of(tensor.op)
            role = "accumulator" if graph and graph.accumulation > 1 else "optimizer"
            timing = self.classes["accumulator"]
        plain = Location(preload=timing.preload)
        matches = (key for key in self.overrides if fnmatchcase(tensor.name, key))
        if key := tensor.name if tensor.name in self.overrides else next(matches, None):
            self.unused.discard(key)
            return replace(plain.updated(self.overrides[key]), reason="its override")
        if annotation is not None:
            location = replace(plain.updated(annotation), reason="its annotation")
        else:
            setting, reason = self.classes[role], f"the {role} setting"
            location = Location(setting.storage, setting.sharded, plain.preload, reason=reason)
        if location.storage != "on-chip" and elements < limits.min_off_chip:
            return replace(plain, reason=f"under the off-chip minimum of {limits.min_off_chip}")
        if location.sharded is None:
            return location
        if role == "activation":
            return location.unsharded("activations are not sharded")
        if elements < limits.min_sharded:
            return location.unsharded(f"under the sharding minimum of {limits.min_sharded}")
        if tensor.differs_by_replica:
            return location.unsharded("its value differs on every replica")
        return location
