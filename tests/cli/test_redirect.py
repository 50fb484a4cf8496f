"""What becomes of a program's compiles under `fp8-compile run`."""

import copy
import gc
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fp8_compile
from fp8_compile import Fp8Warning, backend
from fp8_compile.cli.redirect import Redirect
from fp8_compile.distributed.gathered import GatheredWeight
from fp8_compile.runtime import names, session
from tests.support.backends import AUTO, quick, quick_compiler, real
from tests.support.ranks import fake_ranks

pytestmark = pytest.mark.filterwarnings("error:Nothing in this model|The .* pattern|The program")
core = pytest.mark.core
X = torch.linspace(-1, 1, 8 * 32).view(8, 32)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(32, 32, bias=False)

    def forward(self, x):
        return self.up(x).relu()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Block(), Block())

    def forward(self, x):
        return self.layers(x)


@pytest.fixture
def redirect(monkeypatch):
    """Starts redirecting. Its `settings` are Inductor's, for each graph that reached us."""

    def start(**options):
        started = Redirect({"emulate": True} | options)
        started.settings = settings
        started.install()
        return started

    settings = []
    monkeypatch.setattr(backend, "Compiler", lambda s: settings.append(s) or quick_compiler(s))
    monkeypatch.setattr(session, "current", session.Session())
    monkeypatch.setattr(names, "_finds_roots", False)
    monkeypatch.setattr("fp8_compile.cli.redirect.current", None)
    monkeypatch.setattr(torch, "compile", torch.compile)  # so that these are put back
    monkeypatch.setattr(FSDPState, "_root_pre_forward", FSDPState._root_pre_forward)
    return start


def recipes():
    gemms = fp8_compile.report().gemms
    return {gemm.fqn: gemm.recipe for gemm in gemms if gemm.gemm == "output"}


@core
@torch.no_grad()
def test_an_inductor_compile_gives_what_the_fp8_backend_gives(redirect):
    block = Block()
    expected = quick(block, recipe="rowwise")(X)
    redirect(recipe="rowwise")
    assert torch.equal(torch.compile(block)(X), expected)
    assert not torch.equal(block(X), expected)


@core
@torch.no_grad()
def test_each_call_keeps_its_own_mode_and_options(redirect):
    block, started = Block(), redirect(memory="low")
    calls = [
        torch.compile(block, mode="reduce-overhead"),
        torch.compile(block, options={"epilogue_fusion": False}),
        torch.compile(block, backend="fp8", options={"skip": ["up"]}),
    ]
    results = [call(X) for call in calls * 2]
    assert started.settings == [{"triton.cudagraphs": True}, {"epilogue_fusion": False}, {}]
    assert [torch.equal(each, block(X)) for each in results] == [False, False, True] * 2


@core
@torch.no_grad()
def test_a_stance_of_the_programs_own_holds_as_under_python(redirect):
    block = Block()
    redirect()
    compiled = torch.compile(block, backend="eager")
    with torch.compiler.set_stance("force_eager"):
        assert torch.equal(compiled(X), block(X))
    with torch.compiler.set_stance("default"):
        assert not torch.equal(compiled(X), block(X))


@core
@torch.no_grad()
def test_every_spelling_of_compile(redirect):
    block = Block()
    expected = quick(block, **AUTO)(X)
    redirect()
    assert torch.equal(torch.compile(dynamic=False)(block)(X), expected)
    assert torch.equal(torch.compile(model=block.forward, mode="default")(X), expected)
    assert torch.equal(torch.compiler.compile(block, backend="eager")(X), expected)
    assert torch.equal(torch.compile(block, disable=True)(X), block(X))
    with pytest.raises(RuntimeError, match="Either mode or options"):
        torch.compile(block, mode="default", options={})


@core
@torch.no_grad()
def test_a_compile_within_compiled_code(redirect):
    block, kept = Block(), []
    expected = quick(block, **AUTO)(X)
    redirect()
    assert torch.equal(
        torch.compile(lambda x: torch.compile(block)(x), fullgraph=True)(X), expected
    )

    def given_up_on():
        for _ in range(1):
            torch._dynamo.skip_frame()
            kept.append(torch.compile(block))

    torch.compile(given_up_on)()
    assert torch.equal(kept[0](X), expected)


@core
@torch.no_grad()
def test_a_guard_filter_is_kept(redirect):
    redirect()
    block, seen = Block(), []
    options = {"guard_filter_fn": lambda guards: seen.append(1) or [True] * len(guards)}
    assert not torch.equal(torch.compile(block, options=options)(X), block(X)) and seen


@core
def test_a_step_that_calls_backward(redirect):
    block = Block()
    [expected] = torch.autograd.grad(quick(block, **AUTO)(X).sum(), block.up.weight)
    redirect()
    torch.compile(lambda x: block(x).sum().backward())(X)
    assert torch.equal(block.up.weight.grad, expected)


