"""Parameters stored in FP8, on one process."""

import copy
import gc
import io
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import fp8_compile
from fp8_compile import (
    Fp8Error,
    Fp8Warning,
    dequantize_state_dict,
    quantize_parameters,
    with_master_weights,
)
from fp8_compile.storage.weight import FORMAT_VERSION, StoredWeight, rebuild
from tests.support import oracle
from tests.support.backends import TENSORWISE, Interpreted, quick, quick_backend, real, step

RECIPES = ["tensorwise", "delayed", "rowwise", "rowwise_with_gw_hp", "blockwise", "mxfp8"]


def mlp(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(40, 150), nn.Tanh(), nn.Linear(150, 24)).to(dtype)


def rounded(weight, recipe, flavor="ocp"):
    _, block, rounding = oracle.RECIPES[recipe]
    block = (128, 128) if recipe == "blockwise" else block
    return oracle.rounded(weight, oracle.DTYPES["e4m3", flavor], block, rounding)


def saved_and_loaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.core
@pytest.mark.parametrize("flavor", ["ocp", "fnuz"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_weight_holds_the_recipes_values_at_about_a_byte_each(recipe, flavor):
    layer = nn.Linear(256, 200)
    weight, exact = layer.weight, layer.weight.detach().clone()
    assert quantize_parameters(layer, {"recipe": recipe, "flavor": flavor}) is layer
    assert layer.weight is weight and isinstance(weight, nn.Parameter) and weight.requires_grad
    assert weight.fp8_bytes.nbytes + weight.descales.nbytes <= 1.04 * exact.numel()
    oracle.assert_matches(weight.dequantize(), rounded(exact, recipe, flavor))
    x = torch.randn(3, 256)
    assert torch.equal(layer(x), F.linear(x, weight.dequantize(), layer.bias))
    with torch.inference_mode():
        assert torch.equal(layer(x), F.linear(x, weight.dequantize(), layer.bias))


@pytest.mark.core
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_backend_multiplies_the_stored_bytes(recipe):
    layer = nn.Linear(40, 170, bias=False)
    exact, x, grad = layer.weight.detach().clone(), torch.randn(9, 40), torch.randn(9, 170)
    quantize_parameters(layer, {"recipe": recipe})
    graphs = []
    compiled = torch.compile(layer, backend=quick_backend(graphs, recipe=recipe))
    output, grad_input, grad_weight = step(layer, compiled, x, grad)
    expected = oracle.linear(x, exact, grad, recipe)
    is_symmetric = recipe in ("tensorwise", "delayed", "blockwise")
    from_stored = oracle.linear(x, layer.weight.dequantize(), grad, recipe)
    oracle.assert_matches(output, expected[0])
    oracle.assert_matches(grad_input, (expected if is_symmetric else from_stored)[1])
    oracle.assert_matches(grad_weight, expected[2])
    uses = [record.storage for record in fp8_compile.report().gemms]
    assert uses[0] == "used as stored" and (uses[1] == uses[0]) == is_symmetric
    assert "stored_values" not in graphs[0].code
    saved = [node.meta["val"] for node in graphs[1].graph.find_nodes(op="placeholder")]
    assert [x.dtype for x in saved if x.numel() >= exact.numel()] == [torch.uint8]


@pytest.mark.parametrize(("recipe", "target"), [("blockwise", "h100"), ("mxfp8", "b200")])
def test_gpu_code_takes_stored_weights(recipe, target):
    layer = nn.Linear(40, 150, bias=False)
    x, grad = torch.randn(9, 40), torch.randn(9, 150)
    quantize_parameters(layer, {"recipe": recipe})
    results = step(layer, Interpreted(layer, target, recipe=recipe), x, grad)
    expected = oracle.linear(x, layer.weight.dequantize(), grad, recipe)
    for result, wanted in zip(results, expected, strict=True):
        oracle.assert_matches(result, wanted)


@pytest.mark.core
def test_through_inductor_under_autocast_and_after_an_update():
    layer = quantize_parameters(nn.Linear(32, 48, bias=False), {"recipe": "blockwise"})
    compiled, x = real(layer, recipe="blockwise"), torch.randn(16, 32).bfloat16()
    optimizer = with_master_weights(torch.optim.SGD(layer.parameters(), lr=0.1))
    for _ in range(2):
        with torch.autocast("cpu"):
            output = compiled(x)
        expected = oracle.linear(x, layer.weight.dequantize(), output, "blockwise")[0]
        oracle.assert_matches(output, expected)
        output.square().sum().backward()
        optimizer.step()
    assert fp8_compile.report().gemms[0].storage == "used as stored"


def test_another_recipe_than_the_stored_one_casts_again_and_says_so():
    layer = quantize_parameters(nn.Linear(32, 48, bias=False), {"recipe": "rowwise"})
    x = torch.randn(16, 32)
    output = quick(layer)(x)
    oracle.assert_matches(output, oracle.linear(x, layer.weight.dequantize(), output)[0])
    assert "cast again: it is stored as e4m3fn with row scales" in str(fp8_compile.report())


def test_explain_sees_stored_weights():
    with torch.device("meta"):
        layer, x = (
            quantize_parameters(nn.Linear(64, 64, bias=False), TENSORWISE),
            torch.empty(32, 64),
        )
    with torch.no_grad():
        graph = fp8_compile.explain(layer, x, options=TENSORWISE).graph
    assert "arrange(" in graph and graph.count("cast(") == 1


def test_eager_autograd_keeps_no_plain_copy():
    layer, saved = quantize_parameters(nn.Linear(32, 48), TENSORWISE), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        layer(torch.randn(5, 32, requires_grad=True)).sum().backward()
    assert [type(x) for x in saved if x.numel() == 32 * 48] == [StoredWeight]
    assert type(layer.weight.grad) is torch.Tensor


def test_heads_embeddings_routers_and_skipped_layers_stay_plain_and_ties_hold():
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(50, 32),
            "a": nn.Linear(32, 32),
            "tied": nn.Linear(32, 32),
            "skipped": nn.Linear(32, 32),
            "moe": nn.ModuleDict({"gate": nn.Linear(32, 4), "experts": nn.Linear(32, 32)}),
            "output": nn.Linear(32, 50),
        }
    )
    model.tied.weight = model.a.weight
    quantize_parameters(model, TENSORWISE | {"skip": "skipped"})
    stored = {name for name, p in model.named_parameters() if isinstance(p, StoredWeight)}
    assert stored == {"a.weight", "moe.experts.weight"} and model.tied.weight is model.a.weight
    with pytest.warns(Fp8Warning, match="changed nothing.*already"):
        quantize_parameters(model, TENSORWISE | {"skip": "skipped"})


