"""A small transformer, its batches, and training it with single-process torch."""

import torch
from torch import nn

VOCABULARY, LENGTH, ROWS = 37, 6, 8


class Layer(nn.Module):
    def __init__(self, width, heads, hidden):
        super().__init__()
        self.heads, self.before, self.between = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        # A key bias has no gradient but rounding noise, which Adam would magnify.
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def forward(self, x):
        q, k, v = self.qkv(self.before(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.between(x))


class Transformer(nn.Module):
    """Its output layer is tied to its embedding."""

    def __init__(self, width=16, heads=2, hidden=32, layers=1):
        super().__init__()
        torch.manual_seed(0)
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.randn(LENGTH, width) / 4)
        self.layers = nn.Sequential(*(Layer(width, heads, hidden) for _ in range(layers)))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=width**-0.5)

    def forward(self, ids):
        return self.head(self.layers(self.tokens(ids) + self.positions))


def token_loss(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def batches(count, rows=ROWS):
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(VOCABULARY, (count, rows, LENGTH), generator=generator)
    return [(x, (x * 3 + 1) % VOCABULARY) for x in ids]


def train_in_torch(module, loss, optimizer, data, max_grad_norm=None):
    """Each step's loss, on the whole batch."""
    losses = []
    for x, target in data:
        optimizer.zero_grad()
        (value := loss(module(x), target)).backward()
        if max_grad_norm is not None:
            nn.utils.clip_grad_norm_(module.parameters(), max_grad_norm)
        optimizer.step()
        losses.append(value.item())
    return losses
