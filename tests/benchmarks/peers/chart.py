"""The bar chart on the performance page."""

from matplotlib import rc_context
from matplotlib.figure import Figure


def draw(measured, highlighted, path):
    heights = [len(times) for times in measured.values()]
    figure = Figure(figsize=(7, 8), layout="constrained")
    panels = figure.subplots(len(measured), sharex=True, height_ratios=heights)
    for panel, (work, times) in zip(panels, measured.items(), strict=True):
        colours = ["#2a7f62" if name == highlighted else "#b5b5b5" for name in times]
        bars = panel.barh(list(times), list(times.values()), color=colours)
        panel.bar_label(bars, fmt="%.0f", padding=3)
        panel.set_title(work.capitalize(), loc="left", fontweight="bold")
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("microseconds a call (shorter is better)")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
