"""Registering an operator: its schema, reference, traits and lowering, all in one place."""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fp8_compile._torch import lowering
from fp8_compile.hardware.targets import Target

Function = Callable[..., Any]
Expand = Callable[[fx.Node, Target], Function | None]
_library = torch.library.Library("fp8", "DEF")


class Trait(enum.Flag):
    NONE = 0
    INLINED = enum.auto()  # on a chip with FP8 its reference is traced, for Inductor to fuse
    SHARED = enum.auto()  # two calls with the same arguments are merged
    READS_MATRIX = enum.auto()  # it must see its first argument exactly as other readers do
    ON_HOST = enum.auto()  # it reads a tensor on the host, and so stays out of CUDA graphs


INLINED, SHARED, READS_MATRIX, ON_HOST = (trait for trait in Trait if trait)


class Operator(NamedTuple):
    reference: Function
    traits: Trait
    expand: Expand | None


OPERATORS: dict[Any, Operator] = {}


def define(
    fake: Function | None = None,
    traits: Trait = Trait.NONE,
    expand: Expand | None = None,
    lower: Function | None = None,
    writes: tuple[str, ...] = (),
) -> Callable[[Function], Any]:
    """Turns a plain-torch reference into `fp8::<its name>`, with its annotations as the schema.

    `fake` gives its results' shapes. `expand` may give a function to trace in place of a call.
    `lower` emits what is left in Inductor; by default, a call to the reference. `writes` names
    the arguments that it changes.
    """

    def register(reference: Function) -> Any:
        name, tags = reference.__name__, (torch.Tag.cudagraph_unsafe,) * (ON_HOST in traits)
        schema = torch.library.infer_schema(reference, mutates_args=writes, op_name=name)
        _library.define(schema.replace("SymInt", "int"), tags=tags)
        _library.impl(name, reference, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fp8::{name}", fake or reference, lib=_library)
        op = getattr(torch.ops.fp8, name).default
        lowering.register(op)(lower or functools.partial(lowering.call_eagerly, op))
        OPERATORS[op] = Operator(reference, traits, expand)
        return op

    return register


def has(node: fx.Node, trait: Trait) -> bool:
    return node.target in OPERATORS and trait in OPERATORS[node.target].traits


def expansion(node: fx.Node, target: Target) -> Function | None:
    """The function to trace in place of `node` on `target`, if any."""
    if (operator := OPERATORS.get(node.target)) is None:
        return None
    if operator.expand:
        return operator.expand(node, target)
    return operator.reference if target.native and INLINED in operator.traits else None


def first_like(first: Tensor, *rest: Any) -> Tensor:
    return torch.empty_like(first)


def no_result(*arguments: Any) -> None:
    """The fake of an operator that only writes to its arguments."""
