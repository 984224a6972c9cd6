"""The manual's examples run, page by page, and its links lead somewhere.

A Python block that starts with `# name.py` is saved under that name, and a JSON block as
config.json. Other Python blocks run, and so do the `coda-algebra` lines of shell blocks.
A block right after `<!-- not run -->` is skipped.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from click.testing import CliRunner

from coda_algebra.cli import main
from coda_algebra.rules import declared_rules

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^(<!-- not run -->\n+)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page):
    found = FENCE.findall(page.read_text("utf-8"))
    return [(language, text) for skipped, language, text in found if not skipped]


def run_commands(text):
    for line in re.findall(r"(?:^|&& \.venv/bin/)coda-algebra (.*)", text, re.MULTILINE):
        words = shlex.split(line, comments=True)
        if words[0] == "bench" and not torch.cuda.is_available():
            words.append("--help")  # at its sizes, only the options can be checked
        result = CliRunner().invoke(main, words)
        assert result.exit_code == 0, f"{line}\n{result.output}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    module = ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    try:
        for number, (language, text) in enumerate(blocks(page)):
            if language == "python":
                named = re.match(r"# (\w+\.py)\n", text)
                path = tmp_path / (named[1] if named else f"example_{number}.py")
                path.write_text(text, "utf-8")
                if not named:
                    exec(compile(text, path, "exec"), vars(module))
            elif language == "json":
                Path("config.json").write_text(text, "utf-8")
            elif language in ("sh", "bash"):
                run_commands(text)
    finally:
        for rule in declared_rules():
            rule.withdraw()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = FENCE.sub("", page.read_text("utf-8"))
    links = re.findall(r"\]\((?!https:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_ci_runs_the_test_command_of_the_readme():
    (command,) = [text.strip() for _, text in blocks(PAGES[0]) if "pytest" in text]
    assert command in (ROOT / ".ci" / "run").read_text()


WITH_ATAN = """
import torch, coda_algebra as ca
from coda_algebra.lower.device import build
from coda_algebra.runtime import gpu

assert ca.verify(lambda x: (-x).atan(), lambda x: -x.atan(), {"x": "M"})
assert ca.verify(lambda x: (2 * x).atan(), lambda x: 2 * x.atan(), {"x": "M"}).status == "refuted"
block = lambda x, w: (x @ w).atan() @ w
x, w = (torch.randn(64, 64, dtype=torch.float64, requires_grad=True) for _ in range(2))
gradients = [torch.autograd.grad(f(x, w).sum(), [x, w]) for f in (block, ca.compile(block))]
torch.testing.assert_close(*gradients)
plan = ca.plan(block, x.bfloat16(), w.bfloat16())
assert plan.verify() and [step["kind"] for step in plan.to_dict()["forward"]] == ["gemm", "gemm"]
assert "= atan(" in plan.source()
for kernel in build.kernels_of(gpu.imported(plan.source())).values():
    assert build.finished(build.entry(kernel)).stat().st_size
"""


def test_the_recipe_for_a_primitive_works_on_a_copy_of_the_package(tmp_path):
    pytest.importorskip("cutlass", reason="needs the gpu extra")
    package = shutil.copytree(ROOT / "coda_algebra", tmp_path / "coda_algebra")
    recipe = (ROOT / "docs" / "extending.md").read_text("utf-8")
    rows = re.findall(r"^\| `(\S+\.py)` \| (?:`(\w+)`|the module) \| `(.*?)` \|", recipe, re.M)
    assert len(rows) == 6
    for name, table, line in rows:
        text = (package / name).read_text("utf-8")
        at = re.search(rf"^{table}\b.*{{\n" if table else r"\Z", text, re.MULTILINE).end()
        (package / name).write_text(f"{text[:at]}{line}\n{text[at:]}", "utf-8")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "CODA_CACHE": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", WITH_ATAN], cwd=tmp_path, env=environment, check=True)
