"""Stand-ins for Transformer Engine's export ops, with real numerics, and a block that uses them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FP8 = torch.float8_e4m3fn


def _op(name):
    def register(function):
        op = torch.library.custom_op(f"tex::{name}", function, mutates_args=())
        op.register_fake(function)
        return op

    return register


def _to_bytes(x):
    return x.clamp(-448, 448).to(FP8).view(torch.uint8)


@_op("gemm_inf")
def gemm_inf(weight: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


@_op("layernorm")
def layernorm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


@_op("fp8_quantize")
def fp8_quantize(x: Tensor, scale: float) -> Tensor:
    return _to_bytes(x.float() * scale)


@_op("fp8_dequantize")
def fp8_dequantize(q: Tensor, scale_inv: Tensor) -> Tensor:
    return q.view(FP8).float() * scale_inv


@_op("fp8_cs_quantize")
def fp8_cs_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scale_inv = x.float().abs().max().clamp(min=1e-12) / 448
    return _to_bytes(x.float() / scale_inv), scale_inv.reshape(1)


@_op("mxfp8_quantize")
def mxfp8_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """The scales are a matrix, padded to multiples of 128 and 4."""
    blocks = x.float().reshape(-1, x.shape[-1] // 32, 32)
    exponents = (blocks.abs().amax(-1) / 448).log2().ceil().clamp(min=-127)
    q = _to_bytes(blocks / exponents.exp2()[..., None]).reshape(x.shape)
    rows, columns = exponents.shape
    return q, F.pad(exponents + 127, (0, -columns % 4, 0, -rows % 128)).to(torch.uint8)


@_op("mxfp8_dequantize")
def mxfp8_dequantize(q: Tensor, scale_inv: Tensor) -> Tensor:
    blocks = q.view(FP8).float().reshape(-1, q.shape[-1] // 32, 32)
    exponents = scale_inv[: blocks.shape[0], : blocks.shape[1]].float() - 127
    return (blocks * exponents.exp2()[..., None]).reshape(q.shape)


RECIPES = {
    "fixed": (lambda x: (fp8_quantize(x, 48.0), torch.tensor([1 / 48])), fp8_dequantize),
    "current": (fp8_cs_quantize, fp8_dequantize),
    "mxfp8": (mxfp8_quantize, mxfp8_dequantize),
}


class Linear(nn.Linear):
    """With `stored`, the weight is kept as uint8, and otherwise quantized on each call."""

    def __init__(self, inputs, outputs, recipe, stored):
        super().__init__(inputs, outputs)
        (self.quantize, self.dequantize), self.stored = RECIPES[recipe], stored
        for name, value in zip(("q", "scale"), self.quantize(self.weight.detach()), strict=True):
            self.register_buffer(name, value)

    def forward(self, x):
        weight = (self.q, self.scale) if self.stored else self.quantize(self.weight)
        return gemm_inf(self.dequantize(*weight), self.dequantize(*self.quantize(x)), self.bias)


class Block(nn.Module):
    """LayerNorm, attention with a -10000 fill, RMSNorm and an MLP. Both gammas are zero-centred."""

    def __init__(self, recipe, stored=False, width=128, heads=4):
        super().__init__()
        torch.manual_seed(0)
        self.heads = heads
        self.gamma, self.beta, self.rms_gamma = (
            nn.Parameter(torch.randn(width) / 8) for _ in "abc"
        )
        self.qkv, self.out, self.up, self.down = (
            Linear(a * width, b * width, recipe, stored)
            for a, b in ((1, 3), (1, 1), (1, 2), (2, 1))
        )

    def forward(self, x):
        qkv = self.qkv(layernorm(x, self.gamma + 1, self.beta, 1e-5))
        q, k, v = (y.unflatten(-1, (self.heads, -1)).transpose(1, 2) for y in qkv.chunk(3, -1))
        blocked = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(blocked, -10000.0)
        x = x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        normal = x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt() * (self.rms_gamma + 1)
        return x + self.down(F.gelu(self.up(normal), approximate="tanh"))
