"""A head's weight gradient adds up in 24 bits, and becomes the gradient where it lies."""

import pytest
import torch
from blocks import BLOCKS
from models.parity import error

from coda_algebra.lower import module as lowering
from coda_algebra.planner import Options, plan_region
from coda_algebra.runtime.function import bind

HEAD = BLOCKS["head"]
SIZES = {"H": 328, "V": 1037}  # no tile, and no group of low bits, divides these

pytestmark = pytest.mark.usefixtures("emulated")


def head(device, tokens=700, rows=256):
    """A function that gives the loss, and the weight."""
    schedule = plan_region(HEAD.region(torch.bfloat16, **SIZES), Options(loop_rows=rows))
    assert "low=" in lowering.source([schedule])
    torch.manual_seed(0)
    tensors = HEAD.tensors(torch.bfloat16, device, **SIZES, M=tokens)
    return lambda: bind(schedule)(*tensors)[0], tensors


def gradient(loss, w, scale=1.0, **options):
    return torch.autograd.grad(loss * scale, w, **options)[0]


@pytest.mark.parametrize("scale", [1.0, 0.3, -4096.0])
def test_many_chunks_and_any_scale_round_only_once(device, scale):
    errors = []
    for rows in (256, 8192):
        loss, tensors = head(device, 5000, rows)
        exact = [x.detach().double().requires_grad_() for x in tensors[:3]]
        wanted = gradient(HEAD.function(*exact, tensors[3]), exact[2], scale)
        errors.append(error(gradient(loss(), tensors[2], scale), wanted))
    eager = error(gradient(HEAD.function(*tensors), tensors[2], scale), wanted)
    assert errors[0] < 1.005 * errors[1] and errors[0] < eager


def test_a_scale_of_one_gives_what_the_kernel_would(device):
    loss, (_, _, w, _) = head(device)
    skipped, scaled = gradient(loss(), w), gradient(loss(), w, 2.0) / 2
    assert (skipped != scaled).float().mean() < 0.01  # those that 24 bits make a tie
    assert error(skipped, scaled) < 1e-3


def test_the_saved_total_becomes_the_grad_without_a_copy(device):
    loss, (_, _, w, _) = head(device)
    for _ in range(4):  # a replay would start by now
        w.grad, value = None, loss()
        saved = {x.data_ptr() for x in value.grad_fn.saved_tensors}
        value.backward()
        assert w.grad.data_ptr() in saved


def test_a_retained_graph_keeps_its_total(device):
    loss, (_, _, w, _) = head(device)
    wanted = [gradient(loss(), w) for _ in range(4)][-1]
    value = loss()
    for scale in (0.3, 1.0):
        gradient(value, w, scale, retain_graph=True).fill_(7)
    assert torch.equal(gradient(value, w), wanted)


def test_memory_that_a_hook_keeps_is_left_alone(device):
    loss, (_, _, w, _) = head(device)
    kept = []

    def pack(x):
        kept.append((x.detach().clone(), x.detach().clone()))
        return kept[-1][0]

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        value = loss()
    assert torch.equal(gradient(value, w, 0.3).clone(), gradient(loss(), w, 0.3))
    assert all(torch.equal(x.view(torch.uint8), y.view(torch.uint8)) for x, y in kept if x.ndim)


@pytest.mark.parametrize("scale", [1.0, 0.3])
def test_a_nan_in_an_early_chunk_reaches_the_gradient(device, scale):
    loss, (x, _, w, labels) = head(device)
    x.data[0, 0], labels[0] = torch.nan, 1
    assert gradient(loss(), w, scale).isnan().all()
