"""A plan as one self-contained page: each block before and after, coloured by kernel."""

from __future__ import annotations

import html
from typing import Any

import jinja2

from coda_algebra.lower.module import kernel_sources
from coda_algebra.planner import Pass, unrolled
from coda_algebra.planner.verification import verify_schedules
from coda_algebra.proofs import Verdict
from coda_algebra.report import figures
from coda_algebra.report.entries import Entry
from coda_algebra.report.listing import Listed, Listing
from coda_algebra.report.picture.layout import laid_out
from coda_algebra.report.picture.ops import Op, backward_ops, forward_ops
from coda_algebra.rules import RULES

_FIRST_HUE = 210
_GOLDEN_ANGLE = 137.5  # neighbouring steps get hues that are far apart


def page(listing: Listing, verdict: Verdict, title: str) -> str:
    """The template escapes every value, so users' names stay text."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"comparison": figures.comparison, "census": figures.census}
    regions = [_region(region) for region in listing.regions]
    template = templates.get_template("page.html")
    return template.render(title=title, verdict=verdict, regions=regions, outside=listing.outside)


def framed(page: str) -> str:
    """A page for a notebook's cell. The frame keeps its styles and its script to itself."""
    style = "width:100%;height:800px;border:0;resize:vertical"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'


def _region(region: Listed) -> dict[str, Any]:
    number, schedule, runs, entries = region
    rules = {rule.name: rule for rule in (*RULES, *schedule.options.declared)}
    sources = kernel_sources(schedule)

    def drawn(name: str, work: Pass, ops: list[Op], described: list[Entry]) -> dict[str, Any]:
        kernels = [
            {
                **entry,
                "id": f"{name}-{number}-{i + 1}",
                "hue": round(_FIRST_HUE + i * _GOLDEN_ANGLE) % 360,
                "rules": [rules[x] for x in step.rules if x in rules],
                "source": sources.get(step),
            }
            for i, (step, entry) in enumerate(zip(unrolled(work.steps), described, strict=True))
        ]
        return {"name": name, "drawing": laid_out(ops), "kernels": kernels}

    passes = [drawn("forward", schedule.forward, forward_ops(schedule), entries.forward)]
    if backward := schedule.backward:
        passes.append(drawn("backward", backward, backward_ops(schedule), entries.backward))
    heading = figures.heading(number, schedule, runs)
    return {"heading": heading, "passes": passes, "verdict": verify_schedules([schedule])}
