"""Plots the tables of test scores against training FLOP in docs/results.md.

python scripts/scaling.py docs/results.md docs/scaling.png
"""

import argparse
import re
from pathlib import Path

from matplotlib.figure import Figure

from pixelcnn import files
from pixelcnn.lab import published

_ROW = r"\| (`[^|]+) \| ([\d.]+e\d+) \| \**([\d.]+)"  # network, FLOP, score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("page", type=Path)
    parser.add_argument("output")
    options = parser.parse_args()
    rows = re.findall(_ROW, options.page.read_text())

    figure = Figure(figsize=(6.4, 4.8), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip(sorted({row[0] for row in rows}), "s^Do", strict=True):
        points = sorted((float(flop), float(score)) for network, flop, score in rows if network == name)
        axes.plot(*zip(*points, strict=True), f"{marker}-", label=name.replace("`", ""))
    for name, score, _ in published.MODELS:
        axes.axhline(score, color="grey", linestyle="--", linewidth=0.8)
        axes.text(0.01, score, f"{name}, published: {score}", transform=axes.get_yaxis_transform(), va="bottom")
    axes.set(xscale="log", xlabel="training FLOP", ylabel="test bits/dim")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(0.1)
    axes.grid(alpha=0.2)
    axes.legend(frameon=False)
    with files.replacing(options.output) as file:
        figure.savefig(file, format="png", dpi=120)


if __name__ == "__main__":
    main()
