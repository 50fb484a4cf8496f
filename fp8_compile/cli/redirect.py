"""Sending every `torch.compile` of this process to the fp8 backend."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import distributed, fx

from fp8_compile import backend
from fp8_compile._torch.stance import ForcedBackend, Request
from fp8_compile.runtime import names, session


class Redirect:
    """`options` apply to each compile, except where the program sets the same option itself."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = dict(options)
        self.graph_count = 0
        self._rank: int | None = None
        self._forced = ForcedBackend(self._compile)

    def install(self) -> None:
        session.current.take_whole_program(self.options)
        names.find_roots_unasked()
        self._forced.install()

    @property
    def is_installed(self) -> bool:
        """False once the program has set a stance of its own."""
        return self._forced.is_installed

    @property
    def rank(self) -> int:
        """This process's rank, also before its process group is made and after it is destroyed."""
        announced = os.environ.get("RANK", "")
        return self._rank if self._rank is not None else int(announced.isdecimal() and announced)

    def _compile(
        self, module: fx.GraphModule, inputs: Sequence[Any], request: Request
    ) -> Callable[..., Any]:
        self.graph_count += 1
        if distributed.is_available() and distributed.is_initialized():
            self._rank = distributed.get_rank()
        own, ignored = request.options, list(request.dropped)
        if request.backend not in (None, backend.fp8):  # its options mean nothing to Inductor
            ignored += [name for name in own if name != "mode"]
            own = {name: value for name, value in own.items() if name == "mode"}
        warn = session.current.notices.warn_once
        for name in ignored:
            warn(
                ("ignored", name),
                f"The program gives torch.compile {name!r}, which has no effect under "
                "`fp8-compile run`. If it matters, start the program with python, and compile "
                'its model with backend="fp8".',
            )
        for name in own.keys() & self.options.keys():
            if own[name] != self.options[name]:
                warn(
                    ("overruled", name),
                    f"The program compiles with {name}={own[name]!r}, which is kept in place of "
                    f"the command line's {self.options[name]!r}. Set it in only one of them.",
                )
        return backend.fp8(module, inputs, options=self.options | own)
