"""The list of hacks is whole, and torch and Python still behave as each of them needs."""

import ast
import gc
import re
import runpy
import signal
import subprocess
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo import convert_frame, exc, trace_rules
from torch._dynamo.guards import GuardBuilder
from torch._guards import TracingContext
from torch.testing._internal.two_tensor import TwoTensor

import fp8_compile
from fp8_compile._torch import (
    absent_gpu,
    callers,
    constants,
    dynamo,
    exporting,
    fp_fusion,
    fsdp,
    hook_guards,
    patches,
    recompiles,
    sandbox,
    skipping,
)
from fp8_compile.hardware.chips import CHIPS
from fp8_compile.runtime.layers import layer_of

pytestmark = pytest.mark.core

SIGNS = re.compile(
    r"\.(_getframe|currentframe|walk_stack|extract_stack|f_back|tb_frame|getclosurevars)\b"
    r"|inspect\.stack|gc\.get_(objects|referrers|referents)|mock\.patch[.(](?!dict)|dynamo_guards"
    r"|Library\('(?!fp8')|set_code_exec_strategy\(|register_(module|optimizer)_\w+_hook\("
    r"|sys\.(meta_path|settrace|setprofile)|pythonapi|\.(__dict__|__code__|codegen) = "
    r"|vars\(\S+\)\['\w+'\] = "
)
tested = set()


def relied_on_by(*hacks):
    tested.update(hacks)
    return lambda test: test


def hacks_in(source, module):
    """The top-level definitions that have a sign of one, or that assign to another's module."""
    tree = ast.parse(source)
    imports = (x for x in ast.walk(tree) if isinstance(x, ast.Import | ast.ImportFrom))
    foreign = {"torch"} | {
        (alias.asname or alias.name).partition(".")[0]
        for node in imports
        if not (getattr(node, "module", None) or "").startswith("fp8_compile")
        for alias in node.names
    }
    roots = "|".join(foreign)
    assignment = re.compile(rf"(^ *|= )({roots})(\.\w+)+ = |setattr\(({roots})\b", re.MULTILINE)
    return {
        f"{module}.{node.name}" if hasattr(node, "name") else module
        for node in tree.body
        if SIGNS.search(text := ast.unparse(node)) or assignment.search(text)
    }


def test_every_hack_is_listed_and_has_a_test():
    package, found = Path(fp8_compile.__file__).parent, set()
    for path in package.rglob("*.py"):
        module = ".".join(path.relative_to(package).with_suffix("").parts)
        found |= hacks_in(path.read_text(), module)
    assert found == set(patches.HACKS), "List each hack in _torch/patches.py, and no other."
    assert tested == set(patches.HACKS), "Test here what each hack relies on."


@pytest.mark.parametrize(
    "line",
    ["sys._getframe()", "gc.get_objects()", "nn.Module.to = f", "setattr(nn, 'a', 1)",
     "mock.patch.object(a, 'b')", "torch.library.Library('aten', 'IMPL')"],
)  # fmt: skip
def test_a_new_hack_is_found(line):
    source = f"from torch import nn\ndef plain(x):\n    x.a = nn.b\ndef new():\n    {line}"
    assert hacks_in(source, "module") == {"module.new"}


def recording(graphs, action=lambda: None):
    def backend(module, inputs):
        action()
        graphs.append(module)
        return module.forward

    return backend


def stored_layer():
    layer = nn.Sequential(nn.Linear(32, 16, bias=False))
    fp8_compile.quantize_parameters(layer, {"recipe": "tensorwise"})
    return layer


# In every run.


@relied_on_by("_torch.frames.watch")
def test_a_recompile_limit_is_raised_through_the_conversion_and_reaches_no_backend():
    convert, graphs, errors = convert_frame.ConvertFrameAssert.__call__, [], []

    def watched(*args, **kwargs):
        try:
            return convert(*args, **kwargs)
        except exc.Unsupported as error:
            errors.append(error.msg)
            raise

    compiled = torch.compile(lambda x: x + 1, backend=recording(graphs), dynamic=False)
    with (
        mock.patch.object(convert_frame.ConvertFrameAssert, "__call__", watched),
        torch._dynamo.config.patch(recompile_limit=1),
    ):
        compiled(torch.ones(2)), compiled(torch.ones(3))
    assert len(graphs) == 1 and "recompile limit exceeded" in errors[0]


