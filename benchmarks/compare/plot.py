"""Draws the main figures: `python -m benchmarks.compare.plot RESULTS PICTURE`.

Runs in the peers' environment, which is where matplotlib is installed.
"""

import sys
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .labels import GROUPS, LOOPBACK, METRICS, SAME_HOST, VETH, in_unit, rounded
from .results import Figures, Results

_ROWS = (VETH, LOOPBACK, SAME_HOST)
_COLUMNS = ("read-8B", "read-1MiB", "read-64MiB", "blocks-16KiB", "blocks-256B")
_FAMILY_COLOURS = {"meshrdma": "#1f6fd0", "floors": "#d3d7dc"}
_PEER_COLOUR = "#77808a"


def draw(figures: Figures, picture: Path) -> None:
    figure = Figure(figsize=(13, 2.7 * len(_ROWS)), layout="constrained")
    for title, band in zip(_ROWS, figure.subfigures(len(_ROWS)), strict=True):
        group = GROUPS[title]
        band.suptitle(title, x=0.005, ha="left", fontweight="bold")
        panels = band.subplots(1, len(_COLUMNS), sharey=True)
        for metric, panel in zip(_COLUMNS, panels, strict=True):
            _draw_panel(panel, list(group), metric, figures)
        panels[0].set_yticks(range(len(group)), list(group.values()))
        panels[0].set_ylim(len(group) - 0.5, -0.5)
    # Without a date or random ids, the same figures give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "meshrdma", "svg.fonttype": "none"}):
        figure.savefig(picture, metadata={"Date": None})


def _draw_panel(panel: Axes, contenders: list[str], metric: str, figures: Figures) -> None:
    for position, contender in enumerate(contenders):
        if (contender, metric) in figures:
            value = in_unit(metric, figures[contender, metric])
            colour = _FAMILY_COLOURS.get(contender.partition("-")[0], _PEER_COLOUR)
            bar = panel.barh(position, value, height=0.7, color=colour)
            panel.bar_label(bar, [rounded(value)], padding=3, fontsize=9)
    label, unit = METRICS[metric]
    better = "higher" if unit == "GB/s" else "lower"
    panel.set_title(f"{label}\n{unit}, {better} is better", loc="left", fontsize=10)
    panel.margins(x=0.25)  # room for the longest bar's label
    panel.set_xticks([])
    panel.tick_params(left=False)
    panel.spines[["top", "right", "bottom"]].set_visible(False)


if __name__ == "__main__":
    draw(Results.load(Path(sys.argv[1])).figures(), Path(sys.argv[2]))
