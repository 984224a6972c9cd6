"""A plan as one self-contained page: each block before and after, coloured by kernel."""

from __future__ import annotations

import html
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jinja2

from coda_algebra.lower.module import kernel_sources
from coda_algebra.planner import Schedule, Unfused, unrolled
from coda_algebra.planner.verification import verify_schedules
from coda_algebra.proofs import Verdict
from coda_algebra.report import text as report
from coda_algebra.report.picture.layout import laid_out
from coda_algebra.report.picture.ops import backward_ops, forward_ops
from coda_algebra.rules import RULES

_GOLDEN_ANGLE = 137.5  # neighbouring steps get hues that are far apart


def page(parts: Sequence[Schedule | Unfused], verdict: Verdict, title: str) -> str:
    """The template escapes every value, so users' names stay text."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"comparison": report.comparison, "census": report.census}
    counts = Counter(part for part in parts if isinstance(part, Schedule))
    regions = [_region(i, x, times) for i, (x, times) in enumerate(counts.items(), 1)]
    outside = Counter((x.name, x.origin, x.reason) for x in parts if isinstance(x, Unfused))
    template = templates.get_template("page.html")
    return template.render(title=title, verdict=verdict, regions=regions, outside=outside)


def framed(text: str) -> str:
    """A page for a notebook's cell. The frame keeps its styles and its script to itself."""
    style = "width:100%;height:800px;border:0;resize:vertical"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(text)}"></iframe>'


def _region(number: int, schedule: Schedule, times: int) -> dict[str, Any]:
    rules = {rule.name: rule for rule in (*RULES, *schedule.options.declared)}
    sources, entries = kernel_sources(schedule), report.entries(schedule)
    passes = []
    for name, work, ops in [
        ("forward", schedule.forward, forward_ops),
        ("backward", schedule.backward, backward_ops),
    ]:
        if work is None:
            continue
        steps = zip(unrolled(work.steps), getattr(entries, name), strict=True)
        kernels = [
            entry
            | {
                "id": f"{name}-{number}-{i + 1}",
                "hue": round(210 + i * _GOLDEN_ANGLE) % 360,
                "rules": [rules[x] for x in step.rules if x in rules],
                "source": sources.get(step),
            }
            for i, (step, entry) in enumerate(steps)
        ]
        passes.append({"name": name, "drawing": laid_out(ops(schedule)), "kernels": kernels})
    heading = report.heading(number, schedule, times)
    return {"heading": heading, "passes": passes, "verdict": verify_schedules([schedule])}