@relied_on_by("_torch.stock_layers.admit", "_torch.stock_layers._as_users_code")
def test_torchs_layers_are_skipped_with_their_caller_unless_the_rule_admits_them():
    call, check = torch.compiler.disable(nn.Linear(4, 4).__call__, False), trace_rules.check

    def admits(code, *args, **kwargs):
        return code is not nn.Linear.forward.__code__ and check(code, *args, **kwargs)

    for rule, count in ((check, 0), (admits, 1)):
        torch._dynamo.reset_code(nn.Linear.forward.__code__)
        recompiles.forget_if_reset(nn.Linear.forward.__code__)  # an earlier test's graphs
        with mock.patch.object(trace_rules, "check", rule):
            torch.compile(lambda x: call(x), backend=recording(graphs := []))(torch.ones(4))
        assert len(graphs) == count


@relied_on_by("_torch.dynamo._callers")
def test_the_stack_shows_the_compiled_model_and_tells_its_calls_apart():
    model, seen = nn.Sequential(nn.ReLU()), []

    def backend(module, inputs):
        def run(*arguments):
            seen.append((dynamo.compiled_module(), dynamo.mark_call(1), dynamo.mark_call(1)))
            return module.forward(*arguments)

        return run

    compiled = torch.compile(model, backend=backend)
    compiled(torch.ones(2)), compiled(torch.ones(2))
    assert seen == [(model, True, False)] * 2


@relied_on_by("_torch.hook_guards.ignore_repeats")
def test_each_hook_costs_a_graph_unless_a_backend_drops_its_guards():
    def hook(module, inputs, output):
        pass

    hook.__qualname__ = hook_guards._HOOK
    for action, count in ((lambda: None, 2), (hook_guards.ignore_repeats, 1)):
        torch._dynamo.reset()
        model, graphs = nn.Sequential(nn.ReLU()), []
        compiled = torch.compile(model, backend=recording(graphs, action))
        for _ in range(2):
            model[0].register_forward_hook(hook)
            compiled(torch.ones(2))
        assert len(graphs) == count


@relied_on_by("_torch.constants.retrace_if_only_marked")
def test_a_parameter_with_a_guarded_address_is_a_constant_until_the_frame_is_traced_again():
    weight, constant = nn.Parameter(torch.ones(2)), []
    torch._dynamo.mark_static_address(weight, guard=True)  # as tracing an optimizer does

    def backend(module, inputs):
        constant.append(constants.has_parameters(module))
        constants.retrace_if_only_marked(module)
        return module.forward

    torch.compile(lambda x: x * weight, backend=backend)(torch.ones(2))
    assert constant == [True, False]


@relied_on_by("_torch.patches.costly_to_recompute")
def test_the_partitioner_asks_anew_which_operators_are_costly():
    from torch._functorch import partitioners

    product = torch.ops.aten.kron.default
    with patches.costly_to_recompute([product]):
        assert product.overloadpacket in partitioners.get_default_op_list().compute_intensive_ops
    assert product.overloadpacket not in partitioners.get_default_op_list().compute_intensive_ops
    assert "get_default_op_list" in partitioners.solve_min_cut.__code__.co_names


@relied_on_by("_torch.fp_fusion.without_default_warning")
def test_tritons_warning_is_held_back_and_not_used_up():
    knobs = pytest.importorskip("triton.knobs")
    if not hasattr(knobs, "FP_FUSION_DEFAULT_WARNING"):
        pytest.skip("this Triton has no such warning")
    with fp_fusion.without_default_warning():
        knobs.warn_once("only for this test")
    with pytest.warns(Warning, match="only for this test"):
        knobs.warn_once("only for this test")


@relied_on_by(
    "_torch.patches.known_to_write", "_torch.lowering._close_with", "_torch.absent_gpu.generate",
    "_torch.lowering._provide_scratch",
)  # fmt: skip
def test_inductor_analyses_and_writes_each_launch_through_what_we_wrap(monkeypatch):
    analysis = mock.Mock(side_effect=RuntimeError)
    monkeypatch.setattr("torch._higher_order_ops.triton_kernel_wrap.generate_ttir", analysis)
    x = torch.empty(256, 256, dtype=torch.bfloat16, device="meta")
    model = nn.Linear(256, 256, bias=False, dtype=x.dtype, device="meta").requires_grad_(False)
    options = {"recipe": "tensorwise", "gemm": "triton"}
    with mock.patch("fp8_compile._torch.lowering._provide_scratch") as provide:
        code = fp8_compile.explain(model, x, options=options).forward_code
    assert not analysis.called
    launched = set(re.findall(r"(fp8_\w+)\.run\(", code))
    assert launched and all(re.search(rf"\b{name}\b.* = .*checked\(", code) for name in launched)
    assert provide.called == ("tl.make_tensor_descriptor" in code)


