"""Replace each selected GEMM with casts and an FP8 product.

    y = mm(x, w.T)   ->   x8, x_descales = cast(x, amax(x))
                          w8, w_descales = cast(w, amax(w))
                          y = matmul(x8, w8, x_descales, w_descales)

Every GEMM gets casts of its own here; `simplify` and `fuse` merge them. The old GEMM stays until
`simplify`, unused, for probes to read their exact operands from.

`linears.py` and `experts.py` say which layouts a GEMM needs and emit its product. This module
places the casts.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable

import torch
from torch import fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import named
from fp8_compile.analysis.values import Values
from fp8_compile.ir import ops
from fp8_compile.ir.builder import Builder, Traces
from fp8_compile.ir.gemms import CONVERT, argument, aten
from fp8_compile.ir.plan import Plan
from fp8_compile.ir.quantized import Quantized, Request, quantize
from fp8_compile.ir.sites import REPLACED, GemmNode, selected
from fp8_compile.ir.walks import between
from fp8_compile.numerics.amaxes import BOUND, AmaxSource
from fp8_compile.passes.quantize.delayed import Histories
from fp8_compile.passes.quantize.experts import ExpertsProduct, Stacks
from fp8_compile.passes.quantize.linears import LinearProduct

Use = tuple[GemmNode, Request]


def run(graph: fx.Graph, plan: Plan) -> None:
    values, traces = Values(), Traces()
    stacks = Stacks(values)
    products: list[LinearProduct | ExpertsProduct] = [
        ExpertsProduct(gemm, plan, traces, stacks)
        if gemm.decision.is_grouped
        else LinearProduct(gemm, plan, traces, values)
        for gemm in selected(graph)
    ]
    uses: dict[Hashable, list[Use]] = defaultdict(list)
    for product in products:
        for request in product.requests:
            # A group's scales depend on its ends, which need not exist yet at an earlier GEMM.
            uses[request.source, request.ends].append((product.gemm, request))

    histories, seeds = Histories(graph, plan), _draw_seeds(list(uses.values()))
    quantized = {
        (gemm, x): _quantize(gemm, x._replace(seeds=seeds.get(x.source)), same_value, histories)
        for same_value in uses.values()
        for gemm, x in same_value
    }
    for holder in graph.find_nodes(op="call_function", target=ops.stored_values):
        nodes.recompute(holder)  # saving it would keep the weight in high precision after all
    histories.write_back()

    # All are emitted before any is replaced, as one GEMM may be the source of another's operand.
    results = [
        each.multiply(*(quantized[each.gemm, r] for r in each.requests)) for each in products
    ]
    for gemm, (new, result) in zip((each.gemm for each in products), results, strict=True):
        gemm.node.replace_all_uses_with(result)
        gemm.node.meta[REPLACED] = gemm.site.index
        gemm.move_to(new)


def _draw_seeds(uses: list[list[Use]]) -> dict[fx.Node, fx.Node]:
    """Those of each gradient that is rounded stochastically, from one launch on each device.

    The backward pass draws them, so checkpointing, which repeats a forward pass, changes none.
    """
    by_device: dict[torch.device, dict[fx.Node, fx.Node]] = defaultdict(dict)
    for same_value in uses:
        for _, request in same_value:
            if request.layout and request.layout.stochastic:
                first_gemms = by_device[nodes.value(request.source).device]
                first_gemms.setdefault(request.source, same_value[0][0].node)
    seeds: dict[fx.Node, fx.Node] = {}
    for device, first_gemms in by_device.items():
        builder = Builder(min(first_gemms.values()), pins=True)
        drawn = builder.call(ops.draw_seeds, len(first_gemms), device)
        seeds |= {x: builder.call(aten.select.int, drawn, 0, i) for i, x in enumerate(first_gemms)}
    return seeds


def _quantize(
    gemm: GemmNode, request: Request, same_value: list[Use], histories: Histories
) -> Quantized | None:
    """Decide where in the graph one operand is quantised, and emit it there."""
    role, x, layout, _, held, _ = request
    if layout is None:
        return None
    is_stack = role == "weight" and layout.groups is not None  # too large to keep a second copy of
    recasts = is_stack or gemm.decision.recasts or held is not None
    is_late = recasts and role != "grad_output" and nodes.is_backward(gemm.node)
    if not is_late:  # a late cast must differ from the forward pass's, or that would be saved
        layout = layout.unviewed()
    if held and (held.why_not_as_stored(layout) if held.is_stored else not layout.can_be_gathered):
        held = None
    # All casts of a value go before its first GEMM, so that one read can serve them.
    anchor = gemm.node if held else same_value[0][0].node
    builder, before = Builder(anchor), anchor.prev
    if x.target is ops.bounded:
        x, source, earlier = argument(x), AmaxSource(BOUND, role), named(x).limit
    else:
        source, earlier = histories.earlier_amax(builder, gemm, request, same_value)
    late = Builder(gemm.node, pins=True) if is_late else None
    request = request._replace(source=x, layout=layout, held=held)
    result = quantize(builder, request, source, earlier, late)
    if is_late and role == "weight" and not held:
        _recompute_rearrangements(x)
    if source.delayed and result.amaxes:
        histories.observe(gemm, role, result.amaxes[0])
    if nodes.is_checkpointed(anchor):
        # Even where the policy saves the GEMM: it did not ask to save FP8 copies as well.
        for node in between(before, anchor):
            nodes.recompute(node)
        for node in itertools.filterfalse(nodes.is_pinned_backward, result.amaxes):
            nodes.save(node)  # four bytes for each scale, against reading the tensor again
    return result


def _recompute_rearrangements(weight: fx.Node) -> None:
    """Have the backward pass convert and transpose the weight again, so that no copy is saved."""
    while weight.target is CONVERT.default or getattr(weight.target, "is_view", False):
        nodes.recompute(weight)
        weight = argument(weight)
