import emulator
import pytest
import torch
from kernel_cases import CASES, check

from coda_algebra.lower import module as lowering
from coda_algebra.runtime import gpu


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("tokens", [1, 601])
def test_generated_module_is_right_when_emulated(name, tokens):
    planned = CASES[name]()
    assert "Unfused" not in lowering.source([planned])
    check(planned, emulator.executors(planned)[0], tokens, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_kernels_are_right_at_ragged_sizes(name):
    planned = CASES[name]()
    (run,) = gpu.executors(planned, torch.device("cuda"))
    for tokens in (77, 1, 512, 20001):
        before = gpu.counts["launches"]
        check(planned, run, tokens, "cuda")
        assert gpu.counts["launches"] > before
