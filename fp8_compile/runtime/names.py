"""Finding a weight's place in the user's model from its identity.

Identical blocks share one compiled graph, so no name can be baked into a graph.
"""

import functools
import re
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fp8_compile._torch import dynamo
from fp8_compile.errors import ConfigError

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_registered: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Name:
    parameter: str
    is_embedding: bool = False

    @property
    def module(self) -> str:
        return re.sub(r"(^|\.)(parametrizations\.\w+\.)?[^.]+$", "", self.parameter)

    @property
    def is_adapter(self) -> bool:
        return ".lora_" in f".{self.parameter}"


def require_module(model: object, function: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"{function}() takes the model, an nn.Module, not {type(model).__name__}."
        )
    return dynamo.unwrap_compiled(model)


def without_ddp(model: nn.Module) -> nn.Module:
    is_wrapped = isinstance(model, DistributedDataParallel)
    return dynamo.unwrap_compiled(model.get_submodule("module")) if is_wrapped else model


def add_root(model: nn.Module) -> None:
    _registered[model] = None


def without_wrappers(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)


def slots(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module, str, nn.Parameter]]:
    """Each weight's path, module, attribute and tensor, under every name, without wrappers."""
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        if not nn.parameter.is_lazy(parameter) and parameter.dim() >= 2:
            yield path + name, module, name, parameter
    for name, child in module._modules.items():  # named_children would drop repeats
        if child is not None:
            is_wrapper = name in _WRAPPERS or isinstance(module, DistributedDataParallel)
            yield from slots(child, path if is_wrapper else f"{path}{name}.")


def is_linear_weight(module: nn.Module, attribute: str, weight: Tensor) -> bool:
    """Without a graph, a table that is added cannot be told from a weight but by its name."""
    is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
    is_norm = "norm" in type(module).__name__.lower()
    return weight.dim() == 2 and attribute.endswith("weight") and not (is_table or is_norm)


class Directory:
    """The weights of one model, as they are now."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.names: dict[int, list[Name]] = {}
        self.slots: dict[int, tuple[nn.Module, str]] = {}
        self.vocabulary = 0
        self._last: int | None = None
        for path, module, attribute, weight in slots(model):
            self.slots.setdefault(id(weight), (module, attribute))
            name = Name(path, isinstance(module, nn.Embedding))
            self.names.setdefault(id(weight), []).append(name)
            if name.is_embedding:
                self.vocabulary = max(self.vocabulary, weight.shape[0])
            else:
                self._last = id(weight)
        for names in self.names.values():
            names.sort(key=lambda name: name.is_embedding)  # a GEMM belongs to the tied head

    def __contains__(self, weight: Tensor) -> bool:
        return id(weight) in self.names

    def __getitem__(self, weight: Tensor) -> list[Name]:
        return self.names.get(id(weight), [])

    def __iter__(self) -> Iterator[Name]:
        return (name for names in self.names.values() for name in names)

    @functools.cached_property
    def _routers(self) -> set[nn.Module]:
        return {
            module
            for parent in self.model.modules()
            if "experts" in dict(parent.named_children())
            for name, child in parent.named_children()
            if name in ("gate", "router")
            for module in child.modules()
        }

    def is_router(self, module: nn.Module) -> bool:
        """By its name and its neighbours, for where there is no graph to tell from."""
        return module in self._routers

    def vocabulary_of(self, weight: Tensor) -> int | None:
        """For a weight that could be the head; its graph may not hold the embedding."""
        if any(name.is_embedding for name in self[weight]):
            return weight.shape[0]
        return self.vocabulary or None if id(weight) == self._last else None


def directories(weights: list[Tensor]) -> list[Directory]:
    """The registered model that holds these weights and the compiled one, the larger first."""
    registered = [Directory(model) for model in list(_registered)]
    found = [each for each in registered if any(weight in each for weight in weights)]
    found = sorted(found, key=lambda directory: -len(directory.names))[:1]
    compiled = dynamo.compiled_module()
    if compiled is not None:
        found.append(Directory(compiled))
    return sorted(found, key=lambda directory: -len(directory.names))
