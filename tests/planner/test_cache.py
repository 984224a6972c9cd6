"""A schedule from the disk cache is the one that planning gives, and never another region's."""

from dataclasses import replace

import pytest
import torch
from blocks import ALIGNED, BLOCKS
from planner.harness import assert_like_eager

from coda_algebra.lower import module as lowering
from coda_algebra.planner import Options, cache
from coda_algebra.planner.pipeline import fused
from coda_algebra.report import Plan


@pytest.fixture
def planner(tmp_path, monkeypatch):
    """Plans through an empty cache. `planned` lists the regions that it did not hold."""
    monkeypatch.setenv("CODA_CACHE", str(tmp_path / "cache"))

    def plan(region):
        def anew():
            plan.planned.append(region)
            return fused(region, Options())

        return cache.remembered(region, anew)

    plan.planned = []
    return plan


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "head", "shifted_head", "head_per_token"])
def test_a_loaded_schedule_prints_lowers_and_is_proved_alike(name, planner):
    first, second = (planner(BLOCKS[name].region(torch.bfloat16, **ALIGNED)) for _ in range(2))
    assert len(planner.planned) == 1
    assert lowering.source([second]) == lowering.source([first])
    assert Plan((second,)).describe() == Plan((first,)).describe()
    assert Plan((second,)).verify()


def test_any_change_is_planned_anew(planner, monkeypatch):
    block = BLOCKS["max_norm"]
    region = block.region()
    graph, first = region.graph, region.graph.outputs[0]
    regions = [
        region,
        block.region(H=64),
        block.region(M=7),
        block.region(torch.float32),
        replace(region, requires_grad=(False, True, True, True)),
        replace(region, differentiable_outputs=(False, True)),
        replace(region, graph=replace(graph, outputs=graph.outputs[::-1])),
        replace(region, graph=replace(graph, outputs=(first * 2,))),
        replace(region, graph=replace(graph, outputs=(first * 2.0000000000000004,))),
        replace(region, graph=replace(graph, names={first: "other"})),
    ]
    for each in regions * 2:
        assert planner(each).region is each
    assert len(planner.planned) == len(regions)
    monkeypatch.setattr(cache, "_SOURCE", "another release")
    planner(region)
    assert len(planner.planned) == len(regions) + 1


def test_a_damaged_entry_is_replaced(planner, tmp_path):
    block = BLOCKS["max_norm"]
    planner(block.region())
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    planner(block.region())
    assert_like_eager(block, planner(block.region()))
    assert len(planner.planned) == 2


def test_planning_needs_no_cache_folder(planner, tmp_path):
    (tmp_path / "cache").write_text("a file in its place")
    assert_like_eager(BLOCKS["max_norm"], planner(BLOCKS["max_norm"].region()))
