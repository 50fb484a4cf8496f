"""Delayed scaling: what it records, and saving and loading that."""

import copy
import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_compile
from tests.support import oracle
from tests.support.backends import delayed, quick, quick_backend, real, step

pytestmark = pytest.mark.core


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(32, 48), nn.Tanh(), nn.Linear(48, 32))


def train(model, compiled, steps):
    for number in steps:
        x = torch.randn(16, 32, generator=torch.Generator().manual_seed(number)) / (number + 1)
        compiled(x.requires_grad_()).square().sum().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.01 * parameter.grad
                parameter.grad = None


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def history(model, name="weight"):
    return [row[row > 0].tolist() for row in fp8_compile.state_dict(model)[name]]


def amax(x):
    return x.abs().max().item()


@pytest.mark.parametrize(
    "settings", [{}, {"history": 2}, {"margin": 2}, {"algorithm": "most_recent"}], ids=str
)
def test_scales_come_from_earlier_steps(settings):
    layer, seen = nn.Linear(32, 16, bias=False), []
    compiled = quick(layer, recipe=delayed(**settings))
    window = 1 if "algorithm" in settings else settings.get("history", 1024)
    for gain in (1, 1.8, 1.2, 0.7, 1.3):  # none is twice another in its window
        x, grad = (each / amax(each) for each in (torch.randn(8, 32), torch.randn(8, 16)))
        x, grad = x * gain, grad / gain
        layer.weight.data *= 1.1
        past = [max(each) for each in zip(*seen[-window:], strict=True)] or [None] * 3
        expected = oracle.linear(
            x, layer.weight, grad, amaxes=past, margin=settings.get("margin", 0)
        )
        for result, wanted in zip(step(layer, compiled, x, grad), expected, strict=True):
            oracle.assert_matches(result, wanted)
        seen.append([amax(x), amax(layer.weight), amax(grad)])
    assert history(layer) == [list(each) for each in zip(*reversed(seen), strict=True)]


def test_zero_and_non_finite_steps_stay_out_of_the_history():
    layer, x, grad = nn.Linear(32, 16, bias=False), torch.randn(8, 32), torch.randn(8, 16)
    compiled = quick(layer, recipe="delayed")
    for gain in (0, torch.inf, torch.nan):
        step(layer, compiled, x * gain, grad * gain)
    assert_equal(step(layer, compiled, x, grad), step(layer, quick(layer), x, grad))
    assert history(layer)[::2] == [[amax(x)], [amax(grad)]]


def test_evaluation_recompilation_and_accumulation():
    layer, x = nn.Linear(32, 16), torch.randn(8, 32)
    compiled = real(layer, recipe="delayed")
    with torch.inference_mode():
        compiled(x * 7)
    compiled(x).sum().backward()
    with torch.no_grad():  # evaluation uses the scales of training
        expected = oracle.linear(x / 3, layer.weight, x[:, :16], amaxes=[amax(x), None, None])
        oracle.assert_matches(compiled(x / 3), expected[0] + layer.bias)
    compiled(x * 9)  # with gradients enabled, but no backward pass
    compiled(x[:5] * 2).sum().backward()
    assert history(layer)[0] == [amax(x[:5] * 2), amax(x)]


@pytest.mark.parametrize("in_one_graph", [False, True])
def test_a_layer_called_twice_records_once(in_one_graph):
    layer, x = nn.Linear(32, 16), torch.randn(8, 32)
    call = layer if in_one_graph else real(layer, recipe="delayed")

    def twice(x):
        return call(x) + call(x * 2)

    model = quick(twice, recipe="delayed") if in_one_graph else twice
    for gain in (1, 3):
        model(x * gain).sum().backward()
    assert history(layer)[0] == [amax(x * 3 * 2), amax(x * 2)]


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k = nn.Linear(32, 16), nn.Linear(32, 16)

    def forward(self, x):
        return self.q(x) * self.k(x)


def test_layers_that_share_a_cast_each_keep_its_history():
    model, x = Projections(), torch.randn(8, 32)
    quick(model, recipe="delayed", skip="k")(x * 4).sum().backward()
    quick(model, recipe="delayed")(x).sum().backward()
    assert history(model, "q.weight")[0] == [amax(x), amax(x * 4)]
    assert history(model, "k.weight")[0] == [amax(x)]


def test_each_name_of_a_tied_weight_looks_as_far_back_as_its_own_recipe():
    model, x = Projections(), torch.randn(8, 32)
    model.k.weight = model.q.weight
    recipes = {"q": delayed(history=1), "k": delayed(history=2)}
    compiled = quick(lambda x, y: (model.q(x), model.k(y)), layer_recipes=recipes)
    fp8_compile.register(model)
    for gain in (1.7, 1.3, 1):
        outputs = compiled(x * gain, x * gain)
        sum(outputs).sum().backward()
    for output, layer, gain in zip(outputs, (model.q, model.k), (1.3, 1.7), strict=True):
        wanted = oracle.linear(x, layer.weight, output, amaxes=[amax(x * gain), None, None])
        oracle.assert_matches(output, wanted[0] + layer.bias)


