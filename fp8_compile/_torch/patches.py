"""The one list of hacks: all that patches torch or Python, or searches frames or live objects.

Each is there for want of a supported hook. `tests/_torch/test_hacks.py` tests the behaviour that
each relies on, and fails if the package has one that is not listed.
"""

import contextlib
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

from torch._functorch import partitioners
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor.dependencies import ReadWrites, StarDep
from torch.utils._ordered_set import OrderedSet

# By the function or class that holds the hack.
HACKS = {
    # In every run.
    "_torch.frames.watch": "wraps Dynamo's conversion, to set up tracing and to hear of limits",
    "_torch.stock_layers.admit": "wraps Dynamo's frame handler, which skips torch's own layers",
    "_torch.stock_layers._as_users_code": "replaces the skip rule while one of those is compiled",
    "_torch.dynamo._callers": "walks the stack for the compiled model, its call, or an optimizer",
    "_torch.hook_guards.ignore_repeats": "edits guards, or each leaked hook costs a graph",
    "_torch.constants.retrace_if_only_marked": "unmarks an optimizer's parameters, and restarts",
    "_torch.patches.known_to_write": "tells Inductor what our kernels write, which it would guess",
    "_torch.patches.costly_to_recompute": "adds our GEMMs to those that the partitioner saves",
    "_torch.fp_fusion.without_default_warning": "mutes a Triton warning that Inductor sets off",
    "_torch.lowering._close_with": "wraps a launch's code generation, to learn its kernel's name",
    "_torch.lowering._provide_scratch": "wraps it too, to set Triton's allocator in every thread",
    "runtime.layers.layer_of": "replaces a weight's __dict__ by one that takes weak references",
    # For stored weights and exports.
    "_torch.unpacking._guard_by_form": "swaps a subclass's slow guards for one on a string",
    "_torch.callers.HiddenFromModuleApply": "looks for Module._apply, so `to` keeps hooks",
    "_torch.callers._outermost": "looks for nn.init, safetensors, DCP, PEFT and sharding",
    "_torch.callers.is_export_unwrapping": "looks for torch.export's unwrapping of a subclass",
    "_torch.exporting.before_export": "wraps torch.export's tracer, which tells no backend",
    "_torch.exporting.backend_of": "reads a compiled function's closure for its backend",
    "storage.replaced._watch_optimizers": "hooks every step, to refuse replaced parameters",
    # While `explain` or `advise` runs.
    "_torch.sandbox.isolated": "swaps Dynamo's record of sizes, or later graphs would be dynamic",
    "_torch.absent_gpu.pretend": "answers torch's and Triton's questions about the GPU",
    "_torch.absent_gpu.flex_attention_may_train": "lifts FlexAttention's check of the device",
    "_torch.absent_gpu.generate": "takes Inductor's code before it is tuned or loaded",
    "offline.attention.gpu_attention": "gives nn.MultiheadAttention the GPU's attention",
    # Under `fp8-compile run`.
    "runtime.names._largest_holder": "searches live objects for the model that holds a block",
    "_torch.fsdp.before_first_forward": "wraps FSDP2's root hook, to act before the first gather",
    "cli.startup.sitecustomize": "adds import hooks, so that child processes join the run",
    "cli.startup.sitecustomize._AfterImport": "wraps a loader, to act once torch is imported",
    "cli.startup.sitecustomize.wrap_compile": "replaces torch.compile",
    "cli.startup.sitecustomize._is_the_programs": "reads the caller, to spare torch's own compiles",
    "_torch.skipping.never_compile": "keeps Dynamo out of that wrapper, as out of torch's code",
    "cli.program.Program": "calls runpy's private functions, so that the program stays __main__",
    "cli.program.hide_launcher_frames": "replaces sys.excepthook, to cut us out of a traceback",
    "cli.sigterm._Handler": "passes for SIG_DFL, and restores that from another thread",
}


def known_to_write(written: Sequence[str], pointers: Sequence[str]) -> Any:
    """A context in which Inductor takes our word for which of a kernel's pointers it writes.

    Its own analysis runs Triton's front end, and holds any pointer for written that a function
    turns into an index, which would keep the graph out of CUDA graphs.
    """
    if not hasattr(triton_kernel_wrap, "identify_accessed_tensors"):  # torch 2.11
        return mock.patch.object(triton_kernel_wrap, "identify_mutated_tensors", lambda *_: written)
    reads, writes = (OrderedSet[Any](map(StarDep, names)) for names in (pointers, written))
    found = SimpleNamespace(
        read_writes=ReadWrites(reads, writes, OrderedSet()), can_fuse_epilogue=False
    )
    return mock.patch.object(triton_kernel_wrap, "identify_accessed_tensors", lambda *_: found)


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
