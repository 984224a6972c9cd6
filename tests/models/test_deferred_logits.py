"""Logits beside a loss cost nothing until they are read, and are never wrong."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from models.parity import assert_matches, fused, leaf, rms_norm, weight
from torch.utils._python_dispatch import TorchDispatchMode

import coda_algebra as ca
from coda_algebra.capture import backend
from coda_algebra.capture.deferred import Deferred


def head(x, w, labels):
    logits = F.linear(rms_norm(x), w)
    return F.cross_entropy(logits.to(torch.promote_types(x.dtype, torch.float32)), labels), logits


def operands(device="cpu", tokens=74, classes=264):
    labels = torch.randint(classes, (tokens,), device=device)
    return leaf(tokens, 128, device=device), weight(classes, 128, device), labels


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor:
            self.elements = max(self.elements, result.untyped_storage().nbytes() // result.itemsize)
        return result


def test_unread_logits_are_never_held():
    tokens, classes = 20000, 2048
    args = leaf(tokens, 8, dtype=torch.float32), leaf(classes, 8, dtype=torch.float32)
    args += (torch.randint(classes, (tokens,)),)

    def watched(module, inputs):
        graph = backend(module, inputs)

        def run(*xs):
            with largest:
                return graph(*xs)

        return run

    largest = Largest()
    loss, logits = torch.compile(head, backend=watched, dynamic=False)(*args)
    with largest:
        loss.backward()
        assert logits.float().detach().shape == (tokens, classes)
    assert 0 < largest.elements < tokens * classes / 2


def test_logits_have_gradients(device):
    assert_matches(head, *operands(device))


def test_logits_can_be_read_after_the_backward(device):
    args = operands(device)
    with fused(device):
        loss, logits = ca.compile(head)(*args)
        loss.backward()
    torch.testing.assert_close(logits + 0, head(*args)[1], rtol=0.02, atol=0.05)


def fused_adamw(w):
    torch.optim.AdamW([w], lr=0.1, fused=True).step()


@pytest.mark.parametrize("update", [fused_adamw, lambda w: w.data.add_(w.grad)])
def test_logits_are_the_forwards_or_an_error_once_weights_move(update, device):
    args = operands(device)
    fast = ca.compile(head)
    (loss, unread), (_, read) = fast(*args), fast(*args)
    before = read.clone()
    loss.backward()
    update(args[1])
    assert torch.equal(read, before)
    with pytest.raises(RuntimeError, match="defer=False"):
        unread.sum()


def test_logits_are_stored_on_request():
    assert type(ca.compile(head, defer=False)(*operands())[1]) is torch.Tensor


def saved_and_loaded(x):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x[:, -1].argmax(),
        lambda x: torch.cat([x, x]).view(-1),
        lambda x: torch.from_numpy(x.detach().cpu().numpy()),
        lambda x: torch.tensor(x.tolist()),
        lambda x: x.float().mul_(2),
        lambda x: x.detach().div_(2),
        lambda x: copy.deepcopy(x.detach()),
        lambda x: torch.compile(lambda y: y.softmax(-1), backend="eager")(x),
        saved_and_loaded,
    ],
)
def test_deferred_logits_act_as_a_tensor(use):
    args = operands()
    torch.testing.assert_close(use(ca.compile(head)(*args)[1]) + 0, use(head(*args)[1]))


def test_detached_logits_have_no_gradient():
    def detached(*args):
        loss, logits = head(*args)
        return loss, logits.detach()

    assert not ca.compile(detached)(*operands())[1].requires_grad
    assert_matches(detached, *operands())


@pytest.mark.parametrize("written_again", [False, True])
def test_a_buffer_that_was_filled_in_place_may_feed_deferred_logits(written_again):
    def unsorted(x, w, labels):
        rows = torch.empty_like(x).index_copy_(0, torch.arange(len(x)).flip(0), x)
        results = head(rows + 1, w, labels)
        if written_again:
            rows.zero_()
        return results

    assert isinstance(ca.compile(unsorted)(*operands())[1], Deferred) != written_again
    assert_matches(unsorted, *operands())
