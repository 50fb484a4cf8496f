"""Give each matched GEMM its recipe, or the reason why it stays in high precision."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import known, value
from fp8_compile.analysis.gathers import find_gather
from fp8_compile.ir import gemms, ops
from fp8_compile.ir.gemms import argument, aten, family
from fp8_compile.ir.plan import (
    CONVERTIBLE,
    EXACT_LOGITS,
    HEAD,
    MOST_EXPERTS,
    MOST_LABELS,
    NOT_LISTED,
    ROUTER,
    Choice,
    Plan,
    choose,
)
from fp8_compile.ir.sites import Decision, GemmNode, attach, by_index
from fp8_compile.numerics.formats import dtype_name

_REARRANGING = (*gemms.RESHAPES, gemms.CONVERT, aten.permute, aten.slice, aten.select, aten.expand)
_ARITHMETIC = (aten.add, aten.sub, aten.mul, aten.div, aten.tanh)
_ON_LOGITS = (*_ARITHMETIC, aten.amax, aten.exp, aten.sum, aten.log, aten.sigmoid)
_COPIED_FOR_EACH_TOKEN = (
    "each token has its own copy of an expert, which costs more to cast than to multiply"
)
# A softmax over this many classes is a vocabulary even if its embedding is in another graph.
_SURELY_A_VOCABULARY = 4096


def run(graph: fx.Graph, plan: Plan) -> None:
    choices, tables = dict(plan.weights), _embedding_tables(graph)
    layers: dict[int, Decision] = {}  # what holds for all three GEMMs, by the index of the first
    for gemm in by_index(graph):
        site = gemm.site
        if gemm.decision.reason:
            continue
        if site.output is None:
            decision = layers[site.index] = _decide_layer(gemm, choices, tables, plan)
        else:
            layer = layers[site.output]
            inherited = None if layer.reason == EXACT_LOGITS else layer.reason
            reason = inherited or _why_not_possible(gemm, layer.is_grouped)
            recasts = layer.recasts and site.gemm == "grad_input"
            decision = replace(layer, reason=reason, recasts=recasts)
        reason = decision.reason or _why_not_by_recipe(site.gemm, decision)
        must_gain = decision.must_gain and not (
            _takes_gathered_bytes(gemm, plan) or _is_served_from_stored_bytes(gemm)
        )
        attach(gemm.node, site, replace(decision, reason=reason, must_gain=must_gain))


def _takes_gathered_bytes(gemm: GemmNode, plan: Plan) -> bool:
    """Whether converting it changes a collective, which ranks with other token counts share."""
    for factor in gemms.factors(gemm.node):
        if _base(factor).target is ops.gathered_values:
            return True
        if plan.all_gather and find_gather(factor):
            return True
    return False


def _is_served_from_stored_bytes(gemm: GemmNode) -> bool:
    """If so it is always converted, or a request's result would depend on its batch's size."""
    return gemm.site.gemm == "output" and _base(gemm.factor("weight")).target is ops.stored_values


def _decide_layer(
    gemm: GemmNode, choices: dict[int, tuple[Choice, ...]], tables: dict[fx.Node, int], plan: Plan
) -> Decision:
    site, is_grouped = gemm.site, _is_grouped(gemm)
    chosen = {i: choices[i][choose(choices[i], site.caller)] for i in site.weights}
    # Of the parameters that make up a weight, `only` need list one; any can be skipped.
    weights = [i for i in site.weights if chosen[i].reason != NOT_LISTED] or site.weights
    main = chosen[weights[0]]
    reason = (
        _why_not_possible(gemm, is_grouped)
        or next(filter(None, (chosen[i].reason for i in weights)), None)
        or (None if plan.convert_head is True else _why_sensitive(gemm, main, tables))
    )
    if reason == HEAD and plan.convert_head == "gradients":
        reason = EXACT_LOGITS
    has_history = (
        _has_own_histories(gemm, weights[0], plan) if is_grouped else not site.is_from_a_stack
    )
    recipe = main.recipe if has_history else replace(main.recipe, delayed=None)
    return Decision(reason, recipe, weights[0], is_grouped, main.recast, main.must_gain)


def _has_own_histories(gemm: GemmNode, weight: int, plan: Plan) -> bool:
    """Whether its groups are the parameter's experts, and no linear keeps a history there too."""
    sharing = (x for x in by_index(gemm.node.graph) if weight in x.site.weights)
    as_linear = (x for x in sharing if x.site.output is None and not x.site.is_from_a_stack)
    is_whole = known(gemms.group_count(gemm.node) == dict(plan.stacks).get(weight, 0))
    return is_whole and all(map(_is_grouped, as_linear))


def _is_grouped(gemm: GemmNode) -> bool:
    node, weight = gemm.node, value(gemm.factor("weight"))
    if weight.dim() == 2 or family(node) in gemms.GROUPED:
        return bool(weight.dim() == 3)
    return not (known(weight.shape[0] == 1) or known(weight.stride(0) == 0))


def _why_not_by_recipe(gemm: str, decision: Decision) -> str | None:
    assert decision.recipe
    casts = decision.recipe.casts(gemm)
    if not any(casts.values()):
        return f"the recipe keeps {gemm} in high precision"
    for role, cast in casts.items() if decision.is_grouped else ():
        if cast is None:
            return "experts need both operands in FP8"
        if (cast.scheme.across or 1) * cast.scheme.pooled_rows > 1 and role != "weight":
            return f"{cast.granularity} scales on the {role} would span experts"
    return None


