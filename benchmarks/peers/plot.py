"""Draws each contender's speed against the baseline. It is here because matplotlib is."""

from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure


def run(results: list[dict[str, Any]], path: str) -> None:
    mpl.rcParams.update(
        {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    )
    names, baseline = list(results[0]["contenders"]), results[0]["baseline"]
    figure = Figure((2 + 2.6 * len(results), 1 + 0.3 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for panel, result in zip(panels, results, strict=True):
        seconds = {name: run["seconds"] for name, run in result["contenders"].items()}
        speeds = [seconds[baseline] / seconds[name] for name in names]
        bars = panel.barh(names, speeds, color=[_colour(name) for name in names])
        panel.bar_label(bars, fmt="%.1fx", padding=2, fontsize=8)
        panel.axvline(seconds[baseline] / result["limit_seconds"], color="#444", linestyle=":")
        panel.set_title(result["workload"])
        panel.margins(x=0.15)
    panels[0].invert_yaxis()
    caption = f"Speed against {baseline}. The dotted line is the processor's limit in float32."
    figure.supxlabel(caption, fontsize=9)
    figure.savefig(path, metadata={"Date": None})


def _colour(name: str) -> str:
    if name.startswith("logitree at"):
        return "#a5c4f5"
    return "#1f6feb" if name.startswith("logitree") else "#9aa4af"
