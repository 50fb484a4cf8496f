"""Dynamo's settings for the frames that it compiles for us, and word of those that it gives up.

A backend is called only after tracing, and not at all past a recompile limit. So this wraps the
step before: Dynamo's conversion of one frame. The settings hold for that long, in that thread.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch._dynamo import config, convert_frame, exc

from fp8_compile._torch import recompiles, stock_layers

# docs/reference/conversion.md lists these. Each applies only in place of torch's default value.
# Generating, training and evaluating one model takes more than 8 graphs. 256 is Dynamo's cap on
# the graphs of any function.
_LIMITS: dict[str, Any] = {"recompile_limit": 256}
# transformers' checkpointed blocks write to objects outside them, which would break the graph.
_TRACING = {"skip_fwd_side_effects_in_bwd_under_checkpoint": True}
# Where Dynamo's wrappers, torch.compile's, DDP's graph splitter and `partial` keep a backend.
_WRAPPED = ("_torchdynamo_orig_backend", "compiler_fn", "backend_compile_fn", "__self__", "func")
_MOST_WRAPPERS = 8
_MANY_GRAPHS = 48  # with the limit raised, Dynamo would be silent about a runaway for hours


def watch(warn_once: Callable[[str], None]) -> None:
    """Install the wrapper. Frames that have nothing to do with us pass through it unchanged."""
    convert = convert_frame.ConvertFrameAssert.__call__

    @functools.wraps(convert)
    def convert_with_settings(self: Any, frame: Any, *args: Any, skip: int = 0) -> Any:
        code, is_ours = frame.f_code, _is_ours(self)
        recompiles.forget_if_reset(code)
        # All backends share a function's count of graphs, and one that hits the limit stops all.
        if not (is_ours or recompiles.has_our_graphs(code)):
            return convert(self, frame, *args, skip=skip + 1)
        name = recompiles.name_of(code)
        if _is_default("recompile_limit") and recompiles.graph_count(code) == _MANY_GRAPHS:
            warn_once(
                f"Dynamo has compiled {name} {_MANY_GRAPHS} times. It goes on, so that these calls "
                "stay in FP8, but that takes time. TORCH_LOGS=recompiles says what keeps changing."
            )
        wanted = _LIMITS | _TRACING if is_ours else _LIMITS
        restore = config._make_closure_patcher(**{k: wanted[k] for k in wanted if _is_default(k)})()
        try:
            return convert(self, frame, *args, skip=skip + 1)
        except exc.Unsupported as error:
            if "recompile limit exceeded" in error.msg:
                recompiles.note_limit(code)
                limit = "accumulated_" * ("accumulated_recompile" in error.msg) + "recompile_limit"
                warn_once(
                    f"Dynamo has hit its {limit} in {name}. From now on, calls that fit none of "
                    "that function's graphs run in eager mode, in high precision. Raise "
                    f"torch._dynamo.config.{limit}; TORCH_LOGS=recompiles says what keeps changing."
                )
            elif is_ours and "checkpoint" in code.co_names:  # which turns Dynamo off within it
                warn_once(
                    f"Dynamo has given up on {name}, so whatever that checkpoints runs in eager "
                    "mode, in high precision. TORCH_LOGS=graph_breaks says why. Remove the break, "
                    "as by turning off transformers' offload=True, or compile the modules inside "
                    "the checkpoint."
                )
            raise
        finally:
            restore()

    convert_frame.ConvertFrameAssert.__call__ = convert_with_settings  # type: ignore[method-assign, assignment]
    stock_layers.admit(_is_ours)


def _is_ours(backend: Any) -> bool:
    """Whether it is a backend of this package's, or wraps one."""
    for _ in range(_MOST_WRAPPERS):
        if str(getattr(backend, "__module__", "")).startswith("fp8_compile."):
            return True
        backend = next((getattr(backend, x) for x in _WRAPPED if hasattr(backend, x)), None)
    return False


def _is_default(name: str) -> bool:
    """By value, since a `config.patch` that has ended leaves its settings looking like set ones."""
    return bool(getattr(config, name) == config._config[name].default)  # type: ignore[attr-defined]
