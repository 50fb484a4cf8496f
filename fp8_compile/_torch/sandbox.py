"""Compiling and calling a model without allocating it, and without leaving a trace."""

import contextlib
import copy
import inspect
import random
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
from torch import fx, nn
from torch._dynamo import config as dynamo_config
from torch._dynamo import convert_frame, pgo
from torch._dynamo.eval_frame import _debug_get_cache_entry_list, innermost_fn, reset_code
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch._subclasses import fake_tensor
from torch.utils._pytree import tree_leaves

from fp8_compile._torch.wrapper import LazyMatrix

NEEDS_REAL_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)


def without_storage(*objects: Any) -> tuple[fake_tensor.FakeTensorMode, tuple[Any, ...]]:
    """Deep copies in which every tensor is a fake one on the CPU, and the mode to use them in."""
    mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
    return mode, _copied(objects, _empty_like, mode)


def with_plain_weights(mode: fake_tensor.FakeTensorMode, *objects: Any) -> tuple[Any, ...]:
    """Copies of what `without_storage` gave, with plain tensors in place of stored weights."""

    def plain(x: torch.Tensor) -> torch.Tensor:
        return torch.empty(x.shape, dtype=x.dtype) if isinstance(x, LazyMatrix) else _empty_like(x)

    return _copied(objects, plain, mode)


def on_meta(*objects: Any) -> tuple[Any, ...]:
    """Deep copies in which every tensor is on the meta device."""
    return _copied(objects, lambda tensor: _empty_like(tensor, "meta"))


def cloned(*objects: Any) -> tuple[Any, ...]:
    """Deep copies without gradients, also of tensors that `deepcopy` refuses."""
    return _copied(objects, lambda tensor: tensor.detach().clone())


def _copied(
    objects: tuple[Any, ...], make: Callable[[Any], torch.Tensor], mode: Any = None
) -> tuple[Any, ...]:
    copies: dict[int, Any] = {}
    for old in {id(tensor): tensor for tensor in _tensors_in(objects, set())}.values():
        in_role = nn.Parameter if isinstance(old, nn.Parameter) else torch.Tensor.requires_grad_
        with mode or contextlib.nullcontext():
            copies[id(old)] = in_role(make(old), old.requires_grad)
    copied = copy.deepcopy(objects, copies)
    for module in (each for each in list(copies.values()) if isinstance(each, nn.Module)):
        # After `model.forward = torch.compile(model.forward)`, which is bound to the original.
        forward = vars(module).get("forward")
        if inspect.isfunction(forward) and inspect.ismethod(method := innermost_fn(forward)):
            module.forward = copy.deepcopy(method, copies)
    return copied


def _tensors_in(objects: Any, seen: set[int], is_argument: bool = True) -> Iterator[torch.Tensor]:
    """Those of modules, and those among the attributes of an argument such as a KV cache."""
    for leaf in tree_leaves(objects):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif is_argument and id(leaf) not in seen:
            seen.add(id(leaf))
            if isinstance(leaf, nn.Module):
                yield from _tensors_in([vars(each) for each in leaf.modules()], seen, False)
            elif not (callable(leaf) or inspect.ismodule(leaf)):
                yield from _tensors_in(getattr(leaf, "__dict__", {}), seen)


def _empty_like(tensor: Any, device: str = "cpu") -> torch.Tensor:
    if isinstance(tensor, LazyMatrix):
        names, context = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
        inner = {name: _empty_like(getattr(tensor, name), device) for name in names}
        return tensor.__tensor_unflatten__(inner, context, None, None)  # type: ignore[attr-defined]
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return self(*args, **kwargs)


def _traced_code() -> list[types.CodeType]:
    """Each function that Dynamo has been asked to compile since its last reset."""
    return [code for reference in list(convert_frame.input_codes.seen) if (code := reference())]


@contextlib.contextmanager
def isolated(model: nn.Module, backend: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """Yields the model compiled with `backend`, which is given each backward graph at once."""
    users_own = {id(code): code for code in _traced_code() if _debug_get_cache_entry_list(code)}
    # A code object of its own keeps this out of the user's compile cache and recompile limit.
    call = types.MethodType(types.FunctionType(_call.__code__.replace(), globals()), model)
    counted = copy.deepcopy(counters)
    with (
        # The sizes seen here must not make the user's next compile dynamic.
        mock.patch.object(pgo, "_CODE_STATE", defaultdict(pgo.CodeState)),
        dynamo_config.patch(
            recompile_limit=256, suppress_errors=False, automatic_dynamic_local_pgo=False
        ),
        inductor_config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(
            enable_autograd_cache=False, force_non_lazy_backward_lowering=True
        ),
        own_random_state(),
    ):
        try:
            yield torch.compile(call, backend=backend, dynamic=False)
        finally:
            for code in _traced_code():
                if id(code) not in users_own:
                    reset_code(code)
            counters.clear()
            counters.update(counted)


@contextlib.contextmanager
def own_random_state() -> Iterator[None]:
    """Models draw from Python's and NumPy's generators too, to drop layers and to mask."""
    numpy = sys.modules.get("numpy")
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with contextlib.ExitStack() as restore, torch.random.fork_rng(devices):
        restore.callback(random.setstate, random.getstate())
        if numpy:
            restore.callback(numpy.random.set_state, numpy.random.get_state())
        yield


def storage_of(tensor: torch.Tensor) -> tuple[int, int]:
    """The identity and the size in bytes of a tensor's memory."""
    storage = tensor.untyped_storage()
    return storage._cdata, int(storage.nbytes())


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Marks a function as taking one list of arguments, as Inductor's output does."""

    def call(arguments: list[Any]) -> Any:
        return function(arguments)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def run_eagerly(module: fx.GraphModule, examples: Any, **options: Any) -> Callable[..., Any]:
    """Stands in for Inductor's code generation."""
    # Through `data`: a kernel's write to an input does not count as a new version of it.
    return boxed(lambda args: module(*(x.data if torch.is_tensor(x) else x for x in args)))
