"""Standard ops with more combinations of attributes than ONNX's node tests try."""

import numpy as np

from .draw import STANDARD, draws

REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")


def _ints(d, values, feeds=False):
    """A vector of i64, or None for None. It may be an input only if `feeds` is set."""
    give = d.pick(d.stored, d.fed) if feeds else d.stored
    return None if values is None else give(str(len(values)), np.int64(values))


def _window(d):
    """The shapes of an image and a kernel, and the attributes that all windows have."""
    rank, auto = d.pick(1, 2, 2, 3), d.pick(None, None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
    d.float, d.sizes["H"], kernel = np.float32, d.pick(6, 7), [d.pick(2, 3) for _ in range(rank)]
    attributes = {
        "auto_pad": auto,
        "kernel_shape": kernel,
        "pads": None if auto else d.maybe([d.pick(0, 1) for _ in range(2 * rank)]),
        "strides": d.maybe([d.pick(1, 2, 3) for _ in range(rank)]),
    }
    return " ".join(["B", "4", *["H", "5", "6"][:rank]]), " ".join(map(str, kernel)), attributes


@draws(STANDARD, "Conv ConvTranspose")
def _convolution(d):
    (image, kernel, how), group = _window(d), d.pick(1, 2)
    how["dilations"] = None if how["auto_pad"] else d.maybe([2] * len(how["kernel_shape"]))
    if d.kind == "ConvTranspose" and how["strides"] and not how["auto_pad"]:
        how["output_padding"] = d.maybe([stride - 1 for stride in how["strides"]])
    if d.kind == "ConvTranspose" and not (how["auto_pad"] or how["pads"]) and d.pick(0, 0, 1):
        rows = zip(d.shape(image)[2:], how["strides"] or (1, 1, 1), strict=False)
        how["output_shape"] = [size * stride - stride + d.pick(1, 2) for size, stride in rows]
    weight, bias = d.stored(f"4 {4 // group} {kernel}"), d.pick(d.fed, d.stored)(d.maybe("4"))
    return d.node(d.fed(image), weight, bias, group=group, **how)


@draws(STANDARD, "AveragePool LpPool MaxPool")
def _pool(d):
    image, _, how = _window(d)
    own = {"AveragePool": {"count_include_pad": d.maybe(1)}, "LpPool": {"p": d.pick(1, 2, 3)}}
    ceil_mode = None if how["auto_pad"] else d.maybe(1)
    return d.node(d.fed(image), ceil_mode=ceil_mode, **how, **own.get(d.kind, {}))


@draws(STANDARD, "GRU LSTM RNN")
def _recurrent(d):
    d.float, direction = np.float32, d.pick("forward", "reverse", "bidirectional")
    ways, rows = 1 + (direction == "bidirectional"), {"RNN": 3, "GRU": 9, "LSTM": 12}[d.kind]
    operands = [
        d.fed("S B 2"),
        *map(d.stored, (f"{ways} {rows} 2", f"{ways} {rows} 3", d.maybe(f"{ways} {2 * rows}"))),
        d.fed(*d.integers(d.maybe("B"), 1, d.sizes["S"] + 1)),
        d.fed(d.maybe(f"{ways} B 3")),
    ]
    how = {"hidden_size": 3, "direction": direction, "clip": d.pick(None, None, 0.5)}
    count = {"RNN": 1, "GRU": 2, "LSTM": 3}[d.kind]
    names = [d.pick("Relu", "Sigmoid", "Softsign", "Tanh") for _ in range(count)]
    how["activations"] = d.pick(None, None, names * ways, (names + names[::-1])[: count * ways])
    results = d.pick("y", "y h", "_ h", "y h c" if d.kind == "LSTM" else "y h")
    if d.kind == "LSTM":
        operands += [d.fed(d.maybe(f"{ways} B 3")), d.stored(d.maybe(f"{ways} 9"))]
        how["input_forget"] = d.pick(None, None, None, 1)
    if d.kind == "GRU":
        how["linear_before_reset"] = d.maybe(1)
    return d.node(*operands, results=results, **how)


@draws(STANDARD, "Resize")
def _resize(d):
    d.float, d.sizes["H"], axes = np.float32, d.pick(4, 5, 7), d.pick(None, [2, 3], [3, 2])
    outer, scales, sizes = [] if axes else [1, 2], None, None
    if d.pick(0, 1):
        factors = [*map(bool, outer), *(d.pick(0.3, 0.5, 0.75, 1, 1.7, 2, 3) for _ in "hw")]
        scales = d.pick(d.stored, d.stored, d.fed)(str(len(factors)), np.float32(factors))
    else:
        sizes = _ints(d, [*outer, d.pick(1, 3, 9), d.pick(2, 6, 11)], feeds=True)
    mode = d.pick("nearest", "linear", "cubic")
    coordinates = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")
    return d.node(
        *(d.fed("1 2 H 6"), None, scales, sizes),
        axes=axes,
        mode=mode,
        coordinate_transformation_mode=d.pick(*coordinates),
        cubic_coeff_a=d.maybe(-0.5),
        exclude_outside=d.maybe(1) if mode == "cubic" else None,
        nearest_mode=d.pick("ceil", "floor", "round_prefer_ceil", "round_prefer_floor"),
    )


@draws(STANDARD, "Pad")
def _pad(d):
    d.sizes["H"], axes, mode = 5, d.pick(None, [1], [-1, 0]), d.pick("edge", "reflect", "wrap")
    pads = _ints(d, [d.pick(-1, 0, 1, 2) for _ in range(2 * len(axes or "hw"))], feeds=True)
    value, mode = d.pick((None, mode), (None, mode), (d.pick(d.fed, d.stored)(""), "constant"))
    return d.node(d.fed("H 6"), pads, value, _ints(d, axes), mode=mode)


@draws(STANDARD, "Slice")
def _slice(d):
    axes = d.pick([1], [-1], [2, 1])
    bounds = [[d.pick(-99, -4, -1, 0, 1, 3, 99) for _ in axes] for _ in range(2)]
    steps = d.maybe([d.pick(-2, -1, 1, 3) for _ in axes])
    starts, ends = (_ints(d, each, feeds=True) for each in bounds)
    return d.node(d.fed("B S 6"), starts, ends, _ints(d, axes), _ints(d, steps))


@draws(STANDARD, " ".join(f"Reduce{name}" for name in REDUCTIONS))
def _reduction(d):
    axes = _ints(d, d.pick(None, [], [1], [-1, 0]))
    x = d.fed(*d.scales("B S 4")) if d.kind == "ReduceLogSum" else d.fed("B S 4")
    return d.node(x, axes, keepdims=d.maybe(0), noop_with_empty_axes=d.maybe(1))


@draws(STANDARD, "ArgMax ArgMin Hardmax LogSoftmax LpNormalization Softmax")
def _along_an_axis(d):
    how = {"axis": d.pick(None, 0, 1, -1, -2)}
    if d.kind.startswith("Arg"):
        how |= {"keepdims": d.maybe(0), "select_last_index": d.maybe(1)}
    if d.kind == "LpNormalization":
        how["p"] = d.maybe(1)
    shape = d.pick("B S 4", "4") if how["axis"] in (0, -1) else "B S 4"
    return d.node(d.fed(*d.integers(shape, -2, 3, np.float32)), **how)


@draws(STANDARD, "TopK")
def _top_k(d):
    shape, axis = d.pick(("4", 0), ("B S 4", None), ("4 S", 0), ("B 4 S", -2))
    how = {"axis": axis, "largest": d.maybe(0)}
    return d.node(d.fed(shape), _ints(d, [d.pick(1, 3)], feeds=True), results="y places", **how)


@draws(STANDARD, "Celu Elu HardSigmoid LeakyRelu Selu Shrink Swish ThresholdedRelu")
def _activation(d):
    names = {"HardSigmoid": "alpha beta", "Selu": "alpha gamma", "Shrink": "bias lambd"}
    how = {name: d.pick(None, 0.25, 2.0, -0.5) for name in names.get(d.kind, "alpha").split()}
    return d.node(d.fed("B S 8"), **how)


@draws(STANDARD, "LRN")
def _local_response(d):
    d.float, how = np.float32, {"alpha": 0.5, "beta": d.maybe(0.5), "bias": d.maybe(2.0)}
    return d.node(d.fed("B 6 S 2"), size=d.pick(1, 3, 5), **how)


@draws(STANDARD, "GroupNormalization InstanceNormalization")
def _channel_norm(d):
    groups = d.pick(1, 2, 4) if d.kind == "GroupNormalization" else None
    x, give = d.fed(d.pick("B 4 6", "B 4 S 3", "B 4 2 S 3")), d.pick(d.fed, d.stored)
    return d.node(x, give("4"), give("4"), num_groups=groups, epsilon=d.maybe(0.1))


@draws(STANDARD, "LayerNormalization RMSNormalization")
def _layer_norm(d):
    axis, scale = d.pick((None, "6"), (1, "4 6"), (1, "6"), (-2, "4 1"), (2, "1"))
    bias = d.stored(d.maybe(scale)) if d.kind == "LayerNormalization" else None
    shape = "B 4 6" if axis else d.pick("B 4 6", "S 6", "6")
    return d.node(d.fed(shape), d.stored(scale), bias, axis=axis, epsilon=d.maybe(0.1))


@draws(STANDARD, "Div Max Mod Mul Pow Sub")
def _arithmetic(d):
    dtype = d.pick(np.int8, np.uint8, np.int32, np.int64, np.float32)
    shape, values = d.integers(d.pick("", "6", "S 1"), 1, 4)
    signs = 1 if d.kind == "Pow" or dtype is np.uint8 else d.pick(1, -1)
    other = d.pick(d.fed, d.stored)(shape, (values * signs).astype(dtype))
    fmod = (1 if dtype is np.float32 else d.maybe(1)) if d.kind == "Mod" else None
    return d.node(d.fed(*d.integers("B S 6", -99, 99, dtype)), other, fmod=fmod)


@draws(STANDARD, "CumSum Trilu")
def _with_a_number(d):
    how = {"exclusive": d.maybe(1), "reverse": d.maybe(1)}
    how, give = (how, d.stored) if d.kind == "CumSum" else ({"upper": d.maybe(0)}, d.fed)
    return d.node(d.fed("B S 4"), give(*d.integers("", -3, 3, np.int64)), **how)


@draws(STANDARD, "GridSample")
def _grid_sample(d):
    d.float, shapes = np.float32, d.pick(("B 2 4 5", "B S 3 2"), ("B 2 3 4 5", "B S 2 3 3"))
    return d.node(
        *map(d.fed, shapes),
        align_corners=d.maybe(1),
        mode=d.pick(None, "linear", "nearest"),
        padding_mode=d.pick(None, "border", "reflection"),
    )
