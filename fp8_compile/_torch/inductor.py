"""Running Inductor with our passes in it."""

import contextlib
import functools
import sys
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch._functorch.config
from torch import fx
from torch._inductor import config, list_mode_options
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx.passes.graph_transform_observer import GraphTransformObserver

from fp8_compile._torch import fp_fusion

aten = torch.ops.aten
GraphPass = Callable[[fx.Graph], None]
HOOKS = ("joint_custom_pre_pass", "post_grad_custom_pre_pass")

ASYNC_TP = "_micro_pipeline_tp"
# Our passes and kernels need these, whatever mode="lite" or the user has set.
_NEEDED = {
    "use_joint_graph_passes": True,
    "use_post_grad_passes": True,
    "selective_decompose": False,
    "fallback_by_default": False,
}


def setting(settings: dict[str, Any], name: str) -> Any:
    return settings.get(name, getattr(config, name))


def writes_python(settings: dict[str, Any]) -> bool:
    """Whether the output code launches its kernels from Python source."""
    return not (setting(settings, "cpp_wrapper") or setting(settings, "fx_wrapper"))


def modes() -> dict[str, dict[str, Any]]:
    return list_mode_options()


@functools.cache
def setting_types() -> dict[str, type]:
    """Inductor's options, each with the class of its values, or `object` if that is no class."""
    types = {name: config.get_type(name) for name in config.get_config_copy()}  # type: ignore[attr-defined]
    return {
        name: kind if isinstance(kind, type) and kind is not Any and not typing.get_origin(kind)
        else object
        for name, kind in types.items()
    }  # fmt: skip


def cache_directory() -> Path:
    from torch._inductor.runtime.runtime_utils import cache_dir

    return Path(cache_dir())


def without_autograd_cache() -> contextlib.AbstractContextManager[None]:
    return torch._functorch.config.patch(
        enable_autograd_cache=False, enable_remote_autograd_cache=False
    )


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


def observed(graph: fx.Graph, name: str) -> contextlib.AbstractContextManager[Any]:
    """Shows a pass to Inductor's graph dumps and provenance tracking, as its own passes are."""
    module = graph.owning_module
    return GraphTransformObserver(module, name) if module else contextlib.nullcontext()


class _Chained(CustomGraphPass):
    """The user's own passes for a hook, then ours."""

    def __init__(self, theirs: Any, ours: GraphPass, key: str | None) -> None:
        listed = theirs if isinstance(theirs, list | tuple) else [theirs]
        self.theirs = [each for each in listed if each is not None]
        self.ours, self.key = ours, key

    def __call__(self, graph: fx.Graph) -> None:
        for run in (*self.theirs, self.ours):
            run(graph)

    def uuid(self) -> Any:
        keys = (self.key, *(getattr(each, "uuid", lambda: None)() for each in self.theirs))
        return None if any(key is None for key in keys) else keys


def _matrix_vector(matrix: torch.Tensor, vector: torch.Tensor) -> torch.Tensor:
    return (matrix @ vector[:, None])[:, 0]


def _decompositions() -> dict[Any, Callable[..., Any]]:
    """Inductor's table, but for the entries that turn small GEMMs into sums before we see them."""
    from torch._inductor.decomposition import select_decomp_table

    gemms = (aten.mm, aten.addmm, aten.bmm)
    table = select_decomp_table()
    kept = {op: fn for op, fn in table.items() if getattr(op, "overloadpacket", op) not in gemms}
    return kept | {aten.mv.default: _matrix_vector}


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    settings: dict[str, Any],
    joint_pass: GraphPass,
    partitioned_pass: GraphPass,
    cache_key: str | None,
    inner_compile: Callable[..., Any] | None,
) -> Callable[..., Any]:
    """Compile `module`, consuming it. A `cache_key` of None keeps it out of Inductor's caches."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    def generate_code(*args: Any, get_decomp_fn: Any = None, **kwargs: Any) -> Any:
        # Our table has done its work by now, and as an argument it would defeat the cache.
        with fp_fusion.without_default_warning():
            return (inner_compile or compile_fx_inner)(*args, **kwargs)

    patches = settings | _NEEDED
    for hook, ours in zip(HOOKS, (joint_pass, partitioned_pass), strict=True):
        patches[hook] = _Chained(setting(settings, hook), ours, cache_key)
    compiled: Any = compile_fx(
        module,
        inputs,
        inner_compile=generate_code,
        config_patches=patches,
        decompositions=_decompositions(),
    )
    return compiled


def compile_unconverted(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    settings: dict[str, Any],
    inner_compile: Callable[..., Any] | None,
) -> Any:
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    inner_compile = inner_compile or compile_fx_inner
    return compile_fx(module, inputs, inner_compile=inner_compile, config_patches=settings)
