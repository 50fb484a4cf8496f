"""Inductor's code for a GPU that is not there.

Dynamo and AOTAutograd trace on the CPU. Each graph is then moved to a fake cuda:0, given to the
real Inductor, and taken back just before its code would be loaded.
"""

import contextlib
import copy
import importlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from fp8_compile._torch.nodes import first_computation

GPU = torch.device("cuda", 0)

# These remember facts about the device, in caches or at import. So they are imported before the
# pretence, and their caches are emptied on the way in and on the way out. None is all of them.
_DEVICE_CACHES = {
    "torch.utils._triton": None,
    "torch._inductor.codecache": ["CacheBase.get_system", "CacheBase.get_local_cache_path"],
    "torch._inductor.runtime.hints": ["DeviceProperties.create"],
    "torch._inductor.runtime.triton_heuristics": [],
    "torch._inductor.codegen.triton": ["TritonKernel.gen_common_triton_imports"],
    "torch._inductor.compile_fx": [],
    "torch._inductor.kernel.mm": ["_is_sm7x_or_older_gpu"],
    "torch._inductor.utils": None,
}


def _clear_device_caches() -> None:
    for name, paths in _DEVICE_CACHES.items():
        module = importlib.import_module(name)
        for path in list(vars(module)) if paths is None else paths:
            cached: Any = module
            for part in path.split("."):
                cached = getattr(cached, part, None)
            getattr(cached, "cache_clear", lambda: None)()


@contextlib.contextmanager
def pretend(chip: Any) -> Iterator[None]:
    """Answer Inductor's and Triton's questions about the GPU as `chip` would."""
    import triton
    from torch._dynamo.device_interface import CudaInterface
    from triton.backends.compiler import GPUTarget

    is_amd = chip.gcnArchName.startswith("gfx")
    arch = chip.gcnArchName if is_amd else chip.major * 10 + chip.minor
    target = GPUTarget("hip" if is_amd else "cuda", arch, chip.warp_size)
    # A kernel of a real GPU's may be freed meanwhile, and is unloaded through `utils`.
    utils = getattr(triton.runtime.driver._active, "utils", None)
    driver = SimpleNamespace(get_current_target=lambda: target, utils=utils)
    patches = [
        (triton.runtime.driver, "_active", driver),
        (torch.version, "hip", "7.0.0" if is_amd else None),
        (torch.version, "cuda", None if is_amd else "13.0"),
        (torch.cuda, "is_available", lambda: True),
        (torch.cuda, "current_device", lambda: 0),
        (torch.cuda, "get_rng_state", lambda *device: torch.get_rng_state()),
        (torch.cuda, "set_rng_state", lambda *state: None),
        (torch.cuda, "get_device_properties", lambda device=None: chip),
        (torch.cuda, "device", _NoDeviceSwitch),
        (CudaInterface, "get_device_properties", staticmethod(lambda device=None: chip)),
        (CudaInterface.Worker, "get_device_properties", staticmethod(lambda device=None: chip)),
        (fake_tensor, "init_gpu_context", lambda device: None),
        (fake_tensor.FakeTensorMode, "avoid_device_init", True),
    ]
    _clear_device_caches()
    with contextlib.ExitStack() as stack:
        stack.callback(_clear_device_caches)
        for owner, name, answer in patches:
            stack.enter_context(mock.patch.object(owner, name, answer))
        yield


def flex_attention_may_train() -> contextlib.AbstractContextManager[Any]:
    """Lets Dynamo trace FlexAttention on CPU tensors that need a gradient."""
    from torch.nn.attention import flex_attention

    return mock.patch.object(flex_attention, "_validate_device", lambda *tensors: None)


class _NoDeviceSwitch(contextlib.nullcontext[None]):
    def __init__(self, device: Any) -> None:
        super().__init__()


def _on_gpu(module: fx.GraphModule, inputs: list[Any]) -> tuple[fx.GraphModule, list[torch.Tensor]]:
    """A copy of the graph on the GPU, and its tensor constants, which become its last inputs."""
    module = fx.GraphModule(module, copy.deepcopy(module.graph))
    mode: Any = detect_fake_mode(inputs)
    storages: dict[int, torch.UntypedStorage] = {}

    def move(x: Any) -> Any:
        if isinstance(x, torch.device):
            return GPU
        if not isinstance(x, torch.Tensor):
            return x
        with _disable_current_modes(), mode.shape_env.suppress_guards():
            # Views must stay views: Inductor's in-place reuse relies on it.
            source = x.untyped_storage()
            if source._cdata not in storages:
                size = [source.nbytes()]
                storages[source._cdata] = torch.empty(
                    size, dtype=torch.uint8, device="meta"
                ).untyped_storage()
            meta = torch.empty(0, dtype=x.dtype, device="meta")
            meta.set_(storages[source._cdata], x.storage_offset(), x.shape, x.stride())
        return FakeTensor(mode, meta, GPU)

    constants: list[torch.Tensor] = []
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(constant := getattr(module, node.target), torch.Tensor):
            first = first_computation(module.graph)
            with module.graph.inserting_before(first):
                placeholder = module.graph.placeholder(f"constant_{len(constants)}")
            placeholder.meta["val"] = constant
            node.replace_all_uses_with(placeholder)
            module.graph.erase_node(node)
            constants.append(constant)
    for each in module.modules():
        for node in each.graph.nodes if isinstance(each, fx.GraphModule) else ():
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), move)
            if "val" in node.meta:
                node.meta["val"] = tree_map(move, node.meta["val"])
    module.recompile()
    return module, constants


class _Generated(BaseException):
    """Carries the code out past Inductor's own error handling."""


def generate(
    module: fx.GraphModule, inputs: list[Any], chip: Any, **options: Any
) -> tuple[str, list[torch.Tensor]]:
    """The output code for one partitioned graph, and the constants to pass after its inputs."""
    from torch._inductor import compile_fx, config
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen
    from torch._inductor.graph import GraphLowering
    from torch._inductor.select_algorithm import AlgorithmSelectorCache

    def stop(graph: GraphLowering) -> None:
        raise _Generated(graph.codegen()[0].value)

    select = AlgorithmSelectorCache.__call__

    def select_first(cache: Any, name: str, choices: list[Any], *args: Any, **kwargs: Any) -> Any:
        return select(cache, name, choices[:1], *args, **kwargs)  # nothing can be timed

    with (
        pretend(chip),
        config.patch(fx_graph_cache=False, fx_graph_remote_cache=False, compile_threads=1),
        mock.patch.object(GraphLowering, "compile_to_module", stop),
        mock.patch.object(AlgorithmSelectorCache, "__call__", select_first),
        # From torch 2.16 kernels are defined in the module itself, which then needs a GPU to load.
        mock.patch.object(
            PythonWrapperCodegen, "defines_triton_kernels_as_code", lambda _: False, create=True
        ),
    ):
        moved, constants = _on_gpu(module, inputs)
        examples = [node.meta["val"] for node in moved.graph.find_nodes(op="placeholder")]
        try:
            compile_fx.compile_fx_inner(moved, examples, **options)
        except _Generated as generated:
            return generated.args[0], constants
    return "", constants  # a graph that only passes its inputs on needs no code
