"""`verify` and `rules`, and what all commands share."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from coda_algebra.rules import RULES, declared_rules

SIDES = {
    "true": "lambda x: x + x",
    "false": "lambda x: x.relu() * 2",
    "undecided": "lambda x: 2 * torch.fft.ifft(torch.fft.fft(x)).real",
    "broken": "lambda x: x.no_such_method()",
}


def claims(*kinds, extra="", newline="\n", encoding="utf-8"):
    lines = [
        f"  dict(name={kind!r}, before=lambda x: 2 * x, after={SIDES[kind]}, inputs=X, {extra}),"
        for kind in kinds
    ]
    text = "\n".join(["import torch", "print('é'); X = {'x': 'M'}", "CLAIMS = [", *lines, "]"])
    Path("claims.py").write_text(text, encoding, newline=newline)
    return "claims.py"


def test_help_loads_no_heavy_library():
    script = (
        "import sys; from coda_algebra.cli import main\n"
        "for name in ['--help', *main.commands]: main([name, '--help'], standalone_mode=False)\n"
        "assert not {'torch', 'sympy', 'transformers', 'jinja2'} & set(sys.modules)"
    )
    root = Path(__file__).parents[2]
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True)
    assert "Exit codes" in printed and "TARGET is one of" in printed


@pytest.mark.parametrize(
    ("kinds", "extra", "code"),
    [
        (["true"], "", 0),
        (["true", "false", "undecided"], "", 1),
        (["true", "undecided"], "", 3),
        (["broken", "false"], "", 2),
        (["false"], "holds=False", 0),
        (["true"], "holds=False", 1),
    ],
)
def test_the_exit_code_is_the_worst_outcome(cli, kinds, extra, code):
    data = cli("verify", claims(*kinds, extra=extra), "--json", "--time-limit", "5", code=code)
    statuses = {"true": "proved", "false": "refuted", "undecided": "unknown", "broken": "error"}
    assert [(x["name"], x["status"]) for x in data["claims"]] == [(x, statuses[x]) for x in kinds]


def test_the_table_comes_before_the_counterexample_which_is_real(cli):
    text = cli("verify", claims("false", "true"), code=1)
    assert text.index("true   proved") < text.index("x = torch.tensor(")
    (claim,) = cli("verify", "claims.py", "-k", "false", "--json", code=1)["claims"]
    x = torch.tensor(claim["counterexample"]["x"]["values"])
    assert not torch.equal(2 * x, x.relu() * 2)


def test_a_file_as_windows_saves_it_gives_the_same_result(cli):
    clean = cli("verify", claims("true", "false"), code=1)
    saved = {"newline": "\r\n", "encoding": "utf-8-sig"}
    assert cli("verify", claims("true", "false", **saved), code=1) == clean
    assert "true   proved" in cli("verify", claims("true", extra="family='f', seen=3"))


def test_one_claim_can_be_a_files_globals_and_import_its_neighbour(cli):
    Path("a_neighbour.py").write_text("before = lambda x, y: x / y * y")
    Path("idea.py").write_text(
        "from a_neighbour import before\nafter = lambda x, y: x\ninputs = {'x': 'M', 'y': 'M'}\n"
        "if __name__ == '__main__': raise SystemExit(7)"
    )
    assert "idea   proved   y != 0" in cli("verify", "idea.py")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "cannot read f.py: No such file"),
        ("", "defines neither CLAIMS"),
        ("CLAIMS = []", "has no claims"),
        ("CLAIMS = [1]", "must be a list of dicts"),
        ("before = after = abs", "has no `inputs`"),
        ("before = after = abs; inputs = {'x': 'M; tall'}", "bad spec 'M; tall'"),
        ("x = 1\ndef f(:", "f.py:2: def f(:"),
        ("x = 1\ny = x / 0", "f.py:2: y = x / 0"),
        ("import sys; sys.exit(0)", "called exit(0)"),
        ("\0", "null bytes"),
        pytest.param("#" * 10_000_001, "over 10 MB", id="huge"),
    ],
)
def test_a_bad_file_gets_a_short_message(refused, text, cause):
    if text is not None:
        Path("f.py").write_text(text)
    assert cause in refused("verify", "f.py")


def test_rules_lists_every_rule_with_its_proof(cli, refused):
    listed = cli("rules", "--json")["rules"]
    assert [rule["name"] for rule in listed] == [rule.name for rule in RULES]
    assert all(rule["status"] == "proved" and rule["identities"] for rule in listed)
    text = cli("rules", "-k", "statistic transfer")
    assert "r != 0" in text and "derivation" in text
    assert "did you mean 'statistic transfer'" in refused("rules", "-k", "statistics transfer")


def test_rules_lists_those_that_a_file_declares(cli):
    Path("mine.py").write_text(
        "import coda_algebra as ca\n"
        "ca.rule(lambda x: x + x, lambda x: 2 * x, {'x': 'M N'}, name='doubling')"
    )
    try:
        assert "1 of 1 rules proved" in cli("rules", "mine.py", "-k", "doubling")
    finally:
        declared_rules()[-1].withdraw()
