"""The attention operator that a GPU would pick. Tracing on the CPU picks the CPU's."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, fx

aten = torch.ops.aten
_ON_ANY_DEVICE = F.scaled_dot_product_attention


def _on_gpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if torch.is_autocast_enabled("cpu"):
        query, key, value = (x.to(torch.get_autocast_dtype("cpu")) for x in (query, key, value))
    if query.dim() == 4 and query.shape[-1] % 8 == 0 and query.dtype != torch.float64:
        if attn_mask is None and query.dtype != torch.float32 and query.shape[-1] <= 256:
            flash = aten._scaled_dot_product_flash_attention
            return flash(query, key, value, dropout_p, is_causal, scale=scale)[0]
        if query.shape[1] == key.shape[1]:
            bias = None if attn_mask is None else _as_bias(attn_mask, query, key)
            needs_gradient = any(x.requires_grad for x in (query, key, value))
            efficient = aten._scaled_dot_product_efficient_attention
            return efficient(
                query, key, value, bias, needs_gradient, dropout_p, is_causal, scale=scale
            )[0]
    if attn_mask is not None:
        attn_mask = _as_bias(attn_mask, query, key)
    return aten._scaled_dot_product_attention_math(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]


def _as_bias(mask: Tensor, query: Tensor, key: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf)
    return mask.to(query.dtype).expand(*query.shape[:-1], key.shape[-2])


@contextlib.contextmanager
def gpu_attention(module: fx.GraphModule) -> Iterator[None]:
    """Rewrites the graph's own calls, and redirects those inside nn.MultiheadAttention."""
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            for node in each.graph.nodes:
                if node.target is _ON_ANY_DEVICE:
                    node.target = _on_gpu
            each.recompile()
    with mock.patch.object(F, "scaled_dot_product_attention", _on_gpu):
        yield
