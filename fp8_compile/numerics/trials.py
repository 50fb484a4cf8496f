"""What one GEMM would lose under each of several pairs of casts."""

import functools
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from fp8_compile._torch import blas
from fp8_compile.numerics import casting
from fp8_compile.numerics.layouts import Layout, hadamard_dim
from fp8_compile.numerics.products import Factored

Pair = tuple[Layout, Layout]
Operands = list[tuple[Tensor, Tensor]]  # of each expert's `a @ b.T`


def products(left: Tensor, right: Tensor, ends: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
    """The `a` and `b` of each `a @ b.T` in a plain, batched or grouped `left @ right`."""
    if ends is None:
        yield from zip(*(x if x.dim() == 3 else [x] for x in (left, right.mT)), strict=True)
        return
    stops = ends.tolist()
    for index, group in enumerate(map(slice, [0, *stops], stops)):
        if right.dim() == 3:
            yield left[group], right[index].t()
        elif left.dim() == 3:
            yield left[index], right.t()[group]
        else:
            yield left[:, group], right.t()[:, group]


def rounded(x: Tensor, layout: Layout, seeds: Tensor | None = None) -> Tensor:
    """The values that a GEMM sees of `x`, with rows that run along the contraction.

    After a Hadamard transform they have whole blocks, and suit only another such operand. Without
    `seeds`, stochastic rounding takes fixed ones, and so draws nothing from torch's generator.
    """
    _, depth = layout.shape(*x.shape)
    layout, rotated = layout.padded_to_blocks(), hadamard_dim(layout.amax_text)
    amaxes = [casting.amax(x, layout.amax_dim, None, None, rotated)] if layout.takes_amax else []
    seeds = x.new_zeros(2, dtype=torch.int32) if seeds is None else seeds
    data, *levels = next(casting.cast(x, amaxes, [layout], seeds=seeds))
    values, descales = Factored.of(data.view(layout.format.dtype), levels, layout, None)
    values = values if descales is None else values * descales
    return (values if layout.hadamard else values[:, :depth]).contiguous()


def sqnrs_db(operands: Operands, pairs: Collection[Pair], by_token: bool) -> dict[Pair, float]:
    """The SQNR of the products together, under each pair.

    With `by_token` it is the lower of that, and the same with each row of `a` scaled to unit
    length. A few huge tokens can otherwise drown the error in all the rest.
    """
    powers = []  # of each product and then of each pair's error in it, as they are and by token
    for a, b in operands:
        exact, errors = _errors(a, b, pairs)
        by_row = torch.stack([_row_powers(exact), *map(_row_powers, errors)])
        lengths = _row_powers(a)
        weights = torch.where(lengths > 0, 1 / lengths, 0) if by_token else 1
        powers.append(torch.stack([by_row.sum(1), (by_row * weights).sum(1)], 1))
    signal, noise = torch.stack(powers).sum(0).tensor_split([1])
    sqnrs = torch.where(noise == 0, torch.inf, 10 * torch.log10(signal / noise)).amin(1)
    return dict(zip(pairs, sqnrs.tolist(), strict=True))


def loss_noises(operands: Operands, pairs: Collection[Pair], gradient: Tensor) -> dict[Pair, float]:
    """For each pair, the summed squares of how far each row's error moves the loss."""
    noises = []
    for (a, b), rows in zip(operands, gradient.split([len(a) for a, _ in operands]), strict=True):
        moves = [(error * rows).sum(1) for error in _errors(a, b, pairs)[1]]
        noises.append(_row_powers(torch.stack(moves)))
    return dict(zip(pairs, torch.stack(noises).sum(0).tolist(), strict=True))


def _errors(a: Tensor, b: Tensor, pairs: Collection[Pair]) -> tuple[Tensor, Iterator[Tensor]]:
    """`a @ b.T`, and what each pair of casts adds to it."""
    operands = [x.float().contiguous() for x in (a, b)]
    cast = functools.cache(lambda side, layout: rounded(operands[side], layout))
    exact = blas.linear(*operands)
    return exact, (blas.linear(cast(0, x), cast(1, y)).sub_(exact) for x, y in pairs)


def _row_powers(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=1, dtype=torch.float64).square()
