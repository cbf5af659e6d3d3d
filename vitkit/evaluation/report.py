"""One self-contained HTML page about a scored model."""

import math
import re
from collections.abc import Collection, Iterable
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ..data.sources import describe, is_several
from ..data.splits import Split
from ..pages.rendering import render, thumbnail
from ..results.scores import Interval
from ..results.serialising import to_dict
from ..support.machine import map_ahead
from .comparison import Comparison
from .confusion import Confusion
from .metrics import class_ids, f1_interval, grouped_interval
from .scoring import MOST_MISTAKES, Scored
from .similar import Similar

_MATRIX_CLASSES = 40
# Of all the scored photos on a page, and of all the training photos. A pixel of pure noise takes about a byte.
_PIXELS, _TRAINING_PIXELS = 50e6, 25e6
_LONGEST_SIDE = 512
_DEEPEST_NAME = 3


def write_report(
    path: Path, model: str, data: str, scored: Scored, similar: Similar | None, comparison: Comparison | None
) -> None:
    skipped, photos = scored.sample.skipped, _photos(scored, comparison)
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
        "training": _training_photos(similar) if similar else {},
    }
    page = render(
        "evaluation/report.html.jinja",
        content,
        model=model,
        data=data,
        scored=scored,
        headlines=_headlines(scored),
        against=comparison,
        old_model=comparison and last_name(comparison.model),
        are_learnt=similar and similar.are_learnt,
        searched=len(similar.photos) if similar else 0,
        skipped=zip(_short_names(skipped), skipped.values(), strict=True) if skipped else None,
    )
    path.write_text(page, "utf-8")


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
