"""Files that release 0.1.0 wrote, in every stored format, open with the results that it gave."""

import json
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp

import fp8_compile
from fp8_compile.hardware.calibration import roofline_for
from fp8_compile.hardware.targets import TARGETS
from fp8_compile.storage.weight import StoredWeight
from tests.stored import write_v1_experts as experts
from tests.stored.write_v1 import FOLDER, RECIPES, batch, config, mlp, optimizer_for, train
from tests.support.backends import TENSORWISE, quick

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:The skip pattern")]
close = torch.testing.assert_close


def load(name, folder=FOLDER):
    return torch.load(folder / f"{name}.pt", weights_only=True)


def plain_model():
    model = mlp()
    model.load_state_dict(load("plain"))
    return model


def stored_options(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def test_a_config():
    assert fp8_compile.Config.from_json((FOLDER / "config.json").read_bytes()) == config()


@pytest.mark.parametrize("is_in_optimizer", [False, True])
def test_scaling_state(is_in_optimizer):
    model = plain_model()
    if is_in_optimizer:
        optimizer = fp8_compile.with_scaling_state(torch.optim.SGD(model.parameters()), model)
        optimizer.load_state_dict(load("scaling_optimizer"))
    else:
        fp8_compile.load_state_dict(model, load("scaling_state"))
    close(quick(model, **stored_options("config"))(batch()), load("results")["delayed"])


def test_advice():
    close(quick(plain_model(), **stored_options("advice"))(batch()), load("results")["advised"])


def test_a_report_has_the_fields_and_values_that_it_had():
    quick(plain_model(), **stored_options("config"))(4 * batch()).sum().backward()
    old = list(map(json.loads, (FOLDER / "report.jsonl").read_text().splitlines()))
    new = list(map(json.loads, fp8_compile.report().to_jsonl().splitlines()))
    for then, now in zip(old, new, strict=True):
        assert then.keys() <= now.keys()
        for key in (key for key in then if not key.startswith("modelled")):
            is_measured = key.endswith(("_db", "underflow", "saturation")) and then[key]
            assert now[key] == (pytest.approx(then[key], rel=1e-3) if is_measured else then[key])
    pickled = pickle.loads((FOLDER / "report.pickle").read_bytes())
    assert [each.sqnr_db for each in pickled.gemms] == [row["sqnr_db"] for row in old]
    assert "3 of 5 GEMMs in FP8" in str(pickled) and "3 of 5" in pickled.to_html()
    assert pickled.options == {}


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_export(recipe):
    pytest.importorskip("safetensors")
    model = mlp()
    torch.nn.init.zeros_(model[0].weight)
    assert fp8_compile.load_safetensors(model, FOLDER / f"export_{recipe}")["recipe"] == recipe
    found = fp8_compile.dequantize_state_dict(model.state_dict())
    close(found, load("results")[recipe], rtol=0, atol=0)


def test_a_pickled_model():
    model = torch.load(FOLDER / "model.pt", weights_only=False)
    close(model(batch()), load("results")["pickled"])
    model.load_state_dict(load("plain"), assign=True)  # through the hook that it was saved with
    assert isinstance(model[0].weight, StoredWeight)
    close(model[0].weight.dequantize(), load("results")["tensorwise"]["0.weight"], rtol=0, atol=0)


def test_master_weights():
    model = fp8_compile.quantize_parameters(mlp(), TENSORWISE)
    optimizer = optimizer_for(model)
    for owner, state in zip((model, optimizer), load("training"), strict=True):
        owner.load_state_dict(state)
    close(train(model, optimizer), load("results")["masters"])


@pytest.mark.parametrize("has_experts", [False, True])
def test_weights_with_tensor_scales_load_whole_into_the_defaults_rows(has_experts):
    model = experts.Experts(depth=16, width=16) if has_experts else mlp()
    optimizer = optimizer_for(fp8_compile.quantize_parameters(model))
    weights, state = load("training", experts.FOLDER if has_experts else FOLDER)
    masters = [x["master_weight"].clone() for x in state["state"].values() if "master_weight" in x]
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    close(*map(fp8_compile.dequantize_state_dict, (model.state_dict(), weights)), rtol=0, atol=0)
    assert not (has_experts and model.weight.held.layout.serves_as_mx), "they are no powers of two"
    optimizer.step()  # without gradients, it only reconciles the master weights with the model's
    kept = [x["master_weight"] for x in optimizer.state.values() if "master_weight" in x]
    assert masters
    close(kept, masters, rtol=0, atol=0)


def test_a_calibration(monkeypatch):
    monkeypatch.setenv("FP8_COMPILE_CALIBRATION", str(FOLDER / "calibration.json"))
    found = roofline_for(TARGETS["h100"])
    rates = found.bf16_rate, found.fp8_rate, found.bandwidth, found.launch_seconds
    assert rates == (6e14, 1.1e15, 2.5e12, 3e-6)


@pytest.fixture(scope="module")
def expert_results():
    return load("results", experts.FOLDER)


@pytest.mark.parametrize("recipe", experts.STORED)
def test_stored_experts(recipe, expert_results):
    model = experts.stored_experts(recipe)
    torch.nn.init.zeros_(model.weight)
    model.load_state_dict(load(f"stored_{recipe}", experts.FOLDER))
    assert experts.digests(model) == expert_results[f"{recipe} values"]
    close(experts.step(model, quick(model, recipe=recipe)), expert_results[f"{recipe} step"])
    assert fp8_compile.report().gemms[0].storage == "used as stored"


def test_the_master_weights_of_experts(expert_results):
    model = fp8_compile.quantize_parameters(experts.Experts(depth=16, width=16), TENSORWISE)
    optimizer = experts.optimizer_for(model)
    for owner, state in zip((model, optimizer), load("training", experts.FOLDER), strict=True):
        owner.load_state_dict(state)
    close(experts.train(model, optimizer), expert_results["masters"])


@pytest.mark.parametrize("count", experts.EXPERT_COUNTS)
def test_the_histories_of_experts(count, expert_results):
    model, wanted = experts.Experts(count, 16, 16), expert_results[f"delayed {count}"]
    compiled = quick(model, recipe="delayed")
    for without_history, result in zip(experts.step(model, compiled), wanted, strict=True):
        assert (without_history - result).abs().amax((1, 2)).gt(1e-3).all()
    fp8_compile.load_state_dict(model, load(f"delayed_{count}", experts.FOLDER))
    close(experts.step(model, compiled), wanted)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("count", experts.EXPERT_COUNTS)
def test_those_histories_in_a_distributed_checkpoint_and_saved_again(
    count, expert_results, tmp_path
):
    dcp.save(load(f"delayed_{count}", experts.FOLDER), checkpoint_id=tmp_path)
    first, model = (experts.Experts(count, 16, 16) for _ in range(2))
    dcp.load(state := fp8_compile.state_dict(first), checkpoint_id=tmp_path)
    fp8_compile.load_state_dict(first, state)
    fp8_compile.load_state_dict(model, fp8_compile.state_dict(first))
    close(experts.step(model, quick(model, recipe="delayed")), expert_results[f"delayed {count}"])


def test_an_export_in_the_fp8_layout(expert_results, tmp_path):
    transformers = pytest.importorskip("transformers")
    from tests.support.published import files, fresh

    source = experts.FOLDER / "export_fp8"
    model = fresh(transformers.AutoConfig.from_pretrained(source), "meta")
    assert fp8_compile.load_safetensors(model, source)["recipe"] == "blockwise"
    assert isinstance(model.model.layers[0].mlp.experts.down_proj, StoredWeight)
    assert experts.digests(model) == expert_results["export values"]
    close(model(experts.TOKENS).logits, expert_results["export logits"])
    fp8_compile.export_safetensors(model, tmp_path / "again", layout="fp8")
    assert files(tmp_path / "again") == files(source)
