"""Turns the JSON that `torch.export.save` writes for a graph into a `Graph`."""

from __future__ import annotations

import re
from typing import Any, Final, cast

from ...base.dtypes import DType
from ...base.errors import MeshwrightError
from .program import SCALAR_TYPES, Graph, Node, NumberMeta, Option, Ref, TensorMeta, source_line

_MEMORY_FORMATS: Final = {
    1: "contiguous_format",
    2: "channels_last",
    3: "channels_last_3d",
    4: "preserve_format",
}
_STRIDED: Final = 7
_KEYWORD: Final = 2
_SYMBOL: Final = re.compile(r"Symbol\('(\w+)'[^()]*\)")


def _dtype(number: int) -> DType:
    if number not in SCALAR_TYPES:
        raise MeshwrightError(f"torch's element type number {number} has no form in ONNX")
    return SCALAR_TYPES[number]


class GraphReader:
    def __init__(self) -> None:
        self.hints: dict[str, int] = {}

    def size(self, data: Any) -> int | str:
        if "as_int" in data:
            return int(data["as_int"])
        text, hint = data["as_expr"]["expr_str"], data["as_expr"].get("hint")
        if hint and "as_int" in hint and (match := _SYMBOL.fullmatch(text)):
            self.hints[match[1]] = int(hint["as_int"])
        return str(text)

    def tensor_meta(self, data: Any) -> TensorMeta:
        if data["layout"] != _STRIDED:
            raise MeshwrightError("sparse tensors are not supported; convert them with to_dense")
        sizes, strides = (tuple(map(self.size, data[key])) for key in ("sizes", "strides"))
        return TensorMeta(_dtype(data["dtype"]), sizes, strides)

    def graph(self, data: Any) -> Graph:
        meta: dict[str, TensorMeta | NumberMeta] = {}
        meta.update((name, self.tensor_meta(v)) for name, v in data["tensor_values"].items())
        for name, value in data["sym_int_values"].items():
            meta[name] = NumberMeta(DType.I64, self.size(value))
        meta.update(dict.fromkeys(data["sym_bool_values"], NumberMeta(DType.BOOL)))
        meta.update(dict.fromkeys(data.get("sym_float_values", ()), NumberMeta(DType.F64)))
        inputs = [value.name for value in map(self.argument, data["inputs"]) if type(value) is Ref]
        nodes = [self.node(node) for node in data["nodes"]]
        return Graph(inputs, nodes, [self.argument(value) for value in data["outputs"]], meta)

    def node(self, data: Any) -> Node:
        results: list[str | None] = []
        for output in map(self.argument, data["outputs"]):
            several = cast("list[Any]", output) if type(output) is list else [output]
            results += [value.name if isinstance(value, Ref) else None for value in several]
        target: str = data["target"].removeprefix("torch.ops.").replace("_operator.", "operator.")
        name = data.get("name") or next(filter(None, results), target)
        node = Node(str(name), target, [], {}, results)
        for item in data["inputs"]:
            if item.get("kind") == _KEYWORD:
                node.kwargs[item["name"]] = self.argument(item["arg"])
            else:
                node.args.append(self.argument(item["arg"]))
                node.parameters.append(str(item.get("name", "")))
        metadata = data["metadata"]
        node.file, node.line = source_line(metadata.get("stack_trace"))
        innermost = metadata.get("nn_module_stack", "").rpartition(";")[2].split(",")
        node.module = innermost[1] if len(innermost) > 2 else ""
        return node

    def argument(self, data: Any) -> Any:
        [(kind, value)] = data.items()
        match kind:
            case "as_none":
                return None
            case "as_tensor":
                return Ref(str(value["name"]))
            case "as_name":
                return Ref(str(value))
            case "as_tensors":
                return [Ref(str(item["name"])) for item in value]
            case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
                return self.argument(value)
            case "as_sym_ints" | "as_sym_floats" | "as_sym_bools" | "as_optional_tensors":
                return [self.argument(item) for item in value]
            case "as_float":  # Infinities and NaN are written as strings.
                return float(value)
            case "as_floats":
                return [float(item) for item in value]
            case "as_scalar_type":
                return _dtype(value)
            case "as_device":
                return Option("cpu")
            case "as_layout":
                return Option("strided")
            case "as_memory_format":
                return Option(_MEMORY_FORMATS[value])
            case "as_graph":
                return self.graph(value["graph"])
            case "as_complex":
                return complex(float(value["real"]), float(value["imag"]))
            case _:
                return value