@relied_on_by("runtime.layers.layer_of")
def test_a_weight_with_a_weak_reference_cannot_be_swapped_but_one_with_a_layer_can():
    weight, other = nn.Parameter(torch.ones(2, 2)), nn.Parameter(torch.zeros(2, 2))
    layer_of(weight)
    attributes = weakref.ref(vars(weight))
    torch.utils.swap_tensors(weight, other)
    assert attributes() is vars(other)
    reference = weakref.ref(weight)
    with pytest.raises(RuntimeError, match="weakref"):
        torch.utils.swap_tensors(reference(), other)


# For stored weights and exports.


@relied_on_by("_torch.unpacking._guard_by_form")
def test_a_backend_sees_the_guard_on_a_subclasss_metadata():
    kinds = []

    def look():
        kinds.extend(x.create_fn for x in TracingContext.get().guards_context.dynamo_guards.inner)

    torch.compile(lambda x: x + 1, backend=recording([], look))(
        TwoTensor(torch.ones(2), torch.ones(2))
    )
    assert GuardBuilder.TENSOR_SUBCLASS_METADATA_MATCH in kinds


@relied_on_by("_torch.callers.HiddenFromModuleApply")
def test_to_drops_the_attributes_of_a_subclass_unless_it_hides_its_protocol():
    plain, stored = nn.Module(), stored_layer()[0]
    plain.weight = nn.Parameter(TwoTensor(torch.ones(2), torch.ones(2)))
    for module, is_kept in ((plain, False), (stored, True)):
        module.weight.mark = True
        assert hasattr(module.to(torch.bfloat16).weight, "mark") == is_kept


@relied_on_by("_torch.callers._outermost")
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_initializers_and_checkpoints_reach_a_tensor_from_their_own_frames(tmp_path):
    import torch.distributed.checkpoint as dcp

    class Looking(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            initializer = callers.running_initializer() is not None
            seen.add((initializer, callers.running(callers.DCP) is not None))
            return function(*args, **(kwargs or {}))

    x, seen = torch.ones(2, 2), set()
    with Looking():
        nn.init.trunc_normal_(x)
        dcp.save({"x": x}, checkpoint_id=tmp_path)
    assert seen == {(True, False), (False, True)}


@relied_on_by("_torch.callers.is_export_unwrapping")
def test_export_flattens_a_subclass_from_its_parametrization():
    from torch._functorch._aot_autograd import subclass_parametrization

    class Looking(TwoTensor):
        def __tensor_flatten__(self):
            seen.append(callers.is_export_unwrapping())
            return super().__tensor_flatten__()

    seen = []
    subclass_parametrization.UnwrapTensorSubclass().right_inverse(
        Looking(torch.ones(2), torch.ones(2))
    )
    assert any(seen)


@relied_on_by("_torch.exporting.backend_of")
def test_a_compiled_module_shows_its_backend():
    backend, in_place = recording([]), nn.ReLU()
    in_place.compile(backend=backend)
    for module in (in_place, torch.compile(nn.ReLU(), backend=backend)):
        assert exporting.backend_of(module) is backend


@relied_on_by("_torch.exporting.before_export")
@pytest.mark.parametrize("strict", [False, True])
def test_export_looks_its_tracer_up_at_each_call(strict, monkeypatch):
    monkeypatch.setattr(exporting._trace, "_export", exporting._trace._export)  # to undo
    model, seen = nn.Sequential(nn.ReLU()), []
    exporting.before_export(seen.append)
    torch.export.export(model, (torch.ones(2),), strict=strict)
    assert seen == [model]


@relied_on_by("storage.replaced._watch_optimizers")
def test_a_global_hook_precedes_the_step_of_an_earlier_optimizer():
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    optimizer, seen = torch.optim.SGD(nn.Linear(2, 2).parameters()), []
    with register_optimizer_step_pre_hook(lambda stepping, *_: seen.append(stepping)):
        optimizer.step()
    assert seen == [optimizer]


# While `explain` or `advise` runs.


@relied_on_by("_torch.sandbox.isolated")
def test_what_is_compiled_in_isolation_leaves_no_graph_and_no_size_behind():
    class Breaking(nn.Module):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x + 1

    backend = recording(graphs := [])
    with sandbox.isolated(Breaking(), backend) as compiled:
        compiled(torch.ones(2))
    torch.compile(Breaking(), backend=backend)(torch.ones(3))
    assert [len(each.graph.find_nodes(op="placeholder")) for each in graphs] == [1, 1]
    assert len(sandbox._debug_get_cache_entry_list(Breaking.forward.__code__)) == 1


@relied_on_by("_torch.absent_gpu.pretend")
def test_inductor_learns_of_the_gpu_from_the_answers_that_we_replace():
    from torch._inductor.runtime.hints import DeviceProperties
    from torch.utils._triton import has_triton

    before = has_triton()
    for name, capability in (("h100", 90), ("b200", 100)):
        with absent_gpu.pretend(CHIPS[name]):
            assert has_triton() and DeviceProperties.create(absent_gpu.GPU).cc == capability
    assert has_triton() == before


@relied_on_by("_torch.absent_gpu.flex_attention_may_train")
def test_only_one_check_keeps_flex_attention_from_tracing_a_cpu_gradient():
    from torch.nn.attention.flex_attention import flex_attention

    x = torch.ones(1, 1, 16, 16, requires_grad=True)
    with pytest.raises(NotImplementedError):
        flex_attention(x, x, x)
    with absent_gpu.flex_attention_may_train():
        assert torch.compile(flex_attention, backend="eager")(x, x, x).requires_grad


@relied_on_by("offline.attention.gpu_attention")
def test_multihead_attention_looks_the_attention_function_up_at_each_call():
    name, x = "scaled_dot_product_attention", torch.ones(2, 8)
    with mock.patch.object(nn.functional, name, wraps=getattr(nn.functional, name)) as attention:
        nn.MultiheadAttention(8, 2)(x, x, x, need_weights=False)
    assert attention.call_count == 1


# Under `fp8-compile run`.


@relied_on_by("runtime.names._largest_holder")
def test_the_garbage_collector_knows_each_module():
    model = nn.ReLU()
    assert any(each is model for each in gc.get_objects())


@relied_on_by("_torch.fsdp.before_first_forward")
def test_fsdp2_calls_its_root_hook_while_the_weights_are_still_sharded(monkeypatch):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    monkeypatch.setattr(FSDPState, "_root_pre_forward", FSDPState._root_pre_forward)  # to undo
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model, seen = nn.Linear(2, 2, bias=False), []
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (1,)))
        fsdp.before_first_forward(lambda root: seen.append(fsdp.is_distributed(root.weight)))
        model(torch.ones(2, 2)), model(torch.ones(2, 2))
    finally:
        dist.destroy_process_group()
    assert seen == [True]