@pytest.mark.filterwarnings("error:.*were used outside code")
@pytest.mark.parametrize(
    ("compiled", "options", "expected"),
    [
        pytest.param("first block", {}, ["layers.0.up"], marks=core),
        ("forward", {}, ["layers.0.up", "layers.1.up"]),
        ("model", {"skip": ["layers.0"]}, ["layers.1.up"]),
        ("step", {}, ["layers.0.up", "layers.1.up"]),
        ("blocks without a root", {"skip": ["layers.0"]}, ["layers.1.up"]),
        ("model", {"all_gather": False}, []),
    ],
)
def test_fsdp2_gathers_in_fp8_only_what_is_compiled(redirect, compiled, options, expected):
    class Compiled(Block):
        pass

    redirect(**options)
    with fake_ranks(2):
        model = step = Model()
        mesh, kinds = torch.distributed.init_device_mesh("cpu", (2,)), {}
        if compiled == "forward":
            Compiled.forward = torch.compile(Block.forward)
            model.layers = nn.Sequential(Compiled(), Compiled())
        for module in (*model.layers, model)[: 2 if "without" in compiled else 3]:
            fully_shard(module, mesh=mesh)
        for block in model.layers[
            : {"first block": 1, "blocks without a root": 2}.get(compiled, 0)
        ]:
            block.compile()
        if compiled in ("model", "step"):
            step = torch.compile(model if compiled == "model" else lambda x: model(x))
        for _ in range(2):
            step(X).sum().backward()
        for index, block in enumerate(model.layers):
            block.unshard()
            kinds[f"layers.{index}.up"] = isinstance(block.up.weight, GatheredWeight)
    gemms = [each for each in fp8_compile.report().gemms if each.gemm == "output"]
    assert [each.fqn for each in gemms if each.gathers.get("weight") == "FP8"] == expected
    assert [name for name, is_fp8 in kinds.items() if is_fp8] == expected


@torch.no_grad()
def test_experts_that_a_rank_may_not_run_keep_a_plain_gather(redirect):
    redirect()
    with fake_ranks(2):
        model = nn.Sequential(Block())
        model.experts = nn.Sequential(Block())
        fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
        torch.compile(model)(X)
    gathers = {each.fqn: each.gathers["weight"] for each in fp8_compile.report().gemms}
    assert gathers["0.up"] == "FP8" and "some ranks may not run" in gathers["experts.0.up"]


@core
@torch.no_grad()
def test_a_warm_model_does_not_recompile_under_another_stance(redirect):
    redirect()
    compiled = torch.compile(Block())
    converted = compiled(X)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(X), converted)


@core
def test_a_checkpointed_block_with_side_effects_is_converted_in_any_thread(redirect):
    block, calls = Block(), []

    def noted(x):
        calls.append(1)
        return block(x)

    redirect()
    step = torch.compile(lambda x: torch.utils.checkpoint.checkpoint(noted, x, use_reentrant=False))
    with ThreadPoolExecutor(1) as pool:
        assert not torch.equal(pool.submit(step, X).result(), block(X))


@pytest.mark.slow
def test_lite_mode_is_in_fp8_too():
    block, results = Block(), []
    for mode in ("default", "lite"):
        output = real(block, mode=mode)(X)
        results.append((output, *torch.autograd.grad(output.sum(), block.up.weight)))
    torch.testing.assert_close(*results)
    assert not torch.equal(output, block(X))


@torch.no_grad()
def test_the_programs_own_recipe_wins_with_a_warning(redirect):
    redirect(recipe="rowwise")
    with pytest.warns(Fp8Warning, match="recipe='blockwise', which is kept in place of"):
        torch.compile(Block(), backend="fp8", options={"recipe": "blockwise"})(X)
    assert recipes() == {"up": "blockwise"}


@torch.no_grad()
def test_a_program_may_skip_more_than_the_command_line_without_a_warning(redirect):
    redirect(skip="layers.0")
    torch.compile(Model(), backend="fp8", options={"skip": ["layers.0", "layers.1"]})
    with pytest.warns(Fp8Warning, match="which is kept in place of"):
        torch.compile(Model(), backend="fp8", options={"skip": ["layers.1"]})


@torch.no_grad()
def test_another_backend_is_replaced_and_its_options_are_named(redirect):
    redirect()
    with pytest.warns(Fp8Warning, match="'workspace', which has no effect"):
        torch.compile(Block(), backend="aot_eager", options={"workspace": 1})(X)
    assert recipes() == {"up": "speculative"}


