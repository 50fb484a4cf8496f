"""What is done to a stored weight gives a plain one's result, to FP8 rounding, or is refused."""

import contextlib
import copy
import ctypes
import io
import pickle
import tempfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate import PartialState, cpu_offload, disk_offload, dispatch_model
from accelerate.hooks import remove_hook_from_submodules
from accelerate.utils import save, set_module_tensor_to_device
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from safetensors.torch import load_file, save_model
from torch import nn
from torch.nn import init, utils
from torch.nn.utils import parametrizations, parametrize, prune

from fp8_compile import (
    Fp8Error,
    dequantize_state_dict,
    export_safetensors,
    load_safetensors,
    quantize_parameters,
    with_master_weights,
)
from fp8_compile.storage.weight import StoredWeight
from tests.support import oracle
from tests.support.backends import TENSORWISE, quick
from tests.support.llama import tiny_llama

ONE_ROUNDING_DB = 28  # e4m3 keeps about 31


def values(weight):
    return (weight.dequantize() if isinstance(weight, StoredWeight) else weight).detach().clone()


def like(layer):
    return torch.randn(layer.weight.shape).to(layer.weight.dtype)


def assigning(new):
    return lambda layer: setattr(layer.weight, "data", new(layer))


def on_weight(function, *args, **kwargs):
    return lambda layer: function(layer.weight, *args, **kwargs)


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def swap_out_and_back(layer, stand_in):
    kept = layer.weight.data
    layer.weight.data = stand_in
    layer.weight.data = kept


def refill(layer):
    state = copy.deepcopy(layer.state_dict())
    layer.to_empty(device="cpu").load_state_dict(state)


def through_meta(layer):
    state = copy.deepcopy(layer.state_dict())
    layer.to("meta").to_empty(device="cpu").load_state_dict(state)


def through_accelerate(layer):
    value = layer.weight.detach()
    set_module_tensor_to_device(layer, "weight", "meta")
    set_module_tensor_to_device(layer, "weight", "cpu", value)


def offloaded(layer):
    x = torch.randn(3, layer.in_features).to(layer.weight.dtype)
    before = layer(x)
    assert torch.equal(cpu_offload(layer, "cpu")(x), before)
    remove_hook_from_submodules(layer)


def pruned(layer):
    prune.random_unstructured(layer, "weight", 0.5)
    prune.remove(layer, "weight")


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def parametrized(layer):
    parametrize.register_parametrization(layer, "weight", Doubled())
    parametrize.remove_parametrizations(layer, "weight")


def normalized(layer):
    parametrizations.weight_norm(layer)
    parametrize.remove_parametrizations(layer, "weight")


def row_by_row(layer):
    for row, new in zip(layer.weight, like(layer), strict=True):
        row.copy_(new)


