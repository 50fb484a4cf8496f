"""Running a script or a module in this process, as `python` would run it."""

import builtins
import importlib.machinery
import importlib.util
import os
import pkgutil
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType, TracebackType
from typing import Any

from fp8_compile.errors import ConfigError


class Program:
    """The program that `python *command` names. Raises a ConfigError if there is none."""

    def __init__(self, command: Sequence[str]) -> None:
        self.is_module = bool(command) and command[0] == "-m"
        if len(command) <= self.is_module:
            raise ConfigError(
                "There is no program to run. Give a script or a module, as in "
                "`fp8-compile run train.py ARGS` or `fp8-compile run -m module ARGS`."
            )
        self.name, *self.arguments = command[self.is_module :]
        self._spec: ModuleSpec | None = None
        if self.is_module:
            return
        if not os.path.exists(self.name):
            self.name = _installed_script(self.name) or self.name
        if archive := pkgutil.get_importer(os.path.abspath(self.name)):  # a folder or a zip file
            self._spec = archive.find_spec("__main__")
            if self._spec is None:
                raise ConfigError(f"{self.name} has no __main__.py. Give the script itself.")
        elif not os.access(self.name, os.R_OK):
            raise ConfigError(
                f"Cannot read {self.name}. Give the path of a Python script, a command that is "
                "one, such as torchrun, or -m and a module."
            )

    def prepare(self) -> None:
        """Set `sys.argv` and `sys.path`, and find a module, which imports the packages above it."""
        sys.argv = ["-m" if self.is_module else self.name, *self.arguments]
        if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
            script_folder = os.path.dirname(os.path.realpath(self.name))
            sys.path[0] = os.getcwd() if self.is_module else script_folder  # in place of our own
        if self.is_module:
            self._spec = _runnable(self.name)
            sys.argv[0] = str(self._spec.origin)
        elif self._spec:
            sys.path[0] = os.path.abspath(self.name)

    def run(self) -> None:
        """Execute it as `__main__`, which it stays: its threads and exit handlers may pickle."""
        main, spec = ModuleType("__main__"), self._spec
        path = str(spec.origin) if spec else os.path.abspath(self.name)
        is_bytecode = path.endswith(".pyc")
        loaders = importlib.machinery.SourceFileLoader, importlib.machinery.SourcelessFileLoader
        loader: Any = spec.loader if spec else loaders[is_bytecode]("__main__", path)
        vars(main).update(
            __file__=path, __spec__=spec, __loader__=loader, __builtins__=builtins,
            __package__=spec and spec.parent, __cached__=spec and spec.cached, __annotations__={},
        )  # fmt: skip
        sys.modules["__main__"] = main
        if spec or is_bytecode:
            code = loader.get_code(spec.name if spec else "__main__")
        else:  # the loader would leave a __pycache__
            code = compile(loader.get_data(path), path, "exec", dont_inherit=True)
        exec(code, vars(main))


def _installed_script(name: str) -> str | None:
    """The path of a command that is a Python script, as torchrun and accelerate are."""
    path = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if not (path and os.access(path, os.R_OK)):
        return None
    with open(path, "rb") as script:
        start = script.readline(4096) + script.readline(4096)  # a long path is on the second line
    return path if start.startswith(b"#!") and b"python" in start else None


def _runnable(name: str) -> ModuleSpec:
    try:
        spec = importlib.util.find_spec(name) if name[:1] not in ("", ".") else None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # one of its packages needs another
            raise
        spec = None
    if spec is None:
        raise ConfigError(
            f"There is no module {name!r} to run. Install it, or run this from the folder that "
            "holds it. A script is given without -m."
        )
    return spec if spec.submodule_search_locations is None else _runnable(f"{name}.__main__")


def hide_launcher_frames() -> None:
    """Have the traceback of the exception that is ending the process start in the program."""
    hook = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        sys.excepthook, step = hook, trace
        while step:
            if step.tb_frame.f_globals is globals():
                trace = step.tb_next
            step = step.tb_next
        hook(kind, error.with_traceback(trace), trace)

    sys.excepthook = show
