"""Applying the options to the weights of one call."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, fx, nn

from fp8_compile._torch import dynamo, fsdp
from fp8_compile._torch.dynamo import Input
from fp8_compile.config import Config
from fp8_compile.hardware.calibration import roofline_for
from fp8_compile.hardware.linears import Linear
from fp8_compile.hardware.targets import Target, detect, takes_mx_stack
from fp8_compile.ir.plan import (
    CONVERTIBLE,
    HEAD,
    MOST_EXPERTS,
    MOST_LABELS,
    NOT_LISTED,
    ROUTER,
    Choice,
    Plan,
    choose,
)
from fp8_compile.ir.sites import all_gemms
from fp8_compile.numerics import auto
from fp8_compile.numerics.auto import AUTO
from fp8_compile.numerics.recipes import Recipe, as_recipe
from fp8_compile.runtime.names import Directory, Name, directories, without_wrappers

# Only names that no ordinary last layer has: "head" and "output" are left to the graph.
_HEAD_NAMES = (
    ".lm_head", ".lm_head.decoder", ".predictions.decoder",
    ".embed_out", ".unembed", ".vocab_projector",
)  # fmt: skip


@dataclass(frozen=True)
class Layers:
    """The plan for one set of weights, and what they are called."""

    plan: Plan
    names: dict[int, list[Name]]
    prefix: str  # the path of the traced frame's module
    directories: list[Directory]
    device: torch.device | None  # of the weights, if there are any

    def name(self, weight: int, caller: str) -> Name:
        return self.names[weight][choose(dict(self.plan.weights)[weight], caller)]

    def choice(self, weight: int, caller: str) -> Choice:
        choices = dict(self.plan.weights)[weight]
        return choices[choose(choices, caller)]

    def linears_in(self, graph: fx.Graph) -> dict[str, Linear]:
        """By parameter: each layer of a rewritten graph, as the profit pass has priced it."""
        return {
            self.name(gemm.decision.weight, gemm.site.caller).parameter: gemm.decision.modelled_as
            for gemm in all_gemms(graph)
            if gemm.decision.modelled_as and gemm.decision.weight is not None
        }

    def fqn(self, weight: int | None, caller: str) -> str:
        if weight is not None:
            return self.name(weight, caller).module
        return without_wrappers(self.prefix + caller).strip(".")


def first_match(patterns: Iterable[str], names: Sequence[Name]) -> str | None:
    """A pattern may name a parameter, its module, or any module above that."""
    paths = [
        ".".join(parts[:length])
        for parts in (path.split(".") for name in names for path in name.spellings)
        for length in range(1, len(parts) + 1)
    ]
    return next((p for p in patterns if any(fnmatchcase(path, p) for path in paths)), None)


def recipe_option(config: Config, names: Sequence[Name]) -> Recipe | str:
    """That of the first pattern in `layer_recipes` that matches, or else the config's own."""
    pattern = first_match((pattern for pattern, _ in config.layer_recipes), names)
    return config.recipe if pattern is None else dict(reversed(config.layer_recipes))[pattern]


def has_a_heads_name(name: Name) -> bool:
    return f".{name.module}".endswith(_HEAD_NAMES)


def operator_plan(device: torch.device, config: Config) -> Plan:
    """The plan for a graph that has our operators in it already, and no weights to convert."""
    target = detect(device).configured(config.flavor, config.emulate, config.gemm)
    plan, verify = Plan.for_operators(target), config.verify and target.native
    return replace(plan, flavor=config.flavor, templates=config.templates, verify=verify)


def plan_layers(
    inputs: Sequence[Input],
    arguments: Sequence[Any],
    config: Config,
    target: Target | None,
    is_alone: bool,
) -> Layers:
    """`target` stands in for the device that the weights are on.

    If a layer `is_alone` in its graph, only its name can tell that it is a router.
    """
    weights = {i: arguments[i] for i, described in enumerate(inputs) if described.is_weight}
    models = directories(list(weights.values()))
    devices = [weight.device for weight in weights.values()]
    device = max(devices, key=lambda each: each.type != "cpu", default=None)
    if device is None:  # nothing can be converted, so no option can fail to fit
        target = Target("cpu", "cpu")
    else:
        target = (target or detect(device)).configured(config.flavor, config.emulate, config.gemm)
    names, choices, prefix = {}, [], None
    for index, weight in weights.items():
        relative = Name(without_wrappers(inputs[index].path))
        spellings = [directory[weight] for directory in models if weight in directory]
        names[index], *others = spellings or [[relative]]
        if prefix is None and names[index][0].parameter.endswith(relative.parameter):
            prefix = names[index][0].parameter.removesuffix(relative.parameter)
        vocabulary = next((d.vocabulary_of(weight) for d in models if weight in d), None)
        # A copy that outlived the forward pass would undo FSDP2's resharding.
        recast = any(fsdp.is_managed(d.slot(weight)[0]) for d in models if weight in d)
        is_router = is_alone and any(d.is_router(d.slot(weight)[0]) for d in models if weight in d)
        options = []
        for name in names[index]:
            same = [n for group in others for n in group if name.parameter.endswith(n.parameter)]
            choice = _choice([name, *same], weight, config, target, inputs[index].is_parameter)
            choice = replace(choice, must_gain=must_gain(choice, config, target))
            if is_router and config.convert_head is not True:
                choice = replace(choice, reason=choice.reason or ROUTER)
            if weight.device.type != device.type:  # type: ignore[union-attr]
                choice = replace(choice, reason=f"on {weight.device}, in a graph for {device}")
            module = name.module if len(names[index]) > 1 else ""
            options.append(replace(choice, module=module, vocabulary=vocabulary, recast=recast))
        choices.append((index, tuple(options)))
    plan = Plan(
        target,
        config.flavor,
        config.convert_head,
        config.all_gather,
        bool(config.debug_sqnr),
        input_count=len(inputs),
        weights=tuple(choices),
        constants=tuple(i for i, described in enumerate(inputs) if described.is_constant),
        memory=config.memory,
        templates=config.templates,
        roofline=roofline_for(target),
        convert_convolutions=config.convert_convolutions,
        verify=config.verify and target.native,
        stacks=tuple((i, n) for i, weight in weights.items() if (n := _experts_in(weight, models))),
    )
    if plan.delayed_weights and dynamo.in_reentrant_checkpoint():
        plan = replace(plan, is_repeated_in_backward=True)
    return Layers(plan, names, prefix or "", models, device)


