"""A loop's live rows come to the front and go back, at any length and alignment."""

import emulator
import pytest
import torch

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