# These keep the parameter itself, with its hooks and attributes.
IN_PLACE = {
    "cpu": lambda layer: layer.cpu(),
    "bfloat16": lambda layer: layer.bfloat16(),
    "half": lambda layer: layer.half(),
    "float": lambda layer: layer.float(),
    "double": lambda layer: layer.double(),
    "type": lambda layer: layer.type(torch.FloatTensor),
    "to_empty": refill,
    "share_memory": lambda layer: layer.share_memory(),
    "reset_parameters": lambda layer: layer.reset_parameters(),
    "load_state_dict": lambda layer: layer.load_state_dict({"weight": like(layer)}),
    "own state": lambda layer: layer.load_state_dict(reloaded(layer.state_dict())),
    "plain state": lambda layer: layer.load_state_dict(dequantize_state_dict(layer.state_dict())),
    "data": assigning(like),
    "data from itself": assigning(lambda layer: 3 * layer.weight.data),
    "data from a view": assigning(lambda layer: layer.weight.data.t().t()),
    "data moved": assigning(lambda layer: layer.weight.data.to("cpu", torch.bfloat16, copy=True)),
    "data swapped": lambda layer: swap_out_and_back(layer, like(layer)),
    "data freed": lambda layer: swap_out_and_back(layer, torch.empty(0)),
    "vector_to_parameters": lambda layer: utils.vector_to_parameters(
        -utils.parameters_to_vector(layer.parameters()), layer.parameters()
    ),
    "foreach_copy": lambda layer: torch._foreach_copy_([layer.weight], [like(layer)]),
    "out": lambda layer: torch.add(layer.weight, like(layer), out=layer.weight),
    "row by row": row_by_row,
    "mask": lambda layer: layer.weight.mul_(torch.rand(layer.weight.shape) > 0.3),
    "masked_fill": lambda layer: layer.weight.masked_fill_(like(layer) > 1, 0.1),
    "index": lambda layer: layer.weight.__setitem__(([1, 5], 3), 0.25),
    "divide": lambda layer: layer.weight.data.div_(3),
    "clamp": lambda layer: layer.weight.data.clamp_(-0.1, 0.1),
    "tril": lambda layer: layer.weight.tril_(),
    "trunc_normal": on_weight(init.trunc_normal_, std=0.02),
    "trunc_normal, cut": on_weight(init.trunc_normal_, mean=0.01),
    "trunc_normal, narrow": on_weight(init.trunc_normal_, a=0.1, b=0.5),
    "orthogonal": lambda layer: init.orthogonal_(layer.float().weight, 1.005),
    "sparse": on_weight(init.sparse_, 0.5),
    "constant": on_weight(init.constant_, 0.3),
} | {
    name: on_weight(getattr(init, f"{name}_"))
    for name in [
        "uniform",
        "normal",
        "ones",
        "zeros",
        "eye",
        "xavier_uniform",
        "xavier_normal",
        "kaiming_normal",
    ]
}
# These may give the layer a new parameter, or return a new layer.
REPLACING = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer)),
    "torch.save": lambda layer: reloaded(layer, weights_only=False),
    "assign": lambda layer: layer.load_state_dict({"weight": like(layer)}, assign=True),
    "meta": through_meta,
    "set_module_tensor_to_device": through_accelerate,
    "cpu_offload": offloaded,
    "prune": pruned,
}
# These may be refused, or leave a plain parameter.
OTHERS = {
    "add": lambda layer: layer.weight.add_(like(layer)),
    "decay": lambda layer: layer.weight.mul_(0.999),
    "lerp": lambda layer: layer.weight.lerp_(like(layer), 0.5),
    "accumulate": lambda layer: layer.weight.index_add_(0, torch.tensor([2]), like(layer)[:1]),
    "rows": lambda layer: layer.weight[8:20].copy_(9 * like(layer)[8:20]),
    "set": lambda layer: layer.weight.set_(like(layer)),
    "parametrize": parametrized,
    "weight_norm": lambda layer: normalized(layer) if layer.weight.any(1).all() else None,
}
OPERATIONS = IN_PLACE | REPLACING | OTHERS
OPTIMIZERS = [
    "SGD",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "ASGD",
    "Adagrad",
    "Adadelta",
    "Adafactor",
]


