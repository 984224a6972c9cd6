"""`plan` and `lower`."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from coda_algebra.cli import console, files, targets
from coda_algebra.cli.console import Result, verdict_data
from coda_algebra.cli.errors import InputError
from coda_algebra.cli.settings import Settings
from coda_algebra.lower.export import standalone
from coda_algebra.report import Plan


def _planned(settings: Settings) -> Plan:
    plan = targets.plan(targets.load(settings, settings.device or "meta"))
    console.progress("proving the plan")
    return plan


def shown(settings: Settings, page: Path | None, full: bool) -> Result:
    plan = _planned(settings)
    verdict = plan.verify()
    if page:
        console.progress("drawing")
        files.write(page, plan.html(settings.target))
    lines = [plan.describe() if full else plan.summary("--full")]
    if full or not verdict:
        lines.append(str(verdict))
    else:
        lines.append(verdict.headline)
        if verdict.conditions:
            lines.append(f"provided that {'; '.join(verdict.conditions)}")
    data = {**plan.to_dict(), "proof": verdict_data(verdict)}
    return Result("\n".join(lines), data, verdict.status)


def lowered(settings: Settings, output: Path | None) -> Result:
    plan = _planned(settings)
    if not plan.schedules:
        raise InputError(f"nothing in {settings.target} fuses; `coda-algebra plan` says why")
    if not (verdict := plan.verify()):
        text = f"nothing was written, as the plan is not proved\n{verdict}"
        return Result(text, {"proof": verdict_data(verdict)}, verdict.status)
    console.progress("lowering")
    source = standalone(plan.schedules)
    data = {"regions": len(plan.schedules), "proof": verdict_data(verdict)}
    if output is None:
        return Result(source.rstrip("\n"), data | {"source": source})
    files.write(output, source)
    text = f"wrote {output}, with an autograd function for each region ({len(plan.schedules)})"
    if output.suffix == ".py" and _is_installed(output.stem):
        text += f"\nscripts beside it will import it in place of the package {output.stem!r}"
    return Result(text, data | {"path": str(output)})


def _is_installed(package: str) -> bool:
    """Such as `kernels`, which transformers imports if it is there."""
    found = importlib.util.find_spec(package) if package.isidentifier() else None
    return found is not None and found.submodule_search_locations is not None
