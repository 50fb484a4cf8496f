"""Each trainer with accumulation, checkpointing, loss scaling and delayed scaling, then resumed."""

import accelerate
import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

import fp8_compile
from tests.support.backends import AUTO, quick_backend
from tests.support.llama import tiny_llama, tokens
from tests.support.turns import thorough

pytestmark = pytest.mark.slow
ROWS = [{"input_ids": row, "labels": row} for row in tokens(16)]
OVERFLOWING = 2.0**127  # so that the first step is skipped


@pytest.fixture(autouse=True)
def settings():
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def scaler():
    return torch.amp.GradScaler("cpu", init_scale=OVERFLOWING, backoff_factor=2.0**-120)


def adamw(model, keeps_state):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    return fp8_compile.with_scaling_state(optimizer, model) if keeps_state else optimizer


def with_trainer(model, folder, resumes, keeps_state):
    settings = transformers.TrainingArguments(
        folder, max_steps=4, per_device_train_batch_size=2, gradient_accumulation_steps=2,
        gradient_checkpointing=True, learning_rate=1e-2, save_steps=2, bf16=True, use_cpu=True,
        disable_tqdm=True, report_to=[],
    )  # fmt: skip
    trainer = transformers.Trainer(model, settings, train_dataset=ROWS)
    trainer.accelerator.scaler = scaler()  # it makes its own only on a GPU
    if keeps_state:
        fp8_compile.with_scaling_state(trainer.create_optimizer(), model)
    trainer.train(str(folder / "checkpoint-2") if resumes else None)
    return trainer.accelerator.scaler


def with_accelerate(model, folder, resumes, keeps_state):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    accelerator.scaler, accelerator.native_amp = scaler(), False
    model.gradient_checkpointing_enable()
    model, optimizer = accelerator.prepare(model, adamw(model, keeps_state=False))
    if keeps_state:
        fp8_compile.with_scaling_state(optimizer, model)
    if resumes:
        accelerator.load_state(folder)
    for index, batch in list(enumerate(DataLoader(ROWS, 2)))[4 * resumes :]:
        with accelerator.accumulate(model):
            with torch.autocast("cpu", torch.float16):
                loss = model(**batch).loss
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        if index == 3:
            accelerator.save_state(folder)
    return accelerator.scaler


def with_lightning(model, folder, resumes, keeps_state):
    class Task(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return adamw(self.model, keeps_state)

    task, precision = Task(), MixedPrecision("16-mixed", "cpu", scaler())
    task.model = model
    model.gradient_checkpointing_enable()
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, accumulate_grad_batches=2, plugins=[precision],
        callbacks=[] if resumes else [ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
        enable_checkpointing=not resumes, logger=False, enable_progress_bar=False,
    )  # fmt: skip
    trainer.fit(
        task, DataLoader(ROWS[:8], 2), ckpt_path=folder / "epoch=0.ckpt" if resumes else None
    )
    return precision.scaler


@pytest.mark.parametrize(
    "train", [with_trainer, thorough(with_accelerate), thorough(with_lightning)]
)
def test_training_resumes_bit_equal(tmp_path, train):
    backend = quick_backend(recipe="delayed")

    def run(resumes, keeps_state=True):
        model = tiny_llama(use_cache=False).train()
        model.compile(backend=backend)
        assert train(model, tmp_path, resumes, keeps_state).get_scale() == 2.0**7
        return model

    whole = run(resumes=False)
    converted = [gemm.recipe for gemm in fp8_compile.report().gemms if gemm.converted]
    assert converted == ["delayed"] * 21
    history = fp8_compile.state_dict(whole)["model.layers.0.mlp.up_proj.weight"]
    assert history[0].count_nonzero() == 8  # one for each micro-batch

    def loss(model):
        return model.forward(tokens(16), labels=tokens(16)).loss

    resumed, forgetful = run(resumes=True), run(resumes=True, keeps_state=False)
    for state in (lambda model: model.state_dict(), fp8_compile.state_dict):
        torch.testing.assert_close(state(resumed), state(whole), rtol=0, atol=0)
    assert not torch.equal(forgetful.lm_head.weight, whole.lm_head.weight)
    assert loss(whole) < loss(tiny_llama()) - 0.2


@pytest.mark.parametrize(
    "train",
    [
        with_trainer,
        *(pytest.param(x, marks=pytest.mark.thorough) for x in (with_accelerate, with_lightning)),
    ],
)
def test_the_default_resumes_bit_equal_with_no_state_of_ours(tmp_path, train):
    backend, models = quick_backend(**AUTO), []
    for resumes in (False, True):
        models.append(model := tiny_llama(use_cache=False).train())
        model.compile(backend=backend)
        assert train(model, tmp_path, resumes, keeps_state=False).get_scale() == 2.0**7
    assert {gemm.recipe for gemm in fp8_compile.report().gemms if gemm.converted} == {"speculative"}
    torch.testing.assert_close(*(each.state_dict() for each in models), rtol=0, atol=0)
    before, after = (x.forward(tokens(16), labels=tokens(16)).loss for x in (tiny_llama(), model))
    assert after < before - 0.2
