"""What the graph around a linear layer saves its casts: fusion, sharing and FP8 weights."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace

from torch import Tensor, fx

from fp8_compile._torch.nodes import named, size_hint, value
from fp8_compile.analysis import permutations, pointwise
from fp8_compile.analysis.casts import sums_rows
from fp8_compile.analysis.producers import is_computed
from fp8_compile.analysis.values import Values
from fp8_compile.hardware.linears import Linear, Operand
from fp8_compile.ir.gemms import strip_transposes
from fp8_compile.ir.held import find_held
from fp8_compile.ir.sites import GemmNode, selected
from fp8_compile.ir.walks import depth_first
from fp8_compile.numerics.layouts import Layout


class Surroundings:
    """For the GEMMs that are selected when it is made."""

    def __init__(self, graph: fx.Graph) -> None:
        self.values, gemms = Values(), selected(graph)
        self.converted = {gemm.node for gemm in gemms}
        self.widths: dict[Hashable, dict[fx.Node, int]] = defaultdict(dict)
        for gemm in (each for each in gemms if each.site.gemm == "output"):
            self.widths[self._cast_of(gemm)][gemm.node] = _size(gemm.node)
        self.layers = max(sum(map(len, self.widths.values())), 1)
        backward = (each for each in gemms if each.site.gemm != "output")
        gradients = {pointwise.base_of(each.factor("grad_output")) for each in backward}
        self.gradients_from = Counter(leaf for each in gradients for leaf in _leaves(each))

    def _cast_of(self, output: GemmNode) -> Hashable:
        return self.values.canonical(strip_transposes(output.factor("input"))[0]), output.recipe

    def placed(self, linear: Linear, by_gemm: dict[str, GemmNode]) -> Linear:
        """`linear` with how the graph provides its operands, should its GEMMs be converted."""
        output, *backward = sorted(by_gemm.values(), key=lambda each: each.site.gemm != "output")
        ours = self.converted | {each.node for each in by_gemm.values()}
        # Layers bear a shared cast in proportion to their widths, so that they gain alike.
        widths = self.widths[self._cast_of(output)] | {output.node: _size(output.node)}
        share = widths[output.node] / sum(widths.values())
        input = _operand(output.factor("input"), ours, {})._replace(share=share)
        gradient = Operand()
        if backward:
            gradient = _operand(backward[0].factor("grad_output"), ours, self.gradients_from)
        linear = replace(linear, input=input, grad_output=gradient, share_of_graph=1 / self.layers)
        return _with_its_weight(linear, output)


def _with_its_weight(linear: Linear, output: GemmNode) -> Linear:
    held = find_held(output.factor("weight"))
    if not (held and held.is_stored):
        return replace(linear, weight_is_fp8=held is not None)
    is_by_channel = held.transposed == (output.site.roles[1] == "weight")
    stored = Layout.parse(named(held.holder).layout)
    return replace(
        linear, weight_is_fp8=True, stored_as=stored.granularity, serves_as_mx=stored.serves_as_mx,
        stored_for="output" if is_by_channel else "grad_input",
    )  # fmt: skip


def _size(node: fx.Node) -> int:
    return max(size_hint(value(node).numel()), 1)


def _leaves(source: fx.Node) -> list[fx.Node]:
    """The full-size tensors in memory from which `source` is computed."""

    def inputs(node: fx.Node) -> list[fx.Node]:
        is_in_memory = node is not source and pointwise.is_residual_sum(node)
        return [] if is_in_memory else pointwise.region_inputs(node)

    found = (each for each in depth_first(source, inputs) if not inputs(each))
    return [each for each in found if isinstance(value(each), Tensor)]


def _operand(factor: fx.Node, converted: set[fx.Node], casts: Mapping[fx.Node, int]) -> Operand:
    """`casts` says how many casts are computed from a tensor. Two can share their read of it."""
    source = pointwise.base_of(factor)
    if not is_computed(source):
        return Operand()
    if not all(each in converted or sums_rows(each) for each in pointwise.readers(source)):
        return Operand(is_computed=True)
    read = sum(
        _size(each) * value(each).element_size() / min(casts.get(each, 1), 2)
        for each in _leaves(source)
    )
    spared = _spared_by_scattering(source) / _size(source)
    return Operand(is_computed=True, producer_bytes=read / _size(source), spared_bytes=spared)


def _spared_by_scattering(source: fx.Node) -> int:
    """The bytes that the routing pass saves a gather of tokens, if no cast takes it."""
    if not (gather := permutations.find_gather(source)):
        return 0
    table = pointwise.base_of(gather.table)
    is_broadcast = pointwise.is_pointwise(table) and not pointwise.full_inputs(table)
    inputs = table.all_input_nodes if is_broadcast else [table]
    read = sum(pointwise.bytes_of(x) for x in inputs if isinstance(value(x), Tensor))
    return max(pointwise.bytes_of(source) - read, 0)
