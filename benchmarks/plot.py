"""Draws the README's plot from what `against_peers.py --json` has saved.

python benchmarks/plot.py FIGURES.json docs/speed.svg
"""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

ROWS = [
    "Step: echo hi",
    "Step: ls /usr",
    "Reset after 1 s",
    "Reset and one command, back to back",
    "Episode, all cores busy",
]
WAYS = ["tmax-gym", "nitrobox", "Docker exec", "Harbor"]


def main(figures, target):
    table = json.loads(Path(figures).read_text())
    figure = Figure(figsize=(7.5, 6), layout="constrained")
    for axes, row in zip(figure.subplots(len(ROWS), sharex=True), ROWS, strict=True):
        times = [table[row][way] for way in WAYS]
        bars = axes.barh(WAYS, times, log=True, color=["#1f6feb", *["#afb8c1"] * 3])
        labels = [f"{ms:.3g} ms" if ms < 1000 else f"{ms:,.0f} ms" for ms in times]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
        axes.set_title(row, loc="left", fontsize=9, fontweight="bold", pad=2)
        axes.set_xlim(0.1, 5000)
        axes.invert_yaxis()
        axes.tick_params(which="both", labelsize=8, length=0)
        axes.spines[:].set_visible(False)
    axes.set_xlabel("Milliseconds, on a logarithmic scale", fontsize=8)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
