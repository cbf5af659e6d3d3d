"""Charts for model cards and reports."""

import logging
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, findSystemFonts, fontManager, get_font
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ..support.text import first_few, printable
from .metrics import Scorecard

MOST_CLASSES = 30
logger = logging.getLogger("vitkit")


def _figure(width: float, height: float, columns: int = 1) -> tuple[Figure, Any]:
    figure = Figure((width, height), dpi=110, layout="constrained")
    return figure, figure.subplots(1, columns)


def _short(name: str) -> str:
    name = printable(name)
    return (name if len(name) <= 22 else name[:21] + "…").replace("$", r"\$")


def _fonts_for(names: list[str]) -> tuple[list[str], set[str]]:
    """Families that between them draw these names, and the characters that no installed font has."""
    families, missing = [], set("".join(names))
    for file in chain([findfont(FontProperties())], _installed_fonts()):
        try:
            font = get_font(file)
            drawn = {character for character in missing if font.get_char_index(ord(character))}
            if drawn and font.scalable:
                fontManager.addfont(file)  # Its own list is not renewed when a font is installed.
                families.append(font.family_name)
                missing -= drawn
        except (RuntimeError, OSError):  # A damaged font, or one of pictures
            continue
        if not missing:
            break
    return families, missing


def _installed_fonts() -> Iterator[str]:
    """Upright sans-serif ones first."""
    yield from sorted(findSystemFonts(), key=lambda file: ("Sans" not in file, "Regular" not in file, file))


def learning_curves(history: list[dict[str, float]]) -> Figure:
    figure, (losses, scores) = _figure(9, 3.4, columns=2)
    curves = (losses, "loss", "training"), (losses, "eval_loss", "validation")
    for axes, key, label in *curves, (scores, "eval_accuracy", "accuracy"), (scores, "eval_f1", "macro F1"):
        points = [(entry["epoch"], entry[key]) for entry in history if key in entry]
        axes.plot(*zip(*points, strict=True), marker=".", label=label)
    for axes, title in (losses, "Loss"), (scores, "Validation"):
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    scores.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def confusions(scorecard: Scorecard) -> Counter[tuple[int, int]]:
    """Counts of (true, predicted). With several labels, a missed one is paired with each one wrongly added."""
    counts, nothing = Counter[tuple[int, int]](), {len(scorecard.classes)}
    for true, said in zip(*(map(set, scorecard.class_ids(name)) for name in ("truth", "predicted")), strict=True):
        counts.update((i, i) for i in true & said)
        if true != said:
            counts.update((i, j) for i in true - said or nothing for j in said - true or nothing)
    return counts


def confusion(scorecard: Scorecard) -> Figure:
    """The whole matrix, or, past MOST_CLASSES, that of the classes most often confused, with pairs side by side."""
    counts, names = confusions(scorecard), [*scorecard.classes, "(no label)"]
    shown, title = sorted({i for pair in counts for i in pair}), "Confusion matrix"
    if len(shown) > MOST_CLASSES:
        worst = sorted(counts, key=lambda pair: (pair[0] == pair[1], -counts[pair]))
        title = f"Confusion matrix: the {MOST_CLASSES} most confused of {len(scorecard.classes)} classes"
        shown = list(dict.fromkeys(i for pair in worst for i in pair))[:MOST_CLASSES]
    totals = Counter[int]()
    for (true, _), count in counts.items():
        totals[true] += count
    matrix = np.array([[counts[i, j] for j in shown] for i in shown])
    shares = matrix / np.array([[max(totals[i], 1)] for i in shown])

    side = 3.5 + 0.24 * len(shown)
    figure, axes = _figure(side, side)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for i, j in np.argwhere(matrix):
        colour = "white" if shares[i, j] > 0.55 else "black"
        axes.text(j, i, matrix[i, j], ha="center", va="center", color=colour, size=8 if matrix.max() < 1000 else 6)
    labels = [_short(names[i]) for i in shown]
    families, missing = _fonts_for(labels)
    if missing:  # They would be drawn as boxes.
        logger.warning(
            f"no font here has {first_few(sorted(missing))}, so the chart numbers those classes from 0; "
            "install one, such as Noto Sans"
        )
        labels = [label if missing.isdisjoint(label) else f"class {i}" for i, label in zip(shown, labels, strict=True)]
        families = _fonts_for(labels)[0]
    turned = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if max(map(len, labels)) > 3 else {}
    axes.set_xticks(range(len(shown)), labels, size=9, family=families, **turned)
    axes.set_yticks(range(len(shown)), labels, size=9, family=families)
    axes.set(title=title, xlabel="predicted", ylabel="true")
    return figure


def calibration(scorecard: Scorecard) -> Figure:
    confidence, accuracy, counts = zip(*scorecard.calibration(), strict=True)
    figure, axes = _figure(5, 4.4)
    axes.plot((0, 1), (0, 1), "--", color="grey", label="perfect calibration")
    axes.plot(confidence, accuracy, marker="o", label="this model (images in each band)")
    for x, y, count in zip(confidence, accuracy, counts, strict=True):
        axes.annotate(count, (x, y), xytext=(0, 7), textcoords="offset points", ha="center", size=8)
    axes.set(xlabel="confidence", ylabel="accuracy", xlim=(0, 1.04), ylim=(-0.03, 1.08))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=2, frameon=False, fontsize=8)
    return figure
