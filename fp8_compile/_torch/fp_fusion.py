"""Whether Triton may contract a multiply and an add into an FMA, in our kernels.

Triton 3.9 warns of a kernel that leaves this to its default, which Triton 3.10 reverses. Ours do
as Inductor's own do. It can move the last bit of a fused producer, and nothing in a cast itself.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch._inductor import utils

_HAS_SETTING = hasattr(utils, "triton_fp_fusion_enabled")  # torch 2.16


def launch_arguments(kernel_arguments: dict[str, Any]) -> dict[str, Any]:
    """What Inductor's lowering of a user's kernel takes, for these arguments and that choice."""
    if not _HAS_SETTING:
        return {"kwargs": kernel_arguments}
    options = {"enable_fp_fusion": utils.triton_fp_fusion_enabled()}  # type: ignore[attr-defined, unused-ignore]
    return {"kwargs": kernel_arguments | options, "launch_kwargs": tuple(options)}


@contextlib.contextmanager
def without_default_warning() -> Iterator[None]:
    """Inductor sets the warning off just by asking Triton which options there are.

    Triton warns once for each process, so a filter would take the warning from the user's own
    kernels too.
    """
    knobs = sys.modules.get("triton.knobs")
    if knobs is None or not hasattr(knobs, "FP_FUSION_DEFAULT_WARNING"):
        yield
        return
    with mock.patch.object(knobs, "warn_once", lambda message: None):
        yield
