import os
from importlib.util import find_spec

import pytest
import torch

import fp8_compile
from fp8_compile.targets import detect

os.environ["FP8_COMPILE_CALIBRATION"] = os.devnull  # not this machine's own

if find_spec("hypothesis"):  # the GPU tests run on machines that cannot install it
    from hypothesis import HealthCheck, settings

    everything = list(HealthCheck)
    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=everything
    )
    settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fresh_process_state():
    torch._dynamo.reset()
    fp8_compile.reset()
    torch.manual_seed(0)


@pytest.fixture
def device():
    """A GPU with FP8 units, or the CPU when `make gpu-check` is being rehearsed."""
    if torch.cuda.is_available() and detect(torch.device("cuda")).native:
        return torch.device("cuda")
    if os.environ.get("FP8_COMPILE_REHEARSAL"):
        return torch.device("cpu")
    pytest.skip("needs a GPU with FP8 units")
