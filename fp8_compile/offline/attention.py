"""Tracing the attention operator that a GPU would run. Tracing on the CPU picks the CPU's."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fp8_compile.offline import attention_rules as rules

aten = torch.ops.aten
_ON_ANY_DEVICE = F.scaled_dot_product_attention


def _sdpa_on(arch: str) -> Callable[..., Any]:
    def scaled_dot_product_attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        tensors = [query, key, value]
        if torch.is_autocast_enabled("cpu"):
            tensors = [x.to(torch.get_autocast_dtype("cpu")) for x in tensors]
        is_lifted = rules.lifts_three_dimensions() and all(x.dim() == 3 for x in tensors)
        query, key, value = (x[None] for x in tensors) if is_lifted else tensors
        call = rules.Attention(query, key, value, attn_mask, dropout_p, is_causal, arch)
        result = _attend(call, scale, enable_gqa)
        return result[0] if is_lifted else result

    return scaled_dot_product_attention


def _attend(call: rules.Attention, scale: float | None, enable_gqa: bool) -> Any:
    kernel, (width, _) = rules.kernel_for(call), call.widths
    tensors, options = [call.query, call.key, call.value], (call.dropout, call.is_causal)
    bias = None if call.mask is None else _as_bias(call.mask, call.query.dtype)
    if kernel == rules.CUDNN:
        cudnn = aten._scaled_dot_product_cudnn_attention
        return cudnn(*tensors, bias, call.trains, *options, scale=scale)[0]
    if kernel == rules.FLASH:
        flash = aten._scaled_dot_product_flash_attention
        padded = map(_with_aligned_rows, tensors)
        result = flash(*padded, *options, scale=width**-0.5 if scale is None else scale)[0]
        return result[..., :width] if width % 8 else result
    if kernel == rules.EFFICIENT:
        if bias is not None:
            keys = call.key.shape[-2]
            bias = _with_aligned_rows(bias)[..., : bias.shape[-1]]
            bias = bias.expand(*call.query.shape[:-1], keys)
        efficient = aten._scaled_dot_product_efficient_attention
        return efficient(*tensors, bias, call.trains, *options, scale=scale)[0]
    math_attention = aten._scaled_dot_product_attention_math
    return math_attention(*tensors, bias, *options, scale=scale, enable_gqa=enable_gqa)[0]


def _as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return (torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask).to(dtype)


def _with_aligned_rows(x: Tensor) -> Tensor:
    return F.pad(x, (0, -x.shape[-1] % 8)) if x.shape[-1] % 8 else x


@contextlib.contextmanager
def gpu_attention(module: fx.GraphModule, arch: str) -> Iterator[None]:
    """Rewrites the graph's own calls, and redirects those inside nn.MultiheadAttention."""
    on_gpu = _sdpa_on(arch)
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            for node in each.graph.nodes:
                if node.target is _ON_ANY_DEVICE:
                    node.target = on_gpu
                elif node.target is torch.ops.higher_order.flex_attention:
                    _keep_logsumexp(node)
            each.recompile()
    with mock.patch.object(F, "scaled_dot_product_attention", on_gpu):
        yield


def _keep_logsumexp(flex: fx.Node) -> None:
    """FlexAttention's backward pass needs it, and on a CPU, which has none, it is switched off."""
    position = 6
    options: Any = flex.args[position]
    is_wanted = options["OUTPUT_LOGSUMEXP"] or torch.is_grad_enabled()
    flex.update_arg(position, {**options, "OUTPUT_LOGSUMEXP": is_wanted})
