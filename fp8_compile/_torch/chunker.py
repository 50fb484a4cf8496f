"""Inductor's chunker, which runs a head, its loss and their gradients a few tokens at a time.

It knows none of our operators, so where they go into those chunks it has to run before us.
"""

import torch
from torch import fx
from torch._inductor import config

_BODY = "chunking_subgraph_"


def chunk(graph: fx.Graph) -> None:
    """Chunk a joint graph in place, if Inductor's options ask for that and it can be done."""
    if not config.auto_chunker.enable:
        return
    from torch._inductor.fx_passes import auto_chunker, joint_graph, post_grad

    module = graph.owning_module
    assert module
    post_grad.remove_noop_ops(graph)  # as Inductor does first
    joint_graph.constant_fold_uniform_value(module)
    try:
        chunked = auto_chunker.chunk(module)
    except auto_chunker.CantChunk:
        chunked = module
    if chunked is not module:
        _overwrite(graph, chunked.graph)
    for node in graph.nodes:
        node.meta.pop("chunking", None)


def _overwrite(graph: fx.Graph, new: fx.Graph) -> None:
    output, inputs = graph.output_node(), [x.find_nodes(op="placeholder") for x in (new, graph)]
    old = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    with graph.inserting_before(output):
        output.args = (graph.graph_copy(new, dict(zip(*inputs, strict=True))),)
    for node in reversed(old):
        graph.erase_node(node)


def is_body(graph: fx.Graph) -> bool:
    return bool(graph.owning_module and graph.owning_module.meta.get("produced_by_chunker"))


def bodies(graph: fx.Graph) -> dict[fx.GraphModule, list[fx.Node]]:
    """The graph for each size of chunk, with its calls. Their operands start at argument 2."""
    found: dict[fx.GraphModule, list[fx.Node]] = {}
    for call in graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph):
        if (name := str(call.args[1])).startswith(_BODY):
            found.setdefault(getattr(graph.owning_module, name), []).append(call)
    return found
