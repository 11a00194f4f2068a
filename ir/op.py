"""The base class of all ops, and the registry of their classes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Final, Self

from xdsl.dialects.builtin import FileLineColLoc, NameLoc, NoneAttr, StringAttr
from xdsl.ir import Operation, OpTraits, Region, SSAValue

from ..base.dtypes import DType
from ..base.errors import MeshwrightError, Place
from ..base.nominal import Nominal
from .signature import AttributeSpec, Signature
from .types import ValueType
from .values import ValueAttr, freeze, name_of

if TYPE_CHECKING:
    from xdsl.parser import Parser
    from xdsl.printer import Printer

OPS: Final[dict[str, type[Op]]] = {}
"""The op classes defined so far, by name in the text."""

DIALECTS: Final = {
    "onnx": "tensor.standard",
    "tensor": "tensor.grouped",
    "collective": "collective.ops",
    "quant": "quant.ops",
    "memory": "memory",
}
"""The module that defines the ops with each prefix. It is imported on first use."""

_DTYPE_ATTRIBUTES: Final = frozenset({"to", "dtype", "output_dtype"})

# Values are keys as often as ops are; see `Op.__hash__`. The meaning stays: identity.
SSAValue.__hash__ = object.__hash__


class Op(Operation, metaclass=Nominal):
    """An op of any dialect.

    An omitted optional operand is None in `inputs` and takes no place in xDSL's `operands`. An
    omitted result has the type `none`. `properties` hold structure, `attributes` the op's own.
    """

    traits: ClassVar[OpTraits] = OpTraits(lambda: ())
    has_effects: ClassVar[bool] = False
    """If set, the op is never removed for being unused, nor merged with its twin."""

    # xDSL's own go by identity too, but are written in Python, and ops are the keys of most maps.
    __eq__ = object.__eq__  # pyright: ignore[reportAssignmentType]
    __hash__ = object.__hash__

    @classmethod
    def describe(cls) -> Signature:
        """Build the signature. It runs once, when the op is first used."""
        raise NotImplementedError

    @classmethod
    @cache
    def signature(cls) -> Signature:
        return cls.describe()

    @property
    def kind(self) -> str:
        """The key of the op in tables and rules: `MatMul`, `quant.dequantize`, `trt::Plugin`."""
        return self.name.removeprefix("onnx.")

    @classmethod
    def make(
        cls,
        inputs: Sequence[SSAValue | None],
        types: Sequence[ValueType],
        attributes: Mapping[str, Any] | None = None,
        regions: Mapping[str, Region] | None = None,
    ) -> Self:
        """A new op that is in no block. Attributes that are None are left out."""
        op = cls.create(result_types=types, regions=list(regions.values()) if regions else ())
        op.set_inputs(inputs)
        for key, value in attributes.items() if attributes else ():
            op.set_attr(key, value)
        if regions:
            op.properties["regions"] = ValueAttr(tuple(regions))
        return op

    @property
    def inputs(self) -> list[SSAValue | None]:
        values: list[SSAValue | None] = list(self._operands)
        if "absent" in self.properties:
            for index in self.prop("absent"):
                values.insert(index, None)
        return values

    def input(self, index: int) -> SSAValue | None:
        values = self.inputs
        return values[index] if index < len(values) else None

    def set_inputs(self, inputs: Sequence[SSAValue | None]) -> None:
        present = [value for value in inputs if value is not None]
        self.operands = present
        self.properties.pop("absent", None)
        if len(present) != len(inputs):
            end = max((i for i, value in enumerate(inputs) if value is not None), default=0)
            if absent := tuple(i for i in range(end) if inputs[i] is None):
                self.properties["absent"] = ValueAttr(absent)

    def prop(self, name: str, default: Any = None) -> Any:
        found = self.properties.get(name)
        return found.data if type(found) is ValueAttr else default

    def attr(self, name: str, default: Any = None) -> Any:
        """An attribute's value, else the signature's default for it, else `default`."""
        found = self.attributes.get(name)
        if type(found) is ValueAttr:
            return found.data
        spec = self.signature().attributes.get(name)
        return default if spec is None or spec.default is None else spec.default

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes that are written out, without defaults."""
        return {k: v.data for k, v in self.attributes.items() if isinstance(v, ValueAttr)}

    def set_attr(self, name: str, value: Any) -> None:
        """Set an attribute, or with None remove it."""
        if value is None:
            self.attributes.pop(name, None)
            return
        if name in _DTYPE_ATTRIBUTES and type(value) is int and 0 <= value < len(DType):
            value = DType(value) if name in self.signature().attributes else value
        self.attributes[name] = ValueAttr(freeze(value))

    @property
    def named_regions(self) -> dict[str, Region]:
        return (
            dict(zip(self.prop("regions", ()), self.regions, strict=False)) if self.regions else {}
        )

    @property
    def node_name(self) -> str | None:
        """The name of the source model's node that this op comes from."""
        return self.location.desc.data if isinstance(self.location, NameLoc) else None

    @node_name.setter
    def node_name(self, name: str) -> None:
        position = self.location if isinstance(self.location, FileLineColLoc) else NoneAttr()
        self.location = NameLoc(StringAttr(name), position)

    @property
    def label(self) -> str:
        """What to call the op in a message."""
        return self.node_name or next(map(name_of, self.results), None) or self.kind

    @property
    def place(self) -> Place:
        at = self.location.location if isinstance(self.location, NameLoc) else self.location
        if isinstance(at, FileLineColLoc):
            return Place(at.filename.data, at.line.data, at.column.data, self.label)
        return Place(node=self.label)

    def error(self, message: str) -> MeshwrightError:
        return MeshwrightError(f"{self.kind}: {message}", self.place)

    def check(self) -> None:
        """Raise `self.error` for a fault that the signature and the op table do not catch."""

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        from .text.syntax import parse_op

        return parse_op(cls, parser)

    def print(self, printer: Printer) -> None:
        from .text.syntax import print_op

        print_op(self, printer)


def define_op(
    name: str,
    doc: str,
    operands: str,
    results: str,
    /,
    *,
    base: type[Op] = Op,
    **attributes: AttributeSpec,
) -> type[Op]:
    """Declare an op. Operands and results are words such as `x bias? rest...`.

    `doc` is a summary, an example and the constraints; the op reference is generated from it.
    """
    signature = Signature.parse(operands, results, attributes)

    def get_signature(_: type[Op]) -> Signature:
        return signature

    members = {"name": name, "__doc__": doc, "describe": classmethod(get_signature)}
    OPS[name] = type(name, (base,), members)
    return OPS[name]


def find_op(kind: str) -> type[Op] | None:
    """The class for a kind (`MatMul`, `trt::Plugin`) or for a name in the text (`onnx.MatMul`)."""
    name = "onnx.custom" if "::" in kind else kind if "." in kind else f"onnx.{kind}"
    if name not in OPS and (module := DIALECTS.get(name.partition(".")[0])):
        import_module(f"meshwright.dialects.{module}")
    return OPS.get(name)
