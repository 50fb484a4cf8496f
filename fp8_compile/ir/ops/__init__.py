"""The `fp8` operators, under one name as in `torch.ops.fp8`. `registry.py` says how to add one."""

from fp8_compile.ir.ops.casts import *
from fp8_compile.ir.ops.epilogues import *
from fp8_compile.ir.ops.gathers import *
from fp8_compile.ir.ops.histories import *
from fp8_compile.ir.ops.launching import *
from fp8_compile.ir.ops.probes import *
from fp8_compile.ir.ops.products import *
from fp8_compile.ir.ops.programs import *
from fp8_compile.ir.ops.registry import *
from fp8_compile.ir.ops.vendor_gemms import *
from fp8_compile.ir.ops.weights import *
