"""Turns a run's JSON into a Markdown table and a chart.

python benchmarks/report.py RESULTS.json [CHART.svg]
"""

import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]


def quantity(seconds: float, unit: str) -> str:
    value = seconds if unit == "s" else 1 / seconds
    scales = {"G": 1e9, "M": 1e6, "k": 1e3, "": 1, "m": 1e-3, "µ": 1e-6, "n": 1e-9}
    prefix = next((p for p, scale in scales.items() if value >= 0.9995 * scale), "n")
    return f"{value / scales[prefix]:.3g} {prefix}{unit}"


def margin(row: Json) -> float:
    """How many times better than its target a row is."""
    return float(
        row["target"] / row["ratio"] if row["unit"] == "s" else row["ratio"] / row["target"]
    )


def times(ratio: float) -> str:
    return f"{ratio:.0f}" if ratio >= 100 else f"{ratio:.3g}" if ratio >= 1 else f"{ratio:.2g}"


def figure(side: Json, row: Json) -> str:
    text = f"{side['name']}: {quantity(side[row['statistic']], row['unit'])}"
    if row["statistic"] == "median" and side["samples"] >= 100:
        text += f" (p99 {quantity(side['p99'], row['unit'])})"
    return text


def verdict(row: Json) -> str:
    if not row["target"]:
        return ""
    target = f"{'≤' if row['unit'] == 's' else '≥'} {row['target']:g}"
    return target if margin(row) >= 1 else f"{target}, **missed**"


def means(results: Json) -> Iterator[Json]:
    """A row for the JAX workloads together, on each transport."""
    workloads = defaultdict(list)
    for row in results["rows"]:
        if row["group"] == "workload":
            workloads[row["work"].rpartition(", ")[2]].append(row["ratio"])
    for transport, ratios in workloads.items():
        yield {
            "work": f"Geometric mean of the workloads, {transport}",
            "reference": {"name": "local JAX"},
            "unit": "s",
            "ratio": statistics.geometric_mean(ratios),
            "target": 1,
        }


def table(results: Json) -> Iterator[str]:
    yield "| Work | Yonder | Beside | Ratio | Spread | Target |"
    yield "|---|---|---|---|---|---|"
    for row in results["rows"]:
        cells = [row["work"], figure(row["subject"], row), figure(row["reference"], row)]
        cells += [times(row["ratio"]), " to ".join(map(times, row["spread"])), verdict(row)]
        yield f"| {' | '.join(cells)} |"

    for row in means(results):
        yield f"| {row['work']} | | | {times(row['ratio'])} | | {verdict(row)} |"
    for transport, seen in results["footprint"].items():
        yield (
            f"\n{transport}: moving 1 GiB up and down raises peak memory by "
            f"{seen['daemon_copies']:.2f} GiB in the daemon and {seen['client_copies']:.2f} GiB in "
            f"the client. The idle daemon then takes {seen['idle_cpu']:.2%} of a core."
        )


def draw(results: Json, path: Path) -> None:
    """One bar for each row with a target, from the target to what was measured."""
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    from matplotlib import pyplot

    rows = [row for row in (*results["rows"], *means(results)) if row["target"]]
    rows.sort(key=lambda row: row["work"], reverse=True)
    margins = [margin(row) for row in rows]
    chart, axes = pyplot.subplots(figsize=(9, 0.8 + 0.23 * len(rows)), layout="constrained")
    bars = axes.barh(
        [f"{row['work']}, against {row['reference']['name']}" for row in rows],
        [value - 1 for value in margins],
        left=1,
        color=["#2a7ab0" if value >= 1 else "#d1603d" for value in margins],
    )
    kinds = ["time" if row["unit"] == "s" else "rate" for row in rows]
    labels = [f"{times(row['ratio'])}× the {kind}" for row, kind in zip(rows, kinds, strict=True)]
    axes.bar_label(bars, labels, padding=3)
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(0.5, *margins) / 3, max(2, *margins) * 3)
    axes.set_ylim(-0.7, len(rows) - 0.3)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Margin over the target (right of the line meets it)")
    axes.spines[["top", "right"]].set_visible(False)
    chart.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    loaded = json.loads(Path(sys.argv[1]).read_text())
    print(*table(loaded), sep="\n")
    if len(sys.argv) > 2:
        draw(loaded, Path(sys.argv[2]))
