"""Tuning takes the fastest tiling that gives right numbers, and remembers it."""

import emulator
import pytest
import torch
from blocks import ALIGNED, BLOCKS
from models.parity import assert_matches

import coda_algebra as ca
from coda_algebra.planner import plan_region
from coda_algebra.runtime import gpu, tuning

BLOCK, SIZES = BLOCKS["relu_squared"], ALIGNED | {"H": 256, "F": 512, "M": 32}


@pytest.fixture
def fastest(monkeypatch, tmp_path):
    """Tunes in the emulator, on a clock by which each later tiling is faster."""
    modules, windows = [], []

    def imported(source):
        modules.append(emulator.imported(source))
        return modules[-1]

    def sustained(launch, budget_ms):
        launch()
        windows.append(launch)
        return 10.0 - next(
            k for k, x in enumerate(modules) if launch.func.__self__ in vars(x).values()
        )

    monkeypatch.setenv("CODA_CACHE", str(tmp_path))
    monkeypatch.setattr(gpu, "imported", imported)
    monkeypatch.setattr(tuning, "sustained", sustained)
    monkeypatch.setattr(tuning, "race", lambda *_: {"default": 2.0, "tuned": 1.0})
    monkeypatch.setattr(tuning, "toolchain", str)
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    schedule = plan_region(BLOCK.region(torch.bfloat16, **SIZES))

    def run(tokens=32):
        tensors = [x.detach() for x in BLOCK.tensors(torch.bfloat16, **SIZES | {"M": tokens})]
        modules.clear()
        windows.clear()
        return set(tuning.fastest(schedule, tensors, [tokens], -1, 3).values()), len(windows)

    return run


def test_the_fastest_is_taken_and_cached_for_its_sizes(fastest, capsys):
    ranks, timed = fastest()
    assert ranks == {2} and timed and "tuning" in capsys.readouterr().err
    assert fastest() == ({2}, 0)
    assert fastest(tokens=48)[1] == timed


def test_a_tiling_with_wrong_numbers_is_never_taken(fastest, monkeypatch):
    sources = tuning._sources

    def spoiled(schedule, count):
        *right, last = sources(schedule, count)
        return [*right, last.replace("return [acc]", "return [acc * 2]").replace("** 2", "** 3")]

    monkeypatch.setattr(tuning, "_sources", spoiled)
    with pytest.warns(UserWarning, match="results differ"):
        assert fastest()[0] <= {0, 1}


def test_faster_kernels_that_make_a_slower_step_are_not_taken(fastest, monkeypatch):
    monkeypatch.setattr(tuning, "race", lambda *_: {"default": 1.0, "tuned": 2.0})
    ranks, timed = fastest()
    assert timed and not ranks


@pytest.mark.parametrize("tilings", [1, 33, "8"])
def test_a_bad_count_is_refused(tilings):
    with pytest.raises(ValueError, match="2 to 32 tilings"), ca.tuning(tilings):
        pass


def test_results_stay_right_and_the_random_state_is_left_alone(device):
    tensors = BLOCK.tensors(torch.bfloat16, device, **SIZES | {"M": 700})
    fast = ca.compile(BLOCK.function)
    earlier = fast(*tensors)
    state = torch.get_device_module(device).get_rng_state() if device == "cuda" else None
    with ca.tuning(3):
        later = fast(*tensors)
    assert state is None or torch.equal(state, torch.cuda.get_rng_state())
    old, new = (torch.autograd.grad(sum(x.sum() for x in y), tensors) for y in (earlier, later))
    assert all((a - b).norm() <= 0.01 * a.norm() for a, b in zip(old, new, strict=True))
    assert_matches(BLOCK.function, *tensors, fast=fast)
