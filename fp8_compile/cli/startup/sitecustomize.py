"""The wrapper of `torch.compile`, and how a process that the program starts comes to have it.

Python imports this file as `sitecustomize` in each such process. Most of them never compile, so
it imports neither torch nor fp8_compile: it waits for the process to do that.
"""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

SETTINGS = "FP8_COMPILE_RUN"  # the variable that holds the run's settings
FOLDER = os.path.dirname(os.path.abspath(__file__))
# `Module.compile` and `torch.compiler.compile` only pass the program's call on.
_ALIASES = ("torch.nn.modules.module", "torch.compiler")


def wrap_compile(torch: Any) -> None:
    """Have `torch.compile` hand the program's calls to `redirect.py`, unless it does already."""
    original = torch.compile
    if hasattr(original, "fp8_wrapper"):
        return

    @functools.wraps(original)
    def compile(model: Any = None, **arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and model is not None:
            return model  # as torch's own does within a graph
        is_redirected = _is_the_programs(sys._getframe(1), torch.compile)

        def decorate(model: Any) -> Any:
            if is_redirected and (redirect := getattr(_redirect_module(), "current", None)):
                return original(model, **redirect.arguments_for(model, arguments))
            return original(model, **arguments)

        return decorate if model is None else decorate(model)

    vars(compile)["fp8_wrapper"] = compile  # `functools.wraps` hands it on to later wrappers
    torch.compile = compile


def _is_the_programs(caller: FrameType, compile: Any) -> bool:
    """False for a call of torch's own, as in `torch.cond`, or of ours: each needs its backend."""
    wrappers = []  # Lightning puts one of its own around ours
    while compile is not None:
        wrappers.append(getattr(compile, "__code__", None))
        compile = getattr(compile, "__wrapped__", None)
    while caller.f_back and caller.f_code in wrappers:
        caller = caller.f_back
    module = str(caller.f_globals.get("__name__"))
    return module in _ALIASES or not module.startswith(("torch.", "fp8_compile."))


@functools.cache
def _redirect_module() -> Any:
    try:
        return importlib.import_module("fp8_compile.cli.redirect")
    except ImportError as error:
        print(
            f"fp8-compile: Process {os.getpid()} runs in high precision, as it cannot import "
            f"fp8_compile: {error}. Install it for {sys.executable}.",
            file=sys.stderr,
        )
        return None


class _AfterImport:
    """A finder for `sys.meta_path` that calls `action` on a module once it has been imported."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action, self._is_searching = name, action, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.origin and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a zip file has one loader for all
                    self._action(module)

            vars(spec.loader)["exec_module"] = execute_and_act
        return spec


def _join_the_run(settings: str, package: ModuleType) -> None:
    importlib.import_module("fp8_compile.cli.run").join(settings)


def _import_the_shadowed_sitecustomize() -> None:
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != FOLDER]
    this = sys.modules.pop("sitecustomize")
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(sys.modules.setdefault, "sitecustomize", this)
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")


if __name__ == "sitecustomize":
    if SETTINGS in os.environ:
        if "torch" in sys.modules:  # a .pth file has imported it
            wrap_compile(sys.modules["torch"])
        sys.meta_path.insert(0, _AfterImport("torch", wrap_compile))
        join = functools.partial(_join_the_run, os.environ[SETTINGS])
        sys.meta_path.insert(0, _AfterImport("fp8_compile", join))
    _import_the_shadowed_sitecustomize()
