"""Hand-written backwards are proved or refuted."""

import pytest
import torch
import torch.nn.functional as F

from coda_algebra.proofs import ClaimError, verify_backward


def rms_norm(projection):
    class RMSNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, g, eps=1e-6):
            r = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)
            ctx.save_for_backward(x, g, r)
            return x * r * g

        @staticmethod
        def backward(ctx, dy):
            x, g, r = ctx.saved_tensors
            n, dn = x * r, dy * g
            dx = r * (dn - n * projection(dn * n, -1, keepdim=True))
            return dx, (dy * n).flatten(0, -2).sum(0), None

    return RMSNorm


class FusedLoss(torch.autograd.Function):
    """Computes its gradient in the forward, over the logits."""

    @staticmethod
    def forward(ctx, h, w, y):
        logits = h @ w.T
        loss = F.cross_entropy(logits, y, reduction="sum")
        logits.copy_(logits.softmax(1))
        logits[torch.arange(len(y)), y] -= 1
        ctx.grads = logits @ w, logits.T @ h
        return loss

    @staticmethod
    def backward(ctx, scale):
        return ctx.grads[0] * scale, ctx.grads[1] * scale, None


class TwoOutputs(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.exp(), x > 0, x.detach().sum(1)

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.save_for_backward(outputs[0])

    @staticmethod
    def backward(ctx, dy, _, total):
        return dy * ctx.saved_tensors[0] + total[:, None]


class ForgetsTheScale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, s):
        ctx.save_for_backward(s)
        return x * s

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.saved_tensors[0], None


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clamp(-448, 448)

    @staticmethod
    def backward(ctx, dy):
        return dy


NORM = {"x": "B S K", "g": "K"}


def test_a_right_backward_is_proved():
    assert verify_backward(rms_norm(torch.mean), inputs=NORM)
    assert verify_backward(lambda x, g: rms_norm(torch.mean).apply(x, g, 1e-3), inputs=NORM)
    assert verify_backward(FusedLoss, inputs={"h": "M K", "w": "V K", "y": "M; index V"})
    assert verify_backward(TwoOutputs.apply, inputs={"x": "M N"})


def test_a_wrong_backward_is_refuted_with_an_upstream_gradient():
    function = rms_norm(torch.sum)
    found = verify_backward(function, inputs=NORM).counterexample
    x = found["x"].requires_grad_()
    outputs = function.apply(x, found["g"]), F.rms_norm(x, x.shape[-1:], found["g"], 1e-6)
    assert not torch.allclose(
        *(torch.autograd.grad(y, x, found["grad_output"])[0] for y in outputs)
    )


def test_a_fault_beyond_a_threshold_is_found():
    assert verify_backward(StraightThrough, inputs={"x": "N"}).counterexample["x"].abs().max() > 448


def test_a_missing_gradient_counts_unless_it_is_left_out():
    inputs = {"x": "M N", "s": "N"}
    assert verify_backward(ForgetsTheScale, inputs=inputs).status == "refuted"
    assert verify_backward(ForgetsTheScale, inputs=inputs, wrt=["x"])
    with pytest.raises(ClaimError, match="wrt must name"):
        verify_backward(ForgetsTheScale, inputs=inputs, wrt=["y"])


KINKS = {
    "clamp": lambda x, y: x.clamp(-1, 1) * y,
    "clamp by a tensor": lambda x, y: x.clamp(min=y),
    "fmax": torch.fmax,
    "fmin": torch.fmin,
    "elu": lambda x, y: F.elu(x) * y,
}


@pytest.mark.parametrize("name", KINKS)
def test_the_derivative_at_a_tie_is_the_installed_pytorchs(name):
    assert verify_backward(KINKS[name], {"x": "M N", "y": "M N"}).status == "proved"
