"""What became of each GEMM. That it runs in FP8 is read from its operator, never from a record."""

from dataclasses import dataclass

from torch import fx

from fp8_compile._torch import chunker
from fp8_compile._torch.nodes import named
from fp8_compile.analysis.overlaps import overlaps_of
from fp8_compile.hardware.targets import EMULATED
from fp8_compile.ir import ops
from fp8_compile.ir.held import find_held, stack_behind
from fp8_compile.ir.operands import Operand, operands
from fp8_compile.ir.sites import GemmNode, by_index
from fp8_compile.ir.vendor_calls import VendorCall
from fp8_compile.numerics.recipes import fewest_bits


@dataclass(frozen=True)
class Finding:
    """One GEMM's outcome, as plain data. It has a `kernel` only if the GEMM is converted."""

    gemm: str
    caller: str
    shape: tuple[int | str, ...]
    roles: tuple[str, ...]
    weight: int | None
    reason: str | None
    recipe: str | None
    kernel: str | None
    gathers: dict[str, str]
    storage: str | None
    modelled: tuple[float, ...]
    overlap: str | None
    vendor_call: str | None
    bits: int


def findings(graph: fx.Graph, overlaps: bool = False) -> list[Finding]:
    first_chunk = [
        gemm for body in list(chunker.bodies(graph))[:1] for gemm in by_index(body.graph)
    ]
    gemms = sorted(by_index(graph) + first_chunk, key=lambda x: x.site.index)
    return [_finding(gemm, overlaps) for gemm in gemms]


def _finding(gemm: GemmNode, overlaps: bool) -> Finding:
    site, decision, taken = gemm.site, gemm.decision, operands(gemm)
    kernel = named(gemm.node).kernel if gemm.node.target is ops.matmul else EMULATED
    gathers = {
        x.role: "NVFP4" if x.quantized and x.quantized.layout.format.bits == 4 else "FP8"
        for x in taken
        if x.maker.target in (ops.unpack, ops.gathered)
    }
    gathers |= {role: f"high precision: {why}" for role, why in decision.exact_gathers}
    weights = (x for x in taken if x.role == "weight")
    return Finding(
        site.gemm, site.caller, site.shape, site.roles, decision.weight, decision.reason,
        recipe=gemm.recipe.name if taken else None,
        kernel=kernel if taken else None,
        gathers=gathers,
        storage=next(map(_storage, weights), None),
        modelled=decision.modelled,
        overlap="; ".join(map(str, overlaps_of(gemm.node) if overlaps else ())) or None,
        vendor_call=VendorCall.text_of(gemm.node),
        bits=fewest_bits(gemm.recipe, [site.gemm]) if taken else 8,
    )  # fmt: skip


def _storage(weight: Operand) -> str | None:
    """How a weight that is stored in FP8 is used."""
    if weight.maker.target is ops.arrange:
        return "used as stored"
    held = weight.source and (find_held(weight.source) or stack_behind(weight.source))
    if weight.quantized and held and held.is_stored:
        layout = weight.quantized.layout
        made = ops.layouts_of(weight.maker) if weight.maker.target is ops.cast else []
        # As it was cast: a GEMM's own layout does not show that a stack's matrices are transposed.
        layout = next((each for each in made if each.as_operand() == layout), layout)
        return f"cast again: {held.why_not_as_stored(layout)}"
    return None
