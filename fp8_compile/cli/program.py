"""Running a script or a module in this process, as `python` would run it.

The public functions of `runpy` take `__main__` away when its code returns, though threads and exit
handlers may still pickle its classes. So this calls the private ones that `python -m` calls.
"""

import builtins
import io
import os
import pkgutil
import runpy
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType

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
        if self.is_module:
            return
        if not os.path.exists(self.name):
            self.name = _installed_script(self.name) or self.name
        self._archive = pkgutil.get_importer(os.path.abspath(self.name))  # a folder or a zip file
        if self._archive and not self._archive.find_spec("__main__"):
            raise ConfigError(f"{self.name} has no __main__.py. Give the script itself.")
        if not self._archive and not os.access(self.name, os.R_OK):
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
            try:
                runpy._get_module_details(self.name, runpy._Error)  # type: ignore[attr-defined]
            except runpy._Error as error:  # type: ignore[attr-defined]
                raise ConfigError(
                    f"There is no module {self.name!r} to run ({error}). Install it, or run this "
                    "from the folder that holds it. A script is given without -m."
                ) from error
        elif self._archive:
            sys.path[0] = os.path.abspath(self.name)

    def run(self) -> None:
        """Execute it as `__main__`, which it stays."""
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        if self.is_module or self._archive:
            name = self.name if self.is_module else "__main__"
            runpy._run_module_as_main(name, alter_argv=self.is_module)  # type: ignore[attr-defined]
            return
        path = os.path.abspath(self.name)
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        data = loader.get_data(path)  # the loader's own `get_code` would leave a __pycache__
        exec(pkgutil.read_code(io.BytesIO(data)) or compile(data, path, "exec"), vars(main))


def _installed_script(name: str) -> str | None:
    """The path of a command that is a Python script, as torchrun and accelerate are."""
    path = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if not (path and os.access(path, os.R_OK)):
        return None
    with open(path, "rb") as script:
        start = script.readline(4096) + script.readline(4096)  # a long path is on the second line
    return path if start.startswith(b"#!") and b"python" in start else None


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
