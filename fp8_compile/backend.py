"""What `torch.compile(model, backend="fp8")` calls, once for each graph that Dynamo captures."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from torch import fx

from fp8_compile._torch import dynamo, inductor
from fp8_compile.compiler import Compiler
from fp8_compile.config import parse_options
from fp8_compile.diagnostics import sqnr
from fp8_compile.errors import ConfigError, Fp8Error
from fp8_compile.runtime import session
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
        if next(module.parameters(), None) is not None:
            if dynamo.is_optimizer_step():  # it has no layer to convert
                return inductor.compile_unconverted(
                    module, example_inputs, compiler.settings, compiler.inner_compile
                )
            dynamo.retrace_with_parameters_as_inputs(module)
            raise ConfigError(
                "Dynamo has made the parameters constants of the graph, as it does when "
                "torch._inductor.config.freezing is set. Unset that, and pass "
                "options={'freezing': True} instead. It also does so when one graph reads an "
                "optimizer's param_groups and runs the model; compile those apart."
            )
        if config.debug_sqnr:
            sqnr.show_log()
        return CompiledGraph(module, example_inputs, config, lambda _: compiler, session.current)
    except Fp8Error as error:
        return _raising(type(error), str(error))


# torch._dynamo.reset() calls this, as it does for Inductor's own backend.
fp8.reset = inductor.reset_cuda_graphs  # type: ignore[attr-defined]


def _raising(kind: type[Fp8Error], message: str) -> Callable[..., NoReturn]:
    """Raised while compiling, the error would be wrapped, or suppressed in favour of eager mode."""

    def fail(*arguments: Any) -> NoReturn:
        raise kind(message)

    return fail
