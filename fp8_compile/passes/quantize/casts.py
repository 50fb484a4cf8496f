"""The nodes that give one operand of one GEMM its FP8 data and descales."""

from collections.abc import Iterator

from torch import fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import value
from fp8_compile.ir import ops, weight_ops
from fp8_compile.ir.builder import Builder
from fp8_compile.ir.gemms import CONVERT, argument
from fp8_compile.ir.held import Held, find_held
from fp8_compile.ir.matches import Match, Operand
from fp8_compile.passes.quantize.delayed import Histories


class Caster:
    def __init__(self, gemm: fx.Node, match: Match, operand: Operand, histories: Histories) -> None:
        assert operand.layout and match.recipe
        self.gemm, self.match, self.operand, self.histories = gemm, match, operand, histories
        self.layout, self.delayed = operand.layout, match.recipe.delayed
        self.scalars: list[fx.Node] = []

    def cast(self, first_gemm: fx.Node, sharing: list[tuple[Match, str]]) -> None:
        """`first_gemm` is the first of those, `sharing`, that take the same value."""
        is_weight = self.operand.role == "weight"
        held = find_held(self.operand.source) if is_weight else None
        objection = held.why_not_as_stored(self.layout) if held and held.is_stored else None
        if held and held.is_stored:
            self.match.storage = f"cast again: {objection}" if objection else "used as stored"
        anchor = self.gemm if held and not objection else first_gemm
        before = anchor.prev
        if held and not objection:
            (self._from_storage if held.is_stored else self._from_gather)(held)
        else:
            is_late = self.operand.role != "grad_output" and (
                self.match.recasts or held is not None
            )
            self._from_values(first_gemm, sharing, is_late and nodes.is_backward(self.gemm))
        if nodes.is_checkpointed(anchor):
            # Even where the policy saves the GEMM: it did not ask to save FP8 copies as well.
            for node in _between(before, anchor):
                nodes.recompute(node)
            for scalar in self.scalars:  # four bytes each, against reading the tensor again
                nodes.save(scalar)

    def _from_values(
        self, first_gemm: fx.Node, sharing: list[tuple[Match, str]], in_backward: bool
    ) -> None:
        # All casts of a value go before its first GEMM, so that one read can serve them.
        builder, x, layout = Builder(first_gemm), self.operand.source, self.layout
        scales = []
        if not layout.has_block_scales:
            along = None if layout.granularity == "tensor" else int(not layout.transposed)
            used = current = builder.call(ops.amax, x, along)
            if self.delayed:
                used = builder.call(ops.delayed_amax, x, self.histories.past(builder, sharing))
            # Of a row's scale only the amax is saved; the kernel that needs the rest makes it.
            is_late = in_backward and along is not None
            scales = [self._scale(Builder(self.gemm) if is_late else builder, used, current)]
            if is_late:
                nodes.pin(scales[0], backward=True)
        if in_backward and self.operand.role == "weight":
            _recompute_rearrangements(x)
        results = self._call(in_backward, builder, ops.cast, x, scales, str(layout))
        self.operand.data = results[0]
        if not scales:
            self.operand.descales = results[1]

    def _from_storage(self, held: Held) -> None:
        arguments = *held.holder.args[:2], str(held.relative(self.layout))
        self.operand.data, self.operand.descales = self._call(
            nodes.is_backward(self.gemm), Builder(self.gemm), weight_ops.stored_operand, *arguments
        )

    def _from_gather(self, held: Held) -> None:
        self.match.gathers["weight"] = "FP8"
        key, shape, _, device = held.holder.args
        builder, delayed = Builder(self.gemm), self.delayed
        history = (delayed.history, delayed.margin, delayed.algorithm) if delayed else (0, 0, "")
        self.operand.data, *rest = self._call(
            nodes.is_backward(self.gemm), builder, weight_ops.gathered_cast, key, shape,
            value(self.operand.source).dtype, device, str(held.relative(self.layout)), *history,
        )  # fmt: skip
        if self.layout.has_block_scales:
            [self.operand.descales] = rest
        else:
            self._scale(builder, *rest)

    def _call(self, in_backward: bool, builder: Builder, *call: object) -> list[fx.Node]:
        """Pinned `in_backward`, or the partitioner might run it early and save the result."""
        builder = Builder(self.gemm) if in_backward else builder
        node = builder.call(*call)
        results = builder.unpack(node)
        for each in (node, *results) if in_backward else ():
            nodes.pin(each, backward=True)
        return results

    def _scale(self, builder: Builder, used: fx.Node, current: fx.Node) -> fx.Node:
        layout, margin = self.layout, self.delayed.margin if self.delayed else 0
        scale = builder.call(ops.scale, used, layout.format.name, layout.rounding, margin)
        is_scalar = layout.granularity == "tensor"
        multiple = 1 if is_scalar else layout.multiples[0]
        self.operand.descales = builder.call(ops.descale, scale, current, multiple)
        if self.delayed:
            self.histories.observe(self.match, self.operand.role, current)
        if is_scalar and not nodes.is_pinned_backward(current):
            self.scalars = [current, used, scale]
        return scale


def _between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    while (first := first.next) is not last:
        yield first


def _recompute_rearrangements(weight: fx.Node) -> None:
    """Or the partitioner would save autocast's copy of the weight in place of ours."""
    while weight.target is CONVERT.default or getattr(weight.target, "is_view", False):
        nodes.recompute(weight)
        weight = argument(weight)
