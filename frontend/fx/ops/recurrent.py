"""LSTM, GRU and plain recurrent layers, each layer as one ONNX op."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Final, NamedTuple

from ....ir.types import tensor
from ..call import Call, Value, shape
from ..registry import aten


class _Cell(NamedTuple):
    kind: str
    gates: tuple[int, ...]
    """torch's gates, in ONNX's order."""
    activation: str | None = None


_CELLS: Final = {
    "lstm": _Cell("LSTM", (0, 3, 1, 2)),
    "gru": _Cell("GRU", (1, 0, 2)),
    "rnn_tanh": _Cell("RNN", (0,), "Tanh"),
    "rnn_relu": _Cell("RNN", (0,), "Relu"),
}


def _layers(
    cell: _Cell,
    c: Call,
    x: Value,
    hx: Value | Sequence[Value],
    params: Sequence[Value],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    if train and dropout:
        raise c.refuse("dropout is random in training mode; call eval() on the module")
    directions, each = 1 + bidirectional, 4 if has_biases else 2
    if len(params) != num_layers * directions * each:
        raise c.refuse("projections (proj_size) are not supported")
    initial = [hx] if isinstance(hx, Value) else list(hx)
    x = c.transpose(x, [1, 0, 2]) if batch_first else x
    finals: list[list[Value]] = []
    for first in range(0, num_layers * directions, directions):
        own = params[first * each : (first + directions) * each]
        weights = [_stacked(c, cell, own[index::each]) for index in range(each)]
        states = [c.slice(state, 0, first, first + directions) for state in initial]
        x, *states = _layer(c, cell, x, weights, states)
        finals.append(states)
    y = c.transpose(x, [1, 0, 2]) if batch_first else x
    return [y, *(c.concat(states, 0) for states in zip(*finals, strict=True))]


def _stacked(c: Call, cell: _Cell, by_direction: Sequence[Value]) -> Value:
    count = len(cell.gates)
    size = shape(by_direction[0])[0] // count
    gates = [c.split(weight, 0, [size] * count) for weight in by_direction]
    ordered = [c.concat([parts[index] for index in cell.gates], 0) for parts in gates]
    return c.concat([c.unsqueeze(weight, 0) for weight in ordered], 0)


def _layer(
    c: Call, cell: _Cell, x: Value, weights: Sequence[Value], states: Sequence[Value]
) -> list[Value]:
    directions, _, hidden = shape(weights[1])
    attributes: dict[str, Any] = {"hidden_size": hidden}
    if directions == 2:
        attributes["direction"] = "bidirectional"
    if cell.activation:
        attributes["activations"] = [cell.activation] * (2 if directions == 2 else 1)
    if cell.kind == "GRU":
        attributes["linear_before_reset"] = 1
    bias = c.concat(weights[2:], 1) if weights[2:] else None
    steps, batch, _ = shape(x)
    shapes = [(steps, directions, batch, hidden), *map(shape, states)]
    types = [tensor(c.dtype, dims) for dims in shapes]
    x, w, r, *states = (c.cast(value, c.dtype) for value in (x, *weights[:2], *states))
    inputs = [x, w, r, bias and c.cast(bias, c.dtype), None, *states]
    y, *finals = c.create(cell.kind, inputs, attributes, types).results
    return [c.reshape(c.transpose(y, [0, 2, 1, 3]), [steps, batch, directions * hidden]), *finals]


for _name, _cell in _CELLS.items():
    aten(f"{_name}.input")(partial(_layers, _cell))
