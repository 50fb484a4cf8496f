"""A model's tensors in one piece, on the first rank, with stored weights still in FP8."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fp8_compile._torch import fsdp
from fp8_compile.numerics.stored import Stored
from fp8_compile.runtime import names
from fp8_compile.storage.renaming import regrouped
from fp8_compile.storage.weight import StoredWeight

_CPU = torch.device("cpu")


def whole_state(model: nn.Module) -> dict[str, Tensor | Stored | None]:
    """All ranks call it. For a tensor that is sharded by rows, all but the first get None."""
    state = model.state_dict(keep_vars=True)
    once = {id(x): x.detach() if isinstance(x, Tensor) else x for x in state.values()}
    wholes = {key: _whole(x) for key, x in once.items()}  # tied weights stay tied
    return {names.without_wrappers(key): wholes[id(x)] for key, x in state.items()}


def _whole(tensor: Any) -> Tensor | Stored | None:
    shard = fsdp.local(tensor)
    if isinstance(shard, StoredWeight) and shard.views:
        return Stored.of(shard.dequantize().contiguous(), shard.store.wanted)
    if not fsdp.is_distributed(tensor):
        return shard.held.copy(_CPU) if isinstance(shard, StoredWeight) else shard
    if not isinstance(shard, StoredWeight):
        full: Tensor = tensor.full_tensor()
        return None if dist.get_rank() else full.cpu()
    own = fsdp.own_slices(tensor)[0].start, shard.held.split().copy(_CPU)
    gathered: Any = None if dist.get_rank() else [None] * dist.get_world_size()
    dist.gather_object(own if shard.numel() else None, gathered)
    if gathered is None:
        return None
    parts = [part for _, part in sorted(dict(filter(None, gathered)).items())]  # less replicas
    data, descales = torch.cat([x.data for x in parts]), torch.cat([x.descales for x in parts])
    wanted = shard.store.wanted
    return Stored(data, descales, wanted) if data.dim() == 3 else regrouped(data, descales, wanted)
