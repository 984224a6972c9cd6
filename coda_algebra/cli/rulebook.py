"""`rules`: each rewrite that the planner may apply, with its proof."""

from __future__ import annotations

import textwrap

from coda_algebra import ir
from coda_algebra.cli import console
from coda_algebra.cli.console import Result, verdict_data
from coda_algebra.cli.errors import InputError, suggestion
from coda_algebra.rules import RULES, declared_rules


def listed(only: str) -> Result:
    known = [*RULES, *declared_rules()]
    if not (chosen := [rule for rule in known if only in rule.name]):
        hint = suggestion(only, (rule.name for rule in known))
        raise InputError(f"no rule has {only!r} in its name{hint}")
    texts, data = [], []
    for rule in chosen:
        console.progress(f"proving {rule.name}")
        texts.append(f"{rule}\n{textwrap.indent(str(rule.verdict), '  ')}")
        sides = [[ir.formula(side) for side in statement] for statement in rule.statements]
        about = {"name": rule.name, "effect": rule.effect, "needs_range": rule.needs_range}
        data.append(about | {"identities": sides} | verdict_data(rule.verdict))
    summary = f"{sum(bool(rule.verdict) for rule in chosen)} of {len(chosen)} rules proved"
    status = console.worst(rule.verdict.status for rule in chosen)
    return Result("\n\n".join([*texts, summary]), {"rules": data}, status)
