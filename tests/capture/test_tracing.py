"""Token counts, widths, settings, plans without data, and errors."""

import gc
import subprocess
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from models.parity import assert_matches, fused, leaf, left_to_torch, rms_norm, steps, weight
from torch import nn
from torch.utils.checkpoint import checkpoint

import coda_algebra as ca
from coda_algebra.capture import compiling, fusion
from coda_algebra.capture.errors import CaptureWarning
from coda_algebra.capture.regions import Regions


def block(x, gain, w1, w2):
    return rms_norm(x + F.linear(F.silu(F.linear(x, w1)), w2), gain) @ w2


def operands(*tokens, width=128, device="cpu"):
    weights = weight(256, width, device), weight(width, 256, device)
    return leaf(*tokens, width, device=device), leaf(width, device=device), *weights


@pytest.fixture
def regions(monkeypatch):
    """The regions of each graph that is captured."""
    seen = []

    def fuse(module, options):
        done = fusion.fuse(module, options)
        seen.append([part for part in done.parts if hasattr(part, "graph")])
        return done

    monkeypatch.setattr(compiling, "fuse", fuse)
    return seen


def test_new_token_counts_stop_costing_traces_and_plans(regions, device):
    fast = ca.compile(block)
    with fused(device):
        for tokens in (128, 1, *range(100, 150)):
            fast(*operands(tokens, device=device)).sum().backward()
    assert len(regions) == 3  # the first count, one token, and any count
    assert len({region.graph for graph in regions for region in graph}) == 1


@pytest.mark.gpu
def test_new_token_counts_compile_no_kernel():
    from coda_algebra.runtime.gpu import counts

    fast = ca.compile(block)
    for tokens in range(100, 150):
        if tokens == 103:
            before = counts["compiles"]
        assert_matches(block, *operands(tokens, device="cuda"), fast=fast)
    assert counts["compiles"] == before


@pytest.mark.parametrize("tokens", [(1,), (1, 1), (1, 7), (7, 1), (128, 128), (2, 3, 5)])
def test_any_leading_axes_are_tokens(tokens):
    assert_matches(block, *operands(*tokens))
    assert not left_to_torch(ca.plan(block, *operands(*tokens)))


@pytest.mark.parametrize("tokens", [(0,), ()])
def test_no_tokens_and_no_token_axis(tokens):
    assert_matches(block, *operands(*tokens))


def test_widths_stay_fixed_when_they_change_between_calls(regions, device):
    fast = ca.compile(block)
    for width in (256, 512, 256):
        assert_matches(block, *operands(77, width=width, device=device), fast=fast)
    shapes = [node.shape for graph in regions for region in graph for node in region.graph.inputs]
    assert all(isinstance(shape[-1], int) for shape in shapes)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (x @ w).mean(),
        lambda x, w: (x @ w)[:, :-1] * x[:, 1:],
        lambda x, w: rms_norm(x @ w)[:, -1] @ w,
        lambda x, w: (x @ w).reshape(x.shape[0] * x.shape[1], -1) / x.shape[1],
        lambda x, w: (x @ w) * x.shape[1] ** -0.5,
        lambda x, w: (x @ w) + torch.arange(x.size(1))[:, None],
        lambda x, w: torch.cat([x @ w, x], 1) @ w,
        lambda x, w: x.flatten(0, 1).T @ (x @ w).flatten(0, 1),
        lambda x, w: (w @ x.flatten(0, 1).T).tanh(),
    ],
)
def test_token_counts_in_formulas(function):
    fast = ca.compile(function)
    for tokens in [(2, 8), (3, 5), (4, 6)]:
        assert_matches(function, leaf(*tokens, 8), weight(8, 8), fast=fast)


def test_equal_layers_share_one_region(regions):
    def layers(x, *weights):
        for w in weights:
            x = rms_norm(x.cumsum(0) @ w)
        return x

    ca.compile(layers)(leaf(5, 8), *(weight(8, 8) for _ in range(3)))
    assert len(regions[0]) == 3
    assert len(set(regions[0])) == 1


@pytest.mark.parametrize("checkpointed", [False, True])
def test_equal_layers_are_built_once(checkpointed):
    def layer(x, w):
        return F.dropout(x.cumsum(0) @ w, 0.5) @ w

    def layers(x, *weights):
        for w in weights:
            x = checkpoint(layer, x, w, use_reentrant=False) if checkpointed else layer(x, w)
        return x

    with mock.patch.object(Regions, "build", autospec=True, side_effect=Regions.build) as build:
        assert_matches(layers, leaf(5, 8), *(weight(8, 8) for _ in range(3)))
    assert build.call_count == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (x @ w).unflatten(1, (4, 2))[..., [-2], :].tanh(),
        lambda x, w: (x @ w)[:, [-2, -1]] + 1,
        lambda x, w: torch.cat([torch.tensor([], dtype=torch.float64), x.float() @ w.float()]),
    ],
)
def test_other_spellings_of_slices_and_joins_fuse(function):
    args = leaf(5, 8), weight(8, 8)
    assert_matches(function, *args, tolerance=1e-5)
    assert set(left_to_torch(ca.plan(function, *args))) <= {"preparation"}


