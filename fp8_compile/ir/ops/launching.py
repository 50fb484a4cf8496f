"""Adding our kernels to the output code, with the line that has them checked."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fp8_compile._torch import lowering
from fp8_compile._torch.lowering import Buffer
from fp8_compile.kernels.indices import Symbolic
from fp8_compile.kernels.program import parse_programs
from fp8_compile.kernels.steps import Store
from fp8_compile.kernels.template import Kernel
from fp8_compile.numerics.layouts import Size

IS_CHECKED = "fp8_is_checked"  # in a node's `meta`
_IMPORT = "from fp8_compile.verify import checked"


def add_kernels(
    launches: Sequence[tuple[Kernel, Mapping[str, Buffer]]], twin: str, **work: Any
) -> None:
    """Launch a kernel on its buffers, and then any recast.

    `twin` names their twin in `verify/twins`, and `work` is what that is told.
    """
    if not lowering.current_meta().get(IS_CHECKED):
        return lowering.launch(launches)
    (kernel, buffers), *recasts = launches
    sizes = dict(kernel.sizes)

    def argument(size: Size) -> str | int:
        """The kernel's argument that holds `size`. It gets one more if it must."""
        if isinstance(size := lowering.simplify(size), int):
            return size
        name = next((name for name, own in sizes.items() if own == size), f"size_{len(sizes)}")
        sizes[name] = size
        return name

    if texts := "programs" in work and _symbolic_sizes(work["programs"]):
        work["sizes"] = {text: argument(text) for text in texts}
    for recast, its_buffers in recasts:
        names = {id(buffers[name]): name for name in kernel.parameters if name in buffers}
        work["recast_arguments"] = [
            names[id(its_buffers[name])] if name in its_buffers else argument(recast.sizes[name])
            for name in recast.parameters
        ] + [argument(recast.grid(*recast.configs)), 1, 1]
    told = "".join(f", {name}={value!r}" for name, value in work.items() if value)

    def check(names: str) -> list[str]:
        return [_IMPORT, f"{names} = checked({names}, {twin!r}{told})"]

    lowering.launch([(replace(kernel, sizes=sizes), buffers), *recasts], check)


def _symbolic_sizes(programs: str) -> list[str]:
    """Those that the values of these programs depend on."""
    steps = (step for program in parse_programs(programs) for step in program.steps)
    sizes = (x for step in steps if not isinstance(step, Store) for x in step.operands(Symbolic))
    return list(dict.fromkeys(map(str, sizes)))
