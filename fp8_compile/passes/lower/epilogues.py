"""Run the first reader of a product inside the GEMM, where that GEMM is our own.

    u = matmul(x8, w8)
    h8 = launch(cast of silu(g) * u)     ->     h8, u = launch_in_gemm(x8, w8, cast of silu(g) * u)

The product is rounded as if it had been stored, and is stored only if something else reads it.
"""

from torch import Tensor, fx

from fp8_compile._torch import nodes
from fp8_compile._torch.nodes import named, value
from fp8_compile.analysis import pointwise, uses
from fp8_compile.analysis.producers import is_in_memory
from fp8_compile.analysis.products import own_product, takes_epilogues
from fp8_compile.hardware.targets import TMA_STEP
from fp8_compile.ir import ops
from fp8_compile.ir.builder import Builder, Order, erase_unused, replace
from fp8_compile.ir.gemms import aten
from fp8_compile.ir.plan import Plan
from fp8_compile.ir.walks import depth_first
from fp8_compile.kernels import steps
from fp8_compile.kernels.program import Program, parse_programs
from fp8_compile.kernels.steps import Gather, Load


def add_residuals(graph: fx.Graph, plan: Plan) -> None:
    """Have a GEMM write the sum, where its product is only added to a tensor and that is stored."""
    if not takes_epilogues(plan):
        return
    for total in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        terms = total.all_input_nodes
        kinds = {(uses.shape(x), value(x).dtype) for x in (total, *terms) if _is_dense(x)}
        if total.kwargs or len(terms) != 2 or len(kinds) != 1 or not is_in_memory(total, set()):
            continue
        if not all(map(_is_dense, (total, *terms))):
            continue
        for product, other in (terms[::-1], terms):
            gemm = own_product(product)
            is_alone = gemm and list(pointwise.readers(gemm)) == [total]
            if gemm and is_alone and is_in_memory(other, set()) and own_product(other) is not gemm:
                _add_in_gemm(gemm, other, total)
                break


def _is_dense(node: fx.Node) -> bool:
    return isinstance(value(node), Tensor) and nodes.is_contiguous(value(node))


def _add_in_gemm(gemm: fx.Node, other: fx.Node, total: fx.Node) -> None:
    builder, dtype = Builder(total), value(total).dtype
    loads = [Load(f"x{i}", steps.Input(i)) for i in range(2)]
    adding = steps.Pointwise("v0", "add", tuple(steps.Value(load.name) for load in loads))
    program = str(Program((*loads, adding, steps.Store("out_0", steps.Value("v0"), dtype))))
    matrix = builder.inline(lambda x, like: x.reshape(like.shape), other, gemm)
    no_zeros = named(gemm).a  # it takes no maximum, so this only names the device
    fused = builder.call(
        ops.launch_in_gemm, *gemm.args, [None, matrix], no_zeros, 0, program, False
    )
    [result] = builder.unpack(fused)
    total.replace_all_uses_with(builder.inline(lambda x, like: x.view(like.shape), result, other))
    erase_unused([total])


def run(graph: fx.Graph, plan: Plan) -> None:
    if not takes_epilogues(plan):
        return
    for launch in graph.find_nodes(op="call_function", target=ops.launch):
        [program, *others] = parse_programs(named(launch).programs)
        if not others and _suits_a_gemm(program) and _absorb(launch, program, Order(graph)):
            nodes.sort_topologically(graph)


def _suits_a_gemm(program: Program) -> bool:
    """Whether a product's tiles cover all that it reads and writes, with registers to spare."""
    paddings = (n for step in program.all(steps.Quantize) for n in step.layout.multiples)
    is_plain = not program.all(steps.RowSum, steps.GroupTiles)
    is_plain &= not any(step.shift for step in program.all(steps.Matrix))
    spills = program.has_large_blocks and len(program.all(steps.Matrix)) > 1
    spills |= program.has_four_bits
    return is_plain and not spills and all(TMA_STEP % multiple == 0 for multiple in paddings)


def _absorb(launch: fx.Node, program: Program, order: Order) -> bool:
    """Merge `launch` with the latest GEMM whose product it loads. Returns whether it could."""
    given = named(launch)
    shapes = [uses.shape(each) for each in given.inputs]
    matrix = program.shape(
        shapes, lambda size: nodes.size_expression(nodes.fake_size(size, value(given.zeros)))
    )
    loaded = {
        int(load.input): gemm
        for load in program.all(Load)
        if (gemm := own_product(given.inputs[load.input]))
        and not isinstance(load, Gather)
        and uses.shape(gemm) == shapes[load.input] == matrix
    }
    if not loaded:
        return False
    gemm = max(loaded.values(), key=order.__getitem__)
    inputs = [None if loaded.get(i) is gemm else x for i, x in enumerate(given.inputs)]

    def later_inputs(node: fx.Node) -> list[fx.Node]:
        return [each for each in node.all_input_nodes if order[each] >= order[gemm]]

    is_indexed = any(inputs[load.input] is None for load in program.all(Gather))
    if is_indexed or any(gemm in depth_first(x, later_inputs) for x in inputs if x):
        return False
    has_scales = any(x.layout.takes_amax for x in program.all(steps.Quantize))
    if has_scales and not all(nodes.known(size > 0) for size in value(gemm).shape):
        return False  # an empty product has no tile to write them
    keeps = bool(program.all(steps.GuessAmax)) or _is_read_besides(gemm, launch)
    builder = Builder(launch)
    fused = builder.call(ops.launch_in_gemm, *gemm.args, inputs, *launch.args[1:], keeps)
    results = builder.unpack(fused)
    replace(launch, results)
    if keeps:
        gemm.replace_all_uses_with(results[-1])
    erase_unused([*given.inputs, gemm])
    return True


def _is_read_besides(gemm: fx.Node, launch: fx.Node) -> bool:
    """Also if only for its size."""
    views = depth_first(
        gemm, lambda node: node.users if node is gemm or pointwise.is_view(node) else ()
    )
    return any(node not in (gemm, launch) and not pointwise.is_view(node) for node in views)
