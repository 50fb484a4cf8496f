"""Programs from `torch.export` that multiply in FP8 without this package."""

from fp8_compile._torch import exporting
from fp8_compile.deployment.notice import warn_of_ignored_backend

exporting.before_export(warn_of_ignored_backend)
