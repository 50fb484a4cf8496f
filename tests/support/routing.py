"""Small models whose layers get as many tokens as the routing gives them."""

import torch
from torch import nn

from tests.support.producers import rms


class Routed(nn.Module):
    """Gives `layers` the chosen tokens, so that their number is known only at run time."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x, chosen):
        [rows] = torch.where(chosen)
        taken = x.float()[rows].to(x.dtype)  # so that its gradient is added up in float32
        return torch.zeros_like(x).index_put((rows,), self.layers(taken))


class Normed(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain, self.linear = nn.Parameter(torch.randn(width)), nn.Linear(width, width)

    def forward(self, x):
        return self.linear(rms(x, self.gain))


class Stack(nn.Module):
    """`multiply(x, weight, *routing)`, for `count` square experts."""

    def __init__(self, multiply, width, count=2):
        super().__init__()
        self.weight, self.multiply = nn.Parameter(torch.randn(count, width, width)), multiply

    def forward(self, x, *routing):
        return self.multiply(x, self.weight, *routing)


def up_to_the_last_end(x, weight, ends):
    is_routed = torch.arange(len(x))[:, None] < ends[-1]  # torch leaves the other rows undefined
    return torch._grouped_mm(x.where(is_routed, 0), weight.mT, ends).where(is_routed, 0)


def routed_step(model, compiled, x, *routing):
    """The output, then the gradients of `x` and of each parameter."""
    x = x.detach().requires_grad_()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        output = compiled(x, *routing)
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)
    with torch.random.fork_rng():
        torch.manual_seed(1)  # for stochastic rounding
        return [output, *torch.autograd.grad(output, [x, *model.parameters()], grad)]
