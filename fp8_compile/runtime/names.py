"""Finding a weight's place in the user's model from its identity.

Identical blocks share one compiled graph, so no name can be baked into a graph.
"""

import functools
import gc
import re
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn
from torch.nn.parallel import DistributedDataParallel

from fp8_compile._torch import dynamo
from fp8_compile.errors import ConfigError

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_registered: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
# Kept, as listing a whole model for each of its blocks would take quadratic time.
_directories: weakref.WeakKeyDictionary[nn.Module, "Directory"] = weakref.WeakKeyDictionary()
_finds_roots = False


@dataclass(frozen=True)
class Name:
    parameter: str
    is_embedding: bool = False

    @property
    def module(self) -> str:
        return re.sub(r"(^|\.)(parametrizations\.\w+\.)?[^.]+$", "", self.parameter)

    @property
    def spellings(self) -> set[str]:
        """Its path, and the one that it had before PEFT wrapped the model and the layer."""
        earlier = self.parameter.removeprefix("base_model.model.").replace(".base_layer.", ".")
        return {self.parameter, earlier}

    @property
    def is_adapter(self) -> bool:
        return ".lora_" in f".{self.parameter}"


def require_module(model: object, function: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"{function}() takes the model, an nn.Module, not {type(model).__name__}."
        )
    return dynamo.unwrap_compiled(model)


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside torch's wrappers: for data parallelism, compiling and checkpointing."""
    is_parallel = isinstance(model, DistributedDataParallel | nn.DataParallel)
    inner = [x for name, x in model.named_children() if is_parallel or name in _WRAPPERS]
    return unwrapped(inner[0]) if inner else model


def add_root(model: nn.Module) -> None:
    _registered[model] = None
    _directories.pop(model, None)


def roots() -> list[nn.Module]:
    """The models that have been registered or found."""
    return list(_registered)


def find_roots_unasked() -> None:
    """From now on, name an unregistered weight from the largest module that holds it."""
    global _finds_roots
    _finds_roots = True


def _largest_holder(weights: list[Tensor]) -> nn.Module | None:
    """Search all live objects, as a module does not know its parent and may be run without it."""
    wanted = {id(weight) for weight in weights if isinstance(weight, nn.Parameter)}
    if not wanted:
        return None
    # By type, as isinstance would wake lazy proxies. A graph may hold weights too.
    found = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    modules = [m for m in found if "_modules" in vars(m) and not isinstance(m, fx.GraphModule)]
    children = {id(child) for module in modules for child in module._modules.values()}
    roots = (module for module in modules if id(module) not in children)
    held = {root: [id(weight) for *_, weight in _walk(root)] for root in roots}
    holders = [root for root, identities in held.items() if wanted.intersection(identities)]
    return max(holders, key=lambda root: len(held[root]), default=None)


def without_wrappers(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)


def slots(module: nn.Module) -> Iterator[tuple[str, nn.Module, str, nn.Parameter]]:
    """Each weight's path, module, attribute and tensor, under every name, without wrappers."""
    return ((path, owner, name, weight) for path, _, owner, name, weight in _walk(module))


def _walk(
    module: nn.Module, path: str = "", route: tuple[str, ...] = ()
) -> Iterator[tuple[str, tuple[str, ...], nn.Module, str, nn.Parameter]]:
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        if not nn.parameter.is_lazy(parameter) and parameter.dim() >= 2:
            yield path + name, route, module, name, parameter
    for name, child in module._modules.items():  # named_children would drop repeats
        if child is not None:
            is_wrapper = name in _WRAPPERS or isinstance(module, DistributedDataParallel)
            yield from _walk(child, path if is_wrapper else f"{path}{name}.", (*route, name))


def in_compiled_modules(model: nn.Module) -> Iterator[list[Name]]:
    """For each linear weight in a compiled part of `model`, its names in both."""
    for prefix, module in model.named_modules():
        if dynamo.is_compiled(module):
            for path, owner, attribute, weight in slots(module):
                if is_linear_weight(owner, attribute, weight):
                    yield [Name(without_wrappers(f"{prefix}.{path}").lstrip(".")), Name(path)]


def is_linear_weight(module: nn.Module, attribute: str, weight: Tensor) -> bool:
    """Whether `weight` looks like a linear's, going by its name and module rather than a graph."""
    is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
    is_norm = "norm" in type(module).__name__.lower()
    return weight.dim() == 2 and attribute.endswith("weight") and not (is_table or is_norm)