@pytest.mark.parametrize("columns", [[1, 2], [2, 1], [-1, 0], [0, 2]])
def test_a_list_of_columns_is_a_copy_of_them(columns):
    def pick_and_change(x, w):
        h = x @ w
        return h[:, columns].add_(1), h

    assert_matches(pick_and_change, leaf(5, 8), weight(8, 8))


def test_a_list_of_columns_past_the_end_is_an_error():
    with pytest.raises((IndexError, ca.CaptureError), match="out of bounds"):
        ca.compile(lambda x, w: (x @ w)[:, [7, 8]])(leaf(5, 8), weight(8, 8))


def test_dynamo_settings_are_left_as_they_were():
    before = torch._dynamo.config.get_config_copy()
    ca.compile(block)(*operands(5))
    assert torch._dynamo.config.get_config_copy() == before


def test_code_that_runs_between_graphs_sees_the_users_settings():
    seen = []

    @torch.compiler.disable
    def look():
        seen.append((torch._dynamo.config.skip_nnmodule_hook_guards, gc.isenabled()))

    look()
    ca.compile(lambda *args: (block(*args), look()))(*operands(5))
    assert seen[1] == seen[0]


def test_the_reference_executor_is_announced_once(caplog):
    fusion._say_not_faster.cache_clear()
    for tokens in (5, 6):
        ca.compile(block)(*operands(tokens))
    assert caplog.text.count("not faster") == 1


def test_nothing_of_a_call_is_kept_alive():
    fast, args = ca.compile(block), operands(5)
    out = fast(*args)
    references = [weakref.ref(x) for x in (*args, out)]
    del args, out
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_a_step_that_calls_backward_is_one_graph(regions):
    args = operands(5)
    ca.compile(lambda *xs: block(*xs).sum().backward())(*args)
    torch.testing.assert_close(args[2].grad, torch.autograd.grad(block(*args).sum(), args[2])[0])
    assert len(regions) == 1


def test_a_compiled_function_inside_a_compiled_function():
    inner = ca.compile(block)
    fast = ca.compile(lambda *args: inner(*args).tanh())
    assert_matches(lambda *args: block(*args).tanh(), *operands(5), fast=fast)


def test_a_fault_in_capture_costs_speed_and_not_the_result(monkeypatch):
    monkeypatch.setattr(fusion, "partition", None)
    args = operands(5)
    with pytest.warns(CaptureWarning, match="unfused"):
        assert torch.equal(ca.compile(block)(*args), block(*args))


def test_a_plan_needs_no_data_and_uses_the_users_names():
    args = [x.to("meta") for x in operands(64)]
    plan = ca.plan(block, *args)
    assert plan.to_dict() == ca.plan(block, *operands(64)).to_dict()
    assert "gain" in str(plan)


def test_a_real_module_is_planned_for_meta_inputs():
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU())
    assert len(steps(ca.plan(model, torch.empty(5, 8, device="meta")), kind="gemm")) == 1
    assert not model[0].weight.is_meta


def test_a_plan_continues_after_a_graph_break():
    def broken(x, w):
        h = (x @ w).relu()
        return h @ w if h.sum() >= 0 else h

    assert len(steps(ca.plan(broken, leaf(5, 8), weight(8, 8)), kind="gemm")) == 2


def test_a_plan_says_what_stays_in_pytorch_and_where():
    plan = ca.plan(lambda x, w: (x @ w).sort(-1).values @ w, leaf(5, 8), weight(8, 8))
    (step,) = steps(plan, kind="torch")
    assert list(step["ops"]) == ["sort"]
    assert "sort" in step["reason"]
    assert "test_tracing.py" in str(plan)


@pytest.mark.gpu
def test_float32_on_a_gpu_stays_in_pytorch():
    args = [x.float() for x in operands(77, device="cuda")]
    assert "bfloat16" in steps(ca.plan(block, *args), kind="torch")[0]["reason"]
    assert torch.equal(ca.compile(block)(*args), block(*args))


@pytest.mark.parametrize("run", [ca.plan, lambda f, *args: ca.compile(f)(*args)])
@pytest.mark.parametrize(
    ("other", "message"),
    [(torch.ones(3, 5), r"float32\[3, 5\]"), (torch.ones(4, 8, device="meta"), "meta")],
)
def test_bad_operands_name_the_users_line(run, other, message):
    def residual(x, w, y):
        return x @ w + y

    with pytest.raises(ca.CaptureError, match=message) as caught:
        run(residual, torch.ones(4, 8), torch.ones(8, 8), other)
    assert "test_tracing.py" in str(caught.value)
    assert "return x @ w + y" in str(caught.value)
    assert len(str(caught.value).splitlines()) <= 3


def test_mixed_dtypes_fail_as_in_eager():
    with pytest.raises(RuntimeError, match="dtype"):
        ca.compile(lambda x, w: (x @ w).relu())(torch.ones(4, 8), torch.ones(8, 8).bfloat16())


@pytest.mark.parametrize("entry", [ca.compile, ca.plan])
def test_only_callables_are_accepted(entry):
    with pytest.raises(TypeError, match="function or a module, not str"):
        entry("model")


def test_importing_the_package_does_not_import_torch():
    code = "import sys, coda_algebra; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
