"""With `convert_convolutions`, write each 1x1 convolution and its gradients as a linear's GEMMs.

convolution(x[N, C, H, W], w[K, C, 1, 1])   ->   mm(x as [N * H * W, C], w.T) as [N, K, H, W]
"""

import torch
from torch import Tensor, fx

from fp8_compile._torch.nodes import named, value
from fp8_compile.ir import gemms
from fp8_compile.ir.builder import Builder, Traces, replace
from fp8_compile.ir.gemms import aten
from fp8_compile.ir.plan import Plan


def run(graph: fx.Graph, plan: Plan) -> None:
    if not plan.convert_convolutions:
        return
    traces, rows = Traces(), dict[fx.Node, fx.Node]()  # so that each GEMM shares its input's cast
    for node in list(graph.nodes):
        kinds = aten.convolution.default, aten.convolution_backward.default
        if node.target not in kinds or not gemms.is_pointwise_convolution(node):
            continue
        given, builder = named(node), Builder(node, traces)
        if given.input not in rows:
            rows[given.input] = builder.inline(_as_rows, given.input)
        x, weight = rows[given.input], builder.inline(_as_matrix, given.weight)
        if node.target is aten.convolution.default:
            product = builder.inline(torch.nn.functional.linear, x, weight, given.bias)
            replace(node, _like(builder, product, given.input, value(node)))
            continue
        gradient = builder.inline(_as_rows, given.grad_output)
        of_input = builder.call(aten.mm.default, gradient, weight)
        of_weight = builder.call(aten.mm.default, builder.transpose(gradient), x)
        results = [
            _like(builder, of_input, given.input, value(node)[0]),
            builder.inline(_with_shape_of, of_weight, given.weight),
            builder.call(aten.sum.dim_IntList, gradient, [0]),
        ]
        replace(node, results)
    graph.eliminate_dead_code()  # the gradients that nothing wants


def _like(builder: Builder, rows: fx.Node, image: fx.Node, old: Tensor | None) -> fx.Node:
    """With the strides of the `old` result, for which later views were traced."""
    return builder.inline(_as_image, rows, image, old is None or old.stride(1) == 1)


def _as_rows(x: Tensor) -> Tensor:
    return x.movedim(1, -1).flatten(0, -2)


def _as_matrix(weight: Tensor) -> Tensor:
    return weight.flatten(1)


def _as_image(rows: Tensor, like: Tensor, is_channels_last: bool) -> Tensor:
    image = rows.view(like.shape[0], *like.shape[2:], rows.shape[1]).movedim(-1, 1)
    return image if is_channels_last else image.contiguous()


def _with_shape_of(x: Tensor, like: Tensor) -> Tensor:
    return x.view(like.shape)