@pytest.mark.core
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise", "mxfp8"])
def test_checkpoints_load_in_every_direction(recipe, assign):
    options = {"recipe": recipe}
    model, x = quantize_parameters(mlp(), options), torch.randn(3, 40)
    for source in (mlp(), model):
        with torch.device("meta"):
            fresh = quantize_parameters(mlp(), options)
        if not assign:
            fresh.to_empty(device="cpu")
        fresh.load_state_dict(saved_and_loaded(source.state_dict()), assign=assign)
        assert torch.equal(fresh[0].weight.fp8_bytes, model[0].weight.fp8_bytes)
        assert torch.equal(fresh(x), model(x))
    plain_state = dequantize_state_dict(model.state_dict())
    assert all(type(x) is torch.Tensor for x in plain_state.values())
    for state in (plain_state, model.state_dict()):
        plain = mlp()
        plain.load_state_dict(state)
        assert torch.equal(plain(x), model(x))
    assert torch.equal(copy.deepcopy(model)(x), model(x))
    assert torch.equal(model.bfloat16()[0].weight.fp8_bytes, fresh[0].weight.fp8_bytes)
    assert model(x.bfloat16()).dtype == torch.bfloat16


def test_a_version_1_checkpoint_opens():
    state = torch.load(Path(__file__).parents[1] / "stored" / "weights_v1.pt", weights_only=True)
    assert set(state) == {"tensorwise", "rowwise", "blockwise", "mxfp8"}
    for recipe, weight in state.items():
        oracle.assert_matches(
            weight.dequantize(), rounded(torch.arange(-70.0, 70).view(4, 35), recipe)
        )


