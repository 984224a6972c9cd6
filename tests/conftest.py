"""Fixtures shared by all tests, and the rule that skips GPU tests on other machines."""

import emulator
import pytest
import torch

from coda_algebra.runtime import function
from coda_algebra.runtime.gpu import is_hopper


def pytest_collection_modifyitems(items):
    marked = [item for item in items if item.get_closest_marker("gpu")]
    if marked and not (torch.cuda.is_available() and is_hopper(torch.device("cuda"))):
        for item in marked:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU (H100 or H200)"))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the reference executor, and again on generated kernels."""
    return request.param


@pytest.fixture
def emulated(monkeypatch):
    """On the CPU, regions run their generated modules in the emulator."""
    real = function.executors

    def executors(schedule, device):
        return emulator.executors(schedule) if device.type == "cpu" else real(schedule, device)

    monkeypatch.setattr(function, "executors", executors)
    function.bind.cache_clear()
    yield
    function.bind.cache_clear()
