"""Results as lines for a terminal."""

from collections.abc import Sequence
from typing import Any

from ..text import printable

_MOST_ROWS = 30


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """The first column to the left, the others to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in cells]


def headline(scores: dict[str, Any]) -> str:
    low, high = scores["accuracy_interval"]
    parts = [f"accuracy {scores['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%})"]
    if "top5_accuracy" in scores and len(scores["per_class"]) > 5:
        parts.append(f"top-5 {scores['top5_accuracy']:.1%}")
    if "balanced_accuracy" in scores:  # An older run.json lacks it.
        parts.append(f"balanced accuracy {scores['balanced_accuracy']:.1%}")
    return ", ".join([*parts, f"macro F1 {scores['f1']:.1%}", f"on {scores['count']} images"])


def training(results: dict[str, Any], output: object) -> list[str]:
    pushed = f" and pushed to {results['url']}" if "url" in results else ""
    if "accuracy" not in results:
        score = f"Made from {len(results['classes'])} names; `vitkit evaluate` scores it on labelled images"
    elif results.get("scored_by") == "cross-validation":
        score = f"Cross-validation: {headline(results)}"
    else:
        score = f"Validation: {headline(results)}"
    return [score, f"Saved in {output}{pushed}"]


def prediction(record: dict[str, Any]) -> str:
    if "error" in record:
        return f"{record['path']}: error: {record['error']}"
    said = "; ".join(f"{each['label']} {each['score']:.3f}" for each in record["predictions"])
    return f"{record['path']}: {said}"


def per_class(scores: dict[str, Any]) -> list[str]:
    classes, title = list(scores["per_class"].items()), "class"
    if len(classes) > _MOST_ROWS:
        classes.sort(key=lambda item: (not item[1]["count"], item[1]["f1"]))
        classes, title = classes[:_MOST_ROWS], "weakest classes (--json has all)"
    rows = [[name[:40], *(f"{s[key]:.1%}" for key in ("precision", "recall", "f1")), s["count"]] for name, s in classes]
    return table([[title, "precision", "recall", "F1", "images"], *rows])


def inspection(found: dict[str, Any]) -> list[str]:
    splits = found["splits"]
    rows = [[name, *(counts.get(name, 0) for counts in splits.values())] for name in found["classes"]]
    lines = table([["class", *splits], *rows, ["(images)", *found["images"].values()]])
    kind = "multi-label" if found["multi_label"] else "one label an image"
    lines += ["", f"{len(rows)} classes, {kind}; imbalance (largest class over smallest) {found['imbalance']:.1f}"]
    lists = {
        "unreadable": [f"{name}: {why}" for name, why in found["unreadable"].items()],
        "ignored": [f"{name}: {why}" for name, why in found["ignored"].items()],
        "identical across splits": [" = ".join(group) for group in found["duplicates_across_splits"]],
        "identical under two labels": [" = ".join(group) for group in found["duplicates_across_labels"]],
    }
    for title, entries in lists.items():
        lines += [f"{title}: {len(entries)}", *(f"  {entry}" for entry in entries[:_MOST_ROWS])]
        lines += ["  ... (--json has all)"] * (len(entries) > _MOST_ROWS)
    return lines


def costs(figures: dict[str, int]) -> list[str]:
    titles = {
        "num_patches": "patches",
        "seq_len": "sequence length",
        "proj_params": "projection parameters",
        "total_params": "total parameters",
        "macs": "multiply-adds",
        "flops": "FLOPs",
        "context_tokens": "patch tokens of all frames",
    }
    rows = [[title, f"{figures[key]:,}"] for key, title in titles.items() if key in figures]
    return table([["grid", f"{figures['grid_h']} x {figures['grid_w']}"], *rows])


def optimization(result: dict[str, Any]) -> list[str]:
    def drop(entry: dict[str, Any] | None) -> str:
        return (
            "" if entry is None else f"{entry['drop']:.1f} ({entry['interval'][0]:.1f} to {entry['interval'][1]:.1f})"
        )

    lost = "points lost" if result["labelled"] else "% changed"
    header = [
        "candidate",
        "img/s (range)",
        "speed-up",
        "accuracy" * result["labelled"],
        f"{lost} (95%)",
        "confirmation",
    ]
    rows = [
        [
            each["name"],
            f"{each['images_per_second']:.1f} ({each['speed_range'][0]:.1f} to {each['speed_range'][1]:.1f})",
            f"{each['speedup']:.2f}x",
            f"{each['search']['accuracy']:.1%}" if each["search"] and result["labelled"] else "",
            drop(each["search"]) or "not faster",
            drop(each["confirmation"]),
        ]
        for each in result["candidates"]
    ]
    verdict = (
        f"Chose {result['chosen']}: {result['speedup']:.2f}x as fast, {drop(result)} {lost} "
        f"on {result['confirmation_images']} images that the search did not use."
        if result["improved"]
        else "Nothing beats the exact model within this budget, so the output is the exact model."
    )
    return [*table([header, *rows]), "", verdict, f"Saved in {result['output']}"]