def test_a_newer_or_damaged_weight_is_refused():
    _, (version, fields) = quantize_parameters(nn.Linear(8, 8), TENSORWISE).weight.__reduce_ex__(2)
    assert version == 1  # which older releases read
    with pytest.raises(Fp8Error, match=r"format version 3.*Upgrade"):
        rebuild(FORMAT_VERSION + 1, fields)
    with pytest.raises(Fp8Error, match="damaged"):
        rebuild(version, fields | {"descales": torch.ones(2, 1)})


@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise", "rowwise"])
def test_writing_some_rows_leaves_the_others_as_they_were(recipe):
    weight = quantize_parameters(nn.Linear(40, 200), {"recipe": recipe}).weight
    before, new = weight.dequantize(), 100 * torch.randn(30, 40)
    with torch.no_grad():
        weight[120:150] = new
        after = weight.dequantize()
        assert torch.equal(after[:120], before[:120]) and torch.equal(after[150:], before[150:])
        assert oracle.sqnr(new, after[120:150]) > 28
        weight.t()[3].zero_()
    assert not weight.dequantize()[:, 3].any() and weight.dequantize()[:, 4].any()


def test_a_plain_optimizer_is_refused_before_it_changes_anything():
    layer = quantize_parameters(nn.Linear(8, 8, bias=False), TENSORWISE)
    before = layer.weight.dequantize()
    layer(torch.randn(2, 8)).sum().backward()
    for settings in ({}, {"foreach": True}, {"fused": True}):
        with pytest.raises(Fp8Error, match="with_master_weights"):
            torch.optim.AdamW(layer.parameters(), **settings).step()
    assert torch.equal(layer.weight.dequantize(), before)


OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, lr=1e-2, momentum=0.9),
    "fused": lambda p: torch.optim.AdamW(p, lr=1e-3, fused=True),
    "foreach": lambda p: torch.optim.AdamW(p, lr=1e-3, foreach=True),
    "adagrad": lambda p: torch.optim.Adagrad(p, lr=1e-3),
    "adafactor": lambda p: torch.optim.Adafactor(p, lr=1e-3),
    "lbfgs": lambda p: torch.optim.LBFGS(p, lr=0.1, max_iter=2),
}


@pytest.mark.core
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_equals_a_straight_through_estimator(name):
    layer = quantize_parameters(nn.Linear(32, 16, bias=False), {"recipe": "rowwise"})
    master, x = layer.weight.dequantize().detach().requires_grad_(), torch.randn(8, 32)
    optimizer = OPTIMIZERS[name](layer.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=1.0)
    assert with_master_weights(with_master_weights(optimizer)) is optimizer
    reference = OPTIMIZERS[name]([master])

    def closure():
        optimizer.zero_grad()
        loss = layer(x).square().mean()
        loss.backward()
        return loss

    def reference_closure():
        weight = rounded(master, "rowwise").float().requires_grad_()
        loss = F.linear(x, weight).square().mean()
        [master.grad] = torch.autograd.grad(loss, weight)
        return loss

    for _ in range(4):
        if name == "lbfgs":
            optimizer.step(closure)
        else:
            closure(), optimizer.step()
        schedule.step()
        reference.step(reference_closure)
    assert optimizer.param_groups[0]["params"][0] is layer.weight
    assert torch.equal(optimizer.state[layer.weight]["master_weight"], master)
    assert torch.equal(layer.weight.dequantize(), rounded(master, "rowwise").float())