def test_blocks_that_share_a_graph_have_their_own_state():
    model, whole, graphs = (*(nn.Sequential(mlp(0), mlp(1)) for _ in range(2)), [])
    backend, keys = quick_backend(graphs, recipe="delayed"), list(model.state_dict())
    train(
        model, nn.Sequential(*(torch.compile(block, backend=backend) for block in model)), range(3)
    )
    train(whole, quick(whole, recipe="delayed"), range(3))
    assert len(graphs) == 2
    assert_equal(fp8_compile.state_dict(model), fp8_compile.state_dict(whole))
    assert history(model, "0.0.weight") != history(model, "1.0.weight")
    assert list(model.state_dict()) == keys
    whole.load_state_dict(nn.Sequential(mlp(), mlp()).state_dict(), strict=True)
    nn.Sequential(mlp(), mlp()).load_state_dict(whole.state_dict(), strict=True)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_neither_state_nor_weights(reentrant, inside):
    plain, model = mlp(), mlp()
    train(plain, quick(lambda x: plain(plain(x)), recipe="delayed"), range(3))
    block = model if inside else quick(model, recipe="delayed")

    def twice(x):
        return checkpoint(
            block, checkpoint(block, x, use_reentrant=reentrant), use_reentrant=reentrant
        )

    train(model, quick(twice, recipe="delayed") if inside else twice, range(3))
    assert_equal(fp8_compile.state_dict(model), fp8_compile.state_dict(plain))
    assert_equal(model.state_dict(), plain.state_dict())


RESUME = """
import sys, torch, fp8_compile
from tests.runtime.test_state import mlp, quick, train
model = mlp(seed=1)
weights, scaling = torch.load(sys.argv[1], weights_only=True)
fp8_compile.load_state_dict(model, scaling)
model.load_state_dict(weights)
train(model, quick(model, recipe="delayed"), range(3, 5))
torch.save([model.state_dict(), fp8_compile.state_dict(model)], sys.argv[1])
"""


def test_resuming_in_a_new_process_is_bit_equal(tmp_path):
    model, file = mlp(), tmp_path / "checkpoint.pt"
    compiled = quick(model, recipe="delayed")
    train(model, compiled, range(3))
    torch.save([model.state_dict(), fp8_compile.state_dict(compiled)], file)
    train(model, compiled, range(3, 5))
    subprocess.run([sys.executable, "-c", RESUME, file], check=True, cwd=Path(__file__).parents[2])
    assert_equal(torch.load(file), [model.state_dict(), fp8_compile.state_dict(model)])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_loads_into_a_model_that_has_never_run(tmp_path):
    model, fresh = mlp(), mlp(seed=1)
    train(model, quick(model, recipe="delayed"), range(2))
    dcp.save({"fp8": fp8_compile.state_dict(model)}, checkpoint_id=tmp_path)
    state = {"fp8": fp8_compile.state_dict(fresh)}
    dcp.load(state, checkpoint_id=tmp_path)
    fp8_compile.load_state_dict(fresh, state["fp8"])
    fresh.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    for each in (model, fresh):
        train(each, quick(each, recipe="delayed"), [2])
    assert_equal(fp8_compile.state_dict(fresh), fp8_compile.state_dict(model))
    assert len(history(fresh, "0.weight")[0]) == 3


def test_format_version_1_opens():
    layer, stored = nn.Linear(32, 16), torch.zeros(3, 1024)
    stored[:, :2] = torch.tensor([[4.0, 5.0], [0.25, 0.25], [1.0, 2.0]])
    state = {
        "__version__": torch.tensor(1),
        "__shapes__": torch.tensor([[16, 512]]),
        "weight": stored,
    }
    fp8_compile.load_state_dict(layer, state)
    assert history(layer) == [[4.0, 5.0], [0.25, 0.25], [1.0, 2.0]]


def without(key):
    return lambda state: {name: value for name, value in state.items() if name != key}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without("2.weight"), "truncated.*missing '2.weight'"),
        (without("__version__"), "not FP8 scaling state"),
        (lambda state: state | {"2.weight": state["2.weight"][:, :9]}, r"'2.weight' is truncated"),
        (lambda state: state | {"2.weight": (state["2.weight"], torch.ones(3, 2, 8))}, "damaged"),
        (lambda state: state | {"2.weight": state["2.weight"] * torch.nan}, "no amax"),
        (lambda state: state | {"__version__": torch.tensor(3)}, "version 3.*Upgrade"),
        (lambda state: fp8_compile.state_dict(Projections()), "another model.*'q.weight'"),
        (lambda state: state | {"__shapes__": state["__shapes__"] * 2}, "another model.*shapes"),
        (lambda state: mlp().state_dict(), "not FP8 scaling state"),
        (lambda state: io.BytesIO(), "not FP8 scaling state"),
    ],
)
def test_a_state_that_does_not_fit_loads_nothing(damage, message):
    model = mlp()
    before = fp8_compile.state_dict(model)
    other = before | {name: before[name] + 1 for name in ("0.weight", "2.weight")}
    with pytest.raises(fp8_compile.Fp8Error, match=message):
        fp8_compile.load_state_dict(model, damage(other))
    assert_equal(fp8_compile.state_dict(model), before)


def test_gpu_code_never_waits_for_the_host():
    explained = fp8_compile.explain(mlp(), torch.randn(16, 32), options={"recipe": "delayed"})
    for code in (explained.forward_code, explained.backward_code):
        call = code.split("def call(")[1].split("\ndef ")[0]
        assert "fp8_cast" in call
        assert not any(word in call for word in (".item()", "_cpu(", "synchronize", ".tolist()"))


def test_written_inputs_are_static_as_cuda_graphs_require():
    model, graphs = mlp(), []
    train(model, quick(model, recipe="delayed", graphs=graphs), [0])
    for graph, writes in zip(graphs, (4, 2), strict=True):
        inputs = graph.graph.find_nodes(op="placeholder")
        copies = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        assert len(copies) == writes
        assert {inputs.index(each.args[0]) for each in copies} <= set(graph.static_inputs)
