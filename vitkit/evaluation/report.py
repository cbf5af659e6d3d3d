"""One self-contained HTML page about a scored model."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from tqdm.auto import tqdm

from ..data.sources import describe, is_several
from ..data.splits import Split
from ..modeling import ViTForImageClassification
from ..pages.rendering import data_url, render, thumbnail
from ..results.scores import Interval
from ..results.serialising import to_dict
from ..support.answers import figure
from ..support.machine import map_ahead
from . import charts
from .comparison import Comparison
from .confusion import Confusion
from .estimates import Estimates
from .explanation import explained
from .metrics import class_ids, f1_interval, grouped_interval
from .scoring import MOST_MISTAKES, Scored
from .similar import Similar

_MATRIX_CLASSES = 40
# Of all the scored photos on a page, and of all the training photos. A pixel of pure noise takes about a byte.
_PIXELS, _TRAINING_PIXELS = 50e6, 25e6
_LONGEST_SIDE = 512
_DEEPEST_NAME = 3
_LARGEST_ERRORS = 60
_MAPPED_MISTAKES, _MAPPED_FINDS = 100, 12  # Each map takes another pass through the model.


def write_report(
    path: Path,
    model: str,
    data: str,
    scored: Scored,
    similar: Similar | None,
    comparison: Comparison | None,
    patch_model: ViTForImageClassification | None,
) -> None:
    """`patch_model` draws the maps of a model that scores each patch."""
    photos = _photos(scored, comparison)
    finds = _add_maps(photos, scored, patch_model) if patch_model and scored.split.digests is not None else []
    if similar:
        for mistake, neighbours in zip(scored.mistakes, similar.nearest, strict=True):
            photos[mistake.place]["similar"] = [each.place for each in neighbours]
    content = {
        "classes": scored.scorecard.classes,
        "multiLabel": scored.scorecard.task.is_multi_label,
        "isCompared": comparison is not None,
        "perClass": _per_class(scored),
        "matrix": _matrix(scored),
        "photos": list(photos.values()),
        "finds": finds,
        "training": _training_photos(similar) if similar else {},
    }
    page = render(
        "evaluation/report.html.jinja",
        content,
        model=model,
        data=data,
        scored=scored,
        headlines=_headlines(scored),
        curves=[(each, _url(charts.found_against_false_alarms(each))) for each in scored.scorecard.curves()],
        has_maps=patch_model is not None,
        against=comparison,
        old_model=comparison and last_name(comparison.model),
        are_learnt=similar and similar.are_learnt,
        searched=len(similar.photos) if similar else 0,
        skipped=_skipped(scored.sample.skipped),
    )
    path.write_text(page, "utf-8")


def write_values_report(path: Path, title: str, about: str, estimates: Estimates, skipped: Mapping[str, str]) -> None:
    images, quantity = estimates.images, estimates.quantity
    worst = np.argsort(-estimates.misses, kind="stable")[:_LARGEST_ERRORS].tolist()
    pictures, names = _thumbnails(images, worst, _PIXELS / 4), _short_names(map(images.describe, range(len(images))))
    content = [
        {
            "name": names[place],
            "picture": pictures.get(place),
            "truth": images.label_texts[place][0],
            "said": figure(estimates.predicted[place]),
            "interval": quantity and " to ".join(map(figure, quantity.intervals(estimates.predicted[place]))),
        }
        for place in worst
    ]
    page = render(
        "evaluation/values.html.jinja",
        content,
        title=title,
        about=about,
        name=next(iter(images.counts())),
        unit=quantity and quantity.unit,
        errors=estimates.errors,
        chart=_url(charts.predicted_against_true(estimates)),
        skipped=_skipped(skipped),
    )
    path.write_text(page, "utf-8")


def _url(chart: Figure) -> str:
    return data_url(charts.as_png(chart), "png")


def _skipped(faults: Mapping[str, str]) -> list[tuple[str, str]]:
    return list(zip(_short_names(faults), faults.values(), strict=True))


def _add_maps(
    photos: dict[int, dict[str, Any]], scored: Scored, model: ViTForImageClassification
) -> list[dict[str, Any]]:
    """To the first of the photos. Returns some defects that were found, from the clearest to the faintest."""
    card, split = scored.scorecard, scored.split
    order, right = np.argsort(-card.confidence, kind="stable").tolist(), card.right
    found = [place for place in order if right[place] and split.labels[place] != (model.config.normal_label,)]
    finds = found[:: math.ceil(len(found) / _MAPPED_FINDS) or 1]
    places = sorted({*list(photos)[:_MAPPED_MISTAKES], *finds})
    images = tqdm(split.select(places), "drawing maps", len(places), unit="img", leave=False, delay=2)
    maps = dict(zip(places, (thumbnail(explained(model, each).picture, _LONGEST_SIDE) for each in images), strict=True))
    for place in photos.keys() & maps.keys():
        photos[place]["map"] = maps[place]
    names = _short_names(map(split.describe, range(card.count)))
    return [{"name": names[place], "map": maps[place]} for place in finds]


def _headlines(scored: Scored) -> list[tuple[str, float, Interval]]:
    scores, scorecard, groups = scored.scores, scored.scorecard, scored.split.groups
    headlines = [("Accuracy", scores.accuracy, scores.accuracy_interval)]
    if (top5 := scores.top5_accuracy) is not None and len(scorecard.classes) > 5:
        headlines.append(("Top-5 accuracy", top5, grouped_interval(top5, scores.count, groups)))
    if any(each.count for each in scores.per_class.values()):  # With several labels an image, all may have none.
        headlines.append(("Macro F1", scores.f1, f1_interval(scores.f1, scorecard, groups)))
    return headlines


def _per_class(scored: Scored) -> list[dict[str, Any]]:
    """The worst first. Those with no images of their own come last."""
    ids = {name: i for i, name in reversed(list(enumerate(scored.scorecard.classes)))}
    rows = [to_dict(scores) | {"id": ids[name]} for name, scores in scored.scores.per_class.items()]
    return sorted(rows, key=lambda row: (not row["count"], row["f1"]))


def _matrix(scored: Scored) -> dict[str, Any]:
    confused = Confusion(scored.scorecard)
    shown = confused.to_show(_MATRIX_CLASSES)
    return {"ids": shown, "counts": confused.matrix(shown).tolist(), "isWhole": shown == confused.occurring}


def _photos(scored: Scored, comparison: Comparison | None) -> dict[int, dict[str, Any]]:
    """By place: every mistake, the most confident first, and then every photo that was mended."""
    card = scored.scorecard
    truth, predicted, confidence = class_ids(card.truth), class_ids(card.predicted), card.confidence
    changes = comparison.changes if comparison else np.zeros(card.count, int)
    order = np.argsort(confidence, kind="stable")[::-1]
    wrong, mended = order[~card.right[order]].tolist(), order[changes[order] > 0].tolist()
    pictures = _thumbnails(scored.split, wrong[:MOST_MISTAKES] + mended[:MOST_MISTAKES], _PIXELS)
    names = _short_names(map(scored.split.describe, range(card.count)))
    return {
        place: {
            "name": names[place],
            "picture": pictures.get(place),
            "truth": truth[place],
            "said": predicted[place],
            "score": round(float(confidence[place]), 3),
            "status": scored.statuses[place] if scored.statuses else None,
            "change": int(changes[place]),
            "oldSaid": comparison.old_answers[place] if comparison else None,
        }
        for place in wrong + mended
    }


def _training_photos(similar: Similar) -> dict[int, dict[str, Any]]:
    """By place. Each is on the page once, however many mistakes it is near."""
    photos, places = similar.photos, {each.place for neighbours in similar.nearest for each in neighbours}
    names = _short_names(map(photos.describe, range(len(photos))))
    pictures = _thumbnails(photos, places, _TRAINING_PIXELS)
    return {i: {"name": names[i], "labels": photos.labels[i], "picture": pictures.get(i)} for i in places}


def _thumbnails(split: Split, places: Collection[int], pixels: float) -> dict[int, str]:
    """The more there are, the smaller."""
    if not places or split.digests is None:  # Arrays of bands are no pictures, and have no digests.
        return {}
    side = min(_LONGEST_SIDE, math.isqrt(int(pixels / len(places))))
    pictures = map_ahead(lambda image: thumbnail(image, side), split.select(places))
    progress = tqdm(pictures, "making thumbnails", len(places), unit="img", leave=False, delay=2)
    return dict(zip(sorted(places), progress, strict=True))


def last_name(source: Any) -> str:
    """A model or data, without the folders that lead to it on this computer."""
    if is_several(source):
        return " + ".join(map(last_name, source))
    name = describe(source)
    return Path(name).absolute().name if Path(name).is_absolute() or Path(name).exists() else name


def _short_names(described: Iterable[str]) -> list[str]:
    """Files, from below the folder that holds them all; and rows, with the last name of their table."""
    names = list(described)
    rows = {name: match for name in names if (match := re.fullmatch(r"(row \d+ of )(.*)", name, re.S))}
    files = {name: Path(name).absolute().parts for name in names if name not in rows}
    levels = zip(*{parts[:-1] for parts in files.values()}, strict=False)
    shared = len(list(takewhile(lambda folders: len(set(folders)) == 1, levels)))
    short = {name: "/".join(parts[max(shared, 1) :][-_DEEPEST_NAME:]) for name, parts in files.items()}
    short |= {name: row[1] + Path(row[2]).name for name, row in rows.items()}
    return [short[name] for name in names]
