"""What `lower`, `plan --html` and `bench` produce."""

import ast
import html
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import coda_algebra as ca
from coda_algebra.cli import blocks
from coda_algebra.cli.floor import floor
from coda_algebra.proofs import Verdict
from coda_algebra.report import Plan
from coda_algebra.report.picture.ops import forward_ops

NAME = '</script><b id=planted>\nraise SystemExit(\'""")'
ODD = f"""
import torch
from torch import nn

class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({{{NAME!r}: nn.Linear(64, 64)}})
    def forward(self, x):
        for part in self.parts.values():
            x = part(x).tanh()  # </script><b id=planted> '''
        return x.sort().values  # </script><b id=planted>

def odd(tokens): return Odd(), (torch.randn(tokens, 64, requires_grad=True),)
"""
PROBE = """<script>
const seen = {planted: document.querySelectorAll("#planted").length,
  scripts: document.scripts.length,
  fetched: performance.getEntriesByType("resource").length, text: document.body.innerText,
  passes: [...document.querySelectorAll(".pass")].map(x => x.getBoundingClientRect().toJSON())};
seen.opened = [...document.querySelectorAll("svg [data-kernel]")].map(op => {
  op.querySelector("rect").dispatchEvent(new MouseEvent("click", {bubbles: true}));
  const dialog = document.querySelector("dialog[open]"), text = dialog.innerText;
  dialog.querySelector("button").click();
  const {fill} = getComputedStyle(op.querySelector("rect"));
  return {id: dialog.id, text, closed: !dialog.open, fill};
});
document.body.innerHTML = "<pre id=seen></pre>";
document.getElementById("seen").textContent = JSON.stringify(seen);
</script>"""
TINY = "llama --tokens 32 -s hidden=64 -s intermediate=64 -s head=16 -s group=2".split()  # noqa: SIM905


