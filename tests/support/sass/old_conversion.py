"""The conversion to FP8 that ptxas 12.8 and 12.9 miscompile (triton#11111), as a known fault."""

import re

_OURS = r"tl\.inline_asm_elementwise\(\s*PTX, \S+, \[(\w+)\], ([\w.]+), .*\s*\)"


def with_old_conversion(source):
    """A kernel's source with Triton's own `y.to(fp8)` in place of our inline PTX.

    It is right in the interpreter for sm90. For sm89 it lacks the rounding to odd that it needs.
    """
    changed = re.sub(_OURS, r"\1.to(\2)", source)
    assert "inline_asm_elementwise(\n" not in changed, (
        "the conversion is no longer spelled as it was"
    )
    return changed
