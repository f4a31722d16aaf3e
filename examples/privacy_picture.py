"""Draws the privacy studies beside the two recipes, from the run folders that they have left.

python examples/privacy_picture.py [runs]
"""

import csv
import sys
import tomllib
from pathlib import Path

from matplotlib.figure import Figure

RUNS = Path(sys.argv[1] if sys.argv[1:] else "runs")


def results(pattern):
    """Each run's folder name, settings, accuracy in percent, and epsilon in words."""
    folders = sorted(path.parent for path in RUNS.glob(f"{pattern}/metrics.csv"))
    if not folders:
        sys.exit(f"There is no run in {RUNS / pattern}. Run that experiment in examples/ first.")
    for folder in folders:
        settings = tomllib.loads((folder / "config.toml").read_text("utf-8"))
        *_, last = csv.DictReader((folder / "metrics.csv").read_text("utf-8").splitlines())
        epsilon = float(last.get("epsilon", 0))
        words = f"ε = {epsilon:,.{0 if epsilon > 99 else 2}f}" if epsilon else "no guarantee"
        yield folder.name, settings, 100 * float(last["test_accuracy"]), words


figure = Figure(figsize=(11, 4.2), layout="constrained")
cifar, mnist = figure.subplots(1, 2)

real = []
for _, settings, accuracy, words in results("privacy-cifar10/*"):
    if settings["dp"] == "none":
        cifar.axhline(accuracy, color="grey", linestyle="--", label="no privacy")
        continue
    divisor = settings["fraction"] * settings["clients"]
    real.append((settings["dp_noise_multiplier"] * settings["dp_clip"] / divisor, accuracy))
    style = {"color": "C0", "rotation": 90, "ha": "center", "va": "top"}
    cifar.annotate(words, real[-1], (0, -8), textcoords="offset points", **style)
recipe = [(float(n.rpartition("-")[2]), a) for n, _, a, _ in results("recipes/clipped-weights-*")]
cifar.plot(*zip(*sorted(real), strict=True), "o-", label="central DP, clip 1")
cifar.plot(
    *zip(*sorted(recipe), strict=True), "x:", color="C3", label="clipped weights: no guarantee"
)
cifar.set(xscale="log", xlim=(7e-4, 0.11), ylim=(0, 80), title="CIFAR-10, 10 clients")
cifar.set(xlabel="deviation of the noise on the average", ylabel="accuracy, %")
cifar.legend(frameon=False, loc="upper right")

for pattern in "privacy-local/*", "recipes/scaled-noise", "privacy-thousand/*":
    for _, settings, accuracy, words in sorted(
        results(pattern), key=lambda r: r[1]["dp"] != "none"
    ):
        kind, colour = f"{settings['dp']} DP", "C0"
        if settings["dp"] == "none":
            kind, colour = (
                ("scaled noise", "C3") if "recipes" in pattern else ("no privacy", "grey")
            )
        bars = mnist.barh(f"{settings['clients']:,} clients, {kind}", accuracy, color=colour)
        mnist.bar_label(bars, [f"{accuracy:.1f}%, {words}"], padding=4)
mnist.set(xlim=(0, 160), xticks=range(0, 101, 20), xlabel="accuracy, %", title="MNIST")
mnist.invert_yaxis()

for axes in cifar, mnist:
    axes.spines[["top", "right"]].set_visible(False)
figure.savefig(RUNS / "privacy.png", dpi=100)
print(f"The picture is {RUNS / 'privacy.png'}")
