"""Products of a fixed size share a launch where that fills the GPU better."""

import pytest
import torch
from blocks import BLOCKS
from models.parity import assert_matches
from planner.harness import planned

from coda_algebra.lower import joining
from coda_algebra.lower import module as lowering

RAGGED = {"H": 264, "F": 712, "D": 24, "M": 300, "S": 150}


def joints_of(work):
    return [x for x in joining.joined(work).steps if isinstance(x, joining.Joint)]


def heights(name, **sizes):
    schedule = planned(BLOCKS[name], torch.bfloat16, **sizes)
    joints = [x for work in schedule.passes for x in joints_of(work)]
    return sorted([x.shape[0] for x in joint.outputs] for joint in joints)


def test_only_gradients_that_leave_the_gpu_idle_are_joined():
    assert heights("paper", H=1024, F=3072, D=128) == [[3072, 1024]]
    assert heights("paper", H=4096, F=11008, D=128) == []


def test_a_deferred_layer_norms_single_rows_are_one_launch():
    assert [1] * 4 in heights("gpt2", H=768, F=3072)


def test_each_joined_step_shows_the_kernel_that_runs_it():
    schedule = planned(BLOCKS["paper"], torch.bfloat16, H=1024, F=3072, D=128)
    sources, joints = lowering.kernel_sources(schedule), joints_of(schedule.backward)
    (text,) = {sources[step] for joint in joints for step in joint.parts}
    assert "stack=3" in text


@pytest.mark.parametrize("name", ["paper", "gpt2", "lora", "parallel"])
def test_joined_products_are_right_at_ragged_sizes(name, device, emulated, monkeypatch):
    monkeypatch.setattr(joining, "_WORTH_IT", 100)
    assert heights(name, **RAGGED)
    block = BLOCKS[name]
    assert_matches(block.function, *block.tensors(torch.bfloat16, device, **RAGGED))
