"""torch.distributed's functional collectives, as they appear in graphs."""

import operator
from typing import Any

import torch
from torch import fx
from torch.nn.functional import ScalingType, SwizzleType

from fp8_compile._torch.nodes import named, parameter_names

MOVING = (
    "all_gather_into_tensor", "all_gather_into_tensor_coalesced",
    "broadcast", "all_to_all_single", "shard_dim_alltoall",
)  # fmt: skip
REDUCING = (
    "all_reduce", "all_reduce_coalesced",
    "reduce_scatter_tensor", "reduce_scatter_tensor_coalesced",
)  # fmt: skip
WAITS = ("wait_tensor", "wait_tensors")


def name(node: Any) -> str | None:
    """The name of the collective or wait that `node` is, if it is one."""
    if getattr(getattr(node, "target", None), "namespace", "") in ("_c10d_functional", "_dtensor"):
        return node.target.overloadpacket.__name__
    return None


def op(name: str) -> Any:
    return getattr(torch.ops._c10d_functional, name).default


def awaited(node: fx.Node) -> tuple[fx.Node, int] | None:
    """The collective whose finished result `node` is, and which of its results."""
    started: Any
    first: Any = node.args[0] if node.args else None
    if name(node) == "wait_tensor":
        started = first
    elif node.target is operator.getitem and name(first) == "wait_tensors":
        started = first.args[0][node.args[1]]
    else:
        return None
    collective, index = started.args if started.target is operator.getitem else (started, 0)
    return (collective, index) if name(collective) not in (None, *WAITS) else None


def inputs(collective: fx.Node) -> list[fx.Node]:
    given: Any = collective.args[0]
    return [given] if isinstance(given, fx.Node) else list(given)


def results(collective: fx.Node) -> dict[int, list[fx.Node]]:
    """The nodes that stand for each finished result."""
    found: dict[int, list[fx.Node]] = {}
    for node in _plumbing(collective):
        if (source := awaited(node)) and source[0] is collective:
            found.setdefault(source[1], []).append(node)
    return found


def _plumbing(collective: fx.Node) -> list[fx.Node]:
    """The nodes between a collective and the users of its results, each after its inputs."""
    found: list[fx.Node] = []
    level = [collective]
    while level := list(
        {
            user: None
            for node in level
            if not awaited(node)
            for user in node.users
            if user.target is operator.getitem or name(user) in WAITS
        }
    ):
        found += level
    return found


def erase(collective: fx.Node) -> None:
    """Dead-code elimination would keep it, as a wait counts as a side effect."""
    for node in reversed([collective, *_plumbing(collective)]):
        node.graph.erase_node(node)


def rank_in(group: str) -> int:
    from torch.distributed.distributed_c10d import _resolve_process_group

    return _resolve_process_group(group).rank()  # type: ignore[arg-type]


def has_symmetric_memory(collective: fx.Node) -> bool:
    """Whether its group has it, as the operators of async tensor parallelism need."""
    from torch.distributed._symmetric_memory import is_symm_mem_enabled_for_group

    group = named(collective).group_name
    return isinstance(group, str) and is_symm_mem_enabled_for_group(group)  # type: ignore[arg-type]


def fused(name: str, has_row_scales: bool, **arguments: Any) -> list[Any]:
    """An operator of async tensor parallelism, and then its arguments in this torch's order.

    From torch 2.16 they are told the kind of scales, and take no scale for the result.
    """
    target = getattr(torch.ops.symm_mem, f"fused_{name}").default
    scaling = ScalingType.RowWise if has_row_scales else ScalingType.TensorWise
    for side in "ab":
        arguments[f"scaling_type_{side}"] = scaling.value
        arguments[f"swizzle_type_{side}"] = SwizzleType.NO_SWIZZLE.value
    return [target, *(arguments[parameter] for parameter in parameter_names(target))]
