"""Whole blocks, from PyTorch to kernels, are at least as accurate as eager bfloat16."""

import ast
import functools
import importlib.util
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from blocks import ALIGNED, BLOCKS, Block
from models.parity import assert_matches, error, results, widened

import coda_algebra as ca
from coda_algebra.lower import module as lowering
from coda_algebra.lower.export import standalone
from coda_algebra.planner import Options, plan_region
from coda_algebra.runtime import function, gpu

PAPER = BLOCKS["paper"]
WIDE = {"H": 1024, "F": 2816, "D": 128}


def bound(schedule):
    return functools.partial(function.bind(schedule), sizes=schedule.region.sizes)


@pytest.mark.parametrize("name", BLOCKS)
def test_every_step_gets_a_kernel_that_is_right_when_emulated(name, emulated):
    block = BLOCKS[name]
    schedule = plan_region(block.region(torch.bfloat16, **ALIGNED))
    assert "Unfused" not in lowering.source([schedule])
    before = gpu.counts["emulated"]
    tensors = block.tensors(torch.bfloat16, **ALIGNED)
    assert_matches(block.function, *tensors, fast=bound(schedule))
    assert gpu.counts["emulated"] > before


@pytest.mark.parametrize("name", BLOCKS)
def test_widths_that_kernels_cannot_take_are_right_when_emulated(name, emulated):
    block, odd = BLOCKS[name], {"H": 60, "F": 77, "D": 12, "Q": 48, "G": 24, "V": 35, "R": 3}
    schedule = plan_region(block.region(torch.bfloat16, **odd))
    assert_matches(
        block.function, *block.tensors(torch.bfloat16, **odd, M=1500), fast=bound(schedule)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", BLOCKS)
def test_block_on_the_gpu(name):
    block = BLOCKS[name]
    assert_matches(block.function, *block.tensors(torch.bfloat16, "cuda", **ALIGNED, M=700, S=350))


@pytest.mark.gpu
def test_odd_widths_and_strides_on_the_gpu():
    tensors = PAPER.tensors(torch.bfloat16, "cuda", H=60, F=77, D=12)
    tensors[0] = tensors[0].detach().T.contiguous().T.requires_grad_()
    assert_matches(PAPER.function, *tensors)


@pytest.mark.gpu
def test_the_papers_layer_beats_eagers_accuracy_and_compiles_once():
    fast, compiles = ca.compile(PAPER.function), set()
    for tokens in (16384, 77, 1, 130, 131):
        tensors = PAPER.tensors(torch.bfloat16, "cuda", **WIDE, M=tokens)
        before = gpu.counts["launches"]
        ours, eager = results(fast, tensors, {}), results(PAPER.function, tensors, {})
        exact = results(PAPER.function, [widened(x) for x in tensors], {})
        assert gpu.counts["launches"] - before >= 9
        for name in exact:
            assert error(ours[name], exact[name]) <= error(eager[name], exact[name]), (tokens, name)
        compiles.add(gpu.counts["compiles"])
    assert len(compiles) == 1


def test_the_exported_librarys_files_define_no_name_twice():
    body = ast.parse(standalone([])).body
    names = [x.name for x in body if isinstance(x, ast.FunctionDef | ast.ClassDef)]
    targets = (target for x in body if isinstance(x, ast.Assign) for target in x.targets)
    names += [x.id for target in targets for x in ast.walk(target) if isinstance(x, ast.Name)]
    assert len(names) == len(set(names)) > 50


_RUN_EXPORTED = """
import sys
sys.modules["coda_algebra"] = None  # importing it now fails
import torch
import kernels
tensors, wanted = torch.load("case.pt")
outputs = kernels.Region.apply(*tensors)
leaves = [x for x in tensors if x.requires_grad]
got = [*outputs, *torch.autograd.grad(sum(x.float().sum() for x in outputs), leaves)]
for a, b in zip(got, wanted, strict=True):
    assert (a - b).float().norm() < 0.03 * b.float().norm()
assert kernels.counts["launches"] > 0
"""


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["paper", "head"])
def test_an_exported_module_runs_without_the_package(name, tmp_path):
    block = BLOCKS[name]
    schedule = plan_region(block.region(torch.bfloat16, **ALIGNED))
    (tmp_path / "kernels.py").write_text(standalone([schedule]))
    tensors = block.tensors(torch.bfloat16, "cuda", **ALIGNED)
    outputs = torch.utils._pytree.tree_leaves(block.function(*tensors))
    leaves = [x for x in tensors if x.requires_grad]
    gradients = torch.autograd.grad(sum(x.float().sum() for x in outputs), leaves)
    torch.save((tensors, [x.detach() for x in (*outputs, *gradients)]), tmp_path / "case.pt")
    assert subprocess.run([sys.executable, "-c", _RUN_EXPORTED], cwd=tmp_path).returncode == 0


@pytest.mark.skipif(not importlib.util.find_spec("cutlass"), reason="needs the gpu extra")
def test_an_exported_module_compiles_without_the_package(tmp_path):
    text = standalone([plan_region(BLOCKS["head"].region(torch.bfloat16, **ALIGNED))])
    assert "coda_algebra" not in text
    (tmp_path / "kernels.py").write_text(text)
    script = "import kernels as k; k._start_compiling()\n"
    script += "[x.load() for x in k.kernels_of(k).values()]"
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 0


@pytest.mark.parametrize("classes", [304, 301])
def test_a_loop_reads_each_heads_gradient_where_it_was_stored(classes, device, emulated):
    def losses(x, w1, w2, y1, y2):
        heads = ((F.linear(x, w).float(), y) for w, y in ((w1, y1), (w2, y2)))
        return tuple(F.cross_entropy(z, y, reduction="none") for z, y in heads)

    weight, label = "V H; weight", "M; label"
    block = Block(losses, {"x": "M H", "w1": weight, "w2": weight, "y1": label, "y2": label})
    options = Options(loop_rows=256, kept_head_bytes=0)
    schedule = plan_region(block.region(torch.bfloat16, H=64, V=classes, M=600), options)
    tensors = block.tensors(torch.bfloat16, device, H=64, V=classes, M=600)
    assert_matches(losses, *tensors, fast=bound(schedule))


def test_a_sum_of_products_is_one_gemm_whichever_way_its_weights_lie(device, emulated):
    specs = {"x": "M H", "y": "M F", "w1": "Q H; weight", "w2": "F 2*Q; weight"}
    block = Block(lambda x, y, w1, w2: (F.linear(x, w1) + y @ w2[:, 160:]).tanh(), specs)
    schedule = plan_region(block.region(torch.bfloat16))
    assert "Unfused" not in lowering.source([schedule])
    assert_matches(block.function, *block.tensors(torch.bfloat16, device), fast=bound(schedule))
