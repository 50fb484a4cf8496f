"""`--override fp8_compile.titan.compile_blocks`, for torchtitan 0.4, which compiles no linear."""

from typing import Any

from torchtitan.config import Configurable, derive, override
from torchtitan.models.common.decoder import TransformerBlock

from fp8_compile.backend import fp8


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
            block.compile(backend=fp8)
            return block

    return derive(config, CompiledBlockConfig)
