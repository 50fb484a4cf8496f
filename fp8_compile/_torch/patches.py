"""All that a real run replaces in torch, or reaches into, for want of a supported hook.

`tests/test_backend.py` fails when a name goes away. `explain` and `advise` also patch torch while
they run; `absent_gpu.py` and `sandbox.py` list what.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

from torch._functorch import partitioners
from torch._higher_order_ops import triton_kernel_wrap

_ANALYSIS = "identify_accessed_tensors"
if not hasattr(triton_kernel_wrap, _ANALYSIS):  # torch 2.11
    _ANALYSIS = "identify_mutated_tensors"

# fmt: off
REASONS = {
    f"{triton_kernel_wrap.__name__}.{_ANALYSIS}":
        "is cached below, or Triton's front end would run again for each layer's launch",
    "torch._functorch.partitioners.get_default_op_list":
        "is extended below, or under a memory budget our GEMMs would be the first to be recomputed",
    "torch._dynamo.convert_frame.ConvertFrameAssert.__call__":
        "is wrapped by frames.py, as no backend may set up tracing or hears of a recompile limit",
    "torch._dynamo.convert_frame.CatchErrorsWrapper.__call__":
        "is wrapped by stock_layers.py, or torch's own layers would be skipped with their caller",
    "torch._dynamo.trace_rules.check":
        "stock_layers.py replaces it while one of those layers is compiled",
    "torch._dynamo.eval_frame._TorchDynamoContext.__call__":
        "dynamo.py reads and marks its wrapper's frames, to tell the model and its calls apart",
    "torch.distributed.fsdp._fully_shard._fsdp_state.FSDPState._root_pre_forward":
        "fsdp.py wraps it under `fp8-compile run`, to learn of a model ahead of its first gather",
    "torch.nn.Module._apply":
        "conversions.py looks for its frame, so that `to` keeps a stored weight's hooks",
    "torch.nn.init":
        "conversions.py keeps a plain copy in its frames, as it writes a weight in steps",
    "torch.distributed.checkpoint":
        "conversions.py looks for its frames, as it stages and loads a stored weight in pieces",
    "torch._has_compatible_shallow_copy_type":
        "conversions.py gives it a kernel, or `plain.data = stored` would follow a null pointer",
    "torch.utils.dlpack.to_dlpack":
        "no_memory.py wraps it, and `torch.to_dlpack`, to refuse a stored weight with an Fp8Error",
    "torch._dynamo.guards.GuardBuilder.TENSOR_SUBCLASS_METADATA_MATCH":
        "unpacking.py swaps this slow guard for a comparison of one string",
    "torch._dynamo.output_graph.OutputGraphGuardsState":
        "hook_guards.py edits a frame's guards, or each hook that transformers leaks costs a graph",
    "triton.knobs":
        "fp_fusion.py holds back its warning of a default that none of our kernels leaves to it",
}
# fmt: on
_analyses: dict[str, Any] = {}


def analysed_once(source: str) -> Any:
    """A context in which Inductor works out only once what the kernel with this source writes."""
    analyse = getattr(triton_kernel_wrap, _ANALYSIS)

    def cached(*arguments: Any) -> Any:
        if source not in _analyses:
            _analyses[source] = analyse(*arguments)
        return _analyses[source]

    return mock.patch.object(triton_kernel_wrap, _ANALYSIS, cached)


@contextlib.contextmanager
def costly_to_recompute(operators: Sequence[Any]) -> Iterator[None]:
    """A context in which the partitioner counts these operators among the matrix products."""
    theirs = partitioners.get_default_op_list

    def extended() -> Any:
        kinds = theirs()
        kinds.compute_intensive_ops.update(op.overloadpacket for op in operators)
        return kinds

    with mock.patch.object(partitioners, "get_default_op_list", extended):
        yield
