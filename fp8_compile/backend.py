"""What `torch.compile(model, backend="fp8")` calls, once for each graph that Dynamo captures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import fx

from fp8_compile._torch import constants, dynamo, inductor, nodes
from fp8_compile.compiler import Compiler
from fp8_compile.config import Config, parse_options
from fp8_compile.diagnostics import sqnr
from fp8_compile.errors import Fp8Error
from fp8_compile.ir.vendor_calls import VendorCall
from fp8_compile.runtime import session
from fp8_compile.runtime.compiled import CompiledGraph
from fp8_compile.runtime.planning import operator_plan
from fp8_compile.verify import vendor


def fp8(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    try:
        config, settings = parse_options(options, mode)
        compiler = Compiler(settings)
        if dynamo.is_compiled_autograd():
            return _compile_backward(module, example_inputs, config, compiler)
        if dynamo.is_optimizer_update(module):  # its products are no layer's
            return inductor.compile_unconverted(
                module, example_inputs, compiler.settings, compiler.inner_compile
            )
        if config.debug_sqnr:
            sqnr.show_log()
        held: list[torch.Tensor] = []
        if constants.has_parameters(module):
            constants.retrace_if_only_marked(module)
            module, held = constants.as_inputs(module)
        examples = [*example_inputs, *held]
        graph = CompiledGraph(module, examples, config, lambda _: compiler, session.current)
        return (lambda *arguments: graph(*arguments, *held)) if held else graph
    except Fp8Error as error:
        return _raising(type(error), str(error))


# torch._dynamo.reset() calls this, as it does for Inductor's own backend.
fp8.reset = inductor.reset_cuda_graphs  # type: ignore[attr-defined]


def _compile_backward(
    module: fx.GraphModule, examples: Sequence[Any], config: Config, compiler: Compiler
) -> Callable[..., Any]:
    """Compile compiled autograd's graph, whose GEMMs were each decided with their forward pass."""
    devices = (x.device for x in nodes.tree_leaves(examples) if isinstance(x, torch.Tensor))
    device = max(devices, key=lambda each: each.type != "cpu", default=torch.device("cpu"))
    plan = operator_plan(device, config)
    calls = filter(None, map(VendorCall.text_of, module.graph.nodes)) if plan.verify else ()
    failed = vendor.failing(calls, device, vendor.Library())
    return compiler.run(module, examples, replace(plan, failed_vendor_calls=failed))


def _raising(kind: type[Fp8Error], message: str) -> Callable[..., NoReturn]:
    """Raised while compiling, the error would be wrapped, or suppressed in favour of eager mode."""

    def fail(*arguments: Any) -> NoReturn:
        raise kind(message)

    return fail
