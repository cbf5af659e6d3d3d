"""Results as lines for a terminal."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..api.results import Costs
from ..results.learning import ADAPTED, Inspection, Review, Training
from ..results.optimization import Loss, Optimization
from ..results.scores import Abstention, Errors, Scores
from ..support.text import first_few, printable

if TYPE_CHECKING:
    from ..evaluation.comparison import Comparison

_MOST_ROWS = 30
_WHY_NO_PROMISE = {
    "left out": "These include the training images, each judged by a head that left it out.",
    "learnt": "The model has learnt from these images, which hides losses.",
    "unknown": "The model keeps no hashes of its training images, so these may be among them.",
}


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """The first column to the left, the others to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in cells]


def accuracy(scores: Scores | Abstention, largest_class_share: float | None = None) -> str:
    assert scores.accuracy_interval is not None
    low, high = scores.accuracy_interval
    largest = f"; the largest class is {largest_class_share:.1%}" if largest_class_share else ""
    return f"accuracy {scores.accuracy:.1%} on {scores.count} images (95% interval {low:.1%} to {high:.1%}{largest})"


def summary(title: str, scores: Scores | None) -> list[str]:
    """The headline, what it rests on, and how many answers are sure."""
    assert scores is not None
    parts = [accuracy(scores, scores.largest_class_share)]
    if scores.has_top5:
        parts.append(f"top-5 {scores.top5_accuracy:.1%}")
    if scores.balanced_accuracy is not None:
        parts.append(f"balanced accuracy {scores.balanced_accuracy:.1%}")
    parts.append(f"macro F1 {scores.f1:.1%}")
    if scores.auroc is not None:
        parts.append(f"AUROC {scores.auroc:.3f}")
    lines = [f"{title}: {', '.join(parts)}", *scores.notes()]
    if (sure := scores.abstention) and sure.count:
        lines += [f"{sure.answered:.0%} of the answers are sure: {accuracy(sure)}", *sure.notes()]
    elif sure:
        lines.append("No answer is sure enough; train on more images, or with a lower --target-accuracy")
    return lines


def errors(title: str, found: Errors) -> list[str]:
    return [f"{title}: {found.headline()}", *found.notes()]


def comparison(against: "Comparison") -> list[str]:
    lists = {
        "mended": [
            f"{each['file']}: {_labels(each['label'])}, was taken for {_labels(each['old_predicted'])}"
            for each in against.changed(1)
        ],
        "broke": [
            f"{each['file']}: {_labels(each['label'])}, is now taken for {_labels(each['predicted'])}"
            for each in against.changed(-1)
        ],
    }
    return [f"Against {against.model}:", *_listed(lists, _MOST_ROWS), *against.notes()]


def similar(photos: Sequence[dict[str, Any]], are_learnt: bool) -> list[str]:
    lines = [
        f"  {number}. {_labels(each['label'])} (similarity {each['similarity']:.2f}): {each['file']}"
        for number, each in enumerate(photos, 1)
    ]
    title = "Similar training photos:" if are_learnt else "Similar photos, not known as training photos:"
    return [title, *lines] if lines else []


def _labels(label: str | list[str] | float) -> str:
    if isinstance(label, float):
        return f"{label:.12g}"
    return label if isinstance(label, str) else " + ".join(label) or "(none)"


def training(result: Training) -> list[str]:
    def title(scores: Scores | Errors) -> str:
        return "Cross-validation" if scores.basis.scored_by == "cross-validation" else "Validation"

    if result.scores:
        lines = summary(title(result.scores), result.scores)
    elif result.errors:
        lines = errors(title(result.errors), result.errors)
    elif result.alarms:
        lines = result.alarms.notes()
    else:
        lines = [f"Made from {len(result.classes)} names; `vitkit evaluate` scores it on labelled images"]
    if result.has_test_split is False:
        lines.append("There is no test split, so this score holds only for photos taken like these.")
    if result.adapted_to:
        lines.append(f"The model was adapted to {ADAPTED.format(result.adapted_to)}")
    pushed = f" and pushed to {result.push.url}" if result.push else ""
    return [*lines, f"Saved in {result.output}{pushed}"]


def review(found: Review) -> list[str]:
    lists = {
        "conflicts, with copies of one photo under different labels": [
            first_few((f"{each['path']} is {_labels(each['label'])}" for each in group), 3) for group in found.conflicts
        ],
        "labels that the images disagree with": [
            f"{each['score']:.0%} likely wrong: {each['path']} is labelled {_labels(each['label'])}, "
            f"and looks like {_labels(each['suggested'])}"
            for each in found.label_issues
        ],
        "groups of near-duplicates": [first_few(group, 3) for group in found.near_duplicates],
        "outliers": [each["path"] for each in found.outliers],
        "pairs of classes that the images do not separate": [
            f"{' and '.join(each['classes'])}: {each['share']:.0%} of their images are taken for the other"
            for each in found.confused_classes
        ],
    }
    to_check = f"{found.labels_to_check} labels to check, of which {found.doubtful_labels} look doubtful"
    lines = [f"Reviewed {found.count} images; {to_check}.", *_listed(lists, 10)] if found.count else []
    if found.unlabelled is None:
        return lines
    new = [
        each["path"] if each["suggested"] is None else f"{each['path']} looks like {_labels(each['suggested'])}"
        for each in found.unlabelled
    ]
    return [*lines, *_listed({"photos to label, the most useful first": new}, 10)]


