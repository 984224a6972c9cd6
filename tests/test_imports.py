"""Imports run one way, in the order that docs/architecture.md gives."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "coda_algebra"
PACKAGES = sorted(path.parent.name for path in SOURCE.glob("*/__init__.py"))


def allowed():
    """For each package in the page's table: itself, what it lists, and what those may import."""
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    table = {}
    for package, listed in re.findall(r"^\| `(\w+)` \|.*\|(.*)\|$", page, re.MULTILINE):
        table[package] = {package}.union(*(table[x] for x in re.findall(r"`(\w+)`", listed)))
    return table


def imports(folder):
    """Each name that the folder's files import from the project, inside functions too."""
    for path in sorted(folder.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in (prefix + alias.name for alias in node.names):
                    if name.split(".")[0] == SOURCE.name:
                        yield f"{path.relative_to(ROOT)}:{node.lineno}", name


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_imports_only_those_below_it(package):
    below = tuple(f"coda_algebra.{name}." for name in allowed()[package])
    assert [x for x in imports(SOURCE / package) if not f"{x[1]}.".startswith(below)] == []


def test_the_library_of_generated_code_stands_alone():
    names = [name for _, name in imports(SOURCE / "lower" / "device")]
    assert names and all(name.startswith("coda_algebra.lower.device.") for name in names)
