"""Charts for model cards and reports, and the photos under a heat map."""

import io
import logging
import textwrap
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, findSystemFonts, fontManager, get_font
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image

from ..support.text import first_few, printable
from .confusion import Confusion
from .curves import Curve
from .estimates import Estimates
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


def confusion(scorecard: Scorecard) -> Figure:
    """For a model's card. Past MOST_CLASSES, it has the classes that are most often confused."""
    confused, names = Confusion(scorecard), [*scorecard.classes, "(extra)"]
    shown, title = confused.to_show(MOST_CLASSES), "Confusion matrix"
    if len(shown) < len(confused.occurring):
        title = f"Confusion matrix: the {MOST_CLASSES} most confused of {len(scorecard.classes)} classes"
    totals = Counter[int]()
    for (true, _), count in confused.counts.items():
        totals[true] += count
    matrix = confused.matrix(shown)
    shares = matrix / np.array([[max(totals[i], 1)] for i in shown])

    side = 3.5 + 0.24 * len(shown)
    figure, axes = _figure(side, side)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for i, j in np.argwhere(matrix):
        colour = "white" if shares[i, j] > 0.55 else "black"
        axes.text(j, i, matrix[i, j], ha="center", va="center", color=colour, size=8 if matrix.max() < 1000 else 6)
    labels = [_short(names[i]) for i in shown]
    if missing := _fonts_for(labels)[1]:  # They would be drawn as boxes.
        logger.warning(
            f"no font here has {first_few(sorted(missing))}, so the chart numbers those classes from 0; "
            "install one, such as Noto Sans"
        )
        labels = [label if missing.isdisjoint(label) else f"class {i}" for i, label in zip(shown, labels, strict=True)]
    families = _fonts_for([*labels, "(missed)"])[0]
    turned = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if max(map(len, labels)) > 3 else {}
    columns = ["(missed)" if i == len(scorecard.classes) else label for i, label in zip(shown, labels, strict=True)]
    axes.set_xticks(range(len(shown)), columns, size=9, family=families, **turned)
    axes.set_yticks(range(len(shown)), labels, size=9, family=families)
    axes.set(title=title, xlabel="predicted", ylabel="true")
    return figure


def found_against_false_alarms(curve: Curve) -> Figure:
    figure, axes = _figure(4.6, 4.2)
    axes.plot(*curve.points())
    axes.plot(curve.false_alarms, curve.found, "o", color="tab:red", markersize=9, clip_on=False)
    axes.set(xlabel="false alarms", ylabel="found", xlim=(-0.02, 1), ylim=(0, 1.02))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    return figure


def predicted_against_true(estimates: Estimates) -> Figure:
    figure, axes = _figure(5.4, 5)
    truth = estimates.truth
    colours = np.where(estimates.are_covered, "tab:blue", "tab:red") if estimates.quantity else "tab:blue"
    axes.scatter(truth, estimates.predicted, s=18, c=colours, alpha=0.45, linewidths=0)
    axes.axline((truth[0], truth[0]), slope=1, color="grey", linewidth=1)
    axes.set(xlabel="true", ylabel="predicted", aspect="equal")
    axes.grid(alpha=0.3)
    return figure


def as_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def photo_row(photos: list[Image.Image], labels: list[str], title: str, width: int) -> Image.Image:
    """A picture of that width, with the photos side by side over their numbers and labels."""
    captions = [f"{number}. {printable(label)}" for number, label in enumerate(labels, 1)]
    families, missing = _fonts_for([title, *captions])
    if missing:
        logger.warning(f"no font here has {first_few(sorted(missing))}; install one, such as Noto Sans")
        captions = [each if missing.isdisjoint(each) else f"{number}." for number, each in enumerate(captions, 1)]
    figure = Figure((6.4, 2.2), dpi=width / 6.4, layout="constrained")
    figure.suptitle(title, size=10, family=families)
    for axes, photo, caption in zip(figure.subplots(1, len(photos), squeeze=False)[0], photos, captions, strict=True):
        axes.imshow(photo)
        axes.set(xticks=[], yticks=[], anchor="N")
        axes.set_xlabel(textwrap.fill(caption, 20, max_lines=3), size=9, family=families, parse_math=False)
    return Image.open(io.BytesIO(as_png(figure))).convert("RGB")
