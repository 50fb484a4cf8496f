"""Forcing a backend on every `torch.compile`, without losing what each call asked for.

`set_stance(force_backend=...)` drops a call's mode, options and `fullgraph`, and files all graphs
of a function under the one backend. They are read back here from the call that is under way.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import fx
from torch._dynamo import config, eval_frame, utils
from torch._dynamo.callback import CallbackArgs, CallbackTrigger, callback_handler
from torch._dynamo.types import FrameAction, FrameExecStrategy

from fp8_compile._torch import dynamo

# These call torch.compile to trace an operator's subgraphs, and need the backend that they name.
_TORCH_CALLERS = ("torch._higher_order_ops.", "torch.nn.attention.")


@dataclass(frozen=True)
class Request:
    """What one call of `torch.compile` asked for."""

    backend: Callable[..., Any] | None  # None for Inductor
    options: dict[str, Any]  # with the mode: as "mode", or as the settings that it stands for
    dropped: tuple[str, ...] = ()  # arguments that torch ignores when a backend is forced


Handler = Callable[[fx.GraphModule, Sequence[Any], Request], Callable[..., Any]]


class _Filing:
    """Stands for a call's backend in Dynamo's cache, which tests `saved == current`.

    Our graphs then serve under a stance of the program's own, such as "fail_on_recompile". What
    was compiled under that stance does not serve once ours is back.
    """

    def __init__(self, backend: Any) -> None:
        self.backend = backend

    def __call__(self, *arguments: Any) -> Any:
        return self.backend(*arguments)

    def __eq__(self, other: object) -> bool:
        return bool(self.backend == (other.backend if isinstance(other, _Filing) else other))


class ForcedBackend:
    """Gives `handler` each graph that the program compiles. torch's and our own keep theirs."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._while_tracing = contextlib.ExitStack()

    def install(self) -> None:
        torch.compiler.set_stance("default", force_backend=self)

    @property
    def is_installed(self) -> bool:
        return eval_frame._stance.backend is self

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        call = dynamo.innermost_compiled_call()
        if call is None:
            return self._handler(module, inputs, Request(None, {}))
        if _is_internal(call):
            return _backend_of(call)(module, inputs)
        return self._handler(module, inputs, _request(call))

    @property
    def _torchdynamo_orig_backend(self) -> object:
        """What Dynamo files a graph under: the call's own backend, as that compares options.

        It is read before each frame is looked up, and so before each compile.
        """
        if self._begin not in callback_handler.start_callbacks:  # torch.compiler.reset() drops it
            callback_handler.register_start_callback(self._begin)
            callback_handler.register_end_callback(self._end)
        if (call := dynamo.innermost_compiled_call()) is None:
            raise AttributeError("no call is under way, so this is the innermost backend")
        kept = vars(call.f_locals["self"])  # Dynamo only borrows the reference
        if "fp8_filing" not in kept:
            kept["fp8_filing"] = _Filing(_backend_of(call))
        return kept["fp8_filing"]

    def _begin(self, event: CallbackArgs) -> None:
        """Configure Dynamo for one frame, here because each thread has its own settings."""
        if event.callback_trigger is not CallbackTrigger.DYNAMO or not self.is_installed:
            return
        stack, call = self._while_tracing, dynamo.innermost_compiled_call()
        # Or transformers' gradient checkpointing leaves its blocks to eager mode.
        stack.enter_context(config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True))
        if call and call.f_locals["self"].fullgraph:
            stack.callback(utils._set_error_on_graph_break, utils._get_error_on_graph_break())
            utils._set_error_on_graph_break(True)
            stack.enter_context(
                config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
            )

    def _end(self, event: CallbackArgs) -> None:
        self._while_tracing.close()


# Dynamo reads that property with its frame hook on, which would then recurse until the stack ends.
eval_frame.set_code_exec_strategy(
    vars(ForcedBackend)["_torchdynamo_orig_backend"].fget.__code__,
    FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP),
)


def _backend_of(call: FrameType) -> Any:
    return dynamo.backend_behind(call.f_locals["self"].callback)


def _is_internal(call: FrameType) -> bool:
    caller = call.f_back.f_globals.get("__name__", "") if call.f_back else ""
    is_ours = str(getattr(call.f_locals["fn"], "__module__", "")).startswith("fp8_compile.")
    return is_ours or caller.startswith(_TORCH_CALLERS) or call.f_locals["self"].export


def _request(call: FrameType) -> Request:
    backend, callback = _backend_of(call), call.f_locals["self"].callback
    ignored = {
        "guard_filter_fn": callback.hooks.guard_filter_fn,
        "recompile_limit": getattr(callback._torchdynamo_orig_backend, "_recompile_limit", None),
    }
    dropped = tuple(name for name, value in ignored.items() if value is not None)
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        return Request(None, dict(backend.config), dropped)
    if not isinstance(backend, torch._TorchCompileWrapper):  # given to torch._dynamo.optimize
        return Request(backend, {}, dropped)
    mode = {"mode": backend.kwargs["mode"]} if "mode" in backend.kwargs else {}
    return Request(backend.compiler_fn, mode | dict(backend.kwargs.get("options", {})), dropped)
