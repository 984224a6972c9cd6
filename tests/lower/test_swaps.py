"""A loop's live rows come to the front and go back, at any length and alignment."""

import re

import emulator
import pytest
import torch
import torch.nn.functional as F
from blocks import BLOCKS, HEAD, Block, rms_norm, wide
from models.parity import assert_matches

import coda_algebra as ca
from coda_algebra.lower.device import build
from coda_algebra.lower.device.kernel import padded
from coda_algebra.lower.live_rows import MOVERS
from coda_algebra.runtime import gpu

SOURCE = "\n".join([
    "from coda_algebra.lower.device.kernel import Kernel",
    "from coda_algebra.lower.device.operands import Pairing, Swapping",
    *MOVERS.values(),
])  # fmt: skip


def test_they_compile_without_a_gpu():
    pytest.importorskip("cutlass", reason="needs the gpu extra")
    kernels = build.kernels_of(gpu.imported(SOURCE)).values()
    assert len({build.finished(build.entry(kernel)) for kernel in kernels}) == 3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("rows", [1, 31, 1025, 40003])
def test_live_rows_come_first_and_go_back(device, rows):
    module = (gpu if device == "cuda" else emulator).imported(SOURCE)
    torch.manual_seed(rows)
    for share in (0, 0.01, 0.5, 0.999, 1):
        flags = torch.rand(rows, 1, device=device) < share
        partners, live = (torch.empty(n, 1, dtype=torch.int64, device=device) for n in (rows, 1))
        module._pair_rows(rows, flags, partners, partners.new_empty(rows, 2).int(), live)
        order, count = partners[:, 0], int(flags.sum())
        assert live.item() == count and flags[order][:count].all()
        assert torch.equal(order[order], torch.arange(rows, device=device))
        assert (order[order] != order).sum() == 2 * flags[count:].sum()
        for columns, dtype in (1, torch.float32), (3, torch.bfloat16), (300, torch.bfloat16):
            wanted = torch.randn(rows, columns, dtype=dtype, device=device)
            boxed = padded(rows, columns, dtype, wanted.device).copy_(wanted)
            for matrix in (boxed, wanted.clone()):
                module._swap_rows(rows, matrix.view(torch.uint8), partners, live)
                assert torch.equal(matrix, wanted[order])
                matrix[count:] = torch.nan
                module._restore_rows(rows, matrix.view(torch.uint8), partners, live)
                assert torch.equal(matrix, wanted * flags)


def weighted(x, g, w, labels, table):
    """The table's rows reach an epilogue through the order, in float32 and from a column on."""
    logits = wide(F.linear(rms_norm(x, g), w))
    return F.cross_entropy(logits * table[:, 4:].sigmoid(), labels)


SCATTERED = {
    "norm": (BLOCKS["head"], 264),
    "ragged norm": (BLOCKS["head"], 100),
    "table": (Block(weighted, HEAD | {"table": "M T; frozen"}), 64),
}


@pytest.mark.parametrize("name", SCATTERED)
def test_kernels_find_the_rows_of_an_input_that_stays(name, device, emulated):
    block, width = SCATTERED[name]
    sizes = {"H": width, "V": 1032, "T": 1036, "M": 1100}
    x, g, w, labels, *rest = block.tensors(torch.bfloat16, device, **sizes)
    rest, fast = [table.float() for table in rest], ca.compile(block.function)
    source = ca.plan(block.function, x, g, w, labels, *rest).source()
    assert re.search(r"Tile\(.*scattered=True", source) and "[partners" not in source
    for share in (0, 0.01, 0.6):
        labels = torch.where(torch.rand(len(x), device=device) < share, -100, labels.clamp(min=0))
        x = x.detach().T.contiguous().T.requires_grad_() if share == 0.01 else x
        assert_matches(block.function, x, g, w, labels, *rest, fast=fast)
