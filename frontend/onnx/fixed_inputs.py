"""Turns inputs into constants, which specialises a model to the branches that they choose."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np

from ...base import dims
from ...base.errors import MeshwrightError
from ...base.port_names import ROLES
from ...base.weights import Dense
from ...base.wording import did_you_mean
from ...dialects.tensor.fold.equalities import map_sizes
from ...ir.edit import used_symbols
from ...ir.graph import GraphOp, walk
from ...ir.names import name_of
from ...ir.types import TensorType, stated_dims
from .source import Body


@dataclass(frozen=True)
class FixedInputs:
    """Each number fills the whole of its input."""

    values: Mapping[str, float]

    def apply(self, body: Body) -> None:
        for name, value in self.values.items():
            kind = body.inputs.get(name)
            if not isinstance(kind, TensorType):
                hint = did_you_mean(name, body.inputs)
                raise MeshwrightError(f'a value is given for "{name}", which is no input{hint}')
            if not isinstance(kind.size, int) or not kind.dtype.bits:
                raise MeshwrightError(f'"{name}" is {kind}; only numbers of a fixed shape are set')
            with np.errstate(invalid="ignore"):
                number = np.array(value).astype(kind.dtype.numpy)
            if not kind.dtype.is_float and number != value:
                raise MeshwrightError(f'"{name}" is {kind}, which cannot hold {value}')
            shape = cast("tuple[int, ...]", kind.shape)
            body.initializers[name] = Dense.of(np.full(shape, number), kind.dtype)

    def narrow(self, graph: GraphOp) -> None:
        """Drop the inputs that only other branches read, so that none looks like a live cache.

        The later steps of a merged decoder were traced on one token, and have no causal mask.
        """
        if not self.values:
            return
        if any(ROLES.get(name) == "cached" and on for name, on in self.values.items()):
            tokens = (x for x in graph.block.args if ROLES.get(name_of(x) or "") == "tokens")
            ones = {name: 1 for x in tokens if (name := dims.as_symbol(stated_dims(x)[-1]))}
            map_sizes(graph, lambda dim: dims.substitute(dim, ones))
        needed = {name for op in walk(graph.block) for name in used_symbols(op)}
        for x in sorted(graph.block.args, key=lambda x: not x.first_use):
            own = {name for dim in stated_dims(x) for name in dims.symbols(dim)} & needed
            needed -= own
            if not (x.first_use or own):
                graph.block.erase_arg(x)