def must_gain(choice: Choice, config: Config, target: Target) -> bool:
    """Whether the layer's GEMMs are converted only where they are modelled to gain."""
    if config.policy is None:  # emulation is for accuracy work, and converts everything
        return choice.chosen_because is not None and target.native
    return config.policy == "profitable"


def _experts_in(weight: Tensor, models: list[Directory]) -> int:
    """How many of them this rank has, if the weight could be a stack of experts; otherwise zero."""
    if any(
        type(d.slot(weight)[0]) in (nn.Conv1d, nn.ConvTranspose1d) for d in models if weight in d
    ):
        return 0  # or each channel would get a history
    count = fsdp.local(weight).shape[0] if weight.dim() == 3 else 0
    return count if isinstance(count, int) and count <= MOST_EXPERTS else 0


def predict_choice(
    directory: Directory, weight: Tensor, config: Config, target: Target | None = None
) -> Choice:
    """What the backend will choose for a weight, as far as can be told without its graph.

    `target` stands in for the device that the weight is on.
    """
    names, (module, _) = directory[weight], directory.slot(weight)
    choice = _choice(names[:1], weight, config, target or detect(weight.device), is_parameter=True)
    if choice.reason:
        return choice
    if any(name.is_embedding for name in names):
        return replace(choice, reason="an embedding, or tied to one")
    if weight.dtype not in CONVERTIBLE:
        return replace(choice, reason=f"it is {weight.dtype}")
    if config.convert_head is True:
        return choice
    if choice.is_named_head or directory.vocabulary_of(weight) == weight.shape[0] > MOST_LABELS:
        return replace(choice, reason=HEAD)
    return replace(choice, reason=ROUTER) if directory.is_router(module) else choice


def _choice(
    names: list[Name], weight: Tensor, config: Config, target: Target, is_parameter: bool
) -> Choice:
    """`names` are one name of a weight, from the registered model and from the compiled one."""
    given = recipe_option(config, names)
    if given != AUTO:
        return _choice_under(as_recipe(given), names, config, is_parameter)
    held = getattr(fsdp.local(weight), "held", None)  # a stored weight's bytes and scales
    has_mx = takes_mx_stack(target, weight.shape, weight.dtype)
    recipe, why = auto.for_plain(weight.shape, has_mx)
    if held and weight.requires_grad:
        recipe, why = auto.for_trained(held.layout, recipe, has_mx)
    elif held:
        recipe, why = auto.for_stored(held.layout, has_mx)
    return replace(_choice_under(recipe, names, config, is_parameter), chosen_because=why)


def _choice_under(recipe: Recipe, names: list[Name], config: Config, is_parameter: bool) -> Choice:
    if skipped := first_match(config.skip, names):
        return Choice(recipe, f"matches the skip pattern {skipped!r}")
    if config.only and first_match(config.only, names) is None:
        return Choice(recipe, NOT_LISTED)
    if names[0].is_adapter and first_match(config.only, names) is None:
        return Choice(recipe, "a low-rank adapter, too thin to gain from FP8")
    is_named_head = has_a_heads_name(names[0])
    if is_named_head and not config.convert_head:
        return Choice(recipe, HEAD)
    if recipe.delayed and not is_parameter:
        return Choice(recipe, "delayed scaling keeps its state with an nn.Parameter; this is none")
    # Anything but a parameter has nowhere to keep a guess. Guesses change no result.
    has_guesses = recipe.speculative if torch.is_grad_enabled() else recipe.guesses("input")
    return Choice(recipe, is_named_head=is_named_head, has_guesses=is_parameter and has_guesses)
