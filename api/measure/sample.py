"""The decoder that is timed to describe a core, as IR text with random weights.

It has a usual layer's small ops too. They take a sixth of a small model's step, since the weights
that pass between them leave nothing of theirs in the processor's caches.
"""

from __future__ import annotations

from typing import Final

_HEAD: Final = 64
_VOCABULARY: Final = 4096
_POSITIONS: Final = 1024


def sample_decoder(layers: int, heads: int, dtype: str) -> str:
    """Each pair of the `heads` shares its keys and values. It is lowered as a checkpoint is."""
    width, counts = heads * _HEAD, {"query": heads, "key": heads // 2, "value": heads // 2}
    ports = ["%input_ids: i64[B, S]", "%attention_mask: i64[B, P + S]", "%position_ids: i64[B, S]"]
    results = ['%logits as "logits"']
    lines = [
        "%seen = onnx.Cast %attention_mask {to = bool} : bool[B, P + S]",
        "%row = onnx.Reshape %seen : bool[B, 1, 1, P + S]",
        "%mask = onnx.Expand %row : bool[B, 1, S, P + S]",
    ]

    def op(text: str, dims: str = f"B, S, {width}") -> str:
        lines.append(f"%v{len(lines)} = onnx.{text} : {dtype}[{dims}]")
        return f"%v{len(lines) - 1}"

    def weight(dims: str) -> str:
        return op(f"Constant random({len(lines)})", dims)

    def linear(x: str, inputs: int, outputs: int) -> str:
        return op(f"MatMul {x}, {weight(f'{inputs}, {outputs}')}", f"B, S, {outputs}")

    def normed(x: str) -> str:
        return op(f"RMSNormalization {x}, {weight(str(width))}")

    def heads_of(x: str, name: str, layer: int) -> str:
        count, turned = counts[name], f"B, {counts[name]}, S, {_HEAD}"
        x = op(f"Reshape {linear(x, width, count * _HEAD)}", f"B, S, {count}, {_HEAD}")
        x = op(f"Transpose {x} {{perm = [0, 2, 1, 3]}}", turned)
        if name != "value":
            x = op(f"RotaryEmbedding {x}, {angles}, {angles}, %position_ids", turned)
        if name != "query":
            ports.append(f"%past_{name}_{layer}: {dtype}[B, {count}, P, {_HEAD}]")
            x = op(f"Concat %past_{name}_{layer}, {x} {{axis = 2}}", turned.replace("S", "P + S"))
            results.append(f'{x} as "present_{name}_{layer}"')
        return x

    angles, inner = weight(f"{_POSITIONS}, {_HEAD // 2}"), f"B, S, {3 * width}"
    x = op(f"Gather {weight(f'{_VOCABULARY}, {width}')}, %input_ids")
    for layer in range(layers):
        y = normed(x)
        operands = ", ".join(heads_of(y, name, layer) for name in counts)
        y = op(f"Attention {operands}, %mask", f"B, {heads}, S, {_HEAD}")
        y = op(f"Transpose {y} {{perm = [0, 2, 1, 3]}}", f"B, S, {heads}, {_HEAD}")
        x = op(f"Add {x}, {linear(op(f'Reshape {y}'), width, width)}")
        y = normed(x)
        gate, y = linear(y, width, 3 * width), linear(y, width, 3 * width)
        gate = op(f"Mul {gate}, {op(f'Sigmoid {gate}', inner)}", inner)
        x = op(f"Add {x}, {linear(op(f'Mul {gate}, {y}', inner), 3 * width, width)}")
    head = weight(f"{width}, {_VOCABULARY}")
    lines.append(f"%logits = onnx.MatMul {normed(x)}, {head} : {dtype}[B, S, {_VOCABULARY}]")
    body = "\n".join([*lines, f"onnx.return {', '.join(results)}"])
    return f"onnx.graph @main({', '.join(ports)}) attributes {{unfused = 1}} {{\n{body}\n}}"
