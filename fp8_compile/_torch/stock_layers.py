"""Having Dynamo compile torch's own layers for us, where it has given up on their caller.

It traces them only from within the user's code. So under DDP or FSDP2 alone, or in a loop with a
graph break, they would run in high precision, and often no graph would reach us to tell of it.
"""

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any
from unittest import mock

from torch import nn
from torch._dynamo import config, convert_frame, eval_frame, trace_rules
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch.utils.checkpoint import checkpoint_sequential

from fp8_compile._torch import dynamo, recompiles

_LAYERS = (
    nn.Linear, nn.Sequential, nn.MultiheadAttention, nn.Transformer, nn.TransformerEncoder,
    nn.TransformerDecoder, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer,
)  # fmt: skip
_SEGMENTS = checkpoint_sequential.__code__
# By identity, as hashing a code object takes long.
_CODES = {id(code): code for code in (_SEGMENTS, *(each.forward.__code__ for each in _LAYERS))}
_AS_USUAL = FrameExecStrategy(FrameAction.DEFAULT, FrameAction.DEFAULT)


def admit(is_ours: Callable[[Any], bool]) -> None:
    """Install the wrapper. Other backends go on leaving those layers to eager mode."""
    handle = convert_frame.CatchErrorsWrapper.__call__
    # What one backend skips, Dynamo skips for all. That may have happened before our import.
    skipped_by_others = dict(_CODES)

    @functools.wraps(handle)
    def handle_with_layers(self: Any, frame: Any, *args: Any) -> Any:
        code = _CODES.get(id(frame.f_code))
        if is_ours(self):
            while skipped_by_others:
                eval_frame.set_code_exec_strategy(skipped_by_others.popitem()[1], _AS_USUAL)
            if code:
                return _as_users_code(code, lambda: handle(self, frame, *args))
        elif code and recompiles.has_our_graphs(code):
            return ConvertFrameReturn(apply_to_code=False)
        elif code:
            skipped_by_others[id(code)] = code
        return handle(self, frame, *args)

    convert_frame.CatchErrorsWrapper.__call__ = handle_with_layers  # type: ignore[method-assign, assignment]


def _as_users_code(code: CodeType, compile_frame: Callable[[], Any]) -> Any:
    with convert_frame.compile_lock:
        is_skipped = trace_rules.check

        def is_another_skipped(function: Any, *args: Any, **kwargs: Any) -> bool:
            return function is not code and is_skipped(function, *args, **kwargs)

        # Each segment is run by an inner function, which Dynamo would refuse as torch's own.
        settings = {"dont_skip_tracing": True} if code is _SEGMENTS else {}
        with mock.patch.object(trace_rules, "check", is_another_skipped), config.patch(settings):
            return compile_frame()


def is_compiled_alone() -> bool:
    """Whether the frame is such a layer's, whose graph does not show what takes its result."""
    return any(id(code) in _CODES for code in dynamo.traced_code()[:1])
