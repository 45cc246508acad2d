"""Draw the charts of the docs:  python benchmarks/plot.py steps|curves results.json chart.png"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

kind, source, target = sys.argv[1:]
results = json.loads(Path(source).read_text())
if kind == "steps":
    figure, panels = plt.subplots(
        1, len(results), figsize=(2 + 2.2 * len(results), 3.6), sharey=True, squeeze=False
    )
    for panel, (workload, times) in zip(panels[0], results.items(), strict=True):
        colours = [
            "tab:blue" if name.startswith("Abreast") else "0.3" if name.startswith("no") else "0.7"
            for name in times
        ]
        panel.barh(list(times), list(times.values()), color=colours)
        panel.set(title=workload, xlabel="ms per step")
    panels[0, 0].invert_yaxis()
else:
    figure, panel = plt.subplots(figsize=(7, 4))
    for name, points in results.items():
        panel.plot(*list(zip(*points, strict=True))[1:], label=name if "DDP" in name else f"Abreast {name}")
    panel.axhline(results["DDP"][-1][2], color="0.5", linestyle=":", label="DDP's final loss")
    panel.set(xlabel="seconds of training", ylabel="validation loss")
    panel.legend()
figure.tight_layout()
figure.savefig(target, dpi=100)
