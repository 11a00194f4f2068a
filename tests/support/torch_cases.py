"""Calls that between them reach every converter. Each case gives many results."""

import math

import torch
import torch.nn.functional as F

from .torch_models import randn

aten = torch.ops.aten
CASES = {}
"""Functions that are imported as torch.export records them, with their inputs."""
GRADIENT_CASES = {}
"""Functions whose backward ops are imported too."""

X, Y = randn(3, 4, 6), randn(3, 4, 6, seed=1)
INTS = torch.tensor([[-7, -3, 0, 4], [9, 2, -1, 5]])
IMAGE, SIGNAL, VOLUME = randn(2, 4, 7, 9), randn(2, 4, 11), randn(1, 2, 4, 5, 6)
CLASSES = torch.tensor([1, 0, -100, 5])


def case(*inputs, table=CASES):
    def register(function):
        table[function.__name__] = (function, inputs)
        return function

    return register


def gradient_case(*inputs):
    return case(*inputs, table=GRADIENT_CASES)


@case(X, Y)
def arithmetic(x, y):
    yield from (x + y, torch.add(x, y, alpha=2), torch.sub(x, y, alpha=3), 2 - x, x * 3, x / y)
    yield from (x // 0.3, x % 0.3, x % -y.abs(), x.fmod(0.3), x.div(y, rounding_mode="trunc"))
    yield from (x**2, 2**x, x.abs() ** y, x.addcmul(x, y, value=2), x.addcdiv(x, y), x.lerp(y, 0.3))
    yield from (x.atan2(y), x.logaddexp(y), x.relu().xlogy(y.abs()), x.maximum(y), torch.min(x, y))
    yield from (x.clamp(-0.5, 0.5), x.clamp(max=y), x.clamp_min(0), x.clamp_max(0), x.isclose(y, 1))
    yield from (
        torch.where(x > 0, x, 2),
        torch.where(x > 0, 1.0, 2),
        x.masked_fill(y > 0, -math.inf),
    )


@case(INTS, INTS.flip(1) * 2 + 1)
def integers(a, b):
    yield from (a // b, a % b, a.fmod(b), a / b, a.div(b, rounding_mode="trunc"), a // -2, a**2)
    yield from (a == b, a != b, a < b, a <= 2, a > 0.5, a >= b, a & b, a | 3, a ^ b, ~a)
    yield from (a << 2, a >> 1, -a, a.abs(), a.sign(), a.relu(), a.floor(), a.sqrt().isnan())
    p, q = a > 0, b > 0
    yield from (p & q, p | q, p ^ q, ~p, p + q, p * q, p == q, p < q, torch.where(p, q, ~q))
    yield from (a.logical_and(b), a.logical_or(q), a.logical_xor(b), a.logical_not(), a.isinf())


@case(INTS.int(), randn(2, 4).half(), torch.tensor(2.5, dtype=torch.float64), torch.tensor(3))
def promotion(ints, halves, double, long):
    yield from (ints + long, ints + double, ints + 1.5, ints * True, (ints > 0) + 1, ints * 1.0)
    yield from (halves * double, halves + ints, halves.float() + halves, halves * 1e-3 * 1e5)
    yield from (ints < 2.5, halves > double, ints.to(torch.uint8) + ints.to(torch.int8).long())
    yield from (torch.cat([ints, halves]), (ints > 0).sum(), ints.sum(), ints.cumsum(1), ints.sin())


@case(X, Y)
def distances(x, y):
    yield from (F.cosine_similarity(x, y), F.cosine_similarity(x * (x > 1), y[0, :, :1], -1))
    yield from (torch.cdist(x, y[:, :3]), torch.cdist(x, y[0], 1))


@case(X)
def recurrent_layers(x):
    for name, gates, layers, directions, biased in [
        ("lstm", 4, 2, 2, True),
        ("gru", 3, 2, 1, True),
        ("rnn_tanh", 1, 1, 2, False),
        ("rnn_relu", 1, 1, 1, True),
    ]:
        numbers = x.flatten().repeat(8) / 2
        shapes = [(gates * 5, 6), (gates * 5, 5), *[(gates * 5,)] * 2 * biased] * directions
        shapes += [(gates * 5, 5 * directions), *shapes[1:4]] * directions * (layers - 1)
        weights = [numbers[i : i + math.prod(dims)].view(dims) for i, dims in enumerate(shapes)]
        batch_first = name == "lstm"
        state = numbers.view(-1, 4, 6)[: layers * directions, : 4 - batch_first, :5]
        states = (state, state.cos()) if name == "lstm" else state
        options = (biased, layers, 0.0, False, directions == 2, batch_first)
        yield from getattr(torch, name)(x, states, weights, *options)


@case(X)
def unary(x):
    unit, big = x.tanh() * 0.9, x.abs() + 1
    for name in "sin cos tan sinh cosh asin acos atan asinh atanh exp exp2 erf erfc".split():  # noqa: SIM905
        yield getattr(unit, name)()
    for name in "acosh log log2 log10 sqrt rsqrt reciprocal square floor ceil round".split():  # noqa: SIM905
        yield getattr(big, name)()
    yield from (x.trunc(), x.frac(), x.round(decimals=1), x.sgn(), (x * 1e-9).log1p(), big.log1p())
    yield from ((x * 1e-9).expm1(), x.expm1(), torch.special.erf(x), torch.special.expit(x))
    odd = x.round() / x.trunc()
    yield from (odd.isnan(), odd.isinf(), odd.isposinf(), odd.isneginf(), odd.isfinite())
    yield from (odd.nan_to_num(), odd.nan_to_num(1, 2, 3))
    yield (2 ** torch.arange(24.0)).log2().floor()


@case(X * 4, randn(4))
def activations(x, slopes):
    for name in "relu relu6 silu gelu mish selu hardsigmoid hardswish logsigmoid glu".split():  # noqa: SIM905
        yield getattr(F, name)(x)
    yield from (x.sigmoid(), F.gelu(x, approximate="tanh"), F.leaky_relu(x, 0.2), F.elu(x, 0.5))
    yield from (F.celu(x, 0.5), F.prelu(x, slopes), F.hardtanh(x), F.softplus(x, 2, 3))
    yield from (F.threshold(x, 0.5, 7), x.softmax(1), x.half().log_softmax(-1, torch.float32))
    yield aten._safe_softmax(x.masked_fill(slopes[:, None] > 0, -math.inf), -1)
    yield from (F.dropout(x, 0.5, False), aten.native_dropout(x, 0.5, False)[0])


@case(X, INTS)
def creation(x, ints):
    yield from (torch.zeros(2, 3), torch.ones(2, dtype=torch.int32), torch.full((2,), 1.5))
    yield from (x.new_full((2,), 3), torch.full_like(x, 2), x.new_empty(2).fill_(4), x.clone())
    yield from (torch.arange(5), torch.arange(7, 1, -2), torch.arange(0, 1, 0.3), torch.eye(2, 3))
    yield from (torch.linspace(-1, 2, 5), torch.scalar_tensor(2), F.one_hot(ints.abs(), 10))
    yield from (x.tril(), x.triu(1), (x > 0).tril(-1), x.to(torch.int32), x.bool(), x.detach())
    yield from (ints.type_as(x), torch.empty_like(x).copy_(x[0]), torch.tensor([1.0, 2.0]))


@case(X)
def layout(x):
    yield from (x.view(12, -1), x.flatten(1), x.unflatten(2, (2, 3)), x[:1].squeeze(), x[None])
    yield from (x.permute(2, 0, -2), x.transpose(0, -1), x[0].t(), x[0].T, x.mT, x.movedim(0, 2))
    yield from (x.movedim((0, 1), (2, 0)), x[:, :1].expand(2, -1, 5, -1), x.repeat(2, 2, 1, 3))
    yield from (x.tile(2), x.repeat_interleave(2, 1), x.repeat_interleave(2))
    yield from (x.repeat_interleave(torch.tensor([2, 0, 1]), 0), *torch.broadcast_tensors(x, x[0]))
    yield aten.repeat_interleave(torch.tensor([1, 0, 3]))
    yield from torch.meshgrid(x[0, 0], x[0, :, 0], indexing="xy")
    yield from (F.pixel_unshuffle(x, 2), F.pixel_shuffle(x.transpose(0, 1), 2))
    yield F.channel_shuffle(x, 2)


@case(X)
def slicing(x):
    yield from (x[1:], x[:, -3:-1], x[..., 1::2], x[:, 3:1], x[:, 9:], x[-9:2], x[:, -1], x[1])
    yield from (x.narrow(2, -4, 2), *x.split(4, 2), *x.split([1, 3], 1), *x.chunk(2), *x.unbind(1))
    yield from (*x.tensor_split(4, 2), *x.tensor_split([1, 5], 2), torch.stack([x, -x], -1))
    yield from (torch.cat([x, torch.tensor([]), x], -2), torch.hstack([x, x]), torch.vstack([x, x]))
    yield from (x.flip(0, 2), x.roll(2), x.roll((1, -2), (0, 2)), x.diff(2, 1, prepend=x))
    yield from (F.pad(x, (1, 2, 0, -1), value=3), aten.constant_pad_nd(x, (1, 1)))
    yield from (F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular"))
    yield from (aten.reflection_pad1d(x, (1, 2)), aten.replication_pad2d(x, (1, 2, 0, 1)))
    yield from (x.slice_scatter(-x[:, :2], 1, 1, 3), x.slice_scatter(x[..., :3], 2, 1, None, 2))
    yield x.select_scatter(x[0] * 2, 0, -1)


@case(X, torch.tensor([[2, 0], [1, -1]]), torch.tensor([2, 0, 2]))
def indexing(x, pairs, rows):
    yield from (F.embedding(rows, x[0]), x.index_select(1, rows), x.take(pairs), x[:, pairs])
    yield from (x[pairs, pairs[0]], x[:, pairs, pairs], x[pairs, :, pairs], x[x[..., 0] > 0])
    yield from (x.gather(2, pairs.abs()[None]), x.take_along_dim(rows[None, None], 2))
    yield from (x.nonzero(), *torch.where(x > 1), x.masked_select(x[0] > 0), x.unfold(1, 3, 1))
    yield from (x.diagonal(1, 1, 2), x.diagonal(-1), x.as_strided((2, 3), (5, 2), 1))
    edges = torch.tensor([0, 1, 2])
    yield from (torch.bucketize(pairs, edges), torch.searchsorted(edges, pairs, right=True))
    yield from (torch.isin(pairs, rows), x.histc(4, -1, 1), rows.float().histc(3, 0, 2))


@case(X, Y, torch.tensor([2, 0, 2]))
def scattering(x, y, rows):
    distinct, index = rows[:2], (y[:2, :3] > 0).long()
    yield from (x.index_put((distinct,), y[0]), x.index_put((rows, rows), y[0, 0], accumulate=True))
    yield from (x.index_put((y > 0,), y[0, 0, 0]), x.index_put((y[..., 0] > 0,), y[0, 0]))
    yield aten.index_put(x, (None, distinct, distinct), y[:, :2, 0])
    yield aten.index_put(x, (distinct, None, distinct), y[:2, :, 0])
    yield from (x.index_add(1, rows, y[:, :3], alpha=2), x.index_copy(0, distinct, y[:2]))
    yield from (x.index_fill(2, rows, 5), x.scatter(1, index, 7.0), x.scatter_add(1, index, y))
    for reduction in ("sum", "prod", "mean", "amax", "amin"):
        yield from (x.scatter_reduce(2, index, y, reduction, include_self=b) for b in (True, False))
    yield from (x.masked_scatter(y[0] > 0, y), rows.bincount(minlength=5))


@case(X)
def reductions(x):
    yield from (x.sum(), x.sum((0, -1), True), x.mean(1), x.prod(2), x.amax((1, 2)), x.min())
    yield from (*x.max(1), *x.min(-1, True), x.argmax(), x.argmin(1), x.logsumexp(1))
    yield from ((x > 1).any(2), (x > -1).all(1, True), (x > 9).any(), x.round().count_nonzero(1))
    yield from (
        x.var(),
        x.var(1, False),
        x.std(2, correction=2),
        *torch.var_mean(x, 0, keepdim=True),
    )
    yield from (torch.linalg.vector_norm(x, order, 1) for order in (0, 1, 2, 3, math.inf))
    yield from (torch.linalg.norm(x, dim=-1), F.normalize(x), x.cumsum(1), x.cumprod(1))
    yield from (*x.cummax(1), *(x * 2).long().cummax(0))
    yield from (*x.topk(2), *x.topk(2, 1, False), *x.round().sort(stable=True), x.argsort(0, True))
    yield from (x.sum().sum(0), x.sum().softmax(0), (x > 0).amax(1))


@case(X, Y, randn(5, 6), randn(5))
def products(x, y, w, b):
    yield from (x @ y.mT, F.linear(x, w, b), F.linear(x, w[0]), x[0].mm(w.T), x.bmm(y.mT), b @ w)
    yield from (torch.addmm(b, x[0], w.T, beta=2, alpha=3), x[..., :4].baddbmm(x, y.mT, beta=0))
    yield from (b.outer(b), b.dot(b), torch.tensordot(x, y, ([2, 0], [2, 0])))
    yield from (torch.einsum("Bij,Bkj->Bki", x, y), torch.einsum("...j,kj", x, w))


@case(randn(9, 8), randn(3, 8, 4), torch.tensor([2, 2, 9], dtype=torch.int32))
def grouped_products(x, weights, offsets):
    yield torch._grouped_mm(x.bfloat16(), weights.repeat(1, 1, 2).bfloat16(), offsets)


@case(randn(2, 4, 3, 8), randn(2, 4, 5, 8), randn(2, 4, 5, 6), randn(2, 1, 3, 5))
def attention(q, k, v, bias):
    attend, lowest = F.scaled_dot_product_attention, torch.finfo(q.dtype).min
    hidden_row = torch.arange(3)[:, None] == 1
    yield from (attend(q, k, v), attend(q, k, v, is_causal=True, scale=0.3), attend(q, k, v, bias))
    yield from (attend(q, k, v, bias[:, :, :1] > -1), attend(q, k, v, bias[0, 0], scale=-1.0))
    yield from (attend(q, k, v, bias.masked_fill(hidden_row, fill)) for fill in (lowest, -math.inf))
    yield from (attend(q, k, v, ~hidden_row), attend(q, k[:, :2], v[:, :2], enable_gqa=True))
    yield from (
        attend(q[0], k[0], v[0]),
        attend(q[0, 0], k[0, 0], v[0, 0]),
        attend(q, k[:1], v[:1]),
    )
    yield attend(q.expand(3, -1, -1, -1, -1), k[None], v[None], bias)


@case(IMAGE, randn(4), randn(4, seed=1), randn(9))
def norms(x, w, b, last):
    statistics = (b, w.abs() + 0.5)
    yield from (F.layer_norm(x, (9,), last, -last), F.layer_norm(x, (7, 9)), F.rms_norm(x, (9,)))
    yield from (
        F.rms_norm(x, (9,), last, 0.1),
        F.group_norm(x, 2, w, b),
        F.instance_norm(x, weight=w),
    )
    yield from (F.batch_norm(x, *statistics, w, b), F.batch_norm(x, None, None, training=True))
    yield aten._native_batch_norm_legit_no_training(x, None, None, *statistics, 0.1, 1e-5)[0]
    yield from aten._native_batch_norm_legit(x, w, b, True, 0.1, 1e-5)
    yield from (
        torch._weight_norm(x, last[None, None, None], 3),
        *aten._weight_norm_interface(x[0], w[:, None, None]),
    )


@case(SIGNAL, IMAGE, VOLUME, randn(6, 2, 3, 2), randn(6))
def convolutions(signal, image, volume, w, b):
    yield from (
        F.conv2d(image, w, b, 2, 1, (1, 2), 2),
        F.conv2d(image[0], w, None, 1, "same", 1, 2),
    )
    yield from (F.conv1d(signal, w[..., 0], groups=2), F.conv3d(volume, w[..., None], b))
    yield F.conv_transpose2d(image, w[:4], b[:4], 2, 1, 1, 2)
    yield from (
        columns := F.unfold(image, (2, 3), 2, 1, 2),
        F.fold(columns, (7, 9), (2, 3), 2, 1, 2),
    )


@case(SIGNAL, IMAGE, VOLUME)
def pooling(signal, image, volume):
    yield from (
        F.max_pool1d(signal, 2),
        F.max_pool3d(volume, 2),
        F.max_pool2d(image[0], 2, 1, 1, 2),
    )
    yield from F.max_pool2d(image, 2, 2, 1, ceil_mode=True, return_indices=True)
    yield from (F.avg_pool1d(signal, 3, 2, 1), F.avg_pool3d(volume, 2, divisor_override=3))
    yield from (F.avg_pool2d(image, 3, 3, 1, True, counted) for counted in (True, False))
    yield from (F.adaptive_avg_pool1d(signal, 4), F.adaptive_avg_pool3d(volume, (2, 3, 3)))
    yield from (F.adaptive_avg_pool2d(image, 1), F.adaptive_max_pool1d(signal, 1))
    yield from (F.adaptive_max_pool2d(image, (3, 3)), F.adaptive_max_pool3d(volume, 2))


@case(SIGNAL, IMAGE, VOLUME, randn(2, 3, 5, 2))
def resampling(signal, image, volume, grid):
    for x, smooth in (
        (signal, "linear"),
        (image, "bilinear"),
        (volume, "trilinear"),
        (image, "bicubic"),
    ):
        for mode in ("nearest", "nearest-exact", smooth):
            yield from (
                F.interpolate(x, scale_factor=1.7, mode=mode),
                F.interpolate(x, 3, mode=mode),
            )
        yield from (F.interpolate(x, 1, mode=smooth), F.interpolate(x, 13, None, smooth, True))
    yield from (
        F.interpolate(image, 4, mode=mode, antialias=True) for mode in ("bilinear", "bicubic")
    )
    yield F.grid_sample(image, grid, padding_mode="border", align_corners=False)


@case(X[0], Y[0], CLASSES, randn(6).abs())
def losses(x, y, classes, w):
    for reduction in ("none", "mean", "sum"):
        yield F.cross_entropy(x, classes, w, reduction=reduction, label_smoothing=0.1)
        yield F.cross_entropy(x, y.softmax(1), reduction=reduction, label_smoothing=0.1)
        yield from (
            F.nll_loss(x, classes, reduction=reduction),
            F.mse_loss(x, y, reduction=reduction),
        )
    yield from (
        F.l1_loss(x, y),
        F.binary_cross_entropy_with_logits(x, y.sigmoid(), w, pos_weight=w),
    )


@case(X, torch.tensor([2, 1, 3]), torch.tensor(-2.6))
def numbers(x, counts, fraction):
    a, b, c = counts.tolist()
    f = fraction.item()
    yield from (*x.split([a, b, c], 2), x[:, :a], x.new_ones(a + c), x[..., b:c], torch.arange(c))
    ints = (a - c, a * b, -a, -c // a, -c % a, a**2, torch.sym_sum([a, b]), +a)
    ints += (math.floor(f), math.ceil(f), math.trunc(f), torch.sym_max(a, c), torch.sym_min(a, c))
    floats = (a / c, torch.sym_float(a), torch.sym_sqrt(torch.sym_float(c)), f * 2)
    yield from (x[0, 0] * number for number in ints + floats)
    tests = (a == b, a != b, a < b, a <= b, a > b, a >= b, (a > b) & (b > c), (a > b) | (b > c))
    yield from (torch.scalar_tensor(test, dtype=torch.bool) for test in tests)
    rows = x[x[:, 0, 0] > -9]
    yield rows.sum() / rows.numel() + rows.shape[0]


@case(X, Y)
def complex_numbers(x, y):
    pairs = torch.view_as_complex(x.unflatten(-1, (3, 2)))
    turns = torch.polar(y[0, :, :3].abs(), y[1, :, :3]).to(x.device) * 2
    stored = torch.tensor([1 + 2j, -1j, 3])
    products = pairs * turns.unsqueeze(-3), y[..., :3] * pairs.transpose(-1, 0), pairs * stored
    moved = pairs[..., 1:, -1].flatten(), torch.complex(x, y[0]).expand(2, -1, -1, -1)
    yield from map(torch.view_as_real, products + moved)


@case(X, torch.tensor(True))
def control(x, flag):
    with torch.no_grad():
        doubled = x * 2
    with torch.autocast("cpu", enabled=False):
        yield doubled + 1
    for condition in (flag, ~flag):
        yield torch.cond(condition, lambda y: y.sin() + doubled, lambda y: y.cos(), (x,))


@gradient_case(X * 2)
def activation_gradients(x):
    for name in "relu hardtanh leaky_relu sigmoid tanh silu softplus gelu".split():  # noqa: SIM905
        yield getattr(F, name)(x)
    yield from (F.gelu(x, approximate="tanh"), x.softmax(1), x.log_softmax(2), x[1, :, 1::2])
    yield from (x[:, 1:3], aten.native_dropout(x, 0.0, True)[0])


@gradient_case(IMAGE, randn(4), randn(9))
def norm_gradients(x, w, last):
    yield from (F.layer_norm(x, (9,), last, last), F.group_norm(x, 2, w, w))
    yield from (F.batch_norm(x, None, None, w, w, True), F.rms_norm(x, (9,), last))
    yield F.batch_norm(x, torch.zeros(4), torch.full((4,), 2.0), w, w)


@gradient_case(IMAGE, randn(6, 2, 3, 2), randn(6))
def window_gradients(x, w, b):
    yield from (
        F.conv2d(x, w, b, (3, 2), 1, (1, 2), 2),
        F.conv_transpose2d(x, w[:4], b[:4], 2, 1, 1, 2),
    )
    yield from (F.max_pool2d(x, 3, 2, 1), F.adaptive_avg_pool2d(x, (3, 4)))
    yield from (F.avg_pool2d(x, 3, 2, 1, True, counted) for counted in (True, False))


@gradient_case(X[0], Y[0], CLASSES)
def loss_gradients(x, y, classes):
    yield from (F.cross_entropy(x, classes), F.cross_entropy(x, classes, reduction="none"))
    yield from (F.mse_loss(x, y), F.embedding(classes.clamp(0, 3), x, padding_idx=1))


@gradient_case(randn(2, 4, 3, 8), randn(2, 4, 5, 8), randn(2, 4, 5, 8, seed=1))
def attention_gradients(q, k, v):
    attend = F.scaled_dot_product_attention
    yield from (attend(q, k, v, is_causal=True), attend(q, k, v, torch.arange(3)[:, None] != 1))
    yield attend(q, k[:, :2], v[:, :2], scale=0.5, enable_gqa=True)