def _listed(lists: dict[str, list[str]], most: int) -> list[str]:
    lines = []
    for title, entries in lists.items():
        lines += [f"{title}: {len(entries)}", *(f"  {entry}" for entry in entries[:most])]
        if len(entries) > most:
            lines.append("  ... (--json has all)")
    return lines


def per_class(scores: Scores | None) -> list[str]:
    assert scores is not None
    classes, title = list(scores.per_class.items()), "class"
    if len(classes) > _MOST_ROWS:
        classes.sort(key=lambda item: (not item[1].count, item[1].f1))
        classes, title = classes[:_MOST_ROWS], "weakest classes (--json has all)"
    rows = [
        [name[:40], f"{s.precision:.1%}", *(f"{each:.1%}" if s.count else "-" for each in (s.recall, s.f1)), s.count]
        for name, s in classes
    ]
    return table([[title, "precision", "recall", "F1", "images"], *rows])


def inspection(found: Inspection) -> list[str]:
    rows = [[name, *(counts.get(name, 0) for counts in found.splits.values())] for name in found.classes]
    lines = table([["class", *found.splits], *rows, ["(images)", *found.images.values()]])
    kind = "multi-label" if found.multi_label else "one label an image"
    lines += ["", f"{len(rows)} classes, {kind}; imbalance (largest class over smallest) {found.imbalance:.1f}"]
    if found.values:
        lines[-1] = "numbers, from {least:g} to {most:g}, with a median of {median:g}".format_map(found.values)
    lists = {
        "unreadable": [f"{name}: {why}" for name, why in found.unreadable.items()],
        "ignored": [f"{name}: {why}" for name, why in found.ignored.items()],
        "identical across splits": [" = ".join(group) for group in found.duplicates_across_splits],
        "identical under two labels": [" = ".join(group) for group in found.duplicates_across_labels],
    }
    return [*lines, f"layout: {found.layout}", *_listed(lists, _MOST_ROWS)]


def costs(found: Costs) -> list[str]:
    figures = {
        "patches": found.num_patches,
        "sequence length": found.seq_len,
        "projection parameters": found.proj_params,
        "total parameters": found.total_params,
        "multiply-adds": found.macs,
        "FLOPs": found.flops,
        "patch tokens of all frames": found.context_tokens,
    }
    rows = [[title, f"{figure:,}"] for title, figure in figures.items() if figure is not None]
    return table([["grid", f"{found.grid_h} x {found.grid_w}"], *rows])


def optimization(result: Optimization) -> list[str]:
    lost = "points lost" if result.labelled else "% changed"
    rows: list[list[object]] = [["candidate", "img/s", "speed-up", "images", f"{lost} (95%)", "bound", ""]]
    for each in result.candidates:
        row = [each.name, f"{each.timing.images_per_second:.1f}", f"{each.timing.speedup:.2f}x"]
        loss = each.overall
        if loss is None:
            rows.append([*row, "", "", "", "too slow"])
        else:
            verdict = "fits" if each.fits else "too lossy"
            rows.append([*row, loss.count, _drop(loss), f"{loss.most_drop:.1f}", verdict])
    lines = [*table(rows), "", *_verdict(result, lost)]
    if result.out_of_time:
        lines.append("The time ran out before a faster precision was found; raise --time-limit.")
    elif result.too_few_images:
        lines.append("The images are too few to vouch for a faster variant, so this is the safer one; more would tell.")
    if result.skipped:
        lines += _listed({"unreadable, and skipped": result.skipped}, _MOST_ROWS)
    return [*lines, f"Saved in {result.output}"]


def _verdict(result: Optimization, lost: str) -> list[str]:
    if not result.improved:
        return ["Nothing beats the exact model within this budget, so the output is the exact model."]
    speed = f"{result.speedup:.2f}x as fast"
    measured = f"Chose {result.chosen}: {speed}, {_drop(result)} {lost} on {result.images} images"
    if result.judged_on == "new":
        return [f"{measured}; on new ones like them, expect at most {result.most_drop:.1f}."]
    advice = "To know the loss on other photos, run `vitkit evaluate NEW PHOTOS --against OLD`."
    return [f"{measured}.", f"{_WHY_NO_PROMISE[result.judged_on]} {advice}"]


def _drop(loss: Loss | Optimization) -> str:
    low, high = loss.interval
    return f"{loss.drop:.1f} ({low:.1f} to {high:.1f})"
