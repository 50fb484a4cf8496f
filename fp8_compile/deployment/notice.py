"""The warning that `torch.export` ignores the fp8 backend."""

import warnings

from torch import nn

from fp8_compile._torch import exporting
from fp8_compile._torch.wrapper import LazyMatrix
from fp8_compile.config import Config
from fp8_compile.errors import Fp8Warning, first_few
from fp8_compile.runtime import names
from fp8_compile.runtime.planning import predict_choice


def warn_of_ignored_backend(model: nn.Module) -> None:
    """Name the plain weights of `model` that the backend would have multiplied in FP8."""
    directory = names.Directory(model)
    plain = [
        path
        for module in model.modules()
        if getattr(exporting.backend_of(module), "__module__", "") == "fp8_compile.backend"
        for path, owner, attribute, weight in names.slots(module)
        if names.is_linear_weight(owner, attribute, weight) and not isinstance(weight, LazyMatrix)
        if not predict_choice(directory, weight, Config()).reason
    ]
    if plain:
        warnings.warn(
            f'torch.export ignores backend="fp8", so {first_few(plain)} are exported in high '
            "precision. For FP8 GEMMs, call fp8_compile.quantize_parameters(model) first.",
            Fp8Warning,
            stacklevel=4,
        )
