"""cuDNN's and the memory-efficient attention on the CPU, with the GPU's memory layouts."""

import math

import torch

aten = torch.ops.aten


def _probabilities(query, key, bias, is_causal, scale):
    scores = query.float() @ _for_each_query_head(key, query).mT * scale
    if is_causal:
        scores = scores.masked_fill(
            ~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf
        )
    scores = scores if bias is None else scores + bias
    return scores.softmax(-1), scores.logsumexp(-1, keepdim=True)


def _for_each_query_head(x, query):
    return x.float().repeat_interleave(query.shape[1] // x.shape[1], 1)


def forward(
    query, key, value, bias, keeps_logsumexp, dropout=0.0, is_causal=False, debug=False, scale=None
):
    assert not dropout and query.shape[-1] == value.shape[-1]
    weights, logsumexp = _probabilities(query, key, bias, is_causal, scale or key.shape[-1] ** -0.5)
    output = torch.empty_like(query).copy_(weights @ _for_each_query_head(value, query))
    seed, offset = torch.zeros([], dtype=torch.long), torch.zeros([], dtype=torch.long)
    return output, logsumexp, None, None, query.shape[2], key.shape[2], seed, offset, None


def backward(grad, query, key, value, output, logsumexp, seed, offset, bias, *rest, scale=None):
    scale, grad = scale or key.shape[-1] ** -0.5, grad.float()
    weights, _ = _probabilities(query, key, bias, rest[-1], scale)
    of_weights = grad @ _for_each_query_head(value, query).mT
    of_scores = scale * weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    gradients = (
        of_scores @ _for_each_query_head(key, query),
        of_scores.mT @ query.float(),
        weights.mT @ grad,
    )
    return tuple(
        torch.empty_like(x).copy_(gradient.unflatten(1, (x.shape[1], -1)).sum(2))
        for x, gradient in zip((query, key, value), gradients, strict=True)
    )


def efficient_forward(query, *rest, **options):
    output, logsumexp, *_, seed, offset, _ = forward(query, *rest, **options)
    padded = torch.nn.functional.pad(logsumexp[..., 0], (0, -query.shape[2] % 32))
    return _tokens_first(output), padded, seed, offset


def efficient_backward(grad, query, key, value, bias, *rest, scale=None):
    is_causal = len(rest) > 6 and rest[6]
    gradients = backward(grad, query, key, value, *rest[:4], bias, is_causal, scale=scale)
    return *map(_tokens_first, gradients), None


def _tokens_first(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


ON_THE_CPU = {
    aten._scaled_dot_product_efficient_attention: efficient_forward,
    aten._scaled_dot_product_efficient_attention_backward: efficient_backward,
    aten._scaled_dot_product_cudnn_attention: forward,
    aten._scaled_dot_product_cudnn_attention_backward: backward,
}