@core
def test_fullgraph_and_dynamic_are_kept(redirect):
    def breaks(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    started = redirect()
    for _ in range(2):
        with pytest.raises(torch._dynamo.exc.Unsupported, match="graph_break"):
            torch.compile(breaks, fullgraph=True)(X)
        torch.compiler.reset()
    assert torch.equal(torch.compile(breaks)(X), breaks(X)) and len(started.settings) == 2
    whole = torch.compile(lambda x: x[x > 0].sum() * x.argmax().item(), fullgraph=True)
    assert whole(X) == X[X > 0].sum() * 255 and len(started.settings) == 3
    dynamic = torch.compile(lambda x: x * 3, dynamic=True)
    assert [len(dynamic(torch.ones(size))) for size in (5, 7)] == [5, 7]
    assert len(started.settings) == 4


@core
def test_blocks_have_their_full_names(redirect):
    redirect(layer_recipes={"layers.1.*": "rowwise"})
    model = copy.deepcopy(Model())
    for index, block in enumerate(model.layers):
        model.layers[index] = checkpoint_wrapper(block)
        model.layers[index].compile()
    for block in model.layers:  # the model itself is never called
        block(X).sum().backward()
    assert recipes() == {"layers.0.up": "speculative", "layers.1.up": "rowwise"}


@torch.no_grad()
def test_a_compiled_function_has_its_models_names(redirect):
    redirect(skip=["layers.0"])
    model = Model()
    torch.compile(lambda net, x: net(x).sum())(model, X)
    assert recipes() == {"layers.0.up": None, "layers.1.up": "speculative"}


@torch.no_grad()
def test_a_pattern_that_misses_names_a_full_path(redirect):
    redirect(skip=["layer.0.up"])
    model = Model()
    with pytest.warns(Fp8Warning, match=r"matches no layer.* such as 'layers.0.up'\.$"):
        torch.compile(model.layers[0])(X)


@torch.no_grad()
def test_weights_that_escaped_are_reported_after_the_model_is_freed(redirect):
    redirect()
    model = Model()
    model.layers[1].forward = torch.compiler.disable(model.layers[1].forward)
    model.compile()
    with pytest.warns(Fp8Warning, match="have not reached"):
        model(X), model(X)
    del model
    torch.compiler.reset()
    gc.collect()
    assert fp8_compile.report().uncompiled == ["layers.1.up.weight"]


@core
def test_torchs_own_compiles_keep_their_backends(redirect):
    class Branches(nn.Module):
        def forward(self, x):
            return torch.cond(x.max() > 0, torch.sin, torch.cos, (x,))

    started, q = redirect(), X.view(1, 1, 16, 16)
    assert torch.equal(Branches()(X), X.sin())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "flex_attention called without")
        attended = flex_attention(q, q, q)
    torch.testing.assert_close(attended, nn.functional.scaled_dot_product_attention(q, q, q))
    for strict in (False, True):
        exported = torch.export.export(Branches(), (X,), strict=strict)
        assert torch.equal(exported.module()(X), X.sin())
    assert len(started.settings) == 0


@core
def test_masks_and_optimizers_compile_without_a_word(redirect):
    def causal(batch, head, query, key):
        return query >= key

    started, sizes = redirect(skip=["layers.0"]), (None, None, 256, 256, "cpu")
    mask = torch.compile(create_block_mask)(causal, *sizes)
    assert torch.equal(mask.to_dense(), create_block_mask(causal, *sizes).to_dense())
    model = Model()
    torch.compile(model)(X).sum().backward()
    weight, graphs = model.layers[1].up.weight, len(started.settings)
    expected = weight.detach() - 0.5 * weight.grad
    torch.compile(torch.optim.SGD(model.parameters(), lr=0.5).step)()
    torch.testing.assert_close(weight, expected)
    assert len(started.settings) > graphs
    fp8_compile.reset()
    torch.compile(model)(X[:4])  # traced after the optimizer has fixed the weights' addresses
    assert recipes() == {"layers.0.up": None, "layers.1.up": "speculative"}


@pytest.mark.slow
def test_advise_keeps_its_own_backend(redirect):
    started = redirect()
    advice = fp8_compile.advise(Block(), X)
    assert advice.report.gemms and len(started.settings) == 0


@pytest.mark.slow
def test_trls_sft_trainer(redirect, tmp_path, monkeypatch):
    import accelerate
    import datasets
    import transformers
    import trl

    from tests.support.llama import tiny_llama

    def losses(compiles):
        settings = trl.SFTConfig(
            tmp_path, torch_compile=compiles, max_steps=4, per_device_train_batch_size=2,
            learning_rate=1e-2, logging_steps=1, use_cpu=True, report_to=[], save_strategy="no",
        )  # fmt: skip
        trainer = trl.SFTTrainer(
            tiny_llama(vocab_size=384), settings,
            train_dataset=datasets.Dataset.from_dict({"text": ["eight bits are enough"] * 8}),
            processing_class=transformers.ByT5Tokenizer(),
        )  # fmt: skip
        try:
            trainer.train()
        finally:
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    monkeypatch.setattr("os.environ", dict(os.environ))  # the trainer leaves its settings there
    exact = losses(compiles=False)
    redirect(layer_recipes={"model.layers.0.mlp.*": "rowwise"})
    assert losses(compiles=True) == pytest.approx(exact, rel=0.02) and exact[-1] < exact[0] - 0.5
    blocks = {name: recipe for name, recipe in recipes().items() if "_proj" in name}
    assert len(blocks) == 7 and {*fp8_compile.report().uncompiled} <= {"lm_head.weight"}
    for name, recipe in blocks.items():
        assert recipe == ("rowwise" if name.startswith("model.layers.0.mlp") else "speculative")
