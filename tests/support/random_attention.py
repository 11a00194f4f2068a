"""Attention with random scales, masks and broadcasts between its two products."""

import random

import numpy as np

from .attention import GUARDED_PV, PV, model

SCORE_INPUTS = ("q", "kt", "bias")
"""Fusion assumes that these give finite scores, far smaller than the numbers that hide a key."""

STEPS = [
    "Mul(@, half)",
    "Div(@, three)",
    "Add(@, bias)",
    "Add(bias, @)",
    "Sub(@, bias)",
    "Add(@, padding)",
    "Where(c, @, fill)",
    "Where(c, fill, @)",
]


def random_attention(seed, dtype=np.float32):
    rng = random.Random(seed)
    outer = rng.choice([["B"], ["B", "4"], ["B", "2", "3"], ["2", "B", "2", "2"]])

    def some_of(axes):
        kept = [axis if rng.random() < 0.6 else "1" for axis in axes]
        return "".join(f"{axis}," for axis in kept[rng.choice([0, 0, 1]) :])

    inputs = [
        f"float[{','.join(outer)},S,8] q",
        f"float[{some_of(outer)}8,T] kt",
        f"float[{some_of(outer)}T,4] v",
        f"float[{some_of([*outer, 'S'])}{rng.choice('TT1')}] bias",
        f"bool[{some_of([*outer, 'S'])}T] c",
        f"bool[{some_of([*outer, 'S'])}T] visible",
    ]
    steps = ["Div(@, two)", "Tanh(@)", "Mul(@, three)"] * (rng.random() < 0.3)
    steps += rng.choices(STEPS, k=rng.randrange(5))
    nodes = ["padding = Where(visible, zero, fill) s0 = MatMul(q, kt)"]
    nodes += [f"s{i + 1} = {step.replace('@', f's{i}')}" for i, step in enumerate(steps)]
    nodes += [f"l = Identity(s{len(steps)})", rng.choice([PV, GUARDED_PV])]
    lowest, output = float(np.finfo(dtype).min), f"float[{'?,' * len(outer)}?,?] y"
    fill = rng.choice([-np.inf, lowest, max(lowest, -1e30)])
    return model(", ".join(inputs), " ".join(nodes), output, dtype=dtype, fill=fill)