@relied_on_by(
    "cli.startup.sitecustomize.wrap_compile", "cli.startup.sitecustomize._is_the_programs"
)
def test_torchs_aliases_look_compile_up_at_each_call(monkeypatch):
    found = []
    monkeypatch.setattr(
        torch, "compile", lambda *_, **__: found.append(sys._getframe(1).f_globals["__name__"])
    )
    nn.ReLU().compile(), torch.compiler.compile(print)
    assert found == ["torch.nn.modules.module", "torch.compiler"]


@relied_on_by("cli.startup.sitecustomize", "cli.program.hide_launcher_frames")
def test_python_imports_sitecustomize_from_its_path_and_ends_in_excepthook(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.excepthook = lambda *_: print(1)")
    command, environment = [sys.executable, "-c", "1 / 0"], {"PYTHONPATH": str(tmp_path)}
    assert subprocess.run(command, env=environment, capture_output=True).stdout.strip() == b"1"


@relied_on_by("_torch.skipping.never_compile")
def test_marked_code_and_what_it_calls_are_not_compiled():
    def inner(x):
        return x + 1

    def marked(x):
        return inner(x) * 2

    skipping.never_compile(marked.__code__)
    torch.compile(marked, backend=recording(graphs := []))(torch.ones(2))
    assert not graphs


@relied_on_by("cli.startup.sitecustomize._AfterImport")
def test_an_import_runs_the_loader_that_the_first_finder_gives(monkeypatch):
    from fp8_compile.cli.startup.sitecustomize import _AfterImport

    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    seen = []
    finder = _AfterImport("colorsys", lambda module: seen.append(module.rgb_to_hls))
    monkeypatch.setattr(sys, "meta_path", [finder, *sys.meta_path])
    assert [__import__("colorsys").rgb_to_hls] == seen


@relied_on_by("cli.program.Program")
def test_only_runpys_private_function_leaves_the_program_in_main(tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text("import sys; main = sys.modules['__main__']")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "argv", ["-m"])
    monkeypatch.setitem(sys.modules, "__main__", main := type(sys)("__main__"))
    assert runpy.run_module("program", run_name="__main__", alter_sys=True)["main"] is not main
    runpy._run_module_as_main("program", alter_argv=True)
    assert main.main is main is sys.modules["__main__"]
    with pytest.raises(runpy._Error):
        runpy._get_module_details("json.absent", runpy._Error)


@relied_on_by("cli.sigterm._Handler")
def test_a_handler_that_is_an_int_passes_for_the_default():
    from fp8_compile.cli.sigterm import _Handler

    before = signal.signal(signal.SIGUSR1, handler := _Handler(signal.SIG_DFL))
    try:
        assert signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL
        assert signal._signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, before)
