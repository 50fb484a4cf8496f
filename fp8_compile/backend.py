"""What `torch.compile(model, backend="fp8")` calls, once for each graph that Dynamo captures."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from torch import fx

from fp8_compile._torch import inductor
from fp8_compile.config import parse_options
from fp8_compile.diagnostics import sqnr
from fp8_compile.errors import ConfigError
from fp8_compile.pipeline import Compiler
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
        if config.debug_sqnr:
            sqnr.show_log()
        compiler = Compiler(settings)
        return CompiledGraph(module, example_inputs, config, lambda _: compiler, session.current)
    except ConfigError as error:
        return _raising(str(error))


# torch._dynamo.reset() calls this, as it does for Inductor's own backend.
fp8.reset = inductor.reset_cuda_graphs  # type: ignore[attr-defined]


def _raising(message: str) -> Callable[..., NoReturn]:
    """Raised while compiling, the error would be wrapped, or suppressed in favour of eager mode."""

    def fail(*arguments: Any) -> NoReturn:
        raise ConfigError(message)

    return fail
