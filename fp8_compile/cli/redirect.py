"""Sending every `torch.compile` of this process to the fp8 backend."""

import inspect
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fp8_compile import backend
from fp8_compile._torch import dynamo, fsdp, skipping
from fp8_compile.cli.startup.sitecustomize import wrap_compile
from fp8_compile.config import Config, parse_options
from fp8_compile.distributed.fsdp import enable_unasked
from fp8_compile.runtime import names, session

current: "Redirect | None" = None  # what the wrapper of `torch.compile` asks


class Redirect:
    """`options` apply to each compile, except where the program sets the same option itself."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = dict(options)
        # The options of each module that has been compiled, and of each function, by its code.
        self._compiled: weakref.WeakKeyDictionary[Any, dict[str, Any]]
        self._compiled = weakref.WeakKeyDictionary()

    def install(self) -> None:
        global current
        current = self
        session.current.take_whole_program(self.options)
        names.find_roots_unasked()
        wrap_compile(torch)
        skipping.never_compile(vars(torch.compile)["fp8_wrapper"].__code__)

    def arguments_for(self, model: Any, given: dict[str, Any]) -> dict[str, Any]:
        """The keyword arguments that compile `model` in FP8, in place of those `given`."""
        mode, own = given.get("mode"), given.get("options")
        if given.get("disable") or (mode is not None and own is not None):  # torch refuses both
            return given
        own = self._usable(dict(own or {}), given.get("backend"))
        own |= {} if mode in (None, "default") else {"mode": mode}
        self._warn_of_overruled(own)
        options = self.options | own
        if (compiled := _module_or_code(model)) is not None:
            self._compiled[compiled] = {k: v for k, v in options.items() if k != "guard_filter_fn"}
        fsdp.before_first_forward(self._gather_in_fp8)
        # `name` only labels Inductor's regions, and torch would pass it to the backend.
        kept = {key: value for key, value in given.items() if key != "name"}
        return kept | {"backend": backend.fp8, "mode": None, "options": options}

    def _usable(self, options: dict[str, Any], requested: Any) -> dict[str, Any]:
        """Another backend's options mean nothing to ours. `guard_filter_fn` is Dynamo's."""
        if requested in (None, "inductor", "fp8", backend.fp8):
            ignored = options.keys() & {"use_aoti"}
        else:
            ignored = options.keys() - {"guard_filter_fn"}
        for name in sorted(ignored):
            session.current.notices.warn_once(
                ("ignored", name),
                f"The program gives torch.compile {name!r}, which has no effect under "
                "`fp8-compile run`. If it matters, start the program with python, and compile "
                'its model with backend="fp8".',
            )
        return {name: value for name, value in options.items() if name not in ignored}

    def _warn_of_overruled(self, own: dict[str, Any]) -> None:
        for name in own.keys() & self.options.keys():
            skips_more = name == "skip" and {*Config(skip=own[name]).skip}.issuperset(
                Config(skip=self.options[name]).skip
            )
            if own[name] != self.options[name] and not skips_more:
                session.current.notices.warn_once(
                    ("overruled", name),
                    f"The program compiles with {name}={own[name]!r}, which is kept in place of "
                    f"the command line's {self.options[name]!r}. Set it in only one of them.",
                )

    def _gather_in_fp8(self, root: nn.Module) -> None:
        """Have FSDP2 gather in FP8 the weights of those parts of `root` that are compiled."""
        step = dynamo.compiled_code()  # a compiled function that is running the model
        parts: list[tuple[nn.Module, Any]] = [(root, step)]
        parts += [(each, each) for each in self._compiled if isinstance(each, nn.Module)]
        parts += [(each, _module_or_code(each.forward, as_code=True)) for each in root.modules()]
        configs: dict[nn.Module, Config] = {}
        for part, compiled in parts:
            if compiled is not None and compiled in self._compiled:
                config, _ = parse_options(self._compiled[compiled])
                configs |= dict.fromkeys(part.modules(), config)
        enable_unasked(root, configs)


def _module_or_code(model: Any, as_code: bool = False) -> Any:
    """The module that `model` is or whose method it is, or else its code; None if it has none."""
    function = inspect.unwrap(model, stop=lambda each: hasattr(each, "__self__") and not as_code)
    owner = getattr(function, "__self__", function)
    if isinstance(owner, nn.Module) and not as_code:
        return owner
    return getattr(function, "__code__", None)