def trained(steps, states=None):
    model = quantize_parameters(mlp(torch.bfloat16), TENSORWISE)
    optimizer = with_master_weights(torch.optim.AdamW(model.parameters(), lr=1e-3))
    if states:
        optimizer.load_state_dict(states[1])
        model.load_state_dict(states[0])
    for seed in steps:
        torch.manual_seed(seed)
        model(torch.randn(8, 40).bfloat16()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


@pytest.mark.core
def test_resuming_is_bit_equal_and_keeps_float32_state():
    states = saved_and_loaded([each.state_dict() for each in trained(range(3))])
    resumed, whole = trained(range(3, 5), states), trained(range(5))
    torch.testing.assert_close(
        *(o.state_dict()["state"] for _, o in (resumed, whole)), rtol=0, atol=0
    )
    assert resumed[1].state[resumed[0][0].weight]["exp_avg"].dtype == torch.float32


def test_weights_loaded_into_the_model_replace_stale_masters():
    model, optimizer = trained(range(2))
    model.load_state_dict({name: -x for name, x in mlp().state_dict().items()})
    loaded = model[0].weight.dequantize()
    model(torch.zeros(1, 40).bfloat16()).sum().backward()
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()
    assert oracle.sqnr(loaded, model[0].weight.dequantize()) > 60


def test_an_optimizer_keeps_its_parameters_or_the_user_is_told():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    fp8_compile.state_dict(model)
    quantize_parameters(model, TENSORWISE)
    assert optimizer.param_groups[0]["params"][0] is model[0].weight

    model = mlp()
    view, stale = model[0].weight.t(), with_master_weights(torch.optim.SGD(model.parameters()))
    with pytest.warns(Fp8Warning, match="make it again"):
        quantize_parameters(model, TENSORWISE)
    assert type(view) is torch.Tensor and isinstance(model[0].weight, StoredWeight)
    before = model[0].weight.dequantize()
    model[0].weight.grad = torch.ones(before.shape)
    with pytest.raises(Fp8Error, match="Make it again"):
        stale.step()
    with_master_weights(torch.optim.SGD(model.parameters(), lr=1)).step()
    assert oracle.sqnr(before - 1, model[0].weight.dequantize()) > 28


def test_two_optimizers_add_up_their_updates_to_one_weight():
    stored = quantize_parameters(nn.Linear(32, 16, bias=False), TENSORWISE)
    plain = nn.Parameter(stored.weight.dequantize().detach())
    gradient, sides = torch.randn(16, 32), []
    for weight in (stored.weight, plain):
        kinds = (torch.optim.SGD([weight], lr=1e-4), torch.optim.Adam([weight], lr=1e-4))
        sides.append(list(map(with_master_weights, kinds)))
        for count in range(50):
            for optimizer in sides[-1]:
                weight.grad = gradient.clone()
                optimizer.step()
                if count == 20:
                    optimizer.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    torch.testing.assert_close(sides[0][1].state[stored.weight]["master_weight"], plain.detach())
    assert oracle.sqnr(plain, stored.weight.dequantize()) > 30


def test_a_master_is_freed_with_its_optimizer():
    model, optimizer = trained(range(1))
    master = weakref.ref(optimizer.state[model[0].weight]["master_weight"])
    del optimizer
    gc.collect()
    assert master() is None


class CallsSuper(torch.optim.SGD):
    def step(self):
        return super().step()


@pytest.mark.core
@pytest.mark.parametrize("kind", [torch.optim.SGD, CallsSuper])
@pytest.mark.parametrize("is_global", [False, True])
def test_step_hooks_see_the_models_weights_and_gradients(kind, is_global):
    layer, seen = quantize_parameters(nn.Linear(32, 32, bias=False).bfloat16(), TENSORWISE), []
    optimizer = with_master_weights(kind(layer.parameters(), lr=1.0))
    layer.weight.grad = torch.ones(32, 32).bfloat16()
    expected = layer.weight.dequantize().detach().float() - 0.25

    def before(optimizer, *_):
        seen.append(optimizer.param_groups[0]["params"][0] is layer.weight)
        nn.utils.clip_grad_value_(layer.parameters(), 0.25)

    def after(*_):
        seen.append(oracle.sqnr(expected, layer.weight.dequantize()) > 28)

    register = register_optimizer_step_pre_hook if is_global else optimizer.register_step_pre_hook
    with register(before), optimizer.register_step_post_hook(after):
        optimizer.step()
    assert seen[0] and seen[-1]


def test_masters_that_were_rounded_while_loading_are_refused_until_loaded_again():
    model, first = trained(range(2))
    second = torch.optim.AdamW(model.parameters())
    second.load_state_dict(first.state_dict())
    with pytest.raises(Fp8Error, match=r"rounded to torch.bfloat16.*with_master_weights"):
        with_master_weights(second).step()
    second.load_state_dict(first.state_dict())
    second.step()
    torch.testing.assert_close(*(each.state_dict()["state"] for each in (first, second)))


class TwoViews(nn.Linear):
    def forward(self, x):
        y = x + super().forward(x)
        return y[:, :8], y[:, 8:]


@pytest.mark.core
@pytest.mark.parametrize("is_trained", [False, True])
def test_a_graph_may_return_two_views_of_one_value(is_trained):
    layer = quantize_parameters(TwoViews(32, 32, bias=False), TENSORWISE).requires_grad_(is_trained)
    x, grad = torch.randn(16, 32, requires_grad=True), torch.randn(16, 32)
    output = torch.cat(quick(layer)(x), dim=1)
    output.backward(grad)
    expected = oracle.linear(x, layer.weight.dequantize(), grad)
    oracle.assert_matches(output, x + expected[0])
    oracle.assert_matches(x.grad, grad + expected[1])
    if is_trained:
        oracle.assert_matches(layer.weight.grad, expected[2])


@pytest.mark.core
def test_a_write_between_forward_and_backward_is_noticed():
    layer = quantize_parameters(nn.Linear(32, 32, bias=False), TENSORWISE)
    loss = real(layer)(torch.randn(16, 32, requires_grad=True)).sum()
    layer.load_state_dict({"weight": torch.randn(32, 32)})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.core
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_code_follows_each_change_of_a_weight(dynamic):
    layer, x = quantize_parameters(nn.Linear(32, 32, bias=False), TENSORWISE), torch.randn(16, 32)
    other = quantize_parameters(nn.Linear(32, 32), {"recipe": "mxfp8"}).weight
    compiled, new = quick(layer, dynamic), torch.randn(32, 32)
    for change in (
        lambda: None,
        lambda: setattr(layer.weight, "data", new),
        lambda: layer.weight[:8].copy_(9 * new[8:16]),  # its scales are now for each row
        lambda: layer.weight.copy_(-new),
        lambda: setattr(layer.weight, "data", other.data),
    ):
        with torch.no_grad():
            change()
            oracle.assert_matches(compiled(x), oracle.linear(x, layer.weight.dequantize(), x)[0])


@pytest.mark.core
def test_gradients_reach_a_weight_across_a_graph_break_and_from_inside_no_grad():
    layer = quantize_parameters(nn.Linear(32, 32, bias=False), TENSORWISE)
    x, grad = torch.randn(16, 32), torch.randn(16, 32)

    def broken(x):
        view, x = layer.weight.t(), x + 0
        torch._dynamo.graph_break()
        return x @ view

    [found] = torch.autograd.grad(quick(broken)(x), layer.weight, grad)
    torch.testing.assert_close(found, grad.T @ x)
    with torch.no_grad():
        output = quick(torch.enable_grad()(lambda x: layer(x)))(x)
    [found] = torch.autograd.grad(output, layer.weight, grad)
    oracle.assert_matches(found, oracle.linear(x, layer.weight.dequantize(), grad)[2])


@pytest.mark.core
def test_compiled_code_may_write_to_a_weight_return_it_or_dequantize_it():
    layer, new = quantize_parameters(nn.Linear(32, 32, bias=False), TENSORWISE), torch.randn(32, 32)

    @torch.no_grad()
    def function(new):
        layer.weight.copy_(2 * new)
        return layer.weight.t(), layer.weight.dequantize() + 1

    view, values = quick(function)(new)
    oracle.assert_matches(values, rounded(2 * new, "tensorwise") + 1)
    nn.init.zeros_(view)
    assert not layer.weight.any()


@pytest.mark.core
@pytest.mark.parametrize("is_stored", [False, True])
@torch._dynamo.config.patch(invalidate_compile_context_weakrefs=True)  # as for a named backend
def test_weights_can_be_swapped_and_moved_after_a_compiled_call(is_stored):
    model, x = nn.Sequential(*(TwoViews(32, 32) for _ in range(2))), torch.randn(16, 32)
    if is_stored:
        quantize_parameters(model, TENSORWISE)
    fp8_compile.register(model)
    backend = quick_backend(recipe="delayed", layer_recipes={"1": "rowwise"})
    for block in model:  # the second is a variant, compiled outside Dynamo
        block.compile(backend=backend)
        block(x)[0].sum().backward()
    state = fp8_compile.state_dict(model)
    for block in model:
        other = copy.deepcopy(block.weight)
        nn.init.zeros_(other)
        torch.utils.swap_tensors(block.weight, other)
        assert torch.equal(block(x)[0], (x + block.bias)[:, :8])
    torch.testing.assert_close(fp8_compile.state_dict(model.bfloat16()), state)
    assert state["0.weight"].any() and model[1](x.bfloat16())[0].dtype == torch.bfloat16
    assert len(fp8_compile.report().gemms) == 4


def test_a_weight_that_has_run_is_saved_and_copied_as_before():
    layer = nn.Linear(8, 8)
    layer.weight.label = "kept"
    quick(layer)(torch.randn(2, 8))
    assert vars(saved_and_loaded(layer.weight)) == vars(layer.weight) and layer.weight.label
    assert type(copy.deepcopy(vars(layer.weight))) is dict


@pytest.mark.core
def test_quantising_keeps_a_weights_hooks_and_gradient():
    layer, seen = nn.Linear(8, 8), []
    layer.weight.grad = torch.ones(8, 8)
    layer.weight.register_hook(torch.zeros_like)
    layer.weight.register_post_accumulate_grad_hook(seen.append)
    quantize_parameters(layer, TENSORWISE)(torch.randn(2, 8)).sum().backward()
    assert torch.equal(layer.weight.grad, torch.ones(8, 8)) and len(seen) == 1


@pytest.mark.parametrize("stored_first", [True, False])
def test_pefts_trainable_copies_stay_plain_and_take_an_ordinary_optimizer(stored_first):
    import peft

    config = peft.LoraConfig(target_modules=["0"], modules_to_save=["2"])
    if stored_first:
        model = peft.get_peft_model(quantize_parameters(mlp()), config)
    else:
        with pytest.warns(Fp8Warning, match="PEFT's trainable copy"):  # it is much of this model
            model = quantize_parameters(peft.get_peft_model(mlp(), config))
    head = model.base_model.model[2]
    frozen, trained = head.original_module.weight, head.modules_to_save["default"].weight
    assert isinstance(frozen, StoredWeight) and type(trained) is nn.Parameter
    assert torch.equal(trained, frozen.dequantize() if stored_first else mlp()[2].weight)
    model(torch.randn(4, 40)).sum().backward()
    expected = trained.detach().add(trained.grad, alpha=-1e-4)
    torch.optim.SGD(model.parameters(), lr=1e-4).step()
    assert torch.equal(trained, expected) and trained.grad.any()
    assert isinstance(copy.deepcopy(head).original_module.weight, StoredWeight)
