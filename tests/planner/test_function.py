"""A bound schedule behaves as any autograd function should."""

import pytest
import torch
from blocks import BLOCKS, Block
from planner.harness import planned, results
from torch.utils.checkpoint import checkpoint

from coda_algebra.runtime import reference
from coda_algebra.runtime.function import bind

PAPER = BLOCKS["paper"]


@pytest.fixture(scope="module")
def layer():
    return bind(planned(PAPER))


def loss(outputs):
    return sum(y.sum() for y in outputs)


def test_one_node_serves_any_token_count(layer):
    for tokens in (0, 1, 129):
        tensors = PAPER.tensors(M=tokens)
        assert len({y.grad_fn for y in layer(*tensors)}) == 1
        if tokens:
            torch.testing.assert_close(results(layer, tensors), results(PAPER.function, tensors))


@pytest.mark.parametrize("name", ["paper", "head"])
def test_a_second_backward_doubles_the_gradients(name):
    tensors = BLOCKS[name].tensors()
    total = loss(bind(planned(BLOCKS[name]))(*tensors))
    total.backward(retain_graph=True)
    once = [x.grad.clone() for x in tensors if x.requires_grad]
    total.backward()
    torch.testing.assert_close([x.grad / 2 for x in tensors if x.requires_grad], once)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(layer, reentrant):
    tensors = PAPER.tensors()
    trained = [x for x in tensors if x.requires_grad]
    loss(checkpoint(layer, *tensors, use_reentrant=reentrant)).backward()
    expected = torch.autograd.grad(loss(PAPER.function(*tensors)), trained)
    torch.testing.assert_close([x.grad for x in trained], expected)


def test_inputs_of_unused_outputs_get_no_gradient(layer):
    tensors = PAPER.tensors()
    trained = [x for x in tensors if x.requires_grad]
    ours, eager = (
        torch.autograd.grad(f(*tensors)[0].sum(), trained, allow_unused=True)
        for f in (layer, PAPER.function)
    )
    assert sum(x is None for x in ours) == 2
    torch.testing.assert_close(ours, eager)


def test_a_second_derivative_is_an_error(layer):
    tensors = PAPER.tensors()
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(loss(layer(*tensors)), tensors[0], create_graph=True)


def test_autocast_does_not_reach_inside():
    block = BLOCKS["max_norm"]
    function, tensors = bind(planned(block, torch.float32)), block.tensors(torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        inside = results(function, tensors)
    torch.testing.assert_close(inside, results(function, tensors), rtol=0, atol=0)


def test_an_output_may_be_changed_in_place():
    block = Block(lambda x, w: (x @ w).sum(), dict(x="B S H", w="H H; weight"))
    tensors = block.tensors()
    (total,) = bind(planned(block))(*tensors)
    total /= 4
    expected = torch.autograd.grad(block.function(*tensors) / 4, tensors)
    torch.testing.assert_close(torch.autograd.grad(total, tensors), expected)


@pytest.mark.parametrize("tile", [7, 144, 1000])
def test_partials_are_per_tile_and_the_tile_size_makes_no_difference(tile):
    schedule, tensors = planned(PAPER), [x.detach() for x in PAPER.tensors()]
    sizes = schedule.region.sizes
    values = reference.executor(schedule.forward, list(sizes), tile)(tensors, [*sizes.values()])
    partials = [y for x, y in zip(schedule.forward.outputs, values, strict=True) if x.op == "sum"]
    assert [y.shape[-1] for y in partials] == [-(-144 // tile)] * 2
    torch.testing.assert_close(values[:4], PAPER.function(*tensors))


@pytest.mark.parametrize("tail", [torch.sin, torch.positive])
def test_gradients_share_memory_neither_with_each_other_nor_with_a_cotangent(tail):
    block = Block(
        lambda x, y, a, w: tail(x + y + a @ w), dict(x="B S H", y="B S H", a="B S H", w="H H")
    )
    function, tensors = bind(planned(block)), block.tensors()
    cotangent = torch.ones_like(tensors[0])
    expected = torch.autograd.grad(block.function(*tensors), tensors, 3 * cotangent)
    for _ in range(3):
        function(*tensors)[0].backward(cotangent)
    torch.testing.assert_close([x.grad for x in tensors], list(expected))