class Twins(RuleBasedStateMachine):
    """Before each step the plain layer takes the stored one's values, so each rounds just once."""

    @initialize(recipe=st.sampled_from(["tensorwise", "rowwise", "blockwise", "mxfp8"]))
    def start(self, recipe):
        torch.manual_seed(0)
        self.options, self.seed = {"recipe": recipe}, 0
        self.stored = quantize_parameters(nn.Linear(40, 24, bias=False), self.options)

    def plain(self):
        plain = nn.Linear(40, 24, bias=False)
        plain.weight = nn.Parameter(values(self.stored.weight))
        return plain

    def seeded(self, operation, layer):
        torch.manual_seed(self.seed)
        with torch.no_grad():
            result = operation(layer)
        return result if isinstance(result, nn.Module) else layer

    def assert_like(self, plain):
        ours, theirs = values(self.stored.weight), values(plain.weight)
        # Half a step of e4m3 and one of bfloat16, or half of e4m3's least subnormal value.
        least = float(theirs.abs().max()) * 2**-17
        torch.testing.assert_close(ours, theirs, rtol=1 / 16 + 1 / 128, atol=least)
        kinds = [
            (isinstance(x.weight, nn.Parameter), x.weight.requires_grad)
            for x in (self.stored, plain)
        ]
        assert kinds[0] == kinds[1]

    @rule(name=st.sampled_from(list(OPERATIONS)))
    def apply(self, name):
        self.seed += 1
        before, weight, seen = values(self.stored.weight), self.stored.weight, []
        plain = self.seeded(OPERATIONS[name], self.plain())
        with contextlib.ExitStack() as hooks:
            if name in IN_PLACE:
                hooks.enter_context(weight.register_post_accumulate_grad_hook(seen.append))
                weight.label = name
            try:
                self.stored = self.seeded(OPERATIONS[name], self.stored)
            except Fp8Error:
                assert name in OTHERS
                parametrized = parametrize.is_parametrized(self.stored)
                self.stored = self.plain() if parametrized else self.stored
                assert torch.equal(values(weight), before)
            else:
                self.assert_like(plain)
                assert name in OTHERS or isinstance(self.stored.weight, StoredWeight)
            if name in IN_PLACE:
                assert self.stored.weight is weight and weight.label == name
                self.stored(like(self.stored)).sum().backward()
                assert len(seen) == 1
                weight.grad = None
        if not isinstance(self.stored.weight, StoredWeight):
            self.stored = quantize_parameters(self.plain().float(), self.options)

    @rule(name=st.sampled_from(OPTIMIZERS), between=st.sampled_from(list(IN_PLACE)))
    def train(self, name, between):
        """Each step is far too small to change an FP8 value by itself."""
        self.seed += 1
        self.stored = copy.deepcopy(self.stored).float()  # without an earlier master
        gradient, plain = torch.randn(24, 40), self.plain()
        lr = 4e-3 * max(float(values(plain.weight).std()), 0.01)
        for layer in (self.stored, plain):
            optimizer = with_master_weights(getattr(torch.optim, name)(layer.parameters(), lr=lr))
            for step in range(40):
                layer.weight.grad = gradient.clone()
                optimizer.step()
                optimizer.zero_grad()
                if step == 0:
                    self.seeded(IN_PLACE[between], layer).float()
        # It has been rounded before the operation, after it, and at the end.
        assert oracle.sqnr(plain.weight, values(self.stored.weight)) > ONE_ROUNDING_DB - 5


TestTwins = Twins.TestCase
TestTwins.settings = settings(settings.default, max_examples=25, stateful_step_count=20)


@pytest.mark.core
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_on_its_own(name):
    for recipe in ("tensorwise", "mxfp8"):
        twins = Twins()
        twins.start(recipe)
        twins.apply(name)


