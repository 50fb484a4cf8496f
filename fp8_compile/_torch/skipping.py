"""Keeping Dynamo from compiling a function of ours that the user's compiled code calls."""

from types import CodeType

from torch._dynamo import eval_frame
from torch._dynamo.types import FrameAction, FrameExecStrategy


def never_compile(code: CodeType) -> None:
    """Run it and its inner functions eagerly, with all that they call, as Dynamo does torch's."""
    eval_frame.set_code_exec_strategy(code, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            never_compile(constant)
