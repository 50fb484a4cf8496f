"""FSDP2's record of a parameter, and DTensor's of a shard."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


def is_distributed(tensor: Any) -> bool:
    """Whether it is a DTensor. Importing that class takes a second, and some builds lack it."""
    return hasattr(tensor, "_local_tensor")


def local(tensor: Any) -> Any:
    return tensor._local_tensor if is_distributed(tensor) else tensor


def set_local(distributed: Any, shard: Tensor) -> None:
    distributed._local_tensor = shard


def with_local(like: Any, shard: Tensor) -> Tensor:
    """`shard` as this rank's part of a tensor that is distributed as `like` is, if it is."""
    if not is_distributed(like):
        return shard
    return type(like).from_local(
        shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def gather_rows(like: Any, rows: Tensor) -> Tensor:
    """Every rank's `rows`, which are dealt out as those of the distributed tensor `like` are.

    They are whole rows, whatever other dimensions `like` is sharded along.
    """
    from torch.distributed.tensor import Replicate

    whole = torch.empty((like.shape[0], *rows.shape[1:]), device="meta")
    place = like.device_mesh, [Replicate() if getattr(x, "dim", 0) else x for x in like.placements]
    dealt = type(like).from_local(rows, *place, shape=whole.shape, stride=whole.stride())
    return dealt.full_tensor()


@dataclass(frozen=True)
class RowShard:
    """This rank's place in a matrix whose rows are dealt out to a process group."""

    group: Any
    total_rows: int

    @property
    def padded_rows(self) -> int:
        return -(-self.total_rows // self.group.size())

    @property
    def first_row(self) -> int:
        return self.group.rank() * self.padded_rows


def row_shard(tensor: Any) -> RowShard | None:
    """This rank's rows along the outermost mesh dimension that splits any: FSDP2's, if in use."""
    if not is_distributed(tensor):
        return None
    mesh, rows = tensor.device_mesh, tensor.shape[0]
    splitting = [i for i, each in enumerate(tensor.placements) if getattr(each, "dim", None) == 0]
    for dim in splitting[1:]:  # tensor parallelism has taken its share first
        share = -(-rows // mesh.size(dim))
        rows = max(0, min(share, rows - share * mesh.get_local_rank(dim)))
    return RowShard(mesh.get_group(splitting[0]), rows) if splitting else None


def inner_splits(tensor: Any) -> list[int]:
    """The dimensions after the first along which it is sharded, once for each mesh dimension."""
    placements = tensor.placements if is_distributed(tensor) else ()
    return [each.dim for each in placements if getattr(each, "dim", 0)]


def group_along(tensor: Any, dim: int) -> Any:
    """That of the outermost mesh dimension that splits `dim`, if any: FSDP2's, if in use."""
    placements = tensor.placements if is_distributed(tensor) else ()
    splitting = (i for i, each in enumerate(placements) if getattr(each, "dim", None) == dim)
    return next((tensor.device_mesh.get_group(index) for index in splitting), None)


def own_slices(tensor: Any) -> tuple[slice, ...]:
    """This rank's part of each dimension."""
    if not is_distributed(tensor):
        return tuple(slice(0, size) for size in tensor.shape)
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    place = tensor.shape, tensor.device_mesh, tensor.placements
    sizes, starts = compute_local_shape_and_global_offset(*place)
    return tuple(slice(a, a + n) if n else slice(0, 0) for a, n in zip(starts, sizes, strict=True))


def first_share(tensor: Any, dim: int) -> int:
    """How much of that dimension the first rank has."""
    share: int = tensor.shape[dim]
    for index, each in enumerate(tensor.placements if is_distributed(tensor) else ()):
        if getattr(each, "dim", None) == dim:
            share = -(-share // tensor.device_mesh.size(index))
    return share


def is_managed(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


class Managed:
    """One parameter under FSDP2."""

    def __init__(self, group: Any, record: Any) -> None:
        self._group, self._record = group, record

    @property
    def slot(self) -> tuple[nn.Module, str]:
        return self._record._module_info.module, self._record._module_info.param_name

    @property
    def sharded(self) -> Tensor:
        return self._record.sharded_param

    @property
    def place(self) -> RowShard:
        return RowShard(self._group._all_gather_process_group, self._record._orig_size[0])

    @property
    def gathered_with(self) -> object:
        """The same for all the parameters of one all-gather."""
        return self._group

    @property
    def compute_dtype(self) -> torch.dtype:
        return self._record.param_dtype or self._record.orig_dtype

    @property
    def reshards(self) -> bool:
        return self._group._reshard_after_forward

    @property
    def shard_dim(self) -> int:
        return self._record.fsdp_placement.dim

    @property
    def moves_to_a_smaller_mesh(self) -> bool:
        """After the forward pass. FSDP2 then takes no gather hooks."""
        return self._group._use_post_forward_mesh

    @property
    def why_no_extension(self) -> str | None:
        """What keeps FSDP2 from gathering tensors of other shapes than the shard's."""
        if self.shard_dim != 0:
            return "it is not sharded by rows"
        return "it is resharded to a smaller mesh" if self.moves_to_a_smaller_mesh else None

    @property
    def is_plain(self) -> bool:
        """False for a tensor subclass, which may have gather hooks of its own."""
        return type(local(self.sharded)) in (Tensor, nn.Parameter)

    @property
    def is_offloaded(self) -> bool:
        return self._record.offload_to_cpu

    @property
    def is_gathered(self) -> bool:
        return getattr(self._group.mesh_info, "shard_mesh_size", 1) > 1

    @property
    def has_unreduced_gradient(self) -> bool:
        gradient = getattr(getattr(self._record, "_unsharded_param", None), "grad", None)
        return gradient is not None or self._record.unsharded_accumulated_grad is not None

    def reshard(self) -> None:
        self._group.wait_for_unshard()
        self._group._to_sharded()

    def forget_unsharded(self) -> None:
        """Have the next gather make the unsharded parameter anew, from the shard as it is now."""
        vars(self._record).pop("_unsharded_param", None)
        self.forget_buffers()
        self._record._init_extensions()

    def forget_buffers(self) -> None:
        self._record.all_gather_outputs = []

    def adopt_shard(self) -> None:
        self._record._sharded_param_data = None  # or its memory is compared with the new shard's
        self._record.reset_sharded_param()
        self.forget_unsharded()

    def attach(self, before: Callable[..., Any], after: Callable[..., Any]) -> None:
        """`before` must take the mesh alone: FSDP2 then puts no limit on what it sends."""
        shard = local(self.sharded)
        shard.fsdp_pre_all_gather, shard.fsdp_post_all_gather = before, after


def _states(model: nn.Module) -> list[Any]:
    modules: Any = model.modules()
    return list({m._get_fsdp_state(): None for m in modules if hasattr(m, "_get_fsdp_state")})


def before_first_forward(listener: Callable[[nn.Module], None]) -> None:
    """Show `listener` each root of FSDP2 once, ahead of its gathers. It replaces any other."""
    if not torch.distributed.is_available():
        return
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    theirs = inspect.unwrap(FSDPState._root_pre_forward, stop=lambda f: f.__module__ != __name__)

    def root_pre_forward(state: Any, module: nn.Module, *arguments: Any) -> Any:
        state._lazy_init()
        if state._is_root and not hasattr(state, "fp8_has_run"):
            state.fp8_has_run = True
            listener(module)
        return theirs(state, module, *arguments)

    vars(root_pre_forward)["__wrapped__"] = theirs
    FSDPState._root_pre_forward = root_pre_forward  # type: ignore[method-assign, assignment]


def initialize(model: nn.Module) -> None:
    """What the root's first forward pass would do next. It may replace the local shards."""
    for state in _states(model):
        state._lazy_init()


@contextlib.contextmanager
def ahead_of_the_gathers(model: nn.Module) -> Iterator[None]:
    """Order the block's work after the optimizer's, and before the coming pass and its gathers.

    FSDP2's gathers wait for the current stream, or else for the event of `set_post_optim_event`.
    """
    roots = [state for state in _states(model) if state._is_root]
    events = [root._state_ctx.post_optim_event for root in roots]
    if not any(events):
        yield
        return
    streams = roots[0]._device_handle
    own, *others = (root._comm_ctx.all_gather_copy_in_stream for root in roots)
    for event in events:
        own.wait_event(event or streams.current_stream().record_event())
    with streams.stream(own):
        yield
    for stream in (*others, streams.current_stream()):
        stream.wait_stream(own)


def managed_parameters(model: nn.Module) -> Iterator[Managed]:
    for state in _states(model):
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for group in filter(None, groups):
            yield from (Managed(group, record) for record in group.fsdp_params)
