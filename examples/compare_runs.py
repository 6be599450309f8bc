"""Compare training runs: a table of their results and differing settings, and a plot.

python -m examples.compare_runs runs/tiny runs/tiny-2
"""

import argparse
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import pocketlm

IGNORED_SETTINGS = {"out", "resume"}  # they identify a run, and do not affect its result


@dataclass(frozen=True)
class Run:
    name: str
    settings: dict[str, Any]
    seconds: float
    training_rows: list[dict[str, Any]]  # one per step
    validation_rows: list[dict[str, Any]]  # one per evaluation


def read_run(directory: Path) -> Run:
    try:
        summary = json.loads((directory / "settings.json").read_text(encoding="utf-8"))
        # A run in progress may have written only part of its last line.
        *lines, _ = (directory / "metrics.jsonl").read_text(encoding="utf-8").split("\n")
        rows = [json.loads(line) for line in lines]
        return Run(
            name=str(directory),
            settings=summary["settings"],
            seconds=summary["seconds"],
            training_rows=[row for row in rows if "train_loss" in row],
            validation_rows=[row for row in rows if "val_loss" in row],
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise pocketlm.UserError(
            f"cannot read the run {directory} ({type(error).__name__}: {error}); "
            "give a directory with a run's settings.json and metrics.jsonl"
        ) from None


def find_differing_settings(runs: list[Run]) -> list[str]:
    names = {name for run in runs for name in run.settings} - IGNORED_SETTINGS
    return [
        name
        for name in sorted(names)
        if any(run.settings.get(name) != runs[0].settings.get(name) for run in runs)
    ]


def format_value(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value)) or "-"
    if isinstance(value, float):
        return f"{value:g}"
    return "-" if value is None else str(value)


def format_results(run: Run) -> list[str]:
    """Return the step, loss and bits per byte of the best evaluation, and the run's duration."""
    rows = [row for row in run.validation_rows if row["step"] > 0]  # step 0 is never saved
    best = min(rows, key=lambda row: row["val_loss"], default={})
    scores = [f"{best[key]:.4f}" if key in best else "-" for key in ("val_loss", "bits_per_byte")]
    return [format_value(best.get("step")), *scores, f"{run.seconds:.1f}"]


def format_table(runs: list[Run]) -> str:
    names = find_differing_settings(runs)
    rows = [["run", *names, "best step", "best loss", "bits/byte", "seconds"]]
    for run in runs:
        settings = [format_value(run.settings.get(name)) for name in names]
        rows.append([run.name, *settings, *format_results(run)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def plot_curves(runs: list[Run]) -> Figure:
    # The loss is per token, so across tokenizers only bits per byte are comparable. DPO has none.
    has_bits_per_byte = all("bits_per_byte" in row for run in runs for row in run.validation_rows)
    validation_key = "bits_per_byte" if has_bits_per_byte else "val_loss"
    figure = Figure(figsize=(11, 4), layout="constrained")
    training_axes, validation_axes = figure.subplots(1, 2, sharex=True)
    for run in runs:
        training_axes.plot(*get_curve(run.training_rows, "train_loss"), alpha=0.7)
        validation_axes.plot(*get_curve(run.validation_rows, validation_key), "o-", label=run.name)
    training_axes.set(title="training", xlabel="step", ylabel="loss")
    validation_axes.set(title="validation", xlabel="step", ylabel=validation_key.replace("_", " "))
    validation_axes.legend()
    return figure


def get_curve(rows: list[dict[str, Any]], key: str) -> tuple[list[int], list[float]]:
    return [row["step"] for row in rows], [row[key] for row in rows]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Compare training runs in a table and a plot.")
    parser.add_argument("runs", nargs="+", type=Path, help="run directories")
    parser.add_argument("--out", default="comparison.png", help="the plot's image file")
    arguments = parser.parse_args(argv)
    try:
        runs = [read_run(directory) for directory in arguments.runs]
    except pocketlm.UserError as error:
        sys.exit(f"error: {error}")
    print(format_table(runs))
    path = arguments.out if Path(arguments.out).suffix else f"{arguments.out}.png"
    try:
        plot_curves(runs).savefig(path)
    except (OSError, ValueError) as error:  # ValueError: an unsupported image format
        sys.exit(f"error: cannot write {path} ({error}); choose another --out")
    print(f"Wrote {path}", file=sys.stderr)


if __name__ == "__main__":
    main()
