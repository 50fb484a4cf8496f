"""`--override fp8_compile.titan.compile_blocks`, for torchtitan 0.4, which compiles no linear."""

from typing import Any

from torchtitan.config import Configurable, derive, override
from torchtitan.models.common.decoder import TransformerBlock
from torchtitan.models.common.linear.hi_mid_lo_linear import HiMidLoLinear

from fp8_compile.backend import fp8
from fp8_compile.config import parse_options
from fp8_compile.runtime import session


@override(target=TransformerBlock.Config, description="Compile each block in FP8")  # type: ignore[untyped-decorator]
def compile_blocks(config: Any) -> Any:
    """The config of the same block, compiled. `fp8-compile run` gives it its options."""
    for _, part, _, _ in config.traverse(Configurable.Config, recurse=True):
        if getattr(part, "inplace_wgrad_accum", False):  # torchtitan refuses to trace that
            part.inplace_wgrad_accum = False
    plain: Any = type(config)

    class CompiledBlockConfig(plain):  # type: ignore[misc]
        def build(self, **arguments: Any) -> Any:
            block = super().build(**arguments)
            block.compile(backend=fp8, options=_sparing_precise_layers(block))
            return block

    return derive(config, CompiledBlockConfig)


def _sparing_precise_layers(block: Any) -> dict[str, Any]:
    """Options that also skip the layers which torchtitan computes in float32, such as routers."""
    precise = [path for path, each in block.named_modules() if isinstance(each, HiMidLoLinear)]
    given, _ = parse_options(session.current.program_options)
    return {"skip": [*given.skip, *precise]} if precise else {}
