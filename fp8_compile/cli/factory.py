"""Models that the user's own function makes, named as `module:factory`."""

import importlib.util
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

from torch import nn

from fp8_compile.errors import ConfigError

Workload = tuple[nn.Module, tuple[Any, ...], dict[str, Any]]  # a model and its arguments


def is_factory(name: str) -> bool:
    return bool(re.fullmatch(r".+:[^\W\d]\w*", name)) and not os.path.exists(name)


def _from_file(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location("fp8_compile_factory", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def for_command(given: Namespace, refused_flags: Iterable[str]) -> Workload:
    for flag in refused_flags:
        if getattr(given, flag):
            raise ConfigError(
                f"--{flag.replace('_', '-')} is for Hugging Face models. Set it in the factory."
            )
    model, inputs, kwargs = make(given.model)
    return model.eval() if given.inference else model, inputs, kwargs


def make(name: str) -> Workload:
    path, _, function = name.rpartition(":")
    folder, module_name = os.path.split(path.removesuffix(".py"))
    if path.endswith(".py") and not os.path.isfile(path):
        raise ConfigError(f"There is no file {path}. Give module:factory or file.py:factory.")
    sys.path.insert(0, os.path.abspath(folder))  # as `python -m` does
    try:
        if path.endswith(".py"):  # by its path, since another module may have its name
            module = _from_file(path)
        else:
            module = importlib.import_module(module_name.lstrip(".") or path)
    except ModuleNotFoundError as error:
        is_own = f"{module_name}.".startswith(f"{error.name}.")
        remedy = "Run this from the folder that holds it" if is_own else f"Install {error.name}"
        raise ConfigError(f"Cannot import {module_name}: {error}. {remedy}.") from error
    if not callable(factory := getattr(module, function, None)):
        raise ConfigError(f"{module_name} has no function {function}. Give module:factory.")
    made = factory()
    model, *inputs = made if isinstance(made, tuple) and made else [made]
    if not isinstance(model, nn.Module) or not inputs:
        raise ConfigError(
            f"{name} must return the model and its inputs, as in `return model, x`. "
            f"It returned {type(made).__name__}."
        )
    if len(inputs) == 1 and isinstance(inputs[0], tuple):
        inputs = list(inputs[0])
    kwargs = dict(inputs.pop()) if inputs and isinstance(inputs[-1], Mapping) else {}
    return model, tuple(inputs), kwargs
