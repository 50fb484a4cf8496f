"""What `torch.compile(model, backend="fp8")` calls, once for each graph that Dynamo captures."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from torch import fx

from fp8_compile._torch import constants, dynamo, inductor
from fp8_compile.compiler import Compiler
from fp8_compile.config import parse_options
from fp8_compile.diagnostics import sqnr
from fp8_compile.errors import Fp8Error
from fp8_compile.runtime import session
from fp8_compile.runtime.backward import compile_backward
from fp8_compile.runtime.compiled import CompiledGraph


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
            return compile_backward(module, example_inputs, config, compiler)
        if dynamo.is_optimizer_update(module):  # its products are no layer's
            return inductor.compile_unconverted(
                module, example_inputs, compiler.settings, compiler.inner_compile
            )
        if config.debug_sqnr:
            sqnr.show_log()
        if not constants.has_parameters(module):
            return CompiledGraph(
                module, example_inputs, config, lambda _: compiler, session.current
            )
        constants.retrace_if_only_marked(module)
        module, held = constants.as_inputs(module)
        examples = [*example_inputs, *held]
        graph = CompiledGraph(module, examples, config, lambda _: compiler, session.current)
        return lambda *arguments: graph(*arguments, *held)
    except Fp8Error as error:
        return _raising(type(error), str(error))


# torch._dynamo.reset() calls this, as it does for Inductor's own backend.
fp8.reset = inductor.reset_cuda_graphs  # type: ignore[attr-defined]


def _raising(kind: type[Fp8Error], message: str) -> Callable[..., NoReturn]:
    """Raised while compiling, the error would be wrapped, or suppressed in favour of eager mode."""

    def fail(*arguments: Any) -> NoReturn:
        raise kind(message)

    return fail
