"""Turns results.json into tables and a chart: `python benchmarks/report.py OUT`."""

import json
import sys
from pathlib import Path

ORDER = ["eager", "torch.compile", "Liger", "QuACK", "hand schedule", "ours", "ours, tuned"]
COLOURS = ["#c7c7c7", "#9ecae1", "#a1d99b", "#bcbddc", "#fdae6b", "#c0172b"]


def cell(row, name):
    parts = [f"{row['ratio'][name]:.3f}"]
    parts += [f"{row['peak_gib'][name]:.2f} GiB"] if name in row["peak_gib"] else []
    return ", ".join(parts)


def markdown(head, rows):
    return "\n".join(f"| {' | '.join(line)} |" for line in [head, ["---"] * len(head), *rows])


def first_steps(suite):
    columns = [(x, "cold") for x in ("torch.compile", "ours")]
    columns += [(x, "warm") for x in ("Dynamo alone", "torch.compile", "ours")]
    rows = [
        [row["work"], *(f"{row[f'{caches}_s'][name]:.1f} s" for name, caches in columns)]
        for row in suite["rows"]
    ]
    return markdown(["First step", *(", ".join(column) for column in columns)], rows)


def table(suite):
    names = [name for name in ORDER if all(name in row["ratio"] for row in suite["rows"])]
    rows = [
        [row["work"], f"{row['floor_ms']:.2f} ms", *(cell(row, x) for x in names)]
        for row in suite["rows"]
    ]
    return markdown([suite["card"], "Floor", *names], rows)


def chart(results, path):
    from matplotlib.figure import Figure

    suites = [results[name] for name in ("layer", "head", "models") if name in results]
    rows = [row for suite in suites for row in suite["rows"]]
    figure = Figure(figsize=(9, 1.5 + 0.7 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for i, row in enumerate(rows):
        names = [name for name in ORDER[1:] if name in row["ratio"]]
        for j, name in enumerate(names):
            above, y = 100 * (row["ratio"][name] - 1), i + 0.2 * (j - (len(names) - 1) / 2)
            axes.barh(y, min(above, 80), 0.18, color=COLOURS[ORDER.index(name)])
            axes.text(max(0, min(above, 80)) + 0.6, y, f"{name} {above:+.1f}%", va="center", size=8)
    axes.set_yticks(range(len(rows)), [row["work"] for row in rows])
    axes.set(
        xlabel="Time above the bare cuBLAS GEMMs, % (bars end at 80)", ylim=(len(rows) - 0.4, -0.6)
    )
    axes.set_xlim(right=105)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_title("Forward + backward, bf16, " + " and ".join(sorted({s["card"] for s in suites})))
    figure.savefig(path, dpi=110)


def write(results, folder):
    tables = [f"## {name}\n\n{table(suite)}\n" for name, suite in results.items()]
    tables += [first_steps(results["models"]) + "\n"] if "models" in results else []
    (folder / "tables.md").write_text("\n".join(tables))
    chart(results, folder / "benchmarks.png")


if __name__ == "__main__":
    write(json.loads((Path(sys.argv[1]) / "results.json").read_text()), Path(sys.argv[1]))