def is_expert_stack(path: str, module: nn.Module, weight: Tensor) -> bool:
    """Whether `weight` looks like a matrix for each expert. A convolution's or a bias does not."""
    *owner, attribute = path.split(".")[-2:]
    kind = type(module).__name__.lower()
    is_named = "expert" in f"{owner} {attribute} {kind}".lower()
    is_other = re.search("conv|norm|embed|bias|pos|token", f"{attribute} {kind}")
    return weight.dim() == 3 and min(weight.shape[1:]) > 1 and is_named and not is_other


@dataclass(eq=False)
class _Entry:
    """One weight, by where it is held. FSDP2 puts other tensors there during each step."""

    names: list[Name]
    routes: list[tuple[tuple[str, ...], str]]  # the children to go through, and the attribute


class Directory:
    """The weights of one model. It holds nothing of the model, and checks what it looks up."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._by_weight: dict[int, _Entry] = {}
        self._by_slot: dict[tuple[int, str], _Entry] = {}
        self.names: list[Name] = []
        self.vocabulary = 0
        self._last: _Entry | None = None
        for path, route, module, attribute, weight in _walk(model):
            entry = self._by_weight.setdefault(id(weight), _Entry([], []))
            self._by_slot[id(module), attribute] = entry
            name = Name(path, isinstance(module, nn.Embedding))
            self.names.append(name)
            entry.names.append(name)
            entry.routes.append((route, attribute))
            if name.is_embedding:
                self.vocabulary = max(self.vocabulary, weight.shape[0])
            else:
                self._last = entry
        for entry in self._by_weight.values():
            entry.names.sort(key=lambda name: name.is_embedding)  # a GEMM belongs to the tied head

    @property
    def model(self) -> nn.Module:
        model = self._model()
        assert model is not None
        return model

    def _module(self, route: tuple[str, ...]) -> Any:
        module: Any = self.model
        for name in route:
            module = None if module is None else module._modules.get(name)
        return module

    def _entry(self, weight: Tensor) -> _Entry | None:
        entry = self._by_weight.get(id(weight))
        for route, attribute in entry.routes if entry else ():
            if getattr(self._module(route), "_parameters", {}).get(attribute) is not weight:
                return None
        return entry

    def finds(self, weight: Tensor, slot: tuple[nn.Module, str] | None) -> bool:
        """Whether it knows `weight`, perhaps only by the `slot` that it has been put in."""
        if slot and (entry := self._by_slot.get((id(slot[0]), slot[1]))):
            if self._entry(weight) not in (None, entry):  # they have been tied since
                return False
            self._by_weight[id(weight)] = entry
        return weight in self

    def __contains__(self, weight: Tensor) -> bool:
        return self._entry(weight) is not None

    def __getitem__(self, weight: Tensor) -> list[Name]:
        entry = self._entry(weight)
        return entry.names if entry else []

    def slot(self, weight: Tensor) -> tuple[nn.Module, str]:
        route, attribute = self._by_weight[id(weight)].routes[0]
        return self._module(route), attribute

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
        """Whether its name and its neighbours make `module` an expert router. Needs no graph."""
        return module in self._routers

    def vocabulary_of(self, weight: Tensor) -> int | None:
        """The vocabulary size, if `weight` could be the head. Its graph may lack the embedding."""
        if any(name.is_embedding for name in self[weight]):
            return weight.shape[0]
        return self.vocabulary or None if self._entry(weight) is self._last else None


def directories(weights: list[Tensor]) -> list[Directory]:
    """The registered model that holds these weights and the compiled one, the larger first."""
    compiled = dynamo.compiled_module()
    own = [] if compiled is None else [_directory(compiled, weights, [])]
    registered = [_directory(model, weights, own) for model in list(_registered)]
    found = [each for each in registered if any(weight in each for weight in weights)]
    if _finds_roots and not found and (holder := _largest_holder(weights)) is not None:
        root = dynamo.unwrap_compiled(holder)
        _registered[root] = None
        found = [_directory(root, weights, own)]
    found = sorted(found, key=lambda directory: -len(directory.names))[:1]
    return sorted(found + own, key=lambda directory: -len(directory.names))


def _directory(model: nn.Module, weights: list[Tensor], others: list[Directory]) -> Directory:
    """The one that has been kept, if it knows the weights. `others` may know their slots."""
    kept = _directories.get(model)
    parameters = [weight for weight in weights if isinstance(weight, nn.Parameter)]
    places = ((x, next((each.slot(x) for each in others if x in each), None)) for x in parameters)
    if kept is None or not all(kept.finds(weight, slot) for weight, slot in places):
        _directories[model] = Directory(model)
    return _directories[model]