def tied_chain():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(4)))
    model[2].weight = model[0].weight
    return quantize_parameters(model, TENSORWISE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("how", ["cpu", "disk", "dispatch"])
def test_accelerate_offloads_each_weight_as_itself(how, dtype):
    model, x = tied_chain().to(dtype), torch.randn(3, 16, dtype=dtype)
    expected = model(x)
    with tempfile.TemporaryDirectory() as folder:
        if how == "cpu":
            cpu_offload(model, "cpu")
        elif how == "disk":
            disk_offload(model, folder, "cpu")
        else:
            places = {"0": "cpu", "1": "disk", "2": "cpu", "3": "disk"}
            dispatch_model(model, places, main_device="cpu", offload_dir=folder)
        assert torch.equal(model(x), expected) and torch.equal(model(x), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_safetensors_holds_the_values(tmp_path, dtype):
    model = quantize_parameters(tiny_llama().to(dtype), {"recipe": "rowwise"})
    expected = dequantize_state_dict(model.state_dict())
    model.save_pretrained(tmp_path / "pretrained")
    torch.testing.assert_close(
        type(model).from_pretrained(tmp_path / "pretrained").state_dict(), expected, rtol=0, atol=0
    )
    tied, _ = tied_chain().to(dtype), PartialState(cpu=True)
    save(tied.state_dict(), tmp_path / "tied", safe_serialization=True)
    saved = load_file(tmp_path / "tied")
    assert len(saved) == 7 and all(torch.equal(x, tied.state_dict()[k]) for k, x in saved.items())
    save_model(tied, tmp_path / "model")
    torch.testing.assert_close(load_file(tmp_path / "model"), saved, rtol=0, atol=0)


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_asynchronous_checkpoint_holds_the_weights_as_they_were(tmp_path):
    model = tied_chain()
    expected = dequantize_state_dict(model.state_dict())
    pending = dcp.async_save(model.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    init.zeros_(model[1].weight)
    pending.result()
    dcp.load(model.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    torch.testing.assert_close(dequantize_state_dict(model.state_dict()), expected, rtol=0, atol=0)


def test_only_tied_weights_have_equal_pointers():
    pointers = [layer.weight.data.data_ptr() for layer in tied_chain()]
    assert len(set(pointers)) == 3 and pointers[0] == pointers[2] != pointers[1]


def update_through_state(layer, step):
    layer.load_state_dict({"weight": layer.state_dict()["weight"] + step})


def update_a_clone(layer, step):
    clone = layer.weight.clone()
    layer.weight.copy_(clone.copy_(clone + step))


def update_with_a_new_optimizer(layer, step):
    layer.weight.grad = -step
    with_master_weights(torch.optim.SGD(layer.parameters(), lr=1)).step()


def update_each_row(layer, step):
    for row in range(2):
        layer.weight[row::2] = layer.weight[row::2] + step[row::2]


def near_identity(step):
    return torch.eye(len(step)) + step.repeat(1, 2)[:, : len(step)]


UPDATES = {
    "add_": lambda layer, step: layer.weight.add_(step),
    "copy_": lambda layer, step: layer.weight.copy_(layer.weight + step),
    "dequantize": lambda layer, step: layer.weight.data.copy_(values(layer.weight) + step),
    "data": lambda layer, step: setattr(layer.weight, "data", layer.weight.data + step),
    "out": lambda layer, step: torch.add(layer.weight, step, out=layer.weight),
    "index_put_": lambda layer, step: layer.weight.index_put_((step != 0,), step.flatten(), True),
    "decay": lambda layer, step: layer.weight.mul_(0.975),
    "addmm": lambda layer, step: layer.weight.copy_(torch.addmm(layer.weight, torch.eye(48), step)),
    "right product": lambda layer, step: layer.weight.copy_(layer.weight @ near_identity(step.T)),
    "left product": lambda layer, step: layer.weight.copy_(near_identity(step) @ layer.weight),
    "rows": update_each_row,
    "compiled": torch.compile(
        lambda layer, step: layer.weight.copy_(layer.weight + step), backend="aot_eager"
    ),
    "state": update_through_state,
    "assign": lambda layer, step: layer.load_state_dict(
        {"weight": layer.weight + step}, assign=True
    ),
    "clone": update_a_clone,
    "vector": lambda layer, step: utils.vector_to_parameters(
        utils.parameters_to_vector(layer.parameters()) + step.flatten(), layer.parameters()
    ),
    "new optimizers": update_with_a_new_optimizer,
}


@pytest.mark.parametrize("size", [0.003, 0.03])
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
@pytest.mark.parametrize("name", UPDATES)
@torch.no_grad()
def test_repeated_small_updates_add_up_or_are_refused(name, recipe, size):
    stored = quantize_parameters(nn.Linear(64, 48, bias=False), {"recipe": recipe})
    plain = nn.Linear(64, 48, bias=False)
    plain.weight.copy_(stored.weight)
    step = size * plain.weight.std() * torch.randn(48, 64).sign()
    try:
        for _ in range(60):
            UPDATES[name](plain, step), UPDATES[name](stored, step)
    except Fp8Error as error:
        assert "with_master_weights" in str(error) and name != "new optimizers"
    else:
        assert oracle.sqnr(plain.weight, values(stored.weight)) > ONE_ROUNDING_DB


@torch.no_grad()
def trained_with(change, recipe, every=1, steps=60):
    """A plain weight and a stored one, each given `change` between an optimizer's steps."""
    stored = quantize_parameters(nn.Linear(64, 48, bias=False), {"recipe": recipe}).weight
    plain, grad = nn.Parameter(values(stored)), torch.randn(48, 64)
    for weight in plain, stored:
        optimizer, weight.grad = with_master_weights(torch.optim.SGD([weight], lr=1e-4)), grad
        for step in range(steps):
            optimizer.step()
            if step % every == 0:
                change(weight)
    return plain, values(stored)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
@pytest.mark.parametrize(
    ("change", "every"),
    [
        (lambda weight: weight.copy_(weight * 0.997), 1),
        (lambda weight: setattr(weight, "data", weight.data * 0.997), 1),
        (lambda weight: weight.mul_(0.985), 1),
        (lambda weight: weight.copy_(weight - 2e-4 * weight.sign()), 5),
    ],
)
def test_small_updates_between_an_optimizers_steps_are_refused(change, every, recipe):
    with pytest.raises(Fp8Error, match="inside that optimizer's step"):
        trained_with(change, recipe, every)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.clamp_(-0.1, 0.1),
        lambda weight: setattr(weight, "data", weight.data.clamp(-0.1, 0.1)),
        lambda weight: weight.mul_(torch.arange(64) % 2),
    ],
)
def test_it_can_be_clamped_or_pruned_after_each_step(change, recipe):
    assert oracle.sqnr(*trained_with(change, recipe)) > ONE_ROUNDING_DB


def test_an_average_can_be_swapped_in_for_each_evaluation():
    def evaluate(weight):
        kept = values(weight)
        weight.copy_(kept * (1 + 0.01 * torch.randn_like(kept)))
        weight.copy_(kept)

    assert oracle.sqnr(*trained_with(evaluate, "rowwise", every=100, steps=301)) > ONE_ROUNDING_DB


def add_to_largest(weight, step):
    weight[3, 3] = weight[3, 3] + 1e-3


def drift_beside_an_edit(weight, step):
    new = weight + 2e-4
    new[step % 48, :4] *= -1
    weight.copy_(new)


@pytest.mark.parametrize(
    ("start", "change"),
    [
        (init.normal_, add_to_largest),
        (init.ones_, lambda weight, _: weight.copy_(weight - 3e-3)),
        (lambda weight: weight.copy_(weight.sign()), lambda weight, _: weight.copy_(weight * 0.99)),
        (lambda weight: weight, drift_beside_an_edit),
    ],
)
@torch.no_grad()
def test_small_updates_do_not_pass_for_clamping_or_editing(start, change):
    weight = quantize_parameters(nn.Linear(64, 48), {"recipe": "rowwise"}).weight
    start(weight)
    if change is add_to_largest:
        weight[3, 3] = 8
    with pytest.raises(Fp8Error, match="rounded away"):
        for step in range(10):
            change(weight, step)


PARTS = {
    "first rows": lambda weight: weight[:16],
    "middle rows": lambda weight: weight[16:32],
    "columns": lambda weight: weight[:, 8:40],
    "transpose": lambda weight: weight.t(),
}


def layer_over(part):
    """Its parameter is a view of a stored weight, as when a fused layer is taken apart."""
    model = quantize_parameters(nn.Sequential(nn.Linear(64, 48, bias=False)), TENSORWISE)
    model[0].weight = nn.Parameter(PARTS[part](model[0].weight.data))
    return model, model[0].weight


@pytest.mark.parametrize("part", PARTS)
def test_a_parameter_that_is_a_view_trains_once_it_has_its_own_memory(part):
    _, weight = layer_over(part)
    before, weight.grad = values(weight), torch.randn(weight.shape)
    optimizer = with_master_weights(torch.optim.SGD([weight], lr=0.1))
    with pytest.raises(Fp8Error, match=r"data\.clone"):
        optimizer.step()
    weight.data = weight.data.clone()
    optimizer.step()
    assert oracle.sqnr(before - 0.1 * weight.grad, values(weight)) > ONE_ROUNDING_DB


@pytest.mark.parametrize("part", PARTS)
def test_a_parameter_that_is_a_view_saves_and_loads_as_itself(part, tmp_path):
    model, weight = layer_over(part)
    export_safetensors(model, tmp_path)
    twin = nn.Sequential(nn.Linear(*reversed(weight.shape), bias=False))
    load_safetensors(twin, tmp_path)
    for saved in twin[0].weight, reloaded(weight):
        assert isinstance(saved, nn.Parameter) and saved.requires_grad
        assert oracle.sqnr(values(weight), values(saved)) > ONE_ROUNDING_DB
    new = torch.randn(weight.shape) / 10
    model.load_state_dict({"0.weight": new})
    assert oracle.sqnr(new, values(weight)) > ONE_ROUNDING_DB


@pytest.mark.parametrize(
    "mend", [torch.Tensor.nan_to_num_, lambda weight: weight.masked_fill_(weight.isnan(), 0)]
)
@torch.no_grad()
def test_values_that_a_nan_took_with_it_are_not_replaced_unnoticed(mend):
    weight = quantize_parameters(nn.Linear(8, 8), TENSORWISE).weight
    weight[0] = 0
    weight.div_(weight.norm(dim=1, keepdim=True))
    with pytest.raises(Fp8Error, match="NaN"):
        mend(weight)
    assert torch.equal(values(weight.copy_(torch.eye(8))), torch.eye(8))


def test_scratch_space_of_its_shape_is_plain():
    weight = quantize_parameters(nn.Linear(8, 8), TENSORWISE).weight
    assert type(weight.new_empty(weight.shape, device=weight.device)) is torch.Tensor


@torch.no_grad()
def test_two_results_are_not_written_to_it_at_once():
    weight = quantize_parameters(nn.Linear(8, 8), TENSORWISE).weight
    with pytest.raises(Fp8Error, match="copy_"):
        torch.aminmax(torch.randn(3, 8), dim=0, out=(weight[0], weight[1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("recipe", ["tensorwise", "mxfp8"])
@torch.no_grad()
def test_following_exact_weights_that_move_slowly_is_no_lost_update(recipe, dtype):
    exact = nn.Linear(64, 48, bias=False).to(dtype)
    stored = quantize_parameters(copy.deepcopy(exact), {"recipe": recipe})
    for step in range(12):
        exact.weight.add_(torch.randn(48, 64), alpha=3e-4 * (step > 3))
        stored.weight.copy_(exact.weight) if step % 2 else stored.load_state_dict(
            exact.state_dict()
        )
        assert oracle.sqnr(exact.weight, values(stored.weight)) > ONE_ROUNDING_DB


@torch.no_grad()
def test_editing_the_largest_value_leaves_the_others():
    weight = quantize_parameters(nn.Linear(32, 32), TENSORWISE).weight
    before = values(weight)
    for step in range(30):
        weight[0, 0] = 0.2 * 1.01**step
    assert oracle.sqnr(before[1:], values(weight)[1:]) > 80
    assert float(weight[0, 0]) == pytest.approx(0.2 * 1.01**29, rel=1 / 16)


@pytest.mark.core
@pytest.mark.parametrize(
    "use",
    [
        lambda weight: int(weight.data_ptr() + 4),
        lambda weight: ctypes.c_void_p.from_param(weight.data_ptr()),
        lambda weight: torch.empty(0).set_(weight.data),
        lambda weight: weight.data.apply_(abs),
        lambda weight: weight.data.view(torch.int32).bitwise_and_(0x7FFFFFFF),
        lambda weight: torch.from_dlpack(weight.data),
        lambda weight: setattr(weight, "data", torch.zeros(64)),
        lambda weight: weight.data.t_(),
    ],
)
def test_what_needs_plain_memory_is_refused(use):
    with pytest.raises(Fp8Error, match=r"dequantize|nn\.Parameter|weight\.data"):
        use(quantize_parameters(nn.Linear(8, 8), TENSORWISE).weight)


@pytest.mark.core
@pytest.mark.parametrize(
    "use",
    [
        torch.to_dlpack,
        lambda weight: torch.utils.dlpack.to_dlpack(weight.t()[1:]),
        lambda weight: weight.untyped_storage().share_memory_(),
        lambda weight: weight.untyped_storage().copy_(torch.zeros(64).untyped_storage()),
        lambda weight: weight.untyped_storage().byteswap(torch.float32),
        lambda weight: weight.untyped_storage().fill_(0),
        lambda weight: weight.untyped_storage().resize_(0),
        lambda weight: weight.untyped_storage().tolist(),
        lambda weight: weight.untyped_storage().data_ptr(),
        torch.Tensor.data_ptr,
        lambda weight: torch.empty(0).set_(weight.untyped_storage()).sum(),
    ],
)
def test_code_in_cpp_is_refused_its_pointer(use):
    with pytest.raises(RuntimeError, match="dequantize"):
        use(quantize_parameters(nn.Linear(8, 8), TENSORWISE).weight.data)


@pytest.mark.core
@pytest.mark.parametrize(
    "use",
    [
        lambda layer: layer(torch.ones(2, 8)),
        lambda layer: layer.weight.sum(),
        lambda layer: layer.weight.data.zero_(),
        lambda layer: layer.weight.data.clone(),
        lambda layer: layer.weight.data.numpy(),
        lambda layer: layer.weight[0, 0].item(),
        lambda layer: layer.bfloat16(),
        lambda layer: reloaded(layer.state_dict()),
        copy.deepcopy,
    ],
)
def test_a_plain_weight_that_was_given_its_data_refuses_each_use_until_it_gets_values(use):
    weight, plain = quantize_parameters(nn.Linear(8, 8), TENSORWISE).weight, nn.Linear(8, 8)
    plain.weight.data = weight.data
    with pytest.raises(RuntimeError, match="dequantize"):
        use(plain)
    plain.weight.data = weight.dequantize()
    assert torch.equal(plain.weight, values(weight))


@pytest.mark.core
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    "view",
    [
        lambda weight: weight.view(torch.int16)[:, 2:4],
        lambda weight: weight.view(torch.bfloat16)[3],
        lambda weight: weight[1:].view(torch.uint8).t()[4:8],
        lambda weight: weight.view(torch.int32).view(torch.float32).diagonal(),
        lambda weight: weight.unsafe_chunk(2, dim=1)[1],
    ],
)
def test_views_of_its_bits_read_and_write_as_a_plain_weights_do(view, is_compiled):
    weight = quantize_parameters(nn.Linear(8, 8).bfloat16(), {"recipe": "rowwise"}).weight.detach()
    plain, earlier = values(weight), view(weight)

    def read_and_clear(weight):
        before = view(weight).clone()
        view(weight).zero_()
        return before

    run = quick(read_and_clear) if is_compiled else read_and_clear
    torch.testing.assert_close(run(weight), read_and_clear(plain), rtol=0, atol=0)
    assert torch.equal(values(weight), plain)
    assert not earlier.any()


def test_it_reads_as_a_list_or_an_array_that_cannot_be_written_to():
    weight = quantize_parameters(nn.Linear(8, 8), TENSORWISE).weight.detach()
    assert weight.tolist() == weight.numpy().tolist() == values(weight).tolist()
    assert f"{weight[0, 1]:.4f}" == f"{values(weight)[0, 1]:.4f}"
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[0] = 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_another_process_writes_to_shared_memory():
    layer = quantize_parameters(nn.Linear(8, 8), TENSORWISE).share_memory()
    assert layer.weight.is_shared()
    child = torch.multiprocessing.get_context("fork").Process(target=init.eye_, args=[layer.weight])
    child.start(), child.join()
    assert torch.equal(values(layer.weight), torch.eye(8))
