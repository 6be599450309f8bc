"""Benchmark results as a table and a chart.

To put the results of several systems in one table: python bench/report.py one.json two.json
"""

import json
import sys
from pathlib import Path

NOTE_FORMATS = {
    "variant": "{}",
    "initial_loss": "initial loss {:.3f}",
    "loss": "loss {:.3f}",
    "share": "{:.0%} of the limit",
    "peak_mb": "{:,.0f} MB",
    "warm_up_s": "warmup {:.1f} s",
    "tokens_per_example": "{:.0f} tokens per example",
    "perplexity_change": "perplexity {:+.1%}",
    "stopped": "{:.0f}% stop",
    "accuracy": "accuracy {:.1%}",
}


def format_number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def get_speedup(row, baseline):
    ratio = row["value"] / baseline["value"]
    return 1 / ratio if row["unit"] == "s" else ratio


def format_cell(row, first_row, pocketlm_row):
    text = format_number(row["value"]) + (f" ±{row['spread']:.0%}" if row["spread"] else "")
    if row is not first_row:
        text += f" ({get_speedup(row, first_row):.1f}× the first column)"
    if pocketlm_row and pocketlm_row is not row:
        text += f", pocketlm {get_speedup(pocketlm_row, row):.2f}×"
    return text


def format_table(rows_by_system):
    """Return a line per case and implementation, with a column per system and device."""
    cells = {}
    for system, rows in rows_by_system.items():
        for row in rows:
            line = cells.setdefault((row["task"], row["case"], row["who"]), {})
            line[f"{system} {row['device']}".strip()] = row
    columns = list(dict.fromkeys(column for line in cells.values() for column in line))
    lines = [["Task", "Case", "Unit", *columns, "Notes (first value)"]]
    for task, case, implementation in sorted(cells, key=lambda key: key[:2]):
        rows = cells[task, case, implementation]
        pocketlm_rows, first_row = cells.get((task, case, "pocketlm"), {}), [*rows.values()][0]
        texts = [
            format_cell(rows[column], first_row, pocketlm_rows.get(column))
            if column in rows
            else ""
            for column in columns
        ]
        notes = [
            template.format(first_row[key])
            for key, template in NOTE_FORMATS.items()
            if first_row.get(key)
        ]
        label = case if implementation == "pocketlm" else f"{case}: {implementation}"
        lines.append([task, label, first_row["unit"], *texts, ", ".join(notes)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def save_chart(rows, path):
    """Draw a panel per task, unit and device. The axes are linear and start at zero."""
    from matplotlib.figure import Figure

    groups = {}
    for row in rows:
        groups.setdefault((row["task"], row["unit"], row["device"]), []).append(row)
    bar_counts = [len(group) for group in groups.values()]
    height = 0.25 * sum(bar_counts) + 0.5 * len(groups) + 0.2  # inches, for bars and titles
    figure = Figure(figsize=(11, height), layout="constrained")
    panels = figure.subplots(len(groups), squeeze=False, height_ratios=bar_counts)[:, 0]
    for axes, ((task, unit, device), group) in zip(panels, groups.items(), strict=True):
        group.sort(key=lambda row: (row["case"], row["who"] != "pocketlm"))
        labels = [f"{row['case']}: {row['who']}" for row in group]
        colors = ["C0" if row["who"] == "pocketlm" else "gray" for row in group]
        values = [row["value"] for row in group]
        bars = axes.barh(labels, values, color=colors)
        axes.bar_label(bars, [format_number(value) for value in values], padding=3)
        direction = "lower" if unit == "s" else "higher"
        axes.set_title(f"{task} on {device} ({unit}, {direction} is better)", loc="left")
        axes.set(xlim=(0, 1.15 * max(values)), ylim=(len(group) - 0.5, -0.5), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    paths = map(Path, sys.argv[1:])
    print(format_table({path.stem: json.loads(path.read_bytes())["results"] for path in paths}))
