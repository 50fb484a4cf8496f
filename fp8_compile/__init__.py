"""Train and run an unmodified PyTorch model in FP8: `torch.compile(model, backend="fp8")`."""

from torch import nn

from fp8_compile.advice.advise import Advice, advise
from fp8_compile.checkpoints.exporting.export import export_safetensors, export_weights
from fp8_compile.checkpoints.loading.load import load_safetensors
from fp8_compile.config import Config
from fp8_compile.diagnostics.records import GemmRecord
from fp8_compile.diagnostics.report import Report
from fp8_compile.distributed.fsdp import enable_fp8_all_gather
from fp8_compile.errors import Fp8Error, Fp8Warning
from fp8_compile.numerics.recipes import Cast, Delayed, Gemm, Recipe
from fp8_compile.offline.explain import Explanation, explain
from fp8_compile.runtime import names as _names
from fp8_compile.runtime import session as _session
from fp8_compile.runtime.state import load_state_dict, state_dict, with_scaling_state
from fp8_compile.storage.masters import with_master_weights
from fp8_compile.storage.parameters import dequantize_state_dict, quantize_parameters

__version__ = "0.2.0"
__all__ = [
    "Advice",
    "Cast",
    "Config",
    "Delayed",
    "Explanation",
    "Fp8Error",
    "Fp8Warning",
    "Gemm",
    "GemmRecord",
    "Recipe",
    "Report",
    "advise",
    "dequantize_state_dict",
    "enable_fp8_all_gather",
    "explain",
    "export_safetensors",
    "export_weights",
    "load_safetensors",
    "load_state_dict",
    "quantize_parameters",
    "register",
    "report",
    "reset",
    "state_dict",
    "with_master_weights",
    "with_scaling_state",
]


def report() -> Report:
    """What became of each GEMM that has run under the fp8 backend since the last `reset()`."""
    return _session.current.report()


def reset() -> None:
    """Clear the report and its measurements. Compiled code and scaling state stay."""
    _session.current.clear()


def register(model: nn.Module) -> None:
    """Give the layers of a model that is compiled block by block their full paths."""
    _names.add_root(_names.require_module(model, "register"))
    _session.current.invalidate()
