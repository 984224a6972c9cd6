"""A corrupted plan is never proved."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from blocks import BLOCKS, Block, rms_norm
from planner.harness import kinds, planned, results, runner

from coda_algebra import ir
from coda_algebra.planner import Loop, unrolled
from coda_algebra.report import Plan
from coda_algebra.rules import Rewrite, instances
from coda_algebra.rules.row_scale import ROW_SCALE

SMALL = dict(H=8, F=12, D=4, V=11)


def verdict_of(schedule):
    return Plan((schedule,)).verify()


def corrupted(schedule, mapping):
    """Replace nodes throughout, so that the steps still fit together."""

    def swap(nodes):
        new = dict(mapping)
        for x in ir.topological(nodes, stop=mapping):
            if x not in new:  # without the builders, which would drop the casts that mark merges
                new[x] = ir.Node(x.op, tuple(new[y] for y in x.inputs), x.attrs, x.shape, x.dtype)
        return tuple(new[x] for x in nodes)

    def in_part(part):
        if isinstance(part, Loop):
            edges = {name: swap(getattr(part, name)) for name in ("sliced", "stacked", "summed")}
            return replace(part, steps=tuple(map(in_part, part.steps)), **edges)
        return replace(part, inputs=swap(part.inputs), outputs=swap(part.outputs))

    forward, backward = (
        replace(
            x, inputs=swap(x.inputs), steps=tuple(map(in_part, x.steps)), outputs=swap(x.outputs)
        )
        for x in (schedule.forward, schedule.backward)
    )
    return replace(schedule, forward=forward, backward=backward, saved=swap(schedule.saved))


def with_step(schedule, position, **changes):
    steps = list(schedule.forward.steps)
    steps[position] = replace(steps[position], **changes)
    return replace(schedule, forward=replace(schedule.forward, steps=tuple(steps)))


@pytest.fixture(scope="module")
def layer():
    return planned(BLOCKS["paper"], **SMALL)


@pytest.fixture(autouse=True)
def short_searches(monkeypatch):
    monkeypatch.setattr("coda_algebra.planner.verification._SEARCH_SECONDS", 0.3)


def test_the_untouched_plan_is_proved(layer):
    verdict = verdict_of(corrupted(layer, {}))
    assert verdict.status == "proved"
    assert "row-scale commutation (2)" in str(verdict)


@pytest.mark.parametrize("step", [1, 3])
def test_a_dropped_scale(layer, step):
    (scale,) = [x for x in layer.forward.steps[step].body if x.op == "pow"]
    assert not verdict_of(corrupted(layer, {scale: ir.full(scale.shape, 1, scale.dtype)}))


def test_a_wrong_axis():
    schedule = planned(BLOCKS["paper"], symbolic=False, M=8, **SMALL)
    (partial,) = schedule.forward.steps[0].partials
    down_the_columns = ir.transpose(ir.sum(partial.inputs[0], 0))
    assert not verdict_of(corrupted(schedule, {partial: down_the_columns}))


def test_a_stale_partial(layer):
    (old,), (new,) = (layer.forward.steps[i].partials for i in (0, 2))
    last = layer.forward.steps[3]
    stale = dict(zip(last.outputs, ir.substitute(last.outputs, {new: old}), strict=True))
    schedule = with_step(corrupted(layer, stale), 3, inputs=ir.substitute(last.inputs, {new: old}))
    assert "do not compute output 1" in verdict_of(schedule).reason
    only_read = with_step(layer, 3, inputs=ir.substitute(last.inputs, {new: old}))
    assert verdict_of(only_read).status == "refuted"


def test_steps_out_of_order_or_missing(layer):
    a, b, c, d = layer.forward.steps
    for steps in [(b, a, c, d), (a, b, d), (a, b, c)]:
        assert (
            verdict_of(replace(layer, forward=replace(layer.forward, steps=steps))).status
            == "refuted"
        )


def test_an_epilogue_that_uses_its_own_partials():
    schedule = planned(BLOCKS["softmax"], **SMALL)
    gemm, rows = schedule.forward.steps
    both = replace(gemm, outputs=gemm.outputs + rows.outputs)
    verdict = verdict_of(replace(schedule, forward=replace(schedule.forward, steps=(both,))))
    assert "before all of its tiles are done" in verdict.reason


def test_swapped_or_missing_gradients(layer):
    first, second, *rest = layer.backward.outputs
    swapped = replace(layer.backward, outputs=(second, first, *rest))
    assert not verdict_of(replace(layer, backward=swapped))
    fewer = replace(layer.backward, outputs=(second, *rest))
    assert not verdict_of(replace(layer, backward=fewer, receivers=layer.receivers[1:]))
    assert not verdict_of(replace(layer, backward=None, seeded=(), receivers=()))


@pytest.mark.parametrize("wrong", [lambda r, x, w: x @ w, lambda r, x, w: ir.detach(r) * (x @ w)])
def test_a_false_rewrite_is_caught_although_the_plan_follows_from_it(monkeypatch, wrong):
    def cheat(node, when):
        found = ROW_SCALE(node, when)
        return found and Rewrite(
            ROW_SCALE, wrong(found.result.inputs[0], *found.result.inputs[1].inputs)
        )

    monkeypatch.setattr("coda_algebra.rules.row_scale.ROW_SCALE", cheat)
    assert (
        "row-scale commutation' is not proved"
        in verdict_of(planned(BLOCKS["paper"], **SMALL)).reason
    )


def test_corrupted_loops():
    schedule = planned(BLOCKS["head"], **SMALL)
    position, loop = next(x for x in enumerate(schedule.forward.steps) if isinstance(x[1], Loop))
    for changes in [
        {"stacked": loop.stacked + loop.summed, "summed": ()},
        {"sliced": loop.sliced[1:]},
        {"live": loop.sliced[0]},
    ]:
        assert verdict_of(with_step(schedule, position, **changes)).status == "refuted"
    assert verdict_of(replace(schedule, checks=())).status == "refuted"


@pytest.mark.parametrize("name", ["paper", "layer_norm_linear", "head"])
def test_no_change_of_one_op_that_shows_in_the_results_is_proved(name):
    block, schedule = BLOCKS[name], planned(BLOCKS[name], **SMALL)
    steps = [*unrolled(schedule.forward.steps), *unrolled(schedule.backward.steps)]
    nodes = [x for step in steps for x in step.body if x.op in ("add", "mul")]
    tensors = block.tensors(**SMALL)
    expected = results(block.function, tensors)
    for node in random.Random(0).sample(nodes, 6):
        mutant = corrupted(schedule, {node: (ir.mul if node.op == "add" else ir.add)(*node.inputs)})
        actual = results(runner(mutant), tensors)
        assert not all(map(torch.allclose, actual, expected))
        assert not verdict_of(mutant)


def test_eight_layers_in_one_region():
    def function(h, g, up, down):
        for _ in range(8):
            gate, value = F.linear(rms_norm(h, g), up).chunk(2, -1)
            h = h + F.linear(F.silu(gate) * value, down)
        return h

    block = Block(function, dict(h="M H", g="H; gain", up="2*F H; weight", down="H F; weight"))
    schedule = planned(block, torch.bfloat16, H=4096, F=11008)
    assert kinds(schedule.forward) == "r" + "g" * 16
    assert verdict_of(schedule)


def test_the_long_sum_of_a_shared_weights_gradients_is_cut_between_its_terms(monkeypatch):
    def function(x, w):
        for _ in range(16):
            x = x + F.silu(F.linear(x, w)) @ w
        return x

    def decided(*sides, decide=instances._decided):
        verdict = decide(*sides)
        assert verdict, "a failed attempt takes the prover's whole time limit"
        return verdict

    monkeypatch.setattr(instances, "_decided", decided)
    assert verdict_of(planned(Block(function, dict(x="M H", w="H H; weight")), torch.bfloat16))