def in_a_browser(page):
    """Open the page, click every op, and report what was seen."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    probed = Path("probed.html").resolve()
    probed.write_text(Path(page).read_text("utf-8") + PROBE, "utf-8")
    flags = [
        "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
        "--disable-background-networking", "--disable-component-update", "--window-size=1400,900",
        f"--user-data-dir={probed.parent / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0),
    ]  # fmt: skip
    dom = subprocess.check_output([chromium, *flags, "--dump-dom", probed.as_uri()], timeout=180)
    return json.loads(html.unescape(re.search('<pre id="seen">(.*?)</pre>', dom.decode())[1]))


def meta_plan(builder, *sizes):
    with torch.device("meta"):
        function, arguments = builder(*sizes)
    return ca.plan(function, *arguments)


def test_in_a_browser_each_op_opens_its_kernels_proof_and_source(cli):
    cli("plan", "coda-layer", "--html", "plan.html")
    seen = in_a_browser("plan.html")
    forward, backward = seen["passes"]
    assert forward["top"] == backward["top"] and forward["right"] <= backward["left"]
    assert seen["fetched"] == 0 and all(x["closed"] for x in seen["opened"])
    kernels = {x["id"]: x for x in seen["opened"] if x["id"].startswith("forward")}
    assert len(kernels) == len({x["fill"] for x in kernels.values()}) == 4
    for words in ("row-scale commutation", "same normal form", "@cute.jit", "sigmoid("):
        assert words in kernels["forward-1-2"]["text"]


def test_users_names_stay_text_in_the_page(cli):
    Path("<b id=planted>.py").write_text(ODD)
    cli("plan", "<b id=planted>.py:odd", "--html", "plan.html")
    assert "<b id=planted>" not in Path("plan.html").read_text("utf-8")
    seen = in_a_browser("plan.html")
    assert (seen["planted"], seen["scripts"]) == (0, 2)
    assert "</script><b id=planted>" in seen["text"] and seen["opened"]


def test_an_op_is_coloured_by_where_the_rules_moved_it():
    (schedule,) = meta_plan(blocks.coda_layer, 256, 256, 256).schedules
    ops = forward_ops(schedule)

    def users(label):
        return [op.step for op in ops if any(ops[i].label == label for i in op.operands)]

    assert [op.step for op in ops if op.label == "GEMM"] == [0, 1, 1, 2, 3]
    assert users("gain1") + users("gain2") == [0, 2]  # a gain stays with the GEMM before its norm
    assert users("rsqrt") == [1, 3]  # and the scale, though written first, goes to the one after


def test_a_plan_draws_itself_in_a_notebook():
    plan = meta_plan(blocks.swiglu, 64, 64, 64)
    (inner,) = re.fullmatch(r'<iframe [^>]*srcdoc="([^"]*)"></iframe>', plan._repr_html_()).groups()
    assert html.unescape(inner) == plan.html() and "<svg" in plan.html()


def test_lower_writes_a_module_that_imports_without_the_package(cli):
    Path("odd.py").write_text(ODD)
    cli("lower", "odd.py:odd", "-o", "kernels.py")
    source = Path("kernels.py").read_text("utf-8")
    assert ast.dump(ast.parse(source)) == ast.dump(ast.parse(cli("lower", "odd.py:odd")))
    assert "</script>" not in source and "raise SystemExit" not in source
    pytest.importorskip("cutlass", reason="needs the gpu extra")
    script = (
        "import sys; sys.modules['coda_algebra'] = None; import kernels, torch; "
        "assert issubclass(kernels.Region, torch.autograd.Function)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_lower_says_when_its_file_hides_a_package(cli):
    words = ["lower", "swiglu", "--inference", "-o"]
    assert "in place of the package 'click'" in cli(*words, "click.py")
    assert "in place of" not in cli(*words, "fused.py")


@pytest.mark.parametrize("words", [("lower", "swiglu", "-o"), ("plan", "swiglu", "--html")])
def test_a_failed_write_leaves_the_old_file(refused, monkeypatch, words):
    def half_written(path, text, **options):
        path.write_bytes(text[: len(text) // 2].encode())
        raise OSError(28, "No space left on device")

    Path("out").write_text("mine")
    monkeypatch.setattr(Path, "write_text", half_written)
    assert "cannot write out: No space left" in refused(*words, "out")
    assert os.listdir() == ["out"] and Path("out").read_text() == "mine"
    assert "no folder absent" in refused(*words, "absent/out")


def test_lower_keeps_the_source_file_and_writes_no_unproved_plan(cli, refused, monkeypatch):
    Path("odd.py").write_text(ODD)
    assert "would be overwritten" in refused("lower", "odd.py:odd", "-o", "./odd.py")
    monkeypatch.setattr(Plan, "verify", lambda plan: Verdict("unknown", "too hard"))
    assert "too hard" in cli("lower", "swiglu", "-o", "kernels.py", code=3)
    assert os.listdir() == ["odd.py"] and Path("odd.py").read_text() == ODD


@pytest.mark.parametrize("mode", ["--training", "--inference"])
def test_bench_on_the_cpu_reports_each_contender(cli, mode):
    words = ["bench", *TINY, mode, "--device", "cpu", "--against", "eager", "--rounds", "1"]
    data = cli(*words, "--json")
    assert list(data["rows"]) == ["floor", "eager", "coda-algebra"]
    assert all(1e-4 < data["rows"][name]["error"] < 0.03 for name in ("eager", "coda-algebra"))
    assert data["launches"] == 0 and "no generated kernel ran" in cli(*words)


def test_the_floor_does_the_plans_products_and_the_attention():
    block, arguments = blocks.llama(32, 2, 64, 64, 16, 2)
    plan = ca.plan(block, *arguments)
    bare = floor(plan, lambda: block(*arguments), "cpu")
    with torch.profiler.profile(with_flops=True) as profile:
        bare()
    names = [event.name for event in profile.events()]
    flops = sum(event.flops for event in profile.events() if event.name == "aten::mm")
    assert flops == 3 * 2 * 32 * sum(w.numel() for w in block.parameters() if w.ndim == 2)
    assert names.count("aten::scaled_dot_product_attention") == 1
    assert any("attention" in name and "backward" in name for name in names)


def test_bench_refuses_what_is_too_large(refused):
    assert "GiB" in refused("bench", "swiglu", "-s", "hidden=1000000", "-s", "intermediate=1000000")
    assert "flops" in refused("bench", "gpt", "--device", "cpu", "--tokens", "4096")


@pytest.mark.gpu
def test_bench_on_the_gpu_launches_kernels_as_exact_as_eager(cli):
    sizes = ["--tokens", "2048", "-s", "hidden=1024", "-s", "intermediate=2048"]
    data = cli("bench", "llama", *sizes, "--rounds", "2", "--json")
    print(json.dumps(data, indent=1))
    rows = data["rows"]
    assert list(rows) == ["floor", "eager", "torch.compile", "coda-algebra"]
    assert data["launches"] > 0 and not data["notes"]
    assert rows["coda-algebra"]["error"] < 1.1 * rows["eager"]["error"] < 0.05
    assert all(rows[name]["peak_gib"] > 0 for name in list(rows)[1:])
