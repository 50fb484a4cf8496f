import functools
import gc
import os
from importlib.util import find_spec

import pytest
import torch

import fp8_compile
from fp8_compile import backend
from fp8_compile.hardware.targets import detect
from fp8_compile.verify import verdicts
from tests.support import stand_in, turns
from tests.support.backends import quick_compiler
from tests.support.stand_in import process

os.environ["FP8_COMPILE_CALIBRATION"] = os.devnull  # not this machine's own
gc.set_threshold(50_000)  # tracing makes millions of objects, and each full collection is slow
# Fake tensors ask this all the time, and with no driver each answer is a failed library search.
torch.cuda._raw_device_count_nvml = functools.cache(torch.cuda._raw_device_count_nvml)

if find_spec("hypothesis"):  # the GPU tests run on machines that cannot install it
    from hypothesis import HealthCheck, settings

    everything = list(HealthCheck)
    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=everything
    )
    settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    if turn := os.environ.get("TURN"):
        turns.mark_due(items, int(turn))


@pytest.fixture(autouse=True)
def fresh_process_state():
    torch._dynamo.reset()
    fp8_compile.reset()
    verdicts.outcomes.clear()
    torch.manual_seed(0)


@pytest.fixture
def without_code_generation(monkeypatch):
    """The real backend, with eager operators in place of Inductor's code."""
    monkeypatch.setattr(backend, "Compiler", quick_compiler)


@pytest.fixture
def device():
    """A GPU with FP8 units, or the stand-in for one."""
    if not (torch.cuda.is_available() and detect(torch.device("cuda")).native):
        pytest.skip("needs a GPU with FP8 units, or `make test-stand-in`")
    if stand_in.IS_ACTIVE:
        process.replace_cudnn()
    return torch.device("cuda")
