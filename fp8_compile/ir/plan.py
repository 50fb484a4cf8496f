"""Everything that the passes are told. Its text is part of the compile cache's key."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch

from fp8_compile.hardware.roofline import Roofline
from fp8_compile.hardware.targets import Target
from fp8_compile.numerics.recipes import Recipe

CONVERTIBLE = (torch.float32, torch.bfloat16, torch.float16)
MOST_EXPERTS = 1024
MOST_LABELS = 16  # an embedding this small holds classes or segments, not tokens
HEAD = "vocabulary head; set convert_head=True to convert it"
EXACT_LOGITS = "vocabulary head; convert_head='gradients' keeps its logits exact"
CONVOLUTION = "a convolution; only matrix products are converted"
NOT_LISTED = "matches no pattern in only"
ROUTER = "feeds topk, as an expert router does; set convert_head=True to convert it"
SURVEYED = "only measured, for advise()"
SLOWER = "modelled to be slower in FP8"  # how the reasons of the profit pass begin
GATHER_IS_OFF = "all_gather is False"
ALSO_READ_EXACTLY = "another consumer needs the gathered value"
NO_SMALLER = "its FP8 copies together are no smaller"


@dataclass(frozen=True)
class Choice:
    """What the options say about a weight under one of its names."""

    recipe: Recipe
    reason: str | None = None  # why it stays in high precision
    module: str = ""  # its module's path, if the weight has several names
    vocabulary: int | None = None  # the model's vocabulary size, if this might be its head
    is_named_head: bool = False
    has_guesses: bool = False  # whether the graph takes its guesses as an input
    recast: bool = False  # in the backward pass, rather than save an FP8 copy for it
    must_gain: bool = False  # a GEMM that is modelled to lose stays in high precision
    chosen_because: str | None = None  # if `auto` picked the recipe


def choose(choices: Sequence[Choice], caller: str) -> int:
    """Which name of a tied weight a GEMM uses: the one that ends most like its caller's path."""

    def shared_parts(index: int) -> int:
        paths = (path.split(".")[::-1] for path in (caller, choices[index].module))
        return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(*paths, strict=False)))

    return max(range(len(choices)), key=shared_parts)


@dataclass(frozen=True)
class Plan:
    """Integers are positions among the inputs of Dynamo's graph."""

    target: Target
    flavor: str
    convert_head: bool | str
    all_gather: bool
    debug_sqnr: bool
    input_count: int
    weights: tuple[tuple[int, tuple[Choice, ...]], ...]
    constants: tuple[int, ...]  # module state other than weights
    memory: str = "balanced"
    templates: bool = True
    roofline: Roofline | None = None
    convert_convolutions: bool = False
    stacks: tuple[tuple[int, int], ...] = ()  # the weights that could be experts, and how many
    overlaps: bool = False  # collectives with GEMMs: Inductor's async tensor parallelism is on
    verify: bool = False  # each of our kernels at its first launch
    failed_vendor_calls: tuple[str, ...] = ()  # see `VendorCall`
    # Under `delayed`: a pass without gradients that must scale as its recomputation will.
    is_repeated_in_backward: bool = False

    @staticmethod
    def for_operators(target: Target) -> "Plan":
        """The plan for a graph that has our operators in it already."""
        return Plan(target, target.usual_flavor, False, False, False, 0, (), ())

    @property
    def depends_on_sizes(self) -> bool:
        """Whether a symbolic size's value can decide which GEMMs are converted."""
        return any(choice.must_gain for _, choices in self.weights for choice in choices)

    @property
    def module_state(self) -> set[int]:
        return {*dict(self.weights), *self.constants}

    @property
    def delayed_weights(self) -> list[int]:
        return [
            index
            for index, choices in self.weights
            if any(choice.recipe.delayed and not choice.reason for choice in choices)
        ]

    @property
    def speculative_weights(self) -> list[int]:
        return [
            index
            for index, choices in self.weights
            if any(c.has_guesses and not c.reason for c in choices)
        ]

    @property
    def state_inputs(self) -> list[tuple[str, int, int]]:
        """The added inputs that change in place and keep their address: kind, weight and experts.

        A stack also has each without experts, as only the graph shows if it is multiplied whole.
        """
        parts = [(kind, i, 0) for i in self.delayed_weights for kind in ("history", "pending")]
        parts += [("guesses", i, 0) for i in self.speculative_weights]
        stacks = dict(self.stacks)
        return parts + [(kind, i, stacks[i]) for kind, i, _ in parts if i in stacks]

    @property
    def added_inputs(self) -> list[str]:
        """The inputs that we append to the graph's own, in order."""
        flags = ["new_step"] * bool(self.delayed_weights)
        states = [f"{'expert_' * bool(n)}{kind}_{i}" for kind, i, n in self.state_inputs]
        return states + flags + ["ticket"] * self.debug_sqnr
