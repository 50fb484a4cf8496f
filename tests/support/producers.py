"""A linear layer amid norms, slices and concatenations."""

import torch
import torch.nn.functional as F
from torch import nn


class Around(nn.Module):
    """`function(linear, x, y, gains)`. In float32, hardly any FP8 rounding can differ."""

    def __init__(self, function, width):
        super().__init__()
        self.function, self.layer = function, nn.Linear(width, width, bias=False)
        self.gains = nn.ParameterList(torch.randn(width) for _ in range(4))

    def forward(self, x, y, linear=None):
        return self.function(linear or self.layer, x, y, self.gains)


def rms(x, gain):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * gain


def rms_norms(linear, x, y, gains):
    stream = x + y
    return rms(stream + linear(rms(stream, gains[0])), gains[1])


def layer_norms(linear, x, y, gains):
    stream, width = x + y + 3, x.shape[-1:]
    stream = stream + linear(F.layer_norm(stream, width, gains[0], gains[1]))
    return F.layer_norm(stream, width, gains[2], gains[3])


def modulated_norm(linear, x, y, gains):
    """As in a diffusion transformer: a scale, a shift and a gate for each sample."""
    scale, shift, gate = y[:, :1], y[:, 1:2], y[:, 2:3]
    stream = x + gate * linear(F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)
    return F.layer_norm(stream, x.shape[-1:])


def unbiased_deviation(linear, x, y, gains):
    return linear((x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True)) * y


def norm_of_each_head(linear, x, y, gains):
    heads = linear(rms(x.unflatten(-1, (2, -1)), 2).flatten(-2)).unflatten(-1, (2, -1))
    return rms(heads, 1).flatten(-2) * y


def rotary_keys(linear, x, y, gains):
    """Rotary embeddings, and each key repeated for its group of queries."""
    heads = linear(x).unflatten(-1, (2, -1)).transpose(1, 2)
    half = heads.shape[-1] // 2
    swapped = torch.cat([-heads[..., half:], heads[..., :half]], -1)
    cos, sin = (each[:1, None] for each in y.detach().chunk(2, -1))
    keys = heads * cos + swapped * sin
    return keys[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)


def halves(linear, x, y, gains):
    half = x.shape[-1] // 2
    gate, up = linear(torch.cat([x[..., half:] * 2, -y[..., :half]], -1)).chunk(2, -1)
    return F.silu(gate) * up


def two_streams(linear, x, y, gains):
    both = linear(torch.cat([x[:, 3:], y.relu(), x[:, :1]], 1))
    return torch.cat([both[:, :5] * 2, both[:, -4:]], 1)


def residual_is_returned(linear, x, y, gains):
    stream = x * gains[0] + y
    return torch.stack([linear(stream), stream.cumsum(1)])


def cross_entropy(linear, x, y, gains):
    logits = linear(x).flatten(0, 1).float()
    return F.cross_entropy(logits, torch.arange(len(logits), device=x.device) % logits.shape[1])
