"""Users' own rules."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from blocks import Block
from planner.harness import assert_like_eager, kinds

import coda_algebra as ca
from coda_algebra.planner import plan_region
from coda_algebra.report import Plan
from coda_algebra.rules import declared_rules

FACTORS = {"x": "M K", "a": "K R", "b": "R N"}


def rules_of(schedule):
    return {rule for step in schedule.forward.steps for rule in step.rules}


def regroup():
    return ca.rule(
        lambda x, a, b: (x @ a) @ b, lambda x, a, b: x @ (a @ b), FACTORS, name="regroup"
    )


@pytest.mark.parametrize(("inner", "used"), [(8, False), (4096, True)])
def test_a_rule_is_used_only_where_it_lowers_the_cost(inner, used):
    block = Block(
        lambda x, a, b: F.linear(F.linear(x, a), b).tanh(),
        dict(x="B S H", a="R H; weight", b="H R; weight"),
    )
    with regroup():
        schedule = plan_region(block.region(B=64, S=1024, H=256, R=inner))
    assert ("regroup" in rules_of(schedule)) == used
    assert Plan((schedule,)).verify()
    assert_like_eager(block, schedule, B=2, S=3, H=256, R=inner)
    assert "regroup" not in rules_of(plan_region(schedule.region))


def test_a_rule_with_vectors_and_reductions():
    block = Block(lambda x, w, g: (x @ w * g).sum(-1), dict(x="B S H", w="H V; weight", g="V"))
    specs = {"x": "M K", "w": "K N", "g": "N"}
    with ca.rule(block.function, lambda x, w, g: x @ (w @ g), specs, name="contract first"):
        schedule = plan_region(block.region(B=64, S=1024, V=4096))
    assert "contract first" in rules_of(schedule)
    assert_like_eager(block, schedule, V=4096)
    assert Plan((schedule,)).verify()


def test_a_rule_for_positive_values_applies_only_to_them():
    def before(x, r, w):
        return F.relu(x * r) @ w

    def block(scale):
        def function(a, wo, w):
            h = a @ wo
            return before(h, scale(h.mean(-1, keepdim=True)), w)

        return Block(function, dict(a="M H", wo="H H; frozen", w="H H; frozen"))

    specs = {"x": "M K", "r": "M 1; positive", "w": "K N"}
    with ca.rule(before, lambda x, r, w: r * (F.relu(x) @ w), specs):
        positive, signed = (
            plan_region(replace(block(f).region(M=65536), requires_grad=(False,) * 3))
            for f in (torch.exp, torch.sin)
        )
    assert (kinds(positive.forward), kinds(signed.forward)) == ("gg", "grg")
    assert Plan((positive,)).verify()


def test_a_false_rule_is_refused_with_its_counterexample():
    before, after = lambda x, r: F.relu(x * r), lambda x, r: r * F.relu(x)
    with pytest.raises(ca.RuleError, match="refused") as error:
        ca.rule(before, after, {"x": "M N", "r": "M 1"})
    values = error.value.verdict.counterexample
    assert not torch.equal(before(**values), after(**values))
    assert not declared_rules()


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda x, r: (x * r).detach(), "may change a gradient"),
        (lambda x, r: x * r * r / r, "needs r != 0"),
    ],
)
def test_a_rule_may_not_change_a_gradient_or_add_a_division(after, message):
    with pytest.raises(ca.RuleError, match=message):
        ca.rule(lambda x, r: x * r, after, {"x": "M N", "r": "M 1"})


def test_plan_uses_the_rules_in_force():
    x, a, b = (torch.empty(shape, device="meta") for shape in [(8192, 64), (64, 4096), (4096, 64)])
    with regroup():
        plan = ca.plan(lambda x, a, b: (x @ a @ b).relu(), x, a, b)
    assert "regroup" in str(plan)