def _why_not_possible(gemm: GemmNode, is_grouped: bool) -> str | None:
    node, site = gemm.node, gemm.site
    factors = dict(zip(site.roles, gemms.factors(node), strict=True))
    dtype = value(gemms.factors(node)[0]).dtype
    if dtype not in CONVERTIBLE:
        return f"{dtype_name(dtype)} operands; only float32, bfloat16 and float16 are converted"
    if family(node) in gemms.WITHOUT_FP8_FORM:
        return f"{family(node).__name__} is not converted"
    if is_grouped:
        if site.output is None and _is_a_copy_for_each_token(factors):
            return _COPIED_FOR_EACH_TOKEN
        count = gemms.group_count(node)
        if not isinstance(count, int) or not 0 < count <= MOST_EXPERTS:
            return f"a stack of {count} weight matrices; a fixed 1 to {MOST_EXPERTS} are converted"
        return "an empty operand" if 0 in site.shape else None
    if family(node) in gemms.GROUPED:
        return "its groups cut up one weight matrix"
    if value(node).dim() == 2 or known(value(node).shape[0] == 1):
        return None
    if "weight" not in factors:
        return None if _is_only_summed(node) else "each sample's weight gradient is used on its own"
    return "an empty batch" if known(value(node).shape[0] == 0) else None


def _is_a_copy_for_each_token(factors: dict[str, fx.Node]) -> bool:
    """Whether this is `bmm(x[:, None], w[expert_ids])`, as transformers decodes experts."""
    x, weight = value(factors["input"]), factors["weight"]
    while family(weight) in _REARRANGING:
        weight = argument(weight)
    is_one_row = x.dim() == 3 and any(known(size == 1) for size in x.shape[1:])
    return is_one_row and gemms.picks_experts(weight)


def _is_only_summed(batch: fx.Node) -> bool:
    """Whether nothing but the sum over the first dimension is taken."""
    for user in batch.users:
        if family(user) is aten.sum:
            dims: Any = user.args[1] if len(user.args) > 1 else ()
            if dims and 0 not in [dim % value(batch).dim() for dim in dims]:
                return False
            continue
        order: Any = user.args[1] if family(user) is aten.permute else [0]
        keeps_batch = (
            family(user) in (*gemms.RESHAPES, gemms.CONVERT, aten.permute) and not order[0]
        )
        if not (keeps_batch and known(value(user).shape[0] == value(batch).shape[0])):
            return False
        if not _is_only_summed(user):
            return False
    return True


def _embedding_tables(graph: fx.Graph) -> dict[fx.Node, int]:
    """The tables that are looked up by the model's inputs, and their sizes. Positions are not."""
    return {
        _base(argument(node)): nodes.size_hint(value(argument(node)).shape[0])
        for node in graph.find_nodes(op="call_function", target=aten.embedding.default)
        if family(_base(argument(node, 1), also=_ARITHMETIC)) is not gemms.prims.iota
    }


def _base(node: fx.Node, also: tuple[object, ...] = ()) -> fx.Node:
    while family(node) in (*_REARRANGING, *also) and isinstance(node.args[0], fx.Node):
        node = argument(node)
    return node


def _why_sensitive(gemm: GemmNode, choice: Choice, tables: dict[fx.Node, int]) -> str | None:
    """The reason to spare a layer, if it is the vocabulary head or an expert router."""
    node, side = gemm.node, gemm.site.roles.index("weight")
    if choice.is_named_head or _base(gemms.factors(node)[side]) in tables:
        return HEAD
    features = nodes.size_hint(value(node).shape[side - 2])
    consumers = _consumers(node)
    if aten.topk in consumers and features <= MOST_EXPERTS:
        return ROUTER
    vocabulary = max([choice.vocabulary or 0, *tables.values()])
    is_vocabulary = features == vocabulary > MOST_LABELS or (
        features >= _SURELY_A_VOCABULARY and aten.gather in consumers
    )
    joins_residual = aten.add in consumers
    return HEAD if is_vocabulary and not joins_residual and not _feeds_a_gemm(node) else None


def _forward_users(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if not nodes.is_backward(user)]


def _consumers(gemm: fx.Node) -> set[object]:
    """The operators that take the result, seen through bias, scaling, capping and softmax."""
    derived, consumers = {gemm}, set()
    for node in _descendants(gemm, lambda node: node in derived):
        others = [each for each in node.all_input_nodes if each not in derived]
        # Mixing with another activation, as a residual connection does, ends the logits.
        mixes = any(_is_activation_sized(each) for each in others)
        if family(node) in _REARRANGING or (family(node) in _ON_LOGITS and not mixes):
            derived.add(node)
        else:
            consumers.add(family(node))
    return consumers


def _is_activation_sized(node: fx.Node) -> bool:
    tensor = value(node)
    return isinstance(tensor, torch.Tensor) and tensor.dim() > 1 and _base(node).op != "placeholder"


def _feeds_a_gemm(gemm: fx.Node) -> bool:
    return any(gemms.is_gemm(node) for node in _descendants(gemm, lambda node: True))


def _descendants(start: fx.Node, follow: Callable[[fx.Node], bool]) -> Iterator[fx.Node]:
    """Forward nodes after `start`, in order, going on from those that `follow` accepts."""
    waiting = set(_forward_users(start))
    node = start
    while waiting:
        node = node.next
        if node in waiting:
            waiting.remove(node)
            yield node
            if follow(node):
                waiting.update(_forward_users(node))
