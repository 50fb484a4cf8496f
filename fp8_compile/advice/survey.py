"""Running a copy of the model in high precision, and trying each recipe on each GEMM's operands."""

import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from fp8_compile import pipeline
from fp8_compile._torch import nodes, sandbox
from fp8_compile.compiler import Compiler
from fp8_compile.config import Config
from fp8_compile.diagnostics.records import GemmRecord
from fp8_compile.errors import ConfigError
from fp8_compile.hardware.linears import Linear
from fp8_compile.numerics import auto, trials
from fp8_compile.numerics.layouts import Layout
from fp8_compile.numerics.recipes import (
    OPERANDS,
    RECIPE_NAMES,
    SPECULATIVE_NAMES,
    Recipe,
    as_recipe,
    fewest_bits,
)
from fp8_compile.runtime import names
from fp8_compile.runtime.compiled import CompiledGraph
from fp8_compile.runtime.planning import Layers
from fp8_compile.runtime.session import Session

# These stand in for tensorwise if the user asks for them.
_ONE_PASS = ("delayed", *SPECULATIVE_NAMES)
CANDIDATES = {name: Recipe.named(name) for name in RECIPE_NAMES if name not in _ONE_PASS}
WeightGemm = tuple[str, str]  # a parameter's name, and one of its GEMMs


@dataclass
class Trial:
    """One GEMM of one weight, over all of its calls."""

    shape: tuple[int, int, int]  # of its largest call; rows, contraction and columns
    experts: int
    in_graph: Linear | None = None  # its layer, as the report would price it
    calls: int = 0
    flops: int = 0
    sqnr_db: dict[str, float] = field(default_factory=dict)  # by recipe, in the worst call
    # Of an output GEMM, by recipe: the variance that it adds to the loss of a single token.
    loss_noise: dict[str, float] = field(default_factory=dict)


class Survey:
    def __init__(self, config: Config, tries_nvfp4: bool) -> None:
        self.config = replace(
            config, recipe="tensorwise", layer_recipes=(), debug_sqnr=True, emulate=True,
            convert_head=config.convert_head is True,  # a layer is priced by its output GEMM
            policy="all",
        )  # fmt: skip
        self.candidates = {
            name: x for name, x in CANDIDATES.items() if tries_nvfp4 or fewest_bits(x) == 8
        }
        self.asked = {is_stack: asked_recipe(config, is_stack) for is_stack in (False, True)}
        self.session = Session(is_real_run=False, surveyor=self._inspect)
        self.trials: dict[str, dict[str, Trial]] = {}  # by parameter and GEMM
        self.loss = 0.0
        self.stacks: dict[str, int] = {}  # the weights that hold several matrices, and how many
        self._linears: dict[str, Linear] = {}

    def run(
        self,
        model: nn.Module,
        inputs: Sequence[Any],
        kwargs: Mapping[str, Any],
        loss_fn: Callable[[Any], Tensor] | None,
    ) -> None:
        model, inputs, kwargs = sandbox.cloned(model, inputs, dict(kwargs))
        _require_own_forward(model)
        self.stacks = {path: x.shape[0] for path, _, _, x in names.slots(model) if x.dim() > 2}
        with sandbox.isolated(model, self._backend) as call:
            output = call(*inputs, **kwargs)
            loss = _checked(loss_fn(output)) if loss_fn else _own_loss(output)
            leaves = [*model.parameters(), *nodes.tree_leaves((inputs, kwargs))]
            wanted = [x for x in leaves if isinstance(x, Tensor) and x.requires_grad]
            if loss is not None and loss.requires_grad and wanted:
                _differentiate(loss, wanted)
                self.loss = loss.item()

    def _backend(self, module: fx.GraphModule, examples: Sequence[Any]) -> CompiledGraph:
        return CompiledGraph(module, examples, self.config, self._compiler, self.session)

    def _compiler(self, layers: Layers) -> Compiler:
        def observe(graph: fx.Graph) -> None:
            self._linears |= layers.linears_in(graph)

        settings = {"pattern_matcher": False, "shape_padding": False}
        return Compiler(settings, sandbox.run_eagerly, observe, joint=pipeline.SURVEY)

    def _inspect(
        self,
        key: Hashable,
        roles: Sequence[str],
        left: Tensor,
        right: Tensor,
        ends: Tensor | None,
        gradient: Tensor | None,
    ) -> None:
        record = self.session.ledger.records[key]
        is_flipped = tuple(roles) != OPERANDS[record.gemm]
        products = [pair[:: -1 if is_flipped else 1] for pair in trials.products(left, right, ends)]
        operands = [(a, b) for a, b in products if a.numel() and b.numel()]
        if not operands:
            return
        width, depth = operands[0][1].shape
        shape = sum(len(a) for a, _ in operands), depth, width
        name, gemm = weight_gemm_of(record)
        new = Trial(shape, len(products), self._linears.get(name))
        trial = self.trials.setdefault(name, {}).setdefault(gemm, new)
        pairs = self._pairs(gemm, trial)
        if gradient is None:
            trial.shape, trial.calls = max(trial.shape, shape, key=math.prod), trial.calls + 1
            trial.flops += sum(2 * a.numel() * len(b) for a, b in operands)
            sqnrs = trials.sqnrs_db(operands, set(pairs.values()), by_token=gemm == "output")
            _require_finite(record, sqnrs.values())
            for recipe, pair in pairs.items():
                trial.sqnr_db[recipe] = min(sqnrs[pair], trial.sqnr_db.get(recipe, math.inf))
        # A hand-written backward pass may have been matched with another call of its layer.
        elif gradient.shape[1] == width and len(gradient) >= shape[0]:
            noises = trials.loss_noises(operands, set(pairs.values()), gradient[: shape[0]])
            for recipe, pair in pairs.items():
                # As a mean over tokens, the loss moves by a token's change over their number.
                trial.loss_noise[recipe] = (
                    trial.loss_noise.get(recipe, 0.0) + shape[0] * noises[pair]
                )

    def _pairs(self, gemm: str, trial: Trial) -> dict[str, trials.Pair]:
        pairs, candidates, asked = {}, dict(self.candidates), self.asked[trial.experts > 1]
        if trial.in_graph and trial.in_graph.is_stored_in_nvfp4:
            candidates["nvfp4"] = CANDIDATES["nvfp4"]
        if asked.speculative:  # on one batch, delayed scaling is tensorwise
            candidates["tensorwise"] = named_speculative(asked)
        for name, recipe in candidates.items():
            a, b = recipe.casts(gemm).values()
            if a and b:
                flavor = self.config.flavor
                pairs[name] = Layout.of(a, recipe, flavor), Layout.of(b, recipe, flavor)
        return pairs


