"""What each instruction does, by family. One that starts with U does the same for a whole warp."""

from tests.support.sass.instructions import (  # noqa: F401
    access,
    control,
    conversion,
    floating,
    hopper,
    integer,
    logic,
    warp,
)
from tests.support.sass.instructions.table import look_up

__all__ = ["look_up"]
