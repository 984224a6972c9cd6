"""A plan as text: each distinct region once, then what did not fuse and why, then the totals."""

from __future__ import annotations

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence

from coda_algebra.report.entries import Entries, Entry
from coda_algebra.report.figures import census, comparison, heading
from coda_algebra.report.listing import Listing, Omission

_WIDTH = 120
_SCREENFUL = 97  # lines, so that a plan with its verdict stays under 100
_STEP_INDENT = 7
_ON_A_GPU = {
    "unfused_on_gpu": "run at least partly unfused",
    "divided_on_gpu": "take several launches",
}


def full(listing: Listing) -> str:
    everything = {(x.number, name) for x in listing.regions for name in Entries._fields}
    return _text(listing, everything, brief=False)


def fitted(listing: Listing, more: str) -> str:
    """The most that fits a screen. If something is left out, it says that `more` shows it."""
    text = full(listing)
    launches = {x.number: x.runs * sum(map(len, x.entries)) for x in listing.regions}
    main = max(launches, key=launches.__getitem__, default=0)
    for shown in ({(main, "forward"), (main, "backward")}, {(main, "forward")}):
        if len(text.splitlines()) > _SCREENFUL:
            text = f"{_text(listing, shown, brief=True)}\n{more} shows every step and its formulas"
    return text


def _text(listing: Listing, shown: Container[tuple[int, str]], brief: bool) -> str:
    """`shown` holds the passes whose steps are listed, each as a region's number and a name."""
    lines, unfused = [], []
    for number, schedule, runs, passes in listing.regions:
        lines.append(heading(number, schedule, runs))
        writer = _Steps(brief)
        for name, steps in passes._asdict().items():
            is_shown = (number, name) in shown
            if steps and is_shown:
                lines += [f"  {name}", *writer.lines(steps)]
            elif steps:
                lines.append(f"  {name}: {census(steps)}; {comparison(steps)}")
            unfused += [
                Omission(f"region {number} {name} {i}", entry["origin"], entry["reason"])
                for i, entry in enumerate(steps, 1)
                if "reason" in entry and (is_shown or entry["kind"] == "torch")
            ]
        lines += writer.legend()
    lines += _by_reason("not fused into a GEMM", unfused, brief)
    lines += _by_reason("left to PyTorch", listing.outside, brief)
    lines += _totals(listing)
    return "\n".join(line.replace("\n", " ") for line in lines) or "nothing to run"


class _Steps:
    """Lists a region's steps. If `brief`, rules go by number, and a legend names them."""

    def __init__(self, brief: bool) -> None:
        self.brief = brief
        self.rules: dict[str, int] = {}
        self.seen: set[str] = set()

    def lines(self, steps: Sequence[Entry]) -> Iterator[str]:
        for number, entry in enumerate(steps, 1):
            head = f"  {number:3}. {entry['kind']:5} {comparison([entry])}"
            if "loop_rows" in entry:
                head += f", {entry['loop_rows']} rows at a time"
            yield from self._step(head, entry)
            self.seen.update(entry["formulas"])

    def legend(self) -> list[str]:
        return _packed((f"[{number}] {rule}" for rule, number in self.rules.items()), 2, ", ")

    def _step(self, head: str, entry: Entry) -> Iterator[str]:
        formulas = list(self._news(entry))
        has_epilogue = entry["kind"] in ("gemm", "rows") and entry["ops"] != ["matmul"]
        if has_epilogue:
            head += f"; {', '.join(entry['primitives'])}"
        if self.brief and entry["rules"]:
            numbers = [self.rules.setdefault(x, len(self.rules) + 1) for x in entry["rules"]]
            head += f"; by {sorted(numbers)}"
        one_line = f"{head}: {';  '.join(formulas)}"
        if not has_epilogue and len(one_line) <= _WIDTH:
            yield one_line
        else:
            yield from [head, *_packed(formulas, _STEP_INDENT, ";  ")]
        if not self.brief and entry["rules"]:
            yield from _wrapped(f"by {', '.join(entry['rules'])}", _STEP_INDENT)

    def _news(self, entry: Entry) -> Iterator[str]:
        """A step's formulas, less those of values that it only computes again."""
        for line in entry["formulas"]:
            name, _, formula = line.partition(" = ")
            if entry["kind"] == "merge" and formula == f"{name}_parts":
                yield name
            elif line not in self.seen or name in entry["outputs"]:
                yield line


def _by_reason(title: str, omissions: Sequence[Omission], brief: bool) -> Iterator[str]:
    """Each reason once, after all that it applies to."""
    groups = defaultdict(list)
    for omission in omissions:
        # Without ATen's name for it, one op's missing translation reads like another's.
        reason = re.sub(r"^aten\.\S+ has", "it has", omission.reason) if brief else omission.reason
        groups[reason].append(omission)
    if groups:
        yield title
    for reason, group in groups.items():
        if brief:
            yield from _wrapped(f"{', '.join(_places(group))}: {reason}", 2)
            continue
        for what, origin, _ in group:
            yield from _wrapped(f"{what} at {origin}" if origin else what, 2)
        yield from _wrapped(reason, 6)


def _places(omissions: Sequence[Omission]) -> Iterator[str]:
    """Each with its line but not its code, and with its file only where that changes."""
    previous = None
    for what, origin, _ in omissions:
        place = origin.partition(": ")[0]
        file, _, line = place.rpartition(":")
        if not place:
            yield what
        else:
            yield f"{what} at line {line}" if file == previous else f"{what} at {place}"
            previous = file


def _totals(listing: Listing) -> Iterator[str]:
    steps = listing.forward + listing.backward
    for key, fate in _ON_A_GPU.items():
        for reason, count in Counter(entry[key] for entry in steps if key in entry).items():
            yield f"on a GPU, {count} of these steps {fate}: {reason}"
    for name, steps in (("forward", listing.forward), ("backward", listing.backward)):
        if steps:
            yield f"{name} in all: {census(steps)}; {comparison(steps)}"


def _packed(items: Iterable[str], indent: int, separator: str) -> list[str]:
    """Short items share a line."""
    lines: list[str] = []
    for item in items:
        if lines and indent + len(lines[-1] + separator + item) <= _WIDTH:
            lines[-1] += separator + item
        else:
            lines.append(item)
    return [piece for line in lines for piece in _wrapped(line, indent)]


def _wrapped(text: str, indent: int) -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + 2),
        break_long_words=False,
        break_on_hyphens=False,
    )