def asked_recipe(config: Config, is_stack: bool = False) -> Recipe:
    """The recipe that `config` gives an ordinary linear layer, or experts, on an H100."""
    picked = auto.EXPERTS if is_stack else auto.LINEAR
    return picked.recipe if config.recipe == auto.AUTO else as_recipe(config.recipe)


def named_speculative(asked: Recipe) -> Recipe:
    """The recipe that is advised in place of tensorwise, if a speculative one was `asked` for."""
    return Recipe.named(asked.name if asked.name in SPECULATIVE_NAMES else "speculative")


def weight_gemm_of(record: GemmRecord) -> WeightGemm:
    return record.parameter or "", record.gemm


def _require_own_forward(copied: nn.Module) -> None:
    for path, module in copied.named_modules():
        if inspect.isfunction(vars(module).get("forward")):
            raise ConfigError(
                f"The forward of {path or 'the model'} has been replaced by a function, through "
                "which advise()'s copy would run the original. Call advise() before replacing it."
            )


def _differentiate(loss: Tensor, wanted: list[Tensor]) -> None:
    """Run the backward pass as far as `wanted`. `backward` would reach `loss_fn`'s parameters."""
    if not loss.isfinite():
        raise ConfigError(f"The loss is {loss.item()}. Give advise() a batch where it is finite.")
    try:
        gradients = torch.autograd.grad(loss, wanted, allow_unused=True)
    except RuntimeError as error:
        if "use_reentrant" not in str(error):
            raise
        raise ConfigError(
            "advise() cannot measure through reentrant checkpointing. Pass use_reentrant=False."
        ) from error
    if all(each is None for each in gradients):
        raise ConfigError("The loss does not depend on the model. Compute it from its output.")


def _require_finite(record: GemmRecord, sqnrs: Iterable[float]) -> None:
    if any(map(math.isnan, sqnrs)):
        raise ConfigError(
            f"The {record.gemm} GEMM of {record.parameter!r} gets a NaN or an infinity in high "
            "precision. Give advise() a batch on which the model and its gradients are finite."
        )


def _own_loss(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    return loss if isinstance(loss, Tensor) and loss.dim() == 0 else None


def _checked(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = tuple(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
        raise ConfigError(
            f"loss_fn must turn the model's output into a scalar tensor, not {found}."
        )
    if not loss.requires_grad:
        raise ConfigError(
            "The result of loss_fn needs no gradient, so there is no backward pass to measure. "
            "Call advise() outside torch.no_grad(), on trainable weights, or give no loss_fn."
        )
    return loss
